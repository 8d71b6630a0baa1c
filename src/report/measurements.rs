//! A profile as data, with what the cost model knows of each kernel. `benches/fit_costs.py` fits
//! the model's constants to it.

use super::profile::Group;
use crate::{Kernel, Profile};
use gradloom_codegen as codegen;
use serde::Serializer;
use serde_json::{Value, json};

/// Serialises a profile as a list of its distinct kernels, the slowest first.
pub fn measurements<S: Serializer>(profile: &Option<Profile>, to: S) -> Result<S::Ok, S::Error> {
    let groups = profile.iter().flat_map(|profile| profile.grouped(Kernel::identity));
    to.collect_seq(groups.map(measurement))
}

fn measurement(Group { kernel, count, seconds, .. }: Group<'_>) -> Value {
    let (estimated_seconds, bytes) = kernel.estimate_on_gpu().unzip();
    json!({
        "kernel": kernel.name(),
        "link": kernel.link(),
        "count": count,
        "seconds": seconds / count as f64,
        "estimated_seconds": estimated_seconds,
        "flops": kernel.flops(),
        "bytes": bytes,
        "dispatches": Vec::from_iter(kernel.shaders().iter().map(dispatch)),
    })
}

fn dispatch(shader: &codegen::Kernel) -> Value {
    let effort = &shader.effort;
    json!({
        "summary": shader.wgsl.lines().next().map(|line| line.trim_matches(['/', ' '])),
        "groups": effort.groups,
        "threads": effort.threads,
        "instructions": effort.instructions,
        "cache_lines": effort.cache_lines,
        "stored_sectors": effort.stored_sectors,
        "shared_lines": effort.shared_lines,
        "matrix_products": effort.matrix_products,
        "barriers": effort.barriers,
        "waits": effort.waits,
    })
}
