//! Building and reshaping loops and branches.
//!
//! A body is built in the graph that will hold its node, within a [`Scope`], so it may read any
//! earlier value. Closing the scope makes those values shared operands. Every transform of a loop
//! is then "open a scope, inline the old body, transform it as usual, and close the scope".
//!
//! [`streamline`] prepares the loops of a graph for planning.

mod build;
mod dependence;
mod fixed_point;
mod hoist;
mod join;
mod partial_sums;
mod prune;
mod rotate;
mod scope;
mod sink;
mod strips;
mod whiles;

pub use build::{SHORTEST_LOOP, Steps, cond, scan, while_loop};
pub(crate) use build::{like, looped};
pub(crate) use dependence::Dependence;
pub use fixed_point::{Convergence, fixed_point};
pub use hoist::streamed_bytes;
pub use prune::without_dead_results;
pub(crate) use scope::is_outside;
pub use scope::{Recorded, Scope};
pub use strips::TakesStrip;
pub use whiles::{idling, without_bounds};

use crate::sweep::without_dead_nodes;
use gradloom_ir::{Body, Builder, Control, Error, Expr, Graph, Id, Node, Numerics, Op};
use std::collections::HashMap;

/// Work that leaves a loop is stored for every step. It may take so many times the bytes that a
/// step reads from sequences and writes to stacks already. An LSTM's gates take four.
const GROWTH: usize = 8;

/// The graph with less work in its loops, no bounds on them, and no custom derivatives.
///
/// Its effects must have been lowered. With a `gpu`, a step's kernels count for more than its copies.
pub fn streamline(
    graph: &Graph,
    numerics: Numerics,
    gpu: Option<TakesStrip<'_>>,
) -> Result<Graph, Error> {
    let graph = without_dead_results(&without_rules(graph)?)?;
    let graph = with_controls_replaced(&graph, numerics, &hoist::hoisted)?;
    let graph = with_controls_replaced(&graph, numerics, &partial_sums::in_partial_sums)?;
    let graph = with_controls_replaced(&graph, numerics, &sink::sunk)?;
    let graph = without_dead_results(&without_bounds(&graph)?)?;
    let Some(takes_strip) = gpu else { return Ok(graph) };
    let graph = with_controls_replaced(&join::joined(&graph)?, numerics, &rotate::rotated)?;
    let graph = without_dead_results(&graph)?;
    with_controls_replaced(&graph, numerics, &|builder, control, args, numerics| {
        strips::in_strips(builder, control, args, numerics, takes_strip)
    })
}

/// The operands of a custom derivative would keep values alive that only its rule reads.
fn without_rules(graph: &Graph) -> Result<Graph, Error> {
    rebuilt(graph, |builder| {
        inline_with(builder, graph, &[], |_, node, args| match &node.op {
            Op::Custom(..) => Some(vec![args[0]]),
            Op::Control(control) => Some(add_with_bodies(builder, control, args, without_rules)),
            _ => None,
        })
    })
}

/// Gives the results that replace those of a loop or a branch, from its operands and its posture,
/// or `None` to keep it.
type Change<'c> =
    &'c dyn for<'b> Fn(&'b Builder, &Control, &[Expr<'b>], Numerics) -> Option<Vec<Expr<'b>>>;

/// The graph after `change` has had each loop and branch, the innermost first.
fn with_controls_replaced(
    graph: &Graph,
    numerics: Numerics,
    change: Change<'_>,
) -> Result<Graph, Error> {
    rebuilt(graph, |builder| {
        inline_with(builder, graph, &[], |_, node, args| {
            let Op::Control(control) = &node.op else { return None };
            let numerics = node.numerics.unwrap_or(numerics);
            let control = with_bodies(builder, control, |body| {
                with_controls_replaced(body, numerics, change)
            });
            let changed = change(builder, &control, args, numerics);
            Some(changed.unwrap_or_else(|| builder.control(control, args)))
        })
    })
}

fn add_with_bodies<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    change: impl Fn(&Graph) -> Result<Graph, Error>,
) -> Vec<Expr<'b>> {
    builder.control(with_bodies(builder, control, change), args)
}

/// `control` with what `change` makes of each body. A failure goes to `builder`.
fn with_bodies(
    builder: &Builder,
    control: &Control,
    change: impl Fn(&Graph) -> Result<Graph, Error>,
) -> Control {
    let changed =
        control.map_bodies(|body| Body::new(change(body).map_err(|error| error.message)?));
    changed.unwrap_or_else(|cause| {
        builder.fail(cause);
        control.clone()
    })
}

/// A graph that sends the values of `build` to the ports of `graph`.
fn rebuilt(
    graph: &Graph,
    build: impl for<'b> FnOnce(&'b Builder) -> Vec<Expr<'b>>,
) -> Result<Graph, Error> {
    let builder = Builder::default();
    for (output, value) in graph.outputs.iter().zip(build(&builder)) {
        builder.output(output.port.clone(), value);
    }
    Ok(without_dead_nodes(&builder.finish()?))
}

/// Copies `graph` onto `inputs`, and gives its outputs. With no `inputs`, it copies those too.
///
/// `replace` gets each node and the copies of its operands. It may build the node's results in
/// another way: one value, or for a loop or a branch one for each result.
pub(crate) fn inline_with<'b>(
    builder: &'b Builder,
    graph: &Graph,
    inputs: &[Expr<'b>],
    replace: impl FnMut(Id, &Node, &[Expr<'b>]) -> Option<Vec<Expr<'b>>>,
) -> Vec<Expr<'b>> {
    let values = copy_with(builder, graph, inputs, replace);
    graph.outputs.iter().map(|output| values[output.value.index()]).collect()
}

/// The same, but it gives the copy of every node.
pub(crate) fn copy_with<'b>(
    builder: &'b Builder,
    graph: &Graph,
    inputs: &[Expr<'b>],
    mut replace: impl FnMut(Id, &Node, &[Expr<'b>]) -> Option<Vec<Expr<'b>>>,
) -> Vec<Expr<'b>> {
    let mut inputs = inputs.iter().copied();
    let mut ids = graph.iter().map(|(id, _)| id);
    let mut results: HashMap<Id, Vec<Expr<'b>>> = HashMap::new();
    builder.replay(graph, |node, args| {
        let id = ids.next().expect("each node is replayed once");
        let copy = || builder.add(node.op.clone(), args);
        match &node.op {
            Op::Input(..) => inputs.next().unwrap_or_else(copy),
            &Op::Result(index, _) if results.contains_key(&node.args[0]) => {
                results[&node.args[0]][index]
            }
            Op::Control(control) => {
                let own = replace(id, node, args);
                results.insert(id, own.unwrap_or_else(|| builder.control(control.clone(), args)));
                // Only results read it, and they are known.
                builder.fill(0.0, &node.ty)
            }
            _ => replace(id, node, args).map_or_else(copy, |values| values[0]),
        }
    })
}

/// The items whose marks are set.
pub(crate) fn marked<T: Copy>(items: &[T], marks: &[bool]) -> Vec<T> {
    items.iter().zip(marks).filter(|(_, is_marked)| **is_marked).map(|(&item, _)| item).collect()
}

/// The inverse of [`marked`]: the next of `items` for each mark that is set.
pub(crate) fn spread<T: Copy>(items: &[T], marks: &[bool]) -> Vec<Option<T>> {
    let mut items = items.iter().copied();
    marks.iter().map(|&is_marked| if is_marked { items.next() } else { None }).collect()
}
