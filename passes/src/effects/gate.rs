//! Making each update leave its parameter as it was, unless the status is clear.

use super::Copies;
use crate::sweep::behind_reshapes;
use gradloom_ir::{Expr, Graph, Id, Op, Port};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// The updates of a graph, and how each comes to depend on the status.
pub(super) struct Gates<'g, 'b> {
    graph: &'g Graph,
    /// One bool, unless the graph has no assertion.
    is_clear: Option<Expr<'b>>,
    parameters: HashMap<&'g Arc<str>, Id>,
    /// The scatters into a parameter that give its next value. They drop their updates, since a
    /// choice between old and new would touch every element, where the scatter touches a few.
    scatters: HashSet<Id>,
    /// For each other new value, the parameters that choose between it and their old one.
    choices: HashMap<Id, Vec<&'g Arc<str>>>,
    guarded: HashMap<&'g Arc<str>, Expr<'b>>,
}

impl<'g, 'b> Gates<'g, 'b> {
    /// `is_early` marks the nodes that are computed before the status.
    pub fn new(graph: &'g Graph, is_early: &[bool], is_clear: Option<Expr<'b>>) -> Gates<'g, 'b> {
        let parameters: HashMap<_, _> =
            graph.parameters().map(|(id, name, _)| (name, id)).collect();
        let mut scatters = HashSet::new();
        let mut choices = HashMap::<Id, Vec<_>>::new();
        for output in &graph.outputs {
            let Port::Update(name) = &output.port else { continue };
            let new = behind_reshapes(graph, output.value);
            let is_scatter_into_it = matches!(graph[new].op, Op::Scatter(..))
                && parameters.get(name) == Some(&behind_reshapes(graph, graph[new].args[0]));
            if is_scatter_into_it && !is_early[new.index()] {
                scatters.insert(new);
            } else {
                choices.entry(output.value).or_default().push(name);
            }
        }
        let is_clear = is_clear.map(|is_clear| is_clear.reshape(&[]));
        Gates { graph, is_clear, parameters, scatters, choices, guarded: HashMap::new() }
    }

    /// The operands for the copy of a node, given the copies of its own.
    pub fn operands(&self, id: Id, mut args: Vec<Expr<'b>>) -> Vec<Expr<'b>> {
        if let Some(is_clear) = self.is_clear.filter(|_| self.scatters.contains(&id))
            && let Op::Scatter(axis, _) = self.graph[id].op
        {
            let past_the_end = args[1].like(args[0].shape()[axis] as f64);
            args[1] = is_clear.select(args[1], past_the_end);
        }
        args
    }

    /// Adds the choice for each parameter whose next value is the node that has just been copied.
    pub fn guard_updates(&mut self, id: Id, copies: &mut Copies<'b>) {
        let Some(is_clear) = self.is_clear else { return };
        for name in self.choices.remove(&id).unwrap_or_default() {
            let new = copies.of(id);
            let old = match self.parameters.get(name) {
                Some(&old) => copies.of(old),
                None => new.builder.add(Op::Parameter(name.clone(), new.ty()), &[]),
            };
            let chosen = is_clear.select(new, old);
            self.guarded.insert(name, chosen);
            // With one reader the new value fuses into the choice. The rest of a failed run does
            // not matter.
            if matches!(self.graph[id].op, Op::Map(_)) {
                copies.replace(id, chosen);
            }
        }
    }

    /// The choice that goes to a port, if there is one.
    pub fn guarded(&self, port: &Port) -> Option<Expr<'b>> {
        let Port::Update(name) = port else { return None };
        self.guarded.get(name).copied()
    }
}
