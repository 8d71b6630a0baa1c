//! Operators whose positions come from data.

use super::super::node::{axis, count};
use super::elementwise::floored_remainder;
use super::{Node, Outcome, axes_from, positions};
use crate::DType::{I32, I64};
use crate::trace::{position, require};
use crate::{Combine, Value};
use gradloom_ir::Array;

/// Makes a run fail unless each of `indices` is a position along `axis` of `x`. Known ones that are
/// cost it nothing.
pub fn assert_in_range<'t>(
    n: &Node<'_, 't>,
    indices: Value<'t>,
    x: Value<'t>,
    axis: isize,
) -> Outcome<()> {
    require!(matches!(indices.dtype(), I32 | I64), "indices must be i32 or i64");
    let length = x.dim(axis);
    let range = -(length as i64)..length as i64;
    let is_valid = |known: Array| known.scalars().all(|index| range.contains(&index.to_i64()));
    if !n.folded(indices).is_some_and(is_valid) {
        n.t.assert_in_range(
            indices,
            length,
            &format!("an index is outside axis {axis}, of length {length}"),
        );
    }
    Ok(())
}

pub fn gather<'t>(n: &Node<'_, 't>, x: Value<'t>, indices: Value<'t>) -> Outcome<Value<'t>> {
    let axis = n.axis(x, 0)?;
    assert_in_range(n, indices, x, axis)?;
    // One known position is a view, which costs nothing.
    let only = n.folded(indices).filter(|_| indices.rank() == 0 && indices.dtype().is_integer());
    let only = only.and_then(|index| position(index.get(0).to_i64().try_into().ok()?, x.dim(axis)));
    Ok(only.map_or_else(|| x.take(axis, indices), |position| x.at(axis, position as isize)))
}

/// The axes but `axis`, along which ONNX's indices may be shorter than the tensor.
fn others(x: Value<'_>, indices: Value<'_>, axis: isize) -> Outcome<Vec<isize>> {
    require!(indices.rank() == x.rank(), "the indices must have the tensor's rank");
    let others: Vec<isize> = axes_from(x, 0).into_iter().filter(|&other| other != axis).collect();
    let fit = others.iter().all(|&other| indices.dim(other) <= x.dim(other));
    require!(fit, "the indices may be longer than the tensor only along axis {axis}");
    Ok(others)
}

pub fn gather_elements<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    indices: Value<'t>,
) -> Outcome<Value<'t>> {
    let axis = n.axis(x, 0)?;
    let corner = others(x, indices, axis)?
        .into_iter()
        .fold(x, |x, other| x.slice(other, ..indices.dim(other)));
    assert_in_range(n, indices, x, axis)?;
    Ok(corner.gather(axis, indices))
}

pub fn scatter_elements<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    mut indices: Value<'t>,
    mut updates: Value<'t>,
) -> Outcome<Value<'t>> {
    require!(updates.shape() == indices.shape(), "the updates must have the indices' shape");
    let axis = n.axis(x, 0)?;
    assert_in_range(n, indices, x, axis)?;
    for other in others(x, indices, axis)? {
        // An index that is out of range drops its update.
        let missing = x.dim(other) - indices.dim(other);
        (indices, updates) =
            (indices.pad(other, 0, missing, x.dim(axis) as i64), updates.pad(other, 0, missing, 0));
    }
    combined(n, x, updates, |x, updates, combine| x.scatter(axis, indices, updates, combine))
}

/// `x` with `updates` scattered into it by the node's reduction.
fn combined<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    updates: Value<'t>,
    scatter: impl Fn(Value<'t>, Value<'t>, Combine) -> Value<'t>,
) -> Outcome<Value<'t>> {
    use Combine::*;
    if n.attribute("reduction")? == Some("mean") {
        let wide = if x.dtype().is_float() { x.dtype().accumulator() } else { I64 };
        let ones = |like: Value<'t>| n.t.full(wide, like.shape(), 1);
        let sum = scatter(x.cast(wide), updates.cast(wide), Add);
        let count = scatter(ones(x), ones(updates), Add);
        let floored = if wide == I64 { sum - floored_remainder(sum, count) } else { sum };
        return Ok((floored / count).cast(x.dtype()));
    }
    let reductions =
        [("none", Replace), ("add", Add), ("mul", Multiply), ("max", Max), ("min", Min)];
    Ok(scatter(x, updates, n.choice("reduction", &reductions)?))
}

/// `x` with the axes that the tuples in `indices` address merged into axis `first`, and each
/// tuple's place there.
fn merged<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    indices: Value<'t>,
    first: usize,
) -> Outcome<(Value<'t>, Value<'t>)> {
    let shape = x.shape();
    let tuples = indices.shape();
    let (&depth, tuples) = tuples.split_last().ok_or("the indices need an axis")?;
    require!(
        first + depth <= shape.len(),
        "the tensor has too few axes for indices with {depth} parts"
    );
    require!(
        tuples.get(..first) == Some(&shape[..first]),
        "the batch axes of the tensor and the indices differ"
    );
    let lengths = &shape[first..first + depth];
    let total: usize = lengths.iter().product();
    let mut place = x.tracer().full(indices.dtype(), tuples, 0);
    for (part, &length) in lengths.iter().enumerate() {
        let index = indices.at(-1, part as isize);
        assert_in_range(n, index, x, (first + part) as isize)?;
        place = place * length as i64 + from_start(index, length);
    }
    Ok((x.reshape([&shape[..first], &[total], &shape[first + depth..]].concat()), place))
}

fn from_start(index: Value<'_>, length: usize) -> Value<'_> {
    index.less(0).select(index + length as i64, index)
}

pub fn gather_nd<'t>(n: &Node<'_, 't>, x: Value<'t>, indices: Value<'t>) -> Outcome<Value<'t>> {
    let batch: usize = n.or("batch_dims", 0)?;
    let (rows, places) = merged(n, x, indices, batch)?;
    let (row, each): (Vec<usize>, usize) = (
        rows.shape().into_iter().skip(batch + 1).collect(),
        places.shape().iter().skip(batch).product(),
    );
    let line = places.reshape([&x.shape()[..batch], &[each], &vec![1; row.len()]].concat());
    Ok(rows.gather(batch as isize, line).reshape([places.shape(), row].concat()))
}

pub fn scatter_nd<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    indices: Value<'t>,
    updates: Value<'t>,
) -> Outcome<Value<'t>> {
    let (rows, places) = merged(n, x, indices, 0)?;
    Ok(combined(n, rows, updates, |rows, updates, combine| rows.put(0, places, updates, combine))?
        .reshape(x.shape()))
}

pub fn one_hot<'t>(n: &Node<'_, 't>, indices: Value<'t>) -> Outcome<Value<'t>> {
    let depth = count(n.scalar(1)?.to_i64())?;
    let values = n.input(2)?;
    require!(values.shape() == [2], "the values must be a pair");
    let axis = axis(n.or("axis", -1)?, indices.rank() + 1)?;
    let mut shape = indices.shape();
    shape.insert(axis, depth);
    let labels = from_start(indices.cast(I64), depth).unsqueeze(axis as isize).broadcast(shape);
    Ok(labels
        .equal(positions(labels, axis as isize).cast(I64))
        .select(values.at(0, 1), values.at(0, 0)))
}

pub fn triangle<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let rows = x.axis(-2)? as isize;
    let diagonal = (positions(x, rows + 1) - positions(x, rows)).cast(I64);
    let limit = n.optional(1).map_or_else(|| n.t.full(I64, [], 0), |limit| limit.reshape([]));
    Ok(if n.or("upper", true)? {
        diagonal.greater_equal(limit)
    } else {
        diagonal.less_equal(limit)
    }
    .select(x, 0))
}

/// Reverses as many of each example's first steps as it has `lengths`.
pub fn reverse_prefixes<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    lengths: Value<'t>,
) -> Outcome<Value<'t>> {
    let (batch, time): (isize, isize) = (n.or("batch_axis", 1)?, n.or("time_axis", 0)?);
    require!(
        matches!([batch, time], [0, 1] | [1, 0]),
        "the batch and the time must be axes 0 and 1"
    );
    let most = x.dim(time);
    n.t.assert_lengths(lengths, most);
    let (lengths, steps) = (super::along(lengths.cast(I32), x, batch), positions(x, time));
    Ok(x.gather(time, steps.less(lengths).select(lengths - 1 - steps, steps)))
}
