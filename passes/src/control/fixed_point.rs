//! A fixed point, differentiated by the implicit function theorem.
//!
//! If `x = f(x, p)`, then a cotangent `c` of `x` gives `p` the cotangent `u ∂f/∂p`, where
//! `u = c + u ∂f/∂x`. That is a fixed point too, and iterating reaches it as fast as it reached
//! `x`. So the gradient keeps no step, and does not depend on the start.

use super::build::{captured, refuse, unwatched};
use super::{Recorded, looped, while_loop};
use crate::autodiff::{alias, vjp};
use gradloom_ir::{
    Axes, Binary, Body, Compare, DType, Error, Expr, Graph, Mode, Op, Reduction, Type, Unary,
};

/// When an iteration ends.
#[derive(Clone, Copy, Debug)]
pub struct Convergence {
    /// The largest change of an element in the last step, as a share of the largest element of the
    /// result. The start has no part in it, as that may be far larger.
    pub tolerance: f64,
    /// The steps after which the run fails.
    pub bound: usize,
}

/// The float that `step` leaves as it is, found by iterating from `start`.
pub fn fixed_point<'b>(convergence: Convergence, start: Expr<'b>, step: Recorded<'b>) -> Expr<'b> {
    let builder = start.builder;
    let shared = captured(&[&step]);
    let with_rule = unwatched(&step, &shared).and_then(|body| {
        let rule = rule(convergence, &body.without_assertions(), &start.ty());
        Ok((Body::new(rule.map_err(|error| error.message)?)?, body))
    });
    let (rule, body) = match with_rule {
        Ok(both) => both,
        Err(cause) => return refuse(builder, "fixed_point", &cause, &[start.ty()])[0],
    };
    let apply = |x: Expr<'b>| builder.inline(&body, &[&[x], &shared[..]].concat())[0];
    let solution = iterate(convergence, "a fixed point", start, apply).apply(Op::StopGradient);
    builder.add(Op::Custom(Mode::Reverse, rule), &[&[solution], &shared[..]].concat())
}

/// From the solution, the shared operands of `body` and the solution's cotangent, to theirs.
fn rule(convergence: Convergence, body: &Graph, solution: &Type) -> Result<Graph, Error> {
    let types = Vec::from_iter(body.inputs().map(|(.., ty)| ty).chain([solution]).cloned());
    Graph::function(&types, |builder, args| {
        let (&cotangent, primals) = args.split_last().expect("the cotangent is an input");
        let pull_back = |u, wanted: std::ops::Range<usize>| {
            let inputs = Vec::from_iter(primals.iter().copied().map(alias));
            let sources = &inputs[wanted];
            let terms = vjp(&[(builder.inline(body, &inputs)[0], u)], sources).into_iter();
            Vec::from_iter(terms.zip(sources).map(|(term, x)| term.unwrap_or_else(|| x.like(0.0))))
        };
        let what = "the gradient of a fixed point";
        let u = iterate(convergence, what, cotangent, |u| cotangent + pull_back(u, 0..1)[0]);
        pull_back(u, 1..primals.len())
    })
}

fn iterate<'b>(
    Convergence { tolerance, bound }: Convergence,
    what: &str,
    start: Expr<'b>,
    apply: impl FnOnce(Expr<'b>) -> Expr<'b>,
) -> Expr<'b> {
    if start.ty().elements() == 0 {
        return start;
    }
    let builder = start.builder;
    let largest = |x: Expr<'b>| {
        let all = Axes::from_iter(0..x.rank());
        x.apply(Op::StopGradient).unary(Unary::Abs).reduce(Reduction::Max, &all).reshape(&[])
    };
    let number = |value: f64, dtype| builder.fill(value, &Type::new(dtype, &[]));
    let first = [number(1.0, DType::Bool), start, number(f64::INFINITY, start.dtype())];
    let step = looped(builder, &first, &[], |state, _| {
        let next = apply(state[1]);
        let change = largest(next - state[1]);
        let size = largest(next);
        // An infinite result would allow any change. Its own may be finite, if a device fuses the
        // step's product with the subtraction.
        let is_finite = size.compare(Compare::Lt, size.like(f64::INFINITY));
        let is_settled =
            change.compare(Compare::Le, size * tolerance).binary(Binary::And, is_finite);
        vec![is_settled.unary(Unary::Not), next, change]
    });
    let last = while_loop(Some(bound), &first, step);
    let message = format!("{what} still changes after {bound} steps");
    builder.add(Op::Assert(message.into()), &[last[2], last[0].unary(Unary::Not)]);
    last[1]
}
