//! Whether a kernel's results keep its declared error.
//!
//! The region runs in f64, and each element carries the range in which a faithful kernel's value
//! lies. An op maps its operands' ranges to its own, and widens that by one rounding to its dtype
//! and by the declared error times its natural scale. `docs/numerics.md` lists the scales.
//!
//! Infinities and NaNs must be where the reference has them, and a subnormal may count as zero,
//! even in another grouping of a product's factors. A value that hangs on a float within its range,
//! such as a close comparison, has no bound.

mod enclosure;
mod maps;
mod products;
mod range;
mod residuals;
mod sums;

use crate::{Array, Composite, Elementwise, Error, Graph, Node, Op, Output, Type, interpreter};
use enclosure::Enclosure;
use products::Products;
use range::{Precision, Range};

/// How far one output of a kernel is from the reference.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Deviation {
    /// The greatest difference in an element that has a bound.
    pub absolute: f64,
    /// The row-major position of the element that uses most of its bound.
    pub worst_index: usize,
    /// How much of its bound that element uses. The output passes if this is at most one.
    pub share_of_bound: f64,
    /// How many elements have no bound, and so pass whatever they are.
    pub unbounded: usize,
}

/// Compares what a kernel with this declared `error` made of `leaves` with `region`'s outputs.
///
/// An error of zero declares the interpreter's own bits.
pub fn compare(
    region: &Graph,
    leaves: &[Array],
    got: &[Array],
    error: f64,
) -> Result<Vec<Deviation>, Error> {
    let are_leaves =
        region.nodes.iter().filter(|node| matches!(node.op, Op::Input(..) | Op::Parameter(..)));
    if !are_leaves.map(|node| &node.ty).eq(leaves.iter().map(Array::ty))
        || !region
            .outputs
            .iter()
            .map(|output| &region[output.value].ty)
            .eq(got.iter().map(Array::ty))
    {
        return Err(Error::new(
            "the tensors to compare do not have the types of the region's leaves and outputs",
        ));
    }
    let expected = if error == 0.0 {
        interpreter::run(region, leaves)?.iter().map(Enclosure::exact).collect()
    } else {
        let leaves: Vec<Enclosure> = leaves.iter().map(Enclosure::exact).collect();
        if let [output] = &region.outputs[..]
            && let Node { op: Op::Linalg(op), args, ty, .. } = &region[output.value]
            && op.panel_width().is_some()
            && ty.elements() > 0
        {
            let outputs = args.iter().enumerate().map(|(at, &arg)| Output::at(at, arg)).collect();
            let prologue = Graph { nodes: region.nodes[..output.value.index()].into(), outputs };
            let operands = enclose(&prologue, &leaves, Precision::Declared(error))?;
            return Ok(vec![residuals::deviation(*op, &operands, &got[0], error)?]);
        }
        enclose(region, &leaves, Precision::Declared(error))?
    };
    Ok(expected
        .iter()
        .zip(got)
        .map(|(expected, got)| deviation(expected, got, error == 0.0))
        .collect())
}

fn deviation(expected: &Enclosure, got: &Array, wants_bits: bool) -> Deviation {
    let mut found = Deviation::default();
    for (at, (got, range)) in got.scalars().zip(expected.ranges()).enumerate() {
        if range.is_unbounded() {
            found.unbounded += 1;
            continue;
        }
        let share = match wants_bits || !got.dtype().is_float() {
            true if expected.value.get(at).cast(got.dtype()) == got => 0.0,
            true => f64::INFINITY,
            false => range.share(got.to_f64()),
        };
        if share > found.share_of_bound {
            (found.share_of_bound, found.worst_index) = (share, at);
        }
        let difference = (got.to_f64() - range.value).abs();
        found.absolute = found.absolute.max(if difference.is_finite() || share <= 1.0 {
            finite(difference)
        } else {
            share
        });
    }
    found
}

/// `x`, or zero if it is infinite or NaN.
fn finite(x: f64) -> f64 {
    if x.is_finite() { x } else { 0.0 }
}

fn enclose(
    graph: &Graph,
    leaves: &[Enclosure],
    precision: Precision,
) -> Result<Vec<Enclosure>, Error> {
    let mut leaves = leaves.iter();
    let mut values: Vec<Enclosure> = Vec::with_capacity(graph.nodes.len());
    let mut products = Products::default();
    for (id, node) in graph.iter() {
        let owner = graph.owner(node);
        let args: Vec<Enclosure> =
            owner.args.iter().map(|arg| values[arg.index()].clone()).collect();
        let value = match &owner.op {
            Op::Input(..) | Op::Parameter(..) => {
                leaves.next().expect("each leaf has a value").clone()
            }
            op if args.is_empty() => Enclosure::exact(&interpreter::apply(op, &[])?),
            _ if node.ty.elements() == 0 => {
                Enclosure::exact(&Array::build::<u8>(node.ty.clone(), |_| {}))
            }
            &Op::Map(op) => {
                let is_self_comparison =
                    matches!(op, Elementwise::Compare(_)) && node.args[0] == node.args[1];
                maps::map(op, &args, is_self_comparison, precision.of(node.ty.dtype))?
            }
            Op::Dot(contraction) if node.ty.dtype.is_float() => {
                sums::dot(contraction, &args[0], &args[1], precision.of(node.ty.dtype))?
            }
            Op::Reduce(..) | Op::CumSum(_) | Op::Fold(..) | Op::Scatter(_, Some(_)) => {
                sums::combine(&node.op, &args, precision.of(node.ty.dtype))?
            }
            Op::Dot(_) | Op::ArgSort { .. } => {
                let value = Enclosure::exact(&Enclosure::reference(&node.op, &args)?);
                if args.iter().all(Enclosure::is_exact) {
                    value
                } else {
                    value.map(|_, range| range.unbounded())
                }
            }
            Op::Linalg(_) => {
                let value = Enclosure::reference(&node.op, &args)?;
                Enclosure::new(node.ty.dtype, &value, |_, value| Range::point(value).unbounded())
            }
            Op::Composite(op) => composite(op, node.op.result_index(), &args, precision)?,
            Op::Custom(..) => args[0].clone(),
            op => Enclosure::moved(op, &args)?,
        };
        values.push(products.regrouped(id, node, &args, value));
    }
    Ok(graph.outputs.iter().map(|output| values[output.value.index()].clone()).collect())
}

/// A row formula has one scale for its whole decomposition, which is far tighter than its ops'
/// scales together.
fn composite(
    op: &Composite,
    index: usize,
    args: &[Enclosure],
    precision: Precision,
) -> Result<Enclosure, Error> {
    let define = |ty: fn(&Enclosure) -> Type| {
        Graph::function(&Vec::from_iter(args.iter().map(ty)), |_, args| {
            vec![op.decompose(index, args)]
        })
    };
    let scale: fn(f64, f64) -> f64 = match op {
        Composite::Softmax(_) => |y, _| maps::exponential_scale(y),
        Composite::LogSoftmax(_) | Composite::CrossEntropy => |y, _| y + 1.0,
        Composite::LayerNorm(_) => |y, root_mean_square| y + root_mean_square,
        Composite::RmsNorm(_) => |y, _| y,
        Composite::Fourier(_) => {
            let in_f64 = define(|arg| arg.value.ty().clone())?;
            return sums::fourier(&in_f64, args, precision.of(args[0].dtype));
        }
        Composite::Defined(_)
        | Composite::Gelu
        | Composite::GeluTanh
        | Composite::Dense(..)
        | Composite::Quantised(_)
        | Composite::Delta
        | Composite::Attention(_)
        | Composite::AttentionTangent(_)
        | Composite::AttentionGradients(_) => {
            return Ok(enclose(&define(Enclosure::ty)?, args, precision)?.remove(0));
        }
    };
    let ideal = enclose(&define(Enclosure::ty)?, args, Precision::Ideal)?.remove(0);
    let length = ideal.ty().shape.last().copied().unwrap_or(1);
    let root_mean_square =
        |row: &[f64]| (row.iter().map(|y| y * y).sum::<f64>() / length as f64).sqrt();
    let rows: Vec<f64> = ideal.value.view().chunks(length).map(root_mean_square).collect();
    let rounding = precision.of(ideal.dtype);
    Ok(ideal
        .map(|at, range: Range| rounding.widen(range, scale(range.magnitude(), rows[at / length]))))
}
