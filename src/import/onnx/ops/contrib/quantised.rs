//! Operators on quantised tensors. Most are the float operator between a dequantising and a
//! quantising.

use super::super::integer::{self, by_row};
use super::super::quantised::Scale;
use super::super::{Node, Outcome, axes_from, scaled, windows};
use super::attention::of_projections;
use crate::DType::{F32, I32, U8};
use crate::Value;
use crate::trace::require;

/// The numbers in the input at `position`, whose scale and zero point follow it.
fn operand<'t>(n: &Node<'_, 't>, position: usize) -> Outcome<Value<'t>> {
    Scale::at(n, position + 1)?.dequantise(n.input(position)?)
}

pub fn unary<'t>(
    n: &Node<'_, 't>,
    op: impl FnOnce(Value<'t>) -> Outcome<Value<'t>>,
) -> Outcome<Value<'t>> {
    Scale::at(n, 3)?.quantise(op(operand(n, 0)?)?, n.input(0)?.dtype())
}

/// The same for an `op` that takes its channels first, wherever the node has them.
pub fn pooled<'t>(
    n: &Node<'_, 't>,
    op: impl FnOnce(Value<'t>) -> Outcome<Value<'t>>,
) -> Outcome<Value<'t>> {
    if !n.or("channels_last", false)? {
        return unary(n, op);
    }
    unary(n, |x| {
        require!(x.rank() >= 3, "an image needs three axes");
        let (mut forth, mut back) = (axes_from(x, 0), axes_from(x, 0));
        forth[1..].rotate_right(1);
        back[1..].rotate_left(1);
        Ok(op(x.permute(forth))?.permute(back))
    })
}

/// Unlike `AveragePool`, it counts as padding all that a window hangs over.
pub fn average_pool<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    if !n.or("count_include_pad", false)? {
        return Ok(x.average_pool(windows::pool(n, x)?));
    }
    let sizes: Vec<usize> = n.required("kernel_shape")?;
    Ok(windows::sum_pool(n, x)? / sizes.iter().map(|&size| size as f64).product::<f64>())
}

pub fn select<'t>(n: &Node<'_, 't>, condition: Value<'t>) -> Outcome<Value<'t>> {
    let chosen = condition.select(operand(n, 1)?, operand(n, 4)?);
    Scale::at(n, 7)?.quantise(chosen, n.input(1)?.dtype())
}

/// `Attention`, whose queries, keys and values come from a product of bytes.
pub fn attention<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    weights: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let (bias, x_step, weights_step) = (n.input(2)?, n.input(3)?, n.input(4)?);
    let sums = integer::matmul(n, [x, weights], [n.optional(6), n.optional(7)])?.cast(F32);
    let all = (sums * (x_step.cast(F32) * weights_step.cast(F32))).cast(bias.dtype()) + bias;
    of_projections(n, all, n.optional(8), n.optional(5), None)
}

pub fn binary<'t>(
    n: &Node<'_, 't>,
    op: fn(Value<'t>, Value<'t>) -> Value<'t>,
) -> Outcome<Value<'t>> {
    Scale::at(n, 6)?.quantise(op(operand(n, 0)?, operand(n, 3)?), n.input(0)?.dtype())
}

pub fn concat<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let parts = (2..n.inputs.len()).step_by(3).map(|position| operand(n, position));
    let joined = n.t.concat(&parts.collect::<Outcome<Vec<_>>>()?, n.required("axis")?);
    Scale::at(n, 0)?.quantise(joined, n.input(2)?.dtype())
}

/// Its result is in floats, unless it is given a scale for one.
pub fn gemm<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let factor = |position, attribute| {
        let x = n.input(position)?;
        Outcome::Ok(if n.or(attribute, false)? { x.transpose(0, 1) } else { x })
    };
    let [a, b] = [Scale::at(n, 1)?, Scale::at(n, 4)?];
    let sums = integer::matmul(n, [factor(0, "transA")?, factor(3, "transB")?], [a.zero, b.zero])?;
    let sums = n.optional(6).map_or(sums, |bias| sums + bias.cast(I32)).cast(F32);
    let step = scaled(a.step, n.or("alpha", 1.0)?) * b.step;
    if n.optional(7).is_none() {
        return Ok(sums * step);
    }
    let y = Scale::at(n, 7)?;
    y.round(sums * (step / y.step), n.input(0)?.dtype())
}

pub fn scaled_matmul<'t>(n: &Node<'_, 't>, a: Value<'t>, b: Value<'t>) -> Outcome<Value<'t>> {
    let (a_step, b_step) = (n.input(2)?, n.input(3)?);
    let sums = integer::matmul(n, [a, b], [n.optional(4), n.optional(5)])?.cast(F32);
    let y = (sums * (by_row(a_step).cast(F32) * b_step.cast(F32))).cast(a_step.dtype());
    Ok(n.optional(6).map_or(y, |bias| y + bias))
}

pub fn dynamic_matmul<'t>(n: &Node<'_, 't>, a: Value<'t>, b: Value<'t>) -> Outcome<Value<'t>> {
    let (own, weights) = (Scale::covering(a)?, Scale::at(n, 2)?);
    let sums = integer::matmul(n, [own.quantise(a, U8)?, b], [own.zero, weights.zero])?;
    let y = sums.cast(F32) * (own.step * weights.step);
    Ok(n.optional(4).map_or(y, |bias| y + bias))
}
