//! The operators, each written in the tensor language, which gives it its derivatives.

mod attention;
mod creation;
mod elementwise;
mod indexing;
mod losses;
mod norms;
mod quantised;
mod recurrent;
mod reductions;
mod resize;
mod selections;
mod shapes;
mod signatures;
mod slicing;
mod suppression;
mod table;
mod windows;

use super::node::{Node, Outcome};
use super::proto;
use crate::trace::require;
use crate::{DType, Value};
use std::collections::BTreeSet;
use table::OPERATORS;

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

fn find(node: &proto::Node) -> Option<&'static Operator> {
    OPERATORS
        .iter()
        .find(|operator| operator.name == node.op_type)
        .filter(|_| proto::is_standard(&node.domain))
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

/// The outputs of a node.
pub fn apply<'t>(node: &Node<'_, 't>) -> Outcome<Vec<Value<'t>>> {
    let operator = find(node.proto).ok_or("it is not supported")?;
    signatures::check(operator, node.proto)?;
    (operator.build)(node)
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
