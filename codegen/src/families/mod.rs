//! The kernel families, one generator each.

mod accumulator;
mod cumsum;
mod delta;
mod exact;
mod flash;
mod fourier;
pub(crate) mod halves;
mod linalg;
mod map;
mod matmul;
mod own;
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
pub use fourier::suits_fourier;
pub use own::{check_own, objection_to_own};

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
    /// Vectors times float or quantised matrices, with each sum inside one workgroup.
    Vector,
    /// The same with the depth split among workgroups, and a second kernel that adds their sums.
    SplitVector,
    /// A small dot in tiles of f32 registers, whose depth the threads of a workgroup share out.
    SlicedTiles,
    /// A dot in tiles of f32 registers.
    Tiles,
    /// A dot of bytes in tiles of i32 registers, on packed dot instructions.
    ByteTiles,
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
    /// A narrow factorisation or solve, for each matrix of a batch.
    Panel,
    /// A Fourier transform of each line, in workgroup memory.
    Fourier,
    /// A shader that a user wrote.
    Own,
    /// A kernel with the interpreter's bits.
    Exact(ExactFamily),
}

/// The families whose floats have the interpreter's bits. Where no other is described, each has the
/// layout of its namesake in [`Family`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ExactFamily {
    Map,
    /// A thread for each lane of Exact's order.
    Rows,
    /// The same along any axes.
    Reduce,
    /// A dot in register tiles, which takes the steps that have tiny operands more slowly.
    Tiles,
    ByteTiles,
    /// A dot with a thread for each block of each sum.
    Chains,
    Delta,
    /// A thread for each destination, which takes its updates in turn.
    Scatter,
    CumSum,
    Sort,
    Strip,
    Panel,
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

    /// Whether its regions are strips of a loop.
    pub fn takes_strips(self) -> bool {
        matches!(self, Family::Strip | Family::Exact(ExactFamily::Strip))
    }

    fn generate(self, job: Job<'_>, is_printed: bool) -> Result<Lowered, Refusal> {
        use ExactFamily as Exact;
        let is_exact = matches!(self, Family::Exact(_));
        if self.takes_strips() {
            return strip::lower(job, is_printed, is_exact);
        }
        let mut work = Work::new(job, |op| match op {
            Composite::Quantised(op) => {
                matches!(self, Family::Vector | Family::SplitVector) && op.is_plain()
            }
            Composite::Delta | Composite::Fourier(_) | Composite::Defined(_) => true,
            op => op.attention().is_some(),
        })?;
        work.is_printed = is_printed;
        work.is_exact = is_exact;
        if work.graph.outputs.iter().any(|output| work.graph[output.value].ty.elements() > 0) {
            match self {
                Family::Map | Family::Exact(Exact::Map) => map::lower(&work),
                Family::Rows => rows::lower(&work),
                Family::Reduce => reduce::lower(&work),
                Family::Stencil => stencil::lower(&work),
                Family::Matvec => matmul::matvec::lower(&work),
                Family::Vector => vector::lower(&work, false),
                Family::SplitVector => vector::lower(&work, true),
                Family::FlashDecode => flash::decode::lower(&work),
                Family::Delta | Family::Exact(Exact::Delta) => delta::lower(&work),
                Family::SlicedTiles => matmul::sliced::lower(&work),
                Family::Tiles => matmul::tiles::lower(&work),
                Family::ByteTiles | Family::Exact(Exact::ByteTiles) => matmul::bytes::lower(&work),
                Family::Matrices => matmul::matrices::lower(&work, false),
                Family::RoundedMatrices => matmul::matrices::lower(&work, true),
                Family::Flash => flash::registers::lower(&work),
                Family::FlashMatrices => flash::matrices::lower(&work, false),
                Family::RoundedFlashMatrices => flash::matrices::lower(&work, true),
                Family::Scatter | Family::Exact(Exact::Scatter) => scatter::lower(&work),
                Family::CumSum | Family::Exact(Exact::CumSum) => cumsum::lower(&work),
                Family::Sort | Family::Exact(Exact::Sort) => sort::lower(&work),
                Family::Panel | Family::Exact(Exact::Panel) => linalg::lower(&work),
                Family::Fourier => fourier::lower(&work),
                Family::Own => own::lower(&work),
                Family::Exact(Exact::Rows) => exact::rows::lower(&work),
                Family::Exact(Exact::Reduce) => exact::reduce::lower(&work),
                Family::Exact(Exact::Tiles) => exact::tiles::lower(&work),
                Family::Exact(Exact::Chains) => exact::chains::lower(&work),
                Family::Strip | Family::Exact(Exact::Strip) => {
                    unreachable!("its work is the body, not the region")
                }
            }?;
        }
        Ok(work.finish())
    }
}
