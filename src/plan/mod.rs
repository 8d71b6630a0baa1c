//! From a graph to the kernels that compute it: rewrite, cut, fuse, route, and assign memory.

mod ask;
mod chain;
mod choices;
mod cost;
mod in_place;
mod kernel;
mod link;
mod memory;
mod offsets;
mod overlap;
mod own;
mod parts;
mod place;
mod preparation;
mod pricing;
mod route;
mod schedule;
mod sharing;

pub(crate) use chain::{Entry, LINKS, Link, entries};
pub(crate) use choices::Choices;
#[cfg(feature = "suite")]
pub use choices::choice_groups;
pub use cost::Load;
pub(crate) use kernel::Code;
pub use kernel::{Declined, Kernel, Processor};
pub(crate) use memory::Home;
pub(crate) use offsets::rebase;
pub use place::Estimate;
pub(crate) use place::Residence;
pub(crate) use schedule::{Block, Instruction, Passes, Schedule, Window};
pub(crate) use sharing::{Shapes, Sharing};

use crate::backend::cpu::Simd;
use crate::backend::gpu::Findings;
use crate::{Error, Graph, Numerics, Result};
use gradloom_codegen as codegen;
use gradloom_ir::{self as ir, Node};
use gradloom_passes::cut::cut;
use gradloom_passes::effects::{Assertion, WithoutEffects, lower_effects};
use gradloom_passes::expand::{expand, separate_outputs, separate_outputs_fusibly};
use gradloom_passes::fuse::{CostModel, Fused, fuse};
use gradloom_passes::indexing::{by_rows, known_scatters, selections, sparse_updates};
use gradloom_passes::partition::{Constraints, Region};
use gradloom_passes::rewrite::{Rewritten, attention_gradients, rewrite_priced};
use gradloom_passes::windows::recompute_windows;
use memory::Memory;
use pricing::Pricing;
use route::Routes;
use std::sync::Arc;

/// The inputs and outputs of a region that no GPU will see.
const HOST_BUFFERS: usize = 24;

/// A described GPU. A plan for it opens no device, and is the same on every machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The WebGPU standard's default limits, with no optional features.
    WebGpu,
    /// A desktop GPU with f16 and subgroups of 32.
    Subgroups,
    /// The same with 16x16 matrix units.
    Matrix16,
}

/// What the planner may use.
#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub chain: Vec<Entry>,
    /// The GPU, or why there is none.
    pub gpu: Result<codegen::Target, String>,
    /// Which assumptions fail on it.
    pub findings: Findings,
    /// The CPU's instructions, or why its links are not to be used.
    pub simd: Result<Simd, String>,
    pub threads: usize,
    pub inputs: Residence,
    pub has_thresholds: bool,
    /// Whether work that the GPU is offered and cannot do is an error.
    pub is_strict: bool,
    pub choices: Choices,
    pub purpose: Purpose,
    /// How its shaders are shared with other shapes, if they are.
    pub sharing: Option<Sharing>,
}

impl Setting {
    /// All of a described GPU, and one thread of the host.
    fn describing(target: Target) -> Result<Setting> {
        let gpu = Ok(match target {
            Target::WebGpu => codegen::Target::WEBGPU,
            Target::Subgroups => codegen::Target::SUBGROUPS,
            Target::Matrix16 => codegen::Target::MATRIX16,
        });
        Ok(Setting {
            chain: entries(None, &[])?,
            gpu,
            findings: Findings::default(),
            simd: Ok(Simd::best()),
            threads: 1,
            inputs: Residence::Host,
            has_thresholds: false,
            is_strict: false,
            choices: Choices::default(),
            purpose: Purpose::Inspection,
            sharing: None,
        })
    }

    /// The GPU's profile. Without a GPU, no estimate depends on it.
    fn profile(&self) -> &codegen::DeviceProfile {
        self.gpu.as_ref().map_or(&codegen::DeviceProfile::LARGE, |target| &target.profile)
    }

    /// What a GPU link is asked for, to compute `region` in its default layout.
    fn job<'a>(
        &'a self,
        region: &'a Region,
        target: &'a codegen::Target,
        in_place: &'a [(usize, usize)],
    ) -> codegen::Job<'a> {
        codegen::Job {
            region: &region.graph,
            has_outliers: region.has_outliers,
            target,
            in_place,
            choice: 0,
            varying: self.sharing.as_ref().and_then(|sharing| sharing.varying_in(region)),
        }
    }
}

/// What a plan is made for, which decides who validates its shaders. That takes about as long as
/// generating them, so it is done once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The planner does, as nothing will compile them.
    Inspection,
    /// The device does, as it compiles them.
    Compilation,
}

/// The kernels of a graph, where each runs, and why. It prints as a report, whose wording may
/// change.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The graph as it was given, for reports.
    pub(crate) traced: ir::Graph,
    /// The graph as it was partitioned. With loops or branches, it is [linked](link) from pieces.
    pub(crate) graph: ir::Graph,
    /// The type of each port, whole, in the graph's order.
    pub(crate) port_types: Vec<ir::Type>,
    /// The assertions that a run's status refers to.
    pub(crate) assertions: Arc<[Assertion]>,
    pub(crate) numerics: Numerics,
    /// Each rule that shaped the graph, and how many nodes it shaped.
    pub(crate) fired: Vec<(&'static str, usize)>,
    /// Why each shader of the user's own that has no kernel does not run.
    pub(crate) unused_shaders: Vec<Declined>,
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) schedule: Schedule,
    pub(crate) memory: Memory,
    /// The plan of the kernels that run once. Its results are leaves of this one.
    pub(crate) preparation: Option<Arc<Plan>>,
    /// Each residence of the inputs for which this is the plan.
    pub(crate) suits: Vec<Residence>,
    estimate: Estimate,
}

impl Graph {
    /// The plan for a described GPU, which gets all the work that the posture allows, however
    /// small.
    pub fn plan(&self, target: Target, numerics: Numerics) -> Result<Plan> {
        Plan::new(&self.ir, numerics, &Setting::describing(target)?)
    }

    /// For Gradloom's own tests: the plans that a [`Function`](crate::Function) would make for a
    /// described GPU, if it traced these graphs in turn. Their shaders are not validated.
    #[doc(hidden)]
    pub fn plan_in_turn(
        graphs: impl IntoIterator<Item = Graph>,
        target: Target,
        numerics: Numerics,
    ) -> impl Iterator<Item = Result<Plan>> {
        let shapes = Shapes::default();
        graphs.into_iter().map(move |Graph { ir, .. }| {
            let sharing = shapes.sharing(&ir);
            let purpose = Purpose::Compilation;
            Plan::new(&ir, numerics, &Setting { sharing, purpose, ..Setting::describing(target)? })
        })
    }
}

/// The graph after the rules, and after the sweep that pays only on some targets.
fn rewrite_for(graph: &ir::Graph, numerics: Numerics, setting: &Setting) -> Rewritten {
    let target = setting.gpu.as_ref().ok();
    let pricing = Pricing::new(graph, setting);
    let rewrite =
        |graph| rewrite_priced(graph, numerics, &|part, posture| pricing.of_greedy(part, posture));
    let fused = target.and_then(|target| {
        attention_gradients::fuse(graph, numerics, |operands, posture| {
            chain::admits_flash(posture, &setting.findings)
                && codegen::suits_flash_gradients(operands, target)
        })
    });
    let Some((fused, count)) = fused else { return rewrite(graph) };
    let mut rewritten = rewrite(&fused);
    rewritten.fired.push((attention_gradients::NAME, count));
    rewritten
}

/// What a graph without control flow is.
#[derive(Clone, Copy)]
enum Straight {
    Whole,
    /// A part of a graph that has some.
    Piece {
        may_prepare: bool,
    },
}

/// The regions of a graph that has no effects and no control flow.
fn fused(
    graph: &ir::Graph,
    numerics: Numerics,
    setting: &Setting,
    kind: Straight,
) -> Result<Fused> {
    let target = setting.gpu.as_ref().ok();
    let rewritten =
        rewrite_for(&own::inline_declined(graph, numerics, setting)?, numerics, setting);
    let buffers = target.map_or(HOST_BUFFERS, codegen::Target::region_buffers);
    let keep = |graph: &ir::Graph, node: &Node| chain::takes_whole(graph, node, setting, numerics);
    let expanded = expand(&rewritten.graph, keep);
    let mut graph = expanded.and_then(recompute_windows).map_err(Error::graph)?;
    if let Some(target) = target {
        graph = known_scatters(graph, numerics).map_err(Error::graph)?;
        graph = cut(&graph, numerics, target.binding_bytes, buffers).map_err(Error::graph)?;
    }
    let graph = selections(graph).map_err(Error::graph)?;
    let (graph, may_prepare) = match kind {
        Straight::Whole => (separate_outputs(graph), true),
        Straight::Piece { may_prepare } => (separate_outputs_fusibly(graph), may_prepare),
    };
    let may_prepare = may_prepare && setting.choices.allows(choices::PREPARATION);
    let constraints = Constraints { numerics, buffers, may_prepare };
    let pricing = Pricing::new(&graph, setting);
    let rules = setting.choices.rules();
    let model: CostModel = &|regions| pricing.nanoseconds(regions);
    let mut fused = match setting.sharing.as_ref().filter(|_| pricing.is_for_gpu()) {
        Some(sharing) => sharing.fuse(&graph, constraints, &rules, model),
        None => fuse(&graph, constraints, &rules, model),
    };
    fused.fired.splice(..0, rewritten.fired);
    Ok(fused)
}

impl Plan {
    pub(crate) fn new(graph: &ir::Graph, numerics: Numerics, setting: &Setting) -> Result<Plan> {
        let is_invalid = |posture: &Numerics| match posture {
            Numerics::Envelope(tolerance) => !(0.0..f64::INFINITY).contains(tolerance),
            _ => false,
        };
        if let Some(posture) = graph
            .nested_nodes()
            .into_iter()
            .filter_map(|node| node.numerics)
            .chain([numerics])
            .find(is_invalid)
        {
            return Err(Error::Input(format!(
                "a tolerance must be finite and not negative, and {posture} is not"
            )));
        }
        let traced = graph.clone();
        let graph = by_rows(graph.clone()).map_err(Error::graph)?;
        let graph = sparse_updates(graph, numerics).map_err(Error::graph)?;
        let WithoutEffects { graph, assertions } = lower_effects(&graph).map_err(Error::graph)?;
        let port_types =
            graph.outputs.iter().map(|output| graph[output.value].ty.clone()).collect();
        let (Fused { mut graph, mut regions, fired }, schedule) = match graph.has_control() {
            true => link::link(&graph, numerics, setting).map(|(own, order)| (own, Some(order)))?,
            false => (fused(&graph, numerics, setting, Straight::Whole)?, None),
        };
        let prepared = preparation::split(&mut graph, &mut regions);
        let schedule = schedule.unwrap_or_else(|| Schedule::straight(regions.len()));
        let Routes { kernels, suits, estimate } =
            route::route(&graph, regions, &schedule, setting)?;
        let may_overlap = setting.choices.allows(choices::OVERLAP);
        let overlaps = may_overlap && setting.gpu.as_ref().is_ok_and(|gpu| gpu.overlaps);
        let memory = Memory::plan(&graph, &kernels, &schedule, overlaps);
        let assertions = assertions.into();
        let mut plan = Plan {
            unused_shaders: own::declined(&traced, numerics, setting),
            traced,
            graph,
            port_types,
            assertions,
            numerics,
            fired,
            kernels,
            schedule,
            memory,
            preparation: None,
            suits,
            estimate,
        };
        if let Some(prepared) = prepared {
            plan.preparation = Some(Arc::new(prepared.plan(&plan, setting)?));
        }
        plan.require_countable(usize::BITS)?;
        Ok(plan)
    }

    /// Gives the kernels at some steps other shaders, which may need other scratch.
    pub(crate) fn replace(&mut self, shaders: Vec<(usize, Arc<codegen::Lowered>)>) {
        shaders
            .into_iter()
            .for_each(|(step, lowered)| self.kernels[step].code = Code::Shaders(lowered));
        self.memory =
            Memory::plan(&self.graph, &self.kernels, &self.schedule, self.memory.overlaps);
    }

    /// The kernels of each run, in the order in which they run. Those of a loop are listed once,
    /// and those of a branch whether or not it is taken.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The most memory that a run holds at once, on the GPU and the host together, with inputs,
    /// parameters, what is prepared from them, and the kernels' working memory.
    pub fn peak_bytes(&self) -> usize {
        usize::try_from(self.held_bytes()).unwrap_or(usize::MAX)
    }

    fn held_bytes(&self) -> u64 {
        let Memory { gpu, host, working_bytes, .. } = &self.memory;
        gpu.bytes() + host.bytes() + *working_bytes as u64 + self.preparation_bytes()
    }

    /// Refuses a plan whose memory cannot be counted in so many `bits`. Whatever runs a plan or
    /// reports on it adds its buffers' sizes in a `usize`.
    fn require_countable(&self, bits: u32) -> Result<()> {
        let (bytes, limit) = (u128::from(self.held_bytes()), 1 << bits);
        if bytes < limit {
            return Ok(());
        }
        let [needed, limit] = [bytes, limit].map(|bytes| bytes as f64 / f64::from(1 << 30));
        Err(Error::Memory(format!(
            "the program's weights, inputs and working memory total {needed:.2} GiB, and must \
             stay under {limit} GiB where sizes have {bits} bits, as in a browser; \
             use quantised weights or smaller inputs"
        )))
    }

    /// For refitting the cost model: all that the kernels get through, and what it expects of those
    /// that a GPU could take.
    #[doc(hidden)]
    pub fn estimate(&self) -> (Load, Estimate) {
        (self.kernels.iter().map(|kernel| Load::of(&kernel.region.graph)).sum(), self.estimate)
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.kernels.iter().any(Kernel::is_on_gpu)
    }

    /// The graph that the kernels are made from, in its text form. One with loops or branches is
    /// shown before its pieces are rewritten.
    pub fn to_ir(&self) -> String {
        if let Some(source) = &self.schedule.source {
            return source.to_string();
        }
        let nodes = self.preparation.as_deref().unwrap_or(self).graph.nodes.clone();
        ir::Graph { nodes, outputs: self.graph.outputs.clone() }.to_string()
    }

    /// Each distinct shader, in the order of first use. Each is a module of its own, under a
    /// comment.
    pub fn to_wgsl(&self) -> String {
        let shaders =
            self.all_kernels().flat_map(Kernel::shaders).map(|shader| shader.wgsl.as_str());
        Vec::from_iter(indexmap::IndexSet::<&str>::from_iter(shaders)).join("\n")
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Error, Numerics, Target, trace};

    #[test]
    fn memory_that_32_bits_cannot_count_is_an_error() {
        // Each input takes an eighth of a GiB, and so does its result.
        let plan = |inputs: usize| {
            let graph = trace(|t| {
                for name in (0..inputs).map(|number| number.to_string()) {
                    t.output(&name, t.input(&name, DType::F32, [1 << 25]).exp());
                }
            });
            graph.unwrap().plan(Target::WebGpu, Numerics::default()).unwrap()
        };
        assert!(plan(15).require_countable(32).is_ok());
        let Err(Error::Memory(cause)) = plan(16).require_countable(32) else { panic!("it fits") };
        assert!(cause.contains("total 4.00 GiB, and must stay under 4 GiB"), "{cause}");
    }
}
