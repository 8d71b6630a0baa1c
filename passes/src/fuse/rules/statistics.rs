//! Keeping a softmax's statistics from a loss for its gradient.
//!
//! A cross-entropy finds each row's maximum and its sum of exponentials. Its gradient is a softmax
//! of the same logits, which finds both again. With the two numbers stored, the gradient is
//! elementwise work, and need not hold a row that is as long as a vocabulary.

use crate::fuse::moves::{Edit, Proposals};
use crate::partition::Placement::Inlined;
use gradloom_ir::{Compare, Composite, Id, Op, Reduction, Unary};
use std::collections::HashMap;

pub fn share_statistics(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    // Two kernels that each computed the logits might round them differently.
    let is_stored = |logits: Id| fusion.placements[graph.behind_views(logits).index()] != Inlined;
    // The cross-entropy so far of each tensor of logits.
    let mut losses: HashMap<Id, Id> = HashMap::new();
    for (id, node) in graph.iter() {
        match node.op {
            Op::Composite(Composite::CrossEntropy) => drop(losses.insert(node.args[0], id)),
            Op::Composite(Composite::Softmax(axis)) if axis + 1 == node.ty.rank() => {
                if let Some(&loss) = losses.get(&node.args[0])
                    && graph[loss].numerics == node.numerics
                    && is_stored(node.args[0])
                {
                    proposals.add(id, |edit| {
                        spell_out(edit, loss, id);
                        Some(())
                    });
                }
            }
            _ => {}
        }
    }
}

/// Gives both ops the primitives of their definitions, on one maximum and one sum.
fn spell_out(edit: &Edit<'_>, loss: Id, softmax: Id) {
    let [logits, labels] = edit.args(loss)[..] else { unreachable!("it has two operands") };
    let dtype = logits.dtype();
    let last = logits.rank() - 1;
    let wide = edit.place(logits.cast(dtype.accumulator()), Inlined);
    let shifted = edit.place(wide - wide.reduce(Reduction::Max, &[last]), Inlined);
    let weights = edit.place(shifted.unary(Unary::Exp), Inlined);
    let total = weights.sum(&[last]);

    let classes = logits.builder.iota(&logits.shape(), last).cast(labels.dtype());
    let losses = -(shifted - total.unary(Unary::Log));
    let chosen = losses.only_where(classes.compare(Compare::Eq, labels));
    edit.switch(loss, chosen.sum(&[last]).cast(dtype));
    edit.switch(softmax, (weights * (1.0 / total)).cast(dtype));
}
