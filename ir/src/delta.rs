//! The gated delta rule, which is the recurrence of a DeltaNet layer.
//!
//! The decomposition fixes Exact's bits, so it must never change.

use crate::infer::require;
use crate::{Expr, Op, Span, Type};

/// The decomposition has some thirty nodes for each step.
const MOST_STEPS: usize = 1 << 15;

/// A result of the gated delta rule, whose operands are
/// `(query, key, value, decay, strength, state)`.
///
/// Queries and keys are `[.., t, d]`, values `[.., t, e]`, decays and strengths `[.., t, 1]`, and
/// the state `[.., d, e]`. Each step multiplies the state by its decay, and moves what the state
/// gives for its key towards its value, by the share that its strength says. The step's output is
/// what the state then gives for its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Delta {
    /// `[.., t, e]`: the output of each step.
    Outputs,
    /// The state after the last step.
    State,
}

impl Delta {
    /// The results in order.
    pub const RESULTS: [Delta; 2] = [Delta::Outputs, Delta::State];
    /// The position of the state among the operands.
    pub const STATE: usize = 5;

    pub(crate) fn decompose<'b>(self, args: &[Expr<'b>]) -> Expr<'b> {
        let wide = Vec::from_iter(args.iter().map(|arg| arg.cast(arg.dtype().accumulator())));
        let axis = args[0].rank() - 2;
        let mut state = wide[Self::STATE];
        let mut outputs = Vec::new();
        for step in 0..args[0].shape()[axis] {
            let now = |operand: usize| wide[operand].slice(axis, Span::new(step, 1));
            let (next, output) = self.step(state, now);
            state = next;
            outputs.extend(output);
        }
        match (self, &outputs[..]) {
            (Delta::State, _) => state,
            (Delta::Outputs, &[only]) => only,
            (Delta::Outputs, all) => state.builder.add(Op::Concat(axis), all),
        }
    }

    /// The next state, and the step's output if this result needs it. `now` gives an operand's part
    /// for the step, in which the axis of steps has length one.
    pub fn step<'b>(
        self,
        state: Expr<'b>,
        now: impl Fn(usize) -> Expr<'b>,
    ) -> (Expr<'b>, Option<Expr<'b>>) {
        let axis = state.rank() - 2;
        let upright = |row: Expr<'b>| row.reshape(&state.ty().with_length(axis + 1, 1).shape);
        let key = upright(now(1));
        let faded = state * now(3);
        let next = faded + key * ((now(2) - (faded * key).sum(&[axis])) * now(4));
        (next, (self == Delta::Outputs).then(|| (next * upright(now(0))).sum(&[axis])))
    }

    pub(crate) fn infer(
        self,
        [query, key, value, decay, strength, state]: [&Type; 6],
    ) -> Result<Type, String> {
        let rank = query.rank();
        require!(
            rank >= 2 && query.shape[rank - 2] > 0,
            "queries need an axis of one or more steps, and one of features"
        );
        require!(
            query.shape[rank - 2] <= MOST_STEPS,
            "it has more than the limit of {MOST_STEPS} steps"
        );
        require!(key == query, "the keys must be {query}");
        let values = query.with_length(rank - 1, value.shape.last().copied().unwrap_or(0));
        require!(*value == values, "the values must be {values}");
        let gates = query.with_length(rank - 1, 1);
        require!([decay, strength] == [&gates; 2], "the decays and the strengths must be {gates}");
        let memory = values.with_length(rank - 2, query.shape[rank - 1]);
        require!(*state == memory, "the state must be {memory}");
        Ok(if self == Delta::State { memory } else { values })
    }
}
