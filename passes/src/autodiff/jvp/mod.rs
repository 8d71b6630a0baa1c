//! Forward mode: the tangent of each op, built from ops that `transpose` knows.
//!
//! How each formula rounds is part of Exact's bits, so none may change.

mod combining;
mod composite;
mod custom;
mod delta;
mod elementwise;
mod linalg;

use super::path::{self, DERIVATIVE};
use super::{Seeds, control};
use gradloom_ir::{Expr, Mode, Op, Reduction, Scalar};

/// The tangent of each operand of a node.
type Tangents<'a, 'b> = &'a [Option<Expr<'b>>];

/// The tangents of `results`, given those of some sources.
pub fn jvp<'b>(seeds: Seeds<'_, 'b>, results: &[Expr<'b>]) -> Vec<Option<Expr<'b>>> {
    path::forward(seeds, results, DERIVATIVE, rule, control::tangents)
}

/// The tangent of the float `y`.
pub(super) fn rule<'b>(y: Expr<'b>, tangents: Tangents<'_, 'b>) -> Option<Expr<'b>> {
    let op = y.owner().op();
    let args = y.owner().args();
    let or_zero = |operand: usize| tangents[operand].unwrap_or_else(|| args[operand].like(0.0));
    Some(match op {
        Op::Map(op) => elementwise::rule(op, y, tangents)?,
        Op::Linalg(op) => linalg::rule(op, y, tangents)?,
        Op::Composite(op) => composite::rule(&op, y, tangents)?,

        Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Broadcast(_)
        | Op::Slice(_)
        | Op::Reverse(_)
        | Op::Unfold(_)
        | Op::Fold(..)
        | Op::Reduce(Reduction::Sum, _)
        | Op::CumSum(_) => tangents[0]?.apply(op),
        Op::Pad(edges, _) => tangents[0]?.apply(Op::Pad(edges, Scalar::integer(y.dtype(), 0))),
        Op::Concat(_) => y.builder.add(op, &(0..args.len()).map(or_zero).collect::<Vec<_>>()),
        Op::Gather(axis) => tangents[0]?.gather(axis, args[1]),
        Op::Scatter(axis, combine @ (None | Some(Reduction::Sum))) => {
            or_zero(0).scatter(axis, combine, args[1], or_zero(2))
        }
        Op::Barrier | Op::Assert(_) | Op::Watch(_) => tangents[0]?,

        Op::Dot(dot) => {
            // Reverse mode then comes to a weight's gradient last, whose kernel can so update the
            // weight in place.
            let by_weight = tangents[1].map(|dx| args[0].dot(dot.clone(), dx));
            sum(tangents[0].map(|dx| dx.dot(dot, args[1])), by_weight)?
        }
        Op::Reduce(Reduction::Product, axes) => combining::product(y, &axes, tangents[0]?),
        Op::Reduce(Reduction::Max | Reduction::Min, axes) => {
            combining::extreme(y, &axes, tangents[0]?)
        }
        Op::Scatter(axis, Some(Reduction::Product)) => {
            combining::scattered_product(y, axis, tangents[0], tangents[2])?
        }
        Op::Scatter(axis, Some(Reduction::Max | Reduction::Min)) => {
            combining::scattered_extreme(y, axis, or_zero(0), or_zero(2))
        }

        // A rule gets this node for `y`, so that higher derivatives follow the rule too.
        Op::Custom(Mode::Forward, rule) => {
            custom::tangent(&rule, &[&[y], &args[1..]].concat(), &tangents[1..])?
        }
        Op::Custom(Mode::Reverse, rule) => {
            let operands = [y]
                .into_iter()
                .chain(args[1..].iter().copied())
                .chain((1..args.len()).map(or_zero));
            y.builder.add(Op::Pullback(rule), &operands.collect::<Vec<_>>())
        }
        // It is linear in its tangents, as the transpose of a loop that holds it needs to know.
        Op::Pullback(_) if tangents[..args.len().div_ceil(2)].iter().all(Option::is_none) => {
            let primals = &args[..args.len().div_ceil(2)];
            let moved = (primals.len()..args.len()).map(or_zero);
            y.builder.add(op, &Vec::from_iter(primals.iter().copied().chain(moved)))
        }
        Op::Pullback(_) => y.builder.fail(
            "jvp: forward mode cannot pass through with_vjp; give the rule by with_jvp".into(),
        ),
        Op::Page { .. } => {
            y.builder.fail("jvp: a graph that is cut into pages has no derivative".into())
        }

        Op::Control(_) | Op::Result(..) => unreachable!("`path` has the rule for {}", op.name()),

        Op::Input(..)
        | Op::Parameter(..)
        | Op::Constant(_)
        | Op::Fill(..)
        | Op::Iota(_)
        | Op::ArgSort { .. }
        | Op::StopGradient => return None,
    })
}

fn sum<'b>(a: Option<Expr<'b>>, b: Option<Expr<'b>>) -> Option<Expr<'b>> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}
