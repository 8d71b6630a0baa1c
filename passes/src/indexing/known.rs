//! A scatter-add whose indices are constants is a sum of gathers.
//!
//! The gradients of resizes, and of pads that reflect, wrap or repeat an edge, are such scatters.
//! Planning turns their indices inside out, into a table of the updates that land on each position:
//!
//! ```text
//! scatter_add(zeros, [0, 0, 1], u)   becomes   gather(u, [0, 2]) + gather(u, [1, none])
//! ```
//!
//! That is elementwise work, which fuses with its neighbours. A position with many updates is
//! *crowded*, and gets them from a reduction. The sums are no longer in f64, so this is an envelope
//! rule.

use super::ScatteredSum;
use crate::rewrite::Fidelity;
use crate::sweep::replaced;
use gradloom_ir::interpreter::{self, Number};
use gradloom_ir::{
    Array, Binary, DType, Elementwise, Error, Expr, Graph, Id, Numerics, Op, Span, Type,
};
use std::collections::HashMap;

/// The most updates of a position that is not crowded. Every position pays for as many gathers.
const MOST_GATHERS: usize = 4;
/// How many times as large as the indices the table of the crowded positions may be.
const MOST_PADDING: usize = 4;
/// The most indices, and positions, that planning goes through for one scatter.
const MOST_ELEMENTS: usize = 1 << 20;
/// The longest chain of ops from constants to the indices.
const DEEPEST: usize = 8;

/// The graph with such scatters as gathers.
pub fn known_scatters(graph: Graph, numerics: Numerics) -> Result<Graph, Error> {
    let mut constants = Constants { graph: &graph, values: HashMap::new() };
    let mut inverses = HashMap::new();
    for (id, node) in graph.iter() {
        let error = Fidelity::Envelope.error(node.ty.dtype.accumulator());
        if node.numerics.unwrap_or(numerics).admits(error)
            && let Some(inverse) = Inverse::of(&mut constants, id)
        {
            inverses.insert(id, inverse);
        }
    }
    if inverses.is_empty() {
        return Ok(graph);
    }
    replaced(&graph, |_, id, copies| Some(inverses.get(&id)?.build(copies)))
}

/// The values that follow from constants alone, as far as they have been asked for.
struct Constants<'g> {
    graph: &'g Graph,
    values: HashMap<Id, Array>,
}

impl Constants<'_> {
    fn value(&mut self, id: Id, depth: usize) -> Option<Array> {
        if let Some(known) = self.values.get(&id) {
            return Some(known.clone());
        }
        let node = &self.graph[id];
        let is_cheap = node.op.is_view()
            || matches!(node.op, Op::Constant(_) | Op::Fill(..) | Op::Iota(_) | Op::Map(_));
        if !is_cheap || depth > DEEPEST || node.ty.elements() > MOST_ELEMENTS {
            return None;
        }
        let operands = node.args.iter().map(|&arg| self.value(arg, depth + 1));
        let operands: Vec<Array> = operands.collect::<Option<_>>()?;
        let value = interpreter::apply(&node.op, &operands).ok()?;
        self.values.insert(id, value.clone());
        Some(value)
    }

    /// A value that is a broadcast of constants of `shape`, as those.
    fn before_broadcast(&mut self, id: Id, shape: &[usize]) -> Option<Array> {
        let node = &self.graph[id];
        match node.op {
            Op::Fill(value, _) => Some(Array::fill(value, shape)),
            Op::Broadcast(_) if *self.graph[node.args[0]].ty.shape == *shape => {
                self.value(node.args[0], 0)
            }
            _ => None,
        }
    }
}

/// A scatter, seen from its result.
struct Inverse {
    axis: usize,
    updates: Id,
    /// Columns with an update's number for each position, one after another.
    table: Array,
    columns: usize,
    /// If the updates are a value times a constant for each: that value, and the constants laid out
    /// as the table is. The product then need not be stored.
    weighted: Option<(Id, Array)>,
    crowd: Option<Crowd>,
}

/// The crowded positions.
struct Crowd {
    /// A row for each, with the numbers of its updates.
    table: Array,
    rows: usize,
    /// The row of each position of the result.
    row_numbers: Array,
}

impl Inverse {
    fn of(constants: &mut Constants<'_>, id: Id) -> Option<Inverse> {
        let graph = constants.graph;
        let ScatteredSum { axis, indices, updates } = ScatteredSum::of(graph, id)?;
        let line = &graph[indices].ty;
        let count = line.shape[axis];
        let length = graph[id].ty.shape[axis];
        if count != line.elements() || length > MOST_ELEMENTS {
            return None;
        }
        let arrivals = arrivals(&constants.value(indices, 0)?, length);

        // A gather reads zero past the end.
        let along_axis = |numbers: Vec<usize>| {
            let ty = Type::new(DType::I32, &line.with_length(axis, numbers.len()).shape);
            i64::write(ty, numbers.into_iter().map(|number| number as i64))
        };
        let nth = |updates: &[usize], n: usize| updates.get(n).copied().unwrap_or(count);
        let is_crowded = |updates: &&Vec<usize>| updates.len() > MOST_GATHERS;

        let uncrowded = arrivals.iter().map(|own| if is_crowded(&own) { &[] } else { &own[..] });
        let columns = uncrowded.clone().map(<[usize]>::len).max().unwrap_or(0);
        let column = |n| uncrowded.clone().map(move |updates| nth(updates, n));
        let table = along_axis((0..columns).flat_map(column).collect());

        let crowded = Vec::from_iter(arrivals.iter().filter(is_crowded));
        let rows = crowded.len();
        let longest = crowded.iter().map(|updates| updates.len()).max().unwrap_or(0);
        if rows.saturating_mul(longest) > MOST_PADDING * count {
            return None;
        }
        let crowd = (rows > 0).then(|| {
            let cells = crowded.iter().flat_map(|updates| (0..longest).map(|n| nth(updates, n)));
            let mut next_rows = 0..rows;
            let row_number =
                |own| is_crowded(&own).then(|| next_rows.next()).flatten().unwrap_or(rows);
            let row_numbers = along_axis(arrivals.iter().map(row_number).collect());
            Crowd { table: along_axis(cells.collect()), rows, row_numbers }
        });

        let mut as_weighted = |value: Id, weights: Id| {
            let weights = constants.before_broadcast(weights, &line.shape)?;
            Some((value, interpreter::apply(&Op::Gather(axis), &[weights, table.clone()]).ok()?))
        };
        let weighted = match (&graph[updates].op, &graph[updates].args[..]) {
            (Op::Map(Elementwise::Binary(Binary::Mul)), &[a, b])
                if graph[updates].numerics == graph[id].numerics =>
            {
                as_weighted(a, b).or_else(|| as_weighted(b, a))
            }
            _ => None,
        };
        (columns + rows > 0).then_some(Inverse { axis, updates, table, columns, weighted, crowd })
    }

    fn build<'b>(&self, copies: &[Expr<'b>]) -> Expr<'b> {
        let axis = self.axis;
        let updates = copies[self.updates.index()];
        let wide = updates.dtype().accumulator();
        let constant = |array: &Array| updates.builder.add(Op::Constant(array.clone()), &[]);

        // All columns are views of one constant, which takes one binding.
        let table = constant(&self.table);
        let weighted = self.weighted.as_ref();
        let weighted = weighted.map(|(value, weights)| (copies[value.index()], constant(weights)));
        let gathered = (0..self.columns).map(|number| {
            let length = self.table.ty().elements() / self.columns;
            let column = |table: Expr<'b>| table.slice(axis, Span::new(number * length, length));
            let term = match weighted {
                Some((value, weights)) => value.gather(axis, column(table)) * column(weights),
                None => updates.gather(axis, column(table)),
            };
            term.cast(wide)
        });

        let reduced = self.crowd.iter().map(|crowd| {
            let terms = updates.gather(axis, constant(&crowd.table)).cast(wide);
            let sums_shape = terms.ty().with_length(axis, crowd.rows).shape;
            let mut terms_shape = sums_shape.clone();
            terms_shape.insert(axis + 1, crowd.table.ty().elements() / crowd.rows);
            let sums = terms.reshape(&terms_shape).sum(&[axis + 1]).reshape(&sums_shape);
            sums.gather(axis, constant(&crowd.row_numbers))
        });
        let sum = gathered.chain(reduced).reduce(|sum, term| sum + term);
        sum.expect("some update lands").cast(updates.dtype())
    }
}

/// For each of `length` positions, the numbers of the updates that land on it.
fn arrivals(indices: &Array, length: usize) -> Vec<Vec<usize>> {
    let mut arrivals = vec![Vec::new(); length];
    for (number, &index) in i64::read(indices).iter().enumerate() {
        let from_start = if index < 0 { index + length as i64 } else { index };
        if let Some(updates) = usize::try_from(from_start).ok().and_then(|at| arrivals.get_mut(at))
        {
            updates.push(number);
        }
    }
    arrivals
}
