//! What the nodes of a model use its values for.

use super::proto;
use super::steps::Step;
use super::untie::FIRST_STATISTIC;
use indexmap::IndexSet;

/// The values that set an operator up, and that no gradient is to change.
pub fn settings(steps: &[Step]) -> IndexSet<&String> {
    let learnt = |node: &proto::Node| match &*node.op_type {
        "BatchNormalization" => FIRST_STATISTIC,
        "Resize" | "Upsample" | "QuantizeLinear" | "DequantizeLinear" | "MatMulNBits" => 1,
        "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" | "QGemm" => 1,
        op if op.starts_with("QLinear") => 0,
        _ => node.input.len(),
    };
    let nodes = steps.iter().map(|step| &step.node);
    nodes.flat_map(|node| node.input.iter().skip(learnt(node))).collect()
}

/// The values that are only zero points of integer products. As constants, those that are zero
/// cost nothing.
pub fn zero_points(steps: &[Step]) -> IndexSet<&String> {
    let mut zero_points = IndexSet::new();
    let mut others = IndexSet::new();
    for Step { node, .. } in steps {
        let positions: &[usize] = match &*node.op_type {
            "MatMulInteger" | "ConvInteger" => &[2, 3],
            "QLinearMatMul" | "QLinearConv" | "QGemm" => &[2, 5],
            "MatMulIntegerToFloat" => &[4, 5],
            "DynamicQuantizeMatMul" => &[3],
            "QAttention" => &[6, 7],
            _ => &[],
        };
        for (position, name) in node.input.iter().enumerate() {
            let role = if positions.contains(&position) { &mut zero_points } else { &mut others };
            role.insert(name);
        }
    }
    &zero_points - &others
}
