//! Sums of many tensors that are mostly padding, such as the gradient of a sequence that was read
//! slice by slice. Added as they stand, they cost the number of terms times the whole size.
//!
//! ```text
//! sum(terms, block):
//!     few terms, or they fill much of the block:  pad each to the block, and add them in order
//!     a cut across one axis parts them well:      join the sums of the two sides
//!     they have one stride along an axis:         fold that axis into rows of the stride, and sum
//!     or else:                                    sum([sum(earlier half), later half..])
//! ```
//!
//! Every element keeps its own terms, in their order, and only loses some of the zeros between
//! them. Adding +0 changes nothing but a -0 and a NaN's bits, and once is as good as many times. So
//! a block that loses a term gets one +0 in its place, and all bits stay the same.

use super::rebuilt;
use super::views::within;
use crate::sweep::use_counts;
use gradloom_ir::{
    Binary, Builder, Edge, Elementwise, Expr, Graph, Id, Numerics, Op, Scalar, Shape, Span, Type,
};
use std::collections::HashMap;

/// So many terms stay one sum, which a kernel takes in one pass.
const FEW: usize = 8;
/// So do terms whose padded size is at most this many times their own, as a stencil's is.
const SPARSEST: usize = 4;
/// A cut must leave at most this share of the padded size, which keeps the recursion shallow.
const MOST_LEFT: f64 = 0.75;
/// It may split at most one term in so many, which keeps the number of nodes linear.
const SPLIT_ONE_IN: usize = 4;

/// The graph with such sums taken block by block, and how many there were, unless there are none.
pub(super) fn split(graph: &Graph, numerics: Numerics) -> Option<(Graph, usize)> {
    let chains = chains(graph, numerics);
    if chains.is_empty() {
        return None;
    }
    rebuilt(graph, |id, values| {
        let terms = chains.get(&id)?.iter().map(|term| Term::of(values[term.index()]));
        let terms = Vec::from_iter(terms);
        let block = Block { builder: terms[0].content.builder, ty: graph[id].ty.clone() };
        (!block.is_plain(&terms)).then(|| block.sum(terms, false))
    })
}

/// Each longest chain of additions whose terms, but for the first, are padded with zeros: its last
/// node, and its terms in order.
fn chains(graph: &Graph, numerics: Numerics) -> HashMap<Id, Vec<Id>> {
    let uses = use_counts(graph);
    let posture = |id: Id| graph[id].numerics.unwrap_or(numerics);
    let mut chains: HashMap<Id, Vec<Id>> = HashMap::new();
    for (id, node) in graph.iter() {
        let (Op::Map(Elementwise::Binary(Binary::Add)), &[left, right]) =
            (&node.op, &node.args[..])
        else {
            continue;
        };
        let (sum, term) = match [left, right].map(|arg| zero_padding(&graph[arg].op).is_some()) {
            [_, true] => (left, right),
            [true, false] => (right, left),
            [false, false] => continue,
        };
        let continues = uses[sum.index()] == 1 && posture(sum) == posture(id);
        let earlier = if continues { chains.remove(&sum) } else { None };
        let mut terms = earlier.unwrap_or_else(|| vec![sum]);
        terms.push(term);
        chains.insert(id, terms);
    }
    chains.retain(|_, terms| terms.len() > FEW);
    chains
}

/// The edges of a pad with +0.
fn zero_padding(op: &Op) -> Option<&[Edge]> {
    match op {
        Op::Pad(edges, value) if *value == Scalar::integer(value.dtype(), 0) => Some(edges),
        _ => None,
    }
}

/// A tensor that is zero but at some evenly spaced positions along each axis.
#[derive(Clone)]
struct Term<'b> {
    /// The elements there are this `part` of `content`.
    content: Expr<'b>,
    part: Vec<Span>,
    /// Where they lie in the block.
    place: Vec<Span>,
}

impl<'b> Term<'b> {
    /// A term with no padding.
    fn whole(content: Expr<'b>) -> Term<'b> {
        let all = Vec::from_iter(content.shape().iter().map(|&length| Span::new(0, length)));
        Term { content, part: all.clone(), place: all }
    }

    /// It looks through pads, and through the reshapes between them that add or drop axes of length
    /// one.
    fn of(value: Expr<'b>) -> Term<'b> {
        let long = |shape: &[usize]| Vec::from_iter((0..shape.len()).filter(|&at| shape[at] != 1));
        let lengths = |shape: &[usize]| Vec::from_iter(long(shape).into_iter().map(|at| shape[at]));
        let mut content = value;
        let mut place = Term::whole(value).place;
        loop {
            let shape = content.shape();
            let op = content.op();
            if let Some(edges) = zero_padding(&op) {
                content = content.args()[0];
                let inner = content.shape();
                let spans = place.iter_mut().filter(|span| span.length != 1);
                for (span, axis) in spans.zip(long(&shape)) {
                    *span = within(*span, edges[axis].span(inner[axis]));
                }
            } else if matches!(op, Op::Reshape(_))
                && lengths(&content.args()[0].shape()) == lengths(&shape)
            {
                content = content.args()[0];
            } else {
                let held = Shape::from_iter(place.iter().map(|span| span.length));
                return Term { place, ..Term::whole(content.reshape(&held)) };
            }
        }
    }

    fn elements(&self) -> usize {
        self.place.iter().map(|span| span.length).product()
    }

    /// Which of its positions along `axis` lie in `range`, if any do.
    fn inside(&self, axis: usize, range: Span) -> Option<Span> {
        let Span { start, length, step } = self.place[axis];
        let before = |position: usize| position.saturating_sub(start).div_ceil(step).min(length);
        let first = before(range.start);
        let end = before(range.end());
        (first < end).then(|| Span::new(first, end - first))
    }

    /// Its part in the block that `range` cuts out along `axis`.
    fn clipped(&self, axis: usize, range: Span) -> Option<Term<'b>> {
        let inside = self.inside(axis, range)?;
        let mut term = self.clone();
        term.part[axis] = within(self.part[axis], inside);
        term.place[axis] = within(self.place[axis], inside);
        term.place[axis].start -= range.start;
        Some(term)
    }

    /// Its elements, without padding.
    fn unpadded(&self) -> Expr<'b> {
        self.content.apply(Op::Slice(self.part[..].into()))
    }

    fn padded(&self, shape: &[usize]) -> Expr<'b> {
        let edges = self.place.iter().zip(shape).map(|(&span, &length)| Edge::around(span, length));
        self.unpadded().apply(Op::Pad(edges.collect(), Scalar::integer(self.content.dtype(), 0)))
    }

    /// The same, once an `axis` of this `length` is folded into rows of `stride`. It must lie in
    /// one column, or else fill the axis.
    fn folded(&self, axis: usize, length: usize, stride: usize) -> Term<'b> {
        let span = self.place[axis];
        let mut content = self.unpadded();
        let halves = if span.length == length {
            let rows = length.div_ceil(stride);
            let edge = Edge { after: rows * stride - length, ..Edge::default() };
            content = content.pad(axis, edge, Scalar::integer(content.dtype(), 0));
            [Span::new(0, rows), Span::new(0, stride)]
        } else {
            [Span::new(span.start / stride, span.length), Span::new(span.start % stride, 1)]
        };
        let mut place = self.place.clone();
        place.splice(axis..=axis, halves);
        let held = Shape::from_iter(place.iter().map(|span| span.length));
        Term { place, ..Term::whole(content.reshape(&held)) }
    }
}

/// A part of a sum's result.
struct Block<'b> {
    builder: &'b Builder,
    ty: Type,
}

/// The two sides of a block along an axis.
struct Cut {
    axis: usize,
    sides: [Span; 2],
}

impl<'b> Block<'b> {
    fn is_plain(&self, terms: &[Term<'b>]) -> bool {
        let own: usize = terms.iter().map(Term::elements).sum();
        terms.len() <= FEW || terms.len() * self.ty.elements() <= SPARSEST * own
    }

    fn with_type(&self, ty: Type) -> Block<'b> {
        Block { builder: self.builder, ty }
    }

    /// The sum of `terms`, and of +0 if the block `has_lost` any.
    fn sum(&self, mut terms: Vec<Term<'b>>, has_lost: bool) -> Expr<'b> {
        if self.is_plain(&terms) {
            let zero = has_lost.then(|| self.builder.fill(0.0, &self.ty));
            let padded = terms.iter().map(|term| term.padded(&self.ty.shape));
            return padded
                .chain(zero)
                .reduce(|sum, term| sum + term)
                .expect("it has or lost a term");
        }
        if let Some(Cut { axis, sides }) = self.best_cut(&terms) {
            let mut parts = Vec::new();
            for side in sides {
                let own = Vec::from_iter(terms.iter().filter_map(|term| term.clipped(axis, side)));
                let has_lost = has_lost || own.len() < terms.len();
                let sum = self.with_type(self.ty.with_length(axis, side.length)).sum(own, has_lost);
                // One wide concat becomes a shallower tree than nested pairs are.
                if sum.op() == Op::Concat(axis) {
                    parts.extend(sum.args());
                } else {
                    parts.push(sum);
                }
            }
            return self.builder.add(Op::Concat(axis), &parts);
        }
        if let Some(sum) = (0..self.ty.rank()).find_map(|axis| self.folded(&terms, axis, has_lost))
        {
            return sum;
        }
        let later = terms.split_off(terms.len() / 2);
        let earlier = Term::whole(self.sum(terms, has_lost));
        self.sum([earlier].into_iter().chain(later).collect(), false)
    }

    /// Of the cuts at the middle of an axis and at the terms' median start and end, the one that
    /// leaves the least to add.
    fn best_cut(&self, terms: &[Term<'b>]) -> Option<Cut> {
        let mut best = None;
        let mut least = MOST_LEFT;
        for (axis, &length) in self.ty.shape.iter().enumerate() {
            let median = |bound: fn(Span) -> usize| {
                let mut bounds = Vec::from_iter(terms.iter().map(|term| bound(term.place[axis])));
                *bounds.select_nth_unstable(terms.len() / 2).1
            };
            let positions = [length / 2, median(|span| span.start), median(Span::end)];
            for at in positions.into_iter().filter(|at| (1..length).contains(at)) {
                let sides = [Span::new(0, at), Span::new(at, length - at)];
                let counts = sides
                    .map(|side| terms.iter().filter_map(|term| term.inside(axis, side)).count());
                let padded = counts[0] * at + counts[1] * (length - at);
                let left = padded as f64 / (terms.len() * length) as f64;
                let splits_few = counts[0] + counts[1] <= terms.len() + terms.len() / SPLIT_ONE_IN;
                if splits_few && left < least {
                    least = left;
                    best = Some(Cut { axis, sides });
                }
            }
        }
        best
    }

    /// The sum, if the terms have one stride along `axis`. In rows of that stride each is a column,
    /// which a cut can part from the others.
    fn folded(&self, terms: &[Term<'b>], axis: usize, has_lost: bool) -> Option<Expr<'b>> {
        let length = self.ty.shape[axis];
        let mut spans = (terms.iter().map(|term| term.place[axis]))
            .filter(|span| span.length > 1 && span.length < length);
        let stride = spans.next()?.step;
        if stride == 1 || spans.any(|span| span.step != stride) {
            return None;
        }
        let rows = length.div_ceil(stride);
        let mut folded = self.ty.with_length(axis, rows);
        folded.shape.insert(axis + 1, stride);
        let terms = terms.iter().map(|term| term.folded(axis, length, stride)).collect();
        let sum = self.with_type(folded).sum(terms, has_lost);
        let flat = sum.reshape(&self.ty.with_length(axis, rows * stride).shape);
        Some(flat.slice(axis, Span::new(0, length)))
    }
}
