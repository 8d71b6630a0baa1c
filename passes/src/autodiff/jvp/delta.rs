//! The delta rule as a scan, so that its derivatives do not grow with the number of steps.

use crate::control::{SHORTEST_LOOP, Steps, looped, scan};
use gradloom_ir::{Delta, Expr, inverse};

/// One result, with the bits of its decomposition, unless there are too few steps for a loop.
pub(super) fn as_scan<'b>(result: Delta, operands: &[Expr<'b>]) -> Option<Expr<'b>> {
    let axis = operands[0].rank() - 2;
    let length = Some(operands[0].shape()[axis]).filter(|&length| length >= SHORTEST_LOOP)?;
    let wide = Vec::from_iter(operands.iter().map(|x| x.cast(x.dtype().accumulator())));
    let (sequences, start) = wide.split_at(Delta::STATE);
    let steps_first = Vec::from_iter([axis].into_iter().chain(0..axis).chain([axis + 1]));
    let sequences = Vec::from_iter(sequences.iter().map(|x| x.transpose(&steps_first)));
    let step = looped(start[0].builder, start, &sequences, |state, slices| {
        let now = |operand: usize| {
            slices[operand].reshape(&wide[operand].ty().with_length(axis, 1).shape)
        };
        let (next, output) = result.step(state[0], now);
        let row = output.map(|output| output.reshape(&slices[2].shape()));
        [next].into_iter().chain(row).collect()
    });
    let steps = Steps { length, is_reversed: false, is_checkpointed: false };
    let results = scan(steps, start, &sequences, step);
    let wide_result = match result {
        Delta::State => results[0],
        Delta::Outputs => results[1].transpose(&inverse(&steps_first)),
    };
    Some(wide_result.cast(operands[0].dtype()))
}
