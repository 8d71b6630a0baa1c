//! Adding a loop or a branch, from the scopes of its bodies.

use super::{Recorded, Scope};
use gradloom_ir::{Body, Builder, Control, Expr, Op, Scan, Span, Type};
use std::collections::BTreeSet;

/// Where steps may be unrolled or a scan, fewer than this stay unrolled. They plan quickly, and
/// their kernels can fuse across steps.
pub const SHORTEST_LOOP: usize = 32;

/// The steps of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steps {
    /// How many there are.
    pub length: usize,
    /// Whether the last slices come first.
    pub is_reversed: bool,
    /// Whether a gradient keeps the state only now and then, and takes the steps between again.
    pub is_checkpointed: bool,
}

impl From<Scan> for Steps {
    fn from(Scan { length, is_reversed, .. }: Scan) -> Steps {
        Steps { length, is_reversed, is_checkpointed: false }
    }
}

/// The results of a scan whose `step` takes the state and the slices. What it watches is stacked.
pub fn scan<'b>(
    steps: Steps,
    start: &[Expr<'b>],
    sequences: &[Expr<'b>],
    step: Recorded<'b>,
) -> Vec<Expr<'b>> {
    let builder = step.builder;
    let Steps { length, is_reversed, is_checkpointed } = steps;
    let scan = Scan { length, is_reversed, carried: start.len(), scanned: sequences.len() };
    let shared = captured(&[&step]);
    let operands = [start, sequences, &shared].concat();
    let mut results = match step.body(&shared) {
        Ok(body) if is_checkpointed => in_blocks(builder, scan, &body, &operands),
        Ok(body) => builder.control(Control::Scan(scan, body), &operands),
        Err(cause) => {
            let mut types = step.output_types();
            types.iter_mut().skip(scan.carried).for_each(|ty| *ty = ty.stacked(length));
            refuse(builder, "scan", &cause, &types)
        }
    };
    let watched = results.split_off(results.len() - step.watches.len());
    for (watch, stack) in step.watches.iter().zip(watched) {
        builder.within(watch.context(), || stack.apply(watch.op.clone()));
    }
    results
}

/// The last state of a while loop. The first of `start` says whether to take a step.
pub fn while_loop<'b>(
    bound: Option<usize>,
    start: &[Expr<'b>],
    step: Recorded<'b>,
) -> Vec<Expr<'b>> {
    let shared = captured(&[&step]);
    match unwatched(&step, &shared) {
        Ok(body) => step.builder.control(Control::While(bound, body), &[start, &shared].concat()),
        Err(cause) => refuse(step.builder, "while", &cause, &step.output_types()),
    }
}

/// The results of the first branch if `predicate` holds, and otherwise those of the second.
pub fn cond<'b>(predicate: Expr<'b>, [if_true, if_false]: [Recorded<'b>; 2]) -> Vec<Expr<'b>> {
    let mut operands = captured(&[&if_true, &if_false]);
    operands.retain(|operand| operand.id != predicate.id);
    operands.insert(0, predicate);
    match (unwatched(&if_true, &operands), unwatched(&if_false, &operands)) {
        (Ok(first), Ok(second)) => {
            predicate.builder.control(Control::Cond([first, second]), &operands)
        }
        (Err(cause), _) | (_, Err(cause)) => {
            refuse(predicate.builder, "cond", &cause, &if_true.output_types())
        }
    }
}

/// The results of a loop or a branch of the same kind as `control`, whose operands are `args`.
///
/// It has the state `start`, and `sequences`. `step` builds each new body from the old one, the
/// state and the slices, and gives the next state and any other results.
pub(crate) fn like<'b>(
    builder: &'b Builder,
    (control, args): (&Control, &[Expr<'b>]),
    start: &[Expr<'b>],
    sequences: &[Expr<'b>],
    mut step: impl FnMut(&Body, &[Expr<'b>], &[Expr<'b>]) -> Vec<Expr<'b>>,
) -> Vec<Expr<'b>> {
    let mut record =
        |body: &Body| looped(builder, start, sequences, |state, slices| step(body, state, slices));
    match control {
        Control::Scan(own, body) => scan((*own).into(), start, sequences, record(body)),
        Control::While(bound, body) => while_loop(*bound, start, record(body)),
        Control::Cond(branches) => cond(args[0], branches.each_ref().map(record)),
    }
}

/// Records a body that `step` builds from a state like `start` and slices of `sequences`.
pub(crate) fn looped<'b>(
    builder: &'b Builder,
    start: &[Expr<'b>],
    sequences: &[Expr<'b>],
    step: impl FnOnce(&[Expr<'b>], &[Expr<'b>]) -> Vec<Expr<'b>>,
) -> Recorded<'b> {
    let scope = Scope::open(builder);
    let state = scope.like(start);
    let slices = scope.slices(sequences);
    let results = step(&state, &slices);
    scope.close(&[state, slices].concat(), &results)
}

/// A scan as a scan of scans, each about as long as the square root of the whole, and one more for
/// the steps that are left over.
///
/// A gradient takes an inner loop's steps again, so it keeps the states between the blocks and the
/// steps of one block.
fn in_blocks<'b>(
    builder: &'b Builder,
    whole: Scan,
    body: &Body,
    operands: &[Expr<'b>],
) -> Vec<Expr<'b>> {
    let control = Control::Scan(whole, body.clone());
    let types = Vec::from_iter(operands.iter().map(|operand| operand.ty()));
    let is_valid = Op::Control(control.clone()).infer(&Vec::from_iter(&types)).is_ok();
    let block = whole.length.isqrt();
    if block < 2 || !is_valid {
        return builder.control(control, operands);
    }
    let [start, sequences, shared] = control.split(operands);
    let count = whole.length / block;
    let spans = [Span::new(0, count * block), Span::new(count * block, whole.length % block)];

    let steps = |length: usize, state: &[Expr<'b>], sequences: &[Expr<'b>]| {
        let inner = Control::Scan(Scan { length, ..whole }, body.clone());
        builder.control(inner, &[state, sequences, shared].concat())
    };
    let blocks = |state: &[Expr<'b>], sequences: &[Expr<'b>]| {
        let in_blocks = |x: &Expr<'b>| x.reshape(&x.ty().row().stacked(block).stacked(count).shape);
        let sequences = Vec::from_iter(sequences.iter().map(in_blocks));
        let step = looped(builder, state, &sequences, |state, slices| steps(block, state, slices));
        let mut results = scan(Scan { length: count, ..whole }.into(), state, &sequences, step);
        for stack in &mut results[whole.carried..] {
            *stack = stack.reshape(&stack.ty().row().row().stacked(count * block).shape);
        }
        results
    };

    let mut state = start.to_vec();
    let mut stacks = [Vec::new(), Vec::new()];
    let order = if whole.is_reversed { [1, 0] } else { [0, 1] };
    for part in order.into_iter().filter(|&part| spans[part].length > 0) {
        let own = Vec::from_iter(sequences.iter().map(|x| x.slice(0, spans[part])));
        state = if part == 0 { blocks(&state, &own) } else { steps(spans[1].length, &state, &own) };
        stacks[part] = state.split_off(whole.carried);
    }
    let [most, rest] = stacks;
    let joined = |(position, first): (usize, Expr<'b>)| match rest.get(position) {
        Some(&last) => builder.add(Op::Concat(0), &[first, last]),
        None => first,
    };
    state.extend(most.into_iter().enumerate().map(joined));
    state
}

pub(super) fn captured<'b>(bodies: &[&Recorded<'b>]) -> Vec<Expr<'b>> {
    let ids: BTreeSet<_> = bodies.iter().flat_map(|body| &body.captured).collect();
    ids.into_iter().map(|&id| bodies[0].builder.expr(id)).collect()
}

pub(super) fn unwatched(recorded: &Recorded<'_>, shared: &[Expr<'_>]) -> Result<Body, String> {
    match recorded.watches.first() {
        Some(watch) => Err(format!(
            "the watch at {} has no fixed number of values; watch a result instead",
            watch.origin
        )),
        None => recorded.body(shared),
    }
}

/// Records a mistake, and gives stand-ins of `types`.
pub(super) fn refuse<'b>(
    builder: &'b Builder,
    op: &str,
    cause: &str,
    types: &[Type],
) -> Vec<Expr<'b>> {
    builder.fail(format!("{op}: {cause}"));
    types.iter().map(|ty| builder.fill(0.0, ty)).collect()
}
