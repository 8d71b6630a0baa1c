//! The wgpu runtime.

pub(crate) mod adapter;
mod connection;
mod executable;
mod fault;
mod pipelines;
mod queue;
mod staging;
mod timing;
mod transfer;

pub(crate) use executable::{Executable, Run};
pub use fault::Fault;
pub(crate) use timing::{Rival, Trial};
pub(crate) use transfer::Resident;

use crate::{Counters, Error, Limits, Result};
use connection::Connection;
use fault::Countdown;
use gradloom_codegen::Target;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// A buffer that is free for other use once nobody else holds it.
pub(crate) type Buffer = Arc<wgpu::Buffer>;

/// An open adapter.
pub(crate) struct Gpu {
    pub description: String,
    pub target: Target,
    /// The weight of kernels after which a submit ends.
    heaviest_submit: u64,
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipelines: pipelines::Cache,
    staging: staging::Pool,
    counters: Mutex<Counters>,
    /// How many submits are known to be done.
    finished: AtomicU64,
    /// Why the device can no longer be trusted.
    failure: Arc<OnceLock<String>>,
    countdown: Countdown,
}

impl Gpu {
    pub fn open(
        adapter: &wgpu::Adapter,
        limits: Limits,
        binding_limit: Option<usize>,
        fault: Option<Fault>,
    ) -> Result<Gpu> {
        let (features, required, mut target) = adapter::request(adapter, limits);
        target.binding_bytes = binding_limit.map_or(target.binding_bytes, |limit| limit.min(target.binding_bytes));
        let is_doomed = matches!(fault, Some(Fault::Loss(_)));
        let Connection { device, queue, failure } = Connection::get(adapter, features, required, !is_doomed)?;
        let (description, heaviest_submit) =
            (adapter::describe(&adapter.get_info()), adapter::heaviest_submit(adapter));
        let ((pipelines, staging, counters, finished), countdown) = (Default::default(), Countdown::new(fault));
        Ok(Gpu {
            description,
            target,
            heaviest_submit,
            device,
            queue,
            pipelines,
            staging,
            counters,
            finished,
            failure,
            countdown,
        })
    }

    pub fn counters(&self) -> MutexGuard<'_, Counters> {
        lock(&self.counters)
    }

    /// Why the device can no longer be trusted, if that is so.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    fn health(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |cause| Err(Error::Device(cause.into())))
    }

    /// Calls wgpu in `work`, and returns its errors as failures to do `what`.
    fn attempt<T>(&self, what: impl FnOnce() -> String, work: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.health()?;
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        self.health()?;
        let Some(error) = errors.first() else { return Ok(value) };
        // wgpu spreads a message over indented lines.
        let cause = Vec::from_iter(error.to_string().split_whitespace().map(String::from)).join(" ");
        Err(Error::Device(format!("the GPU cannot {}: {cause}", what())))
    }
}

/// Locks a mutex whose contents are valid whenever it is unlocked, even by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
