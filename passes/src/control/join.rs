//! Joining two scans that have one body and do not need each other into one scan of a batch of two.
//! Bits do not change.
//!
//! The two directions of a recurrent layer are such a pair. Their steps are too small to fill a GPU,
//! so a step of both takes little longer than a step of one.

use super::with_bodies;
use crate::autodiff::{placeholder, vmap};
use crate::sweep::without_dead_nodes;
use gradloom_ir::{
    Body, Builder, Control, Error, Expr, Graph, Id, MAX_RANK, Node, Op, Scan, Span, total_bytes,
};
use std::collections::HashMap;

/// Joining copies the operands, which fewer steps do not repay.
const LEAST_STEPS: usize = 8;
/// A step of more flops fills a GPU by itself. It takes about as long as two dispatches.
const MOST_FLOPS: f64 = 2e8;
/// So does one that reads more bytes, and joining would hold a second copy of them.
const MOST_BYTES: usize = 16 << 20;

/// The graph with each scan joined to the next, where they are such a pair.
pub(super) fn joined(graph: &Graph) -> Result<Graph, Error> {
    let (order, partners) = arrange(graph);
    let builder = Builder::default();
    let mut copies: HashMap<Id, Expr<'_>> = HashMap::new();
    let mut results: HashMap<Id, Vec<Expr<'_>>> = HashMap::new();
    for id in order {
        let node = &graph[id];
        let operands = |id: Id| Vec::from_iter(graph[id].args.iter().map(|arg| copies[arg]));
        let copy = builder.within(node.context(), || match (&node.op, partners.get(&id)) {
            (&Op::Result(index, _), _) if results.contains_key(&node.args[0]) => {
                Some(results[&node.args[0]][index])
            }
            (_, Some(&first)) => {
                let both = join(&builder, [&graph[first], node], [operands(first), operands(id)]);
                results.extend([first, id].into_iter().zip(both));
                None
            }
            (Op::Control(control), None) => {
                let control = with_bodies(&builder, control, joined);
                Some(builder.add(Op::Control(control), &operands(id)))
            }
            (op, None) => Some(builder.add(op.clone(), &operands(id))),
        });
        copies.extend(copy.map(|copy| (id, copy)));
    }
    for output in &graph.outputs {
        builder.output(output.port.clone(), copies[&output.value]);
    }
    Ok(without_dead_nodes(&builder.finish()?))
}

/// An order of the nodes, and for the second scan of each pair the first.
///
/// The order lacks the first scans. What depends on one comes after its partner.
fn arrange(graph: &Graph) -> (Vec<Id>, HashMap<Id, Id>) {
    let mut order = Vec::new();
    let mut partners = HashMap::new();
    // A scan that has no partner yet, and then the nodes so far that depend on it. They are sorted.
    let mut waiting: Vec<Id> = Vec::new();
    for (id, node) in graph.iter() {
        let depends = node.args.iter().any(|arg| waiting.binary_search(arg).is_ok());
        let first = waiting.first().copied();
        if !matches!(node.op, Op::Control(_)) {
            if depends { waiting.push(id) } else { order.push(id) }
        } else if let Some(first) = first.filter(|&first| !depends && pair(&graph[first], node)) {
            partners.insert(id, first);
            waiting[0] = id;
            order.append(&mut waiting);
        } else {
            order.append(&mut waiting);
            waiting.push(id);
        }
    }
    order.append(&mut waiting);
    (order, partners)
}

fn as_scan(node: &Node) -> Option<(Scan, &Body)> {
    if let Op::Control(Control::Scan(scan, body)) = &node.op { Some((*scan, body)) } else { None }
}

/// Whether two loops differ at most in their directions, and gain by being joined.
fn pair(first: &Node, second: &Node) -> bool {
    let Some(((scan, body), (other, other_body))) = as_scan(first).zip(as_scan(second)) else {
        return false;
    };
    Scan { is_reversed: scan.is_reversed, ..other } == scan
        && first.numerics == second.numerics
        && scan.length >= LEAST_STEPS
        && !body.is_nested()
        && body.total_flops() <= MOST_FLOPS
        && total_bytes(body.inputs().map(|(.., ty)| ty.bytes())) <= MOST_BYTES
        && body.nodes.iter().any(|node| matches!(node.op, Op::Dot(_)))
        && body.nodes.iter().all(|node| node.ty.rank() + 2 <= MAX_RANK)
        && body == other_body
}

/// The results of both scans, from one that goes in the first's direction.
fn join<'b>(
    builder: &'b Builder,
    nodes: [&Node; 2],
    [first, mut second]: [Vec<Expr<'b>>; 2],
) -> [Vec<Expr<'b>>; 2] {
    let [(scan, body), (other, _)] = nodes.map(|node| as_scan(node).expect("they are a pair"));
    let turn = |stacks: &mut [Expr<'b>]| {
        if other.is_reversed != scan.is_reversed {
            stacks.iter_mut().for_each(|stack| *stack = stack.apply(Op::Reverse(0)));
        }
    };
    turn(&mut second[scan.carried..][..scan.scanned]);

    let mut seeds = Vec::new();
    let mut operands = first.clone();
    for ((operand, a), b) in operands.iter_mut().zip(first).zip(second) {
        if a.id != b.id {
            let both = [a, b].map(|x| x.reshape(&x.ty().stacked(1).shape));
            *operand = placeholder(builder, a.ty());
            seeds.push((*operand, builder.add(Op::Concat(0), &both)));
        }
    }
    let of_one = builder.control(Control::Scan(scan, body.clone()), &operands);
    let batches = vmap(2, &seeds, &of_one);
    let [first, mut second] = [0, 1].map(|side| {
        let own = |(batch, &alone): (&Option<Expr<'b>>, &Expr<'b>)| match batch {
            Some(batch) => batch.slice(0, Span::new(side, 1)).reshape(&alone.shape()),
            None => alone,
        };
        Vec::from_iter(batches.iter().zip(&of_one).map(own))
    });
    turn(&mut second[scan.carried..]);
    [first, second]
}
