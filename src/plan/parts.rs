//! Splitting a dispatch that could outlast the system's watchdog, by the cost model's estimate.

use super::{Code, Kernel, cost};
use gradloom_codegen::{self as codegen, DeviceProfile, Lowered};
use std::collections::HashMap;
use std::sync::Arc;

/// A system may reset a GPU that spends two seconds on one submit. This leaves room for an estimate
/// or a profile that is twenty times off.
const LONGEST_DISPATCH_SECONDS: f64 = 0.1;

/// Puts each long dispatch of `kernels` in parts. Kernels that shared their shaders still do.
pub(super) fn split_long(kernels: &mut [Kernel], profile: &DeviceProfile) {
    // Each entry holds its original, so that no address is used twice.
    let mut known: HashMap<*const Lowered, [Arc<Lowered>; 2]> = HashMap::new();
    for kernel in kernels {
        if let Code::Shaders(lowered) = &mut kernel.code
            && lowered.kernels.iter().any(|shader| part_width(shader, profile).is_some())
        {
            let both = || [lowered.clone(), Arc::new(split(lowered, profile))];
            let [_, in_parts] = known.entry(Arc::as_ptr(lowered)).or_insert_with(both);
            *lowered = in_parts.clone();
        }
    }
}

fn split(lowered: &Lowered, profile: &DeviceProfile) -> Lowered {
    let split = |shader: &codegen::Kernel| match part_width(shader, profile) {
        Some(width) => shader.in_parts(width),
        None => shader.clone(),
    };
    let kernels = lowered.kernels.iter().map(split).collect();
    // The tuner would run the other layouts whole, so it is offered none.
    Lowered { kernels, scratch: lowered.scratch.clone(), choices: 1 }
}

/// The columns of its grid that one dispatch of `shader` should have, if not all.
fn part_width(shader: &codegen::Kernel, profile: &DeviceProfile) -> Option<u32> {
    let share = LONGEST_DISPATCH_SECONDS / cost::gpu::computing_seconds(&shader.effort, profile);
    if share >= 1.0 {
        return None;
    }
    let [columns, rows] = shader.grid.map(|count| count as usize);
    // Fewer workgroups than fill the device would take as long, and a ragged wave wastes cores.
    let groups = ((share * (columns * rows) as f64) as usize).max(profile.enough_groups());
    let width = (groups / profile.cores * profile.cores).div_ceil(rows);
    (width < columns).then_some(width as u32)
}
