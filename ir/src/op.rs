//! The ops. Their doc comments, with the interpreter, are the IR's specification.

use crate::{
    Array, Axes, Body, Composite, Contraction, Control, Elementwise, Linalg, Reduction, Scalar,
    Shape, Type,
};
use smallvec::SmallVec;
use std::sync::Arc;

/// An operation with its attributes. It gives one tensor, unless it
/// [has several results](Op::has_results). Its operands are listed in parentheses.
///
/// Nothing broadcasts or converts implicitly.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Op {
    /// A tensor that each run supplies.
    Input(Arc<str>, Type),
    /// A tensor that outlives runs, as it was when the run began.
    Parameter(Arc<str>, Type),
    /// A fixed tensor.
    Constant(Array),
    /// One value everywhere.
    Fill(Scalar, Shape),
    /// The i32 vector `0, 1, ..` of this length.
    Iota(usize),

    /// See [`Elementwise`].
    Map(Elementwise),

    /// `(x)`: the same row-major elements under another shape.
    Reshape(Shape),
    /// `(x)`: axis `i` of the result is axis `permutation[i]` of `x`.
    Transpose(Axes),
    /// `(x)`: axes of length one repeat, to fill a shape of the same rank.
    Broadcast(Shape),
    /// `(x)`: evenly spaced positions along each axis.
    Slice(SmallVec<[Span; 2]>),
    /// `(x)`: one axis backwards.
    Reverse(usize),
    /// `(x)`: a value around and between the elements along each axis.
    Pad(SmallVec<[Edge; 2]>, Scalar),
    /// `(x)`: sliding windows. The window's axis becomes two: which window, and the position in it.
    Unfold(Window),
    /// `(x)`: the transpose of `Unfold`. Overlapping windows add up, by ascending position in the
    /// window, into an axis of this length.
    Fold(Window, usize),
    /// `(x, ..)`: the operands joined along an axis.
    Concat(usize),

    /// `(x)`: combines along ascending axes, which keep length one. See `interpreter::order`.
    Reduce(Reduction, Axes),
    /// `(x)`: inclusive running sums along an axis. See `interpreter::order`.
    CumSum(usize),
    /// `(lhs, rhs)`: sums of products. See `interpreter::order`.
    Dot(Contraction),

    /// `(x, indices)`: `x` with its position along the axis taken from i32 or i64 `indices`.
    ///
    /// `indices` has `x`'s rank, and along each other axis `x`'s length or one. A negative index
    /// counts from the end. An index that is still out of range gives zero.
    Gather(usize),
    /// `(x, indices, updates)`: `x` with each update combined into the place that `Gather` would
    /// read, in ascending order along the axis. With no reduction, the last update wins. An
    /// update whose index is out of range is dropped. Floats add up in f64, and round once.
    Scatter(usize, Option<Reduction>),
    /// `(x)`: the i32 positions that sort `x` along `axis`. The sort is stable, and NaN is
    /// greatest.
    ArgSort { axis: usize, descending: bool },

    /// See [`Linalg`].
    Linalg(Linalg),

    /// See [`Composite`].
    Composite(Composite),

    /// See [`Control`].
    Control(Control),
    /// `(node)`: the result at this position of a node with several, which has this type.
    Result(usize, Type),

    /// `(x, holds)`: `x`. A run fails with this message unless every bool of `holds`, which has
    /// `x`'s shape, is true. The error shows the element of `x` at the first one that is not.
    Assert(Arc<str>),
    /// `(x)`: `x`, which the caller can read under this name after a run.
    Watch(Arc<str>),

    /// `(x)`: `x`, with derivative zero.
    StopGradient,
    /// `(x)`: `x`, stored and opaque to rewriting and fusion.
    Barrier,
    /// `(y, x, ..)`: `y`, whose derivative with respect to each `x` comes from the rule. See
    /// [`Mode`].
    Custom(Mode, Body),
    /// `(y, x, .., dx, ..)`: the tangent of a reverse-mode `Custom`. It can be transposed, but has
    /// no value.
    Pullback(Body),
    /// `(leaf)`: `length` row-major elements from `start` of a leaf that is stored in several
    /// buffers.
    Page { start: usize, length: usize },
}

/// What the rule of an [`Op::Custom`] computes. Its inputs and outputs go by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mode {
    /// `(y, x, .., dx, ..)` to `dy`, linear in the tangents.
    Forward,
    /// `(y, x, .., cotangent of y)` to a cotangent for each `x`.
    Reverse,
}

/// The positions `start + i * step` for `i` below `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Span {
    pub start: usize,
    pub length: usize,
    pub step: usize,
}

impl Span {
    /// Neighbouring positions.
    pub fn new(start: usize, length: usize) -> Span {
        Span { start, length, step: 1 }
    }

    /// One past the last position.
    pub fn end(self) -> usize {
        self.length.checked_sub(1).map_or(self.start, |last| {
            last.saturating_mul(self.step).saturating_add(self.start).saturating_add(1)
        })
    }
}

/// How many elements of padding go before, after and between those of one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Edge {
    pub before: usize,
    pub after: usize,
    pub between: usize,
}

impl Edge {
    /// Where an axis of `length` lies once it is padded.
    pub fn span(self, length: usize) -> Span {
        Span { start: self.before, length, step: self.between.saturating_add(1) }
    }

    /// The padding that puts elements at `span` in an axis of `length`.
    pub fn around(span: Span, length: usize) -> Edge {
        Edge { before: span.start, after: length - span.end(), between: span.step - 1 }
    }
}

/// Windows along `axis`: position `k` of window `i` is element `i * stride + k * dilation`, for `k`
/// below `size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Window {
    pub axis: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
}

impl Window {
    /// The elements from a window's first to its last.
    pub fn reach(self) -> usize {
        Span { start: 0, length: self.size, step: self.dilation }.end()
    }

    /// How many whole windows fit in `length`.
    pub fn count(self, length: usize) -> usize {
        length.checked_sub(self.reach()).map_or(0, |slack| slack / self.stride + 1)
    }
}

impl Op {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Input(..) => "input",
            Op::Parameter(..) => "parameter",
            Op::Constant(_) => "constant",
            Op::Fill(..) => "fill",
            Op::Iota(_) => "iota",
            Op::Map(op) => op.name(),
            Op::Reshape(_) => "reshape",
            Op::Transpose(_) => "transpose",
            Op::Broadcast(_) => "broadcast",
            Op::Slice(_) => "slice",
            Op::Reverse(_) => "reverse",
            Op::Pad(..) => "pad",
            Op::Unfold(_) => "unfold",
            Op::Fold(..) => "fold",
            Op::Concat(_) => "concat",
            Op::Reduce(Reduction::Sum, _) => "reduce_sum",
            Op::Reduce(Reduction::Product, _) => "reduce_product",
            Op::Reduce(Reduction::Max, _) => "reduce_max",
            Op::Reduce(Reduction::Min, _) => "reduce_min",
            Op::CumSum(_) => "cumsum",
            Op::Dot(_) => "dot",
            Op::Gather(_) => "gather",
            Op::Scatter(..) => "scatter",
            Op::ArgSort { .. } => "argsort",
            Op::Linalg(op) => op.name(),
            Op::Composite(op) => op.name(),
            Op::Control(op) => op.name(),
            Op::Result(..) => "result",
            Op::Assert(_) => "assert",
            Op::Watch(_) => "watch",
            Op::StopGradient => "stop_gradient",
            Op::Barrier => "barrier",
            Op::Custom(..) => "custom",
            Op::Pullback(_) => "pullback",
            Op::Page { .. } => "page",
        }
    }

    /// Whether the op's value is in memory before the run begins.
    pub fn is_stored(&self) -> bool {
        matches!(self, Op::Input(..) | Op::Parameter(..) | Op::Constant(_) | Op::Page { .. })
    }

    /// Whether the op counts even if nothing reads its value.
    pub fn has_effect(&self) -> bool {
        match self {
            Op::Control(control) => control.has_effect(),
            op => matches!(op, Op::Assert(_) | Op::Watch(_)),
        }
    }

    /// Whether the op only changes where its one operand is read.
    pub fn is_view(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Reshape(_) | Transpose(_) | Broadcast(_) | Slice(_) | Reverse(_) | Pad(..) | Unfold(_)
        )
    }

    /// The batch, rows, columns and depth, if the op is a matrix product.
    pub fn product(&self, operands: &[&Type]) -> Option<[usize; 4]> {
        match self {
            Op::Dot(dot) | Op::Composite(Composite::Dense(dot, _)) => {
                Some(dot.sizes(operands[0], operands[1]))
            }
            Op::Composite(Composite::Quantised(op)) => {
                let x = operands[0];
                let words = operands[1];
                let weights = words.with_length(0, op.format.depth(words.shape[0]));
                Some(op.contraction(x.rank()).sizes(x, &weights))
            }
            _ => None,
        }
    }

    /// The arithmetic operations that the op needs, roughly. A composite needs so many for each
    /// result.
    pub fn flops(&self, operands: &[&Type], result: &Type) -> f64 {
        let largest =
            operands.iter().map(|ty| ty.elements()).chain([result.elements()]).max().unwrap_or(0)
                as f64;
        if let Some(sizes) = self.product(operands) {
            return 2.0 * sizes.iter().map(|&size| size as f64).product::<f64>();
        }
        match self {
            Op::Composite(Composite::Delta) => {
                let values = operands[2];
                4.0 * operands[0].elements() as f64 * values.shape[values.rank() - 1] as f64
            }
            Op::Composite(
                Composite::Attention(attention)
                | Composite::AttentionTangent(attention)
                | Composite::AttentionGradients(attention),
            ) => {
                let [queries, keys] =
                    [operands[0], operands[1]].map(|ty| ty.shape[ty.rank() - 2] as f64);
                let pairs =
                    keys * operands[0].elements() as f64 + queries * operands[2].elements() as f64;
                if attention.causal.is_some() { pairs } else { 2.0 * pairs }
            }
            Op::Composite(Composite::Fourier(_)) => {
                let length = operands[0].shape[operands[0].rank() - 1];
                2.5 * result.elements() as f64 * f64::from(length.next_power_of_two().ilog2())
            }
            Op::Composite(Composite::Defined(op)) => op.definition.total_flops(),
            Op::Composite(_) => 2.0 * largest,
            Op::Linalg(op) => op.flops(operands[0], result),
            Op::Control(control) => control.flops(),
            Op::Result(..) => 0.0,
            Op::Gather(_) => result.elements() as f64,
            Op::Fill(..) | Op::Iota(_) | Op::StopGradient | Op::Barrier | Op::Custom(..) => 0.0,
            op if op.is_view() || op.is_stored() || op.has_effect() => 0.0,
            _ => largest,
        }
    }
}
