//! The BERT encoder (Devlin et al., 2019), as transformers' `BertModel` computes it, without the
//! pooler.

use super::architecture::{Architecture, Ends, Network, Outline};
use super::checkpoint::settings;
use super::layers::{Activation, joined};
use super::loader::Loader;
use super::pass::Pass;
use super::task::Lineage;
use crate::nn::{Embedding, LayerNorm, Linear, by_head, dropout};
use crate::trace::require;
use crate::{Result, Value};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// The settings that its descendants have too.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    pub hidden_act: Activation,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub hidden_dropout_prob: f64,
    pub layer_norm_eps: f64,
    pub position_embedding_type: Option<String>,
    #[serde(default)]
    pub is_decoder: bool,
    /// Whether there is no dropout on the result of attention.
    #[serde(skip)]
    pub spares_attention: bool,
}

impl Config {
    pub fn outline(&self) -> Result<Outline, String> {
        let width = self.hidden_size;
        let heads = self.num_attention_heads;
        require!(
            width.checked_rem(heads) == Some(0),
            "hidden_size {width} does not divide into {heads} heads"
        );
        let token_types = Some(self.type_vocab_size).filter(|&count| count > 0);
        let rows = self.max_position_embeddings;
        Ok(Outline { token_types, positions: Some(rows), ..Outline::new(self.vocab_size, rows) })
    }

    pub fn norm(&self, loader: &Loader<'_>) -> Result<LayerNorm> {
        loader.at("LayerNorm").layer_norm(self.hidden_size, self.layer_norm_eps)
    }
}

/// Where the layers are, and what each calls its parts.
pub(super) struct Names {
    pub layers: &'static str,
    /// Those of queries, keys and values.
    pub projections: [&'static str; 3],
    pub mix: &'static str,
    pub attention_norm: &'static str,
    pub widen: &'static str,
    pub narrow: &'static str,
    pub output_norm: &'static str,
}

pub(super) const NAMES: Names = Names {
    layers: "encoder.layer",
    projections: ["attention.self.query", "attention.self.key", "attention.self.value"],
    mix: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    widen: "intermediate.dense",
    narrow: "output.dense",
    output_norm: "output.LayerNorm",
};

#[derive(Debug)]
pub(super) struct Bert {
    config: Config,
    pub embeddings: Embeddings,
    layers: Vec<Layer>,
}

impl Architecture for Bert {
    type Config = Config;
    const BASE: &'static str = "";
    const WORDS: &'static str = "embeddings.word_embeddings";
    const LINEAGE: Lineage = Lineage::Bert;

    fn defaults(_: &Json) -> Json {
        json!({
            "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12,
            "num_attention_heads": 12, "intermediate_size": 3072, "hidden_act": "gelu",
            "max_position_embeddings": 512, "type_vocab_size": 2, "hidden_dropout_prob": 0.1,
            "layer_norm_eps": 1e-12, "pad_token_id": 0,
        })
    }

    fn read(config: &Json) -> Result<Config, String> {
        settings(config)
    }

    fn outline(config: &Config) -> Result<Outline, String> {
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        require!(positions == "absolute", "position_embedding_type {positions:?} is not supported");
        config.outline()
    }

    fn width(config: &Config) -> usize {
        config.hidden_size
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Bert> {
        Bert::named(&NAMES, config, base, ends)
    }
}

impl Bert {
    pub fn named(
        names: &Names,
        config: Config,
        base: &Loader<'_>,
        ends: &Ends<'_, '_>,
    ) -> Result<Bert> {
        let layer = |number| Layer::new(&base.at(names.layers).at(number), names, &config);
        Ok(Bert {
            embeddings: Embeddings::new(&base.at("embeddings"), ends, true, &config)?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            config,
        })
    }
}

impl Network for Bert {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let config = &self.config;
        let options = pass.tokens.attention(self.config.is_decoder);
        let attend = |[query, key, value]: [Value<'t>; 3]| query.attention(key, value, options);
        let x = dropout(self.embeddings.forward(pass), config.hidden_dropout_prob);
        self.layers.iter().fold(x, |x, layer| layer.forward(x, config, attend))
    }
}

#[derive(Debug)]
pub(super) struct Embeddings {
    words: Embedding,
    pub positions: Option<Embedding>,
    token_types: Option<Embedding>,
    norm: LayerNorm,
}

impl Embeddings {
    pub fn new(
        loader: &Loader<'_>,
        ends: &Ends<'_, '_>,
        has_positions: bool,
        config: &Config,
    ) -> Result<Embeddings> {
        let table = |name, count| loader.at(name).embedding(count, config.hidden_size);
        let length = config.max_position_embeddings;
        let types = config.type_vocab_size;
        Ok(Embeddings {
            words: table("word_embeddings", config.vocab_size)?.padding_id(ends.padding),
            positions: has_positions.then(|| table("position_embeddings", length)).transpose()?,
            token_types: (types > 0).then(|| table("token_type_embeddings", types)).transpose()?,
            norm: config.norm(loader)?,
        })
    }

    pub fn forward<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let ids = pass.tokens.ids;
        let types = pass.tokens.types;
        let types = (self.token_types.as_ref()).map(|table| {
            types.map_or_else(
                || table.range(ids.tracer(), 0..1).squeeze(0),
                |types| table.rows(types),
            )
        });
        let words = self.words.rows(ids);
        let positions = self.positions.as_ref().map(|table| pass.placed(table));
        self.norm.forward(types.into_iter().chain(positions).fold(words, |sum, more| sum + more))
    }
}

#[derive(Debug)]
pub(super) struct Layer {
    pub projections: [Linear; 3],
    mix: Linear,
    attention_norm: LayerNorm,
    widen: Linear,
    narrow: Linear,
    output_norm: LayerNorm,
}

impl Layer {
    pub fn new(loader: &Loader<'_>, names: &Names, config: &Config) -> Result<Layer> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let projection = |name| loader.at(name).linear(width, width, true);
        let norm = |name| loader.at(name).layer_norm(width, config.layer_norm_eps);
        let [query, key, value] = names.projections;
        Ok(Layer {
            projections: [projection(query)?, projection(key)?, projection(value)?],
            mix: projection(names.mix)?,
            attention_norm: norm(names.attention_norm)?,
            widen: loader.at(names.widen).linear(width, inner, true)?,
            narrow: loader.at(names.narrow).linear(inner, width, true)?,
            output_norm: norm(names.output_norm)?,
        })
    }

    /// `attend` takes the queries, keys and values of each head.
    pub fn forward<'t>(
        &self,
        x: Value<'t>,
        config: &Config,
        attend: impl Fn([Value<'t>; 3]) -> Value<'t>,
    ) -> Value<'t> {
        let heads = config.num_attention_heads;
        let rate = config.hidden_dropout_prob;
        let attended = joined(attend(
            self.projections.each_ref().map(|linear| by_head(linear.forward(x), heads)),
        ));
        let mixed = self.mix.forward(attended);
        let mixed = if config.spares_attention { mixed } else { dropout(mixed, rate) };
        let x = self.attention_norm.forward(mixed + x);
        let widened = config.hidden_act.forward(self.widen.forward(x));
        self.output_norm.forward(dropout(self.narrow.forward(widened), rate) + x)
    }
}
