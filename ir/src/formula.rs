//! The kinds of work that one kernel can do.

use crate::{Composite, Elementwise, Graph, Node, Op, Type};
use std::fmt;
use std::ops::RangeInclusive;

/// A vector must be long enough to share out among threads, and short enough for one group of them
/// to add up.
const VECTOR_DEPTHS: RangeInclusive<usize> = 16..=1 << 16;
/// A row is the work of one group of threads, so rows must be short, or many enough to fill a
/// device.
const SHORT_ROW: usize = 1 << 14;
const LONGEST_ROW: usize = 1 << 18;
const MANY_ROWS: usize = 64;

/// The loop structure of an op, or of a fused region: that of its anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// Each element on its own.
    Map,
    /// Any number of reductions along the same rows, and elementwise work between them.
    Rows {
        /// How many rows there are.
        rows: usize,
        /// The length of each.
        columns: usize,
    },
    /// A reduction along any axes, or several of one shape that do not need each other.
    Reduce,
    /// A dot.
    Matmul,
    /// Dots of vectors with matrices, after any work on one row that is as long as the vectors.
    Vector {
        /// The length of the vectors.
        depth: usize,
    },
    /// Attention.
    Attention,
    /// The delta rule.
    Recurrence,
    /// A scatter.
    Scatter,
    /// Running sums.
    CumSum,
    /// A sort.
    Sort,
    /// A panel of a factorisation or a solve.
    Panel,
    /// An iteration for eigenvalues or singular values.
    Spectrum,
    /// A Fourier transform.
    Fourier,
    /// An op that a user has given a shader.
    Own,
    /// Some steps of a loop.
    Loop,
}

impl Formula {
    /// The formula of one node of `graph`.
    pub fn of(graph: &Graph, node: &Node) -> Formula {
        let along = |axes: &[usize]| Formula::reducing(&graph[node.args[0]].ty, axes);
        match &graph.owner(node).op {
            Op::Control(_) => Formula::Loop,
            // Its results are the work.
            _ if node.op.has_results() => Formula::Map,
            Op::Reduce(_, axes) => along(axes),
            Op::Composite(composite) => match composite {
                &(Composite::Softmax(axis) | Composite::LogSoftmax(axis)) => along(&[axis]),
                Composite::LayerNorm(_) | Composite::RmsNorm(_) | Composite::CrossEntropy => {
                    along(&[node.ty.rank() - 1])
                }
                Composite::Gelu | Composite::GeluTanh => Formula::Map,
                Composite::Dense(..) | Composite::Quantised(_) => Formula::multiplying(graph, node),
                Composite::Delta => Formula::Recurrence,
                Composite::Fourier(_) => Formula::Fourier,
                Composite::Defined(_) => Formula::Own,
                Composite::Attention(_)
                | Composite::AttentionTangent(_)
                | Composite::AttentionGradients(_) => Formula::Attention,
            },
            Op::Dot(_) => Formula::multiplying(graph, node),
            Op::Scatter(..) => Formula::Scatter,
            Op::CumSum(_) => Formula::CumSum,
            Op::ArgSort { .. } => Formula::Sort,
            Op::Linalg(op) if op.panel_width().is_some() => Formula::Panel,
            Op::Linalg(_) => Formula::Spectrum,
            _ => Formula::Map,
        }
    }

    fn multiplying(graph: &Graph, node: &Node) -> Formula {
        match node.op.product(&graph.operand_types(node)) {
            Some([1, 1, columns, depth] | [1, columns, 1, depth])
                if columns >= 4 && VECTOR_DEPTHS.contains(&depth) && node.ty.dtype.is_float() =>
            {
                Formula::Vector { depth }
            }
            _ => Formula::Matmul,
        }
    }

    /// Whether it sums products.
    pub fn is_product(self) -> bool {
        matches!(self, Formula::Matmul | Formula::Vector { .. })
    }

    fn reducing(x: &Type, axes: &[usize]) -> Formula {
        let columns = x.extent(axes);
        let rows = x.extent(&x.other_axes(axes));
        let first = axes.iter().copied().find(|&axis| x.shape[axis] > 1).unwrap_or(x.rank());
        let trailing = x.shape[first..].iter().product::<usize>() == columns;
        if trailing && (columns <= SHORT_ROW || (columns <= LONGEST_ROW && rows >= MANY_ROWS)) {
            Formula::Rows { rows, columns }
        } else {
            Formula::Reduce
        }
    }
}

impl Graph {
    /// The formula of a fused region.
    pub fn formula(&self) -> Formula {
        self.anchor().map_or(Formula::Map, |(_, node)| Formula::of(self, node))
    }

    /// Whether no op looks at a float's value, so that floats could be any bits of their size.
    pub fn only_moves_floats(&self) -> bool {
        self.nodes.iter().all(|node| match &node.op {
            Op::Fill(..)
            | Op::Concat(_)
            | Op::Gather(_)
            | Op::Scatter(_, None)
            | Op::Map(Elementwise::Select) => true,
            Op::StopGradient | Op::Barrier | Op::Custom(..) => true,
            op if op.is_stored() || op.is_view() => true,
            Op::Control(control) if !control.bodies().iter().all(|own| own.only_moves_floats()) => {
                false
            }
            _ => {
                !node.ty.dtype.is_float()
                    && !node.args.iter().any(|&arg| self[arg].ty.dtype.is_float())
            }
        })
    }

    /// The first node of a fused region that is more than a map, unless it only prepares a dot's
    /// vector.
    pub fn anchor(&self) -> Option<(crate::Id, &Node)> {
        let first = |suits: fn(Formula) -> bool| {
            self.iter().find(|(_, node)| suits(Formula::of(self, node)))
        };
        first(Formula::is_product).or_else(|| first(|formula| formula != Formula::Map))
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Formula::Map => "map",
            Formula::Rows { .. } => "rows",
            Formula::Reduce => "reduce",
            Formula::Matmul => "matmul",
            Formula::Vector { .. } => "vector",
            Formula::Recurrence => "recurrence",
            Formula::Attention => "attention",
            Formula::Scatter => "scatter",
            Formula::CumSum => "cumsum",
            Formula::Sort => "sort",
            Formula::Panel => "panel",
            Formula::Spectrum => "spectrum",
            Formula::Fourier => "fft",
            Formula::Own => "own shader",
            Formula::Loop => "loop",
        })
    }
}
