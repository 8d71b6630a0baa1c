//! Each distinct kernel: where it comes from, who declined it, what it was chosen over, and its code.

use super::class;
use crate::report::explain::bytes;
use crate::{Kernel, Plan};
use gradloom_passes::fuse::Verdict;
use indexmap::{IndexMap, IndexSet};
use maud::{Markup, html};
use std::time::Duration;

/// The most source lines or steps that are listed for a kernel.
const LISTED: usize = 24;

/// A plan's steps, sorted by the kernel that they run.
pub(super) struct Kinds {
    steps: Vec<Vec<usize>>,
    of_step: Vec<usize>,
}

impl Kinds {
    pub fn of(plan: &Plan) -> Kinds {
        let mut steps = IndexMap::<String, Vec<usize>>::new();
        let mut of_step = Vec::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let entry = steps.entry(kernel.identity());
            of_step.push(entry.index());
            entry.or_default().push(step);
        }
        Kinds { steps: steps.into_values().collect(), of_step }
    }

    /// Where the kernel of a step is described. Browsers unfold a `details` for a link to its
    /// inside.
    pub fn link(&self, step: usize) -> String {
        format!("#kernel-{}", self.of_step[step])
    }

    pub fn section(&self, plan: &Plan) -> Markup {
        html! {
            h2 { "Distinct kernels: " (self.steps.len()) }
            p {
                "Each is offered to a chain of backends, the fastest first, "
                "and runs on the first that accepts it."
            }
            @for (number, steps) in self.steps.iter().enumerate() {
                @let kernel = &plan.kernels[steps[0]];
                details {
                    summary {
                        i.(class(kernel)) {} code { (kernel.name()) }
                        small {
                            (kernel.link()) @if steps.len() > 1 { ", runs " (steps.len()) " times" }
                        }
                    }
                    div id={ "kernel-" (number) } { (card(plan, kernel, steps)) }
                }
            }
        }
    }
}

fn card(plan: &Plan, kernel: &Kernel, steps: &[usize]) -> Markup {
    let kernels = || steps.iter().map(|&step| &plan.kernels[step]);
    let origins: IndexSet<String> = kernels().flat_map(Kernel::origins).collect();
    let refusals: IndexSet<_> =
        kernels().flat_map(Kernel::declined).map(|one| (one.link(), one.reason())).collect();
    let verdicts = &kernel.region.verdicts;
    html! {
        dl {
            dt { "Runs on" }
            dd { (kernel.link()) ", at step " (list(steps.iter().map(usize::to_string))) }
            dt { "Work" }
            dd {
                (format!("{:.0}", kernel.flops())) " flops, and "
                (bytes(kernel.traffic())) " read and written"
            }
            @if !origins.is_empty() {
                dt { "Comes from" } dd { code { (list(origins.into_iter())) } }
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

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let rest = items.len().saturating_sub(LISTED);
    let listed = Vec::from_iter(items.take(LISTED)).join(", ");
    if rest > 0 { format!("{listed} and {rest} more") } else { listed }
}
