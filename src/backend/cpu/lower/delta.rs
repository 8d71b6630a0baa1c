//! The delta rule as one stage for both its results.

use super::Lowering;
use crate::backend::cpu::delta::Recurrence;
use crate::backend::cpu::memory::View;
use gradloom_ir::{Composite, Delta, Id, Op};
use std::array::from_fn;

impl Lowering<'_> {
    /// Adds a stage for each delta rule. A result that is among `targets` is written there, and
    /// leaves them.
    pub(super) fn delta_rules(&mut self, targets: &mut Vec<(Id, View)>) {
        let graph = self.graph;
        let rules = graph.iter().filter(|(_, node)| node.op == Op::Composite(Composite::Delta));
        for (rule, node) in rules {
            let operands = from_fn(|arg| self.dense(node.args[arg]));
            let mut results = [None, None];
            for (id, result) in graph.iter().filter(|(_, reader)| reader.args[..] == [rule]) {
                let place = || match targets.iter().position(|&(target, _)| target == id) {
                    Some(position) => targets.remove(position).1,
                    None => self.temporary(&result.ty),
                };
                let view = results[result.op.result_index()].get_or_insert_with(place).clone();
                self.views[id.index()] = Some(view);
            }
            let queries = &graph[node.args[0]].ty;
            let axis = queries.rank() - 2;
            self.stages.push(Recurrence {
                operands,
                shape: graph[node.args[Delta::STATE]].ty.around(axis),
                steps: queries.shape[axis],
                results,
                simd: self.setting.simd,
            });
        }
    }
}
