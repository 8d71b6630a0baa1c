//! The blocks that a mask or a bias lets a tile skip, found as the kernel starts.
//!
//! Exported models spell causality and padding as a mask, or as a bias of a huge negative number.
//! So a tile of queries looks for the last block of keys with a weight that may not be zero, and a
//! tile of keys for the first such block of queries. That reads only the mask and the bias.
//! Attention itself also leaves out the first blocks of keys, if a mask hides them.
//!
//! A visible score has a weight of zero if it lies so far below its row's greatest that the
//! exponential underflows. That is sure if
//!
//! ```text
//! bias + reach < floor - UNDERFLOW
//! ```
//!
//! where the *reach* bounds the magnitude of any scaled product in the row, and the *floor* is at
//! most the row's greatest score. An infinity or a NaN in any of them means that nothing is sure.

use super::columns::ColumnMaxima;
use super::exchange::{FragmentExchange, RowQuads};
use super::tiling::SubgroupTiling;
use crate::evaluate::Evaluator;
use crate::families::flash::causal::BlockRange;
use crate::families::flash::hidden::{End, is_worth_a_search};
use crate::families::flash::problem::Problem;
use crate::families::flash::scores::{Recalled, RowPair, Score, bias_alone};
use crate::families::team::tree;
use crate::shader::{Index, Kind, Val};

/// `exp` of anything below minus this rounds to zero in f32.
const UNDERFLOW: f32 = 104.0;
/// The share by which the floor is lowered and the reach raised, for the roundings in a score.
const SLACK: f32 = 1.0 / 256.0;

/// Whether a kernel looks for blocks to skip.
pub fn searches(problem: &Problem, is_software: bool) -> bool {
    (problem.bias.is_some() || problem.mask.is_some()) && is_worth_a_search(problem, is_software)
}

/// One thread's part in the search. It tests the scores that it would compute.
pub struct Search<'a, 's> {
    pub values: &'a Evaluator<'s>,
    pub problem: &'a Problem,
    pub tiling: SubgroupTiling,
    pub exchange: &'a FragmentExchange<'s>,
    pub batch: Index<'s>,
    /// The thread's resident rows.
    pub rows: &'a [Index<'s>],
}

impl<'s> Search<'_, 's> {
    /// The reach of each row, from the thread's quads of it and the streamed factor's maxima.
    pub fn reaches(&self, resident: &[RowQuads<'s>], streamed: ColumnMaxima<'s>) -> Vec<Val<'s>> {
        let shader = self.values.shader;
        shader.comment("Bound the magnitude of each row's scaled products.");
        let maxima = (0..resident[0].len()).map(|at| streamed.quad(self.exchange.column_quad(at)));
        let maxima = Vec::from_iter(maxima);
        let scale = self.problem.attention.scale.to_f64().abs() as f32 * (1.0 + SLACK);
        let add = |a: Val<'s>, b: Val<'s>| (a + b).hint("bound");
        let reach = |quads: &RowQuads<'s>| {
            let terms = quads.iter().zip(&maxima).map(|(quad, &greatest)| quad.abs() * greatest);
            let own = tree(&tree(&Vec::from_iter(terms), &add).lanes(), &add);
            let bound = self.exchange.team.combine("bound", own, add);
            shader.define("reach", bound * shader.float(scale).opaque())
        };
        resident.iter().map(reach).collect()
    }

    /// What is left of `blocks` for the whole workgroup. Without a bias there are no `reaches`.
    pub fn needed(&self, blocks: BlockRange<'s>, reaches: Option<Vec<Val<'s>>>) -> BlockRange<'s> {
        let shader = self.values.shader;
        let all_blocks = self.problem.streamed_rows().div_ceil(self.tiling.block_rows());
        let floors = reaches.as_ref().filter(|_| !self.problem.is_gradient());
        let floors = floors.map(|reaches| self.floors_in_first_block(reaches));
        let is_visible = |_, pair| bias_alone(self.values, self.problem, pair).is_visible;
        let counts = |row: usize, pair: RowPair<'s>| {
            let Score { value: bias, is_visible } = bias_alone(self.values, self.problem, pair);
            let Some(reaches) = &reaches else { return is_visible };
            let floor = floors.as_ref().map_or_else(|| self.saved_floor(pair), |all| all[row]);
            let lowered = floor - floor.abs() * shader.float(SLACK) - shader.float(UNDERFLOW);
            let limit = (lowered.hint("lowered") - reaches[row]).hint("limit");
            is_visible & !is_negative(bias - limit)
        };
        let end = if self.problem.queries_are_resident() { End::Last } else { End::First };
        let blocks = blocks.trimmed(end, all_blocks, |block| self.any(block, &counts));
        match self.problem.mask.is_some() && !self.problem.is_gradient() {
            true => blocks.trimmed(End::First, all_blocks, |block| self.any(block, &is_visible)),
            false => blocks,
        }
    }

    /// Whether `test` holds for any of the thread's rows and pairs in a block.
    fn any(&self, block: Index<'s>, test: &impl Fn(usize, RowPair<'s>) -> Val<'s>) -> Val<'s> {
        let all = (0..self.rows.len())
            .flat_map(|row| self.pairs(row, block).map(move |pair| test(row, pair)));
        tree(&Vec::from_iter(all), &|a, b| (a | b).hint("counts"))
    }

    /// The thread's pairs in one of its rows and one block.
    fn pairs(&self, row: usize, block: Index<'s>) -> impl Iterator<Item = RowPair<'s>> {
        let quads = (0..self.tiling.shape.block_fragments).map(|at| self.exchange.column_quad(at));
        let start = block * self.tiling.block_rows();
        let streamed = quads.flat_map(move |quad| (0..4).map(move |lane| start + quad * 4 + lane));
        streamed.map(move |streamed| RowPair {
            batch: self.batch,
            resident: self.rows[row],
            streamed,
        })
    }

    /// For each row, the least that its greatest score in the first block can be.
    fn floors_in_first_block(&self, reaches: &[Val<'s>]) -> Vec<Val<'s>> {
        let shader = self.values.shader;
        let visible_bias = |pair| {
            let Score { value, is_visible } = bias_alone(self.values, self.problem, pair);
            is_visible.select(value, shader.float(f32::NEG_INFINITY))
        };
        let floor = |(row, &reach): (usize, &Val<'s>)| {
            let biases = Vec::from_iter(self.pairs(row, shader.index(0)).map(visible_bias));
            let own = tree(&biases, &|a, b| a.max(b).hint("bias"));
            shader.define("floor", self.exchange.team.combine("bias", own, Val::max) - reach)
        };
        reaches.iter().enumerate().map(floor).collect()
    }

    /// A gradient's floor is the saved maximum. It is NaN if zero times what multiplies a weight
    /// is.
    fn saved_floor(&self, pair: RowPair<'s>) -> Val<'s> {
        let query = if self.problem.queries_are_resident() { pair.resident } else { pair.streamed };
        let Recalled { row_max, inverse_sum, overlap } =
            Recalled::load(self.values, self.problem, self.batch, query);
        let zero = self.values.shader.float(0.0).opaque().hint("zero");
        (inverse_sum + overlap).fma(zero, row_max).hint("floor")
    }
}

/// Whether a float has its sign set and is no NaN. It goes by the bits, as a driver may turn a
/// comparison round.
fn is_negative(value: Val<'_>) -> Val<'_> {
    let minus_infinity = value.shader.literal(Kind::I32, f32::NEG_INFINITY.to_bits());
    value.bitcast(Kind::I32).compare("<=", minus_infinity)
}
