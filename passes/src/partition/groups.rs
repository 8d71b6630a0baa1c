//! The backward sweep of fusion: inlining elementwise producers into their consumers.
//!
//! Nodes are visited from the outputs to the inputs. An elementwise node joins the group of its
//! readers if they are all in one group, read it at the same positions, and read no element twice.
//! So no work is duplicated. A gather of whole matrices joins the product that reads them, too. Any
//! other computed node becomes the root of a new group. A group is limited in its nodes and in the
//! buffers that it binds.

use super::MAX_NODES;
use super::indexed;
use super::views::{Frame, Views, uses_f64};
use crate::indexing::is_selection;
use crate::prepare::prepared;
use crate::rewrite::experts::reads_in_place;
use gradloom_ir::{Formula, Graph, Id, Numerics, Op};
use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

/// What must be equal for two ops to share a kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Class {
    pub numerics: Numerics,
    /// Work in f64 stays apart, so that it takes nothing else off the GPU.
    uses_f64: bool,
    pub is_prepared: bool,
}

/// One node, with the elementwise ops that only it needs.
pub(super) struct Group {
    pub root: Id,
    pub formula: Formula,
    pub class: Class,
    pub size: usize,
    /// The elementwise ops, without the views that it repeats.
    pub members: Vec<Id>,
    /// The values that it reads, and whether it reads each at aligned positions only.
    pub reads: IndexMap<Id, bool>,
    /// Those values, and the operands whose fate is still open.
    frontier: IndexSet<Id>,
}

/// The groups of `graph`, in the order of their roots.
pub(super) fn groups(graph: &Graph, numerics: Numerics, buffers: usize) -> Vec<Group> {
    let mut is_output = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| is_output[output.value.index()] = true);
    let mut views = Views::new(graph, numerics, &is_output);
    let mut readers: Vec<SmallVec<[(usize, Frame); 2]>> = vec![SmallVec::new(); graph.nodes.len()];
    let mut groups: Vec<Group> = Vec::new();
    let prepared = prepared(graph);

    for (id, node) in graph.iter().rev() {
        let readers_here = std::mem::take(&mut readers[id.index()]);
        let is_output = is_output[id.index()];
        if readers_here.is_empty() && !is_output {
            continue;
        }
        let formula =
            if is_selection(graph, node) { Formula::Sort } else { Formula::of(graph, node) };
        let class = Class {
            numerics: node.numerics.unwrap_or(numerics),
            uses_f64: uses_f64(graph, node),
            is_prepared: prepared[id.index()],
        };
        let size = 1 + node.args.iter().map(|&arg| views.size(arg)).sum::<usize>();
        let bases: IndexSet<Id> = node.args.iter().filter_map(|&arg| views.base(arg)).collect();

        let is_movable = !is_output && !node.op.is_stored() && node.op != Op::Barrier;
        let host = readers_here.first().copied().filter(|&(reader, frame)| {
            let group = &groups[reader];
            let root = &graph[group.root];
            is_movable
                && (formula == Formula::Map || is_selection(graph, root))
                && !indexed::reads_own_target(graph, &views, root, &bases)
                && (!frame.repeats || reads_in_place(graph, root, id))
                && readers_here.iter().all(|&other| other == (reader, frame))
                && group.class == class
                && group.size + size <= MAX_NODES
                // This node leaves the frontier, and the root needs a buffer.
                && group.frontier.union(&bases).count() + indexed::more_scratch(root) <= buffers
        });
        if host.is_none() {
            for &(reader, frame) in &readers_here {
                *groups[reader].reads.entry(id).or_insert(true) &= frame.aligned;
            }
            if node.op.is_stored() {
                continue;
            }
            groups.push(Group {
                root: id,
                formula,
                class,
                size: 0,
                members: Vec::new(),
                reads: IndexMap::new(),
                frontier: IndexSet::new(),
            });
        }

        let (owner, frame) = host.unwrap_or((groups.len() - 1, Frame::OWN));
        let group = &mut groups[owner];
        group.size += size;
        group.members.extend(host.map(|_| id));
        group.frontier.swap_remove(&id);
        group.frontier.extend(bases);
        for operand in 0..node.args.len() {
            if let Some((base, frame)) = views.read(node, operand, frame) {
                readers[base.index()].push((owner, frame));
            }
        }
    }
    groups.reverse();
    groups
}
