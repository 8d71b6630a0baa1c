//! The inputs of every architecture: token ids, and optionally an attention mask, token types and
//! positions.

use super::Model;
use crate::trace::require;
use crate::{Attention, DType, Error, Graph, Result, Tensor, Value, trace};
use std::collections::BTreeMap;

/// A batch of sequences. Each part is `[batch, length]`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tokens<'t> {
    pub(super) ids: Value<'t>,
    pub(super) mask: Option<Value<'t>>,
    pub(super) types: Option<Value<'t>>,
    pub(super) positions: Option<Value<'t>>,
    attention_dropout: f64,
}

impl<'t> Tokens<'t> {
    /// Tokens by their integer ids.
    #[track_caller]
    pub fn new(ids: Value<'t>) -> Tokens<'t> {
        Tokens {
            ids: as_index(ids),
            mask: None,
            types: None,
            positions: None,
            attention_dropout: 0.0,
        }
    }

    /// With a zero in `mask` for each token, such as padding, that the others must not see.
    pub fn mask(self, mask: Value<'t>) -> Tokens<'t> {
        Tokens { mask: Some(mask), ..self }
    }

    /// With each token's type, such as the number of its sentence.
    #[track_caller]
    pub fn types(self, types: Value<'t>) -> Tokens<'t> {
        Tokens { types: Some(as_index(types)), ..self }
    }

    /// With each token's integer position, as transformers' `position_ids`. One row may serve the
    /// whole batch. Positions do not change which tokens see each other.
    #[track_caller]
    pub fn positions(self, positions: Value<'t>) -> Tokens<'t> {
        Tokens { positions: Some(as_index(positions)), ..self }
    }

    /// With [dropout on attention's weights](Attention::dropout) in training. A config's own rate
    /// does not apply by itself, as it costs memory that grows with the square of the length.
    pub fn attention_dropout(self, rate: f64) -> Tokens<'t> {
        Tokens { attention_dropout: rate, ..self }
    }

    pub(super) fn attention(self, is_causal: bool) -> Attention<'t> {
        let options = Attention::new().dropout(self.attention_dropout);
        let options = if is_causal { options.causal() } else { options };
        let [batch, length] = self.ids.dims();
        self.mask.map_or(options, |mask| {
            options.mask(mask.cast(DType::Bool).reshape([batch, 1, 1, length]))
        })
    }
}

/// A tokenizer's ids are u32, which ops do not take as indices.
#[track_caller]
fn as_index(ids: Value<'_>) -> Value<'_> {
    if ids.dtype().is_integer() && ids.dtype() != DType::I64 { ids.cast(DType::I32) } else { ids }
}

impl Model {
    /// The graph from `input_ids`, and perhaps `attention_mask`, `token_type_ids` and
    /// `position_ids`, to its [`outputs`](Model::outputs).
    ///
    /// It takes tensors of the types of `inputs`, whose ids must be in range.
    pub fn graph<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Graph> {
        let inputs: BTreeMap<&str, &Tensor> = inputs.into_iter().collect();
        self.check(&inputs).map_err(Error::Input)?;
        trace(|t| {
            let declare =
                |name: &str, tensor: &Tensor| t.input(name, tensor.dtype(), tensor.shape());
            let ids = declare("input_ids", inputs["input_ids"]);
            let [mask, types, positions] = ["attention_mask", "token_type_ids", "position_ids"]
                .map(|name| Some(declare(name, inputs.get(name)?)));
            let [types, positions] = [types, positions].map(|own| own.map(as_index));
            let tokens = Tokens { mask, types, positions, ..Tokens::new(ids) };
            for (name, value) in self.outputs(tokens).iter() {
                t.output(name, value);
            }
        })
    }

    fn check(&self, inputs: &BTreeMap<&str, &Tensor>) -> Result<(), String> {
        let ids = inputs.get("input_ids").ok_or("input \"input_ids\" is missing")?;
        let &[_, length] = ids.shape() else {
            return Err(format!("input_ids is {}, not [batch, length]", ids.ty()));
        };
        require!(
            length <= self.max_length(),
            "{length} tokens are more than the model's {}",
            self.max_length()
        );
        for (&name, tensor) in inputs {
            let count = match name {
                "input_ids" => Some(self.vocabulary_size()),
                "token_type_ids" => Some(self.outline.token_types.unwrap_or(usize::MAX)),
                "attention_mask" => Some(2),
                "position_ids" => self.outline.positions,
                _ => {
                    return Err(format!(
                        "there is no input {name:?}, only input_ids, attention_mask, \
                         token_type_ids and position_ids"
                    ));
                }
            };
            require!(
                tensor.shape() == ids.shape()
                    || (name == "position_ids" && tensor.shape() == [1, length]),
                "{name} is {}, but input_ids is {}",
                tensor.ty(),
                ids.ty()
            );
            require!(
                name == "attention_mask" || tensor.dtype().is_integer(),
                "{name} is {}, not integers",
                tensor.ty()
            );
            let Some(count) = count else { continue };
            let values = tensor.array().map_err(|error| error.to_string())?;
            let is_valid =
                |value: f64| value.fract() == 0.0 && (0.0..count as f64).contains(&value);
            if let Some(value) = values.scalars().find(|value| !is_valid(value.to_f64())) {
                return Err(format!(
                    "{name} holds {value}, which is not a whole number from 0 up to, but below, \
                     {count}"
                ));
            }
        }
        Ok(())
    }
}
