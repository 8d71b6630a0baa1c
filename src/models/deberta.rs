//! The DeBERTa-v3 encoder (He et al., 2021), as transformers' `DebertaV2Model` computes it.
//!
//! It is BERT, but each score gains two terms for how far apart the tokens are: the query against a
//! key of that distance, and the key against a query of it.

use super::architecture::{Architecture, Ends, Network, Outline};
use super::bert::{self, Embeddings, Layer, Names};
use super::checkpoint::settings;
use super::loader::Loader;
use super::pass::Pass;
use super::task::Lineage;
use crate::nn::{Embedding, LayerNorm, Linear, by_head, dropout};
use crate::trace::require;
use crate::{DType, Keep, Result, Tensor, Value};
use gradloom_ir::Unary;
use gradloom_ir::interpreter::Number;
use serde::Deserialize;
use serde_json::{Value as Json, json};

const NAMES: Names = Names {
    projections: [
        "attention.self.query_proj",
        "attention.self.key_proj",
        "attention.self.value_proj",
    ],
    ..bert::NAMES
};

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    bert: bert::Config,
    relative_attention: bool,
    max_relative_positions: i32,
    position_buckets: i32,
    position_biased_input: bool,
    share_att_key: bool,
    norm_rel_ebd: String,
    /// A list, or names between bars.
    pos_att_type: Json,
    conv_kernel_size: usize,
    embedding_size: Option<usize>,
    attention_head_size: Option<usize>,
}

impl Config {
    /// Whether it has the term `p2c`, and the term `c2p`.
    fn terms(&self) -> [bool; 2] {
        ["p2c", "c2p"].map(|term| self.pos_att_type.to_string().to_lowercase().contains(term))
    }

    /// The distance from which all are alike.
    fn reach(&self) -> usize {
        usize::try_from(self.max_relative_positions)
            .ok()
            .filter(|&own| own > 0)
            .unwrap_or(self.bert.max_position_embeddings)
    }

    /// Half the rows in the table of distances.
    fn span(&self) -> usize {
        usize::try_from(self.position_buckets).ok().filter(|&own| own > 0).unwrap_or(self.reach())
    }

    /// The table's row for a query that is `distance` after a key. With buckets, far distances are
    /// on a log scale.
    fn row(&self, distance: i32) -> i32 {
        let middle = self.position_buckets / 2;
        let log = |x: f32| x.unary(Unary::Log);
        let mut bucket = distance.abs();
        if self.position_buckets > 0 && bucket > middle {
            let share = log(bucket as f32 / middle as f32)
                / log((self.reach() as f32 - 1.0) / middle as f32);
            bucket = ((share * (middle - 1) as f32).ceil() as i32).saturating_add(middle);
        }
        let span = self.span() as i64;
        (i64::from(bucket * distance.signum()) + span).clamp(0, 2 * span - 1) as i32
    }
}

#[derive(Debug)]
pub(super) struct Deberta {
    config: Config,
    embeddings: Embeddings,
    distances: Embedding,
    norm: Option<LayerNorm>,
    /// Each with what makes queries and keys of the distances, for the terms that it has.
    layers: Vec<(Layer, [Option<Linear>; 2])>,
}

impl Architecture for Deberta {
    type Config = Config;
    const BASE: &'static str = "";
    const WORDS: &'static str = "embeddings.word_embeddings";
    const LINEAGE: Lineage = Lineage::Deberta;

    fn defaults(_: &Json) -> Json {
        json!({
            "vocab_size": 128100, "hidden_size": 1536, "num_hidden_layers": 24,
            "num_attention_heads": 24, "intermediate_size": 6144, "hidden_act": "gelu",
            "max_position_embeddings": 512, "type_vocab_size": 0, "hidden_dropout_prob": 0.1,
            "layer_norm_eps": 1e-7, "relative_attention": false, "max_relative_positions": -1,
            "position_buckets": -1, "position_biased_input": true, "share_att_key": false,
            "norm_rel_ebd": "none", "pos_att_type": [], "conv_kernel_size": 0, "pad_token_id": 0,
        })
    }

    fn read(config: &Json) -> Result<Config, String> {
        // serde cannot name a wrong key within what is flattened, so that is read alone first.
        settings::<bert::Config>(config)?;
        settings(config)
    }

    fn outline(config: &Config) -> Result<Outline, String> {
        let outline = config.bert.outline()?;
        let width = config.bert.hidden_size;
        require!(config.relative_attention, "DeBERTa without relative_attention is not supported");
        require!(config.conv_kernel_size == 0, "conv_kernel_size is not supported");
        require!(
            config.embedding_size.is_none_or(|own| own == width),
            "an embedding_size of its own is not supported"
        );
        let is_usual = config
            .attention_head_size
            .is_none_or(|own| own == width / config.bert.num_attention_heads);
        require!(is_usual, "an attention_head_size of its own is not supported");
        let buckets = config.position_buckets;
        let reach = config.reach();
        let fits =
            if buckets > 0 { buckets > 1 && reach > buckets as usize / 2 + 1 } else { reach > 0 };
        require!(fits, "position_buckets {buckets} does not suit distances of up to {reach}");
        // Only a table of positions limits the length.
        Ok(if config.position_biased_input {
            outline
        } else {
            Outline { max_length: i32::MAX as usize, positions: None, ..outline }
        })
    }

    fn width(config: &Config) -> usize {
        config.bert.hidden_size
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Deberta> {
        let bert = &config.bert;
        let encoder = base.at("encoder");
        let width = config.bert.hidden_size;
        let layer = |number| {
            let loader = base.at(NAMES.layers).at(number);
            let layer = Layer::new(&loader, &NAMES, bert)?;
            let projection = |part: usize, name| match (config.terms()[part], config.share_att_key)
            {
                (false, _) => Ok(None),
                (true, true) => Ok(Some(layer.projections[part].clone())),
                (true, false) => {
                    loader.at("attention.self").at(name).linear(width, width, true).map(Some)
                }
            };
            let projections = [projection(0, "pos_query_proj")?, projection(1, "pos_key_proj")?];
            Ok((layer, projections))
        };
        Ok(Deberta {
            embeddings: Embeddings::new(
                &base.at("embeddings"),
                ends,
                config.position_biased_input,
                bert,
            )?,
            distances: encoder
                .at("rel_embeddings")
                .embedding(config.span().saturating_mul(2), width)?,
            norm: config
                .norm_rel_ebd
                .to_lowercase()
                .contains("layer_norm")
                .then(|| bert.norm(&encoder))
                .transpose()?,
            layers: (0..bert.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            config,
        })
    }
}

impl Deberta {
    /// The `[1, rows, width]` part of the table that these tokens can reach, and the
    /// `[1, 1, length, length]` row of each pair.
    fn distances<'t>(&self, positions: Value<'t>) -> [Value<'t>; 2] {
        let t = positions.tracer();
        let far = positions.dim(0).max(1) as i32 - 1;
        let first = self.config.row(-far);
        let last = self.config.row(far);
        let table = self.distances.range(t, first as usize..last as usize + 1).unsqueeze(0);
        let rows = t.op("relative positions", &[], || {
            let rows =
                Vec::from_iter((-far..=far).map(|distance| self.config.row(distance) - first));
            let rows = Tensor::new(&rows, [rows.len()]).map_err(|error| error.to_string())?;
            Ok((positions.unsqueeze(-1) - positions + far)
                .embedding(&rows)
                .unsqueeze(0)
                .unsqueeze(0))
        });
        [self.norm.as_ref().map_or(table, |norm| norm.forward(table)), rows]
    }
}

impl Network for Deberta {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let bert = &self.config.bert;
        let [distances, rows] = self.distances(pass.indices.squeeze(0));
        let heads = bert.num_attention_heads;
        let rate = bert.hidden_dropout_prob;
        let terms = 1 + self.config.terms().into_iter().filter(|&has| has).count();
        let scale = 1.0 / ((bert.hidden_size / heads * terms) as f64).sqrt();
        let options = pass.tokens.attention(false).scale(scale);
        let is_token =
            pass.tokens.mask.map(|mask| mask.cast(DType::Bool).unsqueeze(1).unsqueeze(-1));
        self.layers.iter().fold(
            dropout(pass.masked(self.embeddings.forward(pass)), rate),
            |x, (layer, projections)| {
                let distances = dropout(distances, rate);
                let [queries, keys] = projections
                    .each_ref()
                    .map(|linear| Some(by_head(linear.as_ref()?.forward(distances), heads)));
                layer.forward(x, bert, |[query, key, value]| {
                    let of_query =
                        keys.map(|keys| query.matmul(keys.transpose(2, 3)).gather(3, rows));
                    let of_key =
                        queries.map(|queries| queries.matmul(key.transpose(2, 3)).gather(2, rows));
                    let bias = of_query.into_iter().chain(of_key).reduce(|sum, term| sum + term);
                    let attended = query.attention(
                        key,
                        value,
                        bias.map_or(options, |bias| options.bias(bias * scale)),
                    );
                    // transformers hides every key from a padding token, which then weighs them all
                    // alike.
                    is_token
                        .map_or(attended, |is_token| is_token.select(attended, value.mean(Keep(2))))
                })
            },
        )
    }
}
