//! Having a kernel store its results with their axes in another order.
//!
//! The transpose moves up through the kernel's elementwise ops. A dot absorbs it, and the other
//! operands are read through it. Each op that it passes becomes a view of its transposed twin, so
//! all readers keep their meaning, and a reader that transposed the value now reads it plainly.

use super::product::Product;
use crate::fuse::fusion::Fusion;
use crate::fuse::moves::{Edit, Proposals};
use crate::partition::Region;
use crate::positions::keeps_positions;
use crate::sweep::behind_reshapes;
use gradloom_ir::{Axes, Expr, Formula, Id, Op, Shape, inverse};
use indexmap::IndexMap;

/// A value that is read through a transpose is stored in that reader's order. The strided access
/// moves from the reader's loads to the writer's.
pub fn store_transposed(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (id, node) in graph.iter() {
        let Op::Transpose(order) = &node.op else { continue };
        proposals.add(id, |edit| {
            let stored = stored_as(edit, node.args[0], order)?;
            edit.switch(id, stored.apply(Op::Reshape(node.ty.shape.clone())));
            Some(())
        });
    }
}

/// Has the kernel that stores `value` store it transposed by `order`, and gives that transpose.
/// The kernel's other results of that shape go with it.
pub fn stored_as<'e>(edit: &'e Edit<'_>, value: Id, order: &[usize]) -> Option<Expr<'e>> {
    let fusion = edit.fusion;
    let graph = &fusion.graph;
    let region = maker(fusion, value)?;
    let mut reorder = Reorder { edit, region, done: IndexMap::new() };
    let transposed = reorder.transposed(value, order);
    for &other in region.outputs.iter().filter(|&&id| graph[id].ty.shape == graph[value].ty.shape) {
        reorder.transposed(other, order);
    }
    Some(transposed)
}

/// The kernel that computes `value` on each run, if a transpose can move up through it.
fn maker(fusion: &Fusion, value: Id) -> Option<&Region> {
    let value = behind_reshapes(&fusion.graph, value);
    let &[home] = fusion.homes(value) else { return None };
    let region = &fusion.regions[home];
    let is_able = matches!(region.graph.formula(), Formula::Map | Formula::Matmul)
        && (keeps_positions(&fusion.graph[value].op) || Product::at(fusion, value).is_some());
    (is_able && !region.is_prepared).then_some(region)
}

struct Reorder<'e, 'f> {
    edit: &'e Edit<'f>,
    region: &'f Region,
    done: IndexMap<(Id, Axes), Expr<'e>>,
}

impl<'e> Reorder<'e, '_> {
    /// A value, transposed by `order`. The recursion stays within the region, whose size is bounded.
    fn transposed(&mut self, id: Id, order: &[usize]) -> Expr<'e> {
        let key = (id, Axes::from_slice(order));
        if let Some(&known) = self.done.get(&key) {
            return known;
        }
        let is_inside = !order.is_sorted() && self.is_inside(id);
        let moved = if is_inside { self.moved_up(id, order) } else { None };
        let value = moved.unwrap_or_else(|| self.edit.value(id).transpose(order));
        *self.done.entry(key).or_insert(value)
    }

    /// Whether a node is the region's own, or a reshape of one of its results.
    fn is_inside(&self, id: Id) -> bool {
        let is_member = |id: Id| self.region.members.binary_search(&id).is_ok();
        is_member(id) || is_member(behind_reshapes(&self.edit.fusion.graph, id))
    }

    /// The same with the transpose above the node, if it can pass.
    fn moved_up(&mut self, id: Id, order: &[usize]) -> Option<Expr<'e>> {
        let edit = self.edit;
        let graph = &edit.fusion.graph;
        let node = &graph[id];
        let shape = Shape::from_iter(order.iter().map(|&axis| node.ty.shape[axis]));
        let twin = match &node.op {
            &Op::Fill(value, _) => return Some(edit.like(id, Op::Fill(value, shape), &[])),
            Op::Broadcast(_) => {
                return Some(self.transposed(node.args[0], order).broadcast(&shape));
            }
            Op::Transpose(first) => {
                let both = Axes::from_iter(order.iter().map(|&axis| first[axis]));
                return Some(self.transposed(node.args[0], &both));
            }
            Op::Reshape(_) => {
                let order = before_reshape(&graph[node.args[0]].ty.shape, &node.ty.shape, order)?;
                return Some(self.transposed(node.args[0], &order).reshape(&shape));
            }
            op if keeps_positions(op) => {
                let args = Vec::from_iter(node.args.iter().map(|&arg| self.transposed(arg, order)));
                edit.like(id, op.clone(), &args)
            }
            _ => {
                let product = Product::at(edit.fusion, id)?;
                let bias = product.bias(edit.fusion).map(|bias| self.transposed(bias, order));
                product.rebuilt(edit, product.factors(edit), bias, order)
            }
        };
        edit.switch(id, twin.apply(Op::Transpose(inverse(order))));
        Some(twin)
    }
}

/// The transpose of a tensor of shape `from` that moves elements as `order` does once it has the
/// shape `to`. There is none if `order` parts axes that the reshape splits from one.
fn before_reshape(from: &[usize], to: &[usize], order: &[usize]) -> Option<Axes> {
    if from.contains(&0) {
        return None;
    }
    // An axis covers the positions' digits from its stride up to its stride times its length.
    let stride = |shape: &[usize], axis: usize| shape[axis + 1..].iter().product::<usize>();
    let mut spans: Vec<(usize, usize)> = Vec::new();
    for &axis in order.iter().filter(|&&axis| to[axis] > 1) {
        let (low, high) = (stride(to, axis), stride(to, axis) * to[axis]);
        match spans.last_mut() {
            Some((last_low, _)) if *last_low == high => *last_low = low,
            _ => spans.push((low, high)),
        }
    }
    let mut axes = Axes::from_iter((0..from.len()).filter(|&axis| from[axis] == 1));
    for (low, high) in spans {
        let is_within = |&axis: &usize| {
            from[axis] > 1 && low <= stride(from, axis) && stride(from, axis) * from[axis] <= high
        };
        axes.extend((0..from.len()).filter(is_within));
    }
    (axes.len() == from.len()).then_some(axes)
}
