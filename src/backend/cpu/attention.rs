//! Attention and the parts of its derivative, a block of one head's rows at a time.
//!
//! A block runs the op's own decomposition on one thread. So its scores stay in that thread's
//! cache, memory does not grow with the square of the length, and the bits are the reference's.
//!
//! Under causality a block first tries a [`Shortcut`], which leaves out the keys that none of its
//! queries sees, or the queries that see none of its keys. In the reference those add products of
//! zero. That changes a sum in only two cases, and then the block is computed again in full: if the
//! other factor is infinite or NaN, and if the sum is a negative zero.

use super::element::with_type;
use super::layout::MemoryLayout;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage, Stages, pieces};
use super::tape::{TILE, Tape, Tile};
use bytemuck::cast_slice;
use gradloom_ir::{DType, Type};
use smallvec::SmallVec;

pub struct Blocks {
    /// What computes one block from its parts of the operands.
    pub block: Stages,
    pub shortcuts: Vec<Shortcut>,
    /// For each block of a head, the position of its shortcut, if it has one.
    pub choices: Vec<Option<usize>>,
    /// Whether the sign of a zero counts.
    pub is_exact: bool,
    /// Where each block's part of each operand begins.
    pub operands: Vec<View>,
    /// The type of a block's result, and the position in the whole at which each begins.
    pub ty: Type,
    pub starts: MemoryLayout,
    pub epilogue: Tape,
}

/// What computes a block without its hidden scores. Its second output is a bool that says whether
/// all that it left out is finite.
pub type Shortcut = Stages;

impl Blocks {
    /// The bytes of a block's result, of its stages and of the epilogue.
    fn parts(&self) -> [usize; 3] {
        let all = self.shortcuts.iter().chain([&self.block]);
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
        let Some(choice) = self.choices[block % self.choices.len()] else { return false };
        let mut is_finite = [0];
        self.shortcuts[choice].run(operands, &mut [result, &mut is_finite], scratch, 1);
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
            let operands: SmallVec<[&[u8]; 12]> =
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
