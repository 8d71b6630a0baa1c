//! Convolutions that read their image with the channels last (NHWC).
//!
//! With the channels first, neighbours in memory are neighbours in a row of the image. A window
//! starts anywhere in that row, so no load is a vector, and each element has its own test for
//! padding. With the channels last, each tap of a window is an aligned run of channels.
//!
//! The sum then goes over the taps first and the channels last, which rounds differently. The
//! filter is packed in that order. In the filter's gradient, the taps and the channels are axes of
//! the result, which is made in that order and read through a transpose.

use super::product::{Factor, Product};
use super::reorder::stored_as;
use crate::fuse::moves::{Edit, Proposals};
use gradloom_ir::{Axes, Expr, Graph, Id, Op, Window, inverse};

/// Loads are vectors of four, which fewer channels cannot fill.
const LEAST_CHANNELS: usize = 4;

/// Where the reordered image comes from.
#[derive(Clone, Copy)]
enum Source {
    /// A copy, with its padding.
    Copy,
    /// The kernel that makes the image, which stores it so.
    Maker,
}

pub fn channels_last(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    for (_, product) in Product::all(fusion) {
        for windows in (0..2).filter_map(|side| Windows::of(&fusion.graph, product, side)) {
            for source in [Source::Copy, Source::Maker] {
                proposals.add(product.id, |edit| windows.reorder(edit, source));
            }
        }
    }
}

/// A product's operand that is the overlapping windows of an image.
struct Windows<'f> {
    product: Product<'f>,
    side: usize,
    /// The image, with any padding.
    image: Id,
    /// The label of each of its axes. One with windows has that of their number.
    labels: Axes,
    /// Its windows, with their axes in the image, each with the label of its taps.
    unfolds: Vec<(Window, usize)>,
    /// The axis of the channels.
    channels: usize,
}

impl<'f> Windows<'f> {
    fn of(graph: &Graph, product: Product<'f>, side: usize) -> Option<Windows<'f>> {
        let mut image = graph[product.id].args[side];
        let mut labels = product.labels(side).clone();
        let mut found = Vec::new();
        while let Op::Unfold(window) = graph[image].op {
            found.push((window, labels[window.axis], labels.remove(window.axis + 1)));
            image = graph[image].args[0];
        }
        let locate = |(window, label, tap): (Window, usize, usize)| {
            Some((Window { axis: labels.iter().position(|&own| own == label)?, ..window }, tap))
        };
        let mut unfolds: Vec<_> = found.into_iter().map(locate).collect::<Option<_>>()?;
        unfolds.sort_by_key(|(window, _)| window.axis);

        // The channels play the taps' part in the product: both are summed, or both are lines.
        let &(_, tap) = unfolds.iter().find(|(window, _)| window.size > 1)?;
        let all = product.contraction.labels();
        let part = if all.summed.contains(&tap) { all.summed } else { product.lines(side) };
        let is_channels = |&axis: &usize| {
            part.contains(&labels[axis])
                && graph[image].ty.shape[axis] >= LEAST_CHANNELS
                && unfolds.iter().all(|(window, _)| window.axis != axis)
        };
        let channels = (0..labels.len() - 1).rev().find(is_channels)?;
        let is_regular = unfolds.iter().all(|(_, tap)| part.contains(tap));
        is_regular.then_some(Windows { product, side, image, labels, unfolds, channels })
    }

    fn reorder(&self, edit: &Edit<'_>, source: Source) -> Option<()> {
        let Windows { product, side, .. } = *self;
        let mut factors = product.factors(edit);
        factors[side] = self.windows_of(self.image(edit, source)?);

        let channels = self.labels[self.channels];
        let mut result = product.contraction.result();
        if channels < result.len() {
            result.retain(|label| *label != channels);
            result.push(channels);
        } else {
            // Sums go by ascending label, and so does the packed filter.
            let last = product.contraction.label_count();
            for label in factors.iter_mut().flat_map(|factor| &mut factor.labels) {
                *label = if *label == channels { last } else { *label };
            }
            let filter = &mut factors[1 - side];
            let mut order = filter.labels.clone();
            order.sort_unstable();
            *filter = filter.packed(order);
        }
        let bias = product.bias(edit.fusion).map(|id| edit.value(id).transpose(&result));
        let reordered = product.rebuilt(edit, factors, bias, &result);
        edit.switch(product.id, reordered.transpose(&inverse(&result)));
        Some(())
    }

    /// The order of the image's axes with the channels last.
    fn order(&self) -> Axes {
        (0..self.labels.len())
            .filter(|&axis| axis != self.channels)
            .chain([self.channels])
            .collect()
    }

    /// The padded image, with the channels last.
    fn image<'e>(&self, edit: &'e Edit<'_>, source: Source) -> Option<Expr<'e>> {
        let graph = &edit.fusion.graph;
        let order = self.order();
        if let Source::Copy = source {
            return Some(edit.value(self.image).transpose(&order).apply(Op::Barrier));
        }
        let mut pads = Vec::new();
        let mut bare = self.image;
        while let Op::Pad(edges, fill) = &graph[bare].op {
            pads.push(Op::Pad(order.iter().map(|&axis| edges[axis]).collect(), *fill));
            bare = graph[bare].args[0];
        }
        let stored = match &graph[bare].op {
            Op::Transpose(back) if *back == inverse(&order) => edit.value(graph[bare].args[0]),
            _ => stored_as(edit, bare, &order)?,
        };
        Some(pads.into_iter().rev().fold(stored, Expr::apply))
    }

    /// The same windows of an image that has the channels last.
    fn windows_of<'e>(&self, image: Expr<'e>) -> Factor<'e> {
        let labels = self.order().iter().map(|&axis| self.labels[axis]).collect();
        let mut factor = Factor { value: image, labels };
        for &(window, tap) in self.unfolds.iter().rev() {
            let axis = window.axis - usize::from(window.axis > self.channels);
            factor.value = factor.value.apply(Op::Unfold(Window { axis, ..window }));
            factor.labels.insert(axis + 1, tap);
        }
        factor
    }
}
