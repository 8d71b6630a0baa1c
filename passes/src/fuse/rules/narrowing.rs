//! Doing elementwise work before a broadcast, in place of after it.
//!
//! Exported transformers spread a row of padding flags over all queries, and only then turn it into
//! a bias. Attention then reads a matrix of equal rows, which is far larger than its keys.

use crate::fuse::moves::{Edit, Proposals};
use crate::partition::Region;
use gradloom_ir::{Expr, Graph, Id, Op, Shape};
use indexmap::IndexMap;

/// A stored value that is the same all along an axis is computed and stored without that axis.
pub fn before_broadcast(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (_, region) in fusion.running() {
        let shapes = varying_shapes(graph, region);
        for &output in &region.outputs {
            let node = &graph[output];
            let is_narrower = shapes.get(&output).is_some_and(|shape| *shape != node.ty.shape);
            if is_narrower && matches!(node.op, Op::Map(_)) {
                proposals.add(output, |edit| {
                    let mut narrower = Narrower { edit, shapes: &shapes, done: IndexMap::new() };
                    edit.switch(output, narrower.narrow(output).broadcast(&node.ty.shape));
                    Some(())
                });
            }
        }
    }
}

/// For the fills, broadcasts and elementwise ops of `region`: the shape with a length of one along
/// each axis in which the value does not vary.
fn varying_shapes(graph: &Graph, region: &Region) -> IndexMap<Id, Shape> {
    let mut shapes: IndexMap<Id, Shape> = IndexMap::new();
    for &id in &region.members {
        let node = &graph[id];
        let is_pointwise = matches!(node.op, Op::Fill(..) | Op::Broadcast(_) | Op::Map(_));
        if is_pointwise && node.ty.elements() > 0 {
            let operand = |arg: &Id| shapes.get(arg).unwrap_or(&graph[*arg].ty.shape);
            let longest = |axis| node.args.iter().map(|arg| operand(arg)[axis]).max().unwrap_or(1);
            let shape = (0..node.ty.rank()).map(longest).collect();
            shapes.insert(id, shape);
        }
    }
    shapes
}

struct Narrower<'e, 'f> {
    edit: &'e Edit<'f>,
    shapes: &'e IndexMap<Id, Shape>,
    done: IndexMap<Id, Expr<'e>>,
}

impl<'e> Narrower<'e, '_> {
    /// A value in its varying shape. The recursion stays within the region, whose size is bounded.
    fn narrow(&mut self, id: Id) -> Expr<'e> {
        let edit = self.edit;
        let Some(shape) = self.shapes.get(&id) else { return edit.value(id) };
        if let Some(&known) = self.done.get(&id) {
            return known;
        }
        let node = &edit.fusion.graph[id];
        let args = Vec::from_iter(node.args.iter().map(|&arg| self.narrow(arg).broadcast(shape)));
        let value = match node.op {
            Op::Fill(value, _) => edit.like(id, Op::Fill(value, shape.clone()), &[]),
            Op::Broadcast(_) => args[0],
            _ => edit.like(id, node.op.clone(), &args),
        };
        *self.done.entry(id).or_insert(value)
    }
}
