//! Turning assertions and watches into ordinary ops and outputs, which every backend can compute.
//!
//! A watch becomes an output. The assertions fold into a status of a few numbers, and each
//! update keeps its parameter's old value unless the status is clear. So a run that fails changes
//! no parameter, and nobody has to wait for its status to make sure of that.
//!
//! The assertions and all that they depend on come first in the new graph. The status is then
//! ready before the updates, which can still be the epilogues of the kernels that make gradients.

mod bodies;
mod gate;
mod status;

pub use status::{Assertion, first_failure};

use crate::sweep::without_dead_nodes;
use gate::Gates;
use gradloom_ir::{Builder, Error, Expr, Graph, Id, Node, Op, Port};
use status::Status;
use std::collections::HashMap;

/// The result of [`lower_effects`].
#[derive(Clone, Debug)]
pub struct WithoutEffects {
    /// Its outputs are those of the old graph, then the watches, then the status.
    pub graph: Graph,
    /// The assertions that the status refers to, by number.
    pub assertions: Vec<Assertion>,
}

/// Replaces the ops with effects in a valid graph.
pub fn lower_effects(graph: &Graph) -> Result<WithoutEffects, Error> {
    if !graph.nodes.iter().any(|node| node.op.has_effect()) {
        return Ok(WithoutEffects { graph: graph.clone(), assertions: Vec::new() });
    }
    let builder = Builder::default();
    let mut copies = Copies {
        builder: &builder,
        values: vec![None; graph.nodes.len()],
        results: HashMap::new(),
    };
    let is_early = needed_by_assertions(graph);

    let mut status = Status::default();
    for (id, node) in graph.iter().filter(|(id, _)| is_early[id.index()]) {
        let args = copies.operands(node);
        if let Op::Assert(message) = &node.op {
            builder.within(node.context(), || status.add(message, args[0], args[1]));
        }
        copies.add(id, node, &args, &mut status);
    }

    let mut gates = Gates::new(graph, &is_early, status.is_clear());
    for (id, node) in graph.iter() {
        builder.within(node.context(), || {
            if !is_early[id.index()] {
                let args = gates.operands(id, copies.operands(node));
                copies.add(id, node, &args, &mut status);
            }
            gates.guard_updates(id, &mut copies);
        });
    }

    for output in &graph.outputs {
        let value = gates.guarded(&output.port).unwrap_or_else(|| copies.of(output.value));
        builder.output(output.port.clone(), value);
    }
    let watches = graph.iter().filter_map(|(id, node)| match &node.op {
        Op::Watch(name) => Some((id, name)),
        _ => None,
    });
    for (number, (id, name)) in watches.enumerate() {
        builder.output(Port::Watch(number, name.clone()), copies.of(id));
    }
    let assertions = status.finish();

    let whole = builder.finish()?;
    let graph = without_dead_nodes(&whole);
    Ok(WithoutEffects { graph, assertions })
}

/// For each node, whether it is an input, a parameter, an assertion or something that one needs.
fn needed_by_assertions(graph: &Graph) -> Vec<bool> {
    let is_root = |node: &Node| match &node.op {
        Op::Control(control) => control.has_effect(),
        op => matches!(op, Op::Input(..) | Op::Parameter(..) | Op::Assert(_)),
    };
    let mut is_needed = Vec::from_iter(graph.nodes.iter().map(is_root));
    for (id, node) in graph.iter().rev() {
        if is_needed[id.index()] {
            node.args.iter().for_each(|arg| is_needed[arg.index()] = true);
        }
    }
    is_needed
}

/// What each node of the old graph has become in the new one.
struct Copies<'b> {
    builder: &'b Builder,
    values: Vec<Option<Expr<'b>>>,
    /// The results of each loop and branch.
    results: HashMap<Id, Vec<Expr<'b>>>,
}

impl<'b> Copies<'b> {
    fn of(&self, id: Id) -> Expr<'b> {
        self.values[id.index()].expect("a node is copied before its readers")
    }

    fn operands(&self, node: &Node) -> Vec<Expr<'b>> {
        node.args.iter().map(|&arg| self.of(arg)).collect()
    }

    /// Copies a node onto `args`, without any effect that it has. Those of bodies go to `status`.
    fn add(&mut self, id: Id, node: &Node, args: &[Expr<'b>], status: &mut Status<'b>) {
        let builder = self.builder;
        let copy = builder.within(node.context(), || match &node.op {
            Op::Control(control) => {
                self.results.insert(id, bodies::lower(builder, control, args, status));
                // Only results read it, and they are known.
                builder.fill(0.0, &node.ty)
            }
            &Op::Result(index, _) if self.results.contains_key(&node.args[0]) => {
                self.results[&node.args[0]][index]
            }
            op if op.has_effect() => args[0],
            op => builder.add(op.clone(), args),
        });
        self.replace(id, copy);
    }

    fn replace(&mut self, id: Id, value: Expr<'b>) {
        self.values[id.index()] = Some(value);
    }
}
