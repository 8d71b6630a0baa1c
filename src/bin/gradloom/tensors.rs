//! The files of `--input` and `--output`, whose formats their extensions tell.

use crate::Outcome;
use crate::inputs::Inputs;
use gradloom::files::{read_npy, read_npz, read_tensors, write_npy, write_npz, write_tensors};
use gradloom::{DType, Outputs, Tensor};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// One `--input`: `FILE`, or `NAME=FILE`.
#[derive(Clone)]
pub struct Source {
    name: Option<String>,
    pub file: PathBuf,
}

impl From<OsString> for Source {
    /// A file that exists wins, whatever its name holds.
    fn from(text: OsString) -> Source {
        let file = PathBuf::from(text);
        match file.to_str().and_then(|text| text.split_once('=')).filter(|_| !file.exists()) {
            Some((name, file)) => Source { name: Some(name.into()), file: file.into() },
            None => Source { name: None, file },
        }
    }
}

impl Source {
    /// Its tensors by name. That of a `.npy` file has none of its own.
    fn read(&self) -> Outcome<Vec<(Option<String>, Tensor)>> {
        let mut all = match &*extension(&self.file) {
            "npy" => return Ok(vec![(self.name.clone(), read_npy(&self.file)?)]),
            "npz" => read_npz(&self.file)?,
            _ => read_tensors(&self.file)?,
        };
        let Some(name) = &self.name else {
            return Ok(all.into_iter().map(|(name, tensor)| (Some(name), tensor)).collect());
        };
        let count = all.len();
        let chosen = if count == 1 { all.into_values().next() } else { all.remove(name) };
        let file = self.file.display();
        let chosen = chosen.ok_or(format!("{file}: none of its {count} tensors is {name:?}"))?;
        Ok(vec![(self.name.clone(), chosen)])
    }
}

/// What the files of `--input` hold, before a model has been asked what it takes.
pub struct Given(Vec<(Option<String>, Tensor)>);

impl Given {
    pub fn read(sources: &[Source]) -> Outcome<Given> {
        Ok(Given(sources.iter().map(Source::read).collect::<Outcome<Vec<_>>>()?.concat()))
    }

    /// The inputs of a model that requires these, each in its dtype if the model fixes that.
    pub fn fitted(self, required: &[(&str, Option<DType>)]) -> Outcome<Inputs> {
        let mut inputs = Inputs::new();
        for (name, tensor) in self.0 {
            let name = match (name, required) {
                (Some(name), _) => name,
                (None, [(only, _)]) => only.to_string(),
                (None, _) => {
                    let names = Vec::from_iter(required.iter().map(|input| input.0));
                    return Err(format!("write --input NAME=FILE.npy for each of {names:?}").into());
                }
            };
            let tensor = match required.iter().find(|input| input.0 == name) {
                Some(&(_, Some(dtype))) if dtype != tensor.dtype() => {
                    converted(&name, &tensor, dtype)?
                }
                _ => tensor,
            };
            if inputs.insert(name.clone(), tensor).is_some() {
                return Err(format!("input {name:?} is given twice").into());
            }
        }
        Ok(inputs)
    }
}

/// `tensor` in `dtype`, if that changes no value.
fn converted(name: &str, tensor: &Tensor, dtype: DType) -> Outcome<Tensor> {
    let converted = tensor.cast(dtype)?;
    let floats = |tensor: &Tensor| tensor.cast(DType::F64)?.to_vec::<f64>();
    let integers = |tensor: &Tensor| tensor.cast(DType::I64)?.to_vec::<i64>();
    // f64 holds every float, and i64 every integer.
    let (old, new) = (floats(tensor)?, floats(&converted)?);
    let (old_whole, new_whole) = (integers(tensor)?, integers(&converted)?);
    // Only there do both casts agree on two numbers: the greatest i64, and the float after it.
    let saturates =
        |at: usize| old[at] == i64::MAX as f64 && tensor.dtype().is_float() != dtype.is_float();
    let is_kept = |at: usize| {
        (old[at] == new[at] && old_whole[at] == new_whole[at] && !saturates(at))
            || (old[at].is_nan() && new[at].is_nan())
    };
    let Some(at) = (0..old.len()).find(|&at| !is_kept(at)) else { return Ok(converted) };
    let from = tensor.dtype();
    let value = if from.is_float() { format!("{:?}", old[at]) } else { old_whole[at].to_string() };
    Err(format!(
        "input {name:?} must be {dtype}, and converting it from {from} would change {value}"
    )
    .into())
}

/// Refuses a `file` that cannot hold so many results.
pub fn check_room(file: &Path, count: usize) -> Outcome {
    if extension(file) == "npy" && count != 1 {
        let file = file.display();
        return Err(format!("{file}: there are {count} results, so name an .npz file").into());
    }
    Ok(())
}

pub fn write(file: &Path, outputs: &Outputs) -> Outcome {
    check_room(file, outputs.iter().count())?;
    match (&*extension(file), outputs.iter().next()) {
        ("npy", Some((_, only))) => write_npy(file, only)?,
        ("npz", _) => write_npz(file, outputs.iter())?,
        _ => write_tensors(file, outputs.iter())?,
    }
    Ok(())
}

/// In lower case, or empty.
pub fn extension(file: &Path) -> String {
    file.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
