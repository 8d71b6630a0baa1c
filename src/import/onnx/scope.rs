//! Tracing a model's steps, one at a time.

use super::constants::Constants;
use super::need::Stop;
use super::network::Network;
use super::node::{Node, Outcome};
use super::ops;
use super::sequences::Item;
use super::statistics::{Stage, Statistics};
use crate::trace::require;
use crate::{Tracer, Value};
use gradloom_ir::{Context, Origin};
use std::cell::RefCell;
use std::collections::HashMap;

/// The values that have names so far.
pub struct Scope<'a, 't> {
    pub t: &'t Tracer,
    pub network: &'a Network,
    pub constants: &'a RefCell<Constants<'a>>,
    /// Whether the steps are those of a loop's body or of a `cond`, in which a run cannot stop.
    pub is_in_body: bool,
    pub values: HashMap<&'a str, Value<'t>>,
    /// The sequences and the empty optionals.
    pub collections: HashMap<&'a str, Item<'t>>,
    /// How many steps it has traced for the loops that use those.
    pub unrolled: usize,
    pub statistics: RefCell<Statistics<'a, 't>>,
    /// The results of the searches that a run has made, by the position of their step.
    pub found: HashMap<usize, Vec<Value<'t>>>,
}

impl<'a, 't> Scope<'a, 't> {
    pub fn new(
        t: &'t Tracer,
        network: &'a Network,
        constants: &'a RefCell<Constants<'a>>,
    ) -> Scope<'a, 't> {
        let (values, collections, unrolled, statistics, found) = Default::default();
        Scope {
            t,
            network,
            constants,
            is_in_body: false,
            values,
            collections,
            unrolled,
            statistics,
            found,
        }
    }

    /// Traces the step at `position`, and gives the position of the next. After a mistake, which
    /// the trace keeps, that is the end.
    pub fn import(&mut self, position: usize) -> Result<usize, Stop> {
        if self.involves_sequences(position) {
            return self.import_with_sequences(position);
        }
        let steps = &self.network.steps;
        let step = &steps[position];
        let traced = match &*step.node.op_type {
            "Loop" | "Scan" => self.trace_loop(position)?,
            "If" if self.is_in_body => self.trace_cond(position)?,
            op => match self.with_node(position, |node| self.trace(position, node)) {
                Err(_) if op == "If" && self.can_be_cond(position) => self.trace_cond(position)?,
                traced => traced?,
            },
        };
        let Some((results, next)) = traced else { return Ok(steps.len()) };
        let named = step.outputs().iter().map(String::as_str).zip(results);
        self.values.extend(named.filter(|(name, _)| !name.is_empty()));
        Ok(next)
    }

    /// Fails the trace, with the step at `position` to blame.
    pub fn refuse(&self, position: usize, cause: String) {
        self.attempt(position, || Err::<(), _>(cause));
    }

    /// Makes the model's outputs those of the trace.
    pub fn send_outputs(&self) {
        for name in &self.network.outputs {
            let send = || self.get(name).map(|value| self.t.output(name, value));
            Scope::at(self.t, &format!("output {name:?}"), || self.t.attempt("output", &[], send));
        }
    }

    /// What `build` makes of the node at `position`, unless it needs data. After a mistake, which
    /// the trace keeps, that is `None`.
    pub fn with_node<T>(
        &self,
        position: usize,
        build: impl FnOnce(&Node<'a, 't>) -> Outcome<T>,
    ) -> Result<Option<T>, Stop> {
        let built = self.attempt(position, || {
            let built = build(&self.node(position)?);
            match self.constants.borrow_mut().stop.take() {
                Some(stop) => Ok(Err(stop)),
                None => built.map(Ok),
            }
        });
        built.transpose()
    }

    fn node(&self, position: usize) -> Outcome<Node<'a, 't>> {
        let proto = &self.network.steps[position].node;
        let is_taken_apart =
            |name: &str| self.collections.contains_key(name) && self.involves_sequences(position);
        let is_tensor = |name: &str| !name.is_empty() && !is_taken_apart(name);
        let input = |name: &String| is_tensor(name).then(|| self.get(name)).transpose();
        Ok(Node {
            t: self.t,
            opset: self.network.opset,
            proto,
            inputs: proto.input.iter().map(input).collect::<Outcome<_>>()?,
            found: self.found.get(&position).cloned(),
            constants: self.constants,
            network: self.network,
            position,
            is_in_body: self.is_in_body,
        })
    }

    /// A step's results, and the position of the next.
    fn trace(&self, position: usize, node: &Node<'a, 't>) -> Outcome<(Vec<Value<'t>>, usize)> {
        let step = &self.network.steps[position];
        let proto = &step.node;
        let results = self.apply(node)?;
        let unmet = (results.len()..proto.output.len()).find(|&output| node.wants(output));
        require!(unmet.is_none(), "it has {} outputs, not {}", results.len(), proto.output.len());
        let fold = |value| node.folded(value).map_or(value, |array| self.t.array(array));
        let next = match step.otherwise {
            Some(otherwise) if !node.condition()? => otherwise,
            _ => step.next,
        };
        Ok((results.into_iter().map(fold).collect(), next))
    }

    /// The node's operator, in f32 if it is part of a norm in a half type.
    fn apply(&self, node: &Node<'a, 't>) -> Outcome<Vec<Value<'t>>> {
        // This also refuses a node that is wrong as it stands.
        let results = ops::apply(node)?;
        let mut statistics = self.statistics.borrow_mut();
        let (Some(stage), [name]) = (statistics.stage(node), &node.proto.output[..]) else {
            return Ok(results);
        };
        let inputs = statistics.widened_inputs(node);
        let wide = match inputs[0] {
            Some(same) if node.proto.op_type == "Cast" => same,
            _ => ops::apply(&Node { inputs, found: None, ..*node })?[0],
        };
        statistics.insert(name, stage, wide);
        // A square that is not summed stays as the model has it.
        Ok(if stage == Stage::Squares { results } else { vec![wide.cast(results[0].dtype())] })
    }

    fn get(&self, name: &str) -> Outcome<Value<'t>> {
        let is_tensor = !self.collections.contains_key(name);
        require!(is_tensor, "{name:?} is a sequence or an empty optional, where a tensor must be");
        self.values.get(name).copied().ok_or_else(|| format!("nothing gives {name:?}"))
    }

    /// Runs `build` as the step at `position`, whose operator, operands and label a mistake gets.
    fn attempt<T>(&self, position: usize, build: impl FnOnce() -> Outcome<T>) -> Option<T> {
        let step = &self.network.steps[position];
        let operands: Vec<Value<'t>> =
            step.node.input.iter().filter_map(|name| self.values.get(&**name).copied()).collect();
        Scope::at(self.t, &step.label, || self.t.attempt(&step.node.op_type, &operands, build))
    }

    /// Runs `body` with `label` as the origin of what it traces.
    pub fn at<T>(t: &Tracer, label: &str, body: impl FnOnce() -> T) -> T {
        t.builder.within(Context { numerics: None, origin: Origin::Label(label.into()) }, body)
    }
}
