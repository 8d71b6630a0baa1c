//! What a calibration has measured, and the profile that follows from it.

use gradloom_codegen::DeviceProfile;
use std::fmt;

/// Kernels get so much more bandwidth than a large copy, as some of their bytes hit the cache.
const CACHE_GAIN: f64 = 1.25;
/// The flops that count as much as a byte in a kernel's weight.
const FLOPS_A_BYTE: u64 = 16;
/// An ill-suited kernel is taken to be so many times slower than the device's peak.
const ILL_SUITED: u64 = 8;

/// Rates are by the second, and times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Readings {
    pub cores: usize,
    pub flops: f64,
    /// That of a copy.
    pub bandwidth: f64,
    pub dispatch: f64,
    pub round_trip: f64,
    pub upload: f64,
    pub download: f64,
    /// Whether the rate of arithmetic held from the first sample to the last.
    pub is_steady: bool,
    /// Whether the time stepped up where the cores ran out. If not, their number is a rough one.
    pub has_step: bool,
}

impl Readings {
    pub const NUMBERS: usize = 9;

    /// Whether the GPU may have been busy with other work, or at its idle clock.
    pub fn are_doubtful(&self) -> bool {
        let usual = DeviceProfile::LARGE.with_cores(self.cores).flops as f64;
        !self.is_steady || !self.has_step || 2.0 * self.flops < usual
    }

    /// The better of each, as a busy or idle GPU errs only to the slow side.
    pub fn or_better(self, other: Readings) -> Readings {
        let rank = |own: &Readings| (own.is_steady, own.has_step, own.flops);
        let sounder = if rank(&self) >= rank(&other) { self } else { other };
        Readings {
            flops: self.flops.max(other.flops),
            bandwidth: self.bandwidth.max(other.bandwidth),
            dispatch: self.dispatch.min(other.dispatch),
            round_trip: self.round_trip.min(other.round_trip),
            upload: self.upload.max(other.upload),
            download: self.download.max(other.download),
            ..sounder
        }
    }

    /// `presumed`, with each figure that these show to be far off. If `knows_cores`, its cores are
    /// the driver's count.
    pub fn correct(&self, presumed: DeviceProfile, knows_cores: bool) -> DeviceProfile {
        let presumed = if knows_cores { presumed } else { presumed.with_cores(self.cores) };
        // A driver that counts cores has cores of a known speed. If they read slower, the GPU was
        // busy or at a low clock: an idle H100 is at a fifth of its clock for longer than a
        // calibration takes. Any figure may then be better than it read, by up to that factor.
        let slack = if knows_cores { (presumed.flops as f64 / self.flops).max(1.0) } else { 1.0 };
        let rate = |presumed, read: f64| corrected(presumed, read, read * slack);
        let time = |presumed, read: f64| corrected(presumed, read * 1e9 / slack, read * 1e9);

        let flops = rate(presumed.flops, self.flops);
        let bandwidth = rate(presumed.bandwidth, self.bandwidth * CACHE_GAIN);
        let assured = flops.min(bandwidth.saturating_mul(FLOPS_A_BYTE)) / ILL_SUITED;
        DeviceProfile {
            cores: presumed.cores,
            flops,
            bandwidth,
            dispatch_nanoseconds: time(presumed.dispatch_nanoseconds, self.dispatch),
            round_trip_nanoseconds: time(presumed.round_trip_nanoseconds, self.round_trip),
            upload: rate(presumed.upload, self.upload),
            download: rate(presumed.download, self.download),
            // Heavier submits than a large GPU's would save nothing.
            assured_flops: assured.min(DeviceProfile::LARGE.assured_flops),
        }
    }

    pub fn to_numbers(self) -> [f64; Readings::NUMBERS] {
        let Readings { flops, bandwidth, dispatch, round_trip, upload, download, .. } = self;
        let [is_steady, has_step] = [self.is_steady, self.has_step].map(f64::from);
        [
            self.cores as f64,
            flops,
            bandwidth,
            dispatch,
            round_trip,
            upload,
            download,
            is_steady,
            has_step,
        ]
    }

    pub fn from_numbers(numbers: [f64; Readings::NUMBERS]) -> Readings {
        let [cores, flops, bandwidth, dispatch, round_trip, upload, download, is_steady, has_step] =
            numbers;
        let (cores, is_steady, has_step) = (cores as usize, is_steady != 0.0, has_step != 0.0);
        Readings {
            cores,
            flops,
            bandwidth,
            dispatch,
            round_trip,
            upload,
            download,
            is_steady,
            has_step,
        }
    }
}

/// A figure that lies between `least` and `most`, coarsely, so that noise seldom changes a plan. It
/// stays as `presumed` unless that is off by a factor of two, and is then scaled by a power of two.
fn corrected(presumed: u64, least: f64, most: f64) -> u64 {
    /// No GPU is further from another than this, and whole numbers have room for it.
    const MOST_DOUBLINGS: f64 = 10.0;
    let doublings = ((presumed as f64).clamp(least, most) / presumed as f64).log2();
    if doublings.abs() < 1.0 {
        return presumed;
    }
    (presumed as f64 * doublings.round().clamp(-MOST_DOUBLINGS, MOST_DOUBLINGS).exp2()) as u64
}

impl fmt::Display for Readings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let read = DeviceProfile {
            cores: self.cores,
            flops: self.flops as u64,
            bandwidth: self.bandwidth as u64,
            dispatch_nanoseconds: (self.dispatch * 1e9) as u64,
            round_trip_nanoseconds: (self.round_trip * 1e9) as u64,
            upload: self.upload as u64,
            download: self.download as u64,
            ..DeviceProfile::LARGE
        };
        write!(f, "{read}{}", if self.are_doubtful() { " (perhaps busy or idling)" } else { "" })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// About what an H100 has at its full clock.
    pub const WARM: Readings = Readings {
        cores: 132,
        flops: 62e12,
        bandwidth: 2600e9,
        dispatch: 2.5e-6,
        round_trip: 25e-6,
        upload: 9e9,
        download: 6e9,
        is_steady: true,
        has_step: true,
    };

    pub fn slowed(readings: Readings, factor: f64) -> Readings {
        Readings {
            flops: readings.flops / factor,
            bandwidth: readings.bandwidth / factor,
            dispatch: readings.dispatch * factor,
            round_trip: readings.round_trip * factor,
            ..readings
        }
    }

    #[test]
    fn a_large_gpu_keeps_its_profile_at_any_clock() {
        for factor in [0.9, 1.0, 1.4, 2.0, 3.0, 5.0, 8.0] {
            let readings = Readings { cores: 128, ..slowed(WARM, factor) };
            assert_eq!(readings.correct(DeviceProfile::LARGE, true), DeviceProfile::LARGE);
            assert_eq!(readings.are_doubtful(), factor >= 3.0);
        }
    }

    #[test]
    fn slow_memory_shows_at_any_clock() {
        for factor in [1.0, 5.0] {
            let readings = slowed(Readings { bandwidth: 900e9, ..WARM }, factor);
            let profile = readings.correct(DeviceProfile::LARGE, true);
            let bandwidth = DeviceProfile::LARGE.bandwidth / 4;
            assert_eq!(profile, DeviceProfile { bandwidth, ..DeviceProfile::LARGE });
        }
    }

    #[test]
    fn a_laptop_gets_its_own_profile_whatever_the_noise() {
        let laptop = Readings {
            cores: 3,
            flops: 0.2e12,
            bandwidth: 7e9,
            dispatch: 8e-6,
            round_trip: 0.5e-3,
            ..WARM
        };
        let expected = DeviceProfile {
            cores: 3,
            flops: 187_500_000_000,
            bandwidth: 9_375_000_000,
            round_trip_nanoseconds: 480_000,
            assured_flops: 18_750_000_000,
            ..DeviceProfile::SMALL
        };
        for noise in [0.85, 1.0, 1.15] {
            assert_eq!(slowed(laptop, noise).correct(DeviceProfile::SMALL, false), expected);
        }
    }
}
