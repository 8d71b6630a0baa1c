//! How large and how fast a GPU is, as a plain value.

use std::fmt;

/// The size and the speeds of a GPU, from which layouts and thresholds follow.
///
/// They are whole numbers, so that equal profiles give equal plans on every machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceProfile {
    /// Streaming multiprocessors, or whatever else runs whole workgroups side by side.
    pub cores: usize,
    /// The f32 operations a second of all cores, in chains of `fma` that wait for nothing else.
    pub flops: u64,
    /// Bytes a second that kernels read and write, some of which hit the shared cache.
    pub bandwidth: u64,
    /// What a dispatch that waits for the last one takes to start.
    pub dispatch_nanoseconds: u64,
    /// What it takes to submit work and wait for it.
    pub round_trip_nanoseconds: u64,
    /// Bytes a second from the host.
    pub upload: u64,
    /// Bytes a second to the host.
    pub download: u64,
    /// The operations a second that even an ill-suited kernel is taken to reach. It bounds the work
    /// in a submit, and decides nothing of a plan.
    pub assured_flops: u64,
}

const GIGA: u64 = 1_000_000_000;

impl DeviceProfile {
    /// An H100 or H200, to which the cost model and the tables of tile shapes are fitted.
    pub const LARGE: DeviceProfile = DeviceProfile {
        cores: 132,
        // Each core has 128 multiply-adds a cycle, at 1.7 GHz.
        flops: 132 * 128 * 2 * 1_700_000_000,
        bandwidth: 4700 * GIGA,
        dispatch_nanoseconds: 3700,
        round_trip_nanoseconds: 30_000,
        upload: 8 * GIGA,
        download: 7 * GIGA,
        assured_flops: 1000 * GIGA,
    };

    /// A guess at a laptop's integrated GPU.
    pub const SMALL: DeviceProfile = DeviceProfile {
        cores: 8,
        flops: 2000 * GIGA,
        bandwidth: 100 * GIGA,
        dispatch_nanoseconds: 7400,
        round_trip_nanoseconds: 120_000,
        assured_flops: 100 * GIGA,
        ..DeviceProfile::LARGE
    };

    /// The same kind of GPU with another number of cores, and memory in proportion.
    pub fn with_cores(self, cores: usize) -> DeviceProfile {
        let scaled = |rate: u64| rate * cores as u64 / self.cores as u64;
        DeviceProfile {
            cores,
            flops: scaled(self.flops),
            bandwidth: scaled(self.bandwidth),
            ..self
        }
    }

    /// Workgroups that keep it busy, so that they hide each other's waits: a power of two, between
    /// three and six for each core.
    pub fn enough_groups(&self) -> usize {
        (3 * self.cores).next_power_of_two()
    }

    /// Its time for work that memory bounds, and that takes [`DeviceProfile::LARGE`] this long.
    pub fn streaming_time(&self, on_large: usize) -> u64 {
        let slowness = DeviceProfile::LARGE.bandwidth as f64 / self.bandwidth as f64;
        (on_large as f64 * slowness) as u64
    }
}

impl fmt::Display for DeviceProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [flops, bandwidth, upload, download] =
            [self.flops, self.bandwidth, self.upload, self.download].map(|rate| rate as f64 / 1e9);
        let [dispatch, round_trip] =
            [self.dispatch_nanoseconds, self.round_trip_nanoseconds].map(|time| time as f64 / 1e3);
        write!(f, "{} cores, {flops:.0} GFLOP/s, {bandwidth:.0} GB/s, ", self.cores)?;
        write!(f, "dispatch {dispatch:.1} µs, round trip {round_trip:.0} µs, ")?;
        write!(f, "upload {upload:.1} GB/s, download {download:.1} GB/s")
    }
}
