//! Nodes with several results.
//!
//! Such a node has no value. An [`Op::Result`] takes each of its results, and nothing else reads it.
//!
//! ```text
//! %6 = delta_rule %0 %1 %2 %3 %4 %5 : results
//! %7 = result %6 index=0 : f32[9, 16]
//! %8 = result %6 index=1 : f32[16, 16]
//! ```
//!
//! A loop or a branch computes all its results together. A composite defines each of its own from
//! its operands alone, so a pass may differentiate, decompose or place one without the others. It
//! looks through the result to its [owner](Graph::owner) for the op and the operands.

use crate::infer::require;
use crate::{Builder, Composite, Expr, Graph, Node, Op, Type};

impl Op {
    /// Whether the op has several results in place of a value.
    pub fn has_results(&self) -> bool {
        match self {
            Op::Composite(op) => op.result_names().len() > 1,
            op => matches!(op, Op::Control(_)),
        }
    }

    /// The position of the result that the op takes, or zero if it has a value of its own.
    pub fn result_index(&self) -> usize {
        if let Op::Result(index, _) = *self { index } else { 0 }
    }
}

impl Graph {
    /// The composite's node if `node` takes one of its results, and otherwise `node` itself.
    pub fn owner<'g>(&'g self, node: &'g Node) -> &'g Node {
        match (&node.op, &node.args[..]) {
            (Op::Result(..), &[arg]) if matches!(self[arg].op, Op::Composite(_)) => &self[arg],
            _ => node,
        }
    }

    /// The composite that gives `node` its value, and which of its results that is.
    pub fn as_composite<'g>(&'g self, node: &'g Node) -> Option<(&'g Composite, usize)> {
        let Op::Composite(op) = &self.owner(node).op else { return None };
        (!node.op.has_results()).then(|| (op, node.op.result_index()))
    }

    /// What reports call the work of `node`. Each result of a composite has a name of its own.
    pub fn name_of(&self, node: &Node) -> &'static str {
        self.as_composite(node).map_or(node.op.name(), |(op, index)| op.result_names()[index])
    }

    /// Checks that `node` reads a node with several results just if it takes one of them.
    pub(crate) fn check_results(&self, node: &Node) -> Result<(), String> {
        for &arg in &node.args {
            let has_results = self[arg].op.has_results();
            let Op::Result(index, ty) = &node.op else {
                require!(!has_results, "{arg} has several results; name one with `result`");
                continue;
            };
            require!(has_results, "{arg} has a value, and no results");
            require!(
                self.result_type(&self[arg], *index).as_ref() == Some(ty),
                "{arg} has no result {index} of {ty}"
            );
        }
        Ok(())
    }

    fn result_type(&self, node: &Node, index: usize) -> Option<Type> {
        match &node.op {
            Op::Control(control) => control.result(index),
            Op::Composite(op) if index < op.result_names().len() => {
                op.infer(index, &self.operand_types(node)).ok()
            }
            _ => None,
        }
    }
}

impl Builder {
    /// Appends a composite, and gives its result at `index`.
    pub fn composite<'b>(&'b self, op: Composite, index: usize, args: &[Expr<'b>]) -> Expr<'b> {
        self.add(Op::Composite(op), args).result(index)
    }
}

impl<'b> Expr<'b> {
    /// The node's result at `index`. A node with a value is its own only result.
    pub fn result(self, index: usize) -> Expr<'b> {
        let node = self.node();
        if !node.op.has_results() {
            return self;
        }
        let ty = self.builder.graph().result_type(&node, index);
        self.apply(Op::Result(index, ty.expect("the op has such a result")))
    }

    /// See [`Graph::owner`].
    pub fn owner(self) -> Expr<'b> {
        let graph = self.builder.graph();
        let node = &graph[self.id];
        if std::ptr::eq(graph.owner(node), node) { self } else { self.builder.expr(node.args[0]) }
    }
}
