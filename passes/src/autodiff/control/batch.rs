//! Batching: one loop for all examples.
//!
//! If the condition differs between examples, a body runs as long as any of them is *live* in it,
//! and the others discard its results. Those others compute on the operands of a live example. So
//! they cannot keep an inner loop from ending, and add no NaN to a gradient.

use super::steady::{Sparse, Step, joined, take_steps};
use super::{Carried, presence};
use crate::autodiff::{ALWAYS, placeholder, vmap};
use crate::control::{Dependence, cond, inline_with, like, looped, while_loop};
use gradloom_ir::{
    Binary, Body, Builder, Control, DType, Expr, Graph, Op, Reduction, Scan, Span, Type, Unary,
};

/// An operand or a result.
#[derive(Clone, Copy)]
enum Value<'b> {
    /// The same for all examples.
    Single(Expr<'b>),
    /// With the examples along the first axis.
    Batch(Expr<'b>),
}

use Value::{Batch, Single};

impl<'b> Value<'b> {
    fn new(x: Expr<'b>, is_batch: bool) -> Value<'b> {
        if is_batch { Batch(x) } else { Single(x) }
    }

    fn is_batch(self) -> bool {
        matches!(self, Batch(_))
    }

    fn expr(self) -> Expr<'b> {
        let (Single(x) | Batch(x)) = self;
        x
    }

    fn batch(self, size: usize) -> Expr<'b> {
        match self {
            Single(x) => x.broadcast(&x.ty().stacked(size).shape),
            Batch(x) => x,
        }
    }

    /// As a batch, or else as one value. An inner loop gives a batch even of equal values.
    fn to(self, is_batch: bool, size: usize) -> Expr<'b> {
        match self {
            _ if is_batch => self.batch(size),
            Single(x) => x,
            Batch(x) => example(x, x.builder.fill(0.0, &Type::new(DType::I32, &[])))
                .reshape(&x.ty().row().shape),
        }
    }
}

/// The batch of each result of `y`, whose op is `control`.
///
/// Even a result that the examples share gets one, as `y` reads placeholders and cannot stay.
pub(in crate::autodiff) fn batches<'b>(
    size: usize,
    y: Expr<'b>,
    control: &Control,
    batches: Carried<'_, 'b>,
) -> Vec<Option<Expr<'b>>> {
    let operand = |(x, batch): (Expr<'b>, &Option<Expr<'b>>)| batch.map_or(Single(x), Batch);
    let operands = Vec::from_iter(y.args().into_iter().zip(batches).map(operand));
    let differs = Dependence::of(control, ALWAYS).reached_from(&presence(batches));
    let results = match (control, operands.first()) {
        (Control::Scan(scan, body), _) => of_scan(size, y.builder, (*scan, body), &operands),
        (Control::Cond(branches), Some(&Batch(predicate))) => {
            both_branches(size, branches, predicate, &operands)
        }
        (Control::While(bound, body), _) if differs[0] => {
            until_all_end(size, y.builder, (*bound, body), &operands)
        }
        _ => in_step(size, y, control, &operands, &differs),
    };
    results.into_iter().map(Some).collect()
}

/// A scan's state is a batch only from the step on in which the examples differ in it. A gradient
/// then sums over the examples where that of the unrolled steps does.
fn of_scan<'b>(
    size: usize,
    builder: &'b Builder,
    (scan, body): (Scan, &Body),
    operands: &[Value<'b>],
) -> Vec<Expr<'b>> {
    // Each value goes by its position, and by whether it is a batch.
    let sparse = |values: &[Value<'b>]| -> Sparse<'b, (usize, bool)> {
        values.iter().enumerate().map(|(at, x)| ((at, x.is_batch()), x.expr())).collect()
    };
    let dense = |values: &Sparse<'b, (usize, bool)>| {
        Vec::from_iter(values.iter().map(|(&(_, is_batch), &x)| Value::new(x, is_batch)))
    };
    let control = Control::Scan(scan, body.clone());
    let [start, sequences, shared] = control.split(operands);
    let steps_first = sequences.iter().map(|&sequence| match sequence {
        Single(x) => x,
        Batch(x) => first_axes_swapped(x),
    });
    let steps_first = Vec::from_iter(steps_first);

    let mut state = sparse(start);
    let steps = (Span::new(0, scan.length), scan.is_reversed);
    let taken = take_steps(builder, steps, &mut state, |scope, state| {
        let slices = scope.slices(&steps_first);
        let sliced =
            slices.iter().zip(sequences).map(|(&x, whole)| Value::new(x, whole.is_batch()));
        let inputs = [dense(state), sliced.collect(), shared.to_vec()].concat();
        let outputs = call(size, builder, body, &inputs, None);
        let (next, rows) = outputs.split_at(scan.carried);
        Step {
            slices: slices.into_iter().zip(steps_first.iter().copied()).collect(),
            next: sparse(next),
            rows: rows.iter().map(|row| row.batch(size)).enumerate().collect(),
            fillable: Default::default(),
        }
    });
    let stack = |(at, ty): (usize, &Type)| match joined(&taken, at) {
        Some(stack) => first_axes_swapped(stack),
        None => builder.fill(0.0, &ty.stacked(size)),
    };
    let last = dense(&state).into_iter().map(|x| x.batch(size));
    last.chain(control.results()[scan.carried..].iter().enumerate().map(stack)).collect()
}

/// A while loop or a branch whose condition the examples share. `differs` marks the results that
/// are not the same for all.
fn in_step<'b>(
    size: usize,
    y: Expr<'b>,
    control: &Control,
    operands: &[Value<'b>],
    differs: &[bool],
) -> Vec<Expr<'b>> {
    let builder = y.builder;
    let conformed = |values: &[Value<'b>]| {
        Vec::from_iter(values.iter().zip(differs).map(|(x, &is_batch)| x.to(is_batch, size)))
    };
    let [start, _, shared] = control.split(operands);
    let results = like(builder, (control, &y.args()), &conformed(start), &[], |body, state, _| {
        let state = state.iter().zip(differs).map(|(&x, &is_batch)| Value::new(x, is_batch));
        let inputs = Vec::from_iter(state.chain(shared.iter().copied()));
        conformed(&call(size, builder, body, &inputs, None))
    });
    let batch = |(result, &is_batch)| Value::new(result, is_batch).batch(size);
    results.into_iter().zip(differs).map(batch).collect()
}

/// A while loop that goes on while any example does. Each keeps its state from when it ends.
fn until_all_end<'b>(
    size: usize,
    builder: &'b Builder,
    (bound, body): (Option<usize>, &Body),
    operands: &[Value<'b>],
) -> Vec<Expr<'b>> {
    let (start, shared) = operands.split_at(body.outputs.len());
    let with_any = |state: Vec<Expr<'b>>| [vec![any(state[0])], state].concat();
    let start = with_any(start.iter().map(|x| x.batch(size)).collect());
    let step = looped(builder, &start, &[], |state, _| {
        let (old, live) = (&state[1..], state[1]);
        let mut inputs =
            Vec::from_iter(old.iter().copied().map(Batch).chain(shared.iter().copied()));
        // Without a bound there is no gradient, so only an inner loop is worth the copies.
        if bound.is_some() || body.is_nested() {
            inputs = from_live_examples(&inputs, live);
        }
        let new = call(size, builder, body, &inputs, Some(live));
        with_any(
            new.iter().zip(old).map(|(new, &old)| by_example(live, new.batch(size), old)).collect(),
        )
    });
    while_loop(bound, &start, step).split_off(1)
}

/// Runs each branch that any example takes, and gives each example the results of its own.
fn both_branches<'b>(
    size: usize,
    branches: &[Body; 2],
    predicate: Expr<'b>,
    operands: &[Value<'b>],
) -> Vec<Expr<'b>> {
    let builder = predicate.builder;
    let results = |body: &Body, live: Expr<'b>| {
        let is_taken = any(live);
        let taken = looped(builder, &[], &[], |_, _| {
            let results =
                call(size, builder, body, &from_live_examples(operands, live), Some(live));
            results.iter().map(|result| result.batch(size)).collect()
        });
        let skipped = looped(builder, &[], &[], |_, _| {
            let types = body.outputs.iter().map(|output| body[output.value].ty.stacked(size));
            types.map(|ty| builder.fill(0.0, &ty)).collect()
        });
        cond(is_taken, [taken, skipped])
    };
    let if_true = results(&branches[0], predicate);
    let if_false = results(&branches[1], predicate.unary(Unary::Not));
    if_true.into_iter().zip(if_false).map(|(a, b)| by_example(predicate, a, b)).collect()
}

/// The outputs of `body` for all examples. Its assertions bind only those that are `live`.
fn call<'b>(
    size: usize,
    builder: &'b Builder,
    body: &Graph,
    inputs: &[Value<'b>],
    live: Option<Expr<'b>>,
) -> Vec<Value<'b>> {
    let mut seeds = Vec::new();
    let mut single = |value: Value<'b>| match value {
        Single(x) => x,
        Batch(batch) => {
            let one = placeholder(builder, batch.ty().row());
            seeds.push((one, batch));
            one
        }
    };
    let inputs = Vec::from_iter(inputs.iter().copied().map(&mut single));
    let outputs = match live {
        Some(live) => inline_excused(body, &inputs, single(Batch(live.unary(Unary::Not)))),
        None => builder.inline(body, &inputs),
    };
    let batches = vmap(size, &seeds, &outputs);
    outputs.into_iter().zip(batches).map(|(x, batch)| batch.map_or(Single(x), Batch)).collect()
}

/// Copies `body` with assertions that hold whenever the single bool `is_excused` does.
fn inline_excused<'b>(body: &Graph, inputs: &[Expr<'b>], is_excused: Expr<'b>) -> Vec<Expr<'b>> {
    let builder = is_excused.builder;
    inline_with(builder, body, inputs, |_, node, args| match &node.op {
        op @ Op::Assert(_) => {
            Some(vec![builder.add(op.clone(), &[args[0], args[1].binary(Binary::Or, is_excused)])])
        }
        Op::Control(control) if control.has_effect() => {
            let [start, sequences, shared] = control.split(args);
            Some(like(builder, (control, args), start, sequences, |body, state, slices| {
                inline_excused(body, &[state, slices, shared].concat(), is_excused)
            }))
        }
        _ => None,
    })
}

/// `values`, with those of the first `live` example for each example that is not.
fn from_live_examples<'b>(values: &[Value<'b>], live: Expr<'b>) -> Vec<Value<'b>> {
    let numbers = live.builder.iota(&live.shape(), 0);
    let first = live.select(numbers, numbers.like(i32::MAX.into())).reduce(Reduction::Min, &[0]);
    let replaced = |value: &Value<'b>| match *value {
        Single(x) => Single(x),
        Batch(x) => Batch(by_example(live, x, example(x, first).apply(Op::StopGradient))),
    };
    values.iter().map(replaced).collect()
}

/// The example whose position is the one element of `number`, as a batch of one.
fn example<'b>(batch: Expr<'b>, number: Expr<'b>) -> Expr<'b> {
    batch.gather(0, number.reshape(&vec![1; batch.rank()]))
}

/// A choice between two batches, by one bool for each example.
fn by_example<'b>(holds: Expr<'b>, if_true: Expr<'b>, if_false: Expr<'b>) -> Expr<'b> {
    let mut shape = holds.shape();
    shape.resize(if_true.rank(), 1);
    holds.reshape(&shape).select(if_true, if_false)
}

fn any(bools: Expr<'_>) -> Expr<'_> {
    bools.reduce(Reduction::Max, &[0]).reshape(&[])
}

fn first_axes_swapped(x: Expr<'_>) -> Expr<'_> {
    x.transpose(&Vec::from_iter([1, 0].into_iter().chain(2..x.rank())))
}
