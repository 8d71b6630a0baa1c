//! The grid of a product: a workgroup for each tile of C, in each batch, in each slice of K.
//!
//! With one slice, a workgroup runs the region's epilogue on its sums. With several (split-K), it
//! writes them to scratch memory, and a second kernel adds the slices and runs the epilogue.
//! Split-K fills a device that has more cores than C has tiles, and keeps long sums accurate.

use super::product::{Element, Extent, Factor, Lengths, Operand, Product};
use super::runs::Steps;
use crate::evaluate::Evaluator;
use crate::families::places::quad;
use crate::families::reduce::add_parts;
use crate::shader::{Function, Index, Kind, Length, Place, U32, Val};
use crate::work::{Launch, Work};
use crate::{Refusal, Slot};
use gradloom_ir::DType;
use std::fmt;

/// The names of the epilogue's parameters for sums. It takes at most so many quads at once.
pub const EPILOGUE_QUADS: [&str; 8] =
    ["sums0", "sums1", "sums2", "sums3", "sums4", "sums5", "sums6", "sums7"];

/// The most rows of tiles in a band; see [`TileGrid::tile_of`].
const TALLEST_BAND: usize = 8;
/// How many numbers of slices are weighed in steps of one, and then again in doublings.
const SLICE_OPTIONS: usize = 8;
/// A slice grows to whole runs if that adds at most one step in so many. Whole runs gain more.
const STEPS_PER_PADDING_STEP: usize = 10;
/// An operand of up to so many elements stays in the L2 cache while the other passes through.
pub const CACHED_ELEMENTS: usize = 1 << 21;

/// How a kernel wants its product divided.
pub struct Division {
    /// The elements of C in a workgroup.
    pub tile: Extent,
    /// The terms in one step of the main loop.
    pub step_depth: usize,
    /// A slice's steps are padded to a multiple of this where that costs little, so that the runs
    /// of its main loop are whole.
    pub steps_multiple: usize,
    pub k_slices: usize,
}

pub struct TileGrid<'p> {
    product: &'p Product,
    tile: Extent,
    step_depth: usize,
    /// The steps of the main loop in each slice. Past the product's depth, terms are zero.
    pub steps: Steps,
    k_slices: usize,
    /// Where each slice's sums go, if there are several.
    partials: Option<Slot>,
}

/// The work of one workgroup: a tile of C, over one slice of K.
pub struct WorkgroupTile<'s> {
    /// `slice * batches + batch`: the matrix of sums that the tile is in.
    matrix: Index<'s>,
    batch: Index<'s>,
    first_row: Index<'s>,
    first_column: Index<'s>,
    pub k_slice: Index<'s>,
    first_k: Index<'s>,
}

/// Where a quad of sums lies, from the first of those that the epilogue takes at once.
#[derive(Clone, Copy)]
pub struct QuadOffset {
    pub rows: usize,
    pub quads: usize,
}

impl QuadOffset {
    /// For an epilogue that takes one quad.
    pub const ALONE: &[QuadOffset] = &[QuadOffset { rows: 0, quads: 0 }];
}

/// The numbers of K slices that are worth weighing, if each has so many `tiles` and may have
/// `deepest` terms.
///
/// There are none if scratch memory cannot hold that many: a deeper slice could lose accuracy.
pub fn k_slice_options(
    work: &Work<'_>,
    product: &Product,
    tiles: usize,
    deepest: usize,
) -> impl Iterator<Item = usize> + use<> {
    let Lengths { batch, rows, columns, .. } = product.lengths;
    let slice_bytes = DType::F32.size() * batch.get() * rows.get() * columns.get();
    let most = (work.scratch_limit() / slice_bytes).max(1);
    let fewest = product.depth.div_ceil(deepest);
    let a_few_more = (0..SLICE_OPTIONS).map(move |more| fewest + more);
    let doubled = (1..SLICE_OPTIONS).map(move |doublings| fewest << doublings);
    let one_wave = (work.cores() / tiles).max(fewest);
    a_few_more.chain(doubled).chain([one_wave]).filter(move |&slices| slices <= most)
}

/// Scratch memory for the sums of each slice, if there are several.
fn partial_sums(
    work: &Work<'_>,
    product: &Product,
    k_slices: usize,
) -> Result<Option<Slot>, Refusal> {
    (k_slices > 1).then(|| work.scratch(DType::F32, k_slices * product.elements())).transpose()
}

impl<'p> TileGrid<'p> {
    pub fn new(
        work: &Work<'_>,
        product: &'p Product,
        division: Division,
    ) -> Result<TileGrid<'p>, Refusal> {
        let Division { tile, step_depth, steps_multiple, k_slices } = division;
        let depth = product.lengths.depth;
        let needed = depth.nominal().div_ceil(step_depth * k_slices);
        let whole_runs = needed.next_multiple_of(steps_multiple);
        let is_worth_padding = whole_runs - needed <= needed / STEPS_PER_PADDING_STEP;
        let steps = if is_worth_padding { whole_runs } else { needed };
        // Rounding up may have left the last slices with nothing to do.
        let k_slices = depth.nominal().div_ceil(step_depth * steps);
        let steps = Steps::new(steps, depth.div_ceil(step_depth * k_slices), steps_multiple > 1);
        let partials = partial_sums(work, product, k_slices)?;
        Ok(TileGrid { product, tile, step_depth, steps, k_slices, partials })
    }

    /// The grid whose slices start exactly `steps` apart.
    pub fn in_slices(
        work: &Work<'_>,
        product: &'p Product,
        tile: Extent,
        step_depth: usize,
        steps: Length,
    ) -> Result<TileGrid<'p>, Refusal> {
        let k_slices = product.depth.div_ceil(step_depth * steps.get());
        let partials = partial_sums(work, product, k_slices)?;
        Ok(TileGrid { product, tile, step_depth, steps: Steps::exactly(steps), k_slices, partials })
    }

    /// Under split-K, where the slices' sums lie, one slice after another, and how many there are.
    pub fn partials(&self) -> Option<(Slot, usize)> {
        self.partials.map(|slot| (slot, self.k_slices))
    }

    /// The depth of all slices, with the zeros that fill the last.
    pub fn padded_depth(&self) -> usize {
        self.k_slices * self.steps.count.nominal() * self.step_depth
    }

    /// A kernel with a workgroup of so many `threads` for each tile.
    pub fn launch(&self, name: &'static str, threads: usize) -> Launch {
        Launch { name, summary: self.to_string(), groups: self.workgroups(), threads }
    }

    pub fn workgroups(&self) -> usize {
        self.k_slices * self.product.batch * self.product.tiles(self.tile).area()
    }

    /// The tile of a workgroup.
    pub fn tile_of<'s>(&self, group: Index<'s>) -> WorkgroupTile<'s> {
        let Lengths { batch, rows, columns, .. } = self.product.lengths;
        let is_fixed = !rows.varies() && !columns.varies();
        let [matrix, tile_row, tile_column] =
            if is_fixed { self.in_bands(group) } else { self.in_lines(group) };
        let first_row = tile_row * self.tile.rows;
        let first_column = tile_column * self.tile.columns;
        let k_slice = (matrix / batch).hint("k_slice");
        let first_k = k_slice * self.steps.count * self.step_depth;
        let batch = (matrix % batch).hint("batch");
        WorkgroupTile { matrix, batch, first_row, first_column, k_slice, first_k }
    }

    /// A workgroup's matrix of sums, and the row and the column of its tile there.
    ///
    /// Workgroups go down a band of a few tiles before they go across. Those that run together
    /// then share rows of A and columns of B in the L2 cache. CUTLASS calls this a swizzle.
    fn in_bands<'s>(&self, group: Index<'s>) -> [Index<'s>; 3] {
        let tiles = self.product.tiles(self.tile);
        let divides_the_rows = |&band: &usize| tiles.rows.is_multiple_of(band);
        let band = (1..=TALLEST_BAND).rev().find(divides_the_rows).unwrap_or(1);
        let matrix = group / tiles.area();
        let number = group % tiles.area();
        let band_number = (number / (band * tiles.columns)).hint("band");
        let tile_row = band_number * band + (number % band).hint("row_in_band");
        [matrix, tile_row, (number / band % tiles.columns).hint("tile_column")]
    }

    /// The same where no band divides every number of tiles. Workgroups go all the way down if the
    /// cache holds A, or else all the way along the smaller operand.
    fn in_lines<'s>(&self, group: Index<'s>) -> [Index<'s>; 3] {
        let Lengths { rows, columns, depth, .. } = self.product.lengths;
        let [down, across] = [rows.div_ceil(self.tile.rows), columns.div_ceil(self.tile.columns)];
        let cached_rows = CACHED_ELEMENTS / depth.nominal();
        let (row, column) = match rows.nominal() <= cached_rows.max(columns.nominal()) {
            true => (group % down, group / down % across),
            false => (group / across % down, group % across),
        };
        [group / down / across, row.hint("tile_row"), column.hint("tile_column")]
    }

    /// The WGSL function for [`WorkgroupTile::finish`]. It stores the outputs, or a slice's sums.
    ///
    /// It takes a quad of sums for each of `offsets`, so that the epilogue's loads for them
    /// overlap.
    pub fn epilogue<'s>(&self, values: &Evaluator<'s>, offsets: &[QuadOffset]) -> Function<'s> {
        let product = self.product;
        let mut parameters = vec![("matrix", U32), ("row", U32), ("quad", U32)];
        let sums =
            if product.is_of_bytes() { Kind::I32 } else { values.shader.float_kind() }.wide(4);
        parameters.extend(EPILOGUE_QUADS[..offsets.len()].iter().map(|&name| (name, sums)));
        values.shader.function("epilogue", &parameters, |args| {
            let tiles = product.tiles(self.tile);
            let last = offsets[offsets.len() - 1];
            let matrix = args[0].assume_below(self.k_slices * product.batch);
            let first_row = args[1].assume_below(tiles.rows * self.tile.rows - last.rows);
            let first_quad =
                args[2].assume_below(tiles.columns * self.tile.columns / 4 - last.quads);
            let mut places = Vec::new();
            for offset in offsets {
                let row = (first_row + offset.rows).clamped(product.lengths.rows);
                for column in quad(first_quad + offset.quads, product.lengths.columns) {
                    let at =
                        product.result_offset(matrix % product.lengths.batch, row.at, column.at);
                    let at = matrix / product.lengths.batch * product.elements() + at;
                    places.push(Place { at, inside: row.inside & column.inside });
                }
            }
            let sums = Vec::from_iter(args[3..].iter().flat_map(|sums| sums.lanes()));
            match self.partials {
                Some(slot) => values.store(slot, DType::F32, &places, &sums),
                None => values.finish(product.anchor, &places, &sums),
            }
            None
        })
    }

    /// Under split-K, adds the kernel that sums the slices and runs the epilogue.
    pub fn reduce_slices(&self, work: &Work<'_>) -> Result<(), Refusal> {
        let Some((partials, slices)) = self.partials() else { return Ok(()) };
        add_parts(work, self.product.anchor, partials, slices)
    }
}

impl fmt::Display for TileGrid<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Extent { rows, columns } = self.tile;
        write!(f, "{} in tiles of {rows}x{columns}x{}", self.product, self.step_depth)?;
        if self.k_slices > 1 {
            write!(f, ", split-K in {} slices", self.k_slices)?;
        }
        Ok(())
    }
}

impl<'s> WorkgroupTile<'s> {
    /// The element of an operand at a line of the tile and a depth of the slice.
    ///
    /// A line past the operand's last reads another, and the epilogue drops its sums.
    pub fn element(&self, operand: &Operand, line: Index<'s>, k: Index<'s>) -> Element<'s> {
        let first_line = match operand.factor {
            Factor::A => self.first_row,
            Factor::B => self.first_column,
        };
        let line = (first_line + line).clamped(operand.line_count).at;
        Element { batch: self.batch, line, k: self.first_k + k }
    }

    /// Calls `epilogue` on the sums from a row and a quad of columns of the tile.
    pub fn finish(
        &self,
        epilogue: Function<'s>,
        row: Index<'s>,
        quad: Index<'s>,
        sums: &[Val<'s>],
    ) {
        let row = (self.first_row + row).hint("row");
        let quad = (self.first_column / 4 + quad).hint("quad");
        epilogue.run(&[&[self.matrix.val(), row.val(), quad.val()], sums].concat());
    }
}

#[test]
fn a_product_whose_slices_cannot_be_held_is_refused_and_not_summed_less_accurately() {
    use crate::{Family, Job, Target};
    use gradloom_ir::{Contraction, Graph, Type};

    let lower = |lines: usize| {
        let operand = Type::new(DType::U8, &[lines, 20_000]);
        let region = Graph::function(&[operand.clone(), operand], |_, x| {
            vec![x[0].cast(DType::F32).dot(Contraction::matmul(2, true), x[1].cast(DType::F32))]
        });
        let region = &region.unwrap();
        let target = &Target::WEBGPU;
        Family::Tiles.lower(Job {
            region,
            has_outliers: false,
            target,
            in_place: &[],
            choice: 0,
            varying: None,
        })
    };
    // One binding holds two slices of the first result, and only one of the second.
    assert_eq!(lower(4000).unwrap().scratch, [2 * 4000 * 4000 * 4]);
    assert!(matches!(lower(4100), Err(Refusal::Unsupported(_))));
}
