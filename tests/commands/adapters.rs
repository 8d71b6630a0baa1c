//! `--lora`.

use super::generating::writer;
use super::{Folder, assert_close};
use crate::models::fixture;
use gradloom::Tensor;
use gradloom::adapters::Lora;
use gradloom::files::read_tensors;
use gradloom::models::{Checkpoint, Model};
use std::fs;

/// Saves an adapter with which the head of [`writer`] stops after any token.
pub(super) fn save_silencer(model: &Folder, adapter: &Folder) {
    let base = Model::load(&Checkpoint::open(model.path("")).unwrap()).unwrap();
    let model =
        base.with_lora(&Lora::new(8).targets(["lm_head"]).modules_to_save(["ln_f"])).unwrap();
    let set = |name, shape: &[usize], value: fn(usize) -> f32| {
        let values = Vec::from_iter((0..shape.iter().product()).map(value));
        model.weights().get(name).unwrap().set(Tensor::new(&values, shape).unwrap()).unwrap();
    };
    set("transformer.ln_f.modules_to_save.bias", &[8], |_| 1.0);
    set("lm_head.lora_A.weight", &[8, 8], |_| 1.0);
    set("lm_head.lora_B.weight", &[8, 8], |at| f32::from(at / 8 == 1));
    model.save_adapter(adapter.path("")).unwrap();
}

#[test]
fn run_gives_pefts_logits_and_spares_the_adapter() {
    let folder = Folder::new();
    for (from, to) in [("gpt2_base", "model"), ("gpt2", "adapter")] {
        fs::create_dir(folder.path(to)).unwrap();
        for file in fs::read_dir(fixture("adapters").join(from)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path(to).join(file.file_name())).unwrap();
        }
    }
    let answer = read_tensors(folder.path("adapter/answer.safetensors")).unwrap();
    folder.write("in", [("input_ids", &answer["input_ids"])]);
    let run = "run model --backend cpu --input in --output";
    folder.succeeds(&format!("{run} out --lora adapter"));
    assert_close(&folder.read("out", "logits"), &answer["logits"].to_vec().unwrap(), 1e-4);
    let own = "adapter/adapter_model.safetensors";
    folder.fails(&format!("{run} {own} --lora adapter"), 1, "one of the adapter's files");
    folder.fails(&format!("{run} out --lora model"), 1, "adapter_config.json");
    folder.fails(&format!("{run} out --lora nothing"), 1, "neither an adapter's folder");
    folder.fails("run adapter --backend cpu --input in --output out", 1, "--lora");
}

#[test]
fn generate_and_the_text_commands_apply_it() {
    let (folder, adapter) = (writer(), Folder::new());
    save_silencer(&folder, &adapter);
    fs::create_dir(folder.path("tuned")).unwrap();
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(adapter.path(name), folder.path("tuned").join(name)).unwrap();
    }
    assert_eq!(folder.succeeds("generate . --prompt a --backend cpu"), " bé\n");
    assert_eq!(folder.succeeds("generate . --prompt a --backend cpu --lora tuned"), "\n");
    let [plain, tuned] = ["", "--lora tuned"]
        .map(|flag| folder.succeeds(&format!("embed . a --backend cpu {flag}")));
    assert_ne!(plain, tuned);
}
