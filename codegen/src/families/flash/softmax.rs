//! The online softmax: a softmax over scores that arrive a block at a time.
//!
//! ```text
//! for each block of a row's scores:
//!     new_max = max(row_max, the block's scores)
//!     rescale = exp(row_max - new_max)       the caller multiplies its sums by this too
//!     weights = exp(scores - new_max)
//!     row_sum = row_sum * rescale + sum(weights)
//!     row_max = new_max
//! the caller multiplies its sums by 1 / row_sum
//! ```
//!
//! See Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018),
//! arXiv:1805.02867.
//!
//! A team of threads shares a row's scores. It agrees on the maximum in every block, but each
//! thread keeps its own part of the sum until the end.

use super::problem::Problem;
use super::scores::Score;
use crate::evaluate::binary;
use crate::families::team::{Team, tree};
use crate::shader::{Kind, Lanes, Val, pack, quad_of, vector, vectorised};
use gradloom_ir::{Binary, DType};
use std::array;

/// The running maximum starts finite, so that a block of hidden scores gives `exp(-inf - finite)`,
/// which is zero, and not `exp(-inf + inf)`, which is NaN.
pub const INITIAL_MAX: f32 = f32::MIN;

/// One thread's state. A quad of scores is one key of four queries, and each field has a value for
/// each of those.
pub struct OnlineSoftmax<'a, 's> {
    team: &'a Team<'s>,
    /// Whether the maximum is itself a result, and so must not drop NaN as WGSL's `max` does.
    reports_max: bool,
    row_max: Lanes<'s>,
    /// This thread's part of the sum of exponentials.
    row_sum: Lanes<'s>,
    /// Whether this thread has met a visible score.
    has_seen: Lanes<'s>,
}

/// What [`OnlineSoftmax::absorb`] makes of a block.
pub struct Absorbed<'s> {
    /// A quad of unnormalised weights for each quad of scores.
    pub weights: Vec<Val<'s>>,
    /// The quad that multiplies whatever was summed with earlier weights.
    pub rescale: Val<'s>,
}

/// The statistics of each lane's whole row.
struct Totals<'s> {
    row_max: Vec<Val<'s>>,
    inverse_sum: Vec<Val<'s>>,
}

impl<'a, 's> OnlineSoftmax<'a, 's> {
    pub fn new(team: &'a Team<'s>, problem: &Problem) -> Self {
        let shader = team.member().shader();
        OnlineSoftmax {
            team,
            reports_max: problem.summed.is_none(),
            row_max: shader.vars("row_max", &[shader.float(INITIAL_MAX); 4]),
            row_sum: shader.vars("row_sum", &[shader.float(0.0); 4]),
            has_seen: shader.vars("has_seen", &[shader.truth(false); 4]),
        }
    }

    /// Takes this thread's quads of one block's scores.
    pub fn absorb(&self, scores: &[[Score<'s>; 4]]) -> Absorbed<'s> {
        let shader = scores[0][0].value.shader;
        shader.comment("Online softmax: mask the scores, and raise each row's maximum.");
        self.has_seen.update(|lane, has_seen| {
            scores.iter().fold(has_seen, |has_seen, quad| has_seen | quad[lane].is_visible)
        });
        let hidden = shader.float(f32::NEG_INFINITY).hint("minus_infinity");
        let mask = |score: Score<'s>| score.is_visible.select(score.value, hidden);
        let masked: Vec<Val<'s>> =
            scores.iter().map(|quad| shader.define("masked", pack(quad.map(mask)))).collect();

        let max = |a, b| self.max(a, b);
        let old_max = self.row_max.get();
        let thread_max: [Val<'s>; 4] = array::from_fn(|lane| {
            masked.iter().map(|quad| quad.lane(lane)).fold(old_max[lane], max)
        });
        let new_max = self.team.combine_lanes("new_max", &thread_max, max);

        shader.comment("Exponentiate, and rescale what was summed under the old maximum.");
        let exponential = |stem, quad: &[Val<'s>]| {
            shader.define(stem, quad_of(|lane| (quad[lane] - new_max[lane]).builtin("exp", &[])))
        };
        let rescale = exponential("rescale", &old_max);
        let weights: Vec<Val<'s>> =
            masked.iter().map(|quad| exponential("weight", &quad.lanes())).collect();
        self.row_max.update(|lane, _| new_max[lane]);
        self.row_sum.update(|lane, row_sum| {
            let terms: Vec<Val<'s>> = weights.iter().map(|quad| quad.lane(lane)).collect();
            row_sum.fma(rescale.lane(lane), tree(&terms, &|a, b| a + b).hint("block_sum"))
        });
        Absorbed { weights, rescale }
    }

    /// For each lane, a quad that starts with its row's maximum and one over its sum.
    pub fn statistics(&self) -> [Val<'s>; 4] {
        let Totals { row_max, inverse_sum } = self.totals();
        array::from_fn(|lane| {
            vector(&[row_max[lane], inverse_sum[lane], inverse_sum[lane], inverse_sum[lane]])
        })
    }

    /// The quad of one over each lane's row sum. It is zero for a row that is wholly hidden.
    pub fn normalisers(&self) -> Val<'s> {
        let inverse_sum = self.totals().inverse_sum;
        let shader = inverse_sum[0].shader;
        let as_word = |has_seen: Val<'s>| has_seen.select(shader.word(1), shader.word(0));
        let thread_has_seen: Vec<Val<'s>> = self.has_seen.get().into_iter().map(as_word).collect();
        let row_has_seen = self.team.combine_lanes("seen", &thread_has_seen, |a, b| a | b);
        let zero = shader.float(0.0).opaque();
        let normalisers = quad_of(|lane| row_has_seen[lane].is(0).select(zero, inverse_sum[lane]));
        shader.define("normaliser", normalisers)
    }

    /// Adds up the team's parts of each sum. A row whose sum is zero gets -inf and NaN.
    fn totals(&self) -> Totals<'s> {
        let sums = self.team.combine_lanes("sum", &self.row_sum.get(), |a, b| a + b);
        let shader = sums[0].shader;
        let is_empty = |lane: usize| sums[lane].bitcast(Kind::U32).is(0).hint("is_empty");
        let running_max = self.row_max.get();
        let row_max: [Val<'s>; 4] = array::from_fn(|lane| {
            is_empty(lane)
                .select(shader.float(f32::NEG_INFINITY), running_max[lane])
                .hint("final_max")
        });
        let inverse_sum: [Val<'s>; 4] = array::from_fn(|lane| {
            let inverse = shader.float(1.0).infix("/", sums[lane]);
            is_empty(lane).select(shader.float(f32::NAN).hint("nan"), inverse).hint("inverse_sum")
        });
        Totals { row_max: vectorised(&row_max), inverse_sum: vectorised(&inverse_sum) }
    }

    fn max(&self, a: Val<'s>, b: Val<'s>) -> Val<'s> {
        let max = if self.reports_max { binary(Binary::Max, DType::F32, a, b) } else { a.max(b) };
        max.hint("thread_max")
    }
}
