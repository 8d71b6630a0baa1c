//! A plan or a profile as one page. It has no scripts and loads nothing, and `maud` escapes every
//! name in it.

mod flow;
mod fold;
mod kernels;
mod memory;
mod roofline;
mod time;

use super::explain::bytes;
use crate::{Kernel, Plan, Profile};
use flow::Flow;
use gradloom_ir::Formula;
use gradloom_passes::rewrite::{Fidelity, RULES};
use kernels::Kinds;
use maud::{DOCTYPE, Markup, PreEscaped, html};

impl Plan {
    /// A self-contained page on the graph before and after fusion, the rules that fired, memory,
    /// and each kernel.
    pub fn to_html(&self, title: &str) -> String {
        page(title, self, None).into_string()
    }
}

impl Profile {
    /// The page of [`Plan::to_html`], with the time by category, and the slowest kernels against
    /// the roofline.
    pub fn to_html(&self, title: &str) -> String {
        page(title, &self.plan, Some(self)).into_string()
    }
}

fn page(title: &str, plan: &Plan, profile: Option<&Profile>) -> Markup {
    let kinds = Kinds::of(plan);
    let before = Flow::of_ops(&plan.traced);
    let after = Flow::of_kernels(plan, &kinds);
    let on_gpu = plan.kernels.iter().filter(|kernel| kernel.is_on_gpu()).count();
    let dispatches: usize = plan.kernels.iter().map(Kernel::dispatches).sum();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) " · Gradloom" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                div.figures {
                    @if let Some(profile) = profile {
                        (figure(&time::duration(profile.seconds()), "in kernels, for one run"))
                    }
                    (figure(
                        &format!("{} → {}", before.len(), after.len()),
                        "ops, fused into kernels",
                    ))
                    (figure(
                        &format!("{on_gpu} of {}", after.len()),
                        &format!("kernels on the GPU, in {dispatches} dispatches"),
                    ))
                    @if let count @ 1.. = plan.prepared_kernels().len() {
                        (figure(
                            &bytes(plan.kept_bytes()),
                            &format!("prepared once, by {count} more kernels"),
                        ))
                    }
                    (figure(&bytes(plan.peak_bytes()), "memory allocated"))
                    (figure(&plan.numerics.to_string(), "numerics: the error allowed"))
                }
                @if let Some(profile) = profile { (time::section(profile, &kinds)) }
                h2 { "Before and after fusion" }
                p {
                    "A kernel does several ops in one pass over memory. "
                    "It is named for them and for its result's type. "
                    "Both lists run from top to bottom, and scroll; "
                    "an arc carries a result to its reader. "
                    "Layers that repeat are shown once, in a yellow frame with their count. "
                    "Views, such as reshapes, are left out."
                    @if !plan.schedule.blocks.is_empty() {
                        " The body of a loop or a branch is in a dashed box, and counts once."
                    }
                }
                p.legend { @for (class, name) in CATEGORIES { span { i.(class) {} (name) } } }
                div.pair {
                    div {
                        h3 {
                            "The program: " (before.len()) " ops, with the weights that they read"
                        }
                        (before.draw())
                    }
                    div {
                        h3 {
                            "What runs: " (after.len())
                            " kernels. Click for details."
                        }
                        (after.draw())
                    }
                }
                div.pair {
                    div { (memory::section(plan)) }
                    div { (rules(plan)) }
                }
                (kinds.section(plan))
            }
        }
    }
}

fn figure(value: &str, meaning: &str) -> Markup {
    html! { div { b { (value) } (meaning) } }
}

fn rules(plan: &Plan) -> Markup {
    let rounds =
        |name| RULES.iter().any(|rule| rule.name == name && rule.fidelity == Fidelity::Envelope);
    html! {
        h2 { "Rules that fired" }
        p {
            "Before ops are fused, rules rewrite them into cheaper forms. "
            @if plan.fired.is_empty() { "None applied here." }
        }
        @if !plan.fired.is_empty() {
            table {
                tr { th { "Rule" } th.number { "Ops rewritten" } th { "Effect on results" } }
                @for &(name, count) in &plan.fired {
                    tr {
                        td { code { (name) } }
                        td.number { (count) }
                        td {
                            @if rounds(name) { "may round differently" } @else { "none" }
                        }
                    }
                }
            }
        }
    }
}

/// The style of each kind of work, and its name for readers.
const CATEGORIES: [(&str, &str); 5] = [
    ("product", "matrix product"),
    ("attention", "attention"),
    ("reduction", "reduction or norm"),
    ("map", "elementwise or copy"),
    ("other", "scatter, scan, sort or other"),
];

fn category(formula: Formula) -> (&'static str, &'static str) {
    CATEGORIES[match formula {
        Formula::Matmul | Formula::Vector { .. } => 0,
        Formula::Attention | Formula::Recurrence => 1,
        Formula::Rows { .. } | Formula::Reduce => 2,
        Formula::Map => 3,
        _ => 4,
    }]
}

fn class(kernel: &Kernel) -> &'static str {
    category(kernel.region.graph.formula()).0
}

/// A coordinate, without needless digits.
fn at(value: f64) -> String {
    format!("{value:.1}")
}
