//! The families that descend from Llama, and transformers' defaults for each.

use crate::models::architecture::overlaid;
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Family {
    Llama,
    /// Attention has a sliding window.
    Mistral,
    /// As Mistral, but one layer makes queries, keys and values, and one a perceptron's gate and
    /// features.
    Phi3,
    /// Queries, keys and values have biases.
    Qwen2,
    /// Queries and keys are normalised.
    Qwen3,
    /// As Qwen3, with [mixtures of experts](super::experts) for perceptrons.
    Qwen3Moe,
    /// As Qwen3, but attention is gated, most layers are recurrent, and a norm's weight counts from
    /// one.
    #[serde(rename = "qwen3_5_text")]
    Qwen3_5,
    /// See [`gemma3`](super::gemma3).
    #[serde(rename = "gemma3_text")]
    Gemma3,
}

impl Family {
    /// What it lays over Llama's defaults.
    fn defaults(self) -> Json {
        let qwen2 = json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768,
        });
        match self {
            Family::Llama => json!({}),
            Family::Mistral => json!({
                "intermediate_size": 14336, "num_key_value_heads": 8,
                "max_position_embeddings": 131072,
            }),
            Family::Phi3 => json!({
                "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
                "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                "rms_norm_eps": 1e-5, "pad_token_id": 32000, "sliding_window": null,
            }),
            Family::Qwen2 => qwen2,
            Family::Qwen3 => overlaid(qwen2, &json!({"head_dim": 128})),
            Family::Qwen3Moe => json!({
                "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
                "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
                "num_experts": 128, "norm_topk_prob": false, "output_router_logits": false,
            }),
            Family::Qwen3_5 => json!({
                "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
                "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
                "partial_rotary_factor": 0.25,
            }),
            Family::Gemma3 => json!({
                "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
                "max_position_embeddings": 131072, "pad_token_id": 0, "tie_word_embeddings": true,
                "query_pre_attn_scalar": 256, "sliding_window_pattern": 6, "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
            }),
        }
    }
}

/// transformers' values for the settings that `given` may leave out.
pub(super) fn defaults(given: &Json) -> Json {
    let llama = json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
        "attention_bias": false, "mlp_bias": false, "full_attention_interval": 4,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    });
    let family = Family::deserialize(&given["model_type"]).unwrap_or(Family::Llama);
    overlaid(llama, &family.defaults())
}

/// The config of the language model, of this `model_type`, in a model that also takes images.
pub(in crate::models) fn text_config(whole: &Json, model_type: &str) -> Json {
    // transformers caps the logits only of a text model that stands alone.
    let own = json!({"model_type": model_type, "final_logit_softcapping": null});
    let mut text = overlaid(whole["text_config"].clone(), &own);
    let of_the_whole = [
        "tie_word_embeddings",
        "dtype",
        "id2label",
        "num_labels",
        "classifier_dropout",
        "token_classification_bias",
    ];
    for key in of_the_whole.into_iter().filter(|key| !whole[key].is_null()) {
        text[key] = whole[key].clone();
    }
    text
}
