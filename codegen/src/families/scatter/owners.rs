//! A scatter of few updates, by the rule that the owner computes.
//!
//! ```text
//! copy the operand to the result, unless it is updated in place
//! for each update, in order:
//!     if its index falls in this thread's run of the result: apply it there
//! ```
//!
//! Each thread owns a run of positions along the scattered axis, and holds nothing between updates.
//! No two threads write one element. Every owner reads every index, which is why they must be few.
//!
//! A sum in place first adds up the updates of a position, and then adds them to it. One at a time,
//! the small steps of an embedding's row would each be lost to rounding.

use super::Scatter;
use crate::evaluate::{Evaluator, binary, join, register_dtype};
use crate::families::accumulator::LONGEST_CHAIN;
use crate::families::map;
use crate::shader::{Index, Length, Place, Val};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::Reduction;

/// The most updates for each owner that adds up first, since it reads every index again for each.
const MOST_ADDED_FIRST: usize = 16;

/// Whether a scatter's updates are few enough.
pub fn suits(work: &Work<'_>, scatter: Scatter<'_>) -> bool {
    let count = update_count(work, scatter).nominal();
    // An owner may have to add up all updates, one after another.
    count <= LONGEST_CHAIN
        && (!adds_up_first(work, scatter) || count <= MOST_ADDED_FIRST * most_owners(work, scatter))
}

/// The updates along the axis.
fn update_count(work: &Work<'_>, scatter: Scatter<'_>) -> Length {
    work.inner_length("updates", [scatter.updates_ty.shape[scatter.axis]])
}

fn adds_up_first(work: &Work<'_>, scatter: Scatter<'_>) -> bool {
    let is_float_sum = scatter.reduction == Some(Reduction::Sum) && scatter.ty.dtype.is_float();
    is_float_sum && !work.job.in_place.is_empty()
}

/// More owners of one line than fill the device would only add work.
fn most_owners(work: &Work<'_>, scatter: Scatter<'_>) -> usize {
    let [outer, length, inner] = scatter.ty.around(scatter.axis);
    let count = update_count(work, scatter).nominal();
    work.enough_threads().div_ceil(outer * inner).min(count.max(1)).min(length)
}

pub fn lower(work: &Work<'_>, scatter: Scatter<'_>) -> Result<(), Refusal> {
    let Scatter { anchor, axis, reduction, x, indices, updates, ty, updates_ty, .. } = scatter;
    let [outer, length, inner] = ty.around(axis);
    let count = updates_ty.shape[axis];

    // Narrow types accumulate in a wide copy, and are rounded once. A half that is replaced needs
    // none.
    let is_replaced_float = reduction.is_none() && ty.dtype.is_float();
    let dtype = if is_replaced_float { ty.dtype } else { register_dtype(ty.dtype) };
    let is_narrow = dtype != ty.dtype;
    let slot = if is_narrow { work.scratch(dtype, ty.elements())? } else { Slot::Output(0) };
    if work.job.in_place.is_empty() {
        map::each(work, "copy", ty.elements(), |values, places| {
            let copied = Vec::from_iter(places.iter().map(|place| values.widened(x, place.at)));
            values.store(slot, dtype, places, &copied);
        })?;
    }

    let run = length.div_ceil(most_owners(work, scatter));
    let owners = length.div_ceil(run);
    let threads = if count == 0 { 0 } else { outer * owners * inner };
    let summary = format!("{count} updates, a thread for each run of {run} positions");
    work.kernel_for_each("scatter", summary, threads, |values, item| {
        let shader = values.shader;
        let before = item / inner / owners;
        let owner = (item / inner % owners).hint("owner");
        let after = item % inner;
        shader.comment("Apply, in order, the updates that fall in this thread's run.");
        shader.repeat("update", update_count(work, scatter), |update| {
            let from = join([before, update, after], updates_ty, axis);
            let position = values.index(indices, updates_ty, from, length);
            if owners == 1 {
                // The update is almost always wanted, so it need not wait for its index.
                shader.keep_loads([values.widened(updates, from)]);
            }
            let at = join([before, position.at, after], ty, axis);
            let apply = |update| {
                let combined = match reduction {
                    Some(op) => binary(op.binary(), dtype, values.read(slot, dtype, at), update),
                    None => update,
                };
                values.store(slot, dtype, &[Place::at(at)], &[combined]);
            };
            let is_own = position.inside & position.at.beyond(owner * run, run).inside;
            shader.when(is_own, || match adds_up_first(work, scatter) {
                true => with_total(values, scatter, [before, update, after], apply),
                false => apply(values.widened(updates, from)),
            });
        });
    })?;

    if is_narrow {
        map::each(work, "narrow", ty.elements(), |values, places| {
            let wide = places.iter().map(|place| values.load(slot, dtype, place.at));
            values.finish(anchor, places, &Vec::from_iter(wide));
        })?;
    }
    Ok(())
}

/// If `update` is the last that lands on its position, gives `apply` the sum of all that do.
fn with_total<'s>(
    values: &Evaluator<'s>,
    scatter: Scatter<'_>,
    [before, update, after]: [Index<'s>; 3],
    apply: impl Fn(Val<'s>),
) {
    let Scatter { axis, indices, updates, ty, updates_ty, .. } = scatter;
    let shader = values.shader;
    let count = updates_ty.shape[axis];
    let from = |update| join([before, update, after], updates_ty, axis);
    let position = |update| values.index(indices, updates_ty, from(update), ty.shape[axis]);
    let lands_there = |other| {
        position(other).inside & position(other).at.val().compare("==", position(update).at.val())
    };
    let last = shader.var("last", update.val());
    shader.repeat("other", count, |other| {
        last.update(|last| lands_there(other).select(other.val(), last));
    });
    shader.when(last.get().compare("==", update.val()), || {
        let total = shader.var("total", shader.float(0.0));
        shader.repeat("other", count, |other| {
            shader.when(lands_there(other), || {
                total.update(|total| total + values.widened(updates, from(other)));
            });
        });
        apply(total.get().opaque());
    });
}
