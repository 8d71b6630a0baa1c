//! A folded dot in pieces that fit a budget of memory, with the same bits.
//!
//! ```text
//! sum = 0
//! for each few taps of the outermost fold:
//!     piece = the dot with those taps of the filter alone, under the other folds
//!     for each of the taps, in ascending order:
//!         sum += its part of the piece, at the positions on which it falls
//! ```
//!
//! A piece of one tap that is still too large is cut in the same way. A fold's sums start from +0,
//! so the zeros around a term change none of them.
//!
//! Each fold that is cut holds two sums as large as its result. So the result is made in a few
//! *slabs*, along the batch or the channels, which take turns with that memory.

use super::folded_dot::{Fold, FoldedDot, axis_after};
use gradloom_ir::{Edge, Expr, Op, Scalar, Span, Type, Window};

/// As many as one concat joins.
const SLABS: usize = 4;

/// No piece has more than `budget` elements of windows, unless it has only one tap of each fold.
pub(super) fn in_pieces<'b>(folded: &FoldedDot<'b>, budget: usize) -> Expr<'b> {
    let shape = folded.shape();
    let length = |label: usize| shape[axis_after(&folded.folds, label)];
    let longest = folded.unfolded_labels().max_by_key(|&label| length(label));
    let Some(label) = longest.filter(|&label| length(label) > 1) else {
        return by_taps(folded, budget);
    };
    let thickness = length(label).div_ceil(SLABS);
    let count = length(label).div_ceil(thickness);
    let slabs = (0..length(label)).step_by(thickness).map(|start| {
        let slab = Span::new(start, thickness.min(length(label) - start));
        // Otherwise the last additions would fuse into the concat, and need their pieces at once.
        by_taps(&folded.narrowed(label, slab), budget / count).apply(Op::Barrier)
    });
    folded.builder().add(Op::Concat(axis_after(&folded.folds, label)), &Vec::from_iter(slabs))
}

fn by_taps<'b>(folded: &FoldedDot<'b>, budget: usize) -> Expr<'b> {
    let is_too_large = folded.window_elements() > budget;
    let Some((fold, inner)) = folded.folds.split_last().filter(|_| is_too_large) else {
        return folded.fold(folded.sum_of(|dot| dot.build()));
    };
    let size = fold.window.size;
    let taps_at_once = (budget / (folded.window_elements() / size)).max(1);
    let builder = folded.builder();
    let axis = axis_after(inner, fold.label());
    let ty = Type::new(folded.dtype().accumulator(), &folded.shape());
    let mut sum = builder.fill(0.0, &ty);
    for first in (0..size).step_by(taps_at_once) {
        if let Err(cause) = builder.check_size() {
            return builder.fail(cause);
        }
        if first > 0 {
            // Otherwise the additions of many pieces would fuse, and need them all at once.
            sum = sum.apply(Op::Barrier);
        }
        let taps = Span::new(first, taps_at_once.min(size - first));
        let piece = FoldedDot { folds: inner.into(), ..folded.narrowed(fold.tap_label(), taps) };
        let piece = by_taps(&piece, budget);
        for tap in 0..taps.length {
            let Some(Landing { windows, positions }) = Landing::of(fold, first + tap) else {
                continue;
            };
            let part = piece.slice(axis + 1, Span::new(tap, 1)).slice(axis, windows);
            let part = part.reshape(&ty.with_length(axis, windows.length).shape).cast(ty.dtype);
            let edge = Edge::around(positions, fold.kept.len());
            sum = sum + part.pad(axis, edge, Scalar::integer(ty.dtype, 0));
        }
    }
    sum.cast(folded.dtype())
}

/// The windows in which one tap falls on a kept position, and those positions.
struct Landing {
    windows: Span,
    positions: Span,
}

impl Landing {
    fn of(fold: &Fold, tap: usize) -> Option<Landing> {
        let Window { stride, dilation, .. } = fold.window;
        let offset = tap * dilation;
        let windows_before = |position: usize| position.saturating_sub(offset).div_ceil(stride);
        let first = windows_before(fold.kept.start);
        let length = windows_before(fold.kept.end).min(fold.count).saturating_sub(first);
        (length > 0).then(|| Landing {
            windows: Span::new(first, length),
            positions: Span {
                start: first * stride + offset - fold.kept.start,
                length,
                step: stride,
            },
        })
    }
}
