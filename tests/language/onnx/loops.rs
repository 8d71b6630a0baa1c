//! `Loop` and `Scan`, and `If` as a branch of the graph.

use super::model::Attribute::{Graph, Integer, Integers};
use super::model::Model;
use crate::language::support::{counting, floats, graph_gives, numbers, run, tensor, vector};
use crate::training::assert_refused;
use gradloom::DType::{F32, I64};
use gradloom::{Device, Numerics, Tensor, grad, trace};

/// A body whose inputs and outputs have these names.
pub fn body(inputs: &str, nodes: &[&str], outputs: &str) -> Model {
    let model =
        inputs.split_whitespace().fold(Model::new(18), |model, name| model.input(name, F32, ""));
    let model = nodes.iter().fold(model, |model, call| model.node(call, &[]));
    outputs.split_whitespace().fold(model, Model::output)
}

fn with_x() -> Model {
    Model::new(18)
        .input("x", F32, "1")
        .initializer("three", &Tensor::scalar(3i64))
        .initializer("yes", &Tensor::scalar(true))
        .initializer("hundred", &Tensor::scalar(100f32))
}

/// It multiplies by `x` while the product is under a hundred.
fn powers(outputs: &str) -> Model {
    body("i on old", &["new = Mul(old, x)", "more = Less(new, hundred)"], outputs)
}

#[test]
fn a_loop_ends_at_its_trip_count_or_its_condition_and_ignores_one_that_it_was_not_given() {
    let powers = [("body", Graph(&powers("more new")))];
    let model = with_x()
        .input("count", I64, "")
        .node("a = Loop(, yes, x)", &powers)
        .node("b = Loop(three, , x)", &powers)
        .node("c = Loop(three, yes, x)", &powers)
        .node("d = Loop(count, yes, x)", &powers);
    let onnx = ["a", "b", "c", "d"].into_iter().fold(model, Model::output).open().unwrap();
    let count = Tensor::scalar(1i64);
    let graph = onnx.graph([("x", &floats(&[0.0])), ("count", &count)]).unwrap();
    for (x, expected) in [(2.0, [128.0, 16.0, 16.0, 4.0]), (5.0, [125.0, 625.0, 125.0, 25.0])] {
        let expected = expected.map(|value| floats(&[value]));
        graph_gives(&graph, &[&floats(&[x]), &count], &expected.each_ref(), 0.0);
    }
}

#[test]
fn a_loop_stacks_its_scan_outputs_and_fails_if_it_ends_before_they_are_full() {
    let model = with_x().node(
        "y, all, numbers = Loop(three, yes, x)",
        &[("body", Graph(&powers("more new old i")))],
    );
    let onnx = model.output("all").output("numbers").open().unwrap();
    let x = floats(&[4.0]);
    let graph = onnx.graph([("x", &x)]).unwrap();
    graph_gives(
        &graph,
        &[&x],
        &[&tensor(&[4f32, 16.0, 64.0], &[3, 1]), &vector(&[0i64, 1, 2])],
        0.0,
    );
    let function = onnx.function(&Device::reference(), Numerics::Exact);
    assert_refused(function.run([("x", &floats(&[5.0]))]), "ends before its trip count");
}

#[test]
fn a_branch_within_a_loop_follows_each_step_and_has_a_gradient() {
    let [square, grow] =
        ["Mul(old, old)", "Add(old, x)"].map(|op| body("", &[&format!("own = {op}")], "own"));
    let step = body("i on old", &["is_small = Less(old, hundred)"], "on new").node(
        "new = If(is_small)",
        &[("then_branch", Graph(&square)), ("else_branch", Graph(&grow))],
    );
    let onnx = with_x()
        .node("y = Loop(three, yes, x)", &[("body", Graph(&step))])
        .output("y")
        .open()
        .unwrap();
    let graph = trace(|t| {
        let x = t.input("x", F32, [1]);
        let y = onnx.call(t, [("x", x)]).get("y");
        t.output("both", t.concat(&[y, grad(y, x)], 0));
    });
    // The steps make x^4 + x.
    let both = run(&graph.unwrap(), &Device::reference(), Numerics::Exact, &[&floats(&[4.0])]);
    assert_eq!(numbers(&both[0]), [260.0, 257.0]);
}

#[test]
fn a_branch_on_data_is_part_of_the_graph_if_both_sides_give_the_same_shapes() {
    let fork = |otherwise: &str| {
        let [square, other] =
            ["Mul(x, x)", otherwise].map(|op| body("", &[&format!("own = {op}")], "own"));
        let branches = [("then_branch", Graph(&square)), ("else_branch", Graph(&other))];
        with_x().node("is_small = Less(x, hundred)", &[]).node("y = If(is_small)", &branches)
    };
    let onnx = fork("Neg(x)").output("y").open().unwrap();
    let graph = trace(|t| {
        let x = t.input("x", F32, [1]);
        let y = onnx.call(t, [("x", x)]).get("y");
        t.output("both", t.concat(&[y, grad(y, x)], 0));
    });
    let graph = graph.unwrap();
    for (x, expected) in [(3.0, [9.0, 6.0]), (200.0, [-200.0, -1.0])] {
        graph_gives(&graph, &[&floats(&[x])], &[&floats(&expected)], 0.0);
    }

    let first_output = |model: Model| {
        let function = model.open().unwrap().function(&Device::reference(), Numerics::Exact);
        numbers(function.run([("x", &floats(&[3.0]))]).unwrap().iter().next().unwrap().1)
    };
    // A later segment gets its result, and a shape may depend on that.
    let counting = fork("Neg(x)")
        .node("limit = Squeeze(y)", &[])
        .node("step = Squeeze(x)", &[])
        .node("range = Range(step, limit, step)", &[])
        .node("z = Add(range, y)", &[]);
    assert_eq!(first_output(counting.output("z")), [12.0, 15.0]);
    // The other branch has another shape, or is wrong for these.
    for otherwise in ["Squeeze(x)", "MatMul(x, hundred)"] {
        let model = fork(otherwise).output("y");
        let refusal = model.open().unwrap().graph([("x", &floats(&[3.0]))]);
        assert_refused(refusal, "determine a branch");
        assert_eq!(first_output(model), [9.0]);
    }
}

#[test]
fn a_scan_takes_any_axis_in_either_direction() {
    let step = body("sum a b", &["product = Mul(a, b)", "next = Add(sum, product)"], "next next a");
    let attributes = [
        ("body", Graph(&step)),
        ("num_scan_inputs", Integer(2)),
        ("scan_input_axes", Integers(&[1, -1])),
        ("scan_input_directions", Integers(&[0, 1])),
        ("scan_output_axes", Integers(&[0, -1])),
        ("scan_output_directions", Integers(&[0, 1])),
    ];
    let x = counting(&[2, 3]);
    let model = Model::new(18).input_like("x", &x).initializer("zeros", &floats(&[0.0; 2]));
    let model = model.node("last, sums, flipped = Scan(zeros, x, x)", &attributes);
    let onnx = model.output("last").output("sums").output("flipped").open().unwrap();
    let sums = tensor(&[0f32, 15.0, 1.0, 31.0, 1.0, 46.0], &[3, 2]);
    let flipped = tensor(&[2f32, 1.0, 0.0, 5.0, 4.0, 3.0], &[2, 3]);
    graph_gives(
        &onnx.graph([("x", &x)]).unwrap(),
        &[&x],
        &[&floats(&[1.0, 46.0]), &sums, &flipped],
        0.0,
    );
}

#[test]
fn a_loop_that_is_wrong_or_not_supported_is_refused_with_its_cause() {
    let growing =
        body("i on old", &[], "on new").node("new = Concat(old, x)", &[("axis", Integer(0))]);
    for (call, step, cause) in [
        ("y = Loop(, , x)", powers("more new"), "it never ends"),
        ("y = Loop(hundred, , x)", powers("more new"), "the trip count must be a single i64"),
        ("y = Loop(three, , x, x)", powers("more new"), "its body has 3 inputs, not 4"),
        ("y = Loop(three, , x)", powers("more"), "its body has 1 outputs, and needs 2"),
        ("y, z = Loop(three, , x)", powers("more new"), "it has 1 outputs, not 2"),
        ("z, y = Loop(, yes, x)", powers("more new old"), "only with a trip count"),
        ("y = Loop(three, , x)", growing, "the state changes from"),
        (
            "y = Loop(three, , x)",
            body("i on old", &["at = NonZero(old)"], "on old"),
            "within a loop",
        ),
    ] {
        let model = with_x().node(call, &[("body", Graph(&step))]).output("y");
        let inputs = [("x", &floats(&[2.0]))];
        assert_refused(model.open().and_then(|onnx| onnx.graph(inputs)), cause);
    }
    assert_refused(with_x().node("y = Loop(three, , x)", &[]).output("y").open(), "with no body");
}
