//! Sums of many like products or reductions, such as the gradient of a weight that every step of a
//! loop uses. As they stand, each term is a kernel that reads and writes the whole sum.
//!
//! ```text
//! dot(a0, b0) + dot(a1, b1) + ..  =  dot(stack(a0, a1, ..), stack(b0, b1, ..))
//! sum(x0) + sum(x1) + ..          =  sum(stack(x0, x1, ..))
//! ```
//!
//! The stacks' new axis is summed too. That changes the order of the additions, so the posture must
//! admit an envelope rule. A stack takes the place of its last term. The others become -0, which
//! `simplify` drops from the sum.

use super::Fidelity;
use crate::sweep::{replaced, use_counts};
use gradloom_ir::{
    Axes, Binary, Contraction, Elementwise, Expr, Graph, Id, MAX_RANK, Numerics, Op, Reduction,
    Type, total_bytes,
};
use indexmap::IndexMap;
use std::collections::{HashMap, HashSet};

/// With fewer terms, the copies into the stacks are about as many kernels as stacking saves.
const FEWEST_TERMS: usize = 8;
/// Operands must be kept until their stack is full, so a longer sum takes several stacks.
const MOST_TERMS: usize = 64;
/// The most bytes of operands that are kept for one product or reduction.
const MOST_BYTES: usize = 32 << 20;
/// The bytes that a GPU copies into a stack in about the time of the dispatch that this saves.
const DISPATCH_BYTES: usize = 1 << 20;

/// What the terms of one stack have in common.
#[derive(PartialEq, Eq, Hash)]
struct Kind<'g> {
    /// The addition that ends their sum.
    root: Id,
    /// The dot or the reduction.
    op: &'g Op,
    operands: Vec<&'g Type>,
    /// The reshapes and transposes between that and the sum.
    views: Vec<&'g Op>,
}

/// The graph with such terms stacked, and the number of stacks, unless there are none.
pub(super) fn stack(graph: &Graph, numerics: Numerics) -> Option<(Graph, usize)> {
    let kinds = like_terms(graph, numerics);
    // A gradient's terms come in the reverse order of their steps. Stacks are counted and filled
    // from the first step, so that they can share copies with a stack of all steps.
    let stacks = kinds.iter().flat_map(|(kind, terms)| terms.rchunks(kind.terms_in_a_stack()));
    let by_last_term: HashMap<Id, &[Id]> = stacks
        .filter(|terms| terms.len() >= FEWEST_TERMS)
        .map(|terms| (terms[terms.len() - 1], terms))
        .collect();
    if by_last_term.is_empty() {
        return None;
    }
    let taken: HashSet<Id> = by_last_term.values().copied().flatten().copied().collect();
    let stacked = replaced(graph, |builder, id, values| match by_last_term.get(&id) {
        Some(terms) => Some(total(graph, terms, values)),
        None => taken.contains(&id).then(|| builder.fill(-0.0, &graph[id].ty)),
    });
    Some((stacked.ok()?, by_last_term.len()))
}

/// The dots and reductions that only a sum reads and that are worth stacking, in the graph's order.
fn like_terms(graph: &Graph, numerics: Numerics) -> IndexMap<Kind<'_>, Vec<Id>> {
    let uses = use_counts(graph);
    let posture = |id: Id| graph[id].numerics.unwrap_or(numerics);
    let is_part_of = |id: Id, sum: Id| uses[id.index()] == 1 && posture(id) == posture(sum);
    let may_reorder = |id: Id| {
        let dtype = graph[id].ty.dtype;
        graph[id].op == Op::Map(Elementwise::Binary(Binary::Add))
            && dtype.is_float()
            && posture(id).admits(Fidelity::Envelope.error(dtype))
    };

    let mut roots: HashMap<Id, Id> = HashMap::new();
    let mut kinds: IndexMap<Kind<'_>, Vec<Id>> = IndexMap::new();
    for (addition, node) in graph.iter().rev().filter(|&(id, _)| may_reorder(id)) {
        let root = roots.get(&addition).copied().unwrap_or(addition);
        for mut term in node.args.iter().copied().filter(|&arg| is_part_of(arg, root)) {
            roots.insert(term, root);
            let mut views = Vec::new();
            while matches!(graph[term].op, Op::Reshape(_) | Op::Transpose(_))
                && is_part_of(graph[term].args[0], root)
            {
                views.push(&graph[term].op);
                term = graph[term].args[0];
            }
            let operands = graph[term].args.iter().map(|&arg| &graph[arg].ty).collect();
            let kind = Kind { root, op: &graph[term].op, operands, views };
            if pays_to_stack(kind.op, &kind.operands, &graph[term].ty) {
                kinds.entry(kind).or_default().push(term);
            }
        }
    }
    kinds.values_mut().for_each(|terms| terms.sort_unstable());
    kinds
}

impl Kind<'_> {
    /// The bytes of one term's operands.
    fn bytes(&self) -> usize {
        total_bytes(self.operands.iter().map(|ty| ty.bytes()))
    }

    fn terms_in_a_stack(&self) -> usize {
        (MOST_BYTES / self.bytes().max(1)).clamp(1, MOST_TERMS)
    }
}

/// Whether a term can be stacked, and copying its operands costs less than adding its `result` in a
/// kernel of its own.
pub(crate) fn pays_to_stack(op: &Op, operands: &[&Type], result: &Type) -> bool {
    let is_plain_sum = match op {
        Op::Dot(contraction) => contraction.bands.is_empty(),
        op => matches!(op, Op::Reduce(Reduction::Sum, _)),
    };
    is_plain_sum
        && operands.iter().all(|ty| ty.rank() < MAX_RANK)
        && total_bytes(operands.iter().map(|ty| ty.bytes()))
            <= result.bytes().saturating_add(DISPATCH_BYTES)
}

/// The sum of like `terms`, as one op on the stacks of their operands' `values`.
fn total<'b>(graph: &Graph, terms: &[Id], values: &[Expr<'b>]) -> Expr<'b> {
    let stack = |operand: usize| {
        let parts = terms.iter().rev().map(|&term| values[graph[term].args[operand].index()]);
        let parts = Vec::from_iter(parts.map(|x| x.reshape(&[&[1], &x.shape()[..]].concat())));
        parts[0].builder.add(Op::Concat(0), &parts)
    };
    let first = &graph[terms[0]];
    summed_along_stacks(&first.op, &Vec::from_iter((0..first.args.len()).map(stack)))
}

/// The sum of `op` on each row of `stacks`. It has the elements of one term, and may have another
/// axis of length one.
pub(crate) fn summed_along_stacks<'b>(op: &Op, stacks: &[Expr<'b>]) -> Expr<'b> {
    match op {
        Op::Dot(Contraction { lhs, rhs, rank, .. }) => {
            // The stacks' axis takes the first label that is summed.
            let relabelled = |labels: &Axes| {
                let moved = labels.iter().map(|&label| label + usize::from(label >= *rank));
                [*rank].into_iter().chain(moved).collect()
            };
            let [lhs, rhs] = [lhs, rhs].map(relabelled);
            let contraction = Contraction { lhs, rhs, rank: *rank, bands: Vec::new() };
            stacks[0].dot(contraction, stacks[1])
        }
        Op::Reduce(_, axes) => {
            let moved = axes.iter().map(|axis| axis + 1);
            stacks[0].sum(&Vec::from_iter([0].into_iter().chain(moved)))
        }
        op => unreachable!("{} is never stacked", op.name()),
    }
}
