//! Products of quantised tensors. They sum in i32, so they are exact.

use super::quantised::{Scale, centred};
use super::{Node, Outcome, windows};
use crate::DType::{F32, I32};
use crate::Value;

/// A number for each row of the left factor, or one for all, laid out to broadcast to it.
pub fn by_row(numbers: Value<'_>) -> Value<'_> {
    if numbers.rank() == 1 && numbers.dim(0) != 1 { numbers.unsqueeze(1) } else { numbers }
}

/// The same for each filter of a convolution.
fn by_filter<'t>(numbers: Value<'t>, filters: Value<'t>) -> Value<'t> {
    if numbers.ty().elements() == 1 { numbers } else { super::along(numbers, filters, 0) }
}

/// The product of two matrices, less their zero points.
pub fn matmul<'t>(
    [a, b]: [Value<'t>; 2],
    [a_zero, b_zero]: [Option<Value<'t>>; 2],
) -> Outcome<Value<'t>> {
    Ok(centred(a, a_zero.map(by_row))?.matmul(centred(b, b_zero)?))
}

/// The same for a convolution, whose padding stands for zero.
pub fn conv<'t>(
    n: &Node<'_, 't>,
    [x, filters]: [Value<'t>; 2],
    [x_zero, filter_zero]: [Option<Value<'t>>; 2],
) -> Outcome<Value<'t>> {
    let x = centred(x, x_zero.map(|zero| zero.reshape([])))?;
    windows::conv(n, x, centred(filters, filter_zero.map(|zero| by_filter(zero, filters)))?)
}

pub fn linear_matmul<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let [a, b, y] = [Scale::at(n, 1)?, Scale::at(n, 4)?, Scale::at(n, 6)?];
    let sums = matmul([n.input(0)?, n.input(3)?], [a.zero, b.zero])?;
    y.round(sums.cast(F32) * (by_row(a.step) * b.step / y.step), n.input(0)?.dtype())
}

pub fn linear_conv<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let [x, filters, y] = [Scale::at(n, 1)?, Scale::at(n, 4)?, Scale::at(n, 6)?];
    let sums = conv(n, [n.input(0)?, n.input(3)?], [x.zero, filters.zero])?;
    let sums = windows::with_bias(n.optional(8).map(|bias| bias.cast(I32)), sums);
    let factors = (x.step * filters.step / y.step).broadcast([sums.dim(1)]);
    y.round(sums.cast(F32) * super::along(factors, sums, 1), n.input(0)?.dtype())
}
