//! Failures on request, for tests. Errors come from wgpu itself, so that what follows is what a
//! real one causes.

use super::flaws;
use gradloom_codegen::Assumption;
use std::borrow::Cow;
use std::ops::RangeInclusive;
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
    /// One of the probe's shaders does not compile. No fault above strikes the probe.
    Probe(u64),
    /// The driver miscompiles every shader, so that an assumption fails.
    Flaw(Assumption),
    /// The same for all but the probe's shaders.
    HiddenFlaw(Assumption),
    /// The adapter reports a range of subgroup sizes.
    SubgroupRange,
}

impl FromStr for Fault {
    type Err = String;

    /// Reads such as `loss:2` and `flaw:fma`.
    fn from_str(text: &str) -> Result<Fault, String> {
        match text.split_once(':') {
            Some(("flaw", name)) => return flaws::named(name).map(Fault::Flaw),
            Some(("hidden-flaw", name)) => return flaws::named(name).map(Fault::HiddenFlaw),
            None if text == "subgroup-range" => return Ok(Fault::SubgroupRange),
            _ => {}
        }
        match text.split_once(':').map(|(kind, count)| (kind, count.parse())) {
            Some(("compilation", Ok(count))) => Ok(Fault::Compilation(count)),
            Some(("memory", Ok(count))) => Ok(Fault::Memory(count)),
            Some(("loss", Ok(count))) => Ok(Fault::Loss(count)),
            Some(("omission", Ok(count))) => Ok(Fault::Omission(count)),
            Some(("kill", Ok(count))) => Ok(Fault::Kill(count)),
            Some(("probe", Ok(count))) => Ok(Fault::Probe(count)),
            _ => Err("write compilation:N, memory:N, loss:N, omission:N, kill:N, probe:N, \
                      flaw:NAME, hidden-flaw:NAME or subgroup-range"
                .into()),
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

    /// The fault as the probe meets it.
    pub fn fault_in_probe(&self) -> Option<Fault> {
        match self.fault? {
            Fault::Probe(count) => Some(Fault::Compilation(count)),
            flaw @ Fault::Flaw(_) => Some(flaw),
            _ => None,
        }
    }

    /// What the driver gets in place of a shader's source.
    pub fn source<'w>(&self, wgsl: &'w str) -> Cow<'w, str> {
        match self.fault {
            Some(Fault::Compilation(count)) if self.next() == count => "spoilt".into(),
            Some(Fault::Flaw(flaw) | Fault::HiddenFlaw(flaw)) => flaws::inject(flaw, wgsl).into(),
            _ => wgsl.into(),
        }
    }

    /// What the adapter reports in place of its `real` sizes. A driver that gives a program other
    /// subgroups than the probe is within its rights only if it reports a range.
    pub fn subgroup_sizes(&self, real: RangeInclusive<usize>) -> RangeInclusive<usize> {
        match self.fault {
            Some(Fault::SubgroupRange | Fault::HiddenFlaw(Assumption::SubgroupSize)) => {
                wgpu::MINIMUM_SUBGROUP_MIN_SIZE as usize..=wgpu::MAXIMUM_SUBGROUP_MAX_SIZE as usize
            }
            _ => real,
        }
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
