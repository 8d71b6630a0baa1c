//! Checking and then timing the rows of the suite.

mod checks;
mod encoders;
mod generation;
mod indexing;
mod int4;
mod lengths;
mod loops;
mod resnet;
mod rows;
mod scientific;
mod training;

use crate::backend::waiting::IS_BROWSER;
use crate::suite::Outcome;
use crate::suite::inputs::{Inputs, named};
use crate::{Device, Numerics, Profile, Program};
pub use lengths::{Compared, Lengths, Memory};
use rows::{Build, Method, Work};
pub use rows::{ROWS, Row};
use serde::Serialize;
use std::time::Duration;
use web_time::Instant;

/// How long a row runs untimed, so that the device's clocks settle.
const WARM_UP: Duration = Duration::from_secs(1);
/// How long it is then timed, if that allows `LEAST_RUNS`.
const TIMED: Duration = Duration::from_millis(250);
const LEAST_RUNS: usize = 5;
/// A browser takes milliseconds to report that work is done, so there one wait covers runs that
/// last about this long.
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
    /// The upload of the inputs, the run, and the readback of the outputs, each on its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stages_ms: Option<[f64; 3]>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "super::measurements")]
    pub profile: Option<Profile>,
}

impl Row {
    /// A row that times a graph, at a size so small that it can be checked whole.
    pub fn resized(&self, size: &'static [usize]) -> Option<Row> {
        let (Method::Sample(build, _) | Method::Smaller(build, _)) = self.method else {
            return None;
        };
        Some(Row { name: self.name, timed: size, method: Method::Smaller(build, size) })
    }

    /// Checks the row and times it on `device`. Smaller programs are checked on `checker`, which
    /// has no thresholds.
    pub async fn time(
        &self,
        device: &Device,
        checker: &Device,
        numerics: Numerics,
        profiles: bool,
    ) -> Outcome<Timing> {
        let numerics = if self.name.ends_with("_relaxed") { Numerics::RELAXED } else { numerics };
        let [device, checker] = [device, checker]
            .map(|own| self.rival().map_or(Ok(own.clone()), |link| own.without(link)));
        let run = Run { name: self.name, device: &device?, checker: &checker?, numerics, profiles };
        match self.method {
            Method::Sample(build, _) | Method::Smaller(build, _) | Method::Staged(build, _) => {
                run.time_graph(build, self.timed, self.method).await
            }
            Method::Prefill(config, smaller) | Method::Decode(config, smaller) => {
                let timing = run.time_model(config, self.timed).await?;
                run.check_model(config, smaller).await.map(|()| timing)
            }
        }
    }
}

/// One row on one device.
struct Run<'d> {
    name: &'static str,
    device: &'d Device,
    checker: &'d Device,
    numerics: Numerics,
    profiles: bool,
}

impl Run<'_> {
    async fn time_graph(&self, build: Build, size: &[usize], method: Method) -> Outcome<Timing> {
        let &Run { name, device, numerics, .. } = self;
        let began = Instant::now();
        let workload = build(size)?;
        let program = workload.graph.compile_async(device, numerics).await?;
        let inputs = self.upload(&workload.inputs)?;
        let outputs = program.run_async(named(&inputs)).await?;
        device.wait_async().await?;
        let first_ms = began.elapsed().as_secs_f64() * 1e3;
        if let Method::Sample(_, size) = method {
            checks::sample(&build(size)?.graph, &workload.inputs, &outputs, numerics).await?;
        } else if let Method::Smaller(_, size) | Method::Staged(_, size) = method {
            checks::kernels(&build(size)?, self.checker, numerics).await?;
        }
        drop(outputs);

        let Steady { median_ms, runs, dispatches } = time_runs(&program, &inputs).await?;
        let stages_ms = match method {
            Method::Staged(..) => Some(self.stages(&program, &workload.inputs).await?),
            _ => None,
        };
        let profile =
            if self.profiles { Some(program.profile_async(named(&inputs)).await?) } else { None };
        let (amount, unit) = match workload.work {
            Work::Flops(flops) => (flops / 1e12, "TFLOP/s"),
            Work::Bytes(bytes) => (bytes as f64 / 1e9, "GB/s"),
            Work::Items(count, unit) => (count as f64, unit),
        };
        let planned_bytes = program.plan().peak_bytes();
        let rate = amount * 1e3 / median_ms;
        Ok(Timing {
            name,
            median_ms,
            runs,
            rate,
            unit,
            dispatches,
            first_ms,
            planned_bytes,
            stages_ms,
            profile,
        })
    }

    fn upload(&self, inputs: &Inputs) -> Outcome<Inputs> {
        inputs
            .iter()
            .map(|(name, tensor)| Ok((name.clone(), self.device.upload(tensor)?)))
            .collect()
    }

    /// See [`Timing::stages_ms`]. The device is drained after each.
    async fn stages(&self, program: &Program, inputs: &Inputs) -> Outcome<[f64; 3]> {
        let stages = async || {
            let began = Instant::now();
            let inputs = self.upload(inputs)?;
            self.device.wait_async().await?;
            let uploaded = began.elapsed();
            let outputs = program.run_async(named(&inputs)).await?;
            self.device.wait_async().await?;
            let computed = began.elapsed();
            outputs.download_async().await?;
            Ok([uploaded, computed - uploaded, began.elapsed() - computed])
        };
        let times = repeat(LEAST_RUNS, TIMED, stages).await?;
        Ok([0, 1, 2].map(|stage| median(times.iter().map(|all| all[stage]).collect())))
    }
}

/// How a program runs once the device is warm.
pub struct Steady {
    pub median_ms: f64,
    pub runs: usize,
    /// Those of one run.
    pub dispatches: usize,
}

/// Warms the device up and then times runs, draining it after each.
pub async fn time_runs(program: &Program, inputs: &Inputs) -> Outcome<Steady> {
    let device = &program.device;
    let run = async |batch: u32| {
        let start = Instant::now();
        for _ in 0..batch {
            program.run_async(named(inputs)).await?;
        }
        device.wait_async().await?;
        Ok(start.elapsed() / batch)
    };
    let quickest =
        repeat(2, WARM_UP, async || run(1).await).await?.into_iter().min().unwrap_or(BATCH);
    let batch =
        if IS_BROWSER { BATCH.div_duration_f64(quickest).clamp(1.0, 500.0) as u32 } else { 1 };
    let before = device.counters().dispatches;
    let times = repeat(LEAST_RUNS, TIMED, async || run(batch).await).await?;
    let runs = times.len() * batch as usize;
    let dispatches = (device.counters().dispatches - before) as usize / runs;
    Ok(Steady { median_ms: median(times), runs, dispatches })
}

/// What `measure` gives, at least so many times and for so long.
async fn repeat<T>(
    least: usize,
    period: Duration,
    mut measure: impl AsyncFnMut() -> Outcome<T>,
) -> Outcome<Vec<T>> {
    let began = Instant::now();
    let mut results = Vec::new();
    while results.len() < least || began.elapsed() < period {
        results.push(measure().await?);
    }
    Ok(results)
}

/// In milliseconds.
fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e3
}
