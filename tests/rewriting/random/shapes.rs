//! Random graphs at several lengths, as the shapes of one `Function` that share their shaders.

use super::dice::Dice;
use super::generator::{self, Kind};
use super::networks::network;
use super::{assert_within, each_seed};
use crate::rewriting::{array, parse, public};
use gradloom::{Backend, DType, Device, Function, Limits, Numerics, Tensor, trace};
use gradloom_ir::{Array, Graph};

/// What is added to the long axes. They give odd lengths and multiples of four, within one size
/// class and across two.
const STRETCHES: [usize; 4] = [0, 1, 3, 12];
/// An input whose length is the graph's number, so that no two graphs have one signature.
const NUMBER: &str = "number";

/// Runs the graphs that `make` gives at each stretch in one function, and holds each to its bounds.
/// Gives how many of its shaders a later graph found compiled.
fn shares_faithfully(
    dice: &Dice,
    device: &Device,
    numerics: Numerics,
    make: fn(&Dice) -> Graph,
) -> u64 {
    let mut graphs = Vec::from_iter(STRETCHES.map(|stretch| make(&dice.again(stretch))));
    // After a graph of one number every length is new, and so varies.
    if dice.one_in(2) {
        graphs[0] =
            parse(&trace(|t| t.output("y", t.input("x", DType::F32, [1]))).unwrap().to_string());
    }
    let callable = Vec::from_iter(graphs.iter().map(public));
    let function = Function::new(device, numerics, |t, inputs| {
        let graph = &callable[inputs.get(NUMBER).dim(1)];
        let results = t.call(graph, graph.inputs().map(|(name, ..)| (name, inputs.get(name))));
        results.iter().for_each(|(name, value)| t.output(name, value));
        t.output(NUMBER, inputs.get(NUMBER));
    });

    let before = device.counters().cache_hits;
    for (number, graph) in graphs.iter().enumerate() {
        let leaves = Vec::from_iter(graph.inputs().map(|(.., ty)| dice.array(ty)));
        let tensor = |leaf: &Array| {
            Tensor::from_bytes(leaf.ty().dtype, &leaf.ty().shape, leaf.view()).unwrap()
        };
        let tensors = Vec::from_iter(leaves.iter().map(tensor));
        let number = Tensor::full(DType::F32, [0, number], 0.0).unwrap();
        let names = || graph.inputs().map(|(_, name, _)| &**name);
        let inputs = || names().zip(&tensors).chain([(NUMBER, &number)]);

        let outputs =
            function.run(inputs()).unwrap_or_else(|error| panic!("{error} in\n{graph:#}"));
        let results = outputs.iter().take(graph.outputs.len());
        let got = Vec::from_iter(results.map(|(_, tensor)| array(tensor)));
        let error = if let Numerics::Envelope(tolerance) = numerics { tolerance } else { 0.0 };
        assert_within(graph, &leaves, &got, error);
        let check = function.program(inputs()).unwrap().check(inputs()).unwrap();
        assert!(check.passed(), "{check}\n{graph:#}");
    }
    device.counters().cache_hits - before
}

fn gpu(limits: Limits) -> Device {
    Device::builder().backend(Backend::Gpu).limits(limits).open().unwrap()
}

fn any(dice: &Dice) -> Graph {
    generator::graph(dice, Kind::Any)
}

#[test]
fn shared_shaders_keep_each_regions_bound() {
    let device = gpu(Limits::Adapter);
    let hits = each_seed(24, |dice| shares_faithfully(dice, &device, Numerics::default(), any));
    assert!(hits.iter().sum::<u64>() >= hits.len() as u64, "few shaders are shared: {hits:?}");
}

#[test]
fn shared_shaders_keep_the_bounds_of_networks_and_their_gradients() {
    let device = gpu(Limits::WebGpu);
    let hits = each_seed(4, |dice| shares_faithfully(dice, &device, Numerics::default(), network));
    assert!(hits.iter().sum::<u64>() >= hits.len() as u64, "few shaders are shared: {hits:?}");
}

#[test]
fn shared_shaders_keep_every_bit_of_exact() {
    let device = gpu(Limits::Adapter);
    each_seed(12, |dice| shares_faithfully(dice, &device, Numerics::Exact, any));
}
