//! The shape of the tile that a thread writes out: its extent along each label of the dot.

use super::problem::Stencil;
use crate::work::{PROBED_STEPS, Work};

/// The most sums in a thread's registers.
const MOST_SUMS: usize = 64;
/// The most multiply-adds that are written out, which bounds the time to compile: 4x4 windows of
/// 7x7 taps.
const MOST_PRODUCTS: usize = 784;
/// The most taps in a tile.
const MOST_TAPS: usize = 49;
/// The most of them along one of several axes, which leaves four for the next.
const MOST_TAPS_IN_A_ROW: usize = 11;
/// The most results that share an element of the image because they are other channels.
const MOST_SHARERS: usize = 8;
/// The same where the taps are results too, and need most of the sums.
const MOST_SHARERS_OF_TAPS: usize = 4;
/// The terms in a tile without windows: two quads.
const PLAIN_TERMS: usize = 8;
/// Windows that lie so many elements apart share no 32-byte sector, as when channels come last.
const FAR_APART: usize = 8;

/// The most windows in a tile along the image's innermost axis that has any, and along the next.
#[derive(Clone, Copy)]
struct Patch {
    across: usize,
    down: usize,
}

/// For rows in aligned quads, or an image with its channels last.
const SQUARE: Patch = Patch { across: 4, down: 4 };
/// For other rows, whose loads coalesce only if neighbouring threads have neighbouring windows.
const COLUMN: Patch = Patch { across: 1, down: 8 };
/// For a signal, which has one axis to reuse along.
const ROW: Patch = Patch { across: 8, down: 2 };
/// Only the tuner takes this one.
const PAIRS: Patch = Patch { across: 2, down: 8 };

/// The extents that are worth timing, the likely fastest first.
pub fn candidates(work: &Work<'_>, stencil: &Stencil) -> Vec<Vec<usize>> {
    let Some(innermost) = stencil.slides.first() else { return vec![without_windows(stencil)] };
    let has_quads = stencil.lengths[innermost.windows].is_multiple_of(4);
    let is_channels_last = stencil.spreads[innermost.windows] >= FAR_APART * PROBED_STEPS;
    let usual = match stencil.slides.len() {
        1 => ROW,
        _ if has_quads || is_channels_last => SQUARE,
        _ => COLUMN,
    };
    [usual, SQUARE, COLUMN, ROW, PAIRS].map(|patch| with_windows(work, stencil, patch)).into()
}

/// The labels that save most loads are served first.
fn with_windows(work: &Work<'_>, stencil: &Stencil, patch: Patch) -> Vec<usize> {
    let mut tile = Tile::new(stencil);
    let in_a_row = if stencil.slides.len() == 1 { MOST_TAPS } else { MOST_TAPS_IN_A_ROW };
    for slide in &stencil.slides {
        tile.widen(slide.taps, in_a_row.min(MOST_TAPS / tile.products()));
    }
    let innermost = stencil.slides[0];
    tile.widen(innermost.windows, patch.across);
    let are_taps_results = innermost.taps < stencil.rank;
    tile.widen_sharers(if are_taps_results { MOST_SHARERS_OF_TAPS } else { MOST_SHARERS });
    if let Some(slide) = stencil.slides.get(1) {
        // A small problem needs threads more than it needs reuse: a warp for each scheduler.
        let tiles = stencil.elements().saturating_mul(stencil.depth()) / tile.products();
        tile.widen(slide.windows, patch.down.min(tiles.div_ceil(work.enough_threads() / 4)));
    }
    tile.extents
}

fn without_windows(stencil: &Stencil) -> Vec<usize> {
    let mut tile = Tile::new(stencil);
    // All of a narrow side fits, so the image is read once.
    tile.widen_sharers(MOST_SUMS / 4);
    if let Some(label) = stencil.nearest_line() {
        // A short axis is better whole than in overlapping quads.
        let length = stencil.lengths[label];
        tile.widen(label, if length < 2 * 4 { length } else { 4 });
    }
    if let Some(label) = stencil.nearest_summed() {
        tile.widen(label, PLAIN_TERMS);
    }
    tile.extents
}

/// A tile that grows within the limits on sums and multiply-adds.
struct Tile<'a> {
    stencil: &'a Stencil,
    extents: Vec<usize>,
}

impl Tile<'_> {
    fn new(stencil: &Stencil) -> Tile<'_> {
        Tile { stencil, extents: vec![1; stencil.lengths.len()] }
    }

    fn products(&self) -> usize {
        self.extents.iter().product()
    }

    /// Gives a label of extent one up to `wanted` positions.
    fn widen(&mut self, label: usize, wanted: usize) {
        let mut most = wanted.min(MOST_PRODUCTS / self.products());
        if label < self.stencil.rank {
            let sums: usize = self.extents[..self.stencil.rank].iter().product();
            most = most.min(MOST_SUMS / sums);
        }
        // Tiles are as equal as they can be, so that the last overlaps little.
        let length = self.stencil.lengths[label];
        self.extents[label] = length.div_ceil(length.div_ceil(most.max(1)));
    }

    fn widen_sharers(&mut self, mut wanted: usize) {
        for label in self.stencil.sharing_labels() {
            self.widen(label, wanted);
            wanted /= self.extents[label];
        }
    }
}
