//! Absorbing views, scales, a bias and an activation into a dot.

use super::Found;
use gradloom_ir::{Axes, Composite, Expr, Op, Shape, inverse};
use std::ops::RangeInclusive;

/// The factors that may move across a dot. One further from one may be there to keep the sum in
/// range.
pub const MODEST_SCALES: RangeInclusive<f64> = 1.0 / 1024.0..=1024.0;

/// A transposed operand is the same dot with its labels permuted.
pub fn transposed<'b>(found: &Found<'_, 'b>, side: usize) -> Option<Expr<'b>> {
    let (mut contraction, Op::Transpose(order)) = (found.contraction("dot")?, found.op("view")?)
    else {
        return None;
    };
    let labels = if side == 0 { &mut contraction.lhs } else { &mut contraction.rhs };
    *labels = inverse(order).iter().map(|&axis| labels[axis]).collect();
    Some(found.value("a")?.dot(contraction, found.value("b")?))
}

/// So is a transposed result.
pub fn transposed_result<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let Op::Transpose(order) = found.op("view")? else { return None };
    Some(found.value("a")?.dot(found.contraction("dot")?.transposed(order), found.value("b")?))
}

/// A batch axis along which one operand repeats is just more rows or columns of the other.
pub fn broadcast<'b>(found: &Found<'_, 'b>, side: usize) -> Option<Expr<'b>> {
    let mut contraction = found.contraction("dot")?;
    let mut operands = [found.value("a")?, found.value("b")?];
    let narrow = operands[side].shape();
    let wide = found.value("view")?.shape();
    let batch = contraction.labels().batch;
    let labels = if side == 0 { &mut contraction.lhs } else { &mut contraction.rhs };
    let kept: Axes = (0..narrow.len()).filter(|&axis| narrow[axis] == wide[axis]).collect();
    if (0..narrow.len()).any(|axis| !kept.contains(&axis) && !batch.contains(&labels[axis])) {
        return None;
    }
    *labels = kept.iter().map(|&axis| labels[axis]).collect();
    operands[side] =
        operands[side].reshape(&kept.iter().map(|&axis| narrow[axis]).collect::<Shape>());
    Some(operands[0].dot(contraction, operands[1]))
}

/// Scales move to the result, where they cost no kernel. Half types have too little range for that.
pub fn scaled<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let scales = [found.number("scale")?, found.number("by").unwrap_or(1.0)];
    let product = scales[0] * scales[1];
    let is_modest =
        scales.iter().chain([&product]).all(|scale| MODEST_SCALES.contains(&scale.abs()));
    let dot = found.value("a")?.dot(found.contraction("dot")?, found.value("b")?);
    (is_modest && found.ty.dtype.accumulator() == found.ty.dtype).then(|| dot * product)
}

pub fn biased<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    dense(found, [found.value("a")?, found.value("b")?, found.value("bias")?], None)
}

pub fn activated<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    dense(
        found,
        [found.value("a")?, found.value("b")?, found.value("bias")?],
        Some(found.op("f")?.clone()),
    )
}

/// The matched dot on other operands, with a bias and perhaps an activation.
pub fn dense<'b>(
    found: &Found<'_, 'b>,
    [a, b, bias]: [Expr<'b>; 3],
    activation: Option<Op>,
) -> Option<Expr<'b>> {
    let op = Composite::Dense(found.contraction("dot")?, activation.map(Box::new));
    Some(a.builder.add(Op::Composite(op), &[a, b, bias.broadcast(&found.ty.shape)]))
}
