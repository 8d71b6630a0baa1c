//! The tile shapes of the kernel on matrix units, and which of them suit a problem and a device.
//!
//! To add a shape, add a row to [`SHAPES`]. It is left out wherever it does not fit, and elsewhere
//! offered to the tuner. The default is the first that spills least and is not too large.

use super::columns::{self, Measurement};
use super::exchange::FragmentExchange;
use super::scales::SCALES_BYTES;
use super::skipping;
use super::stream::Stream;
use super::tiling::{SubgroupTiling, TileShape};
use crate::Target;
use crate::families::flash::hidden::SEARCH_BYTES;
use crate::families::flash::problem::Problem;
use crate::shader::Length;
use crate::work::MatrixUnits;

/// The fastest come first.
const SHAPES: &[TileShape] = &[
    TileShape { subgroups: 4, row_fragments: 2, block_fragments: 2 },
    TileShape { subgroups: 4, row_fragments: 1, block_fragments: 4 },
    TileShape { subgroups: 4, row_fragments: 1, block_fragments: 2 },
    TileShape { subgroups: 8, row_fragments: 1, block_fragments: 2 },
    TileShape { subgroups: 8, row_fragments: 1, block_fragments: 4 },
    TileShape { subgroups: 8, row_fragments: 1, block_fragments: 1 },
    TileShape { subgroups: 2, row_fragments: 1, block_fragments: 1 },
];

/// For a software adapter, which takes a good part of a second to compile each multiplication.
const EMULATED_SHAPES: &[TileShape] = &[
    TileShape { subgroups: 2, row_fragments: 1, block_fragments: 1 },
    TileShape { subgroups: 4, row_fragments: 2, block_fragments: 1 },
    TileShape { subgroups: 3, row_fragments: 1, block_fragments: 2 },
];

/// With more registers than this in fragments, sums and the prefetched block, a thread spills.
/// NVIDIA allows it 255, and addresses and the work on scores need the rest.
const MOST_REGISTERS: usize = 192;
/// Two workgroups share about 100 KiB on an H100's core, with the registers that the driver spills
/// there.
const MOST_BYTES_WITHOUT_TURNS: usize = 42 << 10;
/// A tile of more fragments' height than this is tall, and a block of more than that is long.
const SHORT_TILE_FRAGMENTS: usize = 4;
const SHORT_BLOCK_FRAGMENTS: usize = 2;
/// Tall tiles must be so many for each core that the last, partly filled wave is short,
const TALL_TILES_A_CORE: usize = 4;
/// and may add one row of padding in so many.
const ROWS_PER_PADDING_ROW: usize = 16;
/// Rows of up to so many fragments take so few registers that a core holds three short tiles.
const NARROW_FRAGMENTS: usize = 2;

/// The problems of each kernel: all in one, unless no tiling has the registers for that.
pub fn kernels<'p>(
    problems: &'p [Problem],
    target: &Target,
    units: MatrixUnits,
    halves: usize,
) -> Vec<&'p [Problem]> {
    // The statistics have no sums, so they take no registers.
    let has_room = |tiling: SubgroupTiling| {
        !problems[0].is_gradient() || thread_registers(tiling, problems) <= MOST_REGISTERS
    };
    let go_together = candidates(problems, target, units, halves).into_iter().any(has_room);
    problems.chunks(if go_together { problems.len() } else { 1 }).collect()
}

/// The tilings that fit, the likely fastest first.
pub fn candidates(
    problems: &[Problem],
    target: &Target,
    units: MatrixUnits,
    halves: usize,
) -> Vec<SubgroupTiling> {
    let problem = &problems[0];
    let is_emulated = target.is_software;
    let searches = skipping::searches(problem, is_emulated);
    let fitted = |&shape: &TileShape| {
        let tiling = |takes_turns| SubgroupTiling {
            shape,
            units,
            halves,
            takes_turns,
            is_emulated,
            searches,
        };
        // Among the few emulated shapes, one takes turns although it need not, so that tests do.
        let is_forced = is_emulated && shape.row_fragments > 1;
        let is_large = bytes(tiling(false), problems) > MOST_BYTES_WITHOUT_TURNS;
        let tilings = [is_forced || is_large, true].map(tiling);
        tilings.into_iter().find(|&tiling| fits(tiling, problems, target))
    };
    let shapes = if is_emulated { EMULATED_SHAPES } else { SHAPES };
    let mut tilings = Vec::from_iter(shapes.iter().filter_map(fitted));
    tilings.sort_by_key(|&tiling| {
        let spilt = thread_registers(tiling, problems).saturating_sub(MOST_REGISTERS);
        (spilt, is_too_tall(tiling, problem, target) || is_too_long(tiling, problem))
    });
    tilings
}

/// A tall tile converts each block for more rows. That gains up to a fifth in a plain forward pass,
/// which idle cores, rows of padding and the hidden half of a causal block soon outweigh.
fn is_too_tall(tiling: SubgroupTiling, problem: &Problem, target: &Target) -> bool {
    let short = SHORT_TILE_FRAGMENTS * tiling.units.side;
    let rows = problem.resident_rows().nominal();
    let more_padding =
        rows.next_multiple_of(tiling.tile_rows()).saturating_sub(rows.next_multiple_of(short));
    let pays = !problem.is_gradient()
        && is_plain(problem)
        && problem.attention.causal.is_none()
        && tiling.workgroups(problem, Length::nominal) >= TALL_TILES_A_CORE * target.profile.cores
        && more_padding <= rows / ROWS_PER_PADDING_ROW;
    tiling.tile_rows() > short && !pays
}

/// A long block has fewer barriers for each score. That pays in the forward pass, unless wide,
/// split rows and a bias or a mask need the registers.
fn is_too_long(tiling: SubgroupTiling, problem: &Problem) -> bool {
    let short = SHORT_BLOCK_FRAGMENTS * tiling.units.side;
    let has_room = is_narrow(tiling, problem) || tiling.halves == 1 || is_plain(problem);
    let pays = !problem.is_gradient() && has_room && problem.streamed_rows().nominal() > short;
    tiling.block_rows() > short && !pays
}

fn is_plain(problem: &Problem) -> bool {
    problem.bias.is_none() && problem.mask.is_none()
}

fn is_narrow(tiling: SubgroupTiling, problem: &Problem) -> bool {
    problem.key_width.max(problem.value_width) <= NARROW_FRAGMENTS * tiling.units.side
}

fn fits(tiling: SubgroupTiling, problems: &[Problem], target: &Target) -> bool {
    let widest = problems[0].key_width.max(problems[0].value_width);
    let has_enough_threads = tiling.threads() >= tiling.block_rows().max(widest.div_ceil(4));
    tiling.threads() <= target.threads
        && has_enough_threads
        && bytes(tiling, problems) <= target.workgroup_bytes
}

/// The workgroup memory of a kernel.
fn bytes(tiling: SubgroupTiling, problems: &[Problem]) -> usize {
    Stream::bytes(problems, tiling)
        + FragmentExchange::bytes(tiling)
        + Measurement::bytes(&columns::measured(problems, tiling), tiling)
        + SCALES_BYTES
        + SEARCH_BYTES
}

/// An estimate of the 32-bit registers that a thread holds during the main loop.
fn thread_registers(tiling: SubgroupTiling, problems: &[Problem]) -> usize {
    let summed = problems.iter().filter_map(|problem| problem.summed);
    let mut per_row: usize = summed.map(|summed| tiling.padded_width(summed)).sum();
    for factors in problems[0].factors() {
        let resident_f16s =
            tiling.padded_width(factors.resident) * tiling.halves_of(factors.resident);
        let products = tiling.block_rows();
        per_row += resident_f16s / 2 + products;
    }
    // Both streamed operands are as wide as the keys and the values.
    let block = tiling.block_rows() * (problems[0].key_width + problems[0].value_width);
    tiling.subgroup_rows() * per_row / tiling.units.subgroup + block / tiling.threads()
}
