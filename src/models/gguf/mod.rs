//! GGUF files, as llama.cpp's converter and quantiser write them.
//!
//! A file is read as the checkpoint that it was converted from. Its metadata becomes a config, its
//! tensors get transformers' names back, and what the converter did to them is undone. So the
//! architectures know nothing of GGUF.

mod blocks;
mod config;
mod header;
mod metadata;
mod names;
mod rearranging;
mod rope;
mod splits;
mod stored;

#[cfg(feature = "tokenizers")]
pub(super) use metadata::{optional, required};
pub(super) use splits::{Fetch, LOCAL, Split};

use super::Checkpoint;
use super::checkpoint::Quantised;
use crate::files::kinds::{GGUF, kind_of};
use crate::{Error, Result, Tensor};
use config::Description;
use names::Change;
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use stored::Stored;

/// The most tensors, where each expert's matrix counts as one. Qwen3-235B has about 37,000.
const MOST_TENSORS: usize = 1 << 17;

impl Checkpoint {
    /// For Gradloom's own commands: whether `path` is named as a GGUF file, or starts as one.
    #[doc(hidden)]
    pub fn is_gguf(path: &Path) -> bool {
        let is_named = path.extension().is_some_and(|own| own.eq_ignore_ascii_case("gguf"));
        !path.is_dir() && (is_named || kind_of(path) == Some(GGUF))
    }
}

/// A model in GGUF, in the terms of transformers.
#[derive(Default)]
pub(super) struct Contents {
    pub files: Vec<PathBuf>,
    pub config: Json,
    /// All of them as floats. A quantised one is decoded only if it is read so.
    pub tensors: BTreeMap<String, Tensor>,
    /// The quantised matrices, by the name of their layer.
    pub quantised: BTreeMap<String, Quantised>,
    /// What the file calls each of the `tensors`.
    pub spellings: BTreeMap<String, String>,
}

impl Contents {
    /// The model that the file at `path` is, or is a part of.
    pub fn read(path: &Path, fetch: Fetch<'_>) -> Result<Contents> {
        let first = Split::first(path, fetch)?;
        let fault = |cause| Error::file(path, cause);
        // Before any other part is fetched, and as a better reason than a tensor's type.
        let family = config::family(&first.metadata).map_err(fault)?;
        let (files, mut stored) = first.tensors(fetch)?;
        let description = Description::new(family, &first.metadata, &mut stored).map_err(fault)?;
        let mut contents = Contents { files, ..Contents::default() };
        for (spelling, stored) in &stored {
            let fault = |cause| fault(format!("tensor {spelling:?} {cause}"));
            if let Some((name, change)) = names::translate(spelling, &description).map_err(fault)? {
                contents.add(spelling, &name, change, stored).map_err(fault)?;
            }
        }
        Ok(Contents { config: description.config, ..contents })
    }

    /// The cause of a failure continues a sentence about the tensor.
    fn add(
        &mut self,
        spelling: &str,
        name: &str,
        change: Change,
        stored: &Stored,
    ) -> Result<(), String> {
        let layer = name.trim_end_matches(".weight");
        if let Some(quantised) = stored.quantised()? {
            let changed = change.apply_to_quantised(quantised)?;
            self.quantised.extend(changed.map(|quantised| (layer.into(), quantised)));
        }
        let Change::Stacked = change else {
            return self.insert(spelling, name.into(), change.apply(stored.floats()?)?);
        };
        // transformers saves each expert's matrix by itself.
        let (experts, own) = layer.rsplit_once('.').expect("an expert's layer has an owner");
        for (number, matrix) in stored.slices().enumerate() {
            self.insert(spelling, format!("{experts}.{number}.{own}.weight"), matrix.floats()?)?;
        }
        Ok(())
    }

    fn insert(&mut self, spelling: &str, name: String, tensor: Tensor) -> Result<(), String> {
        if self.tensors.len() >= MOST_TENSORS {
            return Err(format!("is past the limit of {MOST_TENSORS} tensors and experts"));
        }
        if let Some(other) = self.spellings.insert(name.clone(), spelling.into()) {
            return Err(format!("stands for the same weights as {other:?}"));
        }
        self.tensors.insert(name, tensor);
        Ok(())
    }
}
