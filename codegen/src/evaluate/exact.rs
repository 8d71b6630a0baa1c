//! Float ops in an exact shader, each a call of the library's function for it.

use crate::shader::{BOOL, Val};
use gradloom_ir::{Binary, Compare, Unary};

pub(super) fn unary(op: Unary, x: Val<'_>) -> Val<'_> {
    let name = match op {
        Unary::Neg => "exact_neg",
        Unary::Abs => "exact_abs",
        Unary::Sign => "exact_sign",
        Unary::Relu => "exact_relu",
        Unary::Floor => "exact_floor",
        Unary::Ceil => "exact_ceil",
        Unary::Round => "exact_round",
        Unary::Sqrt => "exact_sqrt",
        Unary::Exp => "exact_exp",
        Unary::Expm1 => "exact_expm1",
        Unary::Log => "exact_log",
        Unary::Log1p => "exact_log1p",
        Unary::Sin => "exact_sin",
        Unary::Cos => "exact_cos",
        Unary::Tan => "exact_tan",
        Unary::Asin => "exact_asin",
        Unary::Acos => "exact_acos",
        Unary::Atan => "exact_atan",
        Unary::Sinh => "exact_sinh",
        Unary::Cosh => "exact_cosh",
        Unary::Tanh => "exact_tanh",
        Unary::Asinh => "exact_asinh",
        Unary::Acosh => "exact_acosh",
        Unary::Atanh => "exact_atanh",
        Unary::Erf => "exact_erf",
        Unary::Sigmoid => "exact_sigmoid",
        Unary::Not => unreachable!("the typing rules refuse {op:?} of floats"),
    };
    x.library(name, &[])
}

pub(super) fn binary<'s>(op: Binary, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    let name = match op {
        Binary::Add => "exact_add",
        Binary::Sub => "exact_sub",
        Binary::Mul => "exact_mul",
        Binary::Div => "exact_div",
        Binary::Rem => "exact_rem",
        Binary::Pow => "exact_pow",
        Binary::Max => "exact_max",
        Binary::Min => "exact_min",
        _ => unreachable!("the typing rules refuse {op:?} of floats"),
    };
    a.library(name, &[b])
}

pub(super) fn compare<'s>(op: Compare, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    let test = |name| a.shader.library(name, BOOL, &[a, b]);
    match op {
        Compare::Eq => test("exact_equal"),
        Compare::Ne => !test("exact_equal"),
        Compare::Lt => test("exact_less"),
        Compare::Le => test("exact_less_or_equal"),
    }
}
