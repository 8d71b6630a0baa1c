//! The operators, each written in the tensor language, which gives it its derivatives.

mod attention;
mod contrib;
mod creation;
mod elementwise;
mod indexing;
mod integer;
mod losses;
mod norms;
mod packed;
mod quantised;
mod random;
mod recurrent;
mod reductions;
mod regions;
mod resize;
mod sampling;
mod selections;
mod shapes;
mod signal;
mod signatures;
mod slicing;
mod stateful;
mod suppression;
mod table;
mod windows;

use super::node::{Node, Outcome};
use super::proto;
use crate::trace::require;
use crate::{DType, Value};
use std::collections::BTreeSet;

pub use contrib::check_blocks;
pub use slicing::parts;

/// The last opset whose changes the table follows.
const LATEST: i64 = 29;

/// An operator, and the first opset in which it has the meaning that `build` gives it.
struct Operator {
    name: &'static str,
    since: i64,
    /// How many of its inputs `build` takes by name.
    required: usize,
    build: for<'t> fn(&Node<'_, 't>) -> Outcome<Vec<Value<'t>>>,
}

/// The operators of the node's domain, and their signatures.
fn tables(node: &proto::Node) -> (&'static [Operator], &'static [signatures::Signature]) {
    match &*node.domain {
        domain if proto::is_standard(domain) => (table::OPERATORS, signatures::SIGNATURES),
        contrib::DOMAIN => (contrib::OPERATORS, contrib::SIGNATURES),
        _ => (&[], &[]),
    }
}

fn find(node: &proto::Node) -> Option<&'static Operator> {
    tables(node).0.iter().find(|operator| operator.name == node.op_type)
}

pub fn is_supported(node: &proto::Node) -> bool {
    find(node).is_some()
}

/// Refuses a graph that has operators without a meaning here, and names them all.
pub fn check(graph: &proto::Graph, opset: Option<i64>) -> Outcome<()> {
    let mut missing = BTreeSet::new();
    let mut graphs = vec![graph];
    while let Some(graph) = graphs.pop() {
        for node in &graph.node {
            graphs.extend(node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()));
            missing.extend(match (find(node), opset) {
                (None, _) if proto::is_standard(&node.domain) => Some(node.op_type.clone()),
                (None, _) => Some(format!("{}.{}", node.domain, node.op_type)),
                (Some(Operator { name, since, .. }), Some(opset)) if opset < *since => {
                    Some(format!("{name} before opset {since}"))
                }
                _ => None,
            });
        }
    }
    require!(
        missing.is_empty(),
        "these operators are not supported: {}",
        Vec::from_iter(missing).join(", ")
    );
    let opset = opset.ok_or("it is not a whole ONNX model: it names no opset")?;
    require!(opset <= LATEST, "opset {opset} is not supported; the latest is {LATEST}");
    Ok(())
}

/// Refuses a node with an input or an attribute that its operator does not have.
pub fn check_signature(node: &proto::Node) -> Outcome<()> {
    signatures::check(tables(node).1, find(node).ok_or("it is not supported")?, node)
}

/// The outputs of a node.
pub fn apply<'t>(node: &Node<'_, 't>) -> Outcome<Vec<Value<'t>>> {
    if let Some(packed) = node.network.steps[node.position].packed {
        return Ok(vec![packed::apply(node, packed)?]);
    }
    check_signature(node.proto)?;
    (find(node.proto).expect("it has a signature").build)(node)
}

/// `x` in a float dtype that holds it and its sums.
fn real(x: Value<'_>) -> Value<'_> {
    x.cast(if x.dtype().is_float() { x.dtype().accumulator() } else { DType::F64 })
}

/// A vector laid along `axis` of a tensor like `x`.
fn along<'t>(vector: Value<'t>, x: Value<'t>, axis: isize) -> Value<'t> {
    vector.reshape(
        (0..x.rank() as isize)
            .map(|own| if own == axis { x.dim(axis) } else { 1 })
            .collect::<Vec<_>>(),
    )
}

/// Each position along `axis`, as i32 in a tensor that broadcasts to `x`.
fn positions(x: Value<'_>, axis: isize) -> Value<'_> {
    along(x.tracer().arange(x.dim(axis)), x, axis)
}

/// The axes of `x` from `first` on.
fn axes_from(x: Value<'_>, first: isize) -> Vec<isize> {
    (first..x.rank() as isize).collect()
}

/// `x` times `factor`, which an integer tensor takes only if it is whole.
fn scaled(x: Value<'_>, factor: f64) -> Value<'_> {
    if factor == 1.0 { x } else { x * factor }
}
