//! Copying a block of any view into rows of wide numbers.
//!
//! Each vector of columns is assembled in one of three ways:
//!
//! - If the source has it in one piece, it is loaded.
//! - If the source runs the other way, squares of vectors are transposed in registers.
//! - Otherwise it is picked from a few loads, as for the windows of a convolution, whose rows end
//!   anywhere in a vector. Which lanes come from which load is the same for every row.

use crate::backend::cpu::element::Element;
use crate::backend::cpu::simd::Job;
use crate::backend::cpu::stage::pieces;
use crate::backend::cpu::strided::transposed;
use crate::backend::cpu::vector::{MOST_LANES, Vector, prefetch};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::BLOCK;
use std::ops::Range;

/// How many rows ahead a copy asks for. The processor does not foresee rows that are far apart.
const ROWS_AHEAD: usize = 8;
/// How many rows are picked together, so that they share the loading of the lanes.
const PICKED_ROWS: usize = 4;
/// The most vectors in a row, at the narrowest SIMD level.
const MOST_VECTORS: usize = BLOCK / 4;

/// Copies `source[start + majors[i] + minors[j]]` to row `i` and column `j` of a matrix that is
/// stored as panels of `panel` columns, one after another. Rows are filled up to whole vectors.
pub struct Pack<'p> {
    pub source: &'p [u8],
    pub start: isize,
    pub majors: &'p [isize],
    pub minors: &'p [isize],
    pub target: &'p mut [u8],
    pub panel: usize,
}

/// A [`Pack`] with the types of its elements.
struct Packing<'p, T: Element> {
    source: &'p [T],
    start: isize,
    majors: &'p [isize],
    target: &'p mut [T::Wide],
    panel: usize,
}

/// One load of a vector that is picked, and the lanes that it serves.
#[derive(Clone, Copy, Default)]
struct Pick {
    minor: isize,
    lanes: [i32; MOST_LANES],
}

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) {
        let Pack { start, majors, minors, panel, .. } = self;
        let source = cast_slice(self.source);
        let target = cast_slice_mut(self.target);
        let mut packing = Packing::<T> { source, start, majors, target, panel };
        // For each vector of columns in one piece: its first minor, and its place in the target.
        let mut whole = [(0, 0); MOST_VECTORS];
        let mut whole_count = 0;
        // For each square's worth of rows, whether the source has them side by side.
        let mut is_square = [false; MOST_VECTORS];
        for (which, rows) in pieces(0..majors.len(), V::LANES).enumerate() {
            is_square[which] = is_run(&majors[rows.end.saturating_sub(V::LANES)..rows.end], V::LANES);
        }
        let lowest = start + majors.iter().fold(isize::MAX, |lowest, &major| lowest.min(major));
        let highest = start + majors.iter().fold(isize::MIN, |highest, &major| highest.max(major));
        // The minors at which a vector can be loaded in every row.
        let loadable = -lowest..source.len() as isize - highest - V::LANES as isize + 1;

        let mut picks = [Pick::default(); MOST_LANES];
        for (which, minors) in minors.chunks(V::LANES).enumerate() {
            let column = which * V::LANES;
            let first = column / panel * panel * majors.len() + column % panel;
            if is_run(minors, V::LANES) {
                whole[whole_count] = (minors[0], first);
                whole_count += 1;
                continue;
            }
            let mut pick_count = 0;
            for (rows, &is_square) in pieces(0..majors.len(), V::LANES).zip(&is_square) {
                if is_square {
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { packing.turn::<V>(rows.end - V::LANES, minors, first) };
                } else if loadable.is_empty() {
                    packing.copy_singly(rows, minors, first, V::LANES);
                } else {
                    if pick_count == 0 {
                        pick_count = plan_picks(minors, loadable.end - 1, V::LANES, &mut picks);
                    }
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { packing.pick::<V>(rows, &picks[..pick_count], first) };
                }
            }
        }
        // SAFETY: the caller vouches for the instructions.
        unsafe { packing.copy::<V>(&whole[..whole_count]) };
    }
}

/// Whether there are `count` offsets, and each follows the one before.
#[inline(always)]
fn is_run(offsets: &[isize], count: usize) -> bool {
    offsets.len() == count
        && (1..count).fold(true, |is_run, at| is_run & (offsets[at] == offsets[0] + at as isize))
}

/// Covers `minors` with loads of `lanes` elements, none of which begins after `last`, and gives
/// their number.
#[inline(always)]
fn plan_picks(minors: &[isize], last: isize, lanes: usize, picks: &mut [Pick]) -> usize {
    const COVERED: isize = isize::MAX;
    let mut open = [COVERED; MOST_LANES];
    open[..minors.len()].copy_from_slice(minors);
    let mut count = 0;
    loop {
        let lowest = open.iter().fold(COVERED, |lowest, &minor| lowest.min(minor));
        if lowest == COVERED {
            return count;
        }
        let pick = &mut picks[count];
        pick.minor = lowest.min(last);
        for (lane, minor) in pick.lanes.iter_mut().zip(&mut open) {
            let is_served = *minor < pick.minor + lanes as isize;
            *lane = if is_served { (*minor - pick.minor) as i32 } else { -1 };
            *minor = if is_served { COVERED } else { *minor };
        }
        count += 1;
    }
}

impl<T: Element> Packing<'_, T> {
    /// Where `lanes` elements of the source begin.
    #[inline(always)]
    fn line(&self, major: isize, minor: isize, lanes: usize) -> *const T {
        self.source[(self.start + major + minor) as usize..][..lanes].as_ptr()
    }

    /// Where `lanes` elements of a row of the target begin.
    #[inline(always)]
    fn slots(&mut self, row: usize, first: usize, lanes: usize) -> *mut T::Wide {
        self.target[first + row * self.panel..][..lanes].as_mut_ptr()
    }

    /// Copies the vectors that are in one piece, row by row.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    unsafe fn copy<V: Vector<T::Wide>>(&mut self, vectors: &[(isize, usize)]) {
        let majors = if vectors.is_empty() { &[] } else { self.majors };
        for (row, &major) in majors.iter().enumerate() {
            let ahead = majors.get(row + ROWS_AHEAD).map_or(0, |later| later - major);
            for &(minor, first) in vectors {
                let line = self.line(major, minor, V::LANES);
                prefetch(line.wrapping_offset(ahead));
                // SAFETY: the caller vouches for the instructions, and each place is a vector long.
                unsafe { V::load(line).store(self.slots(row, first, V::LANES)) };
            }
        }
    }

    /// Transposes the square of one vector of columns that begins at `row`.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn turn<V: Vector<T::Wide>>(&mut self, row: usize, minors: &[isize], first: usize) {
        // The next lines are likely to be as far on again.
        let ahead = minors.get(1).map_or(0, |second| (second - minors[0]) * V::LANES as isize);
        // SAFETY: the caller vouches for the instructions, and each place is a vector long.
        unsafe {
            let mut square = [V::splat(Default::default()); MOST_LANES];
            for lane in 0..V::LANES {
                let line = self.line(self.majors[row], minors[lane.min(minors.len() - 1)], V::LANES);
                prefetch(line.wrapping_offset(ahead));
                square[lane] = V::load(line);
            }
            let square = transposed(square);
            for lane in 0..V::LANES {
                square[lane].store(self.slots(row + lane, first, V::LANES));
            }
        }
    }

    /// Assembles one vector of each of `rows`.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn pick<V: Vector<T::Wide>>(&mut self, rows: Range<usize>, picks: &[Pick], first: usize) {
        for few in pieces(rows, PICKED_ROWS) {
            // A last row is repeated, to make up the number.
            let row = |at: usize| (few.start + at).min(few.end - 1);
            // SAFETY: the caller vouches for the instructions, and each place is a vector long.
            unsafe {
                let mut vectors = [V::splat(Default::default()); PICKED_ROWS];
                for pick in picks {
                    for at in 0..PICKED_ROWS {
                        let line = self.line(self.majors[row(at)], pick.minor, V::LANES);
                        vectors[at] = vectors[at].pick(V::load(line), &pick.lanes);
                    }
                }
                for at in 0..PICKED_ROWS {
                    vectors[at].store(self.slots(row(at), first, V::LANES));
                }
            }
        }
    }

    /// The same, from a source that has no room for a vector's load.
    fn copy_singly(&mut self, rows: Range<usize>, minors: &[isize], first: usize, lanes: usize) {
        for row in rows {
            let start = self.start + self.majors[row];
            let element = |&minor: &isize| self.source[(start + minor) as usize].widen();
            let slots = &mut self.target[first + row * self.panel..][..lanes];
            for (lane, slot) in slots.iter_mut().enumerate() {
                *slot = minors.get(lane).map(element).unwrap_or_default();
            }
        }
    }
}
