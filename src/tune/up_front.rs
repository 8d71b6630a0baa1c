//! Tuning as a part of compiling, with the GPU to itself.

use super::cache::Receipt;
use super::race::{Clock, fastest};
use super::{Entrant, WARM_UP, apply, recall};
use crate::backend::gpu::Gpu;
use crate::{Kernel, Plan};
use gradloom_codegen::Lowered;
use rayon::prelude::*;
use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

/// The share of the budget in which layouts start to compile. The rest is for timing them.
const COMPILING: f64 = 0.6;
/// Tuning for longer than this logs its progress.
const QUIET: Duration = Duration::from_secs(2);

/// Gives each kernel its cached layout, and times those of the others, the heaviest first, until
/// `budget` is spent.
pub(crate) fn tune(plan: &mut Plan, gpu: &Gpu, budget: Duration, folder: Option<&Path>) {
    let open = recall(plan, gpu, folder);
    // What one compilation had no time for, the next with the same budget leaves too, so that it
    // starts quickly.
    let receipt = |left: &[Entrant]| {
        Some(Receipt::new(folder?, &gpu.identity, budget, left.iter().map(Entrant::default)))
    };
    if receipt(&open).is_some_and(|receipt| receipt.exists()) {
        return;
    }

    // All is compiled before anything is timed, as the GPU's clock falls while it waits.
    let began = Instant::now();
    let fields = compile(&open, gpu, budget.mul_f64(COMPILING));
    let tried = fields.iter().flatten().flat_map(|(_, lowered)| &lowered.kernels);
    let mut losers = Vec::from_iter(tried.cloned());
    let mut chosen = Vec::new();
    let mut timed = 0;
    for (entrant @ Entrant { kernel, steps }, layouts) in open.iter().zip(fields) {
        if timed > 0 && began.elapsed() > budget {
            break;
        } else if began.elapsed() > QUIET {
            tracing::info!("timing kernel {} of {}: {}", timed + 1, open.len(), kernel.name());
        }
        let warm_up = if timed == 0 && !gpu.target.is_software { WARM_UP } else { Duration::ZERO };
        timed += 1;
        let period = warm_up..budget.saturating_sub(began.elapsed());
        match fastest(kernel, layouts, gpu, Clock::Host, period) {
            Ok((choice, best)) => {
                let entry = folder.map(|folder| entrant.entry(gpu, folder));
                if let Some(Err(cause)) = entry.map(|entry| entry.store(choice, &best)) {
                    tracing::warn!("cannot keep the tuner's choice: {cause}");
                }
                chosen.push((steps.clone(), best));
            }
            Err(cause) => tracing::warn!("cannot tune {}: {cause}", kernel.name()),
        }
    }
    if let Some(Err(cause)) =
        receipt(&open[timed..]).filter(|_| timed < open.len()).map(|receipt| receipt.store())
    {
        tracing::warn!("cannot keep the tuner's progress: {cause}");
    }

    apply(plan, chosen);
    let used = plan.kernels.iter().flat_map(Kernel::shaders);
    let used: HashSet<&str> = used.map(|shader| shader.wgsl.as_str()).collect();
    losers.retain(|shader| !used.contains(shader.wgsl.as_str()));
    gpu.forget(&losers);
}

/// The compiled layouts of as many of the first `entrants` as start within `budget`.
fn compile(entrants: &[Entrant], gpu: &Gpu, budget: Duration) -> Vec<Vec<(usize, Lowered)>> {
    let began = Instant::now();
    let layouts = |entrant: &Entrant| {
        let choices = (0..entrant.default().choices).into_par_iter();
        choices.filter_map(|choice| entrant.compiled(gpu, choice)).collect()
    };
    let mut fields = Vec::new();
    // An entrant has about four layouts.
    for few in entrants.chunks(rayon::current_num_threads().div_ceil(4)) {
        if began.elapsed() >= budget {
            break;
        } else if began.elapsed() > QUIET {
            let (number, name) = (fields.len() + 1, few[0].kernel.name());
            tracing::info!("compiling layouts for kernel {number} of {}: {name}", entrants.len());
        }
        fields.par_extend(few.par_iter().map(layouts));
    }
    fields
}
