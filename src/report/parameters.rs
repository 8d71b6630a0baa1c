//! Which parameters each kernel reads.

use crate::Plan;
use gradloom_ir::{Elementwise, Id, Op};
use indexmap::IndexSet;
use std::cmp::Reverse;
use std::collections::HashMap;

/// For each kernel of a run, the parameters that it reads, the largest first. What is prepared from
/// one counts as that parameter. So does a copy that is joined, laid out anew or cast in each run,
/// and the slice of it that a loop takes.
pub(super) fn parameters_read(plan: &Plan) -> Vec<Vec<&str>> {
    // To the main graph, a prepared value is a parameter. The preparation's has how it is made.
    let graph = &plan.preparation.as_deref().unwrap_or(plan).graph;
    let prepared: IndexSet<Id> =
        plan.prepared_kernels().iter().flat_map(|kernel| &kernel.region.members).copied().collect();
    let slices = plan.schedule.blocks.iter().flat_map(|block| &block.head.slices);
    let sequences: HashMap<Id, &[Id]> =
        slices.map(|slice| (slice.value, &slice.pages[..])).collect();
    let sources = |id: Id| match &graph[id].op {
        op if prepared.contains(&id) || only_moves(op) => &graph[id].args[..],
        _ => sequences.get(&id).copied().unwrap_or_default(),
    };
    let behind = |inputs: &[Id]| {
        let mut reached: IndexSet<Id> = inputs.iter().copied().collect();
        let mut next = 0;
        while let Some(&id) = reached.get_index(next) {
            reached.extend(sources(id));
            next += 1;
        }
        // The graph's order keeps joined weights in the order of the program.
        reached.sort_by_key(|&id| (Reverse(graph[id].ty.elements()), id));
        let name = |id: Id| match &graph[id].op {
            Op::Parameter(name, _) => Some(&**name),
            _ => None,
        };
        reached.into_iter().filter_map(name).collect()
    };
    plan.kernels.iter().map(|kernel| behind(&kernel.region.inputs)).collect()
}

fn only_moves(op: &Op) -> bool {
    op.is_view()
        || matches!(op, Op::Concat(_) | Op::Page { .. } | Op::Barrier)
        || matches!(op, Op::Map(Elementwise::Cast(_)))
}
