//! Random graphs through the whole compiler, on the GPU.

use super::dice::Dice;
use super::{assert_complete, assert_within, each_seed, sample};
use crate::rewriting::{array, public, run};
use gradloom::{Backend, Declined, Device, Kernel, Limits, Numerics, Plan, Processor, Tensor};
use gradloom_ir::{Array, Graph};
use std::sync::Arc;

/// Bytes in a binding. Many of the graphs' tensors are larger.
const TINY: usize = 512;

fn gpu(limits: Limits) -> gradloom::DeviceBuilder {
    Device::builder().backend(Backend::Gpu).limits(limits)
}

/// A random graph and how many kernels the GPU ran for it, once each region and the whole keep
/// their bounds.
pub(super) fn faithfully(dice: &Dice, device: &Device, numerics: Numerics) -> (Graph, usize) {
    let (graph, leaves) = sample(dice);
    let on_gpu = assert_faithful(&graph, &leaves, device, numerics)
        .kernels()
        .iter()
        .filter(|kernel| kernel.processor() == Processor::Gpu)
        .count();
    (graph, on_gpu)
}

/// The plan for a graph, once each region and the whole keep their bounds on `leaves`.
pub(super) fn assert_faithful(
    graph: &Graph,
    leaves: &[Array],
    device: &Device,
    numerics: Numerics,
) -> Arc<Plan> {
    let tensor =
        |leaf: &Array| Tensor::from_bytes(leaf.ty().dtype, &leaf.ty().shape, leaf.view()).unwrap();
    let tensors = Vec::from_iter(leaves.iter().map(tensor));
    let inputs = || graph.inputs().map(|(_, name, _)| &**name).zip(&tensors);

    let program = public(graph)
        .compile(device, numerics)
        .unwrap_or_else(|error| panic!("{error} in\n{graph:#}"));
    let check = program.check(inputs()).unwrap();
    assert!(check.passed(), "{check}\n{graph:#}");
    let got =
        Vec::from_iter(program.run(inputs()).unwrap().iter().map(|(_, tensor)| array(tensor)));
    let error = if let Numerics::Envelope(tolerance) = numerics { tolerance } else { 0.0 };
    assert_within(graph, leaves, &got, error);
    assert!(
        numerics != Numerics::Exact || got == run(graph, leaves),
        "a NaN differs in\n{graph:#}"
    );
    program.plan()
}

/// A software driver takes most of a second to compile one graph's shaders, which is what limits
/// `count`.
fn holds_on(device: &Device, count: u64) -> Vec<Graph> {
    let results = each_seed(count, |dice| faithfully(dice, device, Numerics::default()));
    let (graphs, kernels): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    assert!(
        kernels.iter().filter(|&&count| count > 0).count() * 4 > kernels.len() * 3,
        "few graphs reach the GPU"
    );
    graphs
}

#[test]
fn each_region_keeps_its_bound() {
    assert_complete(&holds_on(&gpu(Limits::Adapter).open().unwrap(), 200));
}

#[test]
fn each_region_keeps_its_bound_when_tensors_are_cut() {
    let (tiny, whole) = (
        gpu(Limits::WebGpu).binding_limit(TINY).open().unwrap(),
        gpu(Limits::WebGpu).open().unwrap(),
    );
    let graphs = holds_on(&tiny, 50);
    let kernels = |device: &Device, graph| {
        device.plan(&public(graph), Numerics::default()).unwrap().kernels().len()
    };
    let cut = graphs.iter().filter(|graph| kernels(&tiny, graph) > kernels(&whole, graph)).count();
    assert!(cut * 10 > graphs.len(), "only {cut} graphs were cut");
}

#[test]
fn exact_keeps_every_bit_beside_a_gpu() {
    let beside = Device::builder().allow_software().binding_limit(TINY).open().unwrap();
    assert_complete(&each_seed(200, |dice| faithfully(dice, &beside, Numerics::Exact).0));
}

/// The GPU must run all of each graph but its f64s, and give the reference's bytes.
fn is_exact_on(device: &Device, count: u64) -> Vec<Graph> {
    each_seed(count, |dice| {
        let (graph, leaves) = sample(dice);
        let plan = assert_faithful(&graph, &leaves, device, Numerics::Exact);
        let is_for_f64 = |declined: &Declined| declined.reason().contains("f64");
        let is_excused = |kernel: &Kernel| kernel.declined().iter().any(is_for_f64);
        let is_in_place =
            |kernel: &Kernel| kernel.processor() == Processor::Gpu || is_excused(kernel);
        assert!(plan.kernels().iter().all(is_in_place), "{plan}");
        graph
    })
}

#[test]
fn exact_keeps_every_bit_on_the_gpu() {
    // A software driver takes a second or two to compile each graph's exact functions.
    is_exact_on(&gpu(Limits::Adapter).open().unwrap(), 50);
}

#[test]
fn exact_keeps_every_bit_within_the_limits_of_webgpu() {
    is_exact_on(&gpu(Limits::WebGpu).open().unwrap(), 15);
    let tiny = gpu(Limits::WebGpu).binding_limit(TINY).open().unwrap();
    each_seed(15, |dice| faithfully(dice, &tiny, Numerics::Exact));
}
