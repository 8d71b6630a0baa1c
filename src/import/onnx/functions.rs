//! Replacing each call of a model's own functions with that function's nodes.

use super::node::Outcome;
use super::{ops, proto};
use crate::trace::require;
use prost::Message;
use std::collections::HashMap;
use std::mem::take;

/// How deep calls, branches and loops may lie within each other. Later passes recurse as deep.
const DEEPEST: usize = 64;
/// The most nodes that all calls may expand to. No graph can have more.
const MOST_NODES: usize = 1 << 20;
/// The most bytes of those nodes, as each copy has its own constants.
const MOST_BYTES: usize = 1 << 28;

/// Expands every call in `graph`, its branches and its loops. A supported operator is no call, even if
/// the model also defines it.
pub fn inline(graph: &mut proto::Graph, functions: &[proto::Function]) -> Outcome<()> {
    let functions =
        functions.iter().map(|own| ([&*own.domain, &*own.name, &*own.overload], own)).collect();
    let mut expansion = Expansion { functions, calls: 0, nodes: 0, bytes: 0 };
    graph.node = expansion.of(take(&mut graph.node), 0)?;
    Ok(())
}

struct Expansion<'f> {
    /// By their domain, name and overload.
    functions: HashMap<[&'f str; 3], &'f proto::Function>,
    calls: usize,
    nodes: usize,
    bytes: usize,
}

impl<'f> Expansion<'f> {
    fn of(&mut self, nodes: Vec<proto::Node>, depth: usize) -> Outcome<Vec<proto::Node>> {
        require!(
            depth <= DEEPEST,
            "its functions call themselves, or nest deeper than the limit of {DEEPEST}"
        );
        let mut expanded = Vec::new();
        for mut node in nodes {
            if let Some(function) = self.callee(&node) {
                let body = self.body(function, &node)?;
                expanded.extend(self.of(body, depth + 1)?);
                continue;
            }
            for inner in node.attribute.iter_mut().filter_map(|own| own.g.as_deref_mut()) {
                inner.node = self.of(take(&mut inner.node), depth + 1)?;
            }
            expanded.push(node);
        }
        Ok(expanded)
    }

    fn callee(&self, node: &proto::Node) -> Option<&'f proto::Function> {
        let functions: &HashMap<[&str; 3], &'f proto::Function> = &self.functions;
        let key = [&*node.domain, &*node.op_type, &*node.overload];
        functions.get(&key).copied().filter(|_| !ops::is_supported(node))
    }

    /// The nodes that stand for `call`.
    fn body(
        &mut self,
        function: &proto::Function,
        call: &proto::Node,
    ) -> Outcome<Vec<proto::Node>> {
        require!(
            call.input.len() <= function.input.len() && call.output.len() <= function.output.len(),
            "a call of {} has more inputs or outputs than that function",
            function.name
        );
        self.calls += 1;
        let number = self.calls;
        let actuals = call.input.iter().map(String::as_str).chain(std::iter::repeat(""));
        let arguments = function.input.iter().map(String::as_str).zip(actuals).collect();
        let instance = Instance { function, call, number, arguments };

        let mut nodes = function.node.clone();
        nodes.iter_mut().try_for_each(|node| instance.adapt(node, self))?;
        let outputs = function.output.iter().zip(&call.output);
        nodes.extend(outputs.filter(|(_, actual)| !actual.is_empty()).map(|(formal, actual)| {
            proto::Node::identity(instance.name_of(formal), actual.clone())
        }));
        self.charge(1 + call.output.len(), function.input.len() + call.encoded_len())?;
        Ok(nodes)
    }

    fn charge(&mut self, nodes: usize, bytes: usize) -> Outcome<()> {
        self.nodes += nodes;
        self.bytes += bytes;
        require!(
            self.nodes <= MOST_NODES && self.bytes <= MOST_BYTES,
            "its functions expand to more than the limit of {MOST_NODES} nodes or {MOST_BYTES} bytes"
        );
        Ok(())
    }
}

/// One call of a function.
struct Instance<'a> {
    function: &'a proto::Function,
    call: &'a proto::Node,
    /// It sets this call's values apart from those of every other.
    number: usize,
    /// What the caller gives for each input. A missing one is empty.
    arguments: HashMap<&'a str, &'a str>,
}

impl Instance<'_> {
    /// What the model calls one of the function's values.
    fn name_of(&self, name: &str) -> String {
        match self.arguments.get(name) {
            Some(argument) => argument.to_string(),
            None if name.is_empty() => String::new(),
            None => format!("{name}@{}", self.number),
        }
    }

    /// Gives a copy of one of the function's nodes this call's names and attributes.
    fn adapt(&self, node: &mut proto::Node, expansion: &mut Expansion<'_>) -> Outcome<()> {
        let caller = if self.call.name.is_empty() { &self.function.name } else { &self.call.name };
        let own = if node.name.is_empty() { &node.op_type } else { &node.name };
        node.name = format!("{caller}/{own}");
        expansion.charge(1, node.encoded_len())?;
        self.rename(node.input.iter_mut().chain(&mut node.output), expansion)?;
        for mut attribute in take(&mut node.attribute) {
            if !attribute.ref_attr_name.is_empty() {
                let mut given = self.call.attribute.iter().chain(&self.function.attribute_proto);
                if let Some(value) = given.find(|own| own.name == attribute.ref_attr_name) {
                    expansion.charge(0, value.encoded_len())?;
                    node.attribute.push(proto::Attribute { name: attribute.name, ..value.clone() });
                }
                continue;
            }
            if let Some(graph) = &mut attribute.g {
                let ports =
                    graph.input.iter_mut().chain(&mut graph.output).map(|own| &mut own.name);
                let stored = graph.initializer.iter_mut().map(|tensor| &mut tensor.name);
                self.rename(ports.chain(stored), expansion)?;
                graph.node.iter_mut().try_for_each(|inner| self.adapt(inner, expansion))?;
            }
            node.attribute.push(attribute);
        }
        Ok(())
    }

    fn rename<'n>(
        &self,
        mut names: impl Iterator<Item = &'n mut String>,
        expansion: &mut Expansion<'_>,
    ) -> Outcome<()> {
        names.try_for_each(|name| {
            *name = self.name_of(name);
            expansion.charge(0, name.len())
        })
    }
}
