//! The ranges of elementwise ops.

use super::enclosure::Enclosure;
use super::finite;
use super::range::{Range, Rounding};
use crate::interpreter::Number;
use crate::{Binary, Compare, DType, Elementwise, Error, Op, Scalar, Unary};

/// `is_self_comparison` marks a test for NaN, which does not depend on where in its range the
/// operand lies.
pub(super) fn map(
    op: Elementwise,
    args: &[Enclosure],
    is_self_comparison: bool,
    rounding: Rounding,
) -> Result<Enclosure, Error> {
    let dtype = rounding.dtype;
    let wide = if matches!(op, Elementwise::Cast(_)) && dtype.is_float() {
        Elementwise::Cast(DType::F64)
    } else {
        op
    };
    let reference = Enclosure::reference(&Op::Map(wide), args)?;
    let ranges = Vec::from_iter(args.iter().map(Enclosure::view));
    Ok(Enclosure::new(dtype, &reference, |at, value| {
        let arg = |position: usize| ranges[position].get(at);
        let point = Range::point(value);
        let x = arg(0);
        match op {
            Elementwise::Select if x.is_point() => arg(if x.value == 0.0 { 2 } else { 1 }),
            Elementwise::Select if dtype.is_float() => {
                Range::hull(value, [arg(1), arg(2)].into_iter().flat_map(Range::samples))
            }
            _ if (0..args.len()).any(|position| arg(position).is_unbounded()) => point.unbounded(),
            Elementwise::Compare(op) => {
                point.unbounded_if(!is_self_comparison && !is_decided(op, x, arg(1)))
            }
            Elementwise::Cast(_) if dtype.is_float() => rounded(x, 0.0, rounding),
            Elementwise::Cast(_) if args[0].dtype.is_float() => {
                point.unbounded_if(x.samples().any(|x| Scalar::float(dtype, x).to_f64() != value))
            }
            Elementwise::Unary(op) if dtype.is_float() => unary(op, x, value, rounding),
            Elementwise::Binary(op) if dtype.is_float() => binary(op, x, arg(1), value, rounding),
            _ => point,
        }
    }))
}

/// Whether a comparison gives one answer throughout both ranges.
fn is_decided(op: Compare, a: Range, b: Range) -> bool {
    let overlap = a.low <= b.high && b.low <= a.high;
    match op {
        Compare::Eq | Compare::Ne => !overlap || (a.is_point() && b.is_point()),
        Compare::Lt | Compare::Le => a.low.compare(op, b.high) == a.high.compare(op, b.low),
    }
}

/// The range of a correctly rounded op, which is exact where its dtype holds the result.
fn rounded(range: Range, size: f64, rounding: Rounding) -> Range {
    let fits =
        range.is_point() && Scalar::float(rounding.dtype, range.value).to_f64() == range.value;
    if fits { range } else { rounding.round(range, size) }
}

/// The natural scale of a result that is the exponential of a computed number.
pub(super) fn exponential_scale(y: f64) -> f64 {
    y * (1.0 + finite(y.ln()).abs())
}

fn unary(op: Unary, x: Range, value: f64, rounding: Rounding) -> Range {
    let mut range = Range::hull(value, x.samples().map(|x| x.unary(op)));
    match op {
        // Between the samples there may be a peak or a pole.
        Unary::Sin | Unary::Cos if !x.is_point() => range = Range::around(value, x.radius()),
        Unary::Tan => {
            range = range.unbounded_if(x.radius() > 1.0 || x.low.unary(op) > x.high.unary(op))
        }
        _ => {}
    }
    let x = x.magnitude();
    let y = range.magnitude();
    let scale = match op {
        Unary::Neg | Unary::Abs | Unary::Sign | Unary::Relu | Unary::Not => return range,
        Unary::Floor | Unary::Ceil | Unary::Round => return range,
        Unary::Exp | Unary::Sinh | Unary::Cosh => y * (1.0 + x),
        Unary::Expm1 => y * (1.0 + if value > 0.0 { x } else { 0.0 }),
        Unary::Sigmoid => exponential_scale(y),
        Unary::Log | Unary::Acos => y + 1.0,
        Unary::Sin | Unary::Cos => y + x.min(1.0),
        Unary::Tan => y + x.min(1.0) * (1.0 + y * y),
        Unary::Sqrt | Unary::Log1p | Unary::Asin | Unary::Atan | Unary::Tanh | Unary::Erf => y,
        Unary::Asinh | Unary::Acosh | Unary::Atanh => y,
    };
    rounding.widen(range, scale)
}

fn binary(op: Binary, a: Range, b: Range, value: f64, rounding: Rounding) -> Range {
    let pairs = || a.samples().flat_map(|a| b.samples().map(move |b| (a, b)));
    let range = Range::hull(value, pairs().map(|(a, b)| a.binary(op, b, DType::F64)));
    let y = range.magnitude();
    match op {
        Binary::Add | Binary::Sub => rounded(range, a.magnitude() + b.magnitude(), rounding),
        Binary::Mul => rounded(range, 0.0, rounding),
        Binary::Div => rounding.widen(range.unbounded_if(b.straddles_zero()), y),
        Binary::Rem => {
            let quotient = (a.value / b.value).trunc();
            let may_wrap = !(a.is_point() && b.is_point())
                && pairs().any(|(a, b)| (a / b).trunc() != quotient);
            rounding.widen(range.unbounded_if(may_wrap), y)
        }
        Binary::Pow => {
            let may_jump = (a.low < 0.0 && !b.is_point()) || (a.straddles_zero() && b.low < 0.0);
            rounding.widen(range.unbounded_if(may_jump), exponential_scale(y) + y * b.magnitude())
        }
        Binary::Max
        | Binary::Min
        | Binary::And
        | Binary::Or
        | Binary::Xor
        | Binary::Shl
        | Binary::Shr => range,
    }
}
