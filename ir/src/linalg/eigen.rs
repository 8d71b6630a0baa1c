//! The symmetric eigenproblem, in f64: reflections to a tridiagonal matrix, and then implicit QR steps.
//!
//! It is algorithm 8.3.3 of Golub and Van Loan, "Matrix Computations".

use super::Real;
use super::orthogonal::{
    Columns, MOST_STEPS_A_VALUE, Reflection, Rotation, add_multiple, dot, last_block, leading_sign,
    product, scaled, shift, store,
};

/// `vectors * T * vectors'`, where `T` is tridiagonal.
struct Tridiagonal {
    diagonal: Vec<f64>,
    beside: Vec<f64>,
    vectors: Columns,
}

/// The result is all NaN if the matrix is not finite, or if the steps do not converge.
#[inline(always)]
pub(super) fn decompose<T: Real>(n: usize, a: &[T], result: &mut [T]) {
    result.fill(T::NAN);
    let in_lower = |row: usize, column: usize| a[row.max(column) * n + row.min(column)].to_f64();
    let Some((columns, exponent)) = scaled([n, n], in_lower) else { return };
    let mut matrix = Tridiagonal::of(columns);
    let mut steps = 0..MOST_STEPS_A_VALUE * n;
    while let Some(block) = last_block(&matrix.diagonal, &mut matrix.beside) {
        let Some(_) = steps.next() else { return };
        matrix.step(block);
    }

    let mut pairs = Vec::from_iter(matrix.diagonal.into_iter().zip(matrix.vectors));
    pairs.sort_by(|(x, _), (y, _)| x.total_cmp(y));
    let packed = |(value, vector): (f64, Vec<f64>)| {
        let sign = leading_sign(&vector);
        vector.into_iter().map(|x| x * sign).chain([libm::scalbn(value, exponent)]).collect()
    };
    store(&pairs.into_iter().map(packed).collect(), result);
}

impl Tridiagonal {
    #[inline(always)]
    fn of(mut a: Columns) -> Tridiagonal {
        let n = a.len();
        let (mut reflections, mut beside) = (Vec::new(), Vec::new());
        for rest in 1..n {
            let (reflection, first) = Reflection::clearing(&a[rest - 1][rest..]);
            // Reflecting both sides is an update of rank two.
            let Reflection { vector, weight } = &reflection;
            let mut other = Vec::with_capacity(n - rest);
            for column in &a[rest..] {
                other.push(weight * dot(&column[rest..], vector));
            }
            let overlap = weight / 2.0 * dot(&other, vector);
            add_multiple(&mut other, -overlap, vector);
            for (number, column) in a[rest..].iter_mut().enumerate() {
                add_multiple(&mut column[rest..], -other[number], vector);
                add_multiple(&mut column[rest..], -vector[number], &other);
            }
            reflections.push(reflection);
            beside.push(first);
        }
        let diagonal = (0..n).map(|k| a[k][k]).collect();
        Tridiagonal { diagonal, beside, vectors: product(&reflections, [n, n]) }
    }

    /// One shifted QR step on a block, which chases a bulge down it.
    #[inline(always)]
    fn step(&mut self, [first, last]: [usize; 2]) {
        let Tridiagonal { diagonal: d, beside: e, vectors } = self;
        let mut x = d[first] - shift(d[last - 1], e[last - 1], d[last]);
        let mut bulge = e[first];
        for k in first..last {
            let (rotation, length) = Rotation::clearing(x, bulge);
            if k > first {
                e[k - 1] = length;
            }
            let (left, right) = (rotation.of(d[k], e[k]), rotation.of(e[k], d[k + 1]));
            (d[k], e[k]) = rotation.of(left.0, right.0);
            (_, d[k + 1]) = rotation.of(left.1, right.1);
            if k + 1 < last {
                (bulge, e[k + 1]) = rotation.of(0.0, e[k + 1]);
            }
            x = e[k];
            rotation.apply(vectors, [k, k + 1]);
        }
    }
}
