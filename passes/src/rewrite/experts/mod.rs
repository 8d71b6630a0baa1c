//! Products with gathered matrices, as in a mixture of experts, without a copy for each token.
//!
//! - Many tokens are put in [`Blocks`] of one expert each. A block's product is dense, and reads
//!   its matrix once. Each sum keeps its terms and their order, and so its bits.
//! - The weights' gradient is a scatter of one outer product for each token. It becomes one product
//!   for each block, which adds in another order.
//! - The matrices that are then still gathered, for blocks or for a few tokens, are read in place:
//!   each product gets a gather of its own, which the partitioner fuses into it. So is a cast that
//!   follows the gather, as of half-precision matrices.
//! - A stack that is larger than one buffer gets such a product for each of its pages.

mod blocks;
mod in_place;
mod pages;

pub(crate) use in_place::reads_in_place;
pub(super) use in_place::separate_gathers;
pub(crate) use pages::by_page;

use super::{Fidelity, rebuilt};
use blocks::Blocks;
use gradloom_ir::{
    Axes, Binary, Contraction, DType, Elementwise, Expr, Graph, MAX_RANK, Node, Numerics, Op,
    Reduction, Shape, inverse,
};
use std::ops::Range;

/// With fewer elements in all tokens' matrices, the kernels that make blocks cost more than they
/// save.
const LEAST_GATHERED: usize = 1 << 20;
/// Blocks copy the tokens' vectors, so a matrix must be this many times as large as those.
const LEAST_GAIN: usize = 4;
/// Sorted tokens take about two blocks for each expert, so with this many the matrices halve.
const LEAST_TOKENS_PER_EXPERT: usize = 4;
/// Up to so many terms, a product takes about as long as writing its result.
const MOST_MASKED_TOKENS: usize = 128;
/// The most nodes that are searched for the products in a gradient. Shared ones count each time.
const MOST_SUMMED_NODES: usize = 32;

/// Labels that no contraction has: a block, and a token's slot in it.
const BLOCK: usize = 2 * MAX_RANK;
const SLOT: usize = BLOCK + 1;

/// The graph with such products taken in blocks, and how many there were, unless there are none.
pub(super) fn group(graph: &Graph, numerics: Numerics) -> Option<(Graph, usize)> {
    let moves_matrices = |node: &Node| match node.op {
        Op::Gather(_) => node.ty.elements() >= LEAST_GATHERED,
        Op::Scatter(..) => graph[node.args[2]].ty.elements() >= LEAST_GATHERED,
        _ => false,
    };
    if !graph.nodes.iter().any(moves_matrices) {
        return None;
    }
    rebuilt(graph, |id, values| {
        let node = &graph[id];
        let args = Vec::from_iter(node.args.iter().map(|arg| values[arg.index()]));
        let posture = node.numerics.unwrap_or(numerics);
        let may_reorder = may_reorder(node, numerics);
        match &node.op {
            Op::Dot(dot) if dot.bands.is_empty() => {
                let [lhs, rhs] = Labelled::operands(dot, &args);
                let product = |x, matrices| product(x, matrices, &dot.result(), may_reorder);
                product(&lhs, &rhs).or_else(|| product(&rhs, &lhs))
            }
            &Op::Scatter(axis, Some(Reduction::Sum)) if may_reorder => {
                let lookup = Lookup::new(args[0], axis, args[1])?;
                let is_alike = |x: Expr<'_>| x.node().numerics.unwrap_or(numerics) == posture;
                lookup.add_products(args[2], &is_alike)
            }
            _ => None,
        }
    })
}

/// Whether the sums of `node` may take their terms in another order.
fn may_reorder(node: &Node, numerics: Numerics) -> bool {
    node.numerics.unwrap_or(numerics).admits(Fidelity::Envelope.error(node.ty.dtype))
}

/// A value with a label for each axis, as in an einsum.
#[derive(Clone)]
struct Labelled<'b> {
    value: Expr<'b>,
    labels: Axes,
}

impl<'b> Labelled<'b> {
    fn operands(dot: &Contraction, args: &[Expr<'b>]) -> [Labelled<'b>; 2] {
        [(args[0], &dot.lhs), (args[1], &dot.rhs)]
            .map(|(value, labels)| Labelled { value, labels: labels.clone() })
    }

    /// The value under any transposes, with the labels that its axes end up with.
    fn untransposed(mut self) -> Labelled<'b> {
        while let Op::Transpose(order) = self.value.op() {
            self.labels = inverse(&order).iter().map(|&axis| self.labels[axis]).collect();
            self.value = self.value.args()[0];
        }
        self
    }

    fn dot(&self, other: &Labelled<'b>, result: &[usize]) -> Expr<'b> {
        self.value.dot(Contraction::new(&self.labels, &other.labels, result), other.value)
    }

    fn axis(&self, label: usize) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn length(&self, label: usize) -> Option<usize> {
        Some(self.value.shape()[self.axis(label)?])
    }

    /// The value with its axes in the order of `labels`. One that it lacks has length one, and
    /// those that `labels` lacks must have that length.
    fn arranged(&self, labels: &[usize]) -> Expr<'b> {
        let mut order = Axes::from_iter(labels.iter().filter_map(|&label| self.axis(label)));
        order.extend(self.value.ty().other_axes(&order));
        let shape = Shape::from_iter(labels.iter().map(|&label| self.length(label).unwrap_or(1)));
        self.value.transpose(&order).reshape(&shape)
    }
}

/// The axes that number the tokens, in row-major order.
struct Tokens {
    labels: Axes,
    shape: Shape,
}

impl Tokens {
    /// The labels that are not the tokens'.
    fn others(&self, labels: &[usize]) -> Axes {
        labels.iter().copied().filter(|label| !self.labels.contains(label)).collect()
    }

    /// Those of its axes that a `result` sums over, as when a token goes to several experts.
    fn summed(&self, result: &[usize]) -> Axes {
        let is_summed =
            |&axis: &usize| self.shape[axis] > 1 && !result.contains(&self.labels[axis]);
        (0..self.labels.len()).filter(is_summed).collect()
    }

    /// The elements that `x` has for one token.
    fn width(&self, x: &Labelled<'_>) -> usize {
        self.others(&x.labels).iter().filter_map(|&label| x.length(label)).product()
    }
}

/// A table of one slice for each expert along `axis`, and the expert of each token.
#[derive(Clone, Copy)]
struct Lookup<'b> {
    table: Expr<'b>,
    axis: usize,
    ids: Expr<'b>,
}

impl<'b> Lookup<'b> {
    /// There is none unless the indices pick whole slices.
    fn new(table: Expr<'b>, axis: usize, indices: Expr<'b>) -> Option<Lookup<'b>> {
        let count = indices.shape()[axis];
        let is_by_slices = indices.ty().elements() == count && table.ty().elements() > 0;
        is_by_slices.then(|| Lookup { table, axis, ids: indices.reshape(&[count]) })
    }

    fn experts(self) -> usize {
        self.table.shape()[self.axis]
    }

    fn count(self) -> usize {
        self.ids.ty().elements()
    }

    /// The elements of one expert's slice.
    fn slice(self) -> usize {
        self.table.ty().elements() / self.experts()
    }

    /// Whether blocks repay copying vectors of this `width` for each token.
    fn pays(self, width: usize) -> bool {
        self.count() * self.slice() >= LEAST_GATHERED && self.slice() >= LEAST_GAIN * width
    }

    fn is_crowded(self) -> bool {
        self.count() >= LEAST_TOKENS_PER_EXPERT * self.experts()
    }

    /// The tokens' axes in `slices`, a reshape of the tokens' slices, unless it mixes them with
    /// others.
    fn tokens(self, slices: &Labelled<'b>) -> Option<(Range<usize>, Tokens)> {
        let shape = slices.value.shape();
        let outer = self.table.ty().around(self.axis)[0];
        let holds = |axes: Range<usize>, count| shape[axes].iter().product::<usize>() == count;
        let start = (0..=shape.len()).find(|&start| holds(0..start, outer))?;
        let end = (start..=shape.len()).find(|&end| holds(start..end, self.count()))?;
        let labels = slices.labels[start..end].into();
        Some((start..end, Tokens { labels, shape: shape[start..end].into() }))
    }

    /// Indices that pick the slices of these experts.
    fn line(self, experts: Expr<'b>) -> Expr<'b> {
        let mut shape = Shape::from_elem(1, self.table.rank());
        shape[self.axis] = experts.ty().elements();
        experts.reshape(&shape)
    }

    /// The table plus each token's `updates`, if those are a product, or a sum of a few.
    fn add_products(
        self,
        updates: Expr<'b>,
        is_alike: &dyn Fn(Expr<'_>) -> bool,
    ) -> Option<Expr<'b>> {
        // Matrices that several products read have a sum for a gradient.
        let mut pending = vec![updates];
        let mut table = self.table;
        for _ in 0..MOST_SUMMED_NODES {
            let Some(term) = pending.pop() else { return Some(table) };
            match term.op() {
                Op::Reshape(_) => pending.extend(term.args()),
                Op::Map(Elementwise::Binary(Binary::Add)) if is_alike(term) => {
                    pending.extend(term.args())
                }
                _ => table = Lookup { table, ..self }.add_product(term, is_alike)?,
            }
        }
        None
    }

    fn add_product(
        self,
        updates: Expr<'b>,
        is_alike: &dyn Fn(Expr<'_>) -> bool,
    ) -> Option<Expr<'b>> {
        // The product's own labels are the positions of its axes.
        let positions = Labelled { value: updates, labels: (0..updates.rank()).collect() };
        let Labelled { value: product, labels: moved } = positions.untransposed();
        let Op::Dot(dot) = product.op() else { return None };
        let updates = Labelled { value: updates, labels: inverse(&moved) };
        let (axes, tokens) = self.tokens(&updates)?;
        let factors = Labelled::operands(&dot, &product.args());
        let width = factors.iter().map(|factor| tokens.width(factor)).sum();
        let is_masked = self.count() <= MOST_MASKED_TOKENS && self.pays(self.experts() * width);
        if !is_alike(product)
            || !dot.bands.is_empty()
            || !(is_masked || (self.is_crowded() && self.pays(width)))
        {
            return None;
        }
        let blocks = if is_masked {
            Blocks::masked(self.ids, self.experts())
        } else {
            Blocks::sorted(self.ids, self.experts()).0
        };
        let [lhs, rhs] = factors.map(|factor| blocks.fill(&factor, &tokens));
        let result = spliced(&updates.labels, axes, BLOCK);
        let sums = lhs.dot(&rhs, &result);
        let sums = sums.reshape(&self.table.ty().with_length(self.axis, blocks.count()).shape);
        Some(if is_masked {
            self.table + sums
        } else {
            self.table.scatter(self.axis, Some(Reduction::Sum), self.line(blocks.experts), sums)
        })
    }
}

/// An operand that is each token's slice of a table.
struct Gathered<'b> {
    lookup: Lookup<'b>,
    /// Under any transposes.
    matrices: Labelled<'b>,
    /// Which of their axes are the tokens'.
    axes: Range<usize>,
    tokens: Tokens,
    /// The operand's, which need not be the table's.
    dtype: DType,
}

impl<'b> Gathered<'b> {
    /// One cast may lie anywhere among the views of the gather.
    fn new(operand: &Labelled<'b>) -> Option<Gathered<'b>> {
        let is_cast = |x: Expr<'b>| matches!(x.op(), Op::Map(Elementwise::Cast(_)));
        let dtype = operand.value.dtype();
        let mut matrices = operand.clone().untransposed();
        if is_cast(matrices.value) {
            matrices = Labelled { value: matrices.value.args()[0], ..matrices }.untransposed();
        }
        let mut gather = matrices.value;
        while matches!(gather.op(), Op::Reshape(_)) || (is_cast(gather) && gather.dtype() == dtype)
        {
            gather = gather.args()[0];
        }
        let Op::Gather(axis) = gather.op() else { return None };
        let lookup = Lookup::new(gather.args()[0], axis, gather.args()[1])?;
        let (axes, tokens) = lookup.tokens(&matrices)?;
        Some(Gathered { lookup, matrices, axes, tokens, dtype })
    }

    /// A like operand of `shape`, from the slices of these `experts` in `table`.
    fn read(&self, table: Expr<'b>, experts: Expr<'b>, shape: &[usize]) -> Expr<'b> {
        table.gather(self.lookup.axis, self.lookup.line(experts)).reshape(shape).cast(self.dtype)
    }
}

/// The product of `x` and `matrices` in blocks, if those are gathered for many tokens.
fn product<'b>(
    x: &Labelled<'b>,
    matrices: &Labelled<'b>,
    result: &[usize],
    may_reorder: bool,
) -> Option<Expr<'b>> {
    let gathered = Gathered::new(matrices)?;
    let Gathered { lookup, matrices, axes, tokens, .. } = &gathered;
    let kept = tokens.others(result);
    let length = |&label: &usize| x.length(label).or(matrices.length(label));
    let kept_shape = Shape::from_iter(kept.iter().filter_map(length));
    let summed = tokens.summed(result);
    let width = tokens.width(x) + kept_shape.iter().product::<usize>();
    if !lookup.is_crowded() || !lookup.pays(width) || !(summed.is_empty() || may_reorder) {
        return None;
    }

    let (blocks, slots) = Blocks::sorted(lookup.ids, lookup.experts());
    let x = blocks.fill(x, tokens);
    let shape = spliced(&matrices.value.shape(), axes.clone(), blocks.count());
    let chosen = gathered.read(lookup.table, blocks.experts, &shape);
    let labels = spliced(&matrices.labels, axes.clone(), BLOCK).into();
    let in_blocks = [&[BLOCK, SLOT], &kept[..]].concat();
    let products = x.dot(&Labelled { value: chosen, labels }, &in_blocks);

    let by_slot = products.reshape(&[blocks.slots(), kept_shape.iter().product()]);
    let by_token = by_slot.gather(0, slots.reshape(&[lookup.count(), 1]));
    let value = by_token.reshape(&[&tokens.shape[..], &kept_shape].concat()).sum(&summed);
    Some(
        Labelled { value, labels: tokens.labels.iter().copied().chain(kept).collect() }
            .arranged(result),
    )
}

/// `items` with one `item` in place of a range.
fn spliced(items: &[usize], range: Range<usize>, item: usize) -> Vec<usize> {
    [&items[..range.start], &[item], &items[range.end..]].concat()
}
