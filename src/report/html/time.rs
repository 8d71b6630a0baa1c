//! Where the time goes: by category, and for the slowest kernels against the roofline.

use super::kernels::{Kinds, first_of};
use super::roofline::{self, Point};
use super::{at, category, class};
use crate::Profile;
use crate::report::profile::Group;
use maud::{Markup, html};

/// How many of the slowest kernels are shown.
const SHOWN: usize = 10;

pub(super) fn section(profile: &Profile, kinds: &Kinds<'_>) -> Markup {
    let slowest = Vec::from_iter(profile.slowest().into_iter().take(SHOWN));
    let unseen = profile.kernels().filter(|(_, time)| time.is_zero()).count();
    let categories = profile.grouped(|kernel| format!("{} {}", class(kernel), kernel.processor()));
    let share = |group: &Group<'_>| {
        html! {
            td.number { (duration(group.seconds)) }
            td.number { (at(group.percentage(profile))) "%" }
        }
    };
    html! {
        div.pair {
            div {
                h2 { "Time by category" }
                p { "Each kernel is timed alone, over a few runs, on " (profile.device) "." }
                @if unseen > 0 {
                    p.warning {
                        (unseen)
                        " kernels were too quick for this device's clock, and count as zero."
                    }
                }
                table {
                    tr {
                        th { "Category" } th { "On" }
                        th.number { "Runs" } th.number { "Time" }
                        th.number { "Share" } th {}
                    }
                    @for group in &categories {
                        @let (class, name) = category(group.kernel.region.graph.formula());
                        @let width = at(group.percentage(profile));
                        tr {
                            td { (name) } td { (group.kernel.processor()) }
                            td.number { (group.count) } (share(group))
                            td.bar { div.(class) style={ "width:" (width) "%" } {} }
                        }
                    }
                }
            }
            div {
                h2 { "Roofline" }
                @if let Some(ceilings @ [bytes, flops]) = profile.ceilings {
                    p {
                        "The line is what this GPU reached in a copy ("
                        (rate(bytes, "B/s")) ") and in a large product ("
                        (rate(flops, "FLOP/s"))
                        "). The dots are the slowest kernels, numbered as in the table below. "
                        "A dot far below the line has room to get faster."
                    }
                    (roofline::chart(&points(&slowest), ceilings))
                } @else {
                    p { "There is none, as only a GPU's ceilings are measured." }
                }
            }
        }
        h2 { "The slowest kernels" }
        table.slowest {
            tr {
                th { "Kernel" }
                @for heading in [
                    "Runs", "Time of all", "Share", "Memory traffic", "Arithmetic",
                    "Of the roofline",
                ] {
                    th.number { (heading) }
                }
            }
            @for (group, rank) in slowest.iter().zip(1..) {
                tr {
                    td {
                        i.rank.(class(group.kernel)) { (rank) }
                        a href=(kinds.link(group.step)) { code { (group.kernel.name()) } }
                        " " small { (group.kernel.link()) }
                        (first_of(&kinds.read_by_all(group.step)))
                    }
                    td.number { (group.count) } (share(group))
                    @for (at, unit) in [(0, "B/s"), (1, "FLOP/s")] {
                        td.number {
                            @if let Some(rates) = group.rates() { (rate(rates[at], unit)) }
                        }
                    }
                    td.number { (profile.attainment(group)) }
                }
            }
        }
    }
}

fn points(slowest: &[Group<'_>]) -> Vec<Point> {
    // A copy does no arithmetic, and so has no place.
    let point = |(group, rank): (&Group<'_>, usize)| {
        let [bytes, flops] = group
            .rates()
            .filter(|rates| rates[0].min(rates[1]) > 0.0 && group.kernel.is_on_gpu())?;
        Some(Point { intensity: flops / bytes, flops, class: class(group.kernel), rank })
    };
    slowest.iter().zip(1..).filter_map(point).collect()
}

pub(super) fn duration(seconds: f64) -> String {
    scaled(seconds, &[(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")])
}

pub(super) fn rate(amount: f64, unit: &str) -> String {
    scaled(amount, &[(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, "")]) + unit
}

/// About three digits, in the first of `units` that is not too large.
fn scaled(amount: f64, units: &[(f64, &str)]) -> String {
    let (size, unit) =
        units.iter().find(|(size, _)| amount >= *size).unwrap_or(&units[units.len() - 1]);
    let precision = if amount < 10.0 * size {
        100.0
    } else if amount < 100.0 * size {
        10.0
    } else {
        1.0
    };
    format!("{} {unit}", (amount / size * precision).round() / precision)
}
