//! `check`: kernels against the reference interpreter.

use crate::arguments::{Options, Sample};
use crate::console::note;
use crate::inputs::named;
use crate::model::sampled;
use crate::{Outcome, say};
use gradloom::suite::{Coverage, Trial, block, check_functions};
use std::path::Path;
use std::thread;

pub fn model(path: &Path, sample: &Sample, options: &Options) -> Outcome {
    let (graph, inputs) = sampled(path, sample, options)?;
    // Seeded inputs know nothing of what the model asserts.
    let graph = if sample.input.is_empty() { graph.without_assertions() } else { graph };
    let check = graph.compile(&options.device()?, options.numerics)?.check(named(&inputs))?;
    say(&check)?;
    if check.passed() { Ok(()) } else { Err("a kernel leaves its bound".into()) }
}

pub fn device(only: &str, options: &Options) -> Outcome {
    let trials = Trial::all(only, options.numerics)?;
    let device = options.without_thresholds(&options.device()?)?;
    say(format!("checking {device}"))?;
    let mut failures = 0;
    // Compiling shaders and interpreting take nearly all the time, and both are the CPU's work.
    for batch in trials.chunks(options.threads()) {
        thread::scope(|scope| {
            let started = batch.iter().map(|trial| {
                (trial.name(), scope.spawn(|| block(trial.run(&device, options.numerics))))
            });
            Vec::from_iter(started).into_iter().try_for_each(|(name, thread)| {
                let verdict =
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                failures += usize::from(verdict.is_err());
                say(match verdict {
                    Ok(passed) => format!("ok      {name:36}{}", passed.links),
                    Err(cause) => format!("FAILED  {name:36}{cause}"),
                })
            })
        })?;
    }
    match failures {
        0 => say(format!("all {} graphs keep their bounds", trials.len())),
        _ => Err(format!("{failures} of {} graphs failed", trials.len()).into()),
    }
}

pub fn functions(names: &[String], options: &Options) -> Outcome {
    let device = options.without_thresholds(&options.device()?)?;
    say(format!("checking {device}"))?;
    let progress = |done: usize, all: usize| {
        let twentieths = |batches: usize| 20 * batches / all;
        if twentieths(done) > twentieths(done - 1) {
            note(format!("{done} of {all} batches"));
        }
    };
    let tallies =
        check_functions(&device, names, Coverage::Exhaustive, options.threads(), progress)?;
    tallies.iter().try_for_each(say)?;
    match tallies.iter().filter(|tally| tally.wrong > 0).count() {
        0 => say("every result has the interpreter's bits"),
        failures => Err(format!("{failures} of {} functions failed", tallies.len()).into()),
    }
}
