//! Operators that shorten or lengthen axes.

use super::super::node::{axes, count, counts};
use super::{Node, Outcome};
use crate::Value;
use crate::trace::require;
use gradloom_ir::Edge;

pub fn slice<'t>(n: &Node<'_, 't>, mut x: Value<'t>) -> Outcome<Value<'t>> {
    let starts = n.required_list(1, "starts")?;
    let ends = n.required_list(2, "ends")?;
    let sliced =
        axes(&n.list(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect()), x.rank())?;
    let steps = n.list(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    require!(
        [ends.len(), sliced.len(), steps.len()] == [starts.len(); 3],
        "each start needs one end, axis and step"
    );
    for (at, axis) in sliced.into_iter().map(|axis| axis as isize).enumerate() {
        let length = x.dim(axis) as i64;
        let [start, end] =
            [starts[at], ends[at]].map(|bound| if bound < 0 { bound + length } else { bound });
        // Backwards, the same positions are counted from the other end.
        let (directed, bounds) = match steps[at] > 0 {
            true => (x, [start, end]),
            false => (x.flip(axis), [length - 1 - start.max(0), length - 1 - end.max(-1)]),
        };
        let [start, end] = bounds.map(|bound| bound.clamp(0, length) as usize);
        let step = steps[at].unsigned_abs().try_into().unwrap_or(usize::MAX);
        x = directed.slice(axis, start..end.max(start)).step_by(axis, step);
    }
    Ok(x)
}

pub fn split<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let axis = n.axis(x, 0)?;
    let parts = n.proto.output.len().max(1);
    require!(
        n.or("num_outputs", parts)? == parts,
        "it has {parts} outputs, which is not its num_outputs"
    );
    let total = x.dim(axis);
    let most = total.div_ceil(parts);
    let lengths = match n.list(1, "split")? {
        Some(lengths) => counts(&lengths)?,
        None if n.opset < 18 => vec![most; parts],
        None => (0..parts).map(|part| total.saturating_sub(part * most).min(most)).collect(),
    };
    self::parts(x, axis, lengths)
}

/// `x` cut into parts of these `lengths`.
pub fn parts(x: Value<'_>, axis: isize, lengths: Vec<usize>) -> Outcome<Vec<Value<'_>>> {
    let total = x.dim(axis);
    require!(
        lengths.iter().sum::<usize>() == total,
        "parts of {lengths:?} do not add up to {total}"
    );
    let next = |end: &mut usize, length: usize| {
        *end += length;
        Some(x.slice(axis, *end - length..*end))
    };
    Ok(lengths.into_iter().scan(0, next).collect())
}

/// Crops or pads axes about their centres. An odd position goes or comes at the end.
pub fn centre<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let lengths = counts(&n.required_list(1, "shape")?)?;
    let changed = axes(&n.or("axes", Vec::from_iter(0..x.rank() as i64))?, x.rank())?;
    require!(lengths.len() == changed.len(), "each of {} axes needs a length", changed.len());
    Ok(changed.into_iter().zip(lengths).fold(x, |x, (axis, new)| {
        let (axis, old) = (axis as isize, x.dim(axis as isize));
        let (half, odd) = (old.abs_diff(new) / 2, old.abs_diff(new) % 2);
        if new < old {
            x.slice(axis, half..half + new)
        } else {
            x.pad(axis, half, half + odd, x.tracer().full(x.dtype(), [], 0))
        }
    }))
}

/// Where a position outside an axis of some length is read from.
type Source = fn(i64, i64) -> i64;

const MODES: [(&str, Option<Source>); 4] = [
    ("constant", None),
    ("edge", Some(|position, length| position.clamp(0, length - 1))),
    ("wrap", Some(i64::rem_euclid)),
    (
        "reflect",
        Some(|position, length| {
            length - 1 - (position.rem_euclid((2 * length - 2).max(1)) - length + 1).abs()
        }),
    ),
];

pub fn pad<'t>(n: &Node<'_, 't>, mut x: Value<'t>) -> Outcome<Value<'t>> {
    let pads = n.required_list(1, "pads")?;
    let source = n.choice("mode", &MODES)?;
    let padded =
        axes(&n.list(3, "axes")?.unwrap_or_else(|| (0..x.rank() as i64).collect()), x.rank())?;
    require!(pads.len() == 2 * padded.len(), "each axis needs two of the pads {pads:?}");
    let value = match n.optional(2).filter(|value| value.ty().elements() > 0) {
        Some(value) => value.reshape([]),
        None => n.t.full(x.dtype(), [], n.or("value", 0.0)?),
    };
    for (at, &axis) in padded.iter().enumerate() {
        let ends = [pads[at], pads[at + padded.len()]];
        let signed = axis as isize;
        let [before, after] = ends.map(|pad| count(pad.max(0)));
        let [head, tail] = ends.map(|pad| count(pad.min(0).saturating_neg()));
        let before = before?;
        let after = after?;
        let head = head?;
        let tail = tail?;
        let length = (before + x.dim(signed) + after).checked_sub(head + tail);
        let length = length.ok_or("negative pads remove more than the whole axis")?;
        x = match source.filter(|_| before + after > 0) {
            Some(source) => {
                let kept = x.slice(signed, head..x.dim(signed).saturating_sub(tail));
                let count = kept.dim(signed).max(1) as i64;
                kept.resample(axis, length, |position| {
                    vec![(source(position as i64 - before as i64, count), 1.0)]
                })?
            }
            None => match n.folded(value) {
                Some(number) => {
                    n.t.value(x.expr().pad(axis, Edge { before, after, between: 0 }, number.get(0)))
                }
                None => x.pad(signed, before, after, value),
            }
            .slice(signed, head..head + length),
        };
    }
    Ok(x)
}
