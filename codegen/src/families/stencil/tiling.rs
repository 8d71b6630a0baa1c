//! How threads share the tiles of a dot, and where each tile lies.

use super::THREADS;
use super::problem::Stencil;
use crate::families::accumulator::LONGEST_CHAIN;
use crate::shader::{Index, Length, Place, Val};
use crate::work::Work;
use std::fmt;

/// The neighbouring threads whose loads coalesce. A team of so many adds its sums with no barrier.
const WARP: usize = 32;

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
pub struct Tiles {
    /// In the order of the labels.
    axes: Vec<TiledAxis>,
    /// How many tiles there are.
    pub count: Length,
}

struct TiledAxis {
    label: usize,
    length: usize,
    /// The positions in one tile.
    extent: usize,
    /// See [`Stencil::spreads`].
    spread: usize,
}

impl Tiling {
    /// The tiling whose tile has these `extents` along the labels.
    pub fn new(work: &Work<'_>, stencil: &Stencil, extents: &[usize]) -> Tiling {
        let axis = |label: usize| TiledAxis {
            label,
            length: stencil.lengths[label],
            extent: extents[label],
            spread: stencil.spreads[label],
        };
        let results = Tiles::new(work, "results", (0..stencil.rank).map(axis).collect());
        let terms = Tiles::new(work, "terms", (stencil.rank..extents.len()).map(axis).collect());
        let [result_tiles, term_tiles] = [results.count, terms.count].map(Length::nominal);

        let is_interleaved = results.least_spread() <= terms.least_spread();
        let to_fill_device = work.enough_threads().div_ceil(result_tiles);
        let for_accuracy = term_tiles.div_ceil(LONGEST_CHAIN);
        let threads_of_a_sum = to_fill_device.max(for_accuracy).min(term_tiles);
        let team_size = match is_interleaved {
            true => {
                let teams_beside = result_tiles.next_power_of_two().min(WARP);
                threads_of_a_sum.next_power_of_two().min(THREADS / teams_beside)
            }
            false => term_tiles.next_power_of_two().min(WARP),
        };
        let affordable = work.affordable_parts(stencil.elements()) * team_size;
        let threads_of_a_sum = threads_of_a_sum.min(affordable.max(for_accuracy));
        let turns = term_tiles.div_ceil(threads_of_a_sum.next_multiple_of(team_size));
        let parts = term_tiles.div_ceil(turns * team_size);
        Tiling { results, terms, is_interleaved, team_size, turns, parts }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "tiles of {} results by {} terms",
            self.results.tile_size(),
            self.terms.tile_size()
        )?;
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
    fn new(work: &Work<'_>, name: &'static str, axes: Vec<TiledAxis>) -> Tiles {
        let count = axes.iter().map(TiledAxis::tiles).product();
        let varies = work.inner_length(name, axes.iter().map(|axis| axis.length)).varies();
        Tiles { axes, count: if varies { Length::varying(name, count) } else { count.into() } }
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
        let Place { at: mut rest, inside: exists } = number.hint("tile").clamped(self.count);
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
                (0..axis.extent)
                    .map(move |step| is_new & if step < overlap { is_not_last } else { always })
            };
            news = news.into_iter().flat_map(along).collect();
        }
        news
    }
}
