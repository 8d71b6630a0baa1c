//! A matrix product in Exact's order, in the [register tiles](crate::families::matmul::tiles) of an
//! SGEMM.
//!
//! ```text
//! for each block of 256 terms:
//!     sums = 0
//!     for each step of the block:
//!         store the step's operands in workgroup memory
//!         sums += their products, in order
//!     the sums join their trees
//! run the epilogue on the roots
//! ```
//!
//! A tiled product adds each result's terms in order anyway. So a fused `fma` gives Exact's chain,
//! unless it flushes a subnormal, and [`TileSums`] sees to those.
//!
//! Split-K cuts at subtrees, and `lines` combines the slices.

use super::lines::Lines;
use super::subtrees::Subtrees;
use super::tile_sums::TileSums;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::families::matmul::grid::{QuadOffset, TileGrid, WorkgroupTile};
use crate::families::matmul::panels::Panels;
use crate::families::matmul::product::Product;
use crate::families::matmul::shapes::{EXACT_SHAPES, Slicing, TileShape, likely_fastest};
use crate::kernel::require;
use crate::shader::{Index, Kind, Length, quad_of};
use crate::work::Work;
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{DType, Op, Reduction};

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    let nominal = product.nominal();
    nominal.require_tiles()?;
    require!(
        matches!(&work.graph[product.anchor].op, Op::Dot(dot) if dot.bands.is_empty()),
        "it takes no dot whose terms include padding"
    );
    let tilings = likely_fastest(work, &nominal, &EXACT_SHAPES, |_| slicings(work, &nominal));
    let tiling = work.choose(tilings)?;
    let shape = tiling.shape;
    let all_steps = product.lengths.depth.div_ceil(shape.step_depth);
    let slice_steps = match tiling.slicing {
        Slicing { count: 1, .. } => all_steps,
        Slicing { depth, .. } => (depth / shape.step_depth).into(),
    };
    let grid = TileGrid::in_slices(work, &product, shape.workgroup, shape.step_depth, slice_steps)?;
    let launch = grid.launch("exact_tiles", shape.threads().area());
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
    let fitting = work.scratch_limit() / (DType::F32.size() * product.elements());
    let most = fitting.min(work.affordable_parts(product.elements()));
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
        let sums = TileSums::new(&subtrees, thread, self.work.job.target.fuses_fma);
        let panels = Panels::new(values, self.product, shape, tile, thread);

        let steps = piece(shader.length(self.all_steps), tile.k_slice, slice_steps);
        let blocks = (steps + (block_steps - 1)) / block_steps;
        shader.repeat_until("block", blocks, |block| {
            shader.comment("Each block's chains start from zero.");
            sums.clear();
            shader.repeat_until("step", piece(steps, block, block_steps.into()), |step| {
                let step = block * block_steps + step;
                panels.store_step();
                sums.note_operands(&panels, step);
                shader.barrier();
                panels.prefetch_after(step, slice_steps);
                sums.add_products(&panels);
                shader.barrier();
            });
            shader.comment("Join the block's sums to their trees.");
            sums.join(block, blocks);
        });
        sums.spill();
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
