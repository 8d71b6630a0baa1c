//! What limits the prologue of a scatter.

use super::views::Views;
use gradloom_ir::{Graph, Id, Node, Op};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// Whether `root` is a scatter into a parameter that is among `bases`. With a node that reads those
/// in its prologue, it could not work in place.
pub(super) fn reads_own_target(
    graph: &Graph,
    views: &Views<'_>,
    root: &Node,
    bases: &IndexSet<Id, FxBuildHasher>,
) -> bool {
    let is_parameter = |id: Id| matches!(graph[id].op, Op::Parameter(..) | Op::Page { .. });
    matches!(root.op, Op::Scatter(..))
        && views.base(root.args[0]).is_some_and(|x| is_parameter(x) && bases.contains(&x))
}

/// The bindings that the kernels of `root` need for scratch, beyond the one that all may have. A
/// scatter that combines binds its sorted keys, their payloads and its partial results.
pub(super) fn more_scratch(root: &Node) -> usize {
    if matches!(root.op, Op::Scatter(_, Some(_))) { 2 } else { 0 }
}
