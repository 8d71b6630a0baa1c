//! Closure conversion: making a body of nodes that were built among all the others.

use crate::autodiff::placeholder;
use gradloom_ir::{Body, Builder, Expr, Graph, Id, Node, Op, Output, Type};
use std::collections::{BTreeSet, HashMap, HashSet};

/// The nodes that a builder gets from now on, which are to become a body.
pub struct Scope<'b> {
    builder: &'b Builder,
    start: Id,
}

/// The nodes of a closed scope. They go by the ids that they had in the builder.
pub struct Recorded<'b> {
    pub(super) builder: &'b Builder,
    inputs: Vec<(Id, Node)>,
    nodes: Vec<(Id, Node)>,
    /// The results, and then each watched value.
    outputs: Vec<Id>,
    /// The values from outside that it reads.
    pub(super) captured: BTreeSet<Id>,
    pub(super) watches: Vec<Node>,
}

/// Whether a node is no part of a block that begins at `start`. Leaves belong to the whole graph,
/// wherever they are first used, and a result belongs with its loop.
pub(crate) fn is_outside(graph: &Graph, start: Id, id: Id) -> bool {
    let node = &graph[id];
    let owner = if let Op::Result(..) = node.op { node.args[0] } else { id };
    owner < start || node.op.is_stored()
}

impl<'b> Scope<'b> {
    /// Begins a body.
    pub fn open(builder: &'b Builder) -> Scope<'b> {
        Scope { builder, start: builder.next_id() }
    }

    /// A placeholder like each of `values`.
    pub fn like(&self, values: &[Expr<'b>]) -> Vec<Expr<'b>> {
        values.iter().map(|value| placeholder(self.builder, value.ty())).collect()
    }

    /// A placeholder for a slice of each of `sequences`.
    pub fn slices(&self, sequences: &[Expr<'b>]) -> Vec<Expr<'b>> {
        sequences.iter().map(|sequence| placeholder(self.builder, sequence.ty().row())).collect()
    }

    /// `results`, the scope's effects and what they need, as far back as `inputs` and the values
    /// from outside.
    pub(crate) fn needed(&self, inputs: &[Expr<'b>], results: &[Expr<'b>]) -> BTreeSet<Id> {
        let inputs: HashSet<Id> = inputs.iter().map(|input| input.id).collect();
        let effects = self.builder.effects_from(self.start);
        let graph = self.builder.graph();
        let mut pending = Vec::from_iter(results.iter().chain(&effects).map(|root| root.id));
        let mut needed = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if needed.insert(id) && !inputs.contains(&id) && !is_outside(&graph, self.start, id) {
                pending.extend(&graph[id].args);
            }
        }
        needed
    }

    /// Ends the body, which computes `results` from `inputs`. Any node of the scope can be an
    /// input.
    ///
    /// The scope's nodes become placeholders in the builder. So their effects happen only in the
    /// body, and a use of one from outside is found when the graph is finished.
    pub fn close(self, inputs: &[Expr<'b>], results: &[Expr<'b>]) -> Recorded<'b> {
        let Scope { builder, start } = self;
        let mut needed = self.needed(inputs, results);
        needed.retain(|&id| inputs.iter().all(|input| input.id != id));
        let (captured, inner): (BTreeSet<Id>, BTreeSet<Id>) =
            needed.into_iter().partition(|&id| is_outside(&builder.graph(), start, id));
        let with_node = |id: Id| (id, builder.expr(id).node());
        let inputs = inputs.iter().map(|input| with_node(input.id)).collect();
        let nodes = Vec::from_iter(inner.into_iter().map(with_node));

        let watches = nodes.iter().map(|(_, node)| node.clone());
        let watches = Vec::from_iter(watches.filter(|node| matches!(node.op, Op::Watch(_))));
        let watched = watches.iter().map(|watch| watch.args[0]);
        let outputs = results.iter().map(|result| result.id).chain(watched).collect();

        let all = (start.index()..builder.next_id().index()).map(Id::new);
        let own = Vec::from_iter(all.filter(|&id| !is_outside(&builder.graph(), start, id)));
        for id in own {
            builder.overwrite(id, Op::Input("".into(), builder.expr(id).ty()), &[]);
        }
        Recorded { builder, inputs, nodes, outputs, captured, watches }
    }
}

impl<'b> Recorded<'b> {
    /// The body, and the values that it takes after its own inputs.
    pub(crate) fn into_function(self) -> Result<(Body, Vec<Expr<'b>>), String> {
        let shared = super::build::captured(&[&self]);
        Ok((super::build::unwatched(&self, &shared)?, shared))
    }

    /// The type of each output.
    pub(super) fn output_types(&self) -> Vec<Type> {
        self.outputs.iter().map(|&id| self.builder.expr(id).ty()).collect()
    }

    /// The body, which takes `shared` after its own inputs. They include all that it captures.
    pub(super) fn body(&self, shared: &[Expr<'_>]) -> Result<Body, String> {
        let mut graph = Graph::default();
        let mut renamed: HashMap<Id, Id> = HashMap::new();
        let shared = Vec::from_iter(shared.iter().map(|value| (value.id, value.node())));
        for (position, (id, node)) in self.inputs.iter().chain(&shared).enumerate() {
            let op = Op::Input(position.to_string().into(), node.ty.clone());
            renamed.insert(*id, Id::new(position));
            graph.nodes.push(Node { op, args: Default::default(), numerics: None, ..node.clone() });
        }
        for (id, node) in &self.nodes {
            if let Op::Watch(_) = node.op {
                renamed.insert(*id, renamed[&node.args[0]]);
                continue;
            }
            let args = node.args.iter().map(|arg| renamed[arg]).collect();
            renamed.insert(*id, Id::new(graph.nodes.len()));
            graph.nodes.push(Node { args, ..node.clone() });
        }
        let output = |(position, id)| Output::at(position, renamed[id]);
        graph.outputs = self.outputs.iter().enumerate().map(output).collect();
        Body::new(graph)
    }
}
