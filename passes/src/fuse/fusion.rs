//! One choice of forms, with its kernels and their prices.

use super::CostModel;
use super::forms::{Change, Extraction};
use crate::partition::{Constraints, Placement, REGIONS_A_TASK, Region, partition};
use crate::rewrite::Posture;
use gradloom_ir::{Graph, Id, Op, total_bytes};
use indexmap::IndexMap;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::hash::{DefaultHasher, Hash, Hasher};

/// The elements of one vector load.
const VECTOR: usize = 4;

/// A hash of all that a kernel's price depends on. Two that collide would share a price, and
/// nothing more.
pub(super) type Signature = u64;

/// A graph, cut into regions. A region is named by its position.
pub(super) struct Fusion {
    pub graph: Graph,
    pub constraints: Constraints,
    /// These two go by node.
    pub placements: Vec<Placement>,
    pub classes: Vec<egg::Id>,
    /// These three go by region.
    pub regions: Vec<Region>,
    pub signatures: Vec<Signature>,
    pub prices: Vec<u64>,
    /// For each class, its node.
    nodes: Vec<Option<Id>>,
    /// For each node, the regions that compute it, and those that read it from memory.
    homes: Vec<SmallVec<[usize; 2]>>,
    readers: Vec<SmallVec<[usize; 2]>>,
}

impl Fusion {
    /// It has no prices until it has been through [`Prices::assign`].
    pub fn new(extraction: Extraction, constraints: Constraints) -> Fusion {
        let Extraction { graph, placements, classes } = extraction;
        let regions = partition(&graph, &placements, constraints);
        let signatures = regions.par_iter().with_min_len(REGIONS_A_TASK).map(signature).collect();

        let mut nodes = vec![None; classes.iter().max().map_or(0, |&last| usize::from(last) + 1)];
        for (at, &class) in classes.iter().enumerate() {
            nodes[usize::from(class)] = Some(Id::new(at));
        }
        let mut homes = vec![SmallVec::new(); graph.nodes.len()];
        let mut readers = homes.clone();
        for (at, region) in regions.iter().enumerate() {
            region.members.iter().for_each(|id| homes[id.index()].push(at));
            region.inputs.iter().for_each(|id| readers[id.index()].push(at));
        }
        Fusion {
            graph,
            constraints,
            placements,
            classes,
            regions,
            signatures,
            prices: Vec::new(),
            nodes,
            homes,
            readers,
        }
    }

    /// The time of a run.
    pub fn nanoseconds(&self) -> u64 {
        self.prices.iter().sum()
    }

    pub fn class(&self, id: Id) -> egg::Id {
        self.classes[id.index()]
    }

    /// The regions that compute a node. A view has one for each reader, and a leaf has none.
    pub fn homes(&self, id: Id) -> &[usize] {
        &self.homes[id.index()]
    }

    /// The same for a class, which has none if it is not needed.
    pub fn homes_of_class(&self, class: egg::Id) -> &[usize] {
        self.node(class).map_or(&[], |id| self.homes(id))
    }

    fn node(&self, class: egg::Id) -> Option<Id> {
        *self.nodes.get(usize::from(class))?
    }

    /// What a region stores, and the ops that it alone computes.
    pub fn work(&self, region: usize) -> impl Iterator<Item = Id> {
        let Region { members, outputs, .. } = &self.regions[region];
        members.iter().filter(|&&id| self.is_work(id)).chain(outputs).copied()
    }

    /// Whether a node is an op that one region computes, unlike views and fills, which many share.
    fn is_work(&self, id: Id) -> bool {
        let node = &self.graph[id];
        self.homes(id).len() == 1 && !node.args.is_empty() && !node.op.is_view()
    }

    /// The regions that compute the ops of a change which has been made.
    pub fn homes_of_change<'a>(&'a self, change: &'a Change) -> impl Iterator<Item = usize> + 'a {
        let switched = change.switches.iter().filter_map(|&(class, _)| self.node(class));
        let switched = switched.filter(|&id| !self.graph[id].op.is_view());
        let added = change.interior.iter().filter_map(|&class| self.node(class));
        switched.chain(added.filter(|&id| self.is_work(id))).flat_map(|id| self.homes(id)).copied()
    }

    /// The regions that read a node from memory.
    pub fn readers(&self, id: Id) -> &[usize] {
        &self.readers[id.index()]
    }

    /// The regions that are part of every run, each with its position.
    pub fn running(&self) -> impl Iterator<Item = (usize, &Region)> {
        self.regions.iter().enumerate().filter(|(_, region)| !region.is_prepared)
    }

    /// The bytes that a region prepares and that each run reads.
    pub fn kept_by(&self, region: usize) -> usize {
        let Region { outputs, is_prepared, .. } = &self.regions[region];
        let is_kept = |&&id: &&Id| {
            *is_prepared && self.readers(id).iter().any(|&at| !self.regions[at].is_prepared)
        };
        total_bytes(outputs.iter().filter(is_kept).map(|&id| self.graph[id].ty.bytes()))
    }

    /// The same for all regions.
    pub fn kept_bytes(&self) -> usize {
        total_bytes((0..self.regions.len()).map(|region| self.kept_by(region)))
    }
}

fn signature(region: &Region) -> Signature {
    let mut hasher = DefaultHasher::new();
    (Posture::from(region.numerics), region.has_outliers, region.is_prepared).hash(&mut hasher);
    hash_structure(&region.graph, &mut hasher);
    hasher.finish()
}

/// Hashes what a graph computes. Where a slice starts matters only for the alignment of its loads,
/// so the steps of a loop are alike.
pub(super) fn hash_structure(graph: &Graph, hasher: &mut impl Hasher) {
    for node in &graph.nodes {
        match &node.op {
            Op::Slice(spans) => {
                spans.iter().for_each(|span| (span.length, span.step).hash(hasher));
                spans.last().map(|span| span.start % VECTOR).hash(hasher);
            }
            op => op.hash(hasher),
        }
        node.args.hash(hasher);
    }
    graph.outputs.iter().for_each(|output| output.value.hash(hasher));
}

/// A cost model that is asked once about each distinct region.
pub(super) struct Prices<'m> {
    model: CostModel<'m>,
    known: FxHashMap<Signature, u64>,
}

impl<'m> Prices<'m> {
    pub fn new(model: CostModel<'m>) -> Prices<'m> {
        Prices { model, known: FxHashMap::default() }
    }

    /// Gives each region of `fusions` its price.
    pub fn assign(&mut self, fusions: &mut [Fusion]) {
        let all = fusions.iter().flat_map(|own| own.signatures.iter().copied().zip(&own.regions));
        let new: IndexMap<Signature, &Region> =
            all.filter(|(signature, _)| !self.known.contains_key(signature)).collect();
        let prices = (self.model)(&Vec::from_iter(new.values().copied()));
        self.known.extend(new.into_keys().zip(prices));
        for fusion in fusions {
            fusion.prices = fusion.signatures.iter().map(|own| self.known[own]).collect();
        }
    }

    /// The kernels of `extraction`, with their prices.
    pub fn of(&mut self, extraction: Extraction, constraints: Constraints) -> Fusion {
        let mut fusion = Fusion::new(extraction, constraints);
        self.assign(std::slice::from_mut(&mut fusion));
        fusion
    }
}
