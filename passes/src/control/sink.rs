//! Moving the sums of products that no step reads to after a scan.
//!
//! A weight's gradient is a state to which each step adds a product. The loop stacks that product's
//! operands instead, and one large product follows it:
//!
//! ```text
//! sum' = sum + dot(a, b)    becomes    dot(stack of a, stack of b), also along the steps
//! sum' = sum + sum(x)       becomes    sum(stack of x)
//! ```
//!
//! That changes the order of the additions, so the posture must admit an envelope rule.

use super::hoist::{Level, levels, streamed_bytes};
use super::{GROWTH, copy_with, like};
use crate::autodiff::{placeholder, vmap};
use crate::rewrite::Fidelity;
use crate::rewrite::stacked_sums::{pays_to_stack, summed_along_stacks};
use crate::sweep::use_counts;
use gradloom_ir::{
    Binary, Builder, Control, Elementwise, Expr, Graph, Id, Node, Numerics, Op, Scan, total_bytes,
};
use indexmap::{IndexMap, IndexSet};

/// A term that each step adds to a state.
pub(super) struct Term {
    /// The state's position.
    pub state: usize,
    /// The sum before the term, and the term as it is added.
    pub operands: [Id; 2],
    /// The dot or the reduction, of which the term is a view.
    pub product: Id,
}

pub(super) fn sunk<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    numerics: Numerics,
) -> Option<Vec<Expr<'b>>> {
    let Control::Scan(scan, body) = control else { return None };
    let (terms, bases) = affordable(*scan, body, terms(*scan, body, numerics));
    if terms.is_empty() {
        return None;
    }
    let [start, sequences, shared] = control.split(args);
    let mut results = like(builder, (control, args), start, sequences, |body, state, slices| {
        let inputs = [state, slices, shared].concat();
        let copies = copy_with(builder, body, &inputs, without_terms(&terms));
        let outputs = body.outputs.iter().map(|output| &output.value);
        outputs.chain(&bases).map(|id| copies[id.index()]).collect()
    });

    // A value that is a slice or a row already needs no stack of its own, which pruning then drops.
    let mut stacks: IndexMap<Id, Expr<'b>> =
        bases.into_iter().zip(results.split_off(body.outputs.len())).collect();
    let rows = body.outputs.iter().map(|output| output.value).zip(results.iter().copied());
    let slices = body.inputs().map(|(id, ..)| id).skip(scan.carried).zip(sequences.iter().copied());
    stacks.extend(rows.skip(scan.carried).chain(slices));

    for position in unchanged_states(*scan, body, &terms) {
        results[position] = start[position];
    }
    for (&addition, term) in terms.iter().rev() {
        let product = &body[term.product];
        let posture = builder.context().numerics;
        let mut context = body[addition].context();
        context.numerics = context.numerics.or(posture);
        results[term.state] = builder.within(context, || {
            let operands = product.args.iter().map(|&operand| {
                let base = body.behind_views(operand);
                let one = placeholder(builder, body[base].ty.clone());
                let viewed = through_views(body, operand, base, one);
                vmap(scan.length, &[(one, stacks[&base])], &[viewed])[0]
            });
            let total = summed_along_stacks(&product.op, &operands.collect::<Option<Vec<_>>>()?);
            let total = total.reshape(&product.ty.shape);
            Some(results[term.state] + through_views(body, term.operands[1], term.product, total))
        })?;
    }
    Some(results)
}

/// The positions of the states that stay as they start, once they have lost `terms`.
pub(super) fn unchanged_states(scan: Scan, body: &Graph, terms: &IndexMap<Id, Term>) -> Vec<usize> {
    let is_unchanged = |&(position, input): &(usize, Id)| {
        let before = |sum: &Id| terms.get(sum).map(|term| term.operands[0]);
        std::iter::successors(Some(body.outputs[position].value), before).last() == Some(input)
    };
    let states = body.inputs().take(scan.carried).map(|(id, ..)| id).enumerate();
    states.filter(is_unchanged).map(|(position, _)| position).collect()
}

/// For [`copy_with`]: each addition of one of `terms` gives the sum before it.
pub(super) fn without_terms<'b>(
    terms: &IndexMap<Id, Term>,
) -> impl FnMut(Id, &Node, &[Expr<'b>]) -> Option<Vec<Expr<'b>>> {
    |id, node, args| {
        let [before, _] = terms.get(&id)?.operands;
        Some(vec![args[usize::from(node.args[0] != before)]])
    }
}

/// The views that lead from `base` to `view`, applied to `x`.
pub(super) fn through_views<'b>(body: &Graph, view: Id, base: Id, x: Expr<'b>) -> Expr<'b> {
    let chain = std::iter::successors(Some(view), |&id| body[id].args.first().copied());
    let views = Vec::from_iter(chain.take_while(|&id| id != base));
    views.into_iter().rev().fold(x, |x, id| x.apply(body[id].op.clone()))
}

/// The products that are added to a state which nothing else reads, each by its addition.
pub(super) fn terms(scan: Scan, body: &Graph, numerics: Numerics) -> IndexMap<Id, Term> {
    let levels = levels(scan, body);
    let uses = use_counts(body);
    let mut reader = vec![None; body.nodes.len()];
    for (id, node) in body.iter() {
        node.args.iter().for_each(|arg| reader[arg.index()] = Some(id));
    }
    let posture = |id: Id| body[id].numerics.unwrap_or(numerics);
    let may_reorder = |&id: &Id| {
        let dtype = body[id].ty.dtype;
        body[id].op == Op::Map(Elementwise::Binary(Binary::Add))
            && dtype.is_float()
            && posture(id).admits(Fidelity::Envelope.error(dtype))
    };
    let product_behind = |mut id: Id, addition: Id| {
        while matches!(body[id].op, Op::Reshape(_) | Op::Transpose(_)) && uses[id.index()] == 1 {
            id = body[id].args[0];
        }
        let node = &body[id];
        let is_movable = uses[id.index()] == 1
            && posture(id) == posture(addition)
            && node.args.iter().all(|arg| levels[arg.index()] != Level::Shared);
        (is_movable && pays_to_stack(&node.op, &body.operand_types(node), &node.ty)).then_some(id)
    };

    let mut terms = IndexMap::new();
    for (state, (input, ..)) in body.inputs().enumerate().take(scan.carried) {
        let next =
            |sum: &Id| reader[sum.index()].filter(|_| uses[sum.index()] == 1).filter(may_reorder);
        let sums = Vec::from_iter(std::iter::successors(Some(input), next));
        let last = sums[sums.len() - 1];
        if last != body.outputs[state].value || uses[last.index()] != 1 {
            continue;
        }
        for pair in sums.windows(2) {
            let (before, addition) = (pair[0], pair[1]);
            let args = &body[addition].args;
            let term = args[usize::from(args[0] == before)];
            if let Some(product) = product_behind(term, addition) {
                terms.insert(addition, Term { state, operands: [before, term], product });
            }
        }
    }
    terms
}

/// Those of `terms` whose stacks fit beside what the loop streams anyway, and the values to stack.
fn affordable(
    scan: Scan,
    body: &Graph,
    mut terms: IndexMap<Id, Term>,
) -> (IndexMap<Id, Term>, IndexSet<Id>) {
    let mut room = streamed_bytes(scan, body).saturating_mul(GROWTH);
    let mut bases = IndexSet::new();
    terms.retain(|_, term| {
        let own = body[term.product].args.iter().map(|&arg| body.behind_views(arg));
        let new: IndexSet<Id> = own.filter(|base| !bases.contains(base)).collect();
        let bytes = total_bytes(new.iter().map(|&base| body[base].ty.bytes()));
        let fits = bytes <= room;
        if fits {
            room -= bytes;
            bases.extend(new);
        }
        fits
    });
    (terms, bases)
}
