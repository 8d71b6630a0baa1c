//! Trading arithmetic for memory: a block whose derivative runs it again.

use super::jvp;
use crate::control;
use gradloom_ir::{Body, Expr, Graph, Id, Mode, Op, Type};
use std::collections::{BTreeSet, HashMap};

/// The float `y`, with a derivative that reads none of the nodes from `start` on, and computes them
/// anew.
///
/// The copy reads `inputs` through barriers, which keep rewriting from merging it with the
/// original.
pub fn recompute<'b>(start: Id, inputs: &[Expr<'b>], y: Expr<'b>) -> Expr<'b> {
    let builder = y.builder;
    let mut block = BTreeSet::new();
    let mut pending = vec![y.id];
    let is_outside = |id: &Id| control::is_outside(&builder.graph(), start, *id);
    while let Some(id) = pending.pop() {
        if block.insert(id) && !is_outside(&id) {
            pending.extend(&builder.graph()[id].args);
        }
    }
    let (read, block): (Vec<Id>, Vec<Id>) = block.into_iter().partition(is_outside);
    let operands: Vec<Expr<'b>> =
        [y].into_iter().chain(read.iter().map(|&id| builder.expr(id))).collect();
    let types: Vec<Type> =
        operands.iter().chain(&operands[1..]).map(|operand| operand.ty()).collect();

    let rule = Graph::function(&types, |copy, args| {
        let (primals, tangents) = args[1..].split_at(read.len());
        let guarded = |(&id, &x): (&Id, _)| match inputs.iter().any(|input| input.id == id) {
            true => (id, copy.add(Op::Barrier, &[x])),
            false => (id, x),
        };
        let mut copies: HashMap<Id, Expr<'_>> = read.iter().zip(primals).map(guarded).collect();
        for &id in &block {
            let node = builder.expr(id).node();
            let args: Vec<Expr<'_>> = node.args.iter().map(|arg| copies[arg]).collect();
            let op = match &node.op {
                Op::Control(control) => Op::Control(control.without_assertions()),
                op => op.clone(),
            };
            copies.insert(id, copy.within(node.context(), || copy.add(op, &args)));
        }
        let seeds: Vec<_> = primals
            .iter()
            .copied()
            .zip(tangents.iter().copied())
            .filter(|(x, _)| x.dtype().is_float())
            .collect();
        vec![jvp(&seeds, &[copies[&y.id]])[0].unwrap_or_else(|| args[0].like(0.0))]
    });
    match rule.map_err(|error| error.message).and_then(Body::new) {
        Ok(rule) => builder.add(Op::Custom(Mode::Forward, rule), &operands),
        Err(cause) => builder.fail(cause),
    }
}
