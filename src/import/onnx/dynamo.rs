//! Recovering a module's parameters from a file of PyTorch's dynamo exporter.
//!
//! Its optimiser takes parameters for constants. It merges equal ones, drops biases of zeros, and
//! then merges the nodes that have become equal. But each node still notes the [`Call`] that it came
//! from, which names the parameters that it read. Tied weights have one name there, and merged ones
//! have several.

use super::fx::{Argument, Call, maker};
use super::provenance::{Provenance, State, constant};
use super::steps::Step;
use super::untie::{FIRST_STATISTIC, Repairs, Untied};
use super::{proto, tensors};
use gradloom_ir::Type;
use indexmap::IndexMap;
use std::collections::{HashMap, HashSet};

/// The exporter merges no initializer of more elements than this.
const MOST_MERGED: i64 = 1024;
/// The position of the bias among the inputs of a `Gemm` or a convolution.
const BIAS: usize = 2;
/// The functions whose results hold one number, and depend on no parameter.
const FILLS: [&str; 4] = ["scalar_tensor_default", "zeros", "ones", "full"];

/// A step, and the position of one of its inputs.
type Place = (usize, usize);

/// What an input of a node was in the module.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Source<'g> {
    /// A parameter or a buffer, and whether the exporter has changed its layout.
    State(State<'g>, bool),
    /// A number in the module's code, or in the exporter's.
    Constant,
    /// What the exporter computed from the values of these names, which may hold any parameter.
    Folded(Vec<&'g str>),
    /// The node has no note. The place sets it apart from every other source.
    Unknown(Place),
}

/// What is to change in a model.
#[derive(Default)]
struct Edits {
    /// The notes on each new initializer.
    notes: Vec<proto::ValueInfo>,
    /// The inputs that are to read another initializer, and its name.
    inputs: Vec<(Place, String)>,
}

/// Has each of `steps` read its own parameters, and lists in `repairs` the initializers that this
/// takes.
pub fn recover(graph: &mut proto::Graph, steps: &mut [Step], repairs: &mut Repairs) {
    let Edits { notes, inputs } = edits(graph, steps, repairs);
    graph.value_info.extend(notes);
    for ((at, input), name) in inputs {
        let names = &mut steps[at].node.input;
        names.resize(names.len().max(input + 1), String::new());
        names[input] = name;
    }
}

fn edits(graph: &proto::Graph, steps: &[Step], repairs: &mut Repairs) -> Edits {
    let provenance = Provenance::of(graph, steps);
    if !provenance.has_signature() {
        return Edits::default();
    }
    let mut recovery = Recovery::new(graph, steps, provenance, repairs);
    let mut readers: IndexMap<&str, Vec<Place>> = IndexMap::new();
    for (at, step) in steps.iter().enumerate() {
        for (input, name) in step.node.input.iter().enumerate() {
            readers.entry(name).or_default().push((at, input));
        }
    }
    for (name, places) in &readers {
        if let Some(&tensor) = recovery.stored.get(name) {
            recovery.part(tensor, places);
        }
    }
    for at in 0..steps.len() {
        recovery.restore_bias(at);
        recovery.doubt_merged_calls(at, &readers);
    }
    recovery.edits
}

struct Recovery<'g, 'r> {
    steps: &'g [Step],
    provenance: Provenance<'g>,
    /// The float initializers that no run can replace.
    stored: HashMap<&'g str, &'g proto::Tensor>,
    /// The calls that still have nodes, and the model's inputs.
    computed: HashSet<&'g str>,
    /// The names of all values.
    taken: HashSet<String>,
    /// The new initializer for each of the module's tensors that has got one, by its target.
    recovered: HashMap<&'g str, String>,
    edits: Edits,
    repairs: &'r mut Repairs,
}

impl<'g, 'r> Recovery<'g, 'r> {
    fn new(
        graph: &'g proto::Graph,
        steps: &'g [Step],
        provenance: Provenance<'g>,
        repairs: &'r mut Repairs,
    ) -> Self {
        let inputs = HashSet::<&str>::from_iter(graph.input.iter().map(|input| &*input.name));
        let is_float = |tensor: &proto::Tensor| {
            tensors::dtype(tensor.data_type.into()).is_ok_and(|dtype| dtype.is_float())
        };
        let initializers = graph.initializer.iter().map(|tensor| (&*tensor.name, tensor));
        let results = steps.iter().flat_map(|step| {
            step.node.output.iter().chain(&step.arguments).chain(&step.results).map(String::as_str)
        });
        let names = initializers.clone().map(|(name, _)| name).chain(results);
        let calls = steps.iter().filter_map(|step| Call::of(&step.node));
        Recovery {
            steps,
            provenance,
            taken: names.chain(inputs.iter().copied()).map(String::from).collect(),
            stored: (initializers.filter(|(name, own)| is_float(own) && !inputs.contains(name)))
                .collect(),
            computed: calls.map(|call| call.name).chain(inputs).collect(),
            recovered: HashMap::new(),
            edits: Edits::default(),
            repairs,
        }
    }

    /// Gives a copy of `tensor` to those of its readers that had another source than its own.
    fn part(&mut self, tensor: &'g proto::Tensor, places: &[Place]) {
        let name = &*tensor.name;
        let mut groups: IndexMap<Source<'g>, Vec<Place>> = IndexMap::new();
        for &(at, input) in places {
            let source = self.source((at, input));
            // `untie` parts these without notes.
            let is_statistic =
                self.steps[at].node.op_type == "BatchNormalization" && input >= FIRST_STATISTIC;
            if !(is_statistic && matches!(source, Source::Unknown(_))) {
                groups.entry(source).or_default().push((at, input));
            }
        }
        let is_learnt = self.provenance.is_noted_as_learnt(name);
        // The lowest is most surely the source that the initializer is named after.
        let rank = |source: &&Source<'g>| match source {
            Source::State(state, false) if state.target == name => 0,
            Source::State(state, _)
                if self.provenance.folded_from(name).any(|own| own == state.target) =>
            {
                0
            }
            Source::Folded(_) | Source::Unknown(_) => 1,
            Source::Constant if is_learnt == Some(false) => 1,
            Source::State(..) => 2,
            Source::Constant => 3,
        };
        let Some(own) = groups.keys().min_by_key(rank).cloned() else { return };
        for (source, places) in groups.into_iter().filter(|(source, _)| *source != own) {
            let info = match source {
                Source::State(state, true) => state.folded(self.unused(state.target, "#folded")),
                Source::State(state, false) => self.notes_on(state),
                Source::Constant if is_learnt == Some(false) => continue,
                Source::Constant => constant(self.unused(name, "#constant")),
                Source::Folded(_) | Source::Unknown(_) => {
                    self.doubt(tensor, "the file does not show that all its readers shared it");
                    continue;
                }
            };
            self.repairs.untied.push(Untied { name: info.name.clone(), stored_as: name.into() });
            self.edits.inputs.extend(places.into_iter().map(|place| (place, info.name.clone())));
            self.edits.notes.push(info);
        }
    }

    fn source(&self, (at, input): Place) -> Source<'g> {
        let node = &self.steps[at].node;
        let Some(call) = Call::of(node) else { return Source::Unknown((at, input)) };
        let name = &*node.input[input];
        let of_state = |state| {
            let is_transposed = (call.function, &*node.op_type, input) == ("linear", "MatMul", 1);
            Source::State(state, is_transposed || !self.provenance.is_whole(name))
        };
        match call.argument(&node.op_type, input) {
            Some(Argument::Literal) => Source::Constant,
            Some(Argument::Value(value)) if FILLS.contains(&maker(value)) => Source::Constant,
            Some(Argument::Value(value)) => {
                self.provenance.state(value).map_or(Source::Folded(vec![value]), of_state)
            }
            None => {
                let fixed = Vec::from_iter(call.values().filter(|v| !self.computed.contains(v)));
                let stored =
                    node.input.iter().filter(|name| self.stored.contains_key(name.as_str()));
                let is_only_weight =
                    stored.count() == 1 && self.provenance.is_noted_as_learnt(name) == Some(true);
                match (&fixed[..], fixed.first().and_then(|value| self.provenance.state(value))) {
                    ([], _) => Source::Constant,
                    ([_], Some(state)) if is_only_weight => of_state(state),
                    _ => Source::Folded(fixed),
                }
            }
        }
    }

    /// Gives a layer its bias back, if that was a parameter which the exporter dropped for being
    /// zero.
    fn restore_bias(&mut self, at: usize) -> Option<()> {
        let node = &self.steps[at].node;
        let [_, weight] = &node.input[..] else { return None };
        let integer = |name: &str| Some(node.attribute.iter().find(|own| own.name == name)?.i);
        // A weight with elements is at least as large as its bias.
        let weight = *self.stored.get(&**weight).filter(|weight| !weight.dims.contains(&0))?;
        let length = match (&*node.op_type, &weight.dims[..]) {
            ("Gemm", &[rows, _]) if integer("transB") == Some(1) => rows,
            ("Gemm", &[_, columns]) => columns,
            ("Conv", &[outputs, ..]) => outputs,
            ("ConvTranspose", &[inputs, outputs, ..]) => {
                outputs.checked_mul(integer("group").unwrap_or(1).min(inputs))?
            }
            _ => return None,
        };
        let Argument::Value(value) = Call::of(node)?.argument(&node.op_type, BIAS)? else {
            return None;
        };
        let state = self.provenance.state(value).filter(|state| state.is_parameter)?;
        let stored = self.stored.contains_key(state.target).then(|| state.target.to_string());
        let name = match stored.or_else(|| self.recovered.get(state.target).cloned()) {
            Some(name) => name,
            None => {
                let dtype = tensors::dtype(weight.data_type.into()).ok()?;
                let ty = Type::new(dtype, &[usize::try_from(length).ok()?]);
                let info = self.notes_on(state);
                let name = info.name.clone();
                self.edits.notes.push(info);
                self.repairs.zeros.push((name.clone(), ty));
                name
            }
        };
        self.edits.inputs.push(((at, BIAS), name));
        Some(())
    }

    /// Doubts the weights of a step that also stands for another call of its function. The other
    /// call has no node left, so nothing names its parameters.
    fn doubt_merged_calls(&mut self, at: usize, readers: &IndexMap<&str, Vec<Place>>) {
        let node = &self.steps[at].node;
        let Some(call) = Call::of(node) else { return };
        let is_twin = |value: &str| {
            maker(value) == maker(call.name)
                && !self.computed.contains(value)
                && !self.stored.contains_key(value)
        };
        let wants_twin = |&(reader, _): &Place| {
            Call::of(&self.steps[reader].node).is_some_and(|other| {
                // The later nodes of a call may remain, as a product's bias does if it differs.
                let is_its_rest = other.name != call.name
                    && other.function == call.function
                    && other.values().next() == call.values().next()
                    && other.values().all(|value| value != call.name);
                is_its_rest || other.values().any(is_twin)
            })
        };
        if node.output.iter().filter_map(|name| readers.get(&**name)).flatten().any(wants_twin) {
            for name in &node.input {
                if let Some(&tensor) = self.stored.get(&**name) {
                    self.doubt(tensor, "two layers on one input have become one");
                }
            }
        }
    }

    fn doubt(&mut self, tensor: &proto::Tensor, evidence: &str) {
        if tensor.dims.iter().fold(1, |count: i64, &n| count.saturating_mul(n)) <= MOST_MERGED {
            let cause = format!(
                "may stand for several parameters that the exporter merged for being equal: \
                 {evidence}"
            );
            self.repairs.doubts.insert(tensor.name.clone(), cause);
        }
    }

    /// Names a new initializer for `state`.
    fn notes_on(&mut self, state: State<'g>) -> proto::ValueInfo {
        let name = self.unused(state.target, "");
        self.recovered.insert(state.target, name.clone());
        state.whole(name)
    }

    /// Takes a name that no value has.
    fn unused(&mut self, stem: &str, suffix: &str) -> String {
        let mut name = format!("{stem}{suffix}");
        while !self.taken.insert(name.clone()) {
            name = format!("{name}#{}", self.taken.len());
        }
        name
    }
}
