//! Initialisers: the distributions that new parameters are drawn from.

use crate::{DType, Error, Result, Tensor};

/// How a new f32 parameter is filled. Fans are those of a weight whose axes are outputs, inputs and
/// then any window.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Normal, with this standard deviation.
    Normal(f64),
    /// Even, between minus this bound and the bound.
    Uniform(f64),
    /// Normal, with a variance of two over the fan-in, which suits ReLU (He et al., 2015).
    Kaiming,
    /// Even, with a variance of two over the sum of both fans (Glorot and Bengio, 2010).
    Xavier,
}

impl Init {
    /// PyTorch's default for the weight and bias of a layer with this many inputs.
    pub(crate) fn for_inputs(fan_in: usize) -> Init {
        Init::Uniform(1.0 / (fan_in.max(1) as f64).sqrt())
    }

    pub(crate) fn tensor(self, shape: &[usize], seed: u64) -> Result<Tensor> {
        let window: f64 = shape.iter().skip(2).map(|&length| length as f64).product();
        let [fan_out, fan_in] = [0, 1]
            .map(|axis| (window * shape.get(axis).map_or(1.0, |&length| length as f64)).max(1.0));
        match self {
            Init::Normal(spread) | Init::Uniform(spread)
                if !(0.0..f32::INFINITY).contains(&(spread as f32)) =>
            {
                Err(Error::Input(format!("{self:?} must be finite and not negative")))
            }
            Init::Constant(value) => Tensor::full(DType::F32, shape, value),
            Init::Normal(deviation) => Tensor::normal(shape, deviation as f32, seed),
            Init::Uniform(bound) => Tensor::uniform(shape, -bound as f32..bound as f32, seed),
            Init::Kaiming => Init::Normal((2.0 / fan_in).sqrt()).tensor(shape, seed),
            Init::Xavier => Init::Uniform((6.0 / (fan_in + fan_out)).sqrt()).tensor(shape, seed),
        }
    }
}
