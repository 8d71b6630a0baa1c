//! Whether the steps of a scan are alike, and the body that they then share.

use gradloom_ir::{Builder, Expr, Graph, Id, Node, Op};

/// One call of a scan's closure, whose nodes are the last of the graph.
pub struct Step {
    /// Its first node.
    pub start: Id,
    /// What a loop would give it anew in each step.
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
}

/// The nodes that some steps in a row have in common.
pub struct Template {
    nodes: Vec<Node>,
    /// Each operand of each node in order, and then each output.
    sources: Vec<Source>,
}

/// Where a value comes from in all those steps.
enum Source {
    /// From the node at this position.
    Node(usize),
    /// From outside. One step may not tell from where, as a start can be captured too.
    Outside { inputs: Vec<usize>, captured: Option<Id> },
}

impl Template {
    pub fn of(graph: &Graph, step: &Step) -> Template {
        let nodes = step.live_nodes(graph);
        let source = |id: Id| match nodes.binary_search(&id) {
            Ok(position) => Source::Node(position),
            Err(_) => Source::Outside {
                inputs: (0..step.inputs.len()).filter(|&at| step.inputs[at] == id).collect(),
                captured: Some(id),
            },
        };
        let sources = step.reads(graph, &nodes).map(source).collect();
        Template { nodes: nodes.iter().map(|&id| graph[id].clone()).collect(), sources }
    }

    /// Whether `step` is like the others. If not, the template is of no more use.
    pub fn admits(&mut self, graph: &Graph, step: &Step) -> bool {
        let nodes = step.live_nodes(graph);
        let is_same = |(own, &id): (&Node, &Id)| {
            let node = &graph[id];
            (&own.op, own.args.len(), own.numerics) == (&node.op, node.args.len(), node.numerics)
                && own.origin == node.origin
        };
        let fits = |(source, id): (&mut Source, Id)| match source {
            Source::Node(position) => nodes[*position] == id,
            Source::Outside { inputs, captured } => {
                inputs.retain(|&at| step.inputs[at] == id);
                *captured = captured.filter(|&own| own == id);
                captured.is_some() || !inputs.is_empty()
            }
        };
        self.nodes.len() == nodes.len()
            && self.nodes.iter().zip(&nodes).all(is_same)
            && self.sources.iter_mut().zip(step.reads(graph, &nodes)).all(fits)
    }

    /// Builds a step on `inputs`, and gives its outputs.
    pub fn replay<'b>(&self, builder: &'b Builder, inputs: &[Expr<'b>]) -> Vec<Expr<'b>> {
        let value = |source: &Source, copies: &[Expr<'b>]| match source {
            &Source::Node(position) => copies[position],
            &Source::Outside { captured: Some(id), .. } => builder.expr(id),
            Source::Outside { inputs: own, .. } => inputs[own[0]],
        };
        let mut sources = self.sources.iter();
        let mut copies = Vec::new();
        for node in &self.nodes {
            let own = sources.by_ref().take(node.args.len());
            let args = Vec::from_iter(own.map(|source| value(source, &copies)));
            copies.push(builder.within(node.context(), || builder.add(node.op.clone(), &args)));
        }
        sources.map(|source| value(source, &copies)).collect()
    }
}

impl Step {
    /// Its own nodes that its outputs and assertions need, in order.
    fn live_nodes(&self, graph: &Graph) -> Vec<Id> {
        let start = self.start.index();
        let mut is_live = vec![false; graph.nodes.len() - start];
        let mark = |is_live: &mut [bool], ids: &[Id]| {
            let own = ids.iter().filter_map(|id| id.index().checked_sub(start));
            own.for_each(|at| is_live[at] = true);
        };
        mark(&mut is_live, &self.outputs);
        let mut live = Vec::new();
        for (at, node) in graph.nodes[start..].iter().enumerate().rev() {
            let counts = match &node.op {
                // A leaf belongs to the whole graph, and what is watched is among the outputs.
                Op::Input(..) | Op::Parameter(..) | Op::Watch(_) => false,
                op => is_live[at] || op.has_effect(),
            };
            if counts {
                mark(&mut is_live, &node.args);
                live.push(Id::new(start + at));
            }
        }
        live.reverse();
        live
    }

    fn reads<'a>(&'a self, graph: &'a Graph, nodes: &'a [Id]) -> impl Iterator<Item = Id> + 'a {
        nodes.iter().flat_map(|&id| &graph[id].args).chain(&self.outputs).copied()
    }
}
