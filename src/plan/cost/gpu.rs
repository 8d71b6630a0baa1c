//! How long a GPU takes over a region, from what its shaders do.
//!
//! It is a roofline with four bounds, in the manner of Hong and Kim, "An Analytical Model for a GPU
//! Architecture with Memory-level and Thread-level Parallelism Awareness" (2009): the bandwidth of
//! memory, a core's rate of instructions, that of its cache, and the latency of one warp.
//!
//! The constants describe one core. They are fitted to an H200's kernels by `benches/fit_costs.py`,
//! which has the same formula, and `docs/rewriting.md` gives the fit's error. The number of cores,
//! their clock, the bandwidth and the cost of a dispatch come from the device's profile.

use super::traffic;
use gradloom_codegen::{DeviceProfile, Effort, Lowered, WARP};
use gradloom_ir::{Graph, total_bytes};

/// What a core computes in a cycle. A narrower one counts as such a core with a slower clock.
const FLOPS_A_CYCLE: f64 = 256.0;
/// The warps that a core holds at once, to hide each other's latency.
const RESIDENT_WARPS: f64 = 42.0;
/// A workgroup of more threads has a core's registers to itself.
const MOST_THREADS_THAT_SHARE: usize = 512;

/// The cycles for which a warp keeps a core's schedulers busy: with an instruction, and with a
/// multiplication of matrices.
const ISSUE: f64 = 0.23;
const MATRIX_ISSUE: f64 = 5.5;
/// The same for its cache: with a line of a buffer, and with one of workgroup memory.
const CACHE_LINE: f64 = 0.84;
const SHARED_LINE: f64 = 0.38;
/// The cycles that a warp itself takes: for an instruction, for a sector that it stores, for a
/// barrier, and to wait for loads that it could start early.
const INSTRUCTION_LATENCY: f64 = 2.0;
const STORE_LATENCY: f64 = 52.0;
const BARRIER_LATENCY: f64 = 280.0;
const LOAD_LATENCY: f64 = 84.0;

pub(in crate::plan) fn seconds(region: &Graph, lowered: &Lowered, profile: &DeviceProfile) -> f64 {
    let streaming = bytes(region, lowered) as f64 / profile.bandwidth as f64;
    let (mut sharing, mut alone) = (0.0, 0.0);
    for effort in lowered.kernels.iter().map(|kernel| &kernel.effort) {
        let total =
            if effort.threads > MOST_THREADS_THAT_SHARE { &mut alone } else { &mut sharing };
        *total += computing_seconds(effort, profile);
    }
    let starting = lowered.kernels.len() as f64 * (profile.dispatch_nanoseconds as f64 / 1e9);
    // While a workgroup that is alone computes, no other one waits for memory.
    starting + overlapped(&[streaming, sharing]) + alone
}

/// The bytes to and from memory. Scratch is written once and read once.
pub(in crate::plan) fn bytes(region: &Graph, lowered: &Lowered) -> usize {
    let scratch = total_bytes(lowered.scratch.iter().copied());
    total_bytes([traffic(region), scratch, scratch])
}

/// How long one dispatch takes if memory keeps up with it.
pub(in crate::plan) fn computing_seconds(effort: &Effort, profile: &DeviceProfile) -> f64 {
    let clock = profile.flops as f64 / profile.cores as f64 / FLOPS_A_CYCLE;
    cycles(effort, profile.cores) / clock
}

/// The cycles of one dispatch, on the core that gets most workgroups.
fn cycles(effort: &Effort, cores: usize) -> f64 {
    let warps = effort.groups.div_ceil(cores) as f64 * effort.threads.div_ceil(WARP) as f64;
    let issuing = effort.instructions * ISSUE + effort.matrix_products * MATRIX_ISSUE;
    let loading = effort.cache_lines * CACHE_LINE + effort.shared_lines * SHARED_LINE;
    let latency = effort.instructions * INSTRUCTION_LATENCY
        + effort.stored_sectors * STORE_LATENCY
        + effort.barriers * BARRIER_LATENCY
        + effort.waits * LOAD_LATENCY;
    let turns = (warps / RESIDENT_WARPS).max(1.0);
    overlapped(&[warps * issuing, warps * loading, turns * latency])
}

/// The time of things that happen side by side, but never perfectly so: between the longest and
/// their sum.
fn overlapped(times: &[f64]) -> f64 {
    times.iter().map(|time| time * time).sum::<f64>().sqrt()
}
