//! Wide factorisations and solves, by halves.
//!
//! Each takes its first columns, removes their share from the rest with a product, and then takes
//! the rest. So nearly all the work is in a few large products. The recursion is from Gustavson,
//! "Recursion Leads to Automatic Variable Blocking for Dense Linear-Algebra Algorithms" (1997).

use super::Linalg;
use crate::{Expr, Op};

impl Linalg {
    /// Its result on valid operands, from products and from routines that are not
    /// [blocked](Linalg::is_blocked).
    pub fn in_panels<'b>(self, args: &[Expr<'b>]) -> Expr<'b> {
        let a = args[0];
        if !self.is_blocked(&a.ty()) {
            return a.builder.add(Op::Linalg(self), args);
        }
        let half = a.sides()[1].next_power_of_two() / 2;
        match self {
            Linalg::Cholesky => cholesky(a, half),
            Linalg::Solve => solve(a, args[1], half),
            Linalg::Lu => lu(a, half),
            Linalg::Householder => householder(a, half),
            Linalg::Eigh | Linalg::Svd => unreachable!("an iteration has no panels"),
        }
    }
}

fn cholesky(a: Expr<'_>, half: usize) -> Expr<'_> {
    let [m, n] = a.sides();
    let left = Linalg::Cholesky.in_panels(&[a.columns(0..half)]);
    let share = left.rows(half..m).times(left.rows(half..n).transposed());
    let right = Linalg::Cholesky.in_panels(&[a.rows(half..m).columns(half..n) - share]);
    left.beside(&[right.between_zero_rows(half, 0)])
}

fn solve<'b>(a: Expr<'b>, b: Expr<'b>, half: usize) -> Expr<'b> {
    let n = a.sides()[0];
    let upper = Linalg::Solve.in_panels(&[a.rows(0..half).columns(0..half), b.rows(0..half)]);
    let rest = b.rows(half..n) - a.rows(half..n).columns(0..half).times(upper);
    upper.above(&[Linalg::Solve.in_panels(&[a.rows(half..n).columns(half..n), rest])])
}

fn lu(a: Expr<'_>, half: usize) -> Expr<'_> {
    let [m, n] = a.sides();
    let first = Linalg::Lu.in_panels(&[a.columns(0..half)]);
    let (left, order) = first.factors_and_order();
    let rest = a.columns(half..n).in_order(order);
    let upper = Linalg::Solve.in_panels(&[left.rows(0..half).unit_lower(), rest.rows(0..half)]);
    let schur_complement = rest.rows(half..m) - left.rows(half..m).times(upper);
    let (right, order) = Linalg::Lu.in_panels(&[schur_complement]).factors_and_order();

    let around = |packed, middle| {
        Expr::columns(packed, 0..half).beside(&[middle, packed.columns(half..half + 1)])
    };
    around(first.rows(0..half), upper).above(&[around(first.rows(half..m).in_order(order), right)])
}

fn householder(a: Expr<'_>, half: usize) -> Expr<'_> {
    let [m, n] = a.sides();
    let left = Linalg::Householder.in_panels(&[a.columns(0..half)]);
    let Reflectors { vectors, coupling } = Reflectors::of(left);
    let rest = a.columns(half..n);
    let weights = Linalg::Solve.in_panels(&[coupling, vectors.transposed().times(rest)]);
    let rest = rest - vectors.times(weights);
    let right = Linalg::Householder.in_panels(&[rest.rows(half..m)]);
    left.beside(&[rest.rows(0..half).above(&[right])])
}

/// The product of the reflections `I - 2 v v' / v'v`, in the form `Q = I - V inverse(T') V'`.
///
/// The form is from Joffrain and others, "Accumulating Householder Transformations, Revisited" (2006).
pub struct Reflectors<'b> {
    /// `V`, with a column for each reflection.
    vectors: Expr<'b>,
    /// The lower triangle `T`.
    coupling: Expr<'b>,
}

impl<'b> Reflectors<'b> {
    /// Those in the result of [`Linalg::Householder`].
    pub fn of(packed: Expr<'b>) -> Reflectors<'b> {
        let vectors = packed.unit_lower();
        Reflectors { vectors, coupling: vectors.transposed().times(vectors).half_lower() }
    }

    /// As many columns of `Q` as there are reflections.
    pub fn basis(&self) -> Expr<'b> {
        let Reflectors { vectors, coupling } = *self;
        let top = vectors.rows(0..vectors.sides()[1]);
        let identity = vectors.like(0.0).with_diagonal(vectors.like(1.0));
        identity - vectors.times(coupling.transposed().solve_upper(top.transposed()))
    }
}
