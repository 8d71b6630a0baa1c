//! The singular value decomposition, in f64: reflections to a bidiagonal matrix, and then Golub and
//! Kahan's steps.
//!
//! It is algorithm 8.6.2 of Golub and Van Loan, "Matrix Computations".

use super::Real;
use super::orthogonal::{
    Columns, MOST_STEPS_A_VALUE, Reflection, Rotation, add_multiple, last_block, leading_sign,
    product, scaled, shift, store,
};

/// `left * B * right'`, where `B` is upper bidiagonal.
struct Bidiagonal {
    diagonal: Vec<f64>,
    beside: Vec<f64>,
    left: Columns,
    right: Columns,
}

/// The result is all NaN if the matrix is not finite, or if the steps do not converge.
#[inline(always)]
pub(super) fn decompose<T: Real>([m, n]: [usize; 2], a: &[T], result: &mut [T]) {
    result.fill(T::NAN);
    let element = |row: usize, column: usize| a[row * n + column].to_f64();
    let Some((columns, exponent)) = scaled([m, n], element) else { return };
    let mut matrix = Bidiagonal::of(columns);
    let mut steps = 0..MOST_STEPS_A_VALUE * n;
    while let Some([first, last]) = last_block(&matrix.diagonal, &mut matrix.beside) {
        let Some(_) = steps.next() else { return };
        // A step cannot pass a zero. Beside the scaled matrix, this much is one.
        match (first..last).find(|&k| matrix.diagonal[k].abs() <= f64::EPSILON / 2.0) {
            Some(row) => matrix.clear_row(row, last),
            None => matrix.step([first, last]),
        }
    }

    let Bidiagonal { diagonal, left, right, .. } = matrix;
    let mut triples = Vec::from_iter(diagonal.into_iter().zip(left.into_iter().zip(right)));
    triples.sort_by(|(x, _), (y, _)| y.abs().total_cmp(&x.abs()));
    let packed = |(value, (left, right)): (f64, (Vec<f64>, Vec<f64>))| {
        let sign = leading_sign(&right);
        let left = left.into_iter().map(|x| x * sign * value.signum());
        let right = right.into_iter().map(|x| x * sign);
        left.chain(right).chain([libm::scalbn(value.abs(), exponent)]).collect()
    };
    store(&triples.into_iter().map(packed).collect(), result);
}

impl Bidiagonal {
    #[inline(always)]
    fn of(mut a: Columns) -> Bidiagonal {
        let (m, n) = (a[0].len(), a.len());
        let (mut diagonal, mut beside) = (Vec::new(), Vec::new());
        let (mut from_left, mut from_right) = (Vec::new(), Vec::new());
        for k in 0..n {
            let (reflection, first) = Reflection::clearing(&a[k][k..]);
            let rest = &mut a[k + 1..];
            for column in rest.iter_mut() {
                reflection.apply(column);
            }
            from_left.push(reflection);
            diagonal.push(first);
            if rest.is_empty() {
                break;
            }

            let row = Vec::from_iter(rest.iter().map(|column| column[k]));
            let (reflection, first) = Reflection::clearing(&row);
            let mut image = vec![0.0; m - k];
            for (column, &x) in rest.iter().zip(&reflection.vector) {
                add_multiple(&mut image, x, &column[k..]);
            }
            for (column, &x) in rest.iter_mut().zip(&reflection.vector) {
                add_multiple(&mut column[k..], -reflection.weight * x, &image);
            }
            from_right.push(reflection);
            beside.push(first);
        }
        let (left, right) = (product(&from_left, [m, n]), product(&from_right, [n, n]));
        Bidiagonal { diagonal, beside, left, right }
    }

    /// Takes a row's diagonal to be zero, and rotates its other element away, up to row `last`.
    fn clear_row(&mut self, row: usize, last: usize) {
        let Bidiagonal { diagonal: d, beside: e, left, .. } = self;
        d[row] = 0.0;
        let mut bulge = std::mem::take(&mut e[row]);
        for k in row + 1..=last {
            let rotation;
            (rotation, d[k]) = Rotation::clearing(d[k], bulge);
            if k < last {
                (e[k], bulge) = rotation.of(e[k], 0.0);
            }
            rotation.apply(left, [k, row]);
        }
    }

    /// One shifted QR step on a block of `B'B`, which chases a bulge down `B` from both sides in turn.
    #[inline(always)]
    fn step(&mut self, [first, last]: [usize; 2]) {
        let Bidiagonal { diagonal: d, beside: e, left, right } = self;
        let above = if last > first + 1 { e[last - 2] } else { 0.0 };
        let (f, g, h) = (d[last - 1], e[last - 1], d[last]);
        let mut x = d[first] * d[first] - shift(f * f + above * above, f * g, g * g + h * h);
        let mut bulge = d[first] * e[first];
        for k in first..last {
            let (rotation, length) = Rotation::clearing(x, bulge);
            if k > first {
                e[k - 1] = length;
            }
            (x, e[k]) = rotation.of(d[k], e[k]);
            (bulge, d[k + 1]) = rotation.of(0.0, d[k + 1]);
            rotation.apply(right, [k, k + 1]);

            let rotation;
            (rotation, d[k]) = Rotation::clearing(x, bulge);
            (x, d[k + 1]) = rotation.of(e[k], d[k + 1]);
            if k + 1 < last {
                (bulge, e[k + 1]) = rotation.of(0.0, e[k + 1]);
            }
            rotation.apply(left, [k, k + 1]);
        }
        e[last - 1] = x;
    }
}
