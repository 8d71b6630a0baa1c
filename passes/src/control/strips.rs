//! Strip mining: cutting a scan into [strips](Graph::as_strip) of steps, each of which is one
//! kernel. Bits do not change.
//!
//! ```text
//! for each of n steps: body    becomes    for each of ceil(n / 64) strips:
//!                                             for each of 64 steps: if it is one of the n: body
//! ```
//!
//! The kernel is then the same for any number of steps, and no dispatch is long enough to meet a
//! watchdog. The sequences are padded to whole strips, and a step in the padding changes nothing.

use super::hoist::{Level, inputs_outside, levels, streamed_bytes};
use super::{copy_with, inline_with, looped, scan};
use gradloom_ir::{
    Array, Body, Builder, Compare, Control, DType, Edge, Expr, Formula, Graph, MAX_RANK, Numerics,
    Op, Scalar, Scan, Span, Type,
};

/// The steps of a strip. Even the cheapest take about as long together as their dispatch.
const STRIP: usize = 64;
/// A shorter loop saves too few dispatches to repay a longer shader.
const LEAST_STEPS: usize = 8;
/// A step that streams more takes longer than its dispatch, and padding would copy all of it.
const MOST_STREAMED_BYTES: usize = 4 << 20;

/// Whether one kernel can take a strip under a posture.
pub type TakesStrip<'t> = &'t dyn Fn(&Graph, Numerics) -> bool;

pub(super) fn in_strips<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    numerics: Numerics,
    takes_strip: TakesStrip<'_>,
) -> Option<Vec<Expr<'b>>> {
    let Control::Scan(whole, body) = control else { return None };
    if !may_suit(*whole, body) {
        return None;
    }
    let [start, sequences, shared] = control.split(args);
    let length = whole.length.min(STRIP);
    let count = whole.length.div_ceil(length);
    let strips = Vec::from_iter(sequences.iter().map(|&sequence| padded(sequence, count, length)));
    let invariants = invariants(builder, *whole, body, shared);

    // Going backwards, the padding comes first. A constant is data to a shader, and a fill is not.
    let bound = if whole.is_reversed { count * length - whole.length } else { whole.length };
    let bound = Array::fill(Scalar::integer(DType::U32, bound as i64), &[]);
    let bound = builder.add(Op::Constant(bound), &[]);
    let start = [start, &[builder.fill(0.0, &Type::new(DType::U32, &[]))]].concat();
    let step = |state: &[Expr<'b>], slices: &[Expr<'b>]| {
        let (state, taken) = (&state[..whole.carried], state[whole.carried]);
        let is_early = taken.compare(Compare::Lt, bound);
        let if_real = |new, old| match whole.is_reversed {
            true => is_early.select(old, new),
            false => is_early.select(new, old),
        };
        let mut next = inline_with(builder, body, &[state, slices, shared].concat(), |id, _, _| {
            Some(vec![invariants[id.index()]?])
        });
        let rows = next.split_off(whole.carried).into_iter().map(|row| if_real(row, row.like(0.0)));
        let next = next.into_iter().zip(state).map(|(new, &old)| if_real(new, old));
        next.chain([taken + 1.0]).chain(rows).collect()
    };
    let strip = looped(builder, &start, &strips, |state, slices| {
        scan(Scan { length, ..*whole }.into(), state, slices, looped(builder, state, slices, step))
    });
    let mut results = scan(Scan { length: count, ..*whole }.into(), &start, &strips, strip);

    let Op::Control(outer) = results[0].args().first()?.op() else { return None };
    if !takes_strip(&outer.bodies()[0], numerics) {
        return None;
    }
    results.remove(whole.carried);
    for stack in &mut results[whole.carried..] {
        let rows = stack.reshape(&stack.ty().row().row().stacked(count * length).shape);
        *stack = rows.slice(0, Span::new(0, whole.length));
    }
    Some(results)
}

/// Whether strips would pay, and all that varies from step to step is maps and views.
fn may_suit(scan: Scan, body: &Body) -> bool {
    let is_simple =
        |(node, level)| level == Level::Shared || Formula::of(body, node) == Formula::Map;
    scan.length >= LEAST_STEPS
        && streamed_bytes(scan, body) <= MOST_STREAMED_BYTES
        && body.nodes.iter().all(|node| node.ty.rank() + 2 <= MAX_RANK)
        && body.nodes.iter().zip(levels(scan, body)).all(is_simple)
}

/// For each node that is computed from shared values alone, its value ahead of the loop.
fn invariants<'b>(
    builder: &'b Builder,
    scan: Scan,
    body: &Graph,
    shared: &[Expr<'b>],
) -> Vec<Option<Expr<'b>>> {
    let inputs = inputs_outside(builder, scan, body, shared);
    let copies = copy_with(builder, body, &inputs, |_, _, _| None);
    let nodes = body.nodes.iter().zip(levels(scan, body));
    let moves = nodes
        .map(|(node, level)| level == Level::Shared && !node.args.is_empty() && !node.op.is_view());
    copies.into_iter().zip(moves).map(|(copy, moves)| moves.then_some(copy)).collect()
}

/// A sequence as `count` strips of `length` rows.
fn padded(sequence: Expr<'_>, count: usize, length: usize) -> Expr<'_> {
    let row = sequence.ty().row();
    let whole = row.stacked(count * length);
    let rows = match sequence.op() {
        // Another loop's stack has its padding still.
        Op::Slice(spans)
            if spans[0] == Span::new(0, spans[0].length) && sequence.args()[0].ty() == whole =>
        {
            sequence.args()[0]
        }
        _ => {
            let edge = Edge { after: count * length - sequence.shape()[0], ..Edge::default() };
            sequence.pad(0, edge, Scalar::integer(row.dtype, 0))
        }
    };
    rows.reshape(&row.stacked(length).stacked(count).shape)
}
