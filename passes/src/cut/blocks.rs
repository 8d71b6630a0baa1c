//! Computing one block of an op's result from blocks of its operands that each fit in a buffer.

use super::Value;
use super::pages::{Block, capacity, halves, lengths, whole, with};
use crate::expand::concat;
use gradloom_ir::interpreter::order;
use gradloom_ir::{
    Axes, Binary, Builder, Compare, Composite, Edge, Expr, Format, Node, Op, Quantised, Reduction,
    Span, Window, inverse, strides,
};

/// The most parts that a window or a scatter is taken in.
const MOST_TERMS: usize = 512;

pub(super) struct Cutter<'a, 'b> {
    pub builder: &'b Builder,
    pub node: &'a Node,
    pub args: &'a [&'a Value<'b>],
    pub limit: usize,
    /// Whether sums and products must keep Exact's order.
    pub keeps_order: bool,
}

impl<'b> Cutter<'_, 'b> {
    /// A block of neighbouring positions that is part of a page, or `None` if the op cannot be cut
    /// that small.
    pub fn block(&self, block: &Block) -> Option<Expr<'b>> {
        let op = &self.node.op;
        let shape = lengths(block);
        let x = self.args[0];
        let from = self.args[0].ty().shape;
        Some(
            match op {
                Op::Map(_) | Op::Barrier => self.builder.add(
                    op.clone(),
                    &self.args.iter().map(|arg| arg.read(block)).collect::<Vec<_>>(),
                ),
                Op::Reshape(to) => {
                    let start: usize = block
                        .iter()
                        .zip(strides(to))
                        .map(|(span, stride)| span.start * stride)
                        .sum();
                    x.read_flat(start..start + shape.iter().product::<usize>()).reshape(&shape)
                }
                Op::Transpose(order) => x
                    .read(&inverse(order).iter().map(|&axis| block[axis]).collect())
                    .transpose(order),
                Op::Broadcast(_) => x.read(&clipped(block, &from)).broadcast(&shape),
                Op::Slice(spans) => {
                    let span = |(part, all): (&Span, &Span)| Span {
                        start: all.start + part.start * all.step,
                        length: part.length,
                        step: all.step,
                    };
                    x.read(&block.iter().zip(spans).map(span).collect())
                }
                &Op::Reverse(axis) => x
                    .read(&with(
                        block,
                        axis,
                        Span::new(from[axis] - block[axis].end(), shape[axis]),
                    ))
                    .apply(op.clone()),
                Op::Pad(edges, value) => {
                    let overlaps = (0..from.len())
                        .map(|axis| overlap(edges[axis].span(from[axis]), block[axis]));
                    match overlaps.collect::<Option<(Block, Vec<Edge>)>>() {
                        Some((inner, edges)) => x.read(&inner).apply(Op::Pad(edges.into(), *value)),
                        None => self.builder.add(Op::Fill(*value, shape), &[]),
                    }
                }
                &Op::Concat(axis) => {
                    let mut start = 0;
                    let parts = self.args.iter().filter_map(|arg| {
                        let place = Span::new(start, arg.ty().shape[axis]);
                        start = place.end();
                        Some(arg.read(&with(block, axis, overlap(place, block[axis])?.0)))
                    });
                    concat(self.builder, axis, &parts.collect::<Vec<_>>())
                }
                Op::Unfold(window) | Op::Fold(window, _) if window.size > MOST_TERMS => {
                    return None;
                }
                &Op::Unfold(window) => self.unfold(block, window),
                &Op::Fold(window, _) => self.fold(block, window),
                Op::Reduce(reduction, axes) => {
                    let space = axes.iter().fold(block.clone(), |space, &axis| {
                        with(&space, axis, Span::new(0, from[axis]))
                    });
                    let labels = [(0..from.len()).collect()];
                    self.regrouped(&space, &labels, axes, *reduction, &|_, args| {
                        args[0].reduce(*reduction, axes)
                    })?
                }
                Op::Dot(dot) => {
                    let all = whole(&dot.space(&x.ty(), &self.args[1].ty()).shape);
                    let space = block.iter().chain(&all[dot.rank..]).copied().collect();
                    let labels = [dot.lhs.clone(), dot.rhs.clone()];
                    let product = |part: &Block, args: &[Expr<'b>]| {
                        args[0].dot(dot.of_block(|label| part[label].start), args[1])
                    };
                    self.regrouped(&space, &labels, &dot.labels().summed, Reduction::Sum, &product)?
                }
                Op::Composite(Composite::Quantised(op)) => {
                    self.quantised(&whole(&self.args[1].ty().shape), op.format)
                }
                &Op::CumSum(axis) => self.cumsum(block, axis)?,
                &Op::Gather(axis) => {
                    self.gather(&with(block, axis, Span::new(0, from[axis])), block[axis], axis)
                }
                &Op::Scatter(axis, reduction) => self.scatter(block, axis, reduction)?,
                &Op::ArgSort { axis, .. } => self.lines(block, axis)?,
                _ => return None,
            }
            .cast(self.node.ty.dtype),
        )
    }

    /// Where to halve a block of an operand, if it is too large for a buffer.
    fn excess(&self, operand: usize, block: &Block) -> Option<(usize, usize)> {
        let Value::Paged { ty, pages, .. } = self.args[operand] else { return None };
        pages
            .boundary(block)
            .filter(|_| lengths(block).iter().product::<usize>() > capacity(ty, self.limit))
    }

    /// A sum or product over `space`, whose axes each operand names by `labels`. Half types stay in
    /// f32.
    fn regrouped(
        &self,
        space: &Block,
        labels: &[Axes],
        reduced: &[usize],
        reduction: Reduction,
        compute: &dyn Fn(&Block, &[Expr<'b>]) -> Expr<'b>,
    ) -> Option<Expr<'b>> {
        let blocks: Vec<Block> =
            labels.iter().map(|axes| axes.iter().map(|&label| space[label]).collect()).collect();
        let excess = |(operand, block)| Some((operand, self.excess(operand, block)?));
        let Some((operand, (axis, at))) = blocks.iter().enumerate().find_map(excess) else {
            let wide = self.node.ty.dtype.accumulator();
            let args = self.args.iter().zip(&blocks).map(|(arg, block)| arg.read(block).cast(wide));
            return Some(compute(space, &Vec::from_iter(args)));
        };
        let (mut label, mut at) = (labels[operand][axis], at);
        if self.is_ordered(reduction) && reduced.contains(&label) {
            let kept = labels[operand].iter().copied().filter(|own| !reduced.contains(own));
            (label, at) = between_subtrees(space, reduced).or_else(|| in_half(space, kept))?;
        }
        let [a, b] = halves(space, label, at)
            .map(|half| self.regrouped(&half, labels, reduced, reduction, compute));
        Some(if reduced.contains(&label) {
            a?.binary(reduction.binary(), b?)
        } else {
            concat(self.builder, label, &[a?, b?])
        })
    }

    /// Whether regrouping a reduction's terms would change bits that must be kept.
    fn is_ordered(&self, reduction: Reduction) -> bool {
        self.keeps_order && matches!(reduction, Reduction::Sum | Reduction::Product)
    }

    /// The product with some whole blocks of the words, which are the only large operand. Half
    /// types stay in f32.
    fn quantised(&self, words: &Block, format: Format) -> Expr<'b> {
        let (rows, columns) = (words[0], words[1].length);
        let unit = format.block_words();
        if let Some((axis, at)) = self.excess(1, words).filter(|_| rows.length > unit) {
            // A block that lies in two pages is a product of its own, so that only it is copied.
            let boundary = halves(words, axis, at)[1][0].start;
            let ends =
                [rows.start, boundary / unit * unit, boundary.next_multiple_of(unit), rows.end()];
            let spans = ends.windows(2).map(|pair| Span::new(pair[0], pair[1] - pair[0]));
            let parts = spans.filter(|span| span.length > 0);
            let products = parts.map(|span| self.quantised(&with(words, 0, span), format));
            return products.reduce(|a, b| a + b).expect("the words have rows");
        }
        let x = self.args[0].whole().cast(self.node.ty.dtype.accumulator());
        let depth = Span::new(format.depth(rows.start), format.depth(rows.length));
        // Where the rows start within a group, the groups are divided until they do not.
        let own = format.group.min(x.shape()[x.rank() - 1]);
        let group = (1..=own)
            .rfind(|&part| own.is_multiple_of(part) && depth.start.is_multiple_of(part))
            .unwrap_or(1);
        let coefficients = self.args[2..].iter().map(|part| {
            let count = part.ty().shape[0];
            let divided = part.whole().reshape(&[count, 1, columns]);
            let divided = divided.broadcast(&[count, own / group, columns]);
            let needed = Span::new(depth.start / group, depth.length.div_ceil(group));
            divided.reshape(&[count * own / group, columns]).slice(0, needed)
        });
        let mut operands = vec![x.slice(x.rank() - 1, depth), self.args[1].read(words)];
        operands.extend(coefficients);
        self.builder.add(Quantised::op(Format { group, ..format }), &operands)
    }

    /// The running sums within the block, plus the total of everything before it.
    fn cumsum(&self, block: &Block, axis: usize) -> Option<Expr<'b>> {
        if self.keeps_order && block[axis].start > 0 {
            return self.lines(block, axis);
        }
        let own =
            self.args[0].read(block).cast(self.node.ty.dtype.accumulator()).apply(Op::CumSum(axis));
        if block[axis].start == 0 {
            return Some(own);
        }
        let before = with(block, axis, Span::new(0, block[axis].start));
        let labels = [(0..block.len()).collect()];
        let total =
            self.regrouped(&before, &labels, &[axis], Reduction::Sum, &|_, x| x[0].sum(&[axis]));
        Some(own + total?)
    }

    /// The results at `picks` along `axis`, as far as they come from `source`, and otherwise zero.
    fn gather(&self, source: &Block, picks: Span, axis: usize) -> Expr<'b> {
        let wanted = clipped(&with(source, axis, picks), &self.args[1].ty().shape);
        let indices = || self.indices(&wanted, axis, source[axis].start);
        match self.excess(0, source) {
            None => self.args[0].read(source).gather(axis, indices()),
            Some((along, at)) => {
                let [a, b] = halves(source, along, at).map(|half| self.gather(&half, picks, axis));
                if along != axis {
                    return concat(self.builder, along, &[a, b]);
                }
                let indices = indices();
                indices
                    .compare(Compare::Lt, indices.like((at - source[axis].start) as f64))
                    .select(a, b)
            }
        }
    }

    /// The block with every update applied, a buffer's worth at a time.
    fn scatter(
        &self,
        block: &Block,
        axis: usize,
        reduction: Option<Reduction>,
    ) -> Option<Expr<'b>> {
        let indices = self.args[1].ty();
        let across: usize = lengths(&with(block, axis, Span::new(0, 1))).iter().product();
        let step = (capacity(&indices, self.limit).min(capacity(&self.node.ty, self.limit))
            / across)
            .max(1);
        // Exact's sum is kept in f64 and rounds once, so it must take all its updates together.
        let is_one_sum = self.keeps_order && reduction == Some(Reduction::Sum);
        if is_one_sum && indices.shape[axis] > step {
            let (other, at) = in_half(block, (0..block.len()).filter(|&other| other != axis))?;
            let [a, b] = halves(block, other, at).map(|half| self.scatter(&half, axis, reduction));
            return Some(concat(self.builder, other, &[a?, b?]));
        }
        let dtype = self.node.ty.dtype;
        let wide = if is_one_sum || reduction.is_none() { dtype } else { dtype.accumulator() };
        let starts = Some((0..indices.shape[axis]).step_by(step))
            .filter(|starts| starts.len() <= MOST_TERMS)?;
        Some(starts.fold(self.args[0].read(block).cast(wide), |target, start| {
            let updates =
                with(block, axis, Span::new(start, step.min(indices.shape[axis] - start)));
            let places = self.indices(&clipped(&updates, &indices.shape), axis, block[axis].start);
            target.scatter(axis, reduction, places, self.args[2].read(&updates).cast(wide))
        }))
    }

    /// Indices counted from `start` along `axis`. Those before it move past the end, where they
    /// cannot wrap again.
    fn indices(&self, block: &Block, axis: usize, start: usize) -> Expr<'b> {
        let given = self.args[1].read(block);
        let length = self.args[0].ty().shape[axis] as f64;
        let is_negative = |x: Expr<'b>| x.compare(Compare::Lt, x.like(0.0));
        let wrapped =
            is_negative(given).select(given + length, given).binary(Binary::Max, given.like(-1.0));
        let shifted = wrapped - start as f64;
        is_negative(shifted).select(shifted.like(length), shifted)
    }

    /// An op that needs whole lines along `axis`.
    fn lines(&self, block: &Block, axis: usize) -> Option<Expr<'b>> {
        let lines = with(block, axis, Span::new(0, self.node.ty.shape[axis]));
        if lengths(&lines).iter().product::<usize>() <= capacity(&self.args[0].ty(), self.limit) {
            return Some(
                self.args[0].read(&lines).apply(self.node.op.clone()).slice(axis, block[axis]),
            );
        }
        let (other, at) = in_half(block, (0..block.len()).filter(|&other| other != axis))?;
        let [a, b] = halves(block, other, at);
        Some(concat(self.builder, other, &[self.lines(&a, axis)?, self.lines(&b, axis)?]))
    }

    /// One strided read for each position in the window.
    fn unfold(&self, block: &Block, window: Window) -> Expr<'b> {
        let windows = block[window.axis];
        let positions = block[window.axis + 1];
        let shape = lengths(&with(block, window.axis + 1, Span::new(0, 1)));
        let part = |position: usize| {
            let start = windows.start * window.stride + position * window.dilation;
            let mut source = with(
                block,
                window.axis,
                Span { start, length: windows.length, step: window.stride },
            );
            source.remove(window.axis + 1);
            self.args[0].read(&source).reshape(&shape)
        };
        concat(
            self.builder,
            window.axis + 1,
            &(positions.start..positions.end()).map(part).collect::<Vec<_>>(),
        )
    }

    /// One padded term for each position in the window.
    fn fold(&self, block: &Block, window: Window) -> Expr<'b> {
        let axis = window.axis;
        let wide = self.node.ty.dtype.accumulator();
        let count = self.args[0].ty().shape[axis];
        let zero = self.builder.add(Op::Fill(Reduction::Sum.identity(wide), lengths(block)), &[]);
        (0..window.size).fold(zero, |sum, position| {
            let place =
                Span { start: position * window.dilation, length: count, step: window.stride };
            let Some((windows, edge)) = overlap(place, block[axis]) else { return sum };
            let mut source = with(block, axis, windows);
            let shape = lengths(&source);
            source.insert(axis + 1, Span::new(position, 1));
            sum + self.args[0].read(&source).reshape(&shape).cast(wide).pad(
                axis,
                edge,
                Reduction::Sum.identity(wide),
            )
        })
    }
}

/// The first of `axes` along which `block` can be halved, and its middle there.
fn in_half(block: &Block, mut axes: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let axis = axes.find(|&axis| block[axis].length > 1)?;
    Some((axis, block[axis].start + block[axis].length / 2))
}

/// The axis and the position that part the terms of `space` as the root of Exact's tree does, if a
/// cut along one axis can.
fn between_subtrees(space: &Block, reduced: &[usize]) -> Option<(usize, usize)> {
    let terms: usize = reduced.iter().map(|&axis| space[axis].length).product();
    let left = (terms > order::BLOCK).then(|| terms.next_power_of_two() / 2)?;
    let &outermost = reduced.iter().find(|&&axis| space[axis].length > 1)?;
    let inner = terms / space[outermost].length;
    left.is_multiple_of(inner).then(|| (outermost, space[outermost].start + left / inner))
}

/// `block` on a tensor of `shape` whose axes of length one repeat.
fn clipped(block: &Block, shape: &[usize]) -> Block {
    block
        .iter()
        .zip(shape)
        .map(|(&span, &length)| if length == 1 { Span::new(0, 1) } else { span })
        .collect()
}

/// Which of the elements at `place` fall in `range`, and the padding that fills it around them.
fn overlap(place: Span, range: Span) -> Option<(Span, Edge)> {
    let before = |position: usize| {
        position.saturating_sub(place.start).div_ceil(place.step).min(place.length)
    };
    let first = before(range.start);
    let end = before(range.end());
    (first < end).then(|| {
        let inside = Span {
            start: place.start + first * place.step - range.start,
            length: end - first,
            ..place
        };
        (Span::new(first, end - first), Edge::around(inside, range.length))
    })
}
