//! Losses, each the mean over its examples. A prediction and its target must have one shape:
//! nothing broadcasts.

use crate::Value;
use crate::trace::require;

/// The cross-entropy of `[.., classes]` logits against `[..]` integer labels.
///
/// A negative label, such as -100, is left out of the mean. If all are, the loss is zero. One past
/// the last class [fails the run](crate::Tracer::assert).
#[track_caller]
pub fn cross_entropy<'t>(logits: Value<'t>, labels: Value<'t>) -> Value<'t> {
    logits.tracer().op("cross_entropy", &[logits, labels], || {
        let losses = logits.cross_entropy(labels).widened()?;
        Ok(losses.sum(..) / labels.greater_equal(0).cast(losses.dtype()).sum(..).maximum(1.0))
    })
}

/// The same against labels of which the share `smoothing` is spread evenly over all classes.
#[track_caller]
pub fn smoothed_cross_entropy<'t>(
    logits: Value<'t>,
    labels: Value<'t>,
    smoothing: f64,
) -> Value<'t> {
    logits.tracer().op("smoothed_cross_entropy", &[logits, labels], || {
        require!((0.0..=1.0).contains(&smoothing), "the smoothing {smoothing} is not in 0..=1");
        let sharp = cross_entropy(logits, labels);
        if smoothing == 0.0 {
            return Ok(sharp);
        }
        let counts = labels.greater_equal(0);
        let even = counts.select(-logits.widened()?.log_softmax(-1).mean(-1), 0.0).sum(..);
        let even = even / counts.cast(even.dtype()).sum(..).maximum(1.0);
        Ok(sharp * (1.0 - smoothing) + even * smoothing)
    })
}

/// The cross-entropy of `[.., classes]` logits against each class's probability. A class whose
/// probability is zero may have a logit of `-inf`.
#[track_caller]
pub fn soft_cross_entropy<'t>(logits: Value<'t>, probabilities: Value<'t>) -> Value<'t> {
    mean("soft_cross_entropy", logits, probabilities, || {
        let logarithms = logits.widened()?.log_softmax(-1);
        let is_ruled_out = probabilities.equal(0.0) & logarithms.equal(f64::NEG_INFINITY);
        Ok(-(probabilities.widened()? * is_ruled_out.select(0.0, logarithms)).sum(-1))
    })
}

/// The cross-entropy of logits against probabilities of being true.
#[track_caller]
pub fn binary_cross_entropy_with_logits<'t>(logits: Value<'t>, targets: Value<'t>) -> Value<'t> {
    mean("binary_cross_entropy_with_logits", logits, targets, || {
        Ok(logits.softplus() - logits * targets)
    })
}

/// The squared error.
#[track_caller]
pub fn squared_error<'t>(predictions: Value<'t>, targets: Value<'t>) -> Value<'t> {
    mean("squared_error", predictions, targets, || {
        let error = predictions - targets;
        Ok(error * error)
    })
}

/// The absolute error.
#[track_caller]
pub fn absolute_error<'t>(predictions: Value<'t>, targets: Value<'t>) -> Value<'t> {
    mean("absolute_error", predictions, targets, || Ok((predictions - targets).abs()))
}

/// Half the squared error up to an error of `delta`, and a straight line beyond it.
#[track_caller]
pub fn huber<'t>(predictions: Value<'t>, targets: Value<'t>, delta: f64) -> Value<'t> {
    mean("huber", predictions, targets, || {
        require!(delta > 0.0, "delta must be positive, unlike {delta}");
        let error = (predictions - targets).abs();
        Ok(error.less(delta).select(0.5 * error * error, delta * (error - 0.5 * delta)))
    })
}

#[track_caller]
fn mean<'t>(
    name: &str,
    predictions: Value<'t>,
    targets: Value<'t>,
    each: impl FnOnce() -> Result<Value<'t>, String>,
) -> Value<'t> {
    predictions.tracer().op(name, &[predictions, targets], || {
        require!(predictions.shape() == targets.shape(), "the shapes differ");
        Ok(each()?.widened()?.mean(..))
    })
}
