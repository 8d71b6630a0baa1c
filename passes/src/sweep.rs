//! What the passes that replace a few nodes in one sweep have in common.

use gradloom_ir::{Builder, Error, Expr, Graph, Id, Op};

/// The graph with some nodes replaced, and without what only those needed. Inputs stay.
///
/// `replace` gets a node, and the copies of all nodes before it. It builds in the node's context.
pub(crate) fn replaced(
    graph: &Graph,
    mut replace: impl for<'b> FnMut(&'b Builder, Id, &[Expr<'b>]) -> Option<Expr<'b>>,
) -> Result<Graph, Error> {
    let builder = Builder::default();
    let mut copies: Vec<Expr<'_>> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        let copy = builder.within(node.context(), || {
            replace(&builder, id, &copies).unwrap_or_else(|| {
                let args = Vec::from_iter(node.args.iter().map(|arg| copies[arg.index()]));
                builder.add(node.op.clone(), &args)
            })
        });
        if let Some(error) = builder.error() {
            return Err(error);
        }
        copies.push(copy);
    }
    for output in &graph.outputs {
        builder.output(output.port.clone(), copies[output.value.index()]);
    }
    Ok(without_dead_nodes(&builder.finish()?))
}

/// The graph without the nodes that nothing needs, but with all its inputs other than placeholders.
pub(crate) fn without_dead_nodes(graph: &Graph) -> Graph {
    graph.prune(|id| matches!(&graph[id].op, Op::Input(name, _) if !name.is_empty()))
}

/// For each node, how many operands and outputs name it.
pub(crate) fn use_counts(graph: &Graph) -> Vec<usize> {
    let mut counts = vec![0; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| &node.args);
    for id in operands.chain(graph.outputs.iter().map(|output| &output.value)) {
        counts[id.index()] += 1;
    }
    counts
}

/// The first node from `id` down that is no reshape.
pub(crate) fn behind_reshapes(graph: &Graph, mut id: Id) -> Id {
    while let Op::Reshape(_) = graph[id].op {
        id = graph[id].args[0];
    }
    id
}
