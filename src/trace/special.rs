//! Special functions, written in other ops so that they fuse and have Exact's bits everywhere.
//!
//! Each formula is part of those bits, so none may change. A branch that is not taken gets a harmless
//! operand, as its derivative would otherwise be zero times infinity.

use super::{Operand, Value};
use crate::DType;
use std::f64::consts::{FRAC_2_SQRT_PI, PI};

/// The logarithms of pi and of two pi.
const LOG_PI: f64 = 1.144_729_885_849_400_2;
const LOG_TAU: f64 = 1.837_877_066_409_345_6;

/// The Bernoulli numbers B2, B4 and so on, which make the asymptotic series of `lgamma` and `digamma`.
const BERNOULLI: [f64; 8] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
];

/// Chebyshev fits of `(1 + 2 x) exp(x^2) erfc(x)` in `(x - 4) / (x + 4)`, for `x` from 0.5 to 29. They
/// begin with the highest power, and are within 2e-8 and 1e-18.
#[rustfmt::skip]
const ERFC_SINGLE: [f64; 11] = [
    -0.0005040241740183793, 0.004670311582773039, -0.016364548827583578, 0.03738963803253841,
    -0.06628027871776421, 0.09367403356324062, -0.10104566103841514, 0.06810337400198384,
    0.01537995115042296, -0.13962130652349813, 1.2329951167051982,
];
#[rustfmt::skip]
const ERFC_DOUBLE: [f64; 23] = [
    2.0848005137277172e-09, -9.554151677556293e-09, -1.8738290193279695e-08, 1.0297359443843089e-07,
    7.582367825183789e-08, -8.191589341551399e-07, 2.9283349743905523e-07, 5.706253605486592e-06,
    -1.1221537377297103e-05, -2.4397955606753217e-05, 0.00015062151873458402, -0.0001992569925681613,
    -0.0007577732567716298, 0.005031970023051904, -0.01619773406181613, 0.037167515533348405,
    -0.06633036581191834, 0.09373283499855864, -0.10103906603631597, 0.06809705425468784,
    0.015379652102619922, -0.13962111684056247, 1.2329951186255526,
];
/// From here on `erfc` is zero, even in f64.
const ERFC_END: f64 = 28.0;

/// How far a dtype needs each method taken.
struct Precision {
    /// The asymptotic series serve from this operand on, with so many terms.
    shift: u8,
    terms: usize,
    erfc: &'static [f64],
    /// The steps of Halley's method for `erfinv`, each of which triples the right digits.
    steps: usize,
}

impl Precision {
    fn of(x: Value<'_>) -> Precision {
        match x.dtype() {
            DType::F64 => Precision { shift: 10, terms: 8, erfc: &ERFC_DOUBLE, steps: 3 },
            _ => Precision { shift: 4, terms: 4, erfc: &ERFC_SINGLE, steps: 2 },
        }
    }
}

impl<'t> Value<'t> {
    /// The angle of the point `(x, self)`, from `-pi` to `pi`, as C's `atan2` gives it.
    #[track_caller]
    pub fn atan2(self, x: impl Operand<'t>) -> Value<'t> {
        let x = self.beside(x);
        self.tracer.op("atan2", &[self, x], || {
            require!(self.dtype() == x.dtype(), "the dtypes differ; cast one operand");
            let shape = (self + x).shape();
            let (y, x) = (self.widened()?.broadcast(&shape), x.widened()?.broadcast(&shape));
            // Two zeros and two infinities have no quotient.
            let slope = y.abs().equal(x.abs()).select(y.abs().sign(), (y / x).abs());
            let angle = is_negative(x).select(PI - slope.atan(), slope.atan());
            let angle = is_negative(y).select(-angle, angle);
            let angle = angle.with_jvp([y, x], |_, [y, x], [dy, dx]| {
                let size = x.abs().maximum(y.abs()).stop_gradient();
                let (x, y) = (x / size, y / size);
                (dy * x - dx * y) / ((x * x + y * y) * size)
            });
            Ok(angle.cast(self.dtype()))
        })
    }

    /// The logarithm of the gamma function's magnitude. It is infinite at zero and the negative whole
    /// numbers.
    #[track_caller]
    pub fn lgamma(self) -> Value<'t> {
        self.special("lgamma", |x| {
            let is_reflected = x.less_equal(0.0);
            let direct = positive_lgamma(is_reflected.select(1.0 - x, x));
            let reflected = LOG_PI - (fraction(x) * PI).sin().abs().log() - direct;
            let y =
                (x.equal(1.0) | x.equal(2.0)).select(0.0, is_reflected.select(reflected, direct));
            let y = x.abs().equal(f64::INFINITY).select(f64::INFINITY, y);
            y.with_jvp([x], |_, [x], [dx]| dx * x.digamma())
        })
    }

    /// The derivative of [`lgamma`](Value::lgamma). It is NaN at the negative whole numbers.
    #[track_caller]
    pub fn digamma(self) -> Value<'t> {
        self.special("digamma", |x| {
            let is_reflected = x.less(0.0);
            let direct = positive_digamma(is_reflected.select(1.0 - x, x));
            let angle = is_reflected.select(fraction(x), 0.5) * PI;
            let reflected =
                angle.equal(0.0).select(f64::NAN, direct - PI * angle.cos() / angle.sin());
            is_reflected.select(reflected, direct)
        })
    }

    /// `1 - erf(x)`, accurate where it is tiny.
    #[track_caller]
    pub fn erfc(self) -> Value<'t> {
        self.special("erfc", |x| {
            erfc(x).with_jvp([x], |_, [x], [dx]| dx * ((-(x * x)).exp() * -FRAC_2_SQRT_PI))
        })
    }

    /// The inverse of [`erf`](Value::erf). It is infinite at -1 and 1, and NaN beyond them.
    #[track_caller]
    pub fn erfinv(self) -> Value<'t> {
        self.special("erfinv", |y| {
            let size = y.abs();
            let x = (0..Precision::of(y).steps).fold(rough_erfinv(size), |x, _| {
                let excess = x.less(0.5).select(x.erf() - size, (1.0 - size) - erfc_tail(x));
                let step = excess * (x * x).exp() * (1.0 / FRAC_2_SQRT_PI);
                x - step / (1.0 + x * step)
            });
            let x = size.equal(1.0).select(f64::INFINITY, x);
            let x = y.equal(0.0).select(y, y.sign() * x);
            x.with_jvp([y], |x, _, [dy]| dy * ((x * x).exp() * (1.0 / FRAC_2_SQRT_PI)))
        })
    }

    /// Records a function that half types compute in f32.
    #[track_caller]
    fn special(self, name: &str, function: impl FnOnce(Value<'t>) -> Value<'t>) -> Value<'t> {
        self.tracer.op(name, &[self], || Ok(function(self.widened()?).cast(self.dtype())))
    }
}

/// Whether the sign bit of a number is set.
fn is_negative(x: Value<'_>) -> Value<'_> {
    x.less(0.0) | (1.0 / x).less(0.0)
}

/// What is left beside the nearest whole number. It is exact, which `x * pi` would not be.
fn fraction(x: Value<'_>) -> Value<'_> {
    x - x.round()
}

/// The polynomial with these coefficients, from the highest power down.
fn horner(x: Value<'_>, mut coefficients: impl Iterator<Item = f64>) -> Value<'_> {
    let first = x.beside(coefficients.next().unwrap_or(0.0));
    coefficients.fold(first, |sum, coefficient| sum * x + coefficient)
}

/// The sum of `weight(2 k) * B(2 k) / x^(2 k - 2)`, from `k = 1` on.
fn bernoulli_series(x: Value<'_>, weight: impl Fn(f64) -> f64) -> Value<'_> {
    let coefficient = |k: usize| BERNOULLI[k] * weight(2.0 * (k + 1) as f64);
    let inverse = 1.0 / x;
    horner(inverse * inverse, (0..Precision::of(x).terms).rev().map(coefficient))
}

/// Stirling's series. A small operand is first moved up, by `gamma(x + 1) = x gamma(x)`.
fn positive_lgamma(x: Value<'_>) -> Value<'_> {
    let shift = Precision::of(x).shift;
    let is_small = x.less(f64::from(shift));
    let z = is_small.select(x + f64::from(shift), x);
    let series = bernoulli_series(z, |order| 1.0 / (order * (order - 1.0))) / z;
    let stirling = (z - 0.5) * (z.log() - 1.0) + (series + (LOG_TAU - 1.0) / 2.0);
    let rising = (1..shift).fold(x, |product, step| product * (x + f64::from(step)));
    stirling - is_small.select(rising.log(), 0.0)
}

fn positive_digamma(x: Value<'_>) -> Value<'_> {
    let shift = Precision::of(x).shift;
    let is_small = x.less(f64::from(shift));
    let z = is_small.select(x + f64::from(shift), x);
    let asymptotic = z.log() - (bernoulli_series(z, |order| 1.0 / order) / z + 0.5) / z;
    let steps = (1..shift).rev().fold(x.beside(0.0), |sum, step| sum + 1.0 / (x + f64::from(step)));
    asymptotic - is_small.select(steps + 1.0 / x, 0.0)
}

fn erfc(x: Value<'_>) -> Value<'_> {
    x.less(0.5).select(1.0 - x.erf(), erfc_tail(x))
}

/// `erfc` from 0.5 on.
fn erfc_tail(x: Value<'_>) -> Value<'_> {
    let x = x.minimum(ERFC_END);
    let fit = horner((x - 4.0) / (x + 4.0), Precision::of(x).erfc.iter().copied());
    // The exponential would magnify the rounding of `x * x`. A number of 11 bits has an exact square.
    let coarse = (x * 64.0).floor() / 64.0;
    fit / (1.0 + 2.0 * x) * ((coarse - x) * (coarse + x)).exp() * (-(coarse * coarse)).exp()
}

/// Winitzki's formula, which is within 0.2% for `y` from zero to one. Its difference of roots is written
/// as a quotient where they would cancel.
fn rough_erfinv(y: Value<'_>) -> Value<'_> {
    const A: f64 = 0.147;
    let logarithm = ((1.0 - y) * (1.0 + y)).log();
    let middle = 2.0 / (PI * A) + logarithm / 2.0;
    let rest = (logarithm / A).abs();
    (rest / ((middle * middle + rest).sqrt() + middle)).sqrt()
}
