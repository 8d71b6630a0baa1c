//! Which buffer holds each value, on the GPU and on the host, and which values cross between them.

use super::{Code, Kernel, Schedule, overlap};
use crate::backend::cpu::Scratch;
use crate::backend::spares::Need;
use gradloom_codegen::Slot;
use gradloom_ir::{Graph, Id, Op, Port};
use gradloom_passes::liveness::{Lifetime, assign};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// A kernel with a larger value fills the GPU by itself, so that value is not held for overlap.
const LARGEST_HELD: usize = 64 << 20;
/// Holding values for overlap may add one part in so many to the GPU's memory.
const OVERLAP_SHARE: u64 = 16;

/// A buffer of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Home {
    /// That of an input, a parameter or a constant, or of a page of one.
    Leaf(Id),
    /// That of an output, or of a page of one. It may outlive the run.
    Output(Id),
    /// One that values take in turn, by number.
    Shared(usize),
    /// That of a loop's state, slice or row, for which another place may stand.
    Moving(Id),
}

#[derive(Clone, Debug)]
pub(crate) struct Memory {
    pub gpu: Side,
    pub host: Side,
    /// The working memory that the CPU's routines take in turn.
    pub working_bytes: usize,
    /// For each kernel, the values from the GPU that it is the first to read on the host.
    /// A nest's are all listed for its first.
    pub downloads: Vec<Vec<Id>>,
    /// For each block, whether it reads a condition from the GPU.
    pub awaits_condition: Vec<bool>,
    /// The pages of each output, in the graph's order. Those of one output are all on the GPU, or
    /// none is.
    pub ports: IndexMap<Port, Vec<Id>>,
    /// The parameters whose next values are written over them on the host.
    pub changed_on_host: Vec<Id>,
    /// Whether independent kernels are to run side by side.
    pub overlaps: bool,
}

/// The buffers of the GPU or of the host.
#[derive(Clone, Debug)]
pub(crate) struct Side {
    /// Every buffer, with its size.
    pub buffers: IndexMap<Home, usize>,
    /// The position in `buffers` of each value that has one.
    pub values: FxHashMap<Id, usize>,
    /// The same for each kernel's scratch.
    scratch: Vec<Vec<usize>>,
}

/// From which step to which a side holds each value.
type Spans = IndexMap<Id, RangeInclusive<usize>>;

/// The step until which the GPU holds a value, from a step that uses it and its bytes.
type Until<'a> = &'a dyn Fn(usize, usize) -> usize;

impl Memory {
    /// If it `overlaps` kernels, independent neighbours get different buffers where that is cheap.
    pub(super) fn plan(
        graph: &Graph,
        kernels: &[Kernel],
        schedule: &Schedule,
        overlaps: bool,
    ) -> Memory {
        let least = Memory::holding(graph, kernels, schedule, &|step, _| step);
        if !overlaps {
            return least;
        }
        let horizons = overlap::horizons(kernels);
        let until = |step: usize, bytes| if bytes <= LARGEST_HELD { horizons[step] } else { step };
        let roomy = Memory::holding(graph, kernels, schedule, &until);
        let most = least.gpu.bytes().saturating_add(least.gpu.bytes() / OVERLAP_SHARE);
        Memory { overlaps, ..if roomy.gpu.bytes() <= most { roomy } else { least } }
    }

    fn holding(graph: &Graph, kernels: &[Kernel], schedule: &Schedule, until: Until<'_>) -> Memory {
        let mut on_gpu = Spans::new();
        let mut on_host = Spans::new();
        let mut makers = HashMap::new();
        let mut downloads = vec![Vec::new(); kernels.len()];
        let hold = |spans: &mut Spans, id: Id, from: usize, to: usize| {
            let span = spans.entry(id).or_insert(from..=to);
            *span = *span.start()..=to.max(*span.end());
        };
        let mut awaits_condition = vec![false; schedule.blocks.len()];
        let mut blocks = schedule.blocks.iter().enumerate().peekable();
        for (at, kernel) in kernels.iter().enumerate() {
            makers.extend(schedule.writes(at, &kernel.region).map(|id| (id, at)));
            let is_from_gpu =
                |id: Id| makers.get(&id).is_some_and(|&made| kernels[made].is_on_gpu());
            let used =
                schedule.reads(at, &kernel.region).chain(schedule.writes(at, &kernel.region));
            let mut uses = Vec::from_iter(used.map(|id| (id, kernel.is_on_gpu())));
            // The host needs a condition, and takes it from the GPU only if it must.
            while let Some((number, block)) = blocks.next_if(|(_, block)| block.steps.start == at) {
                if let Some(id) = block.head.passes.condition() {
                    awaits_condition[number] = kernel.is_on_gpu() && is_from_gpu(id);
                    uses.push((id, awaits_condition[number]));
                }
            }
            let arrival = schedule.nest_of(at).map_or(at, |nest| nest.steps.start);
            for (id, is_on_gpu) in uses {
                let made = makers.get(&id).copied();
                let last = made.map_or(at, |made| schedule.last_use(made, at));
                if is_on_gpu {
                    // What the host makes for the GPU is uploaded at once.
                    hold(&mut on_gpu, id, made.unwrap_or(at), until(last, graph[id].ty.bytes()));
                } else if is_from_gpu(id) && !on_host.contains_key(&id) {
                    hold(&mut on_gpu, id, arrival, arrival);
                    downloads[arrival].push(id);
                    hold(&mut on_host, id, arrival, last);
                } else {
                    hold(&mut on_host, id, at, last);
                }
            }
        }

        let mut ports: IndexMap<Port, Vec<Id>> = IndexMap::new();
        graph
            .outputs
            .iter()
            .for_each(|output| ports.entry(output.port.clone()).or_default().push(output.value));
        let (resident, returned): (Vec<_>, Vec<_>) =
            ports.values().partition(|pages| pages.iter().any(|id| on_gpu.contains_key(id)));
        let [resident, returned] =
            [resident, returned].map(|ports| ports.into_iter().flatten().copied());
        let [resident, returned] = [Vec::from_iter(resident), Vec::from_iter(returned)];
        resident.iter().for_each(|&id| hold(&mut on_gpu, id, makers[&id], kernels.len()));

        // Each value that takes over a buffer, with the first value that had it.
        let mut overwritten: IndexMap<Id, Id> = IndexMap::new();
        for (kernel, write) in kernels
            .iter()
            .flat_map(|kernel| kernel.overwrites.iter().map(move |write| (kernel, write)))
        {
            overwritten.insert(
                kernel.region.outputs[write.output],
                overwritten.get(&write.old).copied().unwrap_or(write.old),
            );
        }
        let heirs =
            Vec::from_iter(overwritten.iter().filter(|(_, first)| !graph[**first].op.is_stored()));
        for &(heir, &first) in &heirs {
            let end = on_gpu.swap_remove(heir).map_or(0, |span| *span.end());
            hold(&mut on_gpu, first, end, end);
        }
        let moving: HashSet<Id> = schedule.moving().collect();
        let home = |id: Id, outputs: &HashSet<Id>| match graph[id].op.is_stored() {
            true => Some(Home::Leaf(id)),
            false if moving.contains(&id) => Some(Home::Moving(id)),
            false => outputs.contains(&id).then_some(Home::Output(id)),
        };
        let [resident, returned] = [resident, returned].map(HashSet::from_iter);
        let home_on_gpu =
            |id| overwritten.get(&id).map(|&old| Home::Leaf(old)).or_else(|| home(id, &resident));
        let mut gpu = Side::new(graph, &on_gpu, home_on_gpu, kernels, until);
        gpu.values.extend(Vec::from_iter(
            heirs.into_iter().map(|(&heir, first)| (heir, gpu.values[first])),
        ));
        let is_update = |&(old, new): &(Id, Id)| {
            matches!(graph[old].op, Op::Parameter(..)) && returned.contains(&new)
        };
        let changed =
            Vec::from_iter(kernels.iter().filter_map(Kernel::host_overwrite).filter(is_update));
        let old_of: HashMap<Id, Id> = changed.iter().map(|&(old, new)| (new, old)).collect();
        let home_on_host =
            |id| old_of.get(&id).map(|&old| Home::Leaf(old)).or_else(|| home(id, &returned));
        let host = Side::new(graph, &on_host, home_on_host, &[], until);
        let changed_on_host = changed.into_iter().map(|(old, _)| old).collect();
        let routines = kernels.iter().filter_map(|kernel| match &kernel.code {
            Code::Routine(routine) => Some(routine),
            _ => None,
        });
        let wakes_threads = routines.clone().any(|routine| !routine.is_serial());
        let needs = routines.map(|routine| routine.scratch_bytes(wakes_threads));
        let working_bytes = Scratch::held_bytes(needs.max().unwrap_or(0));
        Memory {
            gpu,
            host,
            working_bytes,
            downloads,
            awaits_condition,
            ports,
            changed_on_host,
            overlaps: false,
        }
    }
}

impl Side {
    /// Values for which `home` has none share buffers, with each other and with the scratch of
    /// `kernels`.
    fn new(
        graph: &Graph,
        spans: &Spans,
        home: impl Fn(Id) -> Option<Home>,
        kernels: &[Kernel],
        until: Until<'_>,
    ) -> Side {
        let passing = Vec::from_iter(spans.keys().copied().filter(|&id| home(id).is_none()));
        let lifetime =
            |id: &Id| Lifetime { steps: spans[id].clone(), bytes: graph[*id].ty.bytes() };
        let mut lifetimes = Vec::from_iter(passing.iter().map(lifetime));
        for (at, kernel) in kernels.iter().enumerate() {
            let lifetime = |&bytes: &usize| Lifetime { steps: at..=until(at, bytes), bytes };
            lifetimes.extend(kernel.scratch().iter().map(lifetime));
        }
        let assignment = assign(&lifetimes);
        let mut shared = assignment.buffers.into_iter();
        let mut side = Side {
            buffers: assignment
                .sizes
                .iter()
                .enumerate()
                .map(|(at, &bytes)| (Home::Shared(at), bytes))
                .collect(),
            values: passing.into_iter().zip(shared.by_ref()).collect(),
            scratch: kernels
                .iter()
                .map(|kernel| shared.by_ref().take(kernel.scratch().len()).collect())
                .collect(),
        };
        for (id, home) in spans.keys().filter_map(|&id| Some((id, home(id)?))) {
            side.values.insert(id, side.buffers.insert_full(home, graph[id].ty.bytes()).0);
        }
        side
    }

    /// The position in `buffers` of a slot of the kernel at `step`.
    pub fn buffer(&self, step: usize, kernel: &Kernel, slot: Slot) -> usize {
        match slot {
            Slot::Input(position) => self.values[&kernel.region.inputs[position]],
            Slot::Output(position) => self.values[&kernel.region.outputs[position]],
            Slot::Scratch(position) => self.scratch[step][position],
        }
    }

    /// What a run needs in each of the buffers.
    pub fn needs(&self, graph: &Graph) -> Arc<[Need]> {
        let is_input = |id: Id| match graph[id].op {
            Op::Page { .. } => matches!(graph[graph[id].args[0]].op, Op::Input(..)),
            ref op => matches!(op, Op::Input(..)),
        };
        let is_scratch = |home: &Home| match *home {
            Home::Shared(_) | Home::Moving(_) => true,
            // A run uploads an input that is on the host into a buffer of its own.
            Home::Leaf(id) => is_input(id),
            Home::Output(_) => false,
        };
        self.buffers
            .iter()
            .map(|(home, &bytes)| Need { bytes, is_scratch: is_scratch(home) })
            .collect()
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.values().map(|&bytes| bytes as u64).sum()
    }
}
