//! Products with quantised weights, which are unpacked a few rows at a time. Sums keep the
//! reference's order.

use super::Simd;
use super::element::Wide;
use super::memory::{LINE, Memory, View, carve, carved};
use super::reduce::{merged_levels, stack_height};
use super::stage::{Crew, Stage, piece, pieces};
use super::vector::prefetch;
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::format::Plane;
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Format, Offset};
use std::ops::Range;

/// The rows and the columns of a task, whose sums and unpacked weights stay in the first cache.
const HEIGHT: usize = 16;
const WIDTH: usize = 256;
/// The rows of weights that are unpacked together. It divides any depth.
const STEP: usize = Format::LEAST_BLOCK;
/// The rows of words by which prefetches lead loads.
const LEAD: usize = 4;

type Line = [f32; WIDTH];

/// All operands are dense, and the floats are f32.
pub struct QuantisedProduct {
    /// The rows, and then the parts of the weights.
    pub operands: Vec<View>,
    /// Rows, columns and depth.
    pub sizes: [usize; 3],
    /// It has no superblocks.
    pub format: Format,
    pub result: View,
    pub simd: Simd,
}

impl QuantisedProduct {
    /// The bytes of the unpacked weights, and of the stack of sums.
    fn parts(&self) -> [usize; 2] {
        let levels = stack_height(self.sizes[2].div_ceil(BLOCK)) + 1;
        [STEP, levels * HEIGHT].map(|lines| lines * size_of::<Line>())
    }

    /// Decodes the `weights` of one row from column `start` on.
    #[inline(always)]
    fn unpack(
        &self,
        [words, scales, offsets]: [&[u8]; 3],
        row: usize,
        start: usize,
        weights: &mut [f32],
    ) {
        let (format, pitch, width) = (self.format, self.sizes[1], weights.len());
        // A block is a power of two, which the compiler cannot know.
        let block = row >> format.block().ilog2();
        let field = |plane: Plane| {
            let (word, shift) = plane.locate(row - block * format.block());
            let first = (block * format.block_words() + word) * pitch + start;
            let words = &cast_slice::<_, u32>(words)[first..][..width];
            if shift == 0 {
                let lines = words.chunks(LINE / size_of::<u32>());
                lines.for_each(|line| prefetch(line.as_ptr().wrapping_add(LEAD * pitch)));
            }
            move |at: usize| (((words[at] >> shift) & plane.mask()) << plane.lowest) as i32
        };
        let first = row / format.group * pitch + start;
        let coefficients = Coefficients { format, scales, offsets, first };
        let mut planes = format.planes().map(field);
        match (planes.next(), planes.next()) {
            (Some(low), Some(high)) => coefficients.apply(|at| low(at) | high(at), weights),
            (low, _) => coefficients.apply(low.expect("a code has bits"), weights),
        }
    }

    /// Leaves the sums of some rows and columns at the front of `sums`.
    #[inline(always)]
    fn sum<'m>(
        &'m self,
        memory: &'m Memory<'_>,
        [rows, columns]: [&Range<usize>; 2],
        weights: &mut [Line],
        sums: &mut [Line],
    ) {
        let whole = |view: &'m View| memory.slice(view, 0..view.layout.elements());
        let operands = [0, 1, 2, 3].map(|at| self.operands.get(at).map_or(&[][..], whole));
        let [x, parts @ ..] = operands;
        let x: &[f32] = cast_slice(x);
        let depth = self.sizes[2];
        let height = rows.len();
        let width = columns.len().min(WIDTH);
        for (which, block) in pieces(0..depth, BLOCK).enumerate() {
            let levels = merged_levels(which, depth.div_ceil(BLOCK));
            let own = &mut sums[levels.end * height..][..height];
            own.fill([0.0; WIDTH]);
            for first in block.step_by(STEP) {
                for (row, weights) in (first..).zip(&mut *weights) {
                    self.unpack(parts, row, columns.start, &mut weights[..width]);
                }
                let weights = &weights[..STEP];
                for (sums, row) in own.iter_mut().zip(rows.clone()) {
                    let factors = &x[row * depth + first..][..STEP];
                    for at in 0..width {
                        sums[at] = (0..STEP)
                            .fold(sums[at], |sum, k| factors[k].mul_add(weights[k][at], sum));
                    }
                }
            }
            for level in levels.rev() {
                let (lower, upper) = sums[level * height..][..2 * height]
                    .as_flattened_mut()
                    .split_at_mut(height * WIDTH);
                lower.iter_mut().zip(upper).for_each(|(lower, upper)| *lower += *upper);
            }
        }
    }
}

/// Those of one group, from element `first` on.
struct Coefficients<'c> {
    format: Format,
    scales: &'c [u8],
    /// The zeros or the minimums.
    offsets: &'c [u8],
    first: usize,
}

impl Coefficients<'_> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "`code` takes the position too")]
    fn apply(&self, code: impl Fn(usize) -> i32, weights: &mut [f32]) {
        let (first, width) = (self.first, weights.len());
        let scales = &cast_slice::<_, f32>(self.scales)[first..][..width];
        match self.format.offset {
            Offset::Centre => {
                let centre = i32::from(self.format.centre());
                for at in 0..width {
                    weights[at] = (code(at) - centre) as f32 * scales[at];
                }
            }
            Offset::Zero => {
                let zeros = &self.offsets[first..][..width];
                for at in 0..width {
                    weights[at] = (code(at) - i32::from(zeros[at])) as f32 * scales[at];
                }
            }
            Offset::Minimum => {
                let minimums = &cast_slice::<_, f32>(self.offsets)[first..][..width];
                for at in 0..width {
                    weights[at] = code(at) as f32 * scales[at] - minimums[at];
                }
            }
        }
    }
}

impl Stage for QuantisedProduct {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [height, pitch, _] = self.sizes;
        let across = self.sizes[1].div_ceil(WIDTH);
        crew.share(height.div_ceil(HEIGHT) * across, &|task, scratch| {
            let rows = piece(height, HEIGHT, task / across);
            let columns = piece(pitch, WIDTH, task % across);
            let [weights, sums] =
                carve(scratch, self.parts()).map(|part| cast_slice_mut(part).as_chunks_mut().0);
            self.simd.run(
                #[inline(always)]
                || self.sum(memory, [&rows, &columns], weights, sums),
            );
            for (row, sums) in rows.zip(sums) {
                // SAFETY: each task has a rectangle of its own.
                let result = unsafe {
                    memory.slice_mut(
                        &self.result,
                        row * pitch + columns.start..row * pitch + columns.end,
                    )
                };
                cast_slice_mut::<_, f32>(result)
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(slot, sum)| *slot = sum.canonical());
            }
        });
    }
}
