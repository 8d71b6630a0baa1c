//! Dots in Exact's order, straight from memory.
//!
//! ```text
//! compute the reductions that a vector needs                      (the prologue)
//! for each term of this thread's block, in order: sum = fma(a, b, sum)
//! leave the tree of the blocks' sums to `lines`
//! ```
//!
//! Nothing is reused through workgroup memory, so this suits products with little to reuse: vectors
//! times matrices, and depthwise convolutions. It also takes integers. Dots with equally many results
//! share a kernel, so that an epilogue may combine them.

use super::lines::{Lines, Prologue, Share};
use super::neutral;
use super::rows::{self, Row};
use crate::Refusal;
use crate::evaluate::{Evaluator, multiply_add, register_dtype};
use crate::families::matmul::terms::Terms;
use crate::families::team::Team;
use crate::kernel::require;
use crate::shader::{Place, Val};
use crate::work::{THREADS, Work};
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Id, Op, Reduction};
use indexmap::IndexMap;

/// The terms that a thread loads at once: a 32-byte sector, if they are neighbours.
const IN_FLIGHT: usize = 8;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let graph = &work.graph;
    let mut by_elements: IndexMap<usize, Vec<Terms>> = IndexMap::new();
    let mut follows_a_dot = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        let reads_a_dot = node.args.iter().any(|arg| follows_a_dot[arg.index()]);
        follows_a_dot.push(reads_a_dot || matches!(node.op, Op::Dot(_)));
        if let Op::Dot(contraction) = &node.op {
            require!(contraction.bands.is_empty(), "it takes no dot whose terms include padding");
            by_elements.entry(node.ty.elements()).or_default().push(Terms::of(work, id));
        }
    }
    let Some((_, first)) = by_elements.first() else {
        return Err(Refusal::Unsupported("the region has no dot".into()));
    };

    // The prologue's one row is as long as the vectors.
    let columns = first[0].depth.get().into();
    let prologue: Prologue<'_> = &|values, thread| {
        let team = Team::consecutive(thread, THREADS, work.job.target.subgroup);
        Row { team: &team, number: values.shader.index(0), columns }.reduced(work, values)
    };
    let is_from_prologue = |id: Id| !follows_a_dot[id.index()];
    if graph.outputs.iter().any(|output| is_from_prologue(output.value)) {
        rows::lower_some(work, 1, columns, is_from_prologue)?;
    }

    for (&elements, dots) in &by_elements {
        let is_own = |id: Id| follows_a_dot[id.index()] && graph[id].ty.elements() == elements;
        let ty = &graph[dots[0].dot].ty;
        let lines = Lines {
            name: "exact_chains",
            reduction: Reduction::Sum,
            dtype: register_dtype(ty.dtype),
            sums: dots.len(),
            lines: work.inner_length("elements", ty.shape.iter().copied()),
            is_interleaved: dots[0].is_interleaved,
            prologue: Some(prologue),
            sink: &|values, places, sums| {
                let results = dots.iter().map(|terms| terms.dot).zip(sums.chunks(places.len()));
                values.finish_some(places, &Vec::from_iter(results), is_own);
            },
        };
        lines.lower(work, dots[0].depth.div_ceil(BLOCK), 1, &|values, share| {
            dots.iter().flat_map(|terms| chain(work, values, terms, share)).collect()
        })?;
    }
    Ok(())
}

/// The sum of one block of a dot, for each of a thread's elements.
fn chain<'s>(
    work: &Work<'_>,
    values: &Evaluator<'s>,
    terms: &Terms,
    Share { lines, block, .. }: Share<'_, 's>,
) -> Vec<Val<'s>> {
    let shader = values.shader;
    let dtype = register_dtype(work.graph[terms.dot].ty.dtype);
    let depth = terms.depth.in_quads();
    shader.comment("Run this thread's chain through its block.");
    // A dot without terms has one block, which is empty.
    let is_real = block.is_zero() | (block * BLOCK).clamped(depth).inside;
    let start = is_real.select(values.zero(dtype), neutral(shader, Reduction::Sum, dtype));
    let sums = shader.vars("sum", &vec![start; lines.len()]);
    let longest = depth.nominal().min(BLOCK);
    let batch_terms = longest.clamp(1, IN_FLIGHT);
    shader.repeat("batch", longest.div_ceil(batch_terms), |batch| {
        let first = block * BLOCK + batch * batch_terms;
        let places = Vec::from_iter((0..batch_terms).map(|term| (first + term).clamped(depth)));
        let factors = |k: &Place<'s>| {
            Vec::from_iter(lines.iter().map(|line| terms.factors(values, line.at, k.at)))
        };
        let factors = Vec::from_iter(places.iter().map(factors));
        shader.keep_loads(factors.iter().flatten().flatten().copied());
        for (k, factors) in places.iter().zip(factors) {
            sums.update(|line, sum| {
                let [a, b] = factors[line];
                k.inside.select(multiply_add(dtype, a, b, sum), sum)
            });
        }
    });
    sums.get()
}
