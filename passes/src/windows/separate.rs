//! A pool over large windows, one axis at a time.
//!
//! The greatest element of a square is the greatest of its rows' greatest, and likewise the sum.
//! Overlapping windows share those rows, so a 9x9 pool then reads 18 elements for each result in
//! place of 81. A sum's terms are regrouped, so this is an envelope rule.

use crate::rewrite::Fidelity;
use crate::sweep::replaced;
use gradloom_ir::{Graph, Id, Numerics, Op, Reduction, Window};

/// Unless the windows hold so many times the image, a kernel for each axis does not pay.
const LEAST_GROWTH: usize = 16;

/// A reduction of whole windows.
struct Pool {
    reduction: Reduction,
    image: Id,
    /// The innermost comes first.
    windows: Vec<Window>,
}

/// The graph with such pools separated, and how many there were, unless there are none.
pub(crate) fn separate_pools(graph: &Graph, numerics: Numerics) -> Option<(Graph, usize)> {
    let pool = |id: Id| Pool::of(graph, id, numerics);
    let count = graph.iter().filter_map(|(id, _)| pool(id)).count();
    let separated = || {
        replaced(graph, |_, id, copies| {
            let Pool { reduction, image, windows } = pool(id)?;
            Some(windows.into_iter().fold(copies[image.index()], |x, window| {
                x.apply(Op::Unfold(window)).reduce(reduction, &[window.axis + 1])
            }))
        })
    };
    (count > 0).then(separated)?.ok().map(|graph| (graph, count))
}

impl Pool {
    fn of(graph: &Graph, id: Id, numerics: Numerics) -> Option<Pool> {
        let node = &graph[id];
        let Op::Reduce(reduction @ (Reduction::Sum | Reduction::Max | Reduction::Min), axes) =
            &node.op
        else {
            return None;
        };
        let mut image = node.args[0];
        let mut windows = Vec::new();
        for (outer, &axis) in axes.iter().enumerate() {
            // Each outer window has put an axis before this one's taps.
            let Op::Unfold(window) = graph[image].op else { return None };
            let is_next = windows.first().is_none_or(|last: &Window| last.axis < window.axis);
            if !is_next || window.axis + 1 + outer != axis {
                return None;
            }
            windows.insert(0, window);
            image = graph[image].args[0];
        }
        let growth = graph[node.args[0]].ty.elements() / graph[image].ty.elements().max(1);
        let pays = windows.len() > 1 && growth >= LEAST_GROWTH;
        // The greatest of halves is one of them, but their sum would round at each axis.
        let dtype = node.ty.dtype;
        let rounded = if *reduction == Reduction::Sum { dtype } else { dtype.accumulator() };
        let is_admitted =
            node.numerics.unwrap_or(numerics).admits(Fidelity::Envelope.error(rounded));
        (pays && is_admitted).then_some(Pool { reduction: *reduction, image, windows })
    }
}
