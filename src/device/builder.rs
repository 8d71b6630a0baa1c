//! A device's options.

use super::{Device, Shared};
use crate::backend::cpu::Simd;
use crate::backend::gpu::{Connection, Fault, Gpu, Limits, adapter};
use crate::backend::threads::Threads;
use crate::backend::waiting::block;
use crate::{DeviceProfile, Error, Result, plan};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Where work may go. Every chain ends in the reference interpreter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A hardware GPU where that is faster, transfers included, and otherwise the host.
    /// If the GPU fails, its work goes down the chain.
    #[default]
    Auto,
    /// The GPU for all that the posture and its dtypes allow, however small. A software adapter
    /// will do. If there is none, or it cannot do such work, or it fails, that is an error.
    Gpu,
    /// The host alone.
    Cpu,
    /// The reference interpreter alone.
    Reference,
}

/// The options of a [`Device`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    pub(super) backend: Backend,
    adapter: Option<usize>,
    /// An application's device, in place of one to open.
    pub(crate) borrowed: Option<(wgpu::Adapter, Connection)>,
    allows_software: bool,
    limits: Limits,
    pub(super) threads: Option<usize>,
    chain: Option<Vec<String>>,
    thresholds: Vec<(String, f64)>,
    pub(super) tuning: Option<Duration>,
    pub(super) tuning_interval: Option<Duration>,
    cache: Option<PathBuf>,
    pub(super) binding_limit: Option<usize>,
    pub(super) layout: Option<usize>,
    pub(super) choices: plan::Choices,
    simd: Option<String>,
    fault: Option<Fault>,
    profile: Option<DeviceProfile>,
}

impl DeviceBuilder {
    /// Where work may go.
    pub fn backend(self, backend: Backend) -> Self {
        DeviceBuilder { backend, ..self }
    }

    /// Takes the adapter at this position in [`Device::adapters`], even a software one, in place of
    /// the first.
    pub fn adapter(self, position: usize) -> Self {
        DeviceBuilder { adapter: Some(position), ..self }
    }

    /// Lets [`Backend::Auto`] take a software adapter, and route to it as to any GPU.
    pub fn allow_software(self) -> Self {
        DeviceBuilder { allows_software: true, ..self }
    }

    /// How much of the GPU to use.
    pub fn limits(self, limits: Limits) -> Self {
        DeviceBuilder { limits, ..self }
    }

    /// How many threads the host may use. The default is one for each core. A browser has only the
    /// caller's.
    pub fn threads(self, threads: usize) -> Self {
        DeviceBuilder { threads: Some(threads), ..self }
    }

    /// Asks only these of [`Device::links`], in this order, before the reference.
    pub fn chain(self, links: impl IntoIterator<Item = impl Into<String>>) -> Self {
        DeviceBuilder { chain: Some(links.into_iter().map(Into::into).collect()), ..self }
    }

    /// Makes a link accept each kernel of at least so many flops and no other, whatever the cost
    /// model expects.
    pub fn threshold(mut self, link: &str, flops: f64) -> Self {
        self.thresholds.push((link.into(), flops));
        self
    }

    /// Has each compilation tune its kernels first, and start to time no further one after
    /// `budget`. Choices that are cached still apply.
    ///
    /// By default no compilation waits for tuning. A program that has run for a while is tuned in
    /// the background, and the next compilation takes those choices from the cache.
    ///
    /// Zero keeps to the untuned layouts and does not calibrate the GPU, and so gives the same bits
    /// each time on one device and driver. Nothing is tuned in a browser.
    pub fn tuning(self, budget: Duration) -> Self {
        DeviceBuilder { tuning: Some(budget), ..self }
    }

    /// For Gradloom's own tests and benchmarks: how long a program runs before each kernel that is
    /// tuned in the background.
    #[doc(hidden)]
    pub fn tuning_interval(self, interval: Duration) -> Self {
        DeviceBuilder { tuning_interval: Some(interval), ..self }
    }

    /// The folder for the probe's results, the tuner's choices and compiled pipelines. The default
    /// is `gradloom` in the user's cache folder.
    ///
    /// The driver runs what it finds there, so only those who are trusted may write to it.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        DeviceBuilder { cache: Some(folder.into()), ..self }
    }

    /// For Gradloom's own tests: cuts tensors at this size. An op that cannot be cut so small runs
    /// on the host.
    #[doc(hidden)]
    pub fn binding_limit(self, bytes: usize) -> Self {
        DeviceBuilder { binding_limit: Some(bytes), ..self }
    }

    /// For Gradloom's own tests: each kernel that has a layout of this number takes it, in place of
    /// the tuner's choice.
    #[doc(hidden)]
    pub fn layout(self, number: usize) -> Self {
        DeviceBuilder { layout: Some(number), ..self }
    }

    /// For Gradloom's own tests: plans for a GPU of this size and speed, whatever the real one's.
    #[doc(hidden)]
    pub fn profile(self, profile: DeviceProfile) -> Self {
        DeviceBuilder { profile: Some(profile), ..self }
    }

    /// For Gradloom's own benchmarks: plans without a group of choices, such as `layout`.
    #[doc(hidden)]
    pub fn without_choices(mut self, group: &str) -> Self {
        self.choices.without.push(group.into());
        self
    }

    /// For Gradloom's own tests: chooses kernels by prices with seeded noise.
    #[doc(hidden)]
    pub fn noisy_prices(mut self, seed: u64) -> Self {
        self.choices.noise = Some(seed);
        self
    }

    /// For Gradloom's own tests: uses this one of [`Device::simd_levels`], in place of the best.
    #[doc(hidden)]
    pub fn simd(self, level: &str) -> Self {
        DeviceBuilder { simd: Some(level.into()), ..self }
    }

    /// For Gradloom's own tests: makes the GPU fail.
    #[doc(hidden)]
    pub fn fault(self, fault: Fault) -> Self {
        DeviceBuilder { fault: Some(fault), ..self }
    }

    /// Opens the device. The first use of a GPU and its driver tests what shaders assume of them.
    pub fn open(self) -> Result<Device> {
        block(self.open_async())
    }

    /// [`DeviceBuilder::open`] for a browser, where asking for the GPU is a wait.
    pub async fn open_async(self) -> Result<Device> {
        self.choices.verify()?;
        let chain = Mutex::new(plan::entries(self.chain.as_deref(), &self.thresholds)?);
        let simd = if self.backend == Backend::Reference {
            Err(self.exclusion())
        } else {
            Ok(self.simd_level()?)
        };
        let threads = Threads::new(self.threads)?;
        let began = web_time::Instant::now();
        let gpu = self.gpu().await;
        if let Ok(gpu) = &gpu {
            tracing::debug!("opened {} in {:.2?}", gpu.description, began.elapsed());
        }
        let insists = self.backend == Backend::Gpu
            || (self.backend == Backend::Auto && self.adapter.is_some());
        match gpu {
            Err(cause) if insists => Err(Error::Device(cause)),
            gpu => {
                let prepared = Default::default();
                Ok(Device(Arc::new(Shared { gpu, simd, threads, chain, prepared, options: self })))
            }
        }
    }

    /// A software adapter is mostly for tests, so it has a cache only if it is to be tuned or is
    /// given one.
    pub(super) fn cache_folder(&self, is_software: bool) -> Option<PathBuf> {
        let has_default = !is_software || self.tuning.is_some_and(|budget| !budget.is_zero());
        let default = || Some(dirs::cache_dir().filter(|_| has_default)?.join("gradloom"));
        self.cache.clone().or_else(default)
    }

    /// `gpu` with the profile to plan for. Without tuning, no timing may shape a plan.
    fn profiled(&self, mut gpu: Gpu, adapter: &wgpu::Adapter) -> Gpu {
        let is_timed = self.tuning != Some(Duration::ZERO);
        match (self.profile, self.cache_folder(gpu.target.is_software)) {
            (Some(profile), _) => gpu.target.profile = profile,
            (None, Some(cache)) if is_timed => gpu.calibrate(adapter, &cache),
            _ => {}
        }
        gpu
    }

    fn exclusion(&self) -> String {
        format!("the backend is {}", self.backend)
    }

    fn simd_level(&self) -> Result<Simd> {
        let is_asked =
            |level: &Simd| self.simd.as_ref().is_none_or(|name| *name == level.to_string());
        let missing =
            || Error::Input(format!("this machine's SIMD levels are {:?}", Device::simd_levels()));
        Simd::available().into_iter().find(is_asked).ok_or_else(missing)
    }

    async fn gpu(&self) -> Result<Arc<Gpu>, String> {
        if matches!(self.backend, Backend::Cpu | Backend::Reference) {
            return Err(self.exclusion());
        }
        let gpu = async |adapter: &wgpu::Adapter, connection| {
            let DeviceBuilder { limits, binding_limit, fault, .. } = *self;
            let cache = self.cache_folder(adapter::is_software(adapter));
            let cache = cache.as_deref();
            let gpu = Gpu::open(adapter, connection, limits, binding_limit, fault, cache).await;
            Arc::new(self.profiled(gpu, adapter))
        };
        if let Some((adapter, connection)) = &self.borrowed {
            return Ok(gpu(adapter, connection.clone()).await);
        }
        let adapters = adapter::all().await;
        let position = self.adapter.unwrap_or(0);
        let adapter = adapters.get(position).ok_or_else(|| match adapters.len() {
            0 => "there is no GPU adapter".into(),
            count => format!("there is no GPU adapter {position}: the last is {}", count - 1),
        })?;
        let takes_software =
            self.backend == Backend::Gpu || self.allows_software || self.adapter.is_some();
        if adapter::is_software(adapter) && !takes_software {
            return Err("the only GPU adapter is software".into());
        }
        let connection = Connection::to(adapter, self.limits, self.fault).await;
        Ok(gpu(adapter, connection.map_err(|error| error.to_string())?).await)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
