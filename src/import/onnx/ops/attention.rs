//! Attention and rotary embeddings.

use super::{Node, Outcome};
use crate::DType::{Bool, I64};
use crate::trace::require;
use crate::{Attention, Value};

/// `x` as `[batch, heads, length, width]`. With three axes, an attribute says how many heads the
/// last one holds.
fn by_head<'t>(n: &Node<'_, 't>, x: Value<'t>, attribute: &str) -> Outcome<Value<'t>> {
    if x.rank() == 4 { Ok(x) } else { split_heads(x, n.required(attribute)?) }
}

/// `[batch, length, heads * width]` as `[batch, heads, length, width]`.
pub fn split_heads(x: Value<'_>, heads: usize) -> Outcome<Value<'_>> {
    let [batch, length, width] = x.dims();
    require!(
        width.checked_rem(heads) == Some(0),
        "a width of {width} does not fall into {heads} heads"
    );
    Ok(x.reshape([batch, length, heads, width / heads]).transpose(1, 2))
}

/// `[batch, heads, length, width]` with as many axes as `original` has.
pub fn laid_out_like<'t>(x: Value<'t>, original: Value<'t>) -> Value<'t> {
    if original.rank() == 4 { x } else { x.transpose(1, 2).flatten(2) }
}

pub fn attention<'t>(
    n: &Node<'_, 't>,
    given: Value<'t>,
    key: Value<'t>,
    value: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let cached = |x: Value<'t>, past: usize| {
        let x = by_head(n, x, "kv_num_heads")?;
        Outcome::Ok(n.optional(past).map_or(x, |past| n.t.concat(&[past, x], 2)))
    };
    let query = by_head(n, given, "q_num_heads")?;
    let key = cached(key, 4)?;
    let value = cached(value, 5)?;
    let scale = n.or("scale", (query.dim(3) as f64).sqrt().recip())?;
    let cap = n.or("softcap", 0.0)?;
    let sight = Sight::new(n, query, key.dim(2))?;
    let precision = n
        .dtype("softmax_precision")?
        .filter(|dtype| dtype.size() > query.dtype().accumulator().size());
    if cap <= 0.0 && !n.wants(3) && precision.is_none() {
        let y = query.attention(key, value.cast(query.dtype()), sight.options().scale(scale));
        return Ok(vec![laid_out_like(y, given), key, value]);
    }

    // The scores are changed or returned, so they are spelled out.
    let wide = precision.unwrap_or(query.dtype().accumulator());
    let shared = |x: Value<'t>| x.cast(wide).repeat(1, query.dim(1) / x.dim(1).max(1));
    let scores = query.cast(wide).matmul(shared(key).transpose(2, 3)) * scale;
    let capped = if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let biased =
        sight.bias.map_or(capped, |bias| capped + bias.cast(wide).broadcast(scores.shape()));
    let hidden = |x: Value<'t>, fill: f64| {
        sight.visible().fold(x, |x, mask| mask.broadcast(x.shape()).select(x, fill))
    };
    let masked = hidden(biased, f64::NEG_INFINITY);
    let weights = hidden(masked.softmax(3), 0.0);
    let mode: usize = n.or("qk_matmul_output_mode", 0)?;
    let stage = *[scores, capped, masked, weights]
        .get(mode)
        .ok_or(format!("there is no qk_matmul_output_mode {mode}"))?;
    let y = weights.matmul(shared(value)).cast(query.dtype());
    Ok(vec![laid_out_like(y, given), key, value, stage.cast(query.dtype())])
}

/// Which keys each query sees. In ONNX a bias of minus infinity hides a key, so a row of them gives
/// zeros.
struct Sight<'t> {
    bias: Option<Value<'t>>,
    masks: Vec<Value<'t>>,
    /// Causality, as an offset that all the batch shares and as a mask.
    causal: Option<(i32, Value<'t>)>,
}

impl<'t> Sight<'t> {
    fn new(n: &Node<'_, 't>, query: Value<'t>, keys: usize) -> Outcome<Sight<'t>> {
        let mut sight = Sight { bias: None, masks: Vec::new(), causal: None };
        if let Some(mask) = n.optional(3) {
            // From opset 24, the keys beyond a short mask are hidden.
            let missing = if n.opset >= 24 { keys.saturating_sub(mask.dim(-1)) } else { 0 };
            if mask.dtype() == Bool {
                sight.masks.push(mask.pad(-1, 0, missing, false));
            } else {
                let bias = mask.cast(query.dtype()).pad(-1, 0, missing, f64::NEG_INFINITY);
                sight.bias = Some(bias);
                sight.masks.push(bias.not_equal(f64::NEG_INFINITY));
            }
        }
        let queries = query.dim(2);
        let past = n.optional(4).map_or(0, |past| past.dim(2)) as i64;
        let lengths = n.optional(6).map(|lengths| lengths.reshape([query.dim(0), 1, 1, 1]));
        if let Some(lengths) = n.optional(6) {
            n.t.assert_lengths(lengths, keys);
        }
        let row = n.t.arange(queries).unsqueeze(1);
        let column = n.t.arange(keys);
        sight.masks.extend(lengths.map(|lengths| column.cast(I64).less(lengths)));
        let ahead = lengths.map_or(column - row - past, |lengths| {
            (column - row + queries as i64).cast(I64) - lengths
        });
        match lengths {
            _ if !n.or("is_causal", false)? => {}
            None => sight.causal = Some((past as i32, ahead.less_equal(0))),
            Some(_) => sight.masks.push(ahead.less_equal(0)),
        }
        for (name, distance) in [("left_window_size", -ahead), ("right_window_size", ahead)] {
            sight.masks.extend(
                n.attribute(name)?
                    .filter(|&size: &i64| size >= 0)
                    .map(|size| distance.less_equal(size)),
            );
        }
        Ok(sight)
    }

    fn visible(&self) -> impl Iterator<Item = Value<'t>> {
        self.masks.iter().copied().chain(self.causal.map(|causal| causal.1))
    }

    fn options(&self) -> Attention<'t> {
        let options = self
            .causal
            .map_or(Attention::new(), |(offset, _)| Attention::new().causal_offset(offset));
        let options = self.bias.map_or(options, |bias| options.bias(bias));
        self.masks.iter().copied().reduce(|a, b| a & b).map_or(options, |mask| options.mask(mask))
    }
}

pub fn rotary<'t>(
    n: &Node<'_, 't>,
    given: Value<'t>,
    cos: Value<'t>,
    sin: Value<'t>,
) -> Outcome<Value<'t>> {
    let x = by_head(n, given, "num_heads")?;
    let turned =
        n.attribute("rotary_embedding_dim")?.filter(|&width: &usize| width > 0).unwrap_or(x.dim(3));
    let angles = n.optional(3).map_or([cos, sin], |ids| angles_at(ids, [cos, sin]));
    Ok(laid_out_like(rotated(x, angles, turned, n.or("interleaved", false)?)?, given))
}

/// The rows of the cosines and of the sines at these positions.
pub fn angles_at<'t>(ids: Value<'t>, tables: [Value<'t>; 2]) -> [Value<'t>; 2] {
    let count = tables[0].dim(0).min(tables[1].dim(0));
    let is_cached = ids.greater_equal(0) & ids.less(count as i64);
    let message = format!("a position is outside the {count} that have a cosine and a sine");
    ids.tracer().assert(is_cached, ids, &message);
    tables.map(|table| table.take(0, ids))
}

/// `x` with each head's first `turned` features rotated by `[batch, length, turned / 2]` angles.
pub fn rotated<'t>(
    x: Value<'t>,
    angles: [Value<'t>; 2],
    turned: usize,
    is_interleaved: bool,
) -> Outcome<Value<'t>> {
    let t = x.tracer();
    let [cos, sin] = angles.map(|table| table.unsqueeze(1));
    let fit = [cos, sin].iter().all(|table| table.rank() == 4 && 2 * table.dim(3) == turned);
    require!(fit, "each position needs a cosine and a sine for every two of {turned} features");
    let head = x.slice(3, ..turned);
    let [a, b] = if is_interleaved {
        [0, 1].map(|start| head.slice(3, start..).step_by(3, 2))
    } else {
        head.split(3)
    };
    let axis = if is_interleaved { 4 } else { 3 };
    let pairs = t.stack(&[a * cos - b * sin, a * sin + b * cos], axis).flatten(3);
    Ok(if turned == x.dim(3) { pairs } else { t.concat(&[pairs, x.slice(3, turned..)], 3) })
}
