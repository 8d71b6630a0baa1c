//! Device placement: whether the GPU is worth its transfers.
//!
//! A transfer costs more than a small kernel, so regions are not placed one by one. Those that the
//! GPU could take form *groups*, the connected components of their data flow. A group goes to the
//! GPU if its kernels and transfers are estimated to take less time than its kernels on the host.
//! The kernels of a loop or a branch are all in one group.

use super::cost::{awaited_download, download, round_trip, upload};
use super::{Passes, Schedule};
use gradloom_codegen::DeviceProfile;
use gradloom_ir::{Graph, Id, Op, Port};
use gradloom_passes::cut::overwritten;
use gradloom_passes::partition::Region;
use indexmap::IndexSet;
use std::collections::HashMap;

/// Where a run finds its inputs. Whoever leaves them on the host is taken to read the outputs
/// there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    Host,
    Both,
    Gpu,
}

impl Residence {
    pub const ALL: [Residence; 3] = [Residence::Host, Residence::Both, Residence::Gpu];
}

/// A region, and its seconds on each side.
pub(super) struct Candidate<'r> {
    pub region: &'r Region,
    /// `None` if no GPU link accepts it.
    pub on_gpu: Option<f64>,
    /// Infinite if it must not leave the GPU.
    pub on_host: f64,
}

/// The seconds that some regions take on each side, with transfers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[doc(hidden)]
pub struct Estimate {
    /// If they run on the GPU.
    pub on_gpu: f64,
    /// If they run on the host.
    pub on_host: f64,
}

pub(super) struct Placement {
    /// For each region that the GPU could take and is not worth it, the estimate for its group.
    pub refusals: Vec<Option<Estimate>>,
    /// For all regions that the GPU could take.
    pub total: Estimate,
}

/// The regions that the GPU could take, and the values that would cross to and from them.
pub(super) struct Groups<'g> {
    graph: &'g Graph,
    profile: DeviceProfile,
    groups: Vec<Group>,
    of_region: Vec<Option<usize>>,
}

#[derive(Default)]
struct Group {
    kernels: Estimate,
    inputs: IndexSet<Id>,
    results: IndexSet<Id>,
    from_host: IndexSet<Id>,
    to_host: IndexSet<Id>,
}

impl<'g> Groups<'g> {
    pub fn new(
        graph: &'g Graph,
        candidates: &[Candidate<'_>],
        schedule: &Schedule,
        profile: DeviceProfile,
    ) -> Groups<'g> {
        let makers = makers(graph, candidates, schedule);
        let (of_region, count) = connect(candidates, &makers, schedule);
        let mut groups = Vec::from_iter(std::iter::repeat_with(Group::default).take(count));
        for (step, (candidate, &own)) in candidates.iter().zip(&of_region).enumerate() {
            if let Some((own, on_gpu)) = own.zip(candidate.on_gpu) {
                groups[own].kernels.on_gpu += on_gpu;
                // A preparation is offered the GPU only if its results are read there.
                groups[own].kernels.on_host +=
                    if candidate.region.is_prepared { f64::INFINITY } else { candidate.on_host };
            }
            for id in schedule.reads(step, candidate.region) {
                match (makers.get(&id).map(|&maker| of_region[maker]), own) {
                    (None, Some(own)) if is_input(graph, id) => groups[own].inputs.insert(id),
                    (Some(None), Some(own)) => groups[own].from_host.insert(id),
                    (Some(Some(maker)), None) => groups[maker].to_host.insert(id),
                    _ => continue,
                };
            }
        }
        // The host waits for each condition, but for most of a while loop's that idles.
        for block in &schedule.blocks {
            // Each side of a branch is expected half the time, so both count its one wait.
            let waits = !matches!(
                block.head.passes,
                Passes::Counted { .. } | Passes::While { idles: true, .. }
            );
            if let Some(own) = of_region[block.steps.start].filter(|_| waits) {
                groups[own].kernels.on_gpu +=
                    round_trip(&profile) * schedule.expected_passes(block);
            }
        }
        for output in graph.outputs.iter().filter(|output| matches!(output.port, Port::Result(_))) {
            if let Some(maker) = of_region[makers[&output.value]] {
                groups[maker].results.insert(output.value);
            }
        }
        Groups { graph, profile, groups, of_region }
    }

    pub fn place(&self, inputs: Residence) -> Placement {
        let estimates =
            Vec::from_iter(self.groups.iter().map(|group| self.estimate(group, inputs)));
        // The groups that gain by the GPU share the cost of waking it.
        let gain: f64 =
            estimates.iter().map(|estimate| (estimate.on_host - estimate.on_gpu).max(0.0)).sum();
        let round_trip = round_trip(&self.profile);
        let waking = if gain > round_trip { 0.0 } else { round_trip };
        let refusal = |group: usize| {
            let estimate =
                Estimate { on_gpu: estimates[group].on_gpu + waking, ..estimates[group] };
            (estimate.on_host <= estimate.on_gpu).then_some(estimate)
        };
        Placement {
            refusals: self.of_region.iter().map(|group| group.and_then(refusal)).collect(),
            total: Estimate {
                on_gpu: round_trip + estimates.iter().map(|estimate| estimate.on_gpu).sum::<f64>(),
                on_host: estimates.iter().map(|estimate| estimate.on_host).sum(),
            },
        }
    }

    /// Parameters and constants cost nothing, as they stay wherever they are used.
    fn estimate(&self, group: &Group, inputs: Residence) -> Estimate {
        let moving = |ids: &IndexSet<Id>, transfer: fn(usize, &DeviceProfile) -> f64| {
            ids.iter().map(|&id| transfer(self.graph[id].ty.bytes(), &self.profile)).sum::<f64>()
        };
        let Estimate { mut on_gpu, mut on_host } = group.kernels;
        on_gpu += moving(&group.from_host, upload) + moving(&group.to_host, awaited_download);
        match inputs {
            Residence::Host => {
                on_gpu += moving(&group.inputs, upload) + moving(&group.results, download)
            }
            Residence::Both => {}
            Residence::Gpu => on_host += moving(&group.inputs, awaited_download),
        }
        Estimate { on_gpu, on_host }
    }
}

/// The region that makes each value. A parameter's value was made by its update, in the run before.
fn makers(graph: &Graph, candidates: &[Candidate<'_>], schedule: &Schedule) -> HashMap<Id, usize> {
    let mut makers = HashMap::new();
    for (at, candidate) in candidates.iter().enumerate() {
        makers.extend(schedule.writes(at, candidate.region).map(|id| (id, at)));
    }
    for (new, old) in overwritten(graph) {
        makers.insert(old, makers[&new]);
    }
    makers
}

/// The group of each region that the GPU could take, and how many groups there are.
fn connect(
    candidates: &[Candidate<'_>],
    makers: &HashMap<Id, usize>,
    schedule: &Schedule,
) -> (Vec<Option<usize>>, usize) {
    let is_able = |&at: &usize| candidates[at].on_gpu.is_some();
    let mut neighbours = vec![Vec::new(); candidates.len()];
    for at in (0..candidates.len()).filter(is_able) {
        let makers =
            schedule.reads(at, candidates[at].region).filter_map(|id| makers.get(&id).copied());
        let companion = schedule.nest_of(at).map(|nest| nest.steps.start);
        for maker in makers.chain(companion).filter(is_able) {
            neighbours[at].push(maker);
            neighbours[maker].push(at);
        }
    }
    let mut groups = vec![None; candidates.len()];
    let mut count = 0;
    for first in (0..candidates.len()).filter(is_able) {
        if groups[first].is_none() {
            let mut pending = vec![first];
            while let Some(at) = pending.pop() {
                if groups[at].replace(count).is_none() {
                    pending.extend(&neighbours[at]);
                }
            }
            count += 1;
        }
    }
    (groups, count)
}

fn is_input(graph: &Graph, id: Id) -> bool {
    let leaf = if matches!(graph[id].op, Op::Page { .. }) { graph[id].args[0] } else { id };
    matches!(graph[leaf].op, Op::Input(..))
}
