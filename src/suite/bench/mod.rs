//! Checking and then timing the rows of the suite.

mod checks;
mod int4;
mod resnet;
mod rows;
mod training;

use crate::backend::waiting::IS_BROWSER;
use crate::suite::Outcome;
use crate::suite::inputs::{Inputs, named};
use crate::{Device, Numerics, Profile};
use rows::{Checked, Work};
pub use rows::{ROWS, Row};
use serde::Serialize;
use std::time::Duration;
use web_time::Instant;

/// How long a row runs untimed, so that the device's clocks settle.
const WARM_UP: Duration = Duration::from_secs(1);
/// How long it is then timed, if that allows `LEAST_RUNS`.
const TIMED: Duration = Duration::from_millis(250);
const LEAST_RUNS: usize = 5;
/// A browser takes milliseconds to report that work is done, so there one wait covers runs that last about this long.
const BATCH: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub struct Timing {
    pub name: &'static str,
    pub median_ms: f64,
    pub runs: usize,
    pub rate: f64,
    pub unit: &'static str,
    pub dispatches: usize,
    /// From making the weights to the end of the first run.
    pub first_ms: f64,
    pub planned_bytes: usize,
    #[serde(skip)]
    pub profile: Option<Profile>,
}

impl Row {
    /// Checks the row and times it on `device`. Smaller programs are checked on `checker`, which has no thresholds.
    pub async fn time(&self, device: &Device, checker: &Device, numerics: Numerics, profiles: bool) -> Outcome<Timing> {
        let numerics = if self.name.ends_with("_relaxed") { Numerics::RELAXED } else { numerics };
        let [device, checker] =
            [device, checker].map(|own| self.rival().map_or(Ok(own.clone()), |link| own.without(link)));
        let (device, checker) = (&device?, &checker?);
        let began = Instant::now();
        let workload = (self.build)(self.timed)?;
        let program = workload.graph.compile_async(device, numerics).await?;
        let resident = workload.inputs.iter().map(|(name, tensor)| Ok((name.clone(), device.upload(tensor)?)));
        let inputs: Inputs = resident.collect::<Outcome<_>>()?;
        let outputs = program.run_async(named(&inputs)).await?;
        device.wait_async().await?;
        let first_ms = began.elapsed().as_secs_f64() * 1e3;
        match self.checked {
            Checked::Sample(size) => {
                checks::sample(&(self.build)(size)?.graph, &workload.inputs, &outputs, numerics).await?
            }
            Checked::Smaller(size) => checks::kernels(&(self.build)(size)?, checker, numerics).await?,
        }

        drop(outputs);

        let repeat = async |least: usize, period: Duration, batch: u32| -> Outcome<Vec<Duration>> {
            let (began, mut times) = (Instant::now(), Vec::new());
            while times.len() < least || began.elapsed() < period {
                let start = Instant::now();
                for _ in 0..batch {
                    program.run_async(named(&inputs)).await?;
                }
                device.wait_async().await?;
                times.push(start.elapsed() / batch);
            }
            Ok(times)
        };
        let quickest = repeat(2, WARM_UP, 1).await?.into_iter().min().unwrap_or(BATCH);
        let batch = if IS_BROWSER { BATCH.div_duration_f64(quickest).clamp(1.0, 500.0) as u32 } else { 1 };
        let before = device.counters().dispatches;
        let mut times = repeat(LEAST_RUNS, TIMED, batch).await?;
        let runs = times.len() * batch as usize;
        let dispatches = (device.counters().dispatches - before) as usize / runs;
        let profile = if profiles { Some(program.profile_async(named(&inputs)).await?) } else { None };
        times.sort_unstable();
        let seconds = times[times.len() / 2].as_secs_f64();
        let (amount, unit) = match workload.work {
            Work::Flops(flops) => (flops / 1e12, "TFLOP/s"),
            Work::Bytes(bytes) => (bytes as f64 / 1e9, "GB/s"),
            Work::Items(count, unit) => (count as f64, unit),
        };
        let (median_ms, rate, planned_bytes) = (seconds * 1e3, amount / seconds, program.plan().peak_bytes());
        let name = self.name;
        Ok(Timing { name, median_ms, runs, rate, unit, dispatches, first_ms, planned_bytes, profile })
    }
}
