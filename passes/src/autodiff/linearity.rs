//! Whether a user's forward rule is linear in its tangents, so that forward and reverse mode agree.

use super::placeholder;
use super::transpose::{not_linear, transpose};
use gradloom_ir::{Binary, Builder, Elementwise, Graph, Id, Node, Op, Reduction, Unary};

/// Refuses a rule whose form does not show it to be linear in its inputs after the first `primals`.
pub fn check_linear(rule: &Graph, primals: usize) -> Result<(), String> {
    let rule = rule.decomposed(|_| false).map_err(|error| error.message)?;
    refuse_offsets(&rule, primals)?;
    let builder = Builder::default();
    let inputs = Vec::from_iter(rule.inputs().map(|(.., ty)| placeholder(&builder, ty.clone())));
    let tangents = Vec::from_iter(inputs[primals..].iter().copied().map(Some));
    for y in builder.inline(&rule, &inputs) {
        transpose(y, y.like(1.0), &tangents);
    }
    builder.error().map_or(Ok(()), |error| Err(error.message))
}

/// Transposing would drop a term that has no tangent in it, without a word.
fn refuse_offsets(rule: &Graph, primals: usize) -> Result<(), String> {
    let mut has_tangent = vec![false; rule.nodes.len()];
    let mut zero = vec![false; rule.nodes.len()];
    rule.inputs().skip(primals).for_each(|(id, ..)| has_tangent[id.index()] = true);
    for (id, node) in rule.iter() {
        has_tangent[id.index()] |= node.args.iter().any(|arg| has_tangent[arg.index()]);
        zero[id.index()] = is_zero(node, |arg| zero[arg.index()]);
    }
    let is_loop = |node: &Node| matches!(node.op, Op::Control(_));
    if let Some((_, node)) = rule.iter().find(|(id, node)| has_tangent[id.index()] && is_loop(node))
    {
        return Err(format!("{}, whose form cannot show that; use with_vjp", not_linear(node)));
    }
    if let Some((_, node)) =
        rule.iter().find(|(id, node)| has_tangent[id.index()] && node.op.has_effect())
    {
        return Err(format!("{}; reverse mode never computes them", not_linear(node)));
    }
    let is_offset = |id: Id| !has_tangent[id.index()] && !zero[id.index()];
    if rule.outputs.iter().any(|output| is_offset(output.value)) {
        return Err("the rule does not use a tangent; it must give the derivative times the \
                    tangent"
            .into());
    }
    let offsets = |node: &Node| pads_with_more_than_zero(node) || terms(node).any(is_offset);
    match rule
        .iter()
        .find(|&(id, node)| has_tangent[id.index()] && node.ty.dtype.is_float() && offsets(node))
    {
        Some((_, node)) => Err(format!("{}, which has a term without one", not_linear(node))),
        None => Ok(()),
    }
}

/// The operands that reach a node's result without a factor: added up, chosen among or moved.
fn terms(node: &Node) -> impl Iterator<Item = Id> + '_ {
    let is_term = |operand: usize| match &node.op {
        Op::Map(Elementwise::Binary(Binary::Add | Binary::Sub) | Elementwise::Cast(_))
        | Op::Concat(_) => true,
        Op::Map(Elementwise::Select) => operand != 0,
        Op::Scatter(_, None | Some(Reduction::Sum)) => operand != 1,
        Op::Gather(_) => operand == 0,
        Op::Linalg(_) => operand == 1,
        Op::Map(Elementwise::Unary(Unary::Neg))
        | Op::Reduce(Reduction::Sum, _)
        | Op::CumSum(_)
        | Op::Fold(..) => true,
        op => op.is_view(),
    };
    node.args.iter().enumerate().filter(move |&(operand, _)| is_term(operand)).map(|(_, &arg)| arg)
}

fn pads_with_more_than_zero(node: &Node) -> bool {
    matches!(&node.op, Op::Pad(_, value) if value.to_f64() != 0.0)
}

fn is_zero(node: &Node, zero: impl Fn(Id) -> bool) -> bool {
    match &node.op {
        _ if node.ty.elements() == 0 => true,
        Op::Fill(value, _) => value.to_f64() == 0.0,
        Op::Constant(array) => array.scalars().all(|value| value.to_f64() == 0.0),
        Op::Map(Elementwise::Binary(Binary::Mul)) | Op::Dot(_) => {
            node.args.iter().any(|&arg| zero(arg))
        }
        Op::Map(Elementwise::Binary(Binary::Div)) => zero(node.args[0]),
        _ => {
            terms(node).next().is_some() && terms(node).all(zero) && !pads_with_more_than_zero(node)
        }
    }
}
