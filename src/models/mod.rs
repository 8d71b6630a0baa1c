//! Architectures that load from Hugging Face checkpoints, and decoding with those that are language models.

mod architecture;
mod bert;
mod checkpoint;
mod deberta;
mod decoding;
mod gpt2;
mod gptq;
#[cfg(feature = "hub")]
mod hub;
mod layers;
mod llama;
mod loader;
mod pass;
#[cfg(feature = "tokenizers")]
mod text;
mod tokens;

pub use checkpoint::Checkpoint;
pub use decoding::{Continuation, Decoder, Generation};
#[cfg(feature = "hub")]
pub use hub::Repository;
#[cfg(feature = "tokenizers")]
pub use text::{Stream, Tokenizer};
pub use tokens::Tokens;

use crate::files::Staged;
use crate::nn::Weights;
use crate::trace::require;
use crate::{Error, Result, Value};
use architecture::{Network, Outline, Source};
use pass::Pass;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A model of any supported architecture. Clones share its parameters.
///
/// It computes in f32. Its matrices stay as the checkpoint stores them: f32, f16, bf16 or packed int4.
#[derive(Clone)]
pub struct Model {
    config: Arc<serde_json::Value>,
    weights: Weights,
    outline: Outline,
    network: Arc<dyn Network>,
    is_quantised: bool,
}

impl Model {
    /// The model in a checkpoint. Its parameters have the names that they have there.
    ///
    /// To train one that is stored in half precision, load [`Checkpoint::widened`].
    pub fn load(checkpoint: &Checkpoint) -> Result<Model> {
        Source { checkpoint, seed: None }.model()
    }

    /// An untrained model for `config`, the text of a `config.json`. Only its `model_type` has no default.
    ///
    /// Its matrices are stored as the config's `dtype` and `quantization_config` say.
    pub fn seeded(config: &str, seed: u64) -> Result<Model> {
        Source { checkpoint: &Checkpoint::new(config, [])?, seed: Some(seed) }.model()
    }

    /// Writes its config and its weights into `folder`, under the names that transformers gives them.
    ///
    /// The tokenizer's files are not written, nor the parts that loading left out, such as a vision tower. A quantised
    /// model is refused, since its weights are rearranged as they load.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        if self.is_quantised {
            return Err(Error::file(folder, "a quantised model cannot be saved as a checkpoint"));
        }
        std::fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
        let config = Staged::new(&folder.join(checkpoint::CONFIG), format!("{:#}\n", self.config).as_bytes())?;
        self.weights.save(folder.join(checkpoint::WEIGHTS))?;
        config.commit()
    }

    /// Its parameters, to train, freeze or save. A head's can be added to them, and start from the checkpoint if it has them.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The number of token ids.
    pub fn vocabulary_size(&self) -> usize {
        self.outline.vocabulary
    }

    /// The most tokens in a sequence.
    pub fn max_length(&self) -> usize {
        self.outline.max_length
    }

    /// Whether it predicts the next token, as opposed to an encoder.
    pub fn is_language_model(&self) -> bool {
        self.network.head().is_some()
    }

    /// A language model's `[batch, length, vocabulary]` logits, or an encoder's `[batch, length, width]` last hidden state.
    ///
    /// In training it applies the config's dropout, except to attention's weights.
    #[track_caller]
    pub fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        self.finish(self.hidden(tokens))
    }

    /// The `[batch, length, width]` last hidden state, for embeddings or a head of your own.
    #[track_caller]
    pub fn hidden<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        let [_, length] = tokens.ids.dims();
        tokens.ids.tracer().attempt("model", &[tokens.ids], || {
            require!(length <= self.max_length(), "it takes {} tokens at most", self.max_length());
            let mut others = tokens.mask.iter().chain(&tokens.types);
            require!(
                others.all(|other| other.shape() == tokens.ids.shape()),
                "a mask or types must be shaped as the ids"
            );
            Ok(())
        });
        self.network.hidden(&Pass::whole(tokens))
    }

    /// The logits for a hidden state, if it has a head.
    fn finish<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        self.network.head().map_or(hidden, |head| head.forward(hidden))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("outline", &self.outline).finish_non_exhaustive()
    }
}
