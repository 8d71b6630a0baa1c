//! Cutting a region along its leading axes, where no op mixes them.
//!
//! Pools, folds, pads and concats work on each plane of an image by itself. Whole, each would pass
//! a copy of the image to the next. In slabs they pass a few planes.

use super::lower;
use crate::backend::cpu::Setting;
use crate::backend::cpu::layout::MemoryLayout;
use crate::backend::cpu::memory::{Buffer, View};
use crate::backend::cpu::slabs::Slabs;
use gradloom_ir::{Builder, Edge, Expr, Graph, Node, Op, Port, Shape, Span, Type};
use gradloom_passes::positions::keeps_positions;

/// About how many bytes of temporaries a slab has, so that they stay in the L2 cache.
const SLAB_BYTES: usize = 128 << 10;
/// With fewer than these, starting a slab's stages would cost more than running them.
const LEAST_SLAB_BYTES: usize = 8 << 10;
/// The fewest slabs for each thread, so that all are busy, and all their temporaries together are
/// smaller than the whole's.
const SLABS_PER_THREAD: usize = 4;

/// The region in slabs, if it can be cut into enough. Whole, it has `temporary_bytes`.
pub fn in_slabs(
    region: &Graph,
    inputs: &[View],
    temporary_bytes: usize,
    setting: Setting,
) -> Option<Slabs> {
    let least = SLABS_PER_THREAD * setting.threads;
    if temporary_bytes < SLABS_PER_THREAD * SLAB_BYTES {
        return None;
    }
    let views = stored_views(region, inputs);
    let mut planes = 0;
    for (node, _) in region.nodes.iter().zip(&views).filter(|(_, view)| view.is_none()) {
        planes = gcd(planes, independent_planes(region, node)?);
    }
    let wanted = temporary_bytes.div_ceil(SLAB_BYTES).min(planes).max(least);
    let most = planes.min(temporary_bytes / LEAST_SLAB_BYTES);
    let count = (wanted..=most).find(|&count| planes.is_multiple_of(count))?;

    let builder = Builder::default();
    let mut operands = Vec::new();
    let mut parts = Vec::new();
    let mut values: Vec<Option<Expr<'_>>> = vec![None; region.nodes.len()];
    for (id, node) in region.iter().filter(|(id, _)| views[id.index()].is_none()) {
        let mut args = Vec::new();
        for arg in &node.args {
            if let (None, Some(view)) = (values[arg.index()], &views[arg.index()]) {
                let ty = Type::new(view.dtype, &slab_shape(&region[*arg].ty.shape, count));
                let [starts, within, start] = &view.layout.split(&[count, ty.elements()])?[..]
                else {
                    unreachable!("there is a part for each axis, and one for the start");
                };
                let starts = view.with_layout(MemoryLayout::join([starts, start]));
                let (starts, part) = starts.with_part(parts.len(), within.clone());
                let name = parts.len().to_string().into();
                values[arg.index()] = Some(builder.add(Op::Input(name, ty), &[]));
                operands.push(starts);
                parts.push(part);
            }
            args.push(values[arg.index()]?);
        }
        values[id.index()] = Some(builder.add(slab_op(node, count), &args));
    }
    let mut results = Vec::new();
    for (position, output) in region.outputs.iter().enumerate() {
        builder.output(Port::Result(position.to_string().into()), values[output.value.index()]?);
        results.push(View::dense(Buffer::Output(position), &region[output.value].ty));
    }
    let graph = builder.finish().expect("each op is cut along axes that it leaves alone");
    let slab = lower(&graph, parts, Setting { threads: 1, ..setting });
    Some(Slabs { slab, count, operands, results })
}

/// For each node, where it lies if it is only a view of what the region reads. Windows are left to
/// the slab, whose lowering has to see them.
fn stored_views(region: &Graph, inputs: &[View]) -> Vec<Option<View>> {
    let mut inputs = inputs.iter().cloned();
    let mut views: Vec<Option<View>> = Vec::new();
    for node in &region.nodes {
        let source = node.args.first().and_then(|arg| views[arg.index()].as_ref());
        views.push(match &node.op {
            Op::Input(..) => inputs.next(),
            _ if node.ty.elements() == 0 => None,
            Op::Constant(array) => Some(View::dense(Buffer::Constant(array.clone()), &node.ty)),
            Op::Reshape(_) => source.cloned(),
            Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Reverse(_) => {
                let from = &region[node.args[0]].ty.shape;
                source.and_then(|view| {
                    Some(view.with_layout(view.layout.viewed(&node.op, from, &node.ty.shape)?))
                })
            }
            _ => None,
        });
    }
    views
}

/// Into how many equal, consecutive parts a node's result falls, each of which needs only the same
/// part of each operand.
fn independent_planes(region: &Graph, node: &Node) -> Option<usize> {
    let shape = &node.ty.shape;
    let rank = shape.len();
    let first = |is_touched: &dyn Fn(usize) -> bool| (0..rank).find(|&axis| is_touched(axis));
    let is_resized = |axis: usize| region[node.args[0]].ty.shape[axis] != shape[axis];
    let is_empty = |ty: &&Type| ty.elements() == 0;
    if region.operand_types(node).iter().chain([&&node.ty]).any(is_empty) {
        return None;
    }
    let touched = match &node.op {
        op if keeps_positions(op) => None,
        Op::Fill(..) | Op::Barrier => None,
        &(Op::Concat(axis) | Op::Reverse(axis)) => Some(axis),
        Op::Unfold(window) | Op::Fold(window, _) => Some(window.axis),
        Op::Broadcast(_) | Op::Slice(_) | Op::Reduce(..) => first(&is_resized),
        Op::Pad(edges, _) => first(&|axis| edges[axis] != Edge::default()),
        Op::Transpose(order) => first(&|axis| order[axis] != axis),
        _ => return None,
    };
    Some(shape[..touched.unwrap_or(rank)].iter().product())
}

/// A node's op on one of `count` slabs.
fn slab_op(node: &Node, count: usize) -> Op {
    let shape = slab_shape(&node.ty.shape, count);
    match &node.op {
        Op::Reshape(_) => Op::Reshape(shape),
        Op::Broadcast(_) => Op::Broadcast(shape),
        &Op::Fill(value, _) => Op::Fill(value, shape),
        Op::Slice(spans) => {
            let spans = spans.iter().zip(shape).map(|(&span, length)| Span { length, ..span });
            Op::Slice(spans.collect())
        }
        op => op.clone(),
    }
}

/// A shape with one of `count` parts of the elements, whose leading axes are the shorter for it.
fn slab_shape(shape: &[usize], mut count: usize) -> Shape {
    let shorten = |&length: &usize| {
        let common = gcd(length, count);
        count /= common;
        length / common
    };
    shape.iter().map(shorten).collect()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
