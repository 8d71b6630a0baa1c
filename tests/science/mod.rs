//! Linear algebra, Fourier transforms, special functions, and shaders of one's own.

mod answers;
mod edges;
mod kernels;
mod own;

use gradloom::{Backend, Device, Graph, Limits, Numerics, Result, Tensor};
use std::sync::LazyLock;

/// The reference, the CPU, and the GPU with and without its optional features.
static DEVICES: LazyLock<[Device; 4]> = LazyLock::new(|| {
    let open = |backend, limits| Device::builder().backend(backend).limits(limits).open().unwrap();
    [
        Device::reference(),
        open(Backend::Cpu, Limits::Adapter),
        open(Backend::Gpu, Limits::Adapter),
        open(Backend::Gpu, Limits::WebGpu),
    ]
});

/// The outputs in order, given the inputs in order.
fn run(
    graph: &Graph,
    device: &Device,
    numerics: Numerics,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let named = graph.inputs().map(|(name, ..)| name).zip(inputs);
    let outputs = graph.compile(device, numerics)?.run(named)?;
    outputs.iter().map(|(_, tensor)| tensor.download().cloned()).collect()
}
