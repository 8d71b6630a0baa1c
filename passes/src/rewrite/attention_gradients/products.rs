//! Dots as products of batches of matrices, in whatever order their axes are.

use gradloom_ir::{Axes, Contraction, Graph, Id, Op};

/// A value that is a batch of matrices once it is transposed.
#[derive(Clone, PartialEq)]
pub struct Matrices {
    pub id: Id,
    /// Its axes in this order: the batch, the rows, the features.
    pub order: Axes,
}

/// An axis of the scores.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Queries,
    Keys,
}

/// A dot of something shaped like the scores, which weights the rows of the other operand.
pub struct WeightedSum {
    pub over: Side,
    pub summed: Matrices,
    pub result: Matrices,
}

/// The operands with a row for each query and for each key, if `id` is a dot of all their pairs.
pub fn pairwise(graph: &Graph, id: Id) -> Option<[Matrices; 2]> {
    let dot = plain_dot(graph, id)?;
    let batch = dot.rank.checked_sub(2)?;
    let with_rows = |rows: usize| {
        let labels = Axes::from_iter((0..batch).chain([rows, dot.rank]));
        let mut operands = graph[id].args.iter().zip([&dot.lhs, &dot.rhs]);
        operands.find_map(|(&id, own)| matrices(id, own, &labels))
    };
    Some([with_rows(batch)?, with_rows(batch + 1)?])
}

/// What the node `id` sums, if it is a dot that takes its `weights` along one side.
pub fn weighted_sum(graph: &Graph, id: Id, weights: Id) -> Option<WeightedSum> {
    let dot = plain_dot(graph, id)?;
    let (ours, other, theirs) = match graph[id].args[..] {
        [a, b] if a == weights && b != weights => (&dot.lhs, b, &dot.rhs),
        [a, b] if b == weights && a != weights => (&dot.rhs, a, &dot.lhs),
        _ => return None,
    };
    let (batch, &[query, key]) = ours.split_last_chunk()?;
    let (over, kept) = match dot.rank {
        summed if summed == key => (Side::Keys, query),
        summed if summed == query => (Side::Queries, key),
        _ => return None,
    };
    let &feature = theirs.iter().find(|label| !ours.contains(label))?;
    let labels = |rows: usize| Axes::from_iter(batch.iter().copied().chain([rows, feature]));
    let summed = matrices(other, theirs, &labels(dot.rank))?;
    Some(WeightedSum { over, summed, result: matrices(id, &dot.result(), &labels(kept))? })
}

/// The contraction of a dot that has no padding to leave out.
fn plain_dot(graph: &Graph, id: Id) -> Option<&Contraction> {
    let Op::Dot(dot) = &graph[id].op else { return None };
    dot.bands.is_empty().then_some(dot)
}

/// A value whose axes have the labels `own`, if those are the `wanted` ones in some order.
fn matrices(id: Id, own: &[usize], wanted: &[usize]) -> Option<Matrices> {
    let axis_of = |label: &usize| own.iter().position(|other| other == label);
    let order: Axes = wanted.iter().map(axis_of).collect::<Option<_>>()?;
    (order.len() == own.len()).then_some(Matrices { id, order })
}
