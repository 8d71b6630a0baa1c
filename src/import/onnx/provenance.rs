//! Which initializers were a module's parameters.
//!
//! ONNX stores parameters, buffers and folded constants alike. PyTorch's dynamo exporter notes which
//! is which. Of other files there are only names and values to go by.

use super::proto;
use super::steps::Step;
use crate::{Parameter, Tensor};
use gradloom_ir::Scalar;
use std::collections::{HashMap, HashSet};

/// On the graph: the module's parameters, buffers and constants, as `torch.export` prints them.
const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";
/// On a value that is one of those: `PARAMETER`, `BUFFER` or `CONSTANT_TENSOR`.
const KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
/// On a folded value: a Python list of the names of all that went into it.
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

/// What a file shows of where its initializers came from.
pub struct Provenance<'g> {
    /// The module's parameters, if the file lists them.
    parameters: Option<HashSet<&'g str>>,
    notes: HashMap<&'g str, &'g [proto::Entry]>,
    /// The values that an `Add` reads.
    terms: HashSet<&'g str>,
}

impl<'g> Provenance<'g> {
    pub fn of(graph: &'g proto::Graph, steps: &'g [Step]) -> Provenance<'g> {
        let values = graph.value_info.iter().chain(&graph.input);
        let noted = values.filter(|value| !value.metadata_props.is_empty());
        let sums = steps.iter().map(|step| &step.node).filter(|node| node.op_type == "Add");
        Provenance {
            parameters: note(&graph.metadata_props, SIGNATURE).map(parameters),
            notes: noted.map(|value| (&*value.name, &value.metadata_props[..])).collect(),
            terms: sums.flat_map(|node| &node.input).map(String::as_str).collect(),
        }
    }

    /// Whether the initializer is a parameter or was folded from one, if the file shows that.
    pub fn is_learnt(&self, initializer: &Parameter) -> Option<bool> {
        let name = initializer.name();
        let is_mask = || self.terms.contains(name) && initializer.get().is_ok_and(hides_something);
        let is_fixed = || has_fixed_name(name) || is_mask();
        self.is_noted_as_learnt(name).or_else(|| is_fixed().then_some(false))
    }

    fn is_noted_as_learnt(&self, name: &str) -> Option<bool> {
        let notes = self.notes.get(name)?;
        if let Some(kind) = note(notes, KIND) {
            return Some(kind == "PARAMETER");
        }
        let parameters = self.parameters.as_ref()?;
        let mut sources = quoted(note(notes, FOLDED_FROM)?);
        Some(sources.any(|source| parameters.contains(source)))
    }
}

fn note<'g>(notes: &'g [proto::Entry], key: &str) -> Option<&'g str> {
    notes.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

/// The names in a signature's entries such as `p_fc_bias: PARAMETER target='fc.bias'`.
fn parameters(signature: &str) -> HashSet<&str> {
    let entries = signature.split("PARAMETER").skip(1);
    entries.filter_map(|entry| quoted(entry.split_once("target=")?.1).next()).collect()
}

/// The strings in a piece of Python.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('\'').skip(1).step_by(2)
}

/// Whether it is named as a norm's running statistic, or as the TorchScript exporter names the
/// result of a constant node. Simplifiers turn such nodes into initializers.
fn has_fixed_name(name: &str) -> bool {
    let last = name.rsplit(['.', '/']).next().unwrap_or(name);
    let is_constant_node = last.starts_with("Constant") && last.ends_with("_output_0");
    is_constant_node || matches!(last, "running_mean" | "running_var")
}

/// Whether it holds a number so low that twice it is minus infinity, as an additive mask does.
fn hides_something(tensor: Tensor) -> bool {
    let dtype = tensor.dtype();
    let is_hidden =
        |x: Scalar| Scalar::float(dtype, 2.0 * x.to_f64()).to_f64() == f64::NEG_INFINITY;
    dtype.is_float() && tensor.array().is_ok_and(|array| array.scalars().any(is_hidden))
}
