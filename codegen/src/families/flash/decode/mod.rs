//! Attention of a few queries, as in decoding, with split-K over the keys.
//!
//! So few queries cannot fill a GPU, so each workgroup takes one query and one block of its keys:
//!
//! ```text
//! load the block's keys and values into registers, all at once
//! score = scale * dot(query, key) + bias        for each key, within its team
//! block_max = max(scores)                       across the teams
//! weight = exp(score - block_max)
//! block_sum = sum(weights)                      across the teams
//! sums = sum(weight * value)                    across the teams
//! if there is one block: store sums / block_sum
//! else:                  store the partial result (block_max, block_sum, sums)
//! ```
//!
//! Partial results combine as keys do, with `block_max` for the score and `sums` for the value. So
//! the same generator makes each later *pass*, until one block is left. An *entry* is what a pass
//! reads: a key in the first, and a partial result in the others.
//!
//! | Level | Computes | Holds |
//! |---|---|---|
//! | Workgroup (thread block) | One query over one block | Only the terms of its reductions |
//! | Team of up to 32 threads, often a subgroup (warp) | A few entries | Their scores |
//! | Thread | A quad or two of features | Those of the query, and of its team's keys and values |
//!
//! See Dao, Haziza, Massa and Sizov, "Flash-Decoding for long-context inference" (2023). A block
//! here is small enough for registers, so the kernel has no loop.
//!
//! | File | Holds |
//! |---|---|
//! | `pass` | The table of block shapes, and each pass's sizes. **A new shape is a row there.** |
//! | `entries` | Loads of keys and values, and the format of a partial result |
//! | `kernel` | The steps above |

mod entries;
mod kernel;
mod pass;

use super::problem::Problem;
use crate::Refusal;
use crate::kernel::require;
use crate::work::{Launch, Work};
use entries::{Entries, Partials};
use gradloom_ir::Attention;
use kernel::Kernel;
use pass::Pass;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let problem = &Problem::of(work)?;
    let queries = problem.resident_rows().get();
    let keys = problem.streamed_rows();
    require!(
        problem.summed.is_some() && !problem.is_gradient(),
        "it needs attention itself, and got {}",
        problem.name
    );
    require!(
        queries <= Attention::FEW_QUERIES,
        "it needs at most {} queries in each head, and got {queries}",
        Attention::FEW_QUERIES
    );
    require!(
        !problem.resident_rows().varies(),
        "it would need a shader for each number of queries"
    );
    require!(keys.get() > 0, "it needs at least one key, and got none");
    let target = work.job.target;
    let limits = work.choose(pass::candidates(problem, target))?;

    let all_queries = problem.batch.get() * queries;
    let mut input: Option<Partials> = None;
    loop {
        let pass = Pass::new(problem, limits, input.map_or(keys, |partials| partials.per_query));
        let blocks = pass.blocks();
        let output = match blocks.nominal() {
            1 => None,
            _ => Some(Partials::new(work, problem, blocks)?),
        };
        let launch = Launch {
            name: if input.is_some() { "combine" } else { "flash_decode" },
            summary: format!("{problem}, {pass}"),
            groups: all_queries * blocks.get(),
            threads: pass.threads,
        };
        work.kernel(launch, |values, group, thread| {
            let query = (group / blocks).hint("query");
            let block = (group % blocks).hint("block");
            let entries = Entries { values, problem, query, partials: input };
            Kernel::new(entries, pass, target.subgroup, block, thread).generate(output, group);
        })?;
        if output.is_none() {
            return Ok(());
        }
        input = output;
    }
}
