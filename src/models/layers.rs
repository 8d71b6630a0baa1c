//! The parts that architectures share.

use crate::nn::{Init, Linear, Weights};
use crate::{Parameter, Result, Value};
use serde::Deserialize;

/// The standard deviation of an untrained weight in transformers.
pub(super) const DEVIATION: f64 = 0.02;

pub(super) fn matrix(weights: &Weights, shape: [usize; 2]) -> Result<Parameter> {
    weights.parameter("weight", shape, Init::Normal(DEVIATION))
}

pub(super) fn linear(weights: &Weights, inputs: usize, outputs: usize) -> Result<Linear> {
    Ok(Linear::of(
        matrix(weights, [outputs, inputs])?,
        Some(weights.parameter("bias", [outputs], Init::Constant(0.0))?),
    ))
}

/// An activation, by its names in transformers' configs.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Activation {
    #[serde(alias = "gelu_python")]
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast", alias = "gelu_accurate")]
    GeluNew,
    Relu,
    #[serde(alias = "swish")]
    Silu,
    Tanh,
}

impl Activation {
    pub fn forward(self, x: Value<'_>) -> Value<'_> {
        match self {
            Activation::Gelu => x.gelu(),
            Activation::GeluNew => x.gelu_tanh(),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
            Activation::Tanh => x.tanh(),
        }
    }
}
