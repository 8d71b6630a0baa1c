//! Elementwise ops on a tile. The arithmetic is the interpreter's own, in loops that the compiler
//! vectorises.

use super::casts::cast;
use super::element::{Wide, each, with_type};
use super::layout::MemoryLayout;
use super::{Setting, Simd, exact_functions, functions, strided};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::threefry;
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
        Elementwise::Binary(op) if from == DType::I32 => wrapping(simd, op, a, b, y),
        Elementwise::Binary(op) => with_type!(N = wide from, binary::<N>(simd, op, a, b, y)),
        Elementwise::Compare(op) => with_type!(N = wide from, compare::<N>(simd, op, a, b, y)),
        Elementwise::Select => with_type!(T = bits to, select::<T>(simd, a, b, c, y)),
        Elementwise::Cast(_) => cast(simd, from, to, a, y),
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

/// A binary op on f32, of a register and an operand that need not be in one.
#[derive(Clone, Copy)]
pub struct Mixed {
    pub op: Binary,
    /// Whether the register is the right operand.
    pub is_flipped: bool,
}

/// Runs `$body` at a SIMD level, compiled once for each [`Mixed`] op as the function `$op`.
macro_rules! with_op {
    ($mixed:expr, $simd:expr, |$op:ident| $body:expr) => {
        match ($mixed.op, $mixed.is_flipped) {
            (Binary::Add, _) => with_op!(@ $simd, $op, $body, |a, b| a + b),
            (Binary::Mul, _) => with_op!(@ $simd, $op, $body, |a, b| a * b),
            (Binary::Max, _) => with_op!(@ $simd, $op, $body, |a, b| a.combine(Binary::Max, b)),
            (Binary::Min, _) => with_op!(@ $simd, $op, $body, |a, b| a.combine(Binary::Min, b)),
            (Binary::Sub, false) => with_op!(@ $simd, $op, $body, |a, b| a - b),
            (Binary::Sub, true) => with_op!(@ $simd, $op, $body, |a, b| b - a),
            (_, false) => with_op!(@ $simd, $op, $body, |a, b| a / b),
            (_, true) => with_op!(@ $simd, $op, $body, |a, b| b / a),
        }
    };
    (@ $simd:expr, $op:ident, $body:expr, |$a:ident, $b:ident| $value:expr) => {
        $simd.run(#[inline(always)] || {
            let $op = |$a: f32, $b: f32| $value.canonical();
            $body
        })
    };
}

impl Mixed {
    /// The op, if it has such a kernel.
    pub fn new(op: Binary, dtype: DType, is_flipped: bool) -> Option<Mixed> {
        use Binary::{Add, Div, Max, Min, Mul, Sub};
        let has_kernel = dtype == DType::F32 && matches!(op, Add | Sub | Mul | Div | Max | Min);
        has_kernel.then_some(Mixed { op, is_flipped })
    }

    /// `y[i] = op(x[i], value)`.
    pub fn with_value(self, simd: Simd, x: &[f32], value: f32, y: &mut [f32]) {
        with_op!(self, simd, |op| strided::combine::<0>(y, x, &[value], op))
    }

    /// The same with the elements of `other` that `layout` has from position `first` on. Its runs
    /// have a stride of zero or one.
    pub fn with_view(
        self,
        simd: Simd,
        x: &[f32],
        (other, layout, first): (&[f32], &MemoryLayout, usize),
        y: &mut [f32],
    ) {
        with_op!(self, simd, |op| layout.runs(
            first..first + y.len(),
            #[inline(always)]
            |places, offset, stride| {
                let (x, other) = (&x[places.clone()], &other[offset as usize..]);
                match stride {
                    0 => strided::combine::<0>(&mut y[places], x, other, op),
                    _ => strided::combine::<1>(&mut y[places], x, other, op),
                }
            },
        ))
    }
}

fn unary<N: Wide>(simd: Simd, op: Unary, x: &[u8], y: &mut [u8]) {
    // Given a NaN that it can see, the compiler keeps the one that a square root makes.
    let nan = std::hint::black_box(N::from_float(f64::NAN));
    specialised!(simd, op in Unary::{Neg, Abs, Relu, Round, Sqrt}, match op {
        Unary::Relu => {
            each(x, y, |x: N| if x <= N::default() { N::default() } else { x.canonical() })
        }
        _ => {
            // A copy, as a load on one side of a choice keeps the loop from being vectorised.
            let nan = { nan };
            each(x, y, move |x: N| {
                let y = x.unary(op);
                if y.partial_cmp(&y).is_some() { y } else { nan }
            })
        }
    });
}

fn binary<N: Wide>(simd: Simd, op: Binary, a: &[u8], b: &[u8], y: &mut [u8]) {
    specialised!(simd, op in Binary::{Add, Sub, Mul, Div, Max, Min}, {
        each_pair(a, b, y, |a: N, b| a.combine(op, b).canonical())
    });
}

/// A sum, a difference or a product in i32, which is that in i64 without its high bits.
fn wrapping(simd: Simd, op: Binary, a: &[u8], b: &[u8], y: &mut [u8]) {
    specialised!(simd, op in Binary::{Add, Sub, Mul}, {
        each_pair(a, b, y, |a: i32, b| i64::from(a).combine(op, b.into()) as i32)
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
