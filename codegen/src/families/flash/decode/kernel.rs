//! The kernel of one pass: a softmax and a weighted sum over one block of entries, for each of a
//! few queries.
//!
//! The threads form a grid, with a row for each team and a column for each member. A dot is summed
//! along a row. The softmax and the weighted values are reduced down a column.

use super::entries::{Entries, Entry, Header, Partials};
use super::pass::Pass;
use crate::families::flash::epilogue::{Epilogue, ResultQuad};
use crate::families::flash::softmax::INITIAL_MAX;
use crate::families::team::{Team, tree};
use crate::shader::{Index, Kind, Place, Shader, U32, Val, Var, quad_of, vector};

pub struct Kernel<'a, 's> {
    shader: &'s Shader,
    /// The entries of each query.
    queries: Vec<Entries<'a, 's>>,
    pass: Pass,
    block: Index<'s>,
    thread: Index<'s>,
    /// The neighbouring threads that have the same entries as this one, and other features.
    team: Team<'s>,
    /// The threads, one from each team, that have the same features as this one.
    column: Team<'s>,
    /// This thread's quads among the features of a key, and of a value.
    key_quads: Vec<Index<'s>>,
    value_quads: Vec<Index<'s>>,
}

/// One query's softmax over some entries, before it is normalised.
struct Softmax<'s> {
    header: Header<'s>,
    /// The sum of weights times values, in each of this thread's quads.
    sums: Vec<Val<'s>>,
}

impl<'s> Softmax<'s> {
    fn parts(&self) -> impl Iterator<Item = Val<'s>> {
        let Header { max, sum, visible } = self.header;
        [max, sum, visible].into_iter().chain(self.sums.iter().copied())
    }

    /// The one whose [parts](Softmax::parts) are in `variables`.
    fn held(variables: &[Var<'s>]) -> Softmax<'s> {
        let [max, sum, visible] = [0, 1, 2].map(|at| variables[at].get());
        Softmax {
            header: Header { max, sum, visible },
            sums: variables[3..].iter().map(Var::get).collect(),
        }
    }

    /// The same under a greater maximum.
    fn rescaled(&self, max: Val<'s>) -> Softmax<'s> {
        let factor = (self.header.max - max).builtin("exp", &[]).hint("rescale");
        let header = Header { max, sum: self.header.sum * factor, ..self.header };
        Softmax { header, sums: self.sums.iter().map(|&sums| sums * factor).collect() }
    }
}

impl<'a, 's> Kernel<'a, 's> {
    pub fn new(
        queries: Vec<Entries<'a, 's>>,
        pass: Pass,
        subgroup: Option<usize>,
        block: Index<'s>,
        thread: Index<'s>,
    ) -> Self {
        let team = Team::consecutive(thread, pass.team_size, subgroup);
        let column = Team::strided(thread, pass.teams(), pass.team_size, subgroup);
        let Entries { problem, values, .. } = queries[0];
        let [key_quads, value_quads] = [problem.key_width, problem.value_width].map(|width| {
            let turns = 0..width.div_ceil(4 * team.size());
            turns.map(|turn| (team.member() + turn * team.size()).hint("feature_quad")).collect()
        });
        Kernel {
            shader: values.shader,
            queries,
            pass,
            block,
            thread,
            team,
            column,
            key_quads,
            value_quads,
        }
    }

    /// Leaves each query's partial result in `output`. The last pass has no such buffer, and stores
    /// the results themselves.
    pub fn generate(&self, output: Option<Partials>) {
        for (&entries, of_team) in self.queries.iter().zip(self.take_rounds()) {
            let softmax = self.across_teams(&of_team);
            self.shader.comment("The first team stores the sums.");
            self.shader.when(self.column.member().is_zero(), || match output {
                Some(partials) => self.store_partial(entries, &softmax, partials),
                None => self.store_result(entries, &softmax),
            });
        }
    }

    /// Each query's softmax over the team's entries.
    fn take_rounds(&self) -> Vec<Softmax<'s>> {
        let shader = self.shader;
        let rounds = self.rounds();
        if rounds.constant() == Some(1) {
            return self.round(shader.index(0), None);
        }
        let zero = shader.float(0.0);
        let empty = Softmax {
            header: Header { max: shader.float(INITIAL_MAX), sum: zero, visible: zero },
            sums: vec![shader.zero_quad(); self.value_quads.len()],
        };
        let variables = |_| Vec::from_iter(empty.parts().map(|part| shader.var("running", part)));
        let running = Vec::from_iter(self.queries.iter().map(variables));
        let held = || Vec::from_iter(running.iter().map(|own| Softmax::held(own)));
        shader.repeat_until("round", rounds, |round| {
            for (variables, next) in running.iter().zip(self.round(round, Some(held()))) {
                let parts = Vec::from_iter(next.parts().map(|part| shader.define("next", part)));
                variables.iter().zip(parts).for_each(|(variable, part)| variable.set(part));
            }
            self.team.release();
        });
        held()
    }

    /// The rounds to take. A block that is wholly hidden has none, if its values are known to be
    /// finite.
    fn rounds(&self) -> Index<'s> {
        let (shader, pass) = (self.shader, self.pass);
        let Entries { problem, partials, .. } = self.queries[0];
        let may_skip = problem.attention.finite && problem.mask.is_some() && partials.is_none();
        if !may_skip || pass.blocks().nominal() == 1 {
            return shader.index(pass.rounds);
        }
        shader.comment("Find whether any key of the block is visible.");
        let rounds = shader.shared("rounds", U32, 1);
        let only = shader.index(0);
        rounds.store_racing(only, shader.word(0));
        shader.barrier();
        let mut seen = Vec::new();
        for first in (0..pass.block_entries()).step_by(pass.threads) {
            let within = (self.thread + first).at_most(pass.block_entries() - 1);
            let place = (self.block * pass.block_entries() + within).clamped(pass.entries);
            seen.extend(
                self.queries.iter().map(|own| own.entry(place, shader.float(1.0)).is_visible),
            );
        }
        shader.when(tree(&seen, &|a, b| a | b), || {
            rounds.store_racing(only, shader.word(pass.rounds as u32));
        });
        rounds.read_uniformly("rounds", only).assume_below(pass.rounds + 1).likely()
    }

    /// Each query's softmax over the team's entries of one round, and over any `earlier` ones.
    fn round(&self, round: Index<'s>, earlier: Option<Vec<Softmax<'s>>>) -> Vec<Softmax<'s>> {
        let pass = self.pass;
        let start = self.block * pass.block_entries() + round * pass.round_entries();
        // A team's entries are a workgroup's teams apart, so neighbours read neighbours.
        let entry = |turn| start + self.team.number().hint("team") + turn * pass.teams();
        let places =
            (0..pass.team_entries).map(|turn| entry(turn).hint("entry").clamped(pass.entries));
        let places = Vec::from_iter(places);
        self.shader.comment("Issue every load before waiting for the first.");
        self.queries.iter().for_each(|&entries| self.issue_loads(entries, &places));
        let softmax = |(number, &entries): (usize, &Entries<'a, 's>)| {
            self.softmax(entries, &places, earlier.as_ref().map(|all| &all[number]))
        };
        self.queries.iter().enumerate().map(softmax).collect()
    }

    /// The kernel's time is that of memory, and a driver moves no load up past a shuffle or a
    /// barrier.
    fn issue_loads(&self, entries: Entries<'a, 's>, places: &[Place<'s>]) {
        let shader = self.shader;
        shader.keep_loads(places.iter().map(|key| entries.partial_dot(key.at, &self.key_quads)));
        // An entry loads the same bias and mask whatever its dot is.
        let each = places.iter().map(|&place| entries.entry(place, shader.float(1.0)));
        shader
            .keep_loads(each.flat_map(|entry| [entry.score, entry.multiplicity, entry.is_visible]));
        for &quad in &self.value_quads {
            shader.keep_loads(places.iter().flat_map(|place| entries.value_quad(place.at, quad)));
        }
    }

    /// The entries at `places`, with their scores.
    fn scored(&self, entries: Entries<'a, 's>, places: &[Place<'s>]) -> Vec<Entry<'s>> {
        let mut dots =
            Vec::from_iter(places.iter().map(|key| entries.partial_dot(key.at, &self.key_quads)));
        if entries.partials.is_none() {
            self.shader.comment("Sum each dot of the query and a key within its team.");
            // Four dots share each shuffle.
            let sum_in_team = |dots| self.team.combine_lanes("product", dots, add);
            dots = dots.chunks(4).flat_map(sum_in_team).collect();
        }
        places.iter().zip(dots).map(|(&place, dot)| entries.entry(place, dot)).collect()
    }

    fn softmax(
        &self,
        entries: Entries<'a, 's>,
        places: &[Place<'s>],
        earlier: Option<&Softmax<'s>>,
    ) -> Softmax<'s> {
        let shader = self.shader;
        let (zero, lowest) = (shader.float(0.0), shader.float(INITIAL_MAX));
        let scored = self.scored(entries, places);
        let scores =
            scored.iter().map(|entry| entry.is_visible.select(entry.score, lowest).hint("masked"));
        let start = earlier.map_or(lowest, |earlier| earlier.header.max);
        let max = shader
            .define("team_max", scores.fold(start, |max, score| max.max(score).hint("team_max")));

        let mut terms = Vec::from_iter(earlier.map(|earlier| earlier.rescaled(max)));
        for (entry, place) in scored.iter().zip(places) {
            let if_visible = |value| entry.is_visible.select(value, zero);
            let weight = if_visible((entry.score - max).builtin("exp", &[])).hint("weight");
            let sum = if_visible((weight * entry.multiplicity).hint("term")).hint("term");
            let header = Header { max, sum, visible: if_visible(shader.float(1.0)).hint("count") };
            let weighted = |&quad: &Index<'s>| {
                let features = entries.value_quad(place.at, quad);
                quad_of(|lane| place.inside.select(weight * features[lane], zero)).hint("weighted")
            };
            terms.push(Softmax { header, sums: self.value_quads.iter().map(weighted).collect() });
        }
        let total = |part: &dyn Fn(&Softmax<'s>) -> Val<'s>| {
            tree(&Vec::from_iter(terms.iter().map(part)), &add)
        };
        let sum = total(&|term| term.header.sum).hint("team_sum");
        let visible = total(&|term| term.header.visible).hint("team_visible");
        let sums = (0..self.value_quads.len())
            .map(|quad| total(&|term| term.sums[quad]).hint("team_sums"));
        Softmax { header: Header { max, sum, visible }, sums: sums.collect() }
    }

    /// The softmax of the whole block, from that of each team.
    fn across_teams(&self, of_team: &Softmax<'s>) -> Softmax<'s> {
        self.shader
            .comment("Bring the teams' sums under the block's greatest score, and add them.");
        let max = self.column.combine("block_max", of_team.header.max, Val::max);
        let Softmax { header: Header { sum, visible, .. }, sums } = of_team.rescaled(max);
        // Padded to a quad, the two share one reduction, and its workgroup memory with the sums'.
        let totals = self.column.combine("totals", vector(&[sum, visible, sum, visible]), add);
        let header = Header { max, sum: totals.lane(0), visible: totals.lane(1) };
        Softmax {
            header,
            sums: sums.iter().map(|&own| self.column.combine("sums", own, add)).collect(),
        }
    }

    fn store_partial(&self, entries: Entries<'a, 's>, softmax: &Softmax<'s>, partials: Partials) {
        let record = entries.record(partials, self.block);
        let all_quads = entries.problem.value_width.div_ceil(4);
        for (&quad, sums) in self.value_quads.iter().zip(&softmax.sums) {
            partials.store_sums(entries.values, record, quad.clamped(all_quads), &sums.lanes());
        }
        partials.store_header(entries.values, record, self.team.member().is_zero(), softmax.header);
    }

    fn store_result(&self, entries: Entries<'a, 's>, softmax: &Softmax<'s>) {
        let epilogue = Epilogue::new(entries.values, entries.problem);
        let normaliser = self.normaliser(softmax.header);
        for (&quad, &sums) in self.value_quads.iter().zip(&softmax.sums) {
            let at = ResultQuad { batch: entries.batch(), row: entries.query_row(), quad };
            epilogue.store(at, (sums * normaliser).hint("result"));
        }
    }

    /// One over the sum. It is zero if every key is hidden, and NaN if every score is -inf.
    fn normaliser(&self, header: Header<'s>) -> Val<'s> {
        let shader = self.shader;
        let is_zero = |value: Val<'s>| value.bitcast(Kind::U32).is(0);
        let inverse = shader.float(1.0).infix("/", header.sum);
        let inverse =
            is_zero(header.sum).select(shader.float(f32::NAN), inverse).hint("inverse_sum");
        is_zero(header.visible).select(shader.float(0.0).opaque(), inverse).hint("normaliser")
    }
}

fn add<'s>(a: Val<'s>, b: Val<'s>) -> Val<'s> {
    a + b
}
