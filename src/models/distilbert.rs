//! DistilBERT (Sanh et al., 2019), as transformers' `DistilBertModel` computes it.
//!
//! It is BERT under other names, with no token types and no dropout after attention.

use super::architecture::{Architecture, Ends, Network, Outline};
use super::bert::{self, Bert, Names};
use super::checkpoint::settings;
use super::layers::Activation;
use super::loader::Loader;
use super::pass::Pass;
use super::task::Lineage;
use crate::{DType, Parameter, Result, Tensor, Value};
use gradloom_ir::interpreter::Number;
use gradloom_ir::{Binary, Unary};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// The norms' epsilon, which no setting changes.
const EPSILON: f64 = 1e-12;
/// The base of the frequencies in a sinusoidal table (Vaswani et al., 2017).
const SINUSOID_BASE: f64 = 1e4;

const NAMES: Names = Names {
    layers: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    mix: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    widen: "ffn.lin1",
    narrow: "ffn.lin2",
    output_norm: "output_layer_norm",
};

#[derive(Debug, Deserialize)]
pub(super) struct Config {
    vocab_size: usize,
    max_position_embeddings: usize,
    sinusoidal_pos_embds: bool,
    n_layers: usize,
    n_heads: usize,
    dim: usize,
    hidden_dim: usize,
    dropout: f64,
    activation: Activation,
}

impl Config {
    fn as_bert(&self) -> bert::Config {
        bert::Config {
            vocab_size: self.vocab_size,
            hidden_size: self.dim,
            num_hidden_layers: self.n_layers,
            num_attention_heads: self.n_heads,
            intermediate_size: self.hidden_dim,
            hidden_act: self.activation,
            max_position_embeddings: self.max_position_embeddings,
            type_vocab_size: 0,
            hidden_dropout_prob: self.dropout,
            layer_norm_eps: EPSILON,
            position_embedding_type: None,
            is_decoder: false,
            spares_attention: true,
        }
    }
}

#[derive(Debug)]
pub(super) struct DistilBert(Bert);

impl Architecture for DistilBert {
    type Config = Config;
    const BASE: &'static str = "distilbert";
    const WORDS: &'static str = Bert::WORDS;
    const LINEAGE: Lineage = Lineage::DistilBert;
    const ALIASES: &'static [(&'static str, &'static str)] = &[
        ("hidden_size", "dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
    ];

    fn defaults(_: &Json) -> Json {
        json!({
            "vocab_size": 30522, "max_position_embeddings": 512, "sinusoidal_pos_embds": false,
            "n_layers": 6, "n_heads": 12, "dim": 768, "hidden_dim": 3072, "dropout": 0.1,
            "activation": "gelu", "qa_dropout": 0.1, "seq_classif_dropout": 0.2, "pad_token_id": 0,
        })
    }

    fn read(config: &Json) -> Result<Config, String> {
        settings(config)
    }

    fn outline(config: &Config) -> Result<Outline, String> {
        config.as_bert().outline()
    }

    fn width(config: &Config) -> usize {
        config.dim
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<DistilBert> {
        let bert = Bert::named(&NAMES, config.as_bert(), base, ends)?;
        if config.sinusoidal_pos_embds {
            // A checkpoint holds the table like any other.
            let table = base.weights.at("embeddings.position_embeddings");
            if base.supply.checkpoint.is_none() {
                fill_with_sinusoids(&table.get("weight")?)?;
            }
            table.freeze()?;
        }
        Ok(DistilBert(bert))
    }
}

impl Network for DistilBert {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        self.0.hidden(pass)
    }
}

/// Each row gets the sine and then the cosine of its position, at one frequency after another.
fn fill_with_sinusoids(table: &Parameter) -> Result<()> {
    let width = table.shape()[1];
    let element = move |at: usize| {
        let (position, feature) = (at / width, at % width);
        let exponent = -((feature - feature % 2) as f64) / width as f64;
        let angle = position as f64 * SINUSOID_BASE.binary(Binary::Pow, exponent, DType::F64);
        angle.unary(if feature % 2 == 0 { Unary::Sin } else { Unary::Cos }) as f32
    };
    let sinusoids = Tensor::in_pieces(DType::F32, table.shape(), move |range| {
        Tensor::new(&Vec::from_iter(range.clone().map(element)), [range.len()])?.array()
    })?;
    table.set(sinusoids.cast(table.dtype())?)
}
