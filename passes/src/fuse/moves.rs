//! A move: other forms for a few values, which are chosen together or not at all.

use super::fusion::{Fusion, hash_structure};
use crate::partition::Placement;
use crate::sweep::behind_views;
use gradloom_ir::{Builder, Expr, Graph, Id, Op, Port};
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

/// What a rule proposes for one [`Fusion`], in terms of its nodes and regions.
pub(super) struct Move {
    pub rule: &'static str,
    /// The new forms. Its inputs stand for `operands`, and its outputs replace `switched`.
    pub replacement: Graph,
    pub operands: Vec<Id>,
    pub switched: Vec<Id>,
    /// The placements that were stated for nodes of the replacement. The others are greedy.
    placements: IndexMap<Id, Placement>,
    /// The regions that compute or read what it switches.
    pub changed: Vec<usize>,
    /// Those, and the regions that make its operands, which may have to hand work over.
    pub footprint: Vec<usize>,
    /// Equal for the same move on the same kernels, as in each layer of a model.
    pub kind: u64,
}

impl Move {
    /// The placement of a node of the replacement.
    pub fn placement(&self, id: Id) -> Placement {
        self.placements.get(&id).copied().unwrap_or_default()
    }
}

/// A move under construction.
pub(super) struct Edit<'f> {
    pub fusion: &'f Fusion,
    builder: Builder,
    /// The nodes that it reads, each with the input that stands for it.
    operands: RefCell<IndexMap<Id, Id>>,
    /// The nodes that it switches, each with its replacement.
    switched: RefCell<IndexMap<Id, Id>>,
    placements: RefCell<IndexMap<Id, Placement>>,
}

impl Edit<'_> {
    /// An existing value.
    pub fn value(&self, id: Id) -> Expr<'_> {
        let input =
            || self.builder.add(Op::Input("".into(), self.fusion.graph[id].ty.clone()), &[]);
        self.builder.expr(*self.operands.borrow_mut().entry(id).or_insert_with(|| input().id))
    }

    /// The operands of an existing node.
    pub fn args(&self, id: Id) -> Vec<Expr<'_>> {
        self.fusion.graph[id].args.iter().map(|&arg| self.value(arg)).collect()
    }

    /// A node that stands in for `original`, with its context and its placement.
    pub fn like<'e>(&'e self, original: Id, op: Op, args: &[Expr<'e>]) -> Expr<'e> {
        let context = self.fusion.graph[original].context();
        let new = self.builder.within(context, || self.builder.add(op, args));
        self.place(new, self.fusion.placements[original.index()])
    }

    pub fn place<'e>(&self, value: Expr<'e>, placement: Placement) -> Expr<'e> {
        self.placements.borrow_mut().insert(value.id, placement);
        value
    }

    /// Makes `new`, which must be a new node that nothing else here reads, the form of `old`.
    pub fn switch(&self, old: Id, new: Expr<'_>) {
        self.switched.borrow_mut().entry(old).or_insert(new.id);
    }

    /// Switches a node to itself with another placement.
    pub fn switch_placement(&self, id: Id, placement: Placement) {
        let copy = self.like(id, self.fusion.graph[id].op.clone(), &self.args(id));
        self.switch(id, self.place(copy, placement));
    }
}

/// Collects the moves of one rule.
pub(super) struct Proposals<'f> {
    pub fusion: &'f Fusion,
    pub rule: &'static str,
    pub moves: Vec<Move>,
}

impl Proposals<'_> {
    /// Adds the move that `build` makes, in the context of the node `site`. There is none if it
    /// declines, switches nothing, or passes a limit of the IR such as the one on rank.
    pub fn add(&mut self, site: Id, build: impl FnOnce(&Edit<'_>) -> Option<()>) {
        let fusion = self.fusion;
        let (builder, operands, switched, placements) = Default::default();
        let edit = Edit { fusion, builder, operands, switched, placements };
        let is_built = edit.builder.within(fusion.graph[site].context(), || build(&edit)).is_some();
        let switched = edit.switched.into_inner();
        for &new in switched.values() {
            edit.builder.output(Port::Result("".into()), edit.builder.expr(new));
        }
        let Ok(replacement) = edit.builder.finish() else { return };
        if !is_built || switched.is_empty() {
            return;
        }
        let operands = Vec::from_iter(edit.operands.into_inner().into_keys());
        let switched = Vec::from_iter(switched.into_keys());
        let placements = edit.placements.into_inner();

        let around = |&id: &Id| fusion.homes(id).iter().chain(fusion.readers(id)).copied();
        let mut footprint = IndexSet::<usize>::from_iter(switched.iter().flat_map(around));
        let changed = Vec::from_iter(footprint.iter().copied());
        let sources = operands.iter().map(|&id| behind_views(&fusion.graph, id));
        footprint.extend(sources.filter_map(|id| fusion.homes(id).first().copied()));

        let mut hasher = DefaultHasher::new();
        hash_structure(&replacement, &mut hasher);
        placements.iter().for_each(|placed| placed.hash(&mut hasher));
        footprint.iter().for_each(|&region| fusion.signatures[region].hash(&mut hasher));
        for id in switched.iter().chain(&operands) {
            let home = fusion.homes(*id).iter().find(|region| footprint.contains(*region));
            home.map(|&at| fusion.regions[at].members.binary_search(id)).hash(&mut hasher);
        }
        self.moves.push(Move {
            rule: self.rule,
            replacement,
            operands,
            switched,
            placements,
            changed,
            footprint: footprint.into_iter().collect(),
            kind: hasher.finish(),
        });
    }
}
