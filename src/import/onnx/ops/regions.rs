//! Pooling regions of an image into bins.

use super::indexing::assert_in_range;
use super::{Node, Outcome};
use crate::DType::{F32, I32};
use crate::Value;
use crate::trace::require;
use gradloom_ir::{Array, Scalar, Type};

/// The most samples along one side of a bin. A region would have to be a thousand times its output.
const MOST_SAMPLES: usize = 1 << 10;

/// How `RoiAlign` places its regions.
#[derive(Clone, Copy)]
struct Layout {
    /// Along the height and the width.
    bins: [usize; 2],
    scale: f64,
    /// Whether a pixel's centre is at one half. If not, a region is at least a pixel wide.
    is_half_pixel: bool,
}

/// The pixels that each bin reads along one axis, as `[regions, bins, taps]`.
struct Line<'t> {
    pixels: Value<'t>,
    weights: Value<'t>,
    /// A region may have fewer samples than the others.
    are_used: Value<'t>,
}

/// A region lists `x` before `y`, and its first corner before its second.
const CORNERS: [[usize; 2]; 2] = [[1, 3], [0, 2]];

impl Layout {
    /// How many samples each region's bins take along each axis: one for each pixel that they span.
    /// The second array is empty, and only its shape tells the greatest counts.
    fn samples(self, regions: &Array) -> Outcome<Vec<Array>> {
        let count = regions.ty().shape[0];
        let samples = |at: usize| {
            let (region, axis) = (at / 2, at % 2);
            let [start, end] = CORNERS[axis].map(|corner| {
                let place = regions.get(4 * region + corner).to_f64() as f32 * self.scale as f32;
                if self.is_half_pixel { place - 0.5 } else { place }
            });
            let extent = if self.is_half_pixel { end - start } else { (end - start).max(1.0) };
            (extent / self.bins[axis] as f32).ceil() as usize
        };
        let all = Vec::from_iter((0..2 * count).map(samples));
        let most = [0, 1].map(|axis| all.iter().skip(axis).step_by(2).fold(1, |a, &b| b.max(a)));
        require!(
            most.iter().all(|&own| own <= MOST_SAMPLES),
            "a bin spans more than the limit of {MOST_SAMPLES} pixels"
        );
        let all = all.into_iter().map(|own| Scalar::integer(I32, own as i64));
        Ok(vec![
            Array::from_scalars(Type::new(I32, &[count, 2]), all),
            Array::fill(Scalar::integer(I32, 0), &[most[0], most[1]]),
        ])
    }

    /// `samples` is `[regions, 1, 1]`, and none is above `most`.
    fn line<'t>(
        self,
        regions: Value<'t>,
        axis: usize,
        length: usize,
        (samples, most): (Value<'t>, usize),
    ) -> Line<'t> {
        let t = regions.tracer();
        let [start, end] = CORNERS[axis].map(|corner| {
            let place = regions.slice(1, corner..=corner).unsqueeze(2) * self.scale;
            if self.is_half_pixel { place - 0.5 } else { place }
        });
        let extent = if self.is_half_pixel { end - start } else { (end - start).maximum(1.0) };
        let bin = extent / self.bins[axis] as f64;
        let number = |count| t.arange(count).cast(regions.dtype());
        let within = (number(most) + 0.5) * bin / samples.maximum(1).cast(regions.dtype());
        let place = start + number(self.bins[axis]).unsqueeze(1) * bin + within;

        let last = length as f64 - 1.0;
        let is_outside = place.less(-1.0) | place.greater(length as f64);
        let place = place.clamp(0.0, last);
        let low = place.floor();
        let are_used = t.arange(most).less(samples).broadcast(place.shape());
        let weights = [1.0 - (place - low), place - low].map(|own| is_outside.select(0.0, own));
        Line {
            pixels: t.concat(&[low, (low + 1.0).minimum(last)], 2).cast(I32),
            weights: t.concat(&weights, 2),
            are_used: are_used.tile(2, 2),
        }
    }
}

pub fn align<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    regions: Value<'t>,
    images: Value<'t>,
) -> Outcome<Value<'t>> {
    let [batch, channels, height, width] = x.dims();
    let count = images.dim(0);
    require!(
        images.rank() == 1 && regions.shape() == [count, 4],
        "the regions must be [{count}, 4]"
    );
    let modes = [("half_pixel", n.opset >= 16), ("output_half_pixel", false)];
    let layout = Layout {
        bins: [n.or("output_height", 1)?, n.or("output_width", 1)?],
        scale: n.or("spatial_scale", 1.0)?,
        is_half_pixel: n.choice("coordinate_transformation_mode", &modes)?,
    };
    require!(!layout.bins.contains(&0), "the output has no bins");
    let (samples, most) = match n.or("sampling_ratio", 0i64)? {
        ..=0 => {
            let found = n.search(&[1], move |regions| layout.samples(&regions[0]))?;
            (found[0], found[1].dims())
        }
        ratio => (n.t.full(I32, [count, 2], ratio), [ratio.min(i32::MAX.into()) as usize; 2]),
    };
    assert_in_range(n, images, x, 0)?;
    n.t.assert(images.greater_equal(0), images, "a region's image is negative");

    let wide = x.widened()?;
    let [rows, columns] = [(0, height), (1, width)].map(|(axis, length)| {
        let own = samples.slice(1, axis..=axis).unsqueeze(2);
        layout.line(regions.cast(wide.dtype()).stop_gradient(), axis, length, (own, most[axis]))
    });
    // The axes are the regions, the bins down and across, the taps down and across, and the channels.
    let down = |x: Value<'t>| x.unsqueeze(2).unsqueeze(4);
    let across = |x: Value<'t>| x.unsqueeze(1).unsqueeze(3);
    let image = images.cast(I32).reshape([count, 1, 1, 1, 1]);
    let pixels =
        (image * height as i64 + down(rows.pixels)) * width as i64 + across(columns.pixels);
    let table = wide.permute([0, 2, 3, 1]).reshape([batch * height * width, channels]);
    let terms =
        table.take(0, pixels) * (down(rows.weights) * across(columns.weights)).unsqueeze(-1);
    let are_used = (down(rows.are_used) & across(columns.are_used)).unsqueeze(-1);
    let taken = samples.product(1).reshape([count, 1, 1, 1]);
    let pooled = match n.choice("mode", &[("avg", false), ("max", true)])? {
        true => taken.equal(0).select(0.0, are_used.select(terms, f64::NEG_INFINITY).max([3, 4])),
        false => are_used.select(terms, 0.0).sum([3, 4]) / taken.maximum(1).cast(wide.dtype()),
    };
    Ok(pooled.permute([0, 3, 1, 2]).cast(x.dtype()))
}

/// The greatest pixel of each bin, or zero if it has none. A region begins with its image.
pub fn max_pool<'t>(n: &Node<'_, 't>, x: Value<'t>, regions: Value<'t>) -> Outcome<Value<'t>> {
    let [_, _, height, width] = x.dims();
    require!(regions.rank() == 2 && regions.dim(1) == 5, "the regions must be [regions, 5]");
    let bins: Vec<usize> = n.required("pooled_shape")?;
    require!(bins.len() == 2 && !bins.contains(&0), "pooled_shape must be two lengths above zero");
    let images = regions.at(1, 0).cast(I32);
    assert_in_range(n, images, x, 0)?;
    let scaled = regions.slice(1, 1..).cast(F32) * n.or("spatial_scale", 1.0)?;
    // A tie rounds away from zero.
    let corners = (scaled + scaled.sign() * 0.5).cast(I32);
    // Which pixels are in each bin, as `[regions, 1, bins, pixels]`.
    let [rows, columns] = [(0, height), (1, width)].map(|(axis, length)| {
        let [start, end] = CORNERS[axis].map(|own| corners.slice(1, own..=own).unsqueeze(2));
        let extent = (end - start + 1).maximum(1);
        let (bin, count) = (n.t.arange(bins[axis]).unsqueeze(1), bins[axis] as i64);
        let pixel = n.t.arange(length) - start;
        let past = ((bin + 1) * extent + (count - 1)) / count;
        (pixel.greater_equal(bin * extent / count) & pixel.less(past)).unsqueeze(1)
    });
    let lowest = f64::NEG_INFINITY;
    let by_column = columns.unsqueeze(2).select(x.take(0, images).unsqueeze(3), lowest).max(4);
    let greatest = rows.unsqueeze(4).select(by_column.unsqueeze(2), lowest).max(3);
    let has_pixel = rows.max(3).unsqueeze(3) & columns.max(3).unsqueeze(2);
    Ok(has_pixel.select(greatest, 0.0))
}
