//! Each kernel family's WGSL, and plans. They are made for described targets, so they need no GPU.

use super::function;
use gradloom::DType::{F16, I32, I64, U8};
use gradloom::Target::{self, Matrix16, Subgroups, WebGpu};
use gradloom::{Attention, Combine, Conv, Graph, Numerics, Parameter, Tensor, grad};

fn assert_snapshot(folder: &str, name: &str, text: String) {
    let path = format!("../../snapshots/{folder}");
    insta::with_settings!({
        snapshot_path => path,
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        insta::assert_snapshot!(name, text);
    });
}

fn assert_shaders(name: &str, target: Target, graph: Graph) {
    assert_snapshot("wgsl", name, graph.plan(target, Numerics::default()).unwrap().to_wgsl());
}

#[test]
fn maps() {
    assert_shaders("map", WebGpu, function([&[64, 256], &[256]], |[x, w]| (x * w).gelu() + x));
    assert_shaders(
        "map_views",
        WebGpu,
        function([&[33, 67]], |[x]| x.transpose(0, 1).step_by(0, 2).pad(1, 1, 2, 0.0)),
    );
    assert_shaders(
        "gather",
        WebGpu,
        function([&[1000, 64]], |[table]| table.take(0, table.tracer().input("ids", I64, [12]))),
    );
}

#[test]
fn rows() {
    assert_shaders("rows_softmax", Subgroups, function([&[512, 1024]], |[x]| x.softmax(-1)));
    assert_shaders(
        "rows_layer_norm",
        WebGpu,
        function([&[128, 384], &[128, 384], &[384]], |[x, r, w]| (x + r).layer_norm(1e-5) * w),
    );
}

#[test]
fn reductions() {
    assert_shaders("reduce", Subgroups, function([&[16_384, 256]], |[x]| x.sum(0)));
    assert_shaders("cumsum", WebGpu, function([&[4, 3000]], |[x]| x.cumsum(1)));
}

#[test]
fn sorts() {
    assert_shaders("sort", WebGpu, function([&[4, 100]], |[x]| x.sort(1).1));
    assert_shaders("sort_top_k", WebGpu, function([&[4, 300]], |[x]| x.top_k(1, 20).1));
    // Keys of one bit take one pass.
    assert_shaders("sort_radix", WebGpu, function([&[81_920]], |[x]| x.less(0.0).sort(0).1));
}

#[test]
fn scientific() {
    assert_shaders("solve", WebGpu, function([&[40, 6, 6], &[6]], |[a, b]| a.solve(b)));
    assert_shaders("cholesky", WebGpu, function([&[40, 6, 6]], |[x]| x.cholesky()));
    assert_shaders("fft", WebGpu, function([&[40, 64]], |[x]| gradloom::fft::rfft(x, [1])[0]));
}

#[test]
fn scatters() {
    let scatter = |count: usize, columns: usize, combine| {
        function([&[100, columns], &[count, columns]], |[x, updates]| {
            x.put(0, x.tracer().input("rows", I32, [count]), updates, combine)
        })
    };
    assert_shaders("scatter", WebGpu, scatter(40, 16, Combine::Add));
    assert_shaders("scatter_winners", WebGpu, scatter(256, 16, Combine::Replace));
    assert_shaders("scatter_segments", WebGpu, scatter(256, 16, Combine::Add));
    assert_shaders("scatter_buckets", WebGpu, scatter(32_768, 1, Combine::Add));
}

#[test]
fn products() {
    let layer =
        || function([&[2048, 256], &[1000, 256], &[1000]], |[x, w, b]| (x.linear(w) + b).relu());
    assert_shaders("matmul_tiles", WebGpu, layer());
    assert_shaders("matmul_split", Matrix16, layer());
    assert_shaders(
        "matmul_f16",
        Matrix16,
        function([&[128, 128]], |[x]| x.cast(F16).matmul(x.cast(F16))),
    );
    let few_rows = function([&[32, 256], &[2048, 256]], |[x, w]| x.linear(w));
    assert_shaders("matmul_sliced", Subgroups, few_rows);
    let batch_of_vectors = function([&[2, 1, 1024], &[2, 1024, 512]], |[x, w]| x.matmul(w));
    assert_shaders("matvec", Subgroups, batch_of_vectors);
    let depthwise = function([&[32, 16, 64, 64], &[16, 1, 3, 3]], |[x, w]| {
        x.conv(w, Conv::new().padding([1]).groups(16))
    });
    assert_shaders("stencil", Subgroups, depthwise);
    assert_shaders(
        "convolution",
        WebGpu,
        function([&[1, 2, 16, 16], &[20, 2, 3, 3]], |[x, w]| x.conv(w, Conv::new().padding([1]))),
    );
}

#[test]
fn attention() {
    assert_shaders(
        "flash_split",
        Matrix16,
        function([&[8, 256, 16]; 3], |[q, k, v]| q.attention(k, v, Attention::new())),
    );
    assert_shaders(
        "flash",
        Subgroups,
        function([&[8, 256, 32]; 3], |[q, k, v]| q.attention(k, v, Attention::new().causal())),
    );
}

#[test]
fn decoding() {
    let gated = function([&[256], &[512, 256], &[512, 256]], |[x, gate, up]| {
        let x = x.rms_norm(1e-6);
        x.linear(gate).silu() * x.linear(up)
    });
    assert_shaders("vector", Subgroups, gated);
    let int4 = function([&[256], &[2, 64]], |[x, scales]| {
        x.linear_int4(
            x.tracer().input("words", I32, [32, 64]),
            scales,
            x.tracer().input("zeros", U8, [2, 64]),
            128,
        )
    });
    assert_shaders("vector_int4", WebGpu, int4);
    let attention =
        function([&[4, 1, 64], &[2, 32, 64]], |[q, k]| q.attention(k, k, Attention::new()));
    assert_shaders("flash_decode", Subgroups, attention);
    let delta = function([&[9, 16], &[9], &[16, 16]], |[x, gate, state]| {
        x.delta_rule(x, x, gate, gate, state).0
    });
    assert_shaders("delta_rule", Subgroups, delta);
}

#[test]
fn strips() {
    let recurrence = function([&[128, 512], &[512]], |[xs, rate]| {
        xs.tracer().for_loop(128, rate, xs, |state, x| (state * rate + x, ())).0
    });
    assert_shaders("strip", WebGpu, recurrence);
}

#[test]
fn exact() {
    let product = function([&[512, 600], &[600, 2048]], |[a, b]| a.matmul(b));
    let sums = function([&[512, 1024]], |[x]| x.sum(-1));
    for (name, graph) in [("exact_tiles", product), ("exact_rows", sums)] {
        assert_snapshot("wgsl", name, graph.plan(Subgroups, Numerics::Exact).unwrap().to_wgsl());
    }
}

#[test]
fn plans() {
    let weights = [("hidden", [128, 64]), ("classes", [10, 128])]
        .map(|(name, shape)| Parameter::new(name, Tensor::normal(shape, 0.1, 0).unwrap()));
    let step = function([&[256, 64]], |[x]| {
        let (t, [hidden, classes]) =
            (x.tracer(), weights.each_ref().map(|weight| x.tracer().parameter(weight)));
        let loss = x
            .linear(hidden)
            .gelu()
            .linear(classes)
            .cross_entropy(t.input("labels", I32, [256]))
            .mean(..);
        for (weight, gradient) in weights.iter().zip(grad(loss, [hidden, classes])) {
            t.update(weight, t.parameter(weight) - gradient * 0.1);
        }
        loss
    });
    for (name, target, numerics) in [
        ("webgpu", WebGpu, Numerics::default()),
        ("relaxed", Matrix16, Numerics::RELAXED),
        ("exact", Matrix16, Numerics::Exact),
    ] {
        assert_snapshot("plans", name, step.plan(target, numerics).unwrap().to_string());
    }
    let plan =
        function([&[64, 64]], |[x]| x.matmul(x).softmax(1)).plan(Subgroups, Numerics::default());
    assert_snapshot("plans", "json", plan.unwrap().to_json());
}
