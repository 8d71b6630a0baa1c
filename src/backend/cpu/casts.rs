//! Casts of a tile. They go from a wide dtype to any but bool, from any to its wide one, or
//! [directly](is_direct).

use super::Simd;
use super::element::{Element, Wide, each, wide, with_type};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::DType::{self, BF16, F16, F32, I8, I32, U8};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Whether a cast needs no step through i64. Those around a quantised product do not.
pub fn is_direct(from: DType, to: DType) -> bool {
    matches!((from, to), (I8 | U8, I32 | F32) | (I32, F32))
}

pub fn cast(simd: Simd, from: DType, to: DType, x: &[u8], y: &mut [u8]) {
    macro_rules! vectorised {
        ($function:expr) => {
            simd.run(
                #[inline(always)]
                || each(x, y, $function),
            )
        };
    }
    match (from, to) {
        (F16, _) => {
            cast_slice::<_, f16>(x).convert_to_f32_slice(cast_slice_mut(y));
            cast_slice_mut(y).iter_mut().for_each(|y: &mut f32| *y = y.canonical());
        }
        (F32, F16) => {
            let halves: &mut [f16] = cast_slice_mut(y);
            halves.convert_from_f32_slice(cast_slice(x));
            halves.iter_mut().for_each(|y| *y = if y.is_nan() { f16::NAN } else { *y });
        }
        (F32, BF16) => each(x, y, |x: f32| bf16::from_f32(x.canonical())),
        (F32, I8) => vectorised!(|x| saturated(x, i8::MIN.into(), i8::MAX.into()) as i8),
        (F32, U8) => vectorised!(|x| saturated(x, 0.0, u8::MAX.into()) as u8),
        (I8, I32) => vectorised!(|x: i8| i32::from(x)),
        (U8, I32) => vectorised!(|x: u8| i32::from(x)),
        (I8, F32) => vectorised!(|x: i8| f32::from(x)),
        (U8, F32) => vectorised!(|x: u8| f32::from(x)),
        (I32, F32) => vectorised!(|x: i32| x as f32),
        _ if from == wide(from) => {
            with_type!(N = wide from, with_type!(T = element to, each(x, y, N::convert::<T>)))
        }
        _ => with_type!(T = element from, each(x, y, |x: T| x.widen().canonical())),
    }
}

/// What `as` gives for an integer with these bounds. The compiler does not vectorise `as` itself.
#[inline(always)]
fn saturated(x: f32, least: f32, greatest: f32) -> i32 {
    let x = if x.is_nan() { 0.0 } else { x };
    let x = if x < least { least } else { x };
    let x = if x > greatest { greatest } else { x };
    // SAFETY: it is a number within the range of a byte.
    unsafe { x.to_int_unchecked() }
}
