//! Writing PEFT's folders.

use super::Adapter;
use crate::files::{Staged, despite_earlier_runs, write_tensors};
use crate::{Error, Parameter, Result};
use std::fs;
use std::path::Path;

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const TENSORS: &str = "adapter_model.safetensors";
/// What PEFT puts before each name in the model.
pub(super) const PREFIX: &str = "base_model.model.";

impl Adapter {
    /// Writes `adapter_config.json` and `adapter_model.safetensors` into `folder`, for PEFT or
    /// [`SavedAdapter`](super::SavedAdapter) to read.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        despite_earlier_runs(|| self.write(folder.as_ref()))
    }

    fn write(&self, folder: &Path) -> Result<()> {
        let factors = self.changes.iter().flat_map(|own| [&own.down, &own.up]);
        let copies = self.copies.iter().map(|own| (&*own.slot.name, &own.copy));
        let (names, parameters): (Vec<String>, Vec<&Parameter>) = factors
            .map(|own| (own.name(), own))
            .chain(copies)
            .map(|(name, parameter)| (format!("{PREFIX}{name}"), parameter))
            .unzip();
        if let Some(added) = self.weights.all().get(parameters.len()) {
            let cause = format!(
                "{:?} was added to the adapter's weights, and PEFT has no place for it; save them \
                 all with `Weights::save`",
                added.name()
            );
            return Err(Error::file(folder, cause));
        }
        let values = Parameter::snapshot(parameters.into_iter())?;
        fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
        let config = Staged::new(&folder.join(CONFIG), format!("{:#}\n", self.config).as_bytes())?;
        write_tensors(folder.join(TENSORS), names.iter().map(String::as_str).zip(&values))?;
        config.commit()
    }
}
