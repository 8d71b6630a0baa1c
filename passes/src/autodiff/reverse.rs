//! Reverse mode: forward mode, transposed.

use super::path::{self, DERIVATIVE};
use super::transpose::transpose;
use super::{Seeds, control, jvp, placeholder};
use gradloom_ir::Expr;

/// The cotangents of `sources`, given those of some results.
///
/// Each node is linearised only when the backward sweep reaches it, and is transposed at once. Its
/// factors are thus computed next to their one use, where they fuse, instead of living through the
/// forward pass.
pub fn vjp<'b>(seeds: Seeds<'_, 'b>, sources: &[Expr<'b>]) -> Vec<Option<Expr<'b>>> {
    let rule = |y: Expr<'b>, cotangent: Expr<'b>, wanted: &[bool]| {
        let tangent =
            |(x, &is_wanted): (&Expr<'b>, &bool)| is_wanted.then(|| placeholder(y.builder, x.ty()));
        let tangents: Vec<Option<Expr<'b>>> =
            y.owner().args().iter().zip(wanted).map(tangent).collect();
        let Some(linear) = jvp::rule(y, &tangents) else { return Vec::new() };
        transpose(linear, cotangent, &tangents)
    };
    path::backward(seeds, sources, DERIVATIVE, rule, control::cotangents)
}
