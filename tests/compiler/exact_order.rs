//! Exact's sums on the GPU: their order at every length and layout, and their subnormals.

use super::exact::assert_exact_on_gpu;
use super::kernels::changed;
use super::{function, gpu, gpus, links, normal};
use gradloom::DType::{BF16, F16, F32, I32};
use gradloom::{
    Attention, Combine, Conv, Device, Graph, Keep, Limits, Numerics, Target, Tensor, Value, grad,
    trace,
};

/// Seeded inputs of each kind that takes another path through exact arithmetic.
fn operands(graph: &Graph) -> Vec<Vec<Tensor>> {
    let kinds: [fn(usize, f32) -> f32; 8] = [
        // Any other order rounds these differently.
        |at, x| x * (1 << (at * 7 % 11)) as f32,
        // Their products are subnormal, or round to a zero of either sign.
        |at, x| x * [1e-21, 1e-24, 0.0][at % 7 / 3],
        |_, x| x * 1e-39,
        // Some steps of a product are slow, and the sums pass from one way to the other.
        |at, x| if at % 97 < 9 { x * [1e-30, 1e-42][at % 2] } else { x },
        // Tiny products join large sums, and sums that are still zero.
        |at, x| x * [1.0, 1e-17, 0.0, 1e-22][at * at % 11 % 4],
        // Sums stay normal, but those of two blocks cancel to subnormals.
        |_, x| x * 3e-19,
        |_, x| x.abs() * -0.0,
        |at, x| match at % 1009 {
            5 => f32::INFINITY,
            700 => f32::from_bits(0xffc1_2345),
            _ => x * 1e19,
        },
    ];
    let ordinary = normal(graph);
    let of_kind = |kind: fn(usize, f32) -> f32| {
        let change = |(tensor, seed): (&Tensor, u64)| match tensor.dtype() {
            I32 => Tensor::integers(tensor.shape(), -12..12, seed).unwrap(),
            dtype => changed(&tensor.cast(F32).unwrap(), kind).cast(dtype).unwrap(),
        };
        ordinary.iter().zip(0..).map(change).collect()
    };
    kinds.map(of_kind).into()
}

#[track_caller]
fn assert_exact(graph: &Graph, device: &Device, link: &str) {
    let plan = assert_exact_on_gpu(graph, device, &operands(graph));
    assert!(links(&plan).contains(&link), "{plan}");
}

/// The graph of one function on inputs of several shapes.
fn on_shapes(shapes: &[&[usize]], body: for<'t> fn(Value<'t>) -> Value<'t>) -> Graph {
    let graph = trace(|t| {
        for (number, &shape) in shapes.iter().enumerate() {
            t.output(&format!("y{number}"), body(t.input(&number.to_string(), F32, shape)));
        }
    });
    graph.unwrap()
}

#[test]
fn rows_keep_their_order_at_each_edge_of_a_lane_a_block_and_a_round() {
    let shapes = [2, 9, 17, 256, 257, 1300, 4097, 12_289].map(|columns| [5, columns]);
    let sums = on_shapes(&shapes.each_ref().map(|shape| &shape[..]), |x| x.sum(-1));
    let fused = on_shapes(&[&[9, 7], &[3, 777], &[64, 17_000]], |x| x.layer_norm(1e-5).softmax(-1));
    for device in gpus() {
        assert_exact(&sums, &device, "gpu exact rows");
    }
    assert_exact(&fused, &gpu().open().unwrap(), "gpu exact rows");
}

#[test]
fn reductions_keep_their_order_across_threads_and_dispatches() {
    let shapes: [&[usize]; 6] = [&[3, 8], &[9, 5], &[40, 12], &[300, 3], &[1300, 36], &[9000, 40]];
    let columns = on_shapes(&shapes, |x| x.sum(0));
    let others = trace(|t| {
        t.output("long", t.input("0", F32, [70_001]).sum(..));
        t.output("apart", t.input("1", F32, [31, 5, 29]).sum(Keep([0, 2])));
        t.output("product", (t.input("2", F32, [300, 6]) * 0.1 + 1.0).product(0));
        t.output("half", t.input("3", F16, [600, 7]).sum(0));
    });
    let others = others.unwrap();
    for device in gpus() {
        assert_exact(&columns, &device, "gpu exact reduce");
        assert_exact(&others, &device, "gpu exact reduce");
    }
}

#[test]
fn tiles_keep_their_order_in_every_layout_with_and_without_a_fused_fma() {
    // The first is split into its blocks. The second has more tiles, so each joins several blocks.
    let deep = function([&[20, 1800], &[1800, 35]], |[a, b]| a.matmul(b));
    let wide = function([&[528, 5, 700], &[528, 6, 700]], |[a, b]| a.matmul(b.transpose(1, 2)));
    let wgsl = |graph: &Graph| graph.plan(Target::Subgroups, Numerics::Exact).unwrap().to_wgsl();
    assert!(wgsl(&deep).contains("split-K in 8") && wgsl(&wide).contains("is_last"));
    for device in gpus() {
        assert_exact(&deep, &device, "gpu exact tiles");
    }
    assert_exact(&wide, &gpu().open().unwrap(), "gpu exact tiles");

    let large = function([&[1100, 19], &[19, 1050]], |[a, b]| a.matmul(b).relu());
    for layout in 0..4 {
        assert_exact(&large, &gpu().layout(layout).open().unwrap(), "gpu exact tiles");
    }
}

#[test]
fn vectors_and_narrow_products_keep_their_order() {
    let projections = trace(|t| {
        let x = t.input("x", F32, [1, 700]).rms_norm(1e-6);
        let [gate, up] = ["gate", "up"].map(|name| t.input(name, F32, [12, 700]));
        t.output("gated", x.linear(gate).relu() * x.linear(up));
        t.output("across", x.matmul(t.input("columns", F16, [700, 40]).cast(F32)));
        t.output("normed", x);
    });
    let long = function([&[9000], &[9000, 36]], |[x, w]| x.matmul(w));
    let depthwise = function([&[2, 5, 9, 8], &[5, 1, 3, 3]], |[x, w]| {
        x.conv(w, Conv::new().padding([1]).groups(5))
    });
    let empty = function([&[3, 0], &[0, 2]], |[a, b]| a.matmul(b) * -1.0);
    let graphs = [projections.unwrap(), long, depthwise];
    for device in gpus() {
        graphs.iter().for_each(|graph| assert_exact(graph, &device, "gpu exact chains"));
        assert_exact_on_gpu(&empty, &device, &[normal(&empty)]);
    }
}

#[test]
fn running_sums_keep_their_order_through_three_levels() {
    let graph = on_shapes(&[&[7], &[257, 3], &[66_000]], |x| x.cumsum(0));
    assert_exact(&graph, &gpu().open().unwrap(), "gpu exact cumsum");
}

#[test]
fn scatters_take_their_updates_in_turn_and_add_them_in_f64() {
    let cases = [
        (F32, Combine::Add, 5),
        (F32, Combine::Add, 300),
        (F16, Combine::Add, 300),
        (BF16, Combine::Add, 20),
        (F32, Combine::Max, 300),
        (F16, Combine::Replace, 300),
    ];
    let graph = trace(|t| {
        for (number, (dtype, combine, count)) in cases.into_iter().enumerate() {
            let input =
                |name, dtype, shape: &[usize]| t.input(&format!("{name}{number}"), dtype, shape);
            let x = input("x", dtype, &[110, 8]);
            let updates = -input("updates", dtype, &[count, 8]);
            t.output(&format!("y{number}"), x.put(0, input("at", I32, &[count]), updates, combine));
        }
    });
    assert_exact(&graph.unwrap(), &gpu().open().unwrap(), "gpu exact scatter");
}

#[test]
fn the_delta_rule_keeps_its_order() {
    for width in [5, 200] {
        let shapes: [&[usize]; 4] = [&[3, width], &[3, 6], &[3], &[width, 6]];
        let graph = function(shapes, |[key, value, gate, state]| {
            key.delta_rule(key, value, gate, gate, state).0
        });
        assert_exact(&graph, &gpu().open().unwrap(), "gpu exact delta rule");
    }
}

#[test]
fn attention_and_its_gradients_share_their_scores() {
    let graph = trace(|t| {
        let inputs = ["query", "key", "value"].map(|name| t.input(name, F32, [2, 270, 8]));
        // Many weights are then subnormal, or zero.
        let y = (inputs[0] * 40.0).attention(inputs[1], inputs[2], Attention::new().causal());
        for (name, gradient) in ["dq", "dk", "dv"].into_iter().zip(grad((y * y).sum(..), inputs)) {
            t.output(name, gradient);
        }
    });
    let graph = graph.unwrap();
    let plan = assert_exact_on_gpu(&graph, &gpu().open().unwrap(), &[normal(&graph)]);
    let products = links(&plan).into_iter().filter(|&link| link == "gpu exact tiles").count();
    assert!(products <= 7, "{plan}");
}

#[test]
fn long_attention_holds_only_a_slab_of_its_scores() {
    let graph = function([&[4, 8192, 16]], |[x]| {
        grad(x.attention(x, x, Attention::new().causal()).sum(..), x)
    });
    let plan = graph.plan(Target::WebGpu, Numerics::Exact).unwrap();
    assert!(links(&plan).iter().all(|link| link.starts_with("gpu")), "{plan}");
    let all_scores = 4 * 8192 * 8192 * 4;
    assert!(plan.peak_bytes() < all_scores / 2, "{} bytes", plan.peak_bytes());
}

#[test]
fn tensors_that_are_cut_into_pages_keep_their_order() {
    let device = gpu().limits(Limits::WebGpu).binding_limit(8192).open().unwrap();
    let graph = trace(|t| {
        let x = t.input("x", F32, [1500, 3]);
        let at = t.input("at", I32, [1500]);
        t.output("columns", x.sum(0));
        t.output("all", x.reshape([4500]).sum(..));
        t.output("product", x.transpose(0, 1).matmul(x));
        t.output("running", x.cumsum(0));
        t.output("scattered", t.input("table", F32, [9, 3]).put(0, at, x, Combine::Add));
    });
    let graph = graph.unwrap();
    assert_exact_on_gpu(&graph, &device, &operands(&graph)[..2]);
}
