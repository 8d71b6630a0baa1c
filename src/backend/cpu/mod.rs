//! The CPU backend: regions as SIMD kernels on a rayon pool.
//!
//! `lower` turns a region into a few stages. Each is a loop nest that reads memory through strided
//! views and does its elementwise work on a `tape`, a tile at a time. Threads never share a sum in
//! a way that changes its order.

mod access;
mod accumulator;
mod attention;
mod casts;
mod cumsum;
mod delta;
mod element;
mod elementwise;
mod exact_functions;
mod fold;
mod fourier;
mod functions;
mod layout;
mod linalg;
mod lower;
mod memory;
mod padding;
mod prefetch;
mod product;
mod quantised;
mod reduce;
mod scatter;
mod scattered;
mod simd;
mod slabs;
mod sort;
mod stage;
mod standby;
mod strided;
mod strip;
mod sweep;
mod tape;
mod vector;

pub use delta::Recurrence;
pub use fourier::suits_fourier;
pub use memory::Scratch;
pub use simd::Simd;
pub use standby::with_threads_standing_by;

use gradloom_ir::{Composite, Graph, Node, Op};
use memory::{Buffer, View};
use product::Correlation;
use stage::Stages;
use strip::Strip;

/// The declared error of a routine that need not be exact, as a share of each op's natural scale.
pub const ERROR: f64 = 5e-6;

/// The flops and bytes together under which waking a thread costs more than it saves.
const SHARED_WORK: f64 = 3e5;
/// The same for a thread that is standing by, as it is once any routine of a run has woken it.
const SHARED_WORK_AWAKE: f64 = 3e4;
/// How many times as fast as other kernels a product gets through flops, and through bytes.
const PRODUCT_SPEEDS: [f64; 2] = [16.0, 4.0];

/// What the kernels of a routine may use.
#[derive(Clone, Copy)]
struct Setting {
    simd: Simd,
    is_exact: bool,
    /// The threads for which work is divided. It gives the same bits on any number.
    threads: usize,
}

/// A region, compiled.
pub struct Routine {
    stages: Stages,
    /// How the stages repeat, if they are the body of a loop.
    strip: Option<Strip>,
    /// The bytes of each input, and then of each output.
    sizes: Vec<usize>,
    /// The most threads that it uses.
    threads: usize,
    is_serial: bool,
    overwritten: Option<usize>,
}

impl Routine {
    /// Compiles `region` for a pool of so many `threads`, or says why not. With `is_exact` the
    /// routine gives the reference's bits. It may work `in_place` on these inputs and outputs.
    pub fn new(
        region: &Graph,
        in_place: &[(usize, usize)],
        is_exact: bool,
        simd: Simd,
        threads: usize,
    ) -> Result<Routine, String> {
        if let Some((scan, body)) = region.as_strip() {
            let sizes = sizes(region);
            let strip = Some(Strip { scan, state_sizes: sizes[..scan.carried].to_vec() });
            return Ok(Routine {
                strip,
                sizes,
                ..Routine::new(body, &[], is_exact, simd, threads)?
            });
        }
        let is_foreign = |node: &&Node| match node.op {
            Op::Composite(Composite::Delta) => !Recurrence::suits(&region[node.args[1]].ty),
            Op::Composite(Composite::Fourier(_)) => {
                is_exact || !suits_fourier(&region[node.args[0]].ty)
            }
            Op::Composite(Composite::Defined(_)) | Op::Parameter(..) | Op::Pullback(_) => true,
            _ => false,
        };
        if let Some(Node { op, .. }) = region.nodes.iter().find(is_foreign) {
            return Err(format!("it has no kernel for {}", op.name()));
        }
        let inputs = region.inputs().enumerate();
        let overwritten =
            in_place.first().map(|&(input, _)| input).filter(|&input| replaces_in(region, input));
        let buffer = |position| match overwritten == Some(position) {
            true => Buffer::Output(0),
            false => Buffer::Input(position),
        };
        let views = inputs.map(|(position, (.., ty))| View::dense(buffer(position), ty));
        let mut sizes = sizes(region);
        let work = match overwritten {
            Some(input) => {
                sizes[input] = 0;
                sizes[..sizes.len() - 1].iter().sum::<usize>() as f64
            }
            None => simple_work(region, sizes.iter().sum()),
        };
        let threads = if work < SHARED_WORK_AWAKE { 1 } else { threads };
        let stages = lower::lower(region, views.collect(), Setting { simd, is_exact, threads });
        Ok(Routine {
            stages,
            strip: None,
            sizes,
            threads,
            is_serial: work < SHARED_WORK,
            overwritten,
        })
    }

    /// The input that its one output must hold when it starts, if it works in place. That input is
    /// then given as no bytes.
    pub fn overwritten(&self) -> Option<usize> {
        self.overwritten
    }

    /// Whether it is so small that it needs no pool, and can run on the calling thread alone.
    pub fn is_serial(&self) -> bool {
        self.is_serial
    }

    /// The [`Scratch`] that it asks for, if the pool's threads `are_awake` or if they are not.
    pub fn scratch_bytes(&self, are_awake: bool) -> usize {
        let threads = if are_awake { self.threads } else { 1 };
        self.stages.scratch_bytes(threads) + self.strip.as_ref().map_or(0, Strip::scratch_bytes)
    }

    /// Grows `scratch` to what it asks for, and gives those bytes.
    pub fn reserve(&self, scratch: &mut Scratch, are_awake: bool) -> Result<usize, String> {
        let bytes = self.scratch_bytes(are_awake);
        scratch.reserve(bytes).map_err(|_| format!("the host cannot allocate {bytes} bytes"))?;
        Ok(bytes)
    }

    /// Overwrites `outputs`, with any threads that are [standing by](with_threads_standing_by). It
    /// allocates, and so can fail, only if `scratch` has to grow.
    ///
    /// Tensors are dense, and aligned for their dtypes.
    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        scratch: &mut Scratch,
    ) -> Result<(), String> {
        let sizes =
            inputs.iter().map(|input| input.len()).chain(outputs.iter().map(|output| output.len()));
        assert!(
            sizes.eq(self.sizes.iter().copied()),
            "a routine gets tensors of its region's types"
        );
        let are_awake = standby::is_leading();
        let threads = if are_awake { self.threads } else { 1 };
        let bytes = self.reserve(scratch, are_awake)?;
        match &self.strip {
            Some(strip) => strip.run(&self.stages, inputs, outputs, scratch.bytes(bytes), threads),
            None => self.stages.run(inputs, outputs, scratch.bytes(bytes), threads),
        }
        Ok(())
    }
}

/// Whether a region only replaces some elements of one of its inputs.
fn replaces_in(region: &Graph, input: usize) -> bool {
    let [output] = &region.outputs[..] else { return false };
    let node = &region[output.value];
    matches!(node.op, Op::Scatter(_, None))
        && node.args[0].index() == input
        && region[node.args[2]].ty.elements() > 0
}

/// The bytes of each input, and then of each output.
fn sizes(region: &Graph) -> Vec<usize> {
    let outputs = region.outputs.iter().map(|output| &region[output.value].ty);
    region.inputs().map(|(.., ty)| ty).chain(outputs).map(|ty| ty.bytes()).collect()
}

/// A region's flops and its `bytes` together, each counted at the speed of simple work.
fn simple_work(region: &Graph, bytes: usize) -> f64 {
    // A depthwise convolution has one row, and uses what it loads no more than a map does.
    let is_fast = |[batches, rows, columns, _]: [usize; 4]| {
        batches == 1 || rows.min(columns) > Correlation::MOST_ROWS
    };
    let mut products =
        region.nodes.iter().filter_map(|node| node.op.product(&region.operand_types(node)));
    let speeds = if products.any(is_fast) { PRODUCT_SPEEDS } else { [1.0; 2] };
    region.total_flops() / speeds[0] + bytes as f64 / speeds[1]
}
