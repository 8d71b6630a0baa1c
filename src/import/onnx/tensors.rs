//! Tensors in a model's file, and in files beside it.

use super::proto;
use crate::backend::arrays::written;
use crate::trace::require;
use crate::{DType, Error, Tensor};
use gradloom_ir::{Array, Type};
use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

/// The dtype with this ONNX code.
pub fn dtype(code: i64) -> Result<DType, String> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        16 => return Ok(DType::BF16),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        _ => &code.to_string(),
    };
    Err(format!("the element type {name} is not supported"))
}

/// The elements of a tensor of the model at `model`.
pub fn read(tensor: &proto::Tensor, model: &Path) -> Result<Array, String> {
    let shape: Result<Vec<usize>, _> = tensor.dims.iter().map(|&length| usize::try_from(length)).collect();
    let shape = shape.map_err(|_| format!("the shape {:?} has a negative length", tensor.dims))?;
    let ty = Type::new(dtype(tensor.data_type.into())?, &shape);
    ty.check()?;
    let size = ty.dtype.size();
    let bytes: Cow<'_, [u8]> = match ty.dtype {
        _ if tensor.is_external => return external(&ty, &tensor.external_data, model),
        _ if !tensor.raw_data.is_empty() => tensor.raw_data[..].into(),
        DType::F32 => bytemuck::cast_slice(&tensor.float_data).into(),
        DType::F64 => bytemuck::cast_slice(&tensor.double_data).into(),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data).into(),
        DType::U32 => tensor.uint64_data.iter().flat_map(|&word| (word as u32).to_le_bytes()).collect(),
        // Each smaller element, half floats included, is the low bits of an int32.
        _ => tensor.int32_data.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size)).collect(),
    };
    Tensor::from_bytes(ty.dtype, shape, &bytes).and_then(|tensor| tensor.array()).map_err(|error| error.to_string())
}

fn external(ty: &Type, entries: &[proto::Entry], model: &Path) -> Result<Array, String> {
    let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
    let number = |key: &str| {
        let parse = |text: &str| text.parse::<u64>().map_err(|_| format!("its {key} {text:?} is not a whole number"));
        entry(key).map(parse).transpose()
    };
    let location = entry("location").ok_or("its external data has no location")?;
    let (offset, length) = (number("offset")?.unwrap_or(0), number("length")?);
    let unreadable = |error: io::Error| format!("its data file {location:?} cannot be read: {error}");
    let path = beside(model, Path::new(location)).map_err(unreadable)?;
    let path = path.ok_or_else(|| format!("its data file {location:?} is outside the model's folder"))?;
    require!(path.is_file(), "its data file {location:?} is not a plain file");
    let mut file = File::open(&path).map_err(unreadable)?;
    let rest = file.metadata().map_err(unreadable)?.len().saturating_sub(offset);
    let length = length.unwrap_or(rest);
    require!(length <= rest, "its data file {location:?} is cut short");
    require!(length == ty.bytes() as u64, "{ty} takes {} bytes, but there are {length}", ty.bytes());
    file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
    let array = written(ty, |bytes| file.read_exact(bytes).map_err(|cause| Error::file(&path, cause)));
    array.map_err(|error| error.to_string())
}

/// Where `location` really is, unless that is outside the model's folder.
///
/// A model that is a link has two folders, since a download cache links each of a model's files into one store.
fn beside(model: &Path, location: &Path) -> io::Result<Option<PathBuf>> {
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(None);
    }
    let (folder, target) = (model.with_file_name(".").canonicalize()?, model.canonicalize()?);
    let path = folder.join(location).canonicalize()?;
    Ok((path.starts_with(folder) || path.parent() == target.parent()).then_some(path))
}
