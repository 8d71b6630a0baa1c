//! An operand of attention, and loads from it that stay in bounds.

use crate::evaluate::Evaluator;
use crate::shader::{Index, Length, Val};
use crate::work::Work;
use gradloom_ir::{DType, Id};

/// A tensor of shape `[batch, rows, width]`, with a row for each query or for each key.
///
/// It need not be in a buffer: a load computes whatever elementwise ops and views were fused in.
#[derive(Clone, Copy, PartialEq)]
pub struct Operand {
    id: Id,
    pub rows: Length,
    pub width: usize,
    /// The same, which varies in a bias or a mask if the keys do.
    columns: Length,
    /// Whether neighbours in a row lie closer in memory than neighbours in a column.
    pub is_row_major: bool,
    pub dtype: DType,
}

/// The position of an element in an [`Operand`]. Its row and column may be out of range.
#[derive(Clone, Copy)]
pub struct Element<'s> {
    pub batch: Index<'s>,
    pub row: Index<'s>,
    pub column: Index<'s>,
}

impl Operand {
    pub fn of(work: &Work<'_>, id: Id) -> Operand {
        let ty = &work.graph[id].ty;
        let rows = ty.shape[ty.rank() - 2];
        let width = ty.shape[ty.rank() - 1];
        let spread_along_row = work.spread(id, width, |column| column);
        let spread_along_column = work.spread(id, rows, |row| row * width);
        let is_row_major = spread_along_row <= spread_along_column;
        let rows = work.outer_length("rows", [rows]);
        let rows = if is_row_major { rows } else { rows.in_quads() };
        Operand { id, rows, width, columns: width.into(), is_row_major, dtype: ty.dtype }
    }

    /// The same as a bias or a mask, which has a column for each of `keys`.
    pub fn over(self, keys: Operand) -> Operand {
        Operand { columns: keys.rows, ..self }
    }

    /// An element as an f32. Out of range, it gives some other element.
    pub fn load_clamped<'s>(self, values: &Evaluator<'s>, element: Element<'s>) -> Val<'s> {
        values.widened(self.id, self.position(element))
    }

    /// An element as an f32. Out of range, it gives zero.
    pub fn load_or_zero<'s>(self, values: &Evaluator<'s>, element: Element<'s>) -> Val<'s> {
        let row = element.row.clamped(self.rows);
        let column = element.column.clamped(self.columns);
        let inside = (row.inside & column.inside).hint("inside");
        inside.select(self.load_clamped(values, element), values.shader.float(0.0)).hint("padded")
    }

    /// [`Operand::load_clamped`] for an operand of bools.
    pub fn load_bool<'s>(self, values: &Evaluator<'s>, element: Element<'s>) -> Val<'s> {
        values.value(self.id, self.position(element))
    }

    fn position<'s>(self, Element { batch, row, column }: Element<'s>) -> Index<'s> {
        let row = row.hint("row").clamped(self.rows).at.hint("row");
        let column = column.hint("column").clamped(self.columns).at.hint("column");
        (batch * self.rows.get() + row) * self.width + column
    }
}
