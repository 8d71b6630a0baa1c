//! Tracing a model's nodes in order.

use super::constants::Constants;
use super::node::{Node, Outcome};
use super::statistics::{Stage, Statistics};
use super::{Onnx, ops, proto};
use crate::trace::require;
use crate::{Error, Graph, Result, Tensor, Tracer, Value};
use gradloom_ir::{Context, Origin};
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

/// The model's graph for `inputs`, which fit its declarations.
pub fn graph<'a>(model: &'a Onnx, inputs: &IndexMap<&'a str, Tensor>) -> Result<Graph> {
    let mut leaves = inputs.clone();
    for (name, initializer) in &model.initializers {
        leaves.entry(name).or_insert(initializer.get()?);
    }
    // A leaf that a shape turns out to depend on must be a constant everywhere, so the trace starts
    // again.
    let mut fixed = IndexSet::<Arc<str>>::new();
    loop {
        let t = Tracer::new();
        let leaf = |(&name, tensor): (&&'a str, &Tensor)| {
            let value = match model.initializers.get(name).filter(|_| !inputs.contains_key(name)) {
                None if !fixed.contains(name) => t.input(name, tensor.dtype(), tensor.shape()),
                Some(weight) if !fixed.contains(name) && model.parameters.contains(name) => {
                    t.parameter(weight)
                }
                _ => t.constant(tensor),
            };
            (name, value)
        };
        let constants = RefCell::new(Constants::new(&leaves));
        let values = leaves.iter().map(leaf).collect();
        let mut scope =
            Scope { t: &t, model, constants: &constants, values, statistics: RefCell::default() };
        model.nodes.iter().enumerate().for_each(|(position, node)| scope.import(position, node));
        for name in &model.outputs {
            let send = || scope.get(name).map(|value| t.output(name, value));
            scope.at(format!("output {name:?}"), || t.attempt("output", &[], send));
        }
        let needed = constants.borrow().needed.clone();
        if needed.is_empty() {
            return t.finish().map_err(|cause| Error::file(&model.path, cause));
        }
        fixed.extend(needed);
    }
}

/// The values that have names so far.
struct Scope<'a, 't> {
    t: &'t Tracer,
    model: &'a Onnx,
    constants: &'a RefCell<Constants<'a>>,
    values: HashMap<&'a str, Value<'t>>,
    statistics: RefCell<Statistics<'a, 't>>,
}

impl<'a, 't> Scope<'a, 't> {
    fn import(&mut self, position: usize, proto: &'a proto::Node) {
        let operands: Vec<Value<'t>> =
            proto.input.iter().filter_map(|name| self.values.get(&**name).copied()).collect();
        let results = self.at(proto.label(position), || {
            self.t.attempt(&proto.op_type, &operands, || self.results(proto))
        });
        let named = proto.output.iter().map(String::as_str).zip(results.unwrap_or_default());
        self.values.extend(named.filter(|(name, _)| !name.is_empty()));
    }

    fn results(&self, proto: &'a proto::Node) -> Outcome<Vec<Value<'t>>> {
        let input = |name: &String| (!name.is_empty()).then(|| self.get(name)).transpose();
        let inputs = proto.input.iter().map(input).collect::<Outcome<_>>()?;
        let t = self.t;
        let model = self.model;
        let constants = self.constants;
        let node = Node { t, opset: model.opset, proto, inputs, constants, model: &model.path };
        let results = self.apply(&node)?;
        let unmet = (results.len()..proto.output.len()).find(|&output| node.wants(output));
        require!(unmet.is_none(), "it has {} outputs, not {}", results.len(), proto.output.len());
        Ok(results
            .into_iter()
            .map(|value| node.folded(value).map_or(value, |array| t.array(array)))
            .collect())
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
            _ => ops::apply(&Node { inputs, ..*node })?[0],
        };
        statistics.insert(name, stage, wide);
        // A square that is not summed stays as the model has it.
        Ok(if stage == Stage::Squares { results } else { vec![wide.cast(results[0].dtype())] })
    }

    fn get(&self, name: &str) -> Outcome<Value<'t>> {
        self.values.get(name).copied().ok_or_else(|| format!("nothing gives {name:?}"))
    }

    fn at<T>(&self, label: String, body: impl FnOnce() -> T) -> T {
        self.t.builder.within(Context { numerics: None, origin: Origin::Label(label.into()) }, body)
    }
}
