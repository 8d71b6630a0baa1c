//! A dot's sizes as a batched matrix product, and where its elements lie.

use crate::Refusal;
use crate::evaluate::{Evaluator, constant};
use crate::kernel::require;
use crate::shader::{Index, Kind, Length, Strided, Val};
use crate::work::Work;
use gradloom_ir::{Axes, DType, Elementwise, Graph, Id, Op, Scalar, Shape};
use std::fmt;

/// With fewer rows or columns than this, a tile would be mostly padding.
const NARROWEST: usize = 5;
/// The terms that a packed dot instruction takes from each operand.
pub const BYTES_A_WORD: usize = 4;

/// Which operand of `A * B`.
#[derive(Clone, Copy, PartialEq)]
pub enum Factor {
    A,
    B,
}

impl Factor {
    /// What its lines are called.
    pub fn lines_name(self) -> &'static str {
        match self {
            Factor::A => "rows",
            Factor::B => "columns",
        }
    }
}

/// A count down C and a count across it: of elements, threads, subgroups or tiles.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
}

impl Extent {
    pub const fn new(rows: usize, columns: usize) -> Extent {
        Extent { rows, columns }
    }

    /// The count along an operand's lines.
    pub fn along(self, factor: Factor) -> usize {
        match factor {
            Factor::A => self.rows,
            Factor::B => self.columns,
        }
    }

    pub fn area(self) -> usize {
        self.rows * self.columns
    }

    /// The rows and the columns together: the lines of both operands.
    pub fn lines(self) -> usize {
        self.rows + self.columns
    }
}

#[derive(Clone)]
pub struct Product {
    /// The dot's node.
    pub anchor: Id,
    pub dtype: DType,
    /// A and then B. Of the dot's operands, B is the one whose lines are neighbours in the result.
    pub operands: [Operand; 2],
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// The same four, as lengths that may vary.
    pub lengths: Lengths,
    result: ResultAxes,
}

#[derive(Clone, Copy)]
pub struct Lengths {
    pub batch: Length,
    pub rows: Length,
    pub columns: Length,
    pub depth: Length,
}

/// Where each batch, row and column lies in the result.
#[derive(Clone)]
struct ResultAxes {
    batch: Strided,
    rows: Strided,
    columns: Strided,
}

#[derive(Clone)]
pub struct Operand {
    pub factor: Factor,
    pub id: Id,
    batch: Strided,
    lines: Strided,
    depth: Strided,
    /// The lengths of those two, whose guards keep the quads whole that lie along its memory.
    pub line_count: Length,
    term_count: Length,
    /// Whether its memory runs along the depth, and not across the lines.
    pub is_k_major: bool,
    /// Whether neighbours along the depth are decoded from one load, as quantised weights are.
    pub is_packed: bool,
    /// The dtype that it is cast from, if it is a cast, as half-precision weights are.
    pub widened_from: Option<DType>,
}

/// A position in an operand.
#[derive(Clone, Copy)]
pub struct Element<'s> {
    pub batch: Index<'s>,
    pub line: Index<'s>,
    pub k: Index<'s>,
}

impl Operand {
    /// Whether all its digits fit in an f16. No dtype of two bytes or less has more.
    pub fn has_few_digits(&self) -> bool {
        self.widened_from.is_some_and(|dtype| dtype.size() <= 2)
    }

    pub fn lines(&self) -> usize {
        self.lines.length()
    }

    /// An element in f32. Past the end of the depth it is zero.
    pub fn value<'s>(&self, values: &Evaluator<'s>, at: Element<'s>) -> Val<'s> {
        // The padding's product is then -0, which leaves even a sum of -0 as it is.
        let zero = if values.shader.is_exact && self.factor == Factor::A { -0.0 } else { 0.0 };
        self.padded(values, at, constant(values.shader, Scalar::float(DType::F32, zero)))
    }

    /// The bytes from an element on along the depth, with the first in the lowest bits.
    pub fn word<'s>(&self, values: &Evaluator<'s>, at: Element<'s>) -> Val<'s> {
        let shader = values.shader;
        let placed = |number: usize| {
            let own = Element { k: at.k + number, ..at };
            let byte = self.padded(values, own, shader.literal(Kind::I32, 0)).bitcast(Kind::U32);
            (byte & shader.word(0xff)) << shader.word(8 * number as u32)
        };
        (1..BYTES_A_WORD).fold(placed(0), |word, number| word | placed(number))
    }

    fn padded<'s>(&self, values: &Evaluator<'s>, at: Element<'s>, padding: Val<'s>) -> Val<'s> {
        let k = at.k.clamped(self.term_count);
        let offset =
            self.batch.offset(at.batch) + self.lines.offset(at.line) + self.depth.offset(k.at);
        k.inside.select(values.widened(self.id, offset), padding)
    }
}

/// One of a dot's operands, in the labels of its contraction.
struct Labelled<'a> {
    id: Id,
    /// The label of each of its axes.
    axes: &'a Axes,
    /// The labels that only it has.
    lines: &'a Axes,
}

impl Product {
    pub fn of(work: &Work<'_>) -> Result<Product, Refusal> {
        let (anchor, node) = work.anchor()?;
        let Op::Dot(contraction) = &node.op else {
            return Err(Refusal::Unsupported("the region has no dot".into()));
        };
        let labels = contraction.labels();
        let mut labelled = [
            Labelled { id: node.args[0], axes: &contraction.lhs, lines: &labels.rows },
            Labelled { id: node.args[1], axes: &contraction.rhs, lines: &labels.columns },
        ];
        // The operand with the result's last long axis becomes B, so that stores are contiguous.
        let is_long = |label: &usize| node.ty.shape[*label] > 1;
        labelled.sort_by_key(|operand| operand.lines.iter().copied().filter(is_long).max());
        let [a, b] = labelled;

        let space = contraction.space(&work.graph[node.args[0]].ty, &work.graph[node.args[1]].ty);
        let axes = |labels: &Axes| Shape::from_iter(labels.iter().map(|&label| space.shape[label]));
        let lengths = Lengths {
            batch: work.inner_length("batches", axes(&labels.batch)),
            rows: work.outer_length("rows", axes(a.lines)),
            columns: work.inner_length("columns", axes(b.lines)),
            depth: work.inner_length("depth", axes(&labels.summed)),
        };

        let operand = |factor: Factor, own: &Labelled<'_>, line_count: Length| {
            let axis_of = |label: &usize| own.axes.iter().take_while(|&axis| axis != label).count();
            let shape = &work.graph[own.id].ty.shape;
            let strided = |labels: &Axes| Strided::of(shape, labels.iter().map(axis_of));
            let lines = strided(own.lines);
            let depth = strided(&labels.summed);
            let is_k_major = work.runs_along(own.id, &depth, &lines);
            let first_step = work.spread(own.id, 2, |k| depth.offset(k) + lines.middle());
            let is_packed = !is_k_major && depth.length() > 1 && first_step == usize::MAX;
            Operand {
                is_packed,
                factor,
                id: own.id,
                batch: strided(&labels.batch),
                lines,
                depth,
                line_count: if is_k_major { line_count } else { line_count.in_quads() },
                term_count: if is_k_major { lengths.depth.in_quads() } else { lengths.depth },
                is_k_major,
                widened_from: widened_from(&work.graph, own.id),
            }
        };
        let operands =
            [operand(Factor::A, &a, lengths.rows), operand(Factor::B, &b, lengths.columns)];
        let in_result = |labels: &Axes| Strided::of(&node.ty.shape, labels.iter().copied());
        let result = ResultAxes {
            batch: in_result(&labels.batch),
            rows: in_result(a.lines),
            columns: in_result(b.lines),
        };
        Ok(Product {
            anchor,
            dtype: node.ty.dtype,
            batch: result.batch.length(),
            rows: result.rows.length(),
            columns: result.columns.length(),
            depth: operands[0].depth.length(),
            operands,
            lengths,
            result,
        })
    }

    /// The product to choose a family and a tiling for: the largest of its size class. No position
    /// may be taken from it.
    pub fn nominal(&self) -> Product {
        let Lengths { batch, rows, columns, depth } = self.lengths;
        let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(Length::nominal);
        Product { batch, rows, columns, depth, ..self.clone() }
    }

    /// The elements of the result.
    pub fn elements(&self) -> usize {
        self.batch * self.rows * self.columns
    }

    /// The elements of both operands.
    pub fn operand_elements(&self) -> usize {
        self.batch * (self.rows + self.columns) * self.depth
    }

    /// How many tiles of this size cover one matrix of the result.
    pub fn tiles(&self, tile: Extent) -> Extent {
        Extent::new(self.rows.div_ceil(tile.rows), self.columns.div_ceil(tile.columns))
    }

    /// Where an element lies in the result.
    pub fn result_offset<'s>(
        &self,
        batch: Index<'s>,
        row: Index<'s>,
        column: Index<'s>,
    ) -> Index<'s> {
        let ResultAxes { batch: batches, rows, columns } = &self.result;
        batches.offset(batch) + rows.offset(row) + columns.offset(column)
    }

    /// Whether it sums products of bytes in i32.
    pub fn is_of_bytes(&self) -> bool {
        let is_bytes = |operand: &Operand| operand.widened_from.is_some_and(DType::is_byte);
        self.dtype == DType::I32 && self.operands.iter().all(is_bytes)
    }

    /// Refuses a product that does not suit tiles of floats.
    pub fn require_tiles(&self) -> Result<(), Refusal> {
        require!(self.dtype.is_float(), "it needs floats, and got {}", self.dtype);
        self.require_width()
    }

    /// Refuses a product that is better computed as a reduction.
    pub fn require_width(&self) -> Result<(), Refusal> {
        require!(
            self.rows.min(self.columns) >= NARROWEST && self.depth > 0,
            "it needs {NARROWEST} rows and columns or more, and some depth, and got {self}"
        );
        Ok(())
    }
}

fn widened_from(graph: &Graph, id: Id) -> Option<DType> {
    let mut source = &graph[id];
    let adds_no_value = |op: &Op| match op {
        Op::Pad(_, value) => value.to_f64() == 0.0,
        op => op.is_view(),
    };
    while adds_no_value(&source.op) {
        source = &graph[source.args[0]];
    }
    matches!(source.op, Op::Map(Elementwise::Cast(_))).then(|| graph[source.args[0]].ty.dtype)
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.batch != 1 {
            write!(f, "{} of ", self.batch)?;
        }
        write!(f, "{}x{}x{}", self.rows, self.columns, self.depth)
    }
}
