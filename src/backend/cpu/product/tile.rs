//! The GEMM microkernel: a tile of sums in registers, accumulated over one block of the depth.
//!
//! Each step of the depth loads a few vectors of a packed panel, broadcasts one element of each
//! row, and adds their outer product to the sums with fused multiply-adds.

use crate::backend::cpu::element::{Element, Wide};
use crate::backend::cpu::prefetch::Stream;
use crate::backend::cpu::simd::Job;
use crate::backend::cpu::vector::{MOST_LANES, Vector};
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::Range;

/// The rows of a whole tile.
pub const TILE_ROWS: usize = 6;
/// The widest panel of any SIMD level. Tasks and scratch memory are measured in these, so that a
/// plan is the same on every machine.
pub const WIDEST_PANEL: usize = 4 * MOST_LANES;
/// The steps of the depth between two turns of the prefetches.
pub const STEPS_PER_TURN: usize = 16;

/// Asks how many columns the widest tile has.
pub struct PanelWidth;

impl Job for PanelWidth {
    type Output = usize;

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) -> usize {
        V::ACROSS * V::LANES
    }
}

/// One block of a group of rows times packed columns.
pub struct Multiply<'m> {
    pub left: &'m [u8],
    /// Where each row begins in `left`.
    pub starts: &'m [isize],
    /// Panels of `depth` rows.
    pub right: &'m [u8],
    pub depth: usize,
    pub columns: usize,
    /// A stack whose levels have a row for each of `starts`, `pitch` elements apart.
    pub sums: &'m mut [u8],
    pub pitch: usize,
    /// The levels that the block's sums take in, and then replace.
    pub levels: Range<usize>,
    /// What to fetch meanwhile.
    pub ahead: Stream<'m>,
}

impl Job for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(mut self) {
        // Halves were widened on the way here, so their copies of these loops would never run.
        if const { size_of::<T>() < size_of::<T::Wide>() } {
            unreachable!("tiles are of wide numbers");
        }
        let mut row = 0;
        while row < self.starts.len() {
            // SAFETY: the caller vouches for the instructions.
            row += unsafe {
                match self.starts.len() - row {
                    // Two tiles of four rows are faster than one of six and one of two.
                    4 | 5 | 8 => self.strip::<T::Wide, V, 4>(row),
                    TILE_ROWS.. => self.strip::<T::Wide, V, TILE_ROWS>(row),
                    2.. => self.strip::<T::Wide, V, 2>(row),
                    _ => self.strip::<T::Wide, V, 1>(row),
                }
            };
        }
    }
}

impl Multiply<'_> {
    /// Computes `ROWS` rows from `row`, and gives their number.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    unsafe fn strip<N: Wide, V: Vector<N>, const ROWS: usize>(&mut self, row: usize) -> usize {
        let vectors = self.columns.div_ceil(V::LANES);
        let mut vector = 0;
        while vector < vectors {
            // SAFETY: the caller vouches for `V`'s instructions.
            vector += unsafe {
                match vectors - vector {
                    4.. if const { V::ACROSS == 4 } => self.tile::<N, V, ROWS, 4>(row, vector),
                    3 if const { V::ACROSS == 4 } => self.tile::<N, V, ROWS, 3>(row, vector),
                    2.. => self.tile::<N, V, ROWS, 2>(row, vector),
                    _ => self.tile::<N, V, ROWS, 1>(row, vector),
                }
            };
        }
        ROWS
    }

    /// Computes `VECTORS` vectors of those rows from `vector`, and gives their number.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn tile<N: Wide, V: Vector<N>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        row: usize,
        vector: usize,
    ) -> usize {
        let depth = self.depth;
        let panel = V::ACROSS * V::LANES;
        let width = VECTORS * V::LANES;
        let mut left = [std::ptr::null::<N>(); ROWS];
        for at in 0..ROWS {
            left[at] =
                cast_slice::<_, N>(self.left)[self.starts[row + at] as usize..][..depth].as_ptr();
        }
        let first = vector / V::ACROSS * depth * panel + vector % V::ACROSS * V::LANES;
        let right = cast_slice::<_, N>(self.right)[first..][..(depth - 1) * panel + width].as_ptr();
        let stack = cast_slice_mut::<_, N>(self.sums);
        let pitch = self.pitch;
        let rows = self.starts.len();
        let mut level = |level: usize| {
            stack[(level * rows + row) * pitch + vector * V::LANES..][..(ROWS - 1) * pitch + width]
                .as_mut_ptr()
        };
        // SAFETY: the caller vouches for the instructions, and each pointer stays within the slice
        // that it came from.
        unsafe {
            let mut sums = [[V::splat(N::default()); VECTORS]; ROWS];
            let mut ahead = self.ahead;
            let mut step = 0;
            while step < depth {
                ahead.turn();
                let pause = depth.min(step + STEPS_PER_TURN);
                while step < pause {
                    let mut terms = [V::splat(N::default()); VECTORS];
                    for across in 0..VECTORS {
                        terms[across] = V::load(right.add(step * panel + across * V::LANES));
                    }
                    for at in 0..ROWS {
                        let factor = V::splat(*left[at].add(step));
                        for across in 0..VECTORS {
                            sums[at][across] = factor.fused(terms[across], sums[at][across]);
                        }
                    }
                    step += 1;
                }
            }
            self.ahead = ahead;
            for earlier in self.levels.clone().rev() {
                let earlier = level(earlier);
                for at in 0..ROWS {
                    for across in 0..VECTORS {
                        sums[at][across] = sums[at][across]
                            .add(V::load(earlier.add(at * pitch + across * V::LANES)));
                    }
                }
            }
            let result = level(self.levels.start);
            for at in 0..ROWS {
                for across in 0..VECTORS {
                    sums[at][across].store(result.add(at * pitch + across * V::LANES));
                }
            }
        }
        VECTORS
    }
}
