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
        let x = self.order.as_ref().map_or(x, |order| x.take(-1, order));
        x.linear_quantised(self.format, &self.values(x.tracer()))
    }

    /// Some of its columns, decoded to f32. They are taken in runs of `length`, and `indices` number
    /// the runs. The result is `[inputs, indices * length]`, with zeros for an index past the last.
    #[track_caller]
    pub fn columns<'t>(&self, indices: Value<'t>, length: usize) -> Value<'t> {
        debug_assert!(self.order.is_none(), "the rows would be out of order");
        let t = indices.tracer();
        t.op("quantised columns", &[indices], || {
            let taken = self.values(t).into_iter().map(|part| {
                let [rows, columns] = part.dims();
                part.reshape([rows, columns / length, length]).take(1, indices).flatten(1).expr()
            });
            let taken = Vec::from_iter(taken);
            match t.has_failed() {
                true => Err("its parts cannot be taken".into()),
                false => Ok(self.format.decode(&taken, DType::F32)),
            }
        })
    }

    #[track_caller]
    fn values<'t>(&self, t: &'t Tracer) -> Vec<Value<'t>> {
        self.parts.iter().map(|part| t.parameter(part)).collect()
    }
}
