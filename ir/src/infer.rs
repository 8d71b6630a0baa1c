//! The typing rule of each op.

use crate::control::list;
use crate::{Body, DType, Elementwise, Mode, Op, Shape, Type, Window};

/// Returns the formatted message as an error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}
pub(crate) use require;

impl Op {
    /// The result's type, or why the op does not accept these operands.
    pub fn infer(&self, operands: &[&Type]) -> Result<Type, String> {
        let ty = self.result(operands)?;
        ty.check()?;
        Ok(ty)
    }

    fn result(&self, operands: &[&Type]) -> Result<Type, String> {
        Ok(match (self, operands) {
            (Op::Input(_, ty) | Op::Parameter(_, ty), []) => ty.clone(),
            (Op::Constant(array), []) => array.ty().clone(),
            (Op::Fill(value, shape), []) => Type::new(value.dtype(), shape),
            (&Op::Iota(length), []) => positions(&Type::new(DType::I32, &[length]), 0)?,
            (Op::Map(op), [first, ..]) => {
                require!(operands.iter().all(|ty| ty.shape == first.shape), "the shapes differ");
                first.with_dtype(elementwise(*op, operands)?)
            }
            (Op::Reshape(shape), [x]) => {
                let ty = Type::new(x.dtype, shape);
                ty.check()?;
                require!(
                    ty.elements() == x.elements(),
                    "{} elements do not fill {shape:?}",
                    x.elements()
                );
                ty
            }
            (Op::Transpose(order), [x]) => {
                let complete =
                    order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
                require!(complete, "{order:?} is not a permutation of the axes");
                Type { dtype: x.dtype, shape: order.iter().map(|&axis| x.shape[axis]).collect() }
            }
            (Op::Broadcast(shape), [x]) => {
                let fits = shape.len() == x.rank() && x.broadcasts_to(shape);
                require!(fits, "{:?} does not broadcast to {shape:?}", x.shape);
                Type::new(x.dtype, shape)
            }
            (Op::Slice(spans), [x]) => {
                require!(spans.len() == x.rank(), "each axis needs one span");
                for (span, &length) in spans.iter().zip(&x.shape) {
                    require!(span.step > 0, "the step is zero");
                    require!(
                        span.end() <= length,
                        "{}..{} leaves an axis of length {length}",
                        span.start,
                        span.end()
                    );
                }
                Type { dtype: x.dtype, shape: spans.iter().map(|span| span.length).collect() }
            }
            (&Op::Reverse(axis), [x]) => along(x, axis)?.clone(),
            (Op::Pad(edges, value), [x]) => {
                require!(edges.len() == x.rank(), "each axis needs its padding");
                require!(value.dtype() == x.dtype, "the padding is {}", value.dtype());
                let lengths = edges
                    .iter()
                    .zip(&x.shape)
                    .map(|(edge, &n)| edge.span(n).end().saturating_add(edge.after));
                Type { dtype: x.dtype, shape: lengths.collect() }
            }
            (&Op::Unfold(window), [x]) => unfolded(x, window)?,
            (&Op::Fold(window, length), [x]) => {
                let mut ty = numeric(along(x, window.axis.saturating_add(1))?)?
                    .with_length(window.axis, length);
                ty.shape.remove(window.axis + 1);
                require!(
                    unfolded(&ty, window)? == **x,
                    "these are not the windows of an axis of length {length}"
                );
                ty
            }
            (&Op::Concat(axis), [first, ..]) => {
                let mut length = 0usize;
                for ty in operands {
                    require!(
                        along(ty, axis)?.with_length(axis, 0) == first.with_length(axis, 0),
                        "the operands must agree in dtype, and in every axis but {axis}"
                    );
                    length = length.saturating_add(ty.shape[axis]);
                }
                first.with_length(axis, length)
            }
            (Op::Reduce(reduction, axes), [x]) => {
                require!(reduction.binary().accepts(x.dtype), "it is not defined for {}", x.dtype);
                require!(
                    axes.is_sorted_by(|a, b| a < b),
                    "the axes {axes:?} must ascend, without repeats"
                );
                axes.iter().try_fold((*x).clone(), |ty, &axis| {
                    along(&ty, axis).map(|ty| ty.with_length(axis, 1))
                })?
            }
            (&Op::CumSum(axis), [x]) => numeric(along(x, axis)?)?.clone(),
            (Op::Dot(dot), [lhs, rhs]) => {
                require!(numeric(lhs)?.dtype == rhs.dtype, "the dtypes differ; cast one operand");
                dot.infer(lhs, rhs)?
            }
            (&Op::Gather(axis), [x, indices]) => gathered(x, indices, axis)?,
            (&Op::Scatter(axis, reduction), [x, indices, updates]) => {
                let expected = gathered(x, indices, axis)?;
                require!(**updates == expected, "the updates must be {expected}");
                require!(
                    reduction.is_none_or(|op| op.binary().accepts(x.dtype)),
                    "it is not defined for {}",
                    x.dtype
                );
                (*x).clone()
            }
            (&Op::ArgSort { axis, .. }, [x]) => positions(x, axis)?,
            (Op::Linalg(op), _) => op.infer(operands)?,
            (Op::Composite(op), _) => {
                let first = op.infer(0, operands)?;
                if self.has_results() { Type::of_results() } else { first }
            }
            (Op::Control(control), _) => {
                control.check(operands)?;
                Type::of_results()
            }
            // Only the graph knows which op the operand has, so `Graph::verify` checks the type.
            (Op::Result(_, ty), [_]) => ty.clone(),
            (Op::Assert(_), [x, holds]) => {
                let expected = x.with_dtype(DType::Bool);
                require!(**holds == expected, "the condition must be {expected}");
                (*x).clone()
            }
            (Op::Watch(_) | Op::StopGradient | Op::Barrier, [x]) => (*x).clone(),
            (Op::Custom(mode, rule), [y, ..]) => {
                check_rule(*mode, rule, operands)?;
                (*y).clone()
            }
            (Op::Pullback(rule), [y, ..]) => {
                check_rule(Mode::Reverse, rule, &operands[..operands.len().div_ceil(2)])?;
                (*y).clone()
            }
            (&Op::Page { start, length }, [x]) => {
                require!(
                    start.saturating_add(length) <= x.elements(),
                    "the page leaves the tensor"
                );
                Type::new(x.dtype, &[length])
            }
            _ => return Err(format!("it does not take {} operands", operands.len())),
        })
    }
}

fn elementwise(op: Elementwise, operands: &[&Type]) -> Result<DType, String> {
    let dtypes: smallvec::SmallVec<[DType; 4]> = operands.iter().map(|ty| ty.dtype).collect();
    let (accepted, dtype) = match (op, &dtypes[..]) {
        (Elementwise::Binary(_) | Elementwise::Compare(_), [a, b])
        | (Elementwise::Select, [_, a, b])
            if a != b =>
        {
            return Err("the dtypes differ; cast one operand".into());
        }
        (Elementwise::Unary(op), &[x]) => (op.accepts(x), x),
        (Elementwise::Binary(op), &[a, _]) => (op.accepts(a), a),
        (Elementwise::Compare(_), [_, _]) => (true, DType::Bool),
        (Elementwise::Select, &[condition, a, _]) => {
            require!(condition == DType::Bool, "the condition must be bool");
            (true, a)
        }
        (Elementwise::Cast(to), [_]) => (true, to),
        (Elementwise::Threefry, [_, _, _, _]) => {
            require!(
                dtypes.iter().all(|&dtype| dtype == DType::U32),
                "keys and counters must be u32"
            );
            (true, DType::U32)
        }
        _ => return Err(format!("it does not take {} operands", operands.len())),
    };
    require!(accepted, "it is not defined for {dtype}");
    Ok(dtype)
}

pub(crate) fn along(x: &Type, axis: usize) -> Result<&Type, String> {
    require!(axis < x.rank(), "{x} has no axis {axis}");
    Ok(x)
}

fn numeric(x: &Type) -> Result<&Type, String> {
    require!(x.dtype != DType::Bool, "it is not defined for bool");
    Ok(x)
}

/// The type that holds a position along `axis` for each element of `x`.
fn positions(x: &Type, axis: usize) -> Result<Type, String> {
    require!(
        along(x, axis)?.shape[axis] <= i32::MAX as usize,
        "positions along the axis do not fit in i32"
    );
    Ok(x.with_dtype(DType::I32))
}

fn unfolded(x: &Type, window: Window) -> Result<Type, String> {
    require!(
        window.size > 0 && window.stride > 0 && window.dilation > 0,
        "size, stride and dilation must be above zero"
    );
    let mut shape: Shape = along(x, window.axis)?.shape.clone();
    shape[window.axis] = window.count(shape[window.axis]);
    shape.insert(window.axis + 1, window.size);
    Ok(Type { dtype: x.dtype, shape })
}

fn gathered(x: &Type, indices: &Type, axis: usize) -> Result<Type, String> {
    require!(matches!(indices.dtype, DType::I32 | DType::I64), "indices must be i32 or i64");
    require!(along(x, axis)?.rank() == indices.rank(), "the indices must have the tensor's rank");
    let fits = x
        .other_axes(&[axis])
        .iter()
        .all(|&other| [1, x.shape[other]].contains(&indices.shape[other]));
    require!(fits, "along each axis but {axis}, the indices must have the tensor's length or one");
    Ok(x.with_length(axis, indices.shape[axis]))
}

/// Checks a custom derivative's signature against its primals `(y, x, ..)`.
fn check_rule(mode: Mode, rule: &Body, primals: &[&Type]) -> Result<(), String> {
    let (y, xs) = primals.split_at(1);
    let (seeds, results) = if mode == Mode::Forward { (xs, y) } else { (y, xs) };
    let takes = rule.inputs().map(|(_, _, ty)| ty).eq(primals.iter().chain(seeds).copied());
    require!(takes, "the derivative rule does not take these operands");
    let (given, expected) = (list(rule.output_types()), list(results.iter().copied()));
    require!(given == expected, "the derivative rule gives ({given}), not ({expected})");
    Ok(())
}
