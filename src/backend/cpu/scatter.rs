//! Scatters, in the reference's order.
//!
//! ```text
//! bucket:  for each piece of the indices: sort its entries by their block of the result, stably
//! apply:   for each block of the result:
//!              copy the operand's block, in f64 if floats are to be added
//!              for each piece, for each of its entries in that block: apply the entry's row
//! ```
//!
//! An *entry* is one index, which sends a row of the updates to a *destination*. A block stays in a
//! core's cache while its updates arrive, and belongs to one thread. The sort is by counting.

use super::Simd;
use super::element::{Wide, with_type};
use super::memory::{Buffer, Memory, View};
use super::stage::{Crew, Stage, TASK, piece};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::Number;
use gradloom_ir::{DType, Reduction, Type};
use std::ops::Range;

/// The elements of a block. In f64 they take 256 KiB, which fits a second-level cache.
const BLOCK_ELEMENTS: usize = 1 << 15;
/// A small result is cut into about so many blocks, so that threads can share its updates.
const FEWEST_BLOCKS: usize = 16;
/// Each block visits every piece, so they must be few.
const MOST_PIECES: usize = 64;

/// The result is `[planes, outer, length, inner, columns]`, the updates have `count` in place of
/// `length`, and the indices are `[outer, count, inner]`.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub planes: usize,
    pub outer: usize,
    pub count: usize,
    pub length: usize,
    pub inner: usize,
    pub columns: usize,
}

impl Geometry {
    fn entries(self) -> usize {
        self.outer * self.count * self.inner
    }

    fn destinations(self) -> usize {
        self.outer * self.length * self.inner
    }

    /// Calls `visit` with the number among `indices`, and the destination, of each that is in
    /// range. The first of them is the entry `first`.
    #[inline(always)]
    fn for_each_landing(self, first: usize, indices: &[i64], mut visit: impl FnMut(usize, usize)) {
        let Geometry { count, length, inner, .. } = self;
        let mut before = first / inner / count;
        let mut along = first / inner % count;
        let mut after = first % inner;
        for (number, &index) in indices.iter().enumerate() {
            let from_start = if index < 0 { index + length as i64 } else { index };
            if (0..length as i64).contains(&from_start) {
                visit(number, (before * length + from_start as usize) * inner + after);
            }
            after += 1;
            if after == inner {
                after = 0;
                along += 1;
                if along == count {
                    along = 0;
                    before += 1;
                }
            }
        }
    }
}

/// An entry's number within its piece, and its destination's within its block.
type Landing = [u32; 2];

/// The entries of each piece, in the order of their blocks.
#[derive(Clone)]
pub struct Buckets {
    geometry: Geometry,
    piece_size: usize,
    /// The destinations in a block. It is a power of two.
    block_size: usize,
    /// A [`Landing`] for each entry. Those that are dropped leave a gap at the end of their piece.
    landings: View,
    /// For each piece and block, where its landings end.
    ends: View,
}

impl Buckets {
    pub fn new(geometry: Geometry, mut temporary: impl FnMut(&Type) -> View) -> Buckets {
        let entries = geometry.entries();
        let destinations = geometry.destinations();
        let piece_size = entries.div_ceil(MOST_PIECES).max(TASK);
        let to_share = destinations.div_ceil(FEWEST_BLOCKS.div_ceil(geometry.planes));
        let to_fit = BLOCK_ELEMENTS.div_ceil(geometry.columns);
        let block_size = to_share.next_power_of_two().min(1 << to_fit.ilog2());
        let table = [entries.div_ceil(piece_size), destinations.div_ceil(block_size)];
        let landings = temporary(&Type::new(DType::U32, &[entries, 2]));
        let ends = temporary(&Type::new(DType::U32, &table));
        Buckets { geometry, piece_size, block_size, landings, ends }
    }

    fn pieces(&self) -> usize {
        self.geometry.entries().div_ceil(self.piece_size)
    }

    fn blocks(&self) -> usize {
        self.geometry.destinations().div_ceil(self.block_size)
    }

    /// Calls `visit` with each entry that lands in a block, and with its destination within that.
    #[inline(always)]
    fn for_each_in(&self, memory: &Memory<'_>, block: usize, mut visit: impl FnMut(usize, usize)) {
        let landings: &[Landing] = cast_slice(memory.read(&self.landings.buffer));
        let ends: &[u32] = cast_slice(memory.read(&self.ends.buffer));
        for (piece, ends) in ends.chunks(self.blocks()).enumerate() {
            let first = piece * self.piece_size;
            let start = block.checked_sub(1).map_or(0, |previous| ends[previous]);
            for &[entry, destination] in &landings[first..][start as usize..ends[block] as usize] {
                visit(first + entry as usize, destination as usize);
            }
        }
    }
}

/// The stage that fills the buckets.
pub struct Bucket {
    /// Dense, and in i64.
    pub indices: View,
    pub buckets: Buckets,
}

impl Stage for Bucket {
    fn scratch_bytes(&self) -> usize {
        0
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let Buckets { geometry, piece_size, block_size, .. } = self.buckets;
        let blocks = self.buckets.blocks();
        let block_of = |destination: usize| destination >> block_size.ilog2();
        crew.share(self.buckets.pieces(), &|number, _| {
            let entries = piece(geometry.entries(), piece_size, number);
            let indices: &[i64] = cast_slice(memory.slice(&self.indices, entries.clone()));
            let own_landings = 2 * entries.start..2 * entries.end;
            let own_ends = number * blocks..(number + 1) * blocks;
            // SAFETY: each task has a piece of its own, and so its own part of both buffers.
            let (landings, ends) = unsafe {
                let landings = memory.slice_mut(&self.buckets.landings, own_landings);
                (landings, memory.slice_mut(&self.buckets.ends, own_ends))
            };
            let landings: &mut [Landing] = cast_slice_mut(landings);

            // Each block's cursor is first its count, then its start, and at last its end.
            let cursors: &mut [u32] = cast_slice_mut(ends);
            cursors.fill(0);
            geometry.for_each_landing(entries.start, indices, |_, to| cursors[block_of(to)] += 1);
            let mut total = 0;
            for cursor in cursors.iter_mut() {
                total += std::mem::replace(cursor, total);
            }
            geometry.for_each_landing(entries.start, indices, |entry, to| {
                let cursor = &mut cursors[block_of(to)];
                landings[*cursor as usize] = [entry as u32, (to & (block_size - 1)) as u32];
                *cursor += 1;
            });
        });
    }
}

/// The stage that writes the result.
pub struct Apply {
    /// The operand, in any layout.
    pub start: View,
    /// Dense, and in a wide dtype if there is a reduction.
    pub updates: View,
    pub buckets: Buckets,
    pub reduction: Option<Reduction>,
    pub result: View,
    pub simd: Simd,
}

/// One block of one plane.
#[derive(Clone, Copy)]
struct Block<'m> {
    memory: &'m Memory<'m>,
    plane: usize,
    number: usize,
}

impl Apply {
    fn adds_in_f64(&self) -> bool {
        self.reduction == Some(Reduction::Sum) && self.result.dtype == DType::F32
    }

    fn is_in_place(&self) -> bool {
        matches!((&self.start.buffer, &self.result.buffer), (Buffer::Output(a), Buffer::Output(b)) if a == b)
    }

    fn block_elements(&self) -> usize {
        self.buckets.block_size * self.buckets.geometry.columns
    }

    fn positions(&self, block: Block<'_>) -> Range<usize> {
        let geometry = self.buckets.geometry;
        let plane_size = geometry.destinations() * geometry.columns;
        let within = piece(plane_size, self.block_elements(), block.number);
        block.plane * plane_size + within.start..block.plane * plane_size + within.end
    }

    /// Combines each update that lands in a block with its element of `values`, in order.
    #[inline(always)]
    fn land<V: Copy, U: Pod>(&self, block: Block<'_>, values: &mut [V], op: impl Fn(V, U) -> V) {
        let geometry = self.buckets.geometry;
        let columns = geometry.columns;
        let plane_size = geometry.entries() * columns;
        let positions = block.plane * plane_size..(block.plane + 1) * plane_size;
        let updates: &[U] = cast_slice(block.memory.slice(&self.updates, positions));
        if columns == 1 {
            return self.buckets.for_each_in(block.memory, block.number, |entry, to| {
                values[to] = op(values[to], updates[entry]);
            });
        }
        self.buckets.for_each_in(
            block.memory,
            block.number,
            #[inline(always)]
            |entry, to| {
                let row = values[to * columns..][..columns].iter_mut();
                row.zip(&updates[entry * columns..][..columns])
                    .for_each(|(value, &update)| *value = op(*value, update));
            },
        );
    }

    #[inline(always)]
    fn add_in_f64(&self, block: Block<'_>, values: &mut [f32], sums: &mut [f64]) {
        sums.iter_mut().zip(&*values).for_each(|(sum, &value)| *sum = value.into());
        self.land(block, sums, |sum, update: f32| sum + f64::from(update));
        values.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum.convert());
    }

    fn combine<N: Wide>(&self, block: Block<'_>, values: &mut [N], reduction: Reduction) {
        let op = reduction.binary();
        self.land(block, values, |value, update| Number::binary(value, op, update, N::DTYPE));
        values.iter_mut().for_each(|value| *value = value.canonical());
    }

    fn write(&self, block: Block<'_>, values: &mut [u8], scratch: &mut [u8]) {
        let dtype = self.result.dtype;
        match self.reduction {
            None => with_type!(T = bits dtype, {
                self.land(block, cast_slice_mut(values), |_: T, update: T| update)
            }),
            Some(_) if self.adds_in_f64() => {
                let sums = cast_slice_mut(&mut scratch[..2 * values.len()]);
                self.simd.run(
                    #[inline(always)]
                    || self.add_in_f64(block, cast_slice_mut(values), sums),
                );
            }
            Some(reduction) => with_type!(N = wide dtype, {
                self.combine::<N>(block, cast_slice_mut(values), reduction)
            }),
        }
    }
}

impl Stage for Apply {
    fn scratch_bytes(&self) -> usize {
        if self.adds_in_f64() { self.block_elements() * size_of::<f64>() } else { 0 }
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let blocks = self.buckets.blocks();
        let all_blocks = self.buckets.geometry.planes * blocks;
        let elements = self.result.layout.elements() + self.updates.layout.elements();
        let task_blocks = TASK.div_ceil(elements.div_ceil(all_blocks));
        crew.share_pieces(all_blocks, task_blocks, &|numbers, scratch| {
            for number in numbers {
                let block = Block { memory, plane: number / blocks, number: number % blocks };
                let positions = self.positions(block);
                // SAFETY: each task has blocks of its own.
                let values = unsafe { memory.slice_mut(&self.result, positions.clone()) };
                if !self.is_in_place() {
                    memory.load(self.simd, &self.start, std::iter::once(positions), values);
                }
                self.write(block, values, scratch);
            }
        });
    }
}
