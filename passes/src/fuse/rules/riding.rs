//! Having a reduction ride with an earlier kernel that reduces the same value in the same way.
//!
//! One pass over memory then serves both. The gradients of a norm's scale and bias are two sums of
//! one cotangent. And a norm's backward pass needs each row's mean and variance: if the forward
//! kernel stores those, the norm's input is neither read again nor kept.

use crate::fuse::fusion::Fusion;
use crate::fuse::moves::Proposals;
use crate::partition::{Placement, Region};
use gradloom_ir::{Formula, Id, Op};

pub fn ride_along(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (at, region) in fusion.running() {
        let is_free = |&id: &Id| {
            matches!(graph[id].op, Op::Reduce(..))
                && fusion.placements[id.index()] == Placement::Greedy
        };
        for reduction in region.members.iter().copied().filter(is_free) {
            let mut operands = operands(fusion, region, reduction).into_iter();
            let Some(host) = operands.find_map(|operand| host(fusion, at, reduction, operand))
            else {
                continue;
            };
            proposals.add(reduction, |edit| {
                edit.switch_placement(reduction, Placement::Riding);
                // The host changes too. As the maker of an operand, it is part of the footprint.
                edit.value(host.outputs[0]);
                Some(())
            });
        }
    }
}

/// The inputs of `region` that a reduction reads whole.
fn operands(fusion: &Fusion, region: &Region, reduction: Id) -> Vec<Id> {
    let graph = &fusion.graph;
    let terms = graph[reduction].args[0];
    // A kernel for rows may have many reductions, and only one of a plain input can leave it.
    let mut operands = match Formula::of(graph, &graph[reduction]) {
        Formula::Reduce => region.inputs.clone(),
        _ => vec![graph.behind_views(terms)],
    };
    operands.retain(|&id| graph[id].ty.elements() == graph[terms].ty.elements());
    operands
}

/// The last region before the one `at` that reads `operand` in a loop like that of `reduction`.
fn host(fusion: &Fusion, at: usize, reduction: Id, operand: Id) -> Option<&Region> {
    let formula = Formula::of(&fusion.graph, &fusion.graph[reduction]);
    let earlier = fusion.readers(operand).iter().rev().filter(|&&reader| reader < at);
    let mut regions = earlier.map(|&reader| &fusion.regions[reader]);
    regions.find(|region| !region.is_prepared && region.graph.formula() == formula)
}
