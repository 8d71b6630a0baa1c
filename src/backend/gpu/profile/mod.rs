//! The profile of an adapter: presumed from its kind and from what its driver tells, and then
//! corrected by a calibration, which is kept in the cache.

mod calibration;
// Where wgpu has Vulkan.
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod cores;
mod history;
mod readings;

pub(crate) use readings::Readings;

use super::Gpu;
use super::adapter_files::AdapterFiles;
use crate::sync::lock;
use gradloom_codegen::DeviceProfile;
use history::History;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};
use wgpu::{Adapter, DeviceType};

/// An operating system may reset a GPU that spends two seconds on one submit.
const LONGEST_SUBMIT: Duration = Duration::from_millis(100);

/// The cores of a discrete GPU whose driver does not tell: those of a middling one.
const DISCRETE_CORES: usize = 48;
/// An adapter of unknown kind, as in a browser. Layouts for too many cores cost less than those for
/// too few, and so it has more than its rates suggest.
const UNKNOWN: DeviceProfile = DeviceProfile {
    cores: 32,
    flops: 2 * DeviceProfile::SMALL.flops,
    bandwidth: 2 * DeviceProfile::SMALL.bandwidth,
    ..DeviceProfile::SMALL
};
/// A software adapter is for tests. It plans as the described targets do, whatever the machine, so
/// that tests reach the kernels of a large GPU. Only its submits are sized for a CPU.
const SOFTWARE: DeviceProfile =
    DeviceProfile { assured_flops: 5_000_000_000, ..DeviceProfile::LARGE };

/// The profile that depends on no clock.
pub(super) fn presumed(adapter: &Adapter) -> DeviceProfile {
    let (usual, cores) = match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => (DeviceProfile::LARGE, DISCRETE_CORES),
        DeviceType::IntegratedGpu => (DeviceProfile::SMALL, DeviceProfile::SMALL.cores),
        DeviceType::VirtualGpu | DeviceType::Other => {
            return reported_cores(adapter)
                .map_or(UNKNOWN, |own| DeviceProfile::SMALL.with_cores(own));
        }
        DeviceType::Cpu => return SOFTWARE,
    };
    usual.with_cores(reported_cores(adapter).unwrap_or(cores))
}

fn reported_cores(adapter: &Adapter) -> Option<usize> {
    #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
    if let Some(cores) = cores::reported(adapter) {
        return Some(cores);
    }
    let _ = adapter;
    None
}

impl Gpu {
    /// Corrects the presumed profile by the calibration in `cache`, which is taken first if it is
    /// due. An application's device only reads it, as its frames would be held up and be timed too.
    pub fn calibrate(&mut self, adapter: &Adapter, cache: &Path) {
        /// Threads that open devices at once would disturb each other's timing.
        static TURN: Mutex<()> = Mutex::new(());

        let files = AdapterFiles::new(cache, &adapter.get_info());
        let Some(files) = files.filter(|_| !self.target.is_software) else { return };
        let history = if self.may_stall {
            let _turn = lock(&TURN);
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            History::update(&files, now, || {
                let began = Instant::now();
                let readings = calibration::measure(&self.apart())?;
                tracing::debug!("calibrated the GPU in {:.2?}: {readings}", began.elapsed());
                Ok(readings)
            })
        } else {
            History::load(&files)
        };
        self.readings = history.map(|own| *own.best());
        if let Some(history) = history.filter(History::is_usable) {
            let knows_cores = reported_cores(adapter).is_some();
            self.target.profile = history.best().correct(self.target.profile, knows_cores);
        }
    }

    /// The weight of kernels after which a submit ends.
    pub(super) fn heaviest_submit(&self) -> u64 {
        (self.target.profile.assured_flops as f64 * LONGEST_SUBMIT.as_secs_f64()) as u64
    }

    /// How long kernels of this `weight` take if they suit the device ill.
    pub fn longest_time(&self, weight: u64) -> Duration {
        Duration::from_secs_f64(weight as f64 / self.target.profile.assured_flops as f64)
    }
}

/// It runs on any adapter, and says nothing of the times.
#[test]
fn a_calibration_runs_and_leaves_no_trace() {
    let device = crate::Device::builder().backend(crate::Backend::Gpu).open().unwrap();
    let gpu = device.gpu().unwrap();
    let readings = calibration::measure(&gpu.apart()).unwrap();
    let [figures @ .., _, _] = readings.to_numbers();
    assert!(figures.iter().all(|&own| own > 0.0 && own.is_finite()), "{readings}");
    assert_eq!(device.counters(), Default::default());
}
