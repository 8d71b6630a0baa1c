//! Folds, which add up overlapping windows (col2im), along several axes at once.
//!
//! Neither the windows nor the result of any but the last fold exists whole. For two folds, the
//! first along the rows of an image:
//!
//! ```text
//! for each task (a few planes, or a band of rows of one), in parallel:
//!     for each horizontal position in a window:
//!         for each vertical position:
//!             compute that position of the windows that reach the band, on a tape
//!             add it to the partial sums, shifted down
//!         add the partial sums to the band, shifted right
//!     store the part of the band that is kept
//! ```
//!
//! Each sum meets its terms by ascending position in the window, as the interpreter's does.

use super::Simd;
use super::casts::cast;
use super::element::{Wide, with_type};
use super::layout::{Axis, MemoryLayout};
use super::memory::{LINE, Memory, View, carve, carved};
use super::stage::{Crew, Stage, piece, pieces};
use super::strided;
use super::tape::{TILE, Tape, Tile};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{DType, Shape, Span, Window};
use std::ops::Range;

/// About how many sums a task has, so that those of all folds stay in the L1 cache.
const SUMS: usize = 3 * TILE;

/// One of the folds.
#[derive(Clone, Copy)]
pub struct Level {
    /// Its axis is one of the result's.
    pub window: Window,
    /// The dtype that its sums are rounded to before the next fold, unless it is the wide one.
    pub rounding: Option<DType>,
}

pub struct Fold {
    /// The windows. Their axes are the position in the window for each of `levels`, and then the
    /// result's, with the windows in place of each folded axis.
    terms: Tape,
    /// The last fold first.
    levels: Vec<Level>,
    shape: Shape,
    /// The part of each axis that is stored.
    kept: Vec<Span>,
    /// The first folded axis, along which bands are cut.
    banded: usize,
    /// How many planes a task takes. A plane is all of the axes from `banded` on.
    planes: usize,
    /// How many rows of a plane it takes.
    rows: usize,
    result: View,
    simd: Simd,
}

/// Some rows of some planes. If there are several planes, it has all of their rows.
#[derive(Clone)]
struct Band {
    planes: Range<usize>,
    rows: Range<usize>,
}

impl Fold {
    /// Folds into `shape`, of which `kept` has all but parts of folded axes, in steps of one.
    pub fn new(
        terms: Tape,
        levels: Vec<Level>,
        shape: Shape,
        kept: Vec<Span>,
        result: View,
        simd: Simd,
    ) -> Fold {
        let banded = levels.iter().map(|level| level.window.axis).min().expect("there is a fold");
        let row: usize = shape[banded + 1..].iter().product();
        let all_planes: usize = shape[..banded].iter().product();
        let rows = (SUMS / row).clamp(1, shape[banded]);
        let planes = (SUMS / (shape[banded] * row)).clamp(1, all_planes);
        Fold { terms, levels, shape, kept, banded, planes, rows, result, simd }
    }

    /// The bytes of one fold's sums for a task.
    fn level_bytes(&self) -> usize {
        let row: usize = self.shape[self.banded + 1..].iter().product();
        (self.planes * self.rows * row * self.result.dtype.size()).next_multiple_of(LINE)
    }

    /// The bytes of the sums of all folds, of rounded sums, and of the tape.
    fn parts(&self) -> [usize; 3] {
        let rounds = self.levels.iter().any(|level| level.rounding.is_some());
        let rounded = if rounds { self.level_bytes() } else { 0 };
        [self.levels.len() * self.level_bytes(), rounded, self.terms.scratch_bytes()]
    }

    /// The length of an axis in the result of the fold at `level`. One past the last level are the
    /// terms.
    fn length(&self, axis: usize, level: usize) -> usize {
        let later = self.levels[..level].iter().find(|later| later.window.axis == axis);
        later.map_or(self.shape[axis], |later| later.window.count(self.shape[axis]))
    }

    fn extent(&self, axes: Range<usize>, level: usize) -> usize {
        axes.map(|axis| self.length(axis, level)).product()
    }

    /// Leaves a band of the fold at `level` at the front of `sums`, and gives its number of
    /// elements. `taps` is the row-major position in the windows of the later folds.
    fn add_up<N: Wide>(
        &self,
        level: usize,
        taps: usize,
        band: &Band,
        memory: &Memory<'_>,
        [sums, rounded, scratch]: [&mut [u8]; 3],
    ) -> usize {
        let Level { window, rounding } = self.levels[level];
        let rank = self.shape.len();
        let (own, below) = sums.split_at_mut(self.level_bytes());
        let inner = self.extent(window.axis + 1..rank, level);
        let lines = band.planes.len() * band.rows.len();
        let count = lines * self.extent(self.banded + 1..rank, level);
        let own = &mut cast_slice_mut::<_, N>(own)[..count];
        own.fill(N::default());

        let all_windows = self.length(window.axis, level + 1);
        let is_banded = window.axis == self.banded;
        let reached = if is_banded { band.rows.clone() } else { 0..self.shape[window.axis] };
        for tap in 0..window.size {
            let shift = tap * window.dilation;
            let before = |end: usize| end.saturating_sub(shift).div_ceil(window.stride);
            let windows = before(reached.start)..before(reached.end).min(all_windows);
            if windows.is_empty() {
                continue;
            }
            let axis =
                |length: usize, step: usize| Axis { length, stride: (step * inner) as isize };
            let first = windows.start * window.stride + shift - reached.start;
            let places = MemoryLayout::new(
                (first * inner) as isize,
                [
                    axis(count / (reached.len() * inner), reached.len()),
                    axis(windows.len(), if windows.len() > 1 { window.stride } else { 1 }),
                    Axis { length: inner, stride: 1 },
                ],
            );
            let rows = if is_banded { windows } else { band.rows.clone() };
            let source = Band { planes: band.planes.clone(), rows };
            let taps = taps * window.size + tap;
            if level + 1 < self.levels.len() {
                let parts = [&mut *below, &mut *rounded, &mut *scratch];
                let terms = self.add_up::<N>(level + 1, taps, &source, memory, parts);
                self.add(own, &places, 0, &cast_slice(below)[..terms]);
                continue;
            }
            let row = self.extent(self.banded + 1..rank, level + 1);
            let plane = taps * self.extent(0..self.banded, 0) + source.planes.start;
            let start = (plane * self.length(self.banded, level + 1) + source.rows.start) * row;
            for tile in pieces(0..places.elements(), TILE) {
                let starts = [start + tile.start];
                // SAFETY: the tape stores nothing.
                let terms =
                    unsafe { self.terms.run(Tile::unseeded(&starts, tile.len()), memory, scratch) };
                self.add(own, &places, tile.start, cast_slice(terms));
            }
        }
        if let Some(dtype) = rounding {
            let rounded = &mut rounded[..count * dtype.size()];
            cast(self.simd, N::DTYPE, dtype, cast_slice(own), rounded);
            cast(self.simd, dtype, N::DTYPE, rounded, cast_slice_mut(own));
        }
        count
    }

    /// Adds `terms` to the sums at `places`, from position `first` of those.
    fn add<N: Wide>(&self, sums: &mut [N], places: &MemoryLayout, first: usize, terms: &[N]) {
        self.simd.run(
            #[inline(always)]
            || {
                places.runs(
                    first..first + terms.len(),
                    #[inline(always)]
                    |run, offset, stride| {
                        let sums = &mut sums[offset as usize..];
                        let add = |(sum, &term): (&mut N, &N)| *sum = sum.plus(term);
                        match stride as usize {
                            1 => sums.iter_mut().zip(&terms[run]).for_each(add),
                            step => sums.iter_mut().step_by(step).zip(&terms[run]).for_each(add),
                        }
                    },
                )
            },
        );
    }

    /// Stores what is kept of a band's `sums`.
    ///
    /// # Safety
    /// The band belongs to the calling task alone.
    unsafe fn store<N: Wide>(&self, band: &Band, sums: &[N], memory: &Memory<'_>) {
        let kept_rows = self.kept[self.banded];
        let rows = band.rows.start.max(kept_rows.start)..band.rows.end.min(kept_rows.end());
        let rank = self.shape.len();
        let pitch = |axis: usize| self.extent(axis + 1..rank, 0);
        let within = self.banded + 1..rank;
        let skipped: usize = within.clone().map(|axis| self.kept[axis].start * pitch(axis)).sum();
        let axis = |length: usize, pitch: usize| Axis { length, stride: pitch as isize };
        let row = pitch(self.banded);
        let outer = [axis(band.planes.len(), band.rows.len() * row), axis(rows.len(), row)];
        let inner = within.clone().map(|at| axis(self.kept[at].length, pitch(at)));
        let start = (rows.start - band.rows.start) * row + skipped;
        let layout = MemoryLayout::new(start as isize, outer.into_iter().chain(inner));

        let kept_row: usize = within.map(|axis| self.kept[axis].length).product();
        let first =
            (band.planes.start * kept_rows.length + rows.start - kept_rows.start) * kept_row;
        let count = layout.elements();
        // SAFETY: these are the band's positions, which the caller has to itself.
        let result = unsafe { memory.slice_mut(&self.result, first..first + count) };
        let result: &mut [N] = cast_slice_mut(result);
        self.simd.run(
            #[inline(always)]
            || {
                layout.runs(
                    0..count,
                    #[inline(always)]
                    |places, offset, stride| {
                        strided::gather(&mut result[places], sums, offset, stride)
                    },
                );
                result.iter_mut().for_each(|sum| *sum = sum.canonical());
            },
        );
    }
}

impl Stage for Fold {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let planes = self.extent(0..self.banded, 0);
        let rows = match self.planes {
            1 => self.kept[self.banded],
            _ => Span::new(0, self.shape[self.banded]),
        };
        let bands = rows.length.div_ceil(self.rows);
        crew.share(planes.div_ceil(self.planes) * bands, &|task, scratch| {
            let own = piece(rows.length, self.rows, task % bands);
            let band = Band {
                planes: piece(planes, self.planes, task / bands),
                rows: rows.start + own.start..rows.start + own.end,
            };
            let [sums, rounded, scratch] = carve(scratch, self.parts());
            with_type!(N = wide self.result.dtype, {
                self.add_up::<N>(0, 0, &band, memory, [&mut *sums, rounded, scratch]);
                // SAFETY: each task has a band of its own.
                unsafe { self.store::<N>(&band, cast_slice(sums), memory) };
            });
        });
    }
}
