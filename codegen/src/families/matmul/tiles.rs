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
//! A workgroup computes one tile of C, and holds one step of A and of B in a [`Panel`] each. A
//! thread holds 4x4 or 8x8 sums. Its quads of rows, and of columns, are spread over the tile, so
//! that neighbouring threads read neighbouring workgroup memory.
//!
//! Register blocking is from Volkov and Demmel, "Benchmarking GPUs to Tune Dense Linear Algebra"
//! (2008). A new tile shape is a row of [`SHAPES`]. The test at the end of this file has the rules
//! that every row must keep.

use super::grid::{Division, QuadOffset, TileGrid, WorkgroupTile, k_slice_options};
use super::product::{Extent, Operand, Product};
use super::runs::sum_in_runs;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::families::panel::{Panel, multiply};
use crate::shader::{Index, Val, Var};
use crate::work::{Launch, Work};

/// The most terms in a run. Where terms are equal, each addition loses up to 2e-8 of the sum.
const LONGEST_RUN: usize = 256;
/// The most terms in a slice of K: 64 runs, whose totals then lose no more than 1.3e-6 of the sum.
const DEEPEST_SLICE: usize = 64 * LONGEST_RUN;
/// How many of the shapes the tuner gets to try.
const CANDIDATES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
struct TileShape {
    /// The elements of C in a workgroup.
    workgroup: Extent,
    /// The elements of C in a thread. Both counts are multiples of four.
    thread: Extent,
    /// The terms in one step. The threads must share each operand's quads of a step evenly.
    step_depth: usize,
}

/// From the fastest on large products to the one that wastes least on small ones.
#[rustfmt::skip]
const SHAPES: [TileShape; 7] = [
    TileShape { workgroup: Extent::new(128, 128), thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(128, 64),  thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(64, 128),  thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(64, 64),   thread: Extent::new(4, 4), step_depth: 16 },
    TileShape { workgroup: Extent::new(32, 64),   thread: Extent::new(4, 4), step_depth: 32 },
    TileShape { workgroup: Extent::new(32, 32),   thread: Extent::new(4, 4), step_depth: 32 },
    TileShape { workgroup: Extent::new(16, 32),   thread: Extent::new(4, 4), step_depth: 32 },
];

impl TileShape {
    /// The threads down and across a workgroup's tile.
    fn threads(self) -> Extent {
        let TileShape { workgroup, thread, .. } = self;
        Extent::new(workgroup.rows / thread.rows, workgroup.columns / thread.columns)
    }
}

#[derive(Clone, Copy, PartialEq)]
struct RegisterTiling {
    shape: TileShape,
    k_slices: usize,
}

impl RegisterTiling {
    /// A guess at the time, in multiply-adds of one core. It only ranks tilings for the tuner.
    fn cost(self, work: &Work<'_>, product: &Product) -> u64 {
        /// What loading one element of an operand costs. It makes small tiles dear.
        const LOAD: usize = 32;
        /// The least that a step costs, as it waits for memory and for two barriers. At an H100
        /// core's 128 multiply-adds a cycle, this is about 0.6 µs.
        const STEP_LATENCY: u64 = 150_000;
        /// What dispatching split-K's second kernel costs: about 2.4 µs.
        const DISPATCH: u64 = 600_000;

        let RegisterTiling { shape, k_slices } = self;
        let tile = shape.workgroup;
        let step = (tile.area() + LOAD * tile.lines()) * shape.step_depth;
        // Large tiles are few, and leave cores idle in the last wave.
        let waves = (product.batch * product.tiles(tile).area() * k_slices).div_ceil(work.cores());
        let steps = product.depth.div_ceil(shape.step_depth * k_slices);
        let adding = work.job.target.profile.streaming_time(product.elements() * k_slices / 2);
        let reducing = if k_slices > 1 { DISPATCH + adding } else { 0 };
        steps as u64 * (step as u64 * waves as u64).max(STEP_LATENCY) + reducing
    }
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = Product::of(work)?;
    let nominal = product.nominal();
    nominal.require_tiles()?;
    let RegisterTiling { shape, k_slices } = work.choose(candidates(work, &nominal))?;
    let division = Division {
        tile: shape.workgroup,
        step_depth: shape.step_depth,
        steps_multiple: 1,
        k_slices,
    };
    let grid = TileGrid::new(work, &product, division)?;
    let launch = Launch {
        name: "matmul_tiles",
        summary: grid.to_string(),
        groups: grid.workgroups(),
        threads: shape.threads().area(),
    };
    work.kernel(launch, |values, group, thread| {
        generate(values, &product, shape, &grid, &grid.tile_of(group), thread)
    })?;
    grid.reduce_slices(work)
}

/// The likely fastest tilings: each shape with its best number of slices.
fn candidates(work: &Work<'_>, product: &Product) -> impl Iterator<Item = RegisterTiling> {
    let with_best_slices = |&shape: &TileShape| {
        let tiles = product.batch * product.tiles(shape.workgroup).area();
        let options = k_slice_options(work, product, tiles, DEEPEST_SLICE);
        let tilings = options.map(|k_slices| RegisterTiling { shape, k_slices });
        tilings.min_by_key(|tiling| tiling.cost(work, product))
    };
    let mut tilings = Vec::from_iter(SHAPES.iter().filter_map(with_best_slices));
    tilings.sort_by_key(|tiling| tiling.cost(work, product));
    tilings.into_iter().take(CANDIDATES)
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
    let loaders = product.operands.each_ref().map(|operand| {
        let lines = shape.workgroup.along(operand.factor);
        let panel = Panel::new(operand.factor.lines_name(), lines, shape.step_depth, thread);
        PanelLoader { values, tile, operand, panel }
    });
    let threads = shape.threads();
    let rows = loaders[0].panel.quads((thread / threads.columns).hint("thread_row"), threads.rows);
    let columns =
        loaders[1].panel.quads((thread % threads.columns).hint("thread_column"), threads.columns);

    let sums = shader.zero_quads("sum", shape.thread.rows * columns.quads.len());
    shader.comment("Prefetch the first step of both operands.");
    let prefetched = loaders.each_ref().map(|loader| {
        Vec::from_iter(
            loader.fetch(shader.index(0)).into_iter().map(|quad| shader.var("next", quad)),
        )
    });
    let steps = grid.steps;
    let run_steps = LONGEST_RUN / shape.step_depth;
    sum_in_runs(&sums, shader.zero_quad(), steps, run_steps, None, |step| {
        shader.comment("Store this step in workgroup memory.");
        for (loader, quads) in loaders.iter().zip(&prefetched) {
            loader.panel.put(loader.operand.is_k_major, quads.iter().map(Var::get));
        }
        shader.barrier();
        if steps.are_several() {
            shader.comment("The next step's loads run while this one's products are summed.");
            for (loader, variables) in loaders.iter().zip(&prefetched) {
                let quads = loader.fetch((step + 1).clamped(steps.count).at * shape.step_depth);
                variables.iter().zip(quads).for_each(|(variable, quad)| variable.set(quad));
            }
        }
        shader.comment("Add the outer product of a column of A and a row of B, for each k.");
        multiply(&sums, &rows, &columns);
        shader.barrier();
    });

    shader.comment("Run the epilogue on each quad of sums.");
    let mut sums = sums.iter();
    for row in rows.quads.iter().flat_map(|&quad| (0..4).map(move |lane| quad * 4 + lane)) {
        for (&quad, sum) in columns.quads.iter().zip(&mut sums) {
            tile.finish(epilogue, row, quad, &[sum.get()]);
        }
    }
}

/// One operand's way from memory to its panel.
struct PanelLoader<'a, 's> {
    values: &'a Evaluator<'s>,
    tile: &'a WorkgroupTile<'s>,
    operand: &'a Operand,
    panel: Panel<'s>,
}

impl<'s> PanelLoader<'_, 's> {
    /// This thread's quads of the step that starts at depth `first_k` of the slice.
    fn fetch(&self, first_k: Index<'s>) -> Vec<Val<'s>> {
        self.panel.fetch(self.operand.is_k_major, |line, k| {
            self.operand.value(self.values, self.tile.element(self.operand, line, k + first_k))
        })
    }
}

#[test]
fn every_shape_divides_its_work_evenly() {
    for shape in SHAPES {
        let TileShape { workgroup, thread, step_depth } = shape;
        let threads = shape.threads().area();
        assert!(threads <= crate::work::THREADS);
        assert!(LONGEST_RUN.is_multiple_of(step_depth));
        for (lines, own) in [(workgroup.rows, thread.rows), (workgroup.columns, thread.columns)] {
            assert!(own.is_multiple_of(4) && lines.is_multiple_of(own));
            assert!(
                (lines / 4 * step_depth).is_multiple_of(threads),
                "threads share a step's quads"
            );
        }
    }
}
