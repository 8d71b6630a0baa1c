//! Graphs on disk, with their weights.

use super::{Folder, affine};
use gradloom::DType::{self, F32};
use gradloom::{Attention, Device, Graph, Numerics, Parameter, Tensor, grad, trace};
use std::fs;

/// The bytes of every output, for each of three runs.
fn three_runs(graph: &Graph, x: &Tensor) -> Vec<Vec<u8>> {
    let program = graph.compile(&Device::reference(), Numerics::default()).unwrap();
    let runs = [(); 3].map(|()| program.run([("x", x)]).unwrap());
    runs.iter()
        .flat_map(|outputs| outputs.iter())
        .map(|(_, tensor)| tensor.to_bytes().unwrap())
        .collect()
}

/// Saves `text` as the folder's graph with each `(old, new, cause)` in turn, and expects that
/// cause.
#[track_caller]
fn assert_each_is_refused(folder: &Folder, text: &str, damages: &[(&str, &str, &str)]) {
    for &(old, new, cause) in damages {
        assert!(text.contains(old), "{old} in {text}");
        fs::write(folder.path("graph"), text.replacen(old, new, 1)).unwrap();
        let error = Graph::load(folder.path("graph")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_training_step_resumes_from_where_it_was_saved() {
    let weight = Parameter::new("layer \"one\"/weight", Tensor::normal([3, 4], 1.0, 0).unwrap());
    let last = Parameter::new("written, never read", Tensor::scalar(0f32));
    let (x, target) =
        (Tensor::normal([5, 4], 1.0, 1).unwrap(), Tensor::normal([5, 3], 1.0, 2).unwrap());
    let step = trace(|t| {
        let error = t.input("x", F32, [5, 4]).linear(&weight).gelu() - &target;
        let loss = t.with_numerics(Numerics::Exact, || (error * error).mean(..));
        t.update(&weight, &weight - 0.1 * grad(loss, &weight));
        t.update(&last, loss);
        t.output("loss", loss);
    })
    .unwrap();
    let (folder, before) = (Folder::new(), three_runs(&step, &x));
    step.save(folder.path("step")).unwrap();

    let loaded = Graph::load(folder.path("step")).unwrap();
    assert_eq!(loaded.to_string(), step.to_string());
    let resumed = three_runs(&loaded, &x);
    assert_eq!(resumed, three_runs(&step, &x));
    assert_ne!(resumed, before);
}

#[test]
fn weights_of_every_dtype_keep_their_bits() {
    let values =
        Tensor::new(&[-0.0, 1.0, 0.1, -77.0, 1e-40, f64::INFINITY, f64::NAN], [7]).unwrap();
    let graph = trace(|t| {
        let _unused = t.input("x", F32, []);
        for &dtype in DType::ALL {
            let tensor = values.cast(dtype).unwrap();
            t.output(&format!("constant {dtype}"), &tensor);
            t.output(&format!("parameter {dtype}"), &Parameter::new(&dtype.to_string(), tensor));
        }
    })
    .unwrap();
    let (folder, x) = (Folder::new(), Tensor::scalar(0f32));
    graph.save(folder.path("graph")).unwrap();
    assert_eq!(three_runs(&Graph::load(folder.path("graph")).unwrap(), &x), three_runs(&graph, &x));
}

#[test]
fn the_saved_text_is_stable() {
    let folder = Folder::new();
    affine().save(folder.path("model")).unwrap();
    insta::with_settings!({
        snapshot_path => "../../snapshots/ir",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        insta::assert_snapshot!("saved", fs::read_to_string(folder.path("model")).unwrap());
    });
}

#[test]
fn damaged_text_is_refused_with_its_cause() {
    let folder = Folder::with_model();
    let text = fs::read_to_string(folder.path("model")).unwrap();
    let damages = [
        ("gradloom 2", "gradloom 3", "format version 3, and this release reads 1 and 2"),
        ("gradloom 2", "", "begins with `gradloom 1`"),
        ("relu", "rule", "rule"),
        ("dot %0", "dot %9", "%9"),
        ("f32[1, 2]", "f32[1, 5]", "line 4"),
        ("name=\"weight\"", "name=\"other\"", "\"parameter/other\" is missing"),
    ];
    for (old, new, cause) in damages {
        assert!(text.contains(old), "{text}");
        fs::write(folder.path("model"), text.replacen(old, new, 1)).unwrap();
        folder.fails("run model --input in --output out", 1, cause);
    }
}

#[test]
fn loops_are_saved_as_version_2_and_damaged_ones_are_refused() {
    let folder = Folder::new();
    let graph = trace(|t| {
        let x = t.input("x", F32, [3, 2]);
        let step = |sum, row| (t.cond(x.sum(..).less(0.0), || sum + row, || sum), ());
        t.output("y", t.for_loop(3, x.sum(0), x, step).0);
    });
    let graph = graph.unwrap();
    graph.save(folder.path("graph")).unwrap();
    assert_eq!(Graph::load(folder.path("graph")).unwrap().to_string(), graph.to_string());
    let text = fs::read_to_string(folder.path("graph")).unwrap();
    assert!(text.starts_with("gradloom 2\n"), "{text}");
    let damages = [
        ("length=3", "length=4", "f32[3, 2] has no 4 slices"),
        ("carried=1", "carried=9", "it needs 9 operands for its state"),
        ("scanned=1", "scanned=9", "it needs 9 sequences"),
        ("scanned=1", "scanned=0", "a body takes ("),
        ("index=0", "index=1", "has no result 1 of f32[2]"),
        ("= cond", "= while", "while needs one body in braces"),
        ("} else {", "}", "cond needs two bodies in braces"),
        ("output \"y\" %4", "output \"y\" %3", "has several results"),
        ("= result %3", "= result %2", "%2 has a value, and no results"),
    ];
    assert_each_is_refused(&folder, &text, &damages);
}

#[test]
fn a_composite_is_read_only_through_results_that_it_has() {
    let folder = Folder::new();
    let graph = trace(|t| {
        let x = t.input("x", F32, [3, 2]);
        t.output("y", x.attention(x, x, Attention::new()).exp());
    });
    graph.unwrap().save(folder.path("graph")).unwrap();
    let text = fs::read_to_string(folder.path("graph")).unwrap();
    let damages = [
        ("index=0", "index=2", "line 4: %1 has no result 2 of f32[3, 2]"),
        ("index=0 : f32[3, 2]", "index=0 : f32[3, 3]", "%1 has no result 0 of f32[3, 3]"),
        ("output \"y\" %3", "output \"y\" %1", "has several results"),
        ("= attention", "= attention_statistics", "no op called `attention_statistics`"),
        (": results", ": f32[3, 3]", "line 3: %1 has no result 0 of f32[3, 3]"),
    ];
    assert_each_is_refused(&folder, &text, &damages);
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_refused() {
    let folder = Folder::with_model();
    for name in ["model", "model.safetensors"] {
        let whole = fs::read(folder.path(name)).unwrap();
        // The text is still whole without its last line break.
        for length in 0..whole.len() - usize::from(name == "model") {
            fs::write(folder.path(name), &whole[..length]).unwrap();
            assert!(Graph::load(folder.path("model")).is_err(), "{name} loads from {length} bytes");
        }
        fs::write(folder.path(name), whole).unwrap();
    }
}

#[test]
fn weights_that_are_missing_or_of_another_shape_are_refused() {
    let folder = Folder::with_model();
    let mut weights = gradloom::files::read_tensors(folder.path("model.safetensors")).unwrap();
    weights.insert("parameter/weight".into(), Tensor::scalar(0f32));
    folder.write("model.safetensors", weights.iter().map(|(name, tensor)| (&**name, tensor)));
    folder.fails(
        "explain model",
        1,
        "parameter \"weight\" is f32[3, 2] here, but f32[] in the weights",
    );
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    folder.fails("explain model", 1, "model.safetensors: ");
}

#[test]
fn the_weights_of_another_graph_are_refused() {
    let (folder, weight) = (Folder::with_model(), affine().parameters().next().unwrap().clone());
    trace(|t| t.output("y", t.parameter(&weight))).unwrap().save(folder.path("other")).unwrap();
    fs::rename(folder.path("model.safetensors"), folder.path("other.safetensors")).unwrap();
    folder.fails(
        "explain other",
        1,
        "other.safetensors: these weights were saved with another graph",
    );
}

#[test]
fn line_ends_and_the_order_of_keys_change_nothing() {
    let folder = Folder::new();
    let graph = trace(|t| t.output("y", t.input("x", F32, [4, 6]).slice(1, 1..))).unwrap();
    graph.save(folder.path("graph")).unwrap();
    let text = fs::read_to_string(folder.path("graph")).unwrap();
    let swapped = text.replace("start=[0,1] step=[1,1]", "step=[1, 1] start=[0, 1]");
    assert_ne!(swapped, text);
    for end in ["\r\n", "\r"] {
        let edited =
            format!("\u{feff}{}", swapped.replacen('\n', " editor=mine\n", 1).replace('\n', end));
        fs::write(folder.path("graph"), edited).unwrap();
        assert_eq!(Graph::load(folder.path("graph")).unwrap().to_string(), graph.to_string());
    }
}
