//! Backend selection for one region: which links of the chain can compile it.
//!
//! The chain lists the kernel generators (*links*) in order of preference. The links that serve the
//! region's formula are tried in turn:
//!
//! ```text
//! for each link:
//!     skip it unless it is available, accurate enough, and over any threshold that the user set
//!     skip it if the probe has found that something which it assumes of the GPU is false
//!     skip it if it is on the GPU and an earlier GPU link has accepted
//!     compile the region, and skip the link if it has no kernel for it
//!     if it is on the GPU and the cost model has a say: keep it as provisional, and go on
//!     otherwise: stop
//! if no link stopped the search, the reference interpreter does
//! ```
//!
//! Whether the GPU repays its transfers depends on the neighbouring regions, so it is not decided
//! here. An [`Offer`] holds both the provisional GPU kernel and a fallback on the host. `place`
//! weighs them over the whole graph, and [`Offer::settle`] applies its verdict.

use super::chain::{Engine, Entry, Link, REFERENCE};
use super::cost;
use super::kernel::Code;
use super::place::Estimate;
use super::{Declined, Purpose, Setting};
use crate::backend::cpu::Routine;
use crate::{Error, Numerics, Processor, Result};
use gradloom_codegen::Refusal;
use gradloom_ir::{DType, Graph};
use gradloom_passes::partition::Region;
use std::sync::Arc;
use std::time::Duration;

/// The one or two links that could run a region.
pub(super) struct Offer {
    /// The first link that accepts the region.
    pub preferred: Acceptance,
    /// The first link on the host that accepts it, if the preferred one is on the GPU and the cost
    /// model may still reject that.
    pub fallback: Option<Acceptance>,
    /// The links before the one that stopped the search, in the chain's order.
    passed: Vec<Passed>,
}

/// A link that accepts a region, and what it compiled.
pub(super) struct Acceptance {
    pub link: &'static Link,
    pub code: Code,
    /// The cost model's estimate of the kernel's time, without transfers.
    pub seconds: f64,
    /// How many links were tried before it.
    position: usize,
}

/// The link that runs a region, and why each earlier one does not.
pub(super) struct Selection<'o> {
    pub accepted: &'o Acceptance,
    pub declined: Vec<Declined>,
}

/// A link that did not stop the search.
struct Passed {
    link: &'static Link,
    /// Why it cannot run the region. `None` for the provisional link and the admitted GPU links
    /// after it, against which only the cost model can speak.
    objection: Option<String>,
}

/// What came of trying one link.
enum Answer {
    /// It compiled the region.
    Accepted(Code),
    /// It was not asked to compile, because an earlier GPU link has accepted.
    Superseded,
    /// It is absent, too inaccurate or under its threshold, or it lacks a dtype.
    Ineligible(String),
    /// It has no kernel for this region, or none that is right on this GPU.
    Unsupported(String),
    /// It generated an invalid shader, which is a bug in its generator.
    Faulty(String),
}

impl Offer {
    /// Tries the chain's links on `region`.
    ///
    /// `in_place` pairs each input that a shader would overwrite with the output that does it.
    pub fn new(region: &Region, in_place: &[(usize, usize)], setting: &Setting) -> Result<Offer> {
        let formula = region.graph.formula();
        let accept = |link: &'static Link, code: Code, position: usize| {
            let seconds = cost::seconds(&region.graph, link.engine, &code, setting);
            Acceptance { link, code, seconds, position }
        };

        let mut passed = Vec::new();
        let mut provisional = None;
        let mut definite = None;
        let mut gpu_lacks_kernel = false;
        for entry in setting.chain.iter().filter(|entry| entry.link.serves(formula)) {
            let link = entry.link;
            let is_gpu = link.processor() == Processor::Gpu;
            let distrust = link.distrust(&region.graph, &setting.findings);
            let answer = match (ineligibility(entry, region, setting), distrust) {
                (Some(reason), _) => Answer::Ineligible(reason),
                (None, Some(reason)) => Answer::Unsupported(reason),
                _ if is_gpu && provisional.is_some() => Answer::Superseded,
                _ => compile(link, region, in_place, setting),
            };
            let objection = match answer {
                Answer::Accepted(code) => {
                    let acceptance = accept(link, code, passed.len());
                    // A threshold that the user has set replaces the cost model.
                    let awaits_cost_model =
                        is_gpu && setting.has_thresholds && entry.threshold.is_none();
                    if !awaits_cost_model {
                        definite = Some(acceptance);
                        break;
                    }
                    provisional = Some(acceptance);
                    None
                }
                Answer::Superseded => None,
                Answer::Ineligible(reason) => Some(reason),
                Answer::Unsupported(reason) => {
                    gpu_lacks_kernel |= is_gpu;
                    Some(reason)
                }
                Answer::Faulty(cause) => {
                    report_fault(link, region, &cause, setting)?;
                    Some(cause)
                }
            };
            passed.push(Passed { link, objection });
        }

        let definite =
            definite.unwrap_or_else(|| accept(REFERENCE, Code::Interpreter, passed.len()));
        let offer = match provisional {
            Some(preferred) => Offer { preferred, fallback: Some(definite), passed },
            None => Offer { preferred: definite, fallback: None, passed },
        };
        let is_on_host = offer.preferred.link.processor() != Processor::Gpu;
        if setting.is_strict && gpu_lacks_kernel && is_on_host && !is_uncut_sum(region, setting) {
            return Err(offer.no_gpu_kernel(&region.graph));
        }
        Ok(offer)
    }

    /// Selects the link that runs the region.
    ///
    /// `against_gpu` is the cost model's estimate, if it finds the host at least as fast.
    pub fn settle(&self, against_gpu: Option<Estimate>) -> Selection<'_> {
        let accepted = match &self.fallback {
            Some(fallback) if against_gpu.is_some() => fallback,
            _ => &self.preferred,
        };
        let decline = |passed: &Passed| Declined {
            link: passed.link.name,
            reason: match &passed.objection {
                Some(objection) => objection.clone(),
                None => slower_than_host(against_gpu.unwrap_or_default()),
            },
        };
        let declined = self.passed[..accepted.position].iter().map(decline).collect();
        Selection { accepted, declined }
    }

    /// The error of a strict device on which no GPU link has a kernel for `region`.
    fn no_gpu_kernel(&self, region: &Graph) -> Error {
        let declined = self.settle(None).declined;
        let reasons = Vec::from_iter(declined.iter().map(ToString::to_string)).join("; ");
        let origin = &region[region.outputs[0].value].origin;
        Error::Device(format!("the GPU cannot run the op at {origin} ({reasons})"))
    }
}

/// Whether `region` has a tensor that is larger than a binding because cutting it would have
/// changed Exact's order. Like f64, that is work for the host even on a strict device.
fn is_uncut_sum(region: &Region, setting: &Setting) -> bool {
    let limit = setting.gpu.as_ref().map_or(usize::MAX, |gpu| gpu.binding_bytes);
    region.numerics == Numerics::Exact
        && region.graph.nodes.iter().any(|node| node.ty.bytes() > limit)
}

/// Why a link may not be asked to compile `region`, or `None` if it may.
pub(super) fn ineligibility(entry: &Entry, region: &Region, setting: &Setting) -> Option<String> {
    let is_gpu = entry.link.processor() == Processor::Gpu;
    let absence = if is_gpu { setting.gpu.as_ref().err() } else { setting.simd.as_ref().err() };
    if let Some(reason) = absence.or(entry.failure.as_ref()) {
        return Some(reason.clone());
    }

    let posture = region.numerics;
    let error = entry.link.error_on(&region.graph);
    if !posture.admits(error) {
        return Some(format!("the posture ({posture}) does not admit its error of {error:e}"));
    }

    if is_gpu && region.graph.nodes.iter().any(|node| node.ty.dtype == DType::F64) {
        return Some("WGSL has no f64".into());
    }

    let threshold = entry.threshold.filter(|_| setting.has_thresholds)?;
    let flops = flops(&region.graph);
    (flops < threshold)
        .then(|| format!("{flops:.0} flops are under its threshold of {threshold:.0}"))
}

/// Has `link` generate its code for `region`.
fn compile(link: &Link, region: &Region, in_place: &[(usize, usize)], setting: &Setting) -> Answer {
    match link.engine {
        Engine::Gpu(family) => {
            let target = match &setting.gpu {
                Ok(target) => target,
                Err(absence) => return Answer::Ineligible(absence.clone()),
            };
            let mut lowered = family.lower(setting.job(region, target, in_place));
            if setting.purpose == Purpose::Inspection {
                lowered = lowered.and_then(|own| own.validate(target).map(|()| own));
            }
            match lowered {
                Ok(lowered) => Answer::Accepted(Code::Shaders(Arc::new(lowered))),
                Err(Refusal::Unsupported(reason)) => Answer::Unsupported(reason),
                Err(refusal @ Refusal::Invalid(_)) => Answer::Faulty(refusal.to_string()),
            }
        }
        Engine::Cpu { is_exact } => {
            let simd = match &setting.simd {
                Ok(simd) => *simd,
                Err(absence) => return Answer::Ineligible(absence.clone()),
            };
            match Routine::new(&region.graph, in_place, is_exact, simd, setting.threads) {
                Ok(routine) => Answer::Accepted(Code::Routine(Arc::new(routine))),
                Err(reason) => Answer::Unsupported(reason),
            }
        }
        Engine::Reference => Answer::Accepted(Code::Interpreter),
    }
}

/// A bug in a generator is an error on a strict device, and a warning on any other.
fn report_fault(link: &Link, region: &Region, cause: &str, setting: &Setting) -> Result<()> {
    if setting.is_strict {
        return Err(Error::Device(format!("{} failed on\n{}{cause}", link.name, region.graph)));
    }
    tracing::warn!("{} failed, and its work goes down the chain: {cause}", link.name);
    Ok(())
}

/// The reason that a plan gives for a GPU link that the cost model rejected.
fn slower_than_host(estimate: Estimate) -> String {
    let on_gpu = Duration::from_secs_f64(estimate.on_gpu);
    let on_host = Duration::from_secs_f64(estimate.on_host);
    format!(
        "it is under its threshold: about {on_gpu:.0?} with transfers, against {on_host:.0?} on \
         the host"
    )
}

/// The work that is compared with a threshold: at least one flop for each element of the outputs,
/// so that a region that only moves data has a size too.
fn flops(region: &Graph) -> f64 {
    let outputs = region.outputs.iter().map(|output| &region[output.value].ty);
    let elements: f64 = outputs.map(|ty| ty.elements() as f64).sum();
    region.total_flops().max(elements)
}
