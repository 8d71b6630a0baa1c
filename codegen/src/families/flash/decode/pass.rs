//! How a pass shares a query's entries among workgroups, teams and threads.
//!
//! To add a block shape, add a row to [`SHAPES`]. Each is offered to the tuner, and the first is
//! the default.

use crate::Target;
use crate::families::flash::problem::Problem;
use crate::shader::Length;
use crate::work::THREADS;
use std::fmt;

/// A subgroup on most GPUs, so that a team sums its dots by shuffles alone.
const LARGEST_TEAM: usize = 32;
/// The fewest entries of a team, if the query has that many, so that a thread's loads overlap.
const FEWEST_TEAM_ENTRIES: usize = 2;

struct BlockShape {
    /// The threads in a workgroup, a power of two.
    threads: usize,
    /// The quads of values in a thread's registers.
    value_quads: usize,
}

const SHAPES: [BlockShape; 4] = [
    BlockShape { threads: 2 * THREADS, value_quads: 8 },
    BlockShape { threads: THREADS, value_quads: 8 },
    BlockShape { threads: THREADS, value_quads: 16 },
    BlockShape { threads: 4 * THREADS, value_quads: 4 },
];

/// A shape for one problem and device. A pass with few entries uses less.
#[derive(Clone, Copy, PartialEq)]
pub struct BlockLimits {
    threads: usize,
    team_entries: usize,
}

pub fn candidates(problem: &Problem, target: &Target) -> impl Iterator<Item = BlockLimits> {
    let quads_per_entry = problem.value_width.div_ceil(4 * team_size(problem));
    let limits = SHAPES.map(|shape| BlockLimits {
        threads: shape.threads.min(target.threads),
        team_entries: (shape.value_quads / quads_per_entry).max(FEWEST_TEAM_ENTRIES),
    });
    limits.into_iter()
}

/// A thread for each quad of a key or a value, as far as a team can grow.
fn team_size(problem: &Problem) -> usize {
    let quads = problem.key_width.max(problem.value_width).div_ceil(4);
    quads.next_power_of_two().min(LARGEST_TEAM)
}

/// The sizes of one kernel.
#[derive(Clone, Copy)]
pub struct Pass {
    /// The entries of each query.
    pub entries: Length,
    /// The threads in a workgroup.
    pub threads: usize,
    /// The threads that share the features of an entry.
    pub team_size: usize,
    /// The entries that one team takes.
    pub team_entries: usize,
}

impl Pass {
    pub fn new(problem: &Problem, limits: BlockLimits, entries: Length) -> Pass {
        let team_size = team_size(problem);
        let threads = (entries.nominal().next_power_of_two() * team_size).min(limits.threads);
        let team_entries = entries.nominal().div_ceil(threads / team_size).min(limits.team_entries);
        Pass { entries, threads, team_size, team_entries }
    }

    pub fn teams(self) -> usize {
        self.threads / self.team_size
    }

    /// The entries that one workgroup takes.
    pub fn block_entries(self) -> usize {
        self.teams() * self.team_entries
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
        write!(f, "in {blocks} blocks of {block_entries}, {} threads for each", self.team_size)
    }
}
