//! What a checkpoint takes to load, and what it is refused for.

use super::{assert_close, assert_refused, device, fixture, logits, model, prompt};
use gradloom::files::read_tensors;
use gradloom::models::{Checkpoint, Model, Tokens};
use gradloom::optim::Optimiser;
use gradloom::{Backend, DType, Numerics, Result, Target, Tensor, grad, trace};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

/// A fixture, after a change to its config or its tensors.
fn changed(
    name: &str,
    change: impl FnOnce(&mut Json, &mut BTreeMap<String, Tensor>),
) -> Result<Model> {
    let mut config =
        serde_json::from_slice(&std::fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
    let mut tensors = read_tensors(fixture(name).join("model.safetensors"))?;
    change(&mut config, &mut tensors);
    Model::load(&Checkpoint::new(&config.to_string(), tensors)?)
}

#[test]
fn matrices_stay_half_unless_they_are_widened_for_training() -> Result<()> {
    let (half, wide) =
        (model("llama"), Model::load(&Checkpoint::open(fixture("llama"))?.widened())?);
    assert!(
        half.weights()
            .all()
            .iter()
            .all(|weight| weight.shape().len() == 1 || weight.dtype() == DType::BF16)
    );
    assert_refused(Optimiser::sgd(0.1).build(half.weights()), "widened");
    Optimiser::sgd(0.1).build(wide.weights())?;
    assert_close(&logits(&wide, &prompt(4)), &logits(&half, &prompt(4)), "widened");
    Ok(())
}

#[test]
fn a_saved_model_loads_as_it_was_and_a_quantised_one_is_refused() -> Result<()> {
    for name in ["llama", "qwen3_5", "gliner"] {
        let (model, folder) = (model(name), tempfile::tempdir().unwrap());
        model.save(&folder)?;
        let again = Model::load(&Checkpoint::open(&folder)?)?;
        assert_eq!(logits(&again, &prompt(4)), logits(&model, &prompt(4)), "{name}");
    }
    let folder = tempfile::tempdir().unwrap();
    assert_refused(model("gpt2_int4").save(&folder), "quantised");
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
    Ok(())
}

#[test]
fn a_model_far_larger_than_memory_can_be_planned() -> Result<()> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 1 << 18,
        "intermediate_size": 1 << 18, "num_attention_heads": 1 << 11, "dtype": "bfloat16",
    });
    let (model, ids) = (Model::seeded(&config.to_string(), 0)?, Tensor::new(&[1], [1, 1])?);
    let graph = model.graph([("input_ids", &ids)])?;
    assert!(device(Backend::Cpu).plan(&graph, Numerics::default())?.peak_bytes() > 14 << 37);
    Ok(())
}

#[test]
fn seeded_int4_layers_stay_packed_in_a_plan() -> Result<()> {
    let float = json!({
        "model_type": "llama", "vocab_size": 8, "num_hidden_layers": 8, "hidden_size": 512,
        "intermediate_size": 512,
    });
    let mut packed = float.clone();
    packed["quantization_config"] = json!({"quant_method": "gptq", "bits": 4, "group_size": 128});
    let ids = Tensor::new(&[1], [1, 1])?;
    let [float, packed] = [float, packed].map(|config| {
        let graph =
            Model::seeded(&config.to_string(), 0).unwrap().graph([("input_ids", &ids)]).unwrap();
        graph.plan(Target::WebGpu, Numerics::default()).unwrap().peak_bytes()
    });
    assert!(packed * 5 < float, "{packed} against {float}");
    Ok(())
}

#[test]
fn gradients_pass_through_quantised_layers_and_leave_them_alone() -> Result<()> {
    let model = Model::load(&Checkpoint::open(fixture("gpt2_int4"))?.widened())?;
    let trainable = model.weights().trainable();
    assert!(
        trainable
            .iter()
            .all(|weight| weight.name().ends_with(".weight") || weight.name().ends_with(".bias"))
    );
    let (positions, ids) =
        (model.weights().get("transformer.wpe.weight")?, Tensor::new(&[3, 1, 4], [1, 3])?);
    let step = trace(|t| {
        let loss = model.forward(Tokens::new(t.constant(&ids))).cross_entropy(&ids).sum(..);
        t.update(&positions, t.parameter(&positions) - grad(loss, t.parameter(&positions)) * 0.01);
        t.output("loss", loss);
    })?;
    let program = step.compile(&device(Backend::Cpu), Numerics::default())?;
    assert!(program.run([])?.scalar::<f32>("loss")? > program.run([])?.scalar("loss")?);
    Ok(())
}

#[test]
fn a_tied_table_may_be_stored_under_either_name_but_a_head_that_differs_is_used() -> Result<()> {
    const TABLE: &str = "model.embed_tokens.weight";
    let tied = |change: fn(&mut BTreeMap<String, Tensor>)| {
        changed("qwen2", |config, tensors| {
            config["tie_word_embeddings"] = json!(true);
            change(tensors);
        })
    };
    let table_only = tied(|tensors| drop(tensors.remove("lm_head.weight")))?;
    let both =
        tied(|tensors| drop(tensors.insert("lm_head.weight".into(), tensors[TABLE].clone())))?;
    let head_only = tied(|tensors| {
        let table = tensors.remove(TABLE).unwrap();
        tensors.insert("lm_head.weight".into(), table);
    })?;
    for model in [both, head_only] {
        assert_eq!(model.weights().all().len(), table_only.weights().all().len());
        assert_eq!(logits(&model, &prompt(2)), logits(&table_only, &prompt(2)));
    }
    let last_differs = tied(|tensors| {
        let mut head = tensors[TABLE].cast(DType::F32).unwrap().to_vec::<f32>().unwrap();
        *head.last_mut().unwrap() += 1.0;
        tensors
            .insert("lm_head.weight".into(), Tensor::new(&head, tensors[TABLE].shape()).unwrap());
    })?;
    assert_eq!(last_differs.weights().all().len(), table_only.weights().all().len() + 1);
    assert_eq!(logits(&tied(|_| ())?, &prompt(2)), logits(&model("qwen2"), &prompt(2)));
    Ok(())
}

#[test]
fn one_error_names_every_tensor_that_does_not_fit() {
    let outcome = changed("qwen2", |_, tensors| {
        tensors.remove("model.layers.1.self_attn.k_proj.bias");
        tensors.insert("model.norm.weight".into(), Tensor::scalar(1f32));
        tensors.insert("lm_head.weight".into(), Tensor::integers([40, 32], 0..2, 0).unwrap());
    });
    for cause in [
        "k_proj.bias\" is missing",
        "\"model.norm.weight\" is f32[]",
        "\"lm_head.weight\" is i32[40, 32]",
    ] {
        assert_refused(outcome.clone(), cause);
    }
    let endless = |config: &mut Json, _: &mut _| {
        (config["num_hidden_layers"], config["layer_types"]) = (json!(1u64 << 40), Json::Null)
    };
    assert_refused(changed("qwen2", endless), "and perhaps more");
}

#[test]
fn settings_that_would_change_the_result_are_refused_by_name() {
    let gptq = |key: &str, value: Json| {
        json!({
            "quantization_config": {"quant_method": "gptq", key: value},
        })
    };
    let auto_round = |key: &str, value: Json| {
        json!({
            "quantization_config": {"quant_method": "auto-round", key: value},
        })
    };
    let changes = [
        ("qwen2", json!({"model_type": "mixtral"}), "\"mixtral\" is not supported"),
        (
            "qwen2",
            json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
            "\"dynamic\" is not supported",
        ),
        ("qwen2", json!({"rope_parameters": {"rope_type": "llama3"}}), "needs a low_freq_factor"),
        ("qwen2", json!({"rope_parameters": {"rope_theta": 0}}), "rope_theta"),
        ("qwen2", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("qwen2", json!({"num_key_value_heads": 3}), "4 attention heads do not fall into 3"),
        ("qwen2", json!({"hidden_size": "wide"}), "hidden_size"),
        ("qwen2", json!({"layer_types": ["full_attention"]}), "1 entries for 2 layers"),
        ("qwen2", json!({"layer_types": ["hyena", "hyena"]}), "hyena"),
        ("mistral", json!({"sliding_window": 0}), "sliding_window"),
        ("phi3", json!({"partial_rotary_factor": 1.0}), "short_factor of 4 numbers"),
        ("gemma3_text", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        ("gemma3_text", json!({"use_bidirectional_attention": true}), "use_bidirectional"),
        ("gemma3_text", json!({"rope_parameters": {"rope_theta": 5}}), "has \"rope_theta\""),
        ("qwen3_moe", json!({"num_experts_per_tok": 6}), "there are 5 experts"),
        ("qwen3_moe", json!({"decoder_sparse_step": 0}), "decoder_sparse_step"),
        ("qwen3_moe", json!({"num_local_experts": 1u64 << 40}), "5.gate_proj.weight\" is missing"),
        (
            "deberta",
            json!({"model_type": "roberta", "architectures": [], "pad_token_id": null}),
            "pad_token_id",
        ),
        (
            "qwen3_5_int4",
            json!({
                "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1,
                "layer_types": null,
            }),
            "use_sliding_window",
        ),
        ("qwen2", json!({"is_causal": false}), "is_causal false"),
        ("qwen2", json!({"per_layer_config": {"0": {"intermediate_size": 8}}}), "per_layer_config"),
        (
            "qwen2",
            json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
            "each type of layer",
        ),
        ("qwen2", json!({"rope_theta": "high"}), "rope_theta"),
        ("deberta", json!({"hidden_size": "wide"}), "hidden_size"),
        ("gpt2_int4", auto_round("spinquant_config", json!({"r4": true})), "spinquant_config"),
        ("deberta", json!({"conv_kernel_size": 3}), "conv_kernel_size"),
        ("deberta", json!({"embedding_size": 8}), "embedding_size"),
        ("gpt2_int4", json!({"quantization_config": null}), "no quantization_config"),
        ("gpt2_int4", gptq("quant_method", json!("awq")), "\"awq\" is not supported"),
        ("gpt2_int4", gptq("bits", json!(8)), "8 bits"),
        ("gpt2_int4", gptq("group_size", json!(0)), "group_size"),
        ("gpt2_int4", gptq("group_size", json!(8)), "scales\" is f16[1, 72]"),
        ("gpt2_int4", gptq("checkpoint_format", json!("marlin")), "\"marlin\" is not supported"),
        (
            "gpt2_int4",
            auto_round("packing_format", json!("auto_round:auto_awq")),
            "auto_awq\" is not supported",
        ),
        (
            "gpt2_int4",
            auto_round("extra_config", json!({"mlp": {"bits": 2}})),
            "for \"mlp\", quantisation to 2 bits",
        ),
        ("gpt2_int4", auto_round("act_bits", json!(8)), "act_bits"),
    ];
    for (name, fields, cause) in changes {
        let change = |config: &mut Json, _: &mut _| {
            config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone())
        };
        assert_refused(changed(name, change), cause);
    }
}

#[test]
fn autoround_formats_and_groups_of_single_layers_are_read() -> Result<()> {
    let own_groups = json!({
        "quant_method": "auto-round", "group_size": 8, "packing_format": "auto_round:auto_gptq",
        "extra_config": {".*": {"group_size": 16}, "in_proj_a": {"bits": 16, "data_type": "float"}},
    });
    let unshifted = json!({
        "quant_method": "auto-round", "group_size": -1, "packing_format": "auto_round:gptqmodel",
    });
    for (name, settings) in [("qwen3_5_int4", own_groups), ("gpt2_int4", unshifted)] {
        let renamed = changed(name, |config, _| config["quantization_config"] = settings)?;
        assert_eq!(logits(&renamed, &prompt(3)), logits(&model(name), &prompt(3)), "{name}");
    }
    Ok(())
}

/// The fixture's zero points are even over 0..16, so many a word has a zero among them.
#[test]
fn zero_points_that_gptqmodel_lowered_as_whole_words_are_read() -> Result<()> {
    let lowered = changed("gpt2_int4", |config, tensors| {
        config["quantization_config"]["checkpoint_format"] = json!("gptq");
        config["quantization_config"]["meta"] =
            json!({"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]});
        for (_, zeros) in tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros")) {
            let words = zeros
                .to_vec::<i32>()
                .unwrap()
                .into_iter()
                .map(|word| word.wrapping_sub(0x1111_1111));
            *zeros = Tensor::new(&Vec::from_iter(words), zeros.shape()).unwrap();
        }
    })?;
    assert_eq!(logits(&lowered, &prompt(3)), logits(&model("gpt2_int4"), &prompt(3)));
    Ok(())
}

#[test]
fn the_older_names_of_layer_types_are_read() -> Result<()> {
    let older =
        changed("qwen3_5_int4", |config, _| config["layer_types"] = json!(["mamba", "attention"]))?;
    assert_eq!(logits(&older, &prompt(3)), logits(&model("qwen3_5_int4"), &prompt(3)));
    Ok(())
}

#[test]
fn irregular_groups_are_refused() {
    let name = "model.layers.0.mlp.up_proj.g_idx";
    let outcome = changed("qwen3_5_int4", |_, tensors| {
        drop(tensors.insert(name.into(), Tensor::full(DType::I32, [32], 1.0).unwrap()))
    });
    assert_refused(outcome, "up_proj.g_idx\" does not put 16 inputs in each group");
}

#[test]
fn activation_order_needs_its_groups() {
    let outcome = changed("qwen3_5_int4", |config, tensors| {
        config["quantization_config"]["desc_act"] = json!(true);
        tensors.retain(|name, _| !name.ends_with("g_idx"));
    });
    assert_refused(outcome, "g_idx\" is missing, and desc_act needs it");
}

#[test]
fn unknown_keys_an_empty_scaling_and_the_form_of_the_file_change_nothing() -> Result<()> {
    let padded = changed("qwen3", |config, _| {
        (config["rope_scaling"], config["notes"]) = (json!({}), json!([1]))
    })?;
    let config: Json =
        serde_json::from_slice(&std::fs::read(fixture("qwen3").join("config.json")).unwrap())
            .unwrap();
    let lines = Vec::from_iter(
        config.as_object().unwrap().iter().rev().map(|(key, value)| format!("{key:?}: {value}")),
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("config.json"),
        format!("\u{feff}{{{}}}\r\n", lines.join(",\r\n")),
    )
    .unwrap();
    std::fs::copy(
        fixture("qwen3").join("model.safetensors"),
        folder.path().join("model.safetensors"),
    )
    .unwrap();
    for other in [padded, Model::load(&Checkpoint::open(&folder)?)?] {
        assert_eq!(logits(&other, &prompt(5)), logits(&model("qwen3"), &prompt(5)));
    }
    Ok(())
}

#[test]
fn the_logits_are_the_head_of_the_hidden_state() -> Result<()> {
    let (model, ids) = (model("qwen2"), Tensor::new(&prompt(3), [1, 3])?);
    let head = model.weights().get("lm_head.weight")?.get()?.cast(DType::F32)?;
    let graph =
        trace(|t| t.output("y", model.hidden(Tokens::new(t.constant(&ids))).linear(&head)))?;
    let outputs = graph.compile(&device(Backend::Cpu), Numerics::default())?.run([])?;
    assert_close(&outputs.get("y")?.to_vec()?, &logits(&model, &prompt(3)), "hidden");
    Ok(())
}

#[test]
fn a_tensor_that_is_given_twice_is_refused() {
    let entry = || ("weight".to_string(), Tensor::scalar(0f32));
    assert_refused(Checkpoint::new("{}", [entry(), entry()]), "\"weight\" is given twice");
}
