//! Which work a program does once, and not on each run.
//!
//! A value is *fixed* if it depends only on constants and on parameters that the program does not
//! update. Such a value can be *prepared*: computed before the first run, and kept until one of
//! those parameters changes. What is kept takes memory for as long as the program lives, so large
//! values are prepared only within a budget.

use crate::partition::{Placement, widens_bytes};
use gradloom_ir::{Graph, Op, Port, total_bytes};
use std::collections::HashSet;

/// A value of this many bytes may be prepared even if it is larger than what it is made from, as a
/// table of rotations is. A larger one, such as dequantised weights, would be slower to read.
const SMALL: usize = 1 << 20;
/// The bytes that any program may keep: enough for all the weights of a BERT in f16.
const LEAST_BUDGET: usize = 256 << 20;
/// A large model may keep one byte for so many of its parameters.
const PARAMETER_BYTES_FOR_ONE: usize = 4;

/// The most bytes that the program may keep.
pub(crate) fn budget(graph: &Graph) -> usize {
    let parameter_bytes = total_bytes(graph.parameters().map(|(.., ty)| ty.bytes()));
    LEAST_BUDGET.max(parameter_bytes / PARAMETER_BYTES_FOR_ONE)
}

/// For each node, whether it is computed in preparation. Leaves are not, and nor are nodes that
/// their readers compute.
pub(crate) fn prepared(graph: &Graph, placements: &[Placement]) -> Vec<bool> {
    let budget = budget(graph);
    let mut largest = budget;
    loop {
        let prepared = prepared_up_to(graph, placements, largest);
        if kept_bytes(graph, &prepared) <= budget {
            return prepared;
        }
        largest /= 4;
    }
}

/// The same, if no prepared value may have more than `largest` bytes.
fn prepared_up_to(graph: &Graph, placements: &[Placement], largest: usize) -> Vec<bool> {
    let updated: HashSet<&str> = (graph.outputs.iter())
        .filter_map(
            |output| if let Port::Update(name) = &output.port { Some(&**name) } else { None },
        )
        .collect();
    let mut is_output = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| is_output[output.value.index()] = true);

    // For each value that is ready before a run, the bytes in memory that it is made from.
    let mut sources: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
    let mut follows_input: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        let bytes = node.ty.bytes();
        let operands = (node.args.iter())
            .try_fold(0, |sum: usize, arg| Some(sum.saturating_add(sources[arg.index()]?)));
        sources.push(match &node.op {
            Op::Input(..) => None,
            Op::Parameter(name, _) => (!updated.contains(&**name)).then_some(bytes),
            Op::Constant(_) => Some(bytes),
            // Each run gives outputs of its own.
            _ if is_output[id.index()] => None,
            _ if placements[id.index()] == Placement::Inlined => None,
            Op::Page { .. } | Op::Fill(..) | Op::Iota(_) => operands,
            op if op.is_view() || widens_bytes(graph, node) => operands,
            _ => operands.filter(|&read| bytes <= largest && bytes <= read.max(SMALL)),
        });
        let is_input = matches!(node.op, Op::Input(..));
        follows_input.push(is_input || node.args.iter().any(|arg| follows_input[arg.index()]));
    }

    // Work that never meets an input is the program's own, as in a simulation from constants.
    let mut meets_input = follows_input;
    for (id, node) in graph.iter().rev() {
        if meets_input[id.index()] {
            node.args.iter().for_each(|arg| meets_input[arg.index()] = true);
        }
    }
    let is_prepared =
        |at: usize| sources[at].is_some() && meets_input[at] && !graph.nodes[at].op.is_stored();
    (0..graph.nodes.len()).map(is_prepared).collect()
}

/// The bytes of the prepared values that each run reads.
fn kept_bytes(graph: &Graph, prepared: &[bool]) -> usize {
    let mut is_read = vec![false; graph.nodes.len()];
    let mut kept = 0;
    for (id, node) in graph.iter().rev() {
        let is_view = node.op.is_view()
            || widens_bytes(graph, node)
            || matches!(node.op, Op::Fill(..) | Op::Iota(_));
        if !prepared[id.index()] || is_view && is_read[id.index()] {
            graph.owner(node).args.iter().for_each(|arg| is_read[arg.index()] = true);
        } else if is_read[id.index()] {
            kept = node.ty.bytes().saturating_add(kept);
        }
    }
    kept
}
