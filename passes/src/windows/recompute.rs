//! Giving each reduction and fold its own copy of the elementwise work on windows that it reads.
//!
//! The partitioner stores a value that has two readers. A max-pool's gradient compares each window
//! with its maximum, and reads that mask both to count the ties and to share the cotangent out.
//! Stored, the mask would have an element for each tap of each window. With one reader, it fuses.

use crate::sweep::replaced;
use gradloom_ir::{Error, Expr, Graph, Id, Op};
use std::collections::{BTreeSet, HashMap};

/// The most nodes that are copied for one reader, which keeps the graph's growth linear.
const MOST_COPIED: usize = 64;

/// The graph in which no two reductions or folds share elementwise work on overlapping windows.
/// Bits do not change.
pub fn recompute_windows(graph: Graph) -> Result<Graph, Error> {
    let is_window_work = window_work(&graph);
    if !is_window_work.contains(&true) {
        return Ok(graph);
    }
    replaced(&graph, |builder, reader, shared| {
        let (Op::Reduce(..) | Op::Fold(..)) = graph[reader].op else { return None };
        let work = work_under(&graph, graph[reader].args[0], &is_window_work)?;
        let mut own: HashMap<Id, Expr<'_>> = HashMap::new();
        for id in work.into_iter().chain([reader]) {
            let node = &graph[id];
            let operand = |arg: &Id| own.get(arg).copied().unwrap_or(shared[arg.index()]);
            let args = Vec::from_iter(node.args.iter().map(operand));
            own.insert(id, builder.within(node.context(), || builder.add(node.op.clone(), &args)));
        }
        Some(own[&reader])
    })
}

/// For each node, whether it is elementwise work on overlapping windows, or a view of such work.
fn window_work(graph: &Graph) -> Vec<bool> {
    let mut is_windows = Vec::with_capacity(graph.nodes.len());
    let mut is_work = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let reads = |flags: &[bool]| node.args.iter().any(|arg| flags[arg.index()]);
        let overlaps = matches!(node.op, Op::Unfold(_))
            && node.ty.elements() > graph[node.args[0]].ty.elements();
        let is_map = matches!(node.op, Op::Map(_));
        // Windows of stored windows would repeat the work for each tap.
        let is_plain_view = node.op.is_view() && !overlaps;
        is_work.push(is_map && reads(&is_windows) || is_plain_view && reads(&is_work));
        is_windows.push(overlaps || (is_map || is_plain_view) && reads(&is_windows));
    }
    is_work
}

/// The work on windows that `root` needs, with itself, unless there is too much.
fn work_under(graph: &Graph, root: Id, is_window_work: &[bool]) -> Option<BTreeSet<Id>> {
    let mut found = BTreeSet::new();
    let mut pending = vec![root];
    while let Some(id) = pending.pop() {
        if is_window_work[id.index()] && found.insert(id) {
            pending.extend(&graph[id].args);
        }
        if found.len() > MOST_COPIED {
            return None;
        }
    }
    Some(found)
}
