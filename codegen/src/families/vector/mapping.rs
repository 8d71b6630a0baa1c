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
//! [`GemvMapping::of_all`] computes the usual shape from the sizes. The tuner times it against its
//! [`VARIATIONS`], which is where another shape to try goes. A shape that no doubling reaches needs
//! a new field of [`Variation`], which that applies. It must keep what [`GemvMapping`]'s fields
//! state.

use super::bundle::Bundle;
use super::dot::Dot;
use crate::families::accumulator::LONGEST_CHAIN;
use crate::families::team::{TEAMS_IN_A_CACHE_LINE, TEAMS_IN_A_SECTOR};
use crate::shader::WARP;
use crate::work::{THREADS, Work};
use gradloom_ir::Format;
use std::fmt;

/// The most slices of split-K. One thread of the second kernel adds them all, with no loop.
const MOST_K_SLICES: usize = 32;
/// The bits of the widest load.
const LOAD_BITS: usize = 128;
/// The most loads of weights that a thread usually makes in one turn.
const MOST_LOADS: usize = 4;
/// The columns that fill a vector of sums.
const MOST_TEAM_COLUMNS: usize = 4;
/// A larger workgroup leaves a thread too few registers for a strip of quantised weights.
const MOST_THREADS: usize = 512;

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
    /// The threads of a team: a power of two, up to 256.
    pub team_size: usize,
    /// The threads of a workgroup: a power of two from 256, and the same for all bundles.
    pub threads: usize,
    /// The workgroups that share a column. It is one without split-K.
    pub k_slices: usize,
}

impl GemvMapping {
    /// The mapping of each bundle of a kernel.
    pub fn of_all(
        work: &Work<'_>,
        bundles: &[Bundle],
        variation: Variation,
        is_split_k: bool,
    ) -> Vec<GemvMapping> {
        let teams = |own: &Bundle| own.columns / columns_in_a_load(own);
        let all_teams = bundles.iter().map(teams).sum();
        let all_dots = bundles.iter().map(|own| teams(own) * own.dots.len()).sum();
        let mut all = Vec::from_iter(bundles.iter().map(|bundle| {
            let usual = match bundle.dots.iter().all(|dot| dot.is_k_major(work)) {
                true => GemvMapping::k_major(work, bundle, variation),
                false => GemvMapping::n_major(work, bundle, all_dots, variation, is_split_k),
            };
            let whole = GemvMapping { team_size: usual.team_size(variation, is_split_k), ..usual };
            GemvMapping {
                k_slices: if is_split_k { whole.best_k_slices(work) } else { 1 },
                ..whole
            }
        }));
        let threads = all.iter().map(|own| own.best_threads(work, all_teams)).min();
        all.iter_mut().for_each(|own| own.threads = threads.unwrap_or(THREADS));
        all
    }

    /// The usual shape along K, with enough threads to fill the device.
    fn k_major(work: &Work<'_>, bundle: &Bundle, variation: Variation) -> GemvMapping {
        /// Further columns share the loads of the vector, but leave fewer threads. So a thread
        /// takes more only where the device would still be filled so many times over.
        const WAVES: usize = 4;
        let &Bundle { columns, depth, .. } = bundle;
        let terms_a_load = LOAD_BITS / bundle.dots[0].weight_bits(work);
        let loads = columns * depth / terms_a_load / (work.enough_threads() * WAVES);
        let most_columns = doubled(loads.clamp(1, MOST_LOADS), variation.loads);
        let team_columns = power_of_two_dividing(columns, most_columns.min(MOST_TEAM_COLUMNS));
        let strip = power_of_two_dividing(depth, terms_a_load);
        let filling = work.enough_threads() / (columns / team_columns);
        GemvMapping {
            columns,
            depth,
            is_k_major: true,
            team_columns,
            strip,
            team_size: filling.clamp(WARP, THREADS).min(depth / strip),
            threads: THREADS,
            k_slices: 1,
        }
    }

    /// The usual shape across the columns, in a kernel whose teams have `all_dots` among them.
    fn n_major(
        work: &Work<'_>,
        bundle: &Bundle,
        all_dots: usize,
        variation: Variation,
        is_split_k: bool,
    ) -> GemvMapping {
        /// Teams this small leave each warp one contiguous stretch of a row.
        const SMALLEST_TEAM: usize = THREADS / WARP;
        /// So that one load is in flight while another is used.
        const FEWEST_LOADS: usize = 2;
        /// Longer strips share more of their scales. They pay only where threads that fill the
        /// device would each still take so many.
        const FEWEST_TURNS: usize = 4;
        let &Bundle { columns, depth, .. } = bundle;
        // At least a workgroup for each core. All threads get as much work, and so end together.
        let filling = (work.cores() * THREADS * bundle.dots.len() / all_dots).next_power_of_two();
        let team_size = match is_split_k {
            true => SMALLEST_TEAM,
            false => filling.clamp(SMALLEST_TEAM, THREADS / TEAMS_IN_A_SECTOR),
        };
        let terms_a_load =
            bundle.dots[0].format().map_or(1, |format| u32::BITS as usize / format.bits);
        let loads = depth / (filling.max(team_size) * terms_a_load * FEWEST_TURNS);
        let loads = doubled(loads.clamp(FEWEST_LOADS, MOST_LOADS), variation.loads);
        GemvMapping {
            columns,
            depth,
            is_k_major: false,
            team_columns: columns_in_a_load(bundle),
            strip: longest_strip(bundle, loads * terms_a_load),
            team_size,
            threads: THREADS,
            k_slices: 1,
        }
    }

    /// The usual size of a team as varied, and large enough to keep each thread's chain of
    /// additions short.
    fn team_size(self, variation: Variation, is_split_k: bool) -> usize {
        let strips = self.depth.div_ceil(self.strip);
        let most_slices = if is_split_k { MOST_K_SLICES } else { 1 };
        let fewest = strips.div_ceil(LONGEST_CHAIN * most_slices);
        // More threads than strips would have nothing to do.
        let useful = doubled(self.team_size, variation.team).min(strips);
        useful.max(fewest).next_power_of_two().min(THREADS)
    }

    /// Enough threads for N-major teams side by side to read whole cache lines, as far as that
    /// leaves most cores a workgroup.
    fn best_threads(self, work: &Work<'_>, all_teams: usize) -> usize {
        if self.is_k_major {
            return THREADS;
        }
        let most_cores = (work.cores() * 3).div_ceil(4);
        let side_by_side = doubled(all_teams / most_cores, 0).min(TEAMS_IN_A_CACHE_LINE);
        (side_by_side * self.team_size).min(work.job.target.threads).clamp(THREADS, MOST_THREADS)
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
        self.threads / self.team_size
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

/// The columns of an N-major team.
fn columns_in_a_load(bundle: &Bundle) -> usize {
    power_of_two_dividing(bundle.columns, MOST_TEAM_COLUMNS)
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
