//! A subgroup's products of its fragments and a shared block, on matrix units.

use super::exchange::{FragmentExchange, LeftFragments};
use super::shared_block::SharedBlock;
use super::tiling::SubgroupTiling;
use crate::families::flash::problem::Problem;
use crate::families::halves::{self, DEEPEST_ROUNDED_SUM, LONGEST_CHAIN, SPLIT_PRODUCTS};
use crate::shader::{Kind, Role, Shader, Ty, Val, Var};

/// The columns of fragments whose block sums are made together, before they join the totals. More
/// would take registers, and fewer would leave each multiplication waiting for the last.
const COLUMNS_AT_ONCE: usize = 2;

#[derive(Clone, Copy)]
pub struct Multiplier<'s> {
    /// A fragment of zeros.
    zero: Val<'s>,
    queries_are_resident: bool,
}

impl<'s> Multiplier<'s> {
    pub fn new(shader: &'s Shader, problem: &Problem, tiling: SubgroupTiling) -> Self {
        let zero = shader.construct(Ty::Matrix(Kind::F32, tiling.units.side, Role::C), &[]);
        Multiplier { zero, queries_are_resident: problem.queries_are_resident() }
    }

    /// The fragments of a product with so many `columns` of fragments, by row and then by column.
    pub fn multiply(
        self,
        left: &[LeftFragments<'s>],
        right: SharedBlock<'s>,
        columns: usize,
    ) -> Vec<Vec<Val<'s>>> {
        self.multiply_add(left, right, 0, vec![vec![self.zero; columns]; left.len()])
    }

    /// Adds the product to `sums`, which are its columns from `first_column`. Each fragment of
    /// `right` is loaded once, for all the rows.
    fn multiply_add(
        self,
        left: &[LeftFragments<'s>],
        right: SharedBlock<'s>,
        first_column: usize,
        mut sums: Vec<Vec<Val<'s>>>,
    ) -> Vec<Vec<Val<'s>>> {
        for depth in 0..left[0].len() {
            for column in 0..sums[0].len() {
                let right_halves = right.fragment(depth, first_column + column);
                for (row_sums, fragments) in sums.iter_mut().zip(left) {
                    let pairs = self.pairs(&fragments[depth], &right_halves).into_iter();
                    let add = |sum, pair| halves::multiply_add(sum, pair).hint("accumulator");
                    let sum = pairs.fold(row_sums[column], add);
                    row_sums[column] = self.zero.shader.define("accumulator", sum);
                }
            }
        }
        sums
    }

    /// The pairs of halves to multiply, each with the left one first.
    ///
    /// Their order goes by query and key, not by left and right, so that attention and all its
    /// gradients round a score in the same way.
    fn pairs(self, left: &[Val<'s>], right: &[Val<'s>]) -> Vec<[Val<'s>; 2]> {
        if self.queries_are_resident {
            halves::pairs(left, right)
        } else {
            halves::pairs(right, left).into_iter().map(|[right, left]| [left, right]).collect()
        }
    }
}

/// A subgroup's rows of a result, as fragments that last through the main loop.
pub struct Sums<'s> {
    multiplier: Multiplier<'s>,
    /// By row and then by column.
    pub fragments: Vec<Vec<Var<'s>>>,
    /// Whether each block sums from zero and joins the total by an ordinary addition, which rounds
    /// better than the matrix unit's.
    adds_outside: bool,
}

impl<'s> Sums<'s> {
    pub fn new(multiplier: Multiplier<'s>, problem: &Problem, tiling: SubgroupTiling) -> Self {
        let zero = multiplier.zero;
        let side = tiling.units.side;
        let columns = problem.summed.map_or(0, |summed| tiling.padded_width(summed) / side);
        let row = |_| (0..columns).map(|_| zero.shader.var("sum", zero)).collect();
        let rows = problem.streamed_rows().nominal();
        let adds_outside = match tiling.halves {
            1 => rows > DEEPEST_ROUNDED_SUM,
            _ => SPLIT_PRODUCTS * rows.div_ceil(side) > LONGEST_CHAIN,
        };
        Sums {
            multiplier,
            fragments: (0..tiling.shape.row_fragments).map(row).collect(),
            adds_outside,
        }
    }

    /// Adds a block's rows of the summed operand, times their `weights`.
    pub fn add(&self, weights: &[LeftFragments<'s>], summed: SharedBlock<'s>) {
        let columns = self.fragments[0].len();
        let at_once = if self.adds_outside { COLUMNS_AT_ONCE } else { columns };
        for first in (0..columns).step_by(at_once) {
            let totals = || self.fragments.iter().map(|row| row[first..].iter().take(at_once));
            let start = |total: &Var<'s>| match self.adds_outside {
                true => self.multiplier.zero,
                false => total.get(),
            };
            let starts = totals().map(|row| row.map(start).collect()).collect();
            let sums = self.multiplier.multiply_add(weights, summed, first, starts);
            for (total, sum) in totals().flatten().zip(sums.concat()) {
                total.update(|total| if self.adds_outside { total + sum } else { sum });
            }
        }
    }

    /// Multiplies each row, with a factor for each of this thread's.
    pub fn scale_rows(&self, exchange: &FragmentExchange<'s>, factors: &[Val<'s>]) {
        for (row, factors) in self.fragments.iter().zip(factors.chunks(exchange.rows.len())) {
            row.iter().for_each(|fragment| exchange.scale_rows(fragment, factors));
        }
    }
}
