//! Ops whose positions come from data.
//!
//! Indices are i32 or i64, and a negative one counts from the end. One that is still out of range
//! reads zero and writes nothing.

use super::{Operand, Value};
use crate::DType;
use gradloom_ir::{Op, Reduction};

/// How an update meets the element that it lands on. Updates land in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// The last update wins.
    Replace,
    /// Their sum.
    Add,
    /// Their product.
    Multiply,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

impl<'t> Value<'t> {
    /// Whole slices along `axis`, whose place in the shape the axes of `indices` take.
    ///
    /// A negative index counts from the end. One that is still out of range gives zeros.
    #[track_caller]
    pub fn take(self, axis: isize, indices: impl Operand<'t>) -> Value<'t> {
        let indices = indices.traced(self.tracer, None);
        self.tracer.op("take", &[self, indices], || {
            let (line, taken) = self.rows(axis, indices)?;
            Ok(self.gather(axis, line).reshape(taken))
        })
    }

    /// The rows of `table` that these indices name: `table.take(0, self)`, but an index out of
    /// range [fails the run](super::Tracer::assert).
    #[track_caller]
    pub fn embedding(self, table: impl Operand<'t>) -> Value<'t> {
        let table = table.traced(self.tracer, None);
        self.tracer.op("embedding", &[self, table], || {
            let rows = table.take(0, self);
            let count = table.dim(0);
            self.tracer.assert_in_range(
                self,
                count,
                &format!("an id is outside the embedding's {count} rows"),
            );
            Ok(rows)
        })
    }

    /// With `updates` combined into the slices that [`take`](Value::take) would read. An index out
    /// of range drops its update.
    #[track_caller]
    pub fn put(
        self,
        axis: isize,
        indices: impl Operand<'t>,
        updates: impl Operand<'t>,
        combine: Combine,
    ) -> Value<'t> {
        let indices = indices.traced(self.tracer, None);
        let updates = self.beside(updates);
        self.tracer.op("put", &[self, indices, updates], || {
            let (line, taken) = self.rows(axis, indices)?;
            let flat = self.ty().with_length(self.axis(axis)?, line.dim(axis));
            Ok(self.scatter(axis, line, updates.broadcast(taken).reshape(flat.shape), combine))
        })
    }

    /// Single elements, each with its position along `axis` from `indices`: NumPy's
    /// `take_along_axis`.
    ///
    /// Along each other axis, `indices` has this length or one. A negative index counts from the
    /// end. One that is still out of range gives zero.
    #[track_caller]
    pub fn gather(self, axis: isize, indices: impl Operand<'t>) -> Value<'t> {
        let indices = indices.traced(self.tracer, None);
        self.tracer.op("gather", &[self, indices], || {
            Ok(self.tracer.factored(Op::Gather(self.axis(axis)?), &[self.expr(), indices.expr()]))
        })
    }

    /// With `updates` combined into the elements that [`gather`](Value::gather) would read. An
    /// index out of range drops its update.
    #[track_caller]
    pub fn scatter(
        self,
        axis: isize,
        indices: impl Operand<'t>,
        updates: impl Operand<'t>,
        combine: Combine,
    ) -> Value<'t> {
        let indices = indices.traced(self.tracer, None);
        let updates = self.beside(updates);
        let reduction = match combine {
            Combine::Replace => None,
            Combine::Add => Some(Reduction::Sum),
            Combine::Multiply => Some(Reduction::Product),
            Combine::Max => Some(Reduction::Max),
            Combine::Min => Some(Reduction::Min),
        };
        self.tracer.op("scatter", &[self, indices, updates], || {
            require!(indices.rank() == self.rank(), "the indices must have the tensor's rank");
            let along = self.axis(axis)?;
            let updates = updates.broadcast(self.ty().with_length(along, indices.dim(axis)).shape);
            Ok(self.expr().scatter(along, reduction, indices.expr(), updates.expr()))
        })
    }

    /// A new last axis of `classes` bools, which hold where the position equals this label.
    #[track_caller]
    pub fn one_hot(self, classes: usize) -> Value<'t> {
        self.tracer.op("one_hot", &[self], || {
            require!(matches!(self.dtype(), DType::I32 | DType::I64), "labels must be i32 or i64");
            Ok(self.unsqueeze(-1).equal(self.tracer.arange(classes).cast(self.dtype())))
        })
    }

    /// `indices` laid along `axis` in a tensor of this rank, and the shape of the slices that they
    /// name.
    fn rows(self, axis: isize, indices: Value<'t>) -> Result<(Value<'t>, Vec<usize>), String> {
        let axis = self.axis(axis)?;
        let shape = self.shape();
        let mut line = vec![1; shape.len()];
        line[axis] = indices.ty().elements();
        Ok((indices.reshape(line), [&shape[..axis], &indices.shape(), &shape[axis + 1..]].concat()))
    }
}
