//! How a product is shared out among workgroups and subgroups.

use super::Form;
use crate::families::halves;
use crate::families::matmul::{Operand, Product};
use crate::work::{CORES, THREADS, Work};
use std::fmt;

/// Matrix units round toward zero, and a sum of like terms loses 1e-7 of itself for each product in a row.
const LONGEST_CHAIN: usize = 48;
/// The most terms under one scale.
const DEEPEST: usize = 1 << 14;
/// The most steps of a split product. Ordinary additions of equal terms each lose up to 2e-8 of their sum.
const MOST_STEPS: usize = 256;

/// The most bytes of one converted operand. A larger one would set a program's peak memory.
const LARGEST_CONVERTED: usize = 512 << 20;

/// What is done to the operands before the product's own kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Feed {
    Direct,
    /// Both are measured, and these are converted too.
    Measured([bool; 2]),
}

const FEEDS: [Feed; 5] = [
    Feed::Direct,
    Feed::Measured([true, true]),
    Feed::Measured([false, true]),
    Feed::Measured([true, false]),
    Feed::Measured([false, false]),
];

impl Feed {
    pub fn converts(self, side: usize) -> bool {
        matches!(self, Feed::Measured(converted) if converted[side])
    }
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Feed::Measured(converted) = self else { return Ok(()) };
        let [rows, columns] = converted.map(|is_converted| if is_converted { "converted" } else { "measured" });
        write!(f, ", rows {rows}, columns {columns}")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub form: Form,
    pub feed: Feed,
    /// The side of a matrix.
    pub side: usize,
    pub subgroup: usize,
    /// The subgroups of a workgroup, down and across.
    pub teams: [usize; 2],
    /// The matrices of a subgroup, down and across.
    pub own: [usize; 2],
    /// The matrices of a step along the depth.
    pub deep: usize,
    /// The parts that the depth is cut into.
    pub parts: usize,
    /// Whether each step starts from zero, and is added to the sums by an ordinary addition.
    pub adds_outside: bool,
}

/// Teams, own matrices and depth, then the relative time for each term when operands are split and when they are not.
type Shape = ([usize; 2], [usize; 2], usize, [usize; 2]);

/// The times are tens of microseconds for a product of side 4096 on an H100.
const SHAPES: &[Shape] = &[
    ([4, 2], [2, 4], 2, [175, 73]),
    ([2, 4], [4, 2], 2, [180, 74]),
    ([2, 2], [4, 4], 2, [400, 57]),
    ([2, 2], [4, 4], 4, [500, 58]),
    ([2, 4], [4, 4], 2, [400, 60]),
    ([2, 2], [4, 4], 1, [300, 60]),
    ([4, 2], [2, 3], 2, [190, 78]),
    ([2, 2], [4, 3], 2, [400, 61]),
    ([2, 2], [3, 3], 2, [230, 68]),
    ([2, 2], [2, 4], 1, [215, 75]),
    ([2, 4], [2, 2], 2, [225, 75]),
    ([4, 2], [2, 2], 2, [235, 82]),
    ([2, 2], [2, 2], 2, [230, 95]),
    ([2, 2], [2, 2], 1, [240, 98]),
    ([2, 4], [1, 1], 4, [400, 200]),
    ([2, 2], [1, 1], 4, [450, 240]),
    ([1, 4], [1, 1], 4, [600, 300]),
];
/// An emulator takes a good part of a second to compile each multiplication.
const EMULATED_SHAPES: &[Shape] = &[
    ([2, 2], [1, 1], 1, [1, 1]),
    ([2, 2], [1, 1], 2, [1 << 16; 2]),
    ([2, 2], [2, 1], 1, [1 << 16; 2]),
    ([4, 2], [1, 2], 1, [1 << 16; 2]),
];
/// How many layouts the tuner gets to try.
const CANDIDATES: usize = 6;

impl Layout {
    pub fn sides(self) -> [usize; 2] {
        [0, 1].map(|side| self.teams[side] * self.own[side] * self.side)
    }

    pub fn depth(self) -> usize {
        self.deep * self.side
    }

    pub fn threads(self) -> usize {
        self.teams[0] * self.teams[1] * self.subgroup
    }

    pub fn is_scaled(self) -> bool {
        self.form != Form::Plain
    }

    /// Whether workgroup memory has a row for each line of an operand, and not for each depth.
    pub fn runs_deep(self, side: usize, operand: &Operand) -> bool {
        operand.runs_deep || self.feed.converts(side)
    }

    /// The rows, and the quads in each, that are read for one step of an operand.
    pub fn moved(self, side: usize, runs_deep: bool) -> [usize; 2] {
        let [height, width] = self.staged(side, runs_deep);
        [height, if self.feed.converts(side) { width * self.form.halves() } else { width }]
    }

    /// The rows, and the quads in each, of one half of one step of an operand.
    pub fn staged(self, side: usize, runs_deep: bool) -> [usize; 2] {
        if runs_deep { [self.sides()[side], self.depth() / 4] } else { [self.depth(), self.sides()[side] / 4] }
    }

    pub fn stride(self, width: usize) -> usize {
        halves::stride(width, self.form.halves())
    }

    fn fits(self, product: &Product, workgroup_bytes: usize) -> bool {
        let (threads, matrix) = (self.threads(), self.side * self.side);
        let runs_deep = |side| self.runs_deep(side, &product.operands[side]);
        let (staged, moved) = (
            [0, 1].map(|side| self.staged(side, runs_deep(side))),
            [0, 1].map(|side| self.moved(side, runs_deep(side))),
        );
        let scales = if self.is_scaled() { 8 * (self.sides()[0] + self.sides()[1]) + 16 } else { 0 };
        let bytes: usize = staged.iter().map(|&[height, width]| 8 * height * self.stride(width)).sum();
        threads <= THREADS
            && (matrix / 4).is_multiple_of(self.subgroup)
            && (0..2).all(|side| self.converted_bytes(product, side) <= LARGEST_CONVERTED)
            && moved
                .iter()
                .all(|[height, width]| (height * width).is_multiple_of(threads) && threads.is_multiple_of(*width))
            && bytes + scales + threads / self.subgroup * matrix * 4 <= workgroup_bytes
    }

    fn converted_bytes(self, product: &Product, side: usize) -> usize {
        let elements = product.batch * product.operands[side].lines() * product.depth;
        if self.feed.converts(side) { 2 * self.form.halves() * elements } else { 0 }
    }

    /// A guess at the time in nanoseconds, given the shape's times in [`SHAPES`].
    fn cost(self, product: &Product, [split, plain]: [usize; 2]) -> usize {
        let [raw, converted] = match self.form {
            Form::Plain => [plain; 2],
            Form::Rounded => [split * 85 / 100, plain],
            Form::Split => [split, split * 88 / 100],
        };
        let time = (0..2).map(|side| if self.feed.converts(side) { converted } else { raw }).sum::<usize>() / 2;
        let [rows, columns] = self.sides();
        let groups = product.batch * product.rows.div_ceil(rows) * product.columns.div_ceil(columns) * self.parts;
        let steps = product.depth.div_ceil(self.depth() * self.parts);
        // Starting and finishing a tile takes about as long as 64 terms.
        let tile = time * rows * columns * (steps * self.depth() + 64) / 53_687;
        let combining = if self.parts > 1 { 3000 + product.elements() * self.parts / 300 } else { 0 };
        let multiplying = (tile * groups.div_ceil(CORES)).max(2000 + 700 * steps);
        let read = 4 * product.batch * (product.rows + product.columns) * product.depth;
        let passes = 7000 + (read + self.converted_bytes(product, 0) + self.converted_bytes(product, 1)) / 2400;
        // Wrong guesses double the time, and gradients have the outliers that cause them.
        multiplying + combining + if self.feed == Feed::Direct { multiplying / 10 } else { passes }
    }
}

/// The layouts that fit, the likely fastest first.
pub fn candidates(work: &Work<'_>, product: &Product, form: Form, side: usize, subgroup: usize) -> Vec<Layout> {
    let target = work.job.target;
    let layout = |(&(teams, own, deep, times), &feed): (&Shape, &Feed)| {
        let deepest = if form == Form::Split { MOST_STEPS * deep * side } else { DEEPEST };
        let layouts = product.part_counts(work, deepest).map(|parts| {
            let chain = 3 * product.depth.div_ceil(parts * side);
            // Unsplit operands, or their result, are rounded far more coarsely than any chain drifts.
            let adds_outside = form == Form::Split && chain > LONGEST_CHAIN;
            let layout = Layout { form, feed, side, subgroup, teams, own, deep, parts, adds_outside };
            (layout.cost(product, times), layout)
        });
        layouts.min_by_key(|layout| layout.0).filter(|(_, layout)| layout.fits(product, target.workgroup_bytes))
    };
    let feeds = if form == Form::Plain { &FEEDS[..1] } else { &FEEDS[..] };
    let mut layouts: Vec<_> = match target.is_software {
        true => EMULATED_SHAPES.iter().zip(feeds.iter().cycle()).filter_map(layout).collect(),
        false => {
            SHAPES.iter().flat_map(|shape| feeds.iter().map(move |feed| (shape, feed))).filter_map(layout).collect()
        }
    };
    layouts.sort_by_key(|layout| layout.0);
    let layouts = Vec::from_iter(layouts.into_iter().map(|layout| layout.1));
    if std::env::var("XALL").is_ok() {
        let few = |feed: &Feed| {
            Vec::from_iter(layouts.iter().copied().filter(|layout| layout.feed == *feed).take(
                if feed.converts(0) && feed.converts(1) {
                    8
                } else if *feed == Feed::Direct {
                    3
                } else {
                    1
                },
            ))
        };
        return layouts.first().copied().into_iter().chain(feeds.iter().flat_map(few)).collect();
    }
    let Some(feed) = layouts.first().map(|layout| layout.feed).filter(|_| !target.is_software) else { return layouts };
    // The tuner's samples have no outliers, so it may choose to measure, but never to guess.
    let alike = layouts.iter().filter(|layout| layout.feed == feed).take(CANDIDATES);
    alike.chain(layouts.iter().find(|layout| layout.feed != feed && layout.feed == FEEDS[1])).copied().collect()
}
