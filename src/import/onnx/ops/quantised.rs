//! Linear quantisation, with a scale for the tensor, for each position along an axis, or for each
//! block.

use super::{Node, Outcome, along};
use crate::DType::{self, F32, I8, I32, U8};
use crate::Value;
use crate::trace::require;

/// A scale or a zero point, laid out to broadcast to `x`.
fn spread<'t>(n: &Node<'_, 't>, numbers: Value<'t>, x: Value<'t>) -> Outcome<Value<'t>> {
    if numbers.ty().elements() == 1 {
        return Ok(numbers.reshape([]));
    }
    let axis = n.axis(x, 1)?;
    let block = n.or("block_size", 0usize)?;
    if block == 0 {
        return Ok(along(numbers, x, axis));
    }
    let blocks = x.ty().with_length(axis as usize, x.dim(axis).div_ceil(block)).shape;
    require!(
        numbers.shape() == *blocks,
        "blocks of {block} need scales and zero points of shape {blocks:?}"
    );
    Ok(numbers.repeat(axis, block).slice(axis, ..x.dim(axis)))
}

pub fn quantise<'t>(n: &Node<'_, 't>, x: Value<'t>, scale: Value<'t>) -> Outcome<Value<'t>> {
    let dtype = n.dtype("output_dtype")?.unwrap_or(U8);
    let precision =
        n.dtype("precision")?.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { F32 });
    let steps = (x.cast(precision) / spread(n, scale, x)?.cast(precision)).round().cast(F32);
    let zero = n.optional(2).map(|zero| spread(n, zero, x)).transpose()?;
    to_bytes(steps, zero, dtype)
}

/// Whole f32 `steps` from a zero point, as bytes of its dtype or else of `dtype`. They saturate.
fn to_bytes<'t>(steps: Value<'t>, zero: Option<Value<'t>>, dtype: DType) -> Outcome<Value<'t>> {
    let dtype = zero.map_or(dtype, Value::dtype);
    require!(matches!(dtype, I8 | U8), "quantising to {dtype} is not supported");
    Ok(zero.map_or(steps, |zero| steps + zero.cast(F32)).cast(dtype))
}

pub fn dequantise<'t>(n: &Node<'_, 't>, x: Value<'t>, scale: Value<'t>) -> Outcome<Value<'t>> {
    require!(matches!(x.dtype(), I8 | U8 | I32), "dequantising {} is not supported", x.dtype());
    let zero = n.optional(2).map(|zero| spread(n, zero, x)).transpose()?;
    require!(
        zero.is_none_or(|own| own.dtype() == x.dtype()),
        "the zero point must be {}",
        x.dtype()
    );
    let steps = zero.map_or(x, |zero| x.cast(I32) - zero.cast(I32)).cast(F32);
    Ok((steps * spread(n, scale, x)?.cast(F32))
        .cast(n.dtype("output_dtype")?.unwrap_or(scale.dtype())))
}

/// How the bytes of a tensor stand for numbers: `(byte - zero) * step`.
#[derive(Clone, Copy)]
pub struct Scale<'t> {
    /// In f32.
    pub step: Value<'t>,
    pub zero: Option<Value<'t>>,
}

impl<'t> Scale<'t> {
    /// The one in the input at `position` and the next.
    pub fn at(n: &Node<'_, 't>, position: usize) -> Outcome<Scale<'t>> {
        // A list of one number must not add an axis to a result.
        let plain = |x: Value<'t>| if x.ty().elements() == 1 { x.reshape([]) } else { x };
        let step = plain(n.input(position)?).cast(F32);
        Ok(Scale { step, zero: n.optional(position + 1).map(plain) })
    }

    /// The one whose unsigned bytes just cover zero and every element of `x`.
    pub fn covering(x: Value<'t>) -> Outcome<Scale<'t>> {
        require!(x.dtype() == F32, "quantising {} is not supported", x.dtype());
        let (low, high) = (x.min(..).minimum(0.0), x.max(..).maximum(0.0));
        let step = low.equal(high).select(1.0, (high - low) / f64::from(u8::MAX));
        Ok(Scale { step, zero: Some((-low / step).round().cast(U8)) })
    }

    pub fn dequantise(self, x: Value<'t>) -> Outcome<Value<'t>> {
        Ok(centred(x, self.zero)?.cast(F32) * self.step)
    }

    /// The nearest bytes, in the zero point's dtype or else in `dtype`.
    pub fn quantise(self, x: Value<'t>, dtype: DType) -> Outcome<Value<'t>> {
        self.round(x / self.step, dtype)
    }

    /// The same for numbers that are already counted in `steps`.
    pub fn round(self, steps: Value<'t>, dtype: DType) -> Outcome<Value<'t>> {
        to_bytes(steps.round(), self.zero, dtype)
    }
}

pub fn check_bytes(x: Value<'_>) -> Outcome<()> {
    require!(x.dtype().is_byte(), "{} is not a quantised type", x.dtype());
    Ok(())
}

/// Bytes less their zero point, in i32.
pub fn centred<'t>(x: Value<'t>, zero: Option<Value<'t>>) -> Outcome<Value<'t>> {
    check_bytes(x)?;
    Ok(zero.map_or(x.cast(I32), |zero| x.cast(I32) - zero.cast(I32).broadcast(x.shape())))
}

pub fn quantise_dynamically(x: Value<'_>) -> Outcome<Vec<Value<'_>>> {
    let scale = Scale::covering(x)?;
    Ok([scale.quantise(x, U8)?, scale.step].into_iter().chain(scale.zero).collect())
}
