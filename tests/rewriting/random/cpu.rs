//! Random graphs through the whole compiler, on the CPU backend.

use super::devices::faithfully;
use super::{assert_complete, each_seed, sample};
use crate::cpu::CPUS;
use crate::rewriting::{array, public, run};
use gradloom::{Numerics, Processor, Tensor};
use gradloom_ir::Array;

#[test]
fn every_simd_level_and_thread_count_gives_the_same_bytes() {
    assert_complete(&each_seed(200, |dice| {
        let (graph, leaves) = sample(dice);
        let tensor = |leaf: &Array| {
            Tensor::from_bytes(leaf.ty().dtype, &leaf.ty().shape, leaf.view()).unwrap()
        };
        let (tensors, expected, loaded) =
            (Vec::from_iter(leaves.iter().map(tensor)), run(&graph, &leaves), public(&graph));
        for (name, device) in CPUS.iter() {
            let program = loaded.compile(device, Numerics::Exact).unwrap();
            let plan = program.plan();
            assert!(plan.kernels().iter().all(|own| own.processor() == Processor::Cpu), "{plan}");
            let outputs =
                program.run(graph.inputs().map(|(_, name, _)| &**name).zip(&tensors)).unwrap();
            assert!(
                outputs.iter().map(|(_, tensor)| array(tensor)).eq(expected.clone()),
                "at {name}:\n{graph:#}"
            );
        }
        graph
    }));
}

#[test]
fn each_region_keeps_its_bound() {
    each_seed(100, |dice| faithfully(dice, &CPUS[dice.below(CPUS.len())].1, Numerics::default()));
}
