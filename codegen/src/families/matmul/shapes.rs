//! The shapes of register tiles, and the choice among them.
//!
//! A new shape is a row of [`SHAPES`] or [`EXACT_SHAPES`]. The test at the end of this file has the rules that every row
//! must keep.

use super::product::{Extent, Product};
use crate::families::panel::Panel;
use crate::work::Work;

/// How many of the shapes the tuner gets to try.
const CANDIDATES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub struct TileShape {
    /// The elements of C in a workgroup.
    pub workgroup: Extent,
    /// The elements of C in a thread. Both counts are multiples of four.
    pub thread: Extent,
    /// The terms in one step. The threads must share each operand's quads of a step evenly.
    pub step_depth: usize,
}

/// From the fastest on large products to the one that wastes least on small ones.
#[rustfmt::skip]
pub const SHAPES: [TileShape; 7] = [
    TileShape { workgroup: Extent::new(128, 128), thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(128, 64),  thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(64, 128),  thread: Extent::new(8, 8), step_depth: 8 },
    TileShape { workgroup: Extent::new(64, 64),   thread: Extent::new(4, 4), step_depth: 16 },
    TileShape { workgroup: Extent::new(32, 64),   thread: Extent::new(4, 4), step_depth: 32 },
    TileShape { workgroup: Extent::new(32, 32),   thread: Extent::new(4, 4), step_depth: 32 },
    TileShape { workgroup: Extent::new(16, 32),   thread: Extent::new(4, 4), step_depth: 32 },
];

/// The same under Exact, whose slow paths and tree need registers too. So a thread has fewer sums,
/// and deeper steps spread the cost of testing the operands. On an H200 that gains 11 to 16%.
#[rustfmt::skip]
pub const EXACT_SHAPES: [TileShape; 6] = [
    TileShape { workgroup: Extent::new(128, 64), thread: Extent::new(8, 4), step_depth: 32 },
    TileShape { workgroup: Extent::new(128, 64), thread: Extent::new(8, 4), step_depth: 16 },
    SHAPES[3], SHAPES[4], SHAPES[5], SHAPES[6],
];

impl TileShape {
    /// The workgroup memory of both panels.
    fn bytes(self) -> usize {
        let Extent { rows, columns } = self.workgroup;
        Panel::bytes(rows, self.step_depth) + Panel::bytes(columns, self.step_depth)
    }

    /// The threads down and across a workgroup's tile.
    pub fn threads(self) -> Extent {
        let TileShape { workgroup, thread, .. } = self;
        Extent::new(workgroup.rows / thread.rows, workgroup.columns / thread.columns)
    }
}

/// A cut of the depth for split-K.
#[derive(Clone, Copy, PartialEq)]
pub struct Slicing {
    pub count: usize,
    /// The terms in each slice but the last.
    pub depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct RegisterTiling {
    pub shape: TileShape,
    pub slicing: Slicing,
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

        let RegisterTiling { shape, slicing: Slicing { count: k_slices, depth } } = self;
        let tile = shape.workgroup;
        let step = (tile.area() + LOAD * tile.lines()) * shape.step_depth;
        // Large tiles are few, and leave cores idle in the last wave.
        let waves = (product.batch * product.tiles(tile).area() * k_slices).div_ceil(work.cores());
        let steps = depth.div_ceil(shape.step_depth);
        let adding = work.job.target.profile.streaming_time(product.elements() * k_slices / 2);
        let reducing = if k_slices > 1 { DISPATCH + adding } else { 0 };
        steps as u64 * (step as u64 * waves as u64).max(STEP_LATENCY) + reducing
    }
}

/// The likely fastest tilings: each of the `shapes` with the best of the `slicings` for its number of tiles.
pub fn likely_fastest(
    work: &Work<'_>,
    product: &Product,
    shapes: &[TileShape],
    slicings: impl Fn(usize) -> Vec<Slicing>,
) -> Vec<RegisterTiling> {
    let with_best_slicing = |&shape: &TileShape| {
        let options = slicings(product.batch * product.tiles(shape.workgroup).area());
        let tilings = options.into_iter().map(|slicing| RegisterTiling { shape, slicing });
        tilings.min_by_key(|tiling| tiling.cost(work, product))
    };
    let fitting = shapes.iter().filter(|shape| shape.bytes() < work.job.target.workgroup_bytes);
    let mut tilings = Vec::from_iter(fitting.filter_map(with_best_slicing));
    tilings.sort_by_key(|tiling| tiling.cost(work, product));
    tilings.truncate(CANDIDATES);
    tilings
}

#[test]
fn every_shape_divides_its_work_evenly() {
    for shape in SHAPES.into_iter().chain(EXACT_SHAPES) {
        let TileShape { workgroup, thread, step_depth } = shape;
        let threads = shape.threads().area();
        assert!(threads <= crate::work::THREADS);
        assert!(step_depth.is_power_of_two(), "steps divide runs and blocks");
        for (lines, own) in [(workgroup.rows, thread.rows), (workgroup.columns, thread.columns)] {
            assert!(own.is_multiple_of(4) && lines.is_multiple_of(own));
            assert!(
                (lines / 4 * step_depth).is_multiple_of(threads),
                "threads share a step's quads"
            );
        }
    }
}
