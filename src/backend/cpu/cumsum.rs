//! Running sums, in the order of `interpreter::order::running`.
//!
//! ```text
//! totals = the sum of each block, from left to right        (this stage, for totals)
//! starts = the running sums of the totals                   (this algorithm again)
//! the running sums of each block, each plus its start       (this stage, for all)
//! ```
//!
//! Blocks do not wait for each other, so threads share even a single line. Where lines are
//! interleaved, neighbouring lines fill the lanes of a vector.

use super::Simd;
use super::element::{Wide, with_type};
use super::memory::{Memory, View};
use super::stage::{Crew, Stage, TASK, piece};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::DType;
use gradloom_ir::interpreter::order::BLOCK;
use std::ops::Range;

/// The most interleaved lines that a thread takes at once. Their sums stay in the nearest cache.
const STRIP: usize = 512;

/// Sums along the middle axis of dense, wide `[outer, length, inner]` terms.
pub struct RunningSums {
    pub terms: View,
    pub shape: [usize; 3],
    pub wanted: Wanted,
    pub result: View,
    pub simd: Simd,
}

pub enum Wanted {
    /// The last sum of each block.
    Totals,
    /// Every sum. If there are several blocks, `starts` has the running sums of their totals.
    All { starts: Option<View> },
}

/// One block of some neighbouring lines.
struct Tile {
    /// The block's number among those of all planes.
    number: usize,
    is_first: bool,
    /// Its rows of `inner` terms, among those of all planes.
    rows: Range<usize>,
    lines: Range<usize>,
}

impl RunningSums {
    fn tile(&self, task: usize) -> Tile {
        let [_, length, inner] = self.shape;
        let blocks = length.div_ceil(BLOCK);
        let strips = inner.div_ceil(STRIP);
        let number = task / strips;
        let plane_start = number / blocks * length;
        let rows = piece(length, BLOCK, number % blocks);
        Tile {
            number,
            is_first: rows.start == 0,
            rows: plane_start + rows.start..plane_start + rows.end,
            lines: piece(inner, STRIP, task % strips),
        }
    }

    /// The tile's positions in one row of the terms, the totals or the starts.
    fn positions(&self, tile: &Tile, row: usize) -> Range<usize> {
        let start = row * self.shape[2];
        start + tile.lines.start..start + tile.lines.end
    }

    /// The sums of all blocks before a tile, if there are any and they are wanted.
    fn starts<'m, N: Wide>(&'m self, memory: &'m Memory<'_>, tile: &Tile) -> Option<&'m [N]> {
        match &self.wanted {
            Wanted::All { starts: Some(starts) } if !tile.is_first => {
                Some(cast_slice(memory.slice(starts, self.positions(tile, tile.number - 1))))
            }
            _ => None,
        }
    }

    /// # Safety
    /// The tile belongs to the calling task alone.
    #[inline(always)]
    unsafe fn sum<N: Wide>(&self, memory: &Memory<'_>, tile: &Tile, sums: &mut [N]) {
        let terms = |positions| cast_slice::<u8, N>(memory.slice(&self.terms, positions));
        let results = |positions| {
            // SAFETY: only the tile's own positions are asked for, and one slice at a time.
            cast_slice_mut::<u8, N>(unsafe { memory.slice_mut(&self.result, positions) })
        };
        let starts = self.starts::<N>(memory, tile);
        let finished =
            |sum: N, line: usize| starts.map_or(sum, |starts| starts[line].plus(sum)).canonical();
        let wants_all = matches!(self.wanted, Wanted::All { .. });

        if self.shape[2] == 1 {
            let terms = terms(tile.rows.clone());
            let mut sum = terms[0];
            if wants_all {
                let results = results(tile.rows.clone());
                results[0] = finished(sum, 0);
                for (result, &term) in results[1..].iter_mut().zip(&terms[1..]) {
                    sum = sum.plus(term);
                    *result = finished(sum, 0);
                }
            } else {
                sums[0] = terms[1..].iter().fold(sum, |sum, &term| sum.plus(term));
            }
        } else {
            for row in tile.rows.clone() {
                let terms = terms(self.positions(tile, row));
                if row == tile.rows.start {
                    sums.copy_from_slice(terms);
                } else {
                    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(term));
                }
                if wants_all {
                    let results = results(self.positions(tile, row)).iter_mut().zip(&*sums);
                    results.enumerate().for_each(|(line, (to, &sum))| *to = finished(sum, line));
                }
            }
        }
        if !wants_all {
            results(self.positions(tile, tile.number)).copy_from_slice(sums);
        }
    }
}

impl Stage for RunningSums {
    fn scratch_bytes(&self) -> usize {
        STRIP * self.result.dtype.size()
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [outer, length, inner] = self.shape;
        let tiles = outer * length.div_ceil(BLOCK) * inner.div_ceil(STRIP);
        let task_tiles = TASK.div_ceil(length.min(BLOCK) * inner.min(STRIP));
        crew.share_pieces(tiles, task_tiles, &|numbers, scratch| {
            with_type!(N = wide self.result.dtype, {
                let sums: &mut [N] = cast_slice_mut(&mut scratch[..self.scratch_bytes()]);
                self.simd.run(
                    #[inline(always)]
                    || {
                        for tile in numbers.map(|number| self.tile(number)) {
                            // SAFETY: each task has tiles of its own.
                            unsafe { self.sum(memory, &tile, &mut sums[..tile.lines.len()]) };
                        }
                    },
                );
            });
        });
    }
}
