//! A reduction along any axes. The terms of one result are called a line.
//!
//! ```text
//! partial = this thread's terms of the line, combined in turn
//! total = the team's partials, combined by warp shuffles and then workgroup memory
//! the team's first thread runs the epilogue and stores
//! ```
//!
//! A team of threads has one line, or four where lines are interleaved in memory. Long lines are
//! cut into parts, each with its own workgroups, and the same algorithm then reduces the parts'
//! results. The order is fixed, with no atomics, so every run gives the same bits.
//!
//! Several reductions of one shape share the loop, and so their loads.
//!
//! The scheme is that of Harris, "Optimizing Parallel Reduction in CUDA" (2007).

use super::accumulator::{LONGEST_CHAIN, hide_short_sum, identity};
use super::places::{lanes, width};
use super::team::{Team, tree};
use crate::evaluate::{Evaluator, binary, register_dtype};
use crate::shader::{Index, Length, Place, Strided, Val};
use crate::work::{Launch, THREADS, Work};
use crate::{Refusal, Slot};
use gradloom_ir::{DType, Graph, Id, Op, Reduction};

/// Fewer terms than this for each thread are not worth a further kernel.
const SHORTEST_CHAIN: usize = 16;
/// The most turns that are written out, so that their positions are constants and their loads
/// overlap. It covers a 3x3 pooling window.
const UNROLLED: usize = 9;
/// The turns that a thread takes before a larger team pays for its longer exchange.
const FEWEST_TURNS: usize = 4;
/// The quads of f32s in a 128-byte cache line.
pub const CACHE_LINE_QUADS: usize = 8;

/// The load hook: a term, from the number of its line and its position along that.
pub type Source<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>, Index<'s>) -> Val<'s>;
/// The same for one of several reductions, by its number.
type Sources<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, usize, Index<'s>, Index<'s>) -> Val<'s>;
/// The store hook: takes places, and the results there of one reduction after another.
pub type Sink<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, &[Place<'s>], &[Val<'s>]);

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let reductions = Reductions::of(work)?;
    reductions.lines.reduce_several(
        work,
        reductions.count(),
        &|values, which, line, term| reductions.term(values, which, line, term),
        &|values, places, sums| reductions.finish(values, places, sums),
    )
}

/// The reductions of a region, which all have one shape.
pub struct Reductions<'w> {
    graph: &'w Graph,
    anchors: Vec<Id>,
    pub lines: Lines,
    kept: Strided,
    reduced: Strided,
}

impl<'w> Reductions<'w> {
    pub fn of(work: &'w Work<'_>) -> Result<Reductions<'w>, Refusal> {
        let graph = &work.graph;
        let (_, node) = work.anchor()?;
        let Op::Reduce(reduction, axes) = &node.op else {
            return Err(Refusal::Unsupported("the region has no reduction".into()));
        };
        let x = node.args[0];
        let ty = &graph[x].ty;
        let kept = Strided::of(&ty.shape, ty.other_axes(axes));
        let reduced = Strided::of(&ty.shape, axes.iter().copied());
        let lengths = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| ty.shape[axis]));
        let lines = Lines {
            name: "reduce",
            reduction: *reduction,
            dtype: register_dtype(ty.dtype),
            lines: work.inner_length("lines", lengths(&ty.other_axes(axes))),
            length: work.inner_length("terms", lengths(axes)),
            is_interleaved: work.runs_along(x, &kept, &reduced),
        };
        let alike = graph.iter().filter(|(_, other)| other.op == node.op);
        Ok(Reductions { graph, anchors: alike.map(|(id, _)| id).collect(), lines, kept, reduced })
    }

    pub fn count(&self) -> usize {
        self.anchors.len()
    }

    /// A term of reduction number `which`, widened.
    pub fn term<'s>(
        &self,
        values: &Evaluator<'s>,
        which: usize,
        line: Index<'s>,
        term: Index<'s>,
    ) -> Val<'s> {
        let x = self.graph[self.anchors[which]].args[0];
        values.widened(x, self.kept.offset(line) + self.reduced.offset(term))
    }

    /// Runs the epilogue on the results at `places`, of one reduction after another.
    pub fn finish<'s>(&self, values: &Evaluator<'s>, places: &[Place<'s>], sums: &[Val<'s>]) {
        let sums = self.anchors.iter().copied().zip(sums.chunks(places.len()));
        values.finish_some(places, &Vec::from_iter(sums), |_| true);
    }
}

/// Adds the kernels that sum `parts` partial f32 results of a dot, which lie part after part in
/// `slot`, and run the epilogue.
pub fn add_parts(work: &Work<'_>, dot: Id, slot: Slot, parts: usize) -> Result<(), Refusal> {
    let elements = Lines {
        name: "combine",
        reduction: Reduction::Sum,
        dtype: DType::F32,
        lines: work.item_count("lines", work.graph[dot].ty.elements()),
        length: parts.into(),
        is_interleaved: true,
    };
    elements.combine(work, 1, slot, parts, &|values, places, sums| values.finish(dot, places, sums))
}

/// Lines of terms, each to be combined into one value.
#[derive(Clone, Copy)]
pub struct Lines {
    pub name: &'static str,
    pub reduction: Reduction,
    /// The accumulator's dtype.
    pub dtype: DType,
    pub lines: Length,
    pub length: Length,
    /// Whether neighbours in memory belong to neighbouring lines, and not to the same one.
    pub is_interleaved: bool,
}

/// How threads share the lines.
struct LineMapping {
    /// Whether neighbouring threads have neighbouring lines. If not, they are in one team.
    is_interleaved: bool,
    /// The lines of a team: one or four.
    team_lines: usize,
    /// The consecutive terms that a thread takes in one turn: one or four.
    run: usize,
    team_size: usize,
    /// The turns of a thread within one part.
    turns: Length,
    /// The workgroups that cover the lines once.
    line_blocks: Length,
    parts: usize,
}

/// The terms of one team: one part of each of a few lines.
struct Share<'a, 's> {
    team: &'a Team<'s>,
    lines: &'a [Place<'s>],
    part: Index<'s>,
}

impl LineMapping {
    fn new(work: &Work<'_>, &Lines { lines, length, is_interleaved, .. }: &Lines) -> LineMapping {
        // A short line, such as a pooling window, is not worth sharing out.
        let is_interleaved =
            is_interleaved || (length.nominal() <= SHORTEST_CHAIN && lines.get() > 1);
        let team_lines = if is_interleaved { width(lines.get()) } else { 1 };
        let run = if is_interleaved { 1 } else { width(length.get()) };
        let all_teams = lines.nominal() / team_lines;
        let runs = length.nominal() / run;

        let mut largest_team = THREADS;
        if is_interleaved {
            // A team is small if there are lines enough, and leaves a whole cache line to the
            // teams beside it.
            let to_fill_device = (work.enough_threads() / all_teams.max(1)).next_power_of_two();
            let teams_beside = all_teams.next_power_of_two().min(CACHE_LINE_QUADS);
            // Parts would each need memory as large as the result, as many as a large pool's image.
            let to_need_one_part = runs.div_ceil(LONGEST_CHAIN).next_power_of_two();
            largest_team = to_fill_device.max(to_need_one_part).min(THREADS / teams_beside);
        }
        let team_size = runs.div_ceil(FEWEST_TURNS).next_power_of_two().min(largest_team);
        let line_blocks = lines.div_ceil(team_lines * THREADS / team_size);

        let all_turns = runs.div_ceil(team_size);
        let to_fill_device = work.enough_groups().div_ceil(line_blocks.nominal().max(1));
        let for_speed = to_fill_device.min(all_turns / SHORTEST_CHAIN);
        let for_accuracy = all_turns.div_ceil(LONGEST_CHAIN);
        let turns = all_turns.div_ceil(for_speed.max(for_accuracy).max(1));
        let parts = runs.div_ceil((turns * team_size).max(1)).max(1);
        let is_counted = length.varies() && turns > UNROLLED;
        let turns =
            if is_counted { length.div_ceil(run * team_size * parts) } else { turns.into() };
        LineMapping { is_interleaved, team_lines, run, team_size, turns, line_blocks, parts }
    }
}

impl Lines {
    /// Adds the kernels that take terms from `source` and give each line's result to `sink`.
    pub fn reduce(
        self,
        work: &Work<'_>,
        source: Source<'_>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        self.reduce_several(work, 1, &|values, _, line, term| source(values, line, term), sink)
    }

    /// The same for `count` reductions at once.
    fn reduce_several(
        self,
        work: &Work<'_>,
        count: usize,
        sources: Sources<'_>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        let Lines { name, dtype, .. } = self;
        let [lines, length] = [self.lines, self.length].map(Length::get);
        let mapping = LineMapping::new(work, &self);
        let LineMapping { team_size, line_blocks, parts, .. } = mapping;
        let partials =
            (parts > 1).then(|| work.scratch(dtype, count * parts * lines)).transpose()?;

        let cut = if parts > 1 { format!(" in {parts} parts") } else { String::new() };
        let summary = format!("{lines} lines of {length} terms{cut}, {team_size} threads each");
        let launch = Launch { name, summary, groups: line_blocks.get() * parts, threads: THREADS };
        work.kernel(launch, |values, group, thread| {
            let teams = THREADS / team_size;
            let stride = if mapping.is_interleaved { teams } else { 1 };
            let team = Team::strided(thread, team_size, stride, work.job.target.subgroup);
            let line_block = if parts > 1 { group % line_blocks } else { group };
            let team_number = (line_block * teams + team.number()).hint("team");
            let own_lines = lanes(team_number, mapping.team_lines, self.lines);
            let part = if parts > 1 { group / line_blocks } else { values.shader.index(0) };
            let share = Share { team: &team, lines: &own_lines, part };
            let totals = self.totals(values, &mapping, share, count, sources);

            values.shader.comment("The team's first thread stores the result.");
            values.shader.when(team.member().is_zero(), || {
                if let Some(slot) = partials {
                    for (which, totals) in totals.chunks(own_lines.len()).enumerate() {
                        let start = (part + which * parts) * lines;
                        let in_part =
                            own_lines.iter().map(|&line| Place { at: start + line.at, ..line });
                        values.store(slot, dtype, &Vec::from_iter(in_part), totals);
                    }
                } else {
                    let totals =
                        totals.iter().map(|&total| hide_short_sum(total, self.length.nominal()));
                    sink(values, &own_lines, &Vec::from_iter(totals));
                }
            });
        })?;
        partials.map_or(Ok(()), |slot| self.combine(work, count, slot, parts, sink))
    }

    /// The team's results for its share, of one reduction after another.
    fn totals<'s>(
        self,
        values: &Evaluator<'s>,
        mapping: &LineMapping,
        Share { team, lines: own_lines, part }: Share<'_, 's>,
        count: usize,
        sources: Sources<'_>,
    ) -> Vec<Val<'s>> {
        let shader = values.shader;
        let &LineMapping { team_lines, run, team_size, turns, parts, .. } = mapping;
        let identity =
            identity(shader, self.reduction, self.dtype, self.length.get()).hint("identity");
        let op = |a, b| binary(self.reduction.binary(), self.dtype, a, b).hint("combined");

        shader.comment("Combine this thread's terms.");
        // The lanes are either lines or the terms of a run.
        let new_partial = |_| shader.vars("partial", &vec![identity; team_lines * run]);
        let partials = Vec::from_iter((0..count).map(new_partial));
        shader.repeat_or_unroll(
            "turn",
            turns,
            !turns.varies() && turns.get() <= UNROLLED,
            |turn| {
                // If the turns vary, the parts take them by turns, so that none depends on their number.
                let in_line =
                    if turns.varies() { turn * parts + part } else { part * turns.get() + turn };
                let run_number = in_line * team_size + team.member();
                let terms = lanes(run_number.hint("term"), run, self.length);
                for (which, partial) in partials.iter().enumerate() {
                    partial.update(|lane, old| {
                        let line = own_lines[lane % team_lines];
                        let term = terms[lane % run];
                        op(
                            old,
                            term.inside.select(sources(values, which, line.at, term.at), identity),
                        )
                    });
                }
            },
        );
        shader.comment("Combine the team's results.");
        let mut totals = Vec::new();
        for partial in partials {
            if mapping.is_interleaved {
                totals.extend(team.combine_lanes("total", &partial.get(), op));
            } else {
                totals.push(team.combine("total", tree(&partial.get(), &op), op));
            }
        }
        totals
    }

    /// Adds the kernels that combine `parts` partial results for each line of `count` reductions.
    /// They lie in `slot` reduction after reduction, and within one part after part.
    fn combine(
        self,
        work: &Work<'_>,
        count: usize,
        slot: Slot,
        parts: usize,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        let lines = self.lines.get();
        let rest =
            Lines { name: "combine", length: parts.into(), is_interleaved: lines > 1, ..self };
        let sources: Sources<'_> = &|values, which, line, part| {
            values.load(slot, self.dtype, (part + which * parts) * lines + line)
        };
        rest.reduce_several(work, count, sources, sink)
    }
}
