//! The unblocked algorithms, on one row-major matrix.
//!
//! Each element takes its updates in the order of the columns, by fused multiply-adds. Any schedule
//! that keeps to that has these bits. The loops here run down columns, so that they vectorise.

use super::Linalg;
use crate::Unary;
use crate::interpreter::Number;
use bytemuck::Pod;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// The rows of a Cholesky panel that are factored together. The first tile holds the whole diagonal.
pub(super) const TILE: usize = 64;

/// f32 or f64.
pub trait Real:
    Number
    + Pod
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The NaN that arithmetic gives.
    const NAN: Self;
    /// The nearest to `x`.
    fn of(x: f64) -> Self;
    /// The same number.
    fn to_f64(self) -> f64;
}

macro_rules! real {
    ($float:ty, $nan:expr) => {
        impl Real for $float {
            const NAN: Self = <$float>::from_bits($nan);

            #[inline(always)]
            fn of(x: f64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    };
}

real!(f32, 0x7fc0_0000);
real!(f64, 0x7ff8 << 48);

/// `ys -= factor * xs`.
#[inline(always)]
fn subtract_multiple<T: Real>(ys: &mut [T], factor: T, xs: &[T]) {
    ys.iter_mut().zip(xs).for_each(|(y, &x)| *y = (-factor).fused(x, *y));
}

/// Copies a matrix whose rows are `width` long, so that its columns start `stride` apart in `to`.
#[inline(always)]
fn transpose<T: Real>(from: &[T], width: usize, to: &mut [T], stride: usize) {
    for (row, elements) in from.chunks(width).enumerate() {
        for (column, &x) in elements.iter().enumerate() {
            to[column * stride + row] = x;
        }
    }
}

/// Columns are eliminated as in `L D L'`, and scaled by their pivots' roots as they are stored. So
/// the threads of a GPU exchange one column a step, and wait for no root.
#[inline(always)]
pub(super) fn cholesky<T: Real>([_, n]: [usize; 2], a: &[T], work: &mut [T], result: &mut [T]) {
    // Each column of the top square, before it is scaled.
    let (top, tile) = work.split_at_mut(n * n);
    for (number, (a, result)) in a.chunks(TILE * n).zip(result.chunks_mut(TILE * n)).enumerate() {
        // Stale rows could be subnormal, which is slow.
        tile.fill(T::default());
        transpose(a, n, tile, TILE);
        let (columns, _) = tile.as_chunks_mut::<TILE>();
        for k in 0..n {
            let mut column = columns[k];
            for (j, multipliers) in columns[..k].iter().enumerate() {
                subtract_multiple(&mut column, top[j * n + k], multipliers);
            }
            if number == 0 {
                column[..k].fill(T::default());
                top[k * n..][..n].copy_from_slice(&column[..n]);
            }
            let root = top[k * n + k].unary(Unary::Sqrt);
            let inverse = T::of(1.0) / root;
            column.iter_mut().for_each(|x| *x = *x * inverse);
            columns[k] = column.map(|x| x * inverse);
            if number == 0 {
                column[..k].fill(T::default());
                column[k] = root;
            }
            result.chunks_mut(n).zip(column).for_each(|(row, x)| row[k] = x);
        }
    }
}

/// Forward substitution.
#[inline(always)]
pub(super) fn solve<T: Real>(n: usize, a: &[T], b: &[T], x: &mut [T]) {
    let width = b.len() / n;
    x.copy_from_slice(b);
    // So many columns of every row stay in the first cache.
    for columns in (0..width).step_by(TILE).map(|start| start..width.min(start + TILE)) {
        for (k, coefficients) in a.chunks(n).enumerate() {
            let (known, rest) = x.split_at_mut(k * width);
            let row = &mut rest[columns.clone()];
            for (known, &coefficient) in known.chunks(width).zip(coefficients) {
                subtract_multiple(row, coefficient, &known[columns.clone()]);
            }
            row.iter_mut().for_each(|x| *x = *x / coefficients[k]);
        }
    }
}

/// Gaussian elimination. The pivot is the first of the greatest magnitude, and NaN is greatest.
#[inline(always)]
pub(super) fn lu<T: Real>([m, n]: [usize; 2], a: &[T], work: &mut [T], result: &mut [T]) {
    transpose(a, n, work, m);
    work[n * m..].iter_mut().zip(0u32..).for_each(|(x, row)| *x = T::of(row.into()));
    let size = |x: T| x.to_f64().abs().to_bits().min(f64::INFINITY.to_bits() + 1);
    for j in 0..n {
        let pivot = (j..m).rev().max_by_key(|&row| size(work[j * m + row])).unwrap_or(j);
        work.chunks_mut(m).for_each(|column| column.swap(j, pivot));
        let (done, rest) = work[..n * m].split_at_mut((j + 1) * m);
        let (pivot, multipliers) = done[j * m + j..].split_at_mut(1);
        multipliers.iter_mut().for_each(|x| *x = *x / pivot[0]);
        for column in rest.chunks_mut(m) {
            let factor = column[j];
            subtract_multiple(&mut column[j + 1..], factor, multipliers);
        }
    }
    transpose(work, m, result, n + 1);
}

/// Each column is reflected, even if it is already zero below the diagonal. So its vector alone says
/// what was done.
#[inline(always)]
pub(super) fn householder<T: Real>([m, n]: [usize; 2], a: &[T], work: &mut [T], result: &mut [T]) {
    let work = &mut work[..m * n];
    transpose(a, n, work, m);
    for j in 0..n {
        let (done, rest) = work.split_at_mut((j + 1) * m);
        let vector = &mut done[j * m..];
        let (first, squares) = (vector[j], dot(j, vector, vector));
        let norm = squares.unary(Unary::Sqrt);
        let mut diagonal = if first < T::default() { norm } else { -norm };
        let lead = first - diagonal;
        let mut weight = lead / -diagonal;
        if squares < T::of(Linalg::LEAST_SQUARES.into()) {
            (diagonal, weight) = (-first, T::of(2.0));
            vector[j..].fill(T::default());
        } else {
            vector[j..].iter_mut().for_each(|x| *x = *x / lead);
        }
        vector[j] = T::of(1.0);
        for column in rest.chunks_mut(m) {
            let factor = weight * dot(j, vector, column);
            subtract_multiple(&mut column[j..], factor, &vector[j..]);
        }
        vector[j] = diagonal;
    }
    transpose(work, m, result, n);
}

/// The dot of two columns from row `first` on. Rows join the lanes in turn, and neighbouring lanes
/// are then paired from the bottom up.
#[inline(always)]
fn dot<T: Real>(first: usize, xs: &[T], ys: &[T]) -> T {
    let mut count = xs.len().next_power_of_two().min(Linalg::MOST_LANES);
    let mut lanes = [T::default(); Linalg::MOST_LANES];
    for (turn, (xs, ys)) in xs.chunks(count).zip(ys.chunks(count)).enumerate() {
        let skipped = first.saturating_sub(turn * count).min(xs.len());
        for ((sum, &x), &y) in lanes[skipped..].iter_mut().zip(&xs[skipped..]).zip(&ys[skipped..]) {
            *sum = x.fused(y, *sum);
        }
    }
    while count > 1 {
        count /= 2;
        (0..count).for_each(|pair| lanes[pair] = lanes[2 * pair] + lanes[2 * pair + 1]);
    }
    lanes[0]
}
