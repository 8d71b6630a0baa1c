//! The profile of an adapter.

use super::Gpu;
use gradloom_codegen::DeviceProfile;
use std::time::Duration;
use wgpu::{Adapter, DeviceType};

/// An operating system may reset a GPU that spends two seconds on one submit.
const LONGEST_SUBMIT: Duration = Duration::from_millis(100);

/// What is taken for true of an adapter of this kind.
pub(super) fn presumed(adapter: &Adapter) -> DeviceProfile {
    match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => DeviceProfile::LARGE,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => {
            DeviceProfile { assured_flops: 100_000_000_000, ..DeviceProfile::LARGE }
        }
        DeviceType::Cpu => DeviceProfile { assured_flops: 5_000_000_000, ..DeviceProfile::LARGE },
    }
}

impl Gpu {
    /// The weight of kernels after which a submit ends.
    pub(super) fn heaviest_submit(&self) -> u64 {
        (self.target.profile.assured_flops as f64 * LONGEST_SUBMIT.as_secs_f64()) as u64
    }

    /// How long kernels of this `weight` take if they suit the device ill.
    pub fn longest_time(&self, weight: u64) -> Duration {
        Duration::from_secs_f64(weight as f64 / self.target.profile.assured_flops as f64)
    }
}
