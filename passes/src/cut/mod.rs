//! Cutting tensors that are larger than one buffer into [`Pages`].
//!
//! Afterwards a large leaf is read through an [`Op::Page`] for each page, and a large output's port
//! appears once for each page.
//!
//! Under Exact, a sum is cut only where that keeps its order. One that cannot be stays whole, for
//! the host.

mod blocks;
mod pages;
mod unstored;

pub use pages::Pages;

use crate::expand::expand;
use crate::rewrite::experts::by_page;
use gradloom_ir::{
    Builder, Composite, Error, Expr, Graph, Id, Node, Numerics, Op, Port, Span, Type,
};
use indexmap::IndexMap;
use pages::{Block, halves, lengths, whole};
use std::collections::HashMap;
use std::ops::Range;
use unstored::{takes_memory, unstored};

/// That is 64 GiB in WebGPU's default bindings. Each page is a kernel, so far more would take
/// minutes to plan.
const MOST_PAGES: usize = 512;

/// The graph with no stored value above `limit` bytes, but for those of ops that cannot be cut.
///
/// It will be partitioned into regions of so many `buffers`.
pub fn cut(
    graph: &Graph,
    numerics: Numerics,
    limit: usize,
    buffers: usize,
) -> Result<Graph, Error> {
    let is_large = |ty: &Type| Pages::of(ty, limit).is_some();
    if !graph.nodes.iter().any(|node| is_large(&node.ty)) {
        return Ok(graph.clone());
    }
    let is_exact = |node: &Node| node.numerics.unwrap_or(numerics) == Numerics::Exact;
    // A composite reads through a large view as well as through a small one.
    let is_stored_large = |graph: &Graph, id: Id| is_large(&graph[graph.behind_views(id)].ty);
    let is_cuttable = |graph: &Graph, node: &Node| {
        // Words are cut along the depth, as they would take many times the memory once they were
        // unpacked. That regroups the sum.
        let has_words = matches!(node.op, Op::Composite(Composite::Quantised(op)) if op.is_plain())
            && !is_exact(node)
            && Pages::of(&graph[node.args[1]].ty, limit).is_some_and(|pages| pages.axis == 0);
        let mut operands = graph
            .owner(node)
            .args
            .iter()
            .enumerate()
            .filter(|&(operand, _)| !has_words || operand != 1);
        !is_large(&node.ty) && !operands.any(|(_, &arg)| is_stored_large(graph, arg))
    };
    let graph = expand(graph, is_cuttable)?;
    let graph = by_page(&graph, numerics, limit).unwrap_or(graph);

    let builder = Builder::default();
    let mut values: Vec<Value<'_>> = Vec::with_capacity(graph.nodes.len());
    let is_unstored = unstored(&graph, numerics, buffers, is_large);
    for (id, node) in graph.iter() {
        let args: Vec<&Value<'_>> = node.args.iter().map(|arg| &values[arg.index()]).collect();
        let value = builder.within(node.context(), || match is_unstored[id.index()] {
            true => Ok(Value::Whole(uncut(&builder, node, &args))),
            false => cut_node(&builder, node, &args, limit, is_exact(node)),
        });
        values.push(value.map_err(|message| Error { message, origin: node.origin.clone() })?);
    }
    for output in &graph.outputs {
        let value = &values[output.value.index()];
        let node = &graph[output.value];
        check_size(&builder, &node.ty, limit)
            .map_err(|message| Error { message, origin: node.origin.clone() })?;
        builder.within(node.context(), || match Pages::of(&node.ty, limit) {
            Some(pages) => pages
                .blocks()
                .for_each(|block| builder.output(output.port.clone(), value.read(&block))),
            None => builder.output(output.port.clone(), value.whole()),
        });
    }
    Ok(builder.finish()?.prune(|_| false))
}

/// For each update's value, the node that holds the old value of the same page.
pub fn overwritten(graph: &Graph) -> IndexMap<Id, Id> {
    let mut leaves = HashMap::new();
    for (id, node) in graph.iter() {
        let (leaf, start) = if let Op::Page { start, .. } = node.op {
            (&graph[node.args[0]], start)
        } else {
            (node, 0)
        };
        if let Op::Parameter(name, _) = &leaf.op {
            leaves.insert((name, start), id);
        }
    }
    let mut written = HashMap::new();
    let updates = graph.outputs.iter().filter_map(|output| {
        let Port::Update(name) = &output.port else { return None };
        let end: &mut usize = written.entry(name).or_default();
        let start = std::mem::replace(end, *end + graph[output.value].ty.elements());
        Some((output.value, *leaves.get(&(name, start))?))
    });
    updates.collect()
}

fn uncut<'b>(builder: &'b Builder, node: &Node, args: &[&Value<'b>]) -> Expr<'b> {
    builder.add(node.op.clone(), &Vec::from_iter(args.iter().map(|arg| arg.whole())))
}

fn cut_node<'b>(
    builder: &'b Builder,
    node: &Node,
    args: &[&Value<'b>],
    limit: usize,
    is_exact: bool,
) -> Result<Value<'b>, String> {
    let uncut = || uncut(builder, node, args);
    let reads_pages = args.iter().any(|arg| matches!(arg, Value::Paged { .. }));
    let pages = Pages::of(&node.ty, limit);
    if !reads_pages && (pages.is_none() || !takes_memory(node)) {
        return Ok(Value::Whole(uncut()));
    }
    check_size(builder, &node.ty, limit)?;
    let blocks: Vec<Block> =
        pages.as_ref().map_or(vec![whole(&node.ty.shape)], |pages| pages.blocks().collect());
    let parts: Vec<Expr<'b>> = match &pages {
        Some(pages) if node.op.is_stored() => {
            let leaf = uncut();
            let page = |range: Range<usize>| {
                leaf.apply(Op::Page { start: range.start, length: range.len() })
            };
            blocks.iter().map(|block| page(pages.range(block)).reshape(&lengths(block))).collect()
        }
        _ => {
            let keeps_order = is_exact && node.ty.dtype.is_float();
            let cutter = blocks::Cutter { builder, node, args, limit, keeps_order };
            let cut: Option<_> = blocks.iter().map(|block| cutter.block(block)).collect();
            cut.unwrap_or_else(|| {
                let value = Value::Whole(uncut());
                blocks.iter().map(|block| value.read(block).apply(Op::Barrier)).collect()
            })
        }
    };
    Ok(match pages {
        Some(pages) => Value::Paged { ty: node.ty.clone(), pages, parts },
        None => Value::Whole(parts[0]),
    })
}

fn check_size(builder: &Builder, ty: &Type, limit: usize) -> Result<(), String> {
    match Pages::of(ty, limit).map_or(1, |pages| pages.count()) {
        ..=MOST_PAGES => builder.check_size(),
        count => Err(format!(
            "{ty} needs {count} of the GPU's largest buffers, and the limit is {MOST_PAGES}"
        )),
    }
}

/// What a node has become.
enum Value<'b> {
    Whole(Expr<'b>),
    Paged { ty: Type, pages: Pages, parts: Vec<Expr<'b>> },
}

impl<'b> Value<'b> {
    fn ty(&self) -> Type {
        match self {
            Value::Whole(value) => value.ty(),
            Value::Paged { ty, .. } => ty.clone(),
        }
    }

    fn whole(&self) -> Expr<'b> {
        self.read(&whole(&self.ty().shape))
    }

    /// One block, put together from the pages that hold it.
    fn read(&self, block: &Block) -> Expr<'b> {
        match self {
            Value::Whole(value) if *block == whole(&value.shape()) => *value,
            Value::Whole(value) => value.apply(Op::Slice(block.iter().copied().collect())),
            Value::Paged { pages, parts, .. } => match pages.boundary(block) {
                Some((axis, at)) => {
                    let halves = halves(block, axis, at).map(|half| self.read(&half));
                    halves[0].builder.add(Op::Concat(axis), &halves)
                }
                None => {
                    let page = pages.holding(pages.range(block).start);
                    let within = |(span, page): (&Span, Span)| Span {
                        start: span.start - page.start,
                        ..*span
                    };
                    Value::Whole(parts[page])
                        .read(&block.iter().zip(pages.block(page)).map(within).collect())
                }
            },
        }
    }

    /// A run of row-major elements, as a vector.
    fn read_flat(&self, range: Range<usize>) -> Expr<'b> {
        let run = |part: Expr<'b>, start: usize, end: usize| {
            part.reshape(&[part.ty().elements()]).slice(0, Span::new(start, end - start))
        };
        match self {
            Value::Whole(value) => run(*value, range.start, range.end),
            Value::Paged { pages, parts, .. } => {
                let runs =
                    (pages.holding(range.start)..=pages.holding(range.end - 1)).map(|page| {
                        let held = pages.range(&pages.block(page));
                        run(
                            parts[page],
                            range.start.max(held.start) - held.start,
                            range.end.min(held.end) - held.start,
                        )
                    });
                crate::expand::concat(parts[0].builder, 0, &runs.collect::<Vec<_>>())
            }
        }
    }
}
