//! The discrete Fourier transform along the last axis.
//!
//! The decomposition fixes Exact's bits, so it must never change:
//!
//! | Length | Is |
//! |---|---|
//! | Short, or a small prime | Products with the transform's matrix |
//! | A larger prime | Bluestein's convolution, by transforms of a power of two |
//! | Any other | Cooley and Tukey's two shorter transforms |

use crate::infer::{along, require};
use crate::{Array, Composite, Contraction, Edge, Expr, Op, Scalar, Span, Type};
use std::f64::consts::TAU;

/// Up to this length, a product costs less than the passes over memory of two shorter transforms.
const SHORT: usize = 64;
/// The same for a prime, whose convolution takes transforms of up to four times the length.
const SMALL_PRIME: usize = 256;
/// A power of two of this size has a kernel that repays a pass of its own.
const LEAST_POWER: usize = 16;

/// `y[k] = sum of x[j] * exp(-2 pi i j k / n)`. The results are its real and imaginary parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fourier {
    /// `(real, imaginary)`.
    Complex,
    /// `(x)`: only the first `n / 2 + 1` results, as the others mirror them.
    Real,
}

/// The real and imaginary parts.
type Pair<'b> = [Expr<'b>; 2];

impl Fourier {
    /// Appends the op, and gives both results.
    pub fn of<'b>(self, args: &[Expr<'b>]) -> Pair<'b> {
        let node = args[0].builder.add(Op::Composite(Composite::Fourier(self)), args);
        [0, 1].map(|index| node.result(index))
    }

    /// The adjoint of the complex transform, which is `n` times its inverse. Swapping a number's
    /// parts conjugates it, but for a factor.
    pub fn adjoint([real, imaginary]: Pair<'_>) -> Pair<'_> {
        let [imaginary, real] = Fourier::Complex.of(&[imaginary, real]);
        [real, imaginary]
    }

    /// The results of one line of `n` terms.
    pub fn bins(self, n: usize) -> usize {
        match self {
            Fourier::Complex => n,
            Fourier::Real => n / 2 + 1,
        }
    }

    /// The definition of both results.
    pub fn decompose<'b>(self, args: &[Expr<'b>]) -> Pair<'b> {
        let ty = args[0].ty();
        let last = ty.rank() - 1;
        let [count, n, _] = ty.around(last);
        let bins = self.bins(n);
        let lines = |x: &Expr<'b>| x.cast(ty.dtype.accumulator()).reshape(&[count, n]);
        let parts = Vec::from_iter(args.iter().map(lines));
        let factor = first_factor(n);
        let results = match parts[..] {
            _ if n <= SHORT || (factor == 1 && n <= SMALL_PRIME) => by_matrix(&parts, bins),
            [real, imaginary] if factor == 1 => bluestein([real, imaginary]),
            [real, imaginary] => cooley_tukey([real, imaginary], factor),
            _ => Fourier::Complex.of(&[parts[0], parts[0].like(0.0)]),
        };
        let shape = ty.with_length(last, bins).shape;
        results.map(|y| y.slice(1, Span::new(0, bins)).reshape(&shape).cast(ty.dtype))
    }

    pub(crate) fn infer(self, operands: &[&Type]) -> Result<Type, String> {
        let arity = 1 + usize::from(self == Fourier::Complex);
        require!(operands.len() == arity, "it does not take {} operands", operands.len());
        let x = operands[0];
        require!(operands[arity - 1] == x, "the imaginary part must be {x}");
        let last = x.rank().saturating_sub(1);
        require!(along(x, last)?.shape[last] > 0, "the axis is empty");
        Ok(x.with_length(last, self.bins(x.shape[last])))
    }
}

/// `exp(-2 pi i k / n)`. It is exact at each quarter turn.
pub fn unit_root(k: usize, n: usize) -> [f64; 2] {
    let (quarters, n) = (4 * (k % n) as i64, n as i64);
    let nearest = (quarters + n / 2) / n;
    let (sine, cosine) = libm::sincos(TAU * ((quarters - nearest * n) as f64 / (4 * n) as f64));
    match nearest % 4 {
        0 => [cosine, -sine],
        1 => [-sine, -cosine],
        2 => [-cosine, sine],
        _ => [sine, cosine],
    }
}

/// The length of the first of two shorter transforms, or one if `n` is prime.
fn first_factor(n: usize) -> usize {
    let power = 1 << n.trailing_zeros();
    if (LEAST_POWER..n).contains(&power) {
        return n / power;
    }
    (1..=n.isqrt()).rfind(|&factor| n.is_multiple_of(factor)).unwrap_or(1)
}

/// A complex matrix in the dtype of `like`.
fn constant<'b>(
    like: Expr<'b>,
    [rows, columns]: [usize; 2],
    element: impl Fn(usize, usize) -> [f64; 2],
) -> Pair<'b> {
    let ty = Type::new(like.dtype(), &[rows, columns]);
    let elements =
        Vec::from_iter((0..rows * columns).map(|at| element(at / columns, at % columns)));
    [0, 1].map(|part| {
        let scalars = elements.iter().map(|element| Scalar::float(ty.dtype, element[part]));
        like.builder.add(Op::Constant(Array::from_scalars(ty.clone(), scalars)), &[])
    })
}

fn times<'b>([a, b]: Pair<'b>, [c, d]: Pair<'b>) -> Pair<'b> {
    [a * c - b * d, a * d + b * c]
}

fn by_matrix<'b>(parts: &[Expr<'b>], bins: usize) -> Pair<'b> {
    let n = parts[0].shape()[1];
    let roots = constant(parts[0], [n, bins], |j, k| unit_root(j * k, n));
    let products = |x: Expr<'b>| roots.map(|root| x.dot(Contraction::matmul(2, false), root));
    let [real, imaginary] = products(parts[0]);
    match parts.get(1).map(|&x| products(x)) {
        Some([by_cosines, by_sines]) => [real - by_sines, imaginary + by_cosines],
        None => [real, imaginary],
    }
}

/// Each line is a matrix of so many `rows`, whose columns and then rows are transformed.
fn cooley_tukey(x: Pair<'_>, rows: usize) -> Pair<'_> {
    let [count, n] = x[0].sides();
    let columns = n / rows;
    let down = Fourier::Complex.of(&x.map(|x| x.reshape(&[count, rows, columns]).transposed()));
    let twiddled = times(down, constant(x[0], [columns, rows], |j, k| unit_root(j * k, n)));
    let across = Fourier::Complex.of(&twiddled.map(Expr::transposed));
    across.map(|y| y.transposed().reshape(&[count, n]))
}

/// As `2 j k = j^2 + k^2 - (k - j)^2`, the transform is a convolution between two chirps.
fn bluestein(x: Pair<'_>) -> Pair<'_> {
    let n = x[0].sides()[1];
    let padded = (2 * n - 1).next_power_of_two();
    let chirp = |j: usize| unit_root(((j as u64).pow(2) % (2 * n as u64)) as usize, 2 * n);
    let filter = constant(x[0], [1, padded], |_, j| match j.min(padded - j) {
        distance if distance < n => [chirp(distance)[0], -chirp(distance)[1]],
        _ => [0.0; 2],
    });
    let chirp = constant(x[0], [1, n], |_, j| chirp(j));

    let edge = Edge { before: 0, after: padded - n, between: 0 };
    let signal = times(x, chirp).map(|x| x.pad(1, edge, Scalar::integer(x.dtype(), 0)));
    let filter = Fourier::Complex.of(&filter).map(|x| x / padded as f64);
    let convolved = Fourier::adjoint(times(Fourier::Complex.of(&signal), filter));
    times(convolved.map(|y| y.columns(0..n)), chirp)
}
