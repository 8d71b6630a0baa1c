//! A model's nodes as one list, in which an `If` is followed by its two branches and jumps to one.
//!
//! One number then says how far a trace or a run has come, even inside a branch. Each branch ends
//! with an `Identity` for each output of its `If`. A `Loop`, a `Scan` or a `SequenceMap` is
//! followed by its body, which ends likewise, and jumps over that.

use super::node::Outcome;
use super::packing::Packed;
use super::proto;
use crate::trace::require;
use std::collections::{HashMap, HashSet};
use std::mem::take;

/// A node, and where to go on after it. Every jump is forward.
#[derive(Clone)]
pub struct Step {
    pub node: proto::Node,
    /// What messages call it.
    pub label: String,
    pub next: usize,
    /// For an `If`, where to go on if its condition is false.
    pub otherwise: Option<usize>,
    /// The names of the inputs of a loop's body.
    pub arguments: Vec<String>,
    /// Those of the outputs of a loop's body, or of an `If`.
    pub results: Vec<String>,
    /// How its weights are stored, if they have been packed. Their parts are then among its inputs.
    pub packed: Option<Packed>,
}

impl Step {
    /// The names of what it gives. For an `If` that jumps, the ends of its branches do so.
    pub fn outputs(&self) -> &[String] {
        if self.otherwise.is_some() { &self.results } else { &self.node.output }
    }
}

/// Takes the nodes out of `graph`, whose wiring has been checked. The initializers of its branches
/// and bodies become its own.
pub fn flatten(graph: &mut proto::Graph) -> Outcome<Vec<Step>> {
    let inputs = graph.input.iter().map(|input| &input.name);
    let initializers = graph.initializer.iter().map(|tensor| &tensor.name);
    let results = graph.node.iter().flat_map(|node| &node.output);
    let taken = inputs.chain(initializers).chain(results).cloned().collect();
    let nodes = take(&mut graph.node);
    let mut list = List { model: graph, steps: Vec::new(), taken, scopes: Vec::new() };
    for (position, node) in nodes.into_iter().enumerate() {
        list.add(node.label(position), node)?;
    }
    Ok(list.steps)
}

struct List<'g> {
    model: &'g mut proto::Graph,
    steps: Vec<Step>,
    /// The names that values have in the list. In the file, two branches may use the same one.
    taken: HashSet<String>,
    /// For each open branch or body, the outermost first, what the list calls its values.
    scopes: Vec<HashMap<String, String>>,
}

impl List<'_> {
    /// Appends a node whose inputs and outputs have the list's names.
    fn add(&mut self, label: String, mut node: proto::Node) -> Outcome<()> {
        if matches!(&*node.op_type, "Loop" | "Scan" | "SequenceMap") {
            return self.add_loop(label, node);
        }
        if node.op_type != "If" {
            self.push(label, node);
            return Ok(());
        }
        let results = take(&mut node.output);
        require!(!results.is_empty(), "{label} is an If with no output");
        let mut branch = |name: &str| {
            let attribute = node.attribute.iter_mut().find(|attribute| attribute.name == name);
            let graph = attribute.and_then(|attribute| attribute.g.take());
            graph.ok_or_else(|| format!("{label} is an If with no {name}"))
        };
        let then_branch = branch("then_branch")?;
        let else_branch = branch("else_branch")?;

        let fork = self.steps.len();
        self.push(label.clone(), node);
        self.add_branch(&format!("the then_branch of {label}"), *then_branch, &results)?;
        let otherwise = self.steps.len();
        self.add_branch(&format!("the else_branch of {label}"), *else_branch, &results)?;
        self.steps[fork].otherwise = Some(otherwise);
        self.steps[fork].results = results;
        self.steps[otherwise - 1].next = self.steps.len();
        Ok(())
    }

    fn add_loop(&mut self, label: String, mut node: proto::Node) -> Outcome<()> {
        let attribute = node.attribute.iter_mut().find(|attribute| attribute.name == "body");
        let body = attribute.and_then(|attribute| attribute.g.take());
        let mut body = body.ok_or_else(|| format!("{label} is a {} with no body", node.op_type))?;
        let head = self.steps.len();
        self.push(label.clone(), node);

        self.scopes.push(HashMap::new());
        let results = Vec::from_iter(body.output.iter().map(|_| self.unused("result")));
        let arguments =
            take(&mut body.input).iter().map(|input| self.define(&input.name)).collect();
        self.add_branch(&format!("the body of {label}"), *body, &results)?;
        self.scopes.pop();
        let next = self.steps.len();
        let step = &mut self.steps[head];
        (step.next, step.arguments, step.results) = (next, arguments, results);
        Ok(())
    }

    /// The decoder's limit on nested messages bounds this recursion.
    fn add_branch(&mut self, place: &str, branch: proto::Graph, results: &[String]) -> Outcome<()> {
        require!(branch.input.is_empty(), "{place} has inputs");
        require!(
            branch.output.len() == results.len(),
            "{place} has {} outputs, not {}",
            branch.output.len(),
            results.len()
        );
        self.scopes.push(HashMap::new());
        self.model.sparse_initializer.extend(branch.sparse_initializer);
        for mut tensor in branch.initializer {
            tensor.name = self.define(&tensor.name);
            self.model.initializer.push(tensor);
        }
        for (position, mut node) in branch.node.into_iter().enumerate() {
            node.input = node.input.iter().map(|name| self.resolve(name)).collect();
            node.output = node.output.iter().map(|name| self.define(name)).collect();
            let label = node.label(position);
            self.add(
                if node.name.is_empty() { format!("{label} in {place}") } else { label },
                node,
            )?;
        }
        for (output, result) in branch.output.iter().zip(results) {
            let copy = proto::Node::identity(self.resolve(&output.name), result.clone());
            self.push(place.into(), copy);
        }
        self.scopes.pop();
        Ok(())
    }

    fn push(&mut self, label: String, node: proto::Node) {
        let next = self.steps.len() + 1;
        self.steps.push(Step {
            node,
            label,
            next,
            otherwise: None,
            arguments: Vec::new(),
            results: Vec::new(),
            packed: None,
        });
    }

    /// The list's name for a new value of the innermost branch: its own, if that is free.
    fn define(&mut self, name: &str) -> String {
        let free = self.unused(name);
        let scope = self.scopes.last_mut().expect("a branch is open");
        scope.insert(name.into(), free.clone());
        free
    }

    /// Takes `name`, or if the list has that already, one like it.
    fn unused(&mut self, name: &str) -> String {
        let mut free = name.to_string();
        while !name.is_empty() && !self.taken.insert(free.clone()) {
            free = format!("{free}#{}", self.taken.len());
        }
        free
    }

    /// The list's name for a value that the innermost branch reads.
    fn resolve(&self, name: &String) -> String {
        self.scopes.iter().rev().find_map(|scope| scope.get(name)).unwrap_or(name).clone()
    }
}
