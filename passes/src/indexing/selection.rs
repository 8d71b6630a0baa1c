//! A sort of which only the first positions are read is a *selection*, as in `top_k`.
//!
//! The IR has no op for it. It is a slice of an argsort, which the partitioner keeps in one region.
//! The interpreter sorts and then slices, and kernels find just the positions in the slice.

use crate::sweep::replaced;
use gradloom_ir::{Error, Graph, Node, Op, Span};

/// Whether a node is the first positions of every line of a sort.
pub fn is_selection(graph: &Graph, node: &Node) -> bool {
    let Op::Slice(spans) = &node.op else { return false };
    let sort = &graph[node.args[0]];
    let Op::ArgSort { axis, .. } = sort.op else { return false };
    node.ty == sort.ty.with_length(axis, spans[axis].end()) && spans[axis].start == 0
}

/// The graph in which each sort that only slices read has one reader: the selection that holds
/// them.
pub fn selections(graph: Graph) -> Result<Graph, Error> {
    // For each sort, how far along its axis it is read.
    let mut reach = vec![0; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| reach[output.value.index()] = usize::MAX);
    for node in &graph.nodes {
        for &arg in &node.args {
            let end = match (&node.op, &graph[arg].op) {
                (Op::Slice(spans), &Op::ArgSort { axis, .. }) => spans[axis].end(),
                _ => usize::MAX,
            };
            reach[arg.index()] = reach[arg.index()].max(end);
        }
    }
    let shortened = |node: &Node, reach: usize| match node.op {
        Op::ArgSort { axis, .. } if reach < node.ty.shape[axis] => Some(axis),
        _ => None,
    };
    if graph.nodes.iter().zip(&reach).all(|(node, &reach)| shortened(node, reach).is_none()) {
        return Ok(graph);
    }

    replaced(&graph, |_, id, copies| {
        let node = &graph[id];
        let operand = copies[node.args.first()?.index()];
        match shortened(node, reach[id.index()]) {
            Some(axis) => {
                Some(operand.apply(node.op.clone()).slice(axis, Span::new(0, reach[id.index()])))
            }
            // A slice of all of a selection is that selection.
            None => (matches!(node.op, Op::Slice(_)) && operand.ty() == node.ty).then_some(operand),
        }
    })
}
