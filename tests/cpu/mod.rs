//! The CPU backend, and the bits that Exact promises.

mod batches;
mod causality;
mod digests;
mod functions;
mod in_place;
mod indexing;
mod kernels;
mod masks;
mod pinned;
mod windows;

use gradloom::{Backend, Device, Graph, Numerics, Tensor};
use std::sync::LazyLock;

/// The CPU backend at each SIMD level that the machine has, with 1, 2 and 7 threads, and a name for
/// each.
pub static CPUS: LazyLock<Vec<(String, Device)>> = LazyLock::new(|| {
    let with = |level: String| {
        [1, 2, 7].map(|threads| (format!("{level} on {threads} threads"), cpu(&level, threads)))
    };
    Device::simd_levels().into_iter().flat_map(with).collect()
});

fn cpu(level: &str, threads: usize) -> Device {
    Device::builder().backend(Backend::Cpu).simd(level).threads(threads).open().unwrap()
}

/// Values for a graph's inputs. Integers serve as indices, in and out of range.
fn seeded(graph: &Graph) -> Vec<Tensor> {
    let input = |((_, dtype, shape), seed): ((&str, gradloom::DType, &[usize]), u64)| {
        let values = if dtype.is_float() {
            Tensor::normal(shape, 1.0, seed)
        } else {
            Tensor::integers(shape, -3..9, seed)
        };
        values.unwrap().cast(dtype).unwrap()
    };
    graph.inputs().zip(0..).map(input).collect()
}

fn named<'a>(
    graph: &'a Graph,
    inputs: &'a [Tensor],
) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
    graph.inputs().map(|(name, ..)| name).zip(inputs)
}

/// The bytes of all outputs under Exact.
fn exact_bytes(graph: &Graph, device: &Device, inputs: &[Tensor]) -> Vec<u8> {
    let outputs =
        graph.compile(device, Numerics::Exact).unwrap().run(named(graph, inputs)).unwrap();
    outputs.iter().flat_map(|(_, tensor)| tensor.to_bytes().unwrap()).collect()
}

/// Asserts that each kernel keeps its declared error, at each SIMD level.
#[track_caller]
fn assert_within_envelope(graph: &Graph, inputs: &[Tensor]) {
    for level in Device::simd_levels() {
        let program = graph.compile(&cpu(&level, 2), Numerics::default()).unwrap();
        let check = program.check(named(graph, inputs)).unwrap();
        assert!(check.passed(), "at {level}, {check}");
    }
}
