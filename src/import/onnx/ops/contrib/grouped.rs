//! `GroupQueryAttention`: causal attention over a cache, which each example has filled to its own length.

use super::super::super::node::count;
use super::super::attention::{angles_at, rotated, split_heads};
use super::super::{Node, Outcome, parts};
use crate::DType::I64;
use crate::trace::require;
use crate::{Attention, Combine, Value};

pub fn attention<'t>(n: &Node<'_, 't>, given: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    require!(n.or("smooth_softmax", 0i64)? != 1, "smooth_softmax is not supported");
    require!(n.or("causal", true)?, "it is supported only where it is causal");
    let [mut query, mut key, value] = operands(n, given)?;
    let [batch, _, steps, width] = query.dims();
    let total = count(n.scalar(6)?.to_i64())?;
    let capacity = n.optional(3).map_or(total, |past| past.dim(2).max(total));

    // A first prompt starts at zero, and is padded on the right.
    let lengths = n.input(5)?.cast(I64).reshape([batch, 1]) + 1;
    let first = if steps == total { n.t.full(I64, [batch, 1], 0) } else { lengths - steps as i64 };
    let fits = first.greater_equal(0) & lengths.less_equal(capacity as i64);
    n.t.assert(fits, lengths, &format!("a sequence's length is outside {steps} to {capacity}"));
    let places = first + n.t.arange(steps).cast(I64);
    if n.or("do_rotary", false)? {
        let ids = match n.optional(9) {
            Some(ids) if steps == total => ids.flatten(0).at(0, 0).cast(I64) + places,
            ids => ids.unwrap_or(places),
        };
        let angles = angles_at(ids, [n.input(7)?, n.input(8)?]);
        let (turned, is_interleaved) = (2 * angles[0].dim(-1), n.or("rotary_interleaved", false)?);
        query = rotated(query, angles, turned, is_interleaved)?;
        key = rotated(key, angles, turned, is_interleaved)?;
    }

    let places = places.reshape([batch, 1, steps, 1]);
    let [key, value] = [(key, 3), (value, 4)].map(|(new, position)| {
        let past = n.optional(position).unwrap_or_else(|| new.slice(2, ..0));
        let cache = past.pad(2, 0, capacity.saturating_sub(past.dim(2)), 0.0);
        cache.scatter(2, places, new, Combine::Replace)
    });
    let behind = places - n.t.arange(capacity).cast(I64);
    let mut visible = behind.greater_equal(0);
    if let Some(window) = n.attribute("local_window_size")?.filter(|&size: &i64| size >= 0) {
        visible &= behind.less(window);
    }
    let scale = n.attribute("scale")?.filter(|&own: &f64| own != 0.0);
    let scale = scale.unwrap_or((width as f64).sqrt().recip());
    let bias = n.optional(10).map(|bias| bias.pad(3, 0, capacity.saturating_sub(bias.dim(3)), 0.0));
    let cap = n.or("softcap", 0.0)?;
    let y = if cap > 0.0 {
        let wide = query.widened()?;
        let shared = |x: Value<'t>| x.cast(wide.dtype()).repeat(1, query.dim(1) / x.dim(1).max(1));
        let scores = (wide.matmul(shared(key).transpose(2, 3)) * (scale / cap)).tanh() * cap;
        let scores = bias.map_or(scores, |bias| scores + bias.cast(wide.dtype()));
        visible
            .select(scores, f64::NEG_INFINITY)
            .softmax(3)
            .matmul(shared(value))
            .cast(query.dtype())
    } else {
        let options = Attention::new().scale(scale).mask(visible);
        query.attention(key, value, bias.into_iter().fold(options, Attention::bias))
    };
    Ok(vec![y.transpose(1, 2).flatten(2), key, value])
}

/// The new queries, keys and values by head. The first input may hold all three.
fn operands<'t>(n: &Node<'_, 't>, given: Value<'t>) -> Outcome<[Value<'t>; 3]> {
    let (heads, groups): (usize, usize) = (n.required("num_heads")?, n.required("kv_num_heads")?);
    if let Some(key) = n.optional(1) {
        let value = split_heads(n.input(2)?, groups)?;
        return Ok([split_heads(given, heads)?, split_heads(key, groups)?, value]);
    }
    let all = parts(split_heads(given, heads + 2 * groups)?, 1, vec![heads, groups, groups])?;
    Ok([all[0], all[1], all[2]])
}
