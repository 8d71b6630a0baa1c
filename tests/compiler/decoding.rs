//! The kernels and the fusions that make one token cheap.

use super::kernels::check_every_layout;
use super::{assert_passes, function, gpu, links, named, normal, run, values};
use gradloom::DType::{F32, I32, U8};
use gradloom::{
    Attention, Combine, Device, Graph, Limits, Numerics, Parameter, Target, Tensor, trace,
};

/// A Llama layer on one token, with two heads of 16.
fn layer(cache: &Parameter) -> Graph {
    trace(|t| {
        let (x, position) = (t.input("x", F32, [1, 32]), t.input("position", I32, [1]));
        let weight = |name: &str, shape: [usize; 2]| t.input(name, F32, shape);
        let normed = x.rms_norm(1e-6) * weight("norm", [1, 32]);
        let [query, key, value] = ["q", "k", "v"]
            .map(|name| normed.linear(weight(name, [32, 32])).reshape([1, 2, 1, 16]));
        let turn = weight("turn", [1, 16]);
        let [query, key] = [query, key].map(|x| x * turn + x.flip(-1));
        let both =
            t.parameter(cache).put(2, position, t.concat(&[key, value], 0), Combine::Replace);
        t.update(cache, both);
        let ([keys, values], mask) = (both.split(0), t.input("mask", gradloom::DType::Bool, [20]));
        let x = x + query
            .attention(keys, values, Attention::new().mask(mask))
            .reshape([1, 32])
            .linear(weight("o", [32, 32]));
        let normed = x.rms_norm(1e-6);
        let gated =
            normed.linear(weight("gate", [48, 32])).silu() * normed.linear(weight("up", [48, 32]));
        t.output("y", x + gated.linear(weight("down", [32, 48])));
    })
    .unwrap()
}

fn int4([rows, depth, columns, group]: [usize; 4]) -> (Graph, Vec<Tensor>) {
    let groups = [depth.div_ceil(group), columns];
    let graph = function([&[rows, depth], &groups], |[x, scales]| {
        x.linear_int4(
            x.tracer().input("words", I32, [depth / 8, columns]),
            scales,
            x.tracer().input("zeros", U8, groups),
            group,
        )
    });
    let mut inputs = normal(&graph);
    inputs[2] = Tensor::integers([depth / 8, columns], i32::MIN..i32::MAX, 0).unwrap();
    (graph, inputs)
}

fn assert_close(got: &[f32], expected: &[f32]) {
    let greatest = expected.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
    assert!(got.len() == expected.len() && greatest > 0.0);
    assert!(
        got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-5 * greatest),
        "{got:?} is not {expected:?}"
    );
}

#[test]
fn a_layer_takes_six_dispatches_and_changes_its_cache_in_place() {
    let new_cache = || Parameter::new("cache", Tensor::normal([2, 2, 20, 16], 1.0, 0).unwrap());
    let (caches, devices) =
        ([new_cache(), new_cache()], [gpu().open().unwrap(), Device::reference()]);
    let plan = layer(&caches[0]).plan(Target::Subgroups, Numerics::default()).unwrap();
    assert_eq!(
        links(&plan),
        ["gpu vector", "gpu scatter", "gpu flash decode", "gpu vector", "gpu vector", "gpu vector"]
    );
    assert!(plan.kernels().iter().all(|kernel| kernel.dispatches() == 1), "{plan}");

    let [got, expected] = [0, 1]
        .map(|side| run(&layer(&caches[side]), &devices[side], &normal(&layer(&caches[side]))));
    assert_close(&got, &expected);
    assert_close(&values(&caches[0]), &values(&caches[1]));
    assert_ne!(values(&caches[0]), values(&new_cache()));
}

#[test]
fn a_scatter_that_reads_its_own_target_is_not_done_in_place() {
    let cache = Parameter::new("cache", Tensor::new(&[1f32, 2.0, 3.0, 4.0], [4]).unwrap());
    let graph = trace(|t| {
        let old = t.parameter(&cache);
        t.update(&cache, old.put(0, t.arange(4), old.flip(0), Combine::Replace));
    });
    graph.unwrap().compile(&gpu().open().unwrap(), Numerics::default()).unwrap().run([]).unwrap();
    assert_eq!(values(&cache), [4.0, 3.0, 2.0, 1.0]);
}

#[test]
fn the_depth_is_split_where_columns_are_few() {
    let link = |sizes| {
        links(&int4(sizes).0.plan(Target::Subgroups, Numerics::default()).unwrap()).concat()
    };
    assert_eq!(
        [link([1, 2048, 2048, 128]), link([1, 65_536, 16, 128])],
        ["gpu vector", "gpu split vector"]
    );
}

#[test]
fn a_split_depth_keeps_the_norm_before_it_and_the_work_after_it() {
    let graph = function([&[520], &[520, 520], &[520, 520]], |[x, a, b]| {
        let x = x.rms_norm(1e-6);
        x.matmul(a) * x.matmul(b) + x
    });
    let device = gpu().chain(["gpu split vector"]).open().unwrap();
    let program = graph.compile(&device, Numerics::default()).unwrap();
    assert_eq!(links(&program.plan()), ["gpu split vector"]);
    assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
}

#[test]
fn a_computed_vector_is_staged_where_workgroup_memory_has_room() {
    let projections = |depth: usize| {
        trace(|t| {
            let x = t.input("x", F32, [1, depth]).rms_norm(1e-6);
            for columns in [16, 24] {
                let part = |name, dtype, rows| {
                    t.input(&format!("{name}{columns}"), dtype, [rows, columns])
                };
                let words = part("words", I32, depth / 8);
                let y = x.linear_int4(
                    words,
                    part("scales", F32, 1),
                    t.full(U8, [1, columns], 8),
                    depth,
                );
                t.output(&format!("y{columns}"), y);
            }
        })
    };
    let device = gpu().limits(Limits::WebGpu).open().unwrap();
    for (depth, is_staged) in [(1024, true), (1536, false)] {
        let graph = projections(depth).unwrap();
        let program = graph.compile(&device, Numerics::default()).unwrap();
        assert_eq!(links(&program.plan()), ["gpu vector"]);
        assert_eq!(program.plan().to_wgsl().contains("once for all teams"), is_staged);
        assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
    }
}

#[test]
fn words_larger_than_a_binding_stay_packed() {
    let device = gpu().limits(Limits::WebGpu).binding_limit(1000).open().unwrap();
    for group in [64, 48, 1000] {
        let (graph, inputs) = int4([1, 240, 20, group]);
        let plan = device.plan(&graph, Numerics::default()).unwrap();
        assert!(plan.to_ir().matches("linear_quantised").count() > 1, "{plan}");
        assert_close(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));
    }
}

#[test]
fn every_layout_keeps_its_bound() {
    let deep = function([&[200], &[36, 200]], |[x, w]| x.rms_norm(1e-6).linear(w));
    let attention =
        function([&[2, 1, 24], &[2, 300, 24]], |[q, k]| q.attention(k, k, Attention::new()));
    let delta = function([&[3, 40], &[3], &[40, 40]], |[x, gate, state]| {
        x.delta_rule(x * 0.1, x, gate, gate, state).0
    });
    for graph in [deep, int4([1, 512, 24, 64]).0, attention, delta] {
        assert!(check_every_layout(&graph, Limits::Adapter).len() >= 2);
    }
}
