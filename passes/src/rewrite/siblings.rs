//! Merging the dots that multiply one value by different weights, such as attention's three
//! projections.
//!
//! The weights are joined side by side, and each dot becomes a slice of one wide dot, with the same
//! bits. This looks at any number of roots at once, which is why it is a sweep and not a rule.

use super::language::Posture;
use crate::sweep::without_dead_nodes;
use gradloom_ir::{
    Array, Builder, Composite, Error, Expr, Formula, Graph, Id, Node, Numerics, Op, Span, Type,
    interpreter,
};
use indexmap::IndexMap;

/// Parameters can change, so each run joins them again. That pays only if each weight serves this
/// many rows,
const LEAST_ROWS: usize = 32;
/// if this many dots share the two joins,
const LEAST_DOTS: usize = 3;
/// and if the copy is small.
const MOST_JOINED: usize = 1 << 21;

/// What dots must have in common to merge.
#[derive(PartialEq, Eq, Hash)]
struct Family<'g> {
    op: &'g Op,
    posture: Posture,
    /// Which operand holds the weights, and the other operand.
    side: usize,
    shared: Id,
    /// The axis of the result along which the dots lie side by side.
    axis: usize,
    /// For the weights, and then any bias: the axis to join along, and the type but for that axis.
    parts: Vec<(usize, Type)>,
    is_constant: bool,
}

/// A dot, with the leaf and the type of each part.
struct Sibling<'g> {
    id: Id,
    parts: Vec<(Id, &'g Type)>,
}

/// The graph with its siblings merged, and how many wide dots that made, unless there are none.
pub(super) fn merge(graph: &Graph, numerics: Numerics) -> Option<(Graph, usize)> {
    let fuses_onwards = fuses_onwards(graph);
    let mut families: IndexMap<Family<'_>, Vec<Sibling<'_>>> = IndexMap::new();
    for (id, _) in graph.iter().filter(|(id, _)| !fuses_onwards[id.index()]) {
        if let Some((family, sibling)) = classify(graph, id, numerics) {
            families.entry(family).or_default().push(sibling);
        }
    }
    families.retain(|family, siblings| pays(graph, family, siblings));
    (!families.is_empty()).then(|| Some((build(graph, &families).ok()?, families.len())))?
}

/// Whether each node's kernel could also do what follows it, or write an output. A slice of a wide
/// dot cannot.
fn fuses_onwards(graph: &Graph) -> Vec<bool> {
    let mut fuses = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| fuses[output.value.index()] = true);
    for (id, node) in graph.iter().rev() {
        let is_epilogue = !node.op.is_view() && Formula::of(graph, node) == Formula::Map;
        if is_epilogue || (matches!(node.op, Op::Reshape(_)) && fuses[id.index()]) {
            node.args.iter().for_each(|arg| fuses[arg.index()] = true);
        }
    }
    fuses
}

fn classify(graph: &Graph, id: Id, numerics: Numerics) -> Option<(Family<'_>, Sibling<'_>)> {
    let node = &graph[id];
    let (Op::Dot(contraction) | Op::Composite(Composite::Dense(contraction, _))) = &node.op else {
        return None;
    };
    let is_weight = |id: &Id| matches!(graph[*id].op, Op::Parameter(..) | Op::Constant(_));
    let side = node.args[..2].iter().rposition(is_weight)?;
    let weights = node.args[side];
    let labels = contraction.labels();
    let axis = *[labels.rows, labels.columns][side].first()?;
    if contraction.bands.iter().any(|band| band.window == axis) {
        return None;
    }
    let own_axis =
        [&contraction.lhs, &contraction.rhs][side].iter().position(|&label| label == axis)?;

    let mut parts = vec![(weights, &graph[weights].ty)];
    let mut axes = vec![own_axis];
    if let Some(&bias) = node.args.get(2) {
        let narrow = if let Op::Broadcast(_) = graph[bias].op { graph[bias].args[0] } else { bias };
        let leaf =
            if let Op::Reshape(_) = graph[narrow].op { graph[narrow].args[0] } else { narrow };
        let ty = &graph[narrow].ty;
        parts.push((
            Some(leaf).filter(|leaf| is_weight(leaf) && ty.shape[axis] == node.ty.shape[axis])?,
            ty,
        ));
        axes.push(axis);
    }
    let family = Family {
        op: &node.op,
        posture: node.numerics.unwrap_or(numerics).into(),
        side,
        shared: node.args[1 - side],
        axis,
        parts: axes
            .into_iter()
            .zip(&parts)
            .map(|(axis, (_, ty))| (axis, ty.with_length(axis, 0)))
            .collect(),
        is_constant: parts.iter().all(|&(leaf, _)| matches!(graph[leaf].op, Op::Constant(_))),
    };
    Some((family, Sibling { id, parts }))
}

fn pays(graph: &Graph, family: &Family<'_>, siblings: &[Sibling<'_>]) -> bool {
    let weights = |sibling: &Sibling<'_>| sibling.parts[0].1.elements();
    let rows = graph.flops(&graph[siblings[0].id]) / 2.0 / weights(&siblings[0]) as f64;
    // Exact floats stay on the host, where there is no dispatch to save.
    let is_worth_a_copy = family.posture.numerics() != Numerics::Exact
        && siblings.len() >= LEAST_DOTS
        && rows >= LEAST_ROWS as f64
        && siblings.iter().map(weights).sum::<usize>() <= MOST_JOINED;
    siblings.len() > 1 && (family.is_constant || is_worth_a_copy)
}

fn build(graph: &Graph, families: &IndexMap<Family<'_>, Vec<Sibling<'_>>>) -> Result<Graph, Error> {
    let builder = Builder::default();
    let copy = |node: &Node, args: Vec<_>| {
        builder.within(node.context(), || builder.add(node.op.clone(), &args))
    };
    let mut values: Vec<Option<Expr<'_>>> = graph
        .nodes
        .iter()
        .map(|node| node.args.is_empty().then(|| copy(node, Vec::new())))
        .collect();
    let value = |values: &[Option<Expr<'_>>], id: Id| {
        builder.expr(values[id.index()].expect("operands come first").id)
    };

    // All joins of one kind come together, so that those of every layer can share a kernel.
    let mut joined: Vec<Vec<Expr<'_>>> = vec![Vec::new(); families.len()];
    for part in 0..2 {
        for ((family, siblings), joined) in families.iter().zip(&mut joined) {
            let Some(&(axis, _)) = family.parts.get(part) else { continue };
            let pieces = siblings.iter().map(|sibling| sibling.parts[part]);
            let pieces = Vec::from_iter(pieces.map(|(leaf, ty)| (value(&values, leaf), ty)));
            joined.push(
                builder
                    .within(graph[siblings[0].id].context(), || join(&builder, axis, &pieces))?,
            );
        }
    }

    let firsts: IndexMap<Id, usize> =
        families.values().enumerate().map(|(at, siblings)| (siblings[0].id, at)).collect();
    for (id, node) in graph.iter() {
        if let Some(&at) = firsts.get(&id) {
            let (family, siblings) =
                families.get_index(at).expect("each first sibling has a family");
            let lengths = siblings.iter().map(|sibling| graph[sibling.id].ty.shape[family.axis]);
            let shape = node.ty.with_length(family.axis, lengths.clone().sum()).shape;
            builder.within(node.context(), || {
                let mut args = vec![value(&values, family.shared)];
                args.insert(family.side, joined[at][0]);
                args.extend(joined[at].get(1).map(|bias| bias.broadcast(&shape)));
                let wide = copy(node, args);
                let mut start = 0;
                for (sibling, length) in siblings.iter().zip(lengths) {
                    values[sibling.id.index()] =
                        Some(wide.slice(family.axis, Span::new(start, length)));
                    start += length;
                }
            });
        } else if values[id.index()].is_none() {
            values[id.index()] =
                Some(copy(node, node.args.iter().map(|&arg| value(&values, arg)).collect()));
        }
    }
    graph
        .outputs
        .iter()
        .for_each(|output| builder.output(output.port.clone(), value(&values, output.value)));
    let merged = builder.finish()?;
    Ok(without_dead_nodes(&merged))
}

/// Leaves, each under its type, side by side. Constants are joined now, once.
fn join<'b>(
    builder: &'b Builder,
    axis: usize,
    pieces: &[(Expr<'b>, &Type)],
) -> Result<Expr<'b>, Error> {
    let constant = |(leaf, ty): &(Expr<'b>, &Type)| match leaf.op() {
        Op::Constant(array) => Some(array.reshape(&ty.shape)),
        _ => None,
    };
    Ok(match pieces.iter().map(constant).collect::<Option<Vec<Array>>>() {
        Some(arrays) => {
            builder.add(Op::Constant(interpreter::apply(&Op::Concat(axis), &arrays)?), &[])
        }
        None => builder.add(
            Op::Concat(axis),
            &Vec::from_iter(pieces.iter().map(|(leaf, ty)| leaf.reshape(&ty.shape))),
        ),
    })
}
