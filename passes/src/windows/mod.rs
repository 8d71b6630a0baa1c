//! Forms of convolutions' and pools' gradients that never store every window.
//!
//! A convolution is a dot over the windows of an image, which are only a view. Its transpose is a
//! dot that *makes* windows, and folds that add them up where they overlap. As traced, a 7x7 filter
//! would store 49 times the image. `unstore_folds` gives each such `FoldedDot` one of these forms:
//!
//! | Form | Bits | For |
//! |---|---|---|
//! | A convolution with reversed filters (`convolve`) | envelope | Most |
//! | As traced | exact | Those with few windows |
//! | Folds of an elementwise product, which fuse | exact | Depthwise ones, whose dots have one term |
//! | A dot for each few taps, added in order (`by_taps`) | exact | Large ones under Exact |
//!
//! Of the exact forms, the bound on memory leaves one. The cost model chooses between that and the
//! convolution.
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

use crate::rewrite::{Fidelity, Posture, Price, Rewritten, simplify};
use crate::sweep::{replaced, without_dead_nodes};
use folded_dot::FoldedDot;
use gradloom_ir::{Expr, Graph, Id, Numerics, Op};
use indexmap::IndexMap;
use std::collections::HashMap;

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
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Convolution,
    Stored,
    Elementwise,
    ByTaps,
}

impl Form {
    /// The form that keeps the bits of `folded`, and the bound on memory.
    fn exact(folded: &FoldedDot<'_>) -> Form {
        if folded.dots.iter().all(|dot| dot.depth() == 1) {
            Form::Elementwise
        } else if folded.window_elements() / MOST_STORED <= footprint(folded) {
            Form::Stored
        } else {
            Form::ByTaps
        }
    }

    /// Its name in plans, unless it is the traced form.
    fn name(self) -> Option<&'static str> {
        match self {
            Form::Convolution => Some("transposed-convolution"),
            Form::Stored => None,
            Form::Elementwise => Some("folded-product"),
            Form::ByTaps => Some("folded-by-taps"),
        }
    }

    fn build<'b>(self, folded: &FoldedDot<'b>) -> Expr<'b> {
        match self {
            Form::Convolution => convolve::convolve(folded),
            Form::Stored => folded.fold(folded.sum_of(|dot| dot.build())),
            Form::Elementwise => folded.fold(folded.sum_of(|dot| dot.elementwise())),
            Form::ByTaps => by_taps::in_pieces(folded, footprint(folded)),
        }
    }
}

/// Chooses forms, and prices each distinct graph once.
struct Chooser<'p> {
    price: Price<'p>,
    known: HashMap<(String, Posture), u64>,
}

impl Chooser<'_> {
    fn form(&mut self, folded: &FoldedDot<'_>, posture: Numerics) -> Form {
        let exact = Form::exact(folded);
        // A convolution rounds to a half type once, where the folds would round at each axis.
        let dtype = folded.dtype().accumulator();
        if dtype.is_float() && !posture.admits(Fidelity::Envelope.error(dtype)) {
            return exact;
        }
        // A convolution can only lose by having several phases, or by multiplying padding.
        let is_strided = folded.folds.iter().any(|fold| fold.window.stride > 1);
        let may_lose = is_strided || convolve::work_factor(folded) > 1.0;
        if exact == Form::ByTaps || !may_lose {
            return Form::Convolution;
        }
        let [as_convolution, as_exact] =
            [Form::Convolution, exact].map(|form| self.price_of(form, folded, posture));
        if as_convolution <= as_exact { Form::Convolution } else { exact }
    }

    /// A form that would pass a limit on graphs is dearest.
    fn price_of(&mut self, form: Form, folded: &FoldedDot<'_>, posture: Numerics) -> u64 {
        let Some(graph) = folded.alone(|own| form.build(own)) else { return u64::MAX };
        let known = self.known.entry((graph.to_string(), posture.into()));
        *known.or_insert_with(|| (self.price)(&simplify(&graph, posture), posture))
    }
}

/// The graph with a better form for its folded dots, unless it has none or would pass a limit on
/// graphs.
pub(crate) fn unstore_folds(
    graph: &Graph,
    numerics: Numerics,
    price: Price<'_>,
) -> Option<Rewritten> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Fold(..))) {
        return None;
    }
    let graph = &without_dead_nodes(graph);
    let chains = chains::chains(graph);
    let mut chooser = Chooser { price, known: HashMap::new() };
    let mut fired: IndexMap<&'static str, usize> = IndexMap::new();
    let mut by_end: HashMap<Id, Id> = HashMap::new();
    let unstored = replaced(graph, |builder, id, copies| {
        // The new form takes the dot's place, so that it reads the filters before their update.
        if let Some(chain) = chains.get(&id) {
            let folded = chain.over(graph, copies);
            let form = chooser.form(&folded, graph[id].numerics.unwrap_or(numerics));
            *fired.entry(form.name()?).or_default() += 1;
            by_end.insert(chain.end, form.build(&folded).id);
        }
        by_end.get(&id).map(|&new| builder.expr(new))
    });
    Some(Rewritten { graph: unstored.ok()?, fired: fired.into_iter().collect() })
}
