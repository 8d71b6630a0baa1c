//! Taking a branch within a loop on the GPU, without telling the host which.
//!
//! A *gate* is a shader that writes the grid of each dispatch of both branches. Those of the branch
//! that is not taken get no workgroups. The host then queues them all as indirect dispatches.

use crate::plan::{Block, Passes, Plan};
use gradloom_codegen::{Family, Job, Kernel as Shader, Target};
use gradloom_ir::{DType, Graph, Id, Op, Type};
use std::ops::Range;

/// The most dispatches of two gated branches. More empty ones would take longer than a wait.
const MOST_DISPATCHES: usize = 32;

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
pub(super) fn gates(plan: &Plan, target: &Target) -> Vec<Gate> {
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
        let grids = [first, second].map(|branch| {
            let shaders = plan.kernels[branch.steps.clone()].iter().flat_map(|own| own.shaders());
            Vec::from_iter(shaders.map(|shader| shader.grid))
        });
        if !(1..=MOST_DISPATCHES).contains(&(grids[0].len() + grids[1].len())) {
            return None;
        }
        let region = &chosen_grids(&grids);
        let job =
            Job { region, has_outliers: false, target, in_place: &[], choice: 0, varying: None };
        let shader = Family::Map.lower(job).ok()?.kernels.pop()?;
        Some(Gate { block: at, condition, steps: first.steps.start..second.steps.end, shader })
    };
    blocks.iter().enumerate().filter_map(gate).collect()
}

/// From a condition to the grids of the first branch and of the second, one of which has no width.
fn chosen_grids(grids: &[Vec<[u32; 2]>; 2]) -> Graph {
    let graph = Graph::function(&[Type::new(DType::Bool, &[1])], |builder, condition| {
        let word = |value: u32| builder.fill(value.into(), &Type::new(DType::U32, &[1]));
        let mut words = Vec::new();
        for (branch, grids) in grids.iter().enumerate() {
            for &[x, y] in grids {
                let [if_true, if_false] = if branch == 0 { [x, 0] } else { [0, x] }.map(word);
                words.extend([condition[0].select(if_true, if_false), word(y), word(1)]);
            }
        }
        vec![builder.add(Op::Concat(0), &words)]
    });
    graph.expect("its types agree")
}
