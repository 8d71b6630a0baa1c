//! Sequences, optionals, a model's own functions, and random operators.

use super::loops::body;
use super::model::Attribute::{Float, Graph, Integer, Reference};
use super::model::{Model, header};
use crate::language::support::{DEVICES, counting, floats, numbers, vector};
use crate::training::assert_refused;
use gradloom::DType::{F32, I8, I64};
use gradloom::{Backend, Device, Numerics, Result, Tensor};

fn with_x() -> Model {
    Model::new(18).input("x", F32, "n").initializer("one", &Tensor::scalar(1i64))
}

fn nodes(model: Model, calls: &[&str]) -> Model {
    calls.iter().fold(model, |model, call| model.node(call, &[]))
}

/// The output `y` for an input `x`.
fn y(model: Model, device: &Device, x: &Tensor) -> Result<Vec<f64>> {
    let function = model.output("y").open()?.function(device, Numerics::default());
    Ok(numbers(function.run([("x", x)])?.get("y")?.download()?))
}

fn joined(model: Model, sequence: &str) -> Model {
    model.node(&format!("y = ConcatFromSequence({sequence})"), &[("axis", Integer(0))])
}

#[test]
fn sequences_are_split_edited_and_mapped_and_outlast_a_wait_for_data() {
    let calls = [
        "two = Add(one, one)",
        "parts = SplitToSequence(x, two)",
        "none = Optional()",
        "places = NonZero(x)",
        "count = Size(places)",
        "chosen = SequenceAt(parts, count)",
        "fewer = SequenceErase(parts)",
        "more = SequenceInsert(fewer, chosen, one)",
        "some = Optional(more)",
        "same = OptionalGetElement(some)",
        "has = OptionalHasElement(none)",
        "zero = CastLike(has, x)",
    ];
    let doubled = body("a b", &["c = Sum(a, a, b)"], "c");
    let model =
        nodes(with_x(), &calls).node("all = SequenceMap(same, zero)", &[("body", Graph(&doubled))]);
    for device in &*DEVICES {
        let result = y(joined(model.clone(), "all"), device, &floats(&[1.0, 0.0, 0.0, 0.0, 5.0]));
        assert_eq!(result.unwrap(), [2.0, 0.0, 10.0, 0.0, 0.0]);
    }
}

#[test]
fn a_loop_that_uses_a_sequence_is_unrolled() {
    let calls =
        ["row = SequenceAt(rows, i)", "sum = Add(old, row)", "longer = SequenceInsert(list, sum)"];
    let step = body("i on old list", &calls, "on sum longer");
    let calls =
        ["rows = SplitToSequence(x)", "count = SequenceLength(rows)", "empty = SequenceEmpty()"];
    let model = nodes(with_x().initializer("start", &floats(&[10.0])), &calls)
        .node("last, sums = Loop(count, , start, empty)", &[("body", Graph(&step))]);
    let result = y(joined(model, "sums"), &DEVICES[1], &counting(&[4]));
    assert_eq!(result.unwrap(), [10.0, 11.0, 13.0, 16.0]);
}

#[test]
fn mistakes_with_sequences_are_named() {
    let endless = body("i on list", &[], "on list");
    let list = || with_x().node("list = SequenceConstruct(x)", &[]);
    let cases = [
        (list().node("y = SequenceAt(list, one)", &[]), "a sequence of 1 has no position 1"),
        (list().node("y = Relu(list)", &[]), "\"list\" is a sequence"),
        (list().node("y = Identity(list)", &[]), "\"y\" is a sequence"),
        (with_x().node("y = SequenceLength(x)", &[]), "is not a sequence"),
        (nodes(with_x(), &["none = Optional()", "y = OptionalGetElement(none)"]), "is empty"),
        (
            (list().initializer("many", &Tensor::scalar(i64::MAX)))
                .node("y = Loop(many, , list)", &[("body", Graph(&endless))]),
            "it unrolls to more than the limit",
        ),
    ];
    for (model, cause) in cases {
        assert_refused(y(model, &DEVICES[0], &counting(&[2])), cause);
    }
}

#[test]
fn a_loop_that_never_ends_meets_its_limit() {
    let step = body("i on old", &["new = Neg(old)"], "on new");
    let model = (with_x().initializer("yes", &Tensor::scalar(true)))
        .node("y = Loop(, yes, x)", &[("body", Graph(&step))]);
    let cause = "has not ended within the limit on its steps: found 1048576";
    // A software GPU would take a minute over so many steps.
    let cpu = Device::builder().backend(Backend::Cpu).open().unwrap();
    assert_refused(y(model, &cpu, &counting(&[2])), cause);
}

#[test]
fn functions_are_expanded_with_their_attributes() {
    let leaky = Model::new(18).node("b = LeakyRelu(a)", &[("alpha", Reference("slope"))]);
    let twice = Model::new(18)
        .node("b = own.Leaky(a)", &[("slope", Reference("first"))])
        .node("c = own.Leaky(b)", &[("slope", Float(0.5))])
        .node("d = Clip(c, low)", &[]);
    let model = with_x()
        .function("d = Twice(a, low)", &twice)
        .function("b = Leaky(a)", &leaky)
        .node("b = own.Twice(x)", &[("first", Float(4.0))])
        .node("y = own.Twice(b)", &[("first", Float(6.0))]);
    assert_eq!(y(model, &DEVICES[0], &floats(&[-1.0, 3.0])).unwrap(), [-6.0, 3.0]);
}

#[test]
fn functions_that_recurse_or_double_at_each_level_meet_a_limit() {
    let calls = |inner: &str| {
        nodes(Model::new(18), &[&format!("b = own.{inner}(a)"), &format!("c = own.{inner}(b)")])
    };
    let called = || with_x().node("y = own.F0(x)", &[]).output("y");
    assert_refused(called().function("c = F0(a)", &calls("F0")).open(), "call themselves");
    let level = |model: Model, at: usize| {
        model.function(&format!("c = F{at}(a)"), &calls(&format!("F{}", at + 1)))
    };
    assert_refused((0..40).fold(called(), level).open(), "expand to more than the limit");
}

#[test]
fn random_operators_follow_the_seed_and_their_distributions() {
    let model = with_x()
        .node("a = RandomNormalLike(x)", &[("mean", Float(3.0)), ("scale", Float(2.0))])
        .node("b = RandomUniformLike(x)", &[("low", Float(-1.0)), ("seed", Float(7.0))])
        .node("c = Bernoulli(x)", &[])
        .node("d = Bernoulli(x)", &[]);
    let model = ["a", "b", "c", "d"].into_iter().fold(model, Model::output).open().unwrap();
    let x = Tensor::full(F32, [10_000], 0.25).unwrap();
    let function = model.function(&DEVICES[1], Numerics::default());
    let draw =
        || Vec::from_iter(function.run([("x", &x)]).unwrap().iter().map(|own| numbers(own.1)));
    let first = draw();
    for (all, (mean, variance)) in first.iter().zip([(3.0, 4.0), (0.0, 1.0 / 3.0), (0.25, 0.1875)])
    {
        let average = |f: &dyn Fn(f64) -> f64| all.iter().map(|&x| f(x)).sum::<f64>() / 1e4;
        assert!((average(&|x| x) - mean).abs() < 0.04 * f64::sqrt(variance));
        assert!((average(&|x| (x - mean).powi(2)) / variance - 1.0).abs() < 0.06);
    }
    assert!(first[2] != first[3] && first == draw());
    model.set_seed(1).unwrap();
    assert!(first.iter().zip(draw()).all(|(old, new)| *old != new));

    let step = body("i on old", &["new = RandomNormalLike(old)"], "on new");
    let looped = with_x().node("y = Loop(one, , x)", &[("body", Graph(&step))]);
    assert_refused(y(looped, &DEVICES[0], &x), "not supported within a loop");
}

#[test]
fn only_dequantising_reads_four_bits() {
    // The later of two values of a field counts, and 22 is int4.
    let zero = header("zero", I8, &[]).integer(2, 22).bytes(9, [3]);
    let model = with_x().initializer("step", &Tensor::scalar(1f32)).stored(zero);
    let model = model.node("y = QuantizeLinear(x, step, zero)", &[]).output("y");
    assert_refused(model.open(), "\"zero\" has four bits");
}

#[test]
fn a_row_past_the_end_of_a_cache_fails_the_run() {
    let model = Model::new(24)
        .input("x", I64, "1")
        .initializer("cache", &counting(&[1, 2, 1]))
        .node("y = TensorScatter(cache, cache, x)", &[]);
    assert_refused(y(model, &DEVICES[1], &vector(&[1i64])), "outside the cache's 2");
}
