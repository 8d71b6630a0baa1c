//! Scatters. None adds floats atomically, so every run gives the same bits.
//!
//! | Updates along the axis | Method |
//! |---|---|
//! | floats that combine, in an exact shader | `in_order` |
//! | few | `owners`, in one dispatch |
//! | many, of which the last wins | `winners` |
//! | many single f32s that add up, densely enough | `buckets` |
//! | any others | `segments` |
//!
//! One that works in place writes only the elements that are updated.

mod buckets;
mod in_order;
mod owners;
mod rows;
mod segments;
mod winners;

use super::map;
use crate::Refusal;
use crate::work::Work;
use gradloom_ir::{Id, Op, Reduction, Type};

/// The scatter of a region.
#[derive(Clone, Copy)]
struct Scatter<'a> {
    anchor: Id,
    axis: usize,
    /// How an update combines with what is there. With none, it replaces that.
    reduction: Option<Reduction>,
    x: Id,
    indices: Id,
    updates: Id,
    /// That of `x`, and of the result.
    ty: &'a Type,
    indices_ty: &'a Type,
    updates_ty: &'a Type,
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let (anchor, node) = work.anchor()?;
    let (&Op::Scatter(axis, reduction), &[x, indices, updates]) = (&node.op, &node.args[..]) else {
        return Err(Refusal::Unsupported("the region has no scatter".into()));
    };
    let scatter = Scatter {
        anchor,
        axis,
        reduction,
        x,
        indices,
        updates,
        ty: &node.ty,
        indices_ty: &work.graph[indices].ty,
        updates_ty: &work.graph[updates].ty,
    };
    if let Some(reduction) = reduction.filter(|_| work.is_exact && node.ty.dtype.is_float()) {
        return in_order::lower(work, scatter, reduction);
    }
    if owners::suits(work, scatter) {
        return owners::lower(work, scatter);
    }
    if let Some(buckets) = buckets::Buckets::of(work, scatter)? {
        return buckets.lower(work);
    }
    if work.job.in_place.is_empty() {
        map::each(work, "copy", node.ty.elements(), |values, places| {
            let copied = places.iter().map(|place| values.widened(x, place.at));
            values.finish(anchor, places, &Vec::from_iter(copied));
        })?;
    }
    match reduction {
        Some(reduction) => segments::lower(work, scatter, reduction),
        None => winners::lower(work, scatter),
    }
}
