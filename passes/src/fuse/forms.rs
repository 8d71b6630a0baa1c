//! The e-graph of alternatives, and the graph that a choice among them gives.
//!
//! A class is named by its first form. The input's nodes come first, in their order. Rules match on
//! kernels, which a pattern over e-nodes cannot see. So egg keeps the classes and shares equal
//! terms between moves, but matches nothing here.

use super::fusion::Fusion;
use super::moves::Move;
use crate::partition::{Constraints, Placement};
use crate::rewrite::Posture;
use egg::{EGraph, Id, Language};
use gradloom_ir::{self as ir, Graph, Node, Numerics, Op, Output};
use smallvec::SmallVec;
use std::mem::{Discriminant, discriminant};

/// An e-node: an op, and where it is computed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Term {
    op: Op,
    posture: Posture,
    placement: Placement,
    /// Sets it apart from equal terms. Two copies of an op may be there to be fused differently.
    serial: Option<usize>,
    args: SmallVec<[Id; 3]>,
}

impl Language for Term {
    type Discriminant = Discriminant<Op>;

    fn discriminant(&self) -> Discriminant<Op> {
        discriminant(&self.op)
    }

    fn matches(&self, other: &Term) -> bool {
        (&self.op, self.posture, self.placement, self.serial, self.len())
            == (&other.op, other.posture, other.placement, other.serial, other.len())
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

/// Every form that the rules have proposed for each value, and the one that is chosen.
pub(super) struct Forms {
    egraph: EGraph<Term, ()>,
    /// For each form, the node that it was made from, which has its type and its context.
    nodes: Vec<Node>,
    /// For each class, its chosen form.
    chosen: Vec<Id>,
    outputs: Vec<Output>,
    numerics: Numerics,
}

/// A move, once its forms are in the e-graph.
pub(super) struct Change {
    /// Each class that it switches, with the new form.
    pub switches: Vec<(Id, Id)>,
    /// The other classes of its replacement, which those forms read.
    pub interior: Vec<Id>,
}

/// A graph with one form for each class that it needs.
#[derive(Default)]
pub(super) struct Extraction {
    pub graph: Graph,
    /// These two go by node.
    pub placements: Vec<Placement>,
    pub classes: Vec<Id>,
}

impl Forms {
    pub fn new(graph: &Graph, constraints: Constraints) -> Forms {
        let mut forms = Forms {
            egraph: EGraph::default(),
            nodes: Vec::new(),
            chosen: Vec::new(),
            outputs: graph.outputs.clone(),
            numerics: constraints.numerics,
        };
        for node in &graph.nodes {
            let args = node.args.iter().map(|arg| Id::from(arg.index())).collect();
            let term = forms.term(node, Placement::Greedy, args);
            forms.add_apart(term, node);
        }
        forms
    }

    /// The input. Call it before any form is added.
    pub fn greedy(&self) -> Extraction {
        self.in_order(&Vec::from_iter((0..self.nodes.len()).map(Id::from)), &self.chosen)
    }

    /// Adds the forms of a move that was proposed for `fusion`.
    pub fn add(&mut self, proposal: &Move, fusion: &Fusion) -> Change {
        let switched = Vec::from_iter(proposal.switched.iter().map(|&id| fusion.class(id)));
        let replacement = &proposal.replacement;
        let mut read = replacement.operands.iter().map(|&id| fusion.class(id));
        let mut change = Change { switches: Vec::new(), interior: Vec::new() };
        let mut classes: Vec<Id> = Vec::new();
        for (id, node) in replacement.graph.iter() {
            if let Op::Input(..) = node.op {
                classes.extend(read.next());
                continue;
            }
            let args = node.args.iter().map(|arg| classes[arg.index()]).collect();
            let term = self.term(node, replacement.placement(id), args);
            let is_root = |output: &Output| output.value == id;
            classes.push(match replacement.graph.outputs.iter().position(is_root) {
                Some(position) => {
                    // Set apart, it can merge no other class with this one. Nothing reads it yet, so
                    // egg keeps the class's name, and there is no congruence for a rebuild to find.
                    let form = self.add_apart(term, node);
                    self.egraph.union(switched[position], form);
                    change.switches.push((switched[position], form));
                    switched[position]
                }
                None => {
                    let class = self.add_shared(term, node, &switched);
                    change.interior.push(class);
                    class
                }
            });
        }
        change
    }

    /// Makes a change last.
    pub fn choose(&mut self, change: &Change) {
        change.switches.iter().for_each(|&(class, form)| self.chosen[usize::from(class)] = form);
    }

    /// The graph of `fusion` with `changes`.
    pub fn extract(&self, fusion: &Fusion, changes: &[Change]) -> Extraction {
        let mut chosen = self.chosen.clone();
        for &(class, form) in changes.iter().flat_map(|change| &change.switches) {
            chosen[usize::from(class)] = form;
        }
        self.in_order(&fusion.classes, &chosen)
    }

    fn term(&self, node: &Node, placement: Placement, args: SmallVec<[Id; 3]>) -> Term {
        let posture = node.numerics.unwrap_or(self.numerics).into();
        Term { op: node.op.clone(), posture, placement, serial: None, args }
    }

    /// Adds a term as a class of its own.
    fn add_apart(&mut self, term: Term, node: &Node) -> Id {
        self.add_new(Term { serial: Some(self.nodes.len()), ..term }, node)
    }

    /// Adds a term, unless another move has: two products can then share a packed operand.
    ///
    /// A class with another form, now or once those of `switched` change, is not shared. That form
    /// could lead back to the class that is being replaced.
    fn add_shared(&mut self, term: Term, node: &Node, switched: &[Id]) -> Id {
        match self.egraph.lookup(term.clone()) {
            None => self.add_new(term, node),
            Some(class)
                if self.chosen[usize::from(class)] == class && !switched.contains(&class) =>
            {
                class
            }
            Some(_) => self.add_apart(term, node),
        }
    }

    fn add_new(&mut self, term: Term, node: &Node) -> Id {
        let form = self.egraph.add(term);
        debug_assert_eq!(usize::from(form), self.nodes.len(), "each form gets the next id");
        self.nodes.push(node.clone());
        self.chosen.push(form);
        form
    }

    /// The graph of the `chosen` forms. The classes of `order` keep it, and each other one comes
    /// just before the first that needs it. So a parameter is still read before its update.
    fn in_order(&self, order: &[Id], chosen: &[Id]) -> Extraction {
        let term = |class: Id| self.egraph.id_to_node(chosen[usize::from(class)]);
        let leaves = order.iter().copied().filter(|&class| term(class).op.is_stored());
        let results = self.outputs.iter().map(|output| Id::from(output.value.index()));
        let mut is_live = vec![false; self.nodes.len()];
        let mut pending = Vec::from_iter(leaves.chain(results));
        while let Some(class) = pending.pop() {
            if !std::mem::replace(&mut is_live[usize::from(class)], true) {
                pending.extend(&term(class).args);
            }
        }

        let mut extraction = Extraction::default();
        // For each class that has had its turn, its node. A dead one has none.
        let mut placed: Vec<Option<Option<ir::Id>>> = vec![None; self.nodes.len()];
        pending.extend(order.iter().rev());
        while let Some(&class) = pending.last() {
            let at = usize::from(class);
            let Term { args, placement, .. } = term(class);
            if let Some(&arg) = args.iter().find(|&&arg| placed[usize::from(arg)].is_none()) {
                assert!(pending.len() <= 2 * self.nodes.len(), "a rule has made a cycle");
                pending.push(arg);
                continue;
            }
            pending.pop();
            if placed[at].is_some() {
                continue;
            }
            placed[at] = Some(is_live[at].then(|| ir::Id::new(extraction.classes.len())));
            if is_live[at] {
                let args = args.iter().filter_map(|&arg| placed[usize::from(arg)]?).collect();
                let node = self.nodes[usize::from(chosen[at])].clone();
                extraction.graph.nodes.push(Node { args, ..node });
                extraction.placements.push(*placement);
                extraction.classes.push(class);
            }
        }
        let output = |output: &Output| Output {
            port: output.port.clone(),
            value: placed[output.value.index()].flatten().expect("an output is live"),
        };
        extraction.graph.outputs = self.outputs.iter().map(output).collect();
        extraction
    }
}
