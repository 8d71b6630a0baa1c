//! Causal self-attention with grouped-query attention (GQA) and rotary position embeddings (RoPE).

use super::config::Config;
use super::family::Family;
use super::projections::Projections;
use super::rms_norm;
use crate::models::layers::joined;
use crate::models::loader::Loader;
use crate::models::pass::Pass;
use crate::nn::{Linear, RmsNorm, by_head, turn};
use crate::{Result, Value};

#[derive(Debug)]
pub(super) struct SelfAttention {
    /// Queries, keys and values.
    projections: Projections<3>,
    /// Of queries and of keys.
    norms: Option<[RmsNorm; 2]>,
    mix: Linear,
}

impl SelfAttention {
    pub fn new(loader: &Loader<'_>, config: &Config) -> Result<SelfAttention> {
        let width = config.hidden_size;
        let head = config.head_width();
        let family = config.family;
        let [queries, keys] =
            [config.num_attention_heads, config.groups()].map(|heads| heads.saturating_mul(head));
        let has_bias = config.attention_bias && !matches!(family, Family::Mistral | Family::Phi3);
        let is_qwen2 = family == Family::Qwen2;
        let gated = queries.saturating_mul(if family == Family::Qwen3_5 { 2 } else { 1 });
        let layers = [("q_proj", gated), ("k_proj", keys), ("v_proj", keys)];
        let norm = |name| rms_norm(&loader.at(name), head, config);
        Ok(SelfAttention {
            projections: Projections::new(
                loader,
                layers,
                "qkv_proj",
                has_bias || is_qwen2,
                config,
            )?,
            norms: match family {
                Family::Llama | Family::Mistral | Family::Phi3 | Family::Qwen2 => None,
                Family::Qwen3 | Family::Qwen3Moe | Family::Qwen3_5 | Family::Gemma3 => {
                    Some([norm("q_norm")?, norm("k_norm")?])
                }
            },
            mix: loader.at("o_proj").linear(queries, width, has_bias && !is_qwen2)?,
        })
    }

    pub fn forward<'t>(
        &self,
        x: Value<'t>,
        turns: [Value<'t>; 2],
        window: Option<usize>,
        pass: &Pass<'t>,
        config: &Config,
    ) -> Value<'t> {
        let width = config.head_width();
        let [projected, key, value] = self.projections.forward(x);
        let projected = by_head(projected, config.num_attention_heads);
        let [key, value] = [key, value].map(|own| by_head(own, config.groups()));
        // In Qwen3.5, each head's query is followed by a gate for its result.
        let (query, gate) = match config.family {
            Family::Qwen3_5 => (projected.slice(-1, ..width), Some(projected.slice(-1, width..))),
            _ => (projected, None),
        };
        let [query, key] = self
            .norms
            .as_ref()
            .map_or([query, key], |[own, other]| [own.forward(query), other.forward(key)]);
        let scale = config.gemma.as_ref().map(|gemma| 1.0 / gemma.query_pre_attn_scalar.sqrt());
        let attended =
            pass.attend_with([turn(query, turns), turn(key, turns), value], scale, window);
        self.mix.forward(joined(gate.map_or(attended, |gate| attended * gate.sigmoid())))
    }
}
