//! The composites whose two results come from one stage: the delta rule and Fourier transforms.

use super::Lowering;
use crate::backend::cpu::delta::Recurrence;
use crate::backend::cpu::fourier::Transform;
use crate::backend::cpu::memory::View;
use gradloom_ir::{Composite, DType, Delta, Id, Op};
use std::array::from_fn;

impl Lowering<'_> {
    /// Adds a stage for each. A result that is among `targets` is written there, and leaves them.
    pub(super) fn pairs(&mut self, targets: &mut Vec<(Id, View)>) {
        let (graph, simd) = (self.graph, self.setting.simd);
        for (owner, node) in graph.iter() {
            let first = || &graph[node.args[0]].ty;
            match node.op {
                Op::Composite(Composite::Delta) => {
                    let operands = from_fn(|arg| self.dense(node.args[arg]));
                    let results = self.places_of_results(owner, targets);
                    let axis = first().rank() - 2;
                    let shape = graph[node.args[Delta::STATE]].ty.around(axis);
                    let steps = first().shape[axis];
                    self.stages.push(Recurrence { operands, shape, steps, results, simd });
                }
                Op::Composite(Composite::Fourier(op)) => {
                    let operands = node.args.iter().map(|&arg| self.dense(arg)).collect();
                    let (x, results) = (first(), self.places_of_results(owner, targets));
                    match x.dtype {
                        DType::F64 => {
                            self.stages.push(Transform::<f64>::new(op, x, operands, results, simd))
                        }
                        _ => {
                            self.stages.push(Transform::<f32>::new(op, x, operands, results, simd))
                        }
                    }
                }
                _ => {}
            }
        }
    }

    /// Where each result of `owner` goes, if it is read.
    fn places_of_results(&mut self, owner: Id, targets: &mut Vec<(Id, View)>) -> [Option<View>; 2] {
        let mut results = [None, None];
        for (id, result) in self.graph.iter().filter(|(_, reader)| reader.args[..] == [owner]) {
            let place = || match targets.iter().position(|&(target, _)| target == id) {
                Some(position) => targets.remove(position).1,
                None => self.temporary(&result.ty),
            };
            let view = results[result.op.result_index()].get_or_insert_with(place).clone();
            self.views[id.index()] = Some(view);
        }
        results
    }
}
