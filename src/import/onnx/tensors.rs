//! Tensors in a model's file.

use super::external::ExternalData;
use super::steps::Step;
use super::{nibbles, proto};
use crate::{DType, Tensor};
use gradloom_ir::{Array, Type};
use std::borrow::Cow;
use std::path::Path;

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
    dtype(tensor.data_type.into())?;
    read_with(tensor, &ExternalData::of(model))
}

/// The same, for one of several tensors that may share their files. It may have four bits.
pub fn read_with(tensor: &proto::Tensor, data: &ExternalData<'_>) -> Result<Array, String> {
    let shape: Result<Vec<usize>, _> =
        tensor.dims.iter().map(|&length| usize::try_from(length)).collect();
    let shape = shape.map_err(|_| format!("the shape {:?} has a negative length", tensor.dims))?;
    let Some(holder) = nibbles::holder(tensor.data_type) else {
        return elements(tensor, Type::new(dtype(tensor.data_type.into())?, &shape), data);
    };
    let ty = Type::new(holder, &shape);
    ty.check()?;
    let bytes = elements(tensor, Type::new(DType::U8, &[ty.elements().div_ceil(2)]), data)?;
    Ok(nibbles::unpack(&bytes, ty))
}

fn elements(tensor: &proto::Tensor, ty: Type, data: &ExternalData<'_>) -> Result<Array, String> {
    ty.check()?;
    let size = ty.dtype.size();
    let bytes: Cow<'_, [u8]> = match ty.dtype {
        _ if tensor.is_external => return data.read(&ty, &tensor.external_data),
        _ if !tensor.raw_data.is_empty() => tensor.raw_data[..].into(),
        DType::F32 => bytemuck::cast_slice(&tensor.float_data).into(),
        DType::F64 => bytemuck::cast_slice(&tensor.double_data).into(),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data).into(),
        DType::U32 => {
            tensor.uint64_data.iter().flat_map(|&word| (word as u32).to_le_bytes()).collect()
        }
        // Each smaller element, half floats included, is the low bits of an int32.
        _ => tensor
            .int32_data
            .iter()
            .flat_map(|word| word.to_le_bytes().into_iter().take(size))
            .collect(),
    };
    Tensor::from_bytes(ty.dtype, &ty.shape, &bytes)
        .and_then(|tensor| tensor.array())
        .map_err(|error| error.to_string())
}

/// Moves the external data of attributes into the nodes, which read them for each new graph.
pub fn inline_attributes(steps: &mut [Step], data: &ExternalData<'_>) -> Result<(), String> {
    for Step { node, label, .. } in steps {
        let tensors = node.attribute.iter_mut().filter_map(|attribute| attribute.t.as_deref_mut());
        for tensor in tensors.filter(|tensor| tensor.is_external) {
            let array = read_with(tensor, data).map_err(|cause| format!("{label}: {cause}"))?;
            tensor.raw_data = array.view::<u8>().to_vec().into();
            tensor.is_external = false;
        }
    }
    Ok(())
}
