//! Cutting a graph into fused regions, each of which can be one kernel.
//!
//! Views are copied into every region that reads through them. A backward sweep then pulls each
//! elementwise op into its only reader (`groups`), and a forward sweep appends each such group to
//! the region that makes its operands (`merge`), where the rules of fusion allow it (`draft`). Both
//! sweeps are linear in the size of the graph.
//!
//! The sweeps are greedy: they fuse all that they can without repeating work. A [`Placement`]
//! overrules them for one node, and [`fuse`](crate::fuse) chooses those by cost.

mod draft;
mod groups;
mod indexed;
mod merge;
mod outliers;
mod views;

pub(crate) use views::widens_bytes;

use crate::fuse::Verdict;
use draft::Draft;
use gradloom_ir::{Graph, Id, Node, Numerics, Op, Output};
use groups::Class;
use outliers::Outliers;
use rayon::prelude::*;
use smallvec::SmallVec;
use std::collections::BTreeSet;

/// The most nodes in a region. It bounds the size of shaders and the depth of recursion over a
/// region.
const MAX_NODES: usize = 200;
/// Threads share out light work on regions in tasks of at least this many. Fewer take less time
/// than waking a thread.
pub const REGIONS_A_TASK: usize = 64;

/// Where a node is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Placement {
    /// Once, and in its neighbours' kernel if it can be.
    #[default]
    Greedy,
    /// By each reader, wherever that needs an element. It suits elementwise ops only.
    Inlined,
    /// In a kernel that none of its readers joins.
    Stored,
    /// In the last kernel of its kind that reads one of its operands, if it can be. It suits
    /// reductions only.
    Riding,
}

/// What a partition must keep to.
#[derive(Clone, Copy, Debug)]
pub struct Constraints {
    /// The posture of the nodes that state none.
    pub numerics: Numerics,
    /// The most inputs and outputs of a region, together.
    pub buffers: usize,
    /// Whether work may be [prepared](crate::prepare).
    pub may_prepare: bool,
}

/// A part of a graph that runs as one piece.
#[derive(Clone, Debug)]
pub struct Region {
    /// The work. Its inputs and outputs go by position.
    pub graph: Graph,
    /// The stored values that it reads.
    pub inputs: Vec<Id>,
    /// The values that it stores.
    pub outputs: Vec<Id>,
    /// The nodes that it computes, in order. In its own graph they follow the inputs.
    pub members: Vec<Id>,
    /// Its posture.
    pub numerics: Numerics,
    /// Whether it is a product whose terms are likely to differ by many orders of magnitude.
    pub has_outliers: bool,
    /// Whether it is [prepared](crate::prepare). It then reads only leaves that the program does
    /// not update, and other prepared values.
    pub is_prepared: bool,
    /// The moves that shaped it, and then those that lost.
    pub verdicts: Vec<Verdict>,
}

/// The regions of `graph`, in an order in which they can run, given the placement of each node.
pub fn partition(graph: &Graph, placements: &[Placement], constraints: Constraints) -> Vec<Region> {
    let groups = groups::groups(graph, placements, constraints);
    let outliers = Outliers::of(graph);
    merge::merge(graph, &groups, constraints.buffers)
        .into_par_iter()
        .with_min_len(REGIONS_A_TASK)
        .map(|draft| extract(graph, draft, &outliers))
        .collect()
}

/// For each node that a greedy [`partition`] would pull into its only reader, the stored node that
/// it helps to compute.
pub(crate) fn fused_into(graph: &Graph, numerics: Numerics, buffers: usize) -> Vec<Option<Id>> {
    let mut roots = vec![None; graph.nodes.len()];
    let placements = vec![Placement::Greedy; graph.nodes.len()];
    let constraints = Constraints { numerics, buffers, may_prepare: true };
    for group in groups::groups(graph, &placements, constraints) {
        for member in group.members {
            roots[member.index()] = Some(group.root);
        }
    }
    roots
}

fn extract(graph: &Graph, draft: Draft, outliers: &Outliers<'_>) -> Region {
    let mut inputs = Vec::from_iter(draft.inputs);
    inputs.sort_unstable();
    let outputs = Vec::from_iter(draft.outputs.into_keys());
    let members = members(graph, &inputs, &outputs);
    let has_outliers = members.iter().any(|&id| outliers.reach(id));
    let Class { numerics, is_prepared, .. } = draft.class;
    Region {
        graph: subgraph(graph, &inputs, &members, &outputs),
        inputs,
        outputs,
        members,
        numerics,
        has_outliers,
        is_prepared,
        verdicts: Vec::new(),
    }
}

/// The nodes that lead from the sorted `inputs` to `outputs`, in order.
fn members(graph: &Graph, inputs: &[Id], outputs: &[Id]) -> Vec<Id> {
    let mut members = BTreeSet::new();
    let mut pending = outputs.to_vec();
    while let Some(id) = pending.pop() {
        if inputs.binary_search(&id).is_err() && members.insert(id) {
            pending.extend(&graph[id].args);
        }
    }
    members.into_iter().collect()
}

/// A region's own graph. Its `inputs` and its `members` are sorted.
fn subgraph(graph: &Graph, inputs: &[Id], members: &[Id], outputs: &[Id]) -> Graph {
    let local = |id: &Id| {
        let as_member = |_| members.binary_search(id).map(|position| inputs.len() + position);
        Id::new(inputs.binary_search(id).or_else(as_member).expect("a region holds its operands"))
    };
    let like = |node: &Node, op, args| Node {
        op,
        args,
        ty: node.ty.clone(),
        numerics: node.numerics,
        origin: node.origin.clone(),
    };
    let input = |(position, &id): (usize, &Id)| {
        let op = Op::Input(position.to_string().into(), graph[id].ty.clone());
        like(&graph[id], op, SmallVec::new())
    };
    let member = |&id: &Id| {
        let node = &graph[id];
        like(node, node.op.clone(), node.args.iter().map(local).collect())
    };
    let output = |(position, id): (usize, &Id)| Output::at(position, local(id));
    Graph {
        nodes: inputs.iter().enumerate().map(input).chain(members.iter().map(member)).collect(),
        outputs: outputs.iter().enumerate().map(output).collect(),
    }
}
