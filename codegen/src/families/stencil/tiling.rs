//! The tile that a thread writes out, and how threads share the tiles.

use super::THREADS;
use super::problem::Stencil;
use crate::families::accumulator::LONGEST_CHAIN;
use crate::shader::{Index, Place, Val};
use crate::work::{ENOUGH_GROUPS, PROBED_STEPS};
use std::fmt;

/// The most sums in a thread's registers.
const MOST_SUMS: usize = 64;
/// The most multiply-adds that are written out, which bounds the time to compile: 4x4 windows of
/// 7x7 taps.
const MOST_PRODUCTS: usize = 784;
/// The most taps in a tile, and the most along one axis.
const MOST_TAPS: usize = 49;
const MOST_TAPS_IN_A_ROW: usize = 11;
/// The most results that share one window of the image. With more, the dot is a matrix product.
const MOST_SHARERS: usize = 4;
/// The threads that keep a large GPU busy.
const ENOUGH_THREADS: usize = ENOUGH_GROUPS * THREADS;
/// A team whose loads are neighbours is at most a warp, so it adds its sums with no barrier.
const LARGEST_TEAM: usize = 32;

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
/// Only the tuner takes these.
const OTHER_PATCHES: [Patch; 2] = [Patch { across: 2, down: 8 }, Patch { across: 4, down: 2 }];

#[derive(PartialEq)]
pub struct Tiling {
    /// The tiles of the result. Each has a team.
    pub results: Tiles,
    /// The tiles of each sum. They are shared among parts, turns and a team's members.
    pub terms: Tiles,
    /// Whether neighbouring threads have neighbouring results. If not, they are in one team.
    pub is_interleaved: bool,
    pub team_size: usize,
    pub turns: usize,
    pub parts: usize,
}

/// Some labels of the dot, cut into tiles.
#[derive(PartialEq)]
pub struct Tiles {
    /// In the order of the labels.
    axes: Vec<TiledAxis>,
}

#[derive(Clone, Copy, PartialEq)]
struct TiledAxis {
    label: usize,
    length: usize,
    /// The positions in one tile.
    extent: usize,
    /// See [`Stencil::spreads`].
    spread: usize,
}

/// The tilings that are worth timing, the likely fastest first.
pub fn candidates(stencil: &Stencil) -> Vec<Tiling> {
    if let Ok(p) = std::env::var("X_PATCH") { // HACK
        let (a, d) = p.split_once('x').unwrap(); // HACK
        return vec![Tiling::new(stencil, Patch { across: a.parse().unwrap(), down: d.parse().unwrap() })]; // HACK
    } // HACK
    let across = stencil.slides[0].windows;
    let is_channels_last = stencil.spreads[across] > PROBED_STEPS * LARGEST_TEAM / 4;
    let has_quads = stencil.lengths[across].is_multiple_of(4);
    let is_square = has_quads || is_channels_last || stencil.slides.len() == 1;
    let usual = if is_square { [SQUARE, COLUMN] } else { [COLUMN, SQUARE] };
    usual.into_iter().chain(OTHER_PATCHES).map(|patch| Tiling::new(stencil, patch)).collect()
}

/// The extent of the tile along each label. Those that save most loads are served first.
fn extents(stencil: &Stencil, patch: Patch) -> Vec<usize> {
    let mut extents = vec![1; stencil.lengths.len()];
    let mut widen = |label: usize, wanted: usize| {
        let products: usize = extents.iter().product();
        let sums: usize = extents[..stencil.rank].iter().product();
        let room_for_sums = if label < stencil.rank { MOST_SUMS / sums } else { usize::MAX };
        let most = wanted.min(MOST_PRODUCTS / products).min(room_for_sums).max(1);
        // Tiles are as equal as they can be, so that they overlap little.
        let length = stencil.lengths[label];
        extents[label] = length.div_ceil(length.div_ceil(most));
        extents[label]
    };

    let mut taps = 1;
    for slide in &stencil.slides {
        taps *= widen(slide.taps, MOST_TAPS_IN_A_ROW.min(MOST_TAPS / taps));
    }
    let across = widen(stencil.slides[0].windows, patch.across);
    let mut sharers = 1;
    for label in stencil.sharing_labels() {
        sharers *= widen(label, MOST_SHARERS / sharers);
    }
    if let Some(slide) = stencil.slides.get(1) {
        // A small problem needs threads more than it needs reuse.
        let rows = stencil.elements().saturating_mul(stencil.depth()) / (taps * across * sharers);
        widen(slide.windows, patch.down.min(rows.div_ceil(ENOUGH_THREADS / 4)));
    }
    extents
}

impl Tiling {
    fn new(stencil: &Stencil, patch: Patch) -> Tiling {
        let extents = extents(stencil, patch);
        let axis = |label: usize| TiledAxis {
            label,
            length: stencil.lengths[label],
            extent: extents[label],
            spread: stencil.spreads[label],
        };
        let results = Tiles { axes: (0..stencil.rank).map(axis).collect() };
        let terms = Tiles { axes: (stencil.rank..extents.len()).map(axis).collect() };

        let is_interleaved = results.least_spread() <= terms.least_spread();
        let to_fill_device = ENOUGH_THREADS.div_ceil(results.count());
        let to_fill_device = to_fill_device * std::env::var("X_FILL").map_or(1, |f| f.parse().unwrap()); // HACK
        let for_accuracy = terms.count().div_ceil(LONGEST_CHAIN);
        let threads_of_a_sum = to_fill_device.max(for_accuracy).min(terms.count());
        let team_size = match is_interleaved {
            true => threads_of_a_sum.next_power_of_two().min(THREADS / LARGEST_TEAM),
            false => terms.count().next_power_of_two().min(LARGEST_TEAM),
        };
        let turns = terms.count().div_ceil(threads_of_a_sum.next_multiple_of(team_size));
        let parts = terms.count().div_ceil(turns * team_size);
        Tiling { results, terms, is_interleaved, team_size, turns, parts }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tiles of {} results by {} terms", self.results.tile_size(), self.terms.tile_size())?;
        write!(f, ", {} threads and {} turns each", self.team_size, self.turns)?;
        if self.parts > 1 {
            write!(f, ", in {} parts", self.parts)?;
        }
        Ok(())
    }
}

impl TiledAxis {
    fn tiles(&self) -> usize {
        self.length.div_ceil(self.extent)
    }
}

impl Tiles {
    /// How many tiles there are.
    pub fn count(&self) -> usize {
        self.axes.iter().map(TiledAxis::tiles).product()
    }

    /// The positions in one.
    pub fn tile_size(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    /// How close the two nearest tiles lie in the image's buffer.
    fn least_spread(&self) -> usize {
        let cut = self.axes.iter().filter(|axis| axis.tiles() > 1);
        cut.map(|axis| axis.spread).min().unwrap_or(usize::MAX)
    }

    /// Where a tile lies. Tiles with neighbouring numbers are neighbours in the image's buffer.
    pub fn corner<'s>(&self, number: Index<'s>) -> Corner<'_, 's> {
        let shader = number.shader();
        let Place { at: mut rest, inside: exists } = number.hint("tile").clamped(self.count());
        let mut order = Vec::from_iter(0..self.axes.len());
        order.sort_by_key(|&axis| self.axes[axis].spread);
        let mut numbers = vec![shader.index(0); self.axes.len()];
        for axis in order.into_iter().filter(|&axis| self.axes[axis].tiles() > 1) {
            let tiles = self.axes[axis].tiles();
            // Under a name it stays one atom, and the tile's positions differ only by constants.
            numbers[axis] = shader.define("along", (rest % tiles).val()).assume_below(tiles);
            rest = rest / tiles;
        }
        Corner { tiles: self, numbers, exists }
    }
}

/// One tile.
///
/// Where tiles do not divide an axis, the last moves back to end with it. Its first positions then
/// belong to the tile before, and are computed but not used.
pub struct Corner<'t, 's> {
    tiles: &'t Tiles,
    /// Which tile it is along each axis.
    numbers: Vec<Index<'s>>,
    /// Whether its number was in range.
    pub exists: Val<'s>,
}

impl<'s> Corner<'_, 's> {
    /// For each position, in row-major order, its offset under `steps` and whether it is this
    /// tile's own.
    pub fn places(&self, steps: &[usize]) -> Vec<Place<'s>> {
        let mut offsets = vec![self.exists.shader.index(0)];
        for (axis, &number) in self.tiles.axes.iter().zip(&self.numbers) {
            let start = (number * axis.extent).at_most(axis.length - axis.extent);
            let along = |offset: Index<'s>| {
                (0..axis.extent).map(move |step| offset + (start + step) * steps[axis.label])
            };
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        let place = |(at, is_new)| Place { at, inside: self.exists & is_new };
        offsets.into_iter().zip(self.news()).map(place).collect()
    }

    /// For each position, in row-major order, whether no earlier tile has it.
    pub fn news(&self) -> Vec<Val<'s>> {
        let always = self.exists.shader.truth(true);
        let mut news = vec![always];
        for (axis, &number) in self.tiles.axes.iter().zip(&self.numbers) {
            let overlap = axis.tiles() * axis.extent - axis.length;
            let is_not_last = number.clamped(axis.tiles() - 1).inside;
            let along = |is_new: Val<'s>| {
                (0..axis.extent).map(move |step| is_new & if step < overlap { is_not_last } else { always })
            };
            news = news.into_iter().flat_map(along).collect();
        }
        news
    }
}
