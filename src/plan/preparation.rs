//! The kernels that run once, as a plan of their own.
//!
//! [`gradloom_passes::prepare`] decides which regions those are. The values that they make and each
//! run reads are *kept*. They are the results of the preparation's plan, and to the main plan they
//! are parameters that it does not update. So placement, in-place updates and the memory plan need
//! to know nothing of preparation.

use super::memory::{Home, Memory, Side};
use super::route::{Routes, route};
use super::{Kernel, Plan, Schedule, Setting};
use crate::Result;
use gradloom_ir::{Graph, Id, Op, Output, Port};
use gradloom_passes::partition::Region;
use indexmap::IndexSet;

/// A preparation that has yet to be routed.
pub(super) struct Prepared {
    /// Its outputs are the kept values. Nodes have the same numbers as in the main graph.
    graph: Graph,
    regions: Vec<Region>,
}

/// Takes the prepared regions out of `regions`, and turns the values that they leave for the others
/// into parameters of `graph`.
pub(super) fn split(graph: &mut Graph, regions: &mut Vec<Region>) -> Option<Prepared> {
    let prepared = Vec::from_iter(regions.extract_if(.., |region| region.is_prepared));
    let made: IndexSet<Id> = prepared.iter().flat_map(|region| &region.outputs).copied().collect();
    let read = regions.iter().flat_map(|region| &region.inputs);
    let kept: IndexSet<Id> = read.copied().filter(|id| made.contains(id)).collect();
    if kept.is_empty() {
        return None;
    }

    let mut prefix = String::from("prepared ");
    while graph.parameters().any(|(_, name, _)| name.starts_with(&prefix)) {
        prefix.insert(0, '_');
    }
    let mut own = Graph { nodes: graph.nodes.clone(), outputs: Vec::new() };
    for id in kept {
        let name = format!("{prefix}{id}");
        own.outputs.push(Output { port: Port::Result(name.as_str().into()), value: id });
        let node = &mut graph.nodes[id.index()];
        node.op = Op::Parameter(name.into(), node.ty.clone());
        node.args.clear();
    }
    Some(Prepared { graph: own, regions: prepared })
}

impl Prepared {
    /// The plan that prepares for `main`.
    ///
    /// It uses the GPU if and only if a kernel there reads its results. A parameter that another
    /// program updates on the GPU then never comes to the host on the way.
    pub fn plan(self, main: &Plan, setting: &Setting) -> Result<Plan> {
        let Prepared { graph, regions } = self;
        let is_read_on_gpu = |output: &Output| main.memory.gpu.values.contains_key(&output.value);
        let mut setting = setting.clone();
        if !graph.outputs.iter().any(is_read_on_gpu) {
            setting.gpu = setting.gpu.and(Err("only the host reads what is prepared".into()));
        }
        let schedule = Schedule::straight(regions.len());
        let Routes { kernels, suits, estimate } = route(&graph, regions, &schedule, &setting)?;
        Ok(Plan {
            traced: Graph::default(),
            port_types: graph.outputs.iter().map(|output| graph[output.value].ty.clone()).collect(),
            assertions: Default::default(),
            numerics: main.numerics,
            fired: Vec::new(),
            unused_shaders: Vec::new(),
            memory: Memory::plan(&graph, &kernels, &schedule, false),
            graph,
            kernels,
            schedule,
            preparation: None,
            suits,
            estimate,
        })
    }
}

impl Plan {
    /// The kernels whose work depends only on constants and on parameters that the program does not
    /// update. They run before its first run, and again only after such a parameter has changed.
    pub fn prepared_kernels(&self) -> &[Kernel] {
        self.preparation.as_ref().map_or(&[], |preparation| &preparation.kernels)
    }

    /// The prepared kernels, and then those of each run.
    pub(crate) fn all_kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.prepared_kernels().iter().chain(&self.kernels)
    }

    /// The values that are prepared and that each run reads.
    pub(crate) fn kept(&self) -> impl Iterator<Item = Id> {
        let outputs = self.preparation.iter().flat_map(|preparation| &preparation.graph.outputs);
        outputs.map(|output| output.value)
    }

    /// Their bytes.
    pub(crate) fn kept_bytes(&self) -> usize {
        self.kept().map(|id| self.graph[id].ty.bytes()).sum()
    }

    /// The memory of preparation that the main plan does not count: the parameters that only
    /// prepared kernels read, and what those kernels need while they run.
    pub(crate) fn preparation_bytes(&self) -> u64 {
        let Some(preparation) = &self.preparation else { return 0 };
        let beyond = |own: &Side, main: &Side| -> u64 {
            let is_counted = |home: &Home| match *home {
                Home::Leaf(id) | Home::Output(id) => main.values.contains_key(&id),
                Home::Shared(_) | Home::Moving(_) => false,
            };
            let others = own.buffers.iter().filter(|(home, _)| !is_counted(home));
            others.map(|(_, &bytes)| bytes as u64).sum()
        };
        let Memory { gpu, host, working_bytes, .. } = &preparation.memory;
        beyond(gpu, &self.memory.gpu) + beyond(host, &self.memory.host) + *working_bytes as u64
    }
}
