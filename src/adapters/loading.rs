//! Reading PEFT's folders, and finding the layer of each tensor.

use super::base::{Base, Layer, OF_LINEAR, OF_TABLE, Slot, is_within};
use super::config::Config;
use super::saving::{CONFIG, PREFIX, TENSORS};
use super::{Adapter, Change};
use crate::files::{LARGEST_JSON, read_tensors, read_text};
use crate::{DType, Error, Parameter, Result, Tensor};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The most tensors that an error names, since all of another model's adapter miss their layers.
const MOST_NAMED: usize = 4;

/// A LoRA adapter as PEFT's `save_pretrained` writes it, before it is put on a model.
#[derive(Clone, Debug)]
pub struct SavedAdapter {
    folder: PathBuf,
    json: Arc<Json>,
    config: Config,
    /// By their names within the model.
    tensors: BTreeMap<String, Tensor>,
}

impl SavedAdapter {
    /// Reads `adapter_config.json` and `adapter_model.safetensors` in `folder`.
    ///
    /// A setting that would change the result and is not supported, such as `use_dora`, is refused.
    pub fn open(folder: impl AsRef<Path>) -> Result<SavedAdapter> {
        let folder = folder.as_ref();
        let path = folder.join(CONFIG);
        let json: Json = serde_json::from_str(&read_text(&path, LARGEST_JSON)?)
            .map_err(|cause| Error::file(&path, cause))?;
        let config = Config::read(&json).map_err(|cause| Error::file(&path, cause))?;
        let mut tensors = BTreeMap::new();
        for (name, tensor) in read_tensors(folder.join(TENSORS))? {
            let Some(own) = name.strip_prefix(PREFIX) else {
                return Err(Error::file(
                    folder,
                    format!("tensor {name:?} is not under {PREFIX:?}"),
                ));
            };
            tensors.insert(own.into(), tensor);
        }
        Ok(SavedAdapter { folder: folder.into(), json: json.into(), config, tensors })
    }

    /// For Gradloom's own commands: the files that it was read from.
    #[doc(hidden)]
    pub fn files(&self) -> [PathBuf; 2] {
        [CONFIG, TENSORS].map(|name| self.folder.join(name))
    }

    pub(crate) fn adapter(&self, base: &Base) -> Result<Adapter> {
        let mut adapter = Adapter::empty(self.json.clone(), 0);
        let (mut strays, mut idle) = (Vec::new(), Vec::new());
        for name in self.tensors.keys() {
            let is_placed = match factor(name) {
                Some((module, endings)) => self.add_change(&mut adapter, base, module, endings)?,
                None => self.add_whole(&mut adapter, base, name)?,
            };
            if !is_placed {
                let is_idle = factor(name).is_some_and(|(module, _)| base.leaves_out(module));
                if is_idle { idle.push(name) } else { strays.push(name) }
            }
        }
        if !strays.is_empty() {
            return Err(self.fault(format!(
                "the model has no layer for {} of the adapter's {} tensors, such as {:?}. \
                 The adapter is for another model or head, or it changes what cannot be adapted: \
                 a quantised table, a head that is tied to one, a convolution or stacked experts",
                strays.len(),
                self.tensors.len(),
                &strays[..strays.len().min(MOST_NAMED)]
            )));
        }
        if adapter.changes.is_empty() {
            return Err(self.fault("the adapter has no LoRA matrices".into()));
        }
        if let [first, ..] = idle[..] {
            tracing::warn!(
                "{} of the adapter's tensors, such as {first:?}, are for layers that the model does \
                 not run. They are left out, also of what is merged or saved",
                idle.len()
            );
        }
        Ok(adapter)
    }

    /// Adapts the layer called `module`, unless it is so already. False if there is none.
    fn add_change(
        &self,
        adapter: &mut Adapter,
        base: &Base,
        module: &str,
        endings: [&str; 2],
    ) -> Result<bool> {
        let is_meant = |own: &&Layer| own.endings() == endings && base.is_called(&own.name, module);
        let Some(layer) = base.layers.iter().find(is_meant) else { return Ok(false) };
        let is_same =
            |own: &&Change| own.layer.kind == layer.kind && own.layer.weight.is(&layer.weight);
        if let Some(earlier) = adapter.changes.iter().find(is_same) {
            // The other factor has brought it, or else another name for the same layer.
            return Ok(earlier.layer.name == module);
        }
        let rank = self.config.rank(module);
        if rank == 0 {
            return Err(self.fault(format!("the rank of {module:?} must be positive")));
        }
        let factor = |ending: &str, shape: [usize; 2]| {
            let name = format!("{module}{ending}");
            let value = self.floats(&name, &shape)?.cast(DType::F32)?;
            adapter.weights.insert(Parameter::new(&name, value), true)
        };
        let change = Change {
            down: factor(endings[0], [rank, layer.inputs])?,
            up: factor(endings[1], [layer.outputs, rank])?,
            layer: Layer { name: module.into(), ..layer.clone() },
            scale: self.config.scale(module),
            dropout: self.config.dropout,
        };
        adapter.changes.push(change);
        Ok(true)
    }

    /// Takes in a tensor that is one of the model's parameters. False if there is none.
    fn add_whole(&self, adapter: &mut Adapter, base: &Base, name: &str) -> Result<bool> {
        let plain = name.replace(".base_layer.", ".");
        let Some(slot) = base.slots.iter().find(|slot| base.is_called(&slot.name, &plain)) else {
            return Ok(false);
        };
        let value = self.floats(name, slot.parameter.shape())?;
        if self.config.modules_to_save.iter().any(|module| is_within(name, module)) {
            adapter.add_copy(Slot { name: name.into(), ..slot.clone() }, value.clone())?;
        } else if !value.cast(slot.parameter.dtype())?.has_values_of(&slot.parameter.get()?)? {
            // PEFT saves the table and the head beside an embedding's factors, trained or not.
            return Err(self.fault(format!(
                "tensor {name:?} differs from the model's, but is not among modules_to_save"
            )));
        }
        Ok(true)
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        match self.tensors.get(name) {
            Some(tensor) if tensor.dtype().is_float() && tensor.shape() == shape => Ok(tensor),
            Some(tensor) => Err(self.fault(format!(
                "tensor {name:?} is {}, but the model and the adapter's config need floats of \
                 shape {shape:?}",
                tensor.ty()
            ))),
            None => Err(self.fault(format!("tensor {name:?} is missing"))),
        }
    }

    fn fault(&self, cause: String) -> Error {
        Error::file(&self.folder, cause)
    }
}

/// If a tensor of this name is a factor: its layer, and the endings of both factors' names.
fn factor(name: &str) -> Option<(&str, [&'static str; 2])> {
    [OF_LINEAR, OF_TABLE].into_iter().find_map(|endings| {
        Some((endings.iter().find_map(|ending| name.strip_suffix(ending))?, endings))
    })
}
