//! Rewriting a graph into a cheaper one that means the same.
//!
//! Transposed convolutions first take a form that does not store their
//! [windows](crate::windows). [`simplify`] makes the changes that always pay, in one sweep. The graph then goes into an
//! e-graph (`language`), the [`RULES`] add other forms of its values (`saturate`), and the cheapest
//! mix of forms comes out (`extract`). Last, dots that share an operand become one (`siblings`).
//! Each step takes time linear in the size of the graph.

mod cost;
mod extract;
mod language;
mod pattern;
mod rules;
mod saturate;
mod siblings;
mod simplify;
mod views;

pub use rules::{Fidelity, RULES, Rule};
pub use simplify::simplify;

use crate::windows::unstore_folds;
use gradloom_ir::{Graph, Numerics};

/// The result of [`rewrite`].
#[derive(Clone, Debug)]
pub struct Rewritten {
    /// The new graph. It has every input of the old one, in the same order.
    pub graph: Graph,
    /// Each rule that shaped it, with the number of nodes that it shaped.
    pub fired: Vec<(&'static str, usize)>,
}

/// Rewrites a valid graph, whose nodes have the posture `numerics` unless they state their own.
pub fn rewrite(graph: &Graph, numerics: Numerics) -> Rewritten {
    let unstored = unstore_folds(graph, numerics);
    let graph = simplify(unstored.as_ref().map_or(graph, |unstored| &unstored.graph), numerics);
    let mut forms = language::Forms::new(&graph, numerics);
    saturate::saturate(&mut forms);
    let mut rewritten =
        extract::extract(&forms, &graph).unwrap_or(Rewritten { graph, fired: Vec::new() });
    rewritten.fired.extend(unstored.into_iter().flat_map(|unstored| unstored.fired));
    if let Some((merged, count)) = siblings::merge(&rewritten.graph, numerics) {
        rewritten.graph = merged;
        rewritten.fired.push(("sibling-dots", count));
    }
    rewritten
}
