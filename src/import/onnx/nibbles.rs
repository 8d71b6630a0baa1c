//! Tensors of four bits, which become bytes as they are read.
//!
//! A byte has another range, so only `DequantizeLinear`, which does not depend on that, may read
//! one. Matrices are then [packed](super::packing) again.

use super::node::Outcome;
use super::proto;
use super::steps::Step;
use crate::DType::{self, I8, U8};
use gradloom_ir::{Array, Type};
use std::collections::HashSet;

/// The dtype that holds the four-bit type with this ONNX code.
pub fn holder(code: i32) -> Option<DType> {
    match code {
        21 => Some(U8),
        22 => Some(I8),
        _ => None,
    }
}

/// The elements of `ty`, from `bytes` that each have two. The first is in the low bits.
pub fn unpack(bytes: &Array, ty: Type) -> Array {
    let is_signed = ty.dtype == I8;
    let pairs = bytes.view::<u8>().iter().flat_map(|byte| [byte << 4, byte & 0xf0]);
    let numbers = pairs.map(|high| if is_signed { (high as i8 >> 4) as u8 } else { high >> 4 });
    Array::build(ty, |all: &mut [u8]| all.iter_mut().zip(numbers).for_each(|(to, own)| *to = own))
}

/// The names of the initializers of four bits.
pub fn names(graph: &proto::Graph) -> HashSet<String> {
    let narrow = graph.initializer.iter().filter(|tensor| holder(tensor.data_type).is_some());
    narrow.map(|tensor| tensor.name.clone()).collect()
}

pub fn check_readers(
    graph: &proto::Graph,
    steps: &[Step],
    narrow: &HashSet<String>,
) -> Outcome<()> {
    let others = steps.iter().filter(|step| step.node.op_type != "DequantizeLinear");
    let outputs = graph.output.iter().map(|output| &output.name);
    let mut read = others.flat_map(|step| &step.node.input).chain(outputs);
    match read.find(|name| narrow.contains(*name)) {
        Some(name) => Err(format!("{name:?} has four bits, which only DequantizeLinear may read")),
        None => Ok(()),
    }
}
