//! A whole tile in plain f32, straight from memory. It is slow, and only for operands that hold an
//! infinity: no scale brings that into f16's range, and its low half is NaN.

use super::tiling::FragmentTiling;
use crate::evaluate::Evaluator;
use crate::families::matmul::grid::{QuadOffset, TileGrid, WorkgroupTile};
use crate::families::matmul::product::{Operand, Product};
use crate::shader::{Index, quad_of, splat};

/// Each thread takes one quad of the tile after another, and sums it in runs of one step.
pub fn in_f32<'s>(
    values: &Evaluator<'s>,
    product: &Product,
    tiling: FragmentTiling,
    grid: &TileGrid<'_>,
    tile: &WorkgroupTile<'s>,
    thread: Index<'s>,
) {
    let shader = values.shader;
    let [a, b] = &product.operands;
    let threads = tiling.threads();
    let row_quads = tiling.tile().columns / 4;
    let step_depth = tiling.step_depth();
    let epilogue = grid.epilogue(values, QuadOffset::ALONE);
    shader.comment("An operand holds an infinity, so compute the tile in plain f32.");
    shader.repeat("turn", tiling.tile().rows * row_quads / threads, |turn| {
        let number = turn * threads + thread;
        let row = number / row_quads;
        let quad = number % row_quads;
        let total = shader.var("total", shader.zero_quad());
        shader.repeat("run", grid.steps.count, |run| {
            let sum = shader.var("sum", shader.zero_quad());
            shader.repeat("k", step_depth, |k| {
                let value = |operand: &Operand, line| {
                    operand.value(values, tile.element(operand, line, run * step_depth + k))
                };
                let columns = quad_of(|lane| value(b, quad * 4 + lane));
                sum.update(|sum| splat(value(a, row)).fma(columns, sum));
            });
            total.update(|total| total + sum.get());
        });
        tile.finish(epilogue, row, quad, &[total.get()]);
    });
}
