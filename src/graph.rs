//! Traced programs, before they are compiled.

use crate::{DType, Error, Parameter, Result};
use gradloom_ir::{self as ir, Port};
use gradloom_passes::control::without_bounds;
use gradloom_passes::effects::{WithoutEffects, lower_effects};
use indexmap::IndexMap;
use std::fmt;
use std::sync::Arc;

/// A tensor program and the parameters that it uses. It prints as its text form.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) ir: ir::Graph,
    /// Every parameter that the graph reads or updates, by name.
    pub(crate) parameters: IndexMap<Arc<str>, Parameter>,
}

impl Graph {
    /// The name, dtype and shape of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.ir.inputs().map(|(_, name, ty)| (&**name, ty.dtype, &ty.shape[..]))
    }

    /// The name, dtype and shape of each output.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.ir.outputs.iter().filter_map(|output| {
            let ty = &self.ir[output.value].ty;
            if let Port::Result(name) = &output.port {
                Some((&**name, ty.dtype, &ty.shape[..]))
            } else {
                None
            }
        })
    }

    /// The parameters that the graph reads or updates.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.values()
    }

    /// For Gradloom's own use: the same graph with no assertions, for inputs that are made up or
    /// known to be sound.
    #[doc(hidden)]
    pub fn without_assertions(mut self) -> Graph {
        self.ir = self.ir.without_assertions();
        self
    }

    /// The graph as a StableHLO module in MLIR's text form, for XLA and other compilers. Postures
    /// are left out.
    ///
    /// The function `main` takes the inputs and then the parameters, and gives the outputs and the
    /// updates. Each argument and result has an attribute `gradloom.name`: `input/NAME`,
    /// `output/NAME`, or `parameter/NAME` as in the weights that [`Graph::save`] writes. Results
    /// for any watches and assertions come last.
    pub fn to_stablehlo(&self) -> Result<String> {
        let WithoutEffects { graph, assertions } = lower_effects(&self.ir).map_err(Error::graph)?;
        let graph =
            if graph.has_control() { without_bounds(&graph).map_err(Error::graph)? } else { graph };
        let messages = Vec::from_iter(assertions.iter().map(|assertion| &*assertion.message));
        gradloom_codegen::stablehlo::module(&graph, &messages).map_err(Error::graph)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ir.fmt(f)
    }
}
