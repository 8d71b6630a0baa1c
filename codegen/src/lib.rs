//! Gradloom's shader generators: fused regions in, WGSL out.
//!
//! A [`Family`] lays out threads and loops in the kernel IR (`shader`), and asks the evaluator
//! (`evaluate`) for each operand and output. So every family takes any prologue and epilogue.
//!
//! This crate is internal: depend on `gradloom`, which re-exports what it promises to keep.
//!
//! # Glossary
//!
//! | Word | Means |
//! |---|---|
//! | workgroup, subgroup | CUDA's thread block and warp |
//! | workgroup memory | Shared memory |
//! | core | A streaming multiprocessor |
//! | matrix units | Tensor cores |
//! | fragment, side | The square matrix that a subgroup holds for them, and its edge |
//! | region | The fused subgraph that a family is asked to compute |
//! | anchor | Its op that is more than elementwise, between a *prologue* and an *epilogue* |
//! | team | The threads of a workgroup that share one row or one sum |
//! | quad, lane | Four neighbouring elements in a `vec4`, and one of them. A lane is no thread. |
//! | line | The terms of one result of a reduction. In a product, a row of A or a column of B. |
//! | turn | One pass of a team over its next elements |
//! | split-K | Cutting a sum among workgroups, whose partial sums a second kernel adds |
//! | size class | Neighbouring lengths, such as 257 to 384, which get one tiling if they vary |
//! | place | A position that has been clamped into range, with whether it was there already |

mod evaluate;
mod families;
mod gate;
mod kernel;
mod parts;
mod probe;
mod profile;
mod shader;
mod sharing;
pub mod stablehlo;
mod target;
mod work;

pub use families::{
    ExactFamily, Family, check_own, objection_to_own, suits_delta, suits_flash,
    suits_flash_gradients, suits_fourier,
};
pub use gate::{MOST_GATED, gate};
pub use kernel::{Binding, Job, Kernel, Lowered, Refusal, Slot};
pub use parts::Part;
pub use probe::{Assumption, Probe};
pub use profile::DeviceProfile;
pub use shader::{Effort, SelfTest, WARP};
pub use sharing::{Templates, Varying};
pub use target::Target;
