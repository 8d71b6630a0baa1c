//! Merging a view with the view under it.

use super::simplify::Simpler;
use gradloom_ir::{Axes, Graph, Node, Op, Span};

/// A simpler equal of `node`, if it is a view that changes nothing or that continues its operand's.
pub(super) fn merge(graph: &Graph, node: &Node) -> Option<Simpler> {
    let &[operand] = &node.args[..] else { return None };
    let inner = &graph[operand];
    let skipping_inner = |op: Op| Some(Simpler::New(op, inner.args.clone()));
    match (&node.op, &inner.op) {
        (Op::Reshape(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Pad(..), _)
            if node.ty == inner.ty =>
        {
            Some(Simpler::Existing(operand))
        }
        (Op::Transpose(order), _) if order.is_sorted() => Some(Simpler::Existing(operand)),
        (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
            skipping_inner(node.op.clone())
        }
        (Op::Transpose(second), Op::Transpose(first)) => {
            skipping_inner(Op::Transpose(second.iter().map(|&axis| first[axis]).collect()))
        }
        (Op::Slice(second), Op::Slice(first)) => skipping_inner(Op::Slice(
            first.iter().zip(second).map(|(&first, &second)| within(first, second)).collect(),
        )),
        (Op::Reverse(second), Op::Reverse(first)) if first == second => {
            Some(Simpler::Existing(inner.args[0]))
        }
        (Op::Reshape(shape), Op::Transpose(order)) => {
            let flat =
                Some(&graph[inner.args[0]]).filter(|flat| matches!(flat.op, Op::Reshape(_)))?;
            let whole = &graph[flat.args[0]].ty.shape;
            let groups = merged_axes(whole, &flat.ty.shape)?;
            let order: Axes = order.iter().flat_map(|&axis| groups[axis].clone()).collect();
            let is_transpose = order.iter().map(|&axis| &whole[axis]).eq(shape);
            is_transpose.then(|| Simpler::New(Op::Transpose(order), flat.args.clone()))
        }
        _ => None,
    }
}

/// The positions `second` among the positions `first`.
pub(super) fn within(first: Span, second: Span) -> Span {
    let step = if second.length > 1 { first.step * second.step } else { 1 };
    Span { start: first.start + second.start * first.step, length: second.length, step }
}

/// The axes of `from` that make up each axis of `to`, if the reshape only merges axes.
fn merged_axes(from: &[usize], to: &[usize]) -> Option<Vec<std::ops::Range<usize>>> {
    let mut groups = Vec::new();
    let mut start = 0;
    for (position, &length) in to.iter().enumerate() {
        let fills = |&end: &usize| from[start..end].iter().product::<usize>() == length;
        let end = if position + 1 == to.len() {
            from.len()
        } else {
            (start + 1..=from.len()).find(fills)?
        };
        groups.push(start..end);
        start = end;
    }
    (start == from.len()).then_some(groups)
}
