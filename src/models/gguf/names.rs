//! transformers' name for each of a file's tensors, and what the converter has done to it.

use super::config::{Description, Family};
use super::rearranging::Swap;

/// What sets a tensor in the file apart from transformers'.
#[derive(Clone, Copy)]
pub(super) enum Change {
    None,
    /// Its rows are in another order.
    Outputs(Swap),
    /// Its columns are.
    Inputs(Swap),
    /// A norm's weight that counts from one in transformers.
    PlusOne,
    /// Qwen3.5's rates of decay, which transformers has as logarithms.
    Rates(Swap),
    /// Qwen3.5's filters, without their axis of length one.
    Filters(Swap),
    /// GPT-2's matrices are `[inputs, outputs]` in transformers.
    Transposed,
    /// The matrices of all experts are one tensor.
    Stacked,
}

/// Each is a name in the file and one in transformers, without `.weight` or `.bias`.
type Names = &'static [(&'static str, &'static str)];

const LLAMA_ENDS: Names =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
const LLAMA_LAYER: Names = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
// These come before Llama's.
const PHI3_LAYER: Names = &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")];
const GEMMA3_LAYER: Names = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const QWEN3_MOE_LAYER: Names = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
];
const QWEN3_5_LAYER: Names = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    // These two are whole names.
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
];

const GPT2_ENDS: Names = &[
    ("token_embd", "transformer.wte"),
    ("position_embd", "transformer.wpe"),
    ("output_norm", "transformer.ln_f"),
    ("output", "lm_head"),
];
const GPT2_LAYER: Names = &[
    ("attn_norm", "ln_1"),
    ("attn_qkv", "attn.c_attn"),
    ("attn_output", "attn.c_proj"),
    ("ffn_norm", "ln_2"),
    ("ffn_up", "mlp.c_fc"),
    ("ffn_down", "mlp.c_proj"),
];

/// The name and the change of the tensor that the file calls `spelling`. None if it is a part of
/// the layers that draft further tokens, which the model's own result does not depend on.
pub(super) fn translate(
    spelling: &str,
    description: &Description,
) -> Result<Option<(String, Change)>, String> {
    let Description { family, drafting_layers, .. } = description;
    let (ends, layers, tables) = match family {
        Family::Gpt2 => (GPT2_ENDS, "transformer.h", [GPT2_LAYER, &[]]),
        Family::Phi3 => (LLAMA_ENDS, "model.layers", [PHI3_LAYER, LLAMA_LAYER]),
        Family::Gemma3 => (LLAMA_ENDS, "model.layers", [GEMMA3_LAYER, LLAMA_LAYER]),
        Family::Qwen3Moe => (LLAMA_ENDS, "model.layers", [QWEN3_MOE_LAYER, LLAMA_LAYER]),
        Family::Qwen3_5 => (LLAMA_ENDS, "model.layers", [QWEN3_5_LAYER, LLAMA_LAYER]),
        Family::Llama | Family::Qwen2 | Family::Qwen3 => {
            (LLAMA_ENDS, "model.layers", [LLAMA_LAYER, &[]])
        }
    };
    let in_layer = spelling.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let (name, own) = match in_layer.and_then(|(layer, own)| Some((layer.parse().ok()?, own))) {
        Some((layer, _)) if drafting_layers.contains(&layer) => return Ok(None),
        Some((layer, own)) => {
            let name = tables.into_iter().find_map(|table| renamed(own, table));
            (name.map(|name| format!("{layers}.{layer}.{name}")), own)
        }
        None => (renamed(spelling, ends), spelling),
    };
    let name = name.ok_or("is not supported in this architecture")?;
    Ok(Some((name, change(own, description))))
}

fn renamed(spelling: &str, table: Names) -> Option<String> {
    table.iter().find_map(|(own, theirs)| {
        let ending = spelling.strip_prefix(own)?;
        ["", ".weight", ".bias"].contains(&ending).then(|| format!("{theirs}{ending}"))
    })
}

/// That of the tensor called `name` within its layer.
fn change(name: &str, description: &Description) -> Change {
    let Description { family, head_width, linear, .. } = *description;
    let stem = name.split('.').next().unwrap_or(name);
    // transformers keeps the value heads of one key head together, and llama.cpp deals them out.
    let value_heads = |start, run| {
        let inner = linear.value_heads.checked_div(linear.key_heads).unwrap_or(0);
        Swap { start, outer: linear.key_heads, inner, run }
    };
    let queries_and_keys = linear.key_heads.saturating_mul(linear.key_width).saturating_mul(2);
    let after_keys = value_heads(queries_and_keys, linear.value_width);
    match (family, stem) {
        // transformers turns a feature with the one half a head on, and llama.cpp with the next.
        (Family::Llama, "attn_q" | "attn_k") => {
            Change::Outputs(Swap { start: 0, outer: 2, inner: head_width / 2, run: 1 })
        }
        (Family::Gpt2, "attn_qkv" | "attn_output" | "ffn_up" | "ffn_down")
            if name.ends_with(".weight") =>
        {
            Change::Transposed
        }
        (Family::Qwen3Moe, _) if name.ends_with("_exps.weight") => Change::Stacked,
        (Family::Qwen3_5, "attn_qkv") => Change::Outputs(after_keys),
        (Family::Qwen3_5, "ssm_conv1d") => Change::Filters(after_keys),
        (Family::Qwen3_5, "attn_gate") => Change::Outputs(value_heads(0, linear.value_width)),
        (Family::Qwen3_5, "ssm_out") => Change::Inputs(value_heads(0, linear.value_width)),
        (Family::Qwen3_5, "ssm_alpha" | "ssm_beta" | "ssm_dt") => {
            Change::Outputs(value_heads(0, 1))
        }
        (Family::Qwen3_5, "ssm_a") => Change::Rates(value_heads(0, 1)),
        (Family::Qwen3_5, "ssm_norm") => Change::None,
        (Family::Qwen3_5 | Family::Gemma3, _) if stem.ends_with("_norm") => Change::PlusOne,
        _ => Change::None,
    }
}
