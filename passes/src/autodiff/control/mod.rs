//! Derivatives and batches of loops and branches. Each is another loop or branch, whose body is the
//! transform of the old one's.

mod batch;
mod forward;
mod lineage;
mod residuals;
mod reverse;
mod reverse_scan;
mod reverse_step;
pub(super) mod steady;

pub(super) use batch::batches;
pub(super) use forward::tangents;
pub(super) use reverse::{cotangents, transposed};

use super::path::Carried;
use gradloom_ir::Expr;

fn presence(values: Carried<'_, '_>) -> Vec<bool> {
    values.iter().map(Option::is_some).collect()
}

fn present<'b>(values: Carried<'_, 'b>) -> Vec<Expr<'b>> {
    values.iter().flatten().copied().collect()
}

/// Each of `values` that has a derivative, with that.
fn paired<'b>(values: &[Expr<'b>], derivatives: Carried<'_, 'b>) -> Vec<(Expr<'b>, Expr<'b>)> {
    values.iter().zip(derivatives).filter_map(|(&x, &derivative)| Some((x, derivative?))).collect()
}

/// Each derivative, or where there is none `zero` in the type of its value.
fn or_filled<'b>(derivatives: Carried<'_, 'b>, values: &[Expr<'b>], zero: f64) -> Vec<Expr<'b>> {
    derivatives.iter().zip(values).map(|(own, x)| own.unwrap_or_else(|| x.like(zero))).collect()
}

/// See [`alias`](super::alias). It also keeps two operands apart that are one value.
fn aliases<'b>(values: &[Expr<'b>]) -> Vec<Expr<'b>> {
    values.iter().copied().map(super::alias).collect()
}
