//! How attention is shared among workgroups and their subgroups.

use crate::families::flash::operand::Operand;
use crate::families::flash::problem::Problem;
use crate::shader::Length;
use crate::work::MatrixUnits;
use std::fmt;

/// A tile of scores, in fragments. With fragments of 16x16, 4 subgroups with 2 row fragments and 4
/// block fragments take 128 resident rows by 64 streamed rows.
#[derive(Clone, Copy, PartialEq)]
pub struct TileShape {
    /// The subgroups in a workgroup, each with resident rows of its own.
    pub subgroups: usize,
    /// A subgroup's resident rows, in fragments.
    pub row_fragments: usize,
    /// A block's streamed rows, in fragments.
    pub block_fragments: usize,
}

/// A shape on one device, at one precision.
#[derive(Clone, Copy, PartialEq)]
pub struct SubgroupTiling {
    pub shape: TileShape,
    pub units: MatrixUnits,
    /// The f16 halves of a weight, and of an f32 operand: two if split, and one if rounded.
    pub halves: usize,
    /// Whether a block's summed operands take the workgroup memory of its factors after them. That
    /// halves the memory, for two more barriers.
    pub takes_turns: bool,
    /// Whether the device is a software adapter.
    pub is_emulated: bool,
    /// Whether the kernel [searches](super::skipping) for blocks to skip.
    pub searches: bool,
}

impl SubgroupTiling {
    pub fn threads(self) -> usize {
        self.shape.subgroups * self.units.subgroup
    }

    /// The resident rows in a subgroup.
    pub fn subgroup_rows(self) -> usize {
        self.shape.row_fragments * self.units.side
    }

    /// The resident rows in a workgroup.
    pub fn tile_rows(self) -> usize {
        self.shape.subgroups * self.subgroup_rows()
    }

    /// The streamed rows in a block.
    pub fn block_rows(self) -> usize {
        self.shape.block_fragments * self.units.side
    }

    /// The tiles in each entry of the batch.
    pub fn tiles(self, problem: &Problem) -> Length {
        problem.resident_rows().div_ceil(self.tile_rows())
    }

    /// The workgroups, with each length taken by `size`.
    pub fn workgroups(self, problem: &Problem, size: fn(Length) -> usize) -> usize {
        size(self.tiles(problem)) * size(problem.batch)
    }

    /// An f16 has all the digits of a 16-bit operand.
    pub fn halves_of(self, operand: Operand) -> usize {
        if operand.dtype.size() == 2 { 1 } else { self.halves }
    }

    /// An operand's features, padded to whole fragments.
    pub fn padded_width(self, operand: Operand) -> usize {
        operand.width.next_multiple_of(self.units.side)
    }
}

impl fmt::Display for SubgroupTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subgroups = self.shape.subgroups;
        write!(f, "in tiles of {}x{}, {subgroups} subgroups", self.tile_rows(), self.block_rows())?;
        if self.takes_turns {
            f.write_str(", operands in turns")?;
        }
        Ok(())
    }
}
