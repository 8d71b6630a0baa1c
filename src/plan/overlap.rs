//! Which kernels of a plan could run side by side.
//!
//! The GPU's runtime starts a kernel early if it shares no written buffer with those before it. A
//! buffer that passed straight from one value to the next would make independent kernels wait for
//! each other, so `memory` holds a value until its kernel's *horizon*.

use super::Kernel;
use gradloom_ir::Id;
use std::collections::HashMap;
use std::ops::Range;

/// How many steps apart two kernels may be. A layer's gradients lie within about so many.
const REACH: usize = 8;

/// For each kernel, the last step that could start before it has ended.
pub(super) fn horizons(kernels: &[Kernel]) -> Vec<usize> {
    let periods = earliest_periods(kernels);
    let horizon = |step: usize| {
        let mut near = step + 1..kernels.len().min(step + 1 + REACH);
        near.rfind(|&later| periods[later].start < periods[step].end).unwrap_or(step)
    };
    (0..kernels.len()).map(horizon).collect()
}

/// When each kernel would run if it waited only for its operands, and for the readers of what it
/// overwrites. Each dispatch takes one unit of time.
fn earliest_periods(kernels: &[Kernel]) -> Vec<Range<usize>> {
    let mut made: HashMap<Id, usize> = HashMap::new();
    let mut last_read: HashMap<Id, usize> = HashMap::new();
    let mut periods: Vec<Range<usize>> = Vec::with_capacity(kernels.len());
    for (step, kernel) in kernels.iter().enumerate() {
        let operands = kernel.region.inputs.iter().filter_map(|id| made.get(id));
        let readers = kernel.overwrites.iter().filter_map(|write| last_read.get(&write.old));
        let within_reach = step.checked_sub(REACH).map_or(0, |earlier| periods[earlier].start);
        let start = operands.chain(readers).copied().fold(within_reach, usize::max);
        let end = start + kernel.dispatches();
        made.extend(kernel.region.outputs.iter().map(|&id| (id, end)));
        for &id in &kernel.region.inputs {
            let last = last_read.entry(id).or_default();
            *last = end.max(*last);
        }
        periods.push(start..end);
    }
    periods
}
