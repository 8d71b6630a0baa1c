//! Reading an image at places that are data.

use super::super::node::counts;
use super::windows::{Taps, with_bias};
use super::{Node, Outcome};
use crate::Interpolation::{Cubic, Linear, Nearest};
use crate::trace::require;
use crate::{Grid, Value};

pub fn grid_sample<'t>(n: &Node<'_, 't>, x: Value<'t>, places: Value<'t>) -> Outcome<Value<'t>> {
    let modes = [
        ("linear", Linear),
        ("bilinear", Linear),
        ("nearest", Nearest),
        ("cubic", Cubic),
        ("bicubic", Cubic),
    ];
    let grid = Grid::new().interpolation(n.choice("mode", &modes)?);
    let grid = if n.or("align_corners", false)? { grid.align_corners() } else { grid };
    let paddings = [("zeros", grid), ("border", grid.border()), ("reflection", grid.reflect())];
    let places = places.widened()?;
    let sampled = x.cast(places.dtype()).grid_sample(places, n.choice("padding_mode", &paddings)?);
    Ok(sampled.cast(x.dtype()))
}

pub fn affine_grid<'t>(n: &Node<'_, 't>, theta: Value<'t>) -> Outcome<Value<'t>> {
    let size = counts(&n.required_list(1, "size")?)?;
    require!((4..=5).contains(&size.len()), "the size must have four or five numbers");
    let sides = &size[2..];
    let expected = [size[0], sides.len(), sides.len() + 1];
    require!(theta.shape() == expected, "theta must be {expected:?}");
    let aligns = n.or("align_corners", false)?;
    let wide = theta.widened()?;
    // Each column of theta, as `[batch, 1, .., 1, coordinates]`. The first goes with the last axis.
    let shape = [&size[..1], &vec![1; sides.len()], &[sides.len()]].concat();
    let column = |number: usize| wide.at(2, number as isize).reshape(&shape);
    let mut places = column(sides.len());
    for (number, &side) in sides.iter().rev().enumerate() {
        let steps = n.t.arange(side).cast(wide.dtype());
        let line = match aligns {
            true => steps * (2.0 / (side as f64 - 1.0).max(1.0)) - 1.0,
            false => (steps * 2.0 + 1.0) / side as f64 - 1.0,
        };
        places += line.reshape([vec![side], vec![1; number + 1]].concat()) * column(number);
    }
    Ok(places.cast(theta.dtype()))
}

/// A convolution, each of whose taps is moved by an offset.
pub fn deform_conv<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    filters: Value<'t>,
    offsets: Value<'t>,
) -> Outcome<Value<'t>> {
    let Taps { counts, places } = Taps::new(n, x, filters.shape().get(2..).unwrap_or_default())?;
    let (shape, outputs) = (x.shape(), filters.dim(0));
    let (batch, channels, sides) = (shape[0], shape[1], &shape[2..]);
    let (groups, offset_groups): (usize, usize) = (n.or("group", 1)?, n.or("offset_group", 1)?);
    let divides = |total: usize, parts| total.checked_rem(parts) == Some(0);
    require!(
        divides(outputs, groups)
            && divides(channels, offset_groups)
            && Some(channels) == filters.dim(1).checked_mul(groups),
        "the channels do not fall into these groups"
    );
    let [taps, windows] = places[0].dims();
    let each = offset_groups.saturating_mul(taps);
    let expected = [&[batch, each.saturating_mul(sides.len())], &counts[..]].concat();
    require!(offsets.shape() == expected, "the offsets must be {expected:?}");

    let images = batch * offset_groups;
    let x = x.widened()?.reshape([&[images, channels / offset_groups], sides].concat());
    let offsets = offsets.widened()?.reshape([images, taps, sides.len(), windows]);
    let coordinate = |axis: usize| {
        let place = places[axis].cast(x.dtype()) + offsets.at(2, axis as isize);
        (place * 2.0 + 1.0) / sides[axis] as f64 - 1.0
    };
    let grid = n.t.stack(&Vec::from_iter((0..sides.len()).rev().map(coordinate)), -1);
    let sampled = x.grid_sample(grid, Grid::new());
    let mask = n.optional(4).map(|mask| mask.cast(x.dtype()).reshape([images, 1, taps, windows]));
    let depth = filters.dim(1) * taps;
    let columns =
        mask.map_or(sampled, |mask| sampled * mask).reshape([batch, groups, depth, windows]);
    let y =
        filters.reshape([groups, outputs / groups, depth]).matmul(columns.cast(filters.dtype()));
    Ok(with_bias(n.optional(3), y.reshape([&[batch, outputs], &counts[..]].concat())))
}
