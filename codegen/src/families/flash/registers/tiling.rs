//! The tile shapes of the kernel in registers, and which of them suit a problem and a device.
//!
//! To add a shape, add a row to [`SHAPES`]. It is left out wherever it does not fit, and elsewhere
//! offered to the tuner. The first that fits is the default. The test at the end of this file has
//! the rules that every row must keep.

use crate::Target;
use crate::families::flash::hidden::SEARCH_BYTES;
use crate::families::flash::problem::Problem;
use crate::families::panel::Panel;
use crate::shader::Length;
use std::fmt;

/// The threads that share a resident row.
pub const TEAM_SIZE: usize = 8;
/// The columns, of scores or of the result, among which each thread of a team has one quad.
pub const TEAM_COLUMNS: usize = 4 * TEAM_SIZE;
/// The most features of the result in one workgroup, which bounds a thread's registers of sums.
const MOST_FEATURES: usize = 4 * TEAM_COLUMNS;
/// Without shuffles, a team reduces through a quad of f32 and a quad of u32 for each thread.
const EXCHANGE_BYTES_PER_THREAD: usize = 2 * 16;
/// Workgroups of up to this many threads are preferred where larger ones would leave cores idle.
const SMALL_WORKGROUP: usize = 64;

/// The fastest on long sequences come first.
const SHAPES: &[TileShape] = &[
    TileShape { threads: 128, row_quads: 1, block_rows: 64, step_depth: 16 },
    TileShape { threads: 128, row_quads: 1, block_rows: 64, step_depth: 32 },
    TileShape { threads: 128, row_quads: 2, block_rows: 32, step_depth: 16 },
    TileShape { threads: 128, row_quads: 1, block_rows: 128, step_depth: 16 },
    TileShape { threads: 64, row_quads: 1, block_rows: 64, step_depth: 16 },
    TileShape { threads: 32, row_quads: 1, block_rows: 64, step_depth: 16 },
];

#[derive(Clone, Copy, PartialEq)]
pub struct TileShape {
    /// The threads in a workgroup.
    pub threads: usize,
    /// The quads of resident rows in a team.
    pub row_quads: usize,
    /// The streamed rows in a block. It must be a multiple of [`TEAM_COLUMNS`].
    pub block_rows: usize,
    /// How much of a product's summed axis is in workgroup memory at once. It must be a multiple of
    /// four that divides [`TEAM_COLUMNS`].
    pub step_depth: usize,
}

/// How one problem is shared among workgroups and their teams.
#[derive(Clone, Copy, PartialEq)]
pub struct TeamTiling {
    pub shape: TileShape,
    /// The workgroups that share a tile's features. Each computes all the tile's scores.
    pub feature_slices: usize,
    /// The features of the result in a workgroup, with padding.
    pub features: usize,
}

impl TeamTiling {
    pub fn teams(self) -> usize {
        self.shape.threads / TEAM_SIZE
    }

    /// The resident rows in a workgroup.
    pub fn tile_rows(self) -> usize {
        self.teams() * self.shape.row_quads * 4
    }

    /// The columns of the wider of the two products.
    pub fn most_columns(self) -> usize {
        self.shape.block_rows.max(self.features)
    }

    /// The workgroups, with each length taken by `size`.
    pub fn workgroups(self, problem: &Problem, size: fn(Length) -> usize) -> usize {
        let tiles = problem.resident_rows().div_ceil(self.tile_rows());
        size(tiles) * size(problem.batch) * self.feature_slices
    }

    fn fits(self, target: &Target) -> bool {
        let TileShape { threads, block_rows, step_depth, .. } = self.shape;
        let copies_evenly = |columns: usize| (columns / 4 * step_depth).is_multiple_of(threads);
        // The teams add up their poison through a panel, at one depth each.
        let has_a_depth_for_each_team = self.teams() <= step_depth;

        let has_shuffles = target.subgroup.is_some_and(|size| size >= TEAM_SIZE);
        let exchange_bytes = if has_shuffles { 0 } else { EXCHANGE_BYTES_PER_THREAD * threads };
        let panel_bytes = Panel::bytes(self.tile_rows(), step_depth)
            + Panel::bytes(self.most_columns(), step_depth);
        copies_evenly(block_rows)
            && copies_evenly(self.features)
            && has_a_depth_for_each_team
            && panel_bytes + exchange_bytes + SEARCH_BYTES <= target.workgroup_bytes
    }
}

impl fmt::Display for TeamTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TileShape { threads, block_rows, step_depth, .. } = self.shape;
        let tile_rows = self.tile_rows();
        write!(f, "in tiles of {tile_rows}x{block_rows}x{step_depth}, {threads} threads")
    }
}

/// The tilings that fit, the likely fastest first.
pub fn candidates(problem: &Problem, target: &Target) -> Vec<TeamTiling> {
    let width = problem.result_width();
    let feature_slices = width.div_ceil(MOST_FEATURES);
    let features = width.div_ceil(feature_slices).next_multiple_of(TEAM_COLUMNS);
    let mut tilings: Vec<TeamTiling> = SHAPES
        .iter()
        .map(|&shape| TeamTiling { shape, feature_slices, features })
        .filter(|tiling| tiling.fits(target))
        .collect();
    let leaves_cores_idle = |tiling: &TeamTiling| {
        tiling.shape.threads > SMALL_WORKGROUP
            && tiling.workgroups(problem, Length::nominal) < target.profile.cores
    };
    tilings.sort_by_key(leaves_cores_idle);
    tilings
}

#[test]
fn every_shape_divides_its_work_evenly() {
    for &TileShape { threads, block_rows, step_depth, .. } in SHAPES {
        assert!(threads <= crate::work::THREADS && threads.is_multiple_of(TEAM_SIZE));
        assert!(block_rows.is_multiple_of(TEAM_COLUMNS));
        assert!(block_rows.is_multiple_of(threads / TEAM_SIZE), "the teams share a block's rows");
        assert!(step_depth.is_multiple_of(4) && TEAM_COLUMNS.is_multiple_of(step_depth));
    }
}
