//! Rewriting a region, bit for bit, into the forms that have kernels.

use crate::backend::cpu::casts::is_direct;
use crate::backend::cpu::element::wide;
use gradloom_ir::{
    Axes, Binary, Builder, Compare, Composite, Contraction, DType, Edge, Elementwise, Expr, Graph,
    Id, Node, Op, Reduction, Scalar, Span, Type, Unary, Window, inverse,
};
use indexmap::IndexSet;

/// The fewest neighbouring results that fill a vector.
const LEAST_COLUMNS: usize = 16;
/// The fewest terms of a reduction that repay going along them, and not across results.
const LEAST_ROW: usize = 64;

/// The region with only the composites that have kernels, with no empty operand, and with all
/// arithmetic in wide dtypes, but for sums and products in i32.
pub fn prepare(region: &Graph) -> Graph {
    let is_empty =
        region.nodes.iter().any(|node| node.ty.elements() == 0 && !node.op.has_results());
    let uses_f64 = region.nodes.iter().any(|node| node.ty.dtype == DType::F64);
    let has_kernel = |op: &Composite| match op {
        Composite::Quantised(op) => op.is_plain() && !uses_f64,
        Composite::Delta | Composite::Fourier(_) => true,
        op => op.attention().is_some(),
    };
    let graph = region.decomposed(|op| has_kernel(op) && !is_empty).expect("a region is valid");
    let builder = Builder::default();
    let values = builder.replay(&graph, |node, args| prepared(&builder, node, args));
    graph
        .outputs
        .iter()
        .for_each(|output| builder.output(output.port.clone(), values[output.value.index()]));
    builder.finish().expect("each rewrite keeps the type")
}

fn prepared<'b>(builder: &'b Builder, node: &Node, args: &[Expr<'b>]) -> Expr<'b> {
    let dtype = node.ty.dtype;
    let is_empty = |x: &Expr<'_>| x.ty().elements() == 0;
    let fill = |value: Scalar| builder.add(Op::Fill(value, node.ty.shape.clone()), &[]);
    let widened = |arg: usize| cast(args[arg], wide(args[arg].dtype()));
    let widens_bytes = |x: Expr<'_>| bytes_under(&builder.graph(), x.id).is_some();
    let widens_narrow =
        |x: Expr<'_>| half_under(&builder.graph(), x.id).is_some() || widens_bytes(x);
    match &node.op {
        Op::StopGradient | Op::Barrier | Op::Custom(..) => args[0],
        &Op::Result(index, _) => cast(args[0].result(index), dtype),
        op @ Op::Concat(_) if node.ty.elements() > 0 => builder
            .add(op.clone(), &Vec::from_iter(args.iter().copied().filter(|part| !is_empty(part)))),
        &Op::Scatter(axis, reduction) if node.ty.elements() > 0 => {
            super::indexing::prepare_scatter(axis, reduction, args)
        }
        op if args.iter().any(is_empty) => fill(match op {
            Op::Pad(_, value) => *value,
            Op::Reduce(reduction, _) => reduction.identity(dtype),
            _ => Scalar::integer(dtype, 0),
        }),
        &Op::Page { start, length } => {
            args[0].reshape(&[args[0].ty().elements()]).slice(0, Span::new(start, length))
        }
        Op::Map(Elementwise::Cast(_)) if args[0].dtype() == dtype && dtype.is_float() => {
            cast(widened(0).apply(Op::Map(Elementwise::Cast(wide(dtype)))), dtype)
        }
        Op::Map(Elementwise::Cast(_)) => cast(args[0], dtype),
        Op::Map(Elementwise::Unary(Unary::Not)) if dtype == DType::Bool => {
            cast(widened(0).binary(Binary::Xor, widened(0).like(1.0)), dtype)
        }
        op @ Op::Map(Elementwise::Binary(Binary::Add | Binary::Sub | Binary::Mul))
            if dtype == DType::I32 =>
        {
            builder.add(op.clone(), args)
        }
        &Op::Fold(window, length) => fold(args[0], window, length),
        op @ (Op::Map(Elementwise::Unary(_) | Elementwise::Binary(_) | Elementwise::Compare(_))
        | Op::CumSum(_)) => {
            cast(builder.add(op.clone(), &Vec::from_iter((0..args.len()).map(widened))), dtype)
        }
        Op::Reduce(reduction, axes) => {
            cast(reduce(widened(0), *reduction, axes).reshape(&node.ty.shape), dtype)
        }
        Op::Dot(contraction) if args.iter().copied().all(widens_bytes) => {
            dot(args[0], args[1], contraction)
        }
        Op::Dot(contraction) => cast(dot(widened(0), widened(1), contraction), dtype),
        op @ Op::Composite(Composite::Quantised(_)) => {
            let operand =
                |arg: usize| if args[arg].dtype().is_float() { widened(arg) } else { args[arg] };
            cast(builder.add(op.clone(), &Vec::from_iter((0..args.len()).map(operand))), dtype)
        }
        op @ Op::Composite(Composite::Delta | Composite::Fourier(_)) => {
            builder.add(op.clone(), &Vec::from_iter((0..args.len()).map(widened)))
        }
        op @ Op::Gather(_) => {
            let indices = widened(1).broadcast(&node.ty.shape);
            before_casts(args[0], &|table| builder.add(op.clone(), &[table, indices]))
        }
        Op::Pad(edges, value) if widens_narrow(args[0]) && value.to_f64().to_bits() == 0 => {
            let narrow = args[0].args()[0];
            cast(narrow.apply(Op::Pad(edges.clone(), Scalar::integer(narrow.dtype(), 0))), dtype)
        }
        Op::Pad(edges, value) => pad(args[0], edges, *value),
        op if op.is_view()
            && (matches!(op, Op::Slice(_) | Op::Reshape(_)) || widens_narrow(args[0])) =>
        {
            before_casts(args[0], &|x| x.apply(op.clone()))
        }
        op => builder.add(op.clone(), args),
    }
}

/// The half that a value widens, if it does. Products read such halves where they lie.
pub fn half_under(graph: &Graph, id: Id) -> Option<Id> {
    let from = graph[id]
        .args
        .first()
        .copied()
        .filter(|_| graph[id].op == Op::Map(Elementwise::Cast(DType::F32)));
    from.filter(|&from| matches!(graph[from].ty.dtype, DType::F16 | DType::BF16))
}

/// The same for bytes that are widened to i32.
pub fn bytes_under(graph: &Graph, id: Id) -> Option<Id> {
    let is_cast = graph[id].op == Op::Map(Elementwise::Cast(DType::I32));
    graph[id].args.first().copied().filter(|&from| is_cast && graph[from].ty.dtype.is_byte())
}

/// Picks elements before they are cast, so that a table of weights is never converted whole.
fn before_casts<'b>(x: Expr<'b>, pick: &dyn Fn(Expr<'b>) -> Expr<'b>) -> Expr<'b> {
    match x.op() {
        op @ Op::Map(Elementwise::Cast(_)) => before_casts(x.args()[0], pick).apply(op),
        _ => pick(x),
    }
}

/// A cast in steps that have [kernels](crate::backend::cpu::casts).
pub fn cast(x: Expr<'_>, dtype: DType) -> Expr<'_> {
    match x.op() {
        _ if x.dtype() == dtype => x,
        Op::Fill(value, shape) => x.builder.add(Op::Fill(value.cast(dtype), shape), &[]),
        _ if x.dtype() == DType::Bool => {
            let constant = |value: f64| x.builder.fill(value, &x.ty().with_dtype(dtype));
            x.select(constant(1.0), constant(0.0))
        }
        _ if is_direct(x.dtype(), dtype) => x.cast(dtype),
        _ => match x.cast(wide(x.dtype())) {
            x if dtype == DType::Bool => x.compare(Compare::Ne, x.like(0.0)),
            x => x.cast(dtype),
        },
    }
}

/// A fold that follows any fold before it directly. A slice or a pad between two, as in a
/// transposed convolution, moves after them.
fn fold(x: Expr<'_>, window: Window, length: usize) -> Expr<'_> {
    let own = window.axis..window.axis + 2;
    let source = || x.args()[0];
    match x.op() {
        Op::Slice(mut spans)
            if follows_fold(source())
                && x.shape()[own.clone()] == source().shape()[own.clone()] =>
        {
            spans.remove(window.axis);
            spans[window.axis] = Span::new(0, length);
            before_casts(fold(source(), window, length), &|folded| slice(folded, &spans))
        }
        Op::Pad(mut edges, value)
            if follows_fold(source())
                && value.to_f64().to_bits() == 0
                && x.shape()[own.clone()] == source().shape()[own] =>
        {
            edges.remove(window.axis);
            fold(source(), window, length).apply(Op::Pad(edges, value))
        }
        // The slice of a half type has moved before its cast.
        Op::Map(Elementwise::Cast(_))
            if matches!(source().op(), Op::Slice(_)) && follows_fold(source()) =>
        {
            let whole = source().args()[0].apply(x.op());
            fold(whole.apply(source().op()), window, length)
        }
        _ => {
            let terms = cast(x, wide(x.dtype()));
            // Each sum has one term, and starts from zero.
            let sums = match window.size == 1 && x.shape()[window.axis] == length {
                true => {
                    let mut shape = x.shape();
                    shape.remove(window.axis + 1);
                    terms.reshape(&shape) + 0.0
                }
                false => terms.apply(Op::Fold(window, length)),
            };
            cast(sums, x.dtype())
        }
    }
}

/// Whether a value is a fold, but for slices, pads and casts.
fn follows_fold(x: Expr<'_>) -> bool {
    match x.op() {
        Op::Slice(_) | Op::Pad(..) | Op::Map(Elementwise::Cast(_)) => follows_fold(x.args()[0]),
        op => matches!(op, Op::Fold(..)),
    }
}

/// A pad, merged with one of the same value before it. Each would be a copy of the whole.
fn pad<'b>(x: Expr<'b>, edges: &[Edge], value: Scalar) -> Expr<'b> {
    match x.op() {
        Op::Pad(earlier, own) if own == value && edges.iter().all(|edge| edge.between == 0) => {
            let merged = |(edge, earlier): (&Edge, &Edge)| Edge {
                before: edge.before + earlier.before,
                after: edge.after + earlier.after,
                between: earlier.between,
            };
            x.args()[0].apply(Op::Pad(edges.iter().zip(&earlier).map(merged).collect(), value))
        }
        _ => x.apply(Op::Pad(edges.into(), value)),
    }
}

/// A slice, merged with one before it.
fn slice<'b>(x: Expr<'b>, spans: &[Span]) -> Expr<'b> {
    let Op::Slice(earlier) = x.op() else { return x.apply(Op::Slice(spans.into())) };
    let merged = |(span, earlier): (&Span, &Span)| Span {
        start: earlier.start + span.start * earlier.step,
        length: span.length,
        step: if span.length > 1 { span.step * earlier.step } else { 1 },
    };
    x.args()[0].apply(Op::Slice(spans.iter().zip(&earlier).map(merged).collect()))
}

/// Whether a value is elementwise work on sliding windows.
fn reads_windows(graph: &Graph, id: Id) -> bool {
    let mut reached = IndexSet::from([id]);
    let mut next = 0;
    while let Some(node) = reached.get_index(next).map(|&id| &graph[id]) {
        match node.op {
            Op::Unfold(_) => return true,
            Op::Map(_) | Op::Reshape(_) | Op::Transpose(_) => reached.extend(&node.args),
            _ => {}
        }
        next += 1;
    }
    false
}

/// A reduction along neighbouring axes.
fn reduce<'b>(x: Expr<'b>, reduction: Reduction, axes: &[usize]) -> Expr<'b> {
    let ty = x.ty();
    let long = Axes::from_iter((0..ty.rank()).filter(|&axis| ty.shape[axis] > 1));
    let is_reduced = |axis: &usize| axes.contains(axis);
    let runs = long.chunk_by(|a, b| is_reduced(a) == is_reduced(b));
    let is_one_run = runs.filter(|run| is_reduced(&run[0])).count() <= 1;
    let kept = ty.other_axes(axes);
    let length = ty.extent(axes);
    // Neighbouring windows lie side by side, so pools go across their results. A row kernel would
    // also need its terms stored, if they had to be transposed.
    let is_pool = reads_windows(&x.builder.graph(), x.id);
    if is_one_run && !(is_pool && length < LEAST_COLUMNS) {
        return x.apply(Op::Reduce(reduction, axes.into()));
    }
    if !is_pool && length >= LEAST_ROW && long.last().is_some_and(is_reduced) {
        x.transpose(&[&kept, axes].concat())
            .reshape(&[ty.extent(&kept), length])
            .reduce(reduction, &[1])
    } else {
        x.transpose(&[axes, &kept].concat())
            .reshape(&[length, ty.extent(&kept)])
            .reduce(reduction, &[0])
    }
}

/// Which operand has the result's last axes to itself, and those axes. Vectors of sums run along
/// them.
pub fn columns(contraction: &Contraction, result: &Type) -> (usize, Axes) {
    let labels = contraction.labels();
    let is_long = |label: &usize| result.shape[*label] > 1;
    let is_left = (0..result.rank()).rfind(is_long).is_some_and(|last| labels.rows.contains(&last));
    let own = if is_left { labels.rows } else { labels.columns };
    let others = (0..result.rank()).rfind(|label| is_long(label) && !own.contains(label));
    (usize::from(!is_left), (others.map_or(0, |last| last + 1)..result.rank()).collect())
}

/// A dot whose result ends in enough columns, if any order of its axes does.
fn dot<'b>(lhs: Expr<'b>, rhs: Expr<'b>, contraction: &Contraction) -> Expr<'b> {
    let plain = lhs.dot(contraction.clone(), rhs);
    let labels = contraction.labels();
    let ty = plain.ty();
    let mut sides = [labels.rows, labels.columns];
    sides.sort_by_key(|side| ty.extent(side));
    let columns = ty.extent(&columns(contraction, &ty).1);
    if columns >= LEAST_COLUMNS || ty.extent(&sides[1]) <= 2 * columns {
        return plain;
    }
    let order = [&labels.batch[..], &sides[0], &sides[1]].concat();
    lhs.dot(contraction.transposed(&order), rhs).transpose(&inverse(&order))
}
