//! ONNX models whose shapes depend on their data.

use super::{Folder, exits_with};
use crate::language::onnx::data::{computed_range, masking};
use crate::language::onnx::model::Model;
use gradloom::Tensor;

/// With `model` as `model.onnx`, and `[1, -1, 2]` as its input in `in`.
fn folder_with(model: &Model) -> Folder {
    let folder = Folder::new();
    model.write(folder.0.path());
    folder.write("in", [("x", &Tensor::new(&[1f32, -1.0, 2.0], [3]).unwrap())]);
    folder
}

#[test]
fn run_writes_outputs_of_their_true_sizes() {
    let folder = folder_with(&masking());
    for backend in ["reference", "cpu", "gpu"] {
        folder
            .succeeds(&format!("run model.onnx --input in --output {backend} --backend {backend}"));
        assert_eq!(folder.read(backend, "y"), [12.0, 24.0]);
    }
}

#[test]
fn grad_passes_through_what_was_selected_and_through_a_number_that_is_also_a_length() {
    let line = "grad model.onnx --input in --output out --backend cpu --wrt";
    // The sum of y is (gain * (1 + 2))^2.
    let folder = folder_with(&masking());
    folder.succeeds(&format!("{line} x,gain"));
    assert_eq!(folder.read("out", "x"), [24.0, 0.0, 24.0]);
    assert_eq!(folder.read("out", "gain"), [36.0]);
    // The sum of y is (0 + 1) times that of x.
    let folder = folder_with(&computed_range());
    folder.succeeds(&format!("{line} x"));
    assert_eq!(folder.read("out", "x"), [1.0; 3]);
}

#[test]
fn inspecting_needs_real_inputs_and_says_what_it_leaves_out() {
    let folder = folder_with(&masking());
    for command in ["explain", "check", "profile"] {
        let line = format!("{command} model.onnx --backend reference");
        folder.fails(&line, 1, r#"input "x" determine a shape, so --input is needed"#);
        let notes = exits_with(0, folder.command(&line).args(["--input", "in"])).stderr;
        assert!(String::from_utf8(notes).unwrap().contains("for these inputs alone"));
    }
    folder.fails("emit model.onnx --input in --format stablehlo", 1, "the model is not one graph");
}

#[test]
fn an_open_axis_that_cannot_be_one_is_named_with_the_flag_to_give() {
    let model = Model::new(18)
        .input("x", gradloom::DType::F32, "width")
        .initializer("w", &Tensor::normal([3, 2], 1.0, 0).unwrap())
        .node("y = MatMul(x, w)", &[])
        .output("y");
    let folder = folder_with(&model);
    folder.fails("explain model.onnx --backend cpu", 1, "give --dim width=N");
    folder.succeeds("explain model.onnx --backend cpu --dim width=3");
}
