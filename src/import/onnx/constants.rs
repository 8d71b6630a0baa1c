//! Values that are worked out during import: shape arithmetic, and whatever a shape depends on.

use super::need::Stop;
use crate::{Tensor, Value};
use gradloom_ir::{Array, Id, Op, interpreter};
use indexmap::{IndexMap, IndexSet};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// The most elements of a value that is folded without need. Larger ones cost less to compute than
/// to store.
const FOLDED: usize = 1 << 12;
/// The most elements and flops that one value may take to work out.
const EFFORT: f64 = (1 << 24) as f64;

/// What the elements of a value are wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To set an operator up, as the target of a `Reshape` does. Only for this may a graph hold an
    /// input or a parameter as a constant.
    Setting,
    /// To be searched, as by `NonZero`.
    Search,
    /// To choose a branch.
    Branch,
}

/// Why a trace does not have the elements of a value.
pub enum Obstacle {
    /// Only a run can give them, for this reason.
    NeedsRun(String),
    /// Working them out failed.
    Failure(String),
}

/// What is known of the values in one trace.
pub struct Constants<'a> {
    /// The value of each input and parameter that the graph may hold as a constant.
    holdable: &'a IndexMap<&'a str, Tensor>,
    /// Those whose values were needed.
    pub needed: IndexSet<Arc<str>>,
    /// What the node that is being traced has found that it lacks.
    pub stop: Option<Stop>,
    /// For each node so far, whether it comes from constants alone, through small values.
    foldable: Vec<bool>,
    known: HashMap<Id, Array>,
}

impl<'a> Constants<'a> {
    pub fn new(holdable: &'a IndexMap<&'a str, Tensor>) -> Constants<'a> {
        let (needed, stop, foldable, known) = Default::default();
        Constants { holdable, needed, stop, foldable, known }
    }

    /// Takes `array` for the elements of `value` wherever they are wanted. The graph still computes
    /// it, so it keeps its derivative.
    pub fn assume(&mut self, value: Value<'_>, array: &Array) {
        self.known.insert(value.expr().id, array.clone());
    }

    /// The elements of `value`, if it is small and depends on no input or parameter.
    pub fn folded(&mut self, value: Value<'_>) -> Option<Array> {
        for node in &value.tracer().builder.graph().nodes[self.foldable.len()..] {
            let is_foldable = match node.op {
                Op::Input(..) | Op::Parameter(..) | Op::Control(_) => false,
                Op::Constant(_) => true,
                _ => {
                    node.ty.elements() <= FOLDED
                        && node.args.iter().all(|arg| self.foldable[arg.index()])
                }
            };
            self.foldable.push(is_foldable);
        }
        let is_foldable = self.foldable[value.expr().id.index()];
        is_foldable.then(|| self.evaluate(value, Purpose::Setting).ok()).flatten()
    }

    /// The elements of `value`, whatever it depends on.
    pub fn evaluate(&mut self, value: Value<'_>, purpose: Purpose) -> Result<Array, Obstacle> {
        let graph = value.tracer().builder.graph();
        let result = value.expr().id;
        let mut unknown = BTreeSet::new();
        let mut pending = vec![result];
        while let Some(id) = pending.pop() {
            if !self.known.contains_key(&id) && unknown.insert(id) {
                pending.extend(&graph[id].args);
            }
        }
        let subject = if purpose == Purpose::Branch { "a branch" } else { "a shape" };
        for &id in &unknown {
            let (kind, name) = match &graph[id].op {
                Op::Input(name, _) => ("input", name),
                Op::Parameter(name, _) => ("weight", name),
                Op::Control(_) => {
                    return Err(Obstacle::NeedsRun(format!(
                        "a loop or a branch determines {subject}"
                    )));
                }
                _ => continue,
            };
            if purpose != Purpose::Setting || !self.holdable.contains_key(&**name) {
                let cause = format!("the values of {kind} {name:?} determine {subject}");
                return Err(Obstacle::NeedsRun(cause));
            }
        }
        let computed = unknown.iter().map(|&id| &graph[id]).filter(|node| !node.op.is_stored());
        let effort: f64 = computed.map(|node| node.ty.elements() as f64 + graph.flops(node)).sum();
        if effort > EFFORT {
            let cause = format!("{subject} depends on more than the limit of {EFFORT} operations");
            return Err(Obstacle::NeedsRun(cause));
        }
        for id in unknown {
            let node = &graph[id];
            let array = match &node.op {
                Op::Input(name, _) | Op::Parameter(name, _) => {
                    self.needed.insert(name.clone());
                    let array = self.holdable[&**name].array();
                    array.map_err(|error| Obstacle::Failure(error.to_string()))?
                }
                _ => {
                    let args: Vec<Array> =
                        graph.owner(node).args.iter().map(|arg| self.known[arg].clone()).collect();
                    interpreter::evaluate(&graph, node, &args)
                        .map_err(|error| Obstacle::Failure(error.message))?
                }
            };
            self.known.insert(id, array);
        }
        Ok(self.known[&result].clone())
    }
}
