//! The linear layer.

use super::{Init, Packed, Weights};
use crate::DType::{BF16, F16, F32};
use crate::{Parameter, Result, Value};

/// `x` times the transpose of an `[outputs, inputs]` `weight`, plus a `bias`.
///
/// For an f32 `x`, the parameters may be stored as f16 or bf16. It then computes in f32.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Parameter,
    storage: Storage,
    bias: Option<Parameter>,
}

/// How the weight of a [`Linear`] holds its matrix. The public constructors make only the first
/// kind. The others come from checkpoints.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    /// `[outputs, inputs]` floats, as in PyTorch.
    Plain,
    /// `[inputs, outputs]` floats, as in GPT-2.
    Transposed,
    /// The words of a quantised matrix.
    Packed(Box<Packed>),
}

impl Linear {
    /// A layer that starts as PyTorch's does.
    pub fn new(weights: &Weights, inputs: usize, outputs: usize) -> Result<Linear> {
        let layer = Linear::without_bias(weights, inputs, outputs)?;
        let bias = weights.parameter("bias", [outputs], Init::for_inputs(inputs))?;
        Ok(layer.with_bias(bias))
    }

    /// The same with no bias.
    pub fn without_bias(weights: &Weights, inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = weights.parameter("weight", [outputs, inputs], Init::for_inputs(inputs))?;
        Ok(Linear::from_parameters(weight, None))
    }

    /// A layer over another layer's parameters, or over ones from [`Weights::parameter`]. An
    /// optimiser trains only what its [`Weights`] hold.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Linear {
        Linear { weight, storage: Storage::Plain, bias }
    }

    /// A layer with no bias, over a weight that is stored in any way.
    pub(crate) fn from_stored(weight: Parameter, storage: Storage) -> Linear {
        Linear { weight, storage, bias: None }
    }

    /// A layer with no bias, over a quantised matrix.
    pub(crate) fn from_packed(packed: Packed) -> Linear {
        Linear::from_stored(packed.parts[0].clone(), Storage::Packed(packed.into()))
    }

    pub(crate) fn with_bias(self, bias: Parameter) -> Linear {
        Linear { bias: Some(bias), ..self }
    }

    /// The `[outputs, inputs]` matrix.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        let y = match &self.storage {
            Storage::Plain => x.linear(widened_for(x, &self.weight)),
            Storage::Transposed => x.matmul(widened_for(x, &self.weight)),
            Storage::Packed(packed) => x.tracer().with_change(&self.weight, x, packed.product(x)),
        };
        match &self.bias {
            Some(bias) => y + widened_for(x, bias),
            None => y,
        }
    }
}

/// The value of `parameter`, in f32 if it is half and `x` is f32. That cast loses nothing. Any
/// other difference between their dtypes stays, for the op to refuse.
#[track_caller]
fn widened_for<'t>(x: Value<'t>, parameter: &Parameter) -> Value<'t> {
    let value = x.tracer().parameter(parameter);
    match (parameter.dtype(), x.dtype()) {
        (F16 | BF16, F32) => value.cast(F32),
        // An adapter gives f32 in the place of halves.
        (own, wanted) if own == wanted => value.cast(wanted),
        _ => value,
    }
}
