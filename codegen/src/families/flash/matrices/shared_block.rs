//! One block of a streamed operand in workgroup memory (shared memory), scaled and split into f16
//! halves, as the right operand of a product.
//!
//! The memory has a row for each of the block's rows:
//!
//! ```text
//! | the high halves of all features | the low halves, if split | padding |
//! ```

use super::tiling::SubgroupTiling;
use crate::families::flash::operand::Operand;
use crate::families::flash::problem::Problem;
use crate::families::halves;
use crate::shader::{Index, Kind, Memory, Role, Shader, Ty, Val};

/// What a product does with a block.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// It sums over the features, as for K in `Q Kᵀ`. Each row has a power of its own.
    Factor,
    /// It sums over the rows, as for V in `P V`. Each feature has a power of its own.
    Summed,
}

/// Where a block lies in the memory that all blocks share.
#[derive(Clone, Copy)]
pub struct BlockLayout {
    pub operand: Operand,
    pub used_as: Use,
    tiling: SubgroupTiling,
    /// Its first quad.
    start: usize,
}

impl BlockLayout {
    /// The right operands of a block's products, in order: one for each of [`Problem::factors`],
    /// and then each problem's summed operand.
    pub fn all(problems: &[Problem], tiling: SubgroupTiling) -> Vec<BlockLayout> {
        let factors = Vec::from_iter(problems[0].factors().map(|factors| factors.streamed));
        let summed = Vec::from_iter(problems.iter().filter_map(|problem| problem.summed));
        let mut layouts = Vec::new();
        let mut start = 0;
        for (operands, used_as) in [(factors, Use::Factor), (summed, Use::Summed)] {
            if tiling.takes_turns {
                start = 0;
            }
            for operand in operands {
                let layout = BlockLayout { operand, used_as, tiling, start };
                start = layout.end();
                layouts.push(layout);
            }
        }
        layouts
    }

    /// The quads of f16s that `layouts` take together.
    pub fn quads(layouts: &[BlockLayout]) -> usize {
        layouts.iter().map(|layout| layout.end()).max().unwrap_or(0)
    }

    /// The quads of one half of a row.
    fn row_quads(self) -> usize {
        self.tiling.padded_width(self.operand) / 4
    }

    fn halves(self) -> usize {
        self.tiling.halves_of(self.operand)
    }

    fn row_stride(self) -> usize {
        halves::row_stride(self.row_quads(), self.halves())
    }

    fn end(self) -> usize {
        self.start + self.tiling.block_rows() * self.row_stride()
    }
}

#[derive(Clone, Copy)]
pub struct SharedBlock<'s> {
    pub layout: BlockLayout,
    pub shader: &'s Shader,
    pub memory: Memory<'s>,
}

impl<'s> SharedBlock<'s> {
    /// Splits a quad that is scaled into f16's range, and stores it.
    pub fn store(self, row: Index<'s>, quad: Index<'s>, scaled: Val<'s>) {
        for (half, value) in halves::split(scaled, self.layout.halves()).into_iter().enumerate() {
            self.memory.store((self.row_start(row, half) + quad).hint("slot"), value);
        }
    }

    /// The halves of the fragment at a depth and a column of the right operand, both counted in
    /// fragments.
    pub fn fragment(self, depth: usize, column: usize) -> Vec<Val<'s>> {
        let side = self.layout.tiling.units.side;
        let ty = Ty::Matrix(Kind::F16, side, Role::B);
        let is_summed = self.layout.used_as == Use::Summed;
        let (row, feature) = if is_summed { (depth, column) } else { (column, depth) };
        let load_half = |half| {
            let start = self.row_start(self.shader.index(row * side), half) + feature * side / 4;
            self.memory.read_matrix("right", ty, start, self.layout.row_stride(), is_summed)
        };
        (0..self.layout.halves()).map(load_half).collect()
    }

    /// The first quad of one of a row's halves.
    fn row_start(self, row: Index<'s>, half: usize) -> Index<'s> {
        row * self.layout.row_stride() + (self.layout.start + half * self.layout.row_quads())
    }
}
