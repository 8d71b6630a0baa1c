//! Architectures that load from Hugging Face checkpoints, and decoding with those that are language
//! models.

mod adapting;
mod architecture;
mod bert;
mod cache;
mod checkpoint;
mod custom;
mod deberta;
mod decoding;
mod distilbert;
mod gguf;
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
mod roberta;
mod saving;
mod stack;
mod task;
#[cfg(feature = "tokenizers")]
mod text;
mod tokens;

pub use checkpoint::Checkpoint;
pub use custom::LanguageModel;
pub use decoding::{Continuation, Continuations, Decoder, Generation};
#[cfg(feature = "hub")]
pub use hub::Repository;
pub use inventory::Inventory;
pub use pass::Pass;
#[cfg(feature = "tokenizers")]
pub use text::{
    Batch, Chat, Classifier, Embedder, Encoding, Grouping, Label, Span, Stream, Tagger, Text,
    TextModel, Tokenizer,
};
pub use tokens::Tokens;

use crate::adapters::Adapter;
use crate::nn::Weights;
use crate::trace::require;
use crate::{Named, Result, Value};
use adapting::Prefixes;
use architecture::{Network, Outline, Source};
use heads::Head;
use inventory::Ledger;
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
    is_language_model: bool,
    /// A fine-tuned one. A language model's is part of its network.
    head: Option<Arc<Head>>,
    is_quantised: bool,
    ledger: Arc<Ledger>,
    /// How many parameters it was built with. Users added those that follow.
    built: usize,
    /// The name of its table of tokens. None in a custom model.
    table: Option<String>,
    prefixes: Prefixes,
    /// The network applies it already, but the head does not.
    adapter: Option<Arc<Adapter>>,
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

    /// Its parameters, to train, freeze or save. If it has an [adapter](Model::with_lora), they
    /// are the adapter's alone.
    ///
    /// A layer that is added to them starts from the checkpoint, if that has its names. If the
    /// names differ from the checkpoint's only by a prefix, that is an error.
    pub fn weights(&self) -> &Weights {
        self.adapter().map_or(&self.weights, Adapter::weights)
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
        self.is_language_model
    }

    /// A language model's `[batch, length, vocabulary]` logits, or any other's last hidden state.
    /// A fine-tuned head's results are among the [`outputs`](Model::outputs).
    ///
    /// In training it applies the config's dropout, except to attention's weights. An id that the
    /// model does not have [fails the run](crate::Tracer::assert).
    #[track_caller]
    pub fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        self.network.logits(self.hidden(tokens))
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
    /// All but language models also give `last_hidden_state`, which follows those. A mixture of
    /// experts with `output_router_logits` ends with `router_logits`, `[layers, tokens, experts]`.
    #[track_caller]
    pub fn outputs<'t>(&self, tokens: Tokens<'t>) -> Named<'t> {
        let pass = self.pass(tokens);
        let hidden = self.network.hidden(&pass);
        let mut outputs = match &self.head {
            Some(head) => self.adapted(hidden, || head.forward(hidden, tokens.ids)),
            None => Vec::new(),
        };
        let name = if self.is_language_model { "logits" } else { "last_hidden_state" };
        outputs.push((name, self.network.logits(hidden)));
        if let layers @ [_, ..] = &pass.router_logits.take()[..] {
            outputs.push(("router_logits", hidden.tracer().stack(layers, 0)));
        }
        Named::new(hidden.tracer(), outputs)
    }

    /// The `[batch, length, width]` last hidden state, for embeddings or a head of your own.
    #[track_caller]
    pub fn hidden<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
        self.network.hidden(&self.pass(tokens))
    }

    /// A pass over whole sequences, once they are checked.
    #[track_caller]
    fn pass<'t>(&self, tokens: Tokens<'t>) -> Pass<'t> {
        let [batch, length] = tokens.ids.dims();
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
            if let Some(positions) = tokens.positions {
                require!(
                    positions.dtype().is_integer()
                        && [[batch, length], [1, length]]
                            .iter()
                            .any(|own| positions.shape() == own),
                    "positions must be integers, shaped as the ids or as one row of them"
                );
                if let Some(count) = self.outline.positions {
                    assert_below(positions, count, "position");
                }
            }
            Ok(())
        });
        Pass::whole(tokens)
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
