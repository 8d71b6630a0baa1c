//! Flash attention in f32 registers, for any device.
//!
//! ```text
//! for each block of streamed rows that the tile can see:
//!     for each step of features:                                  the first product
//!         copy that step of the tile and of the block to workgroup memory
//!         scores += outer products of the thread's resident and streamed rows
//!     weights = online softmax of the scores, or a gradient's weights
//!     for each step of the block's rows:                          the second product
//!         copy that step of the weights and of the summed operand to workgroup memory
//!         sums += outer products of the thread's weights and features
//! normalise and store the sums
//! ```
//!
//! | Level | Computes | Holds |
//! |---|---|---|
//! | Workgroup (thread block) | A tile of rows, by up to 128 features | One step of both factors |
//! | Team of 8 threads | 4 or 8 of those rows | Their online softmax |
//! | Thread | Every eighth quad of the team's columns | Those scores and sums |
//!
//! A subgroup (warp) matters only in that a team inside one reduces by shuffles. Both products are
//! the register-tiled outer products of an SGEMM, inside the loop of FlashAttention-2 (Dao, 2023).
//! Unlike there, the resident rows are read again for every block, which keeps workgroup memory
//! within WebGPU's 16 KiB.
//!
//! | File | Holds |
//! |---|---|
//! | `tiling` | The table of tile shapes, and which fit. **A new shape is a row there.** |
//! | `thread_tile` | A thread's share of the two products |
//! | `main_loop` | The loop over blocks, the weights and the stores |

mod main_loop;
mod thread_tile;
mod tiling;

use super::problem::Problem;
use crate::Refusal;
use crate::shader::Length;
use crate::work::{Launch, Work};
use thread_tile::ThreadTile;
use tiling::TeamTiling;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    // A thread's registers hold the sums of one result, so each of a region's two gets a kernel.
    let problems = Problem::all(work)?;
    let each = Vec::from_iter(problems.iter().map(|own| tiling::candidates(own, work.job.target)));
    let tilings = work.choose(super::side_by_side(&each))?;
    problems.iter().zip(tilings).try_for_each(|(problem, tiling)| add_kernel(work, problem, tiling))
}

fn add_kernel(work: &Work<'_>, problem: &Problem, tiling: TeamTiling) -> Result<(), Refusal> {
    let target = work.job.target;
    let launch = Launch {
        name: "flash",
        summary: format!("{problem}, {tiling}"),
        groups: tiling.workgroups(problem, Length::get),
        threads: tiling.shape.threads,
    };
    work.kernel(launch, |values, group, thread| {
        let tile = ThreadTile::new(values, problem, tiling, target.subgroup, group, thread);
        main_loop::generate(&tile, problem, target.is_software);
    })
}
