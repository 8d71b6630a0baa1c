//! Taking a branch within a loop on the GPU, without telling the host which.
//!
//! A *gate* is a shader that writes the grid of each dispatch of both branches. Those of the branch
//! that is not taken get no workgroups. The host then queues them all as indirect dispatches.

use crate::plan::{Block, Passes, Plan};
use gradloom_codegen::Kernel as Shader;
use gradloom_ir::Id;
use std::ops::Range;

pub(super) struct Gate {
    /// The first branch's block. The second's is the next.
    pub block: usize,
    pub condition: Id,
    /// The kernels of both branches.
    pub steps: Range<usize>,
    /// It reads the condition, and writes three words for each dispatch of those.
    pub shader: Shader,
}

/// A gate for each pair of short, straight branches that would otherwise wait in each step of a loop.
pub(super) fn gates(plan: &Plan) -> Vec<Gate> {
    let blocks = &plan.schedule.blocks;
    let gate = |(at, first): (usize, &Block)| {
        let Passes::Then { condition } = first.head.passes else { return None };
        let second = &blocks[at + 1];
        let is_straight = |block: &Block| block.instructions.len() == block.steps.len() + 2;
        let repeats = plan.schedule.around(first.steps.start).any(|own| own.head.passes.is_loop());
        if !(plan.memory.awaits_condition[at]
            && repeats
            && is_straight(first)
            && is_straight(second))
        {
            return None;
        }
        let steps = first.steps.start..second.steps.end;
        // A gate has one grid for each shader. Beside a dispatch in parts, the wait is nothing.
        let mut shaders = plan.kernels[steps.clone()].iter().flat_map(|own| own.shaders());
        if shaders.any(|shader| shader.part_width.is_some()) {
            return None;
        }
        let grids = [first, second].map(|branch| {
            let shaders = plan.kernels[branch.steps.clone()].iter().flat_map(|own| own.shaders());
            Vec::from_iter(shaders.map(|shader| shader.grid))
        });
        let shader = gradloom_codegen::gate([&grids[0], &grids[1]])?;
        Some(Gate { block: at, condition, steps, shader })
    };
    blocks.iter().enumerate().filter_map(gate).collect()
}
