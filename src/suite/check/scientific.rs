//! Graphs that between them reach every panel of linear algebra, and the Fourier transforms.
//!
//! They take the bare routines, as the assertions of the tensor language would refuse some operands.

use super::families::{Family, Leaves, families};
use crate::fft::{fft, rfft};
use crate::{DType::F32, Value};
use gradloom_ir::Linalg;

fn routine(op: Linalg, a: Value<'_>) -> Value<'_> {
    a.tracer().value(a.expr().linalg(op))
}

/// The first columns of a Cholesky factor. Doubling the diagonal of a Gram matrix leaves it positive
/// definite by far more than a rounding, whatever the operands.
fn factor<'t>(l: &Leaves<'t>, [count, rows, columns]: [usize; 3]) -> Value<'t> {
    let x = l.f32([count, rows, 3]);
    let gram = x.matmul(x.transpose(1, 2)) * (l.t.identity(F32, rows) + 1.0);
    routine(Linalg::Cholesky, gram.slice(2, ..columns))
}

fn solved<'t>(l: &Leaves<'t>, [count, side, columns]: [usize; 3]) -> Value<'t> {
    let triangle = l.f32([count, side, side]) * (l.t.identity(F32, side) + 0.01);
    l.t.value(triangle.expr().solve_lower(l.f32([count, side, columns]).expr()))
}

/// Matrices whose greatest elements lie off the diagonal, so that rows are swapped.
fn regular<'t>(l: &Leaves<'t>, [count, rows, columns]: [usize; 3]) -> Value<'t> {
    l.f32([count, rows, columns])
        * (l.t.identity(F32, rows).flip(0).slice(1, ..columns) * 9.0 + 1.0)
}

pub const FAMILIES: &[Family] = families! { l;
    "panel: cholesky" => [[37, 3, 3], [2, 150, 13]].map(|shape| factor(l, shape));
    "panel: solve" => [[37, 3, 2], [2, 19, 70]].map(|shape| solved(l, shape));
    "panel: lu" => [[37, 3, 3], [2, 300, 7]].map(|shape| routine(Linalg::Lu, regular(l, shape)));
    "panel: householder" => [[37, 3, 3], [2, 300, 7]].map(|shape| routine(Linalg::Householder, l.f32(shape)));
    "fft: real" => [rfft(l.f32([19, 32]), [1]), rfft(l.f32([3, 1024]), [1])].concat();
    "fft: complex" => fft([l.f32([256, 5]), l.f32([256, 5])], [0]);
};
