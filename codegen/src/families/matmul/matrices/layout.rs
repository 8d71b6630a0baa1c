//! How a product is shared out among workgroups and subgroups.

use super::Form;
use crate::families::halves;
use crate::families::matmul::Product;
use crate::work::{CORES, THREADS, Work};

/// Matrix units round toward zero, and a sum of like terms loses 1e-7 of itself for each product in a row.
const LONGEST_CHAIN: usize = 48;
/// The most terms under one scale.
const DEEPEST: usize = 1 << 14;
/// The most steps of a split product. Ordinary additions of equal terms each lose up to 2e-8 of their sum.
const MOST_STEPS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub form: Form,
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
const CANDIDATES: usize = 7;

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

    /// The rows, and the quads in each, of one half of one step of an operand.
    pub fn staged(self, side: usize, runs_deep: bool) -> [usize; 2] {
        if runs_deep { [self.sides()[side], self.depth() / 4] } else { [self.depth(), self.sides()[side] / 4] }
    }

    pub fn stride(self, width: usize) -> usize {
        halves::stride(width, self.form.halves())
    }

    fn fits(self, product: &Product, workgroup_bytes: usize) -> bool {
        let (threads, matrix) = (self.threads(), self.side * self.side);
        let staged = [0, 1].map(|side| self.staged(side, product.operands[side].runs_deep));
        let scales = if self.is_scaled() { 8 * (self.sides()[0] + self.sides()[1]) + 16 } else { 0 };
        let bytes: usize = staged.iter().map(|&[height, width]| 8 * height * self.stride(width)).sum();
        threads <= THREADS
            && (matrix / 4).is_multiple_of(self.subgroup)
            && staged
                .iter()
                .all(|[height, width]| (height * width).is_multiple_of(threads) && threads.is_multiple_of(*width))
            && bytes + scales + threads / self.subgroup * matrix * 4 <= workgroup_bytes
    }

    /// A guess at the time in nanoseconds, given the shape's time in [`SHAPES`].
    fn cost(self, product: &Product, time: usize) -> usize {
        let [rows, columns] = self.sides();
        let groups = product.batch * product.rows.div_ceil(rows) * product.columns.div_ceil(columns) * self.parts;
        let steps = product.depth.div_ceil(self.depth() * self.parts);
        // Starting and finishing a tile takes about as long as 64 terms.
        let tile = time * rows * columns * (steps * self.depth() + 64) / 53_687;
        let combining = if self.parts > 1 { 3000 + product.elements() * self.parts / 300 } else { 0 };
        (tile * groups.div_ceil(CORES)).max(2000 + 700 * steps) + combining
    }
}

/// The layouts that fit, the likely fastest first.
pub fn candidates(work: &Work<'_>, product: &Product, form: Form, side: usize, subgroup: usize) -> Vec<Layout> {
    let layout = |&(teams, own, deep, times): &Shape| {
        let deepest = if form == Form::Split { MOST_STEPS * deep * side } else { DEEPEST };
        let layouts = product.part_counts(work, deepest).map(|parts| {
            let chain = 3 * product.depth.div_ceil(parts * side);
            // Unsplit operands, or their result, are rounded far more coarsely than any chain drifts.
            let adds_outside = form == Form::Split && chain > LONGEST_CHAIN;
            let layout = Layout { form, side, subgroup, teams, own, deep, parts, adds_outside };
            (layout.cost(product, times[usize::from(form != Form::Split)]), layout)
        });
        layouts.min_by_key(|layout| layout.0)
    };
    let fits = |(_, layout): &(usize, Layout)| layout.fits(product, work.job.target.workgroup_bytes);
    let shapes = if work.job.target.is_software { EMULATED_SHAPES } else { SHAPES };
    let mut layouts: Vec<_> = shapes.iter().filter_map(layout).filter(fits).collect();
    layouts.sort_by_key(|layout| layout.0);
    layouts.into_iter().take(CANDIDATES).map(|layout| layout.1).collect()
}
