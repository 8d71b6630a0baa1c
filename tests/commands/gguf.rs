//! A GGUF file as MODEL.

use super::{Folder, assert_close};
use crate::gguf::{SPLITS, fixture};
use gradloom::files::read_tensors;
use std::fs;

/// With the split model `qwen2` in `parts`, and its input as `in`.
pub fn split_model() -> Folder {
    let folder = Folder::new();
    fs::create_dir(folder.path("parts")).unwrap();
    for name in SPLITS {
        fs::copy(fixture(name), folder.path("parts").join(name)).unwrap();
    }
    fs::copy(fixture("answers.safetensors"), folder.path("answers")).unwrap();
    let ids = &read_tensors(folder.path("answers")).unwrap()["input_ids"];
    folder.write("in", [("input_ids", ids)]);
    folder
}

#[test]
fn it_runs_and_spares_its_own_files() {
    let folder = split_model();
    let run = format!("run parts/{} --input in --backend cpu --output", SPLITS[0]);
    folder.succeeds(&format!("{run} parts/out"));
    assert_close(&folder.read("parts/out", "logits"), &folder.read("answers", "qwen2"), 1e-4);
    folder.fails(&format!("{run} parts/{}", SPLITS[2]), 1, "one of the model's own files");
    folder.fails("explain parts/other.gguf", 1, "there is no such file");
}

#[test]
fn its_tokenizer_and_its_chat_template_are_used() {
    let folder = split_model();
    // The letters follow three special tokens.
    assert_eq!(folder.succeeds(&format!("tokenize parts/{} cab", SPLITS[1])), "5 3 4\n");
    let generate = format!("generate parts/{} --max-tokens 6 --backend cpu --prompt", SPLITS[0]);
    // The template puts a message between A and B.
    let chat = folder.succeeds(&format!("{generate} cab --chat"));
    assert_eq!(chat, folder.succeeds(&format!("{generate} AcabB")));
    assert_ne!(chat, folder.succeeds(&format!("{generate} cab")));
}

#[test]
fn a_quantised_matrix_has_a_gradient_by_its_name_in_transformers() {
    let folder = split_model();
    let name = "model.layers.0.mlp.up_proj.weight";
    let model = format!("parts/{}", SPLITS[0]);
    folder.succeeds(&format!("grad {model} --input in --output out --wrt {name} --backend cpu"));
    let gradient = folder.read("out", name);
    assert!(gradient.len() == 32 * 32 && gradient.iter().all(|own| own.is_normal()));
}
