//! Running sums (inclusive scans), in blocks.
//!
//! ```text
//! totals = the sum of each block                     (a reduction)
//! starts = the running sums of the totals            (this algorithm again)
//! for each term of this thread's block:
//!     sum += term; store the start before the block + sum
//! ```
//!
//! A thread has one block of one line, and threads share nothing. This is the reduce-then-scan of
//! Merrill and Grimshaw, "Parallel Scan for Stream Architectures" (2009). A single pass with
//! look-back would need workgroups to wait for each other, which WebGPU does not allow.

use super::reduce::{Lines, Sink, Source};
use crate::evaluate::{binary, constant, register_dtype};
use crate::shader::Place;
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::{Binary, DType, Op, Reduction, Scalar};

/// The terms that one thread adds up. Three levels of them cover a vocabulary.
const BLOCK: usize = 64;
/// The terms that it loads before it stores any: four quads.
const RUN: usize = 16;
/// From so many elements, a scan along the last axis has blocks of one run. Neighbouring threads'
/// loads then lie close together, which is worth the dispatches of more levels.
const MANY_ELEMENTS: usize = 1 << 21;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let (anchor, node) = work.anchor()?;
    let Op::CumSum(axis) = node.op else {
        return Err(Refusal::Unsupported("the region has no running sum".into()));
    };
    let [outer, length, inner] = node.ty.around(axis);
    let scan = Scan { dtype: register_dtype(node.ty.dtype), outer, length, inner };
    scan.lower(
        work,
        &|values, line, term| {
            values.widened(node.args[0], (line / inner * length + term) * inner + line % inner)
        },
        &|values, places, sums| values.finish(anchor, places, sums),
    )
}

/// Running sums along the middle axis of `[outer, length, inner]`. The lines are the other two.
#[derive(Clone, Copy)]
struct Scan {
    dtype: DType,
    outer: usize,
    length: usize,
    inner: usize,
}

impl Scan {
    /// The terms in a block.
    fn block(self) -> usize {
        if self.inner == 1 && self.outer * self.length >= MANY_ELEMENTS { RUN } else { BLOCK }
    }

    /// The blocks of one line.
    fn blocks(self) -> usize {
        self.length.div_ceil(self.block())
    }

    fn all_blocks(self) -> usize {
        self.outer * self.blocks() * self.inner
    }

    fn lower(self, work: &Work<'_>, source: Source<'_>, sink: Sink<'_>) -> Result<(), Refusal> {
        let Scan { dtype, outer, length, inner } = self;
        let blocks = self.blocks();
        let starts = (blocks > 1).then(|| self.scan_block_totals(work, source)).transpose()?;

        let lines = outer * inner;
        let size = self.block();
        let summary = format!("{lines} lines of {length}, a thread for each block of {size}");
        work.kernel_for_each("cumsum", summary, self.all_blocks(), |values, item| {
            let shader = values.shader;
            let zero = constant(shader, Scalar::integer(dtype, 0));
            let before = item / inner / blocks;
            let block = (item / inner % blocks).hint("block");
            let after = item % inner;
            let previous = block.within(1, blocks - 1);
            let start = starts.map(|slot| {
                shader.comment("The sum of the earlier blocks.");
                let total =
                    values.load(slot, dtype, (before * blocks + previous.at) * inner + after);
                shader.keep(previous.inside.select(total, zero).hint("start"))
            });
            shader.comment("Run through this thread's block.");
            let sum = shader.var("sum", zero);
            let run = RUN.min(length);
            shader.repeat("run", size.min(length).div_ceil(run), |number| {
                let first = block * size + number * run;
                let terms = Vec::from_iter((0..run).map(|term| (first + term).clamped(length)));
                let mut running = sum.get();
                let mut totals = Vec::new();
                for term in &terms {
                    let value = source(values, before * inner + after, term.at);
                    running = shader.define("running", binary(Binary::Add, dtype, running, value));
                    // Adding the start last keeps the block's own rounding errors small.
                    totals.push(
                        start.map_or(running, |start| binary(Binary::Add, dtype, start, running)),
                    );
                }
                sum.set(running);
                let places = terms
                    .iter()
                    .map(|&term| Place { at: (before * length + term.at) * inner + after, ..term });
                sink(values, &Vec::from_iter(places), &totals);
            });
        })
    }

    /// Adds the kernels that leave the running sums of the blocks' totals in a scratch buffer.
    fn scan_block_totals(self, work: &Work<'_>, source: Source<'_>) -> Result<Slot, Refusal> {
        let Scan { dtype, length, inner, .. } = self;
        let blocks = self.blocks();
        let totals = work.scratch(dtype, self.all_blocks())?;
        let running = work.scratch(dtype, self.all_blocks())?;
        let block_sums = Lines {
            name: "block_sums",
            reduction: Reduction::Sum,
            dtype,
            lines: work.item_count("blocks", self.all_blocks()),
            length: self.block().into(),
            is_interleaved: inner > 1,
        };
        block_sums.reduce(
            work,
            &|values, item, term| {
                let term = (item / inner % blocks * self.block() + term).clamped(length);
                let line = item / inner / blocks * inner + item % inner;
                let value = source(values, line, term.at);
                term.inside.select(value, constant(values.shader, Scalar::integer(dtype, 0)))
            },
            &|values, places, sums| values.store(totals, dtype, places, sums),
        )?;
        Scan { length: blocks, ..self }.lower(
            work,
            &|values, line, block| {
                values.load(totals, dtype, (line / inner * blocks + block) * inner + line % inner)
            },
            &|values, places, sums| values.store(running, dtype, places, sums),
        )?;
        Ok(running)
    }
}
