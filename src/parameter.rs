//! Named tensors that outlive runs.

use crate::sync::lock;
use crate::{DType, Error, Result, Tensor};
use gradloom_ir::Type;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

/// A weight or other state. Clones share it, and so do all programs that use it.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) name: Arc<str>,
    pub(crate) ty: Type,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
struct State {
    /// The value, unless a run failed while it was being overwritten.
    value: Result<Tensor>,
    version: Version,
}

/// When a parameter was last written, by a clock that all parameters share.
///
/// A write is later than all before it. So the latest version among some parameters, read while all
/// are locked, changes whenever any of them does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u64);

impl Version {
    fn next() -> Version {
        static CLOCK: AtomicU64 = AtomicU64::new(1);
        Version(CLOCK.fetch_add(1, Ordering::Relaxed))
    }
}

/// A parameter that nobody else can read or write.
pub(crate) struct Lock<'p>(MutexGuard<'p, State>);

impl Lock<'_> {
    pub fn value(&self) -> Result<Tensor> {
        self.0.value.clone()
    }

    pub fn version(&self) -> Version {
        self.0.version
    }

    pub fn set(&mut self, value: Result<Tensor>) {
        *self.0 = State { value, version: Version::next() };
    }

    /// The tensor, to be replaced only by one with the same elements in other places.
    pub fn copies(&mut self) -> Result<&mut Tensor> {
        self.0.value.as_mut().map_err(|error| error.clone())
    }
}

impl Parameter {
    /// A parameter that starts as `value`. Within one graph, each name must mean one parameter.
    pub fn new(name: &str, value: Tensor) -> Parameter {
        Parameter {
            name: name.into(),
            ty: value.ty().clone(),
            state: Arc::new(Mutex::new(State { value: Ok(value), version: Version::next() })),
        }
    }

    /// The name in graphs and files.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The value now. Later updates do not change the tensor that is returned.
    pub fn get(&self) -> Result<Tensor> {
        self.lock().value()
    }

    /// Replaces the value with one of the same dtype and shape.
    pub fn set(&self, value: Tensor) -> Result<()> {
        if *value.ty() != self.ty {
            return Err(Error::Input(format!(
                "parameter {:?} is {}, not {}",
                self.name,
                self.ty,
                value.ty()
            )));
        }
        self.lock().set(Ok(value));
        Ok(())
    }

    pub(crate) fn lock(&self) -> Lock<'_> {
        Lock(lock(&self.state))
    }

    /// Locks all at once, so that their values come from one step of a program on another thread.
    pub(crate) fn lock_all<'p>(parameters: impl Iterator<Item = &'p Parameter>) -> Vec<Lock<'p>> {
        // Everyone takes locks in the order of their addresses, so that nobody waits in a circle.
        let mut ranked = Vec::from_iter(parameters.enumerate());
        ranked.sort_unstable_by_key(|(_, parameter)| parameter.address());
        let mut locks =
            Vec::from_iter(ranked.into_iter().map(|(at, parameter)| (at, parameter.lock())));
        locks.sort_unstable_by_key(|&(at, _)| at);
        locks.into_iter().map(|(_, lock)| lock).collect()
    }

    /// The values of all at one moment.
    pub(crate) fn snapshot<'p>(
        parameters: impl Iterator<Item = &'p Parameter>,
    ) -> Result<Vec<Tensor>> {
        Parameter::lock_all(parameters).iter().map(Lock::value).collect()
    }

    /// `error`, under this parameter's name if it says that the value is lost.
    pub(crate) fn blame(&self, error: Error) -> Error {
        if let Error::Lost(cause) = error {
            Error::Lost(format!("parameter {:?}: {cause}", self.name))
        } else {
            error
        }
    }

    /// A number that no other parameter has while this one lives.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.state).addr()
    }

    /// Whether both are handles to one parameter.
    pub(crate) fn is(&self, other: &Parameter) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }
}
