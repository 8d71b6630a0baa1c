//! Matrices that a checkpoint has quantised, and that stay packed.

use crate::{Parameter, Tracer, Value};
use gradloom_ir::Format;

/// An `[inputs, outputs]` matrix in a quantised format.
#[derive(Clone, Debug)]
pub(crate) struct Packed {
    pub format: Format,
    /// The words first.
    pub parts: Vec<Parameter>,
    /// Under activation order, the input that each row of codes belongs to.
    pub order: Option<Parameter>,
}

impl Packed {
    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn product<'t>(&self, x: Value<'t>) -> Value<'t> {
        let x = self.order.as_ref().map_or(x, |order| x.take(-1, order));
        x.linear_quantised(self.format, &self.values(x.tracer()))
    }

    #[track_caller]
    fn values<'t>(&self, t: &'t Tracer) -> Vec<Value<'t>> {
        self.parts.iter().map(|part| t.parameter(part)).collect()
    }
}
