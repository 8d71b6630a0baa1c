//! Single operators against ONNX Runtime, whose outputs `scripts/onnx_operator_fixtures.py` stored.

use crate::language::support::{DEVICES, assert_close, numbers};
use gradloom::import::Onnx;
use gradloom::{Numerics, Tensor, files::read_tensors};

/// The tensors whose names start with `prefix`, by the rest of their names.
fn under<'a>(all: &'a [(String, Tensor)], prefix: &str) -> Vec<(&'a str, &'a Tensor)> {
    all.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?, tensor))).collect()
}

#[test]
fn operators_give_what_onnx_runtime_gives() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/language/onnx/runtime.safetensors");
    let all = Vec::from_iter(read_tensors(file).unwrap());
    let models = all.iter().filter_map(|(name, bytes)| Some((name.strip_suffix("/model")?, bytes)));
    let folder = tempfile::tempdir().unwrap();
    let mut count = 0;
    for (case, bytes) in models {
        let path = folder.path().join(case);
        std::fs::write(&path, bytes.to_bytes().unwrap()).unwrap();
        let model = Onnx::open(path).unwrap();
        let inputs = under(&all, &format!("{case}/input/"));
        if case.starts_with("packed") {
            let graph = model.graph(inputs.clone()).unwrap().to_string();
            assert!(graph.contains("linear_quantised"), "{case}: {graph}");
            assert!(model.weights().get("w").is_err(), "{case} keeps its weights twice");
            assert!(graph.matches(".words\"").count() == 1, "{case} packs twice: {graph}");
        } else if case == "tied_scale" {
            let graph = model.graph(inputs.clone()).unwrap().to_string();
            assert!(!graph.contains(".scales"), "the scales have a copy: {graph}");
        }
        for device in &*DEVICES {
            let outputs = model.function(device, Numerics::default()).run(inputs.clone()).unwrap();
            for (name, expected) in under(&all, &format!("{case}/output/")) {
                let (got, what) =
                    (outputs.get(name).unwrap(), format!("{case}: {name} on {device}"));
                assert_eq!(
                    (got.dtype(), got.shape()),
                    (expected.dtype(), expected.shape()),
                    "{what}"
                );
                let tolerance = if got.dtype().is_float() { 2e-5 } else { 0.0 };
                assert_close(&numbers(got), &numbers(expected), tolerance, &what);
            }
        }
        count += 1;
    }
    assert!(count > 80, "only {count} cases are stored");
}
