//! Large values that need no pages, because they will never be stored.
//!
//! The differences of all pairs of points, or a max-pool's mask for every tap of every window, can
//! be far larger than what they are made from and reduced to. In pages they might be stored. Whole,
//! they fuse into their one reader.

use crate::partition::fused_into;
use gradloom_ir::{Graph, Node, Numerics, Op, Type};

/// For each node, whether it fuses into a reader with which it touches no stored value that
/// `is_large`.
pub(super) fn unstored(
    graph: &Graph,
    numerics: Numerics,
    buffers: usize,
    is_large: impl Fn(&Type) -> bool,
) -> Vec<bool> {
    let roots = fused_into(graph, numerics, buffers);
    let mut is_paged: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    // By the root of each group of nodes that fuse.
    let mut touches_pages = vec![false; graph.nodes.len()];
    let mut outgrows_positions = vec![false; graph.nodes.len()];
    let mut has_windows = vec![false; graph.nodes.len()];
    for (id, node) in graph.iter() {
        let root = roots[id.index()];
        let group = root.unwrap_or(id).index();
        let reads_pages = node.args.iter().any(|arg| is_paged[arg.index()]);
        let has_pages = root.is_none() && takes_memory(node) && is_large(&node.ty);
        is_paged.push(has_pages || node.op.is_view() && reads_pages && is_large(&node.ty));
        touches_pages[group] |= has_pages || reads_pages;
        outgrows_positions[group] |= u32::try_from(node.ty.elements()).is_err();
        has_windows[group] |= matches!(node.op, Op::Fold(..))
            || node.args.iter().any(|&arg| matches!(graph[arg].op, Op::Unfold(_)));
    }
    // A kernel's positions have 32 bits. Those among windows cancel before they are computed.
    let stays_whole =
        |group: usize| !touches_pages[group] && (has_windows[group] || !outgrows_positions[group]);
    roots.iter().map(|root| root.is_some_and(|root| stays_whole(root.index()))).collect()
}

/// Whether a value needs memory unless it fuses. A view of something small does not, however large
/// it looks.
pub(super) fn takes_memory(node: &Node) -> bool {
    !node.op.is_view() && !matches!(node.op, Op::Fill(..) | Op::Iota(_))
}
