//! GPT-2 (Radford et al., 2019), as transformers' `GPT2LMHeadModel` computes it.

use super::architecture::{Architecture, Ends, Network, Outline};
use super::checkpoint::settings;
use super::layers::{Activation, Words, joined, words_and_head};
use super::loader::{DEVIATION, Loader};
use super::pass::Pass;
use super::task::Lineage;
use crate::nn::{Embedding, LayerNorm, Linear, by_head, dropout};
use crate::trace::require;
use crate::{Result, Value};
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_layer: usize,
    n_head: usize,
    n_inner: Option<usize>,
    activation_function: Activation,
    resid_pdrop: f64,
    embd_pdrop: f64,
    layer_norm_epsilon: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: bool,
    add_cross_attention: bool,
}

impl Config {
    fn norm(&self, loader: &Loader<'_>) -> Result<LayerNorm> {
        loader.layer_norm(self.n_embd, self.layer_norm_epsilon)
    }
}

#[derive(Debug)]
pub(super) struct Gpt2 {
    config: Config,
    words: Words,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Option<Linear>,
}

impl Architecture for Gpt2 {
    type Config = Config;
    const BASE: &'static str = "transformer";
    const WORDS: &'static str = "wte";
    const LINEAGE: Lineage = Lineage::Gpt2;
    const ALIASES: &'static [(&'static str, &'static str)] = &[
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ];

    fn defaults(_: &Json) -> Json {
        json!({
            "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
            "activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1,
            "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
            "scale_attn_by_inverse_layer_idx": false, "tie_word_embeddings": true,
            "add_cross_attention": false,
        })
    }

    fn read(config: &Json) -> Result<Config, String> {
        settings(config)
    }

    fn outline(config: &Config) -> Result<Outline, String> {
        let Config { n_embd, n_head, vocab_size, n_positions, .. } = *config;
        require!(
            n_embd.checked_rem(n_head) == Some(0),
            "n_embd {n_embd} does not divide into {n_head} heads"
        );
        require!(!config.add_cross_attention, "add_cross_attention is not supported");
        Ok(Outline {
            token_types: Some(vocab_size),
            positions: Some(n_positions),
            ..Outline::new(vocab_size, n_positions)
        })
    }

    fn width(config: &Config) -> usize {
        config.n_embd
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Gpt2> {
        let shape = [config.vocab_size, config.n_embd];
        let (words, head) =
            words_and_head(&base.at(Self::WORDS), ends, shape, config.tie_word_embeddings)?;
        Ok(Gpt2 {
            positions: base.at("wpe").embedding(config.n_positions, config.n_embd)?,
            blocks: (0..config.n_layer)
                .map(|number| Block::new(base, number, &config))
                .collect::<Result<_>>()?,
            norm: config.norm(&base.at("ln_f"))?,
            head,
            words,
            config,
        })
    }
}

impl Network for Gpt2 {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let x = self.words.rows(pass.tokens.ids) + pass.placed(&self.positions);
        let x = dropout(
            pass.tokens.types.map_or(x, |types| x + self.words.rows(types)),
            self.config.embd_pdrop,
        );
        self.norm
            .forward(self.blocks.iter().fold(x, |x, block| block.forward(x, pass, &self.config)))
    }

    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        self.head.as_ref().map_or(hidden, |head| head.forward(hidden))
    }
}

#[derive(Debug)]
struct Block {
    scale: f64,
    norms: [LayerNorm; 2],
    attend: Linear,
    mix: Linear,
    widen: Linear,
    narrow: Linear,
}

impl Block {
    fn new(base: &Loader<'_>, number: usize, config: &Config) -> Result<Block> {
        let loader = base.at("h").at(number);
        let width = config.n_embd;
        let inner = config.n_inner.unwrap_or(width.saturating_mul(4));
        // What joins the residual stream starts smaller in a deeper model.
        let joining = DEVIATION / (2.0 * config.n_layer as f64).sqrt();
        let by_width =
            if config.scale_attn_weights { ((width / config.n_head) as f64).sqrt() } else { 1.0 };
        let by_depth =
            if config.scale_attn_by_inverse_layer_idx { number as f64 + 1.0 } else { 1.0 };
        Ok(Block {
            scale: 1.0 / (by_width * by_depth),
            norms: [config.norm(&loader.at("ln_1"))?, config.norm(&loader.at("ln_2"))?],
            attend: loader.at("attn.c_attn").transposed_linear(
                width,
                width.saturating_mul(3),
                DEVIATION,
            )?,
            mix: loader.at("attn.c_proj").transposed_linear(width, width, joining)?,
            widen: loader.at("mlp.c_fc").transposed_linear(width, inner, DEVIATION)?,
            narrow: loader.at("mlp.c_proj").transposed_linear(inner, width, joining)?,
        })
    }

    fn forward<'t>(&self, x: Value<'t>, pass: &Pass<'t>, config: &Config) -> Value<'t> {
        let projected = self
            .attend
            .forward(self.norms[0].forward(x))
            .split(-1)
            .map(|x| by_head(x, config.n_head));
        let attended = joined(pass.attend_with(projected, Some(self.scale), None));
        let x = x + dropout(self.mix.forward(attended), config.resid_pdrop);
        let widened =
            config.activation_function.forward(self.widen.forward(self.norms[1].forward(x)));
        x + dropout(self.narrow.forward(widened), config.resid_pdrop)
    }
}
