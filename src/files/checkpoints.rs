//! Parameters in one safetensors file, each under its own name.

use super::{TensorFile, tensors};
use crate::nn::Weights;
use crate::optim::Optimiser;
use crate::{Error, Parameter, Result};
use std::collections::HashSet;
use std::path::Path;

/// The key in the file's metadata, and its value.
const FORMAT: &str = "gradloom_checkpoint";
const VERSION: &str = "1";

impl Weights {
    /// Writes every parameter here, as a state dict that PyTorch loads. An existing file is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &self.all())
    }

    /// Sets every parameter here from a state dict or a training checkpoint. Other float dtypes are converted.
    ///
    /// If any tensor is missing, misshapen or left over, the error names each, and nothing is set.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        load(path.as_ref(), &self.all(), |name| name.starts_with(self.prefix()) && !is_training_state(name))
    }
}

impl Optimiser {
    /// Writes all that training needs to go on: the weights, the optimiser's state, the step and the random state.
    ///
    /// All come from one step. An existing file is replaced whole or not at all, even if the process is killed.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &self.checkpointed())
    }

    /// Goes back to a checkpoint. [`Optimiser::steps`] then says how far training had come.
    ///
    /// If any tensor is missing, misshapen or left over, the error names each, and nothing is set.
    pub fn load_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        load(path.as_ref(), &self.checkpointed(), |_| true)
    }

    fn checkpointed(&self) -> Vec<Parameter> {
        self.weights.all().iter().chain(self.state()).chain([self.weights.key()]).cloned().collect()
    }
}

fn is_training_state(name: &str) -> bool {
    name.starts_with("optimiser/") || name.starts_with("training/")
}

fn save(path: &Path, parameters: &[Parameter]) -> Result<()> {
    let values = Parameter::snapshot(parameters.iter())?;
    // transformers refuses a file whose metadata names no format.
    let metadata = [("format", "pt"), (FORMAT, VERSION)];
    tensors::stage(path, parameters.iter().map(Parameter::name).zip(&values), &metadata)?.commit()
}

/// Each tensor in the file that `is_due` must be one of `parameters`.
fn load(path: &Path, parameters: &[Parameter], is_due: impl Fn(&str) -> bool) -> Result<()> {
    let file = TensorFile::open(path)?;
    if let Some(other) = file.note(FORMAT).filter(|&version| version != VERSION) {
        return Err(Error::file(path, format!("it has format version {other}, and this release reads {VERSION}")));
    }
    let (mut values, mut faults) = (Vec::new(), Vec::new());
    for parameter in parameters {
        let (name, ty) = (parameter.name(), &parameter.ty);
        match file.contains(name).then(|| file.get(name)).transpose()? {
            None => faults.push(format!("{name:?} is missing")),
            Some(value) if value.ty() == ty => values.push(value),
            Some(value) if value.shape() == parameter.shape() && value.dtype().is_float() && ty.dtype.is_float() => {
                values.push(value.cast(ty.dtype)?);
            }
            Some(value) => faults.push(format!("{name:?} is {} in the file, and {ty} in the model", value.ty())),
        }
    }
    let known: HashSet<&str> = parameters.iter().map(Parameter::name).collect();
    let unknown = file.names().into_iter().filter(|name| is_due(name) && !known.contains(&**name));
    faults.extend(unknown.map(|name| format!("{name:?} is in the file, but not in the model")));
    if !faults.is_empty() {
        return Err(Error::file(path, format!("it does not fit the model:\n  {}", faults.join("\n  "))));
    }
    parameters.iter().zip(values).try_for_each(|(parameter, value)| parameter.set(value))
}
