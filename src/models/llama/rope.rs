//! The frequencies of rotary position embeddings (RoPE), and the scaling methods that extend them
//! to a longer context.

use crate::models::pass::Pass;
use crate::nn::Rotary;
use crate::trace::require;
use crate::{DType, Result, Tensor, Value};
use gradloom_ir::Unary;
use gradloom_ir::interpreter::Number;
use serde::Deserialize;
use serde_json::Value as Json;
use std::f64::consts::TAU;

/// transformers 5 keeps everything in `rope_parameters`. Earlier releases have `rope_scaling`, and
/// the rest beside it.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Config {
    rope_parameters: Option<Parameters>,
    rope_scaling: Option<Parameters>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct Parameters {
    /// Present if they are nested by the type of layer.
    full_attention: Option<Json>,
    sliding_attention: Option<Json>,
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
}

impl Config {
    fn parameters(&self) -> Parameters {
        let scaling = self.rope_scaling.clone().filter(|own| *own != Parameters::default());
        let own = scaling.or(self.rope_parameters.clone()).unwrap_or_default();
        Parameters {
            rope_type: own.rope_type.or(own.r#type.clone()),
            rope_theta: own.rope_theta.or(self.rope_theta),
            partial_rotary_factor: own.partial_rotary_factor.or(self.partial_rotary_factor),
            original_max_position_embeddings: (self.original_max_position_embeddings)
                .or(own.original_max_position_embeddings),
            ..own
        }
    }

    /// Phi-3's first configs call LongRoPE `su` or `yarn`.
    pub fn rename_as_phi3(&mut self) {
        for own in self.rope_parameters.iter_mut().chain(&mut self.rope_scaling) {
            if matches!(own.rope_type.as_deref().or(own.r#type.as_deref()), Some("su" | "yarn")) {
                own.rope_type = Some("longrope".into());
            }
        }
    }

    /// The share of a head's features that turn.
    pub fn share(&self) -> f64 {
        self.parameters().partial_rotary_factor.unwrap_or(1.0)
    }

    /// For heads of `width`, in a model whose `context` is this many tokens.
    pub(super) fn rope(&self, width: usize, context: usize) -> Result<Rope, String> {
        let own = self.parameters();
        let turned = (width as f64 * self.share()) as usize;
        require!(
            own.full_attention.is_none() && own.sliding_attention.is_none(),
            "rope_parameters for each type of layer are not supported"
        );
        let fits = turned.is_multiple_of(2) && (2..=width.min(1 << 16)).contains(&turned);
        require!(fits, "rotary positions cannot turn {turned} of a head's {width} features");
        let base = own.rope_theta.unwrap_or(1e4);
        let original = own.original_max_position_embeddings.unwrap_or(context as f64);
        let kind = own.rope_type.as_deref().unwrap_or("default");
        let needed = |name, value: Option<f64>| {
            value.ok_or_else(|| format!("rope_type {kind:?} needs a {name}"))
        };
        let plain = Vec::from_iter(Rotary::new(turned, base).frequencies());
        if kind == "longrope" {
            return own.long_rope(&plain, original, context);
        }
        let ramp = |x: f64, from: f64, to: f64| ((x - from) / (to - from)).clamp(0.0, 1.0);
        // Each scaling slows some pairs by a factor, leaves others, and blends those between.
        let (factor, slowed, gain) = match kind {
            "default" => (1.0, vec![0.0; plain.len()], 1.0),
            "linear" => (needed("factor", own.factor)?, vec![1.0; plain.len()], 1.0),
            "llama3" => {
                let low = needed("low_freq_factor", own.low_freq_factor)?;
                let high = needed("high_freq_factor", own.high_freq_factor)?;
                let slowed =
                    plain.iter().map(|frequency| 1.0 - ramp(original * frequency / TAU, low, high));
                (needed("factor", own.factor)?, slowed.collect(), 1.0)
            }
            "yarn" => {
                let factor = own.factor.unwrap_or(context as f64 / original);
                let [first, last] = own.blended(turned, base, original);
                (
                    factor,
                    (0..plain.len()).map(|pair| ramp(pair as f64, first, last)).collect(),
                    own.gain(factor),
                )
            }
            _ => {
                return Err(format!(
                    "rope_type {kind:?} is not supported, only default, linear, llama3, yarn and \
                     longrope"
                ));
            }
        };
        let blend = |(frequency, slowed): (&f64, f64)| frequency * (1.0 - slowed + slowed / factor);
        let frequencies = checked(plain.iter().zip(slowed).map(blend), gain, kind)?;
        Ok(Rope { frequencies, long: None, gain })
    }
}

/// The `frequencies` in f32, if they and the `gain` of this `kind` of scaling are sound.
fn checked(
    frequencies: impl Iterator<Item = f64>,
    gain: f64,
    kind: &str,
) -> Result<Tensor, String> {
    let frequencies = Vec::from_iter(frequencies.map(|frequency| frequency as f32));
    let is_sound = frequencies.iter().all(|frequency| *frequency > 0.0 && frequency.is_finite())
        && gain.is_finite();
    require!(is_sound, "rope_theta and the factors of rope_type {kind:?} must be positive");
    Tensor::new(&frequencies, [frequencies.len()]).map_err(|error| error.to_string())
}

/// LongRoPE (Ding et al., 2024).
impl Parameters {
    /// Each pair has a factor for sequences within the `original` context, and one for longer ones.
    fn long_rope(&self, plain: &[f64], original: f64, context: usize) -> Result<Rope, String> {
        require!(original >= 1.0, "original_max_position_embeddings must be at least 1");
        let factor = self.factor.unwrap_or(context as f64 / original);
        let growth = factor.max(1.0).unary(Unary::Log) / original.unary(Unary::Log);
        let gain = self.attention_factor.unwrap_or((1.0 + growth).sqrt());
        let slowed = |name: &str, factors: &Option<Vec<f64>>| {
            let pairs = plain.len();
            let factors =
                (factors.as_ref().filter(|factors| factors.len() == pairs)).ok_or_else(|| {
                    format!("rope_type \"longrope\" needs a {name} of {pairs} numbers")
                })?;
            checked(plain.iter().zip(factors).map(|(own, factor)| own / factor), gain, "longrope")
        };
        let frequencies = slowed("short_factor", &self.short_factor)?;
        let long = (original as usize, slowed("long_factor", &self.long_factor)?);
        Ok(Rope {
            frequencies,
            long: (self.long_factor != self.short_factor).then_some(long),
            gain,
        })
    }
}

/// YaRN (Peng et al., 2023).
impl Parameters {
    /// The pairs that turn `beta_fast` and `beta_slow` times over the `original` context.
    fn blended(&self, width: usize, base: f64, original: f64) -> [f64; 2] {
        let pair = |turns: f64| {
            width as f64 * (original / (turns * TAU)).unary(Unary::Log)
                / (2.0 * base.unary(Unary::Log))
        };
        let first = pair(self.beta_fast.unwrap_or(32.0));
        let last = pair(self.beta_slow.unwrap_or(1.0));
        let (first, last) =
            if self.truncate == Some(false) { (first, last) } else { (first.floor(), last.ceil()) };
        let first = first.max(0.0);
        let last = last.min(width as f64 - 1.0);
        [first, if first == last { last + 0.001 } else { last }]
    }

    fn gain(&self, factor: f64) -> f64 {
        let gain = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).unary(Unary::Log);
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        })
    }
}

#[derive(Debug)]
pub(super) struct Rope {
    /// The angle by which each pair turns from one position to the next.
    frequencies: Tensor,
    /// A length, and the frequencies of all tokens in a sequence that is longer.
    long: Option<(usize, Tensor)>,
    /// What multiplies the turned features.
    gain: f64,
}

impl Rope {
    /// The longest sequence with the first frequencies, if there are others.
    pub fn short_context(&self) -> Option<usize> {
        self.long.as_ref().map(|&(length, _)| length)
    }

    /// The `[batch or 1, 1, length, pairs]` cosines and sines, which all layers share.
    pub fn factors<'t>(&self, pass: &Pass<'t>) -> [Value<'t>; 2] {
        let positions = pass.positions().cast(DType::F32);
        let short = positions.tracer().constant(&self.frequencies);
        let frequencies = match &self.long {
            Some((length, long)) => pass.outgrows(*length).select(long, short),
            None => short,
        };
        let angles = positions.unsqueeze(1).unsqueeze(-1) * frequencies;
        [angles.cos(), angles.sin()]
            .map(|factor| if self.gain == 1.0 { factor } else { factor * self.gain })
    }
}
