//! sentence-transformers' ways to make one vector of a sequence's hidden states.

use crate::{DType, Keep, Value};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) enum Pooling {
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    /// The sum, over the square root of the number of tokens.
    #[serde(rename = "mean_sqrt_len_tokens")]
    RootMean,
    /// Each token weighs as much as its position, from one.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    Last,
}

impl Pooling {
    /// Older configs have a flag for each. Those that are set are joined in this order.
    pub const FLAGS: [(&str, Pooling); 6] = [
        ("pooling_mode_cls_token", Pooling::First),
        ("pooling_mode_max_tokens", Pooling::Max),
        ("pooling_mode_mean_tokens", Pooling::Mean),
        ("pooling_mode_mean_sqrt_len_tokens", Pooling::RootMean),
        ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
        ("pooling_mode_lasttoken", Pooling::Last),
    ];

    /// From `[batch, length, width]` to `[batch, width]`. It leaves out the padding, which has a
    /// zero in `mask`, and the first `skipped` tokens.
    pub fn pool<'t>(self, hidden: Value<'t>, mask: Value<'t>, skipped: Value<'t>) -> Value<'t> {
        let positions = hidden.tracer().arange(hidden.dim(1)).unsqueeze(-1);
        let mask = mask.unsqueeze(-1);
        let is_pooled = mask.cast(DType::Bool) & positions.greater_equal(skipped);
        let weights = match self {
            Pooling::Max => return is_pooled.select(hidden, f64::NEG_INFINITY).max(1),
            Pooling::First => positions.equal(skipped).broadcast(mask.shape()).cast(DType::F32),
            Pooling::Last => positions.equal(mask.sum(Keep(1)) - 1).cast(DType::F32),
            Pooling::Mean | Pooling::RootMean => is_pooled.cast(DType::F32),
            Pooling::WeightedMean => is_pooled.select(positions + 1, 0).cast(DType::F32),
        };
        let total = weights.sum(1);
        let divisor = if matches!(self, Pooling::RootMean) { total.sqrt() } else { total };
        (hidden * weights).sum(1) / divisor
    }
}
