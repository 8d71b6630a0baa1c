//! Single numbers, and the rounding of a number to a dtype.

use crate::DType;
use half::{bf16, f16};
use std::fmt;

/// One value of a dtype. Scalars compare by their bits, so that they can be part of an op's
/// identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scalar {
    dtype: DType,
    /// The value widened to f64 or i64.
    bits: u64,
}

impl Scalar {
    /// `value` cast to `dtype`. A float rounds once, to nearest even. An integer truncates and
    /// saturates, and NaN gives zero. A bool is whether the value differs from zero.
    #[inline]
    pub fn float(dtype: DType, value: f64) -> Scalar {
        let rounded = match dtype {
            DType::Bool => return Scalar::integer(dtype, (value != 0.0).into()),
            _ if dtype.is_integer() => {
                let (least, greatest) = dtype.range();
                return Scalar::integer(dtype, (value as i64).clamp(least, greatest));
            }
            _ if value.is_nan() => f64::from_bits(0x7ff8 << 48),
            DType::F32 => f64::from(value as f32),
            DType::F16 => f16::from_f32(round_to_odd(value)).to_f64(),
            DType::BF16 => bf16::from_f32(round_to_odd(value)).to_f64(),
            _ => value,
        };
        Scalar { dtype, bits: rounded.to_bits() }
    }

    /// `value` cast to `dtype`. An integer wraps.
    pub fn integer(dtype: DType, value: i64) -> Scalar {
        let wrapped: i64 = match dtype {
            DType::F32 => return Scalar::float(dtype, f64::from(value as f32)),
            DType::F16 | DType::BF16 | DType::F64 => return Scalar::float(dtype, value as f64),
            DType::I64 => value,
            DType::I32 => (value as i32).into(),
            DType::U32 => (value as u32).into(),
            DType::I8 => (value as i8).into(),
            DType::U8 => (value as u8).into(),
            DType::Bool => (value != 0).into(),
        };
        Scalar { dtype, bits: wrapped as u64 }
    }

    /// An f64, for an op's real-valued attribute.
    pub fn real(value: f64) -> Scalar {
        Scalar::float(DType::F64, value)
    }

    /// The value's dtype.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The value as an f64.
    pub fn to_f64(self) -> f64 {
        if self.dtype.is_float() { f64::from_bits(self.bits) } else { self.bits as i64 as f64 }
    }

    /// The value as an i64. A float truncates and saturates.
    pub fn to_i64(self) -> i64 {
        if self.dtype.is_float() { self.to_f64() as i64 } else { self.bits as i64 }
    }

    /// The value cast to `dtype`, by the rules of [`Scalar::float`] and [`Scalar::integer`].
    pub fn cast(self, dtype: DType) -> Scalar {
        if self.dtype.is_float() {
            Scalar::float(dtype, self.to_f64())
        } else {
            Scalar::integer(dtype, self.to_i64())
        }
    }
}

/// Narrows to f32 so that a second rounding, to a half type, gives the correctly rounded result.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(towards_zero | 1)
}

impl fmt::Display for Scalar {
    /// The shortest digits that read back as the same value.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            DType::F64 => write!(f, "{:?}", self.to_f64()),
            DType::Bool => write!(f, "{}", self.bits != 0),
            dtype if dtype.is_float() => write!(f, "{:?}", self.to_f64() as f32),
            _ => write!(f, "{}", self.to_i64()),
        }
    }
}
