//! Reading gathered matrices where they lie. A product computes such a gather as it loads its
//! operand, since a copy would cost more than the product that reads it.

use crate::rewrite::rebuilt;
use gradloom_ir::{Composite, Elementwise, Graph, Id, Node, Op};

/// Whether `id` is a gather of whole matrices, or a cast of one, that is an operand of `product`.
pub(crate) fn reads_in_place(graph: &Graph, product: &Node, id: Id) -> bool {
    (0..2)
        .any(|side| gathered_matrices(graph, product, side).is_some_and(|path| path.contains(&id)))
}

/// The graph in which each such product has a gather to itself, as fusing it requires, and how many
/// products those are, unless there are none.
pub(in crate::rewrite) fn separate_gathers(graph: &Graph) -> Option<(Graph, usize)> {
    let paths = |node: &Node| [0, 1].map(|side| gathered_matrices(graph, node, side));
    let has_any = |node: &Node| paths(node).iter().any(Option::is_some);
    if !graph.nodes.iter().any(has_any) {
        return None;
    }
    rebuilt(graph, |id, values| {
        let node = Some(&graph[id]).filter(|node| has_any(node))?;
        let operands =
            |id: Id| Vec::from_iter(graph[id].args.iter().map(|arg| values[arg.index()]));
        let mut args = operands(id);
        let builder = args[0].builder;
        for (arg, path) in args.iter_mut().zip(paths(node)) {
            if let Some([gather, views @ ..]) = path.as_deref() {
                let own = builder.add(graph[*gather].op.clone(), &operands(*gather));
                *arg = views.iter().fold(own, |value, &view| value.apply(graph[view].op.clone()));
            }
        }
        Some(builder.add(node.op.clone(), &args))
    })
}

/// If one operand of a product is a gather of whole matrices: the gather, and then each view or
/// cast from it to the operand.
pub(super) fn gathered_matrices(graph: &Graph, product: &Node, side: usize) -> Option<Vec<Id>> {
    let (Op::Dot(dot) | Op::Composite(Composite::Dense(dot, _))) = &product.op else { return None };
    let mut path = vec![product.args[side]];
    while matches!(
        graph[path[0]].op,
        Op::Reshape(_) | Op::Transpose(_) | Op::Map(Elementwise::Cast(_))
    ) {
        path.insert(0, graph[path[0]].args[0]);
    }
    let gather = &graph[path[0]];
    let Op::Gather(axis) = gather.op else { return None };
    let picks = gather.ty.shape[axis];
    let is_by_slices = graph[gather.args[1]].ty.elements() == picks;
    // A slice that is no longer than one sum is a vector, such as a row of an embedding.
    let [.., depth] = dot.sizes(&graph[product.args[0]].ty, &graph[product.args[1]].ty);
    (is_by_slices && depth > 1 && gather.ty.elements() > picks * depth).then_some(path)
}
