//! How long kernels and transfers take, in seconds. `gradloom sweep` prints these estimates beside
//! measurements.

use super::Code;
use super::chain::Engine;
use gradloom_ir::{Binary, Composite, Elementwise, Graph, Op, Unary};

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

const GPU: Load = Load { products: 40e12, operations: 10e12, functions: 2e12, bytes: 2500e9 };
/// These three are of one core.
const CPU: Load = Load { products: 80e9, operations: 4e9, functions: 2e9, bytes: 15e9 };
const EXACT_CPU: Load = Load { functions: 0.025e9, ..CPU };
const REFERENCE: Load = Load { products: 4e9, operations: 0.2e9, functions: 0.025e9, bytes: 2e9 };

/// The operations that take as long as a sort's comparison, as sending a scatter's index to its
/// place, and as an addition that waits for the last.
const COMPARISON: f64 = 4.0;
const INDEX: f64 = 24.0;
const RUNNING_SUM: f64 = 6.0;

/// One dispatch that waits for the last.
const DISPATCH: f64 = 4e-6;
/// Submitting work and waiting for it.
pub(super) const ROUND_TRIP: f64 = 30e-6;
/// What each transfer takes to start, and its bytes a second.
const UPLOAD: (f64, f64) = (8e-6, 8e9);
const DOWNLOAD: (f64, f64) = (20e-6, 7e9);

/// Starting a kernel on the host.
const CALL: f64 = 1e-6;
/// Sharing a kernel out among threads.
const FORK: f64 = 45e-6;
/// What each thread after the first adds to the rate of one.
const SCALING: f64 = 0.8;

impl Load {
    pub(crate) fn of(region: &Graph) -> Load {
        let mut load = Load { bytes: traffic(region) as f64, ..Load::default() };
        for node in &region.nodes {
            let flops = region.flops(node);
            let elements = node.ty.elements() as f64;
            match &node.op {
                Op::Dot(_) => load.products += flops,
                Op::Composite(Composite::Dense(..) | Composite::Int4(_) | Composite::Delta(_)) => {
                    load.products += flops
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
                    let depth = (result.shape[axis].max(1) as f64).log2();
                    load.operations += COMPARISON * (elements + result.elements() as f64 * depth);
                }
                Op::Scatter(..) => {
                    load.operations += flops + INDEX * region[node.args[1]].ty.elements() as f64
                }
                Op::CumSum(_) => load.operations += RUNNING_SUM * flops,
                &Op::Map(op) if is_function(op) => load.functions += flops,
                _ => load.operations += flops,
            }
        }
        load
    }

    /// The time that `code` takes over it, which is `engine`'s.
    pub(super) fn seconds(&self, engine: Engine, code: &Code, threads: usize) -> f64 {
        let core = if engine == (Engine::Cpu { is_exact: true }) { EXACT_CPU } else { CPU };
        match code {
            Code::Shaders(lowered) => lowered.kernels.len() as f64 * DISPATCH + self.at(GPU),
            Code::Routine(routine) if routine.is_serial() => CALL + self.at(core),
            Code::Routine(_) => FORK + self.at(core) / (1.0 + SCALING * (threads - 1) as f64),
            Code::Interpreter => CALL + self.at(REFERENCE),
        }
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

pub(super) fn upload(bytes: usize) -> f64 {
    UPLOAD.0 + bytes as f64 / UPLOAD.1
}

pub(super) fn download(bytes: usize) -> f64 {
    DOWNLOAD.0 + bytes as f64 / DOWNLOAD.1
}

/// The bytes of a region's outputs, and of as much of each input as its slices and gathers can
/// reach.
pub(super) fn traffic(region: &Graph) -> usize {
    let mut reached = vec![0; region.nodes.len()];
    region
        .outputs
        .iter()
        .for_each(|output| reached[output.value.index()] = region[output.value].ty.elements());
    for (id, node) in region.iter().rev() {
        for (operand, arg) in node.args.iter().enumerate() {
            let is_pointwise = node.op.is_view()
                || matches!((&node.op, operand), (Op::Map(_), _) | (Op::Gather(_), 0));
            let all = region[*arg].ty.elements();
            let own = reached[id.index()];
            reached[arg.index()] =
                if is_pointwise { all.min(reached[arg.index()] + own) } else { all };
        }
    }
    let read = region.inputs().map(|(id, _, ty)| reached[id.index()] * ty.dtype.size());
    read.chain(region.outputs.iter().map(|output| region[output.value].ty.bytes())).sum()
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
