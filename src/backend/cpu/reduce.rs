//! Reductions, in the interpreter's [order](gradloom_ir::interpreter::order).

use super::Simd;
use super::element::{Wide, canonicalise, with_type};
use super::elementwise::specialised;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage, TASK, piece, pieces};
use super::tape::{TILE, Tape, Tile};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::{BLOCK, LANES};
use gradloom_ir::{DType, Reduction};
use std::ops::Range;

/// The order's tree, without recursion: finished subtrees wait on a stack, like the ones of a
/// binary counter.
///
/// The result of block `which` of `count` takes in these levels from the top down, and then lies at
/// their start.
#[inline(always)]
pub fn merged_levels(which: usize, count: usize) -> Range<usize> {
    let top = which.count_ones() as usize;
    if which + 1 == count { 0..top } else { top - which.trailing_ones() as usize..top }
}

/// The levels that such a stack needs.
pub fn stack_height(count: usize) -> usize {
    count.ilog2() as usize + 1
}

/// Combines `count` blocks in the order's tree.
#[inline(always)]
pub fn tree<N: Wide>(count: usize, block: impl Fn(usize) -> N, combine: impl Fn(N, N) -> N) -> N {
    let mut stack = [N::default(); 48];
    for which in 0..count {
        let levels = merged_levels(which, count);
        stack[levels.start] =
            stack[levels.clone()].iter().rfold(block(which), |right, &left| combine(left, right));
    }
    stack[0]
}

/// Reduces each row of `columns` terms.
pub fn rows(simd: Simd, op: Reduction, dtype: DType, columns: usize, x: &[u8], y: &mut [u8]) {
    fn typed<N: Wide>(simd: Simd, op: Reduction, columns: usize, x: &[N], y: &mut [N]) {
        let identity = identity::<N>(op);
        let blocks = columns.div_ceil(BLOCK);
        specialised!(simd, op in Reduction::{Sum}, {
            let combine = |a: N, b: N| a.binary(op.binary(), b, N::DTYPE);
            for (y, row) in y.iter_mut().zip(x.chunks(columns)) {
                let total = match blocks {
                    1 => block(row, identity, combine),
                    _ => tree(
                        blocks,
                        #[inline(always)]
                        |at| block(&row[piece(columns, BLOCK, at)], identity, combine),
                        combine,
                    ),
                };
                *y = total.canonical();
            }
        });
    }
    if is_extreme_of_floats(op, dtype) {
        let rows = cast_slice_mut(y).iter_mut().zip(cast_slice(x).chunks(columns));
        let sign = if op == Reduction::Min { i32::MIN } else { 0 };
        return simd.run(
            #[inline(always)]
            || {
                for (y, row) in rows {
                    *y = extreme(row, sign)
                }
            },
        );
    }
    with_type!(N = wide dtype, typed::<N>(simd, op, columns, cast_slice(x), cast_slice_mut(y)));
}

/// Whether any order gives the same bits, by [`extreme`].
fn is_extreme_of_floats(op: Reduction, dtype: DType) -> bool {
    matches!(op, Reduction::Max | Reduction::Min) && dtype == DType::F32
}

/// The maximum of floats, from their bits, in any order that the compiler picks. With the `sign`
/// bit it is the minimum: the negative of the maximum of their negatives.
#[inline(always)]
fn extreme(row: &[i32], sign: i32) -> f32 {
    // Its own inverse, which orders the bits as the floats are ordered.
    let key = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut greatest = i32::MIN;
    let mut magnitude = 0;
    for &bits in row {
        (greatest, magnitude) = (greatest.max(key(bits ^ sign)), magnitude.max(bits & i32::MAX));
    }
    let has_nan = magnitude as u32 > f32::INFINITY.to_bits();
    f32::from_bits(if has_nan { magnitude } else { key(greatest) ^ sign } as u32).canonical()
}

#[inline(always)]
fn block<N: Wide>(terms: &[N], identity: N, combine: impl Fn(N, N) -> N) -> N {
    let (whole, rest) = terms.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for terms in whole {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], terms[lane]);
        }
    }
    // A copy, so that indexing it leaves the loop above in registers.
    let mut lanes = std::hint::black_box(lanes);
    lanes.iter_mut().zip(rest).for_each(|(lane, &term)| *lane = combine(*lane, term));
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// Combines each of `terms` into its place in `totals`.
fn accumulate(simd: Simd, op: Reduction, dtype: DType, totals: &mut [u8], terms: &[u8]) {
    fn typed<N: Wide>(simd: Simd, op: Reduction, totals: &mut [N], terms: &[N]) {
        specialised!(simd, op in Reduction::{Sum, Max, Min}, {
            for (total, &term) in totals.iter_mut().zip(terms) {
                *total = total.combine(op.binary(), term);
            }
        });
    }
    with_type!(N = wide dtype, typed::<N>(simd, op, cast_slice_mut(totals), cast_slice(terms)));
}

/// The stage that reduces the middle axis of `[outer, length, inner]` terms to one value for each
/// segment.
pub struct Reduce {
    pub op: Reduction,
    pub terms: Tape,
    pub shape: [usize; 3],
    /// The terms in a block. With one, the stage only combines the results of earlier segments.
    pub block: usize,
    /// The terms in a segment: all, or a power of two of blocks, which is a subtree of the order.
    pub segment: usize,
    pub result: View,
    pub simd: Simd,
}

impl Reduce {
    /// The terms in a segment, so that there are tasks for all threads even if there are few
    /// results.
    pub fn segment([outer, length, inner]: [usize; 3]) -> usize {
        let wanted = 64usize.div_ceil(outer * inner.div_ceil(TILE));
        length.div_ceil(wanted).max(TASK / inner).max(BLOCK).next_power_of_two()
    }

    /// The terms in a block. Where the order is free, a whole tile has less overhead.
    pub fn block_length(op: Reduction, dtype: DType) -> usize {
        if is_extreme_of_floats(op, dtype) { TILE } else { BLOCK }
    }

    /// How many neighbouring results a task computes together.
    fn width(&self) -> usize {
        self.shape[2].min(TILE)
    }

    /// The bytes of the lanes, the stack and the tape.
    fn parts(&self) -> [usize; 3] {
        let line = self.width() * self.result.dtype.size();
        [
            LANES * line,
            stack_height(self.segment.div_ceil(self.block)) * line,
            self.terms.scratch_bytes(),
        ]
    }

    /// Leaves the result of one block at the front of `lanes`. Its `count` terms for `width`
    /// results begin at `first`.
    fn block(
        &self,
        first: usize,
        [count, width]: [usize; 2],
        memory: &Memory<'_>,
        lanes: &mut [u8],
        scratch: &mut [u8],
    ) {
        let inner = self.shape[2];
        let dtype = self.result.dtype;
        let line = width * dtype.size();
        if inner == 1 {
            let starts = [first];
            // SAFETY: the tape stores nothing.
            let terms = unsafe { self.terms.run(Tile::unseeded(&starts, count), memory, scratch) };
            return rows(self.simd, self.op, dtype, count, terms, &mut lanes[..line]);
        }
        // A lane that gets no term would change nothing.
        let mut live = count.min(LANES);
        with_type!(N = wide dtype, {
            cast_slice_mut(&mut lanes[..live * line]).fill(identity::<N>(self.op))
        });
        let together = if width == inner { 1 << (TILE / width).min(LANES).ilog2() } else { 1 };
        for terms in pieces(0..count, together) {
            let starts = [first + terms.start * inner];
            // SAFETY: the tape stores nothing.
            let values = unsafe {
                self.terms.run(Tile::unseeded(&starts, terms.len() * width), memory, scratch)
            };
            accumulate(self.simd, self.op, dtype, &mut lanes[terms.start % LANES * line..], values);
        }
        while live > 1 {
            let half = live.next_power_of_two() / 2;
            let (lower, upper) = lanes[..live * line].split_at_mut(half * line);
            accumulate(self.simd, self.op, dtype, lower, upper);
            live = half;
        }
    }
}

fn identity<N: Wide>(op: Reduction) -> N {
    N::from_scalar(op.identity(N::DTYPE))
}

impl Stage for Reduce {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [outer, length, inner] = self.shape;
        let dtype = self.result.dtype;
        let segments = length.div_ceil(self.segment);
        let strips = inner.div_ceil(self.width());
        let share = TASK.div_ceil(self.segment.min(length) * self.width());
        crew.share_pieces(outer * segments * strips, share, &|tasks, scratch| {
            let [lanes, stack, scratch] = carve(scratch, self.parts());
            for task in tasks {
                let row = task / strips;
                let columns = piece(inner, self.width(), task % strips);
                let terms = piece(length, self.segment, row % segments);
                let blocks = terms.len().div_ceil(self.block);
                let line = columns.len() * dtype.size();
                for (which, terms) in pieces(terms, self.block).enumerate() {
                    let first = (row / segments * length + terms.start) * inner + columns.start;
                    self.block(first, [terms.len(), columns.len()], memory, lanes, scratch);
                    let levels = merged_levels(which, blocks);
                    for level in levels.clone().rev() {
                        accumulate(
                            self.simd,
                            self.op,
                            dtype,
                            lanes,
                            &stack[level * line..][..line],
                        );
                    }
                    stack[levels.start * line..][..line].copy_from_slice(&lanes[..line]);
                }
                let start = row * inner + columns.start;
                // SAFETY: each task has results of its own.
                canonicalise(self.simd, dtype, stack, unsafe {
                    memory.slice_mut(&self.result, start..start + columns.len())
                });
            }
        });
    }
}
