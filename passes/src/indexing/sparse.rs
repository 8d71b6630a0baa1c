//! A step of gradient descent on a table touches only the rows that were read.
//!
//! ```text
//! table - rate * scatter_add(zeros, ids, gradients)
//!     becomes  scatter_add(table, ids, -(rate * gradients))
//! ```
//!
//! A scatter into a parameter works in place, and a failed assertion drops its updates. The rate
//! now multiplies each term and not their sum, so this is an envelope rule.

use super::ScatteredSum;
use crate::rewrite::Fidelity;
use crate::sweep::{replaced, use_counts};
use gradloom_ir::{
    Binary, Builder, Elementwise, Error, Expr, Graph, Id, Numerics, Op, Port, Reduction, Unary,
};
use std::collections::HashMap;

/// The graph with such updates as scatters.
pub fn sparse_updates(graph: Graph, numerics: Numerics) -> Result<Graph, Error> {
    let search = Search { graph: &graph, numerics, uses: use_counts(&graph) };
    let steps = graph.outputs.iter().filter_map(|output| {
        let Port::Update(name) = &output.port else { return None };
        Some((output.value, search.step(name, output.value)?))
    });
    let steps: HashMap<Id, Step> = steps.collect();
    if steps.is_empty() {
        return Ok(graph);
    }
    replaced(&graph, |builder, id, copies| Some(steps.get(&id)?.build(builder, copies)))
}

/// A table, plus or minus some numbers times a sum of scatters.
struct Step {
    table: Id,
    is_subtracted: bool,
    /// Each is one number, as a fill or a broadcast.
    factors: Vec<Id>,
    /// One for each lookup. All are along one axis.
    scatters: Vec<ScatteredSum>,
}

struct Search<'g> {
    graph: &'g Graph,
    numerics: Numerics,
    /// For each node, how many nodes and outputs read it.
    uses: Vec<usize>,
}

impl Search<'_> {
    /// The new value of a parameter as a step, if it is one and has fewer updates than elements.
    fn step(&self, parameter: &str, new: Id) -> Option<Step> {
        let graph = self.graph;
        let is_table =
            |id: Id| matches!(&graph[id].op, Op::Parameter(name, _) if **name == *parameter);
        let (table, mut change, mut is_subtracted) = match self.binary(new)? {
            (Binary::Sub, [table, change]) if is_table(table) => (table, change, true),
            (Binary::Add, [table, change] | [change, table]) if is_table(table) => {
                (table, change, false)
            }
            _ => return None,
        };

        let mut factors = Vec::new();
        while self.is_free(change) {
            change = match self.binary(change) {
                Some((Binary::Mul, [factor, rest] | [rest, factor])) if self.is_number(factor) => {
                    factors.push(factor);
                    rest
                }
                _ if graph[change].op == Op::Map(Elementwise::Unary(Unary::Neg)) => {
                    is_subtracted = !is_subtracted;
                    graph[change].args[0]
                }
                _ => break,
            };
        }

        let scatters = self.scatters(change)?;
        let axis = scatters[0].axis;
        let across = |scatter: &ScatteredSum| graph[scatter.indices].ty.with_length(axis, 0);
        let can_join = |own: &ScatteredSum| own.axis == axis && across(own) == across(&scatters[0]);
        let count: usize = scatters.iter().map(|own| graph[own.indices].ty.shape[axis]).sum();
        let is_sparse = scatters.iter().all(can_join) && count < graph[table].ty.shape[axis];
        is_sparse.then_some(Step { table, is_subtracted, factors, scatters })
    }

    /// The terms of a sum, if all are scatters into zeros.
    fn scatters(&self, sum: Id) -> Option<Vec<ScatteredSum>> {
        let mut scatters = Vec::new();
        let mut pending = vec![sum];
        while let Some(id) = pending.pop() {
            match self.binary(id) {
                _ if !self.is_free(id) => return None,
                Some((Binary::Add, [first, second])) => pending.extend([second, first]),
                _ => scatters.push(ScatteredSum::of(self.graph, id)?),
            }
        }
        Some(scatters)
    }

    /// A node's binary op and its operands, if its posture admits the rule.
    fn binary(&self, id: Id) -> Option<(Binary, [Id; 2])> {
        match (&self.graph[id].op, &self.graph[id].args[..]) {
            (&Op::Map(Elementwise::Binary(op)), &[a, b]) if self.admits(id) => Some((op, [a, b])),
            _ => None,
        }
    }

    fn admits(&self, id: Id) -> bool {
        let node = &self.graph[id];
        node.numerics.unwrap_or(self.numerics).admits(Fidelity::Envelope.error(node.ty.dtype))
    }

    /// Whether the rule may do away with a node.
    fn is_free(&self, id: Id) -> bool {
        self.uses[id.index()] == 1 && self.admits(id)
    }

    fn is_number(&self, id: Id) -> bool {
        let node = &self.graph[id];
        match node.op {
            Op::Fill(..) => true,
            Op::Broadcast(_) => self.graph[node.args[0]].ty.elements() == 1,
            _ => false,
        }
    }
}

impl Step {
    fn build<'b>(&self, builder: &'b Builder, copies: &[Expr<'b>]) -> Expr<'b> {
        let axis = self.scatters[0].axis;
        let joined = |operand: fn(&ScatteredSum) -> Id| {
            let parts =
                Vec::from_iter(self.scatters.iter().map(|own| copies[operand(own).index()]));
            if let [only] = parts[..] { only } else { builder.add(Op::Concat(axis), &parts) }
        };
        let number = |factor: Expr<'b>| match factor.op() {
            Op::Fill(value, _) => builder.add(Op::Fill(value, Default::default()), &[]),
            _ => factor.args()[0],
        };
        let factors = self.factors.iter().rev().map(|factor| number(copies[factor.index()]));
        let updates = factors.fold(joined(|own| own.updates), |updates, factor| factor * updates);
        let updates = if self.is_subtracted { -updates } else { updates };
        let table = copies[self.table.index()];
        table.scatter(axis, Some(Reduction::Sum), joined(|own| own.indices), updates)
    }
}
