//! Paths through the kernels that ordinary operands do not take. `gradloom check` covers the rest.

use super::{assert_passes, function, gpu, gpus, links, named, normal, run, unsliced};
use gradloom::DType::{BF16, Bool, F16, F32, I32};
use gradloom::{
    Attention, Combine, Conv, Device, DeviceBuilder, Graph, Limits, Numerics, Target, Tensor, grad,
    trace,
};
use std::collections::HashSet;

/// `tensor`, with each element replaced by what `change` makes of its position and value.
pub(super) fn changed(tensor: &Tensor, change: impl Fn(usize, f32) -> f32) -> Tensor {
    let values = tensor.to_vec::<f32>().unwrap().into_iter().enumerate();
    Tensor::new(&Vec::from_iter(values.map(|(at, value)| change(at, value))), tensor.shape())
        .unwrap()
}

#[test]
fn matrix_units_scale_operands_that_grow_late_whether_they_guess_or_measure() {
    let plain = function([&[40, 300], &[300, 24]], |[a, b]| a.matmul(b));
    // The planner expects outliers in whatever a softmax multiplies.
    let expected =
        function([&[40, 300], &[300, 24], &[300]], |[a, b, p]| (a * p.softmax(0)).matmul(b));
    let (inputs, device) = (normal(&expected), unsliced().open().unwrap());
    let converts = |device: &Device| {
        plain.compile(device, Numerics::RELAXED).unwrap().plan().to_wgsl().contains("// convert")
    };
    let converting = (1..8)
        .map(|number| unsliced().layout(number).open().unwrap())
        .find(converts)
        .unwrap_or(device.clone());
    let late: [fn(usize, f32) -> f32; 4] = [
        |depth, value| if depth < 200 { value * 1e-9 } else { value * 1e9 },
        |depth, value| if depth < 200 { 0.0 } else { value * 1e-12 },
        |depth, value| if depth == 299 { value * 3e4 } else { value },
        |depth, value| if depth == 250 && value > 1.0 { f32::INFINITY } else { value },
    ];
    for (graph, device, numerics, first) in [
        (&plain, &device, Numerics::default(), "// matmul_split"),
        (&expected, &device, Numerics::default(), "// measure"),
        (&plain, &device, Numerics::RELAXED, "// matmul_rounded"),
        (&plain, &converting, Numerics::RELAXED, "// convert"),
    ] {
        let program = graph.compile(device, numerics).unwrap();
        // On another adapter the same operands go to the tiles.
        assert!(
            program.plan().to_wgsl().contains(first)
                || std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_none()
        );
        for (change, operand) in late.into_iter().flat_map(|change| [(change, 0), (change, 1)]) {
            let mut inputs = inputs.clone();
            inputs[operand] =
                changed(&inputs[operand], |at, x| change([at % 300, at / 24][operand], x));
            assert_passes(program.check(named(graph, &inputs)).unwrap());
        }
    }
}

#[test]
fn an_operand_that_is_widened_from_a_half_type_is_not_split() {
    let graph = |dtype| {
        let graph = trace(|t| {
            let weights = t.input("weights", dtype, [300, 24]).cast(F32);
            t.output("y", t.input("x", F32, [40, 300]).matmul(weights));
        });
        graph.unwrap()
    };
    let device = unsliced().open().unwrap();
    let products = |graph: &Graph| {
        let program = graph.compile(&device, Numerics::default()).unwrap();
        assert_passes(program.check(named(graph, &normal(graph))).unwrap());
        program.plan().to_wgsl().matches("coopMultiplyAdd").count()
    };
    let split = products(&graph(F32));
    assert!(split > 0 || std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_none());
    assert_eq!([F16, BF16].map(|dtype| 3 * products(&graph(dtype))), [2 * split; 2]);
}

#[test]
fn probabilities_are_measured_before_a_deep_product_and_not_before_a_thin_one() {
    let is_measured = |weights: &[usize], values: &[usize]| {
        let graph = function([weights, values], |[x, values]| x.softmax(-1).matmul(values));
        graph.plan(Target::Matrix16, Numerics::default()).unwrap().to_wgsl().contains("// measure")
    };
    assert!(is_measured(&[2048, 8192], &[8192, 1024]));
    assert!(!is_measured(&[4096, 64, 64], &[4096, 64, 32]));
}

/// Attention and its gradients, with four heads in two groups.
fn attention([queries, keys, width]: [usize; 3], offset: i32, is_masked: bool) -> Graph {
    let graph = trace(|t| {
        let query = t.input("query", F32, [4, queries, width]);
        let [key, value] = ["key", "value"].map(|name| t.input(name, F32, [2, keys, width]));
        let options = Attention::new().causal_offset(offset);
        let mask = || t.input("mask", F32, [queries, keys]).less(1.0).cast(Bool);
        let y = query.attention(key, value, if is_masked { options.mask(mask()) } else { options });
        t.output("y", y);
        let gradients = grad((y * y).sum(..), [query, key, value]);
        ["dq", "dk", "dv"]
            .into_iter()
            .zip(gradients)
            .for_each(|(name, gradient)| t.output(name, gradient));
    });
    graph.unwrap()
}

/// A width of attention that goes to the adapter's matrix units. Emulated ones take only the
/// narrowest.
pub fn width_for_matrices() -> usize {
    if gpu().open().unwrap().to_string().contains("software") { 8 } else { 40 }
}

#[test]
fn flash_attention_and_its_gradients_keep_their_bounds_with_hidden_rows_and_infinite_operands() {
    let [adapter, webgpu] = gpus();
    let on_matrices =
        std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").map(|_| "gpu flash matrices");
    for (device, graph, link) in [
        (&adapter, attention([70, 81, 6], -9, false), Some("gpu flash")),
        (&adapter, attention([45, 70, width_for_matrices()], 9, true), on_matrices),
        (&webgpu, attention([133, 21, 8], 3, true), Some("gpu flash")),
    ] {
        let (program, inputs) =
            (graph.compile(device, Numerics::default()).unwrap(), normal(&graph));
        let count = |link| links(&program.plan()).iter().filter(|&&own| own == link).count();
        assert!(link.is_none_or(|link| count(link) >= 3), "{}", program.plan());
        assert_passes(program.check(named(&graph, &inputs)).unwrap());
        for (operand, early) in [(0, true), (1, true), (1, false), (2, true), (2, false)] {
            let (mut inputs, count) =
                (inputs.clone(), inputs[operand].shape().iter().product::<usize>());
            let place = if early { 83 } else { count - 1 };
            inputs[operand] =
                changed(
                    &inputs[operand],
                    |at, value| if at == place { f32::INFINITY } else { value },
                );
            assert_passes(program.check(named(&graph, &inputs)).unwrap());
        }
    }
}

/// Checks each layout that the tuner could pick, but for sliced tiles, and gives their sources.
pub(super) fn check_every_layout(graph: &Graph, limits: Limits) -> HashSet<String> {
    check_layouts_of(graph, unsliced().limits(limits))
}

fn check_layouts_of(graph: &Graph, builder: DeviceBuilder) -> HashSet<String> {
    let (inputs, mut seen) = (normal(graph), HashSet::new());
    for number in 0.. {
        let device = builder.clone().layout(number).open().unwrap();
        let program = graph.compile(&device, Numerics::default()).unwrap();
        if !seen.insert(program.plan().to_wgsl()) {
            break;
        }
        assert_passes(program.check(named(graph, &inputs)).unwrap());
    }
    seen
}

#[test]
fn every_layout_of_a_product_keeps_its_bound() {
    let small = function([&[70, 132], &[132, 68]], |[a, b]| a.matmul(b));
    let large = function([&[1024, 36], &[1020, 36]], |[a, b]| a.linear(b));
    for limits in [Limits::Adapter, Limits::WebGpu] {
        assert!(
            check_every_layout(&small, limits).len() >= 4
                && check_every_layout(&large, limits).len() >= 4
        );
    }
}

#[test]
fn every_layout_of_sliced_tiles_keeps_its_bound() {
    let graphs = [
        // The smallest tiles have no panels.
        function([&[13, 601], &[601, 37], &[37]], |[a, b, bias]| (a.matmul(b) + bias).tanh()),
        function([&[3, 300, 30], &[3, 44, 300]], |[a, b]| {
            a.transpose(1, 2).matmul(b.transpose(1, 2))
        }),
        // In the largest, a thread finishes several quads.
        function([&[701, 70], &[70, 650], &[701, 650]], |[a, b, c]| a.matmul(b) * c),
        function([&[1, 20, 14, 14], &[40, 20, 3, 3]], |[x, w]| x.conv(w, Conv::new().padding([1]))),
    ];
    for graph in graphs {
        let layouts = check_layouts_of(&graph, gpu());
        assert!(layouts.len() >= 2 && layouts.iter().all(|wgsl| wgsl.contains("// matmul_sliced")));
    }
}

#[test]
fn steps_of_zeros_that_fill_a_last_run_add_nothing() {
    let graph = function([&[64, 9, 1353], &[64, 1353, 17]], |[a, b]| a.matmul(b));
    let has_runs =
        check_every_layout(&graph, Limits::Adapter).iter().any(|wgsl| wgsl.contains("steps a run"));
    assert!(has_runs || std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_none());
}

#[test]
fn a_large_result_takes_the_buffer_of_an_operand_that_nothing_reads_again() {
    let graph = |rows| {
        function([&[rows, 16], &[16, 512], &[512, 8]], |[x, w, v]| {
            x.matmul(w).log_softmax(-1).matmul(v)
        })
    };
    let peak = graph(1 << 16).plan(Target::Subgroups, Numerics::default()).unwrap().peak_bytes();
    assert!((128 << 20..192 << 20).contains(&peak), "{peak}");

    let (small, device) = (graph(24), gpu().binding_limit(24 * 512 * 4).open().unwrap());
    let (program, inputs) = (small.compile(&device, Numerics::default()).unwrap(), normal(&small));
    assert!(program.plan().to_wgsl().contains("= output0["));
    assert_passes(program.check(named(&small, &inputs)).unwrap());
}

#[test]
fn every_layout_of_attention_and_of_rows_keeps_its_bound() {
    let causal = |width| {
        function([&[2, 150, width]; 3], |[q, k, v]| q.attention(k, v, Attention::new().causal()))
    };
    assert!(check_every_layout(&causal(6), Limits::Adapter).len() >= 4);
    assert!(check_every_layout(&causal(width_for_matrices()), Limits::Adapter).len() >= 3);
    assert!(
        check_every_layout(&function([&[5, 700]], |[x]| x.layer_norm(1e-5)), Limits::Adapter).len()
            >= 3
    );
}

#[test]
fn attention_needs_memory_linear_in_the_length() {
    let peak = |length| {
        attention([length, length, 64], 0, false)
            .plan(Target::Subgroups, Numerics::default())
            .unwrap()
            .peak_bytes()
    };
    assert!(peak(8192) <= 8 * peak(1024), "{} and {}", peak(1024), peak(8192));
}

#[test]
fn long_sums_of_equal_terms_do_not_drift_in_scatters_attention_or_tiles() {
    let scatter = function([&[4], &[50_000]], |[x, updates]| {
        x.put(0, x.tracer().full(I32, [50_000], 0), updates, Combine::Add)
    });
    let attention =
        function([&[16, 4], &[32_768, 4]], |[q, k]| q.attention(k, k, Attention::new()));
    let (product, [adapter, webgpu]) =
        (function([&[128, 5, 2048], &[128, 2048, 5]], |[a, b]| a.matmul(b)), gpus());
    for (graph, device) in [(&scatter, &adapter), (&attention, &adapter), (&product, &webgpu)] {
        let tenths = Vec::from_iter(
            graph.inputs().map(|(_, _, shape)| Tensor::full(F32, shape, 0.1).unwrap()),
        );
        let program = graph.compile(device, Numerics::default()).unwrap();
        assert_passes(program.check(named(graph, &tenths)).unwrap());
    }
    let inputs = [Tensor::full(F32, [4], 0.0).unwrap(), Tensor::full(F32, [50_000], 0.1).unwrap()];
    assert_eq!(run(&scatter, &gradloom::Device::reference(), &inputs), [5000.0, 0.0, 0.0, 0.0]);
}

#[test]
fn a_scatter_add_gives_the_same_bits_on_every_run() {
    let graph = function([&[7, 5], &[3000, 5]], |[x, updates]| {
        x.put(0, x.tracer().input("rows", I32, [3000]), updates, Combine::Add)
    });
    let (device, mut inputs) = (gpu().open().unwrap(), normal(&graph));
    inputs[2] = Tensor::integers([3000], 0..7, 0).unwrap();
    let first = run(&graph, &device, &inputs);
    assert!((0..5).all(|_| run(&graph, &device, &inputs) == first));
}
