//! A model's inputs, initializers, steps and outputs: all that a trace of it reads.

use super::node::Outcome;
use super::steps::Step;
use super::{Dim, proto, tensors};
use crate::trace::require;
use crate::{DType, Parameter, Result, Tensor, Tracer, Value};
use indexmap::{IndexMap, IndexSet};
use std::fmt;
use std::path::PathBuf;

/// Clones share the weights.
#[derive(Clone)]
pub struct Network {
    pub path: PathBuf,
    pub opset: i64,
    pub inputs: IndexMap<String, Declaration>,
    pub initializers: IndexMap<String, Parameter>,
    /// The initializers that are parameters. The others are constants.
    pub parameters: IndexSet<String>,
    pub steps: Vec<Step>,
    /// The key of its random operators.
    pub seed: Parameter,
    pub outputs: Vec<String>,
}

/// An input's dtype, and its axes unless even their number is open.
#[derive(Clone)]
pub struct Declaration {
    pub dtype: DType,
    pub dims: Option<Vec<Dim>>,
}

impl Network {
    /// The inputs that have no default.
    pub fn required_inputs(&self) -> impl Iterator<Item = (&str, &Declaration)> {
        let inputs = self.inputs.iter().map(|(name, input)| (&**name, input));
        inputs.filter(|(name, _)| !self.initializers.contains_key(*name))
    }

    /// `inputs` in the model's order, if they fit its declarations.
    pub fn checked<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Outcome<IndexMap<&str, Tensor>> {
        let mut given = IndexMap::new();
        let names: Vec<&str> = self.required_inputs().map(|(name, _)| name).collect();
        for (name, tensor) in inputs {
            require!(given.insert(name, tensor).is_none(), "input {name:?} is given twice");
            let input = self
                .inputs
                .get(name)
                .ok_or_else(|| format!("there is no input {name:?}, only {names:?}"))?;
            require!(input.admits(tensor), "input {name:?} must be {input}, not {}", tensor.ty());
        }
        for name in names {
            require!(
                given.contains_key(name),
                "input {name:?} is missing; it is {}",
                self.inputs[name]
            );
        }
        Ok(self
            .inputs
            .keys()
            .filter_map(|name| Some((&**name, Tensor::clone(given.get(&**name)?))))
            .collect())
    }

    /// The initializer called `name`, as a parameter or a constant of `t`.
    pub fn initializer<'t>(&self, t: &'t Tracer, name: &str) -> Result<Value<'t>> {
        let initializer = &self.initializers[name];
        Ok(if self.parameters.contains(name) {
            t.parameter(initializer)
        } else {
            t.constant(&initializer.get()?)
        })
    }
}

impl Declaration {
    pub fn new(ty: Option<proto::Type>) -> Outcome<Declaration> {
        let ty = ty.and_then(|ty| ty.tensor_type).ok_or("it is not a dense tensor")?;
        // Some exporters write -1 for an open length.
        let dim = |dim: proto::Dimension| match dim.dim_value.map(usize::try_from) {
            Some(Ok(length)) => Dim::Fixed(length),
            _ if dim.dim_param.is_empty() => Dim::Any,
            _ => Dim::Named(dim.dim_param),
        };
        let dims = ty.shape.map(|shape| shape.dim.into_iter().map(dim).collect());
        Ok(Declaration { dtype: tensors::dtype(ty.elem_type.into())?, dims })
    }

    fn admits(&self, tensor: &Tensor) -> bool {
        let fits =
            |(dim, length): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != length);
        let all_fit = |dims: &Vec<Dim>| {
            dims.len() == tensor.shape().len() && dims.iter().zip(tensor.shape()).all(fits)
        };
        tensor.dtype() == self.dtype && self.dims.as_ref().is_none_or(all_fit)
    }
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = self
            .dims
            .as_ref()
            .map(|dims| dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "));
        write!(f, "{}[{}]", self.dtype, dims.as_deref().unwrap_or(".."))
    }
}
