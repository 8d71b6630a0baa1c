//! Attention of a few queries, as in decoding, with split-K over the keys.
//!
//! So few queries cannot fill a GPU, so each workgroup takes one query and one block of its keys:
//!
//! ```text
//! for each round of the block, unless a mask hides it all:
//!     load the round's keys and values into registers, all at once
//!     score = scale * dot(query, key) + bias    for each key, within its team
//!     add them to the team's online softmax, and to its sums of weight * value
//! block_max = max(the teams' maxima)
//! block_sum, sums = the teams' own, rescaled to that and added up
//! if there is one block: store sums / block_sum
//! else:                  store the partial result (block_max, block_sum, sums)
//! ```
//!
//! Where that leaves enough workgroups, one takes all the queries that have the same keys, as the
//! heads of grouped-query attention do. It then loads each key and value once.
//!
//! Partial results combine as keys do, with `block_max` for the score and `sums` for the value. So
//! the same generator makes each later *pass*, until one block is left. An *entry* is what a pass
//! reads: a key in the first, and a partial result in the others.
//!
//! | Level | Computes | Holds |
//! |---|---|---|
//! | Workgroup (thread block) | One query, or a few, over one block | Only the terms of its reductions |
//! | Team of up to 32 threads, often a subgroup (warp) | A few entries | Their scores |
//! | Thread | A quad or two of features | Those of the query, and of its team's keys and values |
//!
//! See Dao, Haziza, Massa and Sizov, "Flash-Decoding for long-context inference" (2023).
//!
//! | File | Holds |
//! |---|---|
//! | `pass` | The table of block shapes, and each pass's sizes. **A new shape is a row there.** |
//! | `entries` | Loads of keys and values, and the format of a partial result |
//! | `kernel` | The steps above |

mod entries;
mod kernel;
mod pass;

use super::operand::Element;
use super::problem::Problem;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::kernel::require;
use crate::shader::Shader;
use crate::work::{Launch, Work};
use entries::{Entries, Partials};
use gradloom_ir::Attention;
use kernel::Kernel;
use pass::Pass;

/// The most queries of a workgroup. Each has its own features and sums in every thread's registers.
const MOST_QUERIES: usize = 4;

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
    let shapes =
        work.choose(pass::candidates(work, problem, queries_with_same_keys(work, problem)))?;

    let all_queries = problem.batch.get() * queries;
    let mut input: Option<Partials> = None;
    loop {
        let pass = match input {
            None => Pass::new(shapes.of_keys, keys),
            Some(partials) => Pass::new(shapes.of_partials, partials.per_query),
        };
        let blocks = pass.blocks();
        let output = match blocks.nominal() {
            1 => None,
            _ => Some(Partials::new(work, problem, blocks)?),
        };
        let launch = Launch {
            name: if input.is_some() { "combine" } else { "flash_decode" },
            summary: format!("{problem}, {pass}"),
            groups: all_queries / pass.queries * blocks.get(),
            threads: pass.threads,
        };
        work.kernel(launch, |values, group, thread| {
            let first = (group / blocks).hint("query") * pass.queries;
            let block = (group % blocks).hint("block");
            let entries =
                |query| Entries { values, problem, query: first + query, partials: input };
            let queries = (0..pass.queries).map(entries).collect();
            Kernel::new(queries, pass, target.subgroup, block, thread).generate(output);
        })?;
        if output.is_none() {
            return Ok(());
        }
        input = output;
    }
}

/// The most consecutive queries, up to [`MOST_QUERIES`], that load the very same keys and values.
fn queries_with_same_keys(work: &Work<'_>, problem: &Problem) -> usize {
    let all = problem.batch.get() * problem.resident_rows().get();
    let share = |&count: &usize| {
        let shader = Shader::sketch();
        let values = &Evaluator::new(&shader, &work.graph, work.job);
        let [first, row] = shader.workgroup([all / count, problem.streamed_rows().get()]);
        let loads = |query: usize| {
            let entries = Entries { values, problem, query: first * count + query, partials: None };
            let element = Element { batch: entries.batch(), row, column: shader.index(0) };
            let operands = problem.summed.into_iter().chain([problem.scores.streamed]);
            Vec::from_iter(operands.map(|operand| operand.load_clamped(values, element)))
        };
        (1..count).all(|query| loads(query) == loads(0))
    };
    let counts =
        (2..=MOST_QUERIES).rev().filter(|&count| all >= count && all.is_multiple_of(count));
    counts.filter(|_| !problem.batch.varies()).find(share).unwrap_or(1)
}
