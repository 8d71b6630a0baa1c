//! Moving the products that do not depend on the state ahead of a scan. Bits do not change.
//!
//! A recurrent layer's product with its input then is one large product for all steps. Work that
//! depends on no slice either is the planner's to move, which prepares it before the first step.

use super::{GROWTH, copy_with, inline_with, like};
use crate::autodiff::{placeholder, vmap};
use gradloom_ir::{Builder, Control, Expr, Graph, Id, MAX_RANK, Numerics, Op, Scan, total_bytes};

/// What a node of a body depends on, at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Shared,
    Slices,
    State,
}

/// The level of each node. Inner loops and barriers stay where they are, as if they read the state.
pub(super) fn levels(scan: Scan, body: &Graph) -> Vec<Level> {
    let state = std::iter::repeat_n(Level::State, scan.carried);
    let mut inputs = state.chain(std::iter::repeat_n(Level::Slices, scan.scanned));
    let mut levels: Vec<Level> = Vec::with_capacity(body.nodes.len());
    for node in &body.nodes {
        let level = match node.op {
            Op::Input(..) => inputs.next(),
            Op::Control(_) | Op::Barrier => Some(Level::State),
            _ => node.args.iter().map(|arg| levels[arg.index()]).max(),
        };
        levels.push(level.unwrap_or(Level::Shared));
    }
    levels
}

/// The inputs for a copy of `body` outside its loop, where the state and the slices are placeholders.
pub(super) fn inputs_outside<'b>(
    builder: &'b Builder,
    scan: Scan,
    body: &Graph,
    shared: &[Expr<'b>],
) -> Vec<Expr<'b>> {
    let varying = body.inputs().take(scan.carried + scan.scanned);
    varying.map(|(.., ty)| placeholder(builder, ty.clone())).chain(shared.iter().copied()).collect()
}

/// The bytes that one step reads from sequences and writes to stacks.
pub fn streamed_bytes(scan: Scan, body: &Graph) -> usize {
    let slices = body.inputs().skip(scan.carried).take(scan.scanned).map(|(.., ty)| ty);
    let rows = body.outputs[scan.carried..].iter().map(|output| &body[output.value].ty);
    total_bytes(slices.chain(rows).map(|ty| ty.bytes()))
}

pub(super) fn hoisted<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    _: Numerics,
) -> Option<Vec<Expr<'b>>> {
    let Control::Scan(scan, body) = control else { return None };
    let products = products(*scan, body);
    if products.is_empty() {
        return None;
    }
    let [start, sequences, shared] = control.split(args);
    let state = Vec::from_iter(start.iter().map(|x| placeholder(builder, x.ty())));
    let slices = Vec::from_iter(sequences.iter().map(|x| placeholder(builder, x.ty().row())));
    let copies = copy_with(builder, body, &[&state, &slices, shared].concat(), |_, _, _| None);
    let of_one_step = Vec::from_iter(products.iter().map(|id| copies[id.index()]));
    let seeds = Vec::from_iter(slices.into_iter().zip(sequences.iter().copied()));
    let of_all: Vec<_> =
        vmap(scan.length, &seeds, &of_one_step).into_iter().collect::<Option<_>>()?;

    let sequences = [sequences, &of_all].concat();
    Some(like(builder, (control, args), start, &sequences, |body, state, slices| {
        let (slices, ready) = slices.split_at(scan.scanned);
        inline_with(builder, body, &[state, slices, shared].concat(), |id, _, _| {
            Some(vec![ready[products.binary_search(&id).ok()?]])
        })
    }))
}

/// The products of slices that are cheap to store for every step, with all that leads to them.
fn products(scan: Scan, body: &Graph) -> Vec<Id> {
    let levels = levels(scan, body);
    let most_bytes = streamed_bytes(scan, body).saturating_mul(GROWTH);
    let mut can_leave: Vec<bool> = Vec::with_capacity(body.nodes.len());
    for (node, &level) in body.nodes.iter().zip(&levels) {
        let fits =
            node.ty.rank() < MAX_RANK && (node.op.is_view() || node.ty.bytes() <= most_bytes);
        can_leave.push(match level {
            Level::Shared => true,
            Level::Slices => fits && node.args.iter().all(|arg| can_leave[arg.index()]),
            Level::State => false,
        });
    }
    let leaves = |id: Id| levels[id.index()] == Level::Slices && can_leave[id.index()];
    let products = body.iter().filter(|&(id, node)| matches!(node.op, Op::Dot(_)) && leaves(id));
    products.map(|(id, _)| id).collect()
}
