//! How each dtype is held in a register, and conversions between them.
//!
//! Half floats are f32s that have been rounded, bytes are words that have been wrapped, and an i64
//! is two words. In an exact shader, a float is the word with its f32's bits.

use crate::shader::{F32, I32, Kind, LONG, Shader, U32, Val};
use gradloom_ir::{Array, DType, Graph, Op, Scalar};

/// The one NaN that the interpreter's arithmetic gives. Rust's conversions promise no particular one.
const CANONICAL_NAN: u32 = 0x7fc0_0000;

/// The dtype of whole words that holds `dtype`, and that its sums are kept in.
pub fn register_dtype(dtype: DType) -> DType {
    match dtype {
        DType::I8 => DType::I32,
        DType::U8 | DType::Bool => DType::U32,
        _ => dtype.accumulator(),
    }
}

/// The region with u32s in place of its floats, if it only moves them.
///
/// Drivers may flush a subnormal or change a NaN in any float register, and leave words alone.
pub fn move_floats_as_words(mut region: Graph) -> Graph {
    if !region.only_moves_floats() {
        return region;
    }
    for node in region
        .nodes
        .iter_mut()
        .filter(|node| node.ty.dtype.is_float() && node.ty.dtype != DType::F64)
    {
        node.ty.dtype = DType::U32;
        match &mut node.op {
            Op::Input(_, ty) => ty.dtype = DType::U32,
            Op::Fill(value, _) | Op::Pad(_, value) => {
                let bits = Array::fill(*value, &[])
                    .view::<u8>()
                    .iter()
                    .rfold(0, |high, &low| high << 8 | i64::from(low));
                *value = Scalar::integer(DType::U32, bits);
            }
            _ => {}
        }
    }
    region
}

/// The kind of the words that hold `dtype`.
pub(super) fn word_kind(shader: &Shader, dtype: DType) -> Kind {
    match register_dtype(dtype) {
        DType::F32 => shader.float_kind(),
        DType::I32 => Kind::I32,
        _ => Kind::U32,
    }
}

pub fn constant(shader: &Shader, value: Scalar) -> Val<'_> {
    let whole = value.to_i64();
    match value.dtype() {
        DType::Bool => shader.truth(whole != 0),
        DType::I64 => {
            shader.construct(LONG, &[shader.word(whole as u32), shader.word((whole >> 32) as u32)])
        }
        dtype if dtype.is_float() => {
            let single = value.to_f64() as f32;
            let bits = if single.is_nan() { CANONICAL_NAN } else { single.to_bits() };
            shader.literal(shader.float_kind(), bits)
        }
        dtype => shader.literal(word_kind(shader, dtype), whole as u32),
    }
}

/// A result in the accumulator, rounded or wrapped to `dtype`.
pub(super) fn narrow(x: Val<'_>, dtype: DType) -> Val<'_> {
    match dtype {
        DType::F16 if x.shader.is_exact => x.library("exact_round_to_f16", &[]),
        DType::BF16 if x.shader.is_exact => x.library("exact_round_to_bf16", &[]),
        DType::F16 => x.library("round_to_f16", &[]),
        DType::BF16 => x.library("round_to_bf16", &[]),
        DType::I8 => (x << x.shader.word(24)) >> x.shader.word(24),
        DType::U8 => x & x.like(0xff),
        _ => x,
    }
}

pub fn cast(x: Val<'_>, from: DType, to: DType) -> Val<'_> {
    use DType::{Bool, I64};
    let shader = x.shader;
    let number = |value| constant(shader, Scalar::integer(to, value));
    match (from, to) {
        _ if from == to => x,
        (Bool, _) => x.select(number(1), number(0)),
        _ if from.is_float() && to.is_float() => narrow(x, to),
        _ if from.is_float() => from_float(x, to),
        _ if to.is_float() && shader.is_exact => to_exact_float(x, from, to),
        _ if to.is_float() => to_float(x, from, to),
        (I64, Bool) => !(x.lane(0) | x.lane(1)).is(0),
        (_, Bool) => !x.is(0),
        (I64, _) => narrow(x.lane(0).convert(word_kind(shader, to)), to),
        (_, I64) if x.ty() == I32 => shader.library("long_from_signed", LONG, &[x]),
        (_, I64) => shader.construct(LONG, &[x, shader.word(0)]),
        _ => narrow(x.convert(word_kind(shader, to)), to),
    }
}

/// A float as an integer or a bool.
fn from_float(x: Val<'_>, to: DType) -> Val<'_> {
    let shader = x.shader;
    let call = |[native, exact]: [&'static str; 2], ty| {
        shader.library(if shader.is_exact { exact } else { native }, ty, &[x])
    };
    let signed = || call(["float_to_signed", "exact_to_signed"], I32);
    match to {
        DType::Bool => !call(["magnitude", "size_of"], U32).is(0),
        DType::I64 => call(["float_to_long", "exact_to_long"], LONG),
        DType::U32 => call(["float_to_unsigned", "exact_to_unsigned"], U32),
        DType::I8 | DType::U8 => {
            let range = if to == DType::I8 { [-128, 127] } else { [0, 255] };
            let ends = range.map(|end| constant(shader, Scalar::integer(DType::I32, end)));
            signed().builtin("clamp", &ends).convert(word_kind(shader, to))
        }
        _ => signed(),
    }
}

/// An integer as a float. Rounding to odd first keeps a second rounding right.
fn to_float(x: Val<'_>, from: DType, to: DType) -> Val<'_> {
    match (from, to) {
        (DType::I64, DType::F32) => x.shader.library("long_to_float", F32, &[x]),
        (DType::I64, _) | (_, DType::BF16) => {
            narrow(x.shader.library("long_to_odd_float", F32, &[cast(x, from, DType::I64)]), to)
        }
        _ => narrow(x.convert(Kind::F32), to),
    }
}

/// The same in an exact shader.
fn to_exact_float(x: Val<'_>, from: DType, to: DType) -> Val<'_> {
    let call = |name, whole| x.shader.library(name, U32, &[whole]);
    match (from, to) {
        (DType::I64, DType::F32) => call("exact_from_long", x),
        (DType::I64, _) | (_, DType::BF16) => {
            narrow(call("exact_from_long_to_odd", cast(x, from, DType::I64)), to)
        }
        _ if x.ty() == I32 => narrow(call("exact_from_signed", x), to),
        _ => narrow(call("exact_from_unsigned", x), to),
    }
}
