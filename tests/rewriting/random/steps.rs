//! A way to build each op of the IR on random operands.

use super::generator::{Generator, Kind};
use gradloom_ir::{
    Attention, Axes, Binary, Body, Compare, Composite, Contraction, DType, Delta, Edge,
    Elementwise, Expr, Format, Graph, Mode, Offset, Op, Quantised, Reduction, Scalar, Shape, Span,
    Type, Unary, Window,
};

type Step = for<'b> fn(&Generator<'b>) -> Expr<'b>;

/// Each step, with how often it comes up.
pub const STEPS: &[(usize, Step)] = &[
    (10, unary),
    (10, binary),
    (2, compare),
    (2, select),
    (3, |g| g.value(0, any).cast(g.dtype(any))),
    (1, threefry),
    (2, reshape),
    (3, transpose),
    (1, broadcast),
    (2, slice),
    (1, |g| along(g, any, Op::Reverse)),
    (2, pad),
    (1, unfold),
    (1, fold),
    (2, concat),
    (4, reduce),
    (1, |g| along(g, numeric, Op::CumSum)),
    (3, dot),
    (2, dense),
    (2, gather),
    (2, scatter),
    (1, |g| along(g, any, |axis| Op::ArgSort { axis, descending: g.dice.one_in(2) })),
    (5, row_formula),
    (1, flattened_softmax),
    (1, cross_entropy),
    (2, attention),
    (2, projections),
    (1, delta_rule),
    (2, marker),
];

fn any(_: DType) -> bool {
    true
}

fn numeric(dtype: DType) -> bool {
    dtype != DType::Bool
}

fn along<'b>(
    g: &Generator<'b>,
    accepts: fn(DType) -> bool,
    op: impl FnOnce(usize) -> Op,
) -> Expr<'b> {
    let (x, axis) = g.along(accepts);
    x.apply(op(axis))
}

/// Whether to bring a float into an op's domain. A NaN would hide the faults of every later op.
fn tames(g: &Generator<'_>, x: Expr<'_>) -> bool {
    x.dtype().is_float() && (g.kind == Kind::Differentiable || !g.dice.one_in(4))
}

fn unary<'b>(g: &Generator<'b>) -> Expr<'b> {
    use Unary::*;
    let op = g.dice.pick(Unary::ALL);
    let x = g.value(0, |dtype| op.accepts(dtype));
    match op {
        Sqrt | Log | Log1p | Acosh if tames(g, x) => (x * x + 1.5).unary(op),
        Asin | Acos | Atanh | Tan | Exp | Expm1 | Sinh | Cosh if tames(g, x) => {
            (x.unary(Tanh) * 0.9).unary(op)
        }
        _ => x.unary(op),
    }
}

fn binary<'b>(g: &Generator<'b>) -> Expr<'b> {
    let op = g.dice.pick(&[Binary::ALL, &[Binary::Add, Binary::Mul]].concat());
    let a = g.value(0, |dtype| op.accepts(dtype));
    let b = g.of(&a.ty());
    match op {
        Binary::Div | Binary::Rem if tames(g, a) => a.binary(op, b * b + 0.7),
        Binary::Pow if tames(g, a) => (a * a + 0.7).binary(op, b.unary(Unary::Tanh)),
        _ if g.dice.one_in(2) && !matches!(op, Binary::Div | Binary::Rem | Binary::Pow) => {
            b.binary(op, a)
        }
        _ => a.binary(op, b),
    }
}

fn compare<'b>(g: &Generator<'b>) -> Expr<'b> {
    let a = g.value(0, any);
    a.compare(g.dice.pick(Compare::ALL), g.of(&a.ty()))
}

fn select<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(0, any);
    g.of(&x.ty().with_dtype(DType::Bool)).select(x, g.of(&x.ty()))
}

fn threefry<'b>(g: &Generator<'b>) -> Expr<'b> {
    let key = g.value(0, |dtype| dtype == DType::U32);
    key.map(Elementwise::Threefry, &[(); 3].map(|()| g.of(&key.ty())))
}

fn reshape<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(0, any);
    let (mut rest, mut shape) = (x.ty().elements(), Shape::new());
    for _ in 0..g.dice.below(4) {
        let divisors: Vec<usize> =
            (1..=rest.max(1)).filter(|&divisor| rest % divisor == 0).collect();
        shape.push(g.dice.pick(&divisors));
        rest /= shape[shape.len() - 1];
    }
    if rest != 1 {
        shape.push(rest);
    }
    x.apply(Op::Reshape(shape))
}

fn transpose<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(2, any);
    x.apply(Op::Transpose(g.dice.permutation(x.rank())))
}

fn broadcast<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(3, any);
    x.apply(Op::Broadcast(
        x.shape().iter().map(|&length| if length == 1 { g.length() } else { length }).collect(),
    ))
}

fn slice<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(1, any);
    let span = |&length: &usize| {
        let (start, step) = (g.dice.below(length / 3 + 1), g.dice.pick(&[1, 1, 2, 3]));
        Span { start, step, length: (length - start - g.dice.below(length / 3 + 1)).div_ceil(step) }
    };
    x.apply(Op::Slice(x.shape().iter().map(span).collect()))
}

fn pad<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(1, any);
    let width = || g.dice.pick(&[0, 0, 0, 1, 2]);
    let edges = (0..x.rank())
        .map(|_| Edge { before: width(), after: width(), between: width() / 2 })
        .collect();
    x.apply(Op::Pad(edges, Scalar::float(x.dtype(), g.dice.pick(&[0.0, 1.0, -2.5]))))
}

/// Windows of which at least one fits, unless the axis is empty.
fn window(g: &Generator<'_>, axis: usize, length: usize) -> Window {
    let (stride, dilation) = (1 + g.dice.below(3), 1 + g.dice.below(2));
    Window {
        axis,
        size: (1 + g.dice.below(3)).min(length.div_ceil(dilation)).max(1),
        stride,
        dilation,
    }
}

fn unfold<'b>(g: &Generator<'b>) -> Expr<'b> {
    let (x, axis) = g.along(any);
    x.apply(Op::Unfold(window(g, axis, x.shape()[axis])))
}

fn fold<'b>(g: &Generator<'b>) -> Expr<'b> {
    let (x, axis) = g.along(numeric);
    let window = window(g, axis, x.shape()[axis]);
    let windows = x.apply(Op::Unfold(window));
    (windows + g.of(&windows.ty())).apply(Op::Fold(window, x.shape()[axis]))
}

fn concat<'b>(g: &Generator<'b>) -> Expr<'b> {
    let (x, axis) = g.along(any);
    let mut parts: Vec<_> = (0..g.dice.pick(&[0, 1, 2, 5]))
        .map(|_| g.of(&x.ty().with_length(axis, g.length())))
        .collect();
    parts.insert(g.dice.below(parts.len() + 1), x);
    g.builder.add(Op::Concat(axis), &parts)
}

fn reduce<'b>(g: &Generator<'b>) -> Expr<'b> {
    let reduction = g.dice.pick(Reduction::ALL);
    let (x, axis) = g.along(|dtype| reduction.binary().accepts(dtype));
    let axes: Axes = (0..x.rank()).filter(|&other| other == axis || g.dice.one_in(4)).collect();
    let x = if reduction == Reduction::Product && tames(g, x) {
        x.unary(Unary::Tanh) * 0.1 + 1.0
    } else {
        x
    };
    let reduced = x.reduce(reduction, &axes);
    if g.dice.one_in(3) { x.binary(reduction.binary(), reduced) } else { reduced }
}

/// Each axis of the first operand is summed, batched or its own, and the labels come in any order.
fn product<'b>(g: &Generator<'b>, accepts: fn(DType) -> bool) -> Expr<'b> {
    let (a, summed) = g.along(accepts);
    let (own, rank) = ((0..a.rank()).collect::<Axes>(), a.rank());
    let shared: Axes =
        own.iter().copied().filter(|&label| label == summed || g.dice.one_in(2)).collect();
    let is_kept = |label: &usize| *label != summed && !(shared.contains(label) && g.dice.one_in(4));
    let columns = (!g.dice.one_in(6)).then_some(rank);
    let shuffled = |labels: Axes| {
        Axes::from_iter(g.dice.permutation(labels.len()).iter().map(|&at| labels[at]))
    };
    let result = shuffled(own.iter().copied().filter(is_kept).chain(columns).collect());
    let other = shuffled(shared.iter().copied().chain(columns).collect());
    let shape = other
        .iter()
        .map(|&label| a.shape().get(label).copied().unwrap_or_else(|| g.length()))
        .collect();
    let b = g.of(&Type { dtype: a.dtype(), shape });
    match g.dice.one_in(2) {
        true => a.dot(Contraction::new(&own, &other, &result), b),
        false => b.dot(Contraction::new(&other, &own, &result), a),
    }
}

fn dot<'b>(g: &Generator<'b>) -> Expr<'b> {
    let y = product(g, numeric);
    if g.dice.one_in(3) { y.transpose(&g.dice.permutation(y.rank())) } else { y }
}

/// A composite, or now and then its decomposition, for the rules to find.
fn composite<'b>(g: &Generator<'b>, op: Composite, args: &[Expr<'b>]) -> Expr<'b> {
    if g.dice.one_in(3) { op.decompose(0, args) } else { g.builder.composite(op, 0, args) }
}

fn dense<'b>(g: &Generator<'b>) -> Expr<'b> {
    let y = product(g, DType::is_float);
    let Op::Dot(contraction) = y.op() else { unreachable!() };
    let plain =
        [Unary::Relu, Unary::Tanh, Unary::Sigmoid].map(|op| Op::Map(Elementwise::Unary(op)));
    let activation = g.dice.pick(&[&plain[..], &[Op::Composite(Composite::Gelu)]].concat());
    let op = Composite::Dense(contraction, (!g.dice.one_in(4)).then(|| activation.into()));
    composite(g, op, &[y.args()[0], y.args()[1], g.of(&y.ty())])
}

fn indices<'b>(g: &Generator<'b>, x: Expr<'b>, axis: usize) -> Expr<'b> {
    let shape = x.shape().iter().map(|&length| if g.dice.one_in(2) { 1 } else { length }).collect();
    g.of(&Type { dtype: g.dice.pick(&[DType::I32, DType::I64]), shape }
        .with_length(axis, g.length()))
}

fn gather<'b>(g: &Generator<'b>) -> Expr<'b> {
    let (x, axis) = g.along(any);
    x.gather(axis, indices(g, x, axis))
}

fn scatter<'b>(g: &Generator<'b>) -> Expr<'b> {
    let reduction = (!g.dice.one_in(4)).then(|| g.dice.pick(Reduction::ALL));
    let (x, axis) = g.along(|dtype| reduction.is_none_or(|op| op.binary().accepts(dtype)));
    let indices = indices(g, x, axis);
    x.scatter(axis, reduction, indices, g.of(&x.ty().with_length(axis, indices.shape()[axis])))
}

fn row_formula<'b>(g: &Generator<'b>) -> Expr<'b> {
    use Composite::*;
    let ((x, axis), epsilon) = (g.along(DType::is_float), Scalar::real(g.dice.pick(&[1e-2, 1e-5])));
    let ops =
        [Softmax(axis), LogSoftmax(axis), LayerNorm(epsilon), RmsNorm(epsilon), Gelu, GeluTanh];
    composite(g, g.dice.pick(&ops), &[x])
}

fn flattened_softmax<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(3, DType::is_float);
    let [rows, columns, _] = x.ty().around(x.rank() - 1);
    x.reshape(&[rows, columns]).composite(Composite::Softmax(1)).reshape(&x.shape())
}

fn cross_entropy<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(1, DType::is_float);
    let labels = g.of(&x
        .ty()
        .with_length(x.rank() - 1, 1)
        .with_dtype(g.dice.pick(&[DType::I32, DType::I64])));
    composite(g, Composite::CrossEntropy, &[x, labels])
}

fn attention<'b>(g: &Generator<'b>) -> Expr<'b> {
    let query = g.value(2, DType::is_float);
    let (keys, last) = (g.length(), query.rank() - 1);
    let (key, scores) =
        (query.ty().with_length(last - 1, keys), query.ty().with_length(last, keys));
    let mut args = vec![query, g.of(&key), g.of(&key.with_length(last, g.length()))];
    let (bias, mask) = (g.dice.one_in(3), g.dice.one_in(3));
    args.extend(bias.then(|| g.of(&scores)));
    args.extend(mask.then(|| g.of(&scores.with_dtype(DType::Bool))));
    let causal = g.dice.one_in(3).then(|| g.dice.pick(&[-1, 0, 2]));
    composite(
        g,
        Composite::Attention(Attention {
            scale: Scalar::real(0.3),
            causal,
            bias,
            mask,
            finite: false,
        }),
        &args,
    )
}

/// One or two products of a value with weights, of floats or of int4. The value is often a single
/// normalised vector.
fn projections<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(0, DType::is_float);
    let (rows, depth, columns) =
        (g.dice.pick(&[1, 1, 1, 2, 5]), g.dice.pick(&[16, 24, 64]), g.length().max(3));
    let room = Edge { after: rows * depth, ..Edge::default() };
    let flat = x.reshape(&[x.ty().elements()]).pad(0, room, Scalar::float(x.dtype(), 0.5));
    let x = flat.slice(0, Span::new(0, rows * depth)).reshape(&[rows, depth]);
    let x = if g.dice.one_in(2) { x.composite(Composite::RmsNorm(Scalar::real(1e-2))) } else { x };
    let project = || {
        let (transposed, group) = (g.dice.one_in(3), g.dice.pick(&[8, 16, 20, 64]));
        let leaf = |dtype, shape: [usize; 2]| g.of(&Type::new(dtype, &shape));
        if g.dice.one_in(2) {
            let shape = if transposed { [columns, depth] } else { [depth, columns] };
            return x.dot(Contraction::matmul(2, transposed), leaf(x.dtype(), shape));
        }
        let (words, groups) =
            (leaf(DType::I32, [depth / 8, columns]), [depth.div_ceil(group), columns]);
        // Small integers keep the scales finite, and products fill all eight nibbles.
        let nibbles = |shape| {
            leaf(DType::I32, shape)
                .binary(Binary::And, g.builder.fill(15.0, &Type::new(DType::I32, &shape)))
        };
        let operands = [
            x,
            words * 930_724_223.0,
            nibbles(groups).cast(x.dtype()) * 0.01,
            nibbles(groups).cast(DType::U8),
        ];
        g.builder.add(Quantised::op(Format::new(4, group, Offset::Zero)), &operands)
    };
    if g.dice.one_in(2) { project() } else { project() * project() }
}

fn delta_rule<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(2, DType::is_float);
    let (axis, features) = (x.rank() - 2, g.length());
    let steps = x.pad(axis, Edge { after: 1, ..Edge::default() }, Scalar::float(x.dtype(), 0.5));
    let query = steps.slice(axis, Span::new(0, steps.shape()[axis].min(3)));
    let (values, gate) =
        (query.ty().with_length(axis + 1, features), query.ty().with_length(axis + 1, 1));
    let state = values.with_length(axis, query.shape()[axis + 1]);
    let key = g.of(&query.ty()).unary(Unary::Tanh) / query.shape()[axis + 1] as f64;
    let args = [query, key, g.of(&values), g.of(&gate), g.of(&gate), g.of(&state)];
    let rule = g.builder.add(Op::Composite(Composite::Delta), &args);
    let parts = Delta::RESULTS.map(|part| rule.result(part as usize));
    if g.dice.one_in(2) { g.dice.pick(&parts) } else { g.builder.add(Op::Concat(axis), &parts) }
}

fn marker<'b>(g: &Generator<'b>) -> Expr<'b> {
    let x = g.value(0, DType::is_float);
    match g.dice.below(3) {
        0 if g.kind == Kind::Any => x.apply(Op::StopGradient),
        1 => {
            let rule = Graph::function(&[x.ty(), x.ty(), x.ty()], |_, args| {
                vec![args[1].unary(Unary::Cos) * args[2]]
            });
            g.builder.add(
                Op::Custom(Mode::Forward, Body::new(rule.unwrap()).unwrap()),
                &[x.unary(Unary::Sin), x],
            )
        }
        _ => x.apply(Op::Barrier),
    }
}
