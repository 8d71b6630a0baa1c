//! Normalisations. Half types compute in f32.

use super::super::node::axes;
use super::{Node, Outcome, along, axes_from};
use crate::DType::{F32, F64};
use crate::trace::require;
use crate::{Keep, Pool, Value};

fn epsilon(n: &Node<'_, '_>) -> Outcome<f64> {
    n.or("epsilon", 1e-5f32.into())
}

/// `x` in the dtype that its statistics are to be computed in. Half types widen within the ops.
fn stashed<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    Ok(if n.dtype("stash_type")? == Some(F64) { x.cast(F64) } else { x })
}

pub fn batch<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    channels: [Value<'t>; 4],
) -> Outcome<Vec<Value<'t>>> {
    require!(n.or("spatial", true)?, "statistics for each position are not supported");
    require!(n.opset >= 14 || !n.wants(1), "training mode is not supported before opset 14");
    let wide = x.widened()?;
    let [scale, bias, mut mean, mut variance] = channels.map(|vector| vector.cast(wide.dtype()));
    let mut running = Vec::new();
    if n.or("training_mode", false)? {
        let others: Vec<isize> = axes_from(x, 0).into_iter().filter(|&axis| axis != 1).collect();
        let momentum = n.or("momentum", 0.9)?;
        let moved = |old: Value<'t>, new: Value<'t>| {
            old * momentum + new.cast(old.dtype()) * (1.0 - momentum)
        };
        (mean, variance) = (wide.mean(&others[..]), wide.variance(others));
        running = vec![moved(channels[2], mean), moved(channels[3], variance)];
    }
    let factor = scale / (variance + epsilon(n)?).sqrt();
    let y = (wide - along(mean, x, 1)) * along(factor, x, 1) + along(bias, x, 1);
    Ok([vec![y.cast(x.dtype())], running].concat())
}

pub fn group<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    groups: usize,
    scale: Value<'t>,
    bias: Value<'t>,
) -> Outcome<Value<'t>> {
    let batch = x.dim(0);
    let channels = x.dim(1);
    require!(
        channels.checked_rem(groups) == Some(0),
        "{channels} channels do not fall into {groups} groups"
    );
    let rows = x.reshape([batch, groups, x.shape().iter().skip(1).product::<usize>() / groups]);
    // Before opset 21, a group's channels share one scale and bias.
    let spread = |vector: Value<'t>| {
        along(if n.opset < 21 { vector.repeat(0, channels / groups) } else { vector }, x, 1)
    };
    Ok(stashed(n, rows)?.layer_norm(epsilon(n)?).cast(x.dtype()).reshape(x.shape()) * spread(scale)
        + spread(bias))
}

#[derive(Clone, Copy)]
pub enum Norm {
    Layer,
    Rms,
}

/// A norm over all the axes from `axis` on.
pub fn trailing<'t>(
    n: &Node<'_, 't>,
    norm: Norm,
    x: Value<'t>,
    scale: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let axis = n.axis(x, -1)?;
    let epsilon = epsilon(n)?;
    let x = stashed(n, x)?;
    let scaled =
        |rows: Value<'t>| rows.reshape(x.shape()).cast(scale.dtype()) * scale.broadcast(x.shape());
    if let Norm::Rms = norm {
        return Ok(vec![scaled(x.flatten(axis).rms_norm(epsilon))]);
    }
    let y = scaled(x.flatten(axis).layer_norm(epsilon));
    let wide = x.widened()?;
    let axes = axes_from(x, axis);
    let stash = n.dtype("stash_type")?.unwrap_or(F32);
    let mean = wide.mean(Keep(&axes[..]));
    let variance = wide.variance(Keep(axes));
    let y = n.optional(2).map_or(y, |bias| y + bias.broadcast(x.shape()));
    Ok(vec![y, mean.cast(stash), (1.0 / (variance + epsilon).sqrt()).cast(stash)])
}

/// The root of a sum of squares. As with `abs`, its slope at zero is zero, so a row of padding gets
/// no NaN gradient.
pub fn length(squares: Value<'_>) -> Value<'_> {
    let is_zero = squares.equal(0);
    is_zero.select(0, is_zero.select(1, squares).sqrt())
}

/// A vector of zeros stays zeros.
pub fn lp<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let wide = x.widened()?;
    let axis = Keep(n.axis(x, -1)?);
    let nonzero = |total: Value<'t>| total.equal(0).select(1, total);
    let norm = match n.or("p", 2i64)? {
        1 => nonzero(wide.abs().sum(axis)),
        2 => nonzero((wide * wide).sum(axis)).sqrt(),
        p => return Err(format!("p is {p}, not 1 or 2")),
    };
    Ok((wide / norm).cast(x.dtype()))
}

pub fn mean_variance<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let named = axes(&n.or("axes", vec![0, 2, 3])?, x.rank())?;
    let named = Vec::from_iter(named.into_iter().map(|axis| axis as isize));
    let over = if named.is_empty() { axes_from(x, 0) } else { named };
    let wide = x.widened()?;
    let deviation = length(wide.variance(Keep(&over[..]))) + n.or("epsilon", 1e-9)?;
    Ok(((wide - wide.mean(Keep(over))) / deviation).cast(x.dtype()))
}

/// Each element over a power of the mean square of the channels around it.
pub fn local_response<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let size: usize = n.required("size")?;
    let around =
        Pool::new([size]).stride([1]).uneven_padding([size.saturating_sub(1) / 2], [size / 2]);
    let wide = x.widened()?;
    let means =
        (wide * wide).transpose(1, -1).average_pool(around.count_padding()).transpose(1, -1);
    let base = means * n.or("alpha", 1e-4)? + n.or("bias", 1.0)?;
    Ok((wide / base.pow(n.or("beta", 0.75)?)).cast(x.dtype()))
}
