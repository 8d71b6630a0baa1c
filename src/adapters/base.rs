//! What a model offers an adapter: its layers, as a graph shows them, and its parameters.

use crate::trace::{summed_axis, takes_rows, viewed};
use crate::{Graph, Parameter};
use gradloom_ir::{Composite, Id, Node, Op};
use indexmap::IndexMap;
use std::collections::HashSet;

/// How a layer reads its matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Linear,
    /// A linear layer whose parameter is the words of a quantised matrix.
    Quantised,
    /// An embedding, whose inputs are its ids.
    Table,
}

#[derive(Clone)]
pub(crate) struct Layer {
    /// That of its module in PyTorch.
    pub name: String,
    pub weight: Parameter,
    pub kind: Kind,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether the weight is `[inputs, outputs]` floats.
    pub is_transposed: bool,
    /// Whether a table and a linear layer share the weight.
    pub is_tied: bool,
    /// Whether it is adapted if no targets are named.
    pub is_usual: bool,
}

/// A parameter under one of its names in PyTorch.
#[derive(Clone)]
pub(crate) struct Slot {
    pub name: String,
    pub parameter: Parameter,
    /// If a table and a linear layer share the parameter, which of them has this name for it.
    pub tied: Option<Kind>,
}

pub(crate) struct Base {
    pub layers: Vec<Layer>,
    pub slots: Vec<Slot>,
    /// How the names of the network begin, without those of any head.
    pub prefix: String,
    /// What other classes over the same network have in that place.
    pub other_prefixes: Vec<String>,
    /// The checkpoint's tensors that the model does not read, such as a pooler's or a vision
    /// tower's.
    pub unused: Vec<String>,
    /// PEFT's `task_type`, if it has one that asks nothing more of an adapter.
    pub task: Option<&'static str>,
}

impl Base {
    pub fn of(graph: &Graph) -> Base {
        let mut layers = IndexMap::new();
        for layer in graph.ir.nodes.iter().filter_map(|node| Layer::at(graph, node)) {
            layers.entry((layer.weight.address(), layer.kind)).or_insert(layer);
        }
        let uses = HashSet::<_>::from_iter(layers.keys().copied());
        for (&(address, _), layer) in &mut layers {
            layer.is_tied =
                [Kind::Table, Kind::Linear].iter().all(|&own| uses.contains(&(address, own)));
        }
        let slot =
            |own: &Parameter| Slot { name: own.name().into(), parameter: own.clone(), tied: None };
        Base {
            layers: layers.into_values().collect(),
            slots: graph.parameters().map(slot).collect(),
            prefix: String::new(),
            other_prefixes: Vec::new(),
            unused: Vec::new(),
            task: None,
        }
    }

    /// Whether the checkpoint has a layer called `module` that the model does not run.
    pub(super) fn leaves_out(&self, module: &str) -> bool {
        let mut layers = self.unused.iter().filter_map(|name| name.strip_suffix(".weight"));
        layers.any(|layer| ends_in(layer, module) || ends_in(module, layer))
    }

    /// Whether `own` is what a file means by `name`.
    pub(super) fn is_called(&self, own: &str, name: &str) -> bool {
        let prefix = own.strip_prefix(&self.prefix).and_then(|inner| name.strip_suffix(inner));
        own == name || prefix.is_some_and(|prefix| self.other_prefixes.iter().any(|p| p == prefix))
    }
}

impl Layer {
    /// The layer that `node` computes, if it is one.
    fn at(graph: &Graph, node: &Node) -> Option<Layer> {
        // A parameter, and whether the operand has its axes swapped.
        let source = |operand: Id| {
            let (id, views) = viewed(&graph.ir, operand);
            let Op::Parameter(name, _) = &graph.ir[id].op else { return None };
            let swaps = |view: &&Op| matches!(view, Op::Transpose(order) if order[..] == [1, 0]);
            Some((&graph.parameters[name], views.iter().filter(swaps).count() % 2))
        };
        let floats = |operand: Id, kind: Kind, inputs_axis: usize| {
            let (weight, swaps) = source(operand).filter(|(own, _)| own.dtype().is_float())?;
            let axis = inputs_axis ^ swaps;
            Some(Layer {
                name: weight.name().strip_suffix(".weight").unwrap_or(weight.name()).into(),
                weight: weight.clone(),
                kind,
                inputs: weight.shape()[axis],
                outputs: weight.shape()[1 - axis],
                is_transposed: axis == 0,
                is_tied: false,
                is_usual: kind == Kind::Linear,
            })
        };
        let operand = |position: usize| &graph.ir[node.args[position]].ty;
        match &node.op {
            Op::Dot(dot) => [1, 0]
                .into_iter()
                .find_map(|side| floats(node.args[side], Kind::Linear, summed_axis(dot, side)?)),
            &Op::Gather(axis) if takes_rows(axis, &operand(1).shape) => {
                floats(node.args[0], Kind::Table, 0)
            }
            Op::Composite(Composite::Quantised(own)) if !own.transposed => {
                let Op::Parameter(name, _) = &graph.ir[node.args[1]].op else { return None };
                let words = &graph.parameters[name];
                Some(Layer {
                    name: words.name().rsplit_once('.').map_or(words.name(), |own| own.0).into(),
                    weight: words.clone(),
                    kind: Kind::Quantised,
                    inputs: *operand(0).shape.last()?,
                    outputs: *node.ty.shape.last()?,
                    is_transposed: false,
                    is_tied: false,
                    is_usual: true,
                })
            }
            _ => None,
        }
    }

    /// How the names of its two factors end in PEFT.
    pub(super) fn endings(&self) -> [&'static str; 2] {
        if self.kind == Kind::Table { OF_TABLE } else { OF_LINEAR }
    }
}

pub(super) const OF_LINEAR: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
pub(super) const OF_TABLE: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];

/// Whether a dotted name is `tail`, or ends in its parts.
pub(super) fn ends_in(name: &str, tail: &str) -> bool {
    name.strip_suffix(tail).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a parameter of this name lies within a module whose name [ends in](ends_in) `module`.
pub(super) fn is_within(name: &str, module: &str) -> bool {
    format!(".{name}").contains(&format!(".{module}."))
}
