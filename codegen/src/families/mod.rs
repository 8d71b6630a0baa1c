//! The kernel families, one generator each.

mod accumulator;
mod cumsum;
mod delta;
mod flash;
mod halves;
mod map;
mod matmul;
mod panel;
mod places;
mod prefix;
mod reduce;
mod rows;
mod scatter;
mod sort;
mod stencil;
mod strip;
mod team;
mod vector;

pub use delta::suits_delta;
pub use flash::{suits_flash, suits_flash_gradients};

use crate::work::Work;
use crate::{Job, Lowered, Refusal};
use gradloom_ir::Composite;

/// A way to compute the regions of one formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// A thread for every few elements.
    Map,
    /// A team of threads for each row, which holds the row in registers.
    Rows,
    /// A tree of partial results.
    Reduce,
    /// A narrow dot, such as a depthwise convolution, in tiles of one thread's registers.
    Stencil,
    /// A dot as a reduction, for few rows or columns and for integers.
    Matvec,
    /// Vectors times matrices of floats or of int4, with each sum inside one workgroup.
    Vector,
    /// The same with the depth split among workgroups, and a second kernel that adds their sums.
    SplitVector,
    /// A small dot in tiles of f32 registers, whose depth the threads of a workgroup share out.
    SlicedTiles,
    /// A dot in tiles of f32 registers.
    Tiles,
    /// A dot on matrix units, with f32 operands split into two f16s each.
    Matrices,
    /// The same, with f32 operands rounded to f16's precision.
    RoundedMatrices,
    /// Attention of a few queries, whose keys are split among teams and workgroups.
    FlashDecode,
    /// Attention and its gradients, with memory linear in the length of the sequence.
    Flash,
    /// The same on matrix units, with f32 operands split into two f16s each.
    FlashMatrices,
    /// The same, with f32 operands rounded to f16's precision.
    RoundedFlashMatrices,
    /// The delta rule, with the state in registers.
    Delta,
    /// Updates in turn if they are few, and otherwise sorted by their destinations.
    Scatter,
    /// Running sums in blocks.
    CumSum,
    /// A sorting network or a radix sort, or a selection if only the first few are wanted.
    Sort,
    /// Many steps of a loop, with the state in registers.
    Strip,
}

impl Family {
    /// The kernels for a region of this family's formula.
    pub fn lower(self, job: Job<'_>) -> Result<Lowered, Refusal> {
        self.generate(job, true)
    }

    /// The same without their source, for an estimate of their time.
    pub fn sketch(self, job: Job<'_>) -> Result<Lowered, Refusal> {
        self.generate(job, false)
    }

    fn generate(self, job: Job<'_>, is_printed: bool) -> Result<Lowered, Refusal> {
        if self == Family::Strip {
            return strip::lower(job, is_printed);
        }
        let mut work = Work::new(job, |op| match op {
            Composite::Int4(int4) => {
                matches!(self, Family::Vector | Family::SplitVector) && vector::reads_words(int4)
            }
            op => op.attention().is_some() || *op == Composite::Delta,
        })?;
        work.is_printed = is_printed;
        if work.graph.outputs.iter().any(|output| work.graph[output.value].ty.elements() > 0) {
            match self {
                Family::Map => map::lower(&work),
                Family::Rows => rows::lower(&work),
                Family::Reduce => reduce::lower(&work),
                Family::Stencil => stencil::lower(&work),
                Family::Matvec => matmul::matvec::lower(&work),
                Family::Vector => vector::lower(&work, false),
                Family::SplitVector => vector::lower(&work, true),
                Family::FlashDecode => flash::decode::lower(&work),
                Family::Delta => delta::lower(&work),
                Family::SlicedTiles => matmul::sliced::lower(&work),
                Family::Tiles => matmul::tiles::lower(&work),
                Family::Matrices => matmul::matrices::lower(&work, false),
                Family::RoundedMatrices => matmul::matrices::lower(&work, true),
                Family::Flash => flash::registers::lower(&work),
                Family::FlashMatrices => flash::matrices::lower(&work, false),
                Family::RoundedFlashMatrices => flash::matrices::lower(&work, true),
                Family::Scatter => scatter::lower(&work),
                Family::CumSum => cumsum::lower(&work),
                Family::Sort => sort::lower(&work),
                Family::Strip => unreachable!("its work is the body, not the region"),
            }?;
        }
        Ok(work.finish())
    }
}
