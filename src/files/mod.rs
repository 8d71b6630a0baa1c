//! Tensors and graphs on disk.

pub(crate) mod checkpoints;
mod graphs;
pub(crate) mod kinds;
#[cfg(feature = "numpy")]
mod numpy;
mod pair;
mod reader;
mod staged;
mod unchanged;
mod writer;

#[cfg(feature = "numpy")]
pub use numpy::{read_npy, read_npz, write_npy, write_npz};
pub(crate) use reader::TensorFile;
pub use reader::{read_tensors, stream_tensors};
pub(crate) use staged::Staged;
pub(crate) use unchanged::UnchangedFile;
pub(crate) use writer::despite_earlier_runs;
pub use writer::write_tensors;

use crate::{DType, Error, Result};
use safetensors::Dtype;
use std::path::{Component, Path};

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

/// A UTF-8 file of at most `limit` bytes, without the byte order mark that some editors add.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let bytes =
        UnchangedFile::open(path)?.contents(limit).map_err(|cause| Error::file(path, cause))?;
    let text = String::from_utf8(bytes).map_err(|_| Error::file(path, "it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Whether a relative name stays within the folder that it is joined to.
pub(crate) fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Whether `file` is in a snapshot of the hub's cache, and the canonical path `target` is a blob
/// of that cache.
///
/// Snapshots are `CACHE/REPOSITORY/snapshots/COMMIT`. Their files link to `CACHE/REPOSITORY/blobs`,
/// whose entries may in turn link to `CACHE/blobs`, which all repositories share.
pub(crate) fn is_hub_blob(file: &Path, target: &Path) -> bool {
    let Ok(folder) = file.with_file_name(".").canonicalize() else { return false };
    let snapshots = folder.ancestors().filter(|ancestor| ancestor.ends_with("snapshots"));
    // The two levels above `snapshots` are the repository and the cache.
    let mut owners = snapshots.flat_map(|snapshots| snapshots.ancestors().skip(1).take(2));
    owners.any(|owner| target.starts_with(owner.join("blobs")))
}
