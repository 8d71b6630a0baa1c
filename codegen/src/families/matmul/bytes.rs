//! A product of bytes with i32 sums, on packed dot instructions (DP4A).
//!
//! It is the kernel of [`tiles`](super::tiles), in which each term of a panel is a word of four
//! bytes along K. Sums of integers wrap, so any order gives the reference's bits.
//!
//! WGSL's instructions take two signed words or two unsigned ones. If only one operand is
//! unsigned, flipping the top bit of its bytes makes them signed and 128 less. A line of zeros
//! becomes -128 in the same way, and subtracting its sums gives back what was lost.

use super::grid::{Division, QuadOffset, TileGrid, WorkgroupTile};
use super::panels::Panels;
use super::product::{BYTES_A_WORD, Product};
use super::shapes::{SHAPES, Slicing, TileShape, likely_fastest};
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::families::panel::PanelQuads;
use crate::kernel::require;
use crate::shader::{I32, Index, Kind, U32, Val, quad_of};
use crate::work::Work;
use gradloom_ir::DType;

/// The top bit of each byte of a word.
const SIGN_BITS: u32 = 0x8080_8080;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    require!(product.is_of_bytes(), "it needs bytes that are cast to i32");
    let nominal = product.nominal();
    nominal.require_width()?;
    let whole = |_| vec![Slicing { count: 1, depth: nominal.depth.div_ceil(BYTES_A_WORD) }];
    let shape = work.choose(likely_fastest(work, &nominal, &SHAPES, whole))?.shape;
    let division = Division {
        tile: shape.workgroup,
        step_depth: shape.step_depth * BYTES_A_WORD,
        steps_multiple: 1,
        k_slices: 1,
    };
    let grid = TileGrid::new(work, &product, division)?;
    let launch = grid.launch("matmul_bytes", shape.threads().area());
    work.kernel(launch, |values, group, thread| {
        generate(values, &product, shape, &grid, &grid.tile_of(group), thread)
    })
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
    let [a, b] = product.operands.each_ref().map(|own| own.widened_from == Some(DType::U8));
    let (flips_rows, flips_columns) = (a && !b, b && !a);
    let dot = |row: Val<'s>, column: Val<'s>| match a && b {
        true => shader.intrinsic("dot4U8Packed", U32, &[row, column]).bitcast(Kind::I32),
        false => shader.intrinsic("dot4I8Packed", I32, &[row, column]),
    };
    let epilogue = grid.epilogue(values, QuadOffset::ALONE);
    let panels = Panels::new(values, product, shape, tile, thread);
    // The line of zeros comes after a thread's own.
    let height = shape.thread.rows + usize::from(flips_rows);
    let width = shape.thread.columns + usize::from(flips_columns);
    let zero = shader.literal(Kind::I32, 0);
    let sums = Vec::from_iter((0..height * width).map(|_| shader.var("sum", zero)));
    shader.repeat("step", grid.steps.count, |step| {
        panels.store_step();
        shader.barrier();
        panels.prefetch_after(step, grid.steps.count);
        shader.comment("Add the dot of each row's word and each column's, for each four of K.");
        shader.repeat("k", shape.step_depth, |k| {
            let columns = words(&panels.columns, k, flips_columns);
            for (row, sums) in
                words(&panels.rows, k, flips_rows).into_iter().zip(sums.chunks(width))
            {
                for (&column, sum) in columns.iter().zip(sums) {
                    sum.update(|sum| sum + dot(row, column));
                }
            }
        });
        shader.barrier();
    });

    shader.comment("Run the epilogue on each quad of sums.");
    let sum = |row: usize, column: usize| sums[row * width + column].get();
    let total = |row: usize, column: usize| match (flips_rows, flips_columns) {
        (true, _) => sum(row, column) - sum(height - 1, column),
        (_, true) => sum(row, column) - sum(row, width - 1),
        _ => sum(row, column),
    };
    for (down, row) in panels.rows.lines().enumerate() {
        for (across, &quad) in panels.columns.quads.iter().enumerate() {
            tile.finish(epilogue, row, quad, &[quad_of(|lane| total(down, across * 4 + lane))]);
        }
    }
}

/// The word of each of a thread's lines at `k`. If they are `flipped`, the line of zeros follows.
fn words<'s>(lines: &PanelQuads<'s>, k: Index<'s>, flipped: bool) -> Vec<Val<'s>> {
    let own = lines.quads.iter().flat_map(|&quad| lines.panel.get(k, quad).lanes());
    let signs = k.shader().word(SIGN_BITS);
    match flipped {
        true => own.map(|word| word.infix("^", signs)).chain([signs]).collect(),
        false => own.collect(),
    }
}
