//! A gather or a scatter whose indices repeat along a row is one of whole rows. Bits do not change.
//!
//! PyTorch's `scatter_add` and ONNX's `ScatterElements` want an index for each element, so programs
//! broadcast theirs. This sweep finds the *core* of each such tensor: the part that it repeats,
//! with length one along the other axes. Casts and assertions between the broadcast and its use
//! then work on the core too.

use crate::sweep::replaced;
use gradloom_ir::{Error, Expr, Graph, Id, Node, Op, Shape};

/// The graph with no indices, and no assertions on integers, that are larger than their cores.
pub fn by_rows(graph: Graph) -> Result<Graph, Error> {
    let shapes = core_shapes(&graph);
    let gains = |node: &Node| {
        matches!(node.op, Op::Gather(_) | Op::Scatter(..) | Op::Assert(_))
            && needed_shape(&graph, node, &shapes) != graph[node.args[1]].ty.shape
    };
    if !graph.nodes.iter().any(gains) {
        return Ok(graph);
    }

    // Cores that nothing comes to use are pruned.
    let mut cores: Vec<Option<Id>> = vec![None; graph.nodes.len()];
    replaced(&graph, |builder, id, copies| {
        let node = &graph[id];
        let copy = |arg: Id| copies[arg.index()];
        let core = |arg: Id| cores[arg.index()].map_or(copy(arg), |core| builder.expr(core));
        if gains(node) {
            let shape = needed_shape(&graph, node, &shapes);
            let narrowed = |operand: usize| core(node.args[operand]).broadcast(&shape);
            let mut args = Vec::from_iter(node.args.iter().map(|&arg| copy(arg)));
            if let Op::Assert(_) = node.op {
                // The first element at fault has the same index in both.
                builder.add(node.op.clone(), &[narrowed(0), narrowed(1)]);
                return Some(args[0]);
            }
            args[1] = narrowed(1);
            return Some(builder.add(node.op.clone(), &args));
        }
        let shape = &shapes[id.index()];
        if *shape != node.ty.shape {
            let operands = node.args.iter().map(|&arg| core(arg).broadcast(shape));
            let operands: Vec<Expr<'_>> = operands.collect();
            let own = match &node.op {
                &Op::Fill(value, _) => builder.add(Op::Fill(value, shape.clone()), &[]),
                Op::Broadcast(_) => operands[0],
                op => builder.add(op.clone(), &operands),
            };
            cores[id.index()] = Some(own.id);
        }
        None
    })
}

/// The shape of each node's core. A float's is its own, as is that of a tensor with no elements.
fn core_shapes(graph: &Graph) -> Vec<Shape> {
    let mut shapes: Vec<Shape> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        shapes.push(match node.op {
            _ if node.ty.dtype.is_float() || node.ty.elements() == 0 => node.ty.shape.clone(),
            Op::Fill(..) | Op::Broadcast(_) | Op::Map(_) => common_shape(node, &shapes),
            _ => node.ty.shape.clone(),
        });
    }
    shapes
}

/// The least shape to which the cores of all of a node's operands broadcast.
fn common_shape(node: &Node, shapes: &[Shape]) -> Shape {
    let longest = |axis: usize| node.args.iter().map(|arg| shapes[arg.index()][axis]).max();
    (0..node.ty.rank()).map(|axis| longest(axis).unwrap_or(1)).collect()
}

/// The least shape that a gather's or a scatter's indices, or an assertion's operands, can have.
fn needed_shape(graph: &Graph, node: &Node, shapes: &[Shape]) -> Shape {
    let (Op::Gather(axis) | Op::Scatter(axis, _)) = node.op else {
        return common_shape(node, shapes);
    };
    let indices = node.args[1];
    let mut shape = shapes[indices.index()].clone();
    shape[axis] = graph[indices].ty.shape[axis];
    shape
}
