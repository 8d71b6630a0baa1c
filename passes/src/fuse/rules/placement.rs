//! Storing a value, or computing it again in each reader.

use crate::fuse::fusion::Fusion;
use crate::fuse::moves::Proposals;
use crate::partition::{Placement, Region};
use gradloom_ir::{Binary, Composite, Elementwise, Formula, Graph, Id, Op, Reduction, Unary};
use indexmap::IndexSet;

/// The most kernels that recompute one value. Each gets a copy of the work in its shader.
const MOST_READERS: usize = 6;

/// Each reader of a stored elementwise value computes it instead, as its prologue.
///
/// It saves the value's memory and traffic, and often a kernel. It costs the work again in each
/// reader, and for each time that a reader needs an element.
pub fn recompute(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    let is_ranked = ranked(fusion);
    let results = IndexSet::<Id>::from_iter(graph.outputs.iter().map(|output| output.value));
    let may_inline = |&value: &Id| {
        let readers = fusion.readers(value);
        is_elementwise(graph, value)
            && !results.contains(&value)
            && fusion.placements[value.index()] == Placement::Greedy
            && readers.len() <= MOST_READERS
            && readers.iter().all(|&reader| takes_prologue(&fusion.regions[reader]))
    };
    for (_, region) in fusion.running() {
        let values = Vec::from_iter(region.outputs.iter().copied().filter(may_inline));
        let mut sets = IndexSet::<&[Id]>::from_iter(values.chunks(1));
        // An activation's gradient reads several steps of it, which only pay together. What they
        // start from stays stored: the kernel's anchor, or else the first of them.
        let is_cheap = |&value: &Id| !is_multiplied(fusion, value);
        let steps = Vec::from_iter(values.iter().copied().filter(is_cheap));
        sets.extend((0..steps.len().min(2)).map(|first| &steps[first..]));
        for set in sets {
            let work = work_behind(fusion, region, set);
            if !needs_one_rounding(fusion, &work, &is_ranked) {
                proposals.add(set[0], |edit| {
                    work.iter().for_each(|&id| edit.switch_placement(id, Placement::Inlined));
                    Some(())
                });
            }
        }
    }
}

/// A product or attention stores its result, and the elementwise work on it gets a kernel of its
/// own.
///
/// Such a kernel has few threads and little room in registers, so it streams the operands of a long
/// epilogue far more slowly than a map does.
pub fn separate_epilogue(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (_, region) in fusion.running() {
        let is_anchor = |&&id: &&Id| {
            matches!(Formula::of(graph, &graph[id]), Formula::Matmul | Formula::Attention)
        };
        if let Some(&anchor) = region.members.iter().find(is_anchor)
            && region.members.iter().any(|&id| id > anchor && is_elementwise(graph, id))
        {
            proposals.add(anchor, |edit| {
                edit.switch_placement(anchor, Placement::Stored);
                Some(())
            });
        }
    }
}

fn is_elementwise(graph: &Graph, id: Id) -> bool {
    matches!(
        graph[id].op,
        Op::Map(_)
            | Op::Concat(_)
            | Op::Gather(_)
            | Op::Composite(Composite::Gelu | Composite::GeluTanh)
    )
}

/// Whether a kernel reads its operands element by element, so that any can be computed on the way.
fn takes_prologue(region: &Region) -> bool {
    use Formula::{Map, Matmul, Reduce, Rows};
    let reads_words = |op: &Op| matches!(op, Op::Composite(Composite::Quantised(_)));
    matches!(region.graph.formula(), Map | Rows { .. } | Reduce | Matmul)
        && !region.graph.nodes.iter().any(|node| reads_words(&node.op))
}

/// Whether a product reads `value` as a factor, and so needs each element many times.
fn is_multiplied(fusion: &Fusion, value: Id) -> bool {
    let graph = &fusion.graph;
    let nodes = fusion.readers(value).iter().flat_map(|&reader| &fusion.regions[reader].members);
    let products = nodes.filter(|&&id| Formula::of(graph, &graph[id]).is_product());
    products.flat_map(|&id| &graph[id].args[..2]).any(|&arg| graph.behind_views(arg) == value)
}

/// `values`, and the elementwise ops of their size in `region` that lead to them and are not
/// stored.
fn work_behind(fusion: &Fusion, region: &Region, values: &[Id]) -> IndexSet<Id> {
    let graph = &fusion.graph;
    let mut work = IndexSet::<Id>::from_iter(values.iter().copied());
    let mut next = 0;
    while let Some(&reader) = work.get_index(next) {
        let is_part = |&id: &Id| {
            let is_passing =
                region.members.binary_search(&id).is_ok() && !region.outputs.contains(&id);
            let is_as_large = graph[id].ty.elements() >= graph[reader].ty.elements();
            let is_free = fusion.placements[id.index()] == Placement::Greedy;
            is_passing && is_as_large && is_free && is_elementwise(graph, id)
        };
        work.extend(graph[reader].args.iter().map(|&arg| graph.behind_views(arg)).filter(is_part));
        next += 1;
    }
    work
}

/// Whether a float among `work` must have the same bits wherever it is read, which only storing it
/// ensures.
///
/// Two kernels may round it differently, and then no element might equal its own maximum. And a
/// driver fuses one of two products into their difference, which then is not zero where they are
/// equal.
fn needs_one_rounding(fusion: &Fusion, work: &IndexSet<Id>, is_ranked: &[bool]) -> bool {
    let graph = &fusion.graph;
    let source = |arg: &Id| graph.behind_views(*arg);
    let is_at_risk = |id: &Id| work.contains(id) && graph[*id].ty.dtype.is_float();
    let is_at_hand = |id: Id| work.contains(&id) || matches!(graph[id].op, Op::Fill(..));
    let regions = work.iter().flat_map(|&id| fusion.homes(id).iter().chain(fusion.readers(id)));
    let regions = IndexSet::<&usize>::from_iter(regions);
    regions.into_iter().flat_map(|&region| &fusion.regions[region].members).any(|&id| {
        let node = &graph[id];
        let sources = || node.args.iter().map(source);
        let meets_itself = matches!(node.args[..], [a, b] if a != b && source(&a) == source(&b));
        let is_sensitive = match node.op {
            Op::Map(Elementwise::Compare(_)) => !sources().all(is_at_hand),
            Op::Reduce(Reduction::Max | Reduction::Min, _) => true,
            _ if meets_itself => is_product(&graph[source(&node.args[0])].op),
            _ => is_ranked[id.index()] && is_elementwise(graph, id) && !work.contains(&id),
        };
        is_sensitive && sources().any(|id| is_at_risk(&id))
    })
}

/// Whether an op may end in a multiplication.
fn is_product(op: &Op) -> bool {
    match op {
        Op::Map(Elementwise::Binary(op)) => matches!(op, Binary::Mul | Binary::Div | Binary::Pow),
        Op::Map(Elementwise::Unary(op)) => *op != Unary::Relu,
        _ => matches!(op, Op::Composite(_)),
    }
}

/// For each node, whether it leads to a maximum, a minimum or a comparison with other data, through
/// elementwise work that is not stored.
fn ranked(fusion: &Fusion) -> Vec<bool> {
    let graph = &fusion.graph;
    let mut is_ranked = vec![false; graph.nodes.len()];
    for (id, node) in graph.iter().rev() {
        is_ranked[id.index()] &= fusion.readers(id).is_empty();
        let ranks_operands = match node.op {
            Op::Reduce(Reduction::Max | Reduction::Min, _) => true,
            Op::Map(Elementwise::Compare(_)) => {
                !node.args.iter().any(|&arg| matches!(graph[arg].op, Op::Fill(..)))
            }
            _ => is_ranked[id.index()] && (node.op.is_view() || is_elementwise(graph, id)),
        };
        if ranks_operands {
            node.args.iter().for_each(|arg| is_ranked[arg.index()] = true);
        }
    }
    is_ranked
}
