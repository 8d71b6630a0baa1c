//! Any number of reductions along the same rows, with the elementwise work around them: softmax,
//! the norms, and their gradients.
//!
//! ```text
//! for each reduction, in order:
//!     partial = this thread's elements of the row, combined
//!     total = the team's partials, combined by warp shuffles and then workgroup memory
//! store this thread's elements of each output
//! ```
//!
//! A team of threads has one row, and its members take quads of it in turn. Where a thread's share
//! fits in registers, the loops are unrolled. Equal expressions are then shared between the passes,
//! so the row is read once. A longer row is read again in every pass.
//!
//! Keeping a row on chip between passes is the fused softmax of Triton's tutorials.

use super::accumulator::{hide_short_sum, identity};
use super::places::{lanes, width};
use super::team::{Team, tree};
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, cast, register_dtype};
use crate::shader::{Index, Length, Place};
use crate::work::{Launch, SMALLEST_WORKGROUP, THREADS, Work};
use gradloom_ir::{Formula, Id, Op};

/// The most elements of a row that one thread holds in registers with ease.
const FITS_REGISTERS: usize = 32;
/// The most that it holds at all. Some may spill, which is faster than reading a long row again.
const MAY_SPILL: usize = 64;
/// Otherwise, how many it asks for at once.
const IN_FLIGHT: usize = 8;
/// What a thread takes of a row if there is work enough. With less, it has too few loads in flight
/// and spends most of its time on the team's reductions. With more, too few threads share a sector.
const USUAL_QUADS: usize = 4;
const USUAL_SCALARS: usize = 8;
/// A kernel with up to so many rows of up to so many elements takes no longer than its dispatch. So
/// if their length varies, they all get one mapping.
const FEW_ROWS: usize = 16;
const SHORT_ROW: usize = 4 * THREADS;

#[derive(Clone, Copy, PartialEq)]
struct RowMapping {
    team_size: usize,
    /// Whether the row stays in registers between the passes.
    is_resident: bool,
}

/// The mappings that the tuner times. The first is the default.
fn candidates(work: &Work<'_>, rows: usize, columns: usize, width: usize) -> Vec<RowMapping> {
    let vectors = columns / width;
    let fills_device_twice = rows * vectors >= 2 * work.enough_threads();
    let usual_turns = match (fills_device_twice, width) {
        (false, _) => 1,
        (true, 1) => USUAL_SCALARS,
        (true, _) => USUAL_QUADS,
    };
    // A row that is too long to hold gets a whole core, so that few rows compete for the cache
    // between its passes.
    let is_long = columns > FITS_REGISTERS * THREADS;
    let largest_team = if is_long { work.job.target.threads } else { THREADS };
    let team_size = |turns: usize| vectors.div_ceil(turns).next_power_of_two().min(largest_team);
    let mapping = |team_size: usize, most_held: usize| RowMapping {
        team_size,
        is_resident: vectors.div_ceil(team_size) * width <= most_held,
    };
    let usual = team_size(usual_turns);
    let mut mappings = vec![mapping(usual, MAY_SPILL)];
    mappings.extend([1, 2, 4, 8].map(|turns| mapping(team_size(turns), MAY_SPILL)));
    mappings.push(mapping(usual.min(THREADS), MAY_SPILL));
    mappings.push(mapping(usual, FITS_REGISTERS));
    mappings
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let Formula::Rows { rows, columns } = work.graph.formula() else {
        return Err(Refusal::Unsupported("the region has no rows".into()));
    };
    let row_count = work.item_count("rows", rows);
    let (length, width) = length_and_width(work, rows, columns);
    let RowMapping { team_size, is_resident } =
        work.choose(candidates(work, row_count.nominal(), length.nominal(), width))?;
    let threads = team_size.max(SMALLEST_WORKGROUP);
    let teams = threads / team_size;
    let turns = (length.nominal() / width).div_ceil(team_size);
    let unrolled_turns = if is_resident { turns.max(1) } else { IN_FLIGHT / width };
    let passes = if is_resident { "" } else { ", read in every pass" };
    let summary = format!("{rows} rows of {columns}, {team_size} threads a row{passes}");
    let launch = Launch { name: "rows", summary, groups: rows.div_ceil(teams), threads };

    work.kernel(launch, |values, group, thread| {
        let team = Team::consecutive(thread, team_size, work.job.target.subgroup);
        let number = (group * teams + team.number()).hint("row").clamped(row_count);
        let row =
            Row { team: &team, number: number.at, rows, columns: length, width, unrolled_turns };
        let values = row.reduced(work, values);
        values.shader.comment("Store this thread's part of the row.");
        values.shader.when(number.inside, || row.write(work, &values, |_| true));
    })
}

/// The length of a row, and how many neighbours in it a thread takes at once.
fn length_and_width(work: &Work<'_>, rows: usize, columns: usize) -> (Length, usize) {
    let short = work.outer_length("columns", [columns]).in_class_from(SHORT_ROW);
    if short.varies() && rows <= FEW_ROWS && columns <= SHORT_ROW {
        return (short, 1);
    }
    (row_length(work, columns), width(columns))
}

/// The length of a row of so many `columns`, which may be several axes.
pub fn row_length(work: &Work<'_>, columns: usize) -> Length {
    let reduced = work.graph.nodes.iter().find_map(|node| match &node.op {
        Op::Reduce(_, axes) => {
            let shape = &work.graph[node.args[0]].ty.shape;
            Some(work.inner_length("columns", axes.iter().map(|&axis| shape[axis])))
        }
        _ => None,
    });
    reduced.filter(|own| own.get() == columns).unwrap_or(columns.into())
}

/// One row, whose elements a team shares out.
pub struct Row<'a, 's> {
    pub team: &'a Team<'s>,
    pub number: Index<'s>,
    pub rows: usize,
    pub columns: Length,
    /// The neighbouring elements in a turn, which divide the row.
    pub width: usize,
    /// How many turns one trip of a loop takes.
    pub unrolled_turns: usize,
}

impl<'s> Row<'_, 's> {
    /// Visits the thread's elements, a few neighbours at a time.
    fn pass(&self, visit: impl Fn(&[Place<'s>])) {
        let width = self.width;
        let team_size = self.team.size();
        let member = self.team.member();
        let rounds = self.columns.div_ceil(width * team_size * self.unrolled_turns);
        member.shader().repeat("round", rounds.unless_single(), |round| {
            for turn in 0..self.unrolled_turns {
                let vector = member + (round * self.unrolled_turns + turn) * team_size;
                let columns = lanes(vector.hint("column"), width, self.columns).into_iter();
                let in_row = |column: Place<'s>| Place {
                    at: self.number * self.columns.get() + column.at,
                    ..column
                };
                visit(&Vec::from_iter(columns.map(in_row)));
            }
        });
    }

    /// An evaluator that knows the result of each of the region's reductions.
    pub fn reduced(&self, work: &Work<'_>, values: &Evaluator<'s>) -> Evaluator<'s> {
        let shader = values.shader;
        let mut values = values.fork();
        for (id, node) in work.graph.iter() {
            let Op::Reduce(reduction, _) = node.op else { continue };
            let wide = register_dtype(node.ty.dtype);
            let identity = identity(shader, reduction, wide, self.columns.get()).hint("identity");
            let op = |a, b| binary(reduction.binary(), wide, a, b).hint("combined");
            shader.comment(format!("The row's {}.", reduction.name()));
            let partial = shader.vars("partial", &vec![identity; self.width]);
            self.pass(|places| {
                partial.update(|lane, old| {
                    let term = values.widened(node.args[0], places[lane].at);
                    op(old, places[lane].inside.select(term, identity))
                });
            });
            let total = self.team.combine(reduction.name(), tree(&partial.get(), &op), op);
            let total = hide_short_sum(total, self.columns.nominal());
            values = values.with(id, cast(total, wide, node.ty.dtype));
        }
        values
    }

    /// Stores the row's part of each output that `is_wanted`.
    pub fn write(&self, work: &Work<'_>, values: &Evaluator<'s>, is_wanted: impl Fn(Id) -> bool) {
        let Row { team, number, rows, .. } = *self;
        write_row(work, values, team, number, rows, is_wanted, |write| self.pass(write));
    }
}

/// Stores the part of each output that `is_wanted` in row `number` of `rows`. `pass` visits this
/// thread's elements of the row.
pub fn write_row<'s>(
    work: &Work<'_>,
    values: &Evaluator<'s>,
    team: &Team<'s>,
    number: Index<'s>,
    rows: usize,
    is_wanted: impl Fn(Id) -> bool,
    pass: impl FnOnce(&dyn Fn(&[Place<'s>])),
) {
    let graph = &work.graph;
    let is_per_row = |id: Id| is_wanted(id) && graph[id].ty.elements() == rows;
    let is_per_element = |id: Id| is_wanted(id) && graph[id].ty.elements() != rows;
    if graph.outputs.iter().any(|output| is_per_row(output.value)) {
        let is_first = team.member().is_zero();
        values.shader.when(is_first, || values.write(&[Place::at(number)], is_per_row));
    }
    if graph.outputs.iter().any(|output| is_per_element(output.value)) {
        pass(&|places| values.write(places, is_per_element));
    }
}
