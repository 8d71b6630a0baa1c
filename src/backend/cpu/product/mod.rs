//! Dots, as batched matrix products of strided views. A convolution is one whose operand is a view
//! of windows.

mod bands;
mod bytes;
mod correlation;
pub mod dots;
mod gemm;
mod leftover;
mod matrix;
mod matvec;
mod pack;
mod tasks;
mod tile;

pub use bands::Banded;
pub use bytes::ByteGemm;
pub use correlation::Correlation;
pub use gemm::Gemm;
pub use matrix::Matrix;
pub use matvec::Matvec;

use super::Setting;
use super::element::wide;
use super::layout::MemoryLayout;
use super::memory::Memory;
use super::tape::{Tape, Tile};
use bands::Origin;
use gradloom_ir::DType;
use std::ops::Range;

/// The most rows that are finished together. It is whole tiles, and whole vectors.
const GROUP: usize = 48;

pub struct Product {
    pub left: Matrix,
    pub right: Matrix,
    /// The position in the result of each batch, and that of each row in it. Columns are
    /// neighbours.
    pub result: [MemoryLayout; 2],
    pub banded: Option<Banded>,
    pub epilogue: Tape,
    pub setting: Setting,
}

impl Product {
    /// Batches, rows, columns and depth.
    fn sizes(&self) -> [usize; 4] {
        [&self.left.batch, &self.left.lines, &self.right.lines, &self.left.depth]
            .map(MemoryLayout::elements)
    }

    /// The dtype of the sums.
    fn dtype(&self) -> DType {
        if self.left.dtype.is_byte() { DType::I32 } else { wide(self.left.dtype) }
    }

    /// The elements of the result.
    fn elements(&self) -> usize {
        self.sizes()[..3].iter().product()
    }

    /// The position in the result of each row of a group's `part`, at the front of `table`.
    fn starts<'t>(&self, part: &Part, table: &'t mut [usize; GROUP]) -> &'t [usize] {
        let first = self.result[0].offset(part.batch) + part.columns.start as isize;
        let mut offsets = [0; GROUP];
        self.result[1].offsets(part.rows.clone(), &mut offsets);
        *table = offsets.map(|offset| (first + offset) as usize);
        &table[..part.rows.len()]
    }

    /// Runs the epilogue on the `sums` of a group of rows, which come with the bytes from one row
    /// to the next.
    ///
    /// # Safety
    /// That part of the result belongs to the calling task alone.
    unsafe fn finish(
        &self,
        part: &Part,
        sums: (&[u8], usize),
        memory: &Memory<'_>,
        scratch: &mut [u8],
    ) {
        let mut table = [0; GROUP];
        let starts = self.starts(part, &mut table);
        let runs = Tile { starts, length: part.columns.len(), seed: sums };
        let line = part.batch * self.left.lines.elements() + part.rows.start;
        let origin = Origin { line, column: part.columns.start };
        // SAFETY: the runs make up `part`, which the caller has to itself.
        unsafe { self.finish_tile(runs, origin, memory, scratch) };
    }

    /// The same for a tile that is seeded with its sums.
    ///
    /// # Safety
    /// The tile belongs to the calling task alone.
    unsafe fn finish_tile(
        &self,
        tile: Tile<'_>,
        origin: Origin,
        memory: &Memory<'_>,
        scratch: &mut [u8],
    ) {
        let again = self.within_bands(tile, origin, memory);
        let pitch = tile.length * self.dtype().size();
        let seed = again.as_ref().map_or(tile.seed, |sums| (sums.view(), pitch));
        // SAFETY: the caller has the tile to itself.
        unsafe { self.epilogue.finish(Tile { seed, ..tile }, memory, scratch) };
    }
}

/// A rectangle of one batch's result.
struct Part {
    batch: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}
