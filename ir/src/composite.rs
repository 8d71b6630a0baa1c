//! Ops that are defined by their decomposition into simpler ones.
//!
//! The decompositions fix Exact's bits, so they must never change.

use crate::infer::{along, require};
use crate::{
    Attention, AttentionPart, Compare, Contraction, DType, Defined, Delta, Error, Expr, Fourier,
    Graph, Node, Op, Quantised, Reduction, Scalar, Type, Unary,
};
use std::f64::consts::FRAC_1_SQRT_2;

/// An op on floats that means its [decomposition](Composite::decompose). Half types compute in f32.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Composite {
    /// `(x)`: softmax along an axis.
    Softmax(usize),
    /// `(x)`: its logarithm.
    LogSoftmax(usize),
    /// `(x)`: the last axis brought to mean zero and variance one, with this epsilon.
    LayerNorm(Scalar),
    /// `(x)`: the last axis divided by its root mean square, with this epsilon.
    RmsNorm(Scalar),
    /// `(x)`: GELU, with the error function.
    Gelu,
    /// `(x)`: GELU's approximation with tanh.
    GeluTanh,
    /// `(logits, labels)`: the loss of each row along the last axis, which keeps length one, as it
    /// has in the integer `labels`. A label that is no class gives zero.
    CrossEntropy,
    /// `(lhs, rhs, bias)`: a dot, plus a bias of the result's shape, then a one-operand op, each
    /// rounded as it is alone.
    Dense(Contraction, Option<Box<Op>>),
    /// `(query, key, value, bias?, mask?)`: the output `y`, and the statistics. See
    /// [`AttentionPart`].
    Attention(Attention),
    /// `(.., y, dquery, dkey, dvalue)` after attention's operands: the tangent of `y`. Its
    /// transpose is made of the gradients.
    AttentionTangent(Attention),
    /// `(.., statistics, cotangent, overlap)` after attention's operands: the cotangents of the
    /// queries, the keys and the values. `overlap` is `[.., s, 1]` in the accumulator's dtype: each
    /// row's dot of `y` and its cotangent.
    AttentionGradients(Attention),
    /// See [`Quantised`].
    Quantised(Quantised),
    /// See [`Delta`].
    Delta,
    /// See [`Fourier`].
    Fourier(Fourier),
    /// See [`Defined`]. It alone takes any dtypes.
    Defined(Defined),
}

impl Composite {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Composite::AttentionGradients(_) => "attention_gradients",
            Composite::Fourier(Fourier::Complex) => "fft",
            Composite::Fourier(Fourier::Real) => "rfft",
            _ => self.result_names()[0],
        }
    }

    /// What reports call each of its results.
    pub fn result_names(&self) -> &'static [&'static str] {
        match self {
            Composite::Softmax(_) => &["softmax"],
            Composite::LogSoftmax(_) => &["log_softmax"],
            Composite::LayerNorm(_) => &["layer_norm"],
            Composite::RmsNorm(_) => &["rms_norm"],
            Composite::Gelu => &["gelu"],
            Composite::GeluTanh => &["gelu_tanh"],
            Composite::CrossEntropy => &["cross_entropy"],
            Composite::Dense(..) => &["dense"],
            Composite::Attention(_) => &["attention", "attention_statistics"],
            Composite::AttentionTangent(_) => &["attention_tangent"],
            Composite::AttentionGradients(_) => {
                &["attention_query_gradient", "attention_key_gradient", "attention_value_gradient"]
            }
            Composite::Quantised(_) => &["linear_quantised"],
            Composite::Delta => &["delta_rule", "delta_rule_state"],
            Composite::Fourier(_) => &["fft_real", "fft_imaginary"],
            Composite::Defined(_) => &["defined"],
        }
    }

    /// The attention that the op computes, or is a derivative of.
    pub fn attention(&self) -> Option<&Attention> {
        match self {
            Composite::Attention(attention)
            | Composite::AttentionTangent(attention)
            | Composite::AttentionGradients(attention) => Some(attention),
            _ => None,
        }
    }

    /// Builds the definition of the result at `index` on valid operands. It may use simpler
    /// composites.
    pub fn decompose<'b>(&self, index: usize, args: &[Expr<'b>]) -> Expr<'b> {
        let dtype = args[0].dtype();
        let wide = |arg: usize| args[arg].cast(dtype.accumulator());
        let last = args[0].rank().saturating_sub(1);
        // The shift cancels out, so no derivative needs to flow through the maximum.
        let shifted = |x: Expr<'b>, axis: usize| {
            x - x.reduce(Reduction::Max, &[axis]).apply(Op::StopGradient)
        };
        let normalised = |x: Expr<'b>, epsilon: Scalar| {
            x * (1.0 / ((x * x).mean(&[last]) + epsilon.to_f64()).unary(Unary::Sqrt))
        };
        let result = match self {
            &Composite::Softmax(axis) => {
                let weights = shifted(wide(0), axis).unary(Unary::Exp);
                weights * (1.0 / weights.sum(&[axis]))
            }
            &Composite::LogSoftmax(axis) => {
                let x = shifted(wide(0), axis);
                x - x.unary(Unary::Exp).sum(&[axis]).unary(Unary::Log)
            }
            &Composite::LayerNorm(epsilon) => {
                // A second mean removes the first one's rounding error, which would swamp a
                // near-constant row.
                let x = wide(0);
                let x = x - x.mean(&[last]).apply(Op::StopGradient);
                normalised(x - x.mean(&[last]), epsilon)
            }
            &Composite::RmsNorm(epsilon) => normalised(wide(0), epsilon),
            Composite::Gelu => {
                let x = wide(0);
                x * 0.5 * ((x * FRAC_1_SQRT_2).unary(Unary::Erf) + 1.0)
            }
            Composite::GeluTanh => {
                let x = wide(0);
                x * 0.5
                    * (((x + x * x * x * 0.044715) * 0.797_884_560_802_865_4).unary(Unary::Tanh)
                        + 1.0)
            }
            Composite::CrossEntropy => {
                let classes = args[0].builder.iota(&args[0].shape(), last).cast(args[1].dtype());
                let losses = -wide(0).composite(Composite::LogSoftmax(last));
                losses.only_where(classes.compare(Compare::Eq, args[1])).sum(&[last])
            }
            Composite::Dense(contraction, activation) => {
                let sum = args[0].dot(contraction.clone(), args[1]) + args[2];
                activation.as_deref().map_or(sum, |op| sum.apply(op.clone()))
            }
            Composite::Attention(attention)
            | Composite::AttentionTangent(attention)
            | Composite::AttentionGradients(attention) => {
                return attention.decompose(AttentionPart::of(self)[index], args);
            }
            Composite::Quantised(op) => op.decompose(args),
            Composite::Delta => Delta::RESULTS[index].decompose(args),
            Composite::Fourier(op) => op.decompose(args)[index],
            Composite::Defined(op) => return args[0].builder.inline(&op.definition, args)[0],
        };
        result.cast(dtype)
    }

    /// The type of the result at `index`.
    pub(crate) fn infer(&self, index: usize, operands: &[&Type]) -> Result<Type, String> {
        let Some(&x) = operands.first() else { return Err("it needs an operand".into()) };
        if let Composite::Defined(op) = self {
            return op.infer(operands);
        }
        require!(x.dtype.is_float(), "it is not defined for {}", x.dtype);
        let last = x.rank().saturating_sub(1);
        match (self, &operands[1..]) {
            (&(Composite::Softmax(axis) | Composite::LogSoftmax(axis)), []) => {
                along(x, axis).cloned()
            }
            (Composite::LayerNorm(_) | Composite::RmsNorm(_), []) => along(x, last).cloned(),
            (Composite::Gelu | Composite::GeluTanh, []) => Ok(x.clone()),
            (Composite::CrossEntropy, [labels]) => {
                let losses = along(x, last)?.with_length(last, 1);
                require!(
                    matches!(labels.dtype, DType::I32 | DType::I64),
                    "labels must be i32 or i64"
                );
                require!(labels.shape == losses.shape, "each row needs one label");
                Ok(losses)
            }
            (Composite::Dense(contraction, activation), [rhs, bias]) => {
                let ty = Op::Dot(contraction.clone()).infer(&[x, rhs])?;
                require!(**bias == ty, "the bias must be {ty}");
                activation.as_deref().map_or(Ok(ty.clone()), |op| op.infer(&[&ty]))
            }
            (
                Composite::Attention(attention)
                | Composite::AttentionTangent(attention)
                | Composite::AttentionGradients(attention),
                _,
            ) => attention.infer(AttentionPart::of(self)[index], operands),
            (Composite::Quantised(op), parts) => op.infer(x, parts),
            (Composite::Delta, &[key, value, decay, strength, state]) => {
                Delta::RESULTS[index].infer([x, key, value, decay, strength, state])
            }
            (Composite::Fourier(op), _) => op.infer(operands),
            _ => Err(format!("it does not take {} operands", operands.len())),
        }
    }
}

impl Graph {
    /// The decomposition of `node`, given what stands for its `args` in another graph, if its value
    /// is a composite's.
    pub fn decompose<'b>(&self, node: &Node, args: &[Expr<'b>]) -> Option<Expr<'b>> {
        let (op, index) = self.as_composite(node)?;
        Some(match node.op {
            Op::Result(..) => op.decompose(index, &args[0].args()),
            _ => op.decompose(index, args),
        })
    }

    /// The graph with primitives for every composite that `keep` refuses. Inputs stay, in order.
    pub fn decomposed(&self, keep: impl Fn(&Composite) -> bool) -> Result<Graph, Error> {
        let must_go = |node: &Node| matches!(&node.op, Op::Composite(op) if !keep(op));
        let mut graph = self.clone();
        while graph.nodes.iter().any(must_go) {
            let builder = crate::Builder::default();
            let values = builder.replay(&graph, |node, args| {
                let decomposed = must_go(graph.owner(node)).then(|| graph.decompose(node, args));
                decomposed.flatten().unwrap_or_else(|| builder.add(node.op.clone(), args))
            });
            graph.outputs.iter().for_each(|output| {
                builder.output(output.port.clone(), values[output.value.index()])
            });
            let whole = builder.finish()?;
            // Nothing reads the nodes whose results were replaced.
            graph = whole.prune(|id| !whole[id].op.has_results());
        }
        Ok(graph)
    }
}
