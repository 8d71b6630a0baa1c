//! Products of several factors. Drivers regroup them, so any partial product may leave the dtype's
//! range.

use super::enclosure::Enclosure;
use super::range::Range;
use crate::{Binary, Elementwise, Id, Node, Op, Unary};
use std::cell::LazyCell;
use std::collections::HashMap;

/// For each element of each product so far, the least and the greatest finite magnitude of any
/// partial product.
#[derive(Default)]
pub(super) struct Products(HashMap<Id, Vec<[f64; 2]>>);

impl Products {
    /// A node's `value`, with room for a partial product that flushes to zero or overflows.
    pub fn regrouped(
        &mut self,
        id: Id,
        node: &Node,
        args: &[Enclosure],
        value: Enclosure,
    ) -> Enclosure {
        let known = Vec::from_iter(node.args.iter().map(|arg| self.0.get(arg)));
        let continues = known.iter().any(Option::is_some);
        let ranges = LazyCell::new(|| Vec::from_iter(args.iter().map(Enclosure::view)));
        let partial = |operand: usize, at: usize| {
            let alone = |x: Range| [x.low.abs().min(x.high.abs()).min(1.0), x.magnitude().max(1.0)];
            known[operand].map_or_else(|| alone(ranges[operand].get(at)), |partials| partials[at])
        };
        let positions = 0..node.ty.elements();
        let is_product =
            node.op == Op::Map(Elementwise::Binary(Binary::Mul)) && node.ty.dtype.is_float();
        let partials: Vec<[f64; 2]> = match node.op {
            _ if is_product => positions
                .map(|at| [0, 1].map(|end| partial(0, at)[end] * partial(1, at)[end]))
                .collect(),
            // A later factor can move into what is selected, negated or reshaped.
            Op::Map(Elementwise::Select) if continues => positions
                .map(|at| partial(if ranges[0].get(at).value == 0.0 { 2 } else { 1 }, at))
                .collect(),
            Op::Map(Elementwise::Unary(Unary::Neg)) | Op::Reshape(_) if continues => {
                positions.map(|at| partial(0, at)).collect()
            }
            _ => return value,
        };
        let dtype = node.ty.dtype.accumulator();
        let loosen = |at: usize, range: Range| match partials[at] {
            [_, greatest] if greatest > dtype.greatest_finite() => range.unbounded(),
            [least, _] if least >= dtype.least_normal() || range.value.is_nan() => range,
            _ if range.value.is_infinite() => range.unbounded(),
            _ => Range { low: range.low.min(0.0), high: range.high.max(0.0), ..range },
        };
        let value = if is_product && continues { value.map(loosen) } else { value };
        self.0.insert(id, partials);
        value
    }
}
