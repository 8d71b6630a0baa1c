//! The products in which a line's later terms may be far greater than its first.
//!
//! A kernel on matrix units guesses each line's scale from its first terms, and starts again if that
//! was wrong. For these products it is cheaper to measure the scales beforehand.

use crate::sweep::behind_reshapes;
use gradloom_ir::{Binary, Composite, Elementwise, Formula, Graph, Id, Node, Op, Reduction, Unary};

pub(super) struct Outliers<'g> {
    graph: &'g Graph,
    /// For each node, whether it is a softmax, or follows from one element by element, as a
    /// cross-entropy's gradient does.
    probabilities: Vec<bool>,
}

impl<'g> Outliers<'g> {
    pub fn of(graph: &'g Graph) -> Outliers<'g> {
        let mut probabilities: Vec<bool> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let follows = (node.op.is_view() || matches!(node.op, Op::Map(_)))
                && node.args.iter().any(|arg| probabilities[arg.index()]);
            probabilities.push(follows || is_softmax(graph, node));
        }
        Outliers { graph, probabilities }
    }

    /// Whether a node is such a product.
    pub fn reach(&self, id: Id) -> bool {
        let node = &self.graph[id];
        let mut factors = node.args.iter().take(2);
        Formula::of(self.graph, node).is_product()
            && (factors.any(|factor| self.probabilities[factor.index()])
                || sums_over_attention_gradients(self.graph, node))
    }
}

/// Whether a node is a softmax, or the exponentials in one that is spelled out.
fn is_softmax(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Composite(Composite::Softmax(_) | Composite::LogSoftmax(_)) => true,
        Op::Map(Elementwise::Unary(Unary::Exp)) => {
            let shifted = &graph[node.args[0]];
            shifted.op == Op::Map(Elementwise::Binary(Binary::Sub))
                && matches!(
                    graph[graph.behind_views(shifted.args[1])].op,
                    Op::Reduce(Reduction::Max, _)
                )
        }
        _ => false,
    }
}

/// Whether a dot sums over attention's gradients one after another, as the input's gradient of a
/// joint projection does. A query that sees one key has only rounding errors for its gradient.
fn sums_over_attention_gradients(graph: &Graph, node: &Node) -> bool {
    let Op::Dot(contraction) = &node.op else { return false };
    let is_gradient = |&part: &Id| {
        let owner = graph.owner(&graph[graph.behind_views(part)]);
        matches!(owner.op, Op::Composite(Composite::AttentionGradients(_)))
    };
    node.args.iter().zip([&contraction.lhs, &contraction.rhs]).any(|(&factor, labels)| {
        let joined = &graph[behind_reshapes(graph, factor)];
        let sums_last_axis = labels.last().is_some_and(|&label| label >= contraction.rank);
        sums_last_axis
            && matches!(joined.op, Op::Concat(axis) if axis + 1 == joined.ty.rank())
            && joined.args.iter().any(is_gradient)
    })
}
