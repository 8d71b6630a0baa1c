//! The steps whose weights were [packed](super::super::packing) as the model was read.

use super::super::packing::Packed;
use super::{Node, Outcome};
use crate::DType::F32;
use crate::Value;
use crate::trace::require;

/// The position of `MatMulNBits`' bias among its inputs.
const BIAS: usize = 5;

pub fn apply<'t>(n: &Node<'_, 't>, Packed { format, depth }: Packed) -> Outcome<Value<'t>> {
    let parts =
        |first: usize| Outcome::Ok([n.input(first)?, n.input(first + 1)?, n.input(first + 2)?]);
    if n.proto.op_type == "DequantizeLinear" {
        let parts = parts(0)?;
        let weights = n.t.value(format.decode(&parts.map(Value::expr), F32)).slice(0, ..depth);
        return Ok(weights.cast(n.dtype("output_dtype")?.unwrap_or(parts[1].dtype())));
    }
    let x = n.input(0)?;
    require!(x.shape().last() == Some(&depth), "the weights take a last axis of {depth}");
    let x = x.pad(-1, 0, depth.next_multiple_of(format.block()) - depth, 0.0);
    let y = x.linear_quantised(format, &parts(1)?);
    Ok(n.optional(BIAS).map_or(y, |bias| y + bias))
}
