//! Architectures that load from Hugging Face checkpoints, and decoding with those that are language
//! models.

mod architecture;
mod bert;
mod checkpoint;
mod deberta;
mod decoding;
mod gpt2;
mod gptq;
mod heads;
#[cfg(feature = "hub")]
mod hub;
mod inventory;
mod layers;
mod llama;
mod loader;
mod pass;
mod saving;
mod task;
#[cfg(feature = "tokenizers")]
mod text;
mod tokens;

pub use checkpoint::Checkpoint;
pub use decoding::{Continuation, Decoder, Generation};
#[cfg(feature = "hub")]
pub use hub::Repository;
pub use inventory::Inventory;
#[cfg(feature = "tokenizers")]
pub use text::{
    Batch, Chat, Classifier, Embedder, Encoding, Grouping, Label, Span, Stream, Tagger, Text,
    TextModel, Tokenizer,
};
pub use tokens::Tokens;

use crate::nn::Weights;
use crate::trace::require;
use crate::{Named, Result, Value};
use architecture::{Network, Outline, Source};
use heads::Head;
use inventory::Ledger;
use pass::Pass;
use std::fmt;
use std::sync::Arc;

/// A model of any supported architecture. Clones share its parameters.
///
/// It computes in f32. Its matrices stay as the checkpoint stores them: f32, f16, bf16 or packed
/// int4.
#[derive(Clone)]
pub struct Model {
    config: Arc<serde_json::Value>,
    weights: Weights,
    outline: Outline,
    network: Arc<dyn Network>,
    /// A fine-tuned one. A language model's is part of its network.
    head: Option<Arc<Head>>,
    is_quantised: bool,
    ledger: Arc<Ledger>,
    /// How many parameters it was built with. Users added those that follow.
    built: usize,
    /// The name of its table of tokens.
    table: String,
}

impl Model {
    /// The model in a checkpoint. Its parameters have the names that they have there.
    ///
    /// To train one that is stored in half precision, load [`Checkpoint::widened`].
    pub fn load(checkpoint: &Checkpoint) -> Result<Model> {
        Source { checkpoint, seed: None }.model()
    }

    /// An untrained model for `config`, the text of a `config.json`. Only its `model_type` has no
    /// default.
    ///
    /// Its matrices are stored as the config's `dtype` and `quantization_config` say.
    pub fn seeded(config: &str, seed: u64) -> Result<Model> {
        Source { checkpoint: &Checkpoint::new(config, [])?, seed: Some(seed) }.model()
    }

    /// Its parameters, to train, freeze or save.
    ///
    /// A layer that is added to them starts from the checkpoint, if that has its names. If the
    /// names differ from the checkpoint's only by a prefix, that is an error.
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

    /// Whether it predicts the next token, as opposed to an encoder or a classifier.
    pub fn is_language_model(&self) -> bool {
        self.network.head().is_some()
    }

    /// A language model's `[batch, length, vocabulary]` logits, or any other's last hidden state.
    /// A fine-tuned head's results are among the [`outputs`](Model::outputs).
    ///
    /// In training it applies the config's dropout, except to attention's weights. An id that the
    /// model does not have [fails the run](crate::Tracer::assert).
    #[track_caller]
    pub fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        self.finish(self.hidden(tokens))
    }

    /// The results of the class in the config's `architectures`, under transformers' names.
    ///
    /// | Model | Outputs |
    /// |---|---|
    /// | Language model | `logits`, `[batch, length, vocabulary]` |
    /// | Sequence classifier | `logits`, `[batch, labels]` |
    /// | Token classifier | `logits`, `[batch, length, labels]` |
    /// | Question answering | `start_logits` and `end_logits`, `[batch, length]` |
    ///
    /// All but language models also give `last_hidden_state`, which comes last.
    #[track_caller]
    pub fn outputs<'t>(&self, tokens: Tokens<'t>) -> Named<'t> {
        let hidden = self.hidden(tokens);
        let mut outputs = match &self.head {
            Some(head) => head.forward(hidden, tokens.ids),
            None => Vec::new(),
        };
        outputs.push(match self.network.head() {
            Some(head) => ("logits", head.forward(hidden)),
            None => ("last_hidden_state", hidden),
        });
        Named::new(hidden.tracer(), outputs)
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
            assert_below(tokens.ids, self.vocabulary_size(), "token id");
            if let Some((types, count)) = tokens.types.zip(self.outline.token_types) {
                assert_below(types, count, "token type");
            }
            Ok(())
        });
        self.network.hidden(&Pass::whole(tokens))
    }

    /// The logits for a hidden state, if it is a language model.
    fn finish<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        self.network.head().map_or(hidden, |head| head.forward(hidden))
    }
}

/// Makes a run fail unless each of `ids` is from 0 up to `count`.
fn assert_below(ids: Value<'_>, count: usize, what: &str) {
    let is_known = ids.greater_equal(0) & ids.less(count as i64);
    ids.tracer().assert(is_known, ids, &format!("a {what} is none of the model's {count}"));
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("outline", &self.outline).finish_non_exhaustive()
    }
}
