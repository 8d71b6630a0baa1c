//! A matrix product in f32 registers: the classic tiled SGEMM.
//!
//! ```text
//! prefetch step 0 of A and B into registers
//! for each step along K:
//!     store the prefetched values in workgroup memory; barrier
//!     prefetch the next step into registers
//!     for each k of the step: sums += column k of A (outer product) row k of B
//!     barrier
//! run the epilogue on the sums
//! ```
//!
//! A workgroup computes one tile of C, and holds one step of A and of B in a panel each. A
//! thread holds 4x4 or 8x8 sums. Its quads of rows, and of columns, are spread over the tile, so
//! that neighbouring threads read neighbouring workgroup memory.
//!
//! Register blocking is from Volkov and Demmel, "Benchmarking GPUs to Tune Dense Linear Algebra"
//! (2008).

use super::grid::{Division, QuadOffset, TileGrid, WorkgroupTile, k_slice_options};
use super::panels::Panels;
use super::product::Product;
use super::runs::sum_in_runs;
use super::shapes::{RegisterTiling, SHAPES, Slicing, TileShape, likely_fastest};
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::families::panel::multiply;
use crate::shader::Index;
use crate::work::Work;

/// The most terms in a run. Where terms are equal, each addition loses up to 2e-8 of the sum.
const LONGEST_RUN: usize = 256;
/// The most terms in a slice of K: 64 runs, whose totals then lose no more than 1.3e-6 of the sum.
const DEEPEST_SLICE: usize = 64 * LONGEST_RUN;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    let nominal = product.nominal();
    nominal.require_tiles()?;
    let slicings = |tiles: usize| {
        let counts = k_slice_options(work, &nominal, tiles, DEEPEST_SLICE);
        counts.map(|count| Slicing { count, depth: nominal.depth.div_ceil(count) }).collect()
    };
    let RegisterTiling { shape, slicing } =
        work.choose(likely_fastest(work, &nominal, &SHAPES, slicings))?;
    let division = Division {
        tile: shape.workgroup,
        step_depth: shape.step_depth,
        steps_multiple: 1,
        k_slices: slicing.count,
    };
    let grid = TileGrid::new(work, &product, division)?;
    let launch = grid.launch("matmul_tiles", shape.threads().area());
    work.kernel(launch, |values, group, thread| {
        generate(values, &product, shape, &grid, &grid.tile_of(group), thread)
    })?;
    grid.reduce_slices(work)
}

fn generate<'s>(
    values: &Evaluator<'s>,
    product: &Product,
    shape: TileShape,
    grid: &TileGrid<'_>,
    tile: &WorkgroupTile<'s>,
    thread: Index<'s>,
) {
    let shader = values.shader;
    let epilogue = grid.epilogue(values, QuadOffset::ALONE);
    let sums = shader.zero_quads("sum", shape.thread.area() / 4);
    let panels = Panels::new(values, product, shape, tile, thread);
    let Panels { rows, columns, .. } = &panels;
    let run_steps = LONGEST_RUN / shape.step_depth;
    sum_in_runs(&sums, shader.zero_quad(), grid.steps, run_steps, None, |step| {
        panels.store_step();
        shader.barrier();
        panels.prefetch_after(step, grid.steps.count);
        shader.comment("Add the outer product of a column of A and a row of B, for each k.");
        multiply(&sums, rows, columns);
        shader.barrier();
    });

    shader.comment("Run the epilogue on each quad of sums.");
    let mut sums = sums.iter();
    for row in rows.lines() {
        for (&quad, sum) in columns.quads.iter().zip(&mut sums) {
            tile.finish(epilogue, row, quad, &[sum.get()]);
        }
    }
}
