//! Convolution and pooling.

use super::super::node::counts;
use super::{Node, Outcome, along, axes_from, positions};
use crate::DType::{Bool, I32, I64};
use crate::trace::require;
use crate::{Combine, Conv, Keep, Pool, Value};
use gradloom_ir::{Reduction, Span};

/// The attributes that place windows, with an entry for each spatial axis.
struct Placement {
    lengths: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    /// From a window's first position to its last.
    reaches: Vec<usize>,
    before: Vec<usize>,
    after: Vec<usize>,
    padding: Padding,
}

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Given,
    None,
    /// The stride alone sets the result's length, and an odd position goes at the end.
    SameUpper,
    /// The same, with an odd position at the start.
    SameLower,
}

impl Placement {
    fn new(n: &Node<'_, '_>, x: Value<'_>, sizes: &[usize]) -> Outcome<Placement> {
        let spatial = sizes.len();
        require!(
            spatial > 0 && x.rank() == spatial + 2,
            "the input and the window differ in their spatial axes"
        );
        require!(
            n.or("kernel_shape", sizes.to_vec())? == sizes,
            "kernel_shape is not the shape of the filters"
        );
        let modes = [Padding::Given, Padding::None, Padding::SameUpper, Padding::SameLower];
        let modes: Vec<_> =
            ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"].into_iter().zip(modes).collect();
        let strides = list(n, "strides", spatial, 1)?;
        let dilations = list(n, "dilations", spatial, 1)?;
        require!(
            ![sizes, &strides, &dilations].concat().contains(&0),
            "size, stride and dilation must be above zero"
        );
        let padding = n.choice("auto_pad", &modes)?;
        let mut before = list(n, "pads", 2 * spatial, 0)?;
        require!(
            padding == Padding::Given || before.iter().all(|&pad| pad == 0),
            "it has both pads and auto_pad"
        );
        let reach = |(&length, &step): (&usize, &usize)| {
            Span { start: 0, length, step }.end().min(isize::MAX as usize)
        };
        let reaches = sizes.iter().zip(&dilations).map(reach).collect();
        let after = before.split_off(spatial);
        Ok(Placement {
            lengths: x.shape().split_off(2),
            strides,
            dilations,
            reaches,
            before,
            after,
            padding,
        })
    }

    fn is_same(&self) -> bool {
        matches!(self.padding, Padding::SameUpper | Padding::SameLower)
    }

    /// Shares `total` positions of padding between the ends of `axis`.
    fn share(&mut self, axis: usize, total: usize) {
        self.before[axis] =
            if self.padding == Padding::SameUpper { total / 2 } else { total.div_ceil(2) };
        self.after[axis] = total - self.before[axis];
    }

    /// With the padding worked out for windows over the input.
    fn over_input(mut self) -> Placement {
        for axis in 0..if self.is_same() { self.lengths.len() } else { 0 } {
            let length = self.lengths[axis];
            let stride = self.strides[axis];
            let last = length.saturating_sub(1) / stride * stride;
            self.share(axis, (last + self.reaches[axis]).saturating_sub(length));
        }
        self
    }

    fn conv(self, n: &Node<'_, '_>) -> Outcome<Conv> {
        let conv = Conv::new()
            .stride(self.strides)
            .dilation(self.dilations)
            .uneven_padding(self.before, self.after);
        Ok(conv.groups(n.or("group", 1)?))
    }
}

fn list(n: &Node<'_, '_>, name: &str, length: usize, default: usize) -> Outcome<Vec<usize>> {
    let list = n.or(name, vec![default; length])?;
    require!(list.len() == length, "{name} must have {length} numbers");
    Ok(list)
}

/// `y` plus a number for each channel, if there are any.
pub fn with_bias<'t>(bias: Option<Value<'t>>, y: Value<'t>) -> Value<'t> {
    bias.map_or(y, |bias| y + along(bias, y, 1))
}

/// Without a bias.
pub fn conv<'t>(n: &Node<'_, 't>, x: Value<'t>, filters: Value<'t>) -> Outcome<Value<'t>> {
    let placement = Placement::new(n, x, filters.shape().get(2..).unwrap_or_default())?;
    Ok(x.conv(filters, placement.over_input().conv(n)?))
}

/// `x` with a convolution's padding, which is `value` or else zero, and the options that are left.
pub fn padded_for_conv<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    filters: Value<'t>,
    value: Option<Value<'t>>,
) -> Outcome<(Value<'t>, Conv)> {
    let mut placement =
        Placement::new(n, x, filters.shape().get(2..).unwrap_or_default())?.over_input();
    let is_padded = placement.before.iter().chain(&placement.after).any(|&count| count > 0);
    let Some(value) = value.filter(|_| is_padded) else { return Ok((x, placement.conv(n)?)) };
    let edges = (2..).zip(placement.before.iter().zip(&placement.after));
    let padded = |x: Value<'t>| {
        edges.clone().fold(x, |x, (axis, (&before, &after))| x.pad(axis, before, after, 0))
    };
    let x = padded(n.t.full(Bool, x.shape(), 1)).select(padded(x), value);
    placement.before.fill(0);
    placement.after.fill(0);
    Ok((x, placement.conv(n)?))
}

pub fn conv_transpose<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    filters: Value<'t>,
) -> Outcome<Value<'t>> {
    let mut placement = Placement::new(n, x, filters.shape().get(2..).unwrap_or_default())?;
    let Placement { lengths, strides, .. } = &placement;
    let spread: Vec<usize> = lengths
        .iter()
        .zip(strides)
        .map(|(length, &stride)| length.saturating_mul(stride))
        .collect();
    let mut extra = list(n, "output_padding", spread.len(), 0)?;
    let wanted = n.attribute("output_shape")?.or(placement.is_same().then(|| spread.clone()));
    if let Some(wanted) = wanted {
        // Some exporters include the batch and the channels.
        let wanted = if wanted.len() == x.rank() { &wanted[2..] } else { &wanted[..] };
        require!(wanted.len() == spread.len(), "output_shape must have {} numbers", spread.len());
        for (axis, &wanted) in wanted.iter().enumerate() {
            let last = spread[axis].saturating_sub(placement.strides[axis]);
            let whole = last.saturating_add(placement.reaches[axis] + extra[axis]);
            placement.share(axis, whole.saturating_sub(wanted));
            extra[axis] += wanted.saturating_sub(whole);
        }
    }
    Ok(with_bias(
        n.optional(2),
        x.conv_transpose(filters, placement.conv(n)?.output_padding(extra)),
    ))
}

pub fn pool(n: &Node<'_, '_>, x: Value<'_>) -> Outcome<Pool> {
    let sizes: Vec<usize> = n.required("kernel_shape")?;
    let Placement { strides, dilations, before, after, padding, .. } =
        Placement::new(n, x, &sizes)?.over_input();
    let pool = Pool::new(sizes).stride(strides).dilation(dilations).uneven_padding(before, after);
    let pool =
        if n.or("ceil_mode", false)? && padding == Padding::Given { pool.ceil() } else { pool };
    Ok(if n.or("count_include_pad", false)? { pool.count_padding() } else { pool })
}

pub fn max_pool<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let pool = pool(n, x)?;
    let greatest = x.max_pool(pool.clone());
    if !n.wants(1) {
        return Ok(vec![greatest]);
    }
    // The place of the first greatest element. Padding has the greatest place, so it never wins.
    let places = n.t.arange(x.ty().elements()).reshape(x.shape());
    let (windows, within) = pool.windows(x, Reduction::Max)?;
    let (candidates, _) = pool.windows(places, Reduction::Min)?;
    let is_greatest = windows.equal(windows.max(Keep(&within[..]))) | windows.is_nan();
    let mut first = is_greatest.select(candidates, i32::MAX).min(within);
    if n.or("storage_order", false)? {
        let order = [0, 1].into_iter().chain(axes_from(x, 2).into_iter().rev());
        let by_column = order.fold(n.t.full(places.dtype(), [], 0), |place, axis| {
            place * x.dim(axis) as i64 + positions(x, axis)
        });
        first = by_column.flatten(0).take(0, first);
    }
    Ok(vec![greatest, first.cast(I64)])
}

pub fn sum_pool<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let (windows, within) = pool(n, x)?.windows(x, Reduction::Sum)?;
    Ok(windows.sum(within))
}

/// The `p`-norms of the groups of elements that `sum` adds up.
pub fn lp<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    sum: impl FnOnce(Value<'t>) -> Outcome<Value<'t>>,
) -> Outcome<Value<'t>> {
    let p = n.or("p", 2usize)? as f64;
    require!(p > 0.0, "p is zero");
    let total = sum(x.widened()?.abs().pow(p))?;
    // As with `abs`, the slope at zero is zero.
    let is_zero = total.equal(0);
    Ok(is_zero.select(0, is_zero.select(1, total).pow(p.recip())).cast(x.dtype()))
}

/// Zeros, with the elements of `x` at the flat `places` that `MaxPool` gave.
pub fn max_unpool<'t>(n: &Node<'_, 't>, x: Value<'t>, places: Value<'t>) -> Outcome<Value<'t>> {
    require!(places.shape() == x.shape(), "the indices must have the input's shape");
    let sizes: Vec<usize> = n.required("kernel_shape")?;
    let Placement { lengths, strides, before, after, .. } = Placement::new(n, x, &sizes)?;
    let length = |axis: usize| {
        let spread = lengths[axis].saturating_sub(1).saturating_mul(strides[axis]);
        spread.saturating_add(sizes[axis]).saturating_sub(before[axis] + after[axis])
    };
    let shape = match n.list(2, "output_shape")? {
        Some(given) => counts(&given)?,
        None => [x.dim(0), x.dim(1)].into_iter().chain((0..sizes.len()).map(length)).collect(),
    };
    let zeros = n.t.full(x.dtype(), &shape, 0).flatten(0);
    let fits = places.greater_equal(0) & places.less(zeros.dim(0) as i64);
    n.t.assert(fits, places, "an index is outside the output");
    Ok(zeros.put(0, places, x, Combine::Replace).reshape(shape))
}

/// Where each tap of each window lies in an image.
pub struct Taps<'t> {
    /// How many windows there are along each spatial axis.
    pub counts: Vec<usize>,
    /// For each of those axes, i32 `[taps, windows]`. Those in the padding are outside the image.
    pub places: Vec<Value<'t>>,
}

impl<'t> Taps<'t> {
    pub fn new(n: &Node<'_, 't>, image: Value<'t>, sizes: &[usize]) -> Outcome<Taps<'t>> {
        let Placement { lengths, strides, dilations, reaches, before, after, .. } =
            Placement::new(n, image, sizes)?;
        let count = |axis: usize| {
            let room = (before[axis] + lengths[axis] + after[axis]).checked_sub(reaches[axis]);
            room.map(|room| room / strides[axis] + 1).ok_or("a window is larger than the image")
        };
        let counts = (0..sizes.len()).map(count).collect::<Result<Vec<_>, _>>()?;
        let flat = |shape: &[usize], axis: usize| {
            let whole = n.t.full(I32, shape, 0);
            (whole + positions(whole, axis as isize)).flatten(0)
        };
        let place = |axis: usize| {
            let start = flat(&counts, axis) * strides[axis] as i64 - before[axis] as i64;
            flat(sizes, axis).unsqueeze(1) * dilations[axis] as i64 + start
        };
        Ok(Taps { places: (0..sizes.len()).map(place).collect(), counts })
    }
}

/// Adds each window's elements to the pixels that it covers.
pub fn columns_to_image<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Value<'t>> {
    let sides = counts(&n.required_list(1, "image_shape")?)?;
    let pixels = n.t.full(x.dtype(), [&[1, 1], &sides[..]].concat(), 0);
    let Taps { places, .. } = Taps::new(n, pixels, &counts(&n.required_list(2, "block_shape")?)?)?;
    let [taps, windows] = places[0].dims();
    let [batch, rows, columns] = x.dims();
    require!(
        rows.checked_rem(taps) == Some(0) && columns == windows,
        "the input must be [batch, channels * {taps}, {windows}]"
    );
    let area = pixels.ty().elements();
    let mut flat = n.t.full(I32, [], 0);
    let mut is_inside = flat.equal(0);
    for (place, &side) in places.into_iter().zip(&sides) {
        flat = flat * side as i64 + place;
        is_inside = is_inside & place.greater_equal(0) & place.less(side as i64);
    }
    // A place that is out of range drops its element.
    let flat = is_inside.select(flat, area as i64);
    let image = n.t.full(x.dtype(), [batch, rows / taps, area], 0);
    let sums = image.put(2, flat, x.reshape([batch, rows / taps, taps, windows]), Combine::Add);
    Ok(sums.reshape([&[batch, rows / taps], &sides[..]].concat()))
}
