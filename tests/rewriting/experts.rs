//! Products with gathered matrices.

use super::{array, parse, run};
use gradloom::DType::{BF16, F16, F32, I32, I64};
use gradloom::{Backend, Device, Graph, Limits, Numerics, Target, Tensor, Value, trace, vjp};
use gradloom_passes::cut::cut;
use gradloom_passes::rewrite::rewrite;

const WIDTH: usize = 64;
const OUTPUTS: usize = 68;

/// A layer of `[tokens, WIDTH]` vectors, `[experts, WIDTH, OUTPUTS]` weights and `[tokens, 2]` ids.
type Layer = for<'t> fn(Value<'t>, Value<'t>, Value<'t>) -> Value<'t>;

const LAYERS: [(&str, Layer); 6] = [
    ("one expert", |x, w, ids| x.unsqueeze(1).matmul(w.take(0, ids.at(1, 0)))),
    ("two experts", |x, w, ids| x.tracer().einsum("ti,tkio->otk", &[x, w.take(0, ids.cast(I64))])),
    ("summed experts", |x, w, ids| {
        let both = x.tracer().stack(&[x, x.sin()], 1);
        x.tracer().einsum("tki,tkio->to", &[both, w.take(0, ids)])
    }),
    ("halves", |x, w, ids| {
        x.tracer().einsum("ti,tkio->tko", &[x, w.cast(F16).take(0, ids).cast(F32)])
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

#[test]
fn stacks_of_any_dtype_and_size_are_read_in_place() {
    // The gates and features of one layer of Qwen3-30B-A3B, and four times as many.
    let (inputs, outputs) = (2048, 1536);
    for (dtype, experts) in [(BF16, 128), (F32, 128), (F16, 512)] {
        for tokens in [1, 16, 512] {
            let graph = trace(|t| {
                let x = t.input("x", F32, [tokens, inputs]);
                let w = t.input("w", dtype, [experts, outputs, inputs]);
                let chosen = w.take(0, t.input("ids", I32, [tokens, 8])).cast(F32);
                t.output("y", t.einsum("ti,tcoi->tco", &[x, chosen]));
            });
            let plan = graph.unwrap().plan(Target::Matrix16, Numerics::default()).unwrap();
            let stack = experts * outputs * inputs * if dtype == F32 { 4 } else { 2 };
            let vectors = 4 * tokens * 8 * (inputs + outputs);
            let (peak, most) = (plan.peak_bytes(), stack + 8 * vectors);
            assert!(peak <= most, "{experts} of {dtype}, {tokens} tokens: {peak} bytes\n{plan}");
        }
    }
}

#[test]
fn a_stack_in_pages_keeps_exact_bits_for_any_ids() {
    // Pages of four experts, and one of the two that are left.
    let (experts, limit) = (10, 4 * WIDTH * OUTPUTS * 4);
    for (name, layer) in LAYERS {
        let graph = trace(|t| {
            let x = t.input("x", F32, [30, WIDTH]);
            let w = t.input("w", F32, [experts, WIDTH, OUTPUTS]);
            t.output("y", layer(x, w, t.input("ids", I32, [30, 2])));
        });
        let graph = graph.unwrap();
        let ir = parse(&graph.to_string());
        let inputs = Vec::from_iter(inputs(&graph, -12..12).iter().map(array));
        let wanted = run(&ir, &inputs);
        let in_pages = |numerics| run(&cut(&ir, numerics, limit, 8).unwrap(), &inputs);
        assert!(in_pages(Numerics::Exact) == wanted, "{name}");
        assert_close(name, in_pages(Numerics::default())[0].view(), wanted[0].view());
    }
}
