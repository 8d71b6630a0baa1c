//! From a model and its inputs to a graph.

use super::model::Attribute::{self, Float, Integer, Integers, Text};
use super::model::Model;
use crate::language::support::{
    assert_snapshot, counting, floats, gives_about, graph_gives, tensor, vector,
};
use gradloom::DType::{F16, F32, I64};
use gradloom::import::Dim;
use gradloom::{Graph, Tensor, grad, trace};

fn input_names(graph: &Graph) -> Vec<&str> {
    graph.inputs().map(|(name, ..)| name).collect()
}

/// `[batch, 2]` times a weight, times a single number.
fn layer() -> Model {
    Model::new(18)
        .input("x", F32, "batch 2")
        .initializer("w", &floats(&[1.0, 10.0]))
        .initializer("gain", &Tensor::scalar(2.0f32))
        .node("product = MatMul(x, w)", &[])
        .node("y = Mul(product, gain)", &[])
        .output("y")
}

#[test]
fn each_length_of_a_symbolic_axis_gives_a_graph_over_the_same_weights() {
    let model = layer().open().unwrap();
    assert_eq!(
        Vec::from_iter(model.inputs()),
        [("x", F32, Some(&[Dim::Named("batch".into()), Dim::Fixed(2)][..]))]
    );
    let (one, three) = (counting(&[1, 2]), counting(&[3, 2]));
    let [small, large] = [&one, &three].map(|x| model.graph([("x", x)]).unwrap());
    graph_gives(&large, &[&three], &[&floats(&[20.0, 64.0, 108.0])], 0.0);
    large.parameters().next().unwrap().set(floats(&[0.0, 4.0])).unwrap();
    graph_gives(&small, &[&one], &[&floats(&[8.0])], 0.0);
}

#[test]
fn an_imported_graph_has_gradients_by_its_weights_and_by_numbers_made_trainable() {
    let (mut model, x) = (layer().open().unwrap(), counting(&[2, 2]));
    assert_eq!(model.graph([("x", &x)]).unwrap().parameters().count(), 1);
    assert!(
        model
            .make_trainable(["gian"])
            .unwrap_err()
            .to_string()
            .contains(r#"no weight called "gian""#)
    );
    model.make_trainable(["gain"]).unwrap();
    let graph = model.graph([("x", &x)]).unwrap();
    let gradients = trace(|t| {
        let y = t.call(&graph, [("x", t.input("x", F32, [2, 2]))]).get("y");
        graph.parameters().for_each(|weight| t.output(weight.name(), grad(y.sum(0), weight)));
    });
    graph_gives(&gradients.unwrap(), &[&x], &[&floats(&[4.0, 8.0]), &Tensor::scalar(42.0f32)], 0.0);
}

#[test]
fn the_length_of_a_vector_of_zeros_has_gradient_zero() {
    let model = Model::new(13)
        .input("x", F32, "2 2")
        .node("y = ReduceL2(x)", &[("axes", Integers(&[1]))])
        .output("y");
    let x = tensor(&[0.0f32, 0.0, 3.0, -4.0], &[2, 2]);
    let lengths = model.open().unwrap().graph([("x", &x)]).unwrap();
    let expected = tensor(&[0.0f32, 0.0, 0.6, -0.8], &[2, 2]);
    gives_about(
        [&x],
        |t, [x]| [grad(t.call(&lengths, [("x", x)]).get("y").sum(..), x)],
        [&expected],
    );
}

#[test]
fn attention_as_pytorch_exports_it_has_a_finite_gradient_at_a_hidden_row() {
    let scores = tensor(&[f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0, 3f32.ln()], &[2, 2]);
    let start = Model::new(18)
        .input_like("x", &scores)
        .initializer("zero", &Tensor::scalar(0f32))
        .initializer("first", &tensor(&[true, false], &[2, 1]))
        .node("weights = Softmax(x)", &[])
        .node("nan = IsNaN(weights)", &[]);
    for guard in ["y = Where(nan, zero, weights)", "y = Where(first, zero, weights)"] {
        let graph = start
            .clone()
            .node(guard, &[])
            .output("y")
            .open()
            .unwrap()
            .graph([("x", &scores)])
            .unwrap();
        gives_about(
            [&scores],
            |t, [x]| {
                let y = t.call(&graph, [("x", x)]).get("y");
                [y, grad(y.at(1, 1).sum(0), x)]
            },
            [
                &tensor(&[0f32, 0.0, 0.25, 0.75], &[2, 2]),
                &tensor(&[0f32, 0.0, -0.1875, 0.1875], &[2, 2]),
            ],
        );
    }
}

#[test]
fn a_norm_that_is_spelled_out_in_f16_does_not_overflow() {
    let half = |tensor: Tensor| tensor.cast(F16).unwrap();
    let x = half(tensor(&[3000f32, -3000.0, 3000.0, 3000.0], &[1, 4]));
    let (last, to_half) = ([("axes", Integers(&[-1]))], [("to", Integer(10))]);
    let start = [("one", 1f32), ("two", 2.0), ("tiny", 1e-6), ("inverse_root", -0.5)]
        .into_iter()
        .fold(Model::new(13).input_like("x", &x), |model, (name, value)| {
            model.initializer(name, &half(Tensor::scalar(value)))
        });
    let plain = |model: Model, calls: &[&str]| {
        calls.iter().fold(model, |model, call| model.node(call, &[]))
    };
    // As T5 is after a conversion to f16, and as two other exporters have it.
    let t5 = start.clone().node("same = Cast(x)", &to_half).node("squares = Pow(same, two)", &[]);
    let t5 = t5.node("mean = ReduceMean(squares)", &last);
    let t5 = plain(
        t5,
        &[
            "power = Add(mean, tiny)",
            "root = Sqrt(power)",
            "scale = Div(one, root)",
            "y = Mul(x, scale)",
        ],
    );
    let product =
        start.clone().node("squares = Mul(x, x)", &[]).node("mean = ReduceMean(squares)", &last);
    let product = plain(product, &["scale = Pow(mean, inverse_root)", "y = Mul(scale, x)"]);
    let sum = start.node("total = ReduceSumSquare(x)", &last);
    let sum = plain(sum, &["length = Sqrt(total)", "root = Div(length, two)", "y = Div(x, root)"]);
    for model in [t5, product, sum] {
        let graph = model.output("y").open().unwrap().graph([("x", &x)]).unwrap();
        graph_gives(&graph, &[&x], &[&half(tensor(&[1f32, -1.0, 1.0, 1.0], &[1, 4]))], 0.0);
    }
}

#[test]
fn shape_arithmetic_is_folded_at_import() {
    let model = Model::new(13)
        .input("x", F32, "a b c")
        .initializer("ends", &vector(&[0i64, -1]))
        .initializer("rest", &vector(&[-1i64]))
        .node("shape = Shape(x)", &[])
        .node("outer = Gather(shape, ends)", &[])
        .node("rows = ReduceProd(outer)", &[])
        .node("target = Concat(rows, rest)", &[("axis", Integer(0))])
        .node("y = Reshape(x, target)", &[])
        .output("y");
    let x = counting(&[2, 5, 3]);
    let graph = model.open().unwrap().graph([("x", &x)]).unwrap();
    assert!(!graph.to_string().contains("i64"), "{graph}");
    graph_gives(&graph, &[&x], &[&counting(&[6, 5])], 0.0);
}

#[test]
fn an_input_that_determines_a_shape_is_static_in_all_its_uses() {
    let model = Model::new(13)
        .input("x", F32, "6")
        .input("half", I64, "2")
        .node("negated = Neg(half)", &[])
        .node("target = Sub(half, negated)", &[])
        .node("y = Expand(x, target)", &[])
        .output("y")
        .output("negated");
    let x = floats(&[1.0; 6]);
    let graph = model.open().unwrap().graph([("x", &x), ("half", &vector(&[2i64, 3]))]).unwrap();
    assert_eq!(input_names(&graph), ["x"]);
    graph_gives(&graph, &[&x], &[&tensor(&[1.0f32; 24], &[4, 6]), &vector(&[-2i64, -3])], 0.0);
}

#[test]
fn an_initializer_is_the_default_of_an_input_with_its_name() {
    let (model, x, w) =
        (layer().input("w", F32, "2").open().unwrap(), counting(&[1, 2]), floats(&[0.0, 3.0]));
    graph_gives(&model.graph([("x", &x)]).unwrap(), &[&x], &[&floats(&[20.0])], 0.0);
    graph_gives(&model.graph([("w", &w), ("x", &x)]).unwrap(), &[&x, &w], &[&floats(&[6.0])], 0.0);
}

#[test]
fn an_imported_graph_saves_and_loads_with_its_weights() {
    let (x, folder) = (counting(&[1, 2]), tempfile::tempdir().unwrap());
    let path = folder.path().join("layer.gradloom");
    layer().open().unwrap().graph([("x", &x)]).unwrap().save(&path).unwrap();
    graph_gives(&Graph::load(&path).unwrap(), &[&x], &[&floats(&[20.0])], 0.0);
}

#[test]
fn each_refusal_names_its_cause() {
    let x = counting(&[2, 3]);
    let over_x = |opset: i64| Model::new(opset).input("x", F32, "batch 3").output("y");
    let with = |name: &str, values: &[i64]| over_x(18).initializer(name, &vector(values));
    let models = [
        over_x(10)
            .node("a = StringSplit(x)", &[])
            .node("b = com.example.Relu(a)", &[])
            .node("c = Resize(b)", &[])
            .node("y = Det(c)", &[]),
        over_x(99).node("y = Relu(x)", &[]),
        over_x(18),
        over_x(18).node("y = Add(x, later)", &[]).node("later = Relu(x)", &[]),
        over_x(18).node("y = Add(x, y)", &[]),
        over_x(18).node("y = Add(x, absent)", &[]),
        over_x(18).node("y = Relu(x)", &[]).node("y = Neg(x)", &[]),
        with("twice", &[1]).initializer("twice", &vector(&[2i64])).node("y = Relu(x)", &[]),
        over_x(18).node("y = Add(x)", &[]),
        over_x(18).node("y = Add(x, x, x)", &[]),
        over_x(18).node("y = Softmax(x)", &[("temperature", Float(2.0))]),
        over_x(18).node("y = Softmax(x)", &[("axis", Integer(0)), ("axis", Integer(1))]),
        over_x(18).node("y, z = Split(x)", &[("num_outputs", Integer(3))]),
        over_x(18).node("y, z = Relu(x)", &[]),
        over_x(18).node("y = MatMul(x, x)", &[]),
        over_x(18).node("y = Softmax(x)", &[("axis", Integer(2))]),
        over_x(18).node("y = Softmax(x)", &[("axis", Float(1.0))]),
        over_x(18).node("y = Transpose(x)", &[("perm", Integers(&[1, 1]))]),
        over_x(18).node("y = Cast(x)", &[("to", Integer(8))]),
        with("shape", &[4, -1]).node("y = Reshape(x, shape)", &[]),
        with("shape", &[1 << 30, 1 << 30]).node("y = ConstantOfShape(shape)", &[]),
        with("pads", &[0, 1, 0, 1]).node("y = Pad(x, pads)", &[("mode", Text("mirror"))]),
        with("pads", &[-3, 0, 5, 0]).node("y = Pad(x, pads)", &[("mode", Text("reflect"))]),
        with("split", &[1, 1]).node("y, z = Split(x, split)", &[("axis", Integer(1))]),
        over_x(18)
            .initializer("training", &Tensor::scalar(true))
            .node("y = Dropout(x, , training)", &[]),
        with("shape", &[1 << 13, 1 << 13])
            .node("large = ConstantOfShape(shape)", &[])
            .node("total = ReduceSum(large)", &[("keepdims", Integer(0))])
            .node("y = Range(total, total, total)", &[]),
        Model::new(18).input("x", I64, "2 3"),
        Model::new(18).input("x", F32, "batch 4"),
        Model::new(18).input("image", F32, "2 3"),
        over_x(18).input("mask", F32, "batch").node("y = Relu(x)", &[]),
    ];
    let message = |model: &Model| match model
        .open()
        .and_then(|model| model.graph([("x", &x)]))
        .unwrap_err()
    {
        gradloom::Error::File { cause, .. } => format!("{cause}\n"),
        error => format!("{error}\n"),
    };
    assert_snapshot("onnx_refusals", &String::from_iter(models.iter().map(message)));
}

#[test]
fn every_operator_in_the_manual_is_supported() {
    let (_, list) = include_str!("../../../docs/onnx.md").split_once("\nAbs,").unwrap();
    let names = list.split_once('.').unwrap().0.split(',');
    // Opening checks an `If`'s branches and a loop's body, and no other attribute.
    let branch = Model::new(29).output("x");
    let branches = ["then_branch", "else_branch"].map(|name| (name, Attribute::Graph(&branch)));
    let add = |model: Model, name: &str| {
        let graphs = match name {
            "If" => &branches[..],
            "Loop" | "Scan" | "SequenceMap" => &[("body", Attribute::Graph(&branch))],
            _ => &[],
        };
        model.node(&format!("{name} = {name}()"), graphs)
    };
    names.map(str::trim).fold(Model::new(29).input("x", F32, ""), add).open().unwrap();
}

#[test]
fn zero_points_of_an_integer_product_are_constants_and_cost_nothing_if_they_are_zero() {
    let x = Tensor::new(&[1u8, 2, 3, 4], [2, 2]).unwrap();
    for (zeros, expected) in [([0i8, 0], [7, 10, 15, 22]), ([1, 0], [4, 10, 8, 22])] {
        let model = Model::new(18)
            .input_like("x", &x)
            .initializer("w", &Tensor::new(&[1i8, 2, 3, 4], [2, 2]).unwrap())
            .initializer("x_zero", &Tensor::scalar(0u8))
            .initializer("w_zero", &Tensor::new(&zeros, [2]).unwrap())
            .node("y = MatMulInteger(x, w, x_zero, w_zero)", &[])
            .output("y");
        let graph = model.open().unwrap().graph([("x", &x)]).unwrap();
        assert_eq!(Vec::from_iter(graph.parameters().map(|own| own.name())), ["w"]);
        assert_eq!(graph.to_string().contains("reduce_sum"), zeros != [0, 0]);
        graph_gives(&graph, &[&x], &[&Tensor::new(&expected, [2, 2]).unwrap()], 0.0);
    }
}
