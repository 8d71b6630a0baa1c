//! Moving a reduction that each step adds to a state to after a scan. The loop carries the partial
//! sums of its terms instead:
//!
//! ```text
//! sum' = sum + sum(x)    becomes    partial' = partial + x, and at the end sum + sum(partial)
//! ```
//!
//! The gradient of a coefficient that all cells of a simulation share is such a sum. Its steps are
//! then elementwise, and store nothing. Like [`sink`](super::sink), this changes the order of the
//! additions.

use super::sink::{Term, terms, through_views, unchanged_states, without_terms};
use super::{copy_with, like};
use gradloom_ir::{Builder, Control, Expr, Id, Numerics, Op, total_bytes};
use std::collections::HashSet;

pub(super) fn in_partial_sums<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    numerics: Numerics,
) -> Option<Vec<Expr<'b>>> {
    let Control::Scan(scan, body) = control else { return None };
    let mut terms = terms(*scan, body, numerics);
    let is_reduction = |term: &Term| matches!(body[term.product].op, Op::Reduce(..));
    let operand = |term: &Term| body[term.product].args[0];

    // What is stacked anyway is summed from its stack, at no cost to the loop.
    let slices = body.inputs().skip(scan.carried).take(scan.scanned).map(|(id, ..)| id);
    let rows = body.outputs[scan.carried..].iter().map(|output| output.value);
    let products = terms.values().filter(|term| !is_reduction(term));
    let factors = products.flat_map(|term| body[term.product].args.iter().copied());
    let stacked: HashSet<Id> =
        slices.chain(rows).chain(factors).map(|id| body.behind_views(id)).collect();
    let state_bytes = total_bytes(body.inputs().take(scan.carried).map(|(.., ty)| ty.bytes()));
    terms.retain(|_, term| {
        is_reduction(term)
            && !stacked.contains(&body.behind_views(operand(term)))
            // Larger terms, such as all pairs of points, would otherwise never be stored.
            && body[operand(term)].ty.bytes() <= state_bytes
    });
    if terms.is_empty() {
        return None;
    }

    let [start, sequences, shared] = control.split(args);
    let zeros = terms.values().map(|term| {
        let ty = &body[operand(term)].ty;
        builder.fill(0.0, &ty.with_dtype(ty.dtype.accumulator()))
    });
    let carried = Vec::from_iter(zeros.chain(start.iter().copied()));
    let mut partials =
        like(builder, (control, args), &carried, sequences, |body, state, slices| {
            let (partials, state) = state.split_at(terms.len());
            let inputs = [state, slices, shared].concat();
            let copies = copy_with(builder, body, &inputs, without_terms(&terms));
            let next = partials.iter().zip(terms.values()).map(|(&partial, term)| {
                let x = copies[operand(term).index()];
                builder.within(copies[term.product.index()].node().context(), || {
                    partial + x.cast(partial.dtype())
                })
            });
            next.chain(body.outputs.iter().map(|output| copies[output.value.index()])).collect()
        });
    let mut results = partials.split_off(terms.len());
    for position in unchanged_states(*scan, body, &terms) {
        results[position] = start[position];
    }
    for (term, partial) in terms.values().zip(partials) {
        let reduction = &body[term.product];
        let mut context = reduction.context();
        context.numerics = context.numerics.or(builder.context().numerics);
        results[term.state] = builder.within(context, || {
            let total = partial.apply(reduction.op.clone()).cast(reduction.ty.dtype);
            results[term.state] + through_views(body, term.operands[1], term.product, total)
        });
    }
    Some(results)
}
