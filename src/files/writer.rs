//! Safetensors files.

use super::Staged;
use crate::backend::waiting::block;
use crate::{DType, Error, Result, Tensor};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) const DTYPES: [(DType, Dtype); 10] = [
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

/// Every tensor in a safetensors file, by name.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let file = TensorFile::open(path.as_ref())?;
    file.names().into_iter().map(|name| file.get(&name).map(|tensor| (name, tensor))).collect()
}

/// Writes a safetensors file. An existing one is replaced whole or not at all.
pub fn write_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    stage(path.as_ref(), tensors, &[])?.commit()
}

pub(super) fn stage<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    notes: &[(&str, &str)],
) -> Result<Staged> {
    let (tensors, mut arrays) = (Vec::from_iter(tensors), BTreeMap::new());
    block(Tensor::download(&Vec::from_iter(tensors.iter().map(|&(_, tensor)| tensor))))?;
    for (name, tensor) in tensors {
        if name == "__metadata__" {
            return Err(Error::file(path, format!("safetensors reserves the name {name:?}")));
        }
        if arrays.insert(name, tensor.array()?).is_some() {
            return Err(Error::file(path, format!("two tensors are called {name:?}")));
        }
    }
    let views = arrays.iter().map(|(&name, array)| {
        let &(_, dtype) = DTYPES.iter().find(|(own, _)| *own == array.ty().dtype).expect("every dtype is listed");
        Ok((name, TensorView::new(dtype, array.ty().shape.to_vec(), array.view())?))
    });
    let notes = (!notes.is_empty()).then(|| notes.iter().map(|&(key, value)| (key.into(), value.into())).collect());
    let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, notes));
    Staged::new(path, &bytes.map_err(|cause| Error::file(path, cause))?[..])
}

/// An open safetensors file, which reads only the tensors that are asked for.
#[derive(Debug)]
pub(crate) struct TensorFile {
    pub path: PathBuf,
    bytes: Mmap,
    metadata: Metadata,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<TensorFile> {
        let file = File::open(path).map_err(|cause| Error::file(path, cause))?;
        if !path.is_file() {
            return Err(Error::file(path, "it is not a regular file"));
        }
        // SAFETY: the mapping is only copied from, and Gradloom replaces files instead of changing them in place.
        // Like every reader of this format, it relies on other programs leaving the file alone meanwhile.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|cause| Error::file(path, cause))?;
        let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(|cause| {
            match bytes.starts_with(b"version https://git-lfs") {
                true => Error::file(path, "it is a Git LFS pointer; `git lfs pull` fetches the tensors"),
                false => Error::file(path, format!("it is not a whole safetensors file: {cause}")),
            }
        })?;
        Ok(TensorFile { path: path.into(), bytes, metadata })
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// A value in the file's metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.metadata.info(name).is_some()
    }

    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (dtype, info) = self.info(name)?;
        Tensor::from_bytes(dtype, &info.shape, &self.data()[info.data_offsets.0..info.data_offsets.1])
            .map_err(|cause| self.fault(name, &format!("is invalid: {cause}")))
    }

    /// The same, but it is read only when it is used.
    pub fn deferred(self: &Arc<Self>, name: &str) -> Result<Tensor> {
        let ((dtype, info), file) = (self.info(name)?, self.clone());
        let (start, size) = (info.data_offsets.0, dtype.size());
        let piece = move |range: Range<usize>| {
            Tensor::from_bytes(dtype, [range.len()], &file.data()[start..][range.start * size..range.end * size])?
                .array()
        };
        Tensor::in_pieces(dtype, &info.shape, piece).map_err(|cause| self.fault(name, &format!("is invalid: {cause}")))
    }

    fn data(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - self.metadata.data_len()..]
    }

    fn info(&self, name: &str) -> Result<(DType, &TensorInfo)> {
        let info = self.metadata.info(name).ok_or_else(|| self.fault(name, "is missing"))?;
        let unknown = || self.fault(name, &format!("is {}, which is not a supported dtype", info.dtype));
        Ok((DTYPES.iter().find(|(_, stored)| *stored == info.dtype).ok_or_else(unknown)?.0, info))
    }

    fn fault(&self, name: &str, cause: &str) -> Error {
        Error::file(&self.path, format!("tensor {name:?} {cause}"))
    }
}
