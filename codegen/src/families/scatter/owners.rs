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

use super::Scatter;
use crate::evaluate::{binary, join, register_dtype};
use crate::families::map;
use crate::shader::Place;
use crate::work::{ENOUGH_GROUPS, THREADS, Work};
use crate::{Refusal, Slot};

pub fn lower(work: &Work<'_>, scatter: Scatter<'_>) -> Result<(), Refusal> {
    let Scatter { anchor, axis, reduction, x, indices, updates, ty, updates_ty, .. } = scatter;
    let [outer, length, inner] = ty.around(axis);
    let count = updates_ty.shape[axis];

    // Narrow types accumulate in a wide copy, and are rounded once.
    let dtype = register_dtype(ty.dtype);
    let is_narrow = dtype != ty.dtype;
    let slot = if is_narrow { work.scratch(dtype, ty.elements())? } else { Slot::Output(0) };
    if work.job.in_place.is_empty() {
        map::each(work, "copy", ty.elements(), |values, places| {
            let copied = Vec::from_iter(places.iter().map(|place| values.widened(x, place.at)));
            values.store(slot, dtype, places, &copied);
        })?;
    }

    // More owners than fill the device would only add work.
    let most_owners = (ENOUGH_GROUPS * THREADS).div_ceil(outer * inner).min(count.max(1));
    let run = length.div_ceil(most_owners);
    let owners = length.div_ceil(run);
    let threads = if count == 0 { 0 } else { outer * owners * inner };
    let summary = format!("{count} updates, a thread for each run of {run} positions");
    work.kernel_for_each("scatter", summary, threads, |values, item| {
        let shader = values.shader;
        let before = item / inner / owners;
        let owner = (item / inner % owners).hint("owner");
        let after = item % inner;
        shader.comment("Apply, in order, the updates that fall in this thread's run.");
        shader.repeat("update", count, |update| {
            let from = join([before, update, after], updates_ty, axis);
            let position = values.index(indices, updates_ty, from, length);
            if owners == 1 {
                // The update is almost always wanted, so it need not wait for its index.
                shader.keep_loads([values.widened(updates, from)]);
            }
            let is_own = position.inside & position.at.beyond(owner * run, run).inside;
            shader.when(is_own, || {
                let at = join([before, position.at, after], ty, axis);
                let update = values.widened(updates, from);
                let combined = match reduction {
                    Some(op) => binary(op.binary(), dtype, values.read(slot, dtype, at), update),
                    None => update,
                };
                values.store(slot, dtype, &[Place::at(at)], &[combined]);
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
