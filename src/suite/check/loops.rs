//! Graphs that reach each way in which a loop or a branch runs.

use super::families::{Family, families};
use crate::DType::{F16, F32, I32};
use crate::{Steps, Value, grad};

pub const FAMILIES: &[Family] = families! { l;
    "loops: a layer and its gradients" => {
        let (w, x) = (l.f32([64, 64]), l.f32([7, 5, 64]));
        let (_, states) = l.t.for_loop(7, l.f32([5, 64]), x, |state, x| {
            let next = (state.linear(w) * 0.1 + x).tanh();
            (next, next)
        });
        let [by_weights, by_inputs] = grad((states * l.like(states)).sum(..), [w, x]);
        [states, by_weights, by_inputs]
    };
    "loops: short rows, backwards" => {
        let steps = Steps::new(9).reversed();
        let (last, sums) = l.t.for_loop(steps, l.f32([3]), l.of(F16, [9, 3]), |state, x| {
            (state * 0.5 + x.cast(F32).flip(0), state.sum(..))
        });
        [last, sums]
    };
    "loops: elementwise steps" => {
        let (rate, x) = (l.f32([37]), l.f32([11, 5, 37]));
        let (last, path) = l.t.for_loop(11, l.f32([5, 37]), x, |state, x| {
            (state * rate.sigmoid() + x, state)
        });
        let [by_rate, by_inputs] = grad((path * l.like(path)).sum(..), [rate, x]);
        [last, path, by_rate, by_inputs]
    };
    "loops: while" => {
        let is_large = |x| Value::max(x, ..).greater(3);
        [l.t.while_loop(Some(20), l.of(I32, [67]), is_large, |x| x.flip(0) / 2)]
    };
    "loops: branches" => {
        let (w, takes_product) = (l.f32([33, 33]), l.of(I32, [6]).greater(15));
        let (last, ()) = l.t.for_loop(6, l.f32([4, 33]), takes_product, |x, takes_product| {
            (l.t.cond(takes_product, || x.linear(w).tanh(), || x * 0.5), ())
        });
        [last]
    };
};
