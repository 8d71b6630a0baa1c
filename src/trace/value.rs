//! Handles to traced tensors.

use super::{Operand, Tracer};
use crate::DType;
use gradloom_ir::{Expr, Id, Type};
use std::fmt;

/// A tensor in a trace: a cheap handle with a dtype and a shape, but no elements yet.
///
/// Elementwise ops broadcast as NumPy's do. A negative axis counts from the last. Dtypes are never
/// promoted or narrowed: [`cast`](Value::cast) one operand. After a mistake every op gives an f32
/// scalar, and [`trace`](crate::trace()) returns the mistake.
#[derive(Clone, Copy)]
#[must_use = "an op does nothing unless an output or an update needs it"]
pub struct Value<'t> {
    pub(super) tracer: &'t Tracer,
    pub(super) id: Id,
    /// When it was made. A long scan drops nodes, whose ids then serve again.
    pub(super) epoch: u32,
}

impl<'t> Value<'t> {
    /// The trace that it belongs to.
    pub fn tracer(self) -> &'t Tracer {
        self.tracer
    }

    /// The elements' type.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// The length of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.ty().shape.to_vec()
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.ty().rank()
    }

    /// The length of one axis. A missing axis is a mistake of the trace, and gives one.
    #[track_caller]
    pub fn dim(self, axis: isize) -> usize {
        self.tracer.attempt("dim", &[self], || Ok(self.ty().shape[self.axis(axis)?])).unwrap_or(1)
    }

    /// The shape, to take apart: `let [batch, length, width] = x.dims();`. Another rank is a
    /// mistake of the trace, and gives ones.
    #[track_caller]
    pub fn dims<const RANK: usize>(self) -> [usize; RANK] {
        let dims = || self.shape().try_into().map_err(|_| format!("it does not have {RANK} axes"));
        self.tracer.attempt("dims", &[self], dims).unwrap_or([1; RANK])
    }

    /// Its node. To take that of a value from inside a scan unrolls the scan.
    pub(crate) fn expr(self) -> Expr<'t> {
        self.tracer.scans.resolve(self.as_traced())
    }

    pub(crate) fn ty(self) -> Type {
        self.as_traced().ty()
    }

    fn as_traced(self) -> Expr<'t> {
        self.tracer.scans.find(&self.tracer.builder, self.id, self.epoch)
    }

    /// The position of an axis that may count from the last.
    pub(crate) fn axis(self, axis: isize) -> Result<usize, String> {
        position(axis, self.rank()).ok_or_else(|| format!("there is no axis {axis}"))
    }

    /// `operand` in this trace. A number takes this dtype.
    #[track_caller]
    pub(crate) fn beside(self, operand: impl Operand<'t>) -> Value<'t> {
        operand.traced(self.tracer, Some(self.dtype()))
    }

    /// This in the dtype that its sums accumulate in, if it is a float.
    pub(crate) fn widened(self) -> Result<Value<'t>, String> {
        require!(self.dtype().is_float(), "it is not defined for {}", self.dtype());
        Ok(self.cast(self.dtype().accumulator()))
    }
}

/// `index` among `count` places, from the end if it is negative.
pub(crate) fn position(index: isize, count: usize) -> Option<usize> {
    (if index < 0 { count } else { 0 })
        .checked_add_signed(index)
        .filter(|&position| position < count)
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.id, self.ty())
    }
}
