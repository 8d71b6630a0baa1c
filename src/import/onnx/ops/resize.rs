//! Resize, in all its modes.

use super::super::node::{axes, count};
use super::{Node, Outcome, along, real};
use crate::trace::{Filter, require};
use crate::{DType, Value};
use gradloom_ir::Scalar;

/// Each tap of an antialiasing filter is a node.
const MOST_STRETCH: f64 = 1024.0;

/// How one axis changes.
#[derive(Clone, Copy)]
struct Change {
    old: f64,
    new: f64,
    scale: f64,
    /// The part of the axis that is cropped out, as shares of it.
    region: [f64; 2],
}

/// The place in the old axis of a position in the new one.
type Transformation = fn(Change, f64) -> f64;

const TRANSFORMATIONS: [(&str, Transformation); 7] = [
    ("half_pixel", half_pixel),
    ("half_pixel_symmetric", |c, at| half_pixel(c, at) + (c.old - c.new / c.scale) / 2.0),
    ("pytorch_half_pixel", |c, at| if c.new > 1.0 { half_pixel(c, at) } else { 0.0 }),
    ("tf_half_pixel_for_nn", |c, at| (at + 0.5) / c.scale),
    ("align_corners", |c, at| at * (c.old - 1.0) / (c.new - 1.0).max(1.0)),
    ("asymmetric", |c, at| at / c.scale),
    ("tf_crop_and_resize", |Change { old, new, region: [start, end], .. }, at| {
        (start + (end - start) * if new > 1.0 { at / (new - 1.0) } else { 0.5 }) * (old - 1.0)
    }),
];

fn half_pixel(change: Change, at: f64) -> f64 {
    (at + 0.5) / change.scale - 0.5
}

type Rounding = fn(f32) -> f32;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", |place| (place - 0.5).ceil()),
    ("round_prefer_ceil", |place| (place + 0.5).floor()),
    ("floor", f32::floor),
    ("ceil", f32::ceil),
];

pub fn resize<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let cubic = Filter::Cubic(n.or("cubic_coeff_a", -0.75)?);
    let filter = n.choice(
        "mode",
        &[("nearest", None), ("linear", Some(Filter::Linear)), ("cubic", Some(cubic))],
    )?;
    let transformation = n.choice(TRANSFORMATION, &TRANSFORMATIONS)?;
    let round = n.choice("nearest_mode", &ROUNDINGS)?;
    let antialiases = n.or("antialias", false)?;
    let excludes = n.or("exclude_outside", false)?;
    let mut y = if filter.is_some() { real(x) } else { x };
    let mut is_inside = None;
    for (axis, change) in changes(n, x)? {
        let stretch =
            if antialiases && filter.is_some() { change.scale.recip().max(1.0) } else { 1.0 };
        require!(
            stretch <= MOST_STRETCH,
            "antialiasing shrinks an axis by {MOST_STRETCH} times at most"
        );
        let place = |position: usize| transformation(change, position as f64);
        let taps = |position: usize| {
            // The scales are f32, so a place that is whole to f32's precision is whole.
            let Some(filter) = filter else {
                return vec![(round(place(position) as f32) as i64, 1.0)];
            };
            let mut taps =
                filter.taps(place(position).clamp(-change.old, 2.0 * change.old), stretch);
            taps.retain(|tap| !excludes || (0..change.old as i64).contains(&tap.0));
            let total: f64 =
                if antialiases || excludes { taps.iter().map(|tap| tap.1).sum() } else { 1.0 };
            taps.into_iter().map(|(position, weight)| (position, weight / total)).collect()
        };
        y = y.resample(axis, change.new as usize, taps)?;
        if crops(n)? {
            let inside =
                |position| (0.0..=change.old as f32 - 1.0).contains(&(place(position) as f32));
            let line = (0..change.new as usize)
                .map(|position| Scalar::integer(DType::Bool, inside(position).into()));
            let line = along(n.vector(DType::Bool, line), y, axis as isize);
            is_inside = Some(is_inside.map_or(line, |others| line & others));
        }
    }
    let outside = n.or("extrapolation_value", 0.0)?;
    let y = is_inside.map_or(y, |is_inside| is_inside.select(y, outside));
    Ok(if y.dtype().is_float() && !x.dtype().is_float() { y.round() } else { y }.cast(x.dtype()))
}

/// `Upsample`, and `Resize` at opset 10. They place a position at itself over the scale.
pub fn upsample<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let is_linear =
        n.choice("mode", &[("nearest", false), ("linear", true), ("bilinear", true)])?;
    let scales: Vec<f64> = match n.fixed(1)? {
        Some(scales) => scales.into_iter().map(Scalar::to_f64).collect(),
        None => n.required("scales")?,
    };
    require!(scales.len() == x.rank(), "it needs a scale for each of {} axes", x.rank());
    let mut y = if is_linear { real(x) } else { x };
    for (axis, scale) in scales.into_iter().enumerate().filter(|(_, scale)| *scale != 1.0) {
        require!(scale > 0.0, "the scale {scale} is not above zero");
        let length = count((x.shape()[axis] as f64 * scale) as f32 as i64)?;
        let round: Rounding = if scale < 1.0 { f32::ceil } else { f32::floor };
        y = y.resample(axis, length, |position| match position as f64 / scale {
            place if is_linear => Filter::Linear.taps(place, 1.0),
            place => vec![(round(place as f32) as i64, 1.0)],
        })?;
    }
    Ok(y.cast(x.dtype()))
}

const TRANSFORMATION: &str = "coordinate_transformation_mode";

fn crops(n: &Node<'_, '_>) -> Outcome<bool> {
    Ok(n.attribute(TRANSFORMATION)? == Some("tf_crop_and_resize"))
}

/// The axes that change.
fn changes(n: &Node<'_, '_>, x: Value<'_>) -> Outcome<Vec<(usize, Change)>> {
    let axes = axes(&n.or("axes", (0..x.rank() as i64).collect::<Vec<_>>())?, x.rank())?;
    let numbers = |position| {
        Outcome::Ok(
            n.fixed(position)?.into_iter().flatten().map(Scalar::to_f64).collect::<Vec<_>>(),
        )
    };
    let scales = numbers(2)?;
    let sizes = numbers(3)?;
    let is_given = [[axes.len(), 0], [0, axes.len()]].contains(&[scales.len(), sizes.len()]);
    require!(
        is_given,
        "it needs either scales or sizes, with a number for each of {} axes",
        axes.len()
    );
    let regions = if crops(n)? {
        numbers(1)?
    } else {
        [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat()
    };
    require!(
        regions.len() == 2 * axes.len() && regions.iter().all(|end| end.is_finite()),
        "the roi needs two finite numbers for each axis"
    );

    let old = |at: usize| x.shape()[axes[at]] as f64;
    let ratios = || sizes.iter().enumerate().map(|(at, size)| size / old(at));
    let policies = [
        ("stretch", None),
        ("not_larger", ratios().reduce(f64::min)),
        ("not_smaller", ratios().reduce(f64::max)),
    ];
    let common = n.choice("keep_aspect_ratio_policy", &policies)?;
    let mut changes = Vec::new();
    for (at, &axis) in axes.iter().enumerate() {
        let old = old(at);
        let region = [regions[at], regions[at + axes.len()]];
        let (new, scale) = match (scales.get(at), common) {
            (Some(&scale), _) => (f64::from((old * scale) as f32).floor(), scale),
            (None, Some(scale)) => ((old * scale).round(), scale),
            (None, None) => (sizes[at], sizes[at] / old),
        };
        require!(
            scale > 0.0 || (new == 0.0 && scales.is_empty()),
            "the scale {scale} is not above zero"
        );
        count(new as i64)?;
        let is_ambiguous = n.attribute(TRANSFORMATION)? == Some("align_corners")
            && !scales.is_empty()
            && (old * scale) as f32 != new as f32;
        require!(
            !is_ambiguous,
            "ONNX releases disagree on align_corners with a scale that gives a length of {}; \
             export sizes instead",
            (old * scale) as f32
        );
        if (new, scale, region) != (old, 1.0, [0.0, 1.0]) {
            changes.push((axis, Change { old, new, scale, region }));
        }
    }
    Ok(changes)
}
