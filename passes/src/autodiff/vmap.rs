//! Batching: each op over a new leading axis. Every example keeps the bits that it has alone.

use super::path::{self, ALWAYS};
use super::{Seeds, control, placeholder};
use gradloom_ir::{
    Axes, Body, Composite, Contraction, Edge, Expr, Graph, Linalg, Mode, Op, Shape, Span, Type,
    Window,
};

/// The batches of `results`, given a batch of `size` for each of some placeholders.
///
/// Each assertion and watch that depends on a placeholder gives way to one of the whole batch.
pub fn vmap<'b>(size: usize, seeds: Seeds<'_, 'b>, results: &[Expr<'b>]) -> Vec<Option<Expr<'b>>> {
    let first = seeds.iter().map(|seed| seed.0).min_by_key(|placeholder| placeholder.id);
    let effects = first.map_or(Vec::new(), |first| first.builder.effects_from(first.id));
    let wanted = [results, &effects].concat();
    let mut batches = path::forward(
        seeds,
        &wanted,
        ALWAYS,
        |y, batches| rule(size, y, batches),
        |y, op, batches| control::batches(size, y, op, batches),
    );
    for (effect, batch) in effects.iter().zip(batches.split_off(results.len())) {
        if batch.is_some() {
            effect.builder.cancel_effect(effect.id);
        }
    }
    batches
}

fn rule<'b>(size: usize, y: Expr<'b>, batches: &[Option<Expr<'b>>]) -> Option<Expr<'b>> {
    let args = y.owner().args();
    let given = |operand: usize| batches[operand].unwrap_or(args[operand]);
    let spread = |operand: usize| {
        batches[operand]
            .unwrap_or_else(|| args[operand].broadcast(&batched(size, &args[operand].shape())))
    };
    let on_all = |op: Op| y.builder.add(op, &(0..args.len()).map(spread).collect::<Vec<_>>());
    let shifted = |axes: &[usize]| axes.iter().map(|axis| axis + 1).collect::<Axes>();
    let later = |window: Window| Window { axis: window.axis + 1, ..window };
    let indices = || batches[1].unwrap_or_else(|| args[1].reshape(&batched(1, &args[1].shape())));
    // An operand without a batch stays as it is, so a batch of vectors times one matrix is one
    // product.
    let labelled = |dot: &Contraction| {
        let labels = |own: &Axes, operand: usize| {
            batches[operand].map(|_| 0).into_iter().chain(shifted(own)).collect()
        };
        Contraction {
            lhs: labels(&dot.lhs, 0),
            rhs: labels(&dot.rhs, 1),
            rank: dot.rank + 1,
            bands: Vec::new(),
        }
    };
    Some(match y.owner().op() {
        op @ (Op::Map(_) | Op::Assert(_) | Op::Watch(_) | Op::StopGradient | Op::Barrier) => {
            on_all(op)
        }
        Op::Reshape(shape) => on_all(Op::Reshape(batched(size, &shape))),
        Op::Broadcast(shape) => on_all(Op::Broadcast(batched(size, &shape))),
        Op::Transpose(order) => on_all(Op::Transpose(batched(0, &shifted(&order)))),
        Op::Slice(spans) => {
            on_all(Op::Slice([Span::new(0, size)].into_iter().chain(spans).collect()))
        }
        Op::Pad(edges, value) => {
            on_all(Op::Pad([Edge::default()].into_iter().chain(edges).collect(), value))
        }
        Op::Reverse(axis) => on_all(Op::Reverse(axis + 1)),
        Op::Unfold(window) => on_all(Op::Unfold(later(window))),
        Op::Fold(window, length) => on_all(Op::Fold(later(window), length)),
        Op::Concat(axis) => on_all(Op::Concat(axis + 1)),
        Op::Reduce(reduction, axes) => on_all(Op::Reduce(reduction, shifted(&axes))),
        Op::CumSum(axis) => on_all(Op::CumSum(axis + 1)),
        Op::ArgSort { axis, descending } => on_all(Op::ArgSort { axis: axis + 1, descending }),
        Op::Dot(dot) => given(0).dot(labelled(&dot), given(1)),
        Op::Gather(axis) if batches[0].is_none() => gather_from_one(size, y, axis, batches[1]?),
        Op::Gather(axis) => spread(0).gather(axis + 1, indices()),
        Op::Scatter(axis, combine) => spread(0).scatter(axis + 1, combine, indices(), spread(2)),
        Op::Linalg(Linalg::Solve) => given(0).solve_lower(spread(1)),
        op @ Op::Linalg(_) => on_all(op),
        Op::Composite(op) => match op {
            Composite::Softmax(axis) => on_all(Op::Composite(Composite::Softmax(axis + 1))),
            Composite::LogSoftmax(axis) => on_all(Op::Composite(Composite::LogSoftmax(axis + 1))),
            Composite::Dense(dot, activation) => {
                let sum = if batches[0].or(batches[1]).is_some() { labelled(&dot) } else { dot };
                let sum = given(0).dot(sum, given(1)) + spread(2);
                activation.map_or(sum, |op| sum.apply(*op))
            }
            Composite::Quantised(_) if batches[1..].iter().all(Option::is_none) => {
                y.builder.add(Op::Composite(op), &Vec::from_iter((0..args.len()).map(given)))
            }
            Composite::Quantised(_) | Composite::Defined(_) => {
                let singles =
                    Vec::from_iter(args.iter().map(|arg| placeholder(y.builder, arg.ty())));
                let seeds = Vec::from_iter(
                    (0..args.len()).map(|operand| (singles[operand], spread(operand))),
                );
                vmap(size, &seeds, &[op.decompose(0, &singles)])[0]?
            }
            Composite::Delta
            | Composite::Fourier(_)
            | Composite::LayerNorm(_)
            | Composite::RmsNorm(_)
            | Composite::Gelu
            | Composite::GeluTanh
            | Composite::CrossEntropy
            | Composite::Attention(_)
            | Composite::AttentionTangent(_)
            | Composite::AttentionGradients(_) => {
                on_all(Op::Composite(op)).result(y.op().result_index())
            }
        },
        Op::Custom(mode, rule) => {
            let operands: Vec<Expr<'b>> =
                [spread(0)].into_iter().chain((1..args.len()).map(given)).collect();
            with_rule(
                y,
                batched_rule(size, mode, &rule, &operands),
                |rule| Op::Custom(mode, rule),
                &operands,
            )
        }
        Op::Pullback(rule) => {
            let operands: Vec<Expr<'b>> = (0..args.len()).map(spread).collect();
            with_rule(
                y,
                batched_rule(size, Mode::Reverse, &rule, &operands[..args.len().div_ceil(2)]),
                Op::Pullback,
                &operands,
            )
        }
        op @ (Op::Control(_) | Op::Result(..)) => {
            unreachable!("`path` has the rule for {}", op.name())
        }
        Op::Page { .. } => {
            y.builder.fail("vmap: a graph that is cut into pages cannot be batched".into())
        }
        Op::Input(..) | Op::Parameter(..) | Op::Constant(_) | Op::Fill(..) | Op::Iota(_) => {
            return None;
        }
    })
}

fn batched(size: usize, shape: &[usize]) -> Shape {
    [size].iter().chain(shape).copied().collect()
}

/// One longer gather, so that the gradient is one table and not a table for each example.
fn gather_from_one<'b>(size: usize, y: Expr<'b>, axis: usize, indices: Expr<'b>) -> Expr<'b> {
    let table = y.args()[0];
    let own = y.args()[1].ty();
    let rank = y.rank();
    let beside: Axes = (1..=axis).chain([0]).chain(axis + 1..=rank).collect();
    let joined =
        indices.transpose(&beside).reshape(&own.with_length(axis, size * own.shape[axis]).shape);
    let mut apart = y.shape();
    apart.insert(axis, size);
    table.gather(axis, joined).reshape(&apart).transpose(&gradloom_ir::inverse(&beside))
}

fn with_rule<'b>(
    y: Expr<'b>,
    rule: Result<Graph, gradloom_ir::Error>,
    op: impl FnOnce(Body) -> Op,
    operands: &[Expr<'b>],
) -> Expr<'b> {
    match rule.map_err(|error| error.message).and_then(Body::new) {
        Ok(rule) => y.builder.add(op(rule), operands),
        Err(cause) => y.builder.fail(cause),
    }
}

/// A custom derivative's rule for `primals`, which are `(y, x, ..)` with `y` and some others
/// batched.
fn batched_rule(
    size: usize,
    mode: Mode,
    rule: &Graph,
    primals: &[Expr<'_>],
) -> Result<Graph, gradloom_ir::Error> {
    let types: Vec<Type> = primals.iter().map(|primal| primal.ty()).collect();
    let (y, xs) = types.split_at(1);
    let (seeds, results) = if mode == Mode::Forward { (xs, y) } else { (y, xs) };
    Graph::function(&[&types, seeds].concat(), |builder, args| {
        let single = |(&arg, (_, _, ty)): (&_, (_, _, &Type))| {
            if Expr::ty(arg) == *ty { arg } else { placeholder(builder, ty.clone()) }
        };
        let singles: Vec<Expr<'_>> = args.iter().zip(rule.inputs()).map(single).collect();
        let seeds: Vec<_> = singles
            .iter()
            .copied()
            .zip(args.iter().copied())
            .filter(|(one, all)| one.id != all.id)
            .collect();
        let outputs = builder.inline(rule, &singles);
        let batches = vmap(size, &seeds, &outputs);
        let finish = |((output, batch), ty): ((Expr<'_>, Option<_>), &Type)| {
            let batch: Expr<'_> = batch.unwrap_or_else(|| {
                builder.expr(output.id).broadcast(&batched(size, &output.shape()))
            });
            // An operand that the examples share gets the sum of their cotangents.
            match batch.ty() == *ty {
                true => batch,
                false if ty.dtype.is_float() => batch.sum(&[0]).reshape(&ty.shape),
                false => builder.fill(0.0, ty),
            }
        };
        outputs.into_iter().zip(batches).zip(results).map(finish).collect()
    })
}
