//! Files that are broken, or ask for too much. `--nocapture` shows how long each refusal takes.

use super::{Folder, exits_with};
use crate::language::onnx::model::Attribute::{Integer, Text};
use crate::language::onnx::model::{Model, header};
use gradloom::DType::F32;
use gradloom::{Tensor, models};
use serde_json::{Value as Json, json};
use std::fs;
use std::process::Command;
use std::time::Instant;

/// Asserts that a run with 2 GiB of memory fails with each of the `words`, and leaves its output as
/// it was.
#[track_caller]
fn refuses(folder: &Folder, model: &str, words: &[&str]) {
    fs::write(folder.path("out"), "earlier").unwrap();
    let line = format!(
        "ulimit -v 2097152; exec \"$0\" run {model} --input in --output out --backend cpu \
         --threads 2"
    );
    let (mut command, began) = (Command::new("sh"), Instant::now());
    let output = exits_with(
        1,
        command.args(["-c", &line, env!("CARGO_BIN_EXE_gradloom")]).current_dir(&folder.0),
    );
    let message = String::from_utf8(output.stderr).unwrap();
    println!(
        "{:5} ms  {:.150}",
        began.elapsed().as_millis(),
        message.lines().next().unwrap_or_default()
    );
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{words:?} are not all in:\n{message}"
    );
    assert_eq!(fs::read(folder.path("out")).unwrap(), b"earlier");
}

/// A file of zeros that takes no room on the disk.
fn hollow(folder: &Folder, name: &str, bytes: u64) {
    fs::File::create(folder.path(name)).unwrap().set_len(bytes).unwrap();
}

#[test]
fn tensors() {
    let folder = Folder::with_model();
    let file = |header: Json, data: usize| {
        let header = header.to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
    };
    let entry = |shape: &[u64], span: [u64; 2]| {
        json!({
            "dtype": "F32", "shape": shape, "data_offsets": span,
        })
    };
    let good = || entry(&[1, 2], [0, 8]);
    for (bytes, cause) in [
        (Vec::new(), "in: it is not a whole safetensors file"),
        (
            u64::MAX.to_le_bytes().into(),
            "in: it is not a whole safetensors file: its header's length is impossible",
        ),
        (file(json!([]), 0), "in: it is not a whole safetensors file"),
        (file(json!({"x": good()}), 7), "\"x\" lies beyond its end"),
        (file(json!({"x": good()}), 9), "1 bytes follow the last tensor"),
        (file(json!({"x": good(), "z": good()}), 8), "\"z\" does not follow"),
        (
            file(json!({"x": entry(&[1, 3], [0, 8])}), 8),
            "in: tensor \"x\" is f32[1, 3], which does not fit",
        ),
        (file(json!({"x": entry(&[1 << 40, 1 << 40], [0, 8])}), 8), "in: tensor \"x\" is invalid"),
        (file(json!({"x": entry(&[1; 25], [0, 4])}), 4), "25 axes"),
        (
            file(json!({"x": {"dtype": "U16", "shape": [], "data_offsets": [0, 2]}}), 2),
            "\"x\" is U16",
        ),
        (file(json!({}), 0), "input \"x\" (f32[1, 2]) is missing"),
        (file(json!({"x": good(), "z": entry(&[], [8, 12])}), 12), "there is no input \"z\""),
        (
            file(json!({"x": entry(&[2, 1], [0, 8])}), 8),
            "input \"x\" must be f32[1, 2], not f32[2, 1]",
        ),
    ] {
        fs::write(folder.path("in"), bytes).unwrap();
        refuses(&folder, "model", &[cause]);
    }
    hollow(&folder, "in", 1 << 36);
    refuses(&folder, "model", &["in: it is not a whole safetensors file"]);

    fs::write(
        folder.path("in"),
        file(json!({"x": good(), "__metadata__": {"unknown": ["key"]}}), 8),
    )
    .unwrap();
    folder.succeeds("run model --input in --output out --backend cpu");
    folder.fails("run model --input in --output ./in", 1, "this is the input");
    folder.fails("emit model --format stablehlo --input in --weights ./in", 1, "this is the input");
}

#[test]
fn graphs() {
    let folder = Folder::with_model();
    let rule = "%1 = custom %0 %0 mode=forward : f32[] {\n%0 = input name=\"0\" : f32[]\n";
    let vast = |shape: &str| {
        format!("%1 = fill value=1 : f32[{shape}]\n%2 = cumsum %1 axis=0 : f32[{shape}]")
    };
    let paged = "%2 = custom %0 mode=forward : f32[1, 2] {\n%0 = input name=\"0\" : f32[1, 2]\n%1 \
                 = page %0 start=0 : f32[2]\n%2 = reshape %1 : f32[1, 2]\noutput \"0\" %2\n}";
    for (lines, words) in [
        (paged.into(), ["model: `page`", "internal to the compiler"]),
        (
            "%2 = dot %0 %0 axes=ac,bc->ab|a+1c=0..1 : f32[1, 1]".into(),
            ["model: `dot` with bands", "internal to the compiler"],
        ),
        (
            "%1 = neg %2 : f32[1, 2]\n%2 = neg %1 : f32[1, 2]".into(),
            ["model: line 3", "%2 is not defined above"],
        ),
        ("%2 = neg %0 fast=true : f32[1, 2]".into(), ["model: line 3", "neg takes no `fast`"]),
        (vast("4294967296, 4294967296"), ["model: line 3", "more than the limit"]),
        (vast("1000000, 1000000"), ["cannot allocate", "f32[1000000, 1000000]"]),
        (rule.repeat(10_000), ["model: line", "nest more than 64 deep"]),
    ] {
        let text = format!(
            "gradloom 1\n%0 = input name=\"x\" : f32[1, 2]\n{lines}\noutput \"y\" %2\nend\n"
        );
        fs::write(folder.path("model"), text).unwrap();
        refuses(&folder, "model", &words);
    }
    hollow(&folder, "model", 1 << 36);
    refuses(&folder, "model", &["model: it is larger than the limit of 256 MiB"]);
    refuses(&folder, "/dev/zero", &["/dev/zero: it is not a regular file"]);
}

#[test]
fn onnx() {
    let folder = Folder::with_model();
    let over_x = || Model::new(18).input("x", F32, "1 2").output("y");
    let with = |name: &str, values: &[i64]| {
        over_x().initializer(name, &Tensor::new(values, [values.len()]).unwrap())
    };
    hollow(&folder, "data", 1 << 36);
    for (model, cause) in [
        (over_x().node("y = Neg(z)", &[]).node("z = Neg(y)", &[]), "cycle"),
        (over_x().node("y = Neg(x)", &[("fast", Integer(1))]), "the attribute \"fast\" is unknown"),
        (
            over_x().stored(header("y", F32, &[1 << 40]).bytes(9, [0; 4])),
            "tensor \"y\": f32[1099511627776] takes",
        ),
        (over_x().stored(header("y", F32, &[1 << 40; 2])), "more than the limit"),
        (over_x().external("y", &[2], &[("location", "data")]), "takes 8 bytes"),
        (
            over_x().external("y", &[1 << 34], &[("location", "data")]),
            "tensor \"y\": the host cannot allocate",
        ),
        (
            with("shape", &[1 << 30; 2]).node("y = ConstantOfShape(shape)", &[]),
            "more than the limit",
        ),
        (
            with("long", &[1 << 30])
                .node("shape = ConstantOfShape(long)", &[])
                .node("y = Reshape(x, shape)", &[]),
            "65536 numbers",
        ),
        (
            with("sizes", &[1, 1 << 30])
                .node("y = Resize(x, , , sizes)", &[("mode", Text("cubic"))]),
            "more than the limit",
        ),
    ] {
        model.write(folder.0.path());
        refuses(&folder, "model.onnx", &["model.onnx: ", cause]);
    }
    fs::write(folder.path("model.onnx"), &over_x().to_bytes()[..20]).unwrap();
    refuses(&folder, "model.onnx", &["model.onnx: it is not a whole ONNX model"]);
    hollow(&folder, "model.onnx", 1 << 36);
    refuses(&folder, "model.onnx", &["model.onnx: it is larger than the limit of 2048 MiB"]);
}

#[test]
fn checkpoints() {
    let folder = Folder::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    models::Model::seeded(&config.to_string(), 0).unwrap().save(folder.path("llama")).unwrap();
    folder.write("in", [("input_ids", &Tensor::new(&[1, 2], [1, 2]).unwrap())]);
    let with = |key: &str, value: Json| {
        let mut config = config.clone();
        config[key] = value;
        config.to_string()
    };
    for (text, cause) in [
        (config.to_string()[..40].into(), "config.json: EOF"),
        ("[".repeat(100_000), "config.json: recursion limit"),
        ("[]".into(), "no model_type"),
        (with("hidden_size", json!(-8)), "hidden_size"),
        (with("vocab_size", json!(u64::MAX)), "embed_tokens"),
        (
            with("num_hidden_layers", json!(u64::MAX)),
            "\"model.layers.1.input_layernorm.weight\" is missing",
        ),
        (with("num_attention_heads", json!(0)), "0 attention heads"),
    ] {
        fs::write(folder.path("llama/config.json"), text).unwrap();
        refuses(&folder, "llama", &["llama", cause]);
    }
    hollow(&folder, "llama/config.json", 1 << 36);
    refuses(&folder, "llama", &["config.json: it is larger than the limit of 16 MiB"]);

    fs::write(folder.path("llama/config.json"), config.to_string()).unwrap();
    fs::rename(folder.path("llama/model.safetensors"), folder.path("llama/one")).unwrap();
    fs::write(
        folder.path("llama/model.safetensors.index.json"),
        r#"{"weight_map": {"a": "one", "b": "two"}}"#,
    )
    .unwrap();
    refuses(&folder, "llama", &["two: No such file"]);
    fs::copy(folder.path("llama/one"), folder.path("llama/two")).unwrap();
    refuses(&folder, "llama", &["two: tensor", "is in another shard too"]);
}
