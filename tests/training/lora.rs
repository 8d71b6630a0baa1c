//! Values in the place of parameters, and adapters on networks that are no `Model`.

use super::{assert_refused, device, values};
use gradloom::DType::{F16, F32, U8};
use gradloom::adapters::{Adapter, Lora, SavedAdapter};
use gradloom::nn::{Linear, MultiHeadAttention, Weights};
use gradloom::optim::Optimiser;
use gradloom::{Attention, Backend, Graph, Numerics, Parameter, Result, Tensor};
use gradloom::{Tracer, Value, grad, trace};

fn run(graph: &Graph) -> Result<Vec<f32>> {
    let outputs = graph.compile(&device(Backend::Cpu), Numerics::default())?.run([])?;
    outputs.get("y")?.cast(F32)?.to_vec()
}

fn normal<'t>(t: &'t Tracer, shape: &[usize]) -> Value<'t> {
    t.constant(&Tensor::normal(shape, 1.0, 0).unwrap())
}

fn randomise(adapter: &Adapter) -> Result<()> {
    let mut all = adapter.weights().all().into_iter().zip(1..);
    all.try_for_each(|(own, seed)| own.set(Tensor::normal(own.shape(), 0.3, seed)?))
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// Asserts that an adapter on a graph with no inputs matters, that it is saved, and that it means
/// what merging it does. Gives the graph with it.
fn assert_adapts(graph: &Graph, tolerance: f32) -> Result<Graph> {
    let before = run(graph)?;
    let (first, folder) =
        (Adapter::new(graph, &Lora::new(2).alpha(3.0))?, tempfile::tempdir().unwrap());
    randomise(&first)?;
    first.save(&folder)?;
    let adapter = Adapter::load(graph, &SavedAdapter::open(&folder)?)?;
    let adapted = trace(|t| t.output("y", adapter.apply(t, || t.call(graph, []).get("y"))))?;
    let got = run(&adapted)?;
    assert!(distance(&got, &before) > 0.01);
    first.merge(&device(Backend::Cpu))?;
    assert!(distance(&got, &run(graph)?) < tolerance);
    assert_refused(first.save(&folder), "was merged");
    Ok(adapted)
}

#[test]
fn a_substitute_holds_in_its_scope_and_passes_gradients_on() -> Result<()> {
    let w = Parameter::new("w", Tensor::scalar(2f32));
    let square = trace(|t| t.output("y", t.parameter(&w) * &w))?;
    let graph = trace(|t| {
        let source = t.full(F32, [], 3.0);
        let y = || t.call(&square, []).get("y");
        let (outer, inner) = t.substituting([(&w, source * &w)], || {
            (y(), t.substituting([(&w, t.parameter(&w) + 1.0)], y))
        });
        t.output("y", t.stack(&[outer, inner, y(), grad(outer, source), grad(outer, &w)], 0));
    })?;
    assert_eq!(run(&graph)?, [36.0, 49.0, 4.0, 24.0, 36.0]);
    assert_eq!(values(&w), [2.0]);
    Ok(())
}

#[test]
fn a_substitute_must_fit_and_no_step_is_taken_inside() -> Result<()> {
    let weights = Weights::seeded(0);
    let layer = Linear::new(&weights, 3, 2)?;
    let (w, optimiser) = (layer.weight(), Optimiser::sgd(0.1).build(&weights)?);
    assert_refused(trace(|t| t.substituting([(w, normal(t, &[3, 2]))], || ())), "is f32[2, 3]");
    assert_refused(trace(|t| t.substituting([(w, normal(t, &[2, 3])); 2], || ())), "twice");
    let inside = trace(|t| {
        let loss = || layer.forward(normal(t, &[3])).sum(..);
        t.substituting([(w, normal(t, &[2, 3]))], || optimiser.minimise(loss()));
    });
    assert_refused(inside, "`substituting`");
    Ok(())
}

#[test]
fn products_in_any_spelling_read_the_factors() -> Result<()> {
    let weights = Weights::seeded(0);
    let attention = MultiHeadAttention::new(&weights.at("attention"), 6, 2)?;
    let w = Parameter::new("w", Tensor::normal([6, 7], 0.3, 0)?);
    let graph = trace(|t| {
        let x = attention.across(normal(t, &[1, 3, 6]), normal(t, &[1, 4, 6]), Attention::new());
        let wide = t.einsum("io,bli->obl", &[t.parameter(&w), x]).tanh();
        t.output("y", t.parameter(&w).matmul(wide.flatten(1)));
    })?;
    let text = assert_adapts(&graph, 1e-5)?.to_string();
    let is_whole =
        |line: &&str| ["[6, 7]", "[18, 6]", "[6, 6]"].iter().any(|own| line.contains(own));
    assert_eq!(text.lines().filter(is_whole).find(|line| line.contains("= dot ")), None);
    Ok(())
}

#[test]
fn other_ops_read_the_sum_and_halves_stay_halves() -> Result<()> {
    for (dtype, tolerance) in [(F32, 1e-5), (F16, 1e-2)] {
        let w = Parameter::new("w", Tensor::normal([3, 4], 0.3, 0)?.cast(dtype)?);
        let y = |t: &Tracer| {
            t.output("y", normal(t, &[2, 4]).cast(dtype).linear(&w) + t.parameter(&w).sum(1))
        };
        assert_adapts(&trace(y)?, tolerance)?;
    }
    Ok(())
}

#[test]
fn a_graph_of_packed_weights_gets_the_same_change() -> Result<()> {
    let words = Parameter::new("layer.words", Tensor::integers([1, 3], 0..i32::MAX, 0)?);
    let graph = trace(|t| {
        let (scales, zeros) = (t.full(F32, [1, 3], 0.1), t.full(U8, [1, 3], 8));
        t.output("y", normal(t, &[2, 8]).linear_int4(&words, scales, zeros, 8));
    })?;
    let adapter = Adapter::new(&graph, &Lora::new(2).alpha(6.0))?;
    randomise(&adapter)?;
    let factors = adapter.weights().all();
    let got = run(&trace(|t| t.output("y", adapter.apply(t, || t.call(&graph, []).get("y"))))?)?;
    let wanted = trace(|t| {
        let change = normal(t, &[2, 8]).linear(&factors[0]).linear(&factors[1]);
        t.output("y", t.call(&graph, []).get("y") + 3.0 * change);
    })?;
    assert!(distance(&got, &run(&wanted)?) < 1e-5);
    Ok(())
}

#[test]
fn dropout_acts_in_training_and_only_on_the_change() -> Result<()> {
    let layer = Linear::new(&Weights::seeded(0), 16, 4)?;
    let graph = trace(|t| t.output("y", layer.forward(normal(t, &[3, 16]))))?;
    let adapter = Adapter::new(&graph, &Lora::new(2).dropout(0.5))?;
    let y = |t: &Tracer| t.output("y", adapter.apply(t, || layer.forward(normal(t, &[3, 16]))));
    let (training, using) = (trace(|t| t.training(adapter.weights(), || y(t)))?, trace(y)?);
    assert_eq!(run(&training)?, run(&graph)?);
    randomise(&adapter)?;
    assert_ne!(run(&training)?, run(&training)?);
    assert_eq!(run(&using)?, run(&using)?);
    Ok(())
}

#[test]
fn an_adapter_holds_in_loops_and_under_vmap() -> Result<()> {
    let layer = Linear::new(&Weights::seeded(0), 4, 4)?;
    let y = |t: &Tracer| {
        let step = |state, x| (layer.forward(state + x).tanh(), ());
        let (last, ()) = t.scan(normal(t, &[2, 4]), normal(t, &[40, 2, 4]), step);
        t.output("y", t.vmap(last, |x| layer.forward(x)));
    };
    let first = trace(|t| t.output("y", layer.forward(normal(t, &[4]))))?;
    let adapter = Adapter::new(&first, &Lora::new(2))?;
    randomise(&adapter)?;
    let got = run(&trace(|t| adapter.apply(t, || y(t)))?)?;
    adapter.merge(&device(Backend::Cpu))?;
    assert!(distance(&got, &run(&trace(y)?)?) < 1e-5);
    Ok(())
}

#[cfg(feature = "onnx")]
#[test]
fn an_imported_model_takes_an_adapter() -> Result<()> {
    let onnx = gradloom::import::Onnx::open(super::fixture("dynamo").with_extension("onnx"))?;
    let x = &gradloom::files::read_tensors(super::fixture("onnx"))?["dynamo/x"];
    let graph = trace(|t| t.output("y", onnx.call(t, [("x", t.constant(x))]).get("y")))?;
    assert_adapts(&graph, 1e-5).map(drop)
}
