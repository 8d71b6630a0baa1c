//! Checkpoints: folders as `save_pretrained` writes them, and GGUF files in the same terms.

use super::gguf::{self, Fetch};
use crate::files::{LARGEST_JSON, TensorFile, read_text, stays_inside};
use crate::{DType, Error, Result, Tensor};
use gradloom_ir::Format;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) const CONFIG: &str = "config.json";
/// The config of the transformer within GLiNER.
pub(super) const ENCODER_CONFIG: &str = "encoder_config/config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// What PEFT writes beside an adapter's weights.
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// A model's `config.json` and its weights, in one safetensors file or in shards. A GGUF file
/// is one too, with the config and the names that it would have in transformers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    origin: Origin,
    shards: Arc<[PathBuf]>,
    pub(super) config: Arc<Json>,
    /// The config of the model that the transformer is a part of, if there is one.
    pub(super) outer_config: Option<Arc<Json>>,
    /// A tensor of an unknown dtype is an error only if it is asked for.
    tensors: Arc<BTreeMap<String, Result<Tensor>>>,
    /// By the name of a layer, the packed form of weights that `tensors` has as floats too.
    quantised: Arc<BTreeMap<String, Quantised>>,
}

#[derive(Clone, Debug)]
enum Origin {
    Memory,
    Folder(PathBuf),
    /// With what the file calls each tensor.
    Gguf(PathBuf, Arc<BTreeMap<String, String>>),
}

/// The tensors of a [`Packed`](crate::nn::Packed) matrix.
#[derive(Clone, Debug)]
pub(super) struct Quantised {
    pub format: Format,
    /// Each with its name within the layer.
    pub parts: Vec<(&'static str, Tensor)>,
    pub order: Option<Tensor>,
}

impl Checkpoint {
    /// Opens the checkpoint in a folder, or a GGUF file. A weight is read when it is first used.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        match path.as_ref() {
            file if Checkpoint::is_gguf(file) => Checkpoint::open_gguf(file, gguf::LOCAL),
            folder => Checkpoint::open_folder(folder),
        }
    }

    pub(super) fn open_gguf(path: &Path, fetch: Fetch<'_>) -> Result<Checkpoint> {
        let gguf::Contents { files, config, tensors, quantised, spellings } =
            gguf::Contents::read(path, fetch)?;
        Ok(Checkpoint {
            origin: Origin::Gguf(path.into(), spellings.into()),
            shards: files.into(),
            config: Arc::new(config),
            outer_config: None,
            tensors: Arc::new(tensors.into_iter().map(|(name, own)| (name, Ok(own))).collect()),
            quantised: Arc::new(quantised),
        })
    }

    fn open_folder(folder: &Path) -> Result<Checkpoint> {
        refuse_adapter(folder)?;
        let configs = Configs::read(folder)?;
        let names = match (folder.join(WEIGHTS).exists(), folder.join(INDEX).exists()) {
            (true, _) => [WEIGHTS.into()].into(),
            (_, true) => shard_names(&folder.join(INDEX))?,
            _ => return Err(Error::file(folder, format!("it has neither {WEIGHTS} nor {INDEX}"))),
        };
        let shards = Arc::from_iter(names.iter().map(|name| folder.join(name)));
        let mut tensors = BTreeMap::new();
        for shard in shards.iter() {
            let file = Arc::new(TensorFile::open(shard)?);
            for name in file.names() {
                if tensors.insert(name.to_string(), file.deferred(name)).is_some() {
                    return Err(Error::file(
                        shard,
                        format!("tensor {name:?} is in another shard too"),
                    ));
                }
            }
        }
        Ok(Checkpoint {
            origin: Origin::Folder(folder.into()),
            shards,
            config: Arc::new(configs.network),
            outer_config: configs.outer.map(Arc::new),
            tensors: Arc::new(tensors),
            quantised: Arc::default(),
        })
    }

    /// A checkpoint of tensors that are at hand. `config` is the text of a `config.json`.
    pub fn new(
        config: &str,
        tensors: impl IntoIterator<Item = (String, Tensor)>,
    ) -> Result<Checkpoint> {
        let config = serde_json::from_str(config.trim_start_matches('\u{feff}'));
        let config =
            config.map_err(|cause| Error::Input(format!("the config is invalid: {cause}")))?;
        let given = tensors;
        let mut tensors = BTreeMap::new();
        for (name, tensor) in given {
            if tensors.insert(name.clone(), Ok(tensor)).is_some() {
                return Err(Error::Input(format!("tensor {name:?} is given twice")));
            }
        }
        Ok(Checkpoint {
            origin: Origin::Memory,
            shards: Arc::default(),
            config: Arc::new(config),
            outer_config: None,
            tensors: Arc::new(tensors),
            quantised: Arc::default(),
        })
    }

    /// The same with every float in f32, as training needs. A GGUF file's quantised weights are
    /// decoded.
    pub fn widened(&self) -> Checkpoint {
        let widen = |tensor: Tensor| {
            if tensor.dtype().is_float() { tensor.cast(DType::F32) } else { Ok(tensor) }
        };
        let tensors = self
            .tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), tensor.clone().and_then(widen)));
        let mut config = Json::clone(&self.config);
        for key in ["dtype", "torch_dtype"] {
            config.get_mut(key).into_iter().for_each(|dtype| *dtype = "float32".into());
        }
        Checkpoint {
            tensors: Arc::new(tensors.collect()),
            config: Arc::new(config),
            quantised: Arc::default(),
            ..self.clone()
        }
    }

    /// The weight called `name`, in the dtype in which it is stored.
    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        self.tensors
            .get(name)
            .ok_or_else(|| self.fault(format!("tensor {name:?} is missing")))?
            .clone()
    }

    /// The packed form of the weights of `layer`, if they have one.
    pub(super) fn quantised(&self, layer: &str) -> Option<&Quantised> {
        self.quantised.get(layer)
    }

    pub(super) fn has_quantised(&self) -> bool {
        !self.quantised.is_empty()
    }

    /// If it is a GGUF file, what that calls the tensor `name`.
    pub(super) fn gguf_name(&self, name: &str) -> Option<&str> {
        let Origin::Gguf(_, spellings) = &self.origin else { return None };
        spellings.get(name).map(String::as_str)
    }

    /// For Gradloom's own commands: the files that it was read from, or would be if they were
    /// there.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let names = [CONFIG, ENCODER_CONFIG, ADAPTER_CONFIG, WEIGHTS, INDEX];
        let others =
            self.folder().into_iter().flat_map(|folder| names.map(|name| folder.join(name)));
        self.shards.iter().cloned().chain(others).collect()
    }

    /// For Gradloom's own commands: the folder that it was read from, if it is one.
    #[doc(hidden)]
    pub fn folder(&self) -> Option<&Path> {
        let Origin::Folder(folder) = &self.origin else { return None };
        Some(folder)
    }

    /// What it calls the parameter `name`.
    pub(super) fn stored_name(&self, name: &str) -> String {
        // Checkpoints that were converted from TensorFlow have other names for a norm's two parts.
        let old = name
            .replace("LayerNorm.weight", "LayerNorm.gamma")
            .replace("LayerNorm.bias", "LayerNorm.beta");
        if self.contains(&old) { old } else { name.into() }
    }

    /// The weight called `name`, which must have `shape` and a dtype of the same `kind`. Otherwise,
    /// what is wrong.
    pub(super) fn fitting(
        &self,
        name: &str,
        kind: DType,
        shape: &[usize],
    ) -> Result<Tensor, String> {
        let name = &self.stored_name(name);
        let tensor = self.tensors.get(name).ok_or_else(|| format!("tensor {name:?} is missing"))?;
        let tensor = tensor.clone().map_err(|error| error.to_string())?;
        let fits = tensor.shape() == shape
            && (tensor.dtype() == kind || tensor.dtype().is_float() && kind.is_float());
        let kind = if kind.is_float() { "floats".into() } else { kind.to_string() };
        let cause = || {
            let name = self.gguf_name(name).unwrap_or(name);
            format!(
                "tensor {name:?} is {}, but the config needs {kind} of shape {shape:?}",
                tensor.ty()
            )
        };
        if fits { Ok(tensor.clone()) } else { Err(cause()) }
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(super) fn fault(&self, cause: String) -> Error {
        match &self.origin {
            Origin::Memory => Error::Input(cause),
            Origin::Folder(path) | Origin::Gguf(path, _) => Error::file(path, cause),
        }
    }
}

/// The configs in a folder.
pub(super) struct Configs {
    /// The transformer's.
    pub network: Json,
    /// That of the model that it is a part of, if there is one.
    pub outer: Option<Json>,
}

impl Configs {
    pub fn read(folder: &Path) -> Result<Configs> {
        let name = config_name(&folder.join(CONFIG))?;
        let outer = (name != CONFIG).then(|| read_json(&folder.join(CONFIG))).transpose()?;
        Ok(Configs { network: read_json(&folder.join(name))?, outer })
    }
}

/// transformers applies an adapter that lies in the folder, so the weights alone are another model.
pub(super) fn refuse_adapter(folder: &Path) -> Result<()> {
    if !folder.join(ADAPTER_CONFIG).exists() {
        return Ok(());
    }
    let cause = format!(
        "it holds a PEFT adapter ({ADAPTER_CONFIG}), so it is no plain checkpoint; open the base \
         model, and give it this one with `--lora` or `Model::with_adapter`"
    );
    Err(Error::file(folder, cause))
}

/// The file that describes the transformer. GLiNER's own `config` describes its heads.
pub(super) fn config_name(config: &Path) -> Result<&'static str> {
    let is_gliner = read_json::<Json>(config)?["model_type"] == "extractor";
    Ok(if is_gliner { ENCODER_CONFIG } else { CONFIG })
}

/// The files that an index names, all of which lie beside it.
pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => Err(Error::file(
            index,
            format!("the shard {name:?} is outside the checkpoint's folder"),
        )),
        None => Ok(names),
    }
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path, LARGEST_JSON)?).map_err(|cause| Error::file(path, cause))
}

/// Settings from a config, or a message that names the one that is wrong.
pub(super) fn settings<T: DeserializeOwned>(config: &Json) -> Result<T, String> {
    serde_path_to_error::deserialize(config).map_err(|cause| format!("in the config, {cause}"))
}
