//! Llama (Touvron et al., 2023) and the models that descend from it, as transformers computes them.
//! [`Family`] says how they differ.

mod attention;
mod config;
mod delta;
mod experts;
mod family;
mod gemma3;
mod projections;
mod rope;

pub(super) use family::text_config;

use super::architecture::{Architecture, Ends, Network, Outline};
use super::layers::{Words, words_and_head};
use super::loader::Loader;
use super::pass::Pass;
use super::task::Lineage;
use crate::nn::{Init, Linear, RmsNorm, dropout};
use crate::{Error, Result, Value};
use attention::SelfAttention;
use config::Config;
use delta::DeltaNet;
use experts::Experts;
use family::Family;
use projections::Projections;
use rope::Rope;
use serde_json::Value as Json;

#[derive(Debug)]
pub(super) struct Llama {
    config: Config,
    rope: Rope,
    /// That of the layers that slide, if they have their own.
    sliding_rope: Option<Rope>,
    words: Words,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Option<Linear>,
}

impl Architecture for Llama {
    type Config = Config;
    const BASE: &'static str = "model";
    const WORDS: &'static str = "embed_tokens";
    const LINEAGE: Lineage = Lineage::Llama;

    fn defaults(config: &Json) -> Json {
        family::defaults(config)
    }

    fn read(config: &Json) -> Result<Config, String> {
        Config::read(config)
    }

    fn outline(config: &Config) -> Result<Outline, String> {
        config.outline()
    }

    fn width(config: &Config) -> usize {
        config.hidden_size
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Llama> {
        let shape = [config.vocab_size, config.hidden_size];
        let (words, head) =
            words_and_head(&base.at(Self::WORDS), ends, shape, config.tie_word_embeddings)?;
        let block = |number| Block::new(&base.at("layers").at(number), number, &config);
        let (rope, sliding_rope) = config.ropes().map_err(Error::Input)?;
        Ok(Llama {
            rope,
            sliding_rope,
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: rms_norm(&base.at("norm"), config.hidden_size, &config)?,
            head,
            words: words.padding_id(ends.padding),
            config,
        })
    }
}

impl Network for Llama {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let config = &self.config;
        let turns = self.rope.factors(pass);
        let sliding_turns = self.sliding_rope.as_ref().map_or(turns, |rope| rope.factors(pass));
        let mut x = self.words.rows(pass.ids());
        if config.family == Family::Gemma3 {
            x *= (config.hidden_size as f64).sqrt();
        }
        for (number, Block { norms, mixer, perceptron }) in self.blocks.iter().enumerate() {
            x = norms[0].around(x, config, |x| match mixer {
                Mixer::Attention(layer) if config.slides(number) => {
                    layer.forward(x, sliding_turns, config.window(), pass, config)
                }
                Mixer::Attention(layer) => layer.forward(x, turns, None, pass, config),
                Mixer::Recurrent(layer) => layer.forward(x, pass, config),
            });
            x = norms[1].around(x, config, |x| match perceptron {
                Perceptron::Dense { widen, narrow } => {
                    let [gate, features] = widen.forward(x);
                    narrow.forward(config.hidden_act.forward(gate) * features)
                }
                Perceptron::Sparse(experts) => experts.forward(x, config.hidden_act, pass),
            });
        }
        self.norm.forward(x)
    }

    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        let Some(head) = &self.head else { return hidden };
        let logits = head.forward(hidden);
        let cap = self.config.gemma.as_ref().and_then(|gemma| gemma.final_logit_softcapping);
        cap.map_or(logits, |cap| (logits / cap).tanh() * cap)
    }
}

#[derive(Debug)]
struct Block {
    /// The mixer's and the perceptron's.
    norms: [Norms; 2],
    mixer: Mixer,
    perceptron: Perceptron,
}

/// What lets a token see the others.
#[derive(Debug)]
enum Mixer {
    Attention(Box<SelfAttention>),
    Recurrent(Box<DeltaNet>),
}

/// What works on each token alone.
#[derive(Debug)]
enum Perceptron {
    Dense { widen: Projections<2>, narrow: Linear },
    Sparse(Experts),
}

/// The norm of a layer's input, and in Gemma 3 that of its result.
#[derive(Debug)]
struct Norms(RmsNorm, Option<RmsNorm>);

impl Norms {
    /// The residual stream `x` after `layer`.
    fn around<'t>(
        &self,
        x: Value<'t>,
        config: &Config,
        layer: impl FnOnce(Value<'t>) -> Value<'t>,
    ) -> Value<'t> {
        let Norms(before, after) = self;
        let result = layer(before.forward(x));
        let result = after.as_ref().map_or(result, |norm| norm.forward(result));
        x + dropout(result, config.residual_dropout())
    }
}

impl Block {
    fn new(loader: &Loader<'_>, number: usize, config: &Config) -> Result<Block> {
        let norm = |name| rms_norm(&loader.at(name), config.hidden_size, config);
        let [first, second] = [norm("input_layernorm")?, norm("post_attention_layernorm")?];
        Ok(Block {
            norms: match config.family {
                Family::Gemma3 => [
                    Norms(first, Some(second)),
                    Norms(
                        norm("pre_feedforward_layernorm")?,
                        Some(norm("post_feedforward_layernorm")?),
                    ),
                ],
                _ => [Norms(first, None), Norms(second, None)],
            },
            mixer: match config.is_recurrent(number) {
                true => Mixer::Recurrent(DeltaNet::new(&loader.at("linear_attn"), config)?.into()),
                false => {
                    Mixer::Attention(SelfAttention::new(&loader.at("self_attn"), config)?.into())
                }
            },
            perceptron: Perceptron::new(&loader.at("mlp"), number, config)?,
        })
    }
}

impl Perceptron {
    fn new(loader: &Loader<'_>, number: usize, config: &Config) -> Result<Perceptron> {
        let width = config.hidden_size;
        if let Some(experts) = config.experts.as_ref().filter(|own| own.is_sparse(number)) {
            return Experts::new(loader, width, experts).map(Perceptron::Sparse);
        }
        let inner = config.intermediate_size;
        let has_bias = config.mlp_bias && config.family == Family::Llama;
        let layers = [("gate_proj", inner), ("up_proj", inner)];
        Ok(Perceptron::Dense {
            widen: Projections::new(loader, layers, "gate_up_proj", has_bias, config)?,
            narrow: loader.at("down_proj").linear(inner, width, has_bias)?,
        })
    }
}

/// An RMS norm. A seeded one multiplies by one, which for Qwen3.5 and Gemma 3 is a weight of zero.
fn rms_norm(loader: &Loader<'_>, width: usize, config: &Config) -> Result<RmsNorm> {
    let weight = |start| loader.vector("weight", [width], Init::Constant(start));
    let norm = match config.family {
        Family::Qwen3_5 | Family::Gemma3 => RmsNorm::zero_centred(weight(0.0)?),
        _ => RmsNorm::from_parameters(weight(1.0)?),
    };
    Ok(norm.epsilon(config.rms_norm_eps))
}
