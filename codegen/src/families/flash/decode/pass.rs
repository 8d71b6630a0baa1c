//! How a pass shares a query's entries among workgroups, teams and threads.
//!
//! To add a block shape, add a row to one of the tables. Each is offered to the tuner, and the
//! first is the default.

use crate::families::flash::problem::Problem;
use crate::shader::Length;
use crate::work::{THREADS, Work};
use std::fmt;

/// A subgroup on most GPUs, so that a team sums its dots by shuffles alone.
const LARGEST_TEAM: usize = 32;
/// The fewest entries of a team, if the query has that many, so that a thread's loads overlap.
const FEWEST_TEAM_ENTRIES: usize = 2;
/// The most rounds of a block. A mask is heeded a block at a time.
const MOST_ROUNDS: usize = 8;
/// Rounds leave so many workgroups for each core, as half of a cache is often unfilled.
const GROUPS_A_CORE: usize = 4;

struct BlockShape {
    /// The threads in a workgroup, a power of two.
    threads: usize,
    /// The quads of values in a thread's registers.
    value_quads: usize,
    /// The fewest quads of each entry that a thread has. More leave smaller teams, and fewer
    /// shuffles.
    entry_quads: usize,
}

/// For a query alone.
#[rustfmt::skip]
const SHAPES: [BlockShape; 4] = [
    BlockShape { threads: 2 * THREADS, value_quads: 8,  entry_quads: 1 },
    BlockShape { threads: THREADS,     value_quads: 8,  entry_quads: 1 },
    BlockShape { threads: THREADS,     value_quads: 16, entry_quads: 1 },
    BlockShape { threads: 4 * THREADS, value_quads: 4,  entry_quads: 1 },
];

/// For queries that share their loads, and so leave a thread fewer registers for those.
#[rustfmt::skip]
const SHARING_SHAPES: [BlockShape; 4] = [
    BlockShape { threads: THREADS / 2, value_quads: 4, entry_quads: 1 },
    BlockShape { threads: THREADS / 2, value_quads: 8, entry_quads: 2 },
    BlockShape { threads: THREADS,     value_quads: 4, entry_quads: 2 },
    BlockShape { threads: THREADS / 2, value_quads: 8, entry_quads: 4 },
];

/// A shape for one problem and device. A pass with few entries uses less.
#[derive(Clone, Copy, PartialEq)]
pub struct BlockLimits {
    threads: usize,
    team_size: usize,
    team_entries: usize,
    queries: usize,
    rounds: usize,
}

/// The limits of the first pass, and of the later ones.
#[derive(Clone, Copy, PartialEq)]
pub struct Candidate {
    pub of_keys: BlockLimits,
    pub of_partials: BlockLimits,
}

/// The shapes for a problem in which so many queries have the `same_keys`.
pub fn candidates(work: &Work<'_>, problem: &Problem, same_keys: usize) -> Vec<Candidate> {
    let all_queries = problem.batch.nominal() * problem.resident_rows().get();
    let workgroups = |limits: BlockLimits| {
        all_queries / limits.queries * Pass::new(limits, problem.streamed_rows()).blocks().nominal()
    };
    let limits = |shape: &BlockShape, queries: usize| {
        let quads = problem.key_width.max(problem.value_width).div_ceil(4 * shape.entry_quads);
        let team_size = quads.next_power_of_two().min(LARGEST_TEAM);
        let quads_per_entry = problem.value_width.div_ceil(4 * team_size);
        BlockLimits {
            threads: shape.threads.min(work.job.target.threads),
            team_size,
            team_entries: (shape.value_quads / quads_per_entry).max(FEWEST_TEAM_ENTRIES),
            queries,
            rounds: 1,
        }
    };
    let candidate = |first: BlockLimits, later: &BlockShape| {
        let rounds = (workgroups(first) / (GROUPS_A_CORE * work.cores())).clamp(1, MOST_ROUNDS);
        Candidate {
            of_keys: BlockLimits { rounds: 1 << rounds.ilog2(), ..first },
            of_partials: limits(later, 1),
        }
    };
    let sharing = SHARING_SHAPES.iter().map(|shape| limits(shape, same_keys));
    let sharing = sharing.filter(|&own| same_keys > 1 && workgroups(own) >= work.cores());
    let alone = SHAPES.iter().map(|shape| candidate(limits(shape, 1), shape));
    sharing.map(|own| candidate(own, &SHAPES[0])).chain(alone).collect()
}

/// The sizes of one kernel.
#[derive(Clone, Copy)]
pub struct Pass {
    /// The entries of each query.
    pub entries: Length,
    /// The queries of a workgroup.
    pub queries: usize,
    /// The threads in a workgroup.
    pub threads: usize,
    /// The threads that share the features of an entry.
    pub team_size: usize,
    /// The entries that one team takes in a round.
    pub team_entries: usize,
    pub rounds: usize,
}

impl Pass {
    pub fn new(limits: BlockLimits, entries: Length) -> Pass {
        let BlockLimits { team_size, queries, .. } = limits;
        let threads = (entries.nominal().next_power_of_two() * team_size).min(limits.threads);
        let of_a_team = entries.nominal().div_ceil(threads / team_size);
        let team_entries = of_a_team.min(limits.team_entries);
        let rounds = of_a_team.div_ceil(team_entries).min(limits.rounds);
        Pass { entries, queries, threads, team_size, team_entries, rounds }
    }

    pub fn teams(self) -> usize {
        self.threads / self.team_size
    }

    /// The entries that one workgroup takes in a round.
    pub fn round_entries(self) -> usize {
        self.teams() * self.team_entries
    }

    /// The same in all rounds.
    pub fn block_entries(self) -> usize {
        self.rounds * self.round_entries()
    }

    /// The workgroups for each query.
    pub fn blocks(self) -> Length {
        self.entries.div_ceil(self.block_entries()).unless_single()
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocks = self.blocks().get();
        let block_entries = self.block_entries();
        write!(f, "in {blocks} blocks of {block_entries}, {} threads for each", self.team_size)?;
        if self.queries > 1 { write!(f, ", {} queries at once", self.queries) } else { Ok(()) }
    }
}
