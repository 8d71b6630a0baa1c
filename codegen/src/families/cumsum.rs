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
//!
//! It is Exact's order too, given blocks of Exact's size whose totals are added from left to right.

use super::exact::neutral;
use super::reduce::{Lines, Sink, Source};
use crate::evaluate::{Evaluator, binary, register_dtype};
use crate::shader::{Index, Place, Val};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::interpreter::order;
use gradloom_ir::{Binary, DType, Op, Reduction};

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
    let dtype = register_dtype(node.ty.dtype);
    let scan = Scan { dtype, outer, length, inner, is_exact: work.is_exact };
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
    is_exact: bool,
}

impl Scan {
    /// The terms in a block.
    fn block(self) -> usize {
        if self.is_exact {
            order::BLOCK
        } else if self.inner == 1 && self.outer * self.length >= MANY_ELEMENTS {
            RUN
        } else {
            BLOCK
        }
    }

    /// The blocks of one line.
    fn blocks(self) -> usize {
        self.length.div_ceil(self.block())
    }

    fn all_blocks(self) -> usize {
        self.outer * self.blocks() * self.inner
    }

    /// What a sum starts from.
    fn zero<'s>(self, values: &Evaluator<'s>) -> Val<'s> {
        match self.is_exact {
            true => neutral(values.shader, Reduction::Sum, self.dtype),
            false => values.zero(self.dtype),
        }
    }

    fn lower(self, work: &Work<'_>, source: Source<'_>, sink: Sink<'_>) -> Result<(), Refusal> {
        let Scan { dtype, outer, length, inner, .. } = self;
        let blocks = self.blocks();
        let starts = (blocks > 1).then(|| self.scan_block_totals(work, source)).transpose()?;

        let lines = outer * inner;
        let size = self.block();
        let summary = format!("{lines} lines of {length}, a thread for each block of {size}");
        work.kernel_for_each("cumsum", summary, self.all_blocks(), |values, item| {
            let shader = values.shader;
            let [before, block, after] = self.position(item);
            let previous = block.within(1, blocks - 1);
            let start = starts.map(|slot| {
                shader.comment("The sum of the earlier blocks.");
                let total =
                    values.load(slot, dtype, (before * blocks + previous.at) * inner + after);
                shader.keep(previous.inside.select(total, self.zero(values)).hint("start"))
            });
            self.run_through(values, item, source, |places, sums| {
                // Adding the start last keeps the block's own rounding errors small.
                let total =
                    |&sum| start.map_or(sum, |start| binary(Binary::Add, dtype, start, sum));
                sink(values, places, &Vec::from_iter(sums.iter().map(total)));
            });
        })
    }

    /// Where one of all the blocks lies: before, along and after the axis.
    fn position(self, item: Index<'_>) -> [Index<'_>; 3] {
        let (blocks, inner) = (self.blocks(), self.inner);
        [item / inner / blocks, (item / inner % blocks).hint("block"), item % inner]
    }

    /// Adds up a block from left to right, and gives its total. `visit` gets the running sums.
    fn run_through<'s>(
        self,
        values: &Evaluator<'s>,
        item: Index<'s>,
        source: Source<'_>,
        visit: impl FnOnce(&[Place<'s>], &[Val<'s>]),
    ) -> Val<'s> {
        let Scan { dtype, length, inner, .. } = self;
        let shader = values.shader;
        let [before, block, after] = self.position(item);
        shader.comment("Run through this thread's block.");
        let sum = shader.var("sum", self.zero(values));
        let run = RUN.min(length);
        shader.repeat("run", self.block().min(length).div_ceil(run), |number| {
            let first = block * self.block() + number * run;
            let places = Vec::from_iter((0..run).map(|term| (first + term).clamped(length)));
            let term = |place: &Place<'s>| source(values, before * inner + after, place.at);
            let terms = Vec::from_iter(places.iter().map(term));
            if self.is_exact {
                shader.keep_loads(terms.iter().copied());
            }
            let mut running = sum.get();
            let mut sums = Vec::new();
            for term in terms {
                running = shader.define("running", binary(Binary::Add, dtype, running, term));
                sums.push(running);
            }
            sum.set(running);
            let in_result = |&place: &Place<'s>| Place {
                at: (before * length + place.at) * inner + after,
                ..place
            };
            visit(&Vec::from_iter(places.iter().map(in_result)), &sums);
        });
        sum.get()
    }

    /// Adds the kernels that leave the running sums of the blocks' totals in a scratch buffer.
    fn scan_block_totals(self, work: &Work<'_>, source: Source<'_>) -> Result<Slot, Refusal> {
        let Scan { dtype, inner, .. } = self;
        let blocks = self.blocks();
        let totals = work.scratch(dtype, self.all_blocks())?;
        let running = work.scratch(dtype, self.all_blocks())?;
        self.sum_blocks(work, source, &|values, places, sums| {
            values.store(totals, dtype, places, sums)
        })?;
        Scan { length: blocks, ..self }.lower(
            work,
            &|values, line, block| {
                values.load(totals, dtype, (line / inner * blocks + block) * inner + line % inner)
            },
            &|values, places, sums| values.store(running, dtype, places, sums),
        )?;
        Ok(running)
    }

    /// Adds the kernels that give `sink` each block's total. Nothing depends on that of a line's last.
    fn sum_blocks(
        self,
        work: &Work<'_>,
        source: Source<'_>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        let Scan { dtype, length, inner, .. } = self;
        if self.is_exact {
            let summary = format!("a thread for each block of {}", self.block());
            return work.kernel_for_each(
                "block_sums",
                summary,
                self.all_blocks(),
                |values, item| {
                    let total = self.run_through(values, item, source, |_, _| {});
                    sink(values, &[Place::at(item)], &[total]);
                },
            );
        }
        let block_sums = Lines {
            name: "block_sums",
            reduction: Reduction::Sum,
            dtype,
            lines: work.item_count("blocks", self.all_blocks()),
            length: self.block().into(),
            is_interleaved: inner > 1,
        };
        let in_block: Source<'_> = &|values, item, term| {
            let [before, block, after] = self.position(item);
            let term = (block * self.block() + term).clamped(length);
            term.inside.select(source(values, before * inner + after, term.at), self.zero(values))
        };
        block_sums.reduce(work, in_block, sink)
    }
}
