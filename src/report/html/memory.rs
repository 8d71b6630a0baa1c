//! Memory over the steps of a run.

use super::at;
use crate::Plan;
use crate::report::explain::bytes;
use crate::report::occupancy::Occupancy;
use maud::{Markup, html};

const LEFT: f64 = 70.0;
const RIGHT: f64 = 395.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 190.0;

pub(super) fn section(plan: &Plan) -> Markup {
    let Occupancy { stored, computed } = Occupancy::of(plan);
    let peak = plan.peak_bytes();
    let x = |step: usize| at(LEFT + (RIGHT - LEFT) * step as f64 / computed.len().max(1) as f64);
    let y = |bytes: usize| at(BOTTOM - (BOTTOM - TOP) * bytes as f64 / peak.max(1) as f64);
    let stairs = computed
        .iter()
        .enumerate()
        .map(|(step, bytes)| format!("V{}H{}", y(stored + bytes), x(step + 1)));
    html! {
        h2 { "Memory over a run" }
        p.legend {
            span { i.stored {} "parameters and inputs, " (bytes(stored)) }
            span {
                i.computed {}
                "in use, up to " (bytes(computed.iter().copied().max().unwrap_or(0)))
            }
            span { "┄ allocated" }
        }
        svg.chart viewBox="0 0 400 215" {
            path.computed d={
                "M" (LEFT) " " (y(stored)) (String::from_iter(stairs)) "V" (y(stored)) "Z"
            } {}
            path.stored d={
                "M" (LEFT) " " (BOTTOM) "V" (y(stored)) "H" (RIGHT) "V" (BOTTOM) "Z"
            } {}
            path.limit d={ "M" (LEFT) " " (TOP) "H" (RIGHT) } {}
            @for amount in [0, peak / 2, peak] {
                text.end x=(LEFT - 6.0) y=(y(amount)) { (bytes(amount)) }
            }
            text x=(LEFT) y=(BOTTOM + 14.0) { "first kernel" }
            text.end x=(RIGHT) y=(BOTTOM + 14.0) { "last kernel" }
        }
    }
}
