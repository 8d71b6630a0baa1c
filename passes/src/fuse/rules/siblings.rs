//! Joining the dots that multiply one value by different weights, such as attention's three
//! projections.
//!
//! The weights go side by side, and each dot becomes a slice of one wide dot. That fills a device
//! better and reads the shared value once. It costs a copy of the weights, unless they are fixed,
//! and the dots lose their epilogues.

use super::product::Product;
use crate::expand::concat;
use crate::fuse::fusion::Fusion;
use crate::fuse::moves::{Edit, Proposals};
use crate::rewrite::Posture;
use gradloom_ir::{Composite, Contraction, Expr, Id, Op, Span, Type};
use indexmap::IndexMap;

/// The most dots in one. It allows for attention's projections and an LSTM's gates. All results are
/// held from the first dot's turn on, so joining those of every layer would multiply the memory.
const MOST_SIBLINGS: usize = 4;

/// What dots must have in common to be joined.
#[derive(PartialEq, Eq, Hash)]
struct Family<'f> {
    contraction: &'f Contraction,
    activation: Option<&'f Op>,
    posture: Posture,
    /// Which operand holds the weights, and the other operand.
    side: usize,
    shared: Id,
    /// The axis of the result along which the dots lie side by side, and that of the weights.
    axis: usize,
    weights_axis: usize,
    /// The weights' type, but for that axis.
    weights: Type,
}

pub fn join(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let mut families: IndexMap<Family<'_>, Vec<Product<'_>>> = IndexMap::new();
    for (_, product) in Product::all(fusion) {
        if let Some(family) = Family::of(fusion, product) {
            families.entry(family).or_default().push(product);
        }
    }
    for (family, all) in &families {
        for siblings in all.chunks(MOST_SIBLINGS).filter(|siblings| siblings.len() > 1) {
            proposals.add(siblings[0].id, |edit| family.join(edit, siblings));
        }
    }
}

impl<'f> Family<'f> {
    /// Weights and biases must be leaves, so that no sibling can depend on another.
    fn of(fusion: &'f Fusion, product: Product<'f>) -> Option<Family<'f>> {
        let graph = &fusion.graph;
        let node = &graph[product.id];
        let is_weight = |&id: &Id| {
            matches!(graph[graph.behind_views(id)].op, Op::Parameter(..) | Op::Constant(_))
        };
        let side = node.args[..2].iter().rposition(is_weight)?;
        let axis = *product.lines(side).first()?;
        let weights_axis = product.labels(side).iter().position(|&label| label == axis)?;
        let activation = match product.op {
            Op::Composite(Composite::Dense(_, activation)) => activation.as_deref(),
            _ => None,
        };
        let family = Family {
            contraction: product.contraction,
            activation,
            posture: node.numerics.unwrap_or(fusion.constraints.numerics).into(),
            side,
            shared: node.args[1 - side],
            axis,
            weights_axis,
            weights: graph[node.args[side]].ty.with_length(weights_axis, 0),
        };
        let has_bands = !product.contraction.bands.is_empty();
        (!has_bands && product.bias(fusion).is_none_or(|bias| is_weight(&bias))).then_some(family)
    }

    fn join(&self, edit: &Edit<'_>, siblings: &[Product<'_>]) -> Option<()> {
        let graph = &edit.fusion.graph;
        let weights = siblings.iter().map(|own| edit.value(graph[own.id].args[self.side]));
        let weights = Vec::from_iter(weights);
        let lengths = siblings.iter().map(|own| graph[own.id].ty.shape[self.axis]);
        let wide = graph[siblings[0].id].ty.with_length(self.axis, lengths.clone().sum());

        let biased = siblings.iter().find(|own| own.bias(edit.fusion).is_some());
        let model = biased.unwrap_or(&siblings[0]);
        let mut factors = model.factors(edit);
        factors[self.side].value = concat(weights[0].builder, self.weights_axis, &weights);
        let bias = biased.map(|_| self.joined_biases(edit, siblings).broadcast(&wide.shape));
        let joined = model.rebuilt(edit, factors, bias, &self.contraction.result());

        let mut start = 0;
        for (sibling, length) in siblings.iter().zip(lengths) {
            // An empty sibling could leave another with no slice to become.
            (length > 0).then_some(())?;
            let slice = || joined.slice(self.axis, Span::new(start, length));
            edit.switch(sibling.id, joined.builder.within(graph[sibling.id].context(), slice));
            start += length;
        }
        Some(())
    }

    /// The biases side by side, before their broadcasts. A dot without one adds -0, which changes
    /// no float.
    fn joined_biases<'e>(&self, edit: &'e Edit<'_>, siblings: &[Product<'_>]) -> Expr<'e> {
        let graph = &edit.fusion.graph;
        let narrow = |own: &Product<'_>| {
            let bias = own.bias(edit.fusion)?;
            Some(if let Op::Broadcast(_) = graph[bias].op { graph[bias].args[0] } else { bias })
        };
        let mut common = graph[siblings[0].id].ty.clone();
        for (axis, length) in common.shape.iter_mut().enumerate() {
            let lengths = siblings.iter().filter_map(narrow).map(|id| graph[id].ty.shape[axis]);
            *length = lengths.max().unwrap_or(1);
        }
        let builder = edit.value(self.shared).builder;
        let piece = |own: &Product<'_>| {
            let ty = common.with_length(self.axis, graph[own.id].ty.shape[self.axis]);
            match narrow(own) {
                Some(bias) => edit.value(bias).broadcast(&ty.shape),
                None => builder.fill(-0.0, &ty),
            }
        };
        concat(builder, self.axis, &Vec::from_iter(siblings.iter().map(piece)))
    }
}
