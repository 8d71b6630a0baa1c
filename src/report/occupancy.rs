//! How much of a plan's memory is in use at each step.

use crate::Plan;
use crate::plan::Home;
use gradloom_codegen::Slot;
use gradloom_ir::Id;
use std::collections::HashMap;

/// Bytes, on the GPU and the host together.
pub(super) struct Occupancy {
    /// Of inputs, parameters, constants and preparation, which are there throughout.
    pub stored: usize,
    /// Of the results and the scratch that are alive at each step.
    pub computed: Vec<usize>,
}

impl Occupancy {
    pub fn of(plan: &Plan) -> Occupancy {
        let count = plan.kernels.len();
        let memory = &plan.memory;
        let mut lives: HashMap<Id, (usize, usize)> = HashMap::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let schedule = &plan.schedule;
            for id in
                schedule.reads(step, &kernel.region).chain(schedule.writes(step, &kernel.region))
            {
                let (first, last) = lives.entry(id).or_insert((step, step));
                *last = schedule.last_use(*first, step).max(*last);
            }
        }
        let mut occupancy =
            Occupancy { stored: plan.preparation_bytes() as usize, computed: vec![0; count] };
        for (side, has_scratch) in [(&memory.gpu, true), (&memory.host, false)] {
            // A result that overwrites its operand shares the buffer for a step, and counts once.
            let mut tenants = vec![Vec::new(); side.buffers.len()];
            for (id, &buffer) in &side.values {
                tenants[buffer]
                    .extend(lives.get(id).map(|&life| (life, plan.graph[*id].ty.bytes())));
            }
            for (step, kernel) in plan.kernels.iter().enumerate().filter(|_| has_scratch) {
                for (at, &bytes) in
                    kernel.lowered().iter().flat_map(|lowered| &lowered.scratch).enumerate()
                {
                    tenants[side.buffer(step, kernel, Slot::Scratch(at))]
                        .push(((step, step), bytes));
                }
            }
            for ((home, size), tenants) in side.buffers.iter().zip(tenants) {
                if matches!(home, Home::Leaf(_)) {
                    occupancy.stored += size;
                    continue;
                }
                let mut used = vec![0; count];
                for ((first, last), bytes) in tenants {
                    let last = if matches!(home, Home::Output(_)) { count - 1 } else { last };
                    used[first..=last].iter_mut().for_each(|used| *used = bytes.max(*used));
                }
                occupancy.computed.iter_mut().zip(used).for_each(|(total, used)| *total += used);
            }
        }
        occupancy
    }
}
