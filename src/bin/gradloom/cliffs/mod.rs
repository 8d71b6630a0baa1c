//! `cliffs`: the ops that are slow for their size, or whose cost grows faster than their work.
//!
//! `table` lists the ops and their shapes, and `probe` traces one and counts its work. `ladder`
//! picks a case's sizes, `timer` runs them, and `report` judges the times.

mod ladder;
mod probe;
mod report;
mod table;
#[cfg(test)]
mod tests;
mod timer;

use crate::arguments::Options;
use crate::{Outcome, note, say};
use ladder::{Case, Rung};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use report::Row;
use timer::Timer;

/// The cases that are compiled together, for each thread. Nothing is timed meanwhile. With fewer,
/// threads would wait for the slowest shader, and the GPU would have to warm up more often.
const CASES_PER_THREAD: usize = 4;

pub fn cliffs(only: &[String], options: &Options) -> Outcome {
    let is_wanted = |case: &Case| {
        only.is_empty() || only.iter().any(|text| case.to_string().contains(text.as_str()))
    };
    let cases = Vec::from_iter(Case::all()?.into_iter().filter(is_wanted));
    if cases.is_empty() {
        return Err(format!("no case's name contains any of {only:?}").into());
    }
    let device = options.without_thresholds(&options.device()?)?;
    let mut timer = Timer::new(&device)?;
    let roofline = timer.roofline;
    note(format!("timing {} cases on {device}\n{roofline}\n{}", cases.len(), report::HEADINGS));

    let pool = ThreadPoolBuilder::new().num_threads(options.threads()).build()?;
    let compile = |case: &Case| -> Outcome<Vec<Rung>> {
        let sizes = case.sizes(&roofline)?.into_par_iter();
        sizes.map(|size| Rung::new(size, &device, options.numerics)).collect()
    };
    let mut rows = Vec::new();
    let mut failures = Vec::new();
    for batch in cases.chunks(CASES_PER_THREAD * options.threads()) {
        let ladders: Vec<_> = pool.install(|| batch.par_iter().map(compile).collect());
        timer.warm_up()?;
        for (case, ladder) in batch.iter().zip(ladders) {
            match ladder.and_then(|ladder| timer.climb(ladder)) {
                Ok(climb) => {
                    let row = Row { name: case.to_string(), climb };
                    note(&row);
                    rows.push(row);
                }
                // The other cases may still be worth their time.
                Err(cause) => {
                    note(format!("{case}: {cause}"));
                    failures.push(case.to_string());
                }
            }
        }
    }
    say(format!("{} cases on {device}\n{roofline}\n{}", rows.len(), report::lists(&rows)))?;
    if failures.is_empty() {
        Ok(())
    } else {
        Err(format!("these cases failed: {}", failures.join(", ")).into())
    }
}
