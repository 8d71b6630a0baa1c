//! An operand of a product, and finding its blocks in memory.

use crate::backend::cpu::Simd;
use crate::backend::cpu::element::wide;
use crate::backend::cpu::layout::MemoryLayout;
use crate::backend::cpu::memory::{Buffer, LINE, Memory, View};
use crate::backend::cpu::prefetch::{CACHED_ELEMENTS, Wishes};
use crate::backend::cpu::stage::piece;
use gradloom_ir::DType;
use gradloom_ir::interpreter::order::BLOCK;
use std::ops::Range;

/// The most memory that is prefetched for each element that is wanted. It admits the rows that a
/// stride of two skips, and the taps of a 3x3 filter.
const SPARSEST: usize = 10;

/// An element's offset is the sum of those of its batch, its line and its depth.
pub struct Matrix {
    pub buffer: Buffer,
    /// It may be a half type or a byte, which widens as it is read.
    pub dtype: DType,
    pub batch: MemoryLayout,
    /// The left operand's rows, or the right one's columns.
    pub lines: MemoryLayout,
    pub depth: MemoryLayout,
}

/// Some lines of a matrix over some of the depth.
pub(super) struct Patch {
    pub batch: usize,
    pub lines: Range<usize>,
    pub depth: Range<usize>,
}

impl Matrix {
    /// Whether each line can be read where it lies.
    pub(super) fn is_ready(&self) -> bool {
        self.dtype == wide(self.dtype) && self.depth.is_dense() && self.is_in_memory()
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.buffer.is_in_memory()
    }

    /// The memory that holds a patch, and the offset of its batch there. `tables` get the offsets
    /// of its lines and of its depth. If it is not in memory, it is copied to `room`.
    pub(super) fn locate<'m>(
        &'m self,
        patch: &Patch,
        simd: Simd,
        memory: &'m Memory<'_>,
        room: &'m mut [u8],
        tables: &mut [[isize; BLOCK]; 2],
    ) -> (&'m [u8], isize) {
        let start = self.batch.offset(patch.batch);
        let axes = [(&self.lines, &patch.lines), (&self.depth, &patch.depth)];
        if self.is_in_memory() {
            simd.run(
                #[inline(always)]
                || {
                    for ((layout, positions), table) in axes.into_iter().zip(tables) {
                        layout.offsets(positions.clone(), table);
                    }
                },
            );
            return (memory.read(&self.buffer), start);
        }
        // The copy goes along the axis that has the longer runs.
        let run = |layout: &MemoryLayout| {
            let inner = layout.innermost();
            if inner.stride == 1 { inner.length } else { 0 }
        };
        let inner = usize::from(run(&self.depth) > run(&self.lines));
        let (along, positions) = axes[inner];
        let (across, others) = axes[1 - inner];
        let mut view =
            View { buffer: self.buffer.clone(), dtype: self.dtype, layout: along.clone() };
        let lines = room.chunks_mut(positions.len() * self.dtype.size());
        for (other, line) in others.clone().zip(lines) {
            view.layout.start = start + along.start + across.offset(other);
            memory.load(simd, &view, std::iter::once(positions.clone()), line);
        }
        tables[inner] = std::array::from_fn(|at| at as isize);
        tables[1 - inner] = std::array::from_fn(|at| (at * positions.len()) as isize);
        (room, 0)
    }

    /// Lists one of so many shares of a patch, if it lies close together along one of its axes.
    pub(super) fn wish_for(
        &self,
        patch: &Patch,
        [share, shares]: [usize; 2],
        memory: &Memory<'_>,
        wishes: &mut Wishes<'_>,
    ) {
        let Matrix { batch, lines, depth, .. } = self;
        let elements = batch.elements().saturating_mul(lines.elements() * depth.elements());
        let Some(address) = memory.address(&self.buffer).filter(|_| elements >= CACHED_ELEMENTS)
        else {
            return;
        };
        // It takes an axis's first and last offsets for its extremes, which is good enough here.
        let reach = |layout: &MemoryLayout, positions: &Range<usize>| {
            let first = layout.offset(positions.start);
            let last = layout.offset(positions.end - 1);
            first.min(last)..first.max(last) + 1
        };
        let of_lines = reach(lines, &patch.lines);
        let of_depth = reach(depth, &patch.depth);
        let by_lines = of_lines.len().saturating_mul(patch.depth.len());
        let by_depth = of_depth.len().saturating_mul(patch.lines.len());
        let (run, count, across, others) = match by_lines < by_depth {
            true => (of_lines, patch.lines.len(), depth, &patch.depth),
            false => (of_depth, patch.depth.len(), lines, &patch.lines),
        };
        if run.len() > SPARSEST * count {
            return;
        }
        let size = self.dtype.size();
        let origin = batch.offset(patch.batch) + run.start;
        let own = piece(others.len(), others.len().div_ceil(shares), share);
        if own.is_empty() {
            return;
        }
        // Neighbouring runs overlap where they are windows, and are then listed as one.
        let mut open = 0..0;
        across.runs(others.start + own.start..others.start + own.end, |places, offset, stride| {
            for at in 0..places.len() as isize {
                let start = address + (origin + offset + at * stride) as usize * size;
                let end = start + run.len() * size;
                if start > open.end + LINE || end < open.start {
                    wishes.add(open.start, open.len());
                    open = start..end;
                }
                open = open.start.min(start)..open.end.max(end);
            }
        });
        wishes.add(open.start, open.len());
    }
}
