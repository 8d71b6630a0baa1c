//! GPT-2 (Radford et al., 2019), as transformers' `GPT2LMHeadModel` computes it.

use super::layers::{Activation, DEVIATION, matrix};
use super::{Architecture, Outline, Tokens};
use crate::nn::{Init, LayerNorm, Weights, by_head, dropout};
use crate::trace::require;
use crate::{Attention, Parameter, Result, Value};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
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

impl Default for Config {
    /// The model of 124 million parameters, as in transformers.
    fn default() -> Config {
        Config {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: Activation::GeluNew,
            resid_pdrop: 0.1,
            embd_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            add_cross_attention: false,
        }
    }
}

impl Config {
    fn norm(&self, weights: &Weights) -> Result<LayerNorm> {
        Ok(LayerNorm::new(weights, self.n_embd)?.epsilon(self.layer_norm_epsilon))
    }
}

#[derive(Debug)]
pub(super) struct Gpt2 {
    config: Config,
    words: Parameter,
    positions: Parameter,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Parameter,
}

impl Architecture for Gpt2 {
    type Config = Config;
    const BASE: &'static str = "transformer";

    fn outline(config: &Config) -> Result<Outline, String> {
        let Config { n_embd, n_head, vocab_size, n_positions, .. } = *config;
        require!(n_embd.checked_rem(n_head) == Some(0), "n_embd {n_embd} does not divide into {n_head} heads");
        require!(!config.add_cross_attention, "add_cross_attention is not supported");
        Ok(Outline { vocabulary: vocab_size, token_types: vocab_size, max_length: n_positions, output: "logits" })
    }

    fn new(config: Config, base: &Weights, root: &Weights) -> Result<Gpt2> {
        let table = [config.vocab_size, config.n_embd];
        let (words, block) = (matrix(&base.at("wte"), table)?, |number| Block::new(base, number, &config));
        Ok(Gpt2 {
            positions: matrix(&base.at("wpe"), [config.n_positions, config.n_embd])?,
            blocks: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            norm: config.norm(&base.at("ln_f"))?,
            head: if config.tie_word_embeddings { words.clone() } else { matrix(&root.at("lm_head"), table)? },
            words,
            config,
        })
    }

    fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        let (positions, options) = (tokens.ids.tracer().parameter(&self.positions), tokens.attention(true));
        let x = tokens.ids.embedding(&self.words) + positions.slice(0, ..tokens.ids.dim(1));
        let x = dropout(tokens.types.map_or(x, |types| x + types.embedding(&self.words)), self.config.embd_pdrop);
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x, options, &self.config));
        self.norm.forward(x).linear(&self.head)
    }
}

#[derive(Debug)]
struct Block {
    scale: f64,
    norms: [LayerNorm; 2],
    attend: Projection,
    mix: Projection,
    widen: Projection,
    narrow: Projection,
}

impl Block {
    fn new(base: &Weights, number: usize, config: &Config) -> Result<Block> {
        let (weights, width) = (base.at("h").at(number), config.n_embd);
        // What joins the residual stream starts smaller in a deeper model.
        let (inner, joining) =
            (config.n_inner.unwrap_or(width.saturating_mul(4)), DEVIATION / (2.0 * config.n_layer as f64).sqrt());
        let by_width = if config.scale_attn_weights { ((width / config.n_head) as f64).sqrt() } else { 1.0 };
        let by_depth = if config.scale_attn_by_inverse_layer_idx { number as f64 + 1.0 } else { 1.0 };
        Ok(Block {
            scale: 1.0 / (by_width * by_depth),
            norms: [config.norm(&weights.at("ln_1"))?, config.norm(&weights.at("ln_2"))?],
            attend: Projection::new(&weights.at("attn.c_attn"), [width, width.saturating_mul(3)], DEVIATION)?,
            mix: Projection::new(&weights.at("attn.c_proj"), [width, width], joining)?,
            widen: Projection::new(&weights.at("mlp.c_fc"), [width, inner], DEVIATION)?,
            narrow: Projection::new(&weights.at("mlp.c_proj"), [inner, width], joining)?,
        })
    }

    fn forward<'t>(&self, x: Value<'t>, options: Attention<'t>, config: &Config) -> Value<'t> {
        let [query, key, value] =
            self.attend.forward(self.norms[0].forward(x)).split(-1).map(|x| by_head(x, config.n_head));
        let attended = query.attention(key, value, options.scale(self.scale)).transpose(1, 2).flatten(2);
        let x = x + dropout(self.mix.forward(attended), config.resid_pdrop);
        let widened = config.activation_function.forward(self.widen.forward(self.norms[1].forward(x)));
        x + dropout(self.narrow.forward(widened), config.resid_pdrop)
    }
}

/// A linear layer whose weight is `[inputs, outputs]`.
#[derive(Debug)]
struct Projection {
    weight: Parameter,
    bias: Parameter,
}

impl Projection {
    fn new(weights: &Weights, shape: [usize; 2], deviation: f64) -> Result<Projection> {
        let weight = weights.parameter("weight", shape, Init::Normal(deviation))?;
        Ok(Projection { weight, bias: weights.parameter("bias", [shape[1]], Init::Constant(0.0))? })
    }

    fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        x.matmul(&self.weight) + &self.bias
    }
}
