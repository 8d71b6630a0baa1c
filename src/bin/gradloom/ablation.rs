//! `bench MODEL --ablate`: what each group of the planner's choices gains.

use crate::Outcome;
use crate::inputs::{Inputs, named};
use gradloom::suite::choice_groups;
use gradloom::{Device, Graph, Numerics, Program};
use rayon::prelude::*;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The plans take turns for so long, and at least so many, so that a drifting clock slows all alike.
const TIMED: Duration = Duration::from_secs(1);
const LEAST_TURNS: usize = 7;

/// A program's time without a group of choices.
#[derive(Serialize)]
pub struct Ablation {
    /// The group, `all`, or `nothing`, which shows the noise.
    pub without: &'static str,
    /// A multiple of the time with every choice.
    pub slowdown: f64,
    pub planned_bytes: usize,
}

/// One plan of the graph, and its times so far.
struct Variant {
    device: Device,
    program: Program,
    times: Vec<Duration>,
}

impl Variant {
    /// The time of a second run, as the first may have to prepare and to refill the caches.
    fn take_turn(&mut self, inputs: &Inputs) -> Outcome {
        let run = || -> Outcome<Duration> {
            let began = Instant::now();
            self.program.run(named(inputs))?;
            self.device.wait()?;
            Ok(began.elapsed())
        };
        run()?;
        let time = run()?;
        self.times.push(time);
        Ok(())
    }

    fn median(&mut self) -> Duration {
        self.times.sort_unstable();
        self.times[self.times.len() / 2]
    }
}

/// Times `graph` without each group in turn, then without all, and then with all again.
/// `program` is its full plan on `device`.
pub fn ablate(
    graph: &Graph,
    program: Program,
    inputs: &Inputs,
    device: &Device,
    numerics: Numerics,
) -> Outcome<Vec<Ablation>> {
    let variant = |without: &[&str]| -> Outcome<Variant> {
        let device = device.without_choices(without)?;
        let program = graph.compile(&device, numerics)?;
        Ok(Variant { device, program, times: Vec::new() })
    };
    let groups = choice_groups();
    let mut sets = Vec::from_iter(groups.iter().map(|&group| (group, vec![group])));
    sets.extend([("all", groups), ("nothing", Vec::new())]);
    let mut whole = Variant { device: device.clone(), program, times: Vec::new() };
    let variants = sets.par_iter().map(|(_, without)| variant(without));
    let mut variants: Vec<Variant> = variants.collect::<Outcome<_>>()?;

    let began = Instant::now();
    while whole.times.len() < LEAST_TURNS || began.elapsed() < TIMED {
        for variant in variants.iter_mut().chain([&mut whole]) {
            variant.take_turn(inputs)?;
        }
    }
    let ablation = |(&(without, _), variant): (&(_, _), &mut Variant)| Ablation {
        without,
        slowdown: variant.median().div_duration_f64(whole.median()),
        planned_bytes: variant.program.plan().peak_bytes(),
    };
    Ok(sets.iter().zip(&mut variants).map(ablation).collect())
}
