//! A dot that is too narrow for tiles in workgroup memory. Above all, that is a convolution with
//! few channels in a group, such as a depthwise one, and its gradient by the filters.
//!
//! ```text
//! for each of this thread's turns:
//!     for each position of a small tile of the dot's iteration space, written out:
//!         sums[its result] += image[window * stride + tap * dilation] * other[..]
//! the team adds its members' sums, and its first thread runs the epilogue
//! ```
//!
//! The tile spans both neighbouring windows and their taps, so most of its positions read an
//! element of the image that another reads too. Expressions are interned, so each is loaded once,
//! and stays in a register: 4x4 windows of 7x7 taps make 784 multiply-adds from 100 elements. This
//! is register tiling. Neighbouring threads follow the image's memory, whatever its order.
//!
//! | | A thread's sums | Its turns go through |
//! |---|---|---|
//! | Convolution | Neighbouring windows | The channels of a group, and the taps of a large filter |
//! | Gradient by the filters | Taps | The batch and the windows, which it shares with its team |
//! | A narrow or small product | The whole narrow side, by four | The depth |
//!
//! Where there are too few results to fill the device, each sum is also cut into parts, which a
//! second kernel adds.

mod extents;
mod problem;
mod tiling;

use super::accumulator::{LONGEST_CHAIN, hide_short_sum};
use super::reduce::add_parts;
use super::team::Team;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::shader::{Index, Lanes, Place, Val};
use crate::work::{Launch, SMALLEST_WORKGROUP, Work};
use gradloom_ir::DType;
use problem::Stencil;
use tiling::{Corner, Tiling};

const THREADS: usize = SMALLEST_WORKGROUP;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let stencil = Stencil::of(work)?;
    let tiling = Tiling::new(work, &stencil, &work.choose(extents::candidates(work, &stencil))?);
    let elements = stencil.elements();
    let parts = tiling.parts;
    let partials = (parts > 1).then(|| work.scratch(DType::F32, parts * elements)).transpose()?;

    let teams = THREADS / tiling.team_size;
    let groups_in_part = tiling.results.count.div_ceil(teams);
    let summary = tiling.to_string();
    let launch =
        Launch { name: "stencil", summary, groups: groups_in_part.get() * parts, threads: THREADS };
    work.kernel(launch, |values, group, thread| {
        let stride = if tiling.is_interleaved { teams } else { 1 };
        let team = Team::strided(thread, tiling.team_size, stride, work.job.target.subgroup);
        let part = group / groups_in_part;
        let results = tiling.results.corner(group % groups_in_part * teams + team.number());
        let own = own_sums(values, &stencil, &tiling, &results, part, &team);

        values.shader.comment("Add the team's sums. Its first thread stores them.");
        let add = |a, b| a + b;
        let sums = own.iter().flat_map(|quad| team.combine_lanes("total", &quad.get(), add));
        let sums = Vec::from_iter(sums);
        let places = results.places(&stencil.result_steps);
        values.shader.when(team.member().is_zero(), || match partials {
            Some(slot) => {
                let start = part * elements;
                let in_part = places.iter().map(|&place| Place { at: start + place.at, ..place });
                values.store(slot, DType::F32, &Vec::from_iter(in_part), &sums);
            }
            None => {
                let sums = sums.iter().map(|&sum| hide_short_sum(sum, stencil.depth()));
                values.finish(stencil.anchor, &places, &Vec::from_iter(sums));
            }
        });
    })?;

    partials.map_or(Ok(()), |slot| add_parts(work, stencil.anchor, slot, parts))
}

/// This thread's share of the sums of a tile of `results`, four at a time.
fn own_sums<'s>(
    values: &Evaluator<'s>,
    stencil: &Stencil,
    tiling: &Tiling,
    results: &Corner<'_, 's>,
    part: Index<'s>,
    team: &Team<'s>,
) -> Vec<Lanes<'s>> {
    let shader = values.shader;
    let zeros = vec![shader.float(0.0); tiling.results.tile_size()];
    let new_sums = |stem| Vec::from_iter(zeros.chunks(4).map(|quad| shader.vars(stem, quad)));
    let is_long = tiling.turns * tiling.terms.tile_size() > LONGEST_CHAIN;

    let sums = new_sums("sums");
    shader.repeat("turn", tiling.turns, |turn| {
        let terms = tiling.terms.corner((part * tiling.turns + turn) * team.size() + team.member());
        shader.when(terms.exists, || {
            if !is_long {
                return add_tile(values, stencil, results, &terms, &sums);
            }
            shader.comment("Each turn sums from zero, which bounds the rounding error.");
            let run = new_sums("run");
            add_tile(values, stencil, results, &terms, &run);
            for (sums, run) in sums.iter().zip(&run) {
                let run = run.get();
                sums.update(|lane, sum| sum + run[lane]);
            }
        });
    });
    sums
}

/// Adds a tile of `terms` to the `sums` of a tile of `results`.
fn add_tile<'s>(
    values: &Evaluator<'s>,
    stencil: &Stencil,
    results: &Corner<'_, 's>,
    terms: &Corner<'_, 's>,
    sums: &[Lanes<'s>],
) {
    let operands = stencil.operands.each_ref();
    let by_result = operands.map(|operand| results.places(&operand.steps));
    let by_term = operands.map(|operand| terms.places(&operand.steps));
    for (term, is_new) in terms.news().into_iter().enumerate() {
        for (quad, sums) in sums.iter().enumerate() {
            sums.update(|lane, sum| {
                let [image, other]: [Val<'s>; 2] = [0, 1].map(|side| {
                    let at = by_result[side][quad * 4 + lane].at + by_term[side][term].at;
                    values.widened(operands[side].id, at)
                });
                is_new.select(image.fma(other, sum), sum)
            });
        }
    }
}
