//! Cropping and padding at once.

use gradloom_ir::{Edge, Expr, Op, Scalar, Span};
use std::ops::Range;

/// A stretch of an axis, which may reach past either end.
pub(super) struct Frame {
    pub axis: usize,
    pub start: isize,
    pub length: usize,
}

impl Frame {
    /// Its positions that lie within an axis of `length`.
    pub fn shown(&self, length: usize) -> Range<usize> {
        let own = |position: isize| (position - self.start).clamp(0, self.length as isize) as usize;
        own(0)..own(length as isize)
    }
}

/// What `frames` show of `x`, with zeros past its ends. It takes one slice and one pad at most.
pub(super) fn reframe<'b>(x: Expr<'b>, frames: impl IntoIterator<Item = Frame>) -> Expr<'b> {
    let shape = x.shape();
    let whole = Vec::from_iter(shape.iter().map(|&length| Span::new(0, length)));
    let mut spans = whole.clone();
    let mut edges = vec![Edge::default(); shape.len()];
    for frame @ Frame { axis, start, length } in frames {
        let shown = frame.shown(shape[axis]);
        spans[axis] = Span::new(start.clamp(0, shape[axis] as isize) as usize, shown.len());
        edges[axis] = Edge { before: shown.start, after: length - shown.end, between: 0 };
    }
    let sliced = if spans == whole { x } else { x.apply(Op::Slice(spans.into())) };
    if edges.iter().all(|&edge| edge == Edge::default()) {
        return sliced;
    }
    sliced.apply(Op::Pad(edges.into(), Scalar::integer(x.dtype(), 0)))
}
