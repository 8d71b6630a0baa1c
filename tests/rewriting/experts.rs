//! Products with gathered matrices.

use super::{array, parse, run};
use gradloom::DType::{F32, I32, I64};
use gradloom::{Backend, Device, Graph, Limits, Numerics, Target, Tensor, Value, trace, vjp};
use gradloom_passes::rewrite::rewrite;

const WIDTH: usize = 64;
const OUTPUTS: usize = 68;

/// A layer of `[tokens, WIDTH]` vectors, `[experts, WIDTH, OUTPUTS]` weights and `[tokens, 2]` ids.
type Layer = for<'t> fn(Value<'t>, Value<'t>, Value<'t>) -> Value<'t>;

const LAYERS: [(&str, Layer); 5] = [
    ("one expert", |x, w, ids| x.unsqueeze(1).matmul(w.take(0, ids.at(1, 0)))),
    ("two experts", |x, w, ids| x.tracer().einsum("ti,tkio->otk", &[x, w.take(0, ids.cast(I64))])),
    ("summed experts", |x, w, ids| {
        let both = x.tracer().stack(&[x, x.sin()], 1);
        x.tracer().einsum("tki,tkio->to", &[both, w.take(0, ids)])
    }),
    ("transposed, on the left", |x, w, ids| {
        w.flatten(1)
            .take(0, ids.at(1, 1))
            .reshape([x.dim(0), WIDTH, OUTPUTS])
            .transpose(1, 2)
            .matmul(x.unsqueeze(2))
    }),
    ("an inner axis, read twice", |x, w, ids| {
        let chosen = w.transpose(0, 1).take(1, ids.at(1, 0));
        let product = |x| w.tracer().einsum("ti,ito->to", &[x, chosen]);
        product(x) * product(x.cos())
    }),
];

/// The layer's result, and its gradients by the vectors and by the weights.
fn with_gradients(layer: Layer, tokens: usize, experts: usize) -> Graph {
    let graph = trace(|t| {
        let x = t.input("x", F32, [tokens, WIDTH]);
        let w = t.input("w", F32, [experts, WIDTH, OUTPUTS]);
        let y = layer(x, w, t.input("ids", I32, [tokens, 2]));
        let [by_x, by_w] = vjp(y, [x, w], t.input("c", F32, y.shape()));
        [("y", y), ("by_x", by_x), ("by_w", by_w)]
            .into_iter()
            .for_each(|(name, value)| t.output(name, value));
    });
    graph.unwrap()
}

fn inputs(graph: &Graph, ids: std::ops::Range<i32>) -> Vec<Tensor> {
    let input = |((name, _, shape), seed)| match name {
        "ids" => Tensor::integers(shape, ids.clone(), seed).unwrap(),
        _ => Tensor::normal(shape, 0.2, seed).unwrap(),
    };
    graph.inputs().zip(0..).map(input).collect()
}

#[track_caller]
fn assert_close(name: &str, got: &[f32], wanted: &[f32]) {
    let largest = wanted.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    let is_close = |(got, wanted): (&f32, &f32)| (got - wanted).abs() <= 1e-5 * largest;
    assert!(got.len() == wanted.len() && got.iter().zip(wanted).all(is_close), "{name}");
}

#[test]
fn blocks_keep_exact_bits_for_any_ids() {
    for (name, layer) in LAYERS {
        let graph = with_gradients(layer, 250, 5);
        let ir = parse(&graph.to_string());
        // Negative ids and ids out of range, and then one expert for all.
        for ids in [-7..7, 3..4] {
            let inputs = Vec::from_iter(inputs(&graph, ids).iter().map(array));
            let wanted = run(&ir, &inputs);
            let exact = rewrite(&ir, Numerics::Exact);
            assert!(exact.fired.iter().any(|&(rule, _)| rule == "grouped-experts"), "{name}");
            assert!(run(&exact.graph, &inputs) == wanted, "{name}");
            let got = run(&rewrite(&ir, Numerics::default()).graph, &inputs);
            got.iter()
                .zip(&wanted)
                .for_each(|(got, wanted)| assert_close(name, got.view(), wanted.view()));
        }
    }
}

#[test]
fn a_gpu_gives_the_same_for_one_token_few_and_many() {
    let gpus = [Limits::Adapter, Limits::WebGpu].map(|limits| {
        Device::builder()
            .backend(Backend::Gpu)
            .limits(limits)
            .tuning(Default::default())
            .open()
            .unwrap()
    });
    for ((name, layer), gpu) in LAYERS.into_iter().zip(gpus.iter().cycle()) {
        for (tokens, experts) in [(1, 3), (125, 3), (250, 5)] {
            let graph = with_gradients(layer, tokens, experts);
            let inputs = inputs(&graph, -3..if tokens == 1 { 3 } else { 6 });
            let wanted = run(&parse(&graph.to_string()), &Vec::from_iter(inputs.iter().map(array)));
            let program = graph.compile(gpu, Numerics::default()).unwrap();
            let got = program.run(graph.inputs().map(|(name, ..)| name).zip(&inputs)).unwrap();
            for ((_, got), wanted) in got.iter().zip(&wanted) {
                assert_close(name, &got.to_vec().unwrap(), wanted.view());
            }
        }
    }
}

#[test]
fn no_matrix_is_stored_for_each_token() {
    for (tokens, experts) in [(16, 8), (100, 8), (4096, 8)] {
        let graph = trace(|t| {
            let x = t.input("x", F32, [tokens, 1, 1024]);
            let w = t.input("w", F32, [experts, 1024, 1024]);
            let y = x.matmul(w.take(0, t.input("ids", I32, [tokens])));
            let [by_x, by_w] = vjp(y, [x, w], y);
            t.output("by_x", by_x);
            t.output("by_w", by_w);
        });
        let plan = graph.unwrap().plan(Target::Subgroups, Numerics::default()).unwrap();
        let held = 2 * 4 * (tokens * 1024 + experts * 1024 * 1024);
        let most = if tokens > 128 { 3 * held } else { held * 5 / 4 };
        assert!(plan.peak_bytes() <= most, "{tokens} tokens: {} bytes\n{plan}", plan.peak_bytes());
    }
}
