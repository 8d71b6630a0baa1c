//! Tangents of composites. The forward pass keeps the composite; only the derivative is spelled
//! out.

use super::{Tangents, delta, jvp};
use crate::autodiff::alias;
use gradloom_ir::{Binary, Compare, Composite, Delta, Expr, Op, Scalar, Unary};

pub(super) fn rule<'b>(
    op: &Composite,
    y: Expr<'b>,
    tangents: Tangents<'_, 'b>,
) -> Option<Expr<'b>> {
    let args = y.owner().args();
    let index = y.op().result_index();
    let last = y.rank().saturating_sub(1);
    let wide = |x: Expr<'b>| x.cast(x.dtype().accumulator());
    let dx = || tangents[0].map(wide);
    let scale = |x: Expr<'b>, epsilon: Scalar| {
        1.0 / ((x * x).mean(&[last]) + epsilon.to_f64()).unary(Unary::Sqrt)
    };
    let tangent = match *op {
        Composite::Softmax(axis) => {
            let (y, weighted) = (wide(y), wide(y) * dx()?);
            weighted - y * weighted.sum(&[axis])
        }
        Composite::LogSoftmax(axis) => {
            let dx = dx()?;
            dx - (wide(y).unary(Unary::Exp) * dx).sum(&[axis])
        }
        Composite::LayerNorm(epsilon) => {
            let x = wide(args[0]);
            let y = wide(y);
            let dx = dx()?;
            let scaled = dx * scale(x - x.mean(&[last]), epsilon);
            scaled - scaled.mean(&[last]) - y * (y * scaled).mean(&[last])
        }
        Composite::RmsNorm(epsilon) => {
            let y = wide(y);
            let scaled = dx()? * scale(wide(args[0]), epsilon);
            scaled - y * (y * scaled).mean(&[last])
        }
        Composite::CrossEntropy => {
            let x = wide(args[0]);
            let labels = args[1];
            let shape = args[0].shape();
            let is_label =
                y.builder.iota(&shape, last).cast(labels.dtype()).compare(Compare::Eq, labels);
            let below = labels.compare(Compare::Lt, labels.like(shape[last] as f64));
            let counts = labels.like(0.0).compare(Compare::Le, labels).binary(Binary::And, below);
            let slope = x.composite(Composite::Softmax(last)) - is_label.cast(x.dtype());
            (dx()?.only_where(counts) * slope).sum(&[last])
        }
        // A bias's cotangent is as large as the scores, so it gains nothing from the fused parts.
        Composite::Attention(ref attention)
            if index == 0 && tangents[3..].iter().all(Option::is_none) =>
        {
            let tangents =
                (0..3).map(|operand| tangents[operand].unwrap_or_else(|| args[operand].like(0.0)));
            let operands: Vec<Expr<'b>> = args.iter().copied().chain([y]).chain(tangents).collect();
            y.builder.add(Op::Composite(Composite::AttentionTangent(attention.clone())), &operands)
        }
        Composite::Quantised(_) if tangents[1..].iter().all(Option::is_none) => {
            y.builder.add(y.op(), &[&[tangents[0]?], &args[1..]].concat())
        }
        Composite::Fourier(op) => {
            let or_zero = |tangent: &Option<Expr<'b>>| tangent.unwrap_or_else(|| args[0].like(0.0));
            op.of(&Vec::from_iter(tangents.iter().map(or_zero)))[index]
        }
        // Differentiating a new decomposition recomputes attention's weights, instead of storing
        // them for every layer.
        Composite::Gelu
        | Composite::GeluTanh
        | Composite::Dense(..)
        | Composite::Quantised(_)
        | Composite::Delta
        | Composite::Defined(_)
        | Composite::Attention(_)
        | Composite::AttentionTangent(_)
        | Composite::AttentionGradients(_) => {
            let own = |(&x, tangent): (&Expr<'b>, &Option<_>)| {
                if tangent.is_some() { alias(x) } else { x }
            };
            let operands: Vec<Expr<'b>> = args.iter().zip(tangents).map(own).collect();
            let seeds: Vec<_> =
                operands.iter().zip(tangents).filter_map(|(&x, &dx)| Some((x, dx?))).collect();
            let as_loop = match op {
                Composite::Delta => delta::as_scan(Delta::RESULTS[index], &operands),
                _ => None,
            };
            let unrolled = || op.decompose(index, &with_finite_statistics(op, operands));
            jvp(&seeds, &[as_loop.unwrap_or_else(unrolled)])[0]?
        }
    };
    Some(tangent.cast(y.dtype()))
}

/// The operands of `op`, with zeros for the softmax statistics of each row of attention that sees
/// no key.
///
/// Those statistics are not finite. A gradient of attention masks out what it makes from them, but
/// its derivative would multiply them by a zero cotangent, which gives NaN.
fn with_finite_statistics<'b>(op: &Composite, mut operands: Vec<Expr<'b>>) -> Vec<Expr<'b>> {
    if let Composite::AttentionGradients(attention) = op
        && let Some(sees_a_key) = attention.sees_a_key(&operands)
    {
        let statistics = &mut operands[attention.arity()];
        *statistics = statistics.only_where(sees_a_key);
    }
    operands
}
