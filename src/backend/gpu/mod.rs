//! The wgpu runtime.

pub(crate) mod adapter;
mod adapter_files;
mod commands;
mod completion;
// Where wgpu has Vulkan.
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod compute_queue;
mod connection;
mod counters;
mod encoder;
mod errors;
mod executable;
mod fault;
mod flaws;
mod gates;
mod pipeline_files;
mod pipelines;
mod probe;
mod profile;
mod queue;
mod sizes;
mod staging;
mod status;
mod timing;
mod transfer;
mod waves;

pub use adapter::Limits;
pub(crate) use connection::Connection;
pub use counters::Counters;
pub(crate) use executable::{Argument, Call, Executable, IdleFrames, Run, Step};
pub use fault::Fault;
pub(crate) use pipelines::Pipelines;
pub(crate) use probe::Findings;
pub(crate) use status::{Decode, Runs, STATUS_FIELD_BYTES, Status};
pub(crate) use timing::{Rival, Trial};
pub(crate) use transfer::Resident;

use super::waiting::IS_BROWSER;
use crate::sync::lock;
use fault::Countdown;
use gradloom_codegen::Target;
use pipeline_files::PipelineFiles;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

/// A buffer that is free for other use once nobody else holds it.
pub(crate) type Buffer = Arc<wgpu::Buffer>;

/// An open adapter.
pub(crate) struct Gpu {
    pub description: String,
    /// What the tuner's choices hold for. An application's device may have another kind of queue.
    pub identity: String,
    /// What kernels may rely on, by the adapter's claims and the probe's findings.
    pub target: Target,
    pub findings: Findings,
    /// What its calibration measured, if it has had one.
    pub readings: Option<profile::Readings>,
    /// Whether a thread may sleep to pace the GPU, or to reuse staging memory. A frame and a
    /// browser's task may not.
    may_stall: bool,
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipelines: pipelines::Cache,
    pipeline_files: Option<Arc<PipelineFiles>>,
    staging: staging::Pool,
    statuses: status::Statuses,
    /// That no submit was killed, where the driver would not say so.
    proof: Option<Arc<completion::Proof>>,
    counters: Mutex<Counters>,
    /// How many submits are known to be done.
    finished: AtomicU64,
    /// Why the device can no longer be trusted.
    failure: Arc<OnceLock<String>>,
    late: errors::Late,
    countdown: Countdown,
}

impl Gpu {
    /// It keeps the probe's results in the folder `cache`, and its pipelines too if the driver
    /// allows that.
    pub async fn open(
        adapter: &wgpu::Adapter,
        Connection { device, queue, failure, is_own }: Connection,
        limits: Limits,
        binding_limit: Option<usize>,
        fault: Option<Fault>,
        cache: Option<&Path>,
    ) -> Gpu {
        let countdown = Countdown::new(fault);
        let subgroup_sizes = countdown.subgroup_sizes(adapter::subgroup_sizes(adapter));
        let mut target = adapter::target(adapter, &device, limits, &subgroup_sizes);
        target.binding_bytes =
            binding_limit.map_or(target.binding_bytes, |limit| limit.min(target.binding_bytes));
        let description = adapter::describe(&adapter.get_info());
        let pipeline_files = cache
            .filter(|_| device.features().contains(wgpu::Features::PIPELINE_CACHE))
            .map(|cache| Arc::new(PipelineFiles::new(cache, &description)));
        let mut gpu = Gpu {
            identity: format!("{description}, {}", if is_own { "own" } else { "borrowed" }),
            description,
            target,
            findings: Findings::default(),
            readings: None,
            may_stall: is_own && !IS_BROWSER,
            device,
            queue,
            pipelines: Default::default(),
            pipeline_files,
            staging: Default::default(),
            statuses: Default::default(),
            counters: Default::default(),
            finished: Default::default(),
            failure,
            proof: completion::Proof::if_needed(adapter, fault),
            late: Default::default(),
            countdown,
        };
        gpu.findings = gpu.probe(&adapter.get_info(), subgroup_sizes, cache).await;
        gpu.target = gpu.findings.applied_to(&gpu.target);
        gpu
    }

    /// The same device and queue, for work that leaves no trace in this one's counters, pipelines
    /// or staging memory.
    pub fn apart(&self) -> Gpu {
        Gpu {
            identity: self.identity.clone(),
            description: self.description.clone(),
            target: self.target.clone(),
            findings: self.findings.clone(),
            readings: self.readings,
            may_stall: self.may_stall,
            device: self.device.clone(),
            queue: self.queue.clone(),
            pipelines: Default::default(),
            pipeline_files: self.pipeline_files.clone(),
            staging: Default::default(),
            statuses: Default::default(),
            counters: Default::default(),
            finished: Default::default(),
            failure: self.failure.clone(),
            proof: self.proof.clone(),
            late: Default::default(),
            countdown: Countdown::new(None),
        }
    }

    /// Whether another thread can time kernels between a program's submits. That takes the GPU's
    /// own clock, and a queue on which no application's frames wait.
    pub fn can_time_beside_runs(&self) -> bool {
        self.may_stall && self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
    }

    /// The bytes of all that has been allocated and not freed, where the driver tells.
    #[cfg(feature = "suite")]
    pub fn allocated_bytes(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_allocated_bytes)
    }

    pub fn counters(&self) -> MutexGuard<'_, Counters> {
        lock(&self.counters)
    }
}
