//! A file's rotary positions, as transformers' settings.

use super::config::{Family, Sizes};
use super::metadata::Settings;
use super::stored::Stored;
use crate::DType;
use crate::trace::require;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

/// `rope.freq_base` in a file that has none.
pub(super) const USUAL_BASE: f64 = 1e4;
/// The most features of a head that turn. It bounds the factors, which are read at once.
const MOST_TURNED: usize = 1 << 16;

/// The settings of the config. Factors for the frequencies are taken out of `tensors`.
pub(super) fn config(
    family: Family,
    settings: &Settings<'_>,
    sizes: &Sizes,
    tensors: &mut BTreeMap<String, Stored>,
) -> Result<Json, String> {
    let width = sizes.head_width;
    let turned = settings.optional("rope.dimension_count")?.unwrap_or(width);
    let may_turn_some = matches!(family, Family::Phi3 | Family::Qwen3_5);
    require!(
        turned <= MOST_TURNED && (turned == width || may_turn_some),
        "{} = {turned} is not supported for heads of {width}",
        settings.key("rope.dimension_count")
    );
    // The share is multiplied by the width and rounded down, so it must not fall short.
    let share = if turned == width { 1.0 } else { (turned as f64 / width as f64).next_up() };

    let mut take = |name| tensors.remove(name).map(|own| factors(name, &own, turned)).transpose();
    let by_pair = match family {
        // Llama 3's scaling, worked out for each pair.
        Family::Llama => take("rope_freqs.weight")?.map(|all| [all.clone(), all]),
        Family::Phi3 => {
            match [take("rope_factors_short.weight")?, take("rope_factors_long.weight")?] {
                [Some(short), Some(long)] => Some([short, long]),
                [None, None] => None,
                _ => {
                    return Err(
                        "it has only one of rope_factors_short and rope_factors_long".into()
                    );
                }
            }
        }
        _ => None,
    };
    let original = settings.nonzero("rope.scaling.original_context_length")?;
    Ok(json!({
        "rope_theta": settings.optional("rope.freq_base")?.unwrap_or(USUAL_BASE),
        "partial_rotary_factor": share,
        "original_max_position_embeddings": original.unwrap_or(sizes.context),
        "rope_scaling": scaling(settings, by_pair)?,
    }))
}

/// `by_pair` has the divisors of the frequencies in a short sequence, and in a long one.
fn scaling(settings: &Settings<'_>, by_pair: Option<[Vec<f32>; 2]>) -> Result<Json, String> {
    let kind = settings.optional("rope.scaling.type")?.unwrap_or("linear");
    // The second is the older key.
    let factor =
        settings.nonzero("rope.scaling.factor")?.or(settings.nonzero("rope.scale_linear")?);
    let factor: f64 = factor.filter(|_| kind != "none").unwrap_or(1.0);
    Ok(match (kind, by_pair) {
        // LongRoPE is transformers' one way to give each pair a factor.
        ("none" | "linear" | "longrope", Some(by_pair)) => {
            let [short, long] =
                by_pair.map(|all| Vec::from_iter(all.iter().map(|&own| f64::from(own) * factor)));
            json!({
                "rope_type": "longrope", "short_factor": short, "long_factor": long,
                "attention_factor": settings.optional("rope.scaling.attn_factor")?.unwrap_or(1.0),
            })
        }
        ("none" | "linear", None) if factor == 1.0 => Json::Null,
        ("linear", None) => json!({"rope_type": "linear", "factor": factor}),
        ("yarn", None) => json!({
            "rope_type": "yarn", "factor": factor,
            "beta_fast": settings.optional::<f64>("rope.scaling.yarn_beta_fast")?,
            "beta_slow": settings.optional::<f64>("rope.scaling.yarn_beta_slow")?,
        }),
        (_, by_pair) => {
            let key = settings.key("rope.scaling.type");
            let factors = if by_pair.is_some() { "with" } else { "without" };
            return Err(format!("{key} {kind:?} is not supported {factors} tensors of factors"));
        }
    })
}

/// The tensor called `name`, with a number for each pair of the `turned` features.
fn factors(name: &str, stored: &Stored, turned: usize) -> Result<Vec<f32>, String> {
    require!(stored.shape == [turned / 2], "tensor {name:?} must have {} factors", turned / 2);
    let factors = stored.floats()?.cast(DType::F32).and_then(|own| own.to_vec::<f32>());
    let factors = factors.map_err(|error| error.to_string())?;
    let is_sound = factors.iter().all(|factor| factor.is_normal() && *factor > 0.0);
    require!(is_sound, "the factors in tensor {name:?} must be positive");
    Ok(factors)
}
