//! Matrices that a checkpoint has quantised, and that stay packed.

use crate::{DType, Parameter, Tracer, Value};
use gradloom_ir::Format;

/// An `[inputs, outputs]` matrix in a quantised format.
#[derive(Clone, Debug)]
pub(crate) struct Packed {
    pub format: Format,
    /// The words first.
    pub parts: Vec<Parameter>,
    /// If the rows of codes are in another order than the inputs, the input that each belongs to.
    pub order: Option<Parameter>,
}

impl Packed {
    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn product<'t>(&self, x: Value<'t>) -> Value<'t> {
        self.ordered(x).linear_quantised(self.format, &self.values(x.tracer()))
    }

    /// The same with only some outputs. They are in runs of `length`, which `indices` number.
    #[track_caller]
    pub fn product_with_runs<'t>(
        &self,
        x: Value<'t>,
        indices: Value<'t>,
        length: usize,
    ) -> Value<'t> {
        self.ordered(x).linear_quantised(self.format, &self.runs(indices, length))
    }

    /// The `[.., inputs]` weights in f32 of the outputs that `[..]` ids name. One past the last
    /// reads zeros.
    #[track_caller]
    pub fn columns<'t>(&self, ids: Value<'t>) -> Value<'t> {
        debug_assert!(self.order.is_none(), "the inputs would be out of order");
        let parts = self.runs(ids, 1);
        let columns = ids.tracer().op("decode", &parts, || {
            let parts = Vec::from_iter(parts.iter().map(|part| part.expr()));
            Ok(self.format.decode(&parts, DType::F32))
        });
        columns.transpose(0, 1).reshape([&ids.shape()[..], &[columns.dim(0)]].concat())
    }

    /// The parts of a matrix that has only those runs of `length` columns that `indices` number.
    #[track_caller]
    fn runs<'t>(&self, indices: Value<'t>, length: usize) -> Vec<Value<'t>> {
        let taken = self.values(indices.tracer()).into_iter().map(|part| {
            let [rows, columns] = part.dims();
            part.reshape([rows, columns / length, length]).take(1, indices).flatten(1)
        });
        taken.collect()
    }

    /// `x` with its inputs in the order of the codes.
    #[track_caller]
    fn ordered<'t>(&self, x: Value<'t>) -> Value<'t> {
        self.order.as_ref().map_or(x, |order| x.take(-1, order))
    }

    #[track_caller]
    fn values<'t>(&self, t: &'t Tracer) -> Vec<Value<'t>> {
        self.parts.iter().map(|part| t.parameter(part)).collect()
    }
}
