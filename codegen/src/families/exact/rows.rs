//! Any number of reductions along the same rows, in Exact's order, with the work around them.
//!
//! ```text
//! for each reduction, in order:
//!     lane = this thread's 16 terms of one block, added in turn
//!     total = the team's lanes, paired from the bottom up
//! store this thread's elements of each output
//! ```
//!
//! A team has one row, with a thread for each lane of each block. The loops are then unrolled, and
//! the passes share equal expressions, so the row is read once. A row with more blocks than that
//! takes several rounds, whose totals are the leaves of a [tree](Subtrees), and is read in every pass.

use super::BlockLanes;
use super::subtrees::Subtrees;
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, cast, constant, register_dtype};
use crate::families::rows::{row_length, write_row};
use crate::families::team::Team;
use crate::shader::{Index, Length, Place, Val, vectorised};
use crate::work::{Launch, SMALLEST_WORKGROUP, THREADS, Work};
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Formula, Id, Op, Reduction};

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let Formula::Rows { rows, columns } = work.graph.formula() else {
        return Err(Refusal::Unsupported("the region has no rows".into()));
    };
    lower_some(work, rows, row_length(work, columns), |_| true)
}

/// Adds a kernel for the outputs that `is_wanted`, which follow from reductions along `rows`.
pub fn lower_some(
    work: &Work<'_>,
    rows: usize,
    columns: Length,
    is_wanted: impl Fn(Id) -> bool,
) -> Result<(), Refusal> {
    let row_count = work.item_count("rows", rows);
    let whole_row = BlockLanes::one_each(columns.nominal()).threads
        * columns.nominal().div_ceil(BLOCK).next_power_of_two();
    let team_size =
        work.choose([THREADS, work.job.target.threads].map(|most| whole_row.min(most)))?;
    let threads = team_size.max(SMALLEST_WORKGROUP);
    let teams = threads / team_size;
    let summary = format!("{rows} rows of {}, {team_size} threads a row", columns.get());
    let launch = Launch { name: "exact_rows", summary, groups: rows.div_ceil(teams), threads };
    work.kernel(launch, |values, group, thread| {
        let team = Team::consecutive(thread, team_size, work.job.target.subgroup);
        let number = (group * teams + team.number()).hint("row").clamped(row_count);
        let row = Row { team: &team, number: number.at, columns };
        let values = row.reduced(work, values);
        values.shader.comment("Store this thread's part of the row.");
        values.shader.when(number.inside, || {
            write_row(work, &values, &team, row.number, rows, is_wanted, |write| {
                values.shader.repeat("round", row.rounds(), |round| write(&row.places(round)));
            });
        });
    })
}

/// One row, whose lanes a team shares out.
pub struct Row<'a, 's> {
    pub team: &'a Team<'s>,
    pub number: Index<'s>,
    pub columns: Length,
}

impl<'s> Row<'_, 's> {
    fn lanes(&self) -> BlockLanes {
        BlockLanes::one_each(self.columns.nominal())
    }

    fn round_blocks(&self) -> usize {
        self.team.size() / self.lanes().threads
    }

    fn rounds(&self) -> Length {
        self.columns.div_ceil(self.round_blocks() * BLOCK).unless_single()
    }

    /// The terms of this thread's lane in one round, in order.
    fn places(&self, round: Index<'s>) -> Vec<Place<'s>> {
        let lanes = self.lanes();
        let member = self.team.member();
        let block = (round * self.round_blocks() + member / lanes.threads).hint("block");
        let place = |turn: usize| {
            let turn = member.shader().index(turn);
            let column = lanes.term(block, member % lanes.threads, 0, turn).clamped(self.columns);
            Place { at: self.number * self.columns.get() + column.at, ..column }
        };
        (0..lanes.turns).map(place).collect()
    }

    /// An evaluator that knows the result of each of the region's reductions.
    pub fn reduced(&self, work: &Work<'_>, values: &Evaluator<'s>) -> Evaluator<'s> {
        let mut values = values.fork();
        for (id, node) in work.graph.iter() {
            let Op::Reduce(reduction, _) = node.op else { continue };
            values.shader.comment(format!("The row's {}.", reduction.name()));
            let total = self.total(work, &values, reduction, node.args[0]);
            values = values.with(id, cast(total, register_dtype(node.ty.dtype), node.ty.dtype));
        }
        values
    }

    /// The reduction of this row of `x`, in the accumulator's dtype.
    fn total(
        &self,
        work: &Work<'_>,
        values: &Evaluator<'s>,
        reduction: Reduction,
        x: Id,
    ) -> Val<'s> {
        let shader = values.shader;
        let dtype = register_dtype(work.graph[x].ty.dtype);
        let identity = constant(shader, reduction.identity(dtype));
        let op = |a, b| binary(reduction.binary(), dtype, a, b).hint("combined");
        let of_round = |round: Index<'s>| {
            let places = self.places(round);
            let terms = Vec::from_iter(places.iter().map(|place| values.widened(x, place.at)));
            shader.keep_loads(terms.iter().copied());
            let terms = terms.chunks(4).flat_map(vectorised).zip(&places);
            let terms = terms.map(|(term, place)| place.inside.select(term, identity));
            self.team.combine(reduction.name(), terms.fold(identity, op), op)
        };
        let rounds = self.rounds();
        if rounds.nominal() <= 1 {
            return of_round(shader.index(0));
        }
        let only = shader.index(0);
        let subtrees = Subtrees::new(shader, identity.ty(), 1, rounds);
        shader.repeat("round", rounds, |round| {
            subtrees.set(only, of_round(round));
            subtrees.join(round, shader.length(rounds), op);
            self.team.release();
        });
        subtrees.get(only)
    }
}
