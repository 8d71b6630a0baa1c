//! Bundles: the dots of a region that have the same number of columns.

use super::dot::Dot;
use crate::evaluate::Evaluator;
use crate::families::places::width;
use crate::families::rows::Row;
use crate::families::team::Team;
use crate::shader::{Index, Place, Val};
use crate::work::Work;
use gradloom_ir::Id;
use indexmap::IndexMap;

/// The most turns of a loop that are written out. More only lengthen the driver's compile.
pub const MOST_UNROLLED_TURNS: usize = 8;

/// A thread has the same columns of each dot, so an epilogue may combine them, as a gated MLP does.
pub struct Bundle {
    pub dots: Vec<Dot>,
    /// N: the length of each result.
    pub columns: usize,
    /// K: the length of the vector.
    pub depth: usize,
    /// The region's outputs that follow from these dots.
    pub outputs: Vec<Id>,
}

/// For each dot of a bundle, a sum for each of a thread's columns.
pub type Totals<'s> = Vec<Vec<Val<'s>>>;

impl Bundle {
    pub fn all(work: &Work<'_>, depth: usize) -> Vec<Bundle> {
        let graph = &work.graph;
        let mut by_columns = IndexMap::new();
        let mut follows_a_dot = Vec::with_capacity(graph.nodes.len());
        for (id, node) in graph.iter() {
            let dot = Dot::of(work, id, depth);
            let reads_a_dot = node.args.iter().any(|arg| follows_a_dot[arg.index()]);
            follows_a_dot.push(dot.is_some() || reads_a_dot);
            if let Some(dot) = dot {
                let columns = node.ty.elements();
                let empty = Bundle { dots: Vec::new(), columns, depth, outputs: Vec::new() };
                by_columns.entry(columns).or_insert(empty).dots.push(dot);
            }
        }
        for output in graph.outputs.iter().filter(|output| follows_a_dot[output.value.index()]) {
            by_columns[&graph[output.value].ty.elements()].outputs.push(output.value);
        }
        by_columns.into_values().collect()
    }

    /// Runs the epilogue on the dots' results at `columns`, and stores the outputs.
    pub fn finish<'s>(&self, values: &Evaluator<'s>, columns: &[Place<'s>], totals: &Totals<'s>) {
        let results = self.dots.iter().zip(totals).map(|(dot, totals)| (dot.id, &totals[..]));
        values.finish_some(columns, &Vec::from_iter(results), |id| self.outputs.contains(&id));
    }
}

/// The vector, as the row over which `team` computes the prologue's reductions.
pub fn prologue_row<'a, 's>(team: &'a Team<'s>, bundle: &Bundle) -> Row<'a, 's> {
    let turns = (bundle.depth / width(bundle.depth)).div_ceil(team.size());
    Row {
        team,
        number: team.member().shader().index(0),
        rows: 1,
        columns: bundle.depth.into(),
        width: width(bundle.depth),
        unrolled_turns: turns.min(MOST_UNROLLED_TURNS),
    }
}

/// Gives each bundle its count of consecutive `workgroups`. `body` gets the bundle's number, and
/// the number of the workgroup among the bundle's.
pub fn for_own_bundle<'s>(
    group: Index<'s>,
    workgroups: impl Iterator<Item = usize>,
    body: impl Fn(usize, Index<'s>),
) {
    let mut first = 0;
    for (bundle, count) in workgroups.enumerate() {
        let own = group.within(first, count);
        group.shader().when(own.inside, || body(bundle, own.at));
        first += count;
    }
}
