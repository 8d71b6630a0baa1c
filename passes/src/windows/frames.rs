//! Cropping and padding at once.

use gradloom_ir::{Edge, Expr, Op, Scalar, Span};

/// A stretch of an axis, which may reach past either end.
pub(super) struct Frame {
    pub axis: usize,
    pub start: isize,
    pub length: usize,
}

/// What `frames` show of `x`, with zeros past its ends. It takes one slice and one pad at most.
pub(super) fn reframe<'b>(x: Expr<'b>, frames: impl IntoIterator<Item = Frame>) -> Expr<'b> {
    let shape = x.shape();
    let whole = Vec::from_iter(shape.iter().map(|&length| Span::new(0, length)));
    let mut spans = whole.clone();
    let mut edges = vec![Edge::default(); shape.len()];
    for Frame { axis, start, length } in frames {
        let inside = |position: isize| position.clamp(0, shape[axis] as isize) as usize;
        let first = inside(start);
        let shown = inside(start + length as isize) - first;
        let before = (-start).clamp(0, length as isize) as usize;
        spans[axis] = Span::new(first, shown);
        edges[axis] = Edge { before, after: length - before - shown, between: 0 };
    }
    let sliced = if spans == whole { x } else { x.apply(Op::Slice(spans.into())) };
    if edges.iter().all(|&edge| edge == Edge::default()) {
        return sliced;
    }
    sliced.apply(Op::Pad(edges.into(), Scalar::integer(x.dtype(), 0)))
}
