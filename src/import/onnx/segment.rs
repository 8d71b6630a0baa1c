//! The part of a model between two places where a run must read data, and the state that it passes
//! on.

use super::constants::Constants;
use super::need::Need;
use super::network::Network;
use super::scope::Scope;
use super::sequences::Item;
use super::statistics::Stage;
use crate::DType::Bool;
use crate::{Error, Graph, Result, Tensor, Tracer, Value};
use gradloom_ir::{Array, Type};
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// Something that later steps may use.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    /// A value of the model, by name.
    Value(Arc<str>),
    /// Its f32 form, if it is part of a norm in a half type.
    Wide(Arc<str>, Stage),
    /// A sequence, or else an empty optional. What the slot holds means nothing.
    Collection { name: Arc<str>, is_sequence: bool },
    /// A tensor of a sequence. These come after it, in their order.
    Element(Arc<str>, usize),
    /// One result of the search that the step at `position` needs.
    Found { position: usize, result: usize },
}

/// What is in a slot.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Content<T> {
    /// An input of the next segment's graph.
    Data(T),
    /// A constant of that graph, on which shapes may depend.
    Known(Array),
}

/// How far a run has come.
pub struct State {
    /// The position of the next step.
    pub position: usize,
    pub slots: BTreeMap<Slot, Content<Tensor>>,
}

/// All that a trace sees of a state's slots.
pub type Signature = Vec<(Slot, Content<Type>)>;

impl State {
    pub fn signature(&self) -> Signature {
        let seen = |content: &Content<Tensor>| match content {
            Content::Data(tensor) => Content::Data(tensor.ty().clone()),
            Content::Known(array) => Content::Known(array.clone()),
        };
        self.slots.iter().map(|(slot, content)| (slot.clone(), seen(content))).collect()
    }

    /// The inputs of the next segment's graph, in order.
    pub fn data(&self) -> impl Iterator<Item = &Tensor> {
        self.slots.values().filter_map(|content| match content {
            Content::Data(tensor) => Some(tensor),
            Content::Known(_) => None,
        })
    }
}

/// For each value, the position of the last step that reads it. The end reads the outputs.
pub struct LastUses(HashMap<String, usize>);

impl LastUses {
    pub fn of(network: &Network) -> LastUses {
        let readers = network.steps.iter().map(|step| &step.node.input).chain([&network.outputs]);
        let mut last = HashMap::new();
        for (position, names) in readers.enumerate() {
            last.extend(names.iter().map(|name| (name.clone(), position)));
        }
        LastUses(last)
    }

    /// Whether a step from `start` on may use `slot`.
    pub fn is_live(&self, slot: &Slot, start: usize) -> bool {
        match slot {
            Slot::Value(name)
            | Slot::Wide(name, _)
            | Slot::Collection { name, .. }
            | Slot::Element(name, _) => self.0.get(&**name).is_some_and(|&last| last >= start),
            Slot::Found { position, .. } => *position >= start,
        }
    }
}

/// The steps from a state up to the first that needs data.
pub struct Segment {
    /// Its outputs are the data among `results` in order, or in the last segment the model's. There
    /// is none if nothing has to run before the need is met.
    pub graph: Option<Graph>,
    /// What it adds to the state.
    pub results: Vec<(Slot, Content<()>)>,
    /// The position of the next segment's first step.
    pub end: usize,
    /// What the next segment needs. The last has none.
    pub need: Option<Need>,
}

impl Segment {
    pub fn trace(network: &Network, last_uses: &LastUses, state: &State) -> Result<Segment> {
        let t = Tracer::new();
        let nothing_to_hold = IndexMap::new();
        let constants = RefCell::new(Constants::new(&nothing_to_hold));
        let mut scope = Scope::new(&t, network, &constants);
        for name in network.initializers.keys() {
            scope.values.insert(name, network.initializer(&t, name)?);
        }
        restore(&t, &mut scope, state);

        let mut end = state.position;
        let mut computed = IndexSet::new();
        let mut need = None;
        while let Some(step) = network.steps.get(end) {
            match scope.import(end) {
                Ok(next) => end = next,
                Err(stop) => {
                    need = Some(stop.need);
                    break;
                }
            }
            computed.extend(step.outputs());
        }

        let mut results = Vec::new();
        match &need {
            None => scope.send_outputs(),
            // The run has this value already. It reads it and starts again, so nothing is cut.
            Some(Need::Elements(name)) if !computed.contains(name) => {
                return Ok(Segment { graph: None, results, end: state.position, need });
            }
            Some(_) => {
                let slots = computed.into_iter().flat_map(|name| slots_of(&scope, name));
                for (slot, value) in slots.filter(|(slot, _)| last_uses.is_live(slot, end)) {
                    let known = constants.borrow_mut().folded(value);
                    if known.is_none() {
                        t.output(&results.len().to_string(), value);
                    }
                    results.push((slot, known.map_or(Content::Data(()), Content::Known)));
                }
            }
        }
        let graph = t.finish().map_err(|cause| Error::file(&network.path, cause))?;
        let asserts = graph.ir.nodes.iter().any(|node| node.op.has_effect());
        let has_work = asserts || !graph.ir.outputs.is_empty();
        Ok(Segment { graph: (has_work || need.is_none()).then_some(graph), results, end, need })
    }
}

/// Gives `scope` a leaf for each slot of `state`.
fn restore<'a, 't>(t: &'t Tracer, scope: &mut Scope<'a, 't>, state: &'a State) {
    for (number, (slot, content)) in state.slots.iter().enumerate() {
        let value = match content {
            Content::Data(tensor) => t.input(&number.to_string(), tensor.dtype(), tensor.shape()),
            Content::Known(array) => t.array(array.clone()),
        };
        match slot {
            Slot::Value(name) => drop(scope.values.insert(name, value)),
            Slot::Wide(name, stage) => scope.statistics.get_mut().insert(name, *stage, value),
            Slot::Collection { name, is_sequence } => {
                let empty = if *is_sequence { Item::Sequence(Vec::new()) } else { Item::Nothing };
                scope.collections.insert(name, empty);
            }
            Slot::Element(name, _) => {
                if let Some(Item::Sequence(tensors)) = scope.collections.get_mut(&**name) {
                    tensors.push(value);
                }
            }
            Slot::Found { position, .. } => scope.found.entry(*position).or_default().push(value),
        }
    }
}

/// Each form in which `scope` has the value called `name`.
fn slots_of<'t>(scope: &Scope<'_, 't>, name: &str) -> Vec<(Slot, Value<'t>)> {
    if let Some(item) = scope.collections.get(name) {
        let tensors = if let Item::Sequence(tensors) = item { Some(tensors) } else { None };
        let head = Slot::Collection { name: name.into(), is_sequence: tensors.is_some() };
        let elements = tensors.into_iter().flatten().enumerate();
        let elements = elements.map(|(at, &value)| (Slot::Element(name.into(), at), value));
        return elements.chain([(head, scope.t.full(Bool, [], true))]).collect();
    }
    let own = scope.values.get(name).map(|&value| (Slot::Value(name.into()), value));
    let wide = scope.statistics.borrow().get(name);
    own.into_iter()
        .chain(wide.map(|(stage, wide)| (Slot::Wide(name.into(), stage), wide)))
        .collect()
}
