//! Safetensors from any reader, for where a file cannot be mapped.

use super::tensors::DTYPES;
use crate::backend::gpu::lock;
use crate::{Error, Result, Tensor};
use gradloom_ir::{Array, Type};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

/// The `safetensors` crate counts a tensor's bits in a `usize`, which in a browser overflows at 512 MiB.
#[derive(Deserialize)]
struct Entry {
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// Every tensor of a safetensors file that `reader` holds, by name. Messages call the file `name`.
///
/// Only the header is read now. A tensor is read when it is used, and goes to a GPU a few megabytes at a time, so the
/// file may be far larger than the host's memory. It must not change meanwhile.
pub fn stream_tensors(name: &str, mut reader: impl Read + Seek + Send + 'static) -> Result<BTreeMap<String, Tensor>> {
    let invalid =
        |cause: &dyn std::fmt::Display| Error::file(name, format!("it is not a whole safetensors file: {cause}"));
    let (header, data) = read_header(&mut reader).map_err(|cause| invalid(&cause))?;
    let mut entries: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(|cause| invalid(&cause))?;
    entries.remove("__metadata__");

    let reader = Arc::new(Mutex::new(reader));
    let tensor = |(key, entry): (String, serde_json::Value)| {
        let (file, subject) = (name.to_string(), format!("tensor {key:?}"));
        let fault = move |cause: String| Error::file(&file, format!("{subject} {cause}"));
        let Entry { dtype, shape, data_offsets: (start, end) } =
            Entry::deserialize(entry).map_err(|cause| fault(format!("is invalid: {cause}")))?;
        let known = DTYPES.iter().find(|(_, stored)| *stored == dtype);
        let &(dtype, _) = known.ok_or_else(|| fault(format!("is {dtype}, which is not a supported dtype")))?;
        let ty = Type::new(dtype, &shape);
        ty.check().map_err(|cause| fault(format!("is invalid: {cause}")))?;
        if end.checked_sub(start) != Some(ty.bytes() as u64) {
            return Err(fault(format!("is {ty}, which does not fit bytes {start} to {end}")));
        } else if end > data.end - data.start {
            return Err(fault("lies beyond the end of the file, which must have been cut short".into()));
        }
        let (reader, start) = (reader.clone(), data.start + start);
        let tensor = Tensor::in_pieces(dtype, &shape, move |elements| {
            let (mut reader, mut bytes) = (lock(&reader), vec![0; elements.len() * dtype.size()]);
            let place = reader.seek(SeekFrom::Start(start + (elements.start * dtype.size()) as u64));
            place
                .and_then(|_| reader.read_exact(&mut bytes))
                .map_err(|cause| fault(format!("cannot be read: {cause}")))?;
            Array::from_bytes(Type::new(dtype, &[elements.len()]), &bytes).map_err(&fault)
        });
        Ok((key, tensor?))
    };
    entries.into_iter().map(tensor).collect()
}

/// The header's text, and where the data lies.
fn read_header(reader: &mut (impl Read + Seek)) -> io::Result<(Vec<u8>, std::ops::Range<u64>)> {
    let (end, mut length) = (reader.seek(SeekFrom::End(0))?, [0; 8]);
    reader.rewind()?;
    reader.read_exact(&mut length)?;
    match u64::from_le_bytes(length) {
        _ if &length == b"version " => {
            Err(io::Error::other("it is a Git LFS pointer; `git lfs pull` fetches the tensors"))
        }
        length if length > LARGEST_HEADER.min(end - 8) => Err(io::Error::other("its header's length is impossible")),
        length => {
            let mut header = vec![0; length as usize];
            reader.read_exact(&mut header).map(|()| (header, 8 + length..end))
        }
    }
}
