//! `bench`: checking and then timing the rows of the suite.

mod checks;
mod resnet;
mod rows;
mod training;

use crate::arguments::Options;
use crate::inputs::{Inputs, named};
use crate::{Outcome, say};
use gradloom::{Device, Numerics};
pub use rows::ROWS;
use rows::{Checked, Row, Work};
use serde::Serialize;
use std::time::{Duration, Instant};

/// How long a row runs untimed, so that the device's clocks settle.
const WARM_UP: Duration = Duration::from_secs(1);
/// How long it is then timed, if that allows `LEAST_RUNS`.
const TIMED: Duration = Duration::from_millis(250);
const LEAST_RUNS: usize = 5;

#[derive(Serialize)]
struct Timing {
    name: &'static str,
    median_ms: f64,
    runs: usize,
    rate: f64,
    unit: &'static str,
    dispatches: usize,
    /// From making the weights to the end of the first run.
    first_ms: f64,
    planned_bytes: usize,
}

pub fn bench(names: &[String], as_json: bool, profiles: bool, options: &Options) -> Outcome {
    let device = options.device()?;
    eprintln!("timing {device}");
    let (mut timings, mut failures) = (Vec::new(), Vec::new());
    for row in ROWS.iter().filter(|row| names.is_empty() || names.iter().any(|name| name == row.name)) {
        match time(row, &device, profiles, options) {
            Ok(timing) => {
                let Timing { name, median_ms, rate, unit, dispatches, .. } = timing;
                let line = format!("{name:34}{median_ms:10.3} ms{rate:12.2} {unit:8}{dispatches:5} dispatches");
                if as_json {
                    eprintln!("{line}")
                } else {
                    say(line)?
                }
                timings.push(timing);
            }
            // The other rows may still be worth their time.
            Err(cause) => {
                eprintln!("{}: {cause}", row.name);
                failures.push(row.name);
            }
        }
    }
    if as_json {
        say(serde_json::to_string_pretty(&timings)?)?;
    }
    if failures.is_empty() { Ok(()) } else { Err(format!("these rows failed: {}", failures.join(", ")).into()) }
}

fn time(row: &Row, device: &Device, profiles: bool, options: &Options) -> Outcome<Timing> {
    let numerics = if row.name.ends_with("_relaxed") { Numerics::RELAXED } else { options.numerics };
    let began = Instant::now();
    let workload = (row.build)(row.timed)?;
    let program = workload.graph.compile(device, numerics)?;
    let resident = workload.inputs.iter().map(|(name, tensor)| Ok((name.clone(), device.upload(tensor)?)));
    let inputs: Inputs = resident.collect::<Outcome<_>>()?;
    let outputs = program.run(named(&inputs))?;
    device.wait()?;
    let first_ms = began.elapsed().as_secs_f64() * 1e3;
    match row.checked {
        Checked::Sample(size) => checks::sample(&(row.build)(size)?.graph, &workload.inputs, &outputs, numerics)?,
        Checked::Smaller(size) => checks::kernels(&(row.build)(size)?, &options.without_thresholds(device)?, numerics)?,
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
    if profiles {
        eprintln!("{}\n", program.profile(named(&inputs))?);
    }
    times.sort_unstable();
    let seconds = times[times.len() / 2].as_secs_f64();
    let (amount, unit) = match workload.work {
        Work::Flops(flops) => (flops as f64 / 1e12, "TFLOP/s"),
        Work::Bytes(bytes) => (bytes as f64 / 1e9, "GB/s"),
        Work::Items(count, unit) => (count as f64, unit),
    };
    let (median_ms, rate, planned_bytes) = (seconds * 1e3, amount / seconds, program.plan().peak_bytes());
    Ok(Timing { name: row.name, median_ms, runs: times.len(), rate, unit, dispatches, first_ms, planned_bytes })
}
