//! Layers of language models that take a state from one call, and give it to the next.

use super::attention::split_heads;
use super::windows::with_bias;
use super::{Node, Outcome, positions};
use crate::DType::{F32, I64};
use crate::trace::require;
use crate::{Combine, Conv, Keep, Value};

pub fn causal_conv<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    filters: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let [batch, channels, length] = x.dims();
    let dilation: usize = n.or("dilation", 1)?;
    let history = filters.dim(2).saturating_sub(1).saturating_mul(dilation);
    let shape = [batch, channels, history];
    let past = n.optional(3).unwrap_or_else(|| n.t.full(x.dtype(), shape, 0.0));
    require!(past.shape() == shape, "the past state must be {shape:?}");
    let whole = n.t.concat(&[past, x], 2);
    let wide = whole.widened()?;
    let conv = Conv::new().groups(channels).dilation([dilation]);
    let bias = n.optional(2).map(|bias| bias.cast(wide.dtype()));
    let y = with_bias(bias, wide.conv(filters.cast(wide.dtype()), conv));
    let is_silu = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    Ok(vec![if is_silu { y.silu() } else { y }.cast(x.dtype()), whole.slice(2, length..)])
}

/// Writes rows into a cache, from a place that each example has.
pub fn write_cache<'t>(n: &Node<'_, 't>, cache: Value<'t>, rows: Value<'t>) -> Outcome<Value<'t>> {
    let axis = n.axis(cache, -2)?;
    require!(axis > 0, "axis 0 is the batch");
    let (capacity, count) = (cache.dim(axis), rows.dim(axis));
    let expected = cache.ty().with_length(axis as usize, count);
    require!(rows.ty() == expected && count <= capacity, "the update does not fit the cache");
    let first = n.optional(2).map_or_else(|| n.t.full(I64, [cache.dim(0)], 0), |own| own.cast(I64));
    let places = super::along(first, rows, 0) + positions(rows, axis).cast(I64);
    let is_circular = n.choice("mode", &[("linear", false), ("circular", true)])?;
    let places = if is_circular { places % capacity as i64 } else { places };
    let fits = places.greater_equal(0) & places.less(capacity as i64);
    n.t.assert(fits, places, &format!("a row is written outside the cache's {capacity}"));
    Ok(cache.scatter(axis, places, rows, Combine::Replace))
}

/// The operands of linear attention, each as f32 `[batch, heads, steps, width]`.
struct Recurrence<'t> {
    query: Value<'t>,
    key: Value<'t>,
    value: Value<'t>,
    decay: Value<'t>,
    /// The delta rule has one. Without it, a value is added whatever the state already recalls.
    strength: Option<Value<'t>>,
}

impl<'t> Recurrence<'t> {
    /// Each step's output, the last state, and each step's state if those are wanted.
    fn run(
        self,
        start: Value<'t>,
        keeps_states: bool,
    ) -> (Value<'t>, Value<'t>, Option<Value<'t>>) {
        let Recurrence { query, key, value, decay, strength } = self;
        if let (Some(strength), 1, false) = (strength, decay.dim(3), keeps_states) {
            let (y, last) = query.delta_rule(key, value, decay.at(3, 0), strength.at(3, 0), start);
            return (y, last, None);
        }
        let all = [query, key, value, decay].into_iter().chain(strength);
        let sequences = Vec::from_iter(all.map(|x| x.permute([2, 0, 1, 3])));
        let t = start.tracer();
        let (last, stacks) = t.for_loop(query.dim(2), start, sequences, |state, step: Vec<_>| {
            let [query, key, decay] = [0, 1, 3].map(|at| step[at].unsqueeze(3));
            let (state, value) = (state * decay, step[2].unsqueeze(2));
            let news = step.get(4).map_or(value, |strength: &Value<'t>| {
                (value - (key * state).sum(Keep(2))) * strength.unsqueeze(3)
            });
            let state = state + key * news;
            let y = (query * state).sum(2);
            (state, Vec::from_iter([y].into_iter().chain(keeps_states.then_some(state))))
        });
        let states = stacks.get(1).map(|states| states.transpose(0, 1));
        (stacks[0].permute([1, 2, 0, 3]), last, states)
    }
}

pub fn linear_attention<'t>(
    n: &Node<'_, 't>,
    [query, key, value]: [Value<'t>; 3],
) -> Outcome<Vec<Value<'t>>> {
    let (query_heads, key_heads): (usize, usize) =
        (n.required("q_num_heads")?, n.required("kv_num_heads")?);
    let state_heads =
        n.attribute("v_num_heads")?.filter(|&own: &usize| own > 0).unwrap_or(key_heads);
    let heads = query_heads.max(state_heads);
    let divides = |own: &usize| heads.checked_rem(*own) == Some(0);
    require!([query_heads, key_heads, state_heads].iter().all(divides), "the heads do not match");
    // Each head of the output gets a copy of those that it shares.
    let spread = |x: Value<'t>, own: usize| {
        Outcome::Ok(split_heads(x.cast(F32), own)?.repeat(1, heads / own))
    };
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let [is_gated, is_delta] = n.choice("update_rule", &rules)?;
    let [batch, steps, _] = query.dims();
    let decay =
        if is_gated { n.input(4)? } else { n.t.full(F32, [batch, steps, state_heads], 0.0) };
    let strength =
        |beta: Value<'t>| spread(beta.broadcast([batch, steps, state_heads]), state_heads);
    let recurrence = Recurrence {
        query: spread(query, query_heads)?,
        key: spread(key, key_heads)?,
        value: spread(value, state_heads)?,
        decay: spread(decay, state_heads)?.exp(),
        strength: is_delta.then(|| strength(n.input(5)?)).transpose()?,
    };
    let width = recurrence.key.dim(3);
    let shape = [batch, state_heads, width, recurrence.value.dim(3)];
    let past = n.optional(3).unwrap_or_else(|| n.t.full(query.dtype(), shape, 0.0));
    require!(past.shape() == shape, "the past state must be {shape:?}");
    require!(!n.t.has_failed(), "its operands do not match");

    let copies = heads / state_heads;
    let (y, last, states) = recurrence.run(past.cast(F32).repeat(1, copies), n.wants(2));
    let scale = n.attribute("scale")?.filter(|&own: &f64| own != 0.0);
    let y = (y * scale.unwrap_or((width as f64).sqrt().recip())).transpose(1, 2).flatten(2);
    let kept =
        [last].into_iter().chain(states).map(|own| own.step_by(-3, copies).cast(past.dtype()));
    Ok([y.cast(query.dtype())].into_iter().chain(kept).collect())
}
