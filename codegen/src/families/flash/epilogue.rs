//! The store of the result, through whatever elementwise ops were fused after attention.

use super::problem::Problem;
use crate::evaluate::Evaluator;
use crate::families::places::quad;
use crate::shader::{Function, Index, Place, U32, VEC4, Val};

/// The position of four neighbouring features in a resident row of the result.
#[derive(Clone, Copy)]
pub struct ResultQuad<'s> {
    pub batch: Index<'s>,
    pub row: Index<'s>,
    pub quad: Index<'s>,
}

/// A function of the shader, so that the fused ops are printed once and not for every quad.
#[derive(Clone, Copy)]
pub struct Epilogue<'s> {
    /// It takes a batch, a row, a quad's number and the quad's values.
    pub function: Function<'s>,
}

impl<'s> Epilogue<'s> {
    pub fn new(values: &Evaluator<'s>, problem: &Problem) -> Epilogue<'s> {
        let shader = values.shader;
        let rows = problem.resident_rows();
        let width = problem.result_width();
        let parameters = [("batch", U32), ("row", U32), ("quad", U32), ("sums", VEC4)];
        let function = shader.function("finish", &parameters, |args| {
            let [batch, row, number, sums] = [0, 1, 2, 3].map(|position| args[position]);
            let batch = batch.assume_below(problem.batch.get());
            let row = shader.only_below("row", row.any_position(), rows);
            let number = shader.only_below("quad", number.any_position(), width.div_ceil(4));
            let row_start = (batch * rows.get() + row) * width;
            let places: Vec<Place<'s>> = quad(number, width)
                .into_iter()
                .map(|feature| Place { at: row_start + feature.at, inside: feature.inside })
                .collect();
            let is_own = |output| problem.outputs.contains(&output);
            values.fork().finish_some(&places, &[(problem.anchor, &sums.lanes())], is_own);
            None
        });
        Epilogue { function }
    }

    /// Stores a quad of the result. A row or a feature that is out of range is dropped.
    pub fn store(self, at: ResultQuad<'s>, sums: Val<'s>) {
        self.function.run(&[at.batch.val(), at.row.val(), at.quad.val(), sums]);
    }
}
