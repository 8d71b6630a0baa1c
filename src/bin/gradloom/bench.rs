//! `bench`: timing the rows of the suite.

use crate::arguments::Options;
use crate::{Outcome, say};
use gradloom::suite::{ROWS, Timing, block};

pub fn bench(names: &[String], as_json: bool, profiles: bool, options: &Options) -> Outcome {
    let device = options.device()?;
    let checker = options.without_thresholds(&device)?;
    eprintln!("timing {device}");
    let (mut timings, mut failures) = (Vec::new(), Vec::new());
    for row in ROWS.iter().filter(|row| names.is_empty() || names.iter().any(|name| name == row.name)) {
        match block(row.time(&device, &checker, options.numerics, profiles)) {
            Ok(timing) => {
                let Timing { name, median_ms, rate, unit, dispatches, .. } = timing;
                let line = format!("{name:34}{median_ms:10.3} ms{rate:12.2} {unit:8}{dispatches:5} dispatches");
                if as_json {
                    eprintln!("{line}")
                } else {
                    say(line)?
                }
                timing.profile.iter().for_each(|profile| eprintln!("{profile}\n"));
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
