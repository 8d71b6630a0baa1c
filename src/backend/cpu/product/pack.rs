//! Copying a block of any view into rows of wide numbers.

use crate::backend::cpu::element::{Element, Wide};
use crate::backend::cpu::simd::Job;
use crate::backend::cpu::vector::{MOST_LANES, Vector, prefetch};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::BLOCK;

/// `target[i * pitch + j] = source[start + majors[i] + minors[j]]`, with each row filled up to whole vectors.
pub struct Pack<'p> {
    pub source: &'p [u8],
    pub start: isize,
    pub majors: &'p [isize],
    pub minors: &'p [isize],
    pub target: &'p mut [u8],
    pub pitch: usize,
}

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) {
        let Pack { start, majors, minors, pitch, .. } = self;
        let (source, target): (&[T], &mut [T::Wide]) = (cast_slice(self.source), cast_slice_mut(self.target));
        let at = |major: isize, minor: isize| (start + major + minor) as usize;
        let is_vector =
            |offsets: &[isize]| offsets.len() == V::LANES && offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let gather = |row: &mut [T::Wide], major: isize, minors: &[isize]| {
            row.iter_mut().zip(minors).for_each(|(slot, &minor)| *slot = source[at(major, minor)].widen());
            row[minors.len()..].fill(Default::default());
        };
        let mut are_vectors = [false; BLOCK / 4];
        are_vectors.iter_mut().zip(minors.chunks(V::LANES)).for_each(|(slot, minors)| *slot = is_vector(minors));

        // Where the source runs the other way, squares of vectors are turned in registers.
        let squares = if are_vectors[0] { 0 } else { majors.chunks(V::LANES).take_while(|few| is_vector(few)).count() };
        for (group, minors) in minors.chunks(V::LANES).enumerate() {
            // The next lines are likely to be as far on again.
            let ahead = minors.get(1).map_or(0, |second| (second - minors[0]) * V::LANES as isize);
            for first in (0..squares).map(|square| square * V::LANES) {
                // SAFETY: the caller vouches for the instructions, and each slice is one vector long.
                unsafe {
                    let mut square = [V::splat(Default::default()); MOST_LANES];
                    for lane in 0..V::LANES {
                        let line = source[at(majors[first], minors[lane.min(minors.len() - 1)])..][..V::LANES].as_ptr();
                        prefetch(line.wrapping_offset(ahead));
                        square[lane] = V::load(line);
                    }
                    let square = transposed(square);
                    for lane in 0..V::LANES {
                        square[lane]
                            .store(target[(first + lane) * pitch + group * V::LANES..][..V::LANES].as_mut_ptr());
                    }
                }
            }
        }
        for (row, &major) in target.chunks_mut(pitch).zip(majors).skip(squares * V::LANES) {
            for ((row, minors), &is_vector) in
                row.chunks_exact_mut(V::LANES).zip(minors.chunks(V::LANES)).zip(&are_vectors)
            {
                if is_vector {
                    // SAFETY: the same.
                    unsafe { V::load(source[at(major, minors[0])..][..V::LANES].as_ptr()).store(row.as_mut_ptr()) };
                } else {
                    gather(row, major, minors);
                }
            }
        }
    }
}

/// Each round is a perfect shuffle, which moves one bit of an element's position from its row to its lane.
///
/// # Safety
/// The processor has `V`'s instructions.
#[inline(always)]
unsafe fn transposed<N: Wide, V: Vector<N>>(mut square: [V; MOST_LANES]) -> [V; MOST_LANES] {
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for row in 0..V::LANES / 2 {
            // SAFETY: the caller's promise.
            [square[2 * row], square[2 * row + 1]] = unsafe { before[row].interleave(before[row + V::LANES / 2]) };
        }
    }
    square
}
