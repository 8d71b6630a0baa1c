//! Rewriting a graph into a cheaper one that means the same.
//!
//! Transposed convolutions first take a form that does not store their [windows](crate::windows).
//! [`simplify`] makes the changes that always pay, in one sweep. The `SWEEPS` mend forms whose
//! cost is out of all proportion. The graph then goes into an e-graph
//! (`language`), the [`RULES`] add other forms of its values (`saturate`), and the cheapest mix of
//! forms comes out (`extract`). Each step takes time linear in the size of the graph.

pub mod attention_gradients;
mod cost;
pub(crate) mod experts;
mod extract;
mod language;
mod padded_sums;
mod pattern;
mod rules;
mod saturate;
mod simplify;
pub(crate) mod stacked_sums;
mod views;

pub(crate) use language::Posture;
pub use rules::{Fidelity, ROUNDED_ERROR, RULES, Rule};
pub use simplify::simplify;

use crate::sweep::replaced;
use crate::windows::{separate_pools, unstore_folds};
use gradloom_ir::{Expr, Graph, Id, Numerics};

/// A pass over a whole graph. It gives the new graph and the number of changes, if it makes any.
type Sweep = fn(&Graph, Numerics) -> Option<(Graph, usize)>;

/// The sweeps that come before the rules, each with its name in plans.
const SWEEPS: [(&str, Sweep); 4] = [
    ("padded-sums", padded_sums::split),
    ("stacked-sums", stacked_sums::stack),
    ("grouped-experts", experts::group),
    ("separated-pools", separate_pools),
];

/// The result of [`rewrite`].
#[derive(Clone, Debug)]
pub struct Rewritten {
    /// The new graph. It has every input of the old one, in the same order.
    pub graph: Graph,
    /// Each rule that shaped it, with the number of nodes that it shaped.
    pub fired: Vec<(&'static str, usize)>,
}

/// What a graph of primitives costs under a posture, in any one unit.
pub type Price<'p> = &'p dyn Fn(&Graph, Numerics) -> u64;

/// [`rewrite_priced`] for no particular device. A flop is its only cost.
pub fn rewrite(graph: &Graph, numerics: Numerics) -> Rewritten {
    rewrite_priced(graph, numerics, &|graph, _| graph.total_flops() as u64)
}

/// Rewrites a valid graph, whose nodes have the posture `numerics` unless they state their own.
pub fn rewrite_priced(graph: &Graph, numerics: Numerics, price: Price<'_>) -> Rewritten {
    let unstored = unstore_folds(graph, numerics, price);
    let mut graph = simplify(unstored.as_ref().map_or(graph, |unstored| &unstored.graph), numerics);
    let mut swept = Vec::new();
    for (name, sweep) in SWEEPS {
        if let Some((changed, count)) = sweep(&graph, numerics) {
            graph = simplify(&changed, numerics);
            swept.push((name, count));
        }
    }
    let mut forms = language::Forms::new(&graph, numerics);
    saturate::saturate(&mut forms);
    let mut rewritten =
        extract::extract(&forms, &graph).unwrap_or(Rewritten { graph, fired: Vec::new() });
    rewritten.fired.extend(unstored.into_iter().flat_map(|unstored| unstored.fired));
    rewritten.fired.extend(swept);
    if let Some((separated, count)) = experts::separate_gathers(&rewritten.graph) {
        rewritten.graph = separated;
        rewritten.fired.push(("matrices-in-place", count));
    }
    rewritten
}

/// The graph with each node replaced by what `replace` builds, if anything, from the new values of
/// the earlier nodes. With it comes the number of replacements, unless there are none.
fn rebuilt(
    graph: &Graph,
    replace: impl for<'b> Fn(Id, &[Expr<'b>]) -> Option<Expr<'b>>,
) -> Option<(Graph, usize)> {
    let mut count = 0;
    let new = replaced(graph, |_, id, values| replace(id, values).inspect(|_| count += 1));
    // A new form may have too many axes, and the old one then serves.
    new.ok().filter(|_| count > 0).map(|new| (new, count))
}
