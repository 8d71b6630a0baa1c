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

/// One of the module's parameters, buffers and constant tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct State<'g> {
    /// Its name in the module, such as `fc.bias`.
    pub target: &'g str,
    pub is_parameter: bool,
}

impl State<'_> {
    /// The notes on an initializer called `name` that holds it.
    pub fn whole(self, name: String) -> proto::ValueInfo {
        noted(name, KIND, if self.is_parameter { "PARAMETER" } else { "BUFFER" })
    }

    /// Those on one that was folded from it.
    pub fn folded(self, name: String) -> proto::ValueInfo {
        noted(name, FOLDED_FROM, &format!("['{}']", self.target))
    }
}

/// The notes on an initializer called `name` that holds a constant.
pub fn constant(name: String) -> proto::ValueInfo {
    noted(name, KIND, "CONSTANT_TENSOR")
}

fn noted(name: String, key: &str, value: &str) -> proto::ValueInfo {
    let metadata_props = vec![proto::Entry { key: key.into(), value: value.into() }];
    proto::ValueInfo { name, ty: None, metadata_props }
}

/// What a file shows of where its initializers came from.
pub struct Provenance<'g> {
    /// The module's tensors by their names in calls, if the file lists them.
    states: HashMap<&'g str, State<'g>>,
    /// The targets of those that are parameters.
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
        let signature = note(&graph.metadata_props, SIGNATURE);
        let states = HashMap::from_iter(signature.into_iter().flat_map(states));
        let parameters = states.values().filter(|state: &&State<'_>| state.is_parameter);
        Provenance {
            parameters: signature.map(|_| parameters.map(|state| state.target).collect()),
            states,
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

    /// The same, by the exporter's notes alone.
    pub fn is_noted_as_learnt(&self, name: &str) -> Option<bool> {
        let notes = self.notes.get(name)?;
        if let Some(kind) = note(notes, KIND) {
            return Some(kind == "PARAMETER");
        }
        note(notes, FOLDED_FROM).and(self.parameters.as_ref())?;
        Some(self.folded_parameters(name).next().is_some())
    }

    pub fn has_signature(&self) -> bool {
        self.parameters.is_some()
    }

    /// The module's tensor that calls know by this name.
    pub fn state(&self, name: &str) -> Option<State<'g>> {
        self.states.get(name).copied()
    }

    /// Whether an initializer is one of the module's tensors as it was.
    pub fn is_whole(&self, name: &str) -> bool {
        self.notes.get(name).is_some_and(|notes| note(notes, KIND).is_some())
    }

    /// The names of all that was folded into an initializer.
    pub fn folded_from(&self, name: &str) -> impl Iterator<Item = &'g str> + use<'g> {
        let list = self.notes.get(name).and_then(|notes| note(notes, FOLDED_FROM));
        quoted(list.unwrap_or_default())
    }

    /// The parameters among those.
    pub fn folded_parameters(&self, name: &str) -> impl Iterator<Item = &'g str> {
        let parameters = self.parameters.as_ref();
        self.folded_from(name)
            .filter(move |source| parameters.is_some_and(|all| all.contains(source)))
    }
}

pub fn note<'g>(notes: &'g [proto::Entry], key: &str) -> Option<&'g str> {
    notes.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

/// The entries of a signature, each with its name in calls. One reads
/// `p_bias: PARAMETER target='bias'`, or from older releases
/// `InputSpec(kind=<InputKind.PARAMETER: 2>, arg=TensorArgument(name='p_bias'), target='bias', ..)`.
fn states(signature: &str) -> impl Iterator<Item = (&str, State<'_>)> {
    signature.lines().flat_map(|line| line.split("InputSpec(")).filter_map(|entry| {
        let (head, target) = entry.split_once("target=")?;
        let name = quoted(head).next().or(head.split(':').next())?.trim();
        let state =
            State { target: quoted(target).next()?, is_parameter: head.contains("PARAMETER") };
        Some((name, state))
    })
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
