//! Fine-tuned heads and the row of the padding token, against transformers' answers.

use super::{assert_close, assert_refused, device, fixture, logits, prompt};
use gradloom::files::read_tensors;
use gradloom::models::{Checkpoint, Model, Tokens};
use gradloom::nn::{Linear, loss};
use gradloom::optim::Optimiser;
use gradloom::{Backend, DType, Device, Numerics, Outputs, Result, Tensor, grad, trace};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

pub type Tensors = BTreeMap<String, Tensor>;

/// The config of each class in the fixture.
pub fn configs() -> BTreeMap<String, Json> {
    serde_json::from_slice(&std::fs::read(fixture("heads/configs.json")).unwrap()).unwrap()
}

/// The fixture's tensors under `prefix`.
pub fn part(prefix: &str) -> Tensors {
    let all = read_tensors(fixture("heads/tensors.safetensors")).unwrap();
    all.into_iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.into(), tensor)))
        .collect()
}

/// The checkpoint of `class`, with `changes` to its config.
pub fn checkpoint(class: &str, changes: Json) -> Checkpoint {
    let mut config = configs()[class].clone();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Checkpoint::new(&config.to_string(), part(&format!("{class}/weights/"))).unwrap()
}

fn run(model: &Model, device: &Device) -> Result<Outputs> {
    let inputs = part("inputs/");
    let named = || inputs.iter().map(|(name, tensor)| (&**name, tensor));
    model.graph(named())?.compile(device, Numerics::default())?.run(named())
}

#[test]
fn every_head_of_every_family_gives_transformers_outputs() -> Result<()> {
    let (cpu, gpu) = (device(Backend::Cpu), device(Backend::Gpu));
    for class in configs().keys() {
        let model = Model::load(&checkpoint(class, json!({})))?;
        assert!(!model.is_language_model(), "{class}");
        let is_on_gpu =
            ["BertForQuestionAnswering", "Qwen3ForSequenceClassification"].contains(&&**class);
        let outputs = run(&model, if is_on_gpu { &gpu } else { &cpu })?;
        let answers = part(&format!("{class}/outputs/"));
        assert!(!answers.is_empty(), "{class}");
        for (name, wanted) in answers {
            assert_eq!(outputs.get(&name)?.shape(), wanted.shape(), "{name} of {class}");
            assert_close(
                &outputs.get(&name)?.to_vec()?,
                &wanted.to_vec()?,
                &format!("{name} of {class}"),
            );
        }
    }
    Ok(())
}

/// GPT-2 is the family that trains that row in transformers too.
#[test]
fn the_gradient_of_the_table_is_transformers_in_the_row_of_the_padding_too() -> Result<()> {
    let inputs = part("inputs/");
    for class in configs().keys().filter(|class| class.ends_with("ForTokenClassification")) {
        let model = Model::load(&checkpoint(class, json!({})).widened())?;
        let (name, wanted) = part(&format!("{class}/gradient/")).pop_first().unwrap();
        let table = model.weights().get(&name)?;
        let graph = trace(|t| {
            let tokens = Tokens::new(t.constant(&inputs["input_ids"]))
                .mask(t.constant(&inputs["attention_mask"]));
            t.output(
                "gradient",
                grad(model.outputs(tokens).get("logits").sum(..), t.parameter(&table)),
            );
        })?;
        let outputs = graph.compile(&Device::reference(), Numerics::default())?.run([])?;
        let got = outputs.get("gradient")?.to_vec::<f32>()?;
        assert_close(&got, &wanted.to_vec()?, class);
        assert_eq!(got[2 * 8..3 * 8] == [0.0; 8], !class.starts_with("GPT2"), "{class}");
    }
    Ok(())
}

#[test]
fn a_classifier_keeps_the_hidden_state_that_its_encoder_has_under_a_pretraining_head() -> Result<()>
{
    let class = "BertForSequenceClassification";
    let classifier = Model::load(&checkpoint(class, json!({})))?;
    let outputs = run(&classifier, &Device::reference())?;
    assert_eq!(
        Vec::from_iter(outputs.iter().map(|(name, _)| name)),
        ["logits", "last_hidden_state"]
    );
    let hidden = outputs.get("last_hidden_state")?.to_vec::<f32>()?;
    for classes in [
        json!(["BertForMaskedLM"]),
        json!(["BertForPreTraining"]),
        json!(["BertModel"]),
        json!(null),
    ] {
        let encoder = Model::load(&checkpoint(class, json!({"architectures": classes})))?;
        let outputs = run(&encoder, &Device::reference())?;
        assert_eq!(outputs.iter().count(), 1);
        assert_eq!(outputs.get("last_hidden_state")?.to_vec::<f32>()?, hidden);
    }
    trace(|t| {
        assert_eq!(
            classifier.forward(Tokens::new(t.input("ids", DType::I32, [2, 5]))).shape(),
            [2, 5, 8]
        )
    })?;
    Ok(())
}

#[test]
fn a_seeded_model_has_the_names_that_transformers_gives_its_class() -> Result<()> {
    for (class, config) in configs().iter().filter(|(class, _)| {
        ["Llama", "GPT2For", "Mistral", "Phi3", "Gemma3", "Qwen3Moe", "Roberta", "DistilBert"]
            .iter()
            .any(|stem| class.starts_with(stem))
    }) {
        let names = Vec::from_iter(part(&format!("{class}/weights/")).into_keys());
        assert_eq!(Model::seeded(&config.to_string(), 0)?.inventory().seeded(), names, "{class}");
    }
    Ok(())
}

#[test]
fn heads_that_are_not_supported_or_not_there_are_refused() {
    let (bert, llama) = ("BertForTokenClassification", "LlamaForTokenClassification");
    for (class, classes, cause) in [
        (bert, json!(["BertForMultipleChoice"]), "head of \"BertForMultipleChoice\""),
        (bert, json!(["BertLMHeadModel"]), "head of \"BertLMHeadModel\""),
        (llama, json!(["LlamaRewardModel"]), "head of \"LlamaRewardModel\""),
        (bert, json!(["BertModel", bert]), "different heads"),
        (bert, json!(["BertForQuestionAnswering"]), "\"qa_outputs.weight\" is missing"),
        (bert, json!(["BertForSequenceClassification"]), "\"bert.pooler.dense.weight\" is missing"),
    ] {
        assert_refused(Model::load(&checkpoint(class, json!({"architectures": classes}))), cause);
    }
    assert_refused(
        Model::load(&checkpoint(bert, json!({"num_labels": 4}))),
        "needs floats of shape [4, 8]",
    );
    assert_refused(
        Model::load(&checkpoint(bert, json!({"pad_token_id": "pad"}))),
        "pad_token_id is \"pad\"",
    );
}

#[test]
fn a_decoder_with_no_padding_token_classifies_one_sequence_by_its_last_token() -> Result<()> {
    let class = "LlamaForSequenceClassification";
    let model = Model::load(&checkpoint(class, json!({"pad_token_id": null})))?;
    assert_refused(run(&model, &Device::reference()), "no pad_token_id");
    let wanted = part(&format!("{class}/outputs/"))["logits"].to_vec::<f32>()?;
    assert_close(&logits(&model, &[5, 2, 7, 9, 4]), &wanted[..3], "one sequence");
    let spelt_as_float = Model::load(&checkpoint(class, json!({"pad_token_id": 2.0})))?;
    assert_close(
        &run(&spelt_as_float, &Device::reference())?.get("logits")?.to_vec()?,
        &wanted,
        "2.0",
    );
    Ok(())
}

#[test]
fn an_adapter_is_refused_in_a_folder_and_among_the_weights() -> Result<()> {
    let (class, folder) = ("Qwen3Model", tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("adapter_config.json"), r#"{"peft_type": "LORA"}"#).unwrap();
    assert_refused(Checkpoint::open(&folder), "PEFT adapter");
    Model::load(&checkpoint(class, json!({})))?.save(&folder)?;
    assert_refused(Checkpoint::open(&folder), "PEFT adapter");

    let mut tensors = part(&format!("{class}/weights/"));
    tensors.insert(
        "layers.0.self_attn.q_proj.lora_A.weight".into(),
        Tensor::full(DType::F32, [2, 8], 1.0)?,
    );
    assert_refused(
        Model::load(&Checkpoint::new(&configs()[class].to_string(), tensors)?),
        "LoRA adapter",
    );
    Ok(())
}

#[test]
fn a_layer_with_the_names_of_the_head_shares_its_parameters_and_trains_them() -> Result<()> {
    let model = Model::load(&checkpoint("BertForTokenClassification", json!({})).widened())?;
    let place = model.weights().at("classifier");
    assert_refused(Linear::new(&place, 8, 5), "the model's own \"classifier.weight\" is f32[3, 8]");
    let (head, before) = (Linear::new(&place, 8, 3)?, logits(&model, &[1, 4]));
    assert_refused(Linear::new(&place, 8, 3), "already a parameter");

    let (optimiser, ids) = (Optimiser::sgd(0.1).build(&place)?, Tensor::new(&[1, 4], [1, 2])?);
    let step = trace(|t| {
        let own = head.forward(model.forward(Tokens::new(t.constant(&ids))));
        optimiser.minimise(loss::cross_entropy(own, t.full(DType::I32, [1, 2], 0)));
        t.output("logits", own);
    })?;
    let outputs = step.compile(&Device::reference(), Numerics::default())?.run([])?;
    assert_close(&outputs.get("logits")?.to_vec()?, &before, "the layer");
    assert!(logits(&model, &[1, 4])[0] > before[0] + 0.01);
    Ok(())
}

#[test]
fn gpt2_takes_the_usual_names_of_its_sizes_over_its_own() -> Result<()> {
    let own = json!({
        "model_type": "gpt2", "vocab_size": 40, "n_embd": 24, "n_layer": 2, "n_head": 3,
        "n_positions": 9,
    });
    let usual = json!({
        "model_type": "gpt2", "vocab_size": 40, "hidden_size": 24, "num_hidden_layers": 2,
        "num_attention_heads": 3, "max_position_embeddings": 9, "n_head": 6,
    });
    let (own, usual) = (Model::seeded(&own.to_string(), 0)?, Model::seeded(&usual.to_string(), 0)?);
    assert_eq!(usual.max_length(), 9);
    assert_eq!(logits(&usual, &prompt(5)), logits(&own, &prompt(5)));
    Ok(())
}

#[test]
fn a_seeded_distilbert_may_have_fixed_sinusoidal_positions() -> Result<()> {
    let config = json!({
        "model_type": "distilbert", "dim": 4, "n_heads": 1, "n_layers": 0,
        "sinusoidal_pos_embds": true,
    });
    let model = Model::seeded(&config.to_string(), 0)?;
    let table = model.weights().get("distilbert.embeddings.position_embeddings.weight")?;
    let wanted = [3f32.sin(), 3f32.cos(), 0.03f32.sin(), 0.03f32.cos()];
    assert_close(&table.get()?.to_vec()?[12..16], &wanted, "position 3");
    assert!(model.weights().trainable().iter().all(|other| other.name() != table.name()));
    Ok(())
}
