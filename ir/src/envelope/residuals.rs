//! The bound of a factorisation or a solve.
//!
//! How far its result lies from the true one depends on the matrix's condition. So what is bounded is
//! the backward error: how well the result gives the operand back.
//!
//! | Panel | Residual | Natural scale |
//! |---|---|---|
//! | Cholesky | `A - L L'` | `abs(L) abs(L')` |
//! | Solve | `B - L X` | `abs(L) abs(X)` |
//! | LU | `P A - L U` | `abs(L) abs(U)` |
//! | Householder | `A - Q R` | The column's 2-norm |

use super::Deviation;
use super::enclosure::Enclosure;
use super::range::Range;
use crate::{Array, DType, Error, Expr, Graph, Linalg, Op, Reflectors, Unary, interpreter};

/// How well `got` solves the problem that `args` pose. Positions are those of the residual.
pub(super) fn deviation(
    op: Linalg,
    args: &[Enclosure],
    got: &Array,
    error: f64,
) -> Result<Deviation, Error> {
    let (a, target) = (&args[0], &args[args.len() - 1]);
    let slack = target.measure(Range::radius);
    let leaves = [a.value.clone(), target.value.clone(), slack, got.cast(DType::F64)];
    let types = leaves.each_ref().map(|leaf| leaf.ty().clone());
    let graph = Graph::function(&types, |_, leaves| {
        let &[a, target, slack, got] = leaves else { unreachable!("there are four leaves") };
        let Restored { value, scale, in_place } = restored(op, a, got);
        // Any product may be flushed.
        let flushed = a.sides()[1] as f64 * args[0].dtype.least_normal();
        vec![in_place(target) - value, scale * error + in_place(slack) + flushed]
    })?;
    let [residuals, bounds] = &interpreter::run(&graph, &leaves)?[..] else {
        unreachable!("it has two outputs")
    };

    // A matrix that the reference cannot factor has no bound.
    let operands = Vec::from_iter(args.iter().map(|arg| arg.value.cast(arg.dtype)));
    let reference = interpreter::apply(&Op::Linalg(op), &operands)?.cast(DType::F64);
    let count = got.ty().around(got.ty().rank() - 2)[0];
    let matrices = reference.view::<f64>().chunks(got.ty().elements() / count);
    let is_sound = Vec::from_iter(matrices.map(|matrix| matrix.iter().all(|x| x.is_finite())));

    let mut found = Deviation::default();
    let size = residuals.ty().elements() / count;
    for (at, (residual, bound)) in
        residuals.view::<f64>().iter().zip(bounds.view::<f64>()).enumerate()
    {
        let share = residual.abs() / bound;
        let share = if share.is_nan() { f64::INFINITY } else { share };
        if !is_sound[at / size] || (residual.is_finite() && !bound.is_finite()) {
            found.unbounded += 1;
        } else if share > found.share_of_bound {
            found = Deviation {
                absolute: residual.abs(),
                worst_index: at,
                share_of_bound: share,
                ..found
            };
        }
    }
    Ok(found)
}

/// The last operand, as a routine's result gives it back.
struct Restored<'b> {
    value: Expr<'b>,
    scale: Expr<'b>,
    /// Moves the operand's elements to where `value` has them.
    in_place: Box<dyn Fn(Expr<'b>) -> Expr<'b> + 'b>,
}

fn restored<'b>(op: Linalg, a: Expr<'b>, got: Expr<'b>) -> Restored<'b> {
    let n = a.sides()[1];
    let product = |x: Expr<'b>, y: Expr<'b>| Restored {
        value: x.times(y),
        scale: x.unary(Unary::Abs).times(y.unary(Unary::Abs)),
        in_place: Box::new(|x| x),
    };
    match op {
        Linalg::Cholesky => {
            let Restored { value, scale, .. } = product(got, got.rows(0..n).transposed());
            // Above the diagonal, the residual is the factor itself.
            let value = value.lower() + (got - got.lower());
            Restored { value, scale: scale.lower(), in_place: Box::new(Expr::lower) }
        }
        Linalg::Solve => product(a.lower(), got),
        Linalg::Lu => {
            let (factors, order) = got.factors_and_order();
            let in_place = Box::new(move |x: Expr<'b>| x.in_order(order));
            Restored { in_place, ..product(factors.unit_lower(), factors.rows(0..n).upper()) }
        }
        Linalg::Householder => {
            let norms = (a * a).sum(&[a.rank() - 2]).unary(Unary::Sqrt);
            let dropped = f64::from(Linalg::LEAST_SQUARES).sqrt() / f64::from(f32::EPSILON);
            let scale = (norms + dropped).broadcast(&a.shape());
            Restored { scale, ..product(Reflectors::of(got).basis(), got.rows(0..n).upper()) }
        }
        Linalg::Eigh | Linalg::Svd => unreachable!("an iteration has only exact kernels"),
    }
}
