//! The Rust types behind dtypes.

use super::Simd;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::Number;
use gradloom_ir::{Binary, DType, Scalar};
use half::{bf16, f16};

/// How a dtype is stored. Conversions follow [`Scalar::cast`].
pub trait Element: Pod {
    const DTYPE: DType;
    type Wide: Wide;

    fn widen(self) -> Self::Wide;
    fn from_float(x: f64) -> Self;
    fn from_integer(x: i64) -> Self;
}

/// A type that kernels compute in. They are the interpreter's: f32, f64 and i64.
pub trait Wide: Number + Element<Wide = Self> {
    /// The same number, or the one NaN that arithmetic gives.
    fn canonical(self) -> Self;
    fn convert<T: Element>(self) -> T;
    /// [`Number::binary`], in a form that the compiler vectorises. The interpreter's maximum and
    /// minimum have branches.
    fn combine(self, op: Binary, other: Self) -> Self;

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.binary(Binary::Add, other, Self::DTYPE)
    }
}

/// The dtype in which `dtype` computes.
pub fn wide(dtype: DType) -> DType {
    if dtype.is_float() { dtype.accumulator() } else { DType::I64 }
}

macro_rules! elements {
    ($(
        $element:ty: $dtype:ident in $wide:ty, |$x:ident| $from_float:expr, $from_integer:expr;
    )*) => {$(
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn from_float($x: f64) -> Self {
                $from_float
            }

            #[inline(always)]
            fn from_integer($x: i64) -> Self {
                $from_integer
            }
        }
    )*};
}

elements! {
    f32: F32 in f32, |x| (x as f32).canonical(), x as f32;
    f64: F64 in f64, |x| x.canonical(), x as f64;
    f16: F16 in f32, |x| f16::from_f32(rounded(Self::DTYPE, x)), Self::from_float(x as f64);
    bf16: BF16 in f32, |x| bf16::from_f32(rounded(Self::DTYPE, x)), Self::from_float(x as f64);
    i64: I64 in i64, |x| x as i64, x;
    i32: I32 in i64, |x| x as i32, x as i32;
    u32: U32 in i64, |x| x as u32, x as u32;
    i8: I8 in i64, |x| x as i8, x as i8;
    u8: U8 in i64, |x| x as u8, x as u8;
}

fn rounded(dtype: DType, x: f64) -> f32 {
    f32::from_float(Scalar::float(dtype, x).to_f64())
}

/// Of two equal floats only zeros differ, and the positive one is the greater.
macro_rules! combine_floats {
    ($a:expr, $op:expr, $b:expr) => {{
        let chosen = |is_first: bool, tied_bits| {
            let unequal = if is_first { $a } else { $b };
            let ordered = if $a == $b { Self::from_bits(tied_bits) } else { unequal };
            if $a.is_nan() | $b.is_nan() { Self::NAN } else { ordered }
        };
        match $op {
            Binary::Max => chosen($a > $b, $a.to_bits() & $b.to_bits()),
            Binary::Min => chosen($a < $b, $a.to_bits() | $b.to_bits()),
            op => $a.binary(op, $b, Self::DTYPE),
        }
    }};
}

macro_rules! combine_integers {
    ($a:expr, $op:expr, $b:expr) => {
        $a.binary($op, $b, Self::DTYPE)
    };
}

macro_rules! wide {
    ($($wide:ty: |$x:ident| $canonical:expr, $convert:ident, $combine:ident;)*) => {$(
        impl Wide for $wide {
            #[inline(always)]
            fn canonical(self) -> Self {
                let $x = self;
                $canonical
            }

            #[inline(always)]
            fn convert<T: Element>(self) -> T {
                T::$convert(self.into())
            }

            #[inline(always)]
            fn combine(self, op: Binary, other: Self) -> Self {
                $combine!(self, op, other)
            }
        }
    )*};
}

wide! {
    f32: |x| if x.is_nan() { f32::from_bits(0x7fc0_0000) } else { x }, from_float, combine_floats;
    f64: |x| if x.is_nan() { f64::from_bits(0x7ff8 << 48) } else { x }, from_float, combine_floats;
    i64: |x| x, from_integer, combine_integers;
}

/// Evaluates `$body` with `$name` as the type that `$key` selects.
macro_rules! with_type {
    ($name:ident = $key:expr, { $($pattern:pat => $ty:ty),* }, $body:expr) => {
        match $key {
            $($pattern => {
                type $name = $ty;
                $body
            })*
        }
    };
    ($name:ident = wide $dtype:expr, $body:expr) => {
        with_type!($name = $dtype, { DType::F32 => f32, DType::F64 => f64, _ => i64 }, $body)
    };
    ($name:ident = bits $dtype:expr, $body:expr) => {
        with_type!($name = $dtype.size(), { 1 => u8, 2 => u16, 4 => u32, _ => u64 }, $body)
    };
    ($name:ident = element $dtype:expr, $body:expr) => {
        with_type!($name = $dtype, {
            DType::F32 => f32, DType::F64 => f64, DType::F16 => f16, DType::BF16 => bf16,
            DType::I64 => i64, DType::I32 => i32, DType::U32 => u32, DType::I8 => i8, _ => u8
        }, $body)
    };
}
pub(super) use with_type;

/// Sets each element of `y` to a function of that of `x`.
#[inline(always)]
pub fn each<A: Pod, B: Pod>(x: &[u8], y: &mut [u8], function: impl Fn(A) -> B) {
    for (y, &x) in cast_slice_mut(y).iter_mut().zip(cast_slice(x)) {
        *y = function(x);
    }
}

/// Copies wide numbers, with the canonical NaN for any other.
pub fn canonicalise(simd: Simd, dtype: DType, x: &[u8], y: &mut [u8]) {
    with_type!(N = wide dtype, simd.run(#[inline(always)] || each(x, y, N::canonical)));
}
