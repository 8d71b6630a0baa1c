//! Unrolled loops, whose steps read slices of one buffer.

use super::{assert_passes, auto, function, gpus, is_on_gpu, named, normal};
use gradloom::{Graph, Numerics, Target};

/// A recurrence along one `axis` of its sequence, with a state of three rows.
fn recurrence(steps: usize, width: usize, axis: usize) -> Graph {
    let mut shape = vec![3, width];
    shape.insert(axis, steps);
    function([&shape, &[3, width], &[width, width]], |[x, start, w]| {
        let x = x.transpose(0, axis as isize);
        (0..steps as isize).fold(start, |h, step| (h.linear(w) * 0.1 + x.at(0, step)).tanh())
    })
}

fn shaders(graph: &Graph) -> usize {
    let plan = graph.plan(Target::WebGpu, Numerics::default()).unwrap();
    plan.to_wgsl().matches("@compute").count()
}

#[test]
fn the_steps_of_a_loop_share_their_shaders() {
    for axis in [0, 1] {
        assert_eq!(shaders(&recurrence(40, 64, axis)), shaders(&recurrence(2, 64, axis)));
        // Only every fourth slice starts at a multiple of 256 bytes.
        assert_eq!(shaders(&recurrence(40, 16, axis)), shaders(&recurrence(8, 16, axis)));
    }
}

#[test]
fn each_step_reads_its_own_slice_on_the_gpu_and_on_the_host() {
    let [adapter, webgpu] = gpus();
    // Work this small stays on the host, although the GPU has compiled it too.
    for (device, uses_gpu) in [(adapter, true), (webgpu, true), (auto().open().unwrap(), false)] {
        for (width, axis) in [(64, 0), (16, 1), (24, 0)] {
            let graph = recurrence(10, width, axis);
            let program = graph.compile(&device, Numerics::default()).unwrap();
            assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
            assert!(is_on_gpu(&program.plan()).iter().all(|&is| is == uses_gpu));
        }
    }
}
