//! The tangent that a linear rule gives. What only zero tangents reach is zero, even where a factor
//! is infinite or NaN.

use super::Tangents;
use crate::autodiff::control::steady::{Sparse, Step, joined, take_steps};
use gradloom_ir::{Body, Builder, Control, Expr, Graph, Op, Scan, Span};
use std::collections::HashMap;

/// What a value depends on, at most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Primal,
    Zero,
    Tangent,
}

type Value<'b> = (Kind, Expr<'b>);

pub(super) fn tangent<'b>(
    rule: &Graph,
    primals: &[Expr<'b>],
    tangents: Tangents<'_, 'b>,
) -> Option<Expr<'b>> {
    let builder = primals[0].builder;
    let seed = |(tangent, (.., ty)): (&Option<Expr<'b>>, (_, _, _))| match *tangent {
        Some(tangent) => (Kind::Tangent, tangent),
        None => (Kind::Zero, builder.fill(0.0, ty)),
    };
    let seeds = tangents.iter().zip(rule.inputs().skip(primals.len())).map(seed);
    let inputs = Vec::from_iter(primals.iter().map(|&x| (Kind::Primal, x)).chain(seeds));
    let (kind, result) = inline(builder, rule, &inputs)[0];
    (kind != Kind::Zero).then_some(result)
}

fn inline<'b>(builder: &'b Builder, graph: &Graph, inputs: &[Value<'b>]) -> Vec<Value<'b>> {
    let mut inputs = inputs.iter().copied();
    let mut kinds: Vec<Kind> = Vec::new();
    let mut of_scans: HashMap<usize, Vec<Value<'b>>> = HashMap::new();
    let values = builder.replay(graph, |node, args| {
        let own = Vec::from_iter(node.args.iter().map(|arg| kinds[arg.index()]));
        let kind = own.iter().copied().max().unwrap_or(Kind::Primal);
        let (kind, value) = match &node.op {
            Op::Input(..) => inputs.next().expect("each input has a value"),
            &Op::Result(index, _) if of_scans.contains_key(&node.args[0].index()) => {
                of_scans[&node.args[0].index()][index]
            }
            _ if kind == Kind::Zero => (kind, builder.fill(0.0, &node.ty)),
            Op::Control(Control::Scan(scan, body)) if own.contains(&Kind::Zero) => {
                let operands = Vec::from_iter(own.into_iter().zip(args.iter().copied()));
                of_scans.insert(kinds.len(), of_scan(builder, (*scan, body), &operands));
                // Only results read it, and they are known.
                (kind, builder.fill(0.0, &node.ty))
            }
            op => (kind, builder.add(op.clone(), args)),
        };
        kinds.push(kind);
        value
    });
    let output = |index: usize| (kinds[index], values[index]);
    graph.outputs.iter().map(|own| output(own.value.index())).collect()
}

/// The results of a scan, as a rule of `recompute` may hold. Each step keeps its own zeros.
fn of_scan<'b>(
    builder: &'b Builder,
    (scan, body): (Scan, &Body),
    operands: &[Value<'b>],
) -> Vec<Value<'b>> {
    let sparse = |values: &[Value<'b>]| -> Sparse<'b, (usize, Kind)> {
        values.iter().enumerate().map(|(at, &(kind, x))| ((at, kind), x)).collect()
    };
    let dense = |values: &Sparse<'b, (usize, Kind)>| {
        Vec::from_iter(values.iter().map(|(&(_, kind), &x)| (kind, x)))
    };
    let control = Control::Scan(scan, body.clone());
    let [start, sequences, shared] = control.split(operands);
    let (kinds, sequences): (Vec<Kind>, Vec<Expr<'b>>) = sequences.iter().copied().unzip();

    let mut state = sparse(start);
    let steps = (Span::new(0, scan.length), scan.is_reversed);
    let taken = take_steps(builder, steps, &mut state, |scope, state| {
        let slices = scope.slices(&sequences);
        let sliced = kinds.iter().copied().zip(slices.iter().copied()).collect();
        let outputs = inline(builder, body, &[dense(state), sliced, shared.to_vec()].concat());
        let (next, rows) = outputs.split_at(scan.carried);
        let rows = rows.iter().enumerate().filter(|(_, (kind, _))| *kind != Kind::Zero);
        Step {
            slices: slices.into_iter().zip(sequences.iter().copied()).collect(),
            next: sparse(next),
            rows: rows.map(|(at, &(_, row))| (at, row)).collect(),
            fillable: Default::default(),
        }
    });
    let types = control.results().split_off(scan.carried);
    let stack = |(at, ty)| match joined(&taken, at) {
        Some(stack) => (Kind::Tangent, stack),
        None => (Kind::Zero, builder.fill(0.0, ty)),
    };
    dense(&state).into_iter().chain(types.iter().enumerate().map(stack)).collect()
}
