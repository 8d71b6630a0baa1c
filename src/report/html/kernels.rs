//! Each distinct kernel: where it comes from, who declined it, what it was chosen over, and its code.

use super::class;
use super::time::rate;
use crate::report::explain::bytes;
use crate::report::names;
use crate::report::parameters::parameters_read;
use crate::{Kernel, Plan};
use gradloom_passes::fuse::Verdict;
use indexmap::{IndexMap, IndexSet};
use maud::{Markup, html};
use std::time::Duration;

/// The most parameters, sources or steps that are listed for a kernel.
const LISTED: usize = 24;

/// A plan's steps, sorted by the kernel that they run.
pub(super) struct Kinds<'p> {
    steps: Vec<Vec<usize>>,
    of_step: Vec<usize>,
    /// Those that each step reads.
    pub parameters: Vec<Vec<&'p str>>,
}

impl Kinds<'_> {
    pub fn of(plan: &Plan) -> Kinds<'_> {
        let mut steps = IndexMap::<String, Vec<usize>>::new();
        let mut of_step = Vec::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let entry = steps.entry(kernel.identity());
            of_step.push(entry.index());
            entry.or_default().push(step);
        }
        Kinds { steps: steps.into_values().collect(), of_step, parameters: parameters_read(plan) }
    }

    /// Where the kernel of a step is described. Browsers unfold a `details` for a link to its
    /// inside.
    pub fn link(&self, step: usize) -> String {
        format!("#kernel-{}", self.of_step[step])
    }

    /// The parameters that the kernel of a step reads, there and wherever else it runs.
    pub fn read_by_all(&self, step: usize) -> Vec<String> {
        let steps = &self.steps[self.of_step[step]];
        names::compact(steps.iter().flat_map(|&step| self.parameters[step].iter().copied()))
    }

    pub fn section(&self, plan: &Plan) -> Markup {
        html! {
            h2 { "Distinct kernels: " (self.steps.len()) }
            p {
                "Each is offered to a chain of backends, the fastest first, "
                "and runs on the first that accepts it. "
                "Beside it is the largest parameter that it reads, with a count of the others."
            }
            @for (number, steps) in self.steps.iter().enumerate() {
                @let kernel = &plan.kernels[steps[0]];
                @let parameters = self.read_by_all(steps[0]);
                details {
                    summary {
                        i.(class(kernel)) {} code { (kernel.name()) } " "
                        small {
                            (kernel.link())
                            @if steps.len() > 1 { ", in " (steps.len()) " places" }
                        }
                        (first_of(&parameters))
                    }
                    div id={ "kernel-" (number) } { (card(plan, steps, &parameters)) }
                }
            }
        }
    }
}

/// A reminder of which layer a kernel belongs to.
pub(super) fn first_of(parameters: &[String]) -> Markup {
    html! { @if !parameters.is_empty() { " " small.layer { (names::first(parameters)) } } }
}

fn card(plan: &Plan, steps: &[usize], parameters: &[String]) -> Markup {
    let kernel = &plan.kernels[steps[0]];
    let kernels = || steps.iter().map(|&step| &plan.kernels[step]);
    let origins = Vec::from_iter(kernels().map(Kernel::origins));
    let of_main_ops = origins.iter().filter_map(|own| own.first());
    let sources = names::compact_origins(of_main_ops.chain(origins.iter().flatten()).copied());
    let blocks: IndexSet<String> =
        steps.iter().map(|&step| plan.within(step).join(" › ")).collect();
    let blocks = Vec::from_iter(blocks.into_iter().filter(|within| !within.is_empty()));
    let refusals: IndexSet<_> =
        kernels().flat_map(Kernel::declined).map(|one| (one.link(), one.reason())).collect();
    let verdicts = &kernel.region.verdicts;
    html! {
        dl {
            dt { "Runs on" }
            dd { (kernel.link()) ", at step " (list(steps.iter().map(usize::to_string))) }
            @if !blocks.is_empty() { dt { "Within" } dd { (lines(&blocks)) } }
            @if !parameters.is_empty() { dt { "Parameters" } dd { (lines(parameters)) } }
            @if !sources.is_empty() { dt { "Comes from" } dd { (lines(&sources)) } }
            dt { "Work" }
            dd {
                (rate(kernel.flops(), "FLOP")) ", and "
                (bytes(kernel.traffic())) " read and written"
            }
            @if !refusals.is_empty() {
                dt { "Declined by" }
                dd { @for (link, reason) in refusals { div { b { (link) } ": " (reason) } } }
            }
            @if !verdicts.is_empty() {
                dt { "Alternatives" }
                dd {
                    @for verdict in verdicts { div { b { (verdict.rule) } " " (outcome(verdict)) } }
                    small { "Estimates, for all the kernels that a choice changes." }
                }
            }
            dt { "Fused ops" } dd { pre { (format!("{:#}", kernel.region.graph)) } }
            @for shader in kernel.shaders() {
                dt { "WGSL: " (shader.name) } dd { pre { (shader.wgsl) } }
            }
        }
    }
}

fn outcome(verdict: &Verdict) -> String {
    let [with, without] = [verdict.with, verdict.without].map(Duration::from_nanos);
    let (result, reason) = match verdict {
        _ if verdict.is_made => ("won", ""),
        _ if verdict.pays() => ("lost", ", but the rounds or the budget for preparation ran out"),
        _ if with < without => ("lost", ", which is within the model's error"),
        _ => ("lost", ""),
    };
    format!("{result}: {with:.1?} with it, {without:.1?} without{reason}")
}

fn lines(items: &[String]) -> Markup {
    html! {
        @for item in items.iter().take(LISTED) { div { code { (item) } } }
        @if items.len() > LISTED { "and " (items.len() - LISTED) " more" }
    }
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let rest = items.len().saturating_sub(LISTED);
    let listed = Vec::from_iter(items.take(LISTED)).join(", ");
    if rest > 0 { format!("{listed} and {rest} more") } else { listed }
}
