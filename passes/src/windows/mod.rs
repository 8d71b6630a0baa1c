//! Forms of convolutions' and pools' gradients that never store every window.
//!
//! A convolution is a dot over the windows of an image, which are only a view. Its transpose is a
//! dot that *makes* windows, and folds that add them up where they overlap. As traced, a 7x7 filter
//! would store 49 times the image. `unstore_folds` gives each such `FoldedDot` another form:
//!
//! | Form | Bits | For |
//! |---|---|---|
//! | A convolution with reversed filters (`convolve`) | envelope | Most |
//! | Folds of an elementwise product, which fuse | exact | Depthwise ones, whose dots have one term |
//! | A dot for each few taps, added in order (`by_taps`) | exact | Large ones under Exact |
//!
//! A *tap* is a position within a window. Pools have no dot: see `recompute` and `separate`.

mod by_taps;
mod chains;
mod convolve;
mod folded_dot;
mod frames;
mod recompute;
mod separate;

pub use recompute::recompute_windows;
pub(crate) use separate::separate_pools;

use crate::rewrite::{Fidelity, Rewritten};
use crate::sweep::{replaced, without_dead_nodes};
use folded_dot::FoldedDot;
use gradloom_ir::{Expr, Graph, Id, Numerics, Op};
use indexmap::IndexMap;
use std::collections::HashMap;

/// Strided windows that hold at most so many times the image are cheaper to store than to compute
/// phase by phase. It covers 3x3 at stride two.
const SLIGHT_OVERLAP: f64 = 2.5;

/// A convolution that multiplies its padding may do so many times the dot's work, and still gain
/// from storing nothing. It covers an unpadded 3x3 on a 12x12 image.
const SLIGHT_WASTE: f64 = 1.5;
/// Windows may be stored whole if they are so many times the operands and the result. That leaves
/// room for the result and for its padding within four times.
const MOST_STORED: usize = 2;
/// Fewer elements of windows than this are not worth more kernels.
const FEW_ELEMENTS: usize = 1 << 14;

/// The elements of the operands and the result, which the windows' memory is held to.
fn footprint(folded: &FoldedDot<'_>) -> usize {
    let result_elements: usize = folded.shape().iter().product();
    FEW_ELEMENTS.max(folded.operand_elements() + result_elements)
}

/// One of the forms in the module's table.
#[derive(Clone, Copy)]
enum Form {
    Convolution,
    Elementwise,
    ByTaps,
}

impl Form {
    /// The form that suits `folded`, unless it is best as it is.
    fn of(folded: &FoldedDot<'_>, posture: Numerics) -> Option<Form> {
        // A convolution rounds to a half type once, where the folds would round at each axis.
        let dtype = folded.dtype().accumulator();
        let may_regroup = !dtype.is_float() || posture.admits(Fidelity::Envelope.error(dtype));
        let may_store = folded.window_elements() / MOST_STORED <= footprint(folded);
        let is_strided = folded.folds.iter().any(|fold| fold.window.stride > 1);
        let is_convolution_dearer = (is_strided && folded.overlap() <= SLIGHT_OVERLAP)
            || (may_store && convolve::work_factor(folded) > SLIGHT_WASTE);
        if may_regroup && !is_convolution_dearer {
            Some(Form::Convolution)
        } else if folded.dots.iter().all(|dot| dot.depth() == 1) {
            Some(Form::Elementwise)
        } else {
            (!may_store).then_some(Form::ByTaps)
        }
    }

    /// Its name in plans.
    fn name(self) -> &'static str {
        match self {
            Form::Convolution => "transposed-convolution",
            Form::Elementwise => "folded-product",
            Form::ByTaps => "folded-by-taps",
        }
    }

    fn build<'b>(self, folded: &FoldedDot<'b>) -> Expr<'b> {
        match self {
            Form::Convolution => convolve::convolve(folded),
            Form::Elementwise => folded.fold(folded.sum_of(|dot| dot.elementwise())),
            Form::ByTaps => by_taps::in_pieces(folded, footprint(folded)),
        }
    }
}

/// The graph with a better form for its folded dots, unless it has none or would pass a limit on
/// graphs.
pub(crate) fn unstore_folds(graph: &Graph, numerics: Numerics) -> Option<Rewritten> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Fold(..))) {
        return None;
    }
    let graph = &without_dead_nodes(graph);
    let chains = chains::chains(graph);
    let mut fired: IndexMap<&'static str, usize> = IndexMap::new();
    let mut by_end: HashMap<Id, Id> = HashMap::new();
    let unstored = replaced(graph, |builder, id, copies| {
        // The new form takes the dot's place, so that it reads the filters before their update.
        if let Some(chain) = chains.get(&id) {
            let folded = chain.over(graph, copies);
            let form = Form::of(&folded, graph[id].numerics.unwrap_or(numerics))?;
            *fired.entry(form.name()).or_default() += 1;
            by_end.insert(chain.end, form.build(&folded).id);
        }
        by_end.get(&id).map(|&new| builder.expr(new))
    });
    Some(Rewritten { graph: unstored.ok()?, fired: fired.into_iter().collect() })
}
