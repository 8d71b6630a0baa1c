//! Bringing a block's weights into f16's range, at a scale that seldom changes.
//!
//! A row's sums stay in fragments, where a change of scale costs a trip through workgroup memory.
//! So each row keeps the scale that an earlier block gave it, which leaves room for weights that are
//! [`HEADROOM`] times as great. Only when a weight exceeds that does its subgroup raise the scales
//! of all its rows. With most operands that happens in the first block alone.
//!
//! In a softmax the scale is the *reference* that is subtracted from the scores, where the online
//! softmax has their running maximum. In a gradient it is a power of two.

use super::exchange::{FragmentExchange, RowQuads};
use super::product::Sums;
use super::scales::{SCALED_POWER, Scales, factor_into_f16, greatest_magnitude, power_above};
use crate::families::flash::scores::Score;
use crate::families::flash::softmax::INITIAL_MAX;
use crate::families::team::tree;
use crate::shader::{BOOL, Index, Kind, Shader, Val, Var, pack, vector};

/// How many times its row's scale a weight may be.
const HEADROOM: f32 = 256.0;
/// What a weight as great as its row's scale becomes. With the headroom, that fills f16's range.
const SCALED_WEIGHT: f32 = 128.0;
/// Undoes the scaling of a weight, and the `2^14` of the summed operand.
pub const UNSCALE_SUMS: f32 = 1.0 / (SCALED_WEIGHT * SCALED_POWER);

/// What must follow when the scales of a subgroup's rows rise.
#[derive(Clone, Copy)]
pub struct Rescaling<'a, 's> {
    pub exchange: &'a FragmentExchange<'s>,
    pub sums: &'a Sums<'s>,
    /// The main loop's trip. In the first the sums are still zero.
    pub trip: Index<'s>,
}

impl<'s> Rescaling<'_, 's> {
    /// If any thread of the subgroup has a row that `overflows`, runs `raise`, and multiplies the
    /// sums of each of this thread's rows by what that gives.
    fn when(self, overflows: impl Iterator<Item = Val<'s>>, raise: impl FnOnce() -> Vec<Val<'s>>) {
        let shader = self.trip.shader();
        let own = overflows.fold(shader.truth(false), |any, row| (any | row).hint("overflows"));
        let any = shader.define("overflows", shader.intrinsic("subgroupAny", BOOL, &[own]));
        shader.when(any, || {
            let factors = raise();
            shader.when(!self.trip.is_zero(), || self.sums.scale_rows(self.exchange, &factors));
        });
    }
}

/// The softmax of a thread's rows.
pub struct LazySoftmax<'s> {
    rows: Vec<SoftmaxRow<'s>>,
}

struct SoftmaxRow<'s> {
    /// What is subtracted from the scores. The whole team has the same.
    reference: Var<'s>,
    /// This thread's greatest score.
    greatest: Var<'s>,
    /// Its part of the sum of exponentials.
    total: Var<'s>,
    /// Whether it has met a visible score, if the row may have none.
    has_seen: Option<Var<'s>>,
}

/// What a whole row of a softmax comes to.
pub struct RowTotals<'s> {
    /// What multiplies its sums. It is zero if the row is wholly hidden.
    pub normaliser: Val<'s>,
    /// A quad that starts with its greatest score, and one over its sum of exponentials.
    pub statistics: Val<'s>,
}

impl<'s> LazySoftmax<'s> {
    pub fn new(shader: &'s Shader, rows: usize, may_hide_a_row: bool) -> Self {
        let row = |_| SoftmaxRow {
            reference: shader.var("reference", shader.float(INITIAL_MAX)),
            greatest: shader.var("row_max", shader.float(INITIAL_MAX)),
            total: shader.var("row_sum", shader.float(0.0)),
            has_seen: may_hide_a_row.then(|| shader.var("has_seen", shader.truth(false))),
        };
        LazySoftmax { rows: (0..rows).map(row).collect() }
    }

    /// The scaled weights of a block, from this thread's quads of scores in each of its rows.
    pub fn weights(
        &self,
        scores: &[Vec<[Score<'s>; 4]>],
        rescaling: Rescaling<'_, 's>,
    ) -> Vec<RowQuads<'s>> {
        let shader = rescaling.trip.shader();
        shader.comment("Mask the scores, and raise the references if one is far above its own.");
        let masked = Vec::from_iter(self.rows.iter().zip(scores).map(|(row, own)| row.mask(own)));
        let margin = shader.float(HEADROOM.ln());
        let overflows =
            |row: &SoftmaxRow<'s>| (row.greatest.get() - row.reference.get()).compare(">", margin);
        rescaling.when(self.rows.iter().map(overflows), || {
            self.rows.iter().map(|row| row.raise(rescaling.exchange)).collect()
        });
        shader.comment("Exponentiate.");
        self.rows.iter().zip(&masked).map(|(row, masked)| row.exponentials(masked)).collect()
    }

    /// The totals of each row. A row whose sum is zero has -inf and NaN for its statistics.
    pub fn totals(
        &self,
        exchange: &FragmentExchange<'s>,
        scales: &Scales<'s>,
    ) -> Vec<RowTotals<'s>> {
        self.rows.iter().map(|row| row.totals(exchange, scales)).collect()
    }
}

impl<'s> SoftmaxRow<'s> {
    /// The scores with minus infinity for the hidden ones. It raises the thread's greatest.
    fn mask(&self, scores: &[[Score<'s>; 4]]) -> RowQuads<'s> {
        let shader = scores[0][0].value.shader;
        if let Some(has_seen) = &self.has_seen {
            let all = scores.iter().flatten();
            has_seen.update(|seen| all.fold(seen, |seen, score| seen | score.is_visible));
        }
        let hidden = shader.float(f32::NEG_INFINITY).hint("minus_infinity");
        let mask = |score: Score<'s>| score.is_visible.select(score.value, hidden);
        let masked =
            Vec::from_iter(scores.iter().map(|quad| shader.define("masked", pack(quad.map(mask)))));
        let lanes = Vec::from_iter(masked.iter().flat_map(|quad| quad.lanes()));
        self.greatest.update(|old| old.max(tree(&lanes, &|a, b| a.max(b).hint("block_max"))));
        masked
    }

    /// Makes the row's greatest score its reference, and gives the factor for earlier sums.
    fn raise(&self, exchange: &FragmentExchange<'s>) -> Val<'s> {
        let new = exchange.team.combine("new_reference", self.greatest.get(), Val::max);
        let factor = new.shader.define("rescale", (self.reference.get() - new).builtin("exp", &[]));
        self.total.update(|total| total * factor);
        self.reference.set(new);
        factor
    }

    fn exponentials(&self, masked: &[Val<'s>]) -> RowQuads<'s> {
        let reference = self.reference.get();
        let shader = reference.shader;
        let exponential =
            |&quad: &Val<'s>| shader.define("weight", (quad - reference).builtin("exp", &[]));
        let weights = Vec::from_iter(masked.iter().map(exponential));
        let add = |a: Val<'s>, b: Val<'s>| (a + b).hint("block_sum");
        self.total.update(|total| total + tree(&tree(&weights, &add).lanes(), &add));
        weights.into_iter().map(|quad| quad * shader.float(SCALED_WEIGHT)).collect()
    }

    fn totals(&self, exchange: &FragmentExchange<'s>, scales: &Scales<'s>) -> RowTotals<'s> {
        let team = &exchange.team;
        let total = team.combine("total", self.total.get(), |a, b| a + b);
        let greatest = team.combine("greatest", self.greatest.get(), Val::max);
        let shader = total.shader;
        scales.note(greatest);
        let nan = shader.float(f32::NAN).hint("nan");
        let is_empty = total.bitcast(Kind::U32).is(0).hint("is_empty");
        let inverse = is_empty.select(nan, shader.float(1.0).infix("/", total)).hint("inverse");

        // `max` drops a NaN among the scores, and their sum keeps it.
        let row_max = shader.library("is_nan", BOOL, &[total]).select(nan, greatest);
        let row_max = is_empty.select(shader.float(f32::NEG_INFINITY), row_max).hint("final_max");
        let inverse_sum = inverse * (greatest - self.reference.get()).builtin("exp", &[]);
        let statistics = vector(&[row_max, inverse_sum, inverse_sum, inverse_sum]);

        let normaliser = self.has_seen.as_ref().map_or(inverse, |has_seen| {
            let seen = has_seen.get().select(shader.word(1), shader.word(0));
            let is_hidden = team.combine("seen", seen, |a, b| a | b).is(0);
            is_hidden.select(shader.float(0.0).opaque(), inverse)
        });
        RowTotals { normaliser: shader.define("normaliser", normaliser), statistics }
    }
}

/// The powers of a thread's rows of a gradient's weights.
pub struct LazyPowers<'s> {
    powers: Vec<Var<'s>>,
}

impl<'s> LazyPowers<'s> {
    pub fn new(shader: &'s Shader, rows: usize) -> Self {
        let least = power_above(shader.float(0.0));
        LazyPowers { powers: (0..rows).map(|_| shader.var("weight_power", least)).collect() }
    }

    /// Scales this thread's quads of a block's weights, in each of its rows.
    pub fn scaled(
        &self,
        weights: &[RowQuads<'s>],
        rescaling: Rescaling<'_, 's>,
        scales: &Scales<'s>,
    ) -> Vec<RowQuads<'s>> {
        let shader = rescaling.trip.shader();
        shader.comment("Raise the rows' powers if a weight is far above its own.");
        let greatest =
            Vec::from_iter(weights.iter().map(|row| shader.keep(greatest_magnitude(row))));
        let rows = || self.powers.iter().zip(&greatest);
        let overflows = rows().map(|(power, &greatest)| {
            (greatest * shader.float(1.0 / HEADROOM)).compare(">", power.get())
        });
        let raise = |(power, &greatest): (&Var<'s>, &Val<'s>)| {
            let needed = scales.power_in_team(&rescaling.exchange.team, greatest);
            let new = shader.define("new_power", needed.max(power.get()));
            let factor = shader.define("rescale", power.get() * inverse(new));
            power.set(new);
            factor
        };
        rescaling.when(overflows, || rows().map(raise).collect());
        let scaled = |(power, quads): (&Var<'s>, &RowQuads<'s>)| {
            let factor = factor_into_f16(power.get()) * shader.float(SCALED_WEIGHT / SCALED_POWER);
            let factor = shader.define("factor", factor);
            quads.iter().map(|&quad| quad * factor).collect()
        };
        self.powers.iter().zip(weights).map(scaled).collect()
    }

    /// What multiplies each row's sums.
    pub fn powers(&self) -> Vec<Val<'s>> {
        self.powers.iter().map(Var::get).collect()
    }
}

/// One over a power, exactly.
fn inverse(power: Val<'_>) -> Val<'_> {
    factor_into_f16(power) * power.shader.float(1.0 / SCALED_POWER)
}
