//! Dropping the state, the sequences and the results that nothing needs.

use super::dependence::{Dependence, Marks};
use super::{inline_with, like, marked, rebuilt, spread};
use crate::autodiff::{ALWAYS, placeholder};
use gradloom_ir::{Builder, Control, Error, Expr, Graph, Id, Op, Type};
use std::collections::HashMap;

/// The graph with only the parts of its loops and branches that its outputs and effects need. Each
/// result then has one node.
pub fn without_dead_results(graph: &Graph) -> Result<Graph, Error> {
    let outputs = vec![true; graph.outputs.len()];
    rebuilt(graph, |builder| inline_needed(builder, graph, &[], &outputs))
}

/// Copies `graph`. Only the marked outputs are good, as the others may read placeholders.
fn inline_needed<'b>(
    builder: &'b Builder,
    graph: &Graph,
    inputs: &[Expr<'b>],
    outputs: &[bool],
) -> Vec<Expr<'b>> {
    let needs = needs(graph, outputs);
    inline_with(builder, graph, inputs, |id, node, args| {
        let Op::Control(control) = &node.op else { return None };
        let results = match needs.get(&id) {
            Some(marks) => spread(&narrowed(builder, control, args, marks), &marks.results),
            None => Vec::new(),
        };
        Some(or_placeholders(builder, &results, control.results()))
    })
}

/// What is needed of each loop and branch that is needed at all.
fn needs(graph: &Graph, outputs: &[bool]) -> HashMap<Id, Marks> {
    let mut is_live = Vec::from_iter(graph.nodes.iter().map(|node| node.op.has_effect()));
    for (output, &is_needed) in graph.outputs.iter().zip(outputs) {
        is_live[output.value.index()] |= is_needed;
    }
    let mut read: HashMap<Id, Vec<usize>> = HashMap::new();
    let mut needs = HashMap::new();
    for (id, node) in graph.iter().rev() {
        if !is_live[id.index()] {
            continue;
        }
        let mut operands = node.args.to_vec();
        match &node.op {
            &Op::Result(index, _) => read.entry(node.args[0]).or_default().push(index),
            Op::Control(control) => {
                let mut results = vec![false; control.bodies()[0].outputs.len()];
                read.remove(&id).into_iter().flatten().for_each(|index| results[index] = true);
                let marks = Dependence::of(control, ALWAYS).needed_by(&results);
                operands = marked(&operands, &marks.operands);
                needs.insert(id, marks);
            }
            _ => {}
        }
        operands.into_iter().for_each(|operand| is_live[operand.index()] = true);
    }
    needs
}

/// The marked results of `control`.
fn narrowed<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    marks: &Marks,
) -> Vec<Expr<'b>> {
    let [start, sequences, shared] = control.split(args);
    let is_carried = &marks.results[..start.len()];
    let is_scanned = control.split(&marks.operands)[1];
    let [start, sequences] = [marked(start, is_carried), marked(sequences, is_scanned)];
    like(builder, (control, args), &start, &sequences, |body, state, slices| {
        let shared = shared.iter().copied().map(Some).collect();
        let given = [spread(state, is_carried), spread(slices, is_scanned), shared].concat();
        let inputs = or_placeholders(builder, &given, body.inputs().map(|(.., ty)| ty.clone()));
        marked(&inline_needed(builder, body, &inputs, &marks.results), &marks.results)
    })
}

fn or_placeholders<'b>(
    builder: &'b Builder,
    values: &[Option<Expr<'b>>],
    types: impl IntoIterator<Item = Type>,
) -> Vec<Expr<'b>> {
    let value = |(position, ty): (usize, Type)| {
        values.get(position).copied().flatten().unwrap_or_else(|| placeholder(builder, ty))
    };
    types.into_iter().enumerate().map(value).collect()
}
