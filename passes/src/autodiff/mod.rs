//! Transforms that append to the graph under construction: derivatives and batching.
//!
//! Each works on the nodes between some sources and some results, and builds in the context of the
//! node that it transforms, so a derivative has its primal's posture and origin. `None` stands for
//! a zero derivative, or for a value that is the same throughout a batch.

mod control;
mod cotangents;
mod jvp;
mod linearity;
mod path;
mod recompute;
mod reverse;
mod sources;
mod sweep;
mod transpose;
mod vmap;

pub use jvp::jvp;
pub use linearity::check_linear;
pub(crate) use path::{ALWAYS, DERIVATIVE, Passes};
pub use recompute::recompute;
pub use reverse::vjp;
pub use sources::{Example, check_sources};
pub use vmap::vmap;

use gradloom_ir::{Builder, Expr, Op, Type};

/// Values, each with its tangent, cotangent or batch.
pub type Seeds<'a, 'b> = &'a [(Expr<'b>, Expr<'b>)];

/// A value that a transform replaces, so that it is dead by the end. No real input has an empty
/// name.
pub fn placeholder(builder: &Builder, ty: Type) -> Expr<'_> {
    builder.add(Op::Input("".into(), ty), &[])
}

/// `x` under a node of its own, so that a derivative with respect to it leaves out the other uses
/// of `x`.
pub fn alias(x: Expr<'_>) -> Expr<'_> {
    x.apply(Op::Reshape(x.shape()))
}
