//! The backward sweep of fusion: inlining elementwise producers into their consumers.
//!
//! Nodes are visited from the outputs to the inputs. An elementwise node joins the group of its
//! readers if they are all in one group, read it at the same positions, and read no element twice.
//! So no work is duplicated, unless the node is [inlined](Placement::Inlined): it then joins the
//! group of each reader. A gather of whole matrices joins the product that reads them, too. Any
//! other computed node becomes the root of a new group. A group is limited in its nodes and in the
//! buffers that it binds.

use super::indexed;
use super::views::{Frame, Views, uses_f64};
use super::{Constraints, MAX_NODES, Placement};
use crate::indexing::is_selection;
use crate::prepare::prepared;
use crate::rewrite::experts::reads_in_place;
use gradloom_ir::{Formula, Graph, Id, Numerics, Op};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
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
    /// That of its root.
    pub placement: Placement,
    pub size: usize,
    /// The elementwise ops, without the views that it repeats.
    pub members: Vec<Id>,
    /// The values that it reads, and whether it reads each at aligned positions only.
    pub reads: IndexMap<Id, bool, FxBuildHasher>,
    /// Those values, and the operands whose fate is still open.
    frontier: IndexSet<Id, FxBuildHasher>,
}

/// The groups of `graph`, in the order of their roots.
pub(super) fn groups(
    graph: &Graph,
    placements: &[Placement],
    constraints: Constraints,
) -> Vec<Group> {
    let Constraints { numerics, buffers, may_prepare } = constraints;
    let mut is_output = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| is_output[output.value.index()] = true);
    let mut views = Views::new(graph, numerics, &is_output);
    let mut readers: Vec<SmallVec<[(usize, Frame); 2]>> = vec![SmallVec::new(); graph.nodes.len()];
    let mut groups: Vec<Group> = Vec::new();
    let prepared =
        if may_prepare { prepared(graph, placements) } else { vec![false; graph.nodes.len()] };

    for (id, node) in graph.iter().rev() {
        let mut readers_here = std::mem::take(&mut readers[id.index()]);
        readers_here.sort_unstable();
        readers_here.dedup();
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
        // A composite with several results has no group. Each result that is read is a root.
        let owner = graph.owner(node);
        let size = 1 + owner.args.iter().map(|&arg| views.size(arg)).sum::<usize>();
        let bases: IndexSet<Id, FxBuildHasher> =
            owner.args.iter().filter_map(|&arg| views.base(arg)).collect();

        let placement = placements[id.index()];
        let is_movable = !is_output && !node.op.is_stored() && node.op != Op::Barrier;
        let can_host = |reads: &[(usize, Frame)]| {
            let (reader, frame) = reads[0];
            let group = &groups[reader];
            let root = &graph[group.root];
            let is_read_once =
                readers_here.len() == 1 && (!frame.repeats || reads_in_place(graph, root, id));
            let is_wanted = match placement {
                Placement::Greedy => is_read_once,
                Placement::Inlined => true,
                Placement::Stored | Placement::Riding => false,
            };
            is_wanted
                && (formula == Formula::Map || is_selection(graph, root))
                && !indexed::reads_own_target(graph, &views, root, &bases)
                && group.class == class
                && group.size + size * reads.len() <= MAX_NODES
                // This node leaves the frontier, and the root needs a buffer.
                && group.frontier.union(&bases).count() + indexed::more_scratch(root) <= buffers
        };
        let is_hosted = is_movable && readers_here.chunk_by(|a, b| a.0 == b.0).all(can_host);

        let mut hosts = readers_here;
        if !is_hosted {
            for (reader, frame) in hosts.drain(..) {
                *groups[reader].reads.entry(id).or_insert(true) &= frame.aligned;
            }
            if node.op.is_stored() {
                continue;
            }
            hosts.push((groups.len(), Frame::OWN));
            groups.push(Group {
                root: id,
                formula,
                class,
                placement,
                size: 0,
                members: Vec::new(),
                reads: IndexMap::default(),
                frontier: IndexSet::default(),
            });
        }

        for (host, frame) in hosts {
            let group = &mut groups[host];
            group.size += size;
            group.members.extend(is_hosted.then_some(id));
            group.frontier.swap_remove(&id);
            group.frontier.extend(&bases);
            for operand in 0..owner.args.len() {
                if let Some((base, frame)) = views.read(owner, operand, frame) {
                    readers[base.index()].push((host, frame));
                }
            }
        }
    }
    groups.reverse();
    groups
}
