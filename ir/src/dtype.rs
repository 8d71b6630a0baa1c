//! Element types.

use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 half precision.
    F16,
    /// bfloat16: f32's range with 8 bits of precision.
    BF16,
    /// IEEE 754 double precision. WGSL has none, so it runs on the host.
    F64,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
    /// Unsigned 32-bit integer.
    U32,
    /// Signed 8-bit integer.
    I8,
    /// Unsigned 8-bit integer.
    U8,
    /// One byte that holds 0 or 1.
    Bool,
}

impl DType {
    /// Every dtype.
    #[doc(hidden)]
    pub const ALL: &[DType] = {
        use DType::*;
        &[F32, F16, BF16, F64, I32, I64, U32, I8, U8, Bool]
    };

    /// Bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            DType::F64 | DType::I64 => 8,
            DType::F32 | DType::I32 | DType::U32 => 4,
            DType::F16 | DType::BF16 => 2,
            DType::I8 | DType::U8 | DType::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, DType::F32 | DType::F16 | DType::BF16 | DType::F64)
    }

    /// Whether this is an integer type. `Bool` is not.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != DType::Bool
    }

    /// Whether this is an integer of eight bits.
    #[doc(hidden)]
    pub fn is_byte(self) -> bool {
        matches!(self, DType::I8 | DType::U8)
    }

    /// The type in which sums of this type accumulate: f32 for the half types, otherwise itself.
    #[doc(hidden)]
    pub fn accumulator(self) -> DType {
        match self {
            DType::F16 | DType::BF16 => DType::F32,
            other => other,
        }
    }

    /// The gap between one and the next float.
    #[doc(hidden)]
    pub fn epsilon(self) -> f64 {
        self.float_limits()[0]
    }

    /// The least positive float that is not subnormal.
    #[doc(hidden)]
    pub fn least_normal(self) -> f64 {
        self.float_limits()[1]
    }

    /// The greatest finite float.
    pub(crate) fn greatest_finite(self) -> f64 {
        self.float_limits()[2]
    }

    fn float_limits(self) -> [f64; 3] {
        match self {
            DType::F16 => [f16::EPSILON, f16::MIN_POSITIVE, f16::MAX].map(f64::from),
            DType::BF16 => [bf16::EPSILON, bf16::MIN_POSITIVE, bf16::MAX].map(f64::from),
            DType::F32 => [f32::EPSILON, f32::MIN_POSITIVE, f32::MAX].map(f64::from),
            _ => [f64::EPSILON, f64::MIN_POSITIVE, f64::MAX],
        }
    }

    /// The least and greatest value of a type that is not a float.
    pub(crate) fn range(self) -> (i64, i64) {
        match self {
            DType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DType::U32 => (0, u32::MAX.into()),
            DType::I8 => (i8::MIN.into(), i8::MAX.into()),
            DType::U8 => (0, u8::MAX.into()),
            DType::Bool => (0, 1),
            _ => (i64::MIN, i64::MAX),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
