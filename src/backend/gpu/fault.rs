//! Failures on request, for tests. Errors come from wgpu itself, so that what follows is what a
//! real one causes.

use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

/// For Gradloom's own tests: a failure of the GPU, and how many of its occasions pass before it
/// strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Fault {
    /// One shader does not compile.
    Compilation(u64),
    /// No further buffer can be allocated.
    Memory(u64),
    /// The device is destroyed right after a submit.
    Loss(u64),
    /// One dispatch is left out without a word, which only a check can find.
    Omission(u64),
    /// One command and the rest of its submit are left out without a word, as Metal does.
    Kill(u64),
}

impl FromStr for Fault {
    type Err = String;

    /// Reads such as `loss:2`.
    fn from_str(text: &str) -> Result<Fault, String> {
        match text.split_once(':').map(|(kind, count)| (kind, count.parse())) {
            Some(("compilation", Ok(count))) => Ok(Fault::Compilation(count)),
            Some(("memory", Ok(count))) => Ok(Fault::Memory(count)),
            Some(("loss", Ok(count))) => Ok(Fault::Loss(count)),
            Some(("omission", Ok(count))) => Ok(Fault::Omission(count)),
            Some(("kill", Ok(count))) => Ok(Fault::Kill(count)),
            _ => Err("write compilation:N, memory:N, loss:N, omission:N or kill:N".into()),
        }
    }
}

pub(super) struct Countdown {
    fault: Option<Fault>,
    occasions: AtomicU64,
}

impl Countdown {
    pub fn new(fault: Option<Fault>) -> Countdown {
        Countdown { fault, occasions: AtomicU64::new(0) }
    }

    pub fn spoils_shader(&self) -> bool {
        matches!(self.fault, Some(Fault::Compilation(count)) if self.next() == count)
    }

    pub fn refuses_memory(&self) -> bool {
        matches!(self.fault, Some(Fault::Memory(count)) if self.next() >= count)
    }

    pub fn loses_device(&self) -> bool {
        matches!(self.fault, Some(Fault::Loss(count)) if self.next() == count)
    }

    pub fn omits_dispatch(&self) -> bool {
        matches!(self.fault, Some(Fault::Omission(count)) if self.next() == count)
    }

    pub fn kills_submit(&self) -> bool {
        matches!(self.fault, Some(Fault::Kill(count)) if self.next() == count)
    }

    fn next(&self) -> u64 {
        self.occasions.fetch_add(1, Ordering::Relaxed)
    }
}
