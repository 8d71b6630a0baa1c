//! Tangents of factorisations and solves.
//!
//! The formulas are from Giles, "An Extended Collection of Matrix Derivative Results for Forward and
//! Reverse Mode Algorithmic Differentiation" (2008), and for the thin SVD from Townsend,
//! "Differentiating the Singular Value Decomposition" (2016).

use super::{Tangents, sum};
use gradloom_ir::{Compare, Expr, Linalg};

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

/// `x / divisor`, but zero over zero is zero.
///
/// Two equal values leave their vectors without a derivative. That shows as an infinity, unless nothing
/// uses those vectors. A rule must be linear, and so cannot test `x`. It divides twice by a tiny number.
fn over<'b>(x: Expr<'b>, divisor: Expr<'b>) -> Expr<'b> {
    let is_zero = divisor.compare(Compare::Eq, divisor.like(0.0));
    let tiny = divisor.like(2.0 * x.dtype().least_normal());
    x / is_zero.select(tiny, divisor) / is_zero.select(tiny, divisor.like(1.0))
}

/// Each element over the value of its column less that of its row, with zeros on the diagonal.
fn over_gaps<'b>(x: Expr<'b>, values: Expr<'b>) -> Expr<'b> {
    let gaps = values - values.transposed();
    over(x.with_diagonal(x.like(0.0)), gaps.with_diagonal(gaps.like(1.0)))
}

fn eigh<'b>(y: Expr<'b>, da: Expr<'b>) -> Expr<'b> {
    let n = da.sides()[0];
    let (vectors, values) = (y.rows(0..n), y.rows(n..n + 1));
    let rotated = vectors.transposed().times(da.times(vectors));
    vectors.times(over_gaps(rotated, values)).above(&[rotated.diagonal()])
}

fn svd<'b>(y: Expr<'b>, da: Expr<'b>) -> Expr<'b> {
    let [m, n] = da.sides();
    let (u, v, s) = (y.rows(0..m), y.rows(m..m + n), y.rows(m + n..m + n + 1));
    let image = da.times(v);
    let rotated = u.transposed().times(image);
    // Sums and gaps are divided by apart, as the gaps of squares could overflow.
    let shared = over_gaps(rotated + rotated.transposed(), s) * 0.5;
    let opposed =
        over((rotated - rotated.transposed()).with_diagonal(rotated.like(0.0)), s + s.transposed())
            * 0.5;
    let mut du = u.times(shared + opposed);
    if m > n {
        du = du + over(image - u.times(rotated), s);
    }
    du.above(&[v.times(shared - opposed), rotated.diagonal()])
}
