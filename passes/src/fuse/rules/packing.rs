//! Copying a product's operand into the order in which its kernel loads it.
//!
//! A product reads each element once for every tile that needs it. Through views, those loads may
//! be scattered or unaligned, and each pays for the views' index arithmetic. A copy pays for both
//! once, and a copy of fixed weights is prepared. BLAS libraries call this packing.

use super::product::Product;
use crate::fuse::moves::Proposals;
use crate::sweep::behind_reshapes;
use gradloom_ir::{Axes, Op};

/// A copy may have a quarter more elements than what it is made from. That allows for padding, and
/// rules out broadcasts and overlapping windows.
const SLACK: usize = 4;

/// An operand is stored as a plain matrix, with its depth last or first.
pub fn pack_operands(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (_, product) in Product::all(fusion) {
        let labels = product.contraction.labels();
        for side in 0..2 {
            let operand = graph[product.id].args[side];
            let source = graph.behind_views(operand);
            let held = graph[source].ty.elements();
            if graph[operand].ty.elements() > held + held / SLACK || graph[source].op == Op::Barrier
            {
                continue;
            }
            let lines = product.lines(side);
            let orders =
                [[&lines, &labels.summed], [&labels.summed, &lines]].map(|[outer, inner]| {
                    Axes::from_slice(&[&labels.batch[..], outer, inner].concat())
                });
            let is_stored_so = |order: &Axes| {
                behind_reshapes(graph, operand) == source
                    && same_layout(product.labels(side), order, &graph[operand].ty.shape)
            };
            if orders.iter().any(is_stored_so) {
                continue;
            }
            for order in orders {
                proposals.add(product.id, |edit| {
                    let mut factors = product.factors(edit);
                    factors[side] = factors[side].packed(order);
                    let bias = product.bias(fusion).map(|id| edit.value(id));
                    let result = product.contraction.result();
                    edit.switch(product.id, product.rebuilt(edit, factors, bias, &result));
                    Some(())
                });
            }
        }
    }
}

/// Whether a tensor of `shape` with these `labels` lies in memory as it would in `order`.
fn same_layout(labels: &Axes, order: &Axes, shape: &[usize]) -> bool {
    let is_long =
        |label: &&usize| labels.iter().zip(shape).any(|own| own.0 == *label && *own.1 > 1);
    labels.iter().filter(is_long).eq(order.iter().filter(is_long))
}
