//! Reading safetensors, from a file or from any reader.
//!
//! Files are read and not mapped, since touching a mapping whose file has shrunk kills the process.
//!
//! The `safetensors` crate's reader wants the whole file in memory, and counts a tensor's bits in a
//! `usize`, which in a browser overflows at 512 MiB.

use super::kinds::{SAFETENSORS, explained};
use super::unchanged::Version;
use super::{DTYPES, LARGEST_JSON, UnchangedFile};
use crate::backend::arrays::written;
use crate::sync::lock;
use crate::{Error, Result, Tensor};
use gradloom_ir::{Array, Type};
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// Every tensor in a safetensors file, by name.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let file = TensorFile::open(path.as_ref())?;
    file.names().map(|name| Ok((name.into(), file.get(name)?))).collect()
}

/// Every tensor of a safetensors file that `reader` holds, by name. Messages call the file `name`.
///
/// Only the header is read now. A tensor is read when it is used, and goes to a GPU a few megabytes
/// at a time, so the file may be far larger than the host's memory. It must not change meanwhile.
pub fn stream_tensors(
    name: &str,
    reader: impl Read + Seek + Send + 'static,
) -> Result<BTreeMap<String, Tensor>> {
    let file = Arc::new(TensorFile::new(name.as_ref(), reader)?);
    file.names().map(|name| Ok((name.into(), file.deferred(name)?))).collect()
}

trait Reader: Read + Seek + Send {}

impl<T: Read + Seek + Send> Reader for T {}

#[derive(Deserialize)]
struct Entry {
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// An open safetensors file, which reads only the tensors that are asked for.
pub(crate) struct TensorFile {
    pub path: PathBuf,
    entries: BTreeMap<String, Entry>,
    notes: Json,
    /// Where the first tensor begins.
    start: u64,
    reader: Mutex<Box<dyn Reader>>,
    /// None unless the reader is a file on disk.
    version: Option<Version>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<TensorFile> {
        let file = UnchangedFile::open(path)?;
        let version = Some(file.version());
        let file =
            TensorFile::new(path, file).map_err(|error| explained(error, path, SAFETENSORS))?;
        Ok(TensorFile { version, ..file })
    }

    fn new(path: &Path, mut reader: impl Reader + 'static) -> Result<TensorFile> {
        let invalid = |cause: io::Error| {
            Error::file(path, format!("it is not a whole safetensors file: {cause}"))
        };
        let (mut header, data) = read_header(&mut reader).map_err(invalid)?;
        let notes = header.remove("__metadata__").unwrap_or_default();
        let entry = |(name, entry): (String, Json)| match Entry::deserialize(entry) {
            Ok(entry) => Ok((name, entry)),
            Err(cause) => Err(Error::file(path, format!("tensor {name:?} is invalid: {cause}"))),
        };
        let entries = header.into_iter().map(entry).collect::<Result<_>>()?;
        check_layout(&entries, data.end - data.start).map_err(invalid)?;
        let reader: Mutex<Box<dyn Reader>> = Mutex::new(Box::new(reader));
        Ok(TensorFile {
            path: path.into(),
            entries,
            notes,
            start: data.start,
            reader,
            version: None,
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// A value in the file's metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.notes[key].as_str()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (ty, start) = self.locate(name)?;
        self.read(name, &ty, start).map(Tensor::host)
    }

    /// The same, but it is read only when it is used.
    pub fn deferred(self: &Arc<Self>, name: &str) -> Result<Tensor> {
        if let Some(version) = &self.version {
            version.wait_until_distinct();
        }
        let (Type { dtype, shape }, start) = self.locate(name)?;
        let file = self.clone();
        let name = name.to_string();
        Tensor::in_pieces(dtype, &shape, move |elements| {
            file.read(
                &name,
                &Type::new(dtype, &[elements.len()]),
                start + (elements.start * dtype.size()) as u64,
            )
        })
    }

    /// A tensor's type, and where it begins.
    fn locate(&self, name: &str) -> Result<(Type, u64)> {
        let Entry { dtype, shape, data_offsets: (start, end) } =
            self.entries.get(name).ok_or_else(|| self.fault(name, "is missing"))?;
        let unknown = || self.fault(name, &format!("is {dtype}, which is not a supported dtype"));
        let ty = Type::new(
            DTYPES.iter().find(|(_, stored)| stored == dtype).ok_or_else(unknown)?.0,
            shape,
        );
        ty.check().map_err(|cause| self.fault(name, &format!("is invalid: {cause}")))?;
        if end - start != ty.bytes() as u64 {
            return Err(
                self.fault(name, &format!("is {ty}, which does not fit bytes {start} to {end}"))
            );
        }
        Ok((ty, self.start + start))
    }

    fn read(&self, name: &str, ty: &Type, start: u64) -> Result<Array> {
        written(ty, |bytes| {
            let mut reader = lock(&self.reader);
            let outcome =
                reader.seek(SeekFrom::Start(start)).and_then(|_| reader.read_exact(bytes));
            outcome.map_err(|cause| self.fault(name, &format!("cannot be read: {cause}")))
        })
    }

    fn fault(&self, name: &str, cause: &str) -> Error {
        Error::file(&self.path, format!("tensor {name:?} {cause}"))
    }
}

/// The header, and where the data lies.
fn read_header(reader: &mut impl Reader) -> io::Result<(BTreeMap<String, Json>, Range<u64>)> {
    let end = reader.seek(SeekFrom::End(0))?;
    let mut length = [0; 8];
    reader.rewind()?;
    reader.read_exact(&mut length)?;
    let cause = match u64::from_le_bytes(length) {
        _ if &length == b"version " => {
            "it is a Git LFS pointer; `git lfs pull` fetches the tensors".into()
        }
        length if length > end - 8 => "its header's length is impossible".into(),
        length if length > LARGEST_JSON => {
            format!("its header is longer than the limit of {LARGEST_JSON} bytes")
        }
        length => {
            let mut header = vec![0; length as usize];
            reader.read_exact(&mut header)?;
            return Ok((serde_json::from_slice(&header)?, 8 + length..end));
        }
    };
    Err(io::Error::other(cause))
}

/// The format has the tensors fill the data, with no gap or overlap.
fn check_layout(entries: &BTreeMap<String, Entry>, length: u64) -> io::Result<()> {
    let mut spans = Vec::from_iter(entries.iter().map(|(name, entry)| (entry.data_offsets, name)));
    spans.sort_unstable();
    let filled = spans.into_iter().try_fold(0, |filled, ((start, end), name)| match () {
        _ if start != filled || end < start => {
            Err(format!("tensor {name:?} does not follow the one before it"))
        }
        _ if end > length => {
            Err(format!("tensor {name:?} lies beyond its end, so it must have been cut short"))
        }
        _ => Ok(end),
    });
    match length - filled.map_err(io::Error::other)? {
        0 => Ok(()),
        extra => Err(io::Error::other(format!("{extra} bytes follow the last tensor"))),
    }
}
