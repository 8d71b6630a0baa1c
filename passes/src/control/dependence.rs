//! Which results of a loop or a branch depend on which of its operands.
//!
//! A state can come to depend on an operand only after many steps, and through inner loops. So the
//! bodies at every depth are laid out as one directed graph, in which each state is a vertex on a
//! cycle, and a search takes the place of a fixed-point iteration.

use crate::autodiff::Passes;
use gradloom_ir::{Control, Graph, Id, Op};
use std::collections::HashMap;

/// A value, by its number.
type Vertex = usize;

/// It depends on every assertion.
const EFFECTS: Vertex = 0;

pub(crate) struct Dependence {
    passes: Passes,
    /// For each vertex, those that it depends on directly.
    sources: Vec<Vec<Vertex>>,
    operands: Vec<Vertex>,
    results: Vec<Vertex>,
}

/// Some operands and results. A state that is marked as a result is so in every step.
pub(crate) struct Marks {
    pub operands: Vec<bool>,
    pub results: Vec<bool>,
}

impl Dependence {
    /// That of `control`, along the edges that `passes` allows.
    pub fn of(control: &Control, passes: Passes) -> Dependence {
        let mut own =
            Dependence { passes, sources: vec![vec![]], operands: vec![], results: vec![] };
        let operands = Vec::from_iter(control.bodies()[0].inputs().map(|_| own.vertex(Vec::new())));
        own.results = own.add_control(control, &operands);
        own.operands = operands;
        own
    }

    /// The results that depend on the marked operands.
    pub fn reached_from(&self, operands: &[bool]) -> Vec<bool> {
        let mut readers = vec![Vec::new(); self.sources.len()];
        for (vertex, sources) in self.sources.iter().enumerate() {
            sources.iter().for_each(|&source| readers[source].push(vertex));
        }
        self.search(&readers, super::marked(&self.operands, operands)).results
    }

    /// What the marked results depend on, and any assertions.
    pub fn needed_by(&self, results: &[bool]) -> Marks {
        let mut roots = super::marked(&self.results, results);
        roots.push(EFFECTS);
        self.search(&self.sources, roots)
    }

    fn search(&self, edges: &[Vec<Vertex>], mut pending: Vec<Vertex>) -> Marks {
        let mut is_found = vec![false; edges.len()];
        while let Some(vertex) = pending.pop() {
            if !std::mem::replace(&mut is_found[vertex], true) {
                pending.extend(&edges[vertex]);
            }
        }
        let marks = |vertices: &[Vertex]| vertices.iter().map(|&vertex| is_found[vertex]).collect();
        Marks { operands: marks(&self.operands), results: marks(&self.results) }
    }

    fn vertex(&mut self, sources: Vec<Vertex>) -> Vertex {
        self.sources.push(sources);
        self.sources.len() - 1
    }

    /// Gives the vertex of each result.
    fn add_control(&mut self, control: &Control, operands: &[Vertex]) -> Vec<Vertex> {
        let carried = control.carried();
        let count = control.bodies()[0].outputs.len();
        let results = Vec::from_iter((0..count).map(|_| self.vertex(Vec::new())));
        for (&state, &start) in results.iter().zip(&operands[..carried]) {
            self.sources[state].push(start);
        }
        let inputs = [&results[..carried], &operands[carried..]].concat();
        for body in control.bodies() {
            for (&result, output) in results.iter().zip(self.add_body(body, &inputs)) {
                self.sources[result].push(output);
            }
        }
        // The condition decides which steps are taken at all.
        if let Control::While(..) | Control::Cond(_) = control {
            let effects = control.has_effect().then_some(&EFFECTS);
            results.iter().chain(effects).for_each(|&result| self.sources[result].push(inputs[0]));
        }
        results
    }

    /// Gives the vertex of each output.
    fn add_body(&mut self, body: &Graph, inputs: &[Vertex]) -> Vec<Vertex> {
        let mut inputs = inputs.iter().copied();
        let mut vertices: Vec<Vertex> = Vec::with_capacity(body.nodes.len());
        let mut results: HashMap<Id, Vec<Vertex>> = HashMap::new();
        for (id, node) in body.iter() {
            let args = node.args.iter().map(|arg| vertices[arg.index()]);
            let vertex = match &node.op {
                Op::Input(..) => inputs.next().expect("a body has an input for each operand"),
                &Op::Result(index, _) if results.contains_key(&node.args[0]) => {
                    results[&node.args[0]][index]
                }
                Op::Control(control) => {
                    results.insert(id, self.add_control(control, &Vec::from_iter(args)));
                    self.vertex(Vec::new())
                }
                _ => {
                    let passes = self.passes;
                    let passing = args.enumerate().filter(|&(operand, _)| passes(node, operand));
                    self.vertex(passing.map(|(_, arg)| arg).collect())
                }
            };
            if let Op::Assert(_) = node.op {
                self.sources[EFFECTS].push(vertex);
            }
            vertices.push(vertex);
        }
        body.outputs.iter().map(|output| vertices[output.value.index()]).collect()
    }
}
