//! Saving a model as a checkpoint folder. Tensors of the original checkpoint that the model does
//! not use are copied too.

use super::Model;
use super::checkpoint::{CONFIG, ENCODER_CONFIG, INDEX, WEIGHTS, shard_names};
use super::stack::part_of;
use crate::files::{Staged, despite_earlier_runs};
use crate::nn::Weights;
use crate::{Error, Parameter, Result, Tensor};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// The names under which a checkpoint may hold a copy of its table of tokens, for a tied head.
const TIED_COPIES: [&str; 5] = [
    "lm_head.weight",
    "language_model.lm_head.weight",
    "cls.predictions.decoder.weight",
    "lm_head.decoder.weight",
    "vocab_projector.weight",
];

impl Model {
    /// Writes its config and its weights into `folder`, which may be the one that it came from.
    ///
    /// The checkpoint's tensors that it does not use, such as a vision tower, are written too, but
    /// the tokenizer's files are not. A quantised model is refused, since its weights are
    /// rearranged as they load, but a GGUF file's can be [widened](super::Checkpoint::widened)
    /// first. A [custom](Model::custom) one has no config, and is refused too.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        despite_earlier_runs(|| self.write(folder.as_ref()))
    }

    fn write(&self, folder: &Path) -> Result<()> {
        if self.adapter.is_some() {
            let cause = "the model has an adapter; use `save_adapter`, or save `merged`";
            return Err(Error::file(folder, cause));
        }
        if self.is_quantised {
            return Err(Error::file(folder, "a quantised model cannot be saved as a checkpoint"));
        }
        let Some(table) = &self.table else {
            return Err(Error::file(folder, "a custom model is no checkpoint; save its weights"));
        };
        let whole = Weights::seeded(0);
        for (name, tensor) in self.tensors(table)? {
            whole.buffer(&name, tensor)?;
        }
        let configs = match &self.ledger.checkpoint.outer_config {
            Some(outer) => {
                vec![stage(folder, CONFIG, outer)?, stage(folder, ENCODER_CONFIG, &self.config)?]
            }
            None => vec![stage(folder, CONFIG, &self.config)?],
        };
        whole.write(&folder.join(WEIGHTS))?;
        configs.into_iter().try_for_each(Staged::commit)?;
        remove_shards(folder)
    }

    /// The checkpoint's tensors as they are now, and the parameters that it lacks. `table` names
    /// its table of tokens.
    pub(super) fn tensors(&self, table: &str) -> Result<BTreeMap<String, Tensor>> {
        let checkpoint = &self.ledger.checkpoint;
        let mut tensors = BTreeMap::new();
        let parameters = self.weights.all();
        for (parameter, value) in parameters.iter().zip(Parameter::snapshot(parameters.iter())?) {
            for (name, value) in self.as_stored(parameter.name(), value)? {
                let value = match checkpoint.tensor(&name) {
                    Ok(stored) if is_only_converted(&stored, &value)? => stored,
                    _ => value,
                };
                tensors.insert(name, value);
            }
        }
        for name in checkpoint.names() {
            if tensors.contains_key(name) {
                continue;
            }
            let stored = checkpoint.tensor(name)?;
            // A copy that stayed behind while the table was trained would untie the head.
            let value = match tensors.get(table) {
                Some(trained) if self.is_tied_copy(name, &stored, table)? => trained.clone(),
                _ => stored,
            };
            tensors.insert(name.into(), value);
        }
        Ok(tensors)
    }

    /// The parameter called `name` as the tensor or tensors that it came from.
    pub(super) fn as_stored(&self, name: &str, value: Tensor) -> Result<Vec<(String, Tensor)>> {
        let checkpoint = &self.ledger.checkpoint;
        let Some(names) = self.ledger.parts(name) else {
            return Ok(vec![(checkpoint.stored_name(name), value)]);
        };
        let part = |(number, name): (usize, String)| {
            let part = part_of(&value, number, checkpoint.tensor(&name)?.shape())?;
            Ok((name, part))
        };
        names.into_iter().enumerate().map(part).collect()
    }

    fn is_tied_copy(&self, name: &str, stored: &Tensor, table: &str) -> Result<bool> {
        if !TIED_COPIES.contains(&name) || self.config["tie_word_embeddings"] == false {
            return Ok(false);
        }
        stored.has_values_of(&self.ledger.checkpoint.tensor(table)?)
    }
}

/// Whether `value` is still what loading made of `stored`, in another dtype.
fn is_only_converted(stored: &Tensor, value: &Tensor) -> Result<bool> {
    Ok(stored.dtype() != value.dtype() && stored.cast(value.dtype())?.has_values_of(value)?)
}

fn stage(folder: &Path, name: &str, config: &Json) -> Result<Staged> {
    let path = folder.join(name);
    fs::create_dir_all(path.with_file_name("")).map_err(|cause| Error::file(folder, cause))?;
    Staged::new(&path, format!("{config:#}\n").as_bytes())
}

/// Removes the shards that the single file has replaced, which another reader might still prefer.
fn remove_shards(folder: &Path) -> Result<()> {
    let index = folder.join(INDEX);
    if !index.exists() {
        return Ok(());
    }
    let is_shard = |name: &String| name != WEIGHTS && name.ends_with(".safetensors");
    let shards = shard_names(&index)?.into_iter().filter(is_shard).map(|name| folder.join(name));
    for path in [index].into_iter().chain(shards).filter(|path| path.exists()) {
        fs::remove_file(&path).map_err(|cause| {
            Error::file(
                &path,
                format!("the model is saved, but this part of the old one remains: {cause}"),
            )
        })?;
    }
    Ok(())
}
