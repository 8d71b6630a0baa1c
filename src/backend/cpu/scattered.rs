//! The stage of a gather, which strides cannot express.

use super::element::with_type;
use super::memory::{Memory, View};
use super::stage::{Crew, Stage, TASK};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use std::ops::Range;

/// A gather from a dense `[outer, length, inner]` table to `[outer, count, inner]`.
pub struct Gather {
    pub table: View,
    /// In i64, and broadcast to the result.
    pub indices: View,
    pub shape: [usize; 3],
    pub count: usize,
    pub result: View,
}

impl Gather {
    fn fill<T: Pod>(&self, memory: &Memory<'_>, positions: Range<usize>, result: &mut [T]) {
        let [outer, length, inner] = self.shape;
        let table: &[T] = cast_slice(memory.slice(&self.table, 0..outer * length * inner));
        let indices: &[i64] = cast_slice(memory.read(&self.indices.buffer));
        self.indices.layout.runs(positions.clone(), |places, offset, stride| {
            let mut place = places.start;
            while place < places.end {
                let row = (positions.start + place) / inner;
                let column = (positions.start + place) % inner;
                // One index often serves a whole row, as in an embedding.
                let run = if stride == 0 { (inner - column).min(places.end - place) } else { 1 };
                let index = indices[(offset + (place - places.start) as isize * stride) as usize];
                let index = if index < 0 { index + length as i64 } else { index };
                match usize::try_from(index).ok().filter(|&index| index < length) {
                    Some(index) => {
                        let start = (row / self.count * length + index) * inner + column;
                        result[place..][..run].copy_from_slice(&table[start..][..run]);
                    }
                    None => result[place..][..run].fill(T::zeroed()),
                }
                place += run;
            }
        });
    }
}

impl Stage for Gather {
    fn scratch_bytes(&self) -> usize {
        0
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        crew.share_pieces(self.result.layout.elements(), TASK, &|positions, _| {
            // SAFETY: each task has positions of its own.
            let result = unsafe { memory.slice_mut(&self.result, positions.clone()) };
            with_type!(T = bits self.result.dtype, {
                self.fill::<T>(memory, positions, cast_slice_mut(result))
            });
        });
    }
}
