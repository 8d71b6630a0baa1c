//! The settings that only Gemma 3's text model has (Gemma Team, 2025).
//!
//! It is Qwen3, but most layers have a sliding window and rotary frequencies of their own. The
//! tokens' rows are scaled, each layer's result is normalised too, and a norm's weight counts from
//! one.

use super::rope;
use crate::models::architecture::overlaid;
use crate::models::checkpoint::settings;
use crate::models::layers::Activation;
use crate::trace::require;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

/// The keys of its `rope_parameters`.
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Config {
    pub hidden_activation: Activation,
    /// The scores are divided by its root, in place of that of a head's width.
    pub query_pre_attn_scalar: f64,
    /// Without `layer_types`, the last of each so many layers has no window.
    pub sliding_window_pattern: usize,
    pub final_logit_softcapping: Option<f64>,
    attn_logit_softcapping: Option<f64>,
    use_bidirectional_attention: Option<bool>,
    rope_parameters: Option<Map<String, Json>>,
    rope_scaling: Option<Map<String, Json>>,
    rope_theta: f64,
    rope_local_base_freq: f64,
    partial_rotary_factor: Option<f64>,
}

impl Config {
    pub fn check(&self) -> Result<(), String> {
        require!(self.attn_logit_softcapping.is_none(), "attn_logit_softcapping is not supported");
        require!(
            self.use_bidirectional_attention != Some(true),
            "use_bidirectional_attention is not supported"
        );
        require!(self.query_pre_attn_scalar > 0.0, "query_pre_attn_scalar must be positive");
        require!(self.sliding_window_pattern > 0, "sliding_window_pattern must be positive");
        require!(
            self.final_logit_softcapping.is_none_or(|cap| cap > 0.0),
            "final_logit_softcapping must be positive"
        );
        Ok(())
    }

    /// The rotary settings of the layers without a window, and of those with one.
    pub fn ropes(&self) -> Result<[rope::Config; 2], String> {
        let nested = self.rope_parameters.clone().unwrap_or_default();
        if let Some(key) = nested.keys().find(|key| !LAYER_TYPES.contains(&key.as_str())) {
            return Err(format!("rope_parameters has {key:?}, but Gemma 3's has {LAYER_TYPES:?}"));
        }
        let read = |parameters: Json, base: f64| {
            settings(&json!({
                "rope_parameters": parameters, "rope_theta": base,
                "partial_rotary_factor": self.partial_rotary_factor,
            }))
        };
        let [full, sliding] = LAYER_TYPES.map(|key| nested.get(key).cloned().unwrap_or_default());
        let full = overlaid(full, &json!(self.rope_scaling));
        Ok([read(full, self.rope_theta)?, read(sliding, self.rope_local_base_freq)?])
    }
}
