//! A reduction along any axes, in Exact's order.
//!
//! ```text
//! for each of this thread's lanes of a block: add the lane's terms in turn
//! fold those lanes, and leave the rest of the tree to `lines`
//! ```
//!
//! Several reductions of one shape share the loop, and so their loads.

use super::BlockLanes;
use super::lines::{Lines, Share};
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, constant};
use crate::families::reduce::Reductions;
use crate::shader::{Lanes, Val};
use crate::work::Work;
use gradloom_ir::interpreter::order::{BLOCK, LANES};

/// The terms of each line that a thread loads at once, so that it waits for memory once. Exact
/// operations are long, so more would lengthen the driver's compile.
const IN_FLIGHT: usize = 4;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let reductions = Reductions::of(work)?;
    let shape = reductions.lines;
    let length = shape.length.nominal();
    // A short line, such as a pooling window, is not worth sharing out.
    let is_interleaved = shape.is_interleaved || (length <= LANES && shape.lines.get() > 1);
    let block =
        if is_interleaved { BlockLanes::packed(length) } else { BlockLanes::one_each(length) };
    let lines = Lines {
        name: "exact_reduce",
        reduction: shape.reduction,
        dtype: shape.dtype,
        sums: reductions.count(),
        lines: shape.lines,
        is_interleaved,
        prologue: None,
        sink: &|values, places, sums| reductions.finish(values, places, sums),
    };
    lines.lower(work, shape.length.div_ceil(BLOCK), block.threads, &|values, share| {
        leaves(values, &reductions, block, share)
    })
}

/// A thread's lanes of its block, folded, for each line of each reduction.
fn leaves<'s>(
    values: &Evaluator<'s>,
    reductions: &Reductions<'_>,
    block: BlockLanes,
    share: Share<'_, 's>,
) -> Vec<Val<'s>> {
    let shader = values.shader;
    let shape = reductions.lines;
    let identity = constant(shader, shape.reduction.identity(shape.dtype));
    let op = |a, b| binary(shape.reduction.binary(), shape.dtype, a, b).hint("combined");

    shader.comment("Add the terms of each of this thread's lanes in turn.");
    let new_lane = |_| shader.vars("lane", &vec![identity; share.lines.len()]);
    let new_lanes = |_| Vec::from_iter((0..block.own).map(new_lane));
    let partials: Vec<Vec<Lanes<'s>>> = (0..reductions.count()).map(new_lanes).collect();
    let batch_turns = (IN_FLIGHT / block.own).clamp(1, block.turns.max(1));
    shader.repeat("batch", block.turns.div_ceil(batch_turns), |batch| {
        let mut additions = Vec::new();
        for turn in (0..batch_turns).map(|turn| batch * batch_turns + turn) {
            for own in 0..block.own {
                let at = block.term(share.block, share.member, own, turn).clamped(shape.length);
                for (which, lanes) in partials.iter().enumerate() {
                    let terms = share.lines.iter().map(|line| {
                        at.inside.select(reductions.term(values, which, line.at, at.at), identity)
                    });
                    additions.push((&lanes[own], Vec::from_iter(terms)));
                }
            }
        }
        shader.keep_loads(additions.iter().flat_map(|(_, terms)| terms).copied());
        for (lane, terms) in additions {
            lane.update(|line, sum| op(sum, terms[line]));
        }
    });

    let folded = |lanes: &Vec<Lanes<'s>>| {
        let sums = Vec::from_iter(lanes.iter().map(Lanes::get));
        let of_line = move |line| block.fold(sums.iter().map(|own| own[line]).collect(), op);
        (0..share.lines.len()).map(of_line)
    };
    partials.iter().flat_map(folded).collect()
}
