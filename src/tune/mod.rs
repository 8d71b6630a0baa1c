//! Choosing among a kernel's layouts by timing them.

mod cache;
mod samples;

use crate::backend::gpu::{Gpu, Rival, Trial};
use crate::{Kernel, Plan, Result};
use cache::{Entry, Receipt};
use gradloom_codegen::Lowered;
use gradloom_ir::{Array, Id};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long one measurement lasts, which must dwarf the time to submit and to wait.
const MEASUREMENT: Duration = Duration::from_millis(2);
/// An idle GPU can take this long to raise its clock.
pub(crate) const WARM_UP: Duration = Duration::from_millis(700);
const MOST_ROUNDS: usize = 12;
/// A layout must beat the default by more than noise does.
const MARGIN: f64 = 0.98;
/// The share of the budget in which layouts start to compile. The rest is for timing them.
const COMPILING: f64 = 0.6;
/// The time of a kernel with less weight is that of its dispatch.
const LIGHTEST: u64 = 4_000_000;
/// A trial of a kernel with more traffic would take seconds to set up, and raise the peak of memory.
const MOST_TRAFFIC: usize = 768 << 20;
/// Tuning for longer than this logs its progress.
const QUIET: Duration = Duration::from_secs(2);

/// Gives each kernel its cached layout, and times those of the others, the heaviest first, until `budget` is spent.
pub(crate) fn tune(plan: &mut Plan, gpu: &Gpu, budget: Duration, folder: Option<&Path>) {
    let mut distinct: IndexMap<*const Lowered, (&Kernel, &Lowered, Vec<usize>)> = IndexMap::new();
    for (step, kernel) in plan.kernels.iter().enumerate() {
        let is_worth_it = kernel.weight() >= LIGHTEST && kernel.traffic() <= MOST_TRAFFIC;
        if let Some(lowered) = kernel.lowered().filter(|lowered| lowered.choices > 1 && is_worth_it) {
            distinct.entry(lowered).or_insert((kernel, lowered, Vec::new())).2.push(step);
        }
    }
    let mut distinct: Vec<_> = distinct.into_values().collect();
    distinct.sort_by_cached_key(|(kernel, _, steps)| std::cmp::Reverse(steps.len() as u64 * kernel.weight()));
    let entry = |default| folder.map(|folder| Entry::new(folder, &gpu.description, default));
    let cached: Vec<Option<Lowered>> = distinct
        .par_iter()
        .map(|(kernel, default, _)| entry(default)?.load(|choice| kernel.lower(&gpu.target, choice)))
        .collect();

    let (mut chosen, mut open) = (Vec::new(), Vec::new());
    for (entrant @ (.., steps), cached) in distinct.iter().zip(cached) {
        match cached {
            Some(cached) => chosen.push((steps, cached)),
            None => open.push(entrant),
        }
    }
    // What one compilation had no time for, the next with the same budget leaves too, so that it starts quickly.
    let receipt = |open: &[&(_, &Lowered, _)]| {
        Some(Receipt::new(folder?, &gpu.description, budget, open.iter().map(|entrant| entrant.1)))
    };
    if receipt(&open).is_some_and(|receipt| receipt.exists()) {
        open.clear();
    }

    // All is compiled before anything is timed, as the GPU's clock falls while it waits.
    let (began, mut entrants, mut timed) = (Instant::now(), Vec::new(), 0);
    for few in open.chunks(rayon::current_num_threads().div_ceil(4)) {
        if began.elapsed() >= budget.mul_f64(COMPILING) {
            break;
        } else if began.elapsed() > QUIET {
            tracing::info!(
                "compiling layouts for kernel {} of {}: {}",
                entrants.len() + 1,
                open.len(),
                few[0].0.name()
            );
        }
        entrants.par_extend(few.par_iter().map(|(kernel, default, _)| layouts(kernel, default, gpu)));
    }
    for (number, (&(kernel, default, steps), layouts)) in open.iter().zip(entrants).enumerate() {
        if number > 0 && began.elapsed() > budget {
            break;
        } else if began.elapsed() > QUIET {
            tracing::info!("timing kernel {} of {}: {}", number + 1, open.len(), kernel.name());
        }
        timed += 1;
        let warm_up = if number == 0 && !gpu.target.is_software { WARM_UP } else { Duration::ZERO };
        match fastest(kernel, layouts, gpu, warm_up..budget.saturating_sub(began.elapsed())) {
            Ok((choice, best)) => {
                if let Some(Err(cause)) = entry(default).map(|entry| entry.store(choice, &best)) {
                    tracing::warn!("cannot keep the tuner's choice: {cause}");
                }
                chosen.push((steps, best));
            }
            Err(cause) => tracing::warn!("cannot tune {}: {cause}", kernel.name()),
        }
    }
    if let Some(Err(cause)) = receipt(&open[timed..]).filter(|_| timed < open.len()).map(|receipt| receipt.store()) {
        tracing::warn!("cannot keep the tuner's progress: {cause}");
    }
    let shared = chosen.into_iter().map(|(steps, best)| (steps, Arc::new(best)));
    let shaders = shared.flat_map(|(steps, best)| steps.iter().map(move |&step| (step, best.clone()))).collect();
    plan.replace(shaders);
}

/// The default layout, and then the others that compile, each with its number.
fn layouts(kernel: &Kernel, default: &Lowered, gpu: &Gpu) -> Vec<(usize, Lowered)> {
    let compile = |choice| {
        let lowered = if choice == 0 { default.clone() } else { kernel.lower(&gpu.target, choice)? };
        (lowered.kernels.iter().all(|shader| gpu.prepare(shader).is_ok()) || choice == 0).then_some((choice, lowered))
    };
    (0..default.choices).into_par_iter().filter_map(compile).collect()
}

/// The fastest of `layouts` whose results agree with the first's.
fn fastest(
    kernel: &Kernel,
    mut layouts: Vec<(usize, Lowered)>,
    gpu: &Gpu,
    period: Range<Duration>,
) -> Result<(usize, Lowered)> {
    let graph = &kernel.region.graph;
    let sample = |id: Id| samples::sample(&graph[id].ty, id.index());
    let inputs: Vec<Array> = graph.inputs().map(|(id, ..)| sample(id)).collect();
    let outputs: Vec<Array> = graph.outputs.iter().map(|output| sample(output.value)).collect();
    let largest = |at| layouts.iter().filter_map(|(_, lowered)| lowered.scratch.get(at).copied()).max();
    let trial = Trial::new(gpu, &inputs, &outputs, &Vec::from_iter((0..).map_while(largest)))?;
    let rivals: Vec<Rival<'_>> = layouts.iter().map(|(_, lowered)| trial.enter(lowered)).collect::<Result<_>>()?;

    tracing::debug!("{}", kernel.name());
    let times = race(&rivals, period)?;
    let mut order: Vec<usize> = (0..rivals.len()).collect();
    order.sort_by_key(|&at| times[at]);
    order.iter().for_each(|&at| tracing::debug!("{:>10.2?} {at:2} {}", times[at], layout(&layouts[at].1)));
    for at in order.into_iter().take_while(|&at| times[at] < times[0].mul_f64(MARGIN)) {
        let (expected, got) = (rivals[0].outputs()?, rivals[at].outputs()?);
        // Where the samples are outside a function's domain, agreement shows nothing.
        if !expected.iter().all(|output| output.scalars().any(|value| value.to_f64().is_finite())) {
            break;
        }
        if expected.iter().zip(&got).all(|(expected, got)| samples::agree(expected, got, kernel.link.error)) {
            return Ok(layouts.swap_remove(at));
        }
        tracing::warn!("{} disagrees with the default layout, and is not used", layout(&layouts[at].1));
    }
    Ok(layouts.swap_remove(0))
}

/// The least time of each rival. They take turns until none improves, so that a rising clock favours none.
///
/// That lasts at least until the start of `period`, and no round begins after its end.
fn race(rivals: &[Rival<'_>], period: Range<Duration>) -> Result<Vec<Duration>> {
    let (began, mut least) = (Instant::now(), vec![Duration::MAX; rivals.len()]);
    least[0] = rivals[0].time(1)?;
    for round in 1.. {
        let runs = (MEASUREMENT.as_secs_f64() / least[0].as_secs_f64()).clamp(1.0, 200.0) as u32;
        let mut has_improved = false;
        for (least, rival) in least.iter_mut().zip(rivals) {
            let time = rival.time(runs)?;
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
    let header =
        lowered.kernels.iter().max_by_key(|shader| shader.wgsl.len()).and_then(|shader| shader.wgsl.lines().next());
    header.unwrap_or_default().trim_matches(['/', ' ', '.'])
}
