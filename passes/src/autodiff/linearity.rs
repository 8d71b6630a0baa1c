//! Terms of a forward rule that have no tangent in them.
//!
//! Transposing drops such a term, so forward and reverse mode would disagree without a word.

use gradloom_ir::{Binary, Elementwise, Graph, Id, Node, Op};

/// Refuses a rule that is not zero where its tangents are. They are its inputs after the first `primals`.
pub fn refuse_offsets(rule: &Graph, primals: usize) -> Result<(), String> {
    let (mut has_tangent, mut zero) = (vec![false; rule.nodes.len()], vec![false; rule.nodes.len()]);
    rule.inputs().skip(primals).for_each(|(id, ..)| has_tangent[id.index()] = true);
    for (id, node) in rule.iter() {
        has_tangent[id.index()] |= node.args.iter().any(|arg| has_tangent[arg.index()]);
        zero[id.index()] = is_zero(node, |arg| zero[arg.index()]);
    }
    let is_offset = |id: Id| !has_tangent[id.index()] && !zero[id.index()];
    if rule.outputs.iter().any(|output| is_offset(output.value)) {
        return Err("the rule does not use a tangent; it must give the derivative times the tangent".into());
    }
    let offsets = |node: &Node| pads_with_more_than_zero(node) || terms(node).any(is_offset);
    match rule.iter().find(|&(id, node)| has_tangent[id.index()] && node.ty.dtype.is_float() && offsets(node)) {
        Some((_, node)) => Err(format!(
            "the rule is not linear in its tangents, because {} at {} has a term without one",
            node.op.name(),
            node.origin
        )),
        None => Ok(()),
    }
}

/// The operands that reach a node's result without a factor: added up, chosen among or moved.
fn terms(node: &Node) -> impl Iterator<Item = Id> + '_ {
    let is_term = |operand: usize| match &node.op {
        Op::Map(Elementwise::Binary(Binary::Add | Binary::Sub) | Elementwise::Cast(_)) | Op::Concat(_) => true,
        Op::Map(Elementwise::Select) => operand != 0,
        Op::Scatter(..) => operand != 1,
        op => op.is_view(),
    };
    node.args.iter().enumerate().filter(move |&(operand, _)| is_term(operand)).map(|(_, &arg)| arg)
}

fn pads_with_more_than_zero(node: &Node) -> bool {
    matches!(&node.op, Op::Pad(_, value) if value.to_f64() != 0.0)
}

fn is_zero(node: &Node, zero: impl Fn(Id) -> bool) -> bool {
    match &node.op {
        Op::Fill(value, _) => value.to_f64() == 0.0,
        Op::Constant(array) => array.scalars().all(|value| value.to_f64() == 0.0),
        Op::Map(Elementwise::Binary(Binary::Mul)) => node.args.iter().any(|&arg| zero(arg)),
        _ => terms(node).next().is_some() && terms(node).all(zero) && !pads_with_more_than_zero(node),
    }
}
