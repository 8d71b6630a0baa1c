//! Parameters in one safetensors file, each under its own name.

use super::graphs::parameter_key;
use super::{TensorFile, despite_earlier_runs, writer};
use crate::nn::{Formerly, Weights, is_training_state};
use crate::optim::Optimiser;
use crate::{Error, Parameter, Result, Tensor};
use std::collections::HashSet;
use std::path::Path;

/// The key in the file's metadata, and its value.
const FORMAT: &str = "gradloom_checkpoint";
const VERSION: &str = "1";
/// The key of the runs in an update, without which the step and the gathered gradients mean
/// something else.
const ACCUMULATION: &str = "gradloom_accumulation";

impl Weights {
    /// Writes every parameter here, as a state dict that PyTorch loads. An existing file is
    /// replaced whole or not at all.
    ///
    /// As in a submodule's state dict, the names leave out the prefix that [`Weights::at`] gave.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        despite_earlier_runs(|| self.write(path.as_ref()))
    }

    /// [`Weights::save`], which an earlier run's failure stops.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        save(path, [&self.all(); 2], self.prefix(), &[], &[])
    }

    /// Sets every parameter here from a state dict, a training checkpoint or the weights of a saved
    /// graph.
    ///
    /// Other float dtypes are converted.
    /// If any tensor is missing, misshapen or left over, the error names each, and nothing is set.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        let file = TensorFile::open(path.as_ref())?;
        let is_optional = |parameter: &Parameter| may_lack(&file, self, parameter);
        load(&file, &self.all(), self, |name| !is_training_state(name), is_optional)
    }
}

impl Optimiser {
    /// Writes all that training needs to go on: the whole model, the optimiser's state, the step
    /// and the random state.
    ///
    /// All come from one step. An existing file is replaced whole or not at all, even if the
    /// process is killed.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        save_checkpoint(&[self], path)
    }

    /// Goes back to a checkpoint. [`Optimiser::steps`] then says how far training had come.
    ///
    /// If any tensor is missing, misshapen or left over, the error names each, and nothing is set.
    pub fn load_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        load_checkpoint(&[self], path)
    }

    /// [`Weights::save`] of its part of the model, with each parameter's
    /// [average](crate::optim::OptimiserBuilder::average) in its place.
    pub fn save_average(&self, path: impl AsRef<Path>) -> Result<()> {
        despite_earlier_runs(|| {
            let [named, sources] = self.averaged_model()?;
            save(path.as_ref(), [&named, &sources], self.weights.prefix(), &[], &[])
        })
    }
}

/// [`Optimiser::save_checkpoint`] for several optimisers, each of another part of one [`Weights`], in
/// one file.
pub fn save_checkpoint(optimisers: &[&Optimiser], path: impl AsRef<Path>) -> Result<()> {
    let parameters = checkpointed(optimisers)?;
    let accumulations = accumulations(optimisers);
    let notes = [(ACCUMULATION, &*accumulations)];
    let counts = Vec::from_iter(optimisers.iter().filter_map(|own| own.skipped()));
    despite_earlier_runs(|| save(path.as_ref(), [&parameters; 2], "", &notes, &counts))
}

/// [`Optimiser::load_checkpoint`] for the optimisers that [`save_checkpoint`] got, in any order.
pub fn load_checkpoint(optimisers: &[&Optimiser], path: impl AsRef<Path>) -> Result<()> {
    let parameters = checkpointed(optimisers)?;
    let file = TensorFile::open(path.as_ref())?;
    let own = accumulations(optimisers);
    if let Some(other) = file.note(ACCUMULATION).filter(|&runs| runs != own) {
        let cause = match other.split(',').count() {
            1 if optimisers.len() == 1 => {
                format!("it accumulates {other} runs, and this optimiser {own}")
            }
            count if count == optimisers.len() => {
                format!("its optimisers accumulate {other} runs, and these {own}")
            }
            count => format!(
                "the number of its optimisers is {count}, not {}; give them all to `optim::load_checkpoint`",
                optimisers.len()
            ),
        };
        return Err(Error::file(path, cause));
    }
    let weights = optimisers[0].weights.root();
    let is_optional = |parameter: &Parameter| {
        optimisers.iter().filter_map(|own| own.skipped()).any(|counts| counts.is(parameter))
            || may_lack(&file, &weights, parameter)
    };
    let is_due = |name: &str| {
        state_owner(name).and_then(|owner| weights.formerly(owner)) != Some(Formerly::Trained)
    };
    load(&file, &parameters, &weights, is_due, is_optional)
}

/// It has the whole model, as a step may change more than the part that it trains, such as a batch
/// norm's statistics.
fn checkpointed(optimisers: &[&Optimiser]) -> Result<Vec<Parameter>> {
    let refusal = |cause: String| Err(Error::Input(format!("a checkpoint {cause}")));
    let Some(Optimiser { weights, .. }) = optimisers.first() else {
        return refusal("needs an optimiser".into());
    };
    if optimisers.iter().any(|other| !other.weights.key().is(weights.key())) {
        return refusal(
            "holds one model, so make its networks under two prefixes of one `Weights`".into(),
        );
    }
    let mut parameters = weights.root().all();
    parameters
        .extend(optimisers.iter().flat_map(|own| own.state()).chain([weights.key()]).cloned());
    let mut names = HashSet::new();
    match parameters.iter().find(|one| !names.insert(one.name())) {
        Some(twice) => refusal(format!(
            "would hold {:?} twice; build each optimiser from a `weights.at(..)` of its own",
            twice.name()
        )),
        None => Ok(parameters),
    }
}

/// That of each optimiser, in the order of their prefixes and between commas.
fn accumulations(optimisers: &[&Optimiser]) -> String {
    let mut sorted = optimisers.to_vec();
    sorted.sort_by_key(|own| own.weights.prefix());
    Vec::from_iter(sorted.iter().map(|own| own.accumulation.to_string())).join(",")
}

/// Whether `parameter` is one that earlier releases left out of `file`, such as a model's head.
fn may_lack(file: &TensorFile, weights: &Weights, parameter: &Parameter) -> bool {
    let owner = state_owner(parameter.name()).unwrap_or(parameter.name());
    let is_new = match weights.formerly(owner) {
        Some(Formerly::Absent) => true,
        Some(Formerly::Untrained | Formerly::PartOf(_)) => is_training_state(parameter.name()),
        Some(Formerly::Trained) | None => weights.is_offered(owner),
    };
    file.note(FORMAT).is_some() && is_new
}

/// The NAME in `optimiser/KIND/NAME`, which is what an optimiser's state for a parameter is called.
fn state_owner(name: &str) -> Option<&str> {
    Some(name.strip_prefix("optimiser/")?.split_once('/')?.1)
}

/// Writes the values of `sources` under the names of `parameters`. Each of the u32 `counts` is left out
/// if it is all zeros.
fn save(
    path: &Path,
    [parameters, sources]: [&[Parameter]; 2],
    prefix: &str,
    notes: &[(&str, &str)],
    counts: &[&Parameter],
) -> Result<()> {
    let values = Parameter::snapshot(sources.iter())?;
    let mut tensors = Vec::new();
    for (parameter, value) in parameters.iter().zip(&values) {
        let is_counts = counts.iter().any(|counts| counts.is(parameter));
        if !is_counts || value.to_vec::<u32>()?.iter().any(|&count| count > 0) {
            tensors.push((&parameter.name()[prefix.len()..], value));
        }
    }
    // transformers refuses a file whose metadata names no format.
    let metadata = [&[("format", "pt"), (FORMAT, VERSION)], notes].concat();
    let staged = writer::stage(path, tensors, &metadata)?;
    // Whoever saves a model must hear that some of its steps did nothing.
    values.iter().try_for_each(Tensor::report_failed_runs)?;
    staged.commit()
}

/// Each tensor in the file that `is_due` must be one of `parameters`, which are named as in `weights`.
///
/// If it lacks one that `is_optional`, a weight stays and an optimiser's state starts anew.
fn load(
    file: &TensorFile,
    parameters: &[Parameter],
    weights: &Weights,
    is_due: impl Fn(&str) -> bool,
    is_optional: impl Fn(&Parameter) -> bool,
) -> Result<()> {
    let prefix = weights.prefix();
    let path = &file.path;
    if let Some(other) = file.note(FORMAT).filter(|&version| version != VERSION) {
        return Err(Error::file(
            path,
            format!("it has format version {other}, and this release reads {VERSION}"),
        ));
    }
    // A state dict's names leave out the prefix. The others hold a whole model, under whole names.
    let names = Vec::from_iter(file.names());
    let lead = match parameter_key("") {
        lead if names.iter().any(|name| name.starts_with(&lead)) => lead + prefix,
        _ if names.iter().any(|name| is_training_state(name)) => prefix.into(),
        _ => String::new(),
    };
    let mut values = Vec::new();
    let mut faults = Vec::new();
    let mut known = HashSet::new();
    for parameter in parameters {
        let in_file = |whole: &str| Some(format!("{lead}{}", whole.strip_prefix(prefix)?));
        let name = &*in_file(parameter.name()).expect("it is among the weights");
        let ty = &parameter.ty;
        // PyTorch's `save_model` stores a tied tensor under one of its names, and notes that one
        // under the others.
        let tied = match weights.formerly(parameter.name()) {
            Some(Formerly::PartOf(merged)) => in_file(&merged),
            _ => file.note(name).map(String::from),
        };
        let name = tied
            .as_deref()
            .filter(|tied| !file.contains(name) && file.contains(tied))
            .unwrap_or(name);
        known.insert(name.to_string());
        match file.contains(name).then(|| file.get(name)).transpose()? {
            None if !is_optional(parameter) => faults.push(format!("{name:?} is missing")),
            None if is_training_state(parameter.name()) => {
                values.push(Tensor::full(ty.dtype, &ty.shape, 0.0)?)
            }
            None => values.push(parameter.get()?),
            Some(value) if value.ty() == ty => values.push(value),
            Some(value)
                if value.shape() == parameter.shape()
                    && value.dtype().is_float()
                    && ty.dtype.is_float() =>
            {
                values.push(value.cast(ty.dtype)?);
            }
            Some(value) => faults
                .push(format!("{name:?} is {} in the file, and {ty} in the model", value.ty())),
        }
    }
    let unknown = names
        .iter()
        .filter(|&name| name.strip_prefix(&lead).is_some_and(&is_due) && !known.contains(*name));
    faults.extend(unknown.map(|name| format!("{name:?} is in the file, but not in the model")));
    if !faults.is_empty() && faults.iter().all(|fault| fault.starts_with("\"optimiser/")) {
        let advice = "build the optimiser as the saved one was built: with the same rule, and \
                      with the same parameters frozen before it";
        faults.push(advice.into());
    }
    if !faults.is_empty() {
        return Err(Error::file(
            path,
            format!("it does not fit the model:\n  {}", faults.join("\n  ")),
        ));
    }
    // All at once, so that a step on another thread sees no mixture.
    for (lock, value) in Parameter::lock_all(parameters.iter()).iter_mut().zip(values) {
        lock.set(Ok(value));
    }
    Ok(())
}
