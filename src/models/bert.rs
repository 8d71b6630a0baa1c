//! The BERT encoder (Devlin et al., 2019), as transformers' `BertModel` computes it, without the pooler.

use super::layers::{Activation, linear, matrix};
use super::{Architecture, Outline, Tokens};
use crate::nn::{LayerNorm, Linear, Weights, by_head, dropout};
use crate::trace::require;
use crate::{Attention, Parameter, Result, Value};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    intermediate_size: usize,
    hidden_act: Activation,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_dropout_prob: f64,
    layer_norm_eps: f64,
    position_embedding_type: Option<String>,
    is_decoder: bool,
}

impl Default for Config {
    /// BERT base, as in transformers.
    fn default() -> Config {
        Config {
            vocab_size: 30522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: Activation::Gelu,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            hidden_dropout_prob: 0.1,
            layer_norm_eps: 1e-12,
            position_embedding_type: None,
            is_decoder: false,
        }
    }
}

#[derive(Debug)]
pub(super) struct Bert {
    config: Config,
    words: Parameter,
    positions: Parameter,
    token_types: Parameter,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Architecture for Bert {
    type Config = Config;
    const BASE: &'static str = "bert";

    fn outline(config: &Config) -> Result<Outline, String> {
        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        require!(width.checked_rem(heads) == Some(0), "hidden_size {width} does not divide into {heads} heads");
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        require!(positions == "absolute", "position_embedding_type {positions:?} is not supported");
        Ok(Outline {
            vocabulary: config.vocab_size,
            token_types: config.type_vocab_size,
            max_length: config.max_position_embeddings,
            output: "last_hidden_state",
        })
    }

    fn new(config: Config, base: &Weights, _: &Weights) -> Result<Bert> {
        let (width, embeddings) = (config.hidden_size, base.at("embeddings"));
        let layer = |number| Layer::new(&base.at("encoder.layer").at(number), &config);
        Ok(Bert {
            words: matrix(&embeddings.at("word_embeddings"), [config.vocab_size, width])?,
            positions: matrix(&embeddings.at("position_embeddings"), [config.max_position_embeddings, width])?,
            token_types: matrix(&embeddings.at("token_type_embeddings"), [config.type_vocab_size, width])?,
            norm: LayerNorm::new(&embeddings.at("LayerNorm"), width)?.epsilon(config.layer_norm_eps),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            config,
        })
    }

    fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        let (t, length, options) = (tokens.ids.tracer(), tokens.ids.dim(1), tokens.attention(self.config.is_decoder));
        let types = (tokens.types)
            .map_or_else(|| t.parameter(&self.token_types).at(0, 0), |types| types.embedding(&self.token_types));
        let embedded = tokens.ids.embedding(&self.words) + types + t.parameter(&self.positions).slice(0, ..length);
        let x = dropout(self.norm.forward(embedded), self.config.hidden_dropout_prob);
        self.layers.iter().fold(x, |x, layer| layer.forward(x, options, &self.config))
    }
}

#[derive(Debug)]
struct Layer {
    projections: [Linear; 3],
    mix: Linear,
    attention_norm: LayerNorm,
    widen: Linear,
    narrow: Linear,
    output_norm: LayerNorm,
}

impl Layer {
    fn new(weights: &Weights, config: &Config) -> Result<Layer> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let projection = |part| linear(&weights.at("attention.self").at(part), width, width);
        let norm = |name| LayerNorm::new(&weights.at(name), width).map(|norm| norm.epsilon(config.layer_norm_eps));
        Ok(Layer {
            projections: [projection("query")?, projection("key")?, projection("value")?],
            mix: linear(&weights.at("attention.output.dense"), width, width)?,
            attention_norm: norm("attention.output.LayerNorm")?,
            widen: linear(&weights.at("intermediate.dense"), width, inner)?,
            narrow: linear(&weights.at("output.dense"), inner, width)?,
            output_norm: norm("output.LayerNorm")?,
        })
    }

    fn forward<'t>(&self, x: Value<'t>, options: Attention<'t>, config: &Config) -> Value<'t> {
        let (heads, rate) = (config.num_attention_heads, config.hidden_dropout_prob);
        let [query, key, value] = self.projections.each_ref().map(|projection| by_head(projection.forward(x), heads));
        let attended = query.attention(key, value, options).transpose(1, 2).flatten(2);
        let x = self.attention_norm.forward(dropout(self.mix.forward(attended), rate) + x);
        let widened = config.hidden_act.forward(self.widen.forward(x));
        self.output_norm.forward(dropout(self.narrow.forward(widened), rate) + x)
    }
}
