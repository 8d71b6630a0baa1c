//! What the two iterations share: matrices as columns of f64s, reflections and rotations.

use super::Real;

/// An iteration takes about two steps for each value. LAPACK gives up after as many as this.
pub(super) const MOST_STEPS_A_VALUE: usize = 30;

pub(super) type Columns = Vec<Vec<f64>>;

/// The columns of a matrix, scaled so that no square overflows, and the power of two that undoes
/// that. It is `None` unless every element is finite.
pub(super) fn scaled(
    [m, n]: [usize; 2],
    element: impl Fn(usize, usize) -> f64,
) -> Option<(Columns, i32)> {
    let column = |column| (0..m).map(|row| element(row, column)).collect();
    let mut columns: Columns = (0..n).map(column).collect();
    let sizes = columns.iter().flatten().map(|x| x.abs());
    let greatest = sizes.max_by(f64::total_cmp).filter(|x| x.is_finite())?;
    let (_, exponent) = libm::frexp(greatest);
    columns.iter_mut().flatten().for_each(|x| *x = libm::scalbn(*x, -exponent));
    Some((columns, exponent))
}

/// Eight partial sums, which vectorise.
#[inline(always)]
pub(super) fn dot(xs: &[f64], ys: &[f64]) -> f64 {
    let mut lanes = [0.0; 8];
    let ((xs, last_xs), (ys, last_ys)) = (xs.as_chunks::<8>(), ys.as_chunks::<8>());
    for (xs, ys) in xs.iter().zip(ys) {
        (0..8).for_each(|lane| lanes[lane] += xs[lane] * ys[lane]);
    }
    let last = last_xs.iter().zip(last_ys).map(|(x, y)| x * y);
    lanes.into_iter().chain(last).fold(0.0, |sum, term| sum + term)
}

/// `ys += factor * xs`.
#[inline(always)]
pub(super) fn add_multiple(ys: &mut [f64], factor: f64, xs: &[f64]) {
    ys.iter_mut().zip(xs).for_each(|(y, x)| *y += factor * x);
}

/// `I - weight * vector * vector'`, on the last elements of a column.
pub(super) struct Reflection {
    pub vector: Vec<f64>,
    pub weight: f64,
}

impl Reflection {
    /// The one that leaves only a first element of `x`, and that element.
    pub fn clearing(x: &[f64]) -> (Reflection, f64) {
        // Smaller squares have lost bits, and are far below a rounding of the scaled matrix.
        const NEGLIGIBLE: f64 = f64::MIN_POSITIVE / f64::EPSILON;
        if dot(&x[1..], &x[1..]) < NEGLIGIBLE {
            return (Reflection { vector: vec![0.0; x.len()], weight: 0.0 }, x[0]);
        }
        let first = -dot(x, x).sqrt().copysign(x[0]);
        let lead = x[0] - first;
        let vector = [1.0].into_iter().chain(x[1..].iter().map(|x| x / lead)).collect();
        (Reflection { vector, weight: -lead / first }, first)
    }

    #[inline(always)]
    pub fn apply(&self, column: &mut [f64]) {
        let start = column.len() - self.vector.len();
        let factor = -self.weight * dot(&self.vector, &column[start..]);
        add_multiple(&mut column[start..], factor, &self.vector);
    }
}

/// The first `n` columns of the product of some reflections, each shorter than the last.
#[inline(always)]
pub(super) fn product(reflections: &[Reflection], [m, n]: [usize; 2]) -> Columns {
    let mut columns = vec![vec![0.0; m]; n];
    for (number, column) in columns.iter_mut().enumerate() {
        column[number] = 1.0;
        for reflection in reflections.iter().rev().filter(|own| m - own.vector.len() <= number) {
            reflection.apply(column);
        }
    }
    columns
}

/// A Givens rotation.
#[derive(Clone, Copy)]
pub(super) struct Rotation {
    cosine: f64,
    sine: f64,
}

impl Rotation {
    /// The one that takes `(x, y)` to `(length, 0)`, and that length.
    pub fn clearing(x: f64, y: f64) -> (Rotation, f64) {
        match libm::hypot(x, y) {
            0.0 => (Rotation { cosine: 1.0, sine: 0.0 }, 0.0),
            length => (Rotation { cosine: x / length, sine: y / length }, length),
        }
    }

    #[inline(always)]
    pub fn of(self, x: f64, y: f64) -> (f64, f64) {
        (self.cosine * x + self.sine * y, self.cosine * y - self.sine * x)
    }

    #[inline(always)]
    pub fn apply(self, columns: &mut Columns, pair: [usize; 2]) {
        let [xs, ys] = columns.get_disjoint_mut(pair).expect("they are two of the columns");
        xs.iter_mut().zip(ys).for_each(|(x, y)| (*x, *y) = self.of(*x, *y));
    }
}

/// The first and last position of the last block that is not yet diagonal, in a matrix with one
/// band `beside` its `diagonal`. An element of the band that no longer counts becomes zero.
pub(super) fn last_block(diagonal: &[f64], beside: &mut [f64]) -> Option<[usize; 2]> {
    for (x, pair) in beside.iter_mut().zip(diagonal.windows(2)) {
        // The last term ends a block whose elements are all far below those of the scaled matrix.
        if x.abs() <= f64::EPSILON * (pair[0].abs() + pair[1].abs() + f64::EPSILON) {
            *x = 0.0;
        }
    }
    let last = beside.iter().rposition(|&x| x != 0.0)? + 1;
    Some([beside[..last].iter().rposition(|&x| x == 0.0).map_or(0, |zero| zero + 1), last])
}

/// Wilkinson's shift: the eigenvalue of `[[a, b], [b, c]]` that is nearer to `c`.
pub(super) fn shift(a: f64, b: f64, c: f64) -> f64 {
    let half_gap = (a - c) / 2.0;
    c - b * (b / (half_gap + libm::hypot(half_gap, b).copysign(half_gap)))
}

/// The sign that makes positive the first element of the greatest magnitude.
pub(super) fn leading_sign(column: &[f64]) -> f64 {
    column.iter().rev().max_by(|x, y| x.abs().total_cmp(&y.abs())).map_or(1.0, |x| x.signum())
}

/// Writes some columns as a row-major matrix.
pub(super) fn store<T: Real>(columns: &Columns, result: &mut [T]) {
    for (number, row) in result.chunks_mut(columns.len()).enumerate() {
        row.iter_mut().zip(columns).for_each(|(x, column)| *x = T::of(column[number]));
    }
}
