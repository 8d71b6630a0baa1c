//! Norms that are fused with the sums before them.

use super::super::norms::Norm;
use super::super::{Node, Outcome};
use crate::DType::{F32, I32};
use crate::{Keep, Value};

/// The default of these operators, which is BERT's.
const EPSILON: f64 = 1e-12;

/// The norm of `sum` and a bias. Then its mean, its inverse deviation, and what was normalised.
pub fn skip<'t>(
    n: &Node<'_, 't>,
    norm: Norm,
    sum: Value<'t>,
    scale: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let epsilon = n.or("epsilon", EPSILON)?;
    let (shift, bias) = match norm {
        Norm::Layer => (n.optional(3), n.optional(4)),
        Norm::Rms => (None, n.optional(3)),
    };
    let sum = bias.map_or(sum, |bias| sum + bias);
    let wide = sum.cast(F32);
    let (y, square) = match norm {
        Norm::Layer => (sum.layer_norm(epsilon), wide.variance(Keep(-1))),
        Norm::Rms => (sum.rms_norm(epsilon), (wide * wide).mean(Keep(-1))),
    };
    let y = shift.map_or(y * scale, |shift| y * scale + shift);
    Ok(vec![y, wide.mean(Keep(-1)), 1.0 / (square + epsilon).sqrt(), sum])
}

/// BERT's embeddings. Then how many tokens each mask has, and what was normalised.
pub fn embedding<'t>(n: &Node<'_, 't>, ids: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let [batch, length] = ids.dims();
    let positions = n.optional(8).unwrap_or_else(|| n.t.arange(length));
    let mut sum = ids.embedding(n.input(2)?) + positions.embedding(n.input(3)?);
    if let Some(segments) = n.optional(1) {
        sum += segments.embedding(n.input(4)?);
    }
    let y = sum.layer_norm(n.or("epsilon", EPSILON)?) * n.input(5)? + n.input(6)?;
    let counts = match n.optional(7) {
        Some(mask) => mask.equal(1).cast(I32).sum(1),
        None => n.t.full(I32, [batch], 0),
    };
    Ok(vec![y, counts, sum])
}
