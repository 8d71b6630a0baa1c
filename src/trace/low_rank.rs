//! Matrices with a change of low rank, which products and lookups read factor by factor.
//!
//! The sum `W + scale * B A` is [substituted](Tracer::substituting) for the parameter, so whatever
//! reads it is right. A product with that sum is recorded as `x W' + scale * (x A') B'`, and a
//! lookup likewise. Unless something else reads the sum it is dead, and neither it nor its gradient
//! is computed.

use super::{Tracer, Value};
use crate::Parameter;
use gradloom_ir::{Composite, Contraction, Elementwise, Expr, Graph, Id, Op};
use std::cell::RefCell;
use std::collections::HashMap;

/// `scale` times the product of the first factor and the transpose of the second.
#[derive(Clone, Copy)]
pub(crate) struct LowRank<V> {
    /// For each axis of the matrix, `[its length, rank]`.
    pub factors: [V; 2],
    pub scale: f64,
    /// In training, the rate at which a product drops the inputs of this term.
    pub dropout: f64,
}

/// What some ops read in the place of a parameter.
#[derive(Clone, Copy)]
pub(crate) struct Reading<V> {
    pub base: V,
    pub change: Option<LowRank<V>>,
}

/// An adapted parameter. A table that is tied to a layer's weight is adapted apart from it.
pub(crate) struct Adapted<'p, 't> {
    pub parameter: &'p Parameter,
    /// If the parameter is the words of a quantised matrix, the factors are for its outputs and
    /// then its inputs.
    pub products: Option<Reading<Value<'t>>>,
    pub lookups: Option<Reading<Value<'t>>>,
}

#[derive(Clone, Copy)]
struct Readings {
    products: Reading<Id>,
    lookups: Reading<Id>,
}

/// For each scope that is still open, the nodes that stand for its parameters.
#[derive(Default)]
pub(super) struct Adaptations(RefCell<Vec<HashMap<Id, Readings>>>);

impl Adaptations {
    fn get(&self, id: Id) -> Option<Readings> {
        self.0.borrow().iter().rev().find_map(|scope| scope.get(&id).copied())
    }
}

impl<V> Reading<V> {
    fn map<W>(self, change: impl Fn(V) -> W) -> Reading<W> {
        Reading {
            base: change(self.base),
            change: (self.change).map(|LowRank { factors, scale, dropout }| LowRank {
                factors: factors.map(&change),
                scale,
                dropout,
            }),
        }
    }
}

impl<'t> Reading<Value<'t>> {
    /// The whole matrix, in f32 if its base is half.
    pub fn sum(self) -> Value<'t> {
        let wide = self.base.dtype().accumulator();
        let base = self.base.cast(wide);
        self.change.map_or(base, |LowRank { factors: [rows, columns], scale, .. }| {
            base + rows.cast(wide).linear(columns.cast(wide)) * scale
        })
    }
}

impl<'t> Reading<Expr<'t>> {
    /// The same after a [view](viewed).
    fn through(self, view: Op) -> Reading<Expr<'t>> {
        let change = self.change.map(|change| {
            let [rows, columns] = change.factors;
            let factors = match &view {
                Op::Transpose(order) => [0, 1].map(|axis| change.factors[order[axis]]),
                Op::Slice(spans) => [rows.slice(0, spans[0]), columns.slice(0, spans[1])],
                _ => change.factors,
            };
            LowRank { factors, ..change }
        });
        let base = match view {
            Op::Map(Elementwise::Cast(dtype)) => self.base.cast(dtype),
            view => self.base.apply(view),
        };
        Reading { base, change }
    }
}

/// The node that `id` is a cast, a transpose or a slice of, and those views in turn.
pub(crate) fn viewed(graph: &Graph, mut id: Id) -> (Id, Vec<Op>) {
    let mut views = Vec::new();
    loop {
        let node = &graph[id];
        match node.op {
            Op::Transpose(_) | Op::Slice(_) => {}
            Op::Map(Elementwise::Cast(dtype)) if dtype.is_float() => {}
            _ => break,
        }
        views.push(node.op.clone());
        id = node.args[0];
    }
    views.reverse();
    (id, views)
}

/// If the operand on this `side` of a dot is a matrix that maps vectors, the axis that is summed.
pub(crate) fn summed_axis(dot: &Contraction, side: usize) -> Option<usize> {
    let [own, other] = if side == 0 { [&dot.lhs, &dot.rhs] } else { [&dot.rhs, &dot.lhs] };
    let is_plain = own.len() == 2 && dot.bands.is_empty();
    (0..2).find(|&axis| is_plain && own[axis] >= dot.rank && !other.contains(&own[1 - axis]))
}

/// Whether a gather takes whole rows of a matrix.
pub(crate) fn takes_rows(axis: usize, indices: &[usize]) -> bool {
    axis == 0 && matches!(indices, [_, 1])
}

impl Tracer {
    /// Records `body` with these parameters adapted.
    #[track_caller]
    pub(crate) fn adapting<'t, T>(
        &'t self,
        adapted: &[Adapted<'_, 't>],
        body: impl FnOnce() -> T,
    ) -> T {
        let mut scope = HashMap::new();
        let mut substitutes = Vec::new();
        for &Adapted { parameter, products, lookups } in adapted {
            let plain = Reading { base: self.parameter(parameter), change: None };
            let whole = match lookups.or(products) {
                Some(reading) if parameter.dtype().is_float() => reading.sum(),
                _ => plain.base,
            };
            // A node of its own, by which ops know it.
            let mark = whole.expr().apply(Op::Reshape(whole.ty().shape));
            let [products, lookups] =
                [products, lookups].map(|own| own.unwrap_or(plain).map(|value| value.expr().id));
            scope.insert(mark.id, Readings { products, lookups });
            substitutes.push((parameter, self.handle(mark.id)));
        }
        if self.has_failed() {
            return body();
        }
        self.adaptations.0.borrow_mut().push(scope);
        let result = self.substituting_unchecked(&substitutes, body);
        self.adaptations.0.borrow_mut().pop();
        result
    }

    /// Adds a node, unless it can read an adapted matrix by its factors.
    pub(super) fn factored<'t>(&'t self, op: Op, args: &[Expr<'t>]) -> Expr<'t> {
        let is_adapting = !self.adaptations.0.borrow().is_empty();
        let factored = match &op {
            _ if !is_adapting => None,
            Op::Dot(dot) => self.product(dot, args, 1).or_else(|| self.product(dot, args, 0)),
            &Op::Gather(axis) if takes_rows(axis, &args[1].shape()) => self.rows(args[0], args[1]),
            Op::Composite(Composite::Quantised(own)) if !own.transposed => {
                self.quantised(&op, args)
            }
            _ => None,
        };
        factored.unwrap_or_else(|| self.builder.add(op, args))
    }

    /// `y`, the product of `x` with the quantised matrix in `words`, plus any change to that.
    #[track_caller]
    pub(crate) fn with_change<'t>(
        &'t self,
        words: &Parameter,
        x: Value<'t>,
        y: Value<'t>,
    ) -> Value<'t> {
        match self.adaptations.get(self.parameter(words).expr().id) {
            Some(own) => self.op("linear", &[x], || Ok(self.changed(own, x.expr(), y.expr()))),
            None => y,
        }
    }

    fn changed<'t>(&'t self, readings: Readings, x: Expr<'t>, y: Expr<'t>) -> Expr<'t> {
        let Some(change) = readings.products.map(|id| self.builder.expr(id)).change else {
            return y;
        };
        let last = x.rank() - 1;
        let labels = Vec::from_iter((0..last).chain([last + 1]));
        let dot = Contraction::new(&labels, &[last, last + 1], &Vec::from_iter(0..=last));
        self.plus_term(y, &dot, x, change, 1)
    }

    fn quantised<'t>(&'t self, op: &Op, args: &[Expr<'t>]) -> Option<Expr<'t>> {
        let (x, readings) = (args[0], self.adaptations.get(args[1].id)?);
        if matches!(x.op(), Op::Gather(axis) if axis + 1 == x.rank()) {
            let cause = "the graph reorders the inputs of a quantised layer, so adapt its model";
            return Some(self.builder.fail(format!("adapter: {cause}")));
        }
        Some(self.changed(readings, x, self.builder.add(op.clone(), args)))
    }

    /// What `matrix` is made of, if it is a view of an adapted one of floats.
    fn reading<'t>(
        &'t self,
        matrix: Expr<'t>,
        pick: fn(Readings) -> Reading<Id>,
    ) -> Option<Reading<Expr<'t>>> {
        let (source, views) = viewed(&self.builder.graph(), matrix.id);
        let reading = pick(self.adaptations.get(source)?).map(|id| self.builder.expr(id));
        reading.base.dtype().is_float().then(|| views.into_iter().fold(reading, Reading::through))
    }

    /// A dot whose operand on this `side` is adapted.
    fn product<'t>(
        &'t self,
        dot: &Contraction,
        args: &[Expr<'t>],
        side: usize,
    ) -> Option<Expr<'t>> {
        let summed = summed_axis(dot, side)?;
        let x = Some(args[1 - side]).filter(|x| x.dtype().is_float())?;
        let Reading { base, change } = self.reading(args[side], |own| own.products)?;
        let mut operands = [x; 2];
        operands[side] = base.cast(x.dtype());
        let y = self.factored(Op::Dot(dot.clone()), &operands);
        let mut dot = dot.clone();
        if side == 0 {
            std::mem::swap(&mut dot.lhs, &mut dot.rhs);
        }
        Some(change.map_or(y, |change| self.plus_term(y, &dot, x, change, summed)))
    }

    /// `y` plus the `dot` of `x` with a change, one of whose axes is `summed`.
    fn plus_term<'t>(
        &'t self,
        y: Expr<'t>,
        dot: &Contraction,
        x: Expr<'t>,
        LowRank { factors, scale, dropout }: LowRank<Expr<'t>>,
        summed: usize,
    ) -> Expr<'t> {
        let wide = x.dtype().accumulator();
        let mut x = self.value(x.cast(wide));
        if self.is_training() && dropout != 0.0 {
            x = x.dropout(self.random_key(), dropout);
        }
        let [down, up] = [summed, 1 - summed].map(|axis| factors[axis].cast(wide));
        let (inputs, outputs, rank) = (dot.rhs[summed], dot.rhs[1 - summed], dot.label_count());
        let result = dot.result();
        let mut narrow = result.clone();
        narrow[outputs] = rank;
        let inner = x.expr().dot(Contraction::new(&dot.lhs, &[inputs, rank], &narrow), down);
        let term = (inner * scale).dot(Contraction::new(&narrow, &[outputs, rank], &result), up);
        (y.cast(wide) + term).cast(y.dtype())
    }

    /// The rows of an adapted `table` that a column of `ids` names.
    fn rows<'t>(&'t self, table: Expr<'t>, ids: Expr<'t>) -> Option<Expr<'t>> {
        let Reading { base, change } = self.reading(table, |own| own.lookups)?;
        let wide = table.dtype().accumulator();
        let mut rows = self.factored(Op::Gather(0), &[base, ids]).cast(wide);
        if let Some(LowRank { factors: [by_id, up], scale, .. }) = change {
            let inner = by_id.gather(0, ids).cast(wide) * scale;
            rows = rows + inner.dot(Contraction::matmul(2, true), up.cast(wide));
        }
        Some(rows.cast(table.dtype()))
    }
}
