//! `NonZero`, `Compress` and `Unique`, which keep as many elements as their data says.
//!
//! The host finds the positions. The graph gathers the elements, so those have derivatives.

use super::super::node::axis;
use super::{Node, Outcome};
use crate::DType::{Bool, I64};
use crate::Value;
use crate::trace::require;
use gradloom_ir::{Array, Scalar, Type};
use std::cmp::Ordering;

pub fn non_zero<'t>(n: &Node<'_, 't>) -> Outcome<Vec<Value<'t>>> {
    n.search(&[0], |operands| {
        let shape = &operands[0].ty().shape;
        let places = places_of_non_zeros(&operands[0]);
        let coordinates = (0..shape.len()).flat_map(|axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            places.iter().map(move |place| place / stride % shape[axis])
        });
        Ok(vec![integers(&[shape.len(), places.len()], coordinates)])
    })
}

pub fn compress<'t>(n: &Node<'_, 't>, x: Value<'t>, condition: Value<'t>) -> Outcome<Value<'t>> {
    require!(
        condition.dtype() == Bool && condition.rank() == 1,
        "the condition must be a vector of bools"
    );
    let (x, axis) = along_axis_or_flat(n, x)?;
    let length = x.shape()[axis];
    let found = n.search(&[1], move |operands| {
        let places = places_of_non_zeros(&operands[0]);
        match places.iter().find(|&&place| place >= length) {
            Some(place) => Err(format!(
                "the condition is true at index {place}, outside an axis of length {length}"
            )),
            None => Ok(vec![integers(&[places.len()], places)]),
        }
    })?;
    Ok(x.take(axis as isize, found[0]))
}

pub fn unique<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let is_sorted = n.or("sorted", true)?;
    let (x, axis) = along_axis_or_flat(n, x)?;
    let shape = x.shape();
    let found = n.search(&[0], move |operands| {
        distinct_slices(&operands[0].reshape(&shape), axis, is_sorted)
    })?;
    Ok([vec![x.take(axis as isize, found[0])], found].concat())
}

/// `x` and the `axis` attribute, or without that, `x` as a vector and its one axis.
fn along_axis_or_flat<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<(Value<'t>, usize)> {
    Ok(match n.attribute("axis")? {
        Some(number) => (x, axis(number, x.rank())?),
        None => (x.reshape([x.ty().elements()]), 0),
    })
}

/// Row-major positions. NaN is not zero.
fn places_of_non_zeros(x: &Array) -> Vec<usize> {
    let numbered = x.scalars().enumerate();
    numbered.filter(|(_, element)| element.to_f64() != 0.0).map(|(place, _)| place).collect()
}

/// Groups the equal slices along `axis`. Gives each group's first position, each slice's group, and
/// each group's size.
fn distinct_slices(x: &Array, axis: usize, is_sorted: bool) -> Outcome<Vec<Array>> {
    let shape = &x.ty().shape;
    let length = shape[axis];
    let inner: usize = shape[axis + 1..].iter().product();
    let size = x.ty().elements().checked_div(length).unwrap_or(0);
    let element =
        |slice: usize, at: usize| x.get((at / inner * length + slice) * inner + at % inner);
    let compare = |&a: &usize, &b: &usize| {
        let mut orders = (0..size).map(|at| ascending(element(a, at), element(b, at)));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };

    // Slices with no elements take no memory, so there can be more of them than it has room for.
    let mut order = Vec::new();
    order.try_reserve_exact(length).map_err(|_| format!("{length} slices do not fit in memory"))?;
    order.extend(0..length);
    // The sort is stable, so each group begins with its first occurrence.
    order.sort_by(compare);
    let mut groups = Vec::from_iter(order.chunk_by(|a, b| compare(a, b).is_eq()));
    if !is_sorted {
        groups.sort_unstable_by_key(|group| group[0]);
    }
    let mut group_of = vec![0; length];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&slice| group_of[slice] = number);
    }
    Ok(vec![
        integers(&[groups.len()], groups.iter().map(|group| group[0])),
        integers(&[length], group_of),
        integers(&[groups.len()], groups.iter().map(|group| group.len())),
    ])
}

/// The order of [`Value::sort`]: both zeros are equal, and so are all NaNs, which are greatest.
pub fn ascending(a: Scalar, b: Scalar) -> Ordering {
    if !a.dtype().is_float() {
        return a.to_i64().cmp(&b.to_i64());
    }
    let [a, b] = [a, b].map(Scalar::to_f64);
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

/// An i64 array of positions or counts.
pub fn integers(shape: &[usize], numbers: impl IntoIterator<Item = usize>) -> Array {
    Array::build(Type::new(I64, shape), |elements: &mut [i64]| {
        elements.iter_mut().zip(numbers).for_each(|(element, number)| *element = number as i64);
    })
}
