//! The gated delta rule of linear attention, a step at a time, with the state in registers.
//!
//! ```text
//! for each step:
//!     S *= decay
//!     S += key (outer product) (value - key . S) * strength
//!     output = query . S
//! ```
//!
//! Columns of the state S do not depend on each other. So a team of threads keeps four of them
//! through all steps, and each member holds a few rows of those. The two products with S are
//! reductions across the team. In an exact shader, a member's rows are one lane of such a reduction.
//!
//! The recurrence is from Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).

use super::exact::BlockLanes;
use super::places::quad;
use super::team::{Team, tree};
use crate::Refusal;
use crate::evaluate::{Evaluator, binary};
use crate::kernel::require;
use crate::shader::{Index, Lanes, Place, Val};
use crate::work::{Launch, Work};
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Binary, Composite, DType, Delta, Graph, Id, Node};
use std::array::from_fn;

/// There are few columns in all, and small workgroups spread them over more cores.
const THREADS: usize = 64;
/// The most rows of the state that a thread holds: 64 registers.
const MOST_THREAD_ROWS: usize = 16;
/// The rows of a thread that the tuner tries. The first is the default.
const THREAD_ROWS: [usize; 3] = [8, 4, MOST_THREAD_ROWS];
/// This keeps a thread's loops within the limit that some drivers have.
const MOST_STEPS: usize = 1 << 15;
/// Two teams side by side use all of a 32-byte sector of memory.
const TEAMS_BESIDE: usize = 2;

/// Whether one kernel should compute a node of the delta rule. If not, its decomposition does.
pub fn suits_delta(graph: &Graph, node: &Node) -> bool {
    let keys = &graph[graph.owner(node).args[1]].ty;
    let rows = keys.shape[keys.rank() - 1];
    let steps = keys.shape[keys.rank() - 2];
    (1..=MOST_THREAD_ROWS * THREADS).contains(&rows) && steps <= MOST_STEPS
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let graph = &work.graph;
    let (_, node) = work.anchor()?;
    let &[query, key, value, decay, strength, state] = &graph.owner(node).args[..] else {
        return Err(Refusal::Unsupported("the region has no delta rule".into()));
    };
    let axis = node.ty.rank() - 2;
    let [batch, rows, columns] = graph[state].ty.around(axis);
    let steps = graph[key].ty.shape[axis];
    require!(
        suits_delta(graph, node),
        "it needs at most {} key features and {MOST_STEPS} steps, and got {rows} and {steps}",
        MOST_THREAD_ROWS * THREADS
    );
    let recurrence =
        Recurrence { graph, query, key, value, decay, strength, state, steps, rows, columns };

    let team_sizes = THREAD_ROWS.map(|held| rows.div_ceil(held).next_power_of_two().min(THREADS));
    let lanes = BlockLanes::one_each(rows).threads * rows.div_ceil(BLOCK).next_power_of_two();
    let team_size = if work.is_exact { lanes } else { work.choose(team_sizes)? };
    let teams = THREADS / team_size;
    let blocks = columns.div_ceil(4 * teams);
    let summary = format!(
        "{batch} states of {rows}x{columns} through {steps} steps, {team_size} threads for every \
         4 columns"
    );
    let launch = Launch { name: "delta_rule", summary, groups: batch * blocks, threads: THREADS };
    work.kernel(launch, |values, group, thread| {
        let team =
            Team::strided(thread, team_size, teams.min(TEAMS_BESIDE), work.job.target.subgroup);
        let batch = (group / blocks).hint("batch");
        let columns = quad((group % blocks * teams + team.number()).hint("team"), columns);
        recurrence.generate(values, &team, batch, &columns);
    })
}

struct Recurrence<'g> {
    graph: &'g Graph,
    query: Id,
    key: Id,
    value: Id,
    decay: Id,
    strength: Id,
    /// The state before the first step.
    state: Id,
    steps: usize,
    /// The features of a key, which are the rows of a state.
    rows: usize,
    /// The features of a value.
    columns: usize,
}

/// A thread's rows of its team's four columns of the state.
struct StateTile<'a, 's> {
    team: &'a Team<'s>,
    rows: &'a [Place<'s>],
    registers: Vec<Lanes<'s>>,
}

impl Recurrence<'_> {
    /// The node for one of the rule's results, if the region wants it.
    fn result(&self, part: Delta) -> Option<Id> {
        let wanted = Some((&Composite::Delta, part as usize));
        self.graph
            .iter()
            .find(|(_, node)| self.graph.as_composite(node) == wanted)
            .map(|(id, _)| id)
    }

    /// The rows of the state that a member of `team` holds.
    fn own_rows<'s>(&self, team: &Team<'s>) -> Vec<Place<'s>> {
        let member = team.member();
        let shader = member.shader();
        if shader.is_exact {
            let lanes = BlockLanes::one_each(self.rows);
            let (block, member) = (member / lanes.threads, member % lanes.threads);
            let row = |turn| lanes.term(block, member, 0, shader.index(turn)).clamped(self.rows);
            return (0..lanes.turns).map(row).collect();
        }
        let turns = self.rows.div_ceil(4 * team.size());
        (0..turns).flat_map(|turn| quad(member + turn * team.size(), self.rows)).collect()
    }

    /// The work of a team, which has some columns of one state.
    fn generate<'s>(
        &self,
        values: &Evaluator<'s>,
        team: &Team<'s>,
        batch: Index<'s>,
        columns: &[Place<'s>],
    ) {
        let shader = values.shader;
        let rows = self.own_rows(team);
        let own_columns_of = |line: Place<'s>| {
            let place = |column: &Place<'s>| Place {
                at: line.at * self.columns + column.at,
                inside: line.inside & column.inside,
            };
            Vec::from_iter(columns.iter().map(place))
        };
        let in_state =
            |&row: &Place<'s>| own_columns_of(Place { at: batch * self.rows + row.at, ..row });
        let load = |id, places: &[Place<'s>]| {
            Vec::from_iter(places.iter().map(|place| values.widened(id, place.at)))
        };

        shader.comment("Load this thread's rows of the state.");
        let registers =
            rows.iter().map(|row| shader.vars("state", &load(self.state, &in_state(row))));
        let state = StateTile { team, rows: &rows, registers: registers.collect() };

        shader.repeat("step", self.steps, |step| {
            let now = (batch * self.steps + step).hint("now");
            let features = rows.iter().map(|&row| Place { at: now * self.rows + row.at, ..row });
            let features = Vec::from_iter(features);
            let keys = load(self.key, &features);
            let queries = load(self.query, &features);
            let places = own_columns_of(Place::at(now));
            let targets = load(self.value, &places);
            let decay = values.widened(self.decay, now);
            let strength = values.widened(self.strength, now);
            shader.comment("Issue the step's loads before its reductions.");
            shader.keep_loads([&keys[..], &queries, &targets, &[decay, strength]].concat());

            shader.comment("Decay the state, and correct what it recalls for the key.");
            for row in &state.registers {
                row.update(|_, old| times(old, decay));
            }
            let recalled = state.times("recalled", &keys);
            let changes: [_; 4] =
                from_fn(|lane| times(minus(targets[lane], recalled[lane]), strength));
            let changes = shader.keep_lanes("change", &changes);
            for (row, &key) in state.registers.iter().zip(&keys) {
                row.update(|lane, old| match shader.is_exact {
                    true => plus(old, times(key, changes[lane])),
                    false => changes[lane].fma(key, old),
                });
            }
            if let Some(id) = self.result(Delta::Outputs) {
                shader.comment("The output is what the state recalls for the query.");
                let outputs = state.times("output", &queries);
                shader.when(team.member().is_zero(), || {
                    values.finish_some(&places, &[(id, &outputs)], |own| own == id)
                });
            }
            team.release();
        });

        if let Some(id) = self.result(Delta::State) {
            shader.comment("Store the last state.");
            for (row, registers) in rows.iter().zip(&state.registers) {
                values.finish_some(&in_state(row), &[(id, &registers.get())], |own| own == id);
            }
        }
    }
}

impl<'s> StateTile<'_, 's> {
    /// `vector . S` for the team's columns, given the vector's elements at this thread's rows.
    fn times(&self, stem: &'static str, vector: &[Val<'s>]) -> Vec<Val<'s>> {
        let state = Vec::from_iter(self.registers.iter().map(Lanes::get));
        let shader = vector[0].shader;
        let zero = shader.literal(shader.float_kind(), 0);
        let add = |a, b| plus(a, b).hint("partial");
        let own: [_; 4] = from_fn(|column| {
            let terms = self.rows.iter().enumerate().map(|(number, row)| {
                row.inside.select(times(state[number][column], vector[number]), zero)
            });
            if shader.is_exact { terms.fold(zero, add) } else { tree(&Vec::from_iter(terms), &add) }
        });
        self.team.combine_lanes(stem, &own, add)
    }
}

fn plus<'s>(a: Val<'s>, b: Val<'s>) -> Val<'s> {
    binary(Binary::Add, DType::F32, a, b)
}

fn minus<'s>(a: Val<'s>, b: Val<'s>) -> Val<'s> {
    binary(Binary::Sub, DType::F32, a, b)
}

fn times<'s>(a: Val<'s>, b: Val<'s>) -> Val<'s> {
    binary(Binary::Mul, DType::F32, a, b)
}
