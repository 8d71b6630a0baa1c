//! Lines of terms, each combined in Exact's tree by a team, and by further dispatches if it is long.
//!
//! ```text
//! leaf = this thread's part of one block of the line
//! total = the team's leaves, paired from the bottom up
//! the team's first thread gives it to the epilogue, or stores it as one part of the line
//! ```
//!
//! A team has a power of two of neighbouring blocks, so its total is a subtree. The parts of a long
//! line are then the leaves of the same algorithm.

use super::neutral;
use crate::evaluate::{Evaluator, binary};
use crate::families::places::{lanes, width};
use crate::families::reduce::{CACHE_LINE_QUADS, Sink};
use crate::families::team::{Team, tree};
use crate::shader::{Index, Length, Place, Val};
use crate::work::{Launch, THREADS, Work};
use crate::{Refusal, Slot};
use gradloom_ir::{DType, Reduction};

/// The stored parts that one thread combines. It loads them all at once.
const PARTS_A_THREAD: usize = 8;

/// Gives a thread's leaf of each of its lines, for one sum after another.
pub type Leaves<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Share<'_, 's>) -> Vec<Val<'s>>;
/// Gives the evaluator for the leaves and the epilogue. It gets the thread's number, and the whole
/// workgroup takes part.
pub type Prologue<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>) -> Evaluator<'s>;

/// The work of one thread.
#[derive(Clone, Copy)]
pub struct Share<'a, 's> {
    /// One line, or four neighbours.
    pub lines: &'a [Place<'s>],
    /// It may lie past the end of the line. The leaves must then be neutral.
    pub block: Index<'s>,
    /// The thread's number among those of its block.
    pub member: Index<'s>,
}

#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub name: &'static str,
    pub reduction: Reduction,
    /// The accumulator's dtype.
    pub dtype: DType,
    /// How many sums of one shape are taken side by side.
    pub sums: usize,
    pub lines: Length,
    /// Whether neighbours in memory belong to neighbouring lines, and not to the same one.
    pub is_interleaved: bool,
    pub prologue: Option<Prologue<'a>>,
    pub sink: Sink<'a>,
}

impl Lines<'_> {
    /// Adds the kernels for lines of so many `blocks`, each of which has `block_threads`.
    pub fn lower(
        self,
        work: &Work<'_>,
        blocks: Length,
        block_threads: usize,
        leaves: Leaves<'_>,
    ) -> Result<(), Refusal> {
        let Lines { name, dtype, is_interleaved, .. } = self;
        let lines = self.lines.get();
        let team_lines = if is_interleaved { width(lines) } else { 1 };
        // Interleaved lines leave a whole cache line to the teams side by side.
        let all_teams = self.lines.nominal() / team_lines;
        let teams_beside =
            if is_interleaved { all_teams.next_power_of_two().min(CACHE_LINE_QUADS) } else { 1 };
        let most_blocks = THREADS / teams_beside / block_threads;
        let team_blocks = blocks.nominal().next_power_of_two().min(most_blocks);
        let team_size = team_blocks * block_threads;
        let teams = THREADS / team_size;
        let line_blocks = self.lines.div_ceil(team_lines * teams);
        let parts = blocks.nominal().div_ceil(team_blocks).max(1);
        let partials =
            (parts > 1).then(|| work.scratch(dtype, self.sums * parts * lines)).transpose()?;

        let cut = if parts > 1 { format!(" in {parts} parts") } else { String::new() };
        let summary =
            format!("{lines} lines of {} blocks{cut}, {team_size} threads each", blocks.get());
        let launch = Launch { name, summary, groups: line_blocks.get() * parts, threads: THREADS };
        work.kernel(launch, |values, group, thread| {
            let shader = values.shader;
            let values = &self.prologue.map_or_else(|| values.fork(), |own| own(values, thread));
            let stride = if is_interleaved { teams } else { 1 };
            let team = Team::strided(thread, team_size, stride, work.job.target.subgroup);
            let (part, line_block) = match parts {
                1 => (shader.index(0), group),
                _ => (group / line_blocks, group % line_blocks),
            };
            let team_number = (line_block * teams + team.number()).hint("team");
            let own_lines = lanes(team_number, team_lines, self.lines);
            let block = (part * team_blocks + team.member() / block_threads).hint("block");
            let member = team.member() % block_threads;
            let own = leaves(values, Share { lines: &own_lines, block, member });

            shader.comment("Pair the team's results, from the bottom up.");
            let op = |a, b| binary(self.reduction.binary(), dtype, a, b).hint("combined");
            let totals =
                own.chunks(team_lines).flat_map(|own| team.combine_lanes("total", own, op));
            let totals = Vec::from_iter(totals);

            shader.comment("The team's first thread stores the result.");
            shader.when(team.member().is_zero(), || {
                let Some(slot) = partials else { return (self.sink)(values, &own_lines, &totals) };
                for (sum, totals) in totals.chunks(team_lines).enumerate() {
                    let start = (part + sum * parts) * lines;
                    let in_part =
                        own_lines.iter().map(|&line| Place { at: start + line.at, ..line });
                    values.store(slot, dtype, &Vec::from_iter(in_part), totals);
                }
            });
        })?;
        partials.map_or(Ok(()), |slot| self.combine(work, slot, parts))
    }

    /// Adds the kernels that combine `parts` subtrees of one height for each line. They lie in `slot`
    /// sum after sum, and within one part after part.
    pub fn combine(self, work: &Work<'_>, slot: Slot, parts: usize) -> Result<(), Refusal> {
        let run = parts.next_power_of_two().min(PARTS_A_THREAD);
        let rest = Lines { name: "combine", is_interleaved: self.lines.get() > 1, ..self };
        rest.lower(work, parts.div_ceil(run).into(), 1, &|values, share| {
            let places = (0..run).map(|number| (share.block * run + number).clamped(parts));
            self.combine_run(values, slot, parts, share.lines, &Vec::from_iter(places))
        })
    }

    /// The subtree over a `run` of neighbouring parts, for each of some lines of each sum.
    fn combine_run<'s>(
        self,
        values: &Evaluator<'s>,
        slot: Slot,
        parts: usize,
        lines: &[Place<'s>],
        run: &[Place<'s>],
    ) -> Vec<Val<'s>> {
        let Lines { reduction, dtype, .. } = self;
        let shader = values.shader;
        let mut runs = Vec::new();
        for sum in 0..self.sums {
            for line in lines {
                let load = |part: &Place<'s>| {
                    let at = (part.at + sum * parts) * self.lines.get() + line.at;
                    part.inside
                        .select(values.load(slot, dtype, at), neutral(shader, reduction, dtype))
                };
                runs.push(Vec::from_iter(run.iter().map(load)));
            }
        }
        shader.keep_loads(runs.iter().flatten().copied());
        let op = |a, b| binary(reduction.binary(), dtype, a, b).hint("combined");
        runs.iter().map(|run| tree(run, &op)).collect()
    }
}
