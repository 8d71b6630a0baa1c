//! Copying a block of any view into rows of wide numbers.
//!
//! Each vector of columns is assembled in one of three ways:
//!
//! - If the source has it in one piece, it is loaded.
//! - If the source runs the other way, squares of vectors are transposed in registers.
//! - Otherwise it is picked from a few loads, as for the windows of a convolution, whose rows end
//!   anywhere in a vector. Which lanes come from which load is the same for every row.

use crate::backend::cpu::element::Element;
use crate::backend::cpu::layout::extremes;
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

/// A [`Pack`] whose bounds have been checked: the source has an element at each sum of a major and
/// a minor, and the target has room for each row's vectors.
struct Packing<'p, T: Element> {
    /// The source at `start`.
    origin: *const T,
    majors: &'p [isize],
    target: *mut T::Wide,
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
        let source: &[T] = cast_slice(self.source);
        let target: &mut [T::Wide] = cast_slice_mut(self.target);
        let place = |column: usize| column / panel * panel * majors.len() + column % panel;
        // The minors at which there is an element in every row, and those at which there is a
        // vector.
        let (lowest, highest) = extremes(majors);
        let readable = -(start + lowest)..source.len() as isize - (start + highest);
        let loadable = readable.start..readable.end - (V::LANES as isize - 1);
        let (lowest, highest) = extremes(minors);
        assert!(readable.contains(&lowest) && readable.contains(&highest), "a view is in bounds");
        let last_vector = place((minors.len() - 1) / V::LANES * V::LANES);
        assert!(last_vector + (majors.len() - 1) * panel + V::LANES <= target.len());
        let origin = source.as_ptr().wrapping_offset(start);
        let packing = Packing { origin, majors, target: target.as_mut_ptr(), panel };

        // For each vector of columns in one piece: its first minor, and its place in the target.
        let mut whole = [(0, 0); MOST_VECTORS];
        let mut whole_count = 0;
        // For each square's worth of rows, whether the source has them side by side.
        let mut is_square = [false; MOST_VECTORS];
        for (which, rows) in pieces(0..majors.len(), V::LANES).enumerate() {
            is_square[which] =
                is_run(&majors[rows.end.saturating_sub(V::LANES)..rows.end], V::LANES);
        }
        let mut picks = [Pick::default(); MOST_LANES];
        for (which, minors) in minors.chunks(V::LANES).enumerate() {
            let first = place(which * V::LANES);
            if is_run(minors, V::LANES) {
                whole[whole_count] = (minors[0], first);
                whole_count += 1;
                continue;
            }
            // A last column is repeated, to fill the vector.
            let filled = std::array::from_fn(|lane| minors[lane.min(minors.len() - 1)]);
            let mut pick_count = 0;
            for (rows, &is_square) in pieces(0..majors.len(), V::LANES).zip(&is_square) {
                if !is_square && !loadable.is_empty() && pick_count == 0 {
                    pick_count = plan_picks(filled, loadable.end - 1, V::LANES, &mut picks);
                }
                // SAFETY: the caller vouches for the instructions. The rows, the minors and the
                // place are this job's, and each pick begins at a loadable minor.
                unsafe {
                    match (is_square, pick_count) {
                        (true, _) => packing.turn::<V>(rows.end - V::LANES, &filled, first),
                        (false, 0) => packing.copy_singly(rows, &filled[..V::LANES], first),
                        (false, _) => packing.pick::<V>(rows, &picks[..pick_count], first),
                    }
                }
            }
        }
        // SAFETY: the caller vouches for the instructions, and these vectors are this job's.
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
fn plan_picks(minors: [isize; MOST_LANES], last: isize, lanes: usize, picks: &mut [Pick]) -> usize {
    const COVERED: isize = isize::MAX;
    let mut open = minors;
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

/// # Safety
/// Each method needs the processor to have `V`'s instructions. Its rows and minors must be the
/// job's, and `first` the place of one of its vectors.
#[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
impl<T: Element> Packing<'_, T> {
    #[inline(always)]
    fn line(&self, major: isize, minor: isize) -> *const T {
        self.origin.wrapping_offset(major + minor)
    }

    #[inline(always)]
    fn slots(&self, row: usize, first: usize) -> *mut T::Wide {
        self.target.wrapping_add(first + row * self.panel)
    }

    /// Copies the vectors that are in one piece, row by row.
    #[inline(always)]
    unsafe fn copy<V: Vector<T::Wide>>(&self, vectors: &[(isize, usize)]) {
        let majors = if vectors.is_empty() { &[] } else { self.majors };
        for (row, &major) in majors.iter().enumerate() {
            let ahead = majors.get(row + ROWS_AHEAD).map_or(0, |later| later - major);
            for &(minor, first) in vectors {
                let line = self.line(major, minor);
                prefetch(line.wrapping_offset(ahead));
                // SAFETY: each lane's minor is one of the job's, so all are in bounds.
                unsafe { V::load(line).store(self.slots(row, first)) };
            }
        }
    }

    /// Transposes a square from `row`, whose majors must be neighbours.
    #[inline(always)]
    unsafe fn turn<V: Vector<T::Wide>>(
        &self,
        row: usize,
        minors: &[isize; MOST_LANES],
        first: usize,
    ) {
        let major = self.majors[row];
        // The next lines are likely to be as far on again.
        let ahead = (minors[1] - minors[0]) * V::LANES as isize;
        // SAFETY: each lane's major is one of the job's, so all are in bounds.
        unsafe {
            let mut square = [V::splat(Default::default()); MOST_LANES];
            for lane in 0..V::LANES {
                let line = self.line(major, minors[lane]);
                prefetch(line.wrapping_offset(ahead));
                square[lane] = V::load(line);
            }
            let square = transposed(square);
            for lane in 0..V::LANES {
                square[lane].store(self.slots(row + lane, first));
            }
        }
    }

    /// Assembles one vector of each of `rows`. Each pick must have a vector in every row.
    #[inline(always)]
    unsafe fn pick<V: Vector<T::Wide>>(&self, rows: Range<usize>, picks: &[Pick], first: usize) {
        for few in pieces(rows, PICKED_ROWS) {
            // A last row is repeated, to make up the number.
            let row = |at: usize| (few.start + at).min(few.end - 1);
            let majors: [isize; PICKED_ROWS] = std::array::from_fn(|at| self.majors[row(at)]);
            // SAFETY: the caller vouches for the picks, and the rows are the job's.
            unsafe {
                let mut vectors = [V::splat(Default::default()); PICKED_ROWS];
                for pick in picks {
                    for at in 0..PICKED_ROWS {
                        let line = V::load(self.line(majors[at], pick.minor));
                        vectors[at] = vectors[at].pick(line, &pick.lanes);
                    }
                }
                for at in 0..PICKED_ROWS {
                    vectors[at].store(self.slots(row(at), first));
                }
            }
        }
    }

    /// The same from a source that has no room for a vector's load, with a minor for each lane.
    unsafe fn copy_singly(&self, rows: Range<usize>, minors: &[isize], first: usize) {
        for row in rows {
            for (lane, &minor) in minors.iter().enumerate() {
                // SAFETY: the row, the minor and the place are the job's.
                unsafe {
                    let element = self.line(self.majors[row], minor).read();
                    self.slots(row, first).add(lane).write(element.widen());
                }
            }
        }
    }
}
