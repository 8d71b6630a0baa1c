//! The calibrations of one adapter and driver so far, in the cache, and when to take another.
//!
//! A sound one is final. A doubtful one is repeated later, when the GPU may be in another state.

use super::readings::Readings;
use crate::Result;
use crate::backend::gpu::adapter_files::AdapterFiles;
use std::time::Duration;

/// It changes whenever the readings come to mean something else.
const KEY: &[u8] = b"calibration 1";
/// Whatever disturbed a calibration is likely to disturb one right after it.
const PAUSE: Duration = Duration::from_secs(3600);
/// A GPU that is doubtful so often is taken to be as it seems.
const MOST_CALIBRATIONS: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct History {
    best: Readings,
    calibrations: u32,
    /// When the last one was, since the epoch.
    last: Duration,
}

impl History {
    pub fn load(files: &AdapterFiles) -> Option<History> {
        let numbers: Vec<f64> = files.load(KEY, Readings::NUMBERS + 2)?;
        let (&readings, &[calibrations, last]) = numbers.split_first_chunk()? else { return None };
        Some(History {
            best: Readings::from_numbers(readings),
            calibrations: calibrations as u32,
            last: Duration::from_secs(last as u64),
        })
    }

    /// The history in `files`, after a calibration by `measure` if one is due `now`.
    pub fn update(
        files: &AdapterFiles,
        now: Duration,
        measure: impl FnOnce() -> Result<Readings>,
    ) -> Option<History> {
        let known = History::load(files);
        let is_due = known.is_none_or(|own| !own.is_final() && now.abs_diff(own.last) >= PAUSE);
        // With nowhere to keep its readings, each process would plan by its own.
        if !is_due || !files.can_store() {
            return known;
        }
        let measured = measure().inspect_err(|cause| tracing::debug!("cannot calibrate: {cause}"));
        let Ok(readings) = measured else { return known };
        let history = History {
            best: known.map_or(readings, |own| own.best.or_better(readings)),
            calibrations: known.map_or(0, |own| own.calibrations) + 1,
            last: now,
        };
        let rest = [history.calibrations.into(), now.as_secs() as f64];
        if let Err(cause) = files.store(KEY, &[&history.best.to_numbers()[..], &rest].concat()) {
            tracing::debug!("cannot keep the calibration: {cause}");
        }
        Some(history)
    }

    pub fn best(&self) -> &Readings {
        &self.best
    }

    /// Readings that are not steady say little, and serve only when no better ones will come.
    pub fn is_usable(&self) -> bool {
        self.best.is_steady || self.is_final()
    }

    fn is_final(&self) -> bool {
        !self.best.are_doubtful() || self.calibrations >= MOST_CALIBRATIONS
    }
}

#[cfg(test)]
mod tests {
    use super::super::readings::tests::{WARM, slowed};
    use super::*;
    use std::path::Path;

    fn files(cache: &Path, version: &str) -> AdapterFiles {
        let kind = wgpu::AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, wgpu::Backend::Vulkan);
        AdapterFiles::new(cache, &wgpu::AdapterInfo { driver_info: version.into(), ..kind })
            .unwrap()
    }

    /// The best readings after opening a device at `hour`, on a GPU that would read as `state`.
    fn open(files: &AdapterFiles, hour: u32, state: Readings) -> Option<Readings> {
        let history = History::update(files, PAUSE * hour, || Ok(state));
        history.filter(History::is_usable).map(|own| own.best)
    }

    #[test]
    fn a_sound_calibration_is_final_for_its_driver() {
        let cache = tempfile::tempdir().unwrap();
        let faster = slowed(WARM, 0.5);
        assert_eq!(open(&files(cache.path(), "1"), 0, WARM), Some(WARM));
        assert_eq!(open(&files(cache.path(), "1"), 9, faster), Some(WARM));
        assert_eq!(open(&files(cache.path(), "2"), 9, faster), Some(faster));
    }

    #[test]
    fn an_idle_gpu_is_calibrated_again_after_a_pause() {
        let cache = tempfile::tempdir().unwrap();
        let (files, idle) = (files(cache.path(), "1"), slowed(WARM, 5.0));
        assert_eq!(open(&files, 0, idle), Some(idle));
        assert_eq!(open(&files, 0, WARM), Some(idle));
        assert_eq!(open(&files, 1, WARM), Some(WARM));
    }

    #[test]
    fn a_gpu_that_is_never_steady_gets_the_best_of_a_few_calibrations() {
        let cache = tempfile::tempdir().unwrap();
        let files = files(cache.path(), "1");
        let busy = |factor| Readings { is_steady: false, ..slowed(WARM, factor) };
        assert_eq!(open(&files, 0, busy(3.0)), None);
        assert_eq!(open(&files, 1, busy(2.0)), None);
        assert_eq!(open(&files, 2, busy(4.0)), Some(busy(2.0)));
        assert_eq!(open(&files, 3, WARM), Some(busy(2.0)));
    }

    #[test]
    fn nothing_is_measured_that_cannot_be_kept() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(open(&files(not_a_folder.path(), "1"), 0, WARM), None);
    }
}
