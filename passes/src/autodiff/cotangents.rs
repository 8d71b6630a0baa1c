//! The order in which cotangents add up. It is part of Exact's bits, so it must never change.
//!
//! A value's terms arrive from its last use to its first, and within one use from the first operand
//! to the last. Each joins the running sum as it arrives, so none has to be kept. Terms that are
//! zero outside a stretch of one axis, as those of slices are, wait until the end. If their
//! stretches lie along one axis and do not overlap, they are placed side by side and added as one
//! term. Otherwise they are added in their order of arrival, and rewriting keeps that from costing
//! the whole size for each (`rewrite/padded_sums.rs`).

use gradloom_ir::{Edge, Expr, Op};

/// The terms of one value's cotangent so far.
#[derive(Default)]
pub(super) struct Cotangent<'b> {
    sum: Option<Expr<'b>>,
    stretches: Vec<Stretch<'b>>,
}

/// A term that is zero outside `start..end` along `axis`.
#[derive(Clone, Copy)]
struct Stretch<'b> {
    padded: Expr<'b>,
    axis: usize,
    start: usize,
    end: usize,
}

impl<'b> Cotangent<'b> {
    pub fn add(&mut self, term: Expr<'b>) {
        match Stretch::of(term) {
            Some(stretch) => self.stretches.push(stretch),
            None => self.sum = Some(self.sum.map_or(term, |sum| sum + term)),
        }
    }

    pub fn total(self) -> Option<Expr<'b>> {
        let Some(last) = self.stretches.last().map(|stretch| stretch.padded) else {
            return self.sum;
        };
        last.builder.within(last.node().context(), || {
            let terms = match side_by_side(self.stretches.clone()) {
                Some(joined) => vec![joined],
                None => self.stretches.iter().map(|stretch| stretch.padded).collect(),
            };
            self.sum.into_iter().chain(terms).reduce(|sum, term| sum + term)
        })
    }
}

impl<'b> Stretch<'b> {
    fn of(padded: Expr<'b>) -> Option<Stretch<'b>> {
        let Op::Pad(edges, value) = padded.op() else { return None };
        let mut real = edges.iter().enumerate().filter(|&(_, &edge)| edge != Edge::default());
        let (axis, edge) = real.next()?;
        let is_stretch = value.to_f64() == 0.0 && edge.between == 0 && real.next().is_none();
        is_stretch.then(|| Stretch {
            padded,
            axis,
            start: edge.before,
            end: padded.shape()[axis] - edge.after,
        })
    }
}

/// The sum of several stretches as one concat, if they allow it.
fn side_by_side(mut stretches: Vec<Stretch<'_>>) -> Option<Expr<'_>> {
    stretches.sort_by_key(|stretch| (stretch.start, stretch.end));
    if stretches.len() < 2 || !stretches.is_sorted_by(|a, b| a.axis == b.axis && a.end <= b.start) {
        return None;
    }
    let Stretch { padded, axis, .. } = stretches[0];
    let builder = padded.builder;
    let ty = padded.ty();
    let gap = |start: usize, end: usize| {
        (start < end).then(|| builder.fill(0.0, &ty.with_length(axis, end - start)))
    };
    let mut parts = Vec::new();
    let mut end = 0;
    for stretch in stretches {
        parts.extend(gap(end, stretch.start).into_iter().chain(stretch.padded.args()));
        end = stretch.end;
    }
    parts.extend(gap(end, ty.shape[axis]));
    Some(builder.add(Op::Concat(axis), &parts))
}
