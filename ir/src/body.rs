//! The graphs that nodes hold: the bodies of loops and branches, the rules of custom
//! derivatives, and the definitions of users' ops.

use crate::graph::MAX_NODES;
use crate::infer::require;
use crate::{Composite, Graph, Id, Op, Output, Port, Type};
use std::ops::Deref;
use std::sync::Arc;

/// How deeply loops and branches may nest, which bounds the recursion of every pass.
const MAX_DEPTH: usize = 32;

/// A closed graph, whose inputs and outputs go by position. Its nodes that state no posture have
/// that of the node which holds it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Body(Arc<Measured>);

/// A graph, and what would otherwise take a walk through all the bodies within it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Measured {
    graph: Graph,
    has_effect: bool,
    depth: usize,
    size: usize,
}

impl Deref for Body {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.0.graph
    }
}

impl Body {
    /// `graph` as a body, if it is closed and within the limits.
    pub fn new(graph: Graph) -> Result<Body, String> {
        let mut depth = 1;
        let mut size = graph.nodes.len();
        for node in &graph.nodes {
            match &node.op {
                Op::Parameter(..) => {
                    return Err("a body or a rule reads a parameter; pass it as an operand".into());
                }
                Op::Control(control) => {
                    for body in control.bodies() {
                        depth = depth.max(1 + body.0.depth);
                        size = size.saturating_add(body.0.size);
                    }
                }
                _ => {}
            }
        }
        require!(depth <= MAX_DEPTH, "loops and branches nest more than the limit of {MAX_DEPTH}");
        require!(size <= MAX_NODES, "a body has more than the limit of {MAX_NODES} nodes");
        require!(
            graph.outputs.iter().all(|output| matches!(output.port, Port::Result(_))),
            "a body or a rule updates a parameter; make the value a result"
        );
        let has_effect = graph.nodes.iter().any(|node| node.op.has_effect());
        Ok(Body(Arc::new(Measured { graph, has_effect, depth, size })))
    }

    /// Whether it holds a loop or a branch of its own.
    pub fn is_nested(&self) -> bool {
        self.0.depth > 1
    }

    /// The same body, which also gives these nodes.
    pub fn with_outputs(&self, values: &[Id]) -> Body {
        let mut graph = self.0.graph.clone();
        graph.outputs.extend(values.iter().map(|&value| Output::at(0, value)));
        for (position, output) in graph.outputs.iter_mut().enumerate() {
            *output = Output::at(position, output.value);
        }
        Body(Arc::new(Measured { graph, ..*self.0 }))
    }

    /// Whether it holds an assertion or a watch.
    pub(crate) fn has_effect(&self) -> bool {
        self.0.has_effect
    }

    pub(crate) fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|output| &self[output.value].ty)
    }
}

impl Op {
    /// The graphs that the op holds.
    pub fn bodies(&self) -> &[Body] {
        match self {
            Op::Control(control) => control.bodies(),
            Op::Custom(_, rule) | Op::Pullback(rule) => std::slice::from_ref(rule),
            Op::Composite(Composite::Defined(op)) => std::slice::from_ref(&op.definition),
            _ => &[],
        }
    }
}
