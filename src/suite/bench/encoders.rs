//! Text encoders, on seeded weights.

use super::rows::{Work, Workload};
use crate::Tensor;
use crate::models::Model;
use crate::suite::Outcome;
use crate::suite::inputs::{Inputs, named};
use serde_json::{Value as Json, json};

/// The architecture of all-MiniLM-L6-v2.
pub fn minilm_config(layers: usize, vocabulary: usize) -> Json {
    json!({
        "model_type": "bert", "hidden_size": 384, "num_attention_heads": 12,
        "intermediate_size": 1536, "num_hidden_layers": layers, "vocab_size": vocabulary,
    })
}

pub fn minilm(size: &[usize]) -> Outcome<Workload> {
    let [batch, length, layers, vocabulary] = size.try_into()?;
    on_tokens(&minilm_config(layers, vocabulary), [batch, length])
}

/// The architecture of DeBERTa-v3-xsmall.
pub fn deberta(size: &[usize]) -> Outcome<Workload> {
    let [length, layers, vocabulary] = size.try_into()?;
    let config = json!({
        "model_type": "deberta-v2", "hidden_size": 384, "num_attention_heads": 6,
        "intermediate_size": 1536, "num_hidden_layers": layers, "vocab_size": vocabulary,
        "relative_attention": true, "position_buckets": 256, "norm_rel_ebd": "layer_norm",
        "share_att_key": true, "pos_att_type": "p2c|c2p", "position_biased_input": false,
    });
    on_tokens(&config, [1, length])
}

/// A model's full pass over seeded tokens.
pub fn on_tokens(config: &Json, [batch, length]: [usize; 2]) -> Outcome<Workload> {
    let model = Model::seeded(&config.to_string(), 0)?;
    let ids = Tensor::integers([batch, length], 0..model.vocabulary_size() as i32, 0)?;
    let inputs = Inputs::from([("input_ids".into(), ids)]);
    Ok(Workload {
        graph: model.graph(named(&inputs))?,
        inputs,
        work: Work::Items(batch * length, "tokens/s"),
    })
}
