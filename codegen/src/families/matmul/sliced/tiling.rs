//! Which products get sliced tiles, and the size of those. The figures are an H100's.

use crate::Refusal;
use crate::families::matmul::product::{Extent, Operand, Product};
use crate::families::panel::Panel;
use crate::kernel::require;
use crate::shader::QUAD_BYTES;
use crate::work::Work;
use gradloom_ir::{DType, Id, Op};
use indexmap::IndexSet;
use std::fmt;

/// The most multiply-adds for each of the workgroups that fill the device, which take about 20 µs
/// in all. Larger products repay larger tiles.
const LARGEST_SHARE: usize = 1 << 18;
/// With less depth there is nothing to share out.
const SHALLOWEST: usize = 32;
/// The most elementwise ops in an operand. Small tiles compute each element many times.
const MOST_PROLOGUE_OPS: usize = 4;
/// The most steps, each of which waits for memory. Deeper products are faster under split-K.
const MOST_STEPS: usize = 20;
/// The same where most cores have no tile, and split-K would give them work.
const MOST_STEPS_OF_FEW_TILES: usize = 8;
/// The most terms that a thread adds. Where they are equal, each loses up to 2e-8 of the sum.
const LONGEST_CHAIN: usize = 256;
/// The most slices, whose sums one thread adds at the end.
const MOST_SLICES: usize = 64;
/// The most bytes of panels. A core then holds two workgroups.
const LARGEST_PANELS: usize = 40 << 10;
/// In a tile of at most so many elements, few threads would share what a panel holds.
const LARGEST_UNSHARED: usize = 8 * 16;

const TILE_SIDES: [usize; 4] = [8, 16, 32, 64];
const STEP_DEPTHS: [usize; 5] = [16, 32, 64, 128, 256];

/// The threads of a workgroup, each of which has a quad of columns in a few rows.
#[derive(Clone, Copy, PartialEq)]
pub struct Threads {
    pub count: usize,
    pub rows: usize,
}

/// It reads the panels least.
const FEW_THREADS: Threads = Threads { count: 256, rows: 8 };
/// It hides waits better where a core has only one workgroup, if that has a large tile.
const MANY_THREADS: Threads = Threads { count: 512, rows: 4 };
const SMALLEST_FOR_MANY: usize = 32 * 32;

#[derive(Clone, Copy, PartialEq)]
pub struct SlicedTiling {
    /// The elements of C in a workgroup.
    pub tile: Extent,
    pub threads: Threads,
    /// The terms in one step of the main loop, of all slices together.
    pub step_depth: usize,
    /// Whether operands pass through workgroup memory.
    pub has_panels: bool,
}

impl SlicedTiling {
    /// The threads of one slice, down and across the tile.
    pub fn slice_threads(self) -> Extent {
        Extent::new(self.tile.rows / self.threads.rows, self.tile.columns / 4)
    }

    pub fn slices(self) -> usize {
        self.threads.count / self.slice_threads().area()
    }

    pub fn steps(self, product: &Product) -> usize {
        product.depth.div_ceil(self.step_depth)
    }

    pub fn workgroups(self, product: &Product) -> usize {
        product.batch * product.tiles(self.tile).area()
    }

    /// The panels and then the slices' sums take the same workgroup memory.
    pub fn shared_bytes(self) -> usize {
        let sums = self.threads.count * self.threads.rows * QUAD_BYTES;
        if self.has_panels { sums.max(self.panel_bytes()) } else { sums }
    }

    fn panel_bytes(self) -> usize {
        let bytes = |lines| Panel::bytes(lines, self.step_depth);
        bytes(self.tile.rows) + bytes(self.tile.columns)
    }

    /// Whether the kernel can be generated with this tiling, and the device can run it.
    fn fits(self, work: &Work<'_>, product: &Product) -> bool {
        let slices = self.slices();
        let fewest_quads = self.step_depth * self.tile.rows.min(self.tile.columns) / 4;
        let shares_a_step_evenly = match self.has_panels {
            true => self.step_depth >= slices && fewest_quads >= self.threads.count,
            false => self.step_depth == 4 * slices,
        };
        shares_a_step_evenly
            && slices <= MOST_SLICES
            && product.depth <= slices * LONGEST_CHAIN
            && self.panel_bytes() <= LARGEST_PANELS
            && self.threads.count <= work.job.target.threads
            && self.shared_bytes() <= work.job.target.workgroup_bytes
    }

    /// A guess at the time, in multiply-adds of one core, given the cost of loading an element of
    /// each operand. It only ranks tilings.
    fn cost(
        self,
        work: &Work<'_>,
        product: &Product,
        [row_load, column_load]: [usize; 2],
    ) -> usize {
        /// What a step's two barriers cost, and what adding the slices and storing the tile does.
        const STEP: usize = 30_000;
        const TILE: usize = 100_000;

        let tile = self.tile;
        let term = tile.area() + row_load * tile.rows + column_load * tile.columns;
        let waves = self.workgroups(product).div_ceil(work.cores());
        waves * (self.steps(product) * (self.step_depth * term + STEP) + TILE)
    }
}

impl fmt::Display for SlicedTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Extent { rows, columns } = self.tile;
        write!(f, "tiles of {rows}x{columns}x{}, in {} slices", self.step_depth, self.slices())
    }
}

/// The tilings that are worth timing, the likely fastest first, unless another family is faster.
pub fn candidates(work: &Work<'_>, product: &Product) -> Result<Vec<SlicedTiling>, Refusal> {
    let prologues = product.operands.each_ref().map(|operand| Prologue::of(work, operand));
    require_small(work, product, &prologues)?;
    let few = ranked(work, product, &prologues, FEW_THREADS);
    let Some(&best) = few.first() else { return Ok(Vec::new()) };

    let workgroups = best.workgroups(product);
    let most_steps =
        if 2 * workgroups < work.cores() { MOST_STEPS_OF_FEW_TILES } else { MOST_STEPS };
    require!(best.steps(product) <= most_steps, "split-K is faster for one as deep as {product}");

    let many = ranked(work, product, &prologues, MANY_THREADS).first().copied();
    let prefers_many = workgroups <= work.cores() && best.tile.area() >= SMALLEST_FOR_MANY;
    let order = [many.filter(|_| prefers_many), Some(best), many, few.get(1).copied()];
    Ok(order.into_iter().flatten().collect())
}

/// Each size of tile that fits, with its best depth of a step, the cheapest first.
fn ranked(
    work: &Work<'_>,
    product: &Product,
    prologues: &[Prologue; 2],
    threads: Threads,
) -> Vec<SlicedTiling> {
    let loads = prologues.each_ref().map(Prologue::load_cost);
    let has_windows = prologues.iter().any(|prologue| prologue.has_windows);
    let with_best_step = |tile: Extent| {
        let has_panels = has_windows || tile.area() > LARGEST_UNSHARED;
        let tilings =
            STEP_DEPTHS.map(|step_depth| SlicedTiling { tile, threads, step_depth, has_panels });
        let fitting = tilings.into_iter().filter(|tiling| tiling.fits(work, product));
        fitting.min_by_key(|tiling| tiling.cost(work, product, loads))
    };
    let tiles = TILE_SIDES.map(|rows| TILE_SIDES.map(|columns| Extent::new(rows, columns)));
    let mut tilings = Vec::from_iter(tiles.into_iter().flatten().filter_map(with_best_step));
    tilings.sort_by_key(|tiling| tiling.cost(work, product, loads));
    tilings
}

fn require_small(
    work: &Work<'_>,
    product: &Product,
    prologues: &[Prologue; 2],
) -> Result<(), Refusal> {
    let largest = LARGEST_SHARE * work.enough_groups();
    require!(
        product.elements().saturating_mul(product.depth) <= largest && product.depth >= SHALLOWEST,
        "it takes up to {largest} multiply-adds at a depth of {SHALLOWEST} or more, and got \
         {product}"
    );
    require!(
        prologues.iter().all(|prologue| prologue.ops <= MOST_PROLOGUE_OPS),
        "it takes operands of up to {MOST_PROLOGUE_OPS} elementwise ops"
    );
    require!(
        work.matrix_units().is_err() || !suits_matrix_units(work, product, prologues),
        "matrix units are faster for {product}"
    );
    Ok(())
}

/// Whether matrix units need to convert nothing, or else have their best case: whole steps of
/// plain rows, and tiles for most cores without split-K.
fn suits_matrix_units(work: &Work<'_>, product: &Product, prologues: &[Prologue; 2]) -> bool {
    const TILE: Extent = Extent::new(32, 64);
    const STEP_DEPTH: usize = 64;
    let is_plain = product.operands.iter().all(|operand| operand.is_k_major)
        && prologues.iter().all(|prologue| !prologue.has_windows)
        && product.depth.is_multiple_of(STEP_DEPTH);
    product.dtype == DType::F16
        || (is_plain && 2 * product.elements() >= work.cores() * TILE.area())
}

/// What lies between an operand and the region's inputs.
struct Prologue {
    /// How many elementwise ops.
    ops: usize,
    has_windows: bool,
}

impl Prologue {
    fn of(work: &Work<'_>, operand: &Operand) -> Prologue {
        let mut reached: IndexSet<Id> = IndexSet::from([operand.id]);
        let mut next = 0;
        while let Some(&id) = reached.get_index(next) {
            reached.extend(&work.graph[id].args);
            next += 1;
        }
        let ops = || reached.iter().map(|&id| &work.graph[id].op);
        Prologue {
            ops: ops().filter(|op| matches!(op, Op::Map(_))).count(),
            has_windows: ops().any(|op| matches!(op, Op::Unfold(window) if window.size > 1)),
        }
    }

    /// What loading an element costs, in multiply-adds. Finding one in a window doubles that.
    fn load_cost(&self) -> usize {
        const LOAD: usize = 16;
        if self.has_windows { 2 * LOAD } else { LOAD }
    }
}
