//! The layouts that give Exact's bits where the order of a sum matters.
//!
//! In an [exact shader](crate::shader::Shader::is_exact) every operation rounds as the interpreter's
//! does. That is enough for maps, sorts and strips. Sums must also keep the
//! [interpreter's order](gradloom_ir::interpreter::order), which was chosen to be parallel:
//!
//! ```text
//! a line of terms is cut into blocks of 256
//! a block of a reduction:   16 lanes each add every sixteenth term, and then fold in halves
//! a block of a dot:         one chain of fused multiply-adds
//! the blocks' results combine in a binary tree
//! ```
//!
//! That tree pairs neighbours from the bottom up. So any aligned run of a power of two of blocks is a
//! subtree, which a team, a workgroup or a slice of split-K can compute alone.
//!
//! | File | Holds |
//! |---|---|
//! | `lanes` | How threads share the lanes of a reduction's block |
//! | `subtrees` | The tree, for a thread that takes its leaves in turn |
//! | `lines` | The tree across a team, and across dispatches |
//! | `rows`, `reduce` | Reductions |
//! | `tiles`, `chains` | Dots, in register tiles or straight from memory |
//! | `tile_sums` | When a tile may use the device's own arithmetic |
//!
//! Running sums, scatters and the delta rule keep their order in their own families.

pub mod chains;
mod lanes;
mod lines;
pub mod reduce;
pub mod rows;
mod subtrees;
mod tile_sums;
pub mod tiles;

pub use lanes::BlockLanes;

use crate::evaluate::constant;
use crate::shader::{Shader, Val};
use gradloom_ir::{DType, Reduction, Scalar};

/// The operand that leaves any other as it is. For a sum of floats that is -0, as -0 + 0 is 0.
pub fn neutral(shader: &Shader, reduction: Reduction, dtype: DType) -> Val<'_> {
    let is_sum = reduction == Reduction::Sum;
    constant(shader, if is_sum { Scalar::float(dtype, -0.0) } else { reduction.identity(dtype) })
}
