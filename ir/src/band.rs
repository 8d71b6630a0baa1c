//! The terms of a dot that are real, where an operand is padded only to make the dot rectangular.

use crate::{Contraction, Type};

/// The terms for which `window + tap * dilation` is from `start` to before `end`.
///
/// A transposed convolution is computed as a convolution of a padded image, though its definition
/// has no terms in the padding. They are zeros, which only an infinite or NaN factor can tell from
/// absent ones. So kernels multiply them, and a sum that comes out NaN is taken again with just the
/// terms that are in all of the dot's bands.
///
/// Only planning makes bands, so derivatives, batching and saved graphs never meet one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Band {
    /// The result's label that counts the windows.
    pub window: usize,
    /// The summed label that counts the positions within a window.
    pub tap: usize,
    /// The distance between neighbouring taps.
    pub dilation: usize,
    /// The first position that is not padding.
    pub start: usize,
    /// The first position of the padding after it.
    pub end: usize,
}

impl Contraction {
    /// The same for a block of the iteration space, which starts at `first` of each label.
    pub fn of_block(&self, first: impl Fn(usize) -> usize) -> Contraction {
        let shifted = |&band: &Band| {
            let offset = first(band.window) + first(band.tap) * band.dilation;
            let [start, end] = [band.start, band.end].map(|edge| edge.saturating_sub(offset));
            Band { start, end, ..band }
        };
        Contraction { bands: self.bands.iter().map(shifted).collect(), ..self.clone() }
    }

    /// Whether some term of an `element` of the result lies outside a band. If none does, a sum that
    /// is NaN need not be taken again.
    pub fn reaches_padding(&self, space: &Type, element: usize) -> bool {
        let result = Type::new(space.dtype, &space.shape[..self.rank]);
        self.bands.iter().any(|band| {
            let [_, length, step] = result.around(band.window);
            let first = element / step % length;
            let last = first + space.shape[band.tap].saturating_sub(1) * band.dilation;
            first < band.start || last >= band.end
        })
    }

    /// An `element` of the result, as the sum of `product` over its terms that are in all bands.
    ///
    /// Elements and terms are numbered in row-major order of their labels in `space`.
    pub fn sum_in_bands(
        &self,
        space: &Type,
        element: usize,
        mut product: impl FnMut(usize) -> f64,
    ) -> f64 {
        let depth: usize = space.shape[self.rank..].iter().product();
        let mut sum = 0.0;
        for term in 0..depth {
            let along = |label: usize| {
                let [_, length, step] = space.around(label);
                (element * depth + term) / step % length
            };
            let holds = |band: &Band| {
                let position = along(band.window) + along(band.tap) * band.dilation;
                (band.start..band.end).contains(&position)
            };
            if self.bands.iter().all(holds) {
                sum += product(term);
            }
            if sum.is_nan() {
                break;
            }
        }
        sum
    }
}
