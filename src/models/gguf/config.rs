//! transformers' config for a file's settings. Where the file is silent, llama.cpp's rule holds.

use super::metadata::{Metadata, Settings, optional, required};
use super::rope;
use super::stored::Stored;
use crate::models::architecture::overlaid;
use crate::trace::require;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Gemma3,
    Gpt2,
    Llama,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3_5,
    Qwen3Moe,
}

/// Each family's `general.architecture`, and its `model_type`.
const FAMILIES: [(Family, &str, &str); 8] = [
    (Family::Gemma3, "gemma3", "gemma3_text"),
    (Family::Gpt2, "gpt2", "gpt2"),
    (Family::Llama, "llama", "llama"),
    (Family::Phi3, "phi3", "phi3"),
    (Family::Qwen2, "qwen2", "qwen2"),
    (Family::Qwen3, "qwen3", "qwen3"),
    (Family::Qwen3_5, "qwen35", "qwen3_5_text"),
    (Family::Qwen3Moe, "qwen3moe", "qwen3_moe"),
];

/// The entry of [`FAMILIES`] for a file.
pub(super) fn family(metadata: &Metadata) -> Result<(Family, &'static str, &'static str), String> {
    let kind = optional(metadata, "general.type")?.unwrap_or("model");
    require!(kind == "model", "it is no model: its general.type is {kind:?}");
    let architecture: &str = required(metadata, "general.architecture")?;
    FAMILIES.into_iter().find(|&(_, own, _)| own == architecture).ok_or_else(|| {
        let known = FAMILIES.map(|(_, architecture, _)| architecture);
        format!("general.architecture {architecture:?} is not supported, only {known:?}")
    })
}

/// A model's config, and what else it takes to understand its tensors.
pub(super) struct Description {
    pub family: Family,
    pub config: Json,
    pub head_width: usize,
    pub linear: LinearHeads,
    /// The layers after the model's own, which only guess further tokens.
    pub drafting_layers: Range<usize>,
}

/// The heads of Qwen3.5's recurrent layers.
#[derive(Clone, Copy, Default)]
pub(super) struct LinearHeads {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
}

impl Description {
    /// It takes from `tensors` those that are settings in transformers.
    pub fn new(
        (family, architecture, model_type): (Family, &str, &str),
        metadata: &Metadata,
        tensors: &mut BTreeMap<String, Stored>,
    ) -> Result<Description, String> {
        let settings = Settings::new(metadata, architecture);
        let sizes = Sizes::read(&settings)?;
        let table = tensors.get("token_embd.weight").ok_or("it has no tensor token_embd.weight")?;
        let common = json!({
            "model_type": model_type,
            "vocab_size": table.shape[0],
            "tie_word_embeddings": !tensors.contains_key("output.weight"),
            "pad_token_id": null,
        });
        let linear = match family {
            Family::Qwen3_5 => LinearHeads::read(&settings)?,
            _ => LinearHeads::default(),
        };
        let own = match family {
            Family::Gpt2 => gpt2(&settings, &sizes)?,
            _ => overlaid(
                llama_lineage(family, &settings, &sizes, tensors)?,
                &match family {
                    Family::Gemma3 => gemma3(&settings, &sizes)?,
                    Family::Llama => mistral(&settings)?,
                    Family::Phi3 => json!({"sliding_window": window(&settings)?}),
                    Family::Qwen3_5 => qwen3_5(&settings, linear)?,
                    Family::Qwen3Moe => experts(&settings, &sizes)?,
                    _ => json!({}),
                },
            ),
        };
        settings.refuse_others()?;
        Ok(Description {
            family,
            config: overlaid(common, &own),
            head_width: sizes.head_width,
            linear,
            drafting_layers: sizes.layers..sizes.all_layers,
        })
    }
}

/// What every family has.
pub(super) struct Sizes {
    pub context: usize,
    pub head_width: usize,
    width: usize,
    inner: usize,
    heads: usize,
    layers: usize,
    /// With those that only draft.
    all_layers: usize,
}

impl Sizes {
    fn read(settings: &Settings<'_>) -> Result<Sizes, String> {
        let width: usize = settings.required("embedding_length")?;
        let heads: usize = settings.required("attention.head_count")?;
        require!(heads > 0, "{} is 0", settings.key("attention.head_count"));
        let head_width = settings.optional("attention.key_length")?.unwrap_or(width / heads);
        let value_width = settings.optional("attention.value_length")?.unwrap_or(width / heads);
        require!(
            value_width == head_width,
            "attention.value_length {value_width} is not supported with a key_length of \
             {head_width}"
        );
        let all_layers: usize = settings.required("block_count")?;
        let drafting = settings.optional("nextn_predict_layers")?.unwrap_or(0);
        require!(
            drafting < all_layers,
            "{} leaves the model no layer",
            settings.key("block_count")
        );
        Ok(Sizes {
            context: settings.required("context_length")?,
            head_width,
            width,
            inner: settings.required("feed_forward_length")?,
            heads,
            layers: all_layers - drafting,
            all_layers,
        })
    }
}

fn gpt2(settings: &Settings<'_>, sizes: &Sizes) -> Result<Json, String> {
    let groups = settings.optional("attention.head_count_kv")?.unwrap_or(sizes.heads);
    require!(groups == sizes.heads, "GPT-2 with attention.head_count_kv {groups} is not supported");
    Ok(json!({
        "n_positions": sizes.context,
        "n_embd": sizes.width,
        "n_inner": sizes.inner,
        "n_layer": sizes.layers,
        "n_head": sizes.heads,
        "layer_norm_epsilon": settings.required::<f64>("attention.layer_norm_epsilon")?,
    }))
}

fn llama_lineage(
    family: Family,
    settings: &Settings<'_>,
    sizes: &Sizes,
    tensors: &mut BTreeMap<String, Stored>,
) -> Result<Json, String> {
    let has = |ending: &str| tensors.keys().any(|name| name.ends_with(ending));
    let own = json!({
        "max_position_embeddings": sizes.context,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": settings.optional("attention.head_count_kv")?.unwrap_or(sizes.heads),
        "head_dim": sizes.head_width,
        "rms_norm_eps": settings.required::<f64>("attention.layer_norm_rms_epsilon")?,
        "attention_bias": has(".attn_q.bias"),
        "mlp_bias": has(".ffn_up.bias"),
    });
    Ok(overlaid(own, &rope::config(family, settings, sizes, tensors)?))
}

fn window(settings: &Settings<'_>) -> Result<Option<usize>, String> {
    settings.nonzero("attention.sliding_window")
}

/// A Llama with a window is a Mistral.
fn mistral(settings: &Settings<'_>) -> Result<Json, String> {
    Ok(match window(settings)? {
        Some(window) => json!({"model_type": "mistral", "sliding_window": window}),
        None => json!({}),
    })
}

fn gemma3(settings: &Settings<'_>, sizes: &Sizes) -> Result<Json, String> {
    /// No key gives the scale of the scores. The 27B model alone has another, and llama.cpp knows
    /// it by its layers.
    const LAYERS_OF_27B: usize = 62;
    const PATTERN: &str = "attention.sliding_window_pattern";
    let scalar =
        if sizes.layers == LAYERS_OF_27B { sizes.width / sizes.heads } else { sizes.head_width };
    let sliding_base = settings.optional("rope.freq_base_swa")?.unwrap_or(rope::USUAL_BASE);
    let mut own = json!({
        "query_pre_attn_scalar": scalar,
        "sliding_window": window(settings)?,
        "rope_local_base_freq": sliding_base,
        "final_logit_softcapping": settings.nonzero::<f64>("final_logit_softcapping")?,
    });
    match (settings.optional::<Json>(PATTERN)?, window(settings)?) {
        (_, None) => own["sliding_window_pattern"] = json!(1),
        (Some(Json::Array(_)), _) => {
            own["layer_types"] = layer_types(settings.required(PATTERN)?, "sliding_attention")
        }
        (Some(period), _) => own["sliding_window_pattern"] = period,
        (None, _) => {}
    }
    Ok(own)
}

/// `name` for each layer that is `marked`, and full attention for the others.
fn layer_types(marked: Vec<bool>, name: &str) -> Json {
    marked.into_iter().map(|is_marked| if is_marked { name } else { "full_attention" }).collect()
}

fn experts(settings: &Settings<'_>, sizes: &Sizes) -> Result<Json, String> {
    let chosen: usize = settings.required("expert_used_count")?;
    let inner = settings.nonzero("expert_feed_forward_length")?;
    Ok(json!({
        "num_experts": settings.required::<usize>("expert_count")?,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": inner.unwrap_or(sizes.inner / chosen.max(1)),
        "norm_topk_prob": true,
    }))
}

impl LinearHeads {
    fn read(settings: &Settings<'_>) -> Result<LinearHeads, String> {
        let value_heads: usize = settings.required("ssm.time_step_rank")?;
        let values: usize = settings.required("ssm.inner_size")?;
        require!(
            values.checked_rem(value_heads) == Some(0),
            "ssm.inner_size {values} does not divide into {value_heads} heads"
        );
        Ok(LinearHeads {
            key_heads: settings.required("ssm.group_count")?,
            key_width: settings.required("ssm.state_size")?,
            value_heads,
            value_width: values / value_heads,
        })
    }
}

fn qwen3_5(settings: &Settings<'_>, linear: LinearHeads) -> Result<Json, String> {
    // These share the frequencies out among an image's axes. A text is at one position on all.
    settings.optional::<Vec<i64>>("rope.dimension_sections")?;
    let recurrent = settings.optional("attention.recurrent_layers")?;
    Ok(json!({
        "linear_conv_kernel_dim": settings.required::<usize>("ssm.conv_kernel")?,
        "linear_num_key_heads": linear.key_heads,
        "linear_key_head_dim": linear.key_width,
        "linear_num_value_heads": linear.value_heads,
        "linear_value_head_dim": linear.value_width,
        "full_attention_interval": settings.optional("full_attention_interval")?.unwrap_or(4),
        "layer_types": recurrent.map(|marked| layer_types(marked, "linear_attention")),
    }))
}
