//! Convolutions as layers.

use super::{Init, Weights};
use crate::{Conv, Error, Parameter, Result, Value};

/// A convolution over any number of spatial axes, with a `weight` and a `bias`.
#[derive(Clone, Debug)]
pub struct Convolution {
    weight: Parameter,
    bias: Option<Parameter>,
    options: Conv,
}

impl Convolution {
    /// A layer from and to these numbers of channels, that starts as PyTorch's does. `window` has
    /// each axis's length.
    pub fn new(
        weights: &Weights,
        inputs: usize,
        outputs: usize,
        window: impl AsRef<[usize]>,
        options: Conv,
    ) -> Result<Convolution> {
        let layer = Convolution::without_bias(weights, inputs, outputs, window, options)?;
        Ok(Convolution { bias: Some(bias(weights, outputs, &layer.weight)?), ..layer })
    }

    /// The same with no bias, as before a batch norm.
    pub fn without_bias(
        weights: &Weights,
        inputs: usize,
        outputs: usize,
        window: impl AsRef<[usize]>,
        options: Conv,
    ) -> Result<Convolution> {
        let weight = filters(weights, [outputs, inputs], window.as_ref(), &options)?;
        Ok(Convolution { weight, bias: None, options })
    }

    /// A layer over another layer's parameters, or over ones from [`Weights::parameter`]. An
    /// optimiser trains only what its [`Weights`] hold.
    pub fn from_parameters(
        weight: Parameter,
        bias: Option<Parameter>,
        options: Conv,
    ) -> Convolution {
        Convolution { weight, bias, options }
    }

    /// The `[outputs, inputs / groups, ..]` filters.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From `[batch, inputs, ..]` to `[batch, outputs, ..]`.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        with_bias(x.conv(&self.weight, self.options.clone()), self.bias.as_ref())
    }
}

/// A [transposed convolution](Value::conv_transpose), with a `weight` and a `bias`.
#[derive(Clone, Debug)]
pub struct TransposedConvolution {
    weight: Parameter,
    bias: Option<Parameter>,
    options: Conv,
}

impl TransposedConvolution {
    /// A layer from and to these numbers of channels, that starts as PyTorch's does. `window` has
    /// each axis's length.
    pub fn new(
        weights: &Weights,
        inputs: usize,
        outputs: usize,
        window: impl AsRef<[usize]>,
        options: Conv,
    ) -> Result<TransposedConvolution> {
        let layer = TransposedConvolution::without_bias(weights, inputs, outputs, window, options)?;
        Ok(TransposedConvolution { bias: Some(bias(weights, outputs, &layer.weight)?), ..layer })
    }

    /// The same with no bias, as before a batch norm.
    pub fn without_bias(
        weights: &Weights,
        inputs: usize,
        outputs: usize,
        window: impl AsRef<[usize]>,
        options: Conv,
    ) -> Result<TransposedConvolution> {
        let weight = filters(weights, [inputs, outputs], window.as_ref(), &options)?;
        Ok(TransposedConvolution { weight, bias: None, options })
    }

    /// The `[inputs, outputs / groups, ..]` filters.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From `[batch, inputs, ..]` to `[batch, outputs, ..]`.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        with_bias(x.conv_transpose(&self.weight, self.options.clone()), self.bias.as_ref())
    }
}

/// New `[whole, grouped / groups, ..]` filters.
fn filters(
    weights: &Weights,
    [whole, grouped]: [usize; 2],
    window: &[usize],
    options: &Conv,
) -> Result<Parameter> {
    let groups = options.group_count();
    if [whole, grouped].iter().any(|channels| channels.checked_rem(groups) != Some(0)) {
        let cause =
            format!("{weights:?}: {grouped} and {whole} channels do not fall into {groups} groups");
        return Err(Error::Input(cause));
    }
    let shape = [&[whole, grouped / groups], window].concat();
    weights.parameter("weight", &shape, init_for(&shape))
}

fn bias(weights: &Weights, outputs: usize, filters: &Parameter) -> Result<Parameter> {
    weights.parameter("bias", [outputs], init_for(filters.shape()))
}

/// PyTorch counts one filter's elements as the inputs, in a transposed convolution too.
fn init_for(filters: &[usize]) -> Init {
    Init::for_inputs(filters[1..].iter().fold(1, |size, &length| size.saturating_mul(length)))
}

#[track_caller]
fn with_bias<'t>(y: Value<'t>, bias: Option<&Parameter>) -> Value<'t> {
    match bias {
        Some(bias) => y + along_channels(y.tracer().parameter(bias), y),
        None => y,
    }
}

/// A vector, shaped to broadcast along the second axis of `x`.
#[track_caller]
pub(super) fn along_channels<'t>(vector: Value<'t>, x: Value<'t>) -> Value<'t> {
    vector.reshape([vector.shape(), vec![1; x.rank().saturating_sub(2)]].concat())
}
