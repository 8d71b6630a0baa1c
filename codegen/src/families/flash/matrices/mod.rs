//! Flash attention on matrix units (tensor cores), which multiply f16s and sum in f32.
//!
//! ```text
//! find each feature's greatest magnitude among the values
//! each subgroup scales its resident rows into f16's range, and keeps them as fragments
//! for each block of streamed rows that the tile can see:
//!     the workgroup scales the block's keys and values, and stores them in workgroup memory
//!     products = resident fragments * key fragments          on matrix units
//!     move the products from fragments to threads, and undo the scales
//!     weights = exponentials of the scores, or a gradient's weights
//!     if a weight has outgrown its row's scale: raise the scales, and rescale the sums
//!     move the weights from threads to fragments
//!     sums += weight fragments * value fragments             on matrix units
//! move the sums from fragments to threads, undo the scales, normalise and store them
//! ```
//!
//! | Level | Computes | Holds |
//! |---|---|---|
//! | Workgroup (thread block) | A tile of resident rows | A block of the streamed operands, as f16 |
//! | Subgroup (warp) | One or two fragments' height of those rows | The rows and their sums, as fragments |
//! | Team of `side / 4` threads | The weights of a few rows in each such fragment | Those rows' scales |
//! | Thread | One quad of each, in each fragment of scores | Its part of the next block |
//!
//! A *fragment* is one cooperative matrix of `side` x `side` elements, spread over a subgroup's
//! registers. As in FlashAttention-2 (Dao, 2023), the subgroups split the queries and share the
//! keys, so they never combine results. Unlike PTX's `mma`, WGSL does not say which thread has
//! which element of a fragment, so the scores go to the threads and back through workgroup memory.
//!
//! An f32 is split into two f16 *halves*, high and low, unless it may be rounded to one. A product
//! of split operands takes three multiplications: see [`crate::families::halves`].
//!
//! | File | Holds |
//! |---|---|
//! | `tiling` | A tile's shape, and the sizes that follow from it |
//! | `shapes` | The table of shapes, and which fit. **A new shape is a row there.** |
//! | `scales` | The powers of two that bring rows and columns into f16's range |
//! | `columns` | The greatest magnitude of each feature, and the kernel that may measure it first |
//! | `skipping` | The blocks that a mask or a bias wholly hides |
//! | `copying` | Which thread reads which quads of a streamed operand |
//! | `stream` | The way of each block, through registers, into workgroup memory |
//! | `shared_block` | A block of one operand there |
//! | `exchange` | The way between a subgroup's threads and its fragments |
//! | `product` | Fragments times a shared block, and the sums |
//! | `weights` | The scales of the weights, in a softmax and in a gradient |
//! | `main_loop` | The steps above |
//! | `fallback` | Plain f32, for results that an infinity has reached |

mod columns;
mod copying;
mod exchange;
mod fallback;
mod main_loop;
mod product;
mod scales;
mod shapes;
mod shared_block;
mod skipping;
mod stream;
mod tiling;
mod weights;

use super::problem::Problem;
use crate::kernel::require;
use crate::shader::Length;
use crate::work::{Launch, MatrixUnits, Work};
use crate::{Refusal, Target};
use columns::Measurement;
use main_loop::MainLoop;
use std::ops::RangeInclusive;
use tiling::SubgroupTiling;

/// The most features of a resident row and of its sums that a subgroup's registers hold.
const MOST_FEATURES: usize = 128;

/// The numbers of features that the kernel takes, if the target has matrix units.
pub fn widths(target: &Target) -> Option<RangeInclusive<usize>> {
    // Emulated matrix units are there only to be tested, and are slow to compile for.
    target.matrix.map(|side| side..=if target.is_software { side } else { MOST_FEATURES })
}

/// `may_round` allows weights and f32 operands to be rounded to f16's precision.
pub fn lower(work: &Work<'_>, may_round: bool) -> Result<(), Refusal> {
    let target = work.job.target;
    let units = work.matrix_units()?;
    let MatrixUnits { side, subgroup } = units;
    // Each row of a fragment needs a thread, and each thread a quad of the fragment.
    let fragment_quads = side * side / 4;
    require!(
        (side..=fragment_quads).contains(&subgroup),
        "it needs subgroups of {side} to {fragment_quads} threads, and got {subgroup}"
    );
    let problems = Problem::all(work)?;
    let Problem { key_width, value_width, .. } = problems[0];
    let widths = widths(target).unwrap_or(side..=side);
    require!(
        widths.contains(&key_width) && widths.contains(&value_width),
        "it needs keys and values of {side} to {} features, and got {key_width} and {value_width}",
        widths.end()
    );
    let halves = if may_round { 1 } else { 2 };
    let kernels = shapes::kernels(&problems, target, units, halves);
    let each =
        Vec::from_iter(kernels.iter().map(|own| shapes::candidates(own, target, units, halves)));
    let tilings = work.choose(super::side_by_side(&each))?;
    kernels.into_iter().zip(tilings).try_for_each(|(own, tiling)| add_kernel(work, own, tiling))
}

/// Adds a kernel that computes all of `problems` in one pass over the scores.
fn add_kernel(
    work: &Work<'_>,
    problems: &[Problem],
    tiling: SubgroupTiling,
) -> Result<(), Refusal> {
    let problem = &problems[0];
    let measurement = Measurement::new(work, problem, tiling, columns::measured(problems, tiling))?;
    let launch = Launch {
        name: if tiling.halves == 1 { "flash_rounded" } else { "flash_split" },
        summary: format!("{problem}, {tiling}"),
        groups: tiling.workgroups(problem, Length::get),
        threads: tiling.threads(),
    };
    work.kernel(launch, |values, group, thread| {
        MainLoop::new(values, problems, tiling, group, thread).generate(&measurement);
    })
}
