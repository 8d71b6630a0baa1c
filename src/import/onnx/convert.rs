//! A whole model as one graph.

use super::constants::Constants;
use super::need::Findings;
use super::network::Network;
use super::scope::Scope;
use crate::{Error, Graph, Result, Tensor, Tracer};
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::sync::Arc;

/// Where a trace gets the elements that a shape depends on.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// From the inputs and the weights. The graph holds those that are needed as constants.
    InputsAndWeights,
    /// The same from the weights alone, so the graph is right for any inputs of these shapes.
    Weights,
    /// From a run on these inputs. The graph is wrong for any others.
    Run(&'a Findings),
}

/// Why a sound model has no one graph.
pub struct DependsOnData {
    pub cause: String,
    /// The same, with the node and with what to do.
    pub error: Error,
}

/// The model's graph for `inputs`, which fit its declarations.
pub fn graph<'a>(
    network: &'a Network,
    inputs: &IndexMap<&'a str, Tensor>,
    source: Source<'_>,
) -> Result<Result<Graph, DependsOnData>> {
    let mut leaves = inputs.clone();
    for (name, initializer) in &network.initializers {
        leaves.entry(name).or_insert(initializer.get()?);
    }
    let mut holdable = leaves.clone();
    holdable.retain(|name, _| match source {
        Source::InputsAndWeights => true,
        Source::Weights => !inputs.contains_key(name),
        Source::Run(_) => false,
    });
    let no_findings = Findings::default();
    let findings = if let Source::Run(findings) = source { findings } else { &no_findings };

    // A leaf that a shape turns out to depend on must be a constant everywhere, so the trace starts
    // again.
    let mut held = IndexSet::<Arc<str>>::new();
    loop {
        let t = Tracer::new();
        let constants = RefCell::new(Constants::new(&holdable));
        let mut scope = Scope::new(&t, network, &constants);
        for (&name, tensor) in &leaves {
            let value = if held.contains(name) {
                t.constant(tensor)
            } else if inputs.contains_key(name) {
                t.input(name, tensor.dtype(), tensor.shape())
            } else {
                network.initializer(&t, name)?
            };
            if let Some(array) = findings.values.get(name) {
                constants.borrow_mut().assume(value, array);
            }
            scope.values.insert(name, value);
        }
        for (&position, arrays) in &findings.searches {
            scope.found.insert(position, arrays.iter().map(|one| t.array(one.clone())).collect());
        }
        let stopped_by = trace_all(network, &mut scope, &constants, findings);
        let needed = constants.borrow().needed.clone();
        if needed.is_empty() {
            let graph = t.finish().map_err(|cause| Error::file(&network.path, cause));
            return match (graph, stopped_by) {
                (Err(error), Some(cause)) => Ok(Err(DependsOnData { cause, error })),
                (graph, _) => graph.map(Ok),
            };
        }
        held.extend(needed);
    }
}

/// Traces every step and the outputs. If a step needs data, it fails the trace and gives the cause.
fn trace_all(
    network: &Network,
    scope: &mut Scope<'_, '_>,
    constants: &RefCell<Constants<'_>>,
    findings: &Findings,
) -> Option<String> {
    const ADVICE: &str =
        "so the model is not one graph; run it with `Onnx::function` or `gradloom run`";
    let mut position = 0;
    while let Some(step) = network.steps.get(position) {
        position = match scope.import(position) {
            Ok(next) => next,
            Err(stop) => {
                scope.refuse(position, format!("{}, {ADVICE}", stop.cause));
                return Some(stop.cause);
            }
        };
        for name in step.outputs() {
            if let Some((array, value)) = findings.values.get(name).zip(scope.values.get(&**name)) {
                constants.borrow_mut().assume(*value, array);
                // The run computed it, so a plan or a profile of this graph must show that work.
                let _ = value.watch(name);
            }
        }
    }
    scope.send_outputs();
    None
}
