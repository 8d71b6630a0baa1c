//! The transpose of each linear op.

use super::path::ALWAYS;
use super::sweep::Rules;
use super::{alias, control};
use gradloom_ir::{
    Binary, Compare, Composite, Contraction, Edge, Elementwise, Expr, Fourier, Linalg, Node, Op,
    Quantised, Reduction, Scalar, Span, Unary, inverse,
};

/// The cotangent of each of `unknowns` that is there, given `c`, that of a `y` that is linear in
/// them.
pub(super) fn transpose<'b>(
    y: Expr<'b>,
    c: Expr<'b>,
    unknowns: &[Option<Expr<'b>>],
) -> Vec<Option<Expr<'b>>> {
    let present = Vec::from_iter(unknowns.iter().flatten().copied());
    let rules = Rules { passes: ALWAYS, node: rule, control: control::transposed };
    let mut cotangents = rules.backward(&[(y, c)], &present).into_iter();
    unknowns.iter().map(|unknown| unknown.and_then(|_| cotangents.next()?)).collect()
}

/// The cotangents of the operands of `y`, given its own, `c`. The operands that are not `linear`
/// are factors, or zero.
fn rule<'b>(y: Expr<'b>, c: Expr<'b>, linear: &[bool]) -> Vec<Option<Expr<'b>>> {
    use Elementwise::{Cast, Select};
    let op = y.owner().op();
    let args = y.owner().args();
    let x = args[0];
    let shape = args[0].shape();
    let all = |terms: &[Expr<'b>]| terms.iter().copied().map(Some).collect();
    match (&op, linear) {
        (Op::Map(Elementwise::Unary(Unary::Neg)), _) => all(&[-c]),
        (Op::Map(Elementwise::Binary(op)), _) => match (op, linear) {
            (Binary::Add, _) => all(&[c, c]),
            (Binary::Sub, _) => all(&[c, -c]),
            (Binary::Mul, [true, false]) => all(&[c * args[1]]),
            (Binary::Mul, [false, true]) => vec![None, Some(x * c)],
            (Binary::Div, [true, false]) => all(&[c / args[1]]),
            _ => refuse(y),
        },
        (Op::Map(Select), [false, ..]) => {
            vec![None, Some(c.only_where(x)), Some(x.select(c.like(0.0), c))]
        }
        (Op::Map(Cast(to)), _) if to.is_float() => all(&[c.cast(x.dtype())]),

        (Op::Reshape(_), _) => all(&[c.reshape(&shape)]),
        (Op::Transpose(order), _) => all(&[c.transpose(&inverse(order))]),
        (Op::Broadcast(to), _) => {
            all(
                &[c.sum(
                    &(0..to.len()).filter(|&axis| to[axis] != shape[axis]).collect::<Vec<_>>(),
                )],
            )
        }
        (Op::Slice(spans), _) => {
            let edges =
                spans.iter().zip(shape).map(|(&span, length)| Edge::around(span, length)).collect();
            all(&[c.apply(Op::Pad(edges, Scalar::integer(c.dtype(), 0)))])
        }
        (Op::Pad(edges, _), _) => all(&[c.apply(Op::Slice(
            edges.iter().zip(shape).map(|(edge, length)| edge.span(length)).collect(),
        ))]),
        (Op::Reverse(_), _) => all(&[c.apply(op.clone())]),
        (&Op::Unfold(window), _) => all(&[c.apply(Op::Fold(window, shape[window.axis]))]),
        (&Op::Fold(window, _), _) => all(&[c.apply(Op::Unfold(window))]),
        (&Op::Concat(axis), _) => {
            let next = |start: &mut usize, part: &Expr<'b>| {
                let span = Span::new(*start, part.shape()[axis]);
                *start += span.length;
                Some(Some(c.slice(axis, span)))
            };
            args.iter().scan(0, next).collect()
        }

        (Op::Reduce(Reduction::Sum, _), _) => all(&[c.broadcast(&shape)]),
        (&Op::CumSum(axis), _) => {
            all(&[c.apply(Op::Reverse(axis)).apply(op.clone()).apply(Op::Reverse(axis))])
        }
        (Op::Dot(dot), [true, false]) => {
            all(&[c.dot(Contraction::new(&dot.result(), &dot.rhs, &dot.lhs), args[1])])
        }
        (Op::Dot(dot), [false, true]) => {
            vec![None, Some(x.dot(Contraction::new(&dot.lhs, &dot.result(), &dot.rhs), c))]
        }
        (&Op::Composite(Composite::Quantised(op)), [true, parts @ ..])
            if !parts.contains(&true) =>
        {
            let back = Composite::Quantised(Quantised { transposed: !op.transposed, ..op });
            all(&[y.builder.add(Op::Composite(back), &[&[c], &args[1..]].concat())])
        }
        (Op::Linalg(Linalg::Solve), [false, true]) => {
            vec![None, Some(x.transposed().solve_upper(c))]
        }
        (Op::Composite(Composite::Fourier(_)), _) => {
            let last = shape.len() - 1;
            let dropped = Edge { after: shape[last] - c.shape()[last], ..Edge::default() };
            let mut parts = [x.like(0.0); 2];
            parts[y.op().result_index()] = c.pad(last, dropped, Scalar::integer(c.dtype(), 0));
            all(&Fourier::adjoint(parts)[..args.len()])
        }

        (&Op::Gather(axis), [true, false]) => {
            all(&[x.like(0.0).scatter(axis, Some(Reduction::Sum), args[1], c)])
        }
        (&Op::Scatter(axis, Some(Reduction::Sum)), [_, false, _]) => {
            vec![Some(c), None, Some(c.gather(axis, args[1]))]
        }
        (&Op::Scatter(axis, None), [_, false, _]) => {
            // Of the updates that land on one element, only the last reaches the result.
            let indices = args[1];
            let turn = y.builder.iota(&indices.shape(), axis);
            let places = turn.ty().with_length(axis, shape[axis]);
            let last = y
                .builder
                .fill(-1.0, &places)
                .scatter(axis, None, indices, turn)
                .gather(axis, indices);
            let updates = c.gather(axis, indices).only_where(last.compare(Compare::Eq, turn));
            vec![Some(c.scatter(axis, None, indices, args[2].like(0.0))), None, Some(updates)]
        }

        (Op::Composite(Composite::AttentionTangent(attention)), _)
            if !linear[..=attention.arity()].contains(&true) =>
        {
            let own = &args[..attention.arity()];
            let result = args[attention.arity()];
            let wide = |x: Expr<'b>| x.cast(x.dtype().accumulator());
            let rest =
                [attention.statistics(own), c, (wide(c) * wide(result)).sum(&[c.rank() - 1])];
            let op = Op::Composite(Composite::AttentionGradients(attention.clone()));
            let gradients = y.builder.add(op, &[own, &rest].concat());
            let gradients = (0..3).map(|index| Some(gradients.result(index)));
            std::iter::repeat_n(None, own.len() + 1).chain(gradients).collect()
        }
        (Op::Composite(op), _) => {
            let operands = Vec::from_iter(args.iter().copied().map(alias));
            let unknowns = Vec::from_iter(
                operands.iter().zip(linear).map(|(&x, is_linear)| is_linear.then_some(x)),
            );
            transpose(op.decompose(y.op().result_index(), &operands), c, &unknowns)
        }

        (Op::Barrier | Op::StopGradient | Op::Custom(..), [true, ..]) => all(&[c]),
        (Op::Pullback(pull), _) => {
            let primals = &args[..args.len().div_ceil(2)];
            let cotangents = y.builder.inline(pull, &[primals, &[c]].concat());
            primals.iter().map(|_| None).chain(cotangents.into_iter().map(Some)).collect()
        }
        _ => refuse(y),
    }
}

fn refuse(y: Expr<'_>) -> Vec<Option<Expr<'_>>> {
    y.builder.fail(not_linear(&y.node()));
    Vec::new()
}

/// Gradloom's own rules are linear, so only a user's can be to blame.
pub(super) fn not_linear(node: &Node) -> String {
    format!(
        "the rule must be linear in its tangents, and they pass through {} at {}",
        node.op.name(),
        node.origin
    )
}
