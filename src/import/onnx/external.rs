//! Tensors in files beside a model's own.

use super::proto;
use crate::Error;
use crate::backend::arrays::written;
use crate::files::{UnchangedFile, is_hub_blob};
use crate::sync::lock;
use crate::trace::require;
use gradloom_ir::{Array, Type};
use std::collections::HashMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The external data of one model.
pub struct ExternalData<'m> {
    model: &'m Path,
    /// Files stay open, by location, so that all their tensors come from one version of each.
    open: Mutex<HashMap<String, Arc<UnchangedFile>>>,
}

impl<'m> ExternalData<'m> {
    pub fn of(model: &'m Path) -> Self {
        ExternalData { model, open: Mutex::default() }
    }

    /// The tensor that `entries` locate.
    pub fn read(&self, ty: &Type, entries: &[proto::Entry]) -> Result<Array, String> {
        let entry =
            |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str| {
            let invalid = |text| format!("its {key} {text:?} is not a whole number");
            entry(key).map(|text| text.parse::<u64>().map_err(|_| invalid(text))).transpose()
        };
        let location = entry("location").ok_or("its external data has no location")?;
        let offset = number("offset")?.unwrap_or(0);
        let mut open = lock(&self.open);
        let file = match open.get(location) {
            Some(file) => file.clone(),
            None => Arc::new(self.open_file(location)?),
        };
        let rest = file.length().saturating_sub(offset);
        let length = number("length")?.unwrap_or(rest);
        require!(length <= rest, "its data file {location:?} is cut short");
        require!(
            length == ty.bytes() as u64,
            "{ty} takes {} bytes, but there are {length}",
            ty.bytes()
        );
        // A model with a file for each tensor may have more files than a process can keep open.
        if length < file.length() {
            open.insert(location.into(), file.clone());
        }
        drop(open);
        let read = |bytes: &mut [u8]| {
            file.read_exact_at(bytes, offset).map_err(|cause| Error::file(location, cause))
        };
        written(ty, read).map_err(|error| error.to_string())
    }

    fn open_file(&self, location: &str) -> Result<UnchangedFile, String> {
        let path = beside(self.model, Path::new(location))
            .map_err(|cause| format!("its data file {location:?} cannot be read: {cause}"))?
            .ok_or_else(|| format!("its data file {location:?} is outside the model's folder"))?;
        require!(path.is_file(), "its data file {location:?} is not a plain file");
        UnchangedFile::open(&path).map_err(|error| error.to_string())
    }
}

/// Where `location` really is, unless that is outside the model's folder.
///
/// Download caches link a model's files into a store, which counts as its folder too: the blobs of
/// the hub's cache, or the folder that the model's own link leads to.
fn beside(model: &Path, location: &Path) -> io::Result<Option<PathBuf>> {
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(None);
    }
    let folder = model.with_file_name(".").canonicalize()?;
    let path = folder.join(location).canonicalize()?;
    let is_beside_target = path.parent() == model.canonicalize()?.parent();
    let is_inside = path.starts_with(folder) || is_beside_target || is_hub_blob(model, &path);
    Ok(is_inside.then_some(path))
}
