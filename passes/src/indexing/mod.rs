//! Cheaper forms of the ops whose positions come from data.
//!
//! Each is one sweep, and has its own place among the other passes:
//!
//! | Sweep | Makes | Comes |
//! |---|---|---|
//! | [`by_rows`] | gathers and scatters of rows | before effects are lowered |
//! | [`sparse_updates`] | updates that touch a few rows | before effects are lowered |
//! | [`known_scatters`] | gathers in place of scatters | after constants are folded |
//! | [`selections`] | sorts that stop early | after cutting |

mod known;
mod rows;
mod selection;
mod sparse;

pub use known::known_scatters;
pub use rows::by_rows;
pub use selection::{is_selection, selections};
pub use sparse::sparse_updates;

use gradloom_ir::{Builder, Error, Expr, Graph, Id, Op};

/// The graph with some nodes replaced, and without what only those needed.
///
/// `replace` gets a node, and the copies of all nodes before it. It builds in the node's context.
fn replaced(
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
        copies.push(copy);
    }
    for output in &graph.outputs {
        builder.output(output.port.clone(), copies[output.value.index()]);
    }
    let whole = builder.finish()?;
    Ok(whole.prune(|id| matches!(whole[id].op, Op::Input(..))))
}

/// The axis, the indices and the updates of a scatter that adds floats to zeros, as the gradient of
/// a gather does.
#[derive(Clone, Copy)]
struct ScatteredSum {
    axis: usize,
    indices: Id,
    updates: Id,
}

impl ScatteredSum {
    fn of(graph: &Graph, id: Id) -> Option<ScatteredSum> {
        use gradloom_ir::Reduction::Sum;
        let node = &graph[id];
        let (&Op::Scatter(axis, Some(Sum)), &[x, indices, updates]) = (&node.op, &node.args[..])
        else {
            return None;
        };
        let starts_at_zero = matches!(graph[x].op, Op::Fill(value, _) if value.to_f64() == 0.0);
        (starts_at_zero && node.ty.dtype.is_float()).then_some(ScatteredSum {
            axis,
            indices,
            updates,
        })
    }
}
