//! Tangents of factorisations and solves.
//!
//! The formulas are from Giles, "An Extended Collection of Matrix Derivative Results for Forward and
//! Reverse Mode Algorithmic Differentiation" (2008), and for the thin SVD from Townsend,
//! "Differentiating the Singular Value Decomposition" (2016).

use super::{Tangents, sum};
use gradloom_ir::{Expr, Linalg};

pub(super) fn rule<'b>(op: Linalg, y: Expr<'b>, tangents: Tangents<'_, 'b>) -> Option<Expr<'b>> {
    let a = y.args()[0];
    let [m, n] = a.sides();
    Some(match op {
        Linalg::Solve => {
            a.solve_lower(sum(tangents[1], tangents[0].map(|da| -da.lower().times(y)))?)
        }
        Linalg::Cholesky if m == n => {
            let whitened = y.solve_lower(y.solve_lower(tangents[0]?.mirrored()).transposed());
            y.times(whitened.half_lower())
        }
        Linalg::Lu if m == n => lu(y, tangents[0]?),
        Linalg::Eigh => eigh(y, tangents[0]?.mirrored()),
        Linalg::Svd => svd(y, tangents[0]?),
        Linalg::Cholesky | Linalg::Lu | Linalg::Householder => {
            y.builder.fail(format!("jvp: {} of {} has no derivative", op.name(), a.ty()))
        }
    })
}

fn lu<'b>(y: Expr<'b>, da: Expr<'b>) -> Expr<'b> {
    let (factors, order) = y.factors_and_order();
    let (l, u) = (factors.unit_lower(), factors.upper());
    let mixed = u.solve_upper_from_right(l.solve_lower(da.in_order(order)));
    let of_order = order.cast(y.dtype()).like(0.0);
    (l.times(mixed.strictly_lower()) + mixed.upper().times(u)).beside(&[of_order])
}

/// `x / divisor`, with zeros on the diagonal.
///
/// Equal values divide by zero. Taking zero over zero as zero would give a function of the whole matrix,
/// such as its logarithm, a derivative that is finite and wrong.
fn off_diagonal_over<'b>(x: Expr<'b>, divisor: Expr<'b>) -> Expr<'b> {
    x.with_diagonal(x.like(0.0)) / divisor.with_diagonal(divisor.like(1.0))
}

fn eigh<'b>(y: Expr<'b>, da: Expr<'b>) -> Expr<'b> {
    let n = da.sides()[0];
    let (vectors, values) = (y.rows(0..n), y.rows(n..n + 1));
    let rotated = vectors.transposed().times(da.times(vectors));
    let turn = off_diagonal_over(rotated, values - values.transposed());
    vectors.times(turn).above(&[rotated.diagonal()])
}

fn svd<'b>(y: Expr<'b>, da: Expr<'b>) -> Expr<'b> {
    let [m, n] = da.sides();
    let (u, v, s) = (y.rows(0..m), y.rows(m..m + n), y.rows(m + n..m + n + 1));
    let image = da.times(v);
    let rotated = u.transposed().times(image);
    // Sums and gaps are divided by apart, as the gaps of squares could overflow.
    let shared = off_diagonal_over(rotated + rotated.transposed(), s - s.transposed()) * 0.5;
    let opposed = off_diagonal_over(rotated - rotated.transposed(), s + s.transposed()) * 0.5;
    let mut du = u.times(shared + opposed);
    if m > n {
        du = du + (image - u.times(rotated)) / s;
    }
    du.above(&[v.times(shared - opposed), rotated.diagonal()])
}
