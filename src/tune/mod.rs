//! Choosing among a kernel's layouts by timing them.
//!
//! Every compilation takes the choices that are in the `cache`. The other kernels are *open*. They
//! are timed `up_front` if the user asks for that, and otherwise `late`, for the next compilation.

mod cache;
mod late;
mod race;
mod samples;
mod up_front;

pub(crate) use late::LateTuner;
pub(crate) use up_front::tune;

use crate::backend::gpu::Gpu;
use crate::{Kernel, Plan};
use cache::Entry;
use gradloom_codegen::Lowered;
use indexmap::IndexMap;
use rayon::prelude::*;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// An idle GPU can take this long to raise its clock.
pub(crate) const WARM_UP: Duration = Duration::from_millis(700);
/// The time of a kernel with less weight is that of its dispatch.
const LIGHTEST: u64 = 4_000_000;
/// A trial of a kernel with more traffic would take seconds to set up, and raise the peak of
/// memory.
const MOST_TRAFFIC: usize = 768 << 20;

/// A distinct kernel of a plan, with layouts that are worth timing.
struct Entrant {
    kernel: Kernel,
    /// The steps that share its shaders.
    steps: Vec<usize>,
}

impl Entrant {
    /// The plan's entrants, the heaviest first.
    fn all(plan: &Plan) -> Vec<Entrant> {
        let mut distinct: IndexMap<*const Lowered, Entrant> = IndexMap::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let is_worth_it = kernel.weight() >= LIGHTEST && kernel.traffic() <= MOST_TRAFFIC;
            if let Some(lowered) = kernel.lowered().filter(|own| own.choices > 1 && is_worth_it) {
                let new = || Entrant { kernel: kernel.clone(), steps: Vec::new() };
                distinct.entry(lowered).or_insert_with(new).steps.push(step);
            }
        }
        let mut entrants = Vec::from_iter(distinct.into_values());
        entrants.sort_by_cached_key(|Entrant { kernel, steps }| {
            std::cmp::Reverse(steps.len() as u64 * kernel.weight())
        });
        entrants
    }

    /// The layout that planning gave it.
    fn default(&self) -> &Lowered {
        self.kernel.lowered().expect("an entrant has shaders")
    }

    fn entry(&self, gpu: &Gpu, folder: &Path) -> Entry {
        Entry::new(folder, &gpu.identity, self.default())
    }

    /// The layout that the cache has for it.
    fn cached(&self, gpu: &Gpu, folder: &Path) -> Option<Lowered> {
        self.entry(gpu, folder).load(|choice| self.layout(gpu, choice))
    }

    fn layout(&self, gpu: &Gpu, choice: usize) -> Option<Lowered> {
        match choice {
            0 => Some(self.default().clone()),
            _ => self.kernel.lower(&gpu.target, choice),
        }
    }

    /// The layout with its number, unless it is not the default and does not compile.
    fn compiled(&self, gpu: &Gpu, choice: usize) -> Option<(usize, Lowered)> {
        let lowered = self.layout(gpu, choice)?;
        let compiles = lowered.kernels.iter().all(|shader| gpu.prepare(shader).is_ok());
        (compiles || choice == 0).then_some((choice, lowered))
    }
}

/// Gives each kernel its cached layout, and returns the open ones, the heaviest first.
fn recall(plan: &mut Plan, gpu: &Gpu, folder: Option<&Path>) -> Vec<Entrant> {
    let entrants = Entrant::all(plan);
    let cached: Vec<_> = entrants.par_iter().map(|entrant| entrant.cached(gpu, folder?)).collect();
    let mut chosen = Vec::new();
    let mut open = Vec::new();
    for (entrant, cached) in entrants.into_iter().zip(cached) {
        match cached {
            Some(cached) => chosen.push((entrant.steps, cached)),
            None => open.push(entrant),
        }
    }
    apply(plan, chosen);
    open
}

/// Gives each group of steps the layout that was chosen for it.
fn apply(plan: &mut Plan, chosen: Vec<(Vec<usize>, Lowered)>) {
    let mut shaders = Vec::new();
    for (steps, lowered) in chosen {
        let lowered = Arc::new(lowered);
        shaders.extend(steps.into_iter().map(|step| (step, lowered.clone())));
    }
    if !shaders.is_empty() {
        plan.replace(shaders);
    }
}
