//! Language models that users define.

use super::architecture::{Network, Outline};
use super::inventory::Ledger;
use super::{Checkpoint, Model, Pass};
use crate::nn::Weights;
use crate::trace::require;
use crate::{DType, Error, Result, Value};
use std::sync::Arc;

/// An architecture of your own, for [`Model::custom`].
pub trait LanguageModel: Send + Sync + 'static {
    /// The last hidden state of the pass's tokens, `[batch, length, width]`.
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t>;

    /// The f32 `[batch, length, vocabulary]` logits of a hidden state, each token's from its own
    /// row. A decoder asks only for those of the last token.
    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t>;
}

impl Model {
    /// A language model of your own, whose layers are made from `weights`. It has `vocabulary_size`
    /// token ids, and takes at most `max_length` tokens.
    ///
    /// It trains and [decodes](Model::decoder) as any other, but is saved through its weights.
    pub fn custom(
        network: impl LanguageModel,
        weights: &Weights,
        vocabulary_size: usize,
        max_length: usize,
    ) -> Result<Model> {
        for (name, size) in [("vocabulary_size", vocabulary_size), ("max_length", max_length)] {
            if !(1..=i32::MAX as usize).contains(&size) {
                return Err(Error::Input(format!("{name} is {size}, not from 1 to {}", i32::MAX)));
            }
        }
        let checkpoint = Checkpoint::new(r#"{"model_type": "custom"}"#, [])?;
        Ok(Model {
            config: checkpoint.config.clone(),
            weights: weights.clone(),
            outline: Outline::new(vocabulary_size, max_length),
            network: Arc::new(Checked { network, vocabulary_size }),
            is_language_model: true,
            head: None,
            is_quantised: false,
            ledger: Arc::new(Ledger::new(checkpoint, true, String::new())),
            built: 0,
            table: None,
            prefixes: Default::default(),
            adapter: None,
        })
    }
}

/// Holds a user's results to the shapes that a decoder relies on.
struct Checked<L> {
    network: L,
    vocabulary_size: usize,
}

impl<L: LanguageModel> Network for Checked<L> {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let hidden = self.network.hidden(pass);
        pass.ids().tracer().op("LanguageModel::hidden", &[hidden], || {
            let [batch, length] = pass.ids().dims();
            let fits = hidden.rank() == 3 && hidden.shape()[..2] == [batch, length];
            require!(fits, "it must give [{batch}, {length}, width]");
            Ok(hidden)
        })
    }

    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        let logits = self.network.logits(hidden);
        hidden.tracer().op("LanguageModel::logits", &[logits], || {
            let shape = [hidden.dim(0), hidden.dim(1), self.vocabulary_size];
            let fits = logits.dtype() == DType::F32 && logits.shape() == shape;
            require!(fits, "it must give f32{shape:?}");
            Ok(logits)
        })
    }
}
