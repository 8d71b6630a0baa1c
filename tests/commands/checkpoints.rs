//! Hugging Face checkpoint folders.

use super::{Folder, assert_close};
use gradloom::models::Model;
use gradloom::{DType, Parameter, Tensor};
use serde_json::json;
use std::collections::BTreeMap;
use std::fs;

const RUN: &str = "run . --input in --output out";
const WIDTH: usize = 16;

fn config() -> serde_json::Value {
    json!({
        "model_type": "bert", "vocab_size": 50, "hidden_size": WIDTH, "num_hidden_layers": 2,
        "num_attention_heads": 2, "intermediate_size": 24, "max_position_embeddings": 9,
    })
}

/// Far larger than an untrained model's, so that every layer matters.
fn weights() -> Vec<(String, Tensor)> {
    let weight = |(parameter, seed): (&Parameter, u64)| {
        (parameter.name().into(), Tensor::normal(parameter.shape(), 0.4, seed).unwrap())
    };
    Model::seeded(&config().to_string(), 0)
        .unwrap()
        .weights()
        .all()
        .iter()
        .zip(0..)
        .map(weight)
        .collect()
}

fn ids<const LENGTH: usize>(values: [i64; LENGTH]) -> Tensor {
    Tensor::new(&values, [1, LENGTH]).unwrap()
}

fn store(folder: &Folder, file: &str, weights: &[(String, Tensor)]) {
    folder.write(file, weights.iter().map(|(name, tensor)| (&**name, tensor)));
}

pub fn checkpoint() -> Folder {
    let folder = Folder::new();
    fs::write(folder.path("config.json"), config().to_string()).unwrap();
    store(&folder, "model.safetensors", &weights());
    folder.write("in", [("input_ids", &ids([3, 49, 0]))]);
    folder
}

pub fn hidden_state(folder: &Folder, flags: &str) -> Vec<f32> {
    folder.succeeds(&format!("{RUN} {flags}"));
    folder.read("out", "last_hidden_state")
}

#[test]
fn the_gpu_agrees_with_exact() {
    let folder = checkpoint();
    let exact = hidden_state(&folder, "--numerics exact");
    assert_close(&hidden_state(&folder, "--backend gpu"), &exact, 2e-5);
    assert_close(&hidden_state(&folder, "--backend gpu --limits webgpu"), &exact, 2e-5);
}

#[test]
fn masked_padding_changes_no_other_token() {
    let folder = checkpoint();
    let alone = hidden_state(&folder, "");
    let padded = ids([3, 49, 0, 7, 7]);
    folder.write("in", [("input_ids", &padded), ("attention_mask", &ids([1, 1, 1, 0, 0]))]);
    assert_close(&hidden_state(&folder, "")[..3 * WIDTH], &alone, 2e-5);
    folder.write("in", [("input_ids", &padded)]);
    assert!(hidden_state(&folder, "").iter().zip(&alone).any(|(a, b)| (a - b).abs() > 1e-3));
}

#[test]
fn shards_prefixes_and_old_names_give_the_same_model() {
    let folder = checkpoint();
    let whole = hidden_state(&folder, "");
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    let rename = |(name, tensor): (String, Tensor)| {
        (format!("bert.{}", name.replace("Norm.weight", "Norm.gamma")), tensor)
    };
    let mut index = BTreeMap::new();
    for (number, shard) in Vec::from_iter(weights().into_iter().map(rename)).chunks(15).enumerate()
    {
        store(&folder, &format!("shard{number}"), shard);
        index.extend(shard.iter().map(|(name, _)| (name.clone(), format!("shard{number}"))));
    }
    let write_index = |index: &BTreeMap<_, _>| {
        fs::write(
            folder.path("model.safetensors.index.json"),
            json!({ "weight_map": index }).to_string(),
        )
        .unwrap();
    };
    write_index(&index);
    assert_eq!(hidden_state(&folder, ""), whole);

    index.insert("stray".into(), "../shard0".into());
    write_index(&index);
    folder.fails(RUN, 1, "outside the checkpoint's folder");
}

#[test]
fn a_config_that_does_not_fit_is_refused_with_its_cause() {
    let folder = checkpoint();
    let changes = [
        ("model_type", json!("t5"), "\"t5\" is not supported"),
        ("num_attention_heads", json!(0), "does not divide into 0 heads"),
        (
            "num_hidden_layers",
            json!(3),
            "\"encoder.layer.2.attention.self.query.weight\" is missing",
        ),
        ("intermediate_size", json!(25), "is f32[24, 16], but the config needs"),
        ("hidden_act", json!("swiglu"), "swiglu"),
        ("position_embedding_type", json!("relative_key"), "\"relative_key\" is not supported"),
    ];
    for (key, value, cause) in changes {
        let mut config = config();
        config[key] = value;
        fs::write(folder.path("config.json"), config.to_string()).unwrap();
        folder.fails(RUN, 1, cause);
    }
}

#[test]
fn tokens_that_the_model_does_not_have_are_refused() {
    let folder = checkpoint();
    for (tokens, cause) in [
        (ids([50]), "holds 50"),
        (ids([-1]), "holds -1"),
        (ids([0; 10]), "more than the model's 9"),
    ] {
        folder.write("in", [("input_ids", &tokens)]);
        folder.fails(RUN, 1, cause);
    }
}

#[test]
fn dim_sizes_the_seeded_inputs() {
    let folder = checkpoint();
    assert!(folder.succeeds("emit . --format ir").contains("i32[1, 9]"));
    assert!(
        folder
            .succeeds("emit . --format ir --dim batch_size=3 --dim sequence_length=5")
            .contains("i32[3, 5]")
    );
    folder.fails("explain . --dim batch=3", 1, "it has [\"batch_size\", \"sequence_length\"]");
}

#[test]
fn explain_gives_the_memory_of_weights_activations_and_cache() {
    let folder = Folder::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1,
        "num_attention_heads": 2, "intermediate_size": 24, "tie_word_embeddings": true,
        "dtype": "bfloat16",
    });
    Model::seeded(&config.to_string(), 0).unwrap().save(folder.path("")).unwrap();
    let explain = "explain . --backend cpu --dim sequence_length=200";
    let plan: serde_json::Value =
        serde_json::from_str(&folder.succeeds(&format!("{explain} --format json"))).unwrap();
    let weights = 2 * 16 * (50 + 4 * 16 + 3 * 24) + 4 * 3 * 16;
    let activations = plan["peak_bytes"].as_u64().unwrap() - weights;
    assert!(activations > 4 * 200 * 50);
    assert_eq!(
        plan["memory"],
        json!({
            "tokens": 200, "weight_bytes": weights, "activation_bytes": activations,
            "cache_bytes": 4 * 2 * 256 * 16,
        })
    );
    assert!(
        folder.succeeds(explain).starts_with("memory for 200 tokens: weights 0.0 MiB, activations")
    );
}

#[test]
fn the_gradient_of_a_half_weight_is_f32() {
    let folder = checkpoint();
    let halves =
        weights().into_iter().map(|(name, tensor)| (name, tensor.cast(DType::F16).unwrap()));
    store(&folder, "model.safetensors", &Vec::from_iter(halves));
    let name = "encoder.layer.1.output.dense.weight";
    folder.succeeds(&format!("grad . --input in --output out --wrt {name} --backend cpu"));
    assert!(folder.read("out", name).iter().any(|&slope| slope != 0.0));
}

#[test]
fn a_classifier_gives_logits_beside_the_hidden_state_and_verbose_lists_what_is_unused() {
    let folder = checkpoint();
    let hidden = hidden_state(&folder, "--backend cpu");
    let mut config = config();
    config["architectures"] = json!(["BertForTokenClassification"]);
    fs::write(folder.path("config.json"), config.to_string()).unwrap();
    // Both labels score the sum of the hidden state, the second one more.
    let head = [
        ("classifier.weight".into(), Tensor::full(DType::F32, [2, WIDTH], 1.0).unwrap()),
        ("classifier.bias".into(), Tensor::new(&[0f32, 1.0], [2]).unwrap()),
        ("stray".into(), Tensor::scalar(0f32)),
    ];
    store(&folder, "model.safetensors", &[weights(), head.into()].concat());
    assert_close(&hidden_state(&folder, "--backend cpu"), &hidden, 2e-5);
    let sums = hidden.chunks(WIDTH).map(|token| token.iter().sum::<f32>());
    assert_close(
        &folder.read("out", "logits"),
        &Vec::from_iter(sums.flat_map(|sum| [sum, sum + 1.0])),
        2e-5,
    );

    let log = folder.command(&format!("{RUN} --backend cpu --verbose")).output().unwrap().stderr;
    assert!(String::from_utf8(log).unwrap().contains("left unused in the checkpoint: [\"stray\"]"));
}

#[test]
fn an_output_replaces_no_file_of_the_folder_but_an_earlier_output() {
    let folder = checkpoint();
    fs::create_dir(folder.path("2_Dense")).unwrap();
    let mut parts =
        vec!["tokenizer.json", "generation_config.json", "spm.model", "2_Dense/model.safetensors"];
    for part in &parts {
        fs::write(folder.path(part), "kept").unwrap();
    }
    #[cfg(unix)]
    {
        fs::write(folder.path("blob"), "kept").unwrap();
        std::os::unix::fs::symlink("blob", folder.path("modules.json")).unwrap();
        parts.extend(["blob", "modules.json"]);
    }
    for part in parts {
        for command in ["run . --input in --output", "emit . --format stablehlo --weights"] {
            folder.fails(&format!("{command} {part}"), 1, "one of the model's own files");
        }
        assert_eq!(fs::read_to_string(folder.path(part)).unwrap(), "kept");
    }
    folder.fails(
        "run . --input in --output adapter_config.json",
        1,
        "one of the model's own files",
    );
    for output in ["out.bin", "out.bin", "out.safetensors", "out.safetensors"] {
        folder.succeeds(&format!("run . --input in --output {output} --backend cpu"));
    }
}

#[test]
fn position_ids_move_the_tokens() {
    let folder = checkpoint();
    let usual = hidden_state(&folder, "--backend cpu");
    let placed = |positions| {
        folder.write("in", [("input_ids", &ids([3, 49, 0])), ("position_ids", &ids(positions))]);
        hidden_state(&folder, "--backend cpu")
    };
    assert_eq!(placed([0, 1, 2]), usual);
    assert_ne!(placed([8, 1, 2]), usual);
}
