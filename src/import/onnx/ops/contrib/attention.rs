//! Attention with a mask of padding, and rotary embeddings.

use super::super::attention::{angles_at, laid_out_like, rotated, split_heads};
use super::super::{Node, Outcome, parts};
use crate::DType::I64;
use crate::trace::require;
use crate::{Attention, Value};

/// What is added to the score of a hidden key, unless the node says otherwise.
const HIDDEN: f64 = -10_000.0;

/// `Attention`, which also makes its queries, keys and values.
pub fn projected<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    weights: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    for name in ["do_rotary", "past_present_share_buffer"] {
        require!(!n.or(name, false)?, "{name} is not supported");
    }
    let all = n.optional(2).map_or(x.matmul(weights), |bias| x.matmul(weights) + bias);
    of_projections(n, all, n.optional(4), n.optional(3), n.optional(5))
}

/// The output and any new cache, from `all` the queries, keys and values side by side.
pub fn of_projections<'t>(
    n: &Node<'_, 't>,
    all: Value<'t>,
    past: Option<Value<'t>>,
    mask: Option<Value<'t>>,
    bias: Option<Value<'t>>,
) -> Outcome<Vec<Value<'t>>> {
    let widths = n.or("qkv_hidden_sizes", vec![all.dim(-1) / 3; 3])?;
    require!(widths.len() == 3, "qkv_hidden_sizes must have three numbers");
    let all = parts(all, -1, widths)?;
    let by_head = |at: usize| split_heads(all[at], n.required("num_heads")?);
    let past = past.map(|past| [past.at(0, 0), past.at(0, 1)]);
    let operands = [by_head(0)?, by_head(1)?, by_head(2)?];
    let [y, key, value] = attend(n, operands, past, mask, bias)?;
    let present = n.wants(1).then(|| n.t.stack(&[key, value], 0));
    Ok([y].into_iter().chain(present).collect())
}

pub fn multi_head<'t>(n: &Node<'_, 't>, query: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let heads = n.required("num_heads")?;
    // A packed input is `[batch, length, heads, parts, width]`.
    let unpack = |packed: Value<'t>, part| packed.at(3, part).flatten(2);
    let mut all = match (n.optional(1), n.optional(2)) {
        (Some(key), Some(value)) => [query, key, value],
        (Some(packed), None) => [query, unpack(packed, 0), unpack(packed, 1)],
        (None, _) => [0, 1, 2].map(|part| unpack(query, part)),
    };
    let width = |x: Value<'t>| if x.rank() == 4 { x.dim(1) * x.dim(3) } else { x.dim(-1) };
    let biases = n.optional(3).map(|bias| parts(bias, 0, all.map(width).into())).transpose()?;
    for (at, x) in all.iter_mut().enumerate() {
        // Keys and values that are split into heads come from a cache, and have their bias.
        if x.rank() != 4 {
            *x = split_heads(biases.as_ref().map_or(*x, |biases| *x + biases[at]), heads)?;
        }
    }
    let past = n.optional(6).map(|key| Outcome::Ok([key, n.input(7)?])).transpose()?;
    Ok(attend(n, all, past, n.optional(4), n.optional(5))?.into())
}

/// The output, and the keys and the values after those of the `past`.
fn attend<'t>(
    n: &Node<'_, 't>,
    [query, key, value]: [Value<'t>; 3],
    past: Option<[Value<'t>; 2]>,
    mask: Option<Value<'t>>,
    bias: Option<Value<'t>>,
) -> Outcome<[Value<'t>; 3]> {
    let joined = |at: usize, new| past.map_or(new, |past| n.t.concat(&[past[at], new], 2));
    let (key, value) = (joined(0, key), joined(1, value));
    let hidden = n.t.full(query.dtype(), [], n.or("mask_filter_value", HIDDEN)?);
    let visible = mask.map(|mask| visible(mask, query.dim(0), key.dim(2))).transpose()?;
    let biases = visible.map(|visible| visible.select(0.0, hidden)).into_iter().chain(bias);
    let mut options =
        biases.reduce(|a, b| a + b).into_iter().fold(Attention::new(), Attention::bias);
    if let Some(scale) = n.attribute("scale")?.filter(|&scale: &f64| scale != 0.0) {
        options = options.scale(scale);
    }
    if n.or("unidirectional", false)? && query.dim(2) > 1 {
        options = options.causal_offset(past.map_or(0, |past| past[0].dim(2) as i32));
    }
    Ok([query.attention(key, value, options).transpose(1, 2).flatten(2), key, value])
}

/// Which keys are seen, as bools that broadcast to `[batch, heads, queries, keys]`.
fn visible(mask: Value<'_>, batch: usize, keys: usize) -> Outcome<Value<'_>> {
    let column = mask.tracer().arange(keys).cast(mask.dtype());
    let each = |numbers: std::ops::Range<usize>| mask.slice(0, numbers).reshape([batch, 1, 1, 1]);
    Ok(match mask.shape()[..] {
        [length] if length == batch => column.less(each(0..batch)),
        [length] if length == 2 * batch => {
            column.less(each(0..batch)) & column.greater_equal(each(batch..length))
        }
        [_, _] => mask.greater(0).unsqueeze(1).unsqueeze(1),
        [_, _, _] => mask.greater(0).unsqueeze(1),
        ref shape => return Err(format!("a mask of shape {shape:?} is not supported")),
    })
}

pub fn rotary<'t>(
    n: &Node<'_, 't>,
    given: Value<'t>,
    ids: Value<'t>,
    tables: [Value<'t>; 2],
) -> Outcome<Value<'t>> {
    require!(n.or("scale", 1.0)? == 1.0, "a scale is not supported");
    require!(!n.or("is_packed_batching", false)?, "packed batches are not supported");
    let named = |name| Outcome::Ok(n.attribute(name)?.filter(|&own: &usize| own > 0));
    let turned = named("rotary_embedding_dim")?.unwrap_or(2 * tables[0].dim(1));
    let heads = named("num_heads")?.unwrap_or(given.dim(-1) / turned.max(1));
    let x = if given.rank() == 4 { given } else { split_heads(given, heads)? };
    // One number is the position of the first token.
    let ids = match ids.rank() {
        0 | 1 => ids.reshape([1, 1]).cast(I64) + n.t.arange(x.dim(2)).cast(I64),
        _ => ids,
    };
    let y = rotated(x, angles_at(ids, tables), turned, n.or("interleaved", false)?)?;
    Ok(laid_out_like(y, given))
}
