//! How an op is recorded, and how its failure is kept for the end of the trace.

use super::{Tracer, Value};
use gradloom_ir::{Context, DType, Error, Expr, Id, Op, Origin, Type};
use std::panic::Location;

/// An op that the user called, and why it, or one that it is made of, failed.
pub(super) struct Mistake {
    op: String,
    operands: Vec<Type>,
    cause: String,
    origin: Origin,
}

impl Mistake {
    pub(super) fn into_error(self) -> Error {
        Error::refusal(
            &self.op,
            &self.operands.iter().collect::<Vec<_>>(),
            &self.cause,
            self.origin,
        )
    }
}

/// What an op may be built from: IR nodes, or other ops.
pub(crate) trait Built<'t> {
    fn into_expr(self) -> Expr<'t>;
}

impl<'t> Built<'t> for Expr<'t> {
    fn into_expr(self) -> Expr<'t> {
        self
    }
}

impl<'t> Built<'t> for Value<'t> {
    fn into_expr(self) -> Expr<'t> {
        self.expr()
    }
}

impl Tracer {
    /// Records an op with one result.
    #[track_caller]
    pub(crate) fn op<'t, B: Built<'t>>(
        &'t self,
        name: &str,
        operands: &[Value<'t>],
        build: impl FnOnce() -> Result<B, String>,
    ) -> Value<'t> {
        self.attempt(name, operands, || Ok(self.value(build()?.into_expr())))
            .unwrap_or_else(|| self.stand_in())
    }

    /// Runs `build`, unless there has been a mistake. Where ops nest, the outermost gives its name
    /// and line.
    #[track_caller]
    pub(crate) fn attempt<T>(
        &self,
        name: &str,
        operands: &[Value<'_>],
        build: impl FnOnce() -> Result<T, String>,
    ) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        let mut context = self.builder.context();
        if context.origin == Origin::Unknown {
            context.origin = Origin::Source(Location::caller());
        }
        let built = match operands.iter().all(|operand| std::ptr::eq(operand.tracer, self)) {
            true => self
                .builder
                .check_size()
                .and_then(|()| self.builder.within(Context::clone(&context), build)),
            false => Err("an operand belongs to another trace".into()),
        };
        // The builder's message begins with the primitive and its operands, which the user did not
        // write.
        let primitive = |error: Error| {
            error.message.split_once(": ").map_or(&*error.message, |parts| parts.1).into()
        };
        let inner = self
            .mistake
            .take()
            .map(|inner| inner.cause)
            .or_else(|| self.builder.error().map(primitive));
        let cause = match (inner, built) {
            (None, Ok(result)) => return Some(result),
            (Some(cause), _) | (None, Err(cause)) => cause,
        };
        let operands = operands.iter().map(|operand| operand.ty()).collect();
        self.mistake.replace(Some(Mistake {
            op: name.into(),
            operands,
            cause,
            origin: context.origin,
        }));
        None
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.mistake.borrow().is_some()
    }

    /// What an op gives once the trace has failed.
    pub(crate) fn stand_in(&self) -> Value<'_> {
        self.value(self.builder.fill(0.0, &Type::new(DType::F32, &[])))
    }

    /// A handle that users may hold. Broadcasting a bare fill makes a new one, which would lose a
    /// derivative with respect to it.
    pub(crate) fn value<'t>(&'t self, expr: Expr<'t>) -> Value<'t> {
        let id = if let Op::Fill(_, shape) = expr.op() {
            expr.apply(Op::Reshape(shape)).id
        } else {
            expr.id
        };
        self.handle(id)
    }

    /// A handle to this very node.
    pub(super) fn handle(&self, id: Id) -> Value<'_> {
        Value { tracer: self, id, epoch: self.scans.epoch() }
    }
}
