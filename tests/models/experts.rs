//! Mixtures of experts: their cost, their training and their checkpoints.

use super::{assert_refused, device, fixture, logits, prompt};
use gradloom::files::read_tensors;
use gradloom::models::{Checkpoint, Model, Tokens};
use gradloom::optim::Optimiser;
use gradloom::{Backend, DType, Numerics, Result, Target, Tensor, trace};
use serde_json::{Value as Json, json};

fn config() -> Json {
    json!({
        "model_type": "qwen3_moe", "vocab_size": 8, "num_hidden_layers": 1, "hidden_size": 512,
        "num_attention_heads": 4, "moe_intermediate_size": 512, "num_experts": 32,
        "num_experts_per_tok": 4, "dtype": "bfloat16",
    })
}

#[test]
fn no_plan_widens_the_experts_or_copies_them_for_each_token() -> Result<()> {
    let model = Model::seeded(&config().to_string(), 0)?;
    let experts = 32 * 3 * 512 * 512 * 2;
    for length in [1, 128] {
        let graph = model.graph([("input_ids", &Tensor::full(DType::I32, [1, length], 0.0)?)])?;
        let bytes = graph.plan(Target::WebGpu, Numerics::default())?.peak_bytes();
        assert!(bytes < experts * 3 / 2, "{bytes} bytes for {length} tokens");
    }
    Ok(())
}

#[test]
fn trained_experts_are_saved_apart_as_they_were_stored() -> Result<()> {
    let model = Model::load(&Checkpoint::open(fixture("qwen3_moe"))?.widened())?;
    let optimiser = Optimiser::sgd(0.1).build(&model.weights().at("model.layers.1.mlp.experts"))?;
    let ids = Tensor::new(&[3, 1, 4], [1, 3])?;
    let step = trace(|t| {
        let loss = model.forward(Tokens::new(t.constant(&ids))).cross_entropy(&ids).sum(..);
        optimiser.minimise(loss);
        t.output("loss", loss);
    })?;
    let program = step.compile(&device(Backend::Cpu), Numerics::default())?;
    assert!(program.run([])?.scalar::<f32>("loss")? > program.run([])?.scalar("loss")?);

    let folder = tempfile::tempdir().unwrap();
    model.save(&folder)?;
    let [saved, stored] = [folder.path(), &fixture("qwen3_moe")]
        .map(|folder| read_tensors(folder.join("model.safetensors")).unwrap());
    assert!(saved.keys().eq(stored.keys()));
    let again = Model::load(&Checkpoint::open(&folder)?)?;
    assert_eq!(logits(&again, &prompt(6)), logits(&model, &prompt(6)));
    assert!(again.inventory().unused().is_empty());
    Ok(())
}

#[test]
fn the_routers_logits_are_an_output_if_the_config_asks() -> Result<()> {
    let mut config = config();
    config["output_router_logits"] = json!(true);
    let model = Model::seeded(&config.to_string(), 0)?;
    let graph = model.graph([("input_ids", &Tensor::full(DType::I32, [2, 3], 0.0)?)])?;
    let outputs = Vec::from_iter(graph.outputs().map(|(name, _, shape)| (name, shape.to_vec())));
    assert_eq!(outputs, [("logits", vec![2, 3, 8]), ("router_logits", vec![1, 6, 32])]);
    Ok(())
}

#[test]
fn quantised_experts_are_refused() {
    let mut config = config();
    config["quantization_config"] = json!({"quant_method": "gptq", "bits": 4, "group_size": 128});
    assert_refused(Model::seeded(&config.to_string(), 0), "quantised experts");
}
