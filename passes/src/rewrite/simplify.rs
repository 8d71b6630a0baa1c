//! The changes that need no search: they never cost more, and they keep Exact's bits.

use super::language::Posture;
use super::views;
use crate::sweep::without_dead_nodes;
use gradloom_ir::{
    Array, Binary, Elementwise, Graph, Id, Node, Numerics, Op, Output, Scalar, interpreter,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The most elements that folding reads from one operand, or writes.
const FOLDED_ELEMENTS: usize = 4096;

/// A simpler equal of a node.
pub(super) enum Simpler {
    /// An earlier node.
    Existing(Id),
    /// Another op, on these operands.
    New(Op, SmallVec<[Id; 3]>),
}

/// The graph without derivative markers, repeated nodes, neutral operands, stacked views, small
/// computations on constants and dead nodes. Inputs and barriers stay.
pub fn simplify(graph: &Graph, numerics: Numerics) -> Graph {
    let mut simple = Graph::default();
    let mut seen = FxHashMap::default();
    seen.reserve(graph.nodes.len());
    let mut renamed: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let posture = node.numerics.unwrap_or(numerics);
        let mut node = Node {
            args: node.args.iter().map(|arg| renamed[arg.index()]).collect(),
            ..node.clone()
        };
        renamed.push(loop {
            match step(&simple, &node, posture) {
                Some(Simpler::Existing(id)) => break id,
                Some(Simpler::New(op, args)) => node = Node { op, args, ..node },
                None => {
                    let next = Id::new(simple.nodes.len());
                    let id = match node.op {
                        Op::Barrier => next,
                        _ => *seen
                            .entry((node.op.clone(), node.args.clone(), Posture::from(posture)))
                            .or_insert(next),
                    };
                    if id == next {
                        simple.nodes.push(node);
                    }
                    break id;
                }
            }
        });
    }
    let rename = |output: &Output| Output {
        port: output.port.clone(),
        value: renamed[output.value.index()],
    };
    simple.outputs = graph.outputs.iter().map(rename).collect();
    without_dead_nodes(&simple)
}

fn step(graph: &Graph, node: &Node, posture: Numerics) -> Option<Simpler> {
    let fill =
        |value: Scalar| Simpler::New(Op::Fill(value, node.ty.shape.clone()), SmallVec::new());
    match &node.op {
        Op::Input(..)
        | Op::Parameter(..)
        | Op::Fill(..)
        | Op::Barrier
        | Op::Pullback(_)
        | Op::Page { .. } => None,
        op if op.has_results() => None,
        Op::StopGradient | Op::Custom(..) => Some(Simpler::Existing(node.args[0])),
        _ if node.ty.elements() == 0 => Some(fill(Scalar::integer(node.ty.dtype, 0))),
        Op::Constant(array) => only_value(array).map(fill),
        _ => uniform(graph, node)
            .map(fill)
            .or_else(|| without_neutral(graph, node, posture).map(Simpler::Existing))
            .or_else(|| views::merge(graph, node))
            .or_else(|| {
                fold(graph, node).map(|array| Simpler::New(Op::Constant(array), SmallVec::new()))
            }),
    }
}

fn fill_value(graph: &Graph, id: Id) -> Option<Scalar> {
    if let Op::Fill(value, _) = graph[id].op { Some(value) } else { None }
}

/// The value of an array whose elements all have the bits of one scalar.
fn only_value(array: &Array) -> Option<Scalar> {
    let first = Array::fill(array.get(0), &[]);
    let mut elements = array.view::<u8>().chunks(first.ty().bytes());
    elements.all(|bytes| bytes == first.view::<u8>()).then(|| first.get(0))
}

/// The one value of an elementwise op or a view of fills.
fn uniform(graph: &Graph, node: &Node) -> Option<Scalar> {
    let values: SmallVec<[Scalar; 4]> =
        node.args.iter().map(|&arg| fill_value(graph, arg)).collect::<Option<_>>()?;
    match &node.op {
        &Op::Map(op) => interpreter::apply_to_scalars(op, &values).ok(),
        Op::Pad(_, padding) => (*padding == values[0]).then_some(*padding),
        op => op.is_view().then(|| values[0]),
    }
}

/// The operand that an op gives back unchanged.
fn without_neutral(graph: &Graph, node: &Node, posture: Numerics) -> Option<Id> {
    let dtype = node.ty.dtype;
    let is = |id: Id, value: f64| fill_value(graph, id) == Some(Scalar::float(dtype, value));
    let kept = match (&node.op, &node.args[..]) {
        (Op::Concat(_), &[only]) => return Some(only),
        (Op::Map(Elementwise::Select), &[_, if_true, if_false]) if if_true == if_false => {
            return Some(if_true);
        }
        (Op::Map(Elementwise::Select), &[condition, if_true, if_false]) => {
            return fill_value(graph, condition)
                .map(|holds| if holds.to_i64() != 0 { if_true } else { if_false });
        }
        (&Op::Map(Elementwise::Binary(op)), &[a, b]) => match op {
            Binary::Mul | Binary::Div if is(b, 1.0) => a,
            Binary::Mul if is(a, 1.0) => b,
            // Adding +0 would turn -0 into +0.
            Binary::Add if is(b, -0.0) => a,
            Binary::Add if is(a, -0.0) => b,
            Binary::Sub if is(b, 0.0) => a,
            _ => return None,
        },
        _ => return None,
    };
    // Arithmetic also makes NaNs canonical, which Exact must go on doing.
    let is_canonical = matches!(
        graph[kept].op,
        Op::Map(Elementwise::Unary(_) | Elementwise::Binary(_)) | Op::Dot(_)
    );
    (!dtype.is_float() || is_canonical || posture != Numerics::Exact).then_some(kept)
}

/// The value of a small op on constants. What a kernel can make from positions alone is not worth a
/// buffer.
fn fold(graph: &Graph, node: &Node) -> Option<Array> {
    let operands = || graph.owner(node).args.iter().map(|&arg| &graph[arg]);
    let is_small = |node: &Node| node.ty.elements() <= FOLDED_ELEMENTS;
    let is_known = |node: &Node| {
        is_small(node) && matches!(node.op, Op::Constant(_) | Op::Fill(..) | Op::Iota(_))
    };
    let pays =
        node.ty.elements() == 1 || operands().any(|operand| matches!(operand.op, Op::Constant(_)));
    if !(pays && is_small(node) && operands().all(is_known)) || matches!(node.op, Op::Broadcast(_))
    {
        return None;
    }
    let values: Vec<Array> = operands()
        .map(|operand| interpreter::apply(&operand.op, &[]).ok())
        .collect::<Option<_>>()?;
    interpreter::evaluate(graph, node, &values).ok()
}
