//! A folded dot as ordinary convolutions, in which each position gathers its own terms.
//!
//! At stride one, that is a convolution of the padded image with the reversed filter:
//!
//! ```text
//! result[m] = sum over k of image[m - k * dilation] * filter[k]
//! ```
//!
//! At a greater stride, a tap `k = j * stride + r` reaches only the positions of its *phase* `r`.
//! Each phase is a convolution at stride one with its own taps, and the phases are then
//! interleaved, so no work goes into zeros between the image's elements:
//!
//! ```text
//! phases[m, r] = sum over j of image[m - j * dilation] * filter[j * stride + r]
//! result[m * stride + r * dilation] += phases[m, r]
//! ```
//!
//! Phases with equally many taps share a dot, so there are at most two for each axis. This is the
//! polyphase decomposition of signal processing, also known as sub-pixel convolution.
//!
//! A filter that is longer than the image would multiply mostly padding, so there the two swap
//! roles.
//!
//! The folded dot has no terms in that padding. A [`Band`] says so, and keeps an infinite factor
//! from making NaNs of them.

use super::folded_dot::{Dot, Fold, FoldedDot, axis_after};
use super::frames::{Frame, reframe};
use gradloom_ir::{Band, Expr, Op, Span, Window};
use std::ops::Range;

/// The image and the filter swap roles only if that saves this factor of work, since the filter is
/// then the one that is read with padding.
const WORTH_SWAPPING: f64 = 2.0;

/// Neighbouring phases of one fold that have equally many taps.
#[derive(Clone)]
struct Group<'f> {
    fold: &'f Fold,
    phases: Range<usize>,
    taps: usize,
}

/// The convolution's multiplications, as a multiple of the dot's. The rest are by padding.
pub(super) fn work_factor(folded: &FoldedDot<'_>) -> f64 {
    folded.folds.iter().map(Fold::work_factor).product()
}

pub(super) fn convolve<'b>(folded: &FoldedDot<'b>) -> Expr<'b> {
    let mut folded = folded.clone();
    for number in 0..folded.folds.len() {
        let fold = &folded.folds[number];
        if fold.work_factor() > WORTH_SWAPPING * fold.swapped().work_factor() {
            folded.swap(number);
        }
    }
    let folded = &folded;
    let mut result = all_phases(folded, &[]);
    let mut frames = Vec::new();
    for (done, fold) in folded.folds.iter().enumerate() {
        result = interleave(result, axis_after(&folded.folds[..done], fold.label()), fold);
        frames.push(Frame {
            axis: axis_after(&folded.folds, fold.label()),
            start: fold.kept.start as isize - (fold.steps().start * fold.window.stride) as isize,
            length: fold.kept.len(),
        });
    }
    reframe(result, frames)
}

impl Fold {
    fn work_factor(&self) -> f64 {
        self.steps().len() as f64 / self.count as f64
    }

    /// How many phases have a tap.
    fn phases(&self) -> usize {
        self.window.size.min(self.window.stride)
    }

    /// The values of `m` at which some phase is kept, or else one value.
    fn steps(&self) -> Range<usize> {
        let Window { stride, dilation, .. } = self.window;
        let first = self.kept.start.saturating_sub((self.phases() - 1) * dilation).div_ceil(stride);
        first..self.kept.end.div_ceil(stride).max(first + 1)
    }

    fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        let Window { size, stride, .. } = self.window;
        let longer = Group { fold: self, phases: 0..size % stride, taps: size / stride + 1 };
        let shorter = Group { fold: self, phases: size % stride..stride, taps: size / stride };
        [longer, shorter].into_iter().filter(|group| !group.phases.is_empty() && group.taps > 0)
    }
}

impl Group<'_> {
    /// The stretch of the image's `axis` that its windows cover.
    fn frame(&self, axis: usize) -> Frame {
        let steps = self.fold.steps();
        let halo = (self.taps - 1) * self.fold.window.dilation;
        Frame { axis, start: steps.start as isize - halo as isize, length: halo + steps.len() }
    }
}

/// `phases[m, r]` for the groups that are `chosen` of the first folds, and all of the others.
fn all_phases<'b>(folded: &FoldedDot<'b>, chosen: &[Group<'_>]) -> Expr<'b> {
    let Some(fold) = folded.folds.get(chosen.len()) else {
        return folded.sum_of(|dot| convolution(dot.clone(), chosen));
    };
    let parts = fold.groups().map(|group| all_phases(folded, &[chosen, &[group]].concat()));
    match Vec::from_iter(parts)[..] {
        [only] => only,
        ref parts => parts[0].builder.add(Op::Concat(fold.tap_label()), parts),
    }
}

/// `phases[m, r]` for one group of each fold.
fn convolution<'b>(mut dot: Dot<'b>, groups: &[Group<'_>]) -> Expr<'b> {
    for factor in &mut dot.factors {
        let own = groups.iter().filter(|group| factor.labels.contains(&group.fold.label()));
        let frames = own.map(|group| group.frame(factor.axis_of(group.fold.label())));
        factor.value = reframe(factor.value, frames);
    }

    let mut bands = Vec::new();
    for group @ &Group { fold, ref phases, taps } in groups {
        let Window { stride, dilation, .. } = fold.window;
        let summed = dot.fresh_label();

        let image = dot.factor_mut(fold.label());
        let axis = image.axis_of(fold.label());
        let windows = Window { axis, size: taps, stride: 1, dilation };
        image.value = image.value.apply(Op::Unfold(windows));
        image.labels.insert(axis + 1, summed);
        let frame = group.frame(axis);
        let Range { start, end } = frame.shown(fold.count);
        if end - start < frame.length && image.value.dtype().is_float() {
            bands.push(Band { window: fold.label(), tap: summed, dilation, start, end });
        }

        let filter = dot.factor_mut(fold.tap_label());
        let axis = filter.axis_of(fold.tap_label());
        let reach = (taps - 1) * stride + phases.len();
        filter.narrow(fold.tap_label(), Span::new(phases.start, reach));
        let by_phase = Window { axis, size: phases.len(), stride, dilation: 1 };
        filter.value = filter.value.apply(Op::Unfold(by_phase)).apply(Op::Reverse(axis));
        filter.labels.insert(axis, summed);
    }
    dot.build_within(bands)
}

/// Merges the axes of `m` and `r`, from `axis` on.
fn interleave<'b>(phases: Expr<'b>, axis: usize, fold: &Fold) -> Expr<'b> {
    let window = Window { axis, size: fold.phases(), ..fold.window };
    let length = (fold.steps().len() - 1) * window.stride + window.reach();
    let are_side_by_side = window.size == window.stride && window.reach() == window.size;
    if !are_side_by_side {
        return phases.apply(Op::Fold(window, length));
    }
    let mut shape = phases.shape();
    shape.remove(axis + 1);
    shape[axis] = length;
    phases.reshape(&shape)
}
