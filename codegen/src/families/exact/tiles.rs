//! A matrix product in Exact's order, in the [register tiles](crate::families::matmul::tiles) of an
//! SGEMM.
//!
//! ```text
//! for each block of 256 terms:
//!     sums = 0
//!     for each step of the block:
//!         store the step's operands in workgroup memory, and note the least exponent of each
//!         if no subnormal can arise: sums += their products, with the device's own `fma`
//!         otherwise:                 the same with `exact_fma`, in a loop
//!     the sums join their trees
//! run the epilogue on the roots
//! ```
//!
//! A tiled product adds each result's terms in order anyway, so a fused `fma` gives Exact's chain,
//! unless it flushes a subnormal. Testing each result would double the work. So the workgroup tests
//! its operands, and only a step that has tiny ones takes the slow way. See [`LEAST_SAFE_EXPONENTS`].
//!
//! Split-K cuts at subtrees, and `lines` combines the slices.

use super::lines::Lines;
use super::subtrees::Subtrees;
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, multiply_add};
use crate::families::matmul::grid::{QuadOffset, TileGrid, WorkgroupTile};
use crate::families::matmul::panels::Panels;
use crate::families::matmul::product::Product;
use crate::families::matmul::shapes::{Slicing, TileShape, likely_fastest};
use crate::families::panel::multiply;
use crate::kernel::require;
use crate::shader::{Index, Kind, Length, Memory, Shader, U32, Val, Var, quad_of, splat};
use crate::work::{Launch, Work};
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Binary, DType, Op, Reduction};

/// If the biased exponents of two normal factors add up to this, their product is at least 2^-80.
/// Its 47 bits then end at or above 2^-126, the least normal number. So do those of any addend that is
/// large enough to cancel it, and the sum is zero or normal.
const LEAST_SAFE_EXPONENTS: u32 = 2 * 127 - 80;
/// The greatest biased exponent, which zeros count as having.
const GREATEST_EXPONENT: u32 = 0xff;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    let nominal = product.nominal();
    nominal.require_tiles()?;
    require!(
        matches!(&work.graph[product.anchor].op, Op::Dot(dot) if dot.bands.is_empty()),
        "it takes no dot whose terms include padding"
    );
    let tiling = work.choose(likely_fastest(work, &nominal, |_| slicings(work, &nominal)))?;
    let shape = tiling.shape;
    let all_steps = product.lengths.depth.div_ceil(shape.step_depth);
    let slice_steps = match tiling.slicing {
        Slicing { count: 1, .. } => all_steps,
        Slicing { depth, .. } => (depth / shape.step_depth).into(),
    };
    let grid = TileGrid::in_slices(work, &product, shape.workgroup, shape.step_depth, slice_steps)?;
    let launch = Launch {
        name: "exact_tiles",
        summary: grid.to_string(),
        groups: grid.workgroups(),
        threads: shape.threads().area(),
    };
    work.kernel(launch, |values, group, thread| {
        let kernel = TileKernel { work, product: &product, shape, grid: &grid, all_steps };
        kernel.generate(values, &grid.tile_of(group), thread);
    })?;

    let Some((slot, slices)) = grid.partials() else { return Ok(()) };
    let elements = Lines {
        name: "combine",
        reduction: Reduction::Sum,
        dtype: DType::F32,
        sums: 1,
        lines: work.item_count("lines", product.elements()),
        is_interleaved: true,
        prologue: None,
        sink: &|values, places, sums| values.finish(product.anchor, places, sums),
    };
    elements.combine(work, slot, slices)
}

/// The whole depth, and each cut into subtrees whose sums fit in scratch memory.
fn slicings(work: &Work<'_>, product: &Product) -> Vec<Slicing> {
    let most = work.scratch_limit() / (DType::F32.size() * product.elements());
    let depths = (0..).map(|height| BLOCK << height).take_while(|&depth| depth < product.depth);
    let cuts = depths.map(|depth| Slicing { count: product.depth.div_ceil(depth), depth });
    let whole = Slicing { count: 1, depth: product.depth };
    [whole].into_iter().chain(cuts.filter(|cut| cut.count <= most)).collect()
}

struct TileKernel<'a> {
    work: &'a Work<'a>,
    product: &'a Product,
    shape: TileShape,
    grid: &'a TileGrid<'a>,
    /// The steps of all slices together.
    all_steps: Length,
}

impl TileKernel<'_> {
    fn generate<'s>(&self, values: &Evaluator<'s>, tile: &WorkgroupTile<'s>, thread: Index<'s>) {
        let shader = values.shader;
        let shape = self.shape;
        let block_steps = BLOCK / shape.step_depth;
        let slice_steps = self.grid.steps.count;
        let sum_quads = shape.thread.area() / 4;
        let blocks_of_a_slice = slice_steps.div_ceil(block_steps);
        let subtrees = Subtrees::new(shader, Kind::U32.wide(4), sum_quads, blocks_of_a_slice);
        let quick = self.work.job.target.fuses_fma.then(|| QuickSums::new(thread, sum_quads));
        let panels = Panels::new(values, self.product, shape, tile, thread);

        let steps = piece(shader.length(self.all_steps), tile.k_slice, slice_steps);
        let blocks = (steps + (block_steps - 1)) / block_steps;
        shader.repeat_until("block", blocks, |block| {
            shader.comment("Each block's chains start from zero.");
            match &quick {
                Some(quick) => quick.clear(),
                None => shader.repeat("quad", sum_quads, |quad| {
                    subtrees.set(quad, splat(shader.word(0)));
                }),
            }
            shader.repeat_until("step", piece(steps, block, block_steps.into()), |step| {
                let step = block * block_steps + step;
                panels.store_step();
                if let Some(quick) = &quick {
                    quick.note_exponents(&panels, step);
                }
                shader.barrier();
                panels.prefetch_after(step, slice_steps);
                match &quick {
                    Some(quick) => quick.take_step(&panels, &subtrees),
                    None => drop(multiply_exactly(&panels, &subtrees)),
                }
                shader.barrier();
            });
            shader.comment("Join the block's sums to their trees.");
            if let Some(quick) = &quick {
                quick.spill(&subtrees);
            }
            subtrees.join(block, blocks, |a, b| {
                quad_of(|lane| binary(Binary::Add, DType::F32, a.lane(lane), b.lane(lane)))
            });
        });
        self.finish(values, tile, &panels, &subtrees);
    }

    /// Runs the epilogue in a loop, since exact operations are too long to write out for each sum.
    fn finish<'s>(
        &self,
        values: &Evaluator<'s>,
        tile: &WorkgroupTile<'s>,
        panels: &Panels<'_, 's>,
        subtrees: &Subtrees<'s>,
    ) {
        let shader = values.shader;
        let row_quads = panels.columns.quads.len();
        let apart = self.shape.threads().columns;
        let offsets = (0..row_quads).map(|number| QuadOffset { rows: 0, quads: number * apart });
        let epilogue = self.grid.epilogue(values, &Vec::from_iter(offsets));
        shader.comment("Run the epilogue on each row of sums.");
        shader.repeat("row", self.shape.thread.rows, |row| {
            let sums = (0..row_quads).map(|number| {
                let sums = subtrees.get(row * row_quads + number);
                quad_of(|lane| sums.lane(lane).library("exact_canonical", &[]))
            });
            let in_tile = panels.rows.quad(row / 4) * 4 + row % 4;
            tile.finish(epilogue, in_tile, panels.columns.quads[0], &Vec::from_iter(sums));
        });
    }
}

/// How many of `count` things are in piece `number`, where all pieces but the last have `size`.
fn piece<'s>(count: Index<'s>, number: Index<'s>, size: Length) -> Index<'s> {
    let shader = count.shader();
    if number.constant() == Some(0) && count.bound() <= size.bound() + 1 {
        return count;
    }
    if count.is_multiple_of(size.get()) {
        return shader.length(size);
    }
    let left = count.val() - (number * size).val();
    left.builtin("min", &[shader.length(size).val()]).assume_below(size.get() + 1)
}

/// Adds one step's products to the sums at hand in `subtrees`, whatever their size. Gives whether any
/// sum may now be subnormal.
fn multiply_exactly<'s>(panels: &Panels<'_, 's>, subtrees: &Subtrees<'s>) -> Val<'s> {
    let Panels { rows, columns, .. } = panels;
    let shader = rows.quads[0].shader();
    let row_quads = columns.quads.len();
    let has_subnormal = shader.var("has_subnormal", shader.truth(false));
    shader.repeat("quad", 4 * rows.quads.len() * row_quads, |number| {
        let row = number / row_quads;
        let sums = shader.var("sums", subtrees.get(number));
        shader.repeat("k", rows.panel.depth(), |k| {
            let four_rows = rows.panel.get(k, rows.quad(row / 4));
            let b = columns.panel.get(k, columns.quad(number % row_quads));
            let or_lane =
                |a, lane| (row % 4).within(lane, 1).inside.select(four_rows.lane(lane), a);
            let a = (1..4).fold(four_rows.lane(0), or_lane);
            sums.update(|old| {
                quad_of(|lane| multiply_add(DType::F32, a, b.lane(lane), old.lane(lane)))
            });
        });
        subtrees.set(number, sums.get());
        has_subnormal.update(|any| any | least_exponent([sums.get()]).is(0));
    });
    has_subnormal.get()
}

/// The least biased exponent among the nonzero floats in some quads of words, or one less.
fn least_exponent<'s>(quads: impl IntoIterator<Item = Val<'s>>) -> Val<'s> {
    // Doubling drops the sign, and subtracting one takes a zero round to the greatest word.
    let sizes =
        quads.into_iter().flat_map(Val::lanes).map(|word| word * word.like(2) - word.like(1));
    let least = sizes.reduce(|a, b| a.builtin("min", &[b])).expect("there is a quad");
    (least >> least.like(24)).hint("exponent")
}

/// A thread's sums in float registers, and what tells whether they may take a step there.
struct QuickSums<'s> {
    shader: &'s Shader,
    registers: Vec<Var<'s>>,
    /// Whether the sums are in the subtrees' memory instead, as one of them may be subnormal.
    are_spilled: Var<'s>,
    /// For A and for B: the step's number, above how far its least exponent is below the greatest.
    /// Each step's words exceed the last's, so that an atomic maximum needs no reset between them.
    smallness: Memory<'s>,
}

impl<'s> QuickSums<'s> {
    fn new(thread: Index<'s>, quads: usize) -> QuickSums<'s> {
        let shader = thread.shader();
        let smallness = shader.shared("smallness", U32, 2);
        let operand = thread.clamped(2);
        shader.when(operand.inside, || smallness.store(operand.at, shader.word(0)));
        shader.barrier();
        let registers = shader.zero_quads("sum", quads);
        let are_spilled = shader.var("are_spilled", shader.truth(false));
        QuickSums { shader, registers, are_spilled, smallness }
    }

    fn clear(&self) {
        // Given a zero that it can see, a driver may drop the first addition, which turns -0 into 0.
        let zero = splat(self.shader.float(0.0).opaque());
        self.registers.iter().for_each(|sum| sum.set(zero));
        self.are_spilled.set(self.shader.truth(false));
    }

    /// Tells the workgroup of the operands that this thread has stored for `step`.
    fn note_exponents(&self, panels: &Panels<'_, 's>, step: Index<'s>) {
        let shader = self.shader;
        let top = (step * (GREATEST_EXPONENT as usize + 1) + GREATEST_EXPONENT as usize).val();
        for (operand, quads) in panels.prefetched.iter().enumerate() {
            let exponent = least_exponent(quads.iter().map(Var::get));
            self.smallness.raise(shader.index(operand), top - exponent);
        }
    }

    fn take_step(&self, panels: &Panels<'_, 's>, subtrees: &Subtrees<'s>) {
        let shader = self.shader;
        shader.comment("The device's `fma` serves unless a subnormal may arise.");
        let [a, b] = [0, 1].map(|operand| {
            let smallness = self.smallness.read("smallness", shader.index(operand));
            (!smallness & shader.word(GREATEST_EXPONENT)).hint("exponent")
        });
        let are_large = (a + b).compare(">=", shader.word(LEAST_SAFE_EXPONENTS));
        let is_safe = are_large & !a.is(0) & !b.is(0) & !self.are_spilled.get();
        let is_safe = shader.define("is_safe", is_safe);
        shader.when(is_safe.likely(), || multiply(&self.registers, &panels.rows, &panels.columns));
        shader.rarely(!is_safe, || {
            self.spill(subtrees);
            self.are_spilled.set(multiply_exactly(panels, subtrees));
            for (number, sum) in self.registers.iter().enumerate() {
                sum.set(subtrees.get(shader.index(number)).bitcast(Kind::F32));
            }
        });
    }

    /// Makes the sums the values at hand in `subtrees`, unless they are already.
    fn spill(&self, subtrees: &Subtrees<'s>) {
        self.shader.when((!self.are_spilled.get()).likely(), || {
            for (number, sum) in self.registers.iter().enumerate() {
                subtrees.set(self.shader.index(number), sum.get().bitcast(Kind::U32));
            }
        });
    }
}
