//! Normalisation layers. Each `weight` starts at one and each `bias` at zero.

use super::convolution::along_channels;
use super::{Init, Weights};
use crate::trace::require;
use crate::{DType, Parameter, Result, Tensor, Value};

const EPSILON: f64 = 1e-5;

/// The `weight` and `bias` that follow a normalisation.
#[derive(Clone, Debug)]
struct Affine {
    weight: Parameter,
    bias: Parameter,
}

impl Affine {
    fn new(weights: &Weights, width: usize) -> Result<Affine> {
        let weight = weights.parameter("weight", [width], Init::Constant(1.0))?;
        Ok(Affine { weight, bias: weights.parameter("bias", [width], Init::Constant(0.0))? })
    }

    fn require_channels(&self, x: Value<'_>) -> Result<usize, String> {
        let channels = self.weight.shape()[0];
        require!(x.shape().get(1) == Some(&channels), "it takes [batch, {channels}, ..]");
        Ok(channels)
    }

    fn on_channels<'t>(&self, x: Value<'t>) -> Value<'t> {
        let [weight, bias] =
            [&self.weight, &self.bias].map(|own| along_channels(x.tracer().parameter(own), x));
        x * weight + bias
    }
}

/// A width of one would otherwise broadcast.
fn require_width(x: Value<'_>, weight: &Parameter) -> Result<(), String> {
    require!(x.shape().last() == weight.shape().last(), "it takes [.., {}]", weight.shape()[0]);
    Ok(())
}

macro_rules! epsilon {
    () => {
        /// With another number than 1e-5 added under the root.
        #[must_use]
        pub fn epsilon(self, epsilon: f64) -> Self {
            Self { epsilon, ..self }
        }
    };
}

/// Brings the last axis to mean zero and variance one.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    affine: Affine,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer for a last axis of `width`.
    pub fn new(weights: &Weights, width: usize) -> Result<LayerNorm> {
        Ok(LayerNorm { affine: Affine::new(weights, width)?, epsilon: EPSILON })
    }

    pub(crate) fn from_parameters(weight: Parameter, bias: Parameter) -> LayerNorm {
        LayerNorm { affine: Affine { weight, bias }, epsilon: EPSILON }
    }

    epsilon!();

    /// From `[.., width]` to the same.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        x.tracer().op("layer norm", &[x], || {
            require_width(x, &self.affine.weight)?;
            Ok(x.layer_norm(self.epsilon) * &self.affine.weight + &self.affine.bias)
        })
    }
}

/// Divides the last axis by its root mean square. It has no bias.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Parameter,
    /// Whether the factor is `weight + 1`, as in Qwen3.5, and not `weight`.
    is_zero_centred: bool,
    epsilon: f64,
}

impl RmsNorm {
    /// A layer for a last axis of `width`.
    pub fn new(weights: &Weights, width: usize) -> Result<RmsNorm> {
        let weight = weights.parameter("weight", [width], Init::Constant(1.0))?;
        Ok(RmsNorm::from_parameters(weight))
    }

    pub(crate) fn from_parameters(weight: Parameter) -> RmsNorm {
        RmsNorm { weight, is_zero_centred: false, epsilon: EPSILON }
    }

    /// A layer that multiplies by `weight + 1`.
    pub(crate) fn zero_centred(weight: Parameter) -> RmsNorm {
        RmsNorm { weight, is_zero_centred: true, epsilon: EPSILON }
    }

    epsilon!();

    /// From `[.., width]` to the same.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        x.tracer().op("RMS norm", &[x], || {
            require_width(x, &self.weight)?;
            let weight = x.tracer().parameter(&self.weight);
            let normalised = x.rms_norm(self.epsilon);
            let factor = if self.is_zero_centred { weight + 1.0 } else { weight };
            Ok(normalised * factor)
        })
    }
}

/// Brings each group of channels of each example to mean zero and variance one.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    affine: Affine,
    groups: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// A layer for `channels` that fall into `groups`.
    pub fn new(weights: &Weights, groups: usize, channels: usize) -> Result<GroupNorm> {
        Ok(GroupNorm { affine: Affine::new(weights, channels)?, groups, epsilon: EPSILON })
    }

    epsilon!();

    /// From `[batch, channels, ..]` to the same.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        x.tracer().op("group norm", &[x], || {
            let channels = self.affine.require_channels(x)?;
            let groups = self.groups;
            require!(
                channels.checked_rem(groups) == Some(0),
                "{channels} channels do not fall into {groups} groups"
            );
            let grouped =
                x.reshape([x.dim(0), groups, x.shape()[1..].iter().product::<usize>() / groups]);
            Ok(self.affine.on_channels(grouped.layer_norm(self.epsilon).reshape(x.shape())))
        })
    }
}

/// Brings each channel to mean zero and variance one: by the batch's statistics in training, and
/// else by running ones.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    affine: Affine,
    mean: Parameter,
    variance: Parameter,
    batches: Parameter,
    momentum: f64,
    epsilon: f64,
}

impl BatchNorm {
    /// A layer for `channels`, with the buffers `running_mean`, `running_var` and
    /// `num_batches_tracked`.
    pub fn new(weights: &Weights, channels: usize) -> Result<BatchNorm> {
        Ok(BatchNorm {
            affine: Affine::new(weights, channels)?,
            mean: weights.buffer("running_mean", Tensor::full(DType::F32, [channels], 0.0)?)?,
            variance: weights.buffer("running_var", Tensor::full(DType::F32, [channels], 1.0)?)?,
            batches: weights.buffer("num_batches_tracked", Tensor::scalar(0i64))?,
            momentum: 0.1,
            epsilon: EPSILON,
        })
    }

    epsilon!();

    /// With another share than 0.1 of the running statistics replaced by each batch's.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> BatchNorm {
        BatchNorm { momentum, ..self }
    }

    /// From `[batch, channels, ..]` to the same. In training, each call updates its buffers in
    /// turn.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        let t = x.tracer();
        t.op("batch norm", &[x], || {
            let channels = self.affine.require_channels(x)?;
            require!(
                (0.0..=1.0).contains(&self.momentum),
                "the momentum {} is not in 0..=1",
                self.momentum
            );
            require!(self.epsilon >= 0.0, "epsilon must not be negative, unlike {}", self.epsilon);
            let [mean, variance] = match t.is_training() {
                true => self.track(x, x.ty().elements() / channels.max(1))?,
                false => [&self.mean, &self.variance].map(|running| t.parameter(running)),
            };
            let factor = 1.0 / (variance + self.epsilon).sqrt();
            Ok(self.affine.on_channels((x - along_channels(mean, x)) * along_channels(factor, x)))
        })
    }

    /// The mean and variance of the `count` values of each channel.
    fn track<'t>(&self, x: Value<'t>, count: usize) -> Result<[Value<'t>; 2], String> {
        require!(count > 1, "training needs more than one value for each channel");
        let t = x.tracer();
        let others = Vec::from_iter((0..x.rank() as isize).filter(|&axis| axis != 1));
        let mean = x.mean(&others[..]);
        let centred = x - along_channels(mean, x);
        let variance = (centred * centred).mean(&others[..]);
        let unbiased = variance * (count as f64 / (count - 1) as f64);
        for (running, new) in [(&self.mean, mean), (&self.variance, unbiased)] {
            t.revise(running, |old| old * (1.0 - self.momentum) + new * self.momentum);
        }
        t.revise(&self.batches, |count| count + 1);
        Ok([mean, variance])
    }
}
