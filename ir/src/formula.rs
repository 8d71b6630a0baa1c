//! The kinds of work that one kernel can do.

use crate::{Composite, Elementwise, Graph, Node, Op, Type};
use std::fmt;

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
    /// One reduction along any axes.
    Reduce,
    /// A dot.
    Matmul,
    /// Attention.
    Attention,
    /// A scatter.
    Scatter,
    /// Running sums.
    CumSum,
    /// A sort.
    Sort,
}

impl Formula {
    /// The formula of one node of `graph`.
    pub fn of(graph: &Graph, node: &Node) -> Formula {
        let along = |axes: &[usize]| Formula::reducing(&graph[node.args[0]].ty, axes);
        match &node.op {
            Op::Reduce(_, axes) => along(axes),
            Op::Composite(composite) => match composite {
                &(Composite::Softmax(axis) | Composite::LogSoftmax(axis)) => along(&[axis]),
                Composite::LayerNorm(_) | Composite::RmsNorm(_) | Composite::CrossEntropy => {
                    along(&[node.ty.rank() - 1])
                }
                Composite::Gelu | Composite::GeluTanh => Formula::Map,
                Composite::Dense(..) => Formula::Matmul,
                Composite::Attention(_) | Composite::AttentionPart(..) => Formula::Attention,
            },
            Op::Dot(_) => Formula::Matmul,
            Op::Scatter(..) => Formula::Scatter,
            Op::CumSum(_) => Formula::CumSum,
            Op::ArgSort { .. } => Formula::Sort,
            _ => Formula::Map,
        }
    }

    /// A row is the work of one group of threads, so rows must be short, or many enough to fill a device.
    fn reducing(x: &Type, axes: &[usize]) -> Formula {
        let columns = x.extent(axes);
        let rows = x.extent(&x.other_axes(axes));
        let first = axes.iter().copied().find(|&axis| x.shape[axis] > 1).unwrap_or(x.rank());
        let trailing = x.shape[first..].iter().product::<usize>() == columns;
        if trailing && (columns <= 1 << 14 || (columns <= 1 << 18 && rows >= 64)) {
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
            Op::Fill(..) | Op::Concat(_) | Op::Gather(_) | Op::Scatter(_, None) | Op::Map(Elementwise::Select) => true,
            Op::StopGradient | Op::Barrier | Op::Custom(..) => true,
            op if op.is_stored() || op.is_view() => true,
            _ => !node.ty.dtype.is_float() && !node.args.iter().any(|&arg| self[arg].ty.dtype.is_float()),
        })
    }

    /// The first node of a fused region that is more than a map.
    pub fn anchor(&self) -> Option<(crate::Id, &Node)> {
        self.iter().find(|(_, node)| Formula::of(self, node) != Formula::Map)
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Formula::Map => "map",
            Formula::Rows { .. } => "rows",
            Formula::Reduce => "reduce",
            Formula::Matmul => "matmul",
            Formula::Attention => "attention",
            Formula::Scatter => "scatter",
            Formula::CumSum => "cumsum",
            Formula::Sort => "sort",
        })
    }
}
