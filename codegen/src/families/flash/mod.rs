//! Attention and its gradients, with the scores never in a buffer.
//!
//! A workgroup owns some lines of the result, and goes through the other lines a block at a time:
//! one product gives the scores, they become weights, and a second product adds them up.

pub mod decode;
pub mod matrices;
mod problem;
pub mod registers;
mod softmax;

use crate::Target;
use gradloom_ir::{Attention, AttentionPart, Composite, Graph, Node, Op};

/// With fewer queries or keys, a block would be mostly padding, and the scores are small anyway.
const FEWEST_LINES: usize = 16;
/// These bound a thread's loops.
const MOST_LINES: usize = 1 << 16;
const WIDEST: usize = 256;

/// Whether one kernel should compute a node of attention. If not, its decomposition does better.
pub fn suits_flash(graph: &Graph, node: &Node, target: &Target) -> bool {
    let [queries, keys, values] = [0, 1, 2].map(|operand| &graph[node.args[operand]].ty);
    let lines = [queries, keys].map(|ty| ty.shape[ty.rank() - 2]);
    let is_decoding = matches!(node.op, Op::Composite(Composite::Attention(_)))
        && (1..=Attention::FEW_QUERIES).contains(&lines[0])
        && lines[1] > 0;
    !matches!(node.op, Op::Composite(Composite::AttentionPart(_, AttentionPart::Tangent)))
        && (is_decoding || lines.iter().all(|lines| (FEWEST_LINES..=MOST_LINES).contains(lines)))
        && [queries, values].iter().all(|ty| (1..=WIDEST).contains(&ty.shape[ty.rank() - 1]))
        && node.args.len() < target.storage_buffers
}
