//! Sizes past WebGPU's default limits. The operands are small whole numbers, so every order of
//! summation is exact.

use super::{function, gpu};
use gradloom::DType::{F32, I32};
use gradloom::{Device, Graph, Limits, Numerics, Processor, Target, Tensor, Value, trace};
use std::sync::LazyLock;

static DEVICE: LazyLock<Device> = LazyLock::new(|| gpu().limits(Limits::WebGpu).open().unwrap());

fn pattern(at: usize) -> f32 {
    (at % 11 + at % 7) as f32 - 8.0
}

fn patterned(shape: &[usize]) -> Tensor {
    Tensor::new(&Vec::from_iter((0..shape.iter().product()).map(pattern)), shape).unwrap()
}

#[track_caller]
fn assert_gives(graph: &Graph, inputs: &[Tensor], length: usize, expected: impl Fn(usize) -> f32) {
    let plan = DEVICE.plan(graph, Numerics::default()).unwrap();
    assert!(plan.kernels().iter().all(|kernel| kernel.processor() == Processor::Gpu), "{plan}");
    let got = super::run(graph, &DEVICE, inputs);
    assert_eq!(got.len(), length);
    assert_eq!((0..length).find(|&at| got[at] != expected(at)), None);
}

#[test]
fn seventeen_million_elements() {
    for length in [17_000_000, 17_000_001] {
        let graph = function([&[length]], |[x]| x * 3.0 + 1.0);
        assert_gives(&graph, &[patterned(&[length])], length, |at| pattern(at) * 3.0 + 1.0);
    }
}

#[test]
fn seventy_thousand_rows() {
    let graph = function([&[70_000, 515]], |[x]| x.sum(1));
    assert_gives(&graph, &[patterned(&[70_000, 515])], 70_000, |row| {
        (0..515).map(|at| pattern(row * 515 + at)).sum()
    });
}

#[test]
fn seventy_thousand_batches() {
    let graph = function([&[70_000, 5, 5]], |[x]| x.matmul(x));
    let product = |at: usize| {
        (0..5).map(|k| pattern(at / 5 * 5 + k) * pattern(at / 25 * 25 + k * 5 + at % 5)).sum()
    };
    assert_gives(&graph, &[patterned(&[70_000, 5, 5])], 70_000 * 25, product);
}

#[test]
fn a_gather_from_a_table_of_154_megabytes() {
    let rows = [0, 50_256, 43_690, 43_687, 43_688, 17, 25_000];
    let graph = function([&[50_257, 768]], |[table]| {
        table.tracer().input("rows", I32, [7]).embedding(table)
    });
    let inputs = [patterned(&[50_257, 768]), Tensor::new(&rows, [7]).unwrap()];
    assert_gives(&graph, &inputs, 7 * 768, |at| pattern(rows[at / 768] as usize * 768 + at % 768));
}

#[test]
fn a_sum_of_two_to_the_25_terms() {
    // One chain of f32 additions would stop growing at 2^24.
    let ones = Tensor::full(F32, [1 << 25], 1.0).unwrap();
    assert_gives(&function([&[1 << 25]], |[x]| x.sum(0)), &[ones], 1, |_| (1 << 25) as f32);
}

#[test]
fn running_sums_of_two_million_terms() {
    for length in [1 << 20, (1 << 20) + 3] {
        let running = |row: usize| {
            (0..length).scan(0.0, move |sum, at| {
                *sum += pattern(row * length + at);
                Some(*sum)
            })
        };
        let sums = Vec::from_iter(running(0).chain(running(1)));
        let graph = function([&[2, length]], |[x]| x.cumsum(1));
        assert_gives(&graph, &[patterned(&[2, length])], 2 * length, |at| sums[at]);
    }
}

#[test]
fn an_inner_dimension_of_200_000() {
    for side in [2, 17] {
        let graph = function([&[side, 200_000]], |[x]| x.linear(x));
        let product = |at: usize| {
            (0..200_000)
                .map(|k| pattern(at / side * 200_000 + k) * pattern(at % side * 200_000 + k))
                .sum()
        };
        assert_gives(&graph, &[patterned(&[side, 200_000])], side * side, product);
    }
}

#[test]
fn forty_operands() {
    let inputs = Vec::from_iter((0..40).map(|at| Tensor::full(F32, [3], at.into()).unwrap()));
    assert_gives(
        &function([&[3]; 40], |xs| xs.into_iter().reduce(|a, b| a + b).unwrap()),
        &inputs,
        3,
        |_| 780.0,
    );
    assert_gives(&function([&[3]; 40], |xs| xs[0].tracer().concat(&xs, 0)), &inputs, 120, |at| {
        (at / 3) as f32
    });
}

#[test]
fn empty_tensors() {
    let inputs = [patterned(&[6, 0]), patterned(&[0, 7])];
    assert_gives(&function([&[6, 0], &[0, 7]], |[a, b]| a.matmul(b) + 1.0), &inputs, 42, |_| 1.0);
    assert_gives(
        &function([&[6, 0], &[0, 7]], |[a, b]| b.softmax(1) + a.sum(..)),
        &inputs,
        0,
        |_| 0.0,
    );
}

/// The kernels of a deep graph, planned on a stack that recursion over its depth would overflow.
fn kernels(depth: usize, layer: for<'t> fn(Value<'t>, Value<'t>) -> Value<'t>) -> usize {
    let plan = move || {
        let graph = trace(|t| {
            let (x, w) = (t.input("x", F32, [8, 8]), t.input("w", F32, [8, 8]));
            let loss = (0..depth).fold(x, |x, _| layer(x, w)).sum(..);
            t.output("y", gradloom::grad(loss, x));
        });
        graph.unwrap().plan(Target::WebGpu, Numerics::default()).unwrap().kernels().len()
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(plan).unwrap().join().unwrap()
}

#[test]
fn a_chain_of_100_000_nodes_is_planned() {
    assert!((500..50_000).contains(&kernels(50_000, |x, w| x.sin() + w)));
}

#[test]
fn the_kernels_of_residual_blocks_grow_linearly() {
    let [few, many] =
        [20, 200].map(|depth| kernels(depth, |x, w| x + x.layer_norm(1e-5).matmul(w).gelu()));
    assert!(many <= 11 * few, "{few} kernels become {many}");
}

#[test]
fn terabytes_are_refused_before_they_are_cut() {
    let graph = gradloom::trace(|t| {
        t.output("y", t.input("x", gradloom::DType::F32, [1 << 31, 96]).softmax(-1))
    });
    let error = graph.unwrap().plan(gradloom::Target::Matrix16, Numerics::default()).unwrap_err();
    assert!(error.to_string().contains("and the limit is 512"), "{error}");
}
