//! A folded dot in pieces that fit a budget of memory, with the same bits.
//!
//! ```text
//! sum = 0
//! for each tap of the outermost fold, in ascending order:
//!     piece = the dot with that tap of the filter alone, under the other folds
//!     sum += the piece, at the positions on which the tap falls
//! ```
//!
//! A piece that is still too large is cut in the same way. A fold's sums start from +0, so the
//! zeros around a piece change none of them.

use super::folded_dot::{Fold, FoldedDot, axis_after};
use gradloom_ir::{Edge, Expr, Op, Scalar, Span, Type, Window};

/// The windows of a piece may be so many times as large as the operands and the result together.
const MOST_GROWTH: usize = 2;
/// Fewer elements than this are not worth more kernels.
const FEW_ELEMENTS: usize = 1 << 14;

/// The most elements that the windows of one piece may have.
pub(super) fn budget(folded: &FoldedDot<'_>) -> usize {
    let result_elements: usize = folded.shape().iter().product();
    FEW_ELEMENTS.max(MOST_GROWTH.saturating_mul(folded.operand_elements() + result_elements))
}

pub(super) fn by_taps<'b>(folded: &FoldedDot<'b>, budget: usize) -> Expr<'b> {
    let is_too_large = folded.window_elements() > budget;
    let Some((fold, inner)) = folded.folds.split_last().filter(|_| is_too_large) else {
        return folded.fold(folded.sum_of(|dot| dot.build()));
    };
    let builder = folded.builder();
    let axis = axis_after(inner, fold.label());
    let ty = Type::new(folded.dtype().accumulator(), &folded.shape());
    let mut sum = builder.fill(0.0, &ty);
    for tap in 0..fold.window.size {
        if let Err(cause) = builder.check_size() {
            return builder.fail(cause);
        }
        let Some(Landing { windows, positions }) = Landing::of(fold, tap) else { continue };
        let mut piece = FoldedDot { dots: folded.dots.clone(), folds: inner.into() };
        for dot in &mut piece.dots {
            dot.factor_mut(fold.label()).narrow(fold.label(), windows);
            dot.factor_mut(fold.tap_label()).narrow(fold.tap_label(), Span::new(tap, 1));
        }
        let piece = by_taps(&piece, budget).reshape(&ty.with_length(axis, windows.length).shape);
        let edge = Edge::around(positions, fold.kept.len());
        let term = piece.cast(ty.dtype).pad(axis, edge, Scalar::integer(ty.dtype, 0));
        // Without the barrier many additions would fuse, and need all their pieces at once.
        sum = (sum + term).apply(Op::Barrier);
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
