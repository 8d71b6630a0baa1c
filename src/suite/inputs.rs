//! Tensors to run a graph on.

use super::Outcome;
use crate::{DType, Tensor};
use std::collections::BTreeMap;

/// Tensors by name.
pub type Inputs = BTreeMap<String, Tensor>;

/// The tensors as the library takes them.
pub fn named(inputs: &Inputs) -> impl Iterator<Item = (&str, &Tensor)> {
    inputs.iter().map(|(name, tensor)| (&**name, tensor))
}

/// Normal floats. Anything else is zeros and ones, which serve as masks and as indices into almost
/// any table. No element is drawn until one is read, so planning alone draws none.
pub fn seeded<'a>(
    types: impl Iterator<Item = (&'a str, DType, impl AsRef<[usize]>)>,
) -> Outcome<Inputs> {
    let mut inputs = Inputs::new();
    for ((name, dtype, shape), seed) in types.zip(0..) {
        let own = shape.as_ref().to_vec();
        let draw = move || {
            let tensor = match dtype.is_float() {
                true => Tensor::normal(&own, 1.0, seed)?,
                false => Tensor::integers(&own, 0..2, seed)?,
            };
            tensor.cast(dtype)?.array()
        };
        let tensor = Tensor::deferred(dtype, shape.as_ref(), draw);
        inputs.insert(name.into(), tensor.map_err(|cause| format!("input {name:?}: {cause}"))?);
    }
    Ok(inputs)
}
