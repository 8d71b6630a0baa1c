//! The host's threads.

use super::waiting::IS_BROWSER;
use crate::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::{Arc, LazyLock};

/// Threads that run nothing but Gradloom's work. In rayon's global pool, a thread that waits for
/// part of a kernel could take up a user's task, which may want a parameter that the same thread
/// has locked.
#[derive(Clone)]
pub(crate) enum Threads {
    /// One for each core, started on first use, for all devices that ask for no other number.
    Shared,
    Own(Arc<ThreadPool>),
}

static SHARED: LazyLock<Result<ThreadPool>> = LazyLock::new(|| start(0));

fn start(count: usize) -> Result<ThreadPool> {
    let builder = ThreadPoolBuilder::new()
        .num_threads(count)
        .thread_name(|number| format!("gradloom-{number}"));
    builder
        .build()
        .map_err(|error| Error::Device(format!("cannot start the host's threads: {error}")))
}

impl Threads {
    pub fn new(count: Option<usize>) -> Result<Threads> {
        match count {
            Some(0) => Err(Error::Input("a device needs at least one thread".into())),
            Some(count) if !IS_BROWSER => Ok(Threads::Own(Arc::new(start(count)?))),
            _ => Ok(Threads::Shared),
        }
    }

    /// Does `work` on these threads, while the caller's only waits.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let pool = match self {
            // Where it cannot start threads, rayon does all on the caller's.
            _ if IS_BROWSER => return work(),
            Threads::Shared => SHARED.as_ref().map_err(Error::clone)?,
            Threads::Own(pool) => pool,
        };
        if rayon::current_thread_index().is_none() || pool.current_thread_index().is_some() {
            return pool.install(work);
        }
        // A worker of another pool would take up that pool's tasks while it waits.
        std::thread::scope(|scope| scope.spawn(|| pool.install(work)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Does `work` on these threads, while the caller's does its `own`, which may hold locks.
    pub fn run_during<T: Send, U>(
        &self,
        work: impl Fn() -> Result<T> + Sync,
        own: impl FnOnce() -> U,
    ) -> (Result<T>, U) {
        let work = || self.run(&work);
        if IS_BROWSER {
            return (work(), own());
        }
        std::thread::scope(|scope| match std::thread::Builder::new().spawn_scoped(scope, work) {
            Ok(thread) => {
                let own = own();
                (thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), own)
            }
            Err(_) => (work(), own()),
        })
    }
}
