//! A range for each element of a tensor.

use super::range::Range;
use crate::interpreter::{self, Number};
use crate::{Array, DType, Error, Op, Scalar, Type};
use std::borrow::Cow;

/// The ends are f64. So is the value of a float, while an integer keeps its dtype and all its bits.
#[derive(Clone)]
pub(super) struct Enclosure {
    pub dtype: DType,
    pub value: Array,
    low: Array,
    high: Array,
}

/// An enclosure, ready to be read element by element.
pub(super) struct Ranges<'e> {
    values: Cow<'e, [f64]>,
    lows: &'e [f64],
    highs: &'e [f64],
    least_normal: f64,
}

impl Ranges<'_> {
    /// One element's range. It takes in zero if it reaches the subnormals, which any reader may
    /// flush.
    #[inline]
    pub fn get(&self, at: usize) -> Range {
        let (value, low, high) = (self.values[at], self.lows[at], self.highs[at]);
        if low < self.least_normal && high > -self.least_normal {
            Range { value, low: low.min(0.0), high: high.max(0.0) }
        } else {
            Range { value, low, high }
        }
    }
}

impl Enclosure {
    pub fn exact(array: &Array) -> Enclosure {
        let dtype = array.ty().dtype;
        let wide = array.cast(DType::F64);
        Enclosure {
            dtype,
            value: if dtype.is_float() { wide.clone() } else { array.clone() },
            low: wide.clone(),
            high: wide,
        }
    }

    /// The reference's `value` of `dtype`, with the range that `range` gives for each position and
    /// value.
    pub fn new(dtype: DType, value: &Array, range: impl Fn(usize, f64) -> Range) -> Enclosure {
        let ranges: Vec<Range> =
            f64::read(value).iter().enumerate().map(|(at, &value)| range(at, value)).collect();
        let part = |part: fn(&Range) -> f64| {
            f64::write(value.ty().with_dtype(DType::F64), ranges.iter().map(part))
        };
        let value = if dtype.is_float() { part(|range| range.value) } else { value.clone() };
        Enclosure { dtype, value, low: part(|range| range.low), high: part(|range| range.high) }
    }

    pub fn ty(&self) -> Type {
        self.value.ty().with_dtype(self.dtype)
    }

    pub fn view(&self) -> Ranges<'_> {
        Ranges {
            values: f64::read(&self.value),
            lows: self.low.view(),
            highs: self.high.view(),
            least_normal: self.dtype.least_normal(),
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range> {
        let ranges = self.view();
        (0..ranges.values.len()).map(move |at| ranges.get(at))
    }

    pub fn is_exact(&self) -> bool {
        self.ranges().all(Range::is_point)
    }

    pub fn map(&self, change: impl Fn(usize, Range) -> Range) -> Enclosure {
        let ranges = self.view();
        Enclosure::new(self.dtype, &self.value, |at, _| change(at, ranges.get(at)))
    }

    /// One f64 for each element.
    pub fn measure(&self, measure: impl Fn(Range) -> f64) -> Array {
        f64::write(self.low.ty().clone(), self.ranges().map(measure))
    }

    /// The reference's value of an op.
    pub fn reference(op: &Op, args: &[Enclosure]) -> Result<Array, Error> {
        let values: Vec<Array> = args.iter().map(|arg| arg.value.clone()).collect();
        interpreter::apply(&if args[0].dtype.is_float() { in_f64(op) } else { op.clone() }, &values)
    }

    /// An op on `part` of each operand, with its indices, if it has any, as they are.
    pub fn apply(
        op: &Op,
        args: &[Enclosure],
        part: impl Fn(&Enclosure) -> Array,
    ) -> Result<Array, Error> {
        let is_index =
            |position: usize| position == 1 && matches!(op, Op::Gather(_) | Op::Scatter(..));
        let operand = |(position, arg): (usize, &Enclosure)| {
            if is_index(position) { arg.value.clone() } else { part(arg) }
        };
        interpreter::apply(&in_f64(op), &args.iter().enumerate().map(operand).collect::<Vec<_>>())
    }

    /// The result of an op that only moves elements, and so moves their ranges.
    pub fn moved(op: &Op, args: &[Enclosure]) -> Result<Enclosure, Error> {
        let low = Enclosure::apply(op, args, |arg| arg.low.clone())?;
        // Most views are of a kernel's inputs, whose two ends are one array.
        let high = match args.iter().all(|arg| std::ptr::eq(arg.low.view::<u8>(), arg.high.view()))
        {
            true => low.clone(),
            false => Enclosure::apply(op, args, |arg| arg.high.clone())?,
        };
        let value = Enclosure::reference(op, args)?;
        let moved = Enclosure { dtype: args[0].dtype, value, low, high };
        Ok(if has_unsure_indices(op, args) {
            moved.map(|_, range| range.unbounded())
        } else {
            moved
        })
    }
}

pub(super) fn has_unsure_indices(op: &Op, args: &[Enclosure]) -> bool {
    matches!(op, Op::Gather(_) | Op::Scatter(..)) && !args[1].is_exact()
}

/// The op on f64 in place of its operand's dtype.
fn in_f64(op: &Op) -> Op {
    match op {
        Op::Pad(edges, value) => Op::Pad(edges.clone(), Scalar::real(value.to_f64())),
        op => op.clone(),
    }
}
