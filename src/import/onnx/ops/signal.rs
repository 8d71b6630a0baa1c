//! Fourier transforms, their windows, and mel filters. A last axis of two holds a complex number.

use super::super::node::{axis, count};
use super::{Node, Outcome};
use crate::DType::{F32, F64};
use crate::fft::{fft, ifft, irfft, rfft};
use crate::trace::require;
use crate::{Pool, Value};
use gradloom_ir::{Reduction, Scalar};
use std::f64::consts::TAU;

/// The most filters of `MelWeightMatrix`, whose edges are listed at import. Speech models use 80 to 128.
const MOST_FILTERS: usize = 1 << 16;

/// The real and the imaginary part of `x`. A real signal has only the first.
fn parts(x: Value<'_>) -> Outcome<(Value<'_>, Option<Value<'_>>)> {
    require!(
        x.rank() >= 2 && (1..=2).contains(&x.dim(-1)),
        "the last axis must have length 1 or 2"
    );
    Ok((x.at(-1, 0), (x.dim(-1) == 2).then(|| x.at(-1, 1))))
}

fn pair<'t>(real: Value<'t>, imaginary: Option<Value<'t>>) -> [Value<'t>; 2] {
    [real, imaginary.unwrap_or_else(|| real.tracer().full(real.dtype(), real.shape(), 0.0))]
}

/// The transform along `axis`, of which one side is the first half and one more.
fn forward<'t>(x: Value<'t>, axis: isize, is_one_sided: bool) -> Outcome<Value<'t>> {
    let spectrum = match parts(x)? {
        (real, None) if is_one_sided => rfft(real, [axis]),
        _ if is_one_sided => return Err("a complex signal has no one-sided transform".into()),
        (real, imaginary) => fft(pair(real, imaginary), [axis]),
    };
    Ok(x.tracer().stack(&spectrum, -1))
}

pub fn dft<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let named = match n.optional(2) {
        Some(_) => n.scalar(2)?.to_i64(),
        None => n.or("axis", if n.opset < 20 { 1 } else { -2 })?,
    };
    let axis = axis(named, x.rank())? as isize;
    require!(axis + 1 < x.rank() as isize, "the last axis holds the parts of complex numbers");
    let (is_inverse, is_one_sided) = (n.or("inverse", false)?, n.or("onesided", false)?);
    let given = n.optional(1).map(|_| count(n.scalar(1)?.to_i64())).transpose()?;
    let fitted =
        |length: usize| x.pad(axis, 0, length.saturating_sub(x.dim(axis)), 0).slice(axis, ..length);
    if is_inverse && is_one_sided {
        let length = given.unwrap_or(2 * x.dim(axis).saturating_sub(1));
        let (real, imaginary) = parts(fitted(length / 2 + 1))?;
        return Ok(irfft(pair(real, imaginary), [axis], length).unsqueeze(-1));
    }
    let x = given.map_or(x, fitted);
    if !is_inverse {
        return forward(x, axis, is_one_sided);
    }
    let (real, imaginary) = parts(x)?;
    Ok(n.t.stack(&ifft(pair(real, imaginary), [axis]), -1))
}

pub fn stft<'t>(n: &Node<'_, 't>, signal: Value<'t>) -> Outcome<Value<'t>> {
    // PyTorch exports a real signal without its last axis.
    let signal = if signal.rank() == 2 { signal.unsqueeze(-1) } else { signal };
    let [_, samples, _] = signal.dims();
    let window = n.optional(2);
    let length = match n.optional(3) {
        Some(_) => count(n.scalar(3)?.to_i64())?,
        None => window.map_or(samples, |window| window.dim(0)),
    };
    require!(window.is_none_or(|own| own.shape() == [length]), "the window must be [{length}]");
    let sliding = Pool::new([length]).stride([count(n.scalar(1)?.to_i64())?]);
    let (frames, _) = sliding.windows(signal.transpose(1, 2), Reduction::Sum)?;
    let frames = window.map_or(frames, |window| frames * window).permute([0, 2, 3, 1]);
    forward(frames, 2, n.or("onesided", true)?)
}

/// A window that is a sum of cosines, with these `weights` from the constant one up.
pub fn window<'t>(n: &Node<'_, 't>, weights: &[f64]) -> Outcome<Value<'t>> {
    let size = count(n.scalar(0)?.to_i64())?;
    let period = size as f64 - if n.or("periodic", true)? { 0.0 } else { 1.0 };
    let angles = n.t.arange(size).cast(F64) * (TAU / period);
    let terms = weights.iter().zip(0..).map(|(&weight, turns)| (angles * turns).cos() * weight);
    let sum = terms.reduce(|a, b| a + b).ok_or("a window needs a weight")?;
    Ok(sum.cast(n.dtype("output_datatype")?.unwrap_or(F32)))
}

pub fn hamming<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let alpha = if n.opset < 29 { 25.0 / 46.0 } else { 0.54 };
    window(n, &[n.or("alpha", alpha)?, -n.or("beta", 1.0 - alpha)?])
}

/// Triangles whose corners are whole bins, evenly spaced on the mel scale.
pub fn mel_weights<'t>(n: &Node<'_, 't>) -> Outcome<Value<'t>> {
    let filters = count(n.scalar(0)?.to_i64())?;
    require!(filters <= MOST_FILTERS, "it has more than the limit of {MOST_FILTERS} filters");
    let length = count(n.scalar(1)?.to_i64())?;
    let rate = n.scalar(2)?.to_f64();
    // The scale's factor cancels, which leaves its corner at 700 Hz.
    let mel = |hertz: Scalar| (hertz.to_f64() / 700.0).ln_1p();
    let (low, high) = (mel(n.scalar(3)?), mel(n.scalar(4)?));
    let corner = |number: usize| {
        let hertz = 700.0 * (low + number as f64 * (high - low) / (filters + 2) as f64).exp_m1();
        Scalar::float(F64, ((length + 1) as f64 * hertz / rate).floor())
    };
    let corners = n.vector(F64, (0..filters + 2).map(corner));
    let [left, centre, right] = [0, 1, 2].map(|first| corners.slice(0, first..first + filters));
    let bins = n.t.arange(length / 2 + 1).cast(F64).unsqueeze(1);
    let slope = bins
        .less(centre)
        .select((bins - left) / (centre - left), (right - bins) / (right - centre));
    let weights = bins.equal(centre).select(1.0, slope.maximum(0.0));
    Ok(weights.cast(n.dtype("output_datatype")?.unwrap_or(F32)))
}
