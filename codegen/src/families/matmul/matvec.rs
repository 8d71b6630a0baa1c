//! A dot as one [reduction](crate::families::reduce) for each element of the result.
//!
//! ```text
//! for each element of C, by a team of threads: sum over k of A[row, k] * B[k, column]
//! ```
//!
//! Nothing is reused through workgroup memory, so this suits products that have little to reuse:
//! those with one row or column. It also takes integers.

use super::product::Product;
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, register_dtype};
use crate::families::reduce::Lines;
use crate::shader::{Index, Strided, Val};
use crate::work::Work;
use gradloom_ir::{Axes, Binary, Id, Op, Reduction, strides};

/// An operand, and where it is read.
struct Access {
    id: Id,
    /// For each element of the result.
    by_element: Strided,
    /// For each term of that element's sum.
    by_term: Strided,
}

impl Access {
    fn value<'s>(&self, values: &Evaluator<'s>, element: Index<'s>, term: Index<'s>) -> Val<'s> {
        values.widened(self.id, self.by_element.offset(element) + self.by_term.offset(term))
    }
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    let node = &work.graph[product.anchor];
    let Op::Dot(contraction) = &node.op else { unreachable!("a product's anchor is a dot") };
    let access = |id: Id, labels: &Axes| {
        let shape = &work.graph[id].ty.shape;
        let steps = strides(shape);
        let axis_of = |label| labels.iter().position(|&own| own == label);
        // An operand does not move along an axis of the result that it lacks.
        let step_of = |label| axis_of(label).map_or(0, |axis| steps[axis]);
        let result_axes = (0..contraction.rank).map(|label| (node.ty.shape[label], step_of(label)));
        let summed_axes = contraction.labels().summed.into_iter().filter_map(axis_of);
        Access {
            id,
            by_element: Strided::new(result_axes),
            by_term: Strided::of(shape, summed_axes),
        }
    };
    let lhs = access(node.args[0], &contraction.lhs);
    let rhs = access(node.args[1], &contraction.rhs);

    // Threads follow the memory of the larger operand.
    let size = |operand: &Access| work.graph[operand.id].ty.elements();
    let larger = if size(&rhs) > size(&lhs) { &rhs } else { &lhs };
    let dtype = register_dtype(product.dtype);
    let sums = Lines {
        name: "matvec",
        reduction: Reduction::Sum,
        dtype,
        lines: work.inner_length("elements", node.ty.shape.iter().copied()),
        length: product.lengths.depth,
        is_interleaved: !work.runs_along(larger.id, &larger.by_term, &larger.by_element),
    };
    sums.reduce(
        work,
        &|values, element, term| {
            let a = lhs.value(values, element, term);
            let b = rhs.value(values, element, term);
            binary(Binary::Mul, dtype, a, b)
        },
        &|values, places, sums| values.finish(product.anchor, places, sums),
    )
}
