//! Which of a user's own shaders a plan takes. Any other op becomes its definition, which is then
//! rewritten and fused with its neighbours.

use super::{Declined, Setting};
use crate::{Error, Numerics, Result};
use gradloom_codegen::objection_to_own;
use gradloom_ir::{Composite, DType, Defined, Formula, Graph, Node, Op};
use indexmap::IndexSet;

fn as_defined(node: &Node) -> Option<&Defined> {
    if let Op::Composite(Composite::Defined(op)) = &node.op { Some(op) } else { None }
}

/// The error that the user has declared for the shader in `region`, if it has one.
pub(super) fn declared_error(region: &Graph) -> Option<f64> {
    Some(region.nodes.iter().find_map(as_defined)?.shader.as_ref()?.error.to_f64())
}

/// `graph` with its definition in place of each op whose shader is not to run.
pub(super) fn inline_declined(
    graph: &Graph,
    numerics: Numerics,
    setting: &Setting,
) -> Result<Graph> {
    let must_go = |node: &Node| objection(node, numerics, setting).is_some();
    let mut graph = graph.clone();
    while graph.nodes.iter().any(must_go) {
        let inlined = graph.rebuild(|builder, node, args| match as_defined(node) {
            Some(op) if must_go(node) => builder.inline(&op.definition, args)[0],
            _ => builder.add(node.op.clone(), args),
        });
        graph = inlined.map_err(Error::graph)?;
    }
    Ok(graph)
}

/// Why each such shader of `graph` does not run.
pub(super) fn declined(graph: &Graph, numerics: Numerics, setting: &Setting) -> Vec<Declined> {
    let reason = |node: &Node| {
        let op = as_defined(node).filter(|op| op.shader.is_some())?;
        Some(format!(
            "{} runs as its definition, since {}",
            op.name,
            objection(node, numerics, setting)?
        ))
    };
    let reasons: IndexSet<String> = graph.nested_nodes().into_iter().filter_map(reason).collect();
    reasons.into_iter().map(|reason| Declined { link: "gpu own", reason }).collect()
}

/// Why `node` cannot run as a user's shader. It is `None` if it can, or is no such op.
fn objection(node: &Node, numerics: Numerics, setting: &Setting) -> Option<String> {
    let op = as_defined(node)?;
    let Some(shader) = &op.shader else { return Some("it has no shader".into()) };
    let target = match &setting.gpu {
        Ok(target) => target,
        Err(absence) => return Some(absence.clone()),
    };
    let is_for_it =
        |link: &super::Link| link.serves(Formula::Own) && link.processor() == crate::Processor::Gpu;
    let Some(entry) = setting.chain.iter().find(|entry| is_for_it(entry.link)) else {
        return Some("the chain lacks this link".into());
    };
    let (posture, error) = (node.numerics.unwrap_or(numerics), shader.error.to_f64());
    if !posture.admits(error) {
        return Some(format!("the posture ({posture}) does not admit its error of {error:e}"));
    }
    let tensors = || op.definition.inputs().map(|(.., ty)| ty).chain([&node.ty]);
    if tensors().any(|ty| ty.dtype == DType::F64) {
        return Some("WGSL has no f64".into());
    }
    if let Some(ty) = tensors().find(|ty| !(1..=target.binding_bytes).contains(&ty.bytes())) {
        return Some(format!("no binding holds {ty}"));
    }
    entry.failure.clone().or_else(|| objection_to_own(shader, node.args.len(), target))
}
