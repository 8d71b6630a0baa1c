//! Choosing among a kernel's layouts by timing them.

mod cache;
mod race;
mod samples;

use crate::backend::gpu::Gpu;
use crate::{Kernel, Plan};
use cache::{Entry, Receipt};
use gradloom_codegen::Lowered;
use indexmap::IndexMap;
use race::{fastest, layouts};
use rayon::prelude::*;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An idle GPU can take this long to raise its clock.
pub(crate) const WARM_UP: Duration = Duration::from_millis(700);
/// The share of the budget in which layouts start to compile. The rest is for timing them.
const COMPILING: f64 = 0.6;
/// The time of a kernel with less weight is that of its dispatch.
const LIGHTEST: u64 = 4_000_000;
/// A trial of a kernel with more traffic would take seconds to set up, and raise the peak of
/// memory.
const MOST_TRAFFIC: usize = 768 << 20;
/// Tuning for longer than this logs its progress.
const QUIET: Duration = Duration::from_secs(2);

/// Gives each kernel its cached layout, and times those of the others, the heaviest first, until
/// `budget` is spent.
pub(crate) fn tune(plan: &mut Plan, gpu: &Gpu, budget: Duration, folder: Option<&Path>) {
    let mut distinct: IndexMap<*const Lowered, (&Kernel, &Lowered, Vec<usize>)> = IndexMap::new();
    for (step, kernel) in plan.kernels.iter().enumerate() {
        let is_worth_it = kernel.weight() >= LIGHTEST && kernel.traffic() <= MOST_TRAFFIC;
        if let Some(lowered) = kernel.lowered().filter(|lowered| lowered.choices > 1 && is_worth_it)
        {
            distinct.entry(lowered).or_insert((kernel, lowered, Vec::new())).2.push(step);
        }
    }
    let mut distinct: Vec<_> = distinct.into_values().collect();
    distinct.sort_by_cached_key(|(kernel, _, steps)| {
        std::cmp::Reverse(steps.len() as u64 * kernel.weight())
    });
    let entry = |default| folder.map(|folder| Entry::new(folder, &gpu.identity, default));
    let cached: Vec<Option<Lowered>> = distinct
        .par_iter()
        .map(|(kernel, default, _)| {
            entry(default)?.load(|choice| kernel.lower(&gpu.target, choice))
        })
        .collect();

    let mut chosen = Vec::new();
    let mut open = Vec::new();
    for (entrant @ (.., steps), cached) in distinct.iter().zip(cached) {
        match cached {
            Some(cached) => chosen.push((steps, cached)),
            None => open.push(entrant),
        }
    }
    // What one compilation had no time for, the next with the same budget leaves too, so that it
    // starts quickly.
    let receipt = |open: &[&(_, &Lowered, _)]| {
        Some(Receipt::new(folder?, &gpu.identity, budget, open.iter().map(|entrant| entrant.1)))
    };
    if receipt(&open).is_some_and(|receipt| receipt.exists()) {
        open.clear();
    }

    // All is compiled before anything is timed, as the GPU's clock falls while it waits.
    let began = Instant::now();
    let mut entrants = Vec::new();
    let mut timed = 0;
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
        entrants
            .par_extend(few.par_iter().map(|(kernel, default, _)| layouts(kernel, default, gpu)));
    }
    let tried = entrants.iter().flatten().flat_map(|(_, lowered)| &lowered.kernels);
    let mut losers = Vec::from_iter(tried.cloned());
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
    if let Some(Err(cause)) =
        receipt(&open[timed..]).filter(|_| timed < open.len()).map(|receipt| receipt.store())
    {
        tracing::warn!("cannot keep the tuner's progress: {cause}");
    }
    let shared = chosen.into_iter().map(|(steps, best)| (steps, Arc::new(best)));
    let shaders = shared
        .flat_map(|(steps, best)| steps.iter().map(move |&step| (step, best.clone())))
        .collect();
    plan.replace(shaders);
    let used = plan.kernels.iter().flat_map(Kernel::shaders);
    let used: HashSet<&str> = used.map(|shader| shader.wgsl.as_str()).collect();
    losers.retain(|shader| !used.contains(shader.wgsl.as_str()));
    gpu.forget(&losers);
}
