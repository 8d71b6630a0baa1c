//! Where programs run.

mod builder;
mod prepared;

pub use builder::{Backend, DeviceBuilder};
pub(crate) use prepared::{PreparedValues, Recipe, Slot};

use crate::backend::cpu::Simd;
use crate::backend::gpu::{Counters, Findings, Gpu, Runs, adapter};
use crate::backend::threads::Threads;
use crate::backend::waiting::{IS_BROWSER, block};
use crate::plan::{Entry, LINKS, Link, Purpose, Residence, Setting, Sharing};
use crate::sync::lock;
use crate::tune::LateTuner;
use crate::{Error, Graph, Numerics, Plan, Result, Tensor};
use gradloom_codegen::{Assumption, Target};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a program runs before each kernel that is tuned late. Timing one takes the GPU about a
/// hundredth of that, and tuning gains a few hundredths.
const TUNING_INTERVAL: Duration = Duration::from_secs(10);

/// The backends that programs may use. Clones share them, and threads can share a device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    /// The GPU, or why there is none.
    gpu: Result<Arc<Gpu>, String>,
    /// The CPU's instructions, or why its links are not to be used.
    simd: Result<Simd, String>,
    threads: Threads,
    chain: Mutex<Vec<Entry>>,
    prepared: PreparedValues,
    options: DeviceBuilder,
}

/// What a plan must do without, each with the reason: what an earlier plan of its program met.
#[derive(Clone, Copy, Default)]
pub(crate) struct Setbacks<'r> {
    /// The whole GPU.
    pub gpu: Option<&'r str>,
    /// The size of subgroups that the probe found, where the driver chooses one for each pipeline.
    pub subgroup_size: Option<&'r str>,
}

impl Device {
    /// Options for a device, starting from those of [`Device::auto`].
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// The best GPU, if there is one, and the host.
    pub fn auto() -> Result<Device> {
        Device::builder().open()
    }

    /// The reference interpreter alone.
    pub fn reference() -> Device {
        Device::builder().backend(Backend::Reference).open().expect("it opens nothing")
    }

    /// A line on each GPU adapter of this machine, the preferred one first. A browser lists none.
    pub fn adapters() -> Vec<String> {
        let adapters = block(async { Result::<_>::Ok(adapter::all().await) }).unwrap_or_default();
        adapters.iter().map(|adapter| adapter::describe(&adapter.get_info())).collect()
    }

    /// The name of each link, in the order in which they are asked by default.
    pub fn links() -> Vec<&'static str> {
        LINKS.iter().map(|link| link.name).collect()
    }

    /// For Gradloom's own tests: the instruction sets that the CPU's kernels can use here, the best
    /// first.
    #[doc(hidden)]
    pub fn simd_levels() -> Vec<String> {
        Simd::available().iter().map(Simd::to_string).collect()
    }

    /// Whether work can go to a GPU: there is one, and it has not been lost.
    pub fn has_gpu(&self) -> bool {
        self.gpu().is_ok()
    }

    /// For Gradloom's own commands: a line on each thing that shaders may assume of the GPU, with
    /// what the probe found. Without a GPU there are none.
    #[doc(hidden)]
    pub fn findings(&self) -> Vec<String> {
        self.0.gpu.as_ref().map(|gpu| gpu.findings.lines(&gpu.target)).unwrap_or_default()
    }

    /// The plan that compiling `graph` would make, before tuning. Nothing is allocated.
    pub fn plan(&self, graph: &Graph, numerics: Numerics) -> Result<Plan> {
        let setbacks = Setbacks::default();
        self.plan_for(graph, numerics, Residence::Host, setbacks, None, Purpose::Inspection)
    }

    /// The same tensor, held on the GPU too if there is one, so that runs need not upload it.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        match self.gpu().map(|gpu| tensor.on(gpu)) {
            Ok(Err(Error::Device(cause))) if !self.is_strict() => {
                tracing::warn!("{cause}; the tensor stays on the host");
                Ok(tensor.clone())
            }
            Ok(outcome) => outcome,
            Err(cause) => self.go_without(cause).map(|()| tensor.clone()),
        }
    }

    /// Blocks until every run that has been started is done. It is an error if the GPU is lost
    /// meanwhile, or if a run has failed an [assertion](crate::Tracer::assert) and no call has said
    /// so yet.
    pub fn wait(&self) -> Result<()> {
        block(self.wait_async())
    }

    /// [`Device::wait`] without blocking.
    pub async fn wait_async(&self) -> Result<()> {
        match self.gpu() {
            Ok(gpu) => gpu.reporting_failure(Runs::All, gpu.confirm()).await,
            Err(cause) => self.go_without(cause),
        }
    }

    /// For Gradloom's own commands: a line on the GPU's profile, and one on its calibration.
    #[doc(hidden)]
    pub fn profile_lines(&self) -> Vec<String> {
        let Ok(gpu) = &self.0.gpu else { return Vec::new() };
        let readings = gpu.readings.map_or("none".into(), |readings| readings.to_string());
        vec![format!("profile: {}", gpu.target.profile), format!("calibration: {readings}")]
    }

    /// What the GPU has done so far.
    pub fn counters(&self) -> Counters {
        self.0.gpu.as_ref().map(|gpu| *gpu.counters()).unwrap_or_default()
    }

    /// The plan for inputs of this residence.
    pub(crate) fn plan_for(
        &self,
        graph: &Graph,
        numerics: Numerics,
        inputs: Residence,
        setbacks: Setbacks<'_>,
        sharing: Option<&Sharing>,
        purpose: Purpose,
    ) -> Result<Plan> {
        let (gpu, findings) = match self.gpu().and_then(|gpu| setbacks.leave_of(gpu)) {
            Ok((target, findings)) => (Ok(target), findings),
            Err(cause) => {
                (self.go_without(cause).map(|()| Err(cause.into()))?, Findings::default())
            }
        };
        let chain = lock(&self.0.chain).clone();
        self.threads().run(|| {
            let setting = Setting {
                chain,
                gpu,
                findings,
                simd: self.0.simd.clone(),
                threads: rayon::current_num_threads(),
                inputs,
                has_thresholds: !self.is_strict(),
                is_strict: self.is_strict() && self.0.options.binding_limit.is_none(),
                choices: self.0.options.choices.clone(),
                purpose,
                sharing: sharing.cloned(),
            };
            Plan::new(&graph.ir, numerics, &setting)
        })
    }

    /// Whether the user has asked for each kernel's layout to be chosen for its very shape.
    pub(crate) fn tunes_up_front(&self) -> bool {
        let options = &self.0.options;
        options.layout.is_some() || options.tuning.is_some_and(|budget| !budget.is_zero())
    }

    /// Chooses the layouts of a new plan, and gives the tuner for any that are left until it has
    /// run for a while. Call it on the device's threads.
    pub(crate) fn tune(&self, plan: &mut Plan, gpu: &Arc<Gpu>) -> Option<LateTuner> {
        let options = &self.0.options;
        if let Some(number) = options.layout {
            let lowered =
                plan.kernels.iter().map(|kernel| kernel.lower(&gpu.target, number).map(Arc::new));
            plan.replace(
                lowered.enumerate().filter_map(|(step, lowered)| Some((step, lowered?))).collect(),
            );
            return None;
        }
        let folder = options.cache_folder(gpu.target.is_software);
        match options.tuning {
            _ if IS_BROWSER => None,
            Some(Duration::ZERO) => None,
            Some(budget) => {
                crate::tune::tune(plan, gpu, budget, folder.as_deref());
                None
            }
            None => {
                let interval = options.tuning_interval.unwrap_or(TUNING_INTERVAL);
                LateTuner::new(plan, gpu, interval, &folder?)
            }
        }
    }

    /// Keeps later plans from using a link.
    pub(crate) fn mark(&self, link: &Link, reason: &str) {
        for entry in lock(&self.0.chain).iter_mut().filter(|entry| entry.link.name == link.name) {
            entry.failure = Some(reason.into());
        }
    }

    /// The same hardware, with a chain that lacks a link.
    #[cfg(feature = "suite")]
    pub(crate) fn without(&self, link: &str) -> Result<Device> {
        let device = self.with_options(self.0.options.clone())?;
        lock(&device.0.chain).retain(|entry| entry.link.name != link);
        Ok(device)
    }

    /// For Gradloom's own benchmarks: the same hardware, without some groups of choices.
    #[cfg(feature = "suite")]
    #[doc(hidden)]
    pub fn without_choices(&self, groups: &[&str]) -> Result<Device> {
        let options = self.0.options.clone();
        self.with_options(groups.iter().fold(options, |own, group| own.without_choices(group)))
    }

    /// A device that shares this one's GPU, and so the tensors that are there.
    #[cfg(feature = "suite")]
    fn with_options(&self, options: DeviceBuilder) -> Result<Device> {
        let Shared { gpu, simd, chain, .. } = &*self.0;
        Ok(Device(Arc::new(Shared {
            gpu: gpu.clone(),
            simd: simd.clone(),
            threads: Threads::new(options.threads)?,
            chain: Mutex::new(lock(chain).clone()),
            prepared: PreparedValues::default(),
            options,
        })))
    }

    /// Whether a failure of the GPU is an error, and no reason to go down the chain.
    pub(crate) fn is_strict(&self) -> bool {
        self.0.options.backend == Backend::Gpu
    }

    #[cfg(feature = "wgpu-31")]
    pub(crate) fn is_borrowed(&self) -> bool {
        self.0.options.borrowed.is_some()
    }

    /// The GPU, or why there is none or it can no longer be used.
    pub(crate) fn gpu(&self) -> Result<&Arc<Gpu>, &str> {
        let gpu = self.0.gpu.as_ref().map_err(String::as_str)?;
        gpu.failure().map_or(Ok(gpu), Err)
    }

    pub(crate) fn threads(&self) -> &Threads {
        &self.0.threads
    }

    pub(crate) fn prepared(&self) -> &PreparedValues {
        &self.0.prepared
    }

    fn go_without(&self, cause: &str) -> Result<()> {
        if self.is_strict() { Err(Error::Device(cause.into())) } else { Ok(()) }
    }
}

impl<'r> Setbacks<'r> {
    /// What is left of `gpu` to plan for.
    fn leave_of(self, gpu: &Gpu) -> Result<(Target, Findings), &'r str> {
        match (self.gpu, self.subgroup_size) {
            (Some(cause), _) => Err(cause),
            (None, Some(cause)) => {
                let findings = gpu.findings.with_failure(Assumption::SubgroupSize, cause);
                Ok((gpu.target.with_any_subgroups(), findings))
            }
            (None, None) => Ok((gpu.target.clone(), gpu.findings.clone())),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu() {
            Ok(gpu) => f.write_str(&gpu.description),
            Err(cause) => write!(f, "the host ({cause})"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
