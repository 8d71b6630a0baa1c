//! The order in which cotangents add up. It is part of Exact's bits, so it must never change.
//!
//! A value's terms arrive from its last use to its first, and within one use from the first operand
//! to the last. Each joins the running sum as it arrives, so none has to be kept. Terms that are
//! zero outside a stretch of one axis, as those of slices are, wait until the end. If their
//! stretches lie along one axis and do not overlap, they are placed side by side and added as one
//! term. Otherwise they are added in their order of arrival, and rewriting keeps that from costing
//! the whole size for each (`rewrite/padded_sums.rs`).
//!
//! A scan's terms arrive as those of its unrolled steps would. See `control/reverse_scan.rs`.

use crate::control::{Steps, looped, scan};
use gradloom_ir::{Edge, Expr, Op, Scalar};

/// Adding it changes nothing, where adding +0 would turn -0 into +0.
pub(super) const NO_TERM: f64 = -0.0;

/// The terms of one value's cotangent so far.
#[derive(Clone, Default)]
pub(super) struct Cotangent<'b> {
    pub sum: Option<Expr<'b>>,
    /// In their order of arrival.
    pub waiting: Vec<Waiting<'b>>,
}

/// What waits until the end.
#[derive(Clone)]
pub(super) enum Waiting<'b> {
    One(Stretch<'b>),
    /// The stretches that each step of a loop gives, with their contents stacked.
    EachStep(Steps, Vec<(Place, Expr<'b>)>),
}

/// A term that is zero outside one place.
#[derive(Clone, Copy)]
pub(super) struct Stretch<'b> {
    pub place: Place,
    pub content: Expr<'b>,
    padded: Expr<'b>,
}

/// Where a stretch lies: between so many zeros along `axis`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub axis: usize,
    pub before: usize,
    pub after: usize,
    /// Whether it stands for several that lie side by side, as the slices of a loop do.
    pub is_several: bool,
}

impl<'b> Cotangent<'b> {
    pub fn of(term: Option<Expr<'b>>) -> Cotangent<'b> {
        let mut cotangent = Cotangent::default();
        term.into_iter().for_each(|term| cotangent.add(term));
        cotangent
    }

    pub fn is_empty(&self) -> bool {
        self.sum.is_none() && self.waiting.is_empty()
    }

    pub fn add(&mut self, term: Expr<'b>) {
        match Stretch::of(term) {
            Some(stretch) => self.waiting.push(Waiting::One(stretch)),
            None => self.sum = Some(plus(self.sum, term)),
        }
    }

    pub fn add_stretch(&mut self, place: Place, content: Expr<'b>) {
        self.waiting.push(Waiting::One(Stretch { place, content, padded: place.pad(content) }));
    }

    pub fn append(&mut self, later: Cotangent<'b>) {
        self.sum = later.sum.map(|term| plus(self.sum, term)).or(self.sum);
        self.waiting.extend(later.waiting);
    }

    /// What waits, unless some of that comes from a loop.
    pub fn stretches(&self) -> Option<Vec<Stretch<'b>>> {
        let stretch = |waiting: &Waiting<'b>| match waiting {
            Waiting::One(stretch) => Some(*stretch),
            Waiting::EachStep(..) => None,
        };
        self.waiting.iter().map(stretch).collect()
    }

    pub fn total(&self) -> Option<Expr<'b>> {
        let last = match self.waiting.last() {
            None => return self.sum,
            Some(Waiting::One(stretch)) => stretch.padded,
            Some(Waiting::EachStep(_, stacks)) => stacks[0].1,
        };
        last.builder.within(last.node().context(), || {
            match self.stretches().and_then(side_by_side) {
                Some(joined) => Some(plus(self.sum, joined)),
                None => self.total_in_order(),
            }
        })
    }

    /// The total, given that stretches overlap.
    pub fn total_in_order(&self) -> Option<Expr<'b>> {
        self.waiting.iter().fold(self.sum, |sum, waiting| {
            Some(match waiting {
                Waiting::One(stretch) => plus(sum, stretch.place.as_term(stretch.padded)),
                Waiting::EachStep(steps, stacks) => {
                    let (places, stacks): (Vec<Place>, Vec<_>) = stacks.iter().copied().unzip();
                    let term = |position: usize, content| {
                        places[position].as_term(places[position].pad(content))
                    };
                    plus_each_step(sum, *steps, &stacks, term)
                }
            })
        })
    }
}

fn plus<'b>(sum: Option<Expr<'b>>, term: Expr<'b>) -> Expr<'b> {
    sum.map_or(term, |sum| sum + term)
}

/// `sum`, to which each step adds a `term` for each of `stacks`, given its position and its slice.
pub(super) fn plus_each_step<'b>(
    sum: Option<Expr<'b>>,
    steps: Steps,
    stacks: &[Expr<'b>],
    term: impl Fn(usize, Expr<'b>) -> Expr<'b>,
) -> Expr<'b> {
    let builder = stacks[0].builder;
    let nothing = || term(0, builder.fill(0.0, &stacks[0].ty().row())).like(NO_TERM);
    let start = [sum.unwrap_or_else(nothing)];
    let step = looped(builder, &start, stacks, |state, slices| {
        let terms = slices.iter().enumerate().map(|(position, &slice)| term(position, slice));
        vec![terms.fold(state[0], |sum, term| sum + term)]
    });
    scan(steps, &start, stacks, step)[0]
}

impl Place {
    /// The place between `edges`, if they leave a stretch of one axis.
    pub fn between(edges: &[Edge]) -> Option<Place> {
        let mut real = edges.iter().enumerate().filter(|&(_, &edge)| edge != Edge::default());
        let (axis, &Edge { before, after, between }) = real.next()?;
        let is_stretch = between == 0 && real.next().is_none();
        is_stretch.then_some(Place { axis, before, after, is_several: false })
    }

    fn pad(self, content: Expr<'_>) -> Expr<'_> {
        let edge = Edge { before: self.before, after: self.after, between: 0 };
        content.pad(self.axis, edge, Scalar::integer(content.dtype(), 0))
    }

    /// Several stretches that are added one by one also add each other's zeros.
    fn as_term(self, padded: Expr<'_>) -> Expr<'_> {
        if self.is_several { padded + 0.0 } else { padded }
    }
}

impl<'b> Stretch<'b> {
    fn of(padded: Expr<'b>) -> Option<Stretch<'b>> {
        let Op::Pad(edges, value) = padded.op() else { return None };
        let place = Place::between(&edges).filter(|_| value.to_f64() == 0.0)?;
        Some(Stretch { place, content: padded.args()[0], padded })
    }

    fn end(&self) -> usize {
        self.padded.shape()[self.place.axis] - self.place.after
    }
}

/// The sum of several stretches as one concat, if they allow it.
fn side_by_side(mut stretches: Vec<Stretch<'_>>) -> Option<Expr<'_>> {
    stretches.sort_by_key(|stretch| (stretch.place.before, stretch.end()));
    let Stretch { padded, place: Place { axis, is_several, .. }, .. } = stretches[0];
    let are_apart =
        stretches.is_sorted_by(|a, b| b.place.axis == a.place.axis && a.end() <= b.place.before);
    if !are_apart || (stretches.len() == 1 && !is_several) {
        return None;
    }
    let builder = padded.builder;
    let ty = padded.ty();
    let gap = |start: usize, end: usize| {
        (start < end).then(|| builder.fill(0.0, &ty.with_length(axis, end - start)))
    };
    let mut parts = Vec::new();
    let mut end = 0;
    for stretch in stretches {
        parts.extend(gap(end, stretch.place.before).into_iter().chain([stretch.content]));
        end = stretch.end();
    }
    parts.extend(gap(end, ty.shape[axis]));
    Some(if let [only] = parts[..] { only } else { builder.add(Op::Concat(axis), &parts) })
}
