//! The forward sweep of fusion: greedily merging groups into regions.
//!
//! Groups are visited in topological order, and regions run in the order in which they are opened.
//! A group may join any region from its *earliest* on: the last one that produces one of its
//! operands. Every other operand is ready by then, so no cycle can form.
//!
//! ```text
//! for each group:
//!     earliest = the last region that produces one of its operands,
//!                or, if it updates a parameter, that reads the old value
//!     join the first of these that one kernel can compute together with it:
//!         if it rides, the last like reduction of an operand (horizontal fusion)
//!         the earliest region                               (producer-consumer fusion)
//!         that of another result of the same composite      (horizontal fusion)
//!         the last update of a parameter of the same size   (horizontal fusion)
//!         the newest region                                 (horizontal fusion)
//!     or else open a new region
//! ```
//!
//! At most five regions are tried for each group, so the sweep is linear. [`Draft::fused`] has the
//! rules for what one kernel can compute.

use super::draft::Draft;
use super::groups::Group;
use super::{MAX_NODES, Placement};
use crate::cut::overwritten;
use gradloom_ir::{Formula, Graph, Id, Op};
use std::collections::HashMap;

/// Merges `groups` into regions, each with at most `max_buffers` inputs and outputs together.
pub(super) fn merge(graph: &Graph, groups: &[Group], max_buffers: usize) -> Vec<Draft> {
    let old_values = overwritten(graph);
    let mut sweep = Sweep {
        graph,
        max_buffers,
        use_counts: use_counts(graph, groups),
        regions: Vec::new(),
        producers: vec![None; graph.nodes.len()],
        last_readers: vec![None; graph.nodes.len()],
        last_row_passes: vec![None; graph.nodes.len()],
        last_reductions: vec![None; graph.nodes.len()],
        last_updates: HashMap::new(),
        last_results: HashMap::new(),
    };
    // Prepared groups read no others. Were one to open its region after a product's, as a batch
    // norm's scale would, its readers could not be that product's epilogue.
    let prepared = groups.iter().filter(|group| group.class.is_prepared);
    for group in prepared.chain(groups.iter().filter(|group| !group.class.is_prepared)) {
        sweep.add(group, old_values.get(&group.root).copied());
    }
    sweep.regions
}

/// For each node, how many groups and outputs of the graph read it.
fn use_counts(graph: &Graph, groups: &[Group]) -> Vec<usize> {
    let operands = groups.iter().flat_map(|group| group.reads.keys());
    let outputs = graph.outputs.iter().map(|output| &output.value);
    let mut counts = vec![0; graph.nodes.len()];
    for id in operands.chain(outputs) {
        counts[id.index()] += 1;
    }
    counts
}

/// The state of the sweep. A region is named by its position in `regions`, so the greater of two
/// runs later, and `None` is less than any.
struct Sweep<'g> {
    graph: &'g Graph,
    max_buffers: usize,
    /// For each node, how many groups and outputs of the graph read it.
    use_counts: Vec<usize>,
    regions: Vec<Draft>,
    /// For each node that is the root of a group, the region that computes it.
    producers: Vec<Option<usize>>,
    /// For each node, the last region so far that reads it.
    last_readers: Vec<Option<usize>>,
    /// The same among the regions that reduce it along rows, and along other axes.
    last_row_passes: Vec<Option<usize>>,
    last_reductions: Vec<Option<usize>>,
    /// For each number of elements, the region that last took the update of such a parameter.
    last_updates: HashMap<usize, usize>,
    /// For each composite with several results, the region that last took one.
    last_results: HashMap<Id, usize>,
}

impl Sweep<'_> {
    /// Puts `group` into a region. If it updates a parameter, `old_value` is what it replaces.
    fn add(&mut self, group: &Group, old_value: Option<Id>) {
        let region = match self.join(group, old_value) {
            Some(region) => region,
            None => self.open(group),
        };
        self.producers[group.root.index()] = Some(region);
        for operand in group.reads.keys() {
            let last_reader = &mut self.last_readers[operand.index()];
            *last_reader = Some(region).max(*last_reader);
            match group.formula {
                Formula::Rows { .. } => self.last_row_passes[operand.index()] = Some(region),
                Formula::Reduce => self.last_reductions[operand.index()] = Some(region),
                _ => {}
            }
        }
        if let Some(composite) = self.composite_of(group) {
            self.last_results.insert(composite, region);
        }
        if old_value.is_some() {
            self.last_updates.insert(self.graph[group.root].ty.elements(), region);
        }
    }

    /// Fuses `group` into an existing region if one can take it, and says which.
    fn join(&mut self, group: &Group, old_value: Option<Id>) -> Option<usize> {
        let last_producer = group.reads.keys().filter_map(|id| self.producers[id.index()]).max();
        // An update waits for the old value's readers, so that it can be written in place.
        let last_old_reader = old_value.and_then(|old| self.last_readers[old.index()]);
        let earliest = last_producer.max(last_old_reader);

        // Updates of equally large parameters can share one dispatch.
        let elements = self.graph[group.root].ty.elements();
        let similar_update = old_value
            .and_then(|_| self.last_updates.get(&elements).copied())
            .filter(|&region| Some(region) >= earliest);
        // Attention's statistics come up only in the backward pass, long after its output.
        let sibling = (self.composite_of(group).and_then(|id| self.last_results.get(&id).copied()))
            .filter(|&region| Some(region) >= earliest);
        let newest = self.regions.len().checked_sub(1);

        let uses = self.use_counts[group.root.index()];
        let host = self.host(group).filter(|&region| Some(region) >= earliest);
        for region in [host, earliest, sibling, similar_update, newest].into_iter().flatten() {
            let is_producer = last_producer == Some(region);
            if let Some(fused) = self.regions[region].fused(self.graph, group, uses, is_producer)
                && fused.size <= MAX_NODES
                && fused.buffers() <= self.max_buffers
            {
                self.regions[region] = fused;
                return Some(region);
            }
        }
        None
    }

    /// The composite that the root of `group` is one of several results of.
    fn composite_of(&self, group: &Group) -> Option<Id> {
        let root = &self.graph[group.root];
        matches!(root.op, Op::Result(..)).then(|| root.args[0])
    }

    /// The region that `group` would ride with, if that is its placement.
    fn host(&self, group: &Group) -> Option<usize> {
        let passes = match (group.placement, group.formula) {
            (Placement::Riding, Formula::Reduce) => &self.last_reductions,
            (Placement::Riding, _) => &self.last_row_passes,
            _ => return None,
        };
        group.reads.keys().filter_map(|id| passes[id.index()]).max()
    }

    /// Opens a region that holds only `group`, after all others.
    fn open(&mut self, group: &Group) -> usize {
        let uses = self.use_counts[group.root.index()];
        self.regions.push(Draft::new(self.graph, group, uses));
        self.regions.len() - 1
    }
}
