//! Assigning each region to a link of the backend chain.
//!
//! 1. `in_place` finds the outputs that could overwrite an input.
//! 2. `ask` compiles each distinct region, in parallel, for the links that could take it.
//! 3. `place` decides by the cost model which regions are worth running on the GPU.
//!    A loop or a branch goes there whole or not at all.
//! 4. Each region becomes a [`Kernel`] of the link that this selects.

use super::ask::{Offer, Selection};
use super::in_place::{self, Overwrite};
use super::parts::split_long;
use super::place::{Candidate, Estimate, Groups, Placement, Residence};
use super::{Code, Kernel, Schedule, Setting, rebase};
use crate::{Processor, Result};
use gradloom_ir::Graph;
use gradloom_passes::partition::{REGIONS_A_TASK, Region};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::borrow::Cow;
use std::sync::Arc;

pub(super) struct Routes {
    pub kernels: Vec<Kernel>,
    /// Each residence of the inputs for which the kernels would be these.
    pub suits: Vec<Residence>,
    pub estimate: Estimate,
}

pub(super) fn route(
    graph: &Graph,
    regions: Vec<Region>,
    schedule: &Schedule,
    setting: &Setting,
) -> Result<Routes> {
    let overwrites = in_place::find(
        graph,
        &regions,
        schedule,
        setting.gpu.as_ref().map_or(usize::MAX, |gpu| gpu.binding_bytes),
    );

    let ask = |steps: &[usize], form: fn(&Graph) -> Cow<'_, Graph>, setting: &Setting| {
        let requests = steps.iter().map(|&step| (&regions[step], &overwrites[step][..]));
        offers(requests.collect(), form, setting)
    };
    let steps = Vec::from_iter(0..regions.len());
    let mut offers = ask(&steps, |region| rebase(region).graph, setting)?;

    let is_offered_gpu = |step: &usize| offers[*step].preferred.link.processor() == Processor::Gpu;
    let nests = schedule.nests.iter().map(|nest| nest.steps.clone());
    let split = nests.filter(|steps| !steps.clone().all(|step| is_offered_gpu(&step)));
    let stranded = Vec::from_iter(split.flatten().filter(is_offered_gpu));
    if !stranded.is_empty() {
        let gpu = Err("another kernel of its loop or branch must run on the host".into());
        let on_host =
            ask(&stranded, |region| Cow::Borrowed(region), &Setting { gpu, ..setting.clone() })?;
        stranded.iter().zip(on_host).for_each(|(&step, own)| offers[step] = own);
    }

    let candidate =
        |&step: &usize| candidate(&regions[step], &offers[step], schedule.expected_runs(step));
    let candidates = Vec::from_iter(steps.iter().map(candidate));
    let groups = Groups::new(graph, &candidates, schedule, *setting.profile());
    let Placement { refusals, total } = groups.place(setting.inputs);
    let agrees = |&inputs: &Residence| {
        groups
            .place(inputs)
            .refusals
            .iter()
            .zip(&refusals)
            .all(|(other, own)| other.is_some() == own.is_some())
    };
    let suits = Residence::ALL.into_iter().filter(agrees).collect();

    // Regions that differ in where their slices start share shaders, but a routine is for one.
    let has_routine = |&step: &usize| {
        matches!(offers[step].settle(refusals[step]).accepted.code, Code::Routine(_))
    };
    let is_moved = |step: &usize| {
        stranded.binary_search(step).is_err() && rebase(&regions[*step].graph).is_moved()
    };
    let moved = Vec::from_iter(steps.into_iter().filter(has_routine).filter(is_moved));
    for (&step, own) in moved.iter().zip(ask(&moved, |region| Cow::Borrowed(region), setting)?) {
        offers[step] = own;
    }

    let kernel = |(at, (region, mut overwrites)): (usize, (Region, Vec<_>))| {
        let Selection { accepted, declined } = offers[at].settle(refusals[at]);
        overwrites.retain(|_| accepted.link.processor() == Processor::Gpu);
        Kernel { region, link: accepted.link, code: accepted.code.clone(), declined, overwrites }
    };
    let mut kernels = Vec::from_iter(regions.into_iter().zip(overwrites).enumerate().map(kernel));
    split_long(&mut kernels, setting.profile());
    Ok(Routes { kernels, suits, estimate: total })
}

/// An offer for each region. Layers repeat, so those of one `form` share one.
fn offers(
    requests: Vec<(&Region, &[Overwrite])>,
    form: fn(&Graph) -> Cow<'_, Graph>,
    setting: &Setting,
) -> Result<Vec<Arc<Offer>>> {
    let key = |&(region, overwrites): &(&Region, &[Overwrite])| {
        let work = form(&region.graph).to_string();
        (work, region.numerics.to_string(), region.has_outliers, in_place::pairs(overwrites))
    };
    let keys: Vec<_> = requests.par_iter().with_min_len(REGIONS_A_TASK).map(key).collect();
    let mut distinct = IndexMap::new();
    let kinds = Vec::from_iter(keys.into_iter().zip(requests).map(|(key, (region, _))| {
        let entry = distinct.entry(key);
        let kind = entry.index();
        entry.or_insert(region);
        kind
    }));

    let offer = |((.., in_place), region): ((_, _, _, Vec<_>), &Region)| {
        let region = Region { graph: form(&region.graph).into_owned(), ..region.clone() };
        Offer::new(&region, &in_place, setting)
    };
    // Some take a hundred times as long as others, so each is a task of its own.
    let offers: Vec<_> =
        Vec::from_iter(distinct).into_par_iter().with_max_len(1).map(offer).collect();
    let mut offers: Vec<Offer> = offers.into_iter().collect::<Result<_>>()?;
    if let Some(sharing) = &setting.sharing {
        sharing.share(offers.iter_mut().map(|offer| &mut offer.preferred.code));
    }
    let offers = Vec::from_iter(offers.into_iter().map(Arc::new));
    Ok(kinds.into_iter().map(|kind| offers[kind].clone()).collect())
}

/// A region that is expected to run so many times.
fn candidate<'r>(region: &'r Region, offer: &Offer, runs: f64) -> Candidate<'r> {
    let is_gpu = offer.preferred.link.processor() == Processor::Gpu;
    Candidate {
        region,
        on_gpu: is_gpu.then_some(offer.preferred.seconds * runs),
        on_host: offer.fallback.as_ref().map_or(f64::INFINITY, |fallback| fallback.seconds * runs),
    }
}
