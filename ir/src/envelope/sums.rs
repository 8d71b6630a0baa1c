//! The ranges of ops that combine many elements.

use super::enclosure::{Enclosure, has_unsure_indices};
use super::finite;
use super::range::{Range, Rounding};
use crate::interpreter::{self, Number};
use crate::{Array, Axes, Contraction, Error, Graph, Op, Reduction};

/// A reduction, a running sum, a fold or a combining scatter.
pub(super) fn combine(op: &Op, args: &[Enclosure], rounding: Rounding) -> Result<Enclosure, Error> {
    let (reduction, adding) = match op {
        Op::Reduce(reduction, axes) => (*reduction, Op::Reduce(Reduction::Sum, axes.clone())),
        &Op::Scatter(axis, Some(reduction)) => (reduction, Op::Scatter(axis, Some(Reduction::Sum))),
        op => (Reduction::Sum, op.clone()),
    };
    let over_terms = |op: &Op, measure: fn(Range) -> f64| {
        Enclosure::apply(op, args, |arg| arg.measure(measure))
            .map(|array| array.view::<f64>().to_vec())
    };
    let dtype = rounding.dtype;
    let reference = Enclosure::reference(op, args)?;
    let accumulator = dtype.accumulator();
    let combined = match reduction {
        _ if !dtype.is_float() => Enclosure::exact(&reference),
        Reduction::Product => {
            let outer = over_terms(op, |x| finite(x.value).abs() + x.radius())?;
            let inner = over_terms(op, |x| finite(x.value).abs())?;
            let counts = over_terms(&adding, |_| 1.0)?;
            // A partial product may leave the dtype's range in one order and not in another.
            let reach = over_terms(&adding, |x| finite(x.value.abs().ln()).abs())?;
            let unsure_signs = over_terms(&adding, |x| x.straddles_zero().into())?;
            Enclosure::new(dtype, &reference, |at, value| {
                let is_unsure = reach[at] > -accumulator.least_normal().ln()
                    || (!value.is_finite() && unsure_signs[at] > 0.0);
                let range = Range::around(value, outer[at] - inner[at]).unbounded_if(is_unsure);
                rounding.widen(range, value.abs() * counts[at].sqrt())
            })
        }
        Reduction::Sum | Reduction::Max | Reduction::Min => {
            let lows = over_terms(op, |x| x.low)?;
            let highs = over_terms(op, |x| x.high)?;
            let sizes = over_terms(&adding, Range::magnitude)?;
            Enclosure::new(dtype, &reference, |at, value| {
                let range = Range::hull(value, [lows[at], highs[at]]);
                match reduction {
                    Reduction::Sum => rounding.widen(
                        range.unbounded_if(sizes[at] > accumulator.greatest_finite()),
                        sizes[at],
                    ),
                    _ => range,
                }
            })
        }
    };
    let unbounded = over_terms(&adding, |x| x.is_unbounded().into())?;
    let is_unsure = has_unsure_indices(op, args);
    Ok(combined.map(|at, range| range.unbounded_if(is_unsure || unbounded[at] > 0.0)))
}

/// A dot of floats.
pub(super) fn dot(
    contraction: &Contraction,
    lhs: &Enclosure,
    rhs: &Enclosure,
    rounding: Rounding,
) -> Result<Enclosure, Error> {
    let op = Op::Dot(contraction.clone());
    let reference = interpreter::apply(&op, &[lhs.value.clone(), rhs.value.clone()])?;
    // The dot of `measure` of one operand with `other` of the other, plus the same the other way
    // round.
    let crossed = |measure: fn(Range) -> f64, other: fn(Range) -> f64| {
        let mut totals = vec![0.0; reference.ty().elements()];
        for (side, own) in [lhs, rhs].into_iter().enumerate() {
            if own.ranges().any(|range| measure(range) != 0.0) {
                let mut operands = [own.measure(measure), [rhs, lhs][side].measure(other)];
                operands.rotate_left(side);
                let products = interpreter::apply(&op, &operands)?;
                totals
                    .iter_mut()
                    .zip(products.view::<f64>())
                    .for_each(|(total, product)| *total += product);
            }
        }
        Ok::<_, Error>(totals)
    };
    let carried = crossed(Range::radius, Range::magnitude)?;
    let unsure_signs = crossed(|x| x.value.is_infinite().into(), |x| x.straddles_zero().into())?;

    let norms = |x: &Enclosure, labels: &Axes| {
        let summed = (0..labels.len()).filter(|&axis| labels[axis] >= contraction.rank).collect();
        let squares = interpreter::apply(
            &Op::Reduce(Reduction::Sum, summed),
            &[x.measure(|x| x.magnitude().powi(2))],
        )?;
        Ok::<Array, Error>(f64::write(
            squares.ty().clone(),
            squares.view::<f64>().iter().map(|sum| sum.sqrt()),
        ))
    };
    let scales =
        interpreter::apply(&op, &[norms(lhs, &contraction.lhs)?, norms(rhs, &contraction.rhs)?])?;
    let scales = scales.view::<f64>();
    let accumulator = rounding.dtype.accumulator();
    let flushed = contraction.sizes(&lhs.ty(), &rhs.ty())[3] as f64 * accumulator.least_normal();
    Ok(Enclosure::new(rounding.dtype, &reference, |at, value| {
        let scale = scales[at];
        let is_unsure = unsure_signs[at] > 0.0 || scale > accumulator.greatest_finite();
        rounding.widen(
            Range::around(value, carried[at] + flushed.min(scale)).unbounded_if(is_unsure),
            scale,
        )
    }))
}

/// One result of a Fourier transform, given its `definition`. Every term of a line reaches every
/// result, so the line's 2-norm is their scale. A line that is not finite has no bound.
pub(super) fn fourier(
    definition: &Graph,
    args: &[Enclosure],
    rounding: Rounding,
) -> Result<Enclosure, Error> {
    let values = Vec::from_iter(args.iter().map(|arg| arg.value.clone()));
    let value = interpreter::run(definition, &values)?.remove(0);
    let [lines, length, _] = args[0].ty().around(args[0].ty().rank() - 1);
    let mut totals = vec![(0.0, 0.0); lines];
    for (at, range) in args.iter().flat_map(|arg| arg.ranges().enumerate()) {
        let (squares, slack) = &mut totals[at / length];
        *squares += range.value * range.value;
        *slack += range.radius();
    }
    let bins = value.ty().elements() / lines;
    Ok(Enclosure::new(rounding.dtype, &value, |at, value| {
        let (squares, slack) = totals[at / bins];
        let range = rounding.widen(Range::around(value, slack), squares.sqrt() + value.abs());
        range.unbounded_if(!squares.is_finite())
    }))
}
