//! Reverse mode: forward mode, transposed.

use super::path::DERIVATIVE;
use super::sweep::Rules;
use super::transpose::transpose;
use super::{Seeds, control, jvp, placeholder};
use gradloom_ir::Expr;

pub(super) const REVERSE: Rules =
    Rules { passes: DERIVATIVE, node: rule, control: control::cotangents };

/// The cotangents of `sources`, given those of some results.
///
/// Each node is linearised only when the backward sweep reaches it, and is transposed at once. Its
/// factors are thus computed next to their one use, where they fuse, instead of living through the
/// forward pass.
pub fn vjp<'b>(seeds: Seeds<'_, 'b>, sources: &[Expr<'b>]) -> Vec<Option<Expr<'b>>> {
    REVERSE.backward(seeds, sources)
}

fn rule<'b>(y: Expr<'b>, cotangent: Expr<'b>, wanted: &[bool]) -> Vec<Option<Expr<'b>>> {
    let tangent =
        |(x, &is_wanted): (&Expr<'b>, &bool)| is_wanted.then(|| placeholder(y.builder, x.ty()));
    let tangents: Vec<Option<Expr<'b>>> =
        y.owner().args().iter().zip(wanted).map(tangent).collect();
    let Some(linear) = jvp::rule(y, &tangents) else { return Vec::new() };
    transpose(linear, cotangent, &tangents)
}
