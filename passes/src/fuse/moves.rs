//! A move: other forms for a few values, which are chosen together or not at all.

use super::fusion::{Fusion, hash_structure};
use super::rules::Margin;
use crate::partition::Placement;
use gradloom_ir::{Builder, Expr, Graph, Id, Op, Port};
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

/// What a rule proposes for one [`Fusion`], in terms of its nodes and regions.
pub(super) struct Move {
    pub rule: &'static str,
    pub margin: Margin,
    /// The nodes that get other forms.
    pub switched: Vec<Id>,
    pub replacement: Replacement,
    /// The regions that compute or read what it switches.
    pub changed: Vec<usize>,
    /// Those, and the regions that make its operands, which may have to hand work over.
    pub footprint: Vec<usize>,
    /// Equal for the same move on the same kernels, as in each layer of a model.
    pub kind: u64,
}

/// The new forms of a move.
pub(super) struct Replacement {
    /// Its inputs stand for `operands`, and its outputs for the nodes that the move switches.
    pub graph: Graph,
    pub operands: Vec<Id>,
    /// The placements that were stated for nodes of `graph`. The others are greedy.
    placements: IndexMap<Id, Placement>,
}

impl Replacement {
    pub fn placement(&self, id: Id) -> Placement {
        self.placements.get(&id).copied().unwrap_or_default()
    }
}

impl Move {
    fn new(switched: Vec<Id>, replacement: Replacement, among: &Proposals<'_>) -> Move {
        let &Proposals { fusion: of, rule, margin, .. } = among;
        let changed = regions_around(&switched, of);
        let footprint = &changed | &makers(&replacement.operands, of);
        let kind = kind(&switched, &replacement, &footprint, of);
        Move {
            rule,
            margin,
            switched,
            replacement,
            changed: changed.into_iter().collect(),
            footprint: footprint.into_iter().collect(),
            kind,
        }
    }
}

/// The regions that compute or read any of `nodes`.
fn regions_around(nodes: &[Id], fusion: &Fusion) -> IndexSet<usize> {
    let around = |&id: &Id| fusion.homes(id).iter().chain(fusion.readers(id));
    nodes.iter().flat_map(around).copied().collect()
}

/// The regions that compute what lies behind the views of `operands`.
fn makers(operands: &[Id], fusion: &Fusion) -> IndexSet<usize> {
    let sources = operands.iter().map(|&id| fusion.graph.behind_views(id));
    sources.filter_map(|id| fusion.homes(id).first()).copied().collect()
}

/// A hash of what a move builds, of the kernels around it, and of where in those it applies.
fn kind(
    switched: &[Id],
    replacement: &Replacement,
    footprint: &IndexSet<usize>,
    fusion: &Fusion,
) -> u64 {
    let mut hasher = DefaultHasher::new();
    hash_structure(&replacement.graph, &mut hasher);
    replacement.placements.as_slice().hash(&mut hasher);
    for &region in footprint {
        fusion.signatures[region].hash(&mut hasher);
    }
    for id in switched.iter().chain(&replacement.operands) {
        let home = fusion.homes(*id).iter().find(|&region| footprint.contains(region));
        let position = home.map(|&region| fusion.regions[region].members.binary_search(id));
        position.hash(&mut hasher);
    }
    hasher.finish()
}

/// A move under construction.
///
/// Its values borrow it, as they would a [`Builder`], so it changes through shared references.
pub(super) struct Edit<'f> {
    pub fusion: &'f Fusion,
    builder: Builder,
    links: RefCell<Links>,
}

/// How the nodes of a replacement relate to the graph.
#[derive(Default)]
struct Links {
    /// The nodes that it reads, each with the input that stands for it.
    operands: IndexMap<Id, Id>,
    /// The nodes that it switches, each with its replacement.
    switched: IndexMap<Id, Id>,
    placements: IndexMap<Id, Placement>,
}

impl<'f> Edit<'f> {
    fn new(fusion: &'f Fusion) -> Edit<'f> {
        Edit { fusion, builder: Builder::default(), links: RefCell::default() }
    }

    /// An existing value.
    pub fn value(&self, id: Id) -> Expr<'_> {
        let new_input = || {
            let ty = self.fusion.graph[id].ty.clone();
            self.builder.add(Op::Input("".into(), ty), &[]).id
        };
        let input = *self.links.borrow_mut().operands.entry(id).or_insert_with(new_input);
        self.builder.expr(input)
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

    /// States where a new value is computed.
    pub fn place<'e>(&self, value: Expr<'e>, placement: Placement) -> Expr<'e> {
        self.links.borrow_mut().placements.insert(value.id, placement);
        value
    }

    /// Makes `new`, which must be a new node that nothing else here reads, the form of `old`.
    pub fn switch(&self, old: Id, new: Expr<'_>) {
        self.links.borrow_mut().switched.entry(old).or_insert(new.id);
    }

    /// Switches a node to itself with another placement.
    pub fn switch_placement(&self, id: Id, placement: Placement) {
        let copy = self.like(id, self.fusion.graph[id].op.clone(), &self.args(id));
        self.switch(id, self.place(copy, placement));
    }

    /// The move, unless it switches nothing or passes a limit of the IR, such as the one on rank.
    fn finish(self, among: &Proposals<'_>) -> Option<Move> {
        let Edit { builder, links, .. } = self;
        let Links { operands, switched, placements } = links.into_inner();
        if switched.is_empty() {
            return None;
        }
        for &new in switched.values() {
            builder.output(Port::Result("".into()), builder.expr(new));
        }
        let replacement = Replacement {
            graph: builder.finish().ok()?,
            operands: operands.into_keys().collect(),
            placements,
        };
        Some(Move::new(switched.into_keys().collect(), replacement, among))
    }
}

/// Collects the moves of one rule.
pub(super) struct Proposals<'f> {
    pub fusion: &'f Fusion,
    pub rule: &'static str,
    pub margin: Margin,
    pub moves: Vec<Move>,
}

impl Proposals<'_> {
    /// Adds the move that `build` makes in the context of the node `site`, unless it declines.
    pub fn add(&mut self, site: Id, build: impl FnOnce(&Edit<'_>) -> Option<()>) {
        let edit = Edit::new(self.fusion);
        let context = self.fusion.graph[site].context();
        if edit.builder.within(context, || build(&edit)).is_some() {
            let finished = edit.finish(self);
            self.moves.extend(finished);
        }
    }
}
