//! In-place updates: which outputs of a region can be written into another value's buffer.
//!
//! A parameter's new value overwrites its old one, and one large result of a region may overwrite
//! an input of the same dtype and size. Either needs that no later region reads the old value, and
//! that within the region each old element is read only by the thread that overwrites it. No
//! kernel in a loop or a branch does this. On the CPU only a scatter that replaces elements does.

use super::Schedule;
use gradloom_ir::{Composite, Delta, Formula, Graph, Id, Op, Type};
use gradloom_passes::cut::overwritten;
use gradloom_passes::partition::Region;
use gradloom_passes::positions::{RowShape, keeps_positions};
use std::collections::{HashMap, HashSet};

/// A driver keeps the loads and stores of one buffer in order, which is not worth it to save less
/// memory than this.
const WORTH_REUSING: usize = 64 << 20;

/// An output of a region that goes into the buffer of the value that it replaces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overwrite {
    pub old: Id,
    /// The old value's position among the region's inputs, if the region reads it.
    pub input: Option<usize>,
    pub output: usize,
}

/// The overwrites of each region.
pub(super) fn find(
    graph: &Graph,
    regions: &[Region],
    schedule: &Schedule,
    binding_bytes: usize,
) -> Vec<Vec<Overwrite>> {
    let worth_reusing = WORTH_REUSING.min(binding_bytes / 2);
    let overwritten = overwritten(graph);
    let reads = regions
        .iter()
        .enumerate()
        .flat_map(|(at, region)| schedule.reads(at, region).map(move |id| (id, at)));
    let last_reader: HashMap<Id, usize> = reads.collect();
    let returned: HashSet<Id> = graph.outputs.iter().map(|output| output.value).collect();
    let is_passing = |id: Id| !graph[id].op.is_stored() && !returned.contains(&id);
    let of_region = |(at, region): (usize, &Region)| {
        if schedule.nest_of(at).is_some() {
            return Vec::new();
        }
        let overwrite = |(output, new): (usize, &Id)| {
            let old = *overwritten
                .get(new)
                .filter(|old| last_reader.get(old).is_none_or(|&last| last <= at))?;
            let input = region.inputs.iter().position(|&id| id == old);
            let is_safe = |input| reads_where_it_writes(&region.graph, input, output);
            input.is_none_or(is_safe).then_some(Overwrite { old, input, output })
        };
        let reuse = |(output, &new): (usize, &Id)| {
            let bytes = Some(graph[new].ty.bytes())
                .filter(|&bytes| bytes >= worth_reusing && is_passing(new))?;
            region.inputs.iter().enumerate().find_map(|(input, &old)| {
                let is_free = is_passing(old) && last_reader[&old] == at;
                let is_alike =
                    graph[old].ty.dtype == graph[new].ty.dtype && graph[old].ty.bytes() == bytes;
                let is_safe =
                    is_free && is_alike && reads_where_it_writes(&region.graph, input, output);
                is_safe.then_some(Overwrite { old, input: Some(input), output })
            })
        };
        let outputs = || region.outputs.iter().enumerate();
        outputs().filter_map(overwrite).chain(outputs().find_map(reuse)).collect()
    };
    regions.iter().enumerate().map(of_region).collect()
}

/// Each input that is overwritten, with the output that does it.
pub(crate) fn pairs(overwrites: &[Overwrite]) -> Vec<(usize, usize)> {
    overwrites.iter().filter_map(|overwrite| Some((overwrite.input?, overwrite.output))).collect()
}

/// Whether each element of an input is read only by the thread that writes that element of the
/// output.
fn reads_where_it_writes(region: &Graph, input: usize, output: usize) -> bool {
    let ty = &region[region.outputs[output].value].ty;
    let formula = region.formula();
    if matches!(formula, Formula::Scatter | Formula::Recurrence) {
        // Narrow elements are combined in a wide copy.
        let is_replaced =
            region.anchor().is_some_and(|(_, node)| matches!(node.op, Op::Scatter(_, None)));
        let needs_no_copy = ty.dtype.size() >= 4 || (is_replaced && ty.dtype.is_float());
        return needs_no_copy && is_state(region, input, output);
    }
    let row_shape = RowShape::of(formula);
    let is_whole = |ty: &Type| row_shape.is_some_and(|shape| shape.is_filled_by(ty.elements()));
    // Narrow elements share words, which several threads may write.
    if ty.dtype.size() < 4
        || !(is_whole(ty) || matches!(formula, Formula::Map | Formula::Matmul | Formula::Reduce))
    {
        return false;
    }
    let mut is_derived = vec![false; region.nodes.len()];
    is_derived[input] = true;
    region.iter().all(|(id, node)| {
        let reads_it = node.args.iter().any(|arg| is_derived[arg.index()]);
        // A thread of a row kernel has the same elements in every pass, and writes them in the
        // last.
        let is_row_op = is_whole(ty) && Formula::of(region, node) == formula;
        is_derived[id.index()] |= reads_it && (!is_row_op || is_whole(&node.ty));
        !reads_it || keeps_positions(&node.op) || is_row_op
    })
}

/// Whether an input is only what a scatter or the delta rule starts from, and the output is what it
/// ends as.
fn is_state(region: &Graph, input: usize, output: usize) -> bool {
    let mut is_input = vec![false; region.nodes.len()];
    is_input[input] = true;
    let is_only_a_start = region.iter().all(|(id, node)| {
        let start = match node.op {
            Op::Reshape(_) | Op::Scatter(..) => Some(0),
            Op::Composite(Composite::Delta) => Some(Delta::STATE),
            _ => None,
        };
        is_input[id.index()] |= matches!(node.op, Op::Reshape(_)) && is_input[node.args[0].index()];
        node.args
            .iter()
            .enumerate()
            .all(|(operand, arg)| !is_input[arg.index()] || Some(operand) == start)
    });
    let result = region.as_composite(&region[region.outputs[output].value]);
    is_only_a_start && result != Some((&Composite::Delta, Delta::Outputs as usize))
}
