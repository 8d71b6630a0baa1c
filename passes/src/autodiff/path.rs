//! The nodes that a transform visits, and the sweep over them from first to last.
//!
//! Each result of a composite is transformed by itself, as a function of the composite's operands.
//! That fixes the order in which their cotangents add up, which is part of Exact's bits.

use super::Seeds;
use gradloom_ir::{Builder, Control, Expr, Id, Node, Op};
use std::collections::{HashMap, HashSet};

/// What a transform has for each operand of a node, or for each result.
pub(super) type Carried<'a, 'b> = &'a [Option<Expr<'b>>];

/// Whether a transform passes between a node and the operand at a position.
pub(crate) type Passes = fn(&Node, usize) -> bool;

pub(crate) const ALWAYS: Passes = |_, _| true;

pub(crate) const DERIVATIVE: Passes = |node, operand| match node.op {
    Op::StopGradient => false,
    ref op if op.has_results() => true,
    Op::Custom(..) if operand == 0 => false,
    _ => node.ty.dtype.is_float(),
};

/// The nodes that depend on a source and that a result depends on, in order.
pub(super) fn between(
    builder: &Builder,
    sources: &[Id],
    results: &[Id],
    passes: Passes,
) -> Vec<Id> {
    let graph = builder.graph();
    let (Some(first), Some(last)) = (sources.iter().min(), results.iter().max()) else {
        return Vec::new();
    };
    let operands = |id: Id| {
        let node = graph.owner(&graph[id]);
        node.args
            .iter()
            .enumerate()
            .filter(move |&(position, _)| passes(node, position))
            .map(|(_, &arg)| arg)
    };
    let mut needed: HashSet<Id> = results.iter().copied().collect();
    let mut path = Vec::new();
    for id in (first.index()..=last.index()).rev().map(Id::new) {
        if needed.contains(&id) {
            needed.extend(operands(id));
            path.push(id);
        }
    }
    path.reverse();
    let mut reached: HashSet<Id> = sources.iter().copied().collect();
    path.retain(|&id| {
        reached.contains(&id)
            || (operands(id).any(|arg| reached.contains(&arg)) && reached.insert(id))
    });
    path
}

pub(super) fn ids<'b>(values: impl IntoIterator<Item = Expr<'b>>) -> Vec<Id> {
    values.into_iter().map(|value| value.id).collect()
}

/// Carries the seeds to `results`. `rule` gets a node and what its operands carry, of which one at
/// least is something. `control_rule` does the same for a loop or a branch, and each of its
/// results.
pub(super) fn forward<'b>(
    seeds: Seeds<'_, 'b>,
    results: &[Expr<'b>],
    passes: Passes,
    rule: impl Fn(Expr<'b>, &[Option<Expr<'b>>]) -> Option<Expr<'b>>,
    control_rule: impl Fn(Expr<'b>, &Control, Carried<'_, 'b>) -> Vec<Option<Expr<'b>>>,
) -> Vec<Option<Expr<'b>>> {
    let Some(builder) = results.first().map(|result| result.builder) else { return Vec::new() };
    let mut carried: HashMap<Id, Expr<'b>> = HashMap::new();
    let mut of_results: HashMap<Id, Vec<Option<Expr<'b>>>> = HashMap::new();
    let add = |carried: &mut HashMap<Id, Expr<'b>>, id: Id, term: Expr<'b>| {
        carried.entry(id).and_modify(|sum| *sum = *sum + term).or_insert(term);
    };
    seeds.iter().for_each(|&(source, seed)| add(&mut carried, source.id, seed));
    let path = between(
        builder,
        &ids(seeds.iter().map(|seed| seed.0)),
        &ids(results.iter().copied()),
        passes,
    );
    for id in path.into_iter().take_while(|_| builder.error().is_none()) {
        let node = builder.expr(id).owner().node();
        let operand = |(position, arg): (usize, &Id)| {
            carried.get(arg).copied().filter(|_| passes(&node, position))
        };
        let operands: Vec<Option<Expr<'b>>> = node.args.iter().enumerate().map(operand).collect();
        if operands.iter().any(Option::is_some) {
            builder.within(node.context(), || {
                let y = builder.expr(id);
                let term = match &node.op {
                    Op::Control(control) => {
                        of_results.insert(id, control_rule(y, control, &operands));
                        // The node has no value. It carries itself, to show that it was reached.
                        Some(y)
                    }
                    &Op::Result(index, _) => of_results[&node.args[0]][index],
                    _ => rule(y, &operands),
                };
                term.map(|term| add(&mut carried, id, term))
            });
        }
    }
    results.iter().map(|result| carried.get(&result.id).copied()).collect()
}
