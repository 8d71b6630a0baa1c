//! Which [strips](Graph::as_strip) of a loop become one kernel.

use crate::Numerics;
use crate::plan::Setting;
use crate::plan::chain::{Engine, Entry};
use gradloom_codegen::Job;
use gradloom_ir::Graph;

/// Whether `body` is a strip, all of which has the posture `numerics`, and the GPU can take it.
pub(super) fn is_one_kernel(body: &Graph, numerics: Numerics, setting: &Setting) -> bool {
    let (Some(_), Ok(target)) = (body.as_strip(), &setting.gpu) else { return false };
    let job =
        Job { region: body, has_outliers: false, target, in_place: &[], choice: 0, varying: None };
    let accepts = |entry: &Entry| {
        let Engine::Gpu(family) = entry.link.engine else { return false };
        family.takes_strips()
            && entry.failure.is_none()
            && entry.link.distrust(body, &setting.findings).is_none()
            && numerics.admits(entry.link.error_on(body))
            && family.sketch(job).is_ok()
    };
    body.nested_nodes().iter().all(|node| node.numerics.is_none_or(|own| own == numerics))
        && setting.chain.iter().any(accepts)
}
