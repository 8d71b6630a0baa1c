//! Clipping by the norm of all gradients together.

use crate::{DType, Value};

/// Reading a gradient with fewer elements takes less time than starting a kernel.
const SMALL: usize = 1 << 16;
/// The small gradients that one kernel reads.
const TOGETHER: usize = 16;

/// The 2-norm of one or more gradients together, in f32.
pub(super) fn norm<'t>(gradients: &[Value<'t>]) -> Value<'t> {
    let t = gradients[0].tracer();
    let flat = gradients
        .iter()
        .map(|gradient| gradient.cast(DType::F32).reshape([gradient.ty().elements()]));
    let (small, large): (Vec<_>, Vec<_>) = flat.partition(|gradient| gradient.dim(0) < SMALL);
    let parts = small.chunks(TOGETHER).map(|few| t.concat(few, 0)).chain(large);
    t.stack(&Vec::from_iter(parts.map(|part| (part * part).sum(..))), 0).sum(..).sqrt()
}

/// The gradients, scaled down if their `norm` is over `limit`.
pub(super) fn to_limit<'t>(
    gradients: Vec<Value<'t>>,
    norm: Value<'t>,
    limit: Option<f64>,
) -> Vec<Value<'t>> {
    let Some(limit) = limit else { return gradients };
    let factor = (limit / (norm + 1e-6)).minimum(1.0);
    gradients.into_iter().map(|gradient| gradient * factor.cast(gradient.dtype())).collect()
}
