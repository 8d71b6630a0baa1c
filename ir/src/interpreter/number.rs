//! Arithmetic on single elements.

use crate::{Array, Binary, Compare, DType, Scalar, Type, Unary};
use bytemuck::Pod;
use half::{bf16, f16};
use libm::Libm;
use std::borrow::Cow;

/// A type that the interpreter computes in: f32 for f32 and the half types, f64, and i64 for
/// integers and bools.
pub trait Number: Copy + PartialOrd + Default + 'static {
    /// The elements of an array, widened.
    fn read(array: &Array) -> Cow<'_, [Self]>;
    /// An array of `ty`, from values that round or wrap to its dtype.
    fn write(ty: Type, values: impl Iterator<Item = Self>) -> Array;
    /// A scalar, widened.
    fn from_scalar(scalar: Scalar) -> Self;
    /// A unary op that accepts the dtype.
    fn unary(self, op: Unary) -> Self;
    /// A binary op that accepts `dtype`.
    fn binary(self, op: Binary, other: Self, dtype: DType) -> Self;
    /// `self * factor + addend`, rounded once.
    fn fused(self, factor: Self, addend: Self) -> Self;

    /// A comparison.
    #[inline(always)]
    fn compare(self, op: Compare, other: Self) -> bool {
        match op {
            Compare::Eq => self == other,
            Compare::Ne => self != other,
            Compare::Lt => self < other,
            Compare::Le => self <= other,
        }
    }
}

fn collect<T: Pod>(ty: Type, values: impl Iterator<Item = T>) -> Array {
    Array::build(ty, |slots: &mut [T]| {
        slots.iter_mut().zip(values).for_each(|(slot, value)| *slot = value)
    })
}

macro_rules! float {
    ($float:ty, $dtype:expr, $nan:expr) => {
        impl Number for $float {
            fn read(array: &Array) -> Cow<'_, [Self]> {
                match array.ty().dtype == $dtype {
                    true => Cow::Borrowed(array.view()),
                    false => array.scalars().map(Self::from_scalar).collect(),
                }
            }

            fn write(ty: Type, values: impl Iterator<Item = Self>) -> Array {
                // Given a NaN that it can see, the compiler may keep the one that an instruction
                // makes.
                let nan = std::hint::black_box(<$float>::from_bits($nan));
                let values = values.map(|x| if x.is_nan() { nan } else { x });
                let single =
                    |x: Self| if x.is_nan() { f32::from_bits(0x7fc0_0000) } else { x as f32 };
                let dtype = ty.dtype;
                let half = |x: Self| Scalar::float(dtype, x.into()).to_f64() as Self;
                match dtype {
                    DType::F16 => collect(ty, values.map(|x| f16::from_f32(single(half(x))))),
                    DType::BF16 => collect(ty, values.map(|x| bf16::from_f32(single(half(x))))),
                    DType::F32 => collect(ty, values.map(single)),
                    _ => collect(ty, values.map(f64::from)),
                }
            }

            fn from_scalar(scalar: Scalar) -> Self {
                scalar.to_f64() as Self
            }

            #[inline(always)]
            fn unary(self, op: Unary) -> Self {
                type M = Libm<$float>;
                let x = self;
                match op {
                    Unary::Neg => -x,
                    Unary::Abs => x.abs(),
                    Unary::Sign if x == 0.0 => 0.0,
                    Unary::Sign => x.signum(),
                    Unary::Relu => x.binary(Binary::Max, 0.0, $dtype),
                    Unary::Floor => x.floor(),
                    Unary::Ceil => x.ceil(),
                    Unary::Round => x.round_ties_even(),
                    Unary::Sqrt => x.sqrt(),
                    Unary::Exp => M::exp(x),
                    Unary::Expm1 => M::expm1(x),
                    Unary::Log => M::log(x),
                    Unary::Log1p => M::log1p(x),
                    Unary::Sin => M::sin(x),
                    Unary::Cos => M::cos(x),
                    Unary::Tan => M::tan(x),
                    Unary::Asin => M::asin(x),
                    Unary::Acos => M::acos(x),
                    Unary::Atan => M::atan(x),
                    Unary::Sinh => M::sinh(x),
                    Unary::Cosh => M::cosh(x),
                    Unary::Tanh => M::tanh(x),
                    Unary::Asinh => M::asinh(x),
                    // libm does not refuse every argument below one.
                    Unary::Acosh if x < 1.0 => Self::NAN,
                    Unary::Acosh => M::acosh(x),
                    Unary::Atanh => M::atanh(x),
                    Unary::Erf => M::erf(x),
                    Unary::Sigmoid => (1.0 / (1.0 + libm::exp(-f64::from(x)))) as Self,
                    Unary::Not => unreachable!("the typing rules refuse {op:?} of floats"),
                }
            }

            #[inline(always)]
            fn binary(self, op: Binary, b: Self, _: DType) -> Self {
                let a = self;
                match op {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Div => a / b,
                    Binary::Rem => Libm::<$float>::fmod(a, b),
                    Binary::Pow => Libm::<$float>::pow(a, b),
                    Binary::Max | Binary::Min if a.is_nan() || b.is_nan() => Self::NAN,
                    // The total order puts -0 below +0, so the operands' order does not matter.
                    Binary::Max => std::cmp::max_by(a, b, Self::total_cmp),
                    Binary::Min => std::cmp::min_by(a, b, Self::total_cmp),
                    Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
                        unreachable!("the typing rules refuse {op:?} of floats")
                    }
                }
            }

            #[inline(always)]
            fn fused(self, factor: Self, addend: Self) -> Self {
                // WebAssembly emulates the instruction slowly. In f64 a product of f32s is exact, so
                // there is only one rounding anyway.
                let is_single = |x: Self| x as f32 as Self == x;
                let is_emulated = cfg!(target_family = "wasm") && $dtype == DType::F64;
                if is_emulated && is_single(self) && is_single(factor) {
                    return self * factor + addend;
                }
                self.mul_add(factor, addend)
            }
        }
    };
}

float!(f32, DType::F32, 0x7fc0_0000);
float!(f64, DType::F64, 0x7ff8 << 48);

impl Number for i64 {
    fn read(array: &Array) -> Cow<'_, [i64]> {
        match array.ty().dtype {
            DType::I64 => Cow::Borrowed(array.view()),
            _ => array.scalars().map(Scalar::to_i64).collect(),
        }
    }

    fn write(ty: Type, values: impl Iterator<Item = i64>) -> Array {
        match ty.dtype.size() {
            _ if ty.dtype == DType::Bool => collect(ty, values.map(|x| x as u8 & 1)),
            1 => collect(ty, values.map(|x| x as u8)),
            4 => collect(ty, values.map(|x| x as u32)),
            _ => collect(ty, values),
        }
    }

    fn from_scalar(scalar: Scalar) -> i64 {
        scalar.to_i64()
    }

    #[inline(always)]
    fn unary(self, op: Unary) -> i64 {
        match op {
            Unary::Neg => self.wrapping_neg(),
            Unary::Abs => self.wrapping_abs(),
            Unary::Sign => self.signum(),
            Unary::Relu => self.max(0),
            Unary::Not => !self,
            _ => unreachable!("the typing rules refuse {op:?} of integers"),
        }
    }

    #[inline(always)]
    fn binary(self, op: Binary, b: i64, dtype: DType) -> i64 {
        let a = self;
        let within_width = (0..8 * dtype.size() as i64).contains(&b);
        match op {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div | Binary::Rem if b == 0 => 0,
            Binary::Div => a.wrapping_div(b),
            Binary::Rem => a.wrapping_rem(b),
            Binary::Pow if b < 0 && a != 1 && a != -1 => 0,
            Binary::Pow => (0..64).rev().fold(1i64, |power, bit| {
                power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
            }),
            Binary::Max => a.max(b),
            Binary::Min => a.min(b),
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::Shl if within_width => a << b,
            Binary::Shl => 0,
            Binary::Shr => a >> if within_width { b } else { 63 },
        }
    }

    #[inline(always)]
    fn fused(self, factor: i64, addend: i64) -> i64 {
        self.wrapping_mul(factor).wrapping_add(addend)
    }
}

/// Threefry-2x32 with 20 rounds (Salmon et al., 2011), its two words XORed.
#[inline(always)]
pub fn threefry([key0, key1, counter0, counter1]: [u32; 4]) -> u32 {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [key0, key1, key0 ^ key1 ^ 0x1bd1_1bda];
    let mut x = counter0.wrapping_add(key0);
    let mut y = counter1.wrapping_add(key1);
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        x = x.wrapping_add(keys[group % 3]);
        y = y.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    x ^ y
}
