//! Checkpoint folders, as `save_pretrained` writes them.

use crate::files::{TensorFile, read_text, stays_inside};
use crate::{DType, Error, Parameter, Result, Tensor};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// A model's `config.json` and its weights, in one safetensors file or in shards.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    model_type: String,
    shards: Arc<[TensorFile]>,
}

impl Checkpoint {
    /// Opens the checkpoint in `folder`. Weights are read when they are asked for.
    pub fn open(folder: impl AsRef<Path>) -> Result<Checkpoint> {
        let folder = folder.as_ref();
        let Kind { model_type } = read_json(&folder.join(CONFIG))?;
        let names = match (folder.join(WEIGHTS).exists(), folder.join(INDEX).exists()) {
            (true, _) => [WEIGHTS.into()].into(),
            (_, true) => shard_names(&folder.join(INDEX))?,
            _ => return Err(Error::file(folder, format!("it has neither {WEIGHTS} nor {INDEX}"))),
        };
        let shards = names.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<_>>()?;
        Ok(Checkpoint { folder: folder.into(), model_type, shards })
    }

    /// The architecture's name in `config.json`, such as `bert`.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The weight called `name`, in the dtype in which it is stored.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let shard = self.shards.iter().find(|shard| shard.contains(name));
        shard.ok_or_else(|| self.fault(format!("tensor {name:?} is missing")))?.get(name)
    }

    /// For Gradloom's own commands: the files that it was read from, or would be if they were there.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let shards = self.shards.iter().map(|shard| shard.path.clone());
        shards.chain([CONFIG, WEIGHTS, INDEX].map(|name| self.folder.join(name))).collect()
    }

    /// The weight called `name` as an f32 parameter, which must have `shape`.
    pub(crate) fn parameter(&self, name: &str, shape: &[usize]) -> Result<Parameter> {
        // Checkpoints that were converted from TensorFlow have other names for a norm's two parts.
        let old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        let stored = if self.contains(&old) { &old } else { name };
        let tensor = self.tensor(stored)?;
        if tensor.shape() != shape || !tensor.dtype().is_float() {
            let cause = format!("tensor {stored:?} is {}, but the config needs floats of shape {shape:?}", tensor.ty());
            return Err(self.fault(cause));
        }
        Ok(Parameter::new(name, tensor.cast(DType::F32)?))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.contains(name))
    }

    /// Whether any weight's name is under `prefix`.
    pub(super) fn has_part(&self, prefix: &str) -> bool {
        self.shards.iter().flat_map(TensorFile::names).any(|name| name.starts_with(&format!("{prefix}.")))
    }

    pub(super) fn config<T: DeserializeOwned>(&self) -> Result<T> {
        read_json(&self.folder.join(CONFIG))
    }

    pub(super) fn fault(&self, cause: String) -> Error {
        Error::file(&self.folder, cause)
    }
}

/// The part of a config that every architecture has.
#[derive(Deserialize)]
pub(super) struct Kind {
    pub model_type: String,
}

/// The files that an index names, all of which lie beside it.
pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => Err(Error::file(index, format!("the shard {name:?} is outside the checkpoint's folder"))),
        None => Ok(names),
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::file(path, cause))
}
