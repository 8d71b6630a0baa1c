//! Binary search, and sums by segment.

use super::{Combine, Operand, Value};
use crate::DType::I32;

impl<'t> Value<'t> {
    /// For each of `values`, how many elements of this ascending last axis are less: the i32 position
    /// at which it would be inserted before its equals. NaN is greatest, as in [`sort`](Value::sort).
    ///
    /// A vector takes values of any shape. Otherwise they have the same leading axes. An axis that does
    /// not ascend [fails the run](super::Tracer::assert).
    #[track_caller]
    pub fn searchsorted(self, values: impl Operand<'t>) -> Value<'t> {
        self.search("searchsorted", self.beside(values), precedes)
    }

    /// The same after its equals: how many elements are not greater.
    #[track_caller]
    pub fn searchsorted_right(self, values: impl Operand<'t>) -> Value<'t> {
        self.search("searchsorted_right", self.beside(values), |element, value| {
            !precedes(value, element)
        })
    }

    #[track_caller]
    fn search(
        self,
        name: &str,
        values: Value<'t>,
        counts: fn(Value<'t>, Value<'t>) -> Value<'t>,
    ) -> Value<'t> {
        let t = self.tracer;
        t.op(name, &[self, values], || {
            let last = self.axis(-1)?;
            let length = i32::try_from(self.dim(-1)).map_err(|_| "positions do not fit in i32")?;
            let flat = if last == 0 { values.reshape([values.ty().elements()]) } else { values };
            require!(
                flat.rank() == self.rank() && flat.shape()[..last] == self.shape()[..last],
                "the values must have its leading axes, and one more"
            );
            if length > 1 {
                let (earlier, later) = (self.slice(-1, ..self.dim(-1) - 1), self.slice(-1, 1..));
                let message = format!("{name}: the axis does not ascend after this element");
                t.assert(!precedes(later, earlier), earlier, &message);
            }
            // The count is found a bit at a time, from the highest.
            let bits = (0..i32::BITS - length.leading_zeros()).rev();
            let count = bits.fold(t.full(I32, flat.shape(), 0), |count, bit| {
                let more = count + (1 << bit);
                let is_due = more.less_equal(length) & counts(self.gather(-1, more - 1), flat);
                is_due.select(more, count)
            });
            Ok(count.reshape(values.shape()))
        })
    }

    /// The sums of the rows along the first axis that have each of `segments` ids. `ids` is a vector of
    /// integers, in any order.
    ///
    /// A negative id leaves its row out. One past the last segment
    /// [fails the run](super::Tracer::assert).
    #[track_caller]
    pub fn segment_sum(self, ids: impl Operand<'t>, segments: usize) -> Value<'t> {
        let t = self.tracer;
        let ids = ids.traced(t, None);
        t.op("segment_sum", &[self, ids], || {
            self.axis(0)?;
            require!(ids.shape() == [self.dim(0)], "each of the {} rows needs one id", self.dim(0));
            let message = format!("an id is past the last of {segments} segments");
            t.assert(ids.less(segments as i64), ids, &message);
            let zeros = t.full(self.dtype(), self.ty().with_length(0, segments).shape, 0);
            Ok(zeros.put(0, ids.less(0).select(segments as i64, ids), self, Combine::Add))
        })
    }
}

/// Whether `a` sorts before `b`.
fn precedes<'t>(a: Value<'t>, b: Value<'t>) -> Value<'t> {
    a.less(b) | (b.is_nan() & !a.is_nan())
}
