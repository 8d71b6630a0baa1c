//! Independent kernels, which run side by side.

use super::{cpu, function, gpu, normal, run};
use gradloom::{Graph, Numerics, Target, grad};

#[test]
fn independent_kernels_get_buffers_of_their_own_only_where_that_is_cheap() {
    // Each branch stores a value that only its next kernel reads.
    let branches = |table_rows: usize| -> Graph {
        function([&[64, 256], &[table_rows, 256]], |[x, table]| {
            let branch = |at: usize| (x + table.at(0, at as isize)).cumsum(1).max(0);
            (1..6).map(branch).fold(branch(0), |sum, term| sum + term)
        })
    };
    // WebGPU runs no kernels side by side.
    let extra = |graph: Graph| {
        let peak = |target| graph.plan(target, Numerics::default()).unwrap().peak_bytes();
        peak(Target::Subgroups) - peak(Target::WebGpu)
    };
    assert_eq!(extra(branches(6)), 0);
    assert!(extra(branches(10_000)) >= 64 * 256 * 4);
}

#[test]
fn gradients_that_run_side_by_side_are_right_and_the_same_on_every_run() {
    let graph = function([&[40, 48], &[48, 48], &[48], &[48, 48], &[48]], |[x, w, b, v, c]| {
        let y = (0..3).fold(x, |h, _| ((h.linear(w) * 0.1 + b).tanh().linear(v) * 0.1 + c).tanh());
        let [w, b, v, c] = grad((y * y).mean(..), [w, b, v, c]);
        w * b + v * c
    });
    let (inputs, device) = (normal(&graph), gpu().open().unwrap());
    let got = run(&graph, &device, &inputs);
    let wanted = run(&graph, &cpu().open().unwrap(), &inputs);
    let greatest = wanted.iter().fold(0.0, |greatest, x| x.abs().max(greatest));
    assert!(got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= 1e-4 * greatest));
    assert!((0..3).all(|_| run(&graph, &device, &inputs) == got));
}
