//! From texts to answers: embeddings, labels for a text, and labels for its tokens.

mod classifier;
mod embedder;
mod modules;
mod pooling;
mod runner;
mod tagger;

pub use classifier::{Classifier, Label};
pub use embedder::Embedder;
pub use tagger::{Grouping, Span, Tagger};

use super::{Encoding, Text, Tokenizer};
use crate::adapters::SavedAdapter;
use crate::models::heads::Head;
use crate::models::{Checkpoint, Model};
use crate::{Error, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A model with its tokenizer, which makes an [`Embedder`], a [`Classifier`] or a [`Tagger`].
///
/// ```no_run
/// use gradloom::models::TextModel;
/// use gradloom::{Device, Numerics};
///
/// let model = TextModel::open("all-MiniLM-L6-v2")?;
/// let embedder = model.embedder(&Device::auto()?, Numerics::default())?;
/// let vectors = embedder.embed(["A kitten dozes.", "Rates rose again."])?;
/// # Ok::<(), gradloom::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TextModel {
    model: Model,
    tokenizer: Arc<Tokenizer>,
    /// Where sentence-transformers' files would be.
    folder: Option<PathBuf>,
    truncates: bool,
}

impl TextModel {
    /// A model that is at hand, such as one that has just been trained.
    pub fn new(model: &Model, tokenizer: Tokenizer) -> TextModel {
        let tokenizer = Arc::new(tokenizer);
        TextModel { model: model.clone(), tokenizer, folder: None, truncates: false }
    }

    /// The checkpoint in a folder, with any settings that sentence-transformers saved there, or a
    /// GGUF file.
    pub fn open(path: impl AsRef<Path>) -> Result<TextModel> {
        let checkpoint = Checkpoint::open(&path)?;
        let model = Model::load(&checkpoint)?;
        let tokenizer = Tokenizer::open(&path)?;
        Ok(TextModel {
            folder: checkpoint.folder().map(PathBuf::from),
            ..TextModel::new(&model, tokenizer)
        })
    }

    /// The same from a [`Repository`](crate::models::Repository) such as `dslim/bert-base-NER`.
    #[cfg(feature = "hub")]
    pub fn from_hub(id: &str) -> Result<TextModel> {
        if let Some(checkpoint) = crate::models::hub::open_gguf(id, Checkpoint::open_gguf) {
            return Ok(TextModel::new(&Model::load(&checkpoint?)?, Tokenizer::from_hub(id)?));
        }
        // These come first, so that a cache which has the weights is whole when used offline.
        let repository = crate::models::Repository::open(id)?;
        modules::fetch(&repository)?;
        let folder = Tokenizer::fetch(&repository)?;
        Checkpoint::from_hub(id)?;
        TextModel::open(folder)
    }

    /// The same with a saved adapter on its model.
    pub fn with_adapter(self, saved: &SavedAdapter) -> Result<TextModel> {
        Ok(TextModel { model: self.model.with_adapter(saved)?, ..self })
    }

    /// Whether an embedder or a classifier cuts a text that is too long, with a warning in the log.
    /// By default such a text is an error. A tagger reads all of it either way.
    #[must_use]
    pub fn truncate(self, truncates: bool) -> TextModel {
        TextModel { truncates, ..self }
    }

    /// The most tokens in a sequence. sentence-transformers may have its `own` limit, which
    /// replaces the tokenizer's.
    fn max_length(&self, own: Option<usize>) -> usize {
        own.unwrap_or(self.tokenizer.max_length).min(self.model.max_length())
    }

    /// The tokens of each text, within `limit`.
    fn encode<'a>(
        &self,
        texts: impl Iterator<Item = Text<'a>>,
        limit: usize,
    ) -> Result<Vec<Encoding>> {
        let mut encodings = Vec::new();
        let mut cut = 0;
        for (text, number) in texts.zip(1..) {
            let encoding = self.tokenizer.tokenize(text)?;
            encodings.push(match encoding.tokens.len() {
                0 => return Err(Error::Input(format!("text {number} has no tokens"))),
                length if length <= limit => encoding,
                _ if self.truncates => {
                    cut += 1;
                    encoding.truncated(limit)?
                }
                length => {
                    return Err(Error::Input(format!(
                        "text {number} has {length} tokens, and the model takes {limit}; split \
                         it, or have it cut with `truncate`"
                    )));
                }
            });
        }
        if cut > 0 {
            tracing::warn!("cut {cut} of {} texts to {limit} tokens", encodings.len());
        }
        Ok(encodings)
    }

    /// Whether its head labels each token, and not a sequence. None if it labels neither.
    fn labels_tokens(&self) -> Option<bool> {
        match self.model.head.as_deref()? {
            Head::Classifier { pooler, .. } => Some(pooler.is_none()),
            _ => None,
        }
    }

    /// The error for a model that is not of a class that ends in `ending`.
    fn wrong_head(&self, task: &str, ending: &str) -> Error {
        let found = match &self.model.config["architectures"] {
            serde_json::Value::Null => "this one names none".into(),
            classes => format!("it is {classes}"),
        };
        self.fault(format!("to {task}, a model's class must end in {ending}, but {found}"))
    }

    /// The name of a label, or transformers' stand-in if the config has none.
    fn label(&self, id: usize) -> String {
        match &self.model.config["id2label"][id.to_string()] {
            serde_json::Value::Null => format!("LABEL_{id}"),
            serde_json::Value::String(name) => name.clone(),
            other => other.to_string(),
        }
    }

    fn fault(&self, cause: String) -> Error {
        match &self.folder {
            Some(folder) => Error::file(folder, cause),
            None => Error::Input(cause),
        }
    }
}
