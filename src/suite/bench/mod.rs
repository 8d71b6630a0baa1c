//! Checking and then timing the rows of the suite.

mod checks;
mod int4;
mod resnet;
mod rows;
mod training;

use crate::suite::Outcome;
use crate::suite::inputs::{Inputs, named};
use crate::{Device, Numerics, Profile};
use rows::{Checked, Work};
pub use rows::{ROWS, Row};
use serde::Serialize;
use std::time::{Duration, Instant};

/// How long a row runs untimed, so that the device's clocks settle.
const WARM_UP: Duration = Duration::from_secs(1);
/// How long it is then timed, if that allows `LEAST_RUNS`.
const TIMED: Duration = Duration::from_millis(250);
const LEAST_RUNS: usize = 5;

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
    pub fn time(&self, device: &Device, checker: &Device, numerics: Numerics, profiles: bool) -> Outcome<Timing> {
        let numerics = if self.name.ends_with("_relaxed") { Numerics::RELAXED } else { numerics };
        let [device, checker] =
            [device, checker].map(|own| self.rival().map_or(Ok(own.clone()), |link| own.without(link)));
        let (device, checker) = (&device?, &checker?);
        let began = Instant::now();
        let workload = (self.build)(self.timed)?;
        let program = workload.graph.compile(device, numerics)?;
        let resident = workload.inputs.iter().map(|(name, tensor)| Ok((name.clone(), device.upload(tensor)?)));
        let inputs: Inputs = resident.collect::<Outcome<_>>()?;
        let outputs = program.run(named(&inputs))?;
        device.wait()?;
        let first_ms = began.elapsed().as_secs_f64() * 1e3;
        match self.checked {
            Checked::Sample(size) => checks::sample(&(self.build)(size)?.graph, &workload.inputs, &outputs, numerics)?,
            Checked::Smaller(size) => checks::kernels(&(self.build)(size)?, checker, numerics)?,
        }

        drop(outputs);

        let repeat = |least: usize, period: Duration| -> Outcome<Vec<Duration>> {
            let (began, mut times) = (Instant::now(), Vec::new());
            while times.len() < least || began.elapsed() < period {
                let start = Instant::now();
                let _outputs = program.run(named(&inputs))?;
                device.wait()?;
                times.push(start.elapsed());
            }
            Ok(times)
        };
        repeat(2, WARM_UP)?;
        let before = device.counters().dispatches;
        let mut times = repeat(LEAST_RUNS, TIMED)?;
        let dispatches = (device.counters().dispatches - before) as usize / times.len();
        let profile = profiles.then(|| program.profile(named(&inputs))).transpose()?;
        times.sort_unstable();
        let seconds = times[times.len() / 2].as_secs_f64();
        let (amount, unit) = match workload.work {
            Work::Flops(flops) => (flops / 1e12, "TFLOP/s"),
            Work::Bytes(bytes) => (bytes as f64 / 1e9, "GB/s"),
            Work::Items(count, unit) => (count as f64, unit),
        };
        let (median_ms, rate, planned_bytes) = (seconds * 1e3, amount / seconds, program.plan().peak_bytes());
        let (name, runs) = (self.name, times.len());
        Ok(Timing { name, median_ms, runs, rate, unit, dispatches, first_ms, planned_bytes, profile })
    }
}
