//! Operators that combine or order the elements along axes.

use super::super::node::{axes, axis, count};
use super::{Node, Outcome, axes_from, positions, scaled, shapes};
use crate::DType::I64;
use crate::trace::require;
use crate::{Keep, Value};

/// An op along one axis.
type Along<'t> = fn(Value<'t>, isize) -> Value<'t>;

pub fn reduce<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    op: impl Fn(Keep<Vec<isize>>) -> Value<'t>,
) -> Outcome<Value<'t>> {
    let named = axes(&n.list(1, "axes")?.unwrap_or_default(), x.rank())?;
    let is_all = named.is_empty() && !n.or("noop_with_empty_axes", false)?;
    let axes =
        if is_all { axes_from(x, 0) } else { named.iter().map(|&axis| axis as isize).collect() };
    let remaining: Vec<usize> =
        axes_from(x, 0).iter().filter(|own| !axes.contains(own)).map(|&own| x.dim(own)).collect();
    let reduced = op(Keep(axes)).cast(x.dtype());
    Ok(if n.or("keepdims", true)? { reduced } else { reduced.reshape(remaining) })
}

pub fn position<'t>(n: &Node<'_, 't>, x: Value<'t>, first: Along<'t>) -> Outcome<Value<'t>> {
    let axis = n.axis(x, 0)?;
    let last = || -first(x.flip(axis), axis) + (x.dim(axis) as i64 - 1);
    let found = if n.or("select_last_index", false)? { last() } else { first(x, axis) }.cast(I64);
    Ok(if n.or("keepdims", true)? { found.unsqueeze(axis) } else { found })
}

/// Softmax and its kin. Before opset 13, a row is all the axes from `axis` on.
pub fn rowwise<'t>(n: &Node<'_, 't>, x: Value<'t>, op: Along<'t>) -> Outcome<Value<'t>> {
    rows(x, n.axis(x, if n.opset < 13 { 1 } else { -1 })?, n.opset, op)
}

/// The same at any `opset`.
pub fn rows<'t>(x: Value<'t>, axis: isize, opset: i64, op: Along<'t>) -> Outcome<Value<'t>> {
    let is_one_axis = opset >= 13 || axis + 1 == x.rank() as isize;
    Ok(if is_one_axis {
        op(x, axis)
    } else {
        op(shapes::matrix(x, axis as i64)?, 1).reshape(x.shape())
    })
}

pub fn hardmax(x: Value<'_>, axis: isize) -> Value<'_> {
    positions(x, axis).equal(x.argmax(axis).unsqueeze(axis)).cast(x.dtype())
}

/// A running sum or product, which starts from `identity`.
pub fn running<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    op: Along<'t>,
    identity: i32,
) -> Outcome<Value<'t>> {
    let axis = axis(n.scalar(1)?.to_i64(), x.rank())? as isize;
    let is_reversed = n.or("reverse", false)?;
    let directed = |x: Value<'t>| if is_reversed { x.flip(axis) } else { x };
    let sums = op(directed(x), axis);
    Ok(directed(if n.or("exclusive", false)? {
        sums.pad(axis, 1, 0, identity).slice(axis, ..x.dim(axis))
    } else {
        sums
    }))
}

pub fn top_k<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let axis = n.axis(x, -1)?;
    let k = if n.opset < 10 { n.required("k")? } else { count(n.scalar(1)?.to_i64())? };
    let positions =
        if n.or("largest", true)? { x.top_k(axis, k).1 } else { x.sort(axis).1.slice(axis, ..k) };
    Ok(vec![x.gather(axis, positions), positions.cast(I64)])
}

pub fn gemm<'t>(n: &Node<'_, 't>, a: Value<'t>, b: Value<'t>) -> Outcome<Value<'t>> {
    require!(b.rank() == 2, "the second factor must be a matrix");
    let a = if n.or("transA", false)? && a.rank() > 1 { a.transpose(-2, -1) } else { a };
    let product =
        scaled(if n.or("transB", false)? { a.linear(b) } else { a.matmul(b) }, n.or("alpha", 1.0)?);
    let beta = n.or("beta", 1.0)?;
    let addend = n.optional(2).filter(|_| beta != 0.0);
    Ok(addend.map_or(product, |addend| product + scaled(addend, beta).broadcast(product.shape())))
}
