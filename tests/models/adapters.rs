//! Adapters on models, against the folders and answers that `scripts/adapter_fixtures.py` got from
//! PEFT.

use super::{assert_close, assert_refused, device, fixture, heads, logits, model, prompt};
use gradloom::adapters::{Lora, SavedAdapter};
use gradloom::files::{read_tensors, write_tensors};
use gradloom::models::{Checkpoint, Generation, Model, Tokens};
use gradloom::nn::loss::cross_entropy;
use gradloom::optim::Optimiser;
use gradloom::{Backend, DType, Graph, Numerics, Parameter, Result, Target, Tensor, grad, trace};
use serde_json::{Value as Json, json};
use std::fs;
use tempfile::TempDir;

const CASES: [&str; 6] = ["patterns", "table", "whole", "gpt2", "classifier", "int4"];
const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";

fn base(case: &str) -> Model {
    match case {
        "gpt2" => model("adapters/gpt2_base"),
        "int4" => model("qwen3_5_int4"),
        "classifier" => {
            Model::load(&heads::checkpoint("BertForSequenceClassification", json!({}))).unwrap()
        }
        _ => model("llama"),
    }
}

fn saved(case: &str) -> Result<SavedAdapter> {
    SavedAdapter::open(fixture("adapters").join(case))
}

fn tensors(case: &str, file: &str) -> heads::Tensors {
    read_tensors(fixture("adapters").join(case).join(file)).unwrap()
}

/// Asserts that `model` gives PEFT's logits.
#[track_caller]
fn assert_answers(model: &Model, case: &str) {
    let answer = tensors(case, "answer.safetensors");
    let got = super::output(model, &device(Backend::Cpu), &[("input_ids", &answer["input_ids"])]);
    assert_close(&got, &answer["logits"].to_vec().unwrap(), case);
}

/// A step of training on five tokens, each of which is to be followed by itself.
fn step(model: &Model) -> Result<Graph> {
    let optimiser = Optimiser::adam(0.02).build(model.weights())?;
    let ids = Tensor::new(&[3, 1, 4, 1, 5], [1, 5])?;
    trace(|t| {
        let ids = t.constant(&ids);
        let loss =
            cross_entropy(t.training(model.weights(), || model.forward(Tokens::new(ids))), ids);
        optimiser.minimise(loss);
        t.output("loss", loss);
    })
}

#[test]
fn logits_and_gradients_are_pefts() -> Result<()> {
    for case in CASES {
        let model = base(case).with_adapter(&saved(case)?)?;
        let answer = tensors(case, "answer.safetensors");
        let trained = model.weights().trainable();
        let graph = trace(|t| {
            let logits = model.outputs(Tokens::new(t.constant(&answer["input_ids"]))).get("logits");
            t.output("logits", logits);
            for (own, gradient) in trained.iter().zip(grad((logits * logits).mean(..), &trained)) {
                t.output(own.name(), gradient);
            }
        })?;
        let backend = if case == "gpt2" { Backend::Gpu } else { Backend::Cpu };
        let outputs = graph.compile(&device(backend), Numerics::default())?.run([])?;
        // The answer has the ids besides.
        assert_eq!(outputs.iter().count(), answer.len() - 1, "{case}");
        for (name, got) in outputs.iter() {
            assert_close(&got.to_vec()?, &answer[name].to_vec()?, &format!("{case}: {name}"));
        }
    }
    Ok(())
}

#[test]
fn what_is_loaded_is_saved_as_peft_wrote_it() -> Result<()> {
    for case in ["patterns", "whole", "classifier"] {
        let folder = TempDir::new().unwrap();
        base(case).with_adapter(&saved(case)?)?.save_adapter(&folder)?;
        let bytes = |all: heads::Tensors| {
            Vec::from_iter(all.into_iter().map(|(name, own)| (name, own.to_bytes().unwrap())))
        };
        assert!(bytes(read_tensors(folder.path().join(TENSORS))?) == bytes(tensors(case, TENSORS)));
        assert_answers(&base(case).with_adapter(&SavedAdapter::open(&folder)?)?, case);
    }
    Ok(())
}

#[test]
fn a_new_adapter_changes_nothing_and_has_pefts_tensors() -> Result<()> {
    for (case, lora) in [
        ("gpt2", Lora::new(2).targets(["c_attn", "c_proj", "wpe", "lm_head"])),
        ("whole", Lora::new(2).targets(["v_proj"]).modules_to_save(["lm_head", "norm"])),
        ("table", Lora::new(2).targets(["embed_tokens", "k_proj"])),
        ("classifier", Lora::new(2).targets(["query", "value"]).modules_to_save(["classifier"])),
    ] {
        let (base, folder) = (base(case), TempDir::new().unwrap());
        let model = base.with_lora(&lora)?;
        assert_close(&logits(&model, &[3, 1, 4]), &logits(&base, &[3, 1, 4]), case);
        model.save_adapter(&folder)?;
        let shapes = |all: heads::Tensors| {
            let own = all.into_iter().filter(|(name, _)| !name.contains("base_layer"));
            Vec::from_iter(own.map(|(name, tensor)| (name, tensor.shape().to_vec())))
        };
        let got = shapes(read_tensors(folder.path().join(TENSORS))?);
        assert_eq!(got, shapes(tensors(case, TENSORS)), "{case}");
    }
    Ok(())
}

#[test]
fn training_changes_only_the_adapter_which_then_loads_again() -> Result<()> {
    for name in ["llama", "gpt2_int4"] {
        let base = model(name);
        let before = logits(&base, &prompt(5));
        let model = base.with_lora(&Lora::new(3).alpha(2.5).rank_stabilised().dropout(0.1))?;
        let step = step(&model)?.compile(&device(Backend::Cpu), Numerics::default())?;
        let losses =
            Vec::from_iter((0..12).map(|_| step.run([]).unwrap().scalar::<f32>("loss").unwrap()));
        assert!(losses[11] < losses[0] / 2.0, "{name}: {losses:?}");
        assert_eq!(logits(&base, &prompt(5)), before);

        let folder = TempDir::new().unwrap();
        model.save_adapter(&folder)?;
        let loaded = base.with_adapter(&SavedAdapter::open(&folder)?)?;
        assert_close(&logits(&loaded, &prompt(5)), &logits(&model, &prompt(5)), name);
    }
    Ok(())
}

#[test]
fn no_step_forms_a_matrix_or_its_gradient() -> Result<()> {
    let llama = json!({
        "model_type": "llama", "vocab_size": 64, "hidden_size": 1024, "intermediate_size": 1024,
        "num_hidden_layers": 2, "num_attention_heads": 4, "tie_word_embeddings": true,
    });
    let gpt2 = json!({
        "model_type": "gpt2", "vocab_size": 64, "n_embd": 1024, "n_inner": 1024, "n_layer": 2,
        "n_head": 4,
    });
    let int4 = json!({"quant_method": "gptq", "bits": 4, "group_size": 128});
    for (mut config, key, value) in [
        (gpt2, "dtype", json!("float32")),
        (llama.clone(), "dtype", json!("bfloat16")),
        (llama, "quantization_config", int4),
    ] {
        config[key] = value;
        let model = Model::seeded(&config.to_string(), 0)?.with_lora(&Lora::new(2))?;
        let graph = step(&model)?;
        let plan = graph.plan(Target::Subgroups, Numerics::default())?;
        let bytes = |own: &Parameter| own.shape().iter().product::<usize>() * own.dtype().size();
        let besides = plan.peak_bytes() - graph.parameters().map(bytes).sum::<usize>();
        assert!(besides < 4 * 1024 * 1024, "{config}: {besides} bytes would hold a matrix");
        // Even fused, a gradient or a sum would need a product that gives a whole matrix.
        let text = plan.to_ir();
        let products = Vec::from_iter(text.lines().filter(|line| line.contains("= dot ")));
        assert!(products.len() > 50, "{text}");
        for line in products {
            let shape = line.rsplit_once("f32[").unwrap().1.split_once(']').unwrap().0;
            let count: usize = shape.split(", ").map(|own| own.parse::<usize>().unwrap()).product();
            assert!(count < 1024 * 64, "{config}: {line}");
        }
    }
    Ok(())
}

#[test]
fn merging_keeps_the_results_and_unties_what_differs() -> Result<()> {
    let cpu = device(Backend::Cpu);
    let wide = Model::load(&Checkpoint::open(fixture("llama"))?.widened())?;
    for case in &CASES[..5] {
        let base = if matches!(*case, "gpt2" | "classifier") { base(case) } else { wide.clone() };
        let model = base.with_adapter(&saved(case)?)?;
        let folder = TempDir::new().unwrap();
        let merged = model.merged(&cpu)?;
        merged.save(&folder)?;
        assert_answers(&Model::load(&Checkpoint::open(&folder)?)?, case);
        assert_answers(&model, case);
        assert_refused(model.save(&folder), "has an adapter");
    }
    let halves = base("patterns").with_adapter(&saved("patterns")?)?.merged(&cpu)?;
    assert_eq!(halves.weights().get("model.layers.0.mlp.up_proj.weight")?.dtype(), DType::BF16);
    let quantised = base("int4").with_adapter(&saved("int4")?)?;
    assert_refused(quantised.merged(&cpu), "in_proj_qkv\", which is quantised");
    let tied = wide.with_adapter(&saved("table")?)?;
    assert_refused(tied.adapter().unwrap().merge(&cpu), "an embedding and a linear layer share");
    Ok(())
}

#[test]
fn a_decoder_applies_the_adapter_as_it_is_now() -> Result<()> {
    for case in ["table", "gpt2", "int4"] {
        let model = base(case).with_adapter(&saved(case)?)?;
        let mut decoder = model.decoder(&device(Backend::Cpu), Numerics::default())?;
        let mut tokens = prompt(4);
        for _ in 0..2 {
            let start = tokens.len();
            let generation = Generation::new(3).keep_logits();
            let mut continuation = decoder.generate(&tokens, &generation)?;
            tokens.extend(continuation.by_ref().collect::<Result<Vec<_>>>()?);
            let wanted = logits(&model, &tokens);
            let last = &wanted[(start + 1) * super::VOCABULARY..][..super::VOCABULARY];
            assert_close(&continuation.logits().unwrap().to_vec()?, last, case);
            // The cache is now that of another adapter.
            for own in model.weights().all() {
                own.set(Tensor::normal(own.shape(), 0.1, 1)?)?;
            }
        }
    }
    Ok(())
}

/// The adapter `"patterns"` on its base, after a `change` to its files.
fn changed(change: impl FnOnce(&mut Json, &mut heads::Tensors)) -> Result<Model> {
    changed_on(&base("patterns"), change)
}

fn changed_on(base: &Model, change: impl FnOnce(&mut Json, &mut heads::Tensors)) -> Result<Model> {
    let config = fs::read(fixture("adapters/patterns").join(CONFIG)).unwrap();
    let (mut config, mut all) =
        (serde_json::from_slice(&config).unwrap(), tensors("patterns", TENSORS));
    change(&mut config, &mut all);
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(CONFIG), format!("\u{feff}{config}")).unwrap();
    write_tensors(folder.path().join(TENSORS), all.iter().map(|(name, own)| (&**name, own)))?;
    base.with_adapter(&SavedAdapter::open(&folder)?)
}

#[test]
fn matrices_for_a_layer_that_is_not_run_are_left_out() -> Result<()> {
    let matrix = Tensor::full(DType::F32, [2, 2], 1.0)?;
    let mut weights = vec![("tower.query.weight".to_string(), matrix.clone())];
    for shard in 1..=2 {
        let file = fixture("llama").join(format!("model-0000{shard}-of-00002.safetensors"));
        weights.extend(read_tensors(file)?);
    }
    let config = fs::read_to_string(fixture("llama/config.json")).unwrap();
    let with_tower = Model::load(&Checkpoint::new(&config, weights)?)?;
    let add = |_: &mut Json, all: &mut heads::Tensors| {
        for factor in ["A", "B"] {
            all.insert(
                format!("base_model.model.tower.query.lora_{factor}.weight"),
                matrix.clone(),
            );
        }
    };
    assert_answers(&changed_on(&with_tower, add)?, "patterns");
    assert_refused(changed(add), "no layer for 2 of");
    Ok(())
}

#[test]
fn settings_that_are_not_honoured_are_refused_by_name() {
    for (key, value) in [
        ("peft_type", json!("IA3")),
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("init_lora_weights", json!("pissa")),
        ("layer_replication", json!([[0, 1], [0, 2]])),
        ("target_parameters", json!(["experts.down_proj"])),
        ("alora_invocation_tokens", json!([1])),
        ("a_later_variant", json!({"on": true})),
        ("alpha_pattern", json!({"(?!q)_proj": 1})),
        ("lora_alpha", json!("8")),
        ("lora_dropout", json!(1.5)),
    ] {
        assert_refused(changed(|config, _| config[key] = value), key);
    }
}

#[test]
fn tensors_that_do_not_fit_are_refused() -> Result<()> {
    const LAYER: &str = "base_model.model.model.layers.0.self_attn.q_proj";
    let without = |all: &mut heads::Tensors| all.remove(&format!("{LAYER}.lora_B.weight")).unwrap();
    assert_refused(changed(|_, all| drop(without(all))), "q_proj.lora_B.weight\" is missing");
    assert_refused(changed(|config, _| config["r"] = json!(4)), "need floats of shape [4, ");
    assert_refused(changed(|_, all| all.clear()), "no LoRA matrices");
    let zeros = Tensor::full(DType::F32, [32], 0.0)?;
    for (ending, cause) in [
        ("lora_magnitude_vector", "no layer for 1 of"),
        ("base_layer.bias", "not among modules_to_save"),
    ] {
        let added = changed(|_, all| drop(all.insert(format!("{LAYER}.{ending}"), zeros.clone())));
        assert_refused(added, cause);
    }
    assert_refused(base("gpt2").with_adapter(&saved("patterns")?), "no layer for 28 of");
    Ok(())
}

#[test]
fn options_that_make_no_sense_are_refused() -> Result<()> {
    let base = base("int4");
    for (lora, cause) in [
        (Lora::new(0), "rank must be positive"),
        (Lora::new(usize::MAX), "lora_A"),
        (Lora::new(1).alpha(f64::NAN), "alpha"),
        (Lora::new(1).dropout(1.0), "dropout"),
        (Lora::new(1).targets(["q_proj", "proj"]), "called \"proj\""),
        (Lora::new(1).targets([""; 0]), "no layer to adapt"),
        (Lora::new(1).modules_to_save(["classifier"]), "no module \"classifier\""),
        (Lora::new(1).modules_to_save(["q_proj"]), "quantised"),
    ] {
        assert_refused(base.with_lora(&lora), cause);
    }
    assert_refused(base.with_lora(&Lora::new(1))?.with_lora(&Lora::new(1)), "adapter already");
    assert_refused(base.save_adapter("nowhere"), "no adapter");
    Ok(())
}
