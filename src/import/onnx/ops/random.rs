//! Random operators. Their numbers follow from the model's seed and the node.

use super::{Node, Outcome};
use crate::DType::{F32, I32, U32};
use crate::Value;
use crate::trace::require;

/// A key that no other node has, unless both have the same `seed`.
fn key<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    require!(!n.is_in_body, "a random operator is not supported within a loop");
    let (kind, number) = match n.attribute::<f64>("seed")? {
        Some(seed) => (0, (seed as f32).to_bits()),
        None => (1, n.position as u32),
    };
    let word = |number: u32| n.t.full(U32, [], i64::from(number));
    Ok(n.t.parameter(&n.network.seed).fold_in(word(kind)).fold_in(word(number)))
}

/// `draw`'s numbers, in the shape and the dtype of the attributes, or else of the input.
fn drawn<'t>(
    n: &Node<'_, 't>,
    draw: impl FnOnce(Value<'t>, Vec<usize>) -> Outcome<Value<'t>>,
) -> Outcome<Value<'t>> {
    let like = n.optional(0);
    let shape = like.map_or_else(|| n.required("shape"), |like| Ok(like.shape()))?;
    let dtype = n.dtype("dtype")?.or(like.map(Value::dtype)).unwrap_or(F32);
    Ok(draw(key(n)?, shape)?.cast(dtype))
}

pub fn normal<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    drawn(n, |key, shape| Ok(key.random_normal(shape) * n.or("scale", 1.0)? + n.or("mean", 0.0)?))
}

pub fn uniform<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let (low, high) = (n.or("low", 0.0)?, n.or("high", 1.0)?);
    drawn(n, |key, shape| Ok(key.random_uniform(shape) * (high - low) + low))
}

pub fn bernoulli<'t>(n: &Node<'_, 't>, probabilities: Value<'t>) -> Outcome<Value<'t>> {
    drawn(n, |key, shape| Ok(key.random_uniform(shape).less(probabilities.cast(F32))))
}

pub fn multinomial<'t>(n: &Node<'_, 't>, logits: Value<'t>) -> Outcome<Value<'t>> {
    let [batch, classes] = logits.dims();
    let rows = logits.unsqueeze(1).broadcast([batch, n.or("sample_size", 1)?, classes]);
    Ok(key(n)?.random_categorical(rows).cast(n.dtype("dtype")?.unwrap_or(I32)))
}
