//! Random graphs, with kernels that are chosen by random prices, so that every rule's moves are made.

use super::devices::assert_faithful;
use super::dice::Dice;
use super::networks::network;
use super::{assert_within, each_seed, sample};
use crate::rewriting::run;
use gradloom::{Backend, Device, Limits, Numerics};
use gradloom_ir::{Array, DType, Graph, Id, Op};
use gradloom_passes::effects::lower_effects;
use gradloom_passes::expand::{expand, separate_outputs};
use gradloom_passes::fuse::{Fused, RULES, fuse};
use gradloom_passes::partition::{Constraints, Region};
use gradloom_passes::rewrite::rewrite;
use std::collections::{BTreeSet, HashMap};

/// What WebGPU allows by default.
const BUFFERS: usize = 8;

fn network_sample(dice: &Dice) -> (Graph, Vec<Array>) {
    let graph = network(dice);
    let leaves = graph.inputs().map(|(_, _, ty)| dice.array(ty)).collect();
    (graph, leaves)
}

fn fused_at_random(graph: &Graph, numerics: Numerics, dice: &Dice) -> Fused {
    let rewritten = rewrite(&lower_effects(graph).unwrap().graph, numerics).graph;
    let graph = separate_outputs(expand(&rewritten, |_, _| true).unwrap());
    let prices = |regions: &[&Region]| regions.iter().map(|_| 100 << dice.below(6)).collect();
    let constraints = Constraints { numerics, buffers: BUFFERS, may_prepare: true };
    fuse(&graph, constraints, &Vec::from_iter(RULES), &prices)
}

/// The outputs, from the interpreter on one region after another.
fn run_regions(fused: &Fused, leaves: &HashMap<&str, &Array>) -> Vec<Array> {
    let graph = &fused.graph;
    graph.verify().unwrap();
    let mut stored: HashMap<Id, Array> =
        graph.inputs().map(|(id, name, _)| (id, leaves[&**name].clone())).collect();
    for (id, node) in graph.iter() {
        if let Op::Constant(array) = &node.op {
            stored.insert(id, array.clone());
        }
    }
    for region in &fused.regions {
        assert!(region.inputs.len() + region.outputs.len() <= BUFFERS, "{}", region.graph);
        let inputs = Vec::from_iter(region.inputs.iter().map(|id| stored[id].clone()));
        stored.extend(region.outputs.iter().copied().zip(run(&region.graph, &inputs)));
    }
    graph.outputs.iter().map(|output| stored[&output.value].clone()).collect()
}

/// Asserts that the rules which `fired` are just those that `numerics` admits.
fn assert_all_fired(fired: impl IntoIterator<Item = &'static str>, numerics: Numerics) {
    let admitted = RULES.iter().filter(|rule| numerics.admits(rule.fidelity.error(DType::F32)));
    assert_eq!(BTreeSet::from_iter(fired), admitted.map(|rule| rule.name).collect());
}

fn holds_under(
    numerics: Numerics,
    count: u64,
    sample: fn(&Dice) -> (Graph, Vec<Array>),
) -> Vec<&'static str> {
    let fired = each_seed(count, |dice| {
        let (graph, leaves) = sample(dice);
        let fused = fused_at_random(&graph, numerics, dice);
        let got =
            run_regions(&fused, &graph.inputs().map(|(_, name, _)| &**name).zip(&leaves).collect());
        match numerics {
            Numerics::Envelope(tolerance) => assert_within(&graph, &leaves, &got, tolerance),
            _ => assert!(got == run(&graph, &leaves), "{graph:#}\nbecame\n{:#}", fused.graph),
        }
        fused.fired
    });
    fired.into_iter().flatten().map(|(rule, _)| rule).collect()
}

#[test]
fn each_move_keeps_its_fidelity() {
    for numerics in [Numerics::Exact, Numerics::default(), Numerics::RELAXED] {
        let fired = [holds_under(numerics, 400, sample), holds_under(numerics, 60, network_sample)];
        assert_all_fired(fired.concat(), numerics);
    }
}

fn noisy(backend: Backend, limits: Limits) -> Device {
    Device::builder().backend(backend).limits(limits).noisy_prices(1).open().unwrap()
}

#[test]
fn the_gpu_computes_whatever_is_chosen() {
    let devices = [Limits::Adapter, Limits::WebGpu].map(|limits| noisy(Backend::Gpu, limits));
    for (count, sample) in [(30, sample as fn(&Dice) -> _), (12, network_sample)] {
        each_seed(count, |dice| {
            let (graph, leaves) = sample(dice);
            let numerics = dice.pick(&[Numerics::default(), Numerics::RELAXED]);
            assert_faithful(&graph, &leaves, &devices[dice.below(2)], numerics);
        });
    }
}

#[test]
fn the_cpu_computes_whatever_is_chosen() {
    let device = noisy(Backend::Cpu, Limits::Adapter);
    for (count, sample) in [(150, sample as fn(&Dice) -> _), (60, network_sample)] {
        each_seed(count, |dice| {
            let (graph, leaves) = sample(dice);
            let numerics = dice.pick(&[Numerics::Exact, Numerics::default()]);
            assert_faithful(&graph, &leaves, &device, numerics);
        });
    }
}
