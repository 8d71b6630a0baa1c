//! The tensors that exist before a run, and where its kernels find them.

use super::Workspace;
use crate::backend::gpu::Gpu;
use crate::plan::Home;
use crate::sync::lock;
use crate::{Graph, Parameter, Plan, Result, Tensor};
use gradloom_ir::{Id, Op, Port, total_bytes};
use indexmap::{IndexMap, IndexSet};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// Parameters of so many bytes take about a second to reach a GPU, so their progress is reported.
const LONG_LOAD_BYTES: usize = 1 << 30;

pub(super) struct Leaves {
    /// In the graph's order.
    pub parameters: IndexMap<Arc<str>, State>,
    /// Each stored value that a kernel reads or overwrites.
    pub stored: HashMap<Id, Stored>,
}

/// What a run does with a parameter.
pub(super) struct State {
    pub parameter: Parameter,
    pub is_on_gpu: bool,
    pub is_on_host: bool,
    pub is_updated: bool,
    pub is_overwritten: bool,
}

/// A whole leaf, or a page of one.
pub(super) struct Stored {
    pub source: Source,
    /// Its number among the leaf's pages.
    pub page: usize,
    /// Its first byte in the leaf.
    pub start: usize,
}

/// Inputs and parameters go by their position in the graph, and prepared values by theirs among
/// those that are kept.
pub(super) enum Source {
    Input(usize),
    Parameter(usize),
    Prepared(usize),
    Constant(Tensor),
}

impl Leaves {
    /// Also uploads the constants and parameters that `gpu` will need.
    pub fn new(
        graph: &Graph,
        plan: &Plan,
        gpu: Option<&Arc<Gpu>>,
        workspace: &Workspace,
    ) -> Result<Leaves> {
        let state = |(name, parameter): (&Arc<str>, &Parameter)| {
            let parameter = parameter.clone();
            let is_updated = plan.memory.ports.contains_key(&Port::Update(name.clone()));
            (
                name.clone(),
                State {
                    parameter,
                    is_on_gpu: false,
                    is_on_host: false,
                    is_updated,
                    is_overwritten: false,
                },
            )
        };
        let mut parameters: IndexMap<Arc<str>, State> =
            graph.parameters.iter().map(state).collect();
        let inputs: IndexSet<&Arc<str>> = graph.ir.inputs().map(|(_, name, _)| name).collect();
        let overwritten: HashSet<Id> = plan
            .kernels
            .iter()
            .flat_map(|kernel| &kernel.overwrites)
            .map(|write| write.old)
            .collect();

        let kept: IndexSet<Id> = plan.kept().collect();

        let total = total_bytes(graph.parameters.values().map(|own| own.ty.bytes()));
        let mut done = 0;
        let mut stored = HashMap::new();
        for (id, node) in plan.graph.iter().filter(|(_, node)| node.op.is_stored()) {
            let is_on_host = plan.memory.host.buffers.contains_key(&Home::Leaf(id));
            let user = gpu.filter(|_| plan.memory.gpu.buffers.contains_key(&Home::Leaf(id)));
            if !is_on_host && user.is_none() {
                continue;
            }
            if let Some(position) = kept.get_index_of(&id) {
                stored.insert(id, Stored { source: Source::Prepared(position), page: 0, start: 0 });
                continue;
            }
            let (leaf, start) = match node.op {
                Op::Page { start, .. } => (node.args[0], start * node.ty.dtype.size()),
                _ => (id, 0),
            };
            let place = |tensor: &Tensor| user.map_or(Ok(tensor.clone()), |gpu| tensor.on(gpu));
            let source = match &plan.graph[leaf].op {
                Op::Input(name, _) => {
                    Source::Input(inputs.get_index_of(name).expect("planning adds no input"))
                }
                Op::Parameter(name, _) => {
                    let (position, _, state) =
                        parameters.get_full_mut(name).expect("a graph holds its parameters");
                    state.is_on_gpu |= user.is_some();
                    state.is_on_host |= is_on_host;
                    state.is_overwritten |= overwritten.contains(&id);
                    if let Ok(value) = state.parameter.lock().copies() {
                        *value = place(value).map_err(|error| state.parameter.blame(error))?;
                    }
                    if user.is_some() && total >= LONG_LOAD_BYTES {
                        done += node.ty.bytes();
                        tracing::trace!(target: "gradloom::progress", task = "weights", done, total, in_bytes = true);
                    }
                    Source::Parameter(position)
                }
                Op::Constant(array) => {
                    let mut constants = lock(&workspace.constants);
                    let value = constants
                        .entry(array.clone())
                        .or_insert_with(|| Tensor::host(array.clone()));
                    *value = place(value)?;
                    Source::Constant(value.clone())
                }
                op => unreachable!("only leaves have pages, and {} is none", op.name()),
            };
            let page = user.map_or(0, |gpu| {
                gpu.pages(&plan.graph[leaf].ty).take_while(|page| page.start < start).count()
            });
            stored.insert(id, Stored { source, page, start });
        }
        if (1..total).contains(&done) {
            tracing::trace!(target: "gradloom::progress", task = "weights", done = total, total, in_bytes = true);
        }
        Ok(Leaves { parameters, stored })
    }

    /// Has each run bring the parameters to where `preparation` reads them too.
    pub fn serve(&mut self, preparation: &Leaves) {
        for (own, other) in self.parameters.values_mut().zip(preparation.parameters.values()) {
            own.is_on_gpu |= other.is_on_gpu;
            own.is_on_host |= other.is_on_host;
        }
    }
}
