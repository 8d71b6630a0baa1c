//! How long the host takes over a region.

use super::traffic;
use gradloom_ir::{Binary, Composite, Elementwise, Graph, Op, Unary, total_bytes};

/// What a kernel has to get through. It also serves as the rate of each, a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[doc(hidden)]
pub struct Load {
    /// Flops in dots and attention.
    pub products: f64,
    /// Elements of other ops, if they take about one instruction.
    pub operations: f64,
    /// Elements of exponentials and the like.
    pub functions: f64,
    /// Bytes read and written.
    pub bytes: f64,
}

/// These three are of one core.
const CPU: Load = Load { products: 80e9, operations: 4e9, functions: 2e9, bytes: 15e9 };
const EXACT_CPU: Load = Load { functions: 0.025e9, ..CPU };
const REFERENCE: Load = Load { products: 4e9, operations: 0.2e9, functions: 0.025e9, bytes: 2e9 };

/// The operations that take as long as a sort's comparison, as sending a scatter's index to its
/// place, and as an addition that waits for the last.
const COMPARISON: f64 = 4.0;
const INDEX: f64 = 24.0;
const RUNNING_SUM: f64 = 6.0;

/// The flops of a product that take as long as one of a panel or a Fourier transform.
const LOOP_NEST: f64 = 4.0;

/// The operations that take as long as starting an op, which counts where a loop repeats it on a
/// few elements.
const TAPE_STEP: f64 = 80.0;

/// Starting a kernel on the host.
const CALL: f64 = 1e-6;
/// Sharing a kernel out among threads.
const FORK: f64 = 45e-6;
/// What each thread after the first adds to the rate of one.
const SCALING: f64 = 0.8;

impl Load {
    pub(crate) fn of(region: &Graph) -> Load {
        let mut load = Load {
            bytes: traffic(region) as f64 + 2.0 * temporary_bytes(region) as f64,
            ..Load::default()
        };
        for node in &region.nodes {
            let flops = region.flops(node);
            let elements = node.ty.elements() as f64;
            match &region.owner(node).op {
                Op::Dot(_) => load.products += flops,
                Op::Composite(
                    Composite::Dense(..) | Composite::Quantised(_) | Composite::Delta,
                ) => load.products += flops,
                Op::Composite(Composite::Defined(op)) => {
                    load = [load, Load::of(&op.definition)].into_iter().sum()
                }
                // Their loops are vectorised, but reuse less than a product's.
                Op::Linalg(_) | Op::Composite(Composite::Fourier(_)) => {
                    load.products += LOOP_NEST * flops
                }
                Op::Composite(op) if op.attention().is_some() => load.products += flops,
                Op::Composite(Composite::LayerNorm(_) | Composite::RmsNorm(_)) => {
                    load.operations += 2.0 * flops
                }
                Op::Composite(_) => {
                    load.operations += flops;
                    load.functions += flops / 2.0;
                }
                &Op::ArgSort { axis, .. } => {
                    // A selection compares most elements once, and sorts only those that it keeps.
                    let result = &region[region.outputs[0].value].ty;
                    let depth = f64::from(result.shape[axis].next_power_of_two().ilog2());
                    load.operations += COMPARISON * (elements + result.elements() as f64 * depth);
                }
                Op::Scatter(..) => {
                    load.operations += flops + INDEX * region[node.args[1]].ty.elements() as f64
                }
                Op::Control(control) => {
                    let body = &control.bodies()[0];
                    let calls =
                        Load { operations: TAPE_STEP * body.nodes.len() as f64, ..Load::default() };
                    let steps = region.as_strip().map_or(1, |(scan, _)| scan.length);
                    load = [load].into_iter().chain([Load::of(body), calls].repeat(steps)).sum();
                }
                Op::CumSum(_) => load.operations += RUNNING_SUM * flops,
                &Op::Map(op) if is_function(op) => load.functions += flops,
                _ => load.operations += flops,
            }
        }
        load
    }

    /// Its time in SIMD code, on one thread or shared out among `threads`.
    pub(in crate::plan) fn on_cpu(&self, is_exact: bool, threads: Option<usize>) -> f64 {
        let alone = self.at(if is_exact { EXACT_CPU } else { CPU });
        match threads {
            None => CALL + alone,
            Some(threads) => FORK + alone / (1.0 + SCALING * (threads - 1) as f64),
        }
    }

    /// Its time in the reference interpreter.
    pub(in crate::plan) fn on_reference(&self) -> f64 {
        CALL + self.at(REFERENCE)
    }

    fn at(&self, rate: Load) -> f64 {
        self.products / rate.products
            + self.operations / rate.operations
            + self.functions / rate.functions
            + self.bytes / rate.bytes
    }
}

impl std::iter::Sum for Load {
    fn sum<I: Iterator<Item = Load>>(loads: I) -> Load {
        loads.fold(Load::default(), |sum, load| Load {
            products: sum.products + load.products,
            operations: sum.operations + load.operations,
            functions: sum.functions + load.functions,
            bytes: sum.bytes + load.bytes,
        })
    }
}

/// The bytes of the elementwise results that the host writes down within a region, because a view
/// or a product reads them in another order.
fn temporary_bytes(region: &Graph) -> usize {
    let mut is_reordered = vec![false; region.nodes.len()];
    for (id, node) in region.iter().rev() {
        let (reorders, operands) = match node.op {
            Op::Reshape(_) => (is_reordered[id.index()], 1),
            Op::Dot(_) | Op::Composite(Composite::Dense(..)) => (true, 2),
            ref op => (op.is_view(), 1),
        };
        node.args.iter().take(operands).for_each(|arg| is_reordered[arg.index()] |= reorders);
    }
    let computed = region.iter().filter(|(_, node)| !node.args.is_empty() && !node.op.is_view());
    let written = computed.filter(|(id, _)| is_reordered[id.index()]);
    total_bytes(written.map(|(_, node)| node.ty.bytes()))
}

fn is_function(op: Elementwise) -> bool {
    use Unary::{Abs, Ceil, Floor, Neg, Not, Relu, Round, Sign, Sqrt};
    match op {
        Elementwise::Unary(op) => {
            !matches!(op, Neg | Abs | Sign | Relu | Not | Floor | Ceil | Round | Sqrt)
        }
        Elementwise::Binary(op) => matches!(op, Binary::Pow | Binary::Rem),
        op => op == Elementwise::Threefry,
    }
}
