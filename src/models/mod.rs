//! Architectures that load from Hugging Face checkpoints.

mod bert;
mod checkpoint;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod layers;
mod tokens;

pub use checkpoint::Checkpoint;
#[cfg(feature = "hub")]
pub use hub::Repository;
pub use tokens::Tokens;

use crate::files::Staged;
use crate::nn::Weights;
use crate::trace::require;
use crate::{Error, Result, Value};
use serde::de::DeserializeOwned;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

type Maker = fn(Source<'_>) -> Result<Model>;

/// Each `model_type` that is supported.
const ARCHITECTURES: &[(&str, Maker)] = &[("bert", Model::new::<bert::Bert>), ("gpt2", Model::new::<gpt2::Gpt2>)];

/// A model of any supported architecture, with f32 parameters. Clones share them.
#[derive(Clone)]
pub struct Model {
    config: Arc<serde_json::Value>,
    weights: Weights,
    outline: Outline,
    forward: Arc<dyn for<'t> Fn(Tokens<'t>) -> Value<'t> + Send + Sync>,
}

/// What a model takes and gives.
#[derive(Clone, Copy, Debug)]
struct Outline {
    vocabulary: usize,
    token_types: usize,
    max_length: usize,
    output: &'static str,
}

trait Architecture: Sized + Send + Sync + 'static {
    type Config: DeserializeOwned;
    /// The prefix of its names in a checkpoint that was saved with a task's head.
    const BASE: &'static str;

    /// Refuses any setting that it does not support.
    fn outline(config: &Self::Config) -> Result<Outline, String>;
    /// Its head's weights, if it has any, are under `root`, and the others under `base`.
    fn new(config: Self::Config, base: &Weights, root: &Weights) -> Result<Self>;
    fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t>;
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Stored(&'a Checkpoint),
    Seeded { config: &'a str, seed: u64 },
}

impl Source<'_> {
    fn config<T: DeserializeOwned>(self) -> Result<T> {
        match self {
            Source::Stored(checkpoint) => checkpoint.config(),
            Source::Seeded { config, .. } => {
                serde_json::from_str(config).map_err(|cause| self.fault(cause.to_string()))
            }
        }
    }

    fn fault(self, cause: String) -> Error {
        match self {
            Source::Stored(checkpoint) => checkpoint.fault(cause),
            Source::Seeded { .. } => Error::Input(format!("the config is invalid: {cause}")),
        }
    }

    fn model(self) -> Result<Model> {
        let checkpoint::Kind { model_type } = self.config()?;
        let known = Vec::from_iter(ARCHITECTURES.iter().map(|(name, _)| name));
        match ARCHITECTURES.iter().find(|(name, _)| *name == model_type) {
            Some((_, make)) => make(self),
            None => Err(self.fault(format!("model_type {model_type:?} is not supported, only {known:?}"))),
        }
    }
}

impl Model {
    /// The model in a checkpoint. Its parameters have the names that they have there.
    pub fn load(checkpoint: &Checkpoint) -> Result<Model> {
        Source::Stored(checkpoint).model()
    }

    /// An untrained model for `config`, the text of a `config.json`. Only its `model_type` has no default.
    pub fn seeded(config: &str, seed: u64) -> Result<Model> {
        Source::Seeded { config, seed }.model()
    }

    fn new<A: Architecture>(source: Source<'_>) -> Result<Model> {
        let config = source.config()?;
        let outline = A::outline(&config).map_err(|cause| source.fault(cause))?;
        let (weights, checkpoint) = match source {
            Source::Stored(checkpoint) => (Weights::seeded(0).reading(checkpoint, false), Some(checkpoint)),
            Source::Seeded { seed, .. } => (Weights::seeded(seed), None),
        };
        let root = checkpoint.map_or(weights.clone(), |checkpoint| weights.reading(checkpoint, true));
        let has_head = checkpoint.map_or(outline.output == "logits", |checkpoint| checkpoint.has_part(A::BASE));
        let model = A::new(config, &if has_head { root.at(A::BASE) } else { root.clone() }, &root)?;
        let config = Arc::new(source.config()?);
        Ok(Model { config, weights, outline, forward: Arc::new(move |tokens| model.forward(tokens)) })
    }

    /// Writes its config and its weights into `folder`, as a checkpoint that transformers opens too.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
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
    pub fn vocabulary(&self) -> usize {
        self.outline.vocabulary
    }

    /// The most tokens in a sequence.
    pub fn max_length(&self) -> usize {
        self.outline.max_length
    }

    /// A language model's `[batch, length, vocabulary]` logits, or an encoder's `[batch, length, width]` last hidden state.
    ///
    /// In training it applies the config's dropout, except to attention's weights.
    #[track_caller]
    pub fn forward<'t>(&self, tokens: Tokens<'t>) -> Value<'t> {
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
        (self.forward)(tokens)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("outline", &self.outline).finish_non_exhaustive()
    }
}
