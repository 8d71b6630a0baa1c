//! Any number of reductions along the same rows, with the elementwise work around them.
//!
//! Loops over a row are unrolled where it fits in registers. Equal expressions are then shared
//! between the passes, so the row is read once.

use super::team::{Team, tree};
use super::{lanes, width};
use crate::Refusal;
use crate::evaluate::{Place, accumulator, binary, cast, constant};
use crate::work::{ENOUGH_GROUPS, Launch, THREADS, Work};
use gradloom_ir::{Formula, Op};

/// The most elements of a row that one thread holds with ease.
const HELD: usize = 32;
/// The most that it holds at all. Some may spill, which is faster than reading a long row again.
const CRAMMED: usize = 64;
/// Otherwise, how many it asks for at once.
const IN_FLIGHT: usize = 8;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let Formula::Rows { rows, columns } = work.graph.formula() else {
        return Err(Refusal::Unsupported("the region has no rows".into()));
    };
    let (width, units) = (width(columns), columns / width(columns));
    let usual = if rows * units >= 2 * ENOUGH_GROUPS * THREADS { 4 } else { 1 };
    // A row that is too long to hold gets a whole core, so that few rows compete for the cache between its passes.
    let most = if columns > HELD * THREADS { work.job.target.threads } else { THREADS };
    let sizes = [usual, 1, 2, 4, 8].map(|each| units.div_ceil(each).next_power_of_two().min(most));
    let layout = |size: usize, held: usize| (size, units.div_ceil(size) * width <= held);
    let held = sizes.into_iter().chain([sizes[0].min(THREADS)]).map(|size| layout(size, CRAMMED));
    let (size, is_held) = work.choose(held.chain([layout(sizes[0], HELD)]))?;
    let (threads, turns) = (size.max(128), units.div_ceil(size));
    let passes = if is_held { "" } else { ", read in every pass" };
    let layout = format!("{rows} rows of {columns}, {size} threads a row{passes}");
    let launch = Launch { name: "rows", layout, groups: rows.div_ceil(threads / size), threads };

    work.kernel(launch, |values, group, thread| {
        let (shader, team) = (values.shader, Team::new(thread, size, 1, work.job.target.subgroup));
        let row = Place::below((group * (threads / size) + team.number()).hint("row"), rows);
        let places = |unit| {
            let lanes = lanes(unit, width, columns);
            lanes.iter().map(|column| Place { at: row.at * columns + column.at, ..*column }).collect::<Vec<_>>()
        };
        let together = if is_held { turns.max(1) } else { IN_FLIGHT / width };
        let member = team.member();
        let places = |round| Vec::from_iter((0..together).map(|turn| places(member + round + turn * size)));
        let rounds = turns.div_ceil(together);

        let mut values = values.fork();
        for (id, node) in work.graph.iter() {
            let Op::Reduce(reduction, _) = node.op else { continue };
            let wide = accumulator(node.ty.dtype);
            let (identity, op) =
                (constant(shader, reduction.identity(wide)), |a, b| binary(reduction.binary(), wide, a, b));
            // A driver would fold arithmetic on the constant that an empty row gives.
            let identity = if columns == 0 && wide.is_float() { identity.opaque() } else { identity };
            shader.comment(format!("The row's {}.", reduction.name()));
            let partial = shader.vars("partial", &vec![identity; width]);
            shader.repeat("round", rounds, |round| {
                for places in places(round * (together * size)) {
                    let term = |lane: usize| values.widened(node.args[0], places[lane].at);
                    partial.update(|lane, old| op(old, places[lane].inside.select(term(lane), identity)));
                }
            });
            let total = team.combine(reduction.name(), tree(&partial.settled(), &op), op);
            values = values.with(id, cast(total, wide, node.ty.dtype));
        }

        shader.when(row.inside, || {
            let is_per_row = |elements| elements == rows;
            if work.graph.outputs.iter().any(|output| is_per_row(work.graph[output.value].ty.elements())) {
                shader.when(team.member().is_zero(), || values.write(&[Place::at(row.at)], is_per_row));
            }
            if work.graph.outputs.iter().any(|output| !is_per_row(work.graph[output.value].ty.elements())) {
                shader.repeat("round", rounds, |round| {
                    places(round * (together * size))
                        .iter()
                        .for_each(|places| values.write(places, |elements| !is_per_row(elements)));
                });
            }
        });
    })
}
