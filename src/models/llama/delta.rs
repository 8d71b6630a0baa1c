//! Gated DeltaNet (Yang et al., 2025), the linear attention in Qwen3.5's recurrent layers.
//!
//! In place of a KV cache that grows, each head keeps one matrix of a fixed size. Each token decays
//! that matrix, and updates it by the delta rule.

use super::config::Config;
use crate::models::layers::joined;
use crate::models::loader::Loader;
use crate::models::pass::Pass;
use crate::nn::{Init, Linear, by_head};
use crate::{Parameter, Result, Value};

/// What transformers adds to the square of a query's or a key's length, before it divides by that
/// length.
const LENGTH_EPSILON: f64 = 1e-6;

#[derive(Debug)]
pub(super) struct DeltaNet {
    /// Queries, keys and values, side by side.
    project: Linear,
    /// A short causal filter for each of their features.
    filters: Parameter,
    gate: Linear,
    strength: Linear,
    step: Linear,
    step_bias: Parameter,
    log_rate: Parameter,
    norm: Parameter,
    mix: Linear,
}

impl DeltaNet {
    pub fn new(loader: &Loader<'_>, config: &Config) -> Result<DeltaNet> {
        let width = config.hidden_size;
        let heads = config.linear_num_value_heads;
        let taps = config.linear_conv_kernel_dim;
        let keys = config.linear_num_key_heads.saturating_mul(config.linear_key_head_dim);
        let values = heads.saturating_mul(config.linear_value_head_dim);
        let all = keys.saturating_mul(2).saturating_add(values);
        let projection = |name, outputs| loader.at(name).linear(width, outputs, false);
        Ok(DeltaNet {
            project: projection("in_proj_qkv", all)?,
            filters: loader.vector(
                "conv1d.weight",
                [all, 1, taps],
                Init::Uniform(1.0 / (taps as f64).sqrt()),
            )?,
            gate: projection("in_proj_z", values)?,
            strength: projection("in_proj_b", heads)?,
            step: projection("in_proj_a", heads)?,
            step_bias: loader.vector("dt_bias", [heads], Init::Constant(1.0))?,
            log_rate: loader.vector("A_log", [heads], Init::Uniform(3.0))?,
            norm: loader.vector(
                "norm.weight",
                [config.linear_value_head_dim],
                Init::Constant(1.0),
            )?,
            mix: loader.at("out_proj").linear(values, width, false)?,
        })
    }

    pub fn forward<'t>(&self, x: Value<'t>, pass: &Pass<'t>, config: &Config) -> Value<'t> {
        let t = x.tracer();
        let x = pass.masked(x);
        let heads = config.linear_num_value_heads;
        let groups = config.linear_num_key_heads;
        let width = config.linear_key_head_dim;
        let features = config.hidden_act.forward(self.filter(self.project.forward(x), pass));
        // An RMS norm leaves a length of the root of the width. A key's is one, and a query's one
        // over that root.
        let [query, key] =
            [(0, width as f64), (1, (width as f64).sqrt())].map(|(part, divisor)| {
                let own = by_head(
                    features.slice(-1, part * groups * width..(part + 1) * groups * width),
                    groups,
                );
                (own.rms_norm(LENGTH_EPSILON / width as f64) * (1.0 / divisor))
                    .repeat(1, heads / groups)
            });
        let value = by_head(features.slice(-1, 2 * groups * width..), heads);

        let decay = (-t.parameter(&self.log_rate).exp()
            * (self.step.forward(x) + &self.step_bias).softplus())
        .exp();
        let decay = pass.unpadded(decay.transpose(1, 2), 1.0);
        let strength = pass.unpadded(self.strength.forward(x).sigmoid().transpose(1, 2), 0.0);
        let shape = [x.dim(0), heads, width, config.linear_value_head_dim];
        let read = pass.carry(&shape, |state| query.delta_rule(key, value, decay, strength, state));

        let gate = by_head(self.gate.forward(x), heads).silu();
        self.mix.forward(joined(read.rms_norm(config.rms_norm_eps) * &self.norm * gate))
    }

    /// There are so few taps that shifted products, which fuse, do better than a convolution.
    fn filter<'t>(&self, x: Value<'t>, pass: &Pass<'t>) -> Value<'t> {
        let filters = x.tracer().parameter(&self.filters).squeeze(1);
        let length = x.dim(1);
        let all = pass.with_earlier(x, filters.dim(1) - 1);
        let term = |tap: usize| all.slice(1, tap..tap + length) * filters.at(1, tap as isize);
        (1..filters.dim(1)).fold(term(0), |sum, tap| sum + term(tap))
    }
}
