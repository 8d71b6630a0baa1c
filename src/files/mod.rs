//! Tensors and graphs on disk.

mod checkpoints;
mod graphs;
mod streaming;
mod tensors;

pub(crate) use checkpoints::is_training_state;
pub use streaming::stream_tensors;
pub(crate) use tensors::TensorFile;
pub use tensors::{read_tensors, write_tensors};

use crate::{Error, Result};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use tempfile::NamedTempFile;

/// A UTF-8 file, without the byte order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::file(path, cause))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Whether a relative name stays within the folder that it is joined to.
pub(crate) fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// New contents, complete on disk, that have not yet replaced the old.
pub(crate) struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path, mut contents: impl Read) -> Result<Staged> {
        // A link keeps pointing at the file, which keeps its permissions.
        let target = path.canonicalize().unwrap_or(path.into());
        let old = target.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::file(path, "it is not a regular file"));
        }
        let write = || {
            let folder = target.parent().unwrap_or(Path::new(""));
            let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
            old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
            std::io::copy(&mut contents, &mut file)?;
            file.as_file().sync_all()?;
            Ok(file)
        };
        let file = write().map_err(|cause: std::io::Error| Error::file(path, format!("cannot write it: {cause}")))?;
        Ok(Staged { file, path: target })
    }

    pub fn commit(self) -> Result<()> {
        self.file.persist(&self.path).map(drop).map_err(|failure| Error::file(&self.path, failure.error))
    }
}
