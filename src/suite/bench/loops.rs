//! Gradients through long loops. `benches/peers/loops.py` has the same in JAX.

use super::rows::{Work, Workload};
use crate::DType::F32;
use crate::nn::{Lstm, Recurrence, Weights};
use crate::suite::Outcome;
use crate::suite::inputs::seeded;
use crate::{Tracer, Value, grad, trace};

/// The size is the steps, the batch, and the width of both the inputs and the state.
pub fn lstm_gradient(size: &[usize]) -> Outcome<Workload> {
    let [steps, batch, width] = size.try_into()?;
    let weights = Weights::seeded(0);
    let lstm = Lstm::new(&weights, width, width, Recurrence::new())?;
    gradients(steps, |t| {
        let (y, _) = lstm.forward(t.input("x", F32, [batch, steps, width]), None);
        grad((y * y).mean(..), &weights.trainable())
    })
}

/// Explicit steps on a plate with cold edges, by its start and its diffusivity. The size is the
/// steps and the plate's side.
pub fn heat_gradient(size: &[usize]) -> Outcome<Workload> {
    let [steps, side] = size.try_into()?;
    gradients(steps, |t| {
        let (start, logit) = (t.input("start", F32, [side, side]), t.input("logit", F32, []));
        // Steps are stable up to a rate of a quarter.
        let rate = 0.2 * logit.sigmoid();
        let (last, ()) = t.for_loop(steps, start, (), |plate, ()| {
            let framed = plate.pad(0, 1, 1, 0).pad(1, 1, 1, 0);
            let moved =
                |down, across| framed.slice(0, down..down + side).slice(1, across..across + side);
            let neighbours = moved(0, 1) + moved(2, 1) + moved(1, 0) + moved(1, 2);
            (plate + rate * (neighbours - 4.0 * plate), ())
        });
        grad((last * last).sum(..), [start, logit]).into()
    })
}

/// Steps that are elementwise. The size is the steps and the number of pendulums.
pub fn pendulums_gradient(size: &[usize]) -> Outcome<Workload> {
    const TICK: f64 = 1e-3;
    let [steps, count] = size.try_into()?;
    gradients(steps, |t| {
        let (start, stiffness) =
            (t.input("start", F32, [count]), t.input("stiffness", F32, [count]));
        let ([last, _], ()) = t.for_loop(steps, [start, start], (), |[angle, speed], ()| {
            let speed = speed - TICK * stiffness * angle.sin();
            ([angle + TICK * speed, speed], ())
        });
        vec![grad(last.sum(..), stiffness)]
    })
}

fn gradients(steps: usize, build: impl FnOnce(&Tracer) -> Vec<Value<'_>>) -> Outcome<Workload> {
    let graph = trace(|t| {
        for (number, gradient) in build(t).into_iter().enumerate() {
            t.output(&format!("gradient{number}"), gradient);
        }
    })?;
    Ok(Workload { inputs: seeded(graph.inputs())?, work: Work::Items(steps, "steps/s"), graph })
}
