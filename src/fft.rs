//! Discrete Fourier transforms over any axes and lengths, with NumPy's signs and scales.
//!
//! A complex tensor is a pair of real ones, `[real, imaginary]`.
//!
//! ```
//! use gradloom::fft::{irfft, rfft};
//!
//! gradloom::trace(|t| {
//!     let signal = t.input("signal", gradloom::DType::F32, [8, 1000]);
//!     let is_low = t.arange(501).less(50);
//!     let filtered = rfft(signal, [-1]).map(|part| is_low.select(part, 0.0));
//!     t.output("smooth", irfft(filtered, [-1], 1000));
//! })?;
//! # Ok::<(), gradloom::Error>(())
//! ```

use crate::Value;
use crate::trace::require;
use gradloom_ir::Fourier;

type Pair<'t> = [Value<'t>; 2];

/// `y[k] = sum of x[j] * exp(-2 pi i j k / n)` along each of `axes`.
#[track_caller]
pub fn fft<'t>(x: Pair<'t>, axes: impl AsRef<[isize]>) -> Pair<'t> {
    transform("fft", &x, axes.as_ref(), |x, axes| Ok(forward([x[0], x[1]], axes)))
}

/// The inverse of [`fft`], which divides by each axis's length.
#[track_caller]
pub fn ifft<'t>(x: Pair<'t>, axes: impl AsRef<[isize]>) -> Pair<'t> {
    transform("ifft", &x, axes.as_ref(), |x, axes| Ok(backward([x[0], x[1]], axes)))
}

/// [`fft`] of a real tensor. The last of `axes` keeps only `n / 2 + 1` results, as the others mirror
/// them.
#[track_caller]
pub fn rfft<'t>(x: Value<'t>, axes: impl AsRef<[isize]>) -> Pair<'t> {
    transform("rfft", &[x], axes.as_ref(), |x, axes| {
        let (&halved, others) = axes.split_last().ok_or("it needs an axis")?;
        Ok(forward(along(Fourier::Real, x, halved), others))
    })
}

/// The inverse of [`rfft`], where the last of `axes` had this `length`.
#[track_caller]
pub fn irfft<'t>(x: Pair<'t>, axes: impl AsRef<[isize]>, length: usize) -> Value<'t> {
    let [real] = transform("irfft", &x, axes.as_ref(), |x, axes| {
        let (&halved, others) = axes.split_last().ok_or("it needs an axis")?;
        let bins = x[0].dim(halved);
        require!(length > 0, "the length is zero");
        require!(
            bins == Fourier::Real.bins(length),
            "{bins} frequencies come from a length of {} or {}, not {length}",
            2 * bins - 2,
            2 * bins - 1
        );
        let [real, imaginary] = backward([x[0], x[1]], others).map(|x| x.transpose(halved, -1));
        // Each frequency stands for its mirror image too, but for those that are their own.
        let frequency = real.tracer().arange(bins);
        let is_own = frequency.equal(0) | (frequency * 2).equal(length as i64);
        let doubled = [is_own.select(real, real * 2.0), is_own.select(0.0, imaginary * 2.0)];
        let [real, _] = backward(doubled.map(|x| x.pad(-1, 0, length - bins, 0.0)), &[-1]);
        Ok([real.transpose(halved, -1)])
    });
    real
}

/// Records a transform, which `build` makes from valid operands in the dtype that they are summed in.
#[track_caller]
fn transform<'t, const N: usize>(
    name: &str,
    parts: &[Value<'t>],
    axes: &[isize],
    build: impl FnOnce(&[Value<'t>], &[isize]) -> Result<[Value<'t>; N], String>,
) -> [Value<'t>; N] {
    let (x, t) = (parts[0], parts[0].tracer());
    let results = t.attempt(name, parts, || {
        require!(parts.iter().all(|part| part.ty() == x.ty()), "the two parts differ");
        let mut positions = axes.iter().map(|&axis| x.axis(axis)).collect::<Result<Vec<_>, _>>()?;
        positions.sort_unstable();
        require!(positions.is_sorted_by(|a, b| a < b), "an axis is named twice");
        require!(x.ty().extent(&positions) > 0, "an axis is empty");
        let wide = parts.iter().map(|part| part.widened()).collect::<Result<Vec<_>, _>>()?;
        Ok(build(&wide, axes)?.map(|y| y.cast(x.dtype())))
    });
    results.unwrap_or_else(|| [t.stand_in(); N])
}

fn along<'t>(op: Fourier, parts: &[Value<'t>], axis: isize) -> Pair<'t> {
    let operands = Vec::from_iter(parts.iter().map(|part| part.transpose(axis, -1).expr()));
    op.of(&operands).map(|y| parts[0].tracer().value(y).transpose(axis, -1))
}

fn forward<'t>(x: Pair<'t>, axes: &[isize]) -> Pair<'t> {
    axes.iter().fold(x, |x, &axis| along(Fourier::Complex, &x, axis))
}

/// Swapping the parts before and after a transform turns it round.
fn backward<'t>([real, imaginary]: Pair<'t>, axes: &[isize]) -> Pair<'t> {
    let count: usize = axes.iter().map(|&axis| real.dim(axis)).product();
    let [imaginary, real] = forward([imaginary, real], axes);
    [real, imaginary].map(|x| if count == 1 { x } else { x / count as f64 })
}
