//! The `config.json` of Llama and its descendants: its settings and their checks.

use super::family::Family;
use super::rope::{self, Rope};
use super::{experts, gemma3};
use crate::models::architecture::Outline;
use crate::models::checkpoint::settings;
use crate::models::layers::Activation;
use crate::trace::require;
use serde::Deserialize;
use serde_json::Value as Json;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum LayerType {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention", alias = "mamba")]
    Linear,
}

#[derive(Clone, Debug, Deserialize)]
pub(in crate::models) struct Config {
    #[serde(rename = "model_type")]
    pub(super) family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub hidden_act: Activation,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    attn_output_gate: Option<bool>,
    layer_types: Option<Vec<LayerType>>,
    full_attention_interval: usize,
    use_sliding_window: bool,
    sliding_window: Option<usize>,
    max_window_layers: usize,
    pub linear_conv_kernel_dim: usize,
    pub linear_key_head_dim: usize,
    pub linear_value_head_dim: usize,
    pub linear_num_key_heads: usize,
    pub linear_num_value_heads: usize,
    resid_pdrop: Option<f64>,
    #[serde(skip)]
    rope: rope::Config,
    /// That of the layers with a window, if they have their own.
    #[serde(skip)]
    sliding_rope: Option<rope::Config>,
    #[serde(skip)]
    pub(super) gemma: Option<gemma3::Config>,
    #[serde(skip)]
    pub(super) experts: Option<experts::Config>,
}

impl Config {
    pub fn read(given: &Json) -> Result<Config, String> {
        let mut config: Config = settings(given)?;
        config.rope = settings(given)?;
        match config.family {
            Family::Phi3 => config.rope.rename_as_phi3(),
            Family::Qwen3Moe => config.experts = Some(settings(given)?),
            Family::Gemma3 => {
                let gemma: gemma3::Config = settings(given)?;
                let [full, sliding] = gemma.ropes()?;
                (config.rope, config.sliding_rope) = (full, Some(sliding));
                config.hidden_act = gemma.hidden_activation;
                config.gemma = Some(gemma);
            }
            _ => {}
        }
        Ok(config)
    }

    pub fn outline(&self) -> Result<Outline, String> {
        let heads = self.num_attention_heads;
        let groups = self.groups();
        let layers = self.num_hidden_layers;
        let divides = |heads: usize, groups| heads > 0 && heads.checked_rem(groups) == Some(0);
        require!(
            divides(heads, groups),
            "{heads} attention heads do not fall into {groups} key-value heads"
        );
        require!(self.head_width() > 0, "a head has no width");
        let listed = self.layer_types.as_ref().map_or(layers, Vec::len);
        require!(listed >= layers, "layer_types has {listed} entries for {layers} layers");
        let has = |wanted| self.layer_types.as_ref().map(|types| types.contains(&wanted));
        self.check_window(has(LayerType::Sliding).unwrap_or(self.max_window_layers < layers))?;
        self.gemma.iter().try_for_each(gemma3::Config::check)?;
        self.experts.iter().try_for_each(experts::Config::check)?;
        if self.family == Family::Qwen3_5 {
            let values = self.linear_num_value_heads;
            let keys = self.linear_num_key_heads;
            require!(
                divides(values, keys),
                "{values} linear value heads do not fall into {keys} key heads"
            );
            require!(
                (1..=256).contains(&self.linear_conv_kernel_dim),
                "linear_conv_kernel_dim must be from 1 to 256"
            );
            require!(
                self.attn_output_gate != Some(false),
                "Qwen3.5 without attn_output_gate is not supported"
            );
        } else {
            require!(
                has(LayerType::Linear) != Some(true),
                "only Qwen3.5 has linear_attention layers"
            );
            let mut ropes = self.sliding_rope.iter().chain([&self.rope]);
            require!(
                self.family == Family::Phi3 || ropes.all(|rope| rope.share() == 1.0),
                "only Phi-3 and Qwen3.5 have a partial_rotary_factor"
            );
        }
        let (rope, sliding_rope) = self.ropes()?;
        require!(
            sliding_rope.is_none_or(|own| own.short_context().is_none()),
            "rope_type \"longrope\" is not supported for sliding_attention"
        );
        Ok(Outline {
            // In Gemma 3, any other type marks a token of an image.
            token_types: self.gemma.is_some().then_some(1),
            short_context: rope.short_context(),
            ..Outline::new(self.vocab_size, self.max_position_embeddings)
        })
    }

    /// Refuses a window that is empty, or that `is_asked` of some layer in a family that has none.
    fn check_window(&self, is_asked: bool) -> Result<(), String> {
        if matches!(self.family, Family::Llama | Family::Qwen3_5) {
            // A window that no sequence outgrows changes nothing.
            let is_narrow = self.use_sliding_window
                && self.sliding_window.is_some_and(|own| own < self.max_position_embeddings);
            require!(
                !(is_narrow && is_asked),
                "use_sliding_window is not supported for Llama and Qwen3.5"
            );
        }
        require!(self.window() != Some(0), "sliding_window must be at least 1");
        Ok(())
    }

    /// The rotary positions, and those of the layers that slide if they have their own.
    pub(super) fn ropes(&self) -> Result<(Rope, Option<Rope>), String> {
        let make = |own: &rope::Config| own.rope(self.head_width(), self.max_position_embeddings);
        Ok((make(&self.rope)?, self.sliding_rope.as_ref().map(make).transpose()?))
    }

    /// The tokens that each sees in the layers that [slide](Config::slides), if not all.
    pub fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| match self.family {
            Family::Llama | Family::Qwen3_5 => false,
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => self.use_sliding_window,
            Family::Mistral | Family::Phi3 | Family::Gemma3 => true,
        })
    }

    pub fn slides(&self, layer: usize) -> bool {
        match (self.family, &self.layer_types, &self.gemma) {
            (Family::Phi3 | Family::Qwen3Moe, ..) | (Family::Mistral, None, _) => true,
            (_, Some(types), _) => types[layer] == LayerType::Sliding,
            (_, None, Some(gemma)) => !(layer + 1).is_multiple_of(gemma.sliding_window_pattern),
            (_, None, None) => layer >= self.max_window_layers,
        }
    }

    /// The rate of dropout on what each layer adds to the residual stream.
    pub fn residual_dropout(&self) -> f64 {
        self.resid_pdrop.filter(|_| self.family == Family::Phi3).unwrap_or(0.0)
    }

    /// The heads of keys and of values.
    pub fn groups(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    pub fn is_recurrent(&self, layer: usize) -> bool {
        match &self.layer_types {
            Some(types) => types[layer] == LayerType::Linear,
            None => {
                self.family == Family::Qwen3_5
                    && !(layer + 1).is_multiple_of(self.full_attention_interval)
            }
        }
    }
}
