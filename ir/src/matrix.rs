//! Values as batches of matrices, whose rows and columns are the last two axes.

use crate::{Axes, Compare, Contraction, Edge, Expr, Linalg, Op, Scalar, Span, inverse};
use std::ops::Range;

impl<'b> Expr<'b> {
    /// The numbers of rows and columns.
    pub fn sides(self) -> [usize; 2] {
        let shape = self.shape();
        [shape[shape.len() - 2], shape[shape.len() - 1]]
    }

    /// Each matrix transposed.
    pub fn transposed(self) -> Expr<'b> {
        let rows = self.rank() - 2;
        self.transpose(&Axes::from_iter((0..rows).chain([rows + 1, rows])))
    }

    /// The products with a batch of the same size.
    pub fn times(self, other: Expr<'b>) -> Expr<'b> {
        self.dot(Contraction::matmul(self.rank(), false), other)
    }

    /// Some of the rows.
    pub fn rows(self, range: Range<usize>) -> Expr<'b> {
        self.slice(self.rank() - 2, Span::new(range.start, range.len()))
    }

    /// Some of the columns.
    pub fn columns(self, range: Range<usize>) -> Expr<'b> {
        self.slice(self.rank() - 1, Span::new(range.start, range.len()))
    }

    /// With `others` to its right.
    pub fn beside(self, others: &[Expr<'b>]) -> Expr<'b> {
        self.builder.add(Op::Concat(self.rank() - 1), &[&[self], others].concat())
    }

    /// With `others` below it.
    pub fn above(self, others: &[Expr<'b>]) -> Expr<'b> {
        self.builder.add(Op::Concat(self.rank() - 2), &[&[self], others].concat())
    }

    /// With rows of zeros before and after its own.
    pub fn between_zero_rows(self, before: usize, after: usize) -> Expr<'b> {
        let edge = Edge { before, after, between: 0 };
        self.pad(self.rank() - 2, edge, Scalar::integer(self.dtype(), 0))
    }

    /// Whether each element's column compares so with its row.
    fn column_is(self, relation: Compare) -> Expr<'b> {
        let [row, column] = [2, 1].map(|back| self.builder.iota(&self.shape(), self.rank() - back));
        column.compare(relation, row)
    }

    /// The lower triangle with the diagonal, and zeros above it.
    pub fn lower(self) -> Expr<'b> {
        self.only_where(self.column_is(Compare::Le))
    }

    /// The same without the diagonal.
    pub fn strictly_lower(self) -> Expr<'b> {
        self.only_where(self.column_is(Compare::Lt))
    }

    /// The upper triangle with the diagonal, and zeros below it.
    pub fn upper(self) -> Expr<'b> {
        self.column_is(Compare::Lt).select(self.like(0.0), self)
    }

    /// With the diagonal of `other`.
    pub fn with_diagonal(self, other: Expr<'b>) -> Expr<'b> {
        self.column_is(Compare::Eq).select(other, self)
    }

    /// The lower triangle, with ones on the diagonal.
    pub fn unit_lower(self) -> Expr<'b> {
        self.strictly_lower().with_diagonal(self.like(1.0))
    }

    /// The lower triangle, with half of the diagonal.
    pub fn half_lower(self) -> Expr<'b> {
        self.strictly_lower().with_diagonal(self * 0.5)
    }

    /// The symmetric matrix that has this lower triangle.
    pub fn mirrored(self) -> Expr<'b> {
        self.column_is(Compare::Le).select(self, self.transposed())
    }

    /// The diagonal, as a matrix of one row.
    pub fn diagonal(self) -> Expr<'b> {
        let [rows, columns] = self.sides();
        let last = self.rank() - 1;
        let flat = self.ty().with_length(last - 1, 1).with_length(last, rows * columns);
        let span = Span { start: 0, length: rows.min(columns), step: columns + 1 };
        self.reshape(&flat.shape).slice(last, span)
    }

    /// One of the routines that have one operand.
    pub fn linalg(self, op: Linalg) -> Expr<'b> {
        self.apply(Op::Linalg(op))
    }

    /// `X` in `L X = B`, where `L` is this lower triangle. Leading axes that only `b` has become more
    /// right-hand sides.
    pub fn solve_lower(self, b: Expr<'b>) -> Expr<'b> {
        let extra = b.rank() - self.rank();
        if extra == 0 {
            return self.builder.add(Op::Linalg(Linalg::Solve), &[self, b]);
        }
        let last = b.rank() - 1;
        let order = Axes::from_iter((extra..last).chain(0..extra).chain([last]));
        let moved = b.transpose(&order);
        let columns = b.ty().extent(&order[self.rank() - 1..]);
        let wide = moved.reshape(&[&b.shape()[extra..last], &[columns]].concat());
        self.solve_lower(wide).reshape(&moved.shape()).transpose(&inverse(&order))
    }

    /// The same for the upper triangle, which is a lower one backwards.
    pub fn solve_upper(self, b: Expr<'b>) -> Expr<'b> {
        let upside_down = |x: Expr<'b>| x.apply(Op::Reverse(x.rank() - 2));
        let backwards = upside_down(self).apply(Op::Reverse(self.rank() - 1));
        upside_down(backwards.solve_lower(upside_down(b)))
    }

    /// `X` in `X U = B`, where `U` is this upper triangle.
    pub fn solve_upper_from_right(self, b: Expr<'b>) -> Expr<'b> {
        self.transposed().solve_lower(b.transposed()).transposed()
    }
}
