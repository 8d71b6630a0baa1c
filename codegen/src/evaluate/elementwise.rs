//! Elementwise ops on registers.

use super::casts::{cast, narrow};
use super::exact;
use crate::shader::{BOOL, I32, Val};
use gradloom_ir::{Binary, Compare, DType, Elementwise, Unary};

/// `op` on operands, of which the first is a `dtype`.
pub(super) fn apply<'s>(op: Elementwise, dtype: DType, args: &[Val<'s>]) -> Val<'s> {
    let is_exact_float = dtype.is_float() && args[0].shader.is_exact;
    match op {
        Elementwise::Cast(DType::F32) if is_exact_float => args[0].library("exact_canonical", &[]),
        Elementwise::Unary(op) => unary(op, dtype, args[0]),
        Elementwise::Binary(op) => binary(op, dtype, args[0], args[1]),
        Elementwise::Compare(op) => compare(op, dtype, args[0], args[1]),
        Elementwise::Select => args[0].select(args[1], args[2]),
        Elementwise::Cast(to) => cast(args[0], dtype, to),
        Elementwise::Threefry => args[0].library("threefry", &args[1..]),
    }
}

pub fn unary(op: Unary, dtype: DType, x: Val<'_>) -> Val<'_> {
    let result = match dtype.is_float() {
        true if x.shader.is_exact => exact::unary(op, x),
        true => float_unary(op, x),
        false => integer_unary(op, dtype, x),
    };
    narrow(result, dtype)
}

fn float_unary(op: Unary, x: Val<'_>) -> Val<'_> {
    let name = match op {
        Unary::Neg => return -x,
        Unary::Abs | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Exp => {
            return x.builtin(op.name(), &[]);
        }
        Unary::Sign => "signum",
        Unary::Relu => "rectify",
        Unary::Sqrt => "square_root",
        Unary::Expm1 => "exp_minus_one",
        Unary::Log => "logarithm",
        Unary::Log1p => "log_one_plus",
        Unary::Sin => "sine",
        Unary::Cos => "cosine",
        Unary::Tan => "tangent",
        Unary::Asin => "arc_sine",
        Unary::Acos => "arc_cosine",
        Unary::Atan => "arc_tangent",
        Unary::Sinh => "hyperbolic_sine",
        Unary::Cosh => "hyperbolic_cosine",
        Unary::Tanh => "hyperbolic_tangent",
        Unary::Asinh => "area_sine",
        Unary::Acosh => "area_cosine",
        Unary::Atanh => "area_tangent",
        Unary::Erf => "error_function",
        Unary::Sigmoid => "logistic",
        Unary::Not => unreachable!("the typing rules refuse {op:?} of floats"),
    };
    x.library(name, &[])
}

fn integer_unary(op: Unary, dtype: DType, x: Val<'_>) -> Val<'_> {
    match (op, dtype) {
        (Unary::Not, _) => !x,
        (Unary::Neg, DType::I64) => x.library("long_negate", &[]),
        (Unary::Abs, DType::I64) => x.library("long_abs", &[]),
        (Unary::Sign, DType::I64) => x.library("long_sign", &[]),
        (Unary::Relu, DType::I64) => x.library("long_max", &[x.shader.construct(x.ty(), &[])]),
        (Unary::Neg, _) => x.like(0) - x,
        (Unary::Abs, _) => x.builtin("abs", &[]),
        (Unary::Sign, _) if x.ty() == I32 => x.builtin("sign", &[]),
        (Unary::Sign, _) => x.builtin("min", &[x.like(1)]),
        (Unary::Relu, _) => x.max(x.like(0)),
        _ => unreachable!("the typing rules refuse {op:?} of integers"),
    }
}

pub fn binary<'s>(op: Binary, dtype: DType, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    let call = |name| a.library(name, &[b]);
    let by_sign = |signed, unsigned| call(if a.ty() == I32 { signed } else { unsigned });
    let result = match (op, dtype) {
        _ if dtype.is_float() && a.shader.is_exact => exact::binary(op, a, b),
        _ if dtype.is_float() => float_binary(op, a, b),
        (Binary::And, _) | (Binary::Min, DType::Bool) => a & b,
        (Binary::Or, _) | (Binary::Max, DType::Bool) => a | b,
        (Binary::Xor, DType::Bool) => a.compare("!=", b),
        (Binary::Xor, _) => a.infix("^", b),
        (Binary::Add, DType::I64) => call("long_add"),
        (Binary::Sub, DType::I64) => call("long_subtract"),
        (Binary::Mul, DType::I64) => call("long_multiply"),
        (Binary::Div, DType::I64) => call("long_divide"),
        (Binary::Rem, DType::I64) => call("long_remainder"),
        (Binary::Pow, DType::I64) => call("long_power"),
        (Binary::Max, DType::I64) => call("long_max"),
        (Binary::Min, DType::I64) => call("long_min"),
        (Binary::Shl, DType::I64) => call("long_shift_left"),
        (Binary::Shr, DType::I64) => call("long_shift_right"),
        (Binary::Add, _) => a + b,
        (Binary::Sub, _) => a - b,
        (Binary::Mul, _) => a * b,
        (Binary::Max | Binary::Min, _) => a.builtin(op.name(), &[b]),
        (Binary::Div, _) => by_sign("signed_divide", "unsigned_divide"),
        (Binary::Rem, _) => by_sign("signed_remainder", "unsigned_remainder"),
        (Binary::Pow, _) => by_sign("signed_power", "unsigned_power"),
        (Binary::Shl, _) => by_sign("signed_shift_left", "unsigned_shift_left"),
        (Binary::Shr, _) => by_sign("signed_shift_right", "unsigned_shift_right"),
    };
    narrow(result, dtype)
}

/// `a * b + addend` in an accumulator's `dtype`. In an exact shader, floats round once.
pub fn multiply_add<'s>(dtype: DType, a: Val<'s>, b: Val<'s>, addend: Val<'s>) -> Val<'s> {
    match dtype {
        DType::F32 if a.shader.is_exact => a.library("exact_fma", &[b, addend]),
        _ => binary(Binary::Add, dtype, binary(Binary::Mul, dtype, a, b), addend),
    }
}

fn float_binary<'s>(op: Binary, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    let literal = |x: Val<'s>| x.bits().map(f32::from_bits);
    // Drivers fold `x * 0` and `x - x`, which loses infinities and NaNs.
    let unless_zero = |x: Val<'s>| if literal(x) == Some(0.0) { x.opaque() } else { x };
    let is_power_of_two = |x: f32| x.is_normal() && x.recip().is_normal() && x.to_bits() << 9 == 0;
    match (op, literal(b)) {
        (Binary::Add, _) if a.cancels(1.0, b) => a + b.opaque(),
        (Binary::Add, _) => a + b,
        (Binary::Sub, _) if a.cancels(-1.0, b) => a - b.opaque(),
        (Binary::Sub, _) => a - b,
        (Binary::Mul, _) => unless_zero(a) * unless_zero(b),
        (Binary::Div, Some(divisor)) if is_power_of_two(divisor) => {
            a * a.shader.float(divisor.recip())
        }
        (Binary::Div, _) => unless_zero(a).library("divide", &[unless_zero(b)]),
        (Binary::Rem, _) => a.library("remainder", &[b]),
        (Binary::Pow, _) => a.library("power", &[b]),
        (Binary::Max, _) => a.library("maximum", &[b]),
        (Binary::Min, _) => a.library("minimum", &[b]),
        _ => unreachable!("the typing rules refuse {op:?} of floats"),
    }
}

pub fn compare<'s>(op: Compare, dtype: DType, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    let test = |name| a.shader.library(name, BOOL, &[a, b]);
    match (op, dtype) {
        (Compare::Ne, _) => !compare(Compare::Eq, dtype, a, b),
        _ if dtype.is_float() && a.shader.is_exact => exact::compare(op, a, b),
        (Compare::Eq, _) if dtype.is_float() => test("equal"),
        (Compare::Lt, _) if dtype.is_float() => test("less"),
        (Compare::Le, _) if dtype.is_float() => test("less_or_equal"),
        (Compare::Le, _) => !compare(Compare::Lt, dtype, b, a),
        (Compare::Eq, DType::I64) => test("long_equal"),
        (Compare::Lt, DType::I64) => test("long_less"),
        (Compare::Lt, DType::Bool) => !a & b,
        (Compare::Eq, _) => a.compare("==", b),
        (Compare::Lt, _) => a.compare("<", b),
    }
}
