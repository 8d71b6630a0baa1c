//! Dividing a product's result into rectangles, so that threads get equal shares.
//!
//! Each task packs its columns of the right operand and reads its rows of the left one, so a narrow
//! or a low task repeats work that a large one does once. The shape is the one under which the
//! busiest thread is expected to finish first.

use super::Part;
use super::tile::{TILE_ROWS, WIDEST_PANEL};
use crate::backend::cpu::stage::piece;
use crate::backend::cpu::vector::MOST_LANES;

/// The time to pack an element, in multiply-adds.
const PACKING: usize = 12;
/// The time to read an element of the left operand where it lies, in multiply-adds.
const READING: usize = 4;
/// Columns that fill no whole panel run at about this share of the speed.
const NARROW_SPEED: f64 = 0.8;

/// What bounds the tasks of a product.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub most_rows: usize,
    /// It is a whole number of the widest vectors.
    pub most_columns: usize,
    /// Whether the left operand is packed too.
    pub packs_rows: bool,
}

/// The tasks of a product.
#[derive(Clone, Copy)]
pub struct Tasks {
    bounds: Bounds,
    height: usize,
    width: usize,
}

impl Tasks {
    pub fn new(bounds: Bounds, threads: usize) -> Tasks {
        let Bounds { rows, most_rows, most_columns, .. } = bounds;
        let fewest = rows.div_ceil(most_rows);
        let heights = (fewest..fewest + 2 * threads)
            .map(|parts| rows.div_ceil(parts).next_multiple_of(TILE_ROWS).min(most_rows));
        let shapes = heights.flat_map(|height| {
            let widths = (1..=most_columns / MOST_LANES).rev().map(|vectors| vectors * MOST_LANES);
            widths.map(move |width| Tasks { bounds, height, width })
        });
        let best = shapes.min_by(|a, b| a.time(threads).total_cmp(&b.time(threads)));
        best.expect("a product has rows and columns")
    }

    /// The busiest thread's multiply-adds for each step of the depth, or work that takes as long.
    fn time(&self, threads: usize) -> f64 {
        let Bounds { batches, rows, columns, packs_rows, .. } = self.bounds;
        let per_row = if packs_rows { PACKING } else { READING };
        let task = |height: usize, width: usize| {
            let width = width.next_multiple_of(MOST_LANES);
            let narrow = width % WIDEST_PANEL;
            let lanes = (width - narrow) as f64 + narrow as f64 / NARROW_SPEED;
            height as f64 * lanes + (PACKING * width + per_row * height) as f64
        };
        let strip = |height: usize| {
            let last = columns % self.width;
            (columns / self.width) as f64 * task(height, self.width)
                + if last > 0 { task(height, last) } else { 0.0 }
        };
        let last = rows % self.height;
        let batch = (rows / self.height) as f64 * strip(self.height)
            + if last > 0 { strip(last) } else { 0.0 };
        // Threads take whole tasks. With many, they even out to within half of one.
        let largest = task(self.height.min(rows), self.width.min(columns));
        let in_rounds = self.count().div_ceil(threads) as f64 * largest;
        let slack = if threads > 1 { largest / 2.0 } else { 0.0 };
        in_rounds.min(batches as f64 * batch / threads as f64 + slack)
    }

    pub fn count(&self) -> usize {
        let Bounds { batches, rows, columns, .. } = self.bounds;
        batches * rows.div_ceil(self.height) * columns.div_ceil(self.width)
    }

    /// A thread takes consecutive tasks. Those share their part of the larger operand, so that no
    /// two threads read the same part of it.
    pub fn part(&self, task: usize) -> Part {
        let Bounds { rows, columns, .. } = self.bounds;
        let down = rows.div_ceil(self.height);
        let across = columns.div_ceil(self.width);
        let (row, column) = match rows > columns {
            true => (task / across % down, task % across),
            false => (task % down, task / down % across),
        };
        Part {
            batch: task / (down * across),
            rows: piece(rows, self.height, row),
            columns: piece(columns, self.width, column),
        }
    }
}
