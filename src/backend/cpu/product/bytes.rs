//! GEMM of bytes with i32 sums, on [packed dot instructions](super::dots).
//!
//! ```text
//! for each task (a rectangle of the result), in parallel:
//!     for each block of the depth:
//!         pack the block of the task's columns, so that a word holds a few terms of one column
//!         for each group of rows:
//!             pack its block likewise, and add the products to its sums, a register tile at a time
//!             after the last block, run the epilogue on the sums
//! ```
//!
//! Sums of integers wrap, so any order gives the reference's bits.

use super::dots::{DotJob, Dots};
use super::matrix::Patch;
use super::tasks::{Bounds, Tasks};
use super::tile::TILE_ROWS;
use super::{GROUP, Matrix, Part, Product};
use crate::backend::cpu::memory::{LINE, Memory, carve, carved};
use crate::backend::cpu::stage::{Crew, Stage, pieces};
use crate::backend::cpu::vector::MOST_LANES;
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::DType;

/// The terms of a block. A group's packed rows then stay in the L1 cache.
const DEPTH: usize = 256;
/// The most columns of a task, whose packed block stays in the L2 cache.
const WIDTH: usize = 256;
/// The most rows of a task, whose sums wait there too.
const HEIGHT: usize = 4 * GROUP;
/// The vectors across a register tile. With six rows that leaves AVX2 four registers for operands.
const TILE_VECTORS: usize = 2;
/// The words of a packed row, if each has only two terms.
const ROW_WORDS: usize = DEPTH / 2;
/// The words from one row of packed columns, or of sums, to the next. The extra line keeps them out
/// of each other's cache sets.
const PITCH: usize = WIDTH + LINE / 4;

pub struct ByteGemm {
    product: Product,
    tasks: Tasks,
    /// The bytes of the packed columns, the packed rows, the sums and the epilogue's scratch.
    parts: [usize; 4],
}

impl ByteGemm {
    pub fn new(product: Product) -> ByteGemm {
        let [batches, rows, columns, _] = product.sizes();
        let most_rows = rows.min(HEIGHT);
        let most_columns = columns.next_multiple_of(MOST_LANES).min(WIDTH);
        let bounds = Bounds { batches, rows, columns, most_rows, most_columns, packs_rows: false };
        let words =
            [ROW_WORDS * PITCH, GROUP * ROW_WORDS, most_rows.next_multiple_of(GROUP) * PITCH];
        let [columns, rows, sums] = words.map(|count| count * size_of::<i32>());
        let parts = [columns, rows, sums, product.epilogue.scratch_bytes()];
        ByteGemm { tasks: Tasks::new(bounds, product.setting.threads), product, parts }
    }
}

impl Stage for ByteGemm {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts)
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let Product { left, right, setting, .. } = &self.product;
        crew.share(self.tasks.count(), &|task, scratch| {
            let task = Task { gemm: self, part: self.tasks.part(task), memory, scratch };
            setting.simd.in_dots(left.dtype != right.dtype, task);
        });
    }
}

struct Task<'t, 'm> {
    gemm: &'t ByteGemm,
    part: Part,
    memory: &'t Memory<'m>,
    scratch: &'t mut [u8],
}

impl DotJob for Task<'_, '_> {
    #[inline(always)]
    unsafe fn run<D: Dots>(self) {
        let Task { gemm: ByteGemm { product, parts, .. }, part, memory, scratch } = self;
        let [right, left, sums, epilogue] = carve(scratch, *parts);
        let [right, left, sums] = [right, left, sums].map(cast_slice_mut::<_, i32>);
        let depth = product.left.depth.elements();
        for block in pieces(0..depth, DEPTH) {
            let patch = |lines| Patch { batch: part.batch, lines, depth: block.clone() };
            Packer::of(&product.right, memory).columns::<D>(&patch(part.columns.clone()), right);
            let groups = pieces(part.rows.clone(), GROUP).zip(sums.chunks_mut(GROUP * PITCH));
            for (rows, sums) in groups {
                Packer::of(&product.left, memory).rows::<D>(&patch(rows.clone()), left);
                let words = block.len().div_ceil(D::TERMS);
                let mut tiles = Tiles { left, right, sums, words, is_first: block.start == 0 };
                let sizes = [rows.len(), part.columns.len()];
                // SAFETY: the caller vouches for the instructions.
                unsafe {
                    match D::TERMS == 4 && product.left.dtype == DType::I8 {
                        true => tiles.multiply::<D, true>(sizes),
                        false => tiles.multiply::<D, false>(sizes),
                    }
                }
                if block.end == depth {
                    let own = Part { batch: part.batch, rows, columns: part.columns.clone() };
                    let sums = (cast_slice(sums), PITCH * size_of::<i32>());
                    // SAFETY: each task has a part of its own.
                    unsafe { product.finish(&own, sums, memory, epilogue) };
                }
            }
        }
    }
}

/// Joins the terms of an operand into words. Past the end of the depth, terms are zero.
struct Packer<'p> {
    matrix: &'p Matrix,
    source: &'p [u8],
    /// The sign bit of a byte, or zero if it has none.
    sign: i32,
}

impl<'p> Packer<'p> {
    #[inline(always)]
    fn of(matrix: &'p Matrix, memory: &'p Memory<'_>) -> Packer<'p> {
        let sign = if matrix.dtype == DType::I8 { 0x80 } else { 0 };
        Packer { matrix, source: memory.read(&matrix.buffer), sign }
    }

    /// A byte as term `number` of a word.
    #[inline(always)]
    fn placed<D: Dots>(&self, byte: u8, number: usize) -> i32 {
        let bits = 32 / D::TERMS;
        let value = (i32::from(byte) ^ self.sign) - self.sign;
        (value & ((1 << bits) - 1)) << (bits * number)
    }

    /// Writes a row of `PITCH` words for every few terms, with a word for each line.
    #[inline(always)]
    fn columns<D: Dots>(&self, patch: &Patch, target: &mut [i32]) {
        let Matrix { batch, lines, depth, .. } = self.matrix;
        let mut table = [0; DEPTH];
        let offsets = depth.offsets(patch.depth.clone(), &mut table);
        let start = batch.offset(patch.batch);
        for (terms, row) in offsets.chunks(D::TERMS).zip(target.chunks_mut(PITCH)) {
            lines.runs(
                patch.lines.clone(),
                #[inline(always)]
                |places, offset, stride| {
                    let words = &mut row[places];
                    words.fill(0);
                    for (number, term) in terms.iter().enumerate() {
                        let first = start + offset + term;
                        if stride == 1 {
                            for (word, &byte) in
                                words.iter_mut().zip(&self.source[first as usize..])
                            {
                                *word |= self.placed::<D>(byte, number);
                            }
                            continue;
                        }
                        for (at, word) in words.iter_mut().enumerate() {
                            let byte = self.source[(first + at as isize * stride) as usize];
                            *word |= self.placed::<D>(byte, number);
                        }
                    }
                },
            );
        }
    }

    /// Writes a row of `ROW_WORDS` for each line.
    #[inline(always)]
    fn rows<D: Dots>(&self, patch: &Patch, target: &mut [i32]) {
        let Matrix { batch, lines, depth, .. } = self.matrix;
        let mut bytes = [0; DEPTH];
        for (line, row) in patch.lines.clone().zip(target.chunks_mut(ROW_WORDS)) {
            let start = batch.offset(patch.batch) + lines.offset(line);
            depth.runs(
                patch.depth.clone(),
                #[inline(always)]
                |places, offset, stride| {
                    let (first, run) = (start + offset, &mut bytes[places]);
                    match stride {
                        1 => run.copy_from_slice(&self.source[first as usize..][..run.len()]),
                        _ => (run.iter_mut().zip(0..)).for_each(|(byte, at)| {
                            *byte = self.source[(first + at * stride) as usize]
                        }),
                    }
                },
            );
            for (word, terms) in row.iter_mut().zip(bytes.chunks_exact(D::TERMS)) {
                *word = (0..D::TERMS).fold(0, |word, at| word | self.placed::<D>(terms[at], at));
            }
        }
    }
}

/// One block of a group of rows times the packed columns.
struct Tiles<'t> {
    left: &'t [i32],
    right: &'t [i32],
    sums: &'t mut [i32],
    /// The words along the depth.
    words: usize,
    /// Whether the sums start from zero.
    is_first: bool,
}

impl Tiles<'_> {
    /// Whole tiles cover the rows and the columns. What they add beyond those is never read.
    ///
    /// # Safety
    /// The processor has `D`'s instructions.
    #[inline(always)]
    unsafe fn multiply<D: Dots, const IS_LEFT_SIGNED: bool>(
        &mut self,
        [rows, columns]: [usize; 2],
    ) {
        /// The rows of the tile that takes what is left of a group.
        const FEW: usize = 2;
        for column in (0..columns).step_by(TILE_VECTORS * D::LANES) {
            for own in pieces(0..rows, TILE_ROWS) {
                // SAFETY: the caller vouches for the instructions.
                unsafe {
                    match own.len() {
                        ..=FEW => self.tile::<D, FEW, IS_LEFT_SIGNED>(own.start, column),
                        _ => self.tile::<D, TILE_ROWS, IS_LEFT_SIGNED>(own.start, column),
                    }
                }
            }
        }
    }

    /// # Safety
    /// The processor has `D`'s instructions.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn tile<D: Dots, const ROWS: usize, const IS_LEFT_SIGNED: bool>(
        &mut self,
        row: usize,
        column: usize,
    ) {
        let width = TILE_VECTORS * D::LANES;
        let left = self.left[row * ROW_WORDS..][..(ROWS - 1) * ROW_WORDS + self.words].as_ptr();
        let right = self.right[column..][..(self.words - 1) * PITCH + width].as_ptr();
        let stored = self.sums[row * PITCH + column..][..(ROWS - 1) * PITCH + width].as_mut_ptr();
        let place = |at: usize, across: usize| at * PITCH + across * D::LANES;
        // SAFETY: the caller vouches for the instructions, and each pointer stays within the slice
        // that it came from.
        unsafe {
            let mut sums = [[D::splat(0); TILE_VECTORS]; ROWS];
            if !self.is_first {
                for at in 0..ROWS {
                    for across in 0..TILE_VECTORS {
                        sums[at][across] = D::load(stored.add(place(at, across)));
                    }
                }
            }
            for step in 0..self.words {
                let mut terms = [D::splat(0); TILE_VECTORS];
                for across in 0..TILE_VECTORS {
                    terms[across] = D::load(right.add(place(step, across)));
                }
                for at in 0..ROWS {
                    let factor = D::splat(*left.add(at * ROW_WORDS + step));
                    for across in 0..TILE_VECTORS {
                        sums[at][across] = match IS_LEFT_SIGNED {
                            true => sums[at][across].add_dot(terms[across], factor),
                            false => sums[at][across].add_dot(factor, terms[across]),
                        };
                    }
                }
            }
            for at in 0..ROWS {
                for across in 0..TILE_VECTORS {
                    sums[at][across].store(stored.add(place(at, across)));
                }
            }
        }
    }
}
