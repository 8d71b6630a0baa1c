//! The cost model: how long kernels and transfers take, in seconds. It chooses both a graph's
//! kernels and their processor. `gradloom sweep` prints its estimates beside measurements.
//!
//! It uses only arithmetic that IEEE 754 defines to the bit, so its estimates for a described
//! target are the same on every machine.

pub(super) mod gpu;
pub(super) mod host;

pub use host::Load;

use super::chain::Engine;
use super::{Code, Setting};
use gradloom_codegen::DeviceProfile;
use gradloom_ir::{Graph, Op, total_bytes};

/// The seconds that each transfer takes to start.
const UPLOAD_START: f64 = 8e-6;
const DOWNLOAD_START: f64 = 20e-6;

/// The time that `code`, which is `engine`'s, takes over `region`.
pub(super) fn seconds(region: &Graph, engine: Engine, code: &Code, setting: &Setting) -> f64 {
    match code {
        Code::Shaders(lowered) => gpu::seconds(region, lowered, setting.profile()),
        Code::Routine(routine) => {
            let threads = (!routine.is_serial()).then_some(setting.threads);
            Load::of(region).on_cpu(engine == Engine::Cpu { is_exact: true }, threads)
        }
        Code::Interpreter => Load::of(region).on_reference(),
    }
}

/// Submitting work and waiting for it.
pub(super) fn round_trip(profile: &DeviceProfile) -> f64 {
    profile.round_trip_nanoseconds as f64 / 1e9
}

pub(super) fn upload(bytes: usize, profile: &DeviceProfile) -> f64 {
    UPLOAD_START + bytes as f64 / profile.upload as f64
}

/// A download in the middle of a run, for which the GPU is stopped and started again.
pub(super) fn awaited_download(bytes: usize, profile: &DeviceProfile) -> f64 {
    round_trip(profile) + download(bytes, profile)
}

pub(super) fn download(bytes: usize, profile: &DeviceProfile) -> f64 {
    DOWNLOAD_START + bytes as f64 / profile.download as f64
}

/// The bytes of a region's outputs, and of as much of each input as its slices and gathers can
/// reach.
pub(super) fn traffic(region: &Graph) -> usize {
    let mut reached = vec![0; region.nodes.len()];
    region
        .outputs
        .iter()
        .for_each(|output| reached[output.value.index()] = region[output.value].ty.elements());
    for (id, node) in region.iter().rev() {
        for (operand, arg) in node.args.iter().enumerate() {
            let is_pointwise = node.op.is_view()
                || matches!((&node.op, operand), (Op::Map(_), _) | (Op::Gather(_), 0));
            let all = region[*arg].ty.elements();
            let own = reached[id.index()];
            reached[arg.index()] =
                if is_pointwise { all.min(reached[arg.index()] + own) } else { all };
        }
    }
    let read = region.inputs().map(|(id, _, ty)| reached[id.index()] * ty.dtype.size());
    total_bytes(read.chain(region.outputs.iter().map(|output| region[output.value].ty.bytes())))
}
