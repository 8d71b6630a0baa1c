//! A dot as one [reduction](crate::families::reduce) for each element of the result.
//!
//! ```text
//! for each element of C, by a team of threads: sum over k of A[row, k] * B[k, column]
//! ```
//!
//! Nothing is reused through workgroup memory, so this suits products that have little to reuse:
//! those with one row or column. It also takes integers.

use super::product::Product;
use super::terms::Terms;
use crate::Refusal;
use crate::evaluate::{binary, register_dtype};
use crate::families::reduce::Lines;
use crate::work::Work;
use gradloom_ir::{Binary, Reduction};

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let terms = Terms::of(work, Product::of(work)?.anchor);
    let ty = &work.graph[terms.dot].ty;
    let dtype = register_dtype(ty.dtype);
    let sums = Lines {
        name: "matvec",
        reduction: Reduction::Sum,
        dtype,
        lines: work.inner_length("elements", ty.shape.iter().copied()),
        length: terms.depth,
        is_interleaved: terms.is_interleaved,
    };
    sums.reduce(
        work,
        &|values, element, term| {
            let [a, b] = terms.factors(values, element, term);
            binary(Binary::Mul, dtype, a, b)
        },
        &|values, places, sums| values.finish(terms.dot, places, sums),
    )
}
