//! Finding folded dots in a graph: chains of a dot, its folds, and the slices and pads that say
//! which positions are kept.

use super::folded_dot::{Dot, Factor, Fold, FoldedDot};
use crate::sweep::use_counts;
use gradloom_ir::{Binary, Edge, Elementwise, Expr, Graph, Id, Node, Op, Scalar, Window};
use std::collections::HashMap;

/// A [`FoldedDot`] by the nodes of the graph in which it was found.
#[derive(Clone)]
pub(super) struct Chain {
    dots: Vec<Id>,
    folds: Vec<Fold>,
    /// The last node, whose value is the result.
    pub end: Id,
}

/// The folded dots of `graph`, each under its last dot. Only a chain's end has other readers.
pub(super) fn chains(graph: &Graph) -> HashMap<Id, Chain> {
    let readers = use_counts(graph);
    let mut by_end: HashMap<Id, Chain> = HashMap::new();
    for (end, node) in graph.iter().filter(|(_, node)| node.ty.elements() > 0) {
        let is_own = |arg: &Id| readers[arg.index()] == 1 && graph[*arg].numerics == node.numerics;
        let start = |dots: &[Id]| Chain { dots: dots.into(), folds: Vec::new(), end };
        let chain = match (&node.op, &node.args[..]) {
            (Op::Dot(_), _) => Some(start(&[end])),
            _ if !node.args.iter().all(is_own) => None,
            (Op::Map(Elementwise::Binary(Binary::Add)), dots) => {
                dots.iter().all(|&dot| is_dot(&graph[dot])).then(|| start(dots))
            }
            (op, [arg]) => {
                let longer = by_end.get(arg).and_then(|chain| chain.clone().followed_by(graph, op));
                longer.inspect(|_| drop(by_end.remove(arg)))
            }
            _ => None,
        };
        by_end.extend(chain.map(|chain| (end, Chain { end, ..chain })));
    }
    let folded = by_end.into_values().filter(|chain| !chain.folds.is_empty());
    folded.filter_map(|chain| Some((*chain.dots.iter().max()?, chain))).collect()
}

fn is_dot(node: &Node) -> bool {
    matches!(node.op, Op::Dot(_))
}

impl Chain {
    /// The chain with `op` at its end, if that is another fold or only changes what is kept.
    fn followed_by(mut self, graph: &Graph, op: &Op) -> Option<Chain> {
        let windows = &graph[self.dots[0]].ty;
        let is_tap = |label: &usize| self.folds.iter().any(|fold| fold.tap_label() == *label);
        let labels = Vec::from_iter((0..windows.rank()).filter(|label| !is_tap(label)));
        match op {
            &Op::Fold(window, length) => {
                let label = labels[window.axis];
                let is_folded = |label| self.folds.iter().any(|fold| fold.label() == label);
                let is_fresh = !is_folded(label) && !is_folded(labels[window.axis + 1]);
                let is_convolution = self.dots.iter().all(|&dot| slides(&graph[dot], label));
                if !is_fresh || !is_convolution {
                    return None;
                }
                let window = Window { axis: label, ..window };
                self.folds.push(Fold { window, count: windows.shape[label], kept: 0..length });
            }
            Op::Slice(spans) if !self.folds.is_empty() => {
                for (span, label) in spans.iter().zip(labels) {
                    match self.fold_mut(label) {
                        Some(fold) if span.step == 1 => {
                            let start = fold.kept.start + span.start;
                            fold.kept = start..start + span.length;
                        }
                        None if span.length == windows.shape[label] => {}
                        _ => return None,
                    }
                }
            }
            // A transposed convolution's output padding.
            Op::Pad(edges, value) if *value == Scalar::integer(windows.dtype, 0) => {
                let padded = edges.iter().zip(labels).filter(|(edge, _)| **edge != Edge::default());
                for (edge, label) in padded {
                    let fold = self.fold_mut(label)?;
                    if edge.before > 0 || edge.between > 0 || fold.kept.end < fold.covered() {
                        return None;
                    }
                    fold.kept.end += edge.after;
                }
            }
            _ => return None,
        }
        Some(self)
    }

    fn fold_mut(&mut self, label: usize) -> Option<&mut Fold> {
        self.folds.iter_mut().find(|fold| fold.label() == label)
    }

    /// The chain over `values`, which stand for the nodes of `graph`.
    pub fn over<'b>(&self, graph: &Graph, values: &[Expr<'b>]) -> FoldedDot<'b> {
        let dot = |&id: &Id| {
            let node = &graph[id];
            let Op::Dot(contraction) = &node.op else { unreachable!("a chain starts with dots") };
            let factor = |side: usize| Factor {
                value: values[node.args[side].index()],
                labels: [&contraction.lhs, &contraction.rhs][side].to_vec(),
            };
            Dot { factors: [factor(0), factor(1)], rank: contraction.rank }
        };
        FoldedDot { dots: self.dots.iter().map(dot).collect(), folds: self.folds.clone() }
    }
}

/// Whether one operand alone has the windows at `label`, and the other alone has their taps.
fn slides(dot: &Node, label: usize) -> bool {
    let Op::Dot(contraction) = &dot.op else { return false };
    let labels = contraction.labels();
    let are_apart =
        |image: &[usize], filter: &[usize]| image.contains(&label) && filter.contains(&(label + 1));
    are_apart(&labels.rows, &labels.columns) || are_apart(&labels.columns, &labels.rows)
}
