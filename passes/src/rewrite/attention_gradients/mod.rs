//! Recognising spelled-out attention together with its gradients.
//!
//! A graph is differentiated before its posture is known, so attention that a model spells out has
//! the gradients of its dots and its softmax, which Exact must keep. They read the weights, so the
//! [rules](super::RULES) would gain nothing by recognising the forward pass alone. This sweep
//! replaces all the readers at once by the parts that [`gradloom_ir::AttentionPart`] lists:
//!
//! ```text
//! P  = softmax(mask(scale * Q Kᵀ + bias))          O  = P V
//! dP = dO Vᵀ                                       dV = Pᵀ dO
//! dS = scale * mask(P * (dP + sum(P * -dP)))       dQ = dS K      dK = dSᵀ Q
//! ```
//!
//! If anything else reads one of the matrices on the left, as a bias's gradient or a second
//! derivative does, they are stored anyway, and all stays as it is.

mod fused;
mod products;
mod spelled;

use super::simplify;
use crate::sweep::replaced;
use fused::Parts;
use gradloom_ir::{Composite, Graph, Id, Numerics, Op, Type};
use spelled::{Matcher, Spelled};
use std::collections::HashMap;

/// The name of the sweep in plans.
pub const NAME: &str = "attention-gradients";

/// The graph with fused attention and gradients, and the number of attentions that are new. There is
/// none if nothing changes.
///
/// `pays` says whether to fuse attention of these queries, keys and values under a posture.
pub fn fuse(
    graph: &Graph,
    numerics: Numerics,
    pays: impl Fn([&Type; 3], Numerics) -> bool,
) -> Option<(Graph, usize)> {
    graph.nodes.iter().find(|node| matches!(node.op, Op::Composite(Composite::Softmax(_))))?;
    let graph = simplify(graph, numerics);
    let mut matcher = Matcher::new(&graph, numerics);
    let found: Vec<Spelled> = graph.iter().filter_map(|(id, _)| matcher.find(id, &pays)).collect();
    if found.is_empty() {
        return None;
    }

    let mut owners: HashMap<Id, usize> = HashMap::new();
    for (number, spelled) in found.iter().enumerate() {
        owners.extend(spelled.results.iter().map(|result| (result.id, number)));
    }
    let mut parts = vec![Parts::default(); found.len()];
    let fused = replaced(&graph, |_, id, values| {
        let &number = owners.get(&id)?;
        parts[number].replacement(&found[number], id, values)
    });
    // A new form may have too many axes, and the old one then serves.
    Some((fused.ok()?, found.len()))
}
