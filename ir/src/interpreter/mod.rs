//! The reference interpreter: the meaning of every op, and the bits that Exact promises.
//!
//! Each primitive rounds once, to nearest even. Transcendentals come from `libm`. Arithmetic gives
//! one canonical NaN; ops that only move data keep their bits. [`order`] fixes the order of sums.

mod control;
mod indexing;
mod movement;
mod number;
pub mod order;
mod sums;

pub use number::{Number, threefry};

use crate::{
    Array, Binary, Compare, DType, Elementwise, Error, Expr, Graph, Node, Op, Reduction, Scalar,
    Type, Unary,
};
use smallvec::SmallVec;
use std::collections::HashMap;

/// Calls a function that is generic over [`Number`] with the type that `dtype` computes in.
macro_rules! computing_in {
    ($dtype:expr, $($function:ident)::+($($arg:expr),*)) => {
        match $dtype {
            DType::F64 => $($function)::+::<f64>($($arg),*),
            dtype if dtype.is_float() => $($function)::+::<f32>($($arg),*),
            _ => $($function)::+::<i64>($($arg),*),
        }
    };
}

/// The outputs of a valid graph, given the values of its inputs and parameters in node order.
pub fn run(graph: &Graph, leaves: &[Array]) -> Result<Vec<Array>, Error> {
    let mut readers = vec![0usize; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| &graph.owner(node).args);
    operands
        .chain(graph.outputs.iter().map(|output| &output.value))
        .for_each(|id| readers[id.index()] += 1);

    let mut leaves = leaves.iter();
    let mut values: Vec<Option<Array>> = Vec::with_capacity(graph.nodes.len());
    // The last reader takes the value, which frees it.
    let mut read = |values: &mut Vec<Option<Array>>, id: &crate::Id| {
        readers[id.index()] -= 1;
        let value = if readers[id.index()] == 0 {
            values[id.index()].take()
        } else {
            values[id.index()].clone()
        };
        value.expect("a value lives until its last reader")
    };
    // The results of loops and branches that have yet to be taken, and how many nodes will do so.
    let mut results: HashMap<(crate::Id, usize), Array> = HashMap::new();
    let mut takers: HashMap<(crate::Id, usize), usize> = HashMap::new();
    for node in &graph.nodes {
        if let Op::Result(index, _) = node.op {
            *takers.entry((node.args[0], index)).or_default() += 1;
        }
    }
    for (id, node) in graph.iter() {
        let value = match &node.op {
            Op::Control(control) => {
                let operands = Vec::from_iter(node.args.iter().map(|arg| read(&mut values, arg)));
                let all = control::results(control, &operands)?.into_iter().enumerate();
                let all = all.map(|(index, result)| ((id, index), result));
                results.extend(all.filter(|(key, _)| takers.contains_key(key)));
                values.push(None);
                continue;
            }
            &Op::Result(index, _) if graph.as_composite(node).is_none() => {
                let key = (node.args[0], index);
                let left = takers.entry(key).and_modify(|left| *left -= 1).or_default();
                let result =
                    if *left == 0 { results.remove(&key) } else { results.get(&key).cloned() };
                result.expect("a result lives until its last reader")
            }
            Op::Input(name, ty) | Op::Parameter(name, ty) => {
                let leaf = leaves.next().filter(|leaf| leaf.ty() == ty);
                leaf.cloned()
                    .ok_or_else(|| Error::new(format!("{name:?} needs a value of {ty}")))?
            }
            _ => {
                let operands: SmallVec<[Array; 4]> =
                    graph.owner(node).args.iter().map(|arg| read(&mut values, arg)).collect();
                evaluate(graph, node, &operands)
                    .map_err(|error| Error { origin: node.origin.clone(), ..error })?
            }
        };
        values.push(Some(value));
    }
    Ok(graph.outputs.iter().map(|output| read(&mut values, &output.value)).collect())
}

/// The value of a node, given those of its [owner](Graph::owner)'s operands. A composite with
/// several results gives an array with no elements.
pub fn evaluate(graph: &Graph, node: &Node, operands: &[Array]) -> Result<Array, Error> {
    match graph.as_composite(node) {
        Some(_) if node.ty.elements() == 0 => Ok(Array::build::<u8>(node.ty.clone(), |_| {})),
        Some((op, index)) => by_definition(operands, |args| op.decompose(index, args)),
        None => apply(&node.op, operands),
    }
}

fn by_definition(
    args: &[Array],
    define: impl for<'b> FnOnce(&[Expr<'b>]) -> Expr<'b>,
) -> Result<Array, Error> {
    let types = Vec::from_iter(args.iter().map(|arg| arg.ty().clone()));
    let definition = Graph::function(&types, |_, args| vec![define(args)])?;
    Ok(run(&definition, args)?.remove(0))
}

/// The result of one op.
pub fn apply(op: &Op, args: &[Array]) -> Result<Array, Error> {
    let types: SmallVec<[&Type; 4]> = args.iter().map(Array::ty).collect();
    let ty = op
        .infer(&types)
        .map_err(|cause| Error::refusal(op.name(), &types, &cause, Default::default()))?;
    let dtype = ty.dtype;
    Ok(match op {
        Op::Input(..) | Op::Parameter(..) | Op::Pullback(_) | Op::Control(_) | Op::Result(..) => {
            return Err(Error::new(format!("{} has no value of its own", op.name())));
        }
        _ if ty.elements() == 0 => Array::build::<u8>(ty, |_| {}),
        Op::Constant(array) => array.clone(),
        Op::Fill(value, shape) => Array::fill(*value, shape),
        Op::Iota(_) => i64::write(ty, 0..),
        &Op::Map(Elementwise::Unary(op)) => computing_in!(dtype, unary(op, &args[0], ty)),
        &Op::Map(Elementwise::Binary(op)) => computing_in!(dtype, binary(op, args, ty)),
        &Op::Map(Elementwise::Compare(op)) => computing_in!(types[0].dtype, compare(op, args, ty)),
        Op::Map(Elementwise::Select) => movement::select(&args[0], &args[1], &args[2]),
        Op::Map(Elementwise::Cast(_)) => args[0].cast(dtype),
        Op::Map(Elementwise::Threefry) => i64::write(
            ty,
            (0..).map(|at| threefry([0, 1, 2, 3].map(|arg| args[arg].view::<u32>()[at])).into()),
        ),
        Op::Reshape(shape) => args[0].reshape(shape),
        Op::Transpose(order) => movement::transpose(&args[0], order),
        Op::Broadcast(_) => movement::broadcast(&args[0], ty),
        Op::Slice(spans) => movement::slice(&args[0], spans, ty),
        &Op::Reverse(axis) => movement::reverse(&args[0], axis),
        Op::Pad(edges, value) => movement::pad(&args[0], edges, *value, ty),
        &Op::Unfold(window) => movement::unfold(&args[0], window, ty),
        &Op::Fold(window, _) => computing_in!(dtype, sums::fold(&args[0], window, ty)),
        &Op::Concat(axis) => movement::concat(args, axis, ty),
        Op::Reduce(reduction, axes) => {
            computing_in!(dtype, sums::reduce(&args[0], *reduction, axes, ty))
        }
        &Op::CumSum(axis) => computing_in!(dtype, sums::cumsum(&args[0], axis)),
        Op::Dot(contraction) => computing_in!(dtype, sums::dot(&args[0], &args[1], contraction)),
        &Op::Gather(axis) => indexing::gather(&args[0], &args[1], axis, ty),
        &Op::Scatter(axis, None) => indexing::replace(&args[0], &args[1], &args[2], axis),
        &Op::Scatter(axis, Some(op @ Reduction::Sum)) if dtype.is_float() => {
            indexing::scatter::<f64>(&args[0], &args[1], &args[2], axis, op)
        }
        &Op::Scatter(axis, Some(op)) => {
            computing_in!(dtype, indexing::scatter(&args[0], &args[1], &args[2], axis, op))
        }
        &Op::ArgSort { axis, descending } => {
            computing_in!(types[0].dtype, indexing::sort(&args[0], axis, descending))
        }
        Op::Linalg(op) if op.is_blocked(types[0]) => {
            by_definition(args, |args| op.in_panels(args))?
        }
        Op::Linalg(op) if dtype == DType::F64 => op.compute_all::<f64>(args, ty),
        Op::Linalg(op) => op.compute_all::<f32>(args, ty),
        Op::Composite(op) => by_definition(args, |args| op.decompose(0, args))?,
        Op::Assert(message) => match args[1].view::<u8>().iter().position(|&holds| holds == 0) {
            Some(at) => {
                return Err(Error::failed_assertion(message, args[0].get(at), &ty.index_of(at)));
            }
            None => args[0].clone(),
        },
        Op::Watch(_) | Op::StopGradient | Op::Barrier | Op::Custom(..) => args[0].clone(),
        &Op::Page { start, length } => {
            let bytes = &args[0].view::<u8>()[start * dtype.size()..][..length * dtype.size()];
            Array::build(ty, |page| page.copy_from_slice(bytes))
        }
    })
}

/// The result of an elementwise op on single values.
pub fn apply_to_scalars(op: Elementwise, args: &[Scalar]) -> Result<Scalar, Error> {
    let args: SmallVec<[Array; 4]> = args.iter().map(|&value| Array::fill(value, &[])).collect();
    Ok(apply(&Op::Map(op), &args)?.get(0))
}

fn unary<N: Number>(op: Unary, x: &Array, ty: Type) -> Array {
    N::write(ty, N::read(x).iter().map(|&x| x.unary(op)))
}

fn binary<N: Number>(op: Binary, args: &[Array], ty: Type) -> Array {
    let dtype = ty.dtype;
    N::write(
        ty,
        N::read(&args[0])
            .iter()
            .zip(N::read(&args[1]).iter())
            .map(|(&a, &b)| a.binary(op, b, dtype)),
    )
}

fn compare<N: Number>(op: Compare, args: &[Array], ty: Type) -> Array {
    i64::write(
        ty,
        N::read(&args[0])
            .iter()
            .zip(N::read(&args[1]).iter())
            .map(|(&a, &b)| a.compare(op, b).into()),
    )
}
