//! Models whose shapes or branches depend on their data.

use super::model::Attribute::{self, Graph, Integer, Integers};
use super::model::Model;
use crate::language::support::{
    DEVICES, NAN, assert_close, counting, floats, graph_gives, numbers, tensor, vector,
};
use crate::training::assert_refused;
use gradloom::DType::{Bool, F16, F32, I64};
use gradloom::import::{Onnx, OnnxFunction};
use gradloom::{Backend, Device, Error, Numerics, Tensor, trace};

fn function(model: &Model, device: &Device) -> OnnxFunction {
    model.open().unwrap().function(device, Numerics::default())
}

fn cpu() -> Device {
    Device::builder().backend(Backend::Cpu).open().unwrap()
}

/// The reference, the CPU and the GPU.
fn devices() -> [Device; 3] {
    [Device::reference(), cpu(), DEVICES[2].clone()]
}

#[track_caller]
fn gives(function: &OnnxFunction, inputs: &[(&str, &Tensor)], expected: &[&Tensor]) {
    let outputs = function.run(inputs.iter().copied()).unwrap();
    assert_eq!(outputs.iter().count(), expected.len());
    for ((name, got), expected) in outputs.iter().zip(expected) {
        assert_eq!((got.dtype(), got.shape()), (expected.dtype(), expected.shape()), "{name}");
        assert_close(&numbers(got), &numbers(expected), 0.0, name);
    }
}

/// A model of one node, which calls its operands `a`, `b` and so on, with the inputs for it.
fn single<'a>(
    call: &str,
    attributes: &[(&str, Attribute<'_>)],
    operands: &[&'a Tensor],
) -> (Model, Vec<(&'static str, &'a Tensor)>) {
    let inputs =
        Vec::from_iter(["a", "b", "c", "d", "e"].into_iter().zip(operands.iter().copied()));
    let model = inputs.iter().fold(Model::new(18), |model, (name, x)| model.input_like(name, x));
    let outputs = call.split_once('=').unwrap().0.split(',').map(str::trim);
    (outputs.fold(model.node(call, attributes), Model::output), inputs)
}

#[track_caller]
fn node_gives(
    call: &str,
    attributes: &[(&str, Attribute<'_>)],
    operands: &[&Tensor],
    expected: &[&Tensor],
) {
    let (model, inputs) = single(call, attributes, operands);
    gives(&function(&model, &Device::reference()), &inputs, expected);
}

fn integers(values: &[i64]) -> Tensor {
    vector(values)
}

/// `hidden = 2 x`, and `y` is the sum of its positive elements times each of them.
pub fn masking() -> Model {
    Model::new(18)
        .input("x", F32, "length")
        .initializer("gain", &floats(&[2.0]))
        .initializer("zero", &Tensor::scalar(0f32))
        .node("hidden = Mul(x, gain)", &[])
        .node("mask = Greater(hidden, zero)", &[])
        .node("places = NonZero(mask)", &[])
        .node("rows = Transpose(places)", &[])
        .node("kept = GatherND(hidden, rows)", &[])
        .node("total = ReduceSum(kept)", &[])
        .node("y = Mul(kept, total)", &[])
        .output("y")
        .output("hidden")
}

/// `y` counts up to the sum of `x`, and is scaled by that sum.
pub fn computed_range() -> Model {
    Model::new(18)
        .input("x", F32, "length")
        .initializer("zero", &Tensor::scalar(0f32))
        .initializer("one", &Tensor::scalar(1f32))
        .node("limit = ReduceSum(x)", &[("keepdims", Integer(0))])
        .node("steps = Range(zero, limit, one)", &[])
        .node("y = Mul(steps, limit)", &[])
        .output("y")
}

#[test]
fn non_zero_lists_coordinates_in_row_major_order() {
    let x = tensor(&[0.0f32, 2.0, -0.0, NAN, 0.0, -1.0], &[2, 3]);
    node_gives("y = NonZero(a)", &[], &[&x], &[&tensor(&[0i64, 1, 1, 1, 0, 2], &[2, 3])]);
    node_gives("y = NonZero(a)", &[], &[&vector(&[false; 3])], &[&tensor::<i64>(&[], &[1, 0])]);
    node_gives("y = NonZero(a)", &[], &[&Tensor::scalar(7i32)], &[&tensor::<i64>(&[], &[0, 1])]);
}

#[test]
fn compress_takes_a_condition_of_any_length_that_selects_only_what_there_is() {
    let (x, call) = (counting(&[2, 3]), "y = Compress(a, b)");
    let (short, long) = (vector(&[false, true]), vector(&[true, false, true, false]));
    let columns = [("axis", Integer(-1))];
    node_gives(call, &columns, &[&x, &short], &[&tensor(&[1f32, 4.0], &[2, 1])]);
    node_gives(call, &columns, &[&x, &long], &[&tensor(&[0f32, 2.0, 3.0, 5.0], &[2, 2])]);
    node_gives(call, &[], &[&x, &long], &[&floats(&[0.0, 2.0])]);

    let (model, inputs) = single(call, &[("axis", Integer(0))], &[&x, &long]);
    let failure = function(&model, &Device::reference()).run(inputs);
    assert!(matches!(failure, Err(Error::Assertion(_))));
    assert_refused(failure, "true at index 2, outside an axis of length 2 (at node 0)");
}

#[test]
fn unique_groups_elements_or_slices_sorted_or_as_they_first_occur() {
    let call = "y, first, inverse, counts = Unique(a)";
    let check = |attributes: &[_], x: &Tensor, y: &Tensor, lists: [&[i64]; 3]| {
        let [first, inverse, counts] = lists.map(integers);
        node_gives(call, attributes, &[x], &[y, &first, &inverse, &counts]);
    };
    let x = tensor(&[NAN, 5.0, 0.0, -0.0, NAN, -3.0], &[2, 3]);
    let sorted = floats(&[-3.0, 0.0, 5.0, NAN]);
    check(&[], &x, &sorted, [&[5, 2, 1, 0], &[3, 2, 1, 1, 3, 0], &[1, 2, 1, 2]]);
    let as_met = floats(&[NAN, 5.0, 0.0, -3.0]);
    let unsorted = [("sorted", Integer(0))];
    check(&unsorted, &x, &as_met, [&[0, 1, 2, 5], &[0, 1, 2, 2, 0, 3], &[2, 1, 2, 1]]);

    // The slices along the middle axis are [1, 2, 9, 0], [1, 2, 3, 4] and the first again.
    let x = tensor(&[1, 2, 1, 2, 1, 2, 9, 0, 3, 4, 9, 0], &[2, 3, 2]);
    let y = tensor(&[1, 2, 1, 2, 3, 4, 9, 0], &[2, 2, 2]);
    check(&[("axis", Integer(1))], &x, &y, [&[1, 0], &[1, 0, 1], &[1, 2]]);
    // An f64 would not tell these two apart.
    let large = integers(&[(1 << 60) + 1, 1 << 60]);
    check(&[], &large, &integers(&[1 << 60, (1 << 60) + 1]), [&[1, 0], &[1, 0], &[1, 1]]);
    check(&[], &floats(&[]), &floats(&[]), [&[], &[], &[]]);
}

#[test]
fn suppression_keeps_the_best_boxes_that_overlap_no_better_one() {
    // The second box is half of the first, and has its corners swapped. The third lies apart.
    let corners = [0f32, 0.0, 2.0, 2.0, 2.0, 1.0, 0.0, 0.0, 5.0, 5.0, 6.0, 6.0];
    let centres = [1f32, 1.0, 2.0, 2.0, 1.0, 0.5, 2.0, 1.0, 5.5, 5.5, 1.0, 1.0];
    let scores = tensor(&[0.9f32, 0.8, 0.25, 0.5, 0.7, 0.5], &[1, 2, 3]);
    let rows = |kept: &[[i64; 3]]| tensor(kept.as_flattened(), &[kept.len(), 3]);
    for (layout, boxes) in [(0, corners), (1, centres)] {
        let boxes = tensor(&boxes, &[1, 3, 4]);
        let check = |call: &str, most: i64, overlap: f32, kept: &[[i64; 3]]| {
            let operands =
                [&boxes, &scores, &integers(&[most]), &floats(&[overlap]), &floats(&[0.25])];
            node_gives(call, &[("center_point_box", Integer(layout))], &operands, &[&rows(kept)]);
        };
        let call = "y = NonMaxSuppression(a, b, c, d)";
        check(call, 9, 0.4, &[[0, 0, 0], [0, 0, 2], [0, 1, 1], [0, 1, 2]]);
        // An overlap at the threshold stays, and the first of two equal scores wins.
        check(call, 2, 0.5, &[[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]]);
        // A score at the threshold goes.
        check("y = NonMaxSuppression(a, b, c, , e)", 9, 1.0, &[[0, 0, 0], [0, 1, 1], [0, 1, 2]]);
        check("y = NonMaxSuppression(a, b)", 9, 1.0, &[]);
    }
    // Each image has its own boxes: in the second, all lie apart.
    let apart = [0f32, 0.0, 1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0, 5.0, 5.0];
    let boxes = tensor([corners, apart].as_flattened(), &[2, 3, 4]);
    let scores = tensor(&[3f32, 2.0, 1.0, 3.0, 2.0, 1.0], &[2, 1, 3]);
    let kept = rows(&[[0, 0, 0], [0, 0, 2], [1, 0, 0], [1, 0, 1]]);
    node_gives(
        "y = NonMaxSuppression(a, b, c)",
        &[],
        &[&boxes, &scores, &integers(&[2])],
        &[&kept],
    );
}

#[test]
fn one_function_gives_each_run_its_own_sizes() {
    for device in devices() {
        let masking = function(&masking(), &device);
        for (x, y) in [
            ([1.0, -1.0, 2.0], &[12.0, 24.0][..]),
            ([-1.0, 3.0, 1.0], &[48.0, 16.0]),
            ([-1.0, -2.0, 0.0], &[]),
        ] {
            gives(&masking, &[("x", &floats(&x))], &[&floats(y), &floats(&x.map(|x| 2.0 * x))]);
        }
        let range = function(&computed_range(), &device);
        gives(&range, &[("x", &floats(&[1.0, 2.0]))], &[&floats(&[0.0, 3.0, 6.0])]);
        gives(&range, &[("x", &floats(&[1.0, 1.0]))], &[&floats(&[0.0, 2.0])]);
    }
}

#[test]
fn a_run_with_known_shapes_compiles_nothing_and_downloads_only_what_it_searches() {
    // A device of its own has no other test's counts.
    let device = Device::builder().backend(Backend::Gpu).open().unwrap();
    let masking = function(&masking(), &device);
    masking.run([("x", &floats(&[1.0, -1.0, 2.0]))]).unwrap().download().unwrap();
    let before = device.counters();
    let outputs = masking.run([("x", &floats(&[-1.0, 3.0, 1.0]))]).unwrap();
    let after = device.counters();
    assert_eq!((after.compilations, after.cache_hits), (before.compilations, before.cache_hits));
    assert_eq!(after.downloads - before.downloads, 1);
    assert_eq!(outputs.get("y").unwrap().to_vec::<f32>().unwrap(), [48.0, 16.0]);
}

#[test]
fn a_function_goes_on_past_the_number_of_shapes_that_it_keeps() {
    let range = function(&computed_range(), &Device::reference());
    for length in (0..70).chain(0..3) {
        let outputs = range.run([("x", &floats(&[length as f32]))]).unwrap();
        assert_eq!(outputs.get("y").unwrap().shape(), [length]);
    }
}

#[test]
fn a_function_follows_the_inputs_and_the_weights_that_determine_its_shapes() {
    let model = Model::new(18)
        .input("x", F32, "4")
        .input("target", I64, "2")
        .initializer("keep", &floats(&[1.0, 0.0, 1.0]))
        .initializer("scales", &floats(&[2.0]))
        .node("negated = Neg(x)", &[])
        .node("y = Reshape(negated, target)", &[])
        .node("places = NonZero(keep)", &[])
        .node("resized = Resize(keep, , scales)", &[])
        .node("length = Shape(resized)", &[]);
    let onnx = ["y", "places", "length"].into_iter().fold(model, Model::output).open().unwrap();
    let function = onnx.function(&cpu(), Numerics::Exact);
    let x = floats(&[-1.0; 4]);
    let check = |target: [usize; 2], places: &[i64], length: i64| {
        let inputs = [("x", &x), ("target", &vector(&target.map(|length| length as i64)))];
        let places = tensor(places, &[1, places.len()]);
        gives(&function, &inputs, &[&tensor(&[1f32; 4], &target), &places, &integers(&[length])]);
    };
    check([2, 2], &[0, 2], 6);
    onnx.weights().get("keep").unwrap().set(floats(&[0.0, 1.0, 0.0])).unwrap();
    onnx.weights().get("scales").unwrap().set(floats(&[3.0])).unwrap();
    check([1, 4], &[1], 9);
}

#[test]
fn a_shape_may_take_more_work_than_an_import_does() {
    // 2 * 256^3 operations are twice the limit.
    let x = Tensor::full(F32, [256, 256], 0.125).unwrap();
    let model = Model::new(18)
        .input_like("x", &x)
        .initializer("one", &Tensor::scalar(1f32))
        .node("square = MatMul(x, x)", &[])
        .node("limit = ReduceMax(square)", &[("keepdims", Integer(0))])
        .node("y = Range(one, limit, one)", &[])
        .output("y");
    assert_refused(model.open().unwrap().graph([("x", &x)]), "run it with `Onnx::function`");
    gives(&function(&model, &cpu()), &[("x", &x)], &[&floats(&[1.0, 2.0, 3.0])]);
}

#[test]
fn a_norm_in_f16_does_not_overflow_where_a_run_stops_inside_it() {
    let half = |values: &[f32]| floats(values).cast(F16).unwrap();
    let x = half(&[3000.0, -3000.0]);
    let model = Model::new(13)
        .input_like("x", &x)
        .node("squares = Mul(x, x)", &[])
        .node("places = NonZero(x)", &[])
        .node("mean = ReduceMean(squares)", &[("axes", Integers(&[0]))])
        .node("root = Sqrt(mean)", &[])
        .node("y = Div(x, root)", &[])
        .output("y");
    gives(&function(&model, &Device::reference()), &[("x", &x)], &[&half(&[1.0, -1.0])]);
}

#[test]
fn an_assertion_before_a_search_fails_the_run() {
    let model = Model::new(18)
        .input("x", F32, "2")
        .input("index", I64, "1")
        .node("one = Gather(x, index)", &[])
        .node("y = NonZero(one)", &[])
        .output("y");
    for device in devices() {
        let inputs = [("x", &floats(&[1.0, 2.0])), ("index", &integers(&[2]))];
        assert_refused(function(&model, &device).run(inputs), "an index is outside axis 0");
    }
}

#[test]
fn one_graph_is_refused_with_the_cause_unless_the_data_is_constant() {
    let (onnx, x) = (masking().open().unwrap(), floats(&[1.0, -1.0]));
    let cause = r#"NonZero of bool[2]: the values of input "x" determine a shape"#;
    assert_refused(onnx.graph([("x", &x)]), cause);
    assert_refused(trace(|t| drop(onnx.call(t, [("x", t.input("x", F32, [2]))]))), cause);

    let constant = Model::new(18)
        .input("x", F32, "2")
        .initializer("mask", &vector(&[false, true]))
        .node("y = Compress(x, mask)", &[])
        .output("y");
    let graph = constant.open().unwrap().graph([("x", &x)]).unwrap();
    graph_gives(&graph, &[&x], &[&floats(&[-1.0])], 0.0);
}

fn branch(calls: &[&str], output: &str) -> Model {
    calls.iter().fold(Model::new(18), |model, call| model.node(call, &[])).output(output)
}

fn fork(model: Model, call: &str, then_branch: &Model, else_branch: &Model) -> Model {
    model.node(call, &[("then_branch", Graph(then_branch)), ("else_branch", Graph(else_branch))])
}

#[test]
fn a_branch_on_a_shape_is_taken_at_import() {
    // This is how PyTorch exports `squeeze(0)` of an open axis.
    let model = Model::new(18)
        .input("x", F32, "batch 2")
        .initializer("zero", &integers(&[0]))
        .initializer("one", &integers(&[1]))
        .node("batch = Shape(x)", &[("end", Integer(1))])
        .node("is_one = Equal(batch, one)", &[]);
    let squeezed = branch(&["squeezed = Squeeze(x, zero)"], "squeezed");
    let onnx =
        fork(model, "y = If(is_one)", &squeezed, &branch(&[], "x")).output("y").open().unwrap();
    for (given, expected) in [(&[1, 2], &[2][..]), (&[3, 2], &[3, 2])] {
        let graph = onnx.graph([("x", &counting(given))]).unwrap();
        assert_eq!(Vec::from_iter(graph.outputs()), [("y", F32, expected)]);
    }
}

#[test]
fn branches_on_data_nest_and_have_names_and_weights_of_their_own() {
    let scaled = |weight: f32| {
        branch(&["result = Mul(kept, w)"], "result").initializer("w", &floats(&[weight]))
    };
    let selecting = Model::new(18)
        .node("kept = Compress(x, is_positive)", &[])
        .node("total = ReduceSum(kept)", &[])
        .node("is_large = Greater(total, five)", &[]);
    let selecting = fork(selecting, "inner = If(is_large)", &scaled(10.0), &scaled(100.0));
    let model = Model::new(18)
        .input("x", F32, "3")
        .input("selects", Bool, "")
        .initializer("zero", &Tensor::scalar(0f32))
        .initializer("five", &Tensor::scalar(5f32))
        .node("is_positive = Greater(x, zero)", &[]);
    let negating = branch(&["kept = Neg(x)"], "kept");
    let model = fork(model, "chosen = If(selects)", &selecting.output("inner"), &negating)
        .node("result = Add(chosen, five)", &[])
        .output("result");

    let function = function(&model, &cpu());
    let check = |x: [f32; 3], selects: bool, result: &[f32]| {
        let inputs = [("x", &floats(&x)), ("selects", &Tensor::scalar(selects))];
        gives(&function, &inputs, &[&floats(result)]);
    };
    check([4.0, -1.0, 2.0], true, &[45.0, 25.0]);
    check([1.0, -1.0, 2.0], true, &[105.0, 205.0]);
    check([1.0, -1.0, 2.0], false, &[4.0, 6.0, 3.0]);
    let inputs = [("x", &floats(&[0.0; 3])), ("selects", &Tensor::scalar(true))];
    assert_refused(
        model.open().unwrap().graph(inputs),
        r#"the values of input "selects" determine a branch"#,
    );
}

#[test]
fn each_mistake_in_a_branch_or_a_search_names_its_cause() {
    let x = counting(&[1, 2, 4]);
    let start = Model::new(18)
        .input_like("x", &x)
        .initializer("yes", &Tensor::scalar(true))
        .initializer("scores", &counting(&[1, 1, 2]))
        .initializer("two", &Tensor::scalar(2f32))
        .output("y");
    let node = |call: &str| start.clone().node(call, &[]);
    let same = branch(&[], "x");
    let either = |call: &str, own: &Model| fork(start.clone(), call, own, &same);
    let inner = branch(&["inner = Neg(x)"], "inner");
    for (model, cause) in [
        (node("y = If(yes)"), "node 0 is an If with no then_branch"),
        (either("y = If(two)", &same), "the condition must be a single bool"),
        (either("y, z = If(yes)", &same), "the then_branch of node 0 has 1 outputs, not 2"),
        (either("y = If(yes)", &same.clone().input("z", F32, "")), "has inputs"),
        (either("z = If(yes)", &inner).node("y = Neg(inner)", &[]), "which nothing gives"),
        (
            either("y = If(yes)", &branch(&["z = Neg(y)"], "z")),
            r#"in the then_branch of node 0, node 0 reads "y", which nothing gives"#,
        ),
        (
            either("y = If(yes)", &branch(&["z = MatMul(x, x)"], "z")),
            "(at node 0 in the then_branch of node 0)",
        ),
        (node("y = Compress(x, yes)"), "the condition must be a vector of bools"),
        (start.clone().node("y = Unique(x)", &[("axis", Integer(3))]), "there is no axis 3"),
        (node("y = NonMaxSuppression(x, x)"), "the boxes must be [1, 4, 4]"),
        (node("y = NonMaxSuppression(x, scores, two)"), "per_class must be a single i64"),
        (node("y = NonMaxSuppression(x, scores, , two)"), "outside 0 to 1: found 2"),
    ] {
        let run =
            |onnx: Onnx| onnx.function(&Device::reference(), Numerics::Exact).run([("x", &x)]);
        assert_refused(model.open().and_then(run), cause);
    }
}
