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

use gradloom_ir::{Graph, Id, Op};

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
