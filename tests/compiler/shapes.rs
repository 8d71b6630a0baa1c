//! The shapes of a `Function`, which share their shaders.

use super::{cpu, gpu, gpus, unsliced};
use gradloom::DType::{F32, I32};
use gradloom::models::{Model, Tokens};
use gradloom::optim::Optimiser;
use gradloom::{
    Attention, Device, Function, Graph, Limits, Numerics, Target, Tensor, Tracer, Value, grad,
    trace,
};
use serde_json::json;
use std::collections::HashSet;

/// MiniLM with two of its six layers. They are all alike, so the others would add no shader.
fn minilm() -> Model {
    let config = json!({
        "model_type": "bert", "hidden_size": 384, "num_attention_heads": 12,
        "intermediate_size": 1536, "num_hidden_layers": 2, "vocab_size": 1000,
    });
    Model::seeded(&config.to_string(), 0).unwrap()
}

/// How many shaders each of `lengths` adds, if one function meets them in turn on an H100.
fn new_shaders(lengths: &[usize], body: impl Fn(&Tracer, usize)) -> Vec<usize> {
    let graphs = lengths.iter().map(|&length| trace(|t| body(t, length)).unwrap());
    let mut known = HashSet::new();
    let plans = Graph::plan_in_turn(graphs, Target::Matrix16, Numerics::default());
    let count_new = |wgsl: String| {
        // Each shader starts with a comment that tells of its shape, and whose second line is empty.
        let shaders = wgsl.split("\n//\n").skip(1);
        let code =
            |shader: &str| String::from_iter(shader.lines().filter(|line| !line.starts_with("//")));
        shaders.filter(|shader| known.insert(code(shader))).count()
    };
    plans.map(|plan| plan.unwrap().to_wgsl()).map(count_new).collect()
}

fn encode(model: &Model) -> impl Fn(&Tracer, usize) {
    |t, length| t.output("y", model.hidden(Tokens::new(t.input("ids", I32, [1, length]))))
}

#[test]
fn an_encoder_at_every_length_needs_at_most_a_hundred_shaders() {
    let counts = new_shaders(&Vec::from_iter(1..=512), encode(&minilm()));
    let total: usize = counts.iter().sum();
    assert!((10..=100).contains(&total), "{total} shaders: {counts:?}");
}

#[test]
fn it_needs_no_more_if_the_lengths_come_in_another_order() {
    // 197 is odd, so its multiples go through all the remainders. It starts at the longest.
    let lengths = Vec::from_iter((0..128).map(|turn| 512 - turn * 197 % 512));
    let counts = new_shaders(&lengths, encode(&minilm()));
    assert!(counts.iter().sum::<usize>() <= 100, "{counts:?}");
}

#[test]
fn a_training_step_compiles_little_after_the_first_lengths_of_a_size_class() {
    let model = minilm();
    let optimiser = Optimiser::adamw(1e-4).build(model.weights()).unwrap();
    let counts = new_shaders(&[20, 70, 71, 75, 77, 83, 90, 101, 109, 118, 127], |t, length| {
        let hidden = model.hidden(Tokens::new(t.input("ids", I32, [4, length])));
        optimiser.minimise((hidden * hidden).mean(..));
    });
    let later: usize = counts[3..].iter().sum();
    assert!(later < counts[1], "{counts:?}");
}

#[test]
#[cfg(feature = "suite")]
fn all_lengths_together_take_little_more_of_the_gpu_than_the_longest() {
    // Its activations outweigh its weights, so that a buffer for each length would show.
    let config = json!({
        "model_type": "bert", "hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 256,
        "num_hidden_layers": 1, "vocab_size": 16, "max_position_embeddings": 32,
    });
    let open = || gpu().limits(Limits::WebGpu).open();
    let lengths =
        gradloom::suite::Lengths::measure(&config.to_string(), open, Numerics::default()).unwrap();
    assert!(lengths.shaders < 2 * 32, "{} shaders", lengths.shaders);
    // Metal does not tell what it has allocated.
    if let Some((peak, alone)) = lengths.peak.gpu.zip(lengths.alone.gpu) {
        assert!(2 * peak <= 3 * alone, "{peak} bytes for all lengths, and {alone} for the longest");
    }
}

/// A layer of attention over `[batch, length, 16]` and a product after it.
fn layer<'t>(x: Value<'t>, weights: &Tensor, options: Attention<'t>) -> Value<'t> {
    let heads = x.reshape([x.dim(0), x.dim(1), 2, 8]).transpose(1, 2);
    let attended = heads.attention(heads * 0.5, heads, options).transpose(1, 2);
    (attended.reshape(x.shape()) + x).layer_norm(1e-5).matmul(weights).gelu()
}

/// The layer's mean square, with its gradient.
fn learning<'w>(device: &Device, weights: &'w Tensor, is_causal: bool) -> Function<'w> {
    Function::new(device, Numerics::default(), move |t, inputs| {
        let x = inputs.get("x");
        let is_seen = x.slice(2, 0..1).greater(-1.0).reshape([x.dim(0), 1, 1, x.dim(1)]);
        let is_seen = is_seen | t.arange(x.dim(1)).equal(0);
        let options =
            if is_causal { Attention::new().causal() } else { Attention::new().mask(is_seen) };
        let y = layer(x, weights, options);
        t.output("y", y);
        t.output("gradient", grad((y * y).mean(..), x));
    })
}

#[test]
fn ragged_lengths_keep_their_bounds_on_shared_shaders() {
    let weights = Tensor::normal([16, 40], 0.2, 0).unwrap();
    for (device, is_causal) in gpus().iter().zip([false, true]) {
        let function = learning(device, &weights, is_causal);
        for length in [1, 3, 7, 70, 67, 128] {
            let x = Tensor::normal([2, length, 16], 1.0, length as u64).unwrap();
            function.run([("x", &x)]).unwrap();
            let check = function.program([("x", &x)]).unwrap().check([("x", &x)]).unwrap();
            assert!(check.passed(), "at a length of {length}\n{check}");
        }
    }
}

/// Holds each kernel of `body` to its bound, on an `x` of each number of `rows` by 12.
fn assert_bounded(device: &Device, rows: &[usize], body: fn(Value<'_>) -> Value<'_>) {
    let function = Function::new(device, Numerics::default(), |t, inputs| {
        t.output("y", body(inputs.get("x")));
    });
    for &rows in [1].iter().chain(rows) {
        let x = Tensor::normal([rows, 12], 1.0, rows as u64).unwrap();
        function.run([("x", &x)]).unwrap();
        let check = function.program([("x", &x)]).unwrap().check([("x", &x)]).unwrap();
        assert!(check.passed(), "for {rows} rows\n{check}");
    }
}

#[test]
fn a_product_sums_a_depth_that_varies() {
    // Each pair of depths has the two ends of a size class, and so the fewest and the most steps.
    let depths = [193, 256, 4097, 6144];
    for builder in [gpu(), unsliced(), unsliced().limits(Limits::WebGpu)] {
        assert_bounded(&builder.open().unwrap(), &depths, |x| {
            let wide = x.tracer().concat(&[x, x.sin()], 1);
            wide.transpose(0, 1).matmul(wide)
        });
    }
}

#[test]
fn one_query_attends_to_a_context_that_grows() {
    assert_bounded(&gpu().open().unwrap(), &[5, 6, 1025, 1290, 1536], |x| {
        let query = x.slice(0, 0..1) * 0.5;
        let keys = x.tracer().concat(&[x, query], 0);
        query.attention(keys, keys, Attention::new())
    });
}

#[test]
fn a_table_gets_the_gradient_of_any_number_of_lookups() {
    assert_bounded(&gpu().open().unwrap(), &[20, 31, 130, 192, 513, 700], |x| {
        let ids = (x.slice(1, 0..1).squeeze(1).abs() * 9.0).cast(I32) % 30;
        let table = x.slice(0, 0..1) + x.tracer().arange(30).cast(F32).unsqueeze(1);
        grad((table.take(0, ids) * x).sum(..), table)
    });
}

fn normalising(device: &Device) -> Function<'static> {
    Function::new(device, Numerics::default(), |t, inputs| {
        let x = inputs.get("x");
        t.output("y", (x - x.mean(0)).softmax(-1));
    })
}

/// The result for so many rows, and how many shaders were compiled for it.
fn run(function: &Function<'_>, device: &Device, rows: usize) -> (Vec<f32>, u64) {
    let before = device.counters().compilations;
    let outputs = function.run([("x", &Tensor::normal([rows, 64], 1.0, 0).unwrap())]).unwrap();
    (outputs.get("y").unwrap().to_vec().unwrap(), device.counters().compilations - before)
}

#[test]
fn a_new_length_compiles_nothing_and_one_that_comes_back_keeps_its_bits() {
    let [device, host] = [gpu(), cpu()].map(|builder| builder.open().unwrap());
    let [function, expected] = [&device, &host].map(normalising);
    let first = [5, 33, 34].map(|rows| run(&function, &device, rows).0);
    for rows in 35..64 {
        let (got, compiled) = run(&function, &device, rows);
        let is_close = |(got, expected): (&f32, f32)| (got - expected).abs() < 1e-6;
        assert!(got.iter().zip(run(&expected, &host, rows).0).all(is_close), "for {rows} rows");
        assert_eq!(compiled, 0, "for {rows} rows");
    }
    // Their plans have been dropped, and their templates widened, since.
    assert!([5, 33, 34].map(|rows| run(&function, &device, rows).0) == first);
}

#[test]
fn the_constants_of_a_length_that_has_passed_leave_the_gpu() {
    let device = gpu().open().unwrap();
    let function = Function::new(&device, Numerics::default(), |t, inputs| {
        let x = inputs.get("x");
        t.output("y", x + &Tensor::normal(x.shape(), 1.0, 1).unwrap());
    });
    let uploads = |rows: usize| {
        let before = device.counters().uploads;
        let y = run(&function, &device, rows).0;
        (y, device.counters().uploads - before)
    };
    let [_, (first, _), ..] = [33, 34, 35].map(uploads);
    // While it is loaded, only the input goes up.
    assert_eq!(uploads(35).1, 1);
    (36..50).for_each(|rows| drop(uploads(rows)));
    assert!(uploads(34) == (first, 2));
}

#[test]
fn the_first_shape_and_one_compiled_ahead_get_the_shaders_of_a_plain_program() {
    let device = gpu().open().unwrap();
    let function = normalising(&device);
    let wgsl = |rows: usize| {
        let x = Tensor::full(F32, [rows, 64], 0.0).unwrap();
        function.program([("x", &x)]).unwrap().plan().to_wgsl()
    };
    let plain = |rows: usize| {
        let graph = super::function([&[rows, 64]], |[x]| (x - x.mean(0)).softmax(-1));
        device.plan(&graph, Numerics::default()).unwrap().to_wgsl()
    };
    [50, 51].into_iter().for_each(|rows| drop(run(&function, &device, rows)));
    assert_eq!([50, 51, 52].map(|rows| wgsl(rows) == plain(rows)), [true, false, true]);
}

#[test]
fn a_shape_is_traced_once_although_its_plan_is_dropped() {
    let traces = std::sync::atomic::AtomicUsize::new(0);
    let device = cpu().open().unwrap();
    let function = Function::new(&device, Numerics::default(), |t, inputs| {
        let number = traces.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        t.output("y", inputs.get("x") * 0.0 + number as f64);
    });
    for rows in (2..30).chain(2..30) {
        assert_eq!(run(&function, &device, rows).0[0], (rows - 2) as f32);
    }
}
