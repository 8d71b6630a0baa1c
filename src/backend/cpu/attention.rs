//! Attention and the parts of its derivative, a block of one head's rows at a time.
//!
//! A block runs the op's own decomposition on one thread. So its scores stay in that thread's
//! cache, memory does not grow with the square of the length, and the bits are the reference's.
//!
//! Under causality or a mask, a block first tries a *shortcut*, which leaves out the keys that none
//! of its queries sees, or the queries that see none of its keys. In the reference those add
//! products of zero. That changes a sum in only two cases, and then the block is computed again in
//! full: if the other factor is infinite or NaN, and if the sum is a negative zero.

use super::element::with_type;
use super::layout::MemoryLayout;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage, Stages, piece, pieces};
use super::tape::{TILE, Tape, Tile};
use bytemuck::cast_slice;
use gradloom_ir::{DType, Type};
use smallvec::SmallVec;
use std::ops::Range;

/// A block's part of each operand.
type Operands<'m> = SmallVec<[&'m [u8]; 12]>;

pub struct Blocks {
    /// What computes one block from its parts of the operands.
    pub block: Stages,
    /// What computes one without some of its hidden scores.
    pub shortcuts: Vec<Stages>,
    /// For each block of a head, the position of the shortcut that causality gives it.
    pub choices: Vec<Option<usize>>,
    pub search: Option<Search>,
    /// What says whether the factor that a shortcut leaves out a part of is finite, unless that is
    /// known.
    pub check: Option<Stages>,
    /// Whether the sign of a zero counts.
    pub is_exact: bool,
    /// Where each block's part of each operand begins.
    pub operands: Vec<View>,
    /// The type of a block's result, and the position in the whole at which each begins.
    pub ty: Type,
    pub starts: MemoryLayout,
    pub epilogue: Tape,
}

/// How to find the keys that a mask lets a block see. Shortcut `n` takes the first `n + 1` units of
/// keys.
pub struct Search {
    /// The mask's position among the operands. It has the keys side by side.
    pub mask: usize,
    /// Where each of a block's rows begins in it.
    pub rows: Vec<usize>,
    pub keys: usize,
    pub unit: usize,
    /// For each operand, the bytes from one key to the next. With these, a shortcut can start at
    /// any key. Exact has none, as that would regroup its sums.
    pub strides: Option<Vec<usize>>,
}

impl Search {
    /// The units from the first that the block sees to the last, among the first `most`. It has one
    /// even if it sees none.
    fn units(&self, mask: &[u8], most: usize) -> Range<usize> {
        let is_seen = |&unit: &usize| {
            let keys = piece(self.keys, self.unit, unit);
            let any = |row: &[u8]| row.iter().fold(0, |any, shown| any | shown) != 0;
            self.rows.iter().any(|&row| any(&mask[row..][keys.clone()]))
        };
        let last = (0..most).rfind(is_seen).unwrap_or(0);
        let first = self.strides.as_ref().map_or(0, |_| (0..last).find(is_seen).unwrap_or(last));
        first..last + 1
    }
}

impl Blocks {
    /// The bytes of a block's result, of its stages and of the epilogue.
    fn parts(&self) -> [usize; 3] {
        let all = self.shortcuts.iter().chain(&self.check).chain([&self.block]);
        let stages = all.map(|stages| stages.scratch_bytes(1)).max().unwrap_or(0);
        [self.ty.bytes(), stages, self.epilogue.scratch_bytes()]
    }

    /// Computes a block by its shortcut, and says whether the result stands.
    fn try_shortcut(
        &self,
        block: usize,
        operands: &[&[u8]],
        result: &mut [u8],
        scratch: &mut [u8],
    ) -> bool {
        let mut choice = self.choices[block % self.choices.len()];
        let mut shifted = Operands::from(operands);
        if let Some(search) = &self.search {
            let units =
                search.units(operands[search.mask], choice.unwrap_or(self.shortcuts.len()) + 1);
            choice = Some(units.len() - 1).filter(|&own| own < self.shortcuts.len());
            // The last unit may be short.
            let first = (units.end * search.unit)
                .min(search.keys)
                .saturating_sub(units.len() * search.unit);
            for (operand, stride) in shifted.iter_mut().zip(search.strides.iter().flatten()) {
                *operand = &operand[first * stride..];
            }
        }
        let Some(choice) = choice else { return false };
        let mut is_finite = [1];
        if let Some(check) = &self.check {
            check.run(operands, &mut [&mut is_finite], scratch, 1);
        }
        self.shortcuts[choice].run(&shifted, &mut [result], scratch, 1);
        is_finite == [1] && !(self.is_exact && has_negative_zero(self.ty.dtype, result))
    }
}

fn has_negative_zero(dtype: DType, floats: &[u8]) -> bool {
    with_type!(T = bits dtype, cast_slice::<_, T>(floats).contains(&(1 << (T::BITS - 1))))
}

impl Stage for Blocks {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        crew.share(self.starts.elements(), &|block, scratch| {
            let [result, own, scratch] = carve(scratch, self.parts());
            let operands: Operands<'_> =
                self.operands.iter().map(|starts| memory.tail(starts, block)).collect();
            if !self.try_shortcut(block, &operands, result, own) {
                self.block.run(&operands, &mut [result], own, 1);
            }
            let start = self.starts.offset(block) as usize;
            let tile_bytes = TILE * self.ty.dtype.size();
            for (positions, seed) in
                pieces(start..start + self.ty.elements(), TILE).zip(result.chunks(tile_bytes))
            {
                let tile = Tile {
                    starts: &[positions.start],
                    length: positions.len(),
                    seed: (seed, tile_bytes),
                };
                // SAFETY: each block has rows of its own.
                unsafe { self.epilogue.finish(tile, memory, scratch) };
            }
        });
    }
}
