//! Products of quantised tensors, which are exact.
//!
//! Both backends have kernels for a dot of bytes that are cast to i32. So the zero points are
//! multiplied out: `(a - p)(b - q) = ab - p sum(b - q) - q sum(a)`. If `b` and `q` are weights, the
//! first of those sums is prepared.

use super::quantised::{Scale, centred, check_bytes};
use super::{Node, Outcome, along, windows};
use crate::DType::{F32, I32};
use crate::trace::require;
use crate::{Keep, Numerics, Value};

/// The most terms whose sum f32 cannot round. Each is at most 255 squared, and it stays under 2^24.
const EXACT_IN_FLOATS: usize = 256;

/// A zero point in i32, unless it is known to be zero.
fn nonzero<'t>(n: &Node<'_, 't>, zero: Option<Value<'t>>) -> Option<Value<'t>> {
    let is_zero = |zero| n.folded(zero).is_some_and(|own| own.scalars().all(|x| x.to_i64() == 0));
    zero.filter(|&zero| !is_zero(zero)).map(|zero| zero.cast(I32))
}

/// The sums of `bytes` less their `zero` along an axis, which keeps length one. The zero point
/// comes last, so that no value as large as the weights has to be prepared.
fn centred_sums<'t>(bytes: Value<'t>, zero: Option<Value<'t>>, axis: isize) -> Value<'t> {
    let sums = bytes.cast(I32).sum(Keep(axis));
    zero.map_or(sums, |zero| sums - zero * bytes.dim(axis) as i64)
}

/// A number for each row of the left factor, or one for all, laid out to broadcast to it.
pub fn by_row(numbers: Value<'_>) -> Value<'_> {
    if numbers.rank() == 1 && numbers.dim(0) != 1 { numbers.unsqueeze(1) } else { numbers }
}

/// The same for each filter of a convolution.
fn by_filter<'t>(numbers: Value<'t>, filters: Value<'t>) -> Value<'t> {
    if numbers.ty().elements() == 1 { numbers } else { along(numbers, filters, 0) }
}

/// The product of two matrices, less their zero points.
pub fn matmul<'t>(
    n: &Node<'_, 't>,
    [a, b]: [Value<'t>; 2],
    [a_zero, b_zero]: [Option<Value<'t>>; 2],
) -> Outcome<Value<'t>> {
    check_bytes(a)?;
    check_bytes(b)?;
    // A vector is one row or one column, whose axis the result lacks.
    let left = if a.rank() == 1 { a.unsqueeze(0) } else { a };
    let right = if b.rank() == 1 { b.unsqueeze(1) } else { b };
    let (a_zero, b_zero) = (nonzero(n, a_zero).map(by_row), nonzero(n, b_zero));
    let mut sums = left.cast(I32).matmul(right.cast(I32));
    if let Some(zero) = a_zero {
        let mut rows = left.shape();
        rows.last_mut().into_iter().for_each(|length| *length = 1);
        sums -= zero.broadcast(rows) * centred_sums(right, b_zero, -2);
    }
    if let Some(zero) = b_zero {
        require!(zero.rank() < 2 || zero.dim(-2) == 1, "a column must have one zero point");
        sums -= left.cast(I32).sum(Keep(-1)) * zero.broadcast(right.sum(Keep(-2)).shape());
    }
    let sums = if a.rank() == 1 { sums.squeeze(-2) } else { sums };
    Ok(if b.rank() == 1 { sums.squeeze(-1) } else { sums })
}

/// The same for a convolution, whose padding stands for zero.
pub fn conv<'t>(
    n: &Node<'_, 't>,
    [x, filters]: [Value<'t>; 2],
    [x_zero, filter_zero]: [Option<Value<'t>>; 2],
) -> Outcome<Value<'t>> {
    check_bytes(x)?;
    let x_zero = x_zero.map(|zero| zero.reshape([]));
    let centred_filters = centred(filters, filter_zero.map(|zero| by_filter(zero, filters)))?;
    let groups: usize = n.or("group", 1)?;
    // Depthwise filters have too few terms for packed dots, and their kernels take floats.
    if groups > 1 && filters.shape().iter().skip(1).product::<usize>() <= EXACT_IN_FLOATS {
        let [x, filters] = [centred(x, x_zero)?, centred_filters].map(|own| own.cast(F32));
        return Ok(n.t.with_numerics(Numerics::Exact, || windows::conv(n, x, filters))?.cast(I32));
    }

    let (x, options) = windows::padded_for_conv(n, x, filters, x_zero)?;
    let mut sums = x.cast(I32).conv(filters.cast(I32), options.clone());
    if let Some(zero) = nonzero(n, x_zero) {
        let each = filter_zero.map(|zero| zero.cast(I32).reshape([zero.ty().elements(), 1]));
        sums -= along(zero * centred_sums(filters.flatten(1), each, 1).flatten(0), sums, 1);
    }
    if let Some(zero) = nonzero(n, filter_zero) {
        let mut shape = filters.shape();
        shape[0] = groups;
        let ones = n.t.full(x.dtype(), shape, 1).cast(I32);
        let of_windows = x.cast(I32).conv(ones, options).repeat(1, filters.dim(0) / groups.max(1));
        sums -= of_windows * along(zero.broadcast([filters.dim(0)]), sums, 1);
    }
    Ok(sums)
}

pub fn linear_matmul<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let [a, b, y] = [Scale::at(n, 1)?, Scale::at(n, 4)?, Scale::at(n, 6)?];
    let sums = matmul(n, [n.input(0)?, n.input(3)?], [a.zero, b.zero])?;
    y.round(sums.cast(F32) * (by_row(a.step) * b.step / y.step), n.input(0)?.dtype())
}

pub fn linear_conv<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let [x, filters, y] = [Scale::at(n, 1)?, Scale::at(n, 4)?, Scale::at(n, 6)?];
    let sums = conv(n, [n.input(0)?, n.input(3)?], [x.zero, filters.zero])?;
    let sums = windows::with_bias(n.optional(8).map(|bias| bias.cast(I32)), sums);
    let factors = (x.step * filters.step / y.step).broadcast([sums.dim(1)]);
    y.round(sums.cast(F32) * along(factors, sums, 1), n.input(0)?.dtype())
}
