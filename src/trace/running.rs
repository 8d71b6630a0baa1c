//! Running products, maxima and log-sum-exps, as parallel prefix scans in other ops.
//!
//! Neighbours are combined, those pairs are scanned, and the elements between are filled in: Brent and
//! Kung's scan, with linear work. Nothing is divided, so derivatives are right at zeros.

use super::Value;

type Combine<'t> = fn(Value<'t>, Value<'t>) -> Value<'t>;

impl<'t> Value<'t> {
    /// Running products along `axis`, each including its own position.
    #[track_caller]
    pub fn cumprod(self, axis: isize) -> Value<'t> {
        self.tracer.op("cumprod", &[self], || {
            let wide = if self.dtype().is_float() { self.widened()? } else { self };
            Ok(wide.running(self.axis(axis)?, |a, b| a * b).cast(self.dtype()))
        })
    }

    /// Running maxima along `axis`. A NaN is passed on, and ties share the gradient, though not equally.
    #[track_caller]
    pub fn cummax(self, axis: isize) -> Value<'t> {
        self.tracer.op("cummax", &[self], || Ok(self.running(self.axis(axis)?, Value::maximum)))
    }

    /// The logarithm of the running sum of exponentials along `axis`, without overflow.
    #[track_caller]
    pub fn log_cumsum_exp(self, axis: isize) -> Value<'t> {
        self.tracer.op("log_cumsum_exp", &[self], || {
            Ok(self.widened()?.running(self.axis(axis)?, log_add_exp).cast(self.dtype()))
        })
    }

    fn running(self, position: usize, combine: Combine<'t>) -> Value<'t> {
        let (t, axis) = (self.tracer, position as isize);
        let length = self.dim(axis);
        if length < 2 {
            return self;
        }
        let pairs = length / 2;
        let every_other = |first: usize, end: usize| self.slice(axis, first..end).step_by(axis, 2);
        let odd =
            combine(every_other(0, 2 * pairs), every_other(1, length)).running(position, combine);
        let later = combine(odd.slice(axis, ..(length - 1) / 2), every_other(2, length));
        let even = t.concat(&[self.slice(axis, ..1), later], axis);

        let woven = t.stack(&[even.slice(axis, ..pairs), odd], axis + 1);
        let woven = woven.reshape(self.ty().with_length(position, 2 * pairs).shape);
        if length == 2 * pairs {
            woven
        } else {
            t.concat(&[woven, even.slice(axis, pairs..)], axis)
        }
    }
}

/// Unlike `maximum` and `abs`, selections keep every derivative right where the two are equal.
fn log_add_exp<'t>(a: Value<'t>, b: Value<'t>) -> Value<'t> {
    let is_first = a.greater_equal(b) | a.is_nan();
    let (greater, lesser) = (is_first.select(a, b), is_first.select(b, a));
    let gap = greater.is_finite().select(lesser - greater, f64::NEG_INFINITY);
    greater + gap.exp().log1p()
}
