//! How threads share a matrix of K terms by N columns.
//!
//! Neighbouring threads must read neighbouring memory, so there are two mappings:
//!
//! ```text
//! K-major (a column is contiguous)        N-major (a row is contiguous, as if quantised)
//!   a team is consecutive threads           neighbouring threads are in different teams
//!   a strip is one 16-byte load along K     a team's columns are one load of up to four
//! ```
//!
//! [`GemvMapping::new`] computes the usual shape from the sizes. The tuner times it against its
//! [`VARIATIONS`], which is where another shape to try goes. A shape that no doubling reaches needs
//! a new field of [`Variation`], which `new` applies. It must keep what [`GemvMapping`]'s fields
//! state.

use super::bundle::Bundle;
use super::dot::Dot;
use crate::families::accumulator::LONGEST_CHAIN;
use crate::work::{THREADS, Work};
use gradloom_ir::Format;
use std::fmt;

/// The most slices of split-K. One thread of the second kernel adds them all, with no loop.
const MOST_K_SLICES: usize = 32;
/// The bits of the widest load.
const LOAD_BITS: usize = 128;
/// The columns that fill a vector of sums.
const MOST_TEAM_COLUMNS: usize = 4;
/// The threads that issue their loads together.
const WARP: usize = 32;

/// A change to the usual shape, as powers of two. It applies to all the bundles of a kernel.
#[derive(Clone, Copy)]
pub struct Variation {
    /// Doublings of the loads of weights that a thread makes in one turn.
    loads: i32,
    /// Doublings of the threads in a team.
    team: i32,
}

/// The first is the default.
pub const VARIATIONS: [Variation; 9] = [
    Variation { loads: 0, team: 0 },
    Variation { loads: 0, team: 1 },
    Variation { loads: 0, team: -1 },
    Variation { loads: 1, team: 0 },
    Variation { loads: 1, team: 1 },
    Variation { loads: 1, team: -1 },
    Variation { loads: -1, team: 0 },
    Variation { loads: -1, team: 1 },
    Variation { loads: -1, team: -1 },
];

/// A team of threads for every few columns, whose members take strips of terms in turn.
#[derive(Clone, Copy, PartialEq)]
pub struct GemvMapping {
    pub columns: usize,
    pub depth: usize,
    pub is_k_major: bool,
    /// The columns of a team. It divides `columns`.
    pub team_columns: usize,
    /// The consecutive terms that a thread takes in one turn. It is a power of two, and whole
    /// blocks of any quantised weights.
    pub strip: usize,
    /// The threads of a team: a power of two, up to a workgroup's 256.
    pub team_size: usize,
    /// The workgroups that share a column. It is one without split-K.
    pub k_slices: usize,
}

impl GemvMapping {
    pub fn new(
        work: &Work<'_>,
        bundle: &Bundle,
        variation: Variation,
        is_split_k: bool,
    ) -> GemvMapping {
        let &Bundle { columns, depth, .. } = bundle;
        let weight_bits = bundle.dots[0].weight_bits(work);
        let is_k_major = bundle.dots.iter().all(|dot| dot.is_k_major(work));
        // Across columns, a thread's loads for every dot share those of the vector.
        let sharing = if is_k_major { 1 } else { bundle.dots.len() };
        let loads = loads_a_turn(work, (columns * depth).saturating_mul(sharing * weight_bits));

        let team_columns;
        let strip;
        if is_k_major {
            let most_columns = doubled(loads, variation.loads).min(MOST_TEAM_COLUMNS);
            team_columns = power_of_two_dividing(columns, most_columns);
            strip = power_of_two_dividing(depth, LOAD_BITS / weight_bits);
        } else {
            team_columns = power_of_two_dividing(columns, MOST_TEAM_COLUMNS);
            // At least two loads, so that one is in flight while the other is used.
            let loads = doubled(loads.max(2), variation.loads);
            let terms_a_load =
                bundle.dots[0].format().map_or(1, |format| u32::BITS as usize / format.bits);
            strip = longest_strip(bundle, loads * terms_a_load);
        }

        let lone = GemvMapping {
            columns,
            depth,
            is_k_major,
            team_columns,
            strip,
            team_size: 1,
            k_slices: 1,
        };
        let whole =
            GemvMapping { team_size: lone.best_team_size(work, variation, is_split_k), ..lone };
        if is_split_k {
            GemvMapping { k_slices: whole.best_k_slices(work), ..whole }
        } else {
            whole
        }
    }

    /// Enough threads to fill the device, and to keep each thread's chain of additions short.
    fn best_team_size(self, work: &Work<'_>, variation: Variation, is_split_k: bool) -> usize {
        let teams = self.columns / self.team_columns;
        let strips = self.depth.div_ceil(self.strip);
        // N-major teams this small leave each warp one contiguous stretch of a row.
        let coalesced = THREADS / WARP;
        let usual = if self.is_k_major {
            (work.enough_threads() / teams).clamp(WARP, THREADS).min(strips)
        } else if is_split_k {
            coalesced
        } else {
            // Two workgroups a core. Two teams side by side still use a whole 32-byte sector.
            (2 * work.cores() * THREADS / teams).clamp(coalesced, THREADS / 2)
        };
        let most_slices = if is_split_k { MOST_K_SLICES } else { 1 };
        let fewest = strips.div_ceil(LONGEST_CHAIN * most_slices);
        let wanted = doubled(usual, variation.team);
        // More threads than strips would have nothing to do.
        let useful = wanted.min(strips);
        useful.max(fewest).next_power_of_two().min(THREADS)
    }

    /// Enough slices to fill the device twice over, with none of them empty.
    fn best_k_slices(self, work: &Work<'_>) -> usize {
        let for_speed = (2 * work.enough_groups()).div_ceil(self.workgroups());
        let for_accuracy = self.turns().div_ceil(LONGEST_CHAIN);
        let wanted = for_speed.max(for_accuracy).clamp(2, MOST_K_SLICES);
        let turns_a_slice = self.turns().div_ceil(wanted);
        self.turns().div_ceil(turns_a_slice)
    }

    /// The teams of a workgroup.
    pub fn teams(self) -> usize {
        THREADS / self.team_size
    }

    /// The distance between the threads of a team.
    pub fn team_stride(self) -> usize {
        if self.is_k_major { 1 } else { self.teams() }
    }

    /// The workgroups that cover the columns once.
    pub fn column_blocks(self) -> usize {
        (self.columns / self.team_columns).div_ceil(self.teams())
    }

    pub fn workgroups(self) -> usize {
        self.column_blocks() * self.k_slices
    }

    /// The strips of one thread.
    pub fn turns(self) -> usize {
        self.depth.div_ceil(self.strip * self.team_size * self.k_slices)
    }

    pub fn is_accurate(self) -> bool {
        self.turns() <= LONGEST_CHAIN
    }
}

/// The loads of weights in a turn, for a matrix of so many bits.
///
/// Further loads share those of the vector or of the scales, but leave fewer threads. So a thread
/// takes more only where the device would still be filled four times over.
fn loads_a_turn(work: &Work<'_>, matrix_bits: usize) -> usize {
    const WAVES: usize = 4;
    const MOST_LOADS: usize = 4;
    (matrix_bits / LOAD_BITS / (work.enough_threads() * WAVES)).clamp(1, MOST_LOADS)
}

/// The longest strip up to `most` that lies in one group of any quantised weights, or else the
/// shortest that is whole blocks of them.
fn longest_strip(bundle: &Bundle, most: usize) -> usize {
    let formats = bundle.dots.iter().filter_map(Dot::format);
    let within = |most, format: Format| {
        power_of_two_dividing(format.group, power_of_two_dividing(bundle.depth, most))
    };
    let longest = formats.clone().fold(1 << most.ilog2(), within);
    formats.map(Format::block).fold(longest, usize::max)
}

/// The greatest power of two up to `most` that divides `length`.
fn power_of_two_dividing(length: usize, most: usize) -> usize {
    1 << length.trailing_zeros().min(most.ilog2())
}

/// `usual`, rounded down to a power of two and then doubled so many `times`. It is at least one.
fn doubled(usual: usize, times: i32) -> usize {
    1 << usual.max(1).ilog2().saturating_add_signed(times)
}

impl fmt::Display for GemvMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GemvMapping { columns, depth, team_columns, strip, team_size, k_slices, .. } = self;
        write!(f, "{depth}x{columns}, {team_size} threads for every {team_columns} columns")?;
        write!(f, ", in strips of {strip}")?;
        if *k_slices > 1 { write!(f, ", split-K in {k_slices} slices") } else { Ok(()) }
    }
}
