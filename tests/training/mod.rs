//! Layers, optimisers and checkpoints.

mod changes;
mod checkpoints;
mod lora;
mod mistakes;
#[cfg(feature = "onnx")]
mod onnx;
mod pytorch;
mod recurrent;
mod resuming;
mod several;
mod steps;

use gradloom::nn::{BatchNorm, Linear, Weights, dropout, loss};
use gradloom::optim::{Optimiser, Schedule};
use gradloom::{Backend, Device, Function, Limits, Numerics, Parameter, Result, Tensor};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A software driver takes far longer to compile the kernels for matrix units, which have tests of
/// their own.
pub fn device(backend: Backend) -> Device {
    Device::builder().backend(backend).limits(Limits::WebGpu).open().unwrap()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("tests/training/fixtures/{name}.safetensors"))
}

fn values(parameter: &Parameter) -> Vec<f32> {
    parameter.get().unwrap().to_vec().unwrap()
}

fn bits(weights: &Weights) -> BTreeMap<String, Vec<u8>> {
    weights
        .all()
        .iter()
        .map(|one| (one.name().into(), one.get().unwrap().to_bytes().unwrap()))
        .collect()
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message =
        outcome.err().unwrap_or_else(|| panic!("nothing was refused for {cause:?}")).to_string();
    assert!(message.contains(cause), "the error does not say {cause:?}, but:\n{message}");
}

/// A run under Exact with every kind of state: moments, gathered gradients, a schedule, statistics
/// and dropout.
struct Run {
    weights: Weights,
    optimiser: Optimiser,
    step: Function<'static>,
}

impl Run {
    fn new(seed: u64) -> Run {
        Run::on(Backend::Cpu, seed)
    }

    fn on(backend: Backend, seed: u64) -> Run {
        let weights = Weights::seeded(seed);
        let hidden = Linear::without_bias(&weights.at("hidden"), 3, 4).unwrap();
        let norm = BatchNorm::new(&weights.at("norm"), 4).unwrap();
        let output = Linear::new(&weights.at("output"), 4, 2).unwrap();
        let rate = Schedule::cosine(0.05, 0.01, 50).warm_up(3);
        let optimiser =
            Optimiser::adamw(rate).clip_norm(1.0).accumulate(2).build(&weights).unwrap();
        let own = (weights.clone(), optimiser.clone());
        let step = Function::new(&device(backend), Numerics::Exact, move |t, inputs| {
            let x = inputs.get("x");
            let y = t.training(&own.0, || {
                output.forward(dropout(norm.forward(hidden.forward(x)).gelu(), 0.25))
            });
            let loss = loss::squared_error(y, x.slice(1, ..2).sin());
            own.1.minimise(loss);
            t.output("loss", loss);
        });
        Run { weights, optimiser, step }
    }

    fn steps(&self) -> usize {
        self.optimiser.steps().unwrap()
    }

    /// Trains until `steps` are done, and gives the losses on the way.
    fn until(&self, steps: usize) -> Vec<f32> {
        let batches =
            (self.steps()..steps).map(|step| Tensor::normal([8, 3], 1.0, step as u64).unwrap());
        batches.map(|x| self.step.run([("x", &x)]).unwrap().scalar("loss").unwrap()).collect()
    }
}
