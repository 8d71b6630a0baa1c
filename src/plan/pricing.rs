//! What a region would add to a run, for the choice of kernels.
//!
//! Most regions that are priced are never run, so nothing is compiled: a GPU link only sketches its
//! shaders.

use super::ask::ineligibility;
use super::chain::Engine;
use super::cost::{self, Load};
use super::{HOST_BUFFERS, Setting};
use gradloom_codegen::Target;
use gradloom_ir::{Graph, Numerics};
use gradloom_passes::partition::{Constraints, Placement, Region, partition};
use rayon::prelude::*;

/// Prepared work counts as if its parameters changed once in so many runs.
const RUNS_FOR_A_PREPARATION: f64 = 100.0;
/// About what the host gets through while a GPU wakes and starts a few kernels.
const FEW_FLOPS: f64 = 1e6;

/// The cost model, for the processor on which a graph is likely to run.
pub(super) struct Pricing<'s> {
    setting: &'s Setting,
    gpu: Option<&'s Target>,
}

impl<'s> Pricing<'s> {
    pub fn new(graph: &Graph, setting: &'s Setting) -> Pricing<'s> {
        let is_small = setting.has_thresholds && graph.total_flops() < FEW_FLOPS;
        Pricing { setting, gpu: setting.gpu.as_ref().ok().filter(|_| !is_small) }
    }

    pub fn is_for_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    pub fn nanoseconds(&self, regions: &[&Region]) -> Vec<u64> {
        let price = |region: &&Region| {
            let seconds = self.on_gpu(region).unwrap_or_else(|| self.on_host(region));
            let runs = if region.is_prepared { RUNS_FOR_A_PREPARATION } else { 1.0 };
            (seconds * self.setting.choices.distortion(region) / runs * 1e9) as u64
        };
        // Some take a hundred times as long as others, so each is a task of its own.
        regions.par_iter().with_max_len(1).map(price).collect()
    }

    /// The nanoseconds of a graph of primitives, in its greedy partition.
    pub fn of_greedy(&self, graph: &Graph, numerics: Numerics) -> u64 {
        let buffers = self.gpu.map_or(HOST_BUFFERS, Target::region_buffers);
        let constraints = Constraints { numerics, buffers, may_prepare: false };
        let regions = partition(graph, &vec![Placement::Greedy; graph.nodes.len()], constraints);
        self.nanoseconds(&Vec::from_iter(&regions)).into_iter().sum()
    }

    /// Its time on the first GPU link that accepts it, if one does.
    fn on_gpu(&self, region: &Region) -> Option<f64> {
        let graph = &region.graph;
        let job = self.setting.job(region, self.gpu?, &[]);
        let formula = graph.formula();
        let serving = self.setting.chain.iter().filter(|entry| entry.link.serves(formula));
        let mut eligible = serving
            .filter(|entry| ineligibility(entry, region, self.setting).is_none())
            .filter(|entry| entry.link.distrust(graph, &self.setting.findings).is_none());
        let sketch = eligible.find_map(|entry| match entry.link.engine {
            Engine::Gpu(family) => family.sketch(job).ok(),
            _ => None,
        })?;
        Some(cost::gpu::seconds(graph, &sketch, self.setting.profile()))
    }

    /// Its time on the host. Among kernels on the GPU, its values must cross both ways.
    fn on_host(&self, region: &Region) -> f64 {
        let load = Load::of(&region.graph);
        let is_exact = !region.numerics.admits(crate::backend::cpu::ERROR);
        let threads = [None, Some(self.setting.threads)];
        let [alone, shared] = threads.map(|threads| load.on_cpu(is_exact, threads));
        let crossing = cost::awaited_download(cost::traffic(&region.graph), self.setting.profile());
        alone.min(shared) + if self.gpu.is_some() { crossing } else { 0.0 }
    }
}
