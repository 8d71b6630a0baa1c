//! Elementwise ops on a tile. The arithmetic is the interpreter's own, in loops that the compiler
//! vectorises.

use super::element::{Element, Wide, cast, each, with_type};
use super::{Setting, Simd, exact_functions, functions};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::{Number, threefry};
use gradloom_ir::{Binary, Compare, DType, Elementwise, Unary};
use std::ops::{BitXor, Mul};

/// Runs `$body` at a SIMD level, compiled once for each listed variant of `$op` and once for all
/// the others.
macro_rules! specialised {
    ($simd:expr, $op:ident in $kind:ident::{$($variant:ident),*}, $body:expr) => {
        match $op {
            $($kind::$variant => $simd.run(#[inline(always)] || {
                #[allow(non_upper_case_globals)]
                const $op: $kind = $kind::$variant;
                $body
            }),)*
            #[allow(unreachable_patterns)]
            _ => $body,
        }
    };
}
pub(super) use specialised;

/// `y = op(args)`, where the first operand is of dtype `from` and the result of dtype `to`.
pub fn map(
    setting: Setting,
    op: Elementwise,
    [from, to]: [DType; 2],
    args: &[&[u8]; 4],
    y: &mut [u8],
) {
    let simd = setting.simd;
    let [a, b, c, _] = *args;
    match op {
        Elementwise::Unary(op) => {
            match if setting.is_exact {
                exact_functions::kernel(op)
            } else {
                functions::approximation(op)
            } {
                Some(kernel) if from == DType::F32 => kernel(simd, a, y),
                _ => with_type!(N = wide from, unary::<N>(simd, op, a, y)),
            }
        }
        Elementwise::Binary(op) => with_type!(N = wide from, binary::<N>(simd, op, a, b, y)),
        Elementwise::Compare(op) => with_type!(N = wide from, compare::<N>(simd, op, a, b, y)),
        Elementwise::Select => with_type!(T = bits to, select::<T>(simd, a, b, c, y)),
        Elementwise::Cast(_) => cast(from, to, a, y),
        Elementwise::Threefry => simd.run(
            #[inline(always)]
            || {
                let y: &mut [u32] = cast_slice_mut(y);
                let [a, b, c, d] = args.map(|arg| &cast_slice(arg)[..y.len()]);
                for at in 0..y.len() {
                    y[at] = threefry([a[at], b[at], c[at], d[at]]);
                }
            },
        ),
    }
}

/// `y = op(x, value)`, or `op(value, x)` if `is_flipped`, with one of `values` for each row of `x`.
pub fn map_rows(
    simd: Simd,
    op: Binary,
    dtype: DType,
    [x, values]: [&[u8]; 2],
    is_flipped: bool,
    y: &mut [u8],
) {
    let row_bytes = y.len() / (values.len() / dtype.size());
    with_type!(N = wide dtype, specialised!(simd, op in Binary::{Add, Sub, Mul, Div, Max, Min}, {
        let rows = x.chunks(row_bytes).zip(y.chunks_mut(row_bytes));
        for ((x, y), &value) in rows.zip(cast_slice::<_, N>(values)) {
            if is_flipped {
                each(x, y, |x: N| value.binary(op, x, N::DTYPE).canonical())
            } else {
                each(x, y, |x: N| x.binary(op, value, N::DTYPE).canonical())
            }
        }
    }));
}

fn unary<N: Wide>(simd: Simd, op: Unary, x: &[u8], y: &mut [u8]) {
    // Given a NaN that it can see, the compiler keeps the one that a square root makes.
    let nan = std::hint::black_box(N::from_float(f64::NAN));
    let canonical = |y: N| if y.partial_cmp(&y).is_some() { y } else { nan };
    specialised!(simd, op in Unary::{Neg, Abs, Relu, Sqrt}, {
        each(x, y, |x: N| canonical(x.unary(op)))
    });
}

fn binary<N: Wide>(simd: Simd, op: Binary, a: &[u8], b: &[u8], y: &mut [u8]) {
    specialised!(simd, op in Binary::{Add, Sub, Mul, Div, Max, Min}, {
        each_pair(a, b, y, |a: N, b| a.binary(op, b, N::DTYPE).canonical())
    });
}

fn compare<N: Wide>(simd: Simd, op: Compare, a: &[u8], b: &[u8], y: &mut [u8]) {
    specialised!(simd, op in Compare::{Eq, Ne, Lt, Le}, {
        each_pair(a, b, y, |a: N, b| u8::from(a.compare(op, b)))
    });
}

#[inline(always)]
fn each_pair<A: Pod, B: Pod>(a: &[u8], b: &[u8], y: &mut [u8], function: impl Fn(A, A) -> B) {
    for ((y, &a), &b) in cast_slice_mut(y).iter_mut().zip(cast_slice(a)).zip(cast_slice(b)) {
        *y = function(a, b);
    }
}

/// In arithmetic, because the compiler turns a choice between two loads into a gather.
fn select<T>(simd: Simd, condition: &[u8], if_true: &[u8], if_false: &[u8], y: &mut [u8])
where
    T: Pod + From<u8> + BitXor<Output = T> + Mul<Output = T>,
{
    let choices = cast_slice::<_, T>(if_true).iter().zip(cast_slice(if_false));
    simd.run(
        #[inline(always)]
        || {
            for ((y, &holds), (&a, &b)) in cast_slice_mut(y).iter_mut().zip(condition).zip(choices)
            {
                *y = b ^ ((a ^ b) * T::from(holds));
            }
        },
    );
}
