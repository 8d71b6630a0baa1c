//! Products of quantised tensors, which are exact.
//!
//! The fast kernels are those for floats. So a product is summed in runs that are too short for f32 to
//! round, and those are added in i32.

use super::quantised::{Scale, centred};
use super::{Node, Outcome, windows};
use crate::DType::{F32, I32};
use crate::trace::require;
use crate::{Numerics, Value};
use std::ops::Range;

/// The terms of a run. Each is at most 255 squared, so their sum stays under 2^24.
const RUN: usize = 256;

/// The i32 sum of what `product` makes of each `run` of so many positions.
fn in_runs<'t>(
    count: usize,
    run: usize,
    product: impl Fn(Range<usize>) -> Outcome<Value<'t>>,
) -> Outcome<Value<'t>> {
    let part = |start: usize| Outcome::Ok(product(start..count.min(start + run))?.cast(I32));
    (run..count).step_by(run).try_fold(part(0)?, |sum, start| Ok(sum + part(start)?))
}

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
    let (a, b) = (centred(a, a_zero.map(by_row))?, centred(b, b_zero)?);
    let (depth, rows) = (a.dim(-1), if b.rank() == 1 { 0 } else { -2 });
    require!(b.dim(rows) == depth, "the inner lengths are {depth} and {}", b.dim(rows));
    in_runs(depth, RUN, |run| {
        let (a, b) = (a.slice(-1, run.clone()).cast(F32), b.slice(rows, run).cast(F32));
        Ok(a.tracer().with_numerics(Numerics::Exact, || a.matmul(b)))
    })
}

/// The same for a convolution, whose padding stands for zero.
pub fn conv<'t>(
    n: &Node<'_, 't>,
    [x, filters]: [Value<'t>; 2],
    [x_zero, filter_zero]: [Option<Value<'t>>; 2],
) -> Outcome<Value<'t>> {
    let x = centred(x, x_zero.map(|zero| zero.reshape([])))?;
    let filters = centred(filters, filter_zero.map(|zero| by_filter(zero, filters)))?;
    let in_floats = |x: Value<'t>, filters: Value<'t>| {
        n.t.with_numerics(Numerics::Exact, || windows::conv(n, x.cast(F32), filters.cast(F32)))
    };
    let channels = filters.dim(1);
    let taps = filters.shape().iter().skip(2).product::<usize>().max(1);
    if channels * taps <= RUN {
        return Ok(in_floats(x, filters)?.cast(I32));
    }
    // A run is of whole channels, and a group's would not lie side by side.
    if taps > RUN || x.dim(1) != channels {
        return windows::conv(n, x, filters);
    }
    in_runs(channels, RUN / taps, |run| in_floats(x.slice(1, run.clone()), filters.slice(1, run)))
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
