//! Tensors and graphs on disk.

mod checkpoints;
mod graphs;
mod reader;
mod writer;

pub(crate) use reader::TensorFile;
pub use reader::{read_tensors, stream_tensors};
pub use writer::write_tensors;

use crate::{DType, Error, Result};
use safetensors::Dtype;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use tempfile::NamedTempFile;

/// The bytes of a config, an index or a header. Parsed, it can take sixteen times as many.
pub(crate) const LARGEST_JSON: u64 = 16 << 20;
/// The bytes of a saved graph or a tokenizer.
pub(crate) const LARGEST_TEXT: u64 = 256 << 20;

const DTYPES: [(DType, Dtype); 10] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U32, Dtype::U32),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// A regular file. A pipe or a device might never end.
fn open(path: &Path) -> Result<File> {
    match path.metadata().map_err(|cause| Error::file(path, cause))?.is_file() {
        true => File::open(path).map_err(|cause| Error::file(path, cause)),
        false => Err(Error::file(path, "it is not a regular file")),
    }
}

/// A file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let (mut file, mut bytes) = (open(path)?, Vec::new());
    if file.metadata().is_ok_and(|about| about.len() > limit) {
        return Err(Error::file(path, format!("it is larger than the limit of {} MiB", limit >> 20)));
    }
    file.read_to_end(&mut bytes).map_err(|cause| Error::file(path, cause))?;
    Ok(bytes)
}

/// The same as UTF-8, without the byte order mark that some editors add.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let text = String::from_utf8(read_bytes(path, limit)?).map_err(|_| Error::file(path, "it is not UTF-8 text"))?;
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
