//! Loading the layers of [`nn`](crate::nn) from a checkpoint, and other parts that architectures
//! share.
//!
//! Matrices stay as the checkpoint stores them: f32, half or quantised. Biases and the weights of
//! norms become f32. Every layer computes in f32.

use super::architecture::Ends;
use super::gptq::{self, Quantisation};
use super::loader::{DEVIATION, Loader};
use crate::nn::{Embedding, Init, LayerNorm, Linear, Packed, Storage};
use crate::{Result, Value};
use serde::Deserialize;

/// Each method makes one layer from the tensors under the loader's prefix.
impl Loader<'_> {
    pub fn embedding(&self, count: usize, width: usize) -> Result<Embedding> {
        self.matrix([count, width], DEVIATION).map(Embedding::from_parameters)
    }

    pub fn linear(&self, inputs: usize, outputs: usize, has_bias: bool) -> Result<Linear> {
        let layer = match self.quantisation() {
            Some(quantisation) => gptq::linear(self, quantisation, inputs, outputs)?,
            None => match self.packed([outputs, inputs])? {
                Some(packed) => Linear::from_packed(packed),
                None => Linear::from_parameters(self.matrix([outputs, inputs], DEVIATION)?, None),
            },
        };
        if has_bias { self.add_bias(layer, outputs) } else { Ok(layer) }
    }

    /// GPT-2's linear layer, which stores `[inputs, outputs]` and has a bias. A seeded matrix has
    /// this standard `deviation`.
    pub fn transposed_linear(
        &self,
        inputs: usize,
        outputs: usize,
        deviation: f64,
    ) -> Result<Linear> {
        let layer = match self.quantisation() {
            Some(quantisation) => gptq::linear(self, quantisation, inputs, outputs)?,
            None => match self.packed([inputs, outputs])? {
                Some(packed) => Linear::from_packed(packed),
                None => {
                    let weight = self.matrix([inputs, outputs], deviation)?;
                    Linear::from_stored(weight, Storage::Transposed)
                }
            },
        };
        self.add_bias(layer, outputs)
    }

    /// A layer of a fine-tuned head. It is small, so its floats are f32 however they are stored.
    pub fn head_linear(&self, inputs: usize, outputs: usize, has_bias: bool) -> Result<Linear> {
        if self.has("qweight") {
            return self.linear(inputs, outputs, has_bias);
        }
        let weight = self.of_head("weight", [outputs, inputs], Init::Normal(DEVIATION))?;
        let bias = has_bias.then(|| self.of_head("bias", [outputs], Init::Constant(0.0)));
        Ok(Linear::from_parameters(weight, bias.transpose()?))
    }

    pub fn layer_norm(&self, width: usize, epsilon: f64) -> Result<LayerNorm> {
        let weight = self.vector("weight", [width], Init::Constant(1.0))?;
        let bias = self.vector("bias", [width], Init::Constant(0.0))?;
        Ok(LayerNorm::from_parameters(weight, bias).epsilon(epsilon))
    }

    /// How the linear layer here is quantised, if it is. Quantisers leave some layers as they were,
    /// so it is the checkpoint's tensors that say so, and not the config alone.
    fn quantisation(&self) -> Option<&Quantisation> {
        let quantisation = self.supply.quantisation.as_ref()?;
        (self.has("qweight") || !self.has("weight")).then_some(quantisation)
    }

    fn add_bias(&self, layer: Linear, outputs: usize) -> Result<Linear> {
        Ok(layer.with_bias(self.vector("bias", [outputs], Init::Constant(0.0))?))
    }
}

/// A decoder's table of tokens.
#[derive(Debug)]
pub(super) enum Words {
    Floats(Embedding),
    /// It has a column for each token.
    Packed(Packed),
}

impl Words {
    fn new(loader: &Loader<'_>, [count, width]: [usize; 2]) -> Result<Words> {
        match loader.packed([count, width])? {
            Some(packed) => Ok(Words::Packed(packed)),
            None => loader.embedding(count, width).map(Words::Floats),
        }
    }

    /// See [`Embedding::padding_id`]. A packed table has no gradient at all.
    pub fn padding_id(self, id: Option<i64>) -> Words {
        match self {
            Words::Floats(table) => Words::Floats(table.padding_id(id)),
            packed => packed,
        }
    }

    /// See [`Embedding::rows`].
    #[track_caller]
    pub fn rows<'t>(&self, ids: Value<'t>) -> Value<'t> {
        match self {
            Words::Floats(table) => table.rows(ids),
            Words::Packed(packed) => packed.columns(ids),
        }
    }

    /// The last layer that shares its weights.
    fn tied_head(&self) -> Linear {
        match self {
            Words::Floats(table) => Linear::from_parameters(table.weight().clone(), None),
            Words::Packed(packed) => Linear::from_packed(packed.clone()),
        }
    }
}

/// A decoder's table of tokens, and its last layer if it is a language model.
///
/// If they are tied, a checkpoint may have either or both.
pub(super) fn words_and_head(
    table: &Loader<'_>,
    ends: &Ends<'_, '_>,
    [count, width]: [usize; 2],
    is_tied: bool,
) -> Result<(Words, Option<Linear>)> {
    let Some(head) = ends.language_head else {
        return Ok((Words::new(table, [count, width])?, None));
    };
    let supply = head.supply;
    let is_under_head = is_tied && !table.has("weight") && head.has("weight");
    let words = Words::new(if is_under_head { head } else { table }, [count, width])?;
    let is_asked =
        supply.checkpoint.is_none() && supply.quantisation.as_ref().is_some_and(|own| own.has_head);
    if is_asked || head.has("qweight") || head.quantised().is_some() {
        return Ok((words, Some(head.linear(width, count, false)?)));
    }
    // A head that was trained apart wins over the config, as in transformers.
    let differs = match (head.stored("weight"), &words) {
        (Some(own), Words::Floats(words)) if is_tied => {
            supply.ledger.note(&head.name("weight"));
            !own.has_values_of(&words.weight().get()?)?
        }
        _ => false,
    };
    let head = if is_tied && !differs {
        words.tied_head()
    } else {
        Linear::from_parameters(head.matrix([count, width], DEVIATION)?, None)
    };
    Ok((words, Some(head)))
}

/// The heads of `[batch, heads, length, width]`, side by side again.
pub(super) fn joined(heads: Value<'_>) -> Value<'_> {
    heads.transpose(1, 2).flatten(2)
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
