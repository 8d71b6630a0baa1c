//! Operators on each element.

use super::{Node, Outcome, real, scaled};
use crate::DType::{Bool, F32, F64, I64};
use crate::trace::require;
use crate::{Keep, Operand, Tensor, Value};
use gradloom_ir::{Compare, Composite, Elementwise, Expr, Op};

pub fn fold<'t>(
    n: &Node<'_, 't>,
    first: Value<'t>,
    op: fn(Value<'t>, Value<'t>) -> Value<'t>,
) -> Outcome<Value<'t>> {
    Ok(n.all()?.into_iter().skip(1).fold(first, op))
}

pub fn shift<'t>(n: &Node<'_, 't>, x: Value<'t>, count: Value<'t>) -> Outcome<Value<'t>> {
    match n.required("direction")? {
        "LEFT" => Ok(x << count),
        "RIGHT" => Ok(x >> count),
        other => Err(format!("the direction {other:?} is not LEFT or RIGHT")),
    }
}

/// The remainder that has the divisor's sign.
pub fn floored_remainder<'t>(a: Value<'t>, b: Value<'t>) -> Value<'t> {
    let remainder = a % b;
    (remainder.not_equal(0) & (remainder.less(0) ^ b.less(0))).select(remainder + b, remainder)
}

/// The operands may differ in dtype. The result has the base's.
pub fn power<'t>(base: Value<'t>, exponent: Value<'t>) -> Value<'t> {
    let common = match (base.dtype(), exponent.dtype()) {
        (a, b) if a == b => a,
        (a, b) if a.is_integer() && b.is_integer() => I64,
        (a, b) if a.is_integer() || a == F64 || b == F64 => F64,
        _ => F32,
    };
    base.cast(common).pow(exponent.cast(common)).cast(base.dtype())
}

/// `Where`. PyTorch exports attention with one that zeroes the softmax of a wholly hidden row,
/// which is NaN.
///
/// The chain rule would multiply that NaN by a zero. So the zeroed softmax gets a softmax's
/// derivative in terms of its own value, as it has in PyTorch, which is the same for the other rows
/// and zero for these.
pub fn select<'t>(
    n: &Node<'_, 't>,
    condition: Value<'t>,
    if_true: Value<'t>,
    if_false: Value<'t>,
) -> Value<'t> {
    let chosen = condition.select(if_true, if_false);
    let Op::Composite(Composite::Softmax(axis)) = if_false.expr().op() else { return chosen };
    let is_zero =
        n.folded(if_true).is_some_and(|known| known.scalars().all(|value| value.to_f64() == 0.0));
    if !is_zero
        || chosen.ty() != if_false.ty()
        || !picks_whole_rows(condition.expr(), if_false.expr(), axis)
    {
        return chosen;
    }
    let scores = n.t.value(if_false.expr().args()[0]);
    chosen.stop_gradient().with_jvp([scores], |weights, _, [tangent]| {
        let wide = weights.dtype().accumulator();
        let weighted = weights.cast(wide) * tangent.cast(wide);
        (weighted - weights.cast(wide) * weighted.sum(Keep(axis as isize))).cast(weights.dtype())
    })
}

/// Whether `condition` is the same all along `axis` of `softmax`: it is broadcast there, or it
/// tests for NaN.
fn picks_whole_rows(condition: Expr<'_>, softmax: Expr<'_>, axis: usize) -> bool {
    let tests_for_nan = condition.op() == Op::Map(Elementwise::Compare(Compare::Ne))
        && condition.args().iter().all(|operand| operand.id == softmax.id);
    let from_the_last = softmax.rank() - 1 - axis;
    tests_for_nan
        || condition.shape().iter().rev().nth(from_the_last).is_none_or(|&length| length == 1)
}

pub fn clip<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    // An attribute is an f32, which may lie beyond a half type's range.
    let attribute = |limit: f64| n.t.full(F32, [], limit).cast(x.dtype());
    // Where the limits are attributes, they have defaults.
    let limit = |position, name, default: f32| {
        let given = n.attribute(name)?.or((n.opset < 11).then_some(default.into()));
        Outcome::Ok(n.optional(position).or(given.map(attribute)))
    };
    let raised = limit(1, "min", f32::MIN)?.map_or(x, |low| x.maximum(low));
    Ok(limit(2, "max", f32::MAX)?.map_or(raised, |high| raised.minimum(high)))
}

pub fn is_infinite<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let positive = x.equal(f64::INFINITY) & n.or("detect_positive", true)?;
    Ok(positive | (x.equal(f64::NEG_INFINITY) & n.or("detect_negative", true)?))
}

pub fn dropout<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let is_training = n.optional(2).is_some() && n.scalar(2)?.to_i64() != 0;
    let drops = is_training && (n.optional(1).is_none() || n.scalar(1)?.to_f64() != 0.0);
    require!(!drops, "training mode is not supported; export the model in evaluation mode");
    Ok(vec![x, n.t.full(if n.opset < 10 { x.dtype() } else { Bool }, x.shape(), true)])
}

pub fn leaky_relu<'t>(x: Value<'t>, slope: impl Operand<'t>) -> Value<'t> {
    x.greater(0).select(x, x * slope)
}

pub fn elu(x: Value<'_>, alpha: f64) -> Value<'_> {
    // The branch that is not taken must not overflow, or the gradient would be NaN.
    let is_positive = x.greater(0);
    is_positive.select(x, scaled(is_positive.select(0, x).expm1(), alpha))
}

pub fn celu(x: Value<'_>, alpha: f64) -> Value<'_> {
    let is_positive = x.greater(0);
    is_positive.select(x, (is_positive.select(0, x) / alpha).expm1() * alpha)
}

pub fn hard_sigmoid(x: Value<'_>, alpha: f64, beta: f64) -> Value<'_> {
    (x * alpha + beta).clamp(0, 1)
}

pub fn softsign(x: Value<'_>) -> Value<'_> {
    x / (x.abs() + 1)
}

pub fn shrink(x: Value<'_>, threshold: f64, bias: f64) -> Value<'_> {
    let wide = real(x);
    wide.less(-threshold)
        .select(wide + bias, wide.greater(threshold).select(wide - bias, 0))
        .cast(x.dtype())
}

pub fn gelu<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let is_tanh = n.choice("approximate", &[("none", false), ("tanh", true)])?;
    Ok(if is_tanh { x.gelu_tanh() } else { x.gelu() })
}

/// A cast between integers keeps their bits. Any other is the host's work, since a GPU may change a
/// NaN or a subnormal that it only copies.
pub fn bit_cast<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let to = n.dtype("to")?.ok_or("the attribute to is missing")?;
    require!(to.size() == x.dtype().size(), "{to} has another size");
    if to == x.dtype() || (to.is_integer() && x.dtype().is_integer()) {
        return Ok(x.cast(to));
    }
    let found = n.search(&[0], move |x| {
        let same = Tensor::from_bytes(to, &x[0].ty().shape, x[0].view());
        Ok(vec![same.and_then(|same| same.array()).map_err(|error| error.to_string())?])
    });
    Ok(found?[0])
}
