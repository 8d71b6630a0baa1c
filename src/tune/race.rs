//! Timing one kernel's layouts against each other.

use super::samples;
use crate::backend::gpu::{Gpu, Rival, Trial};
use crate::{Kernel, Result};
use gradloom_codegen::Lowered;
use gradloom_ir::{Array, Id};
use std::ops::Range;
use std::time::{Duration, Instant};

/// How long one measurement lasts, which must dwarf the time to submit and to wait.
const MEASUREMENT: Duration = Duration::from_millis(2);
const MOST_ROUNDS: usize = 12;
/// A layout must beat the default by more than noise does.
const MARGIN: f64 = 0.98;

/// What times a layout.
#[derive(Clone, Copy)]
pub(super) enum Clock {
    /// Any device has it, but nothing else may use the GPU meanwhile.
    Host,
    Gpu,
}

impl Clock {
    fn time(self, rival: &Rival<'_>, runs: u32) -> Result<Duration> {
        match self {
            Clock::Host => rival.time(runs),
            Clock::Gpu => rival.time_on_gpu(runs),
        }
    }
}

/// The fastest of `layouts` whose results agree with the first's.
pub(super) fn fastest(
    kernel: &Kernel,
    mut layouts: Vec<(usize, Lowered)>,
    gpu: &Gpu,
    clock: Clock,
    period: Range<Duration>,
) -> Result<(usize, Lowered)> {
    let graph = &kernel.region.graph;
    let sample = |id: Id| samples::sample(&graph[id].ty, id.index());
    let inputs: Vec<Array> = graph.inputs().map(|(id, ..)| sample(id)).collect();
    let outputs: Vec<Array> = graph.outputs.iter().map(|output| sample(output.value)).collect();
    let largest =
        |at| layouts.iter().filter_map(|(_, lowered)| lowered.scratch.get(at).copied()).max();
    let trial = Trial::new(gpu, &inputs, &outputs, &Vec::from_iter((0..).map_while(largest)))?;
    let rivals: Vec<Rival<'_>> =
        layouts.iter().map(|(_, lowered)| trial.enter(lowered)).collect::<Result<_>>()?;

    tracing::debug!("{}", kernel.name());
    let times = race(&rivals, clock, period)?;
    let mut order: Vec<usize> = (0..rivals.len()).collect();
    order.sort_by_key(|&at| times[at]);
    order
        .iter()
        .for_each(|&at| tracing::debug!("{:>10.2?} {at:2} {}", times[at], layout(&layouts[at].1)));
    for at in order.into_iter().take_while(|&at| times[at] < times[0].mul_f64(MARGIN)) {
        let expected = rivals[0].outputs()?;
        let got = rivals[at].outputs()?;
        // Where the samples are outside a function's domain, agreement shows nothing.
        if !expected.iter().all(|output| output.scalars().any(|value| value.to_f64().is_finite())) {
            break;
        }
        if expected
            .iter()
            .zip(&got)
            .all(|(expected, got)| samples::agree(expected, got, kernel.link.error))
        {
            return Ok(layouts.swap_remove(at));
        }
        tracing::warn!(
            "{} disagrees with the default layout, and is not used",
            layout(&layouts[at].1)
        );
    }
    Ok(layouts.swap_remove(0))
}

/// The least time of each rival. They take turns until none improves, so that a rising clock
/// favours none.
///
/// That lasts at least until the start of `period`, and no round begins after its end.
fn race(rivals: &[Rival<'_>], clock: Clock, period: Range<Duration>) -> Result<Vec<Duration>> {
    let began = Instant::now();
    let mut least = vec![Duration::MAX; rivals.len()];
    least[0] = clock.time(&rivals[0], 1)?;
    for round in 1.. {
        let runs = (MEASUREMENT.as_secs_f64() / least[0].as_secs_f64()).clamp(1.0, 200.0) as u32;
        let mut has_improved = false;
        for (least, rival) in least.iter_mut().zip(rivals) {
            let time = clock.time(rival, runs)?;
            has_improved |= time.div_duration_f64(*least) < MARGIN;
            *least = time.min(*least);
        }
        let is_over = !has_improved || round >= MOST_ROUNDS || began.elapsed() >= period.end;
        if is_over && began.elapsed() >= period.start {
            break;
        }
    }
    Ok(least)
}

/// The first line of the header of the longest shader, which does the main work.
fn layout(lowered: &Lowered) -> &str {
    let header = lowered
        .kernels
        .iter()
        .max_by_key(|shader| shader.wgsl.len())
        .and_then(|shader| shader.wgsl.lines().next());
    header.unwrap_or_default().trim_matches(['/', ' ', '.'])
}
