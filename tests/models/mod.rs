//! Architectures, their checkpoints, and decoding. `scripts/model_fixtures.py` writes the fixtures.

mod adapters;
mod batches;
mod custom;
mod decoding;
mod experts;
mod heads;
mod loading;
mod positions;
mod sampling;
mod saving;
mod transformers;

use crate::training::{assert_refused, device};
use gradloom::models::{Checkpoint, Generation, Model};
use gradloom::{Backend, Device, Numerics, Result, Tensor};
use std::path::{Path, PathBuf};

const VOCABULARY: usize = 40;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models/fixtures").join(name)
}

fn model(name: &str) -> Model {
    Model::load(&Checkpoint::open(fixture(name)).unwrap()).unwrap()
}

fn prompt(length: usize) -> Vec<u32> {
    let ids = Tensor::integers([length], 0..VOCABULARY as i32, length as u64).unwrap();
    ids.to_vec::<i32>().unwrap().into_iter().map(|id| id as u32).collect()
}

fn output(model: &Model, device: &Device, inputs: &[(&str, &Tensor)]) -> Vec<f32> {
    let program =
        model.graph(inputs.iter().copied()).unwrap().compile(device, Numerics::default()).unwrap();
    program.run(inputs.iter().copied()).unwrap().iter().next().unwrap().1.to_vec().unwrap()
}

/// The logits after each token, from one pass on the CPU with no cache.
fn logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    output(
        model,
        &device(Backend::Cpu),
        &[("input_ids", &Tensor::new(tokens, [1, tokens.len()]).unwrap())],
    )
}

fn generate(model: &Model, prompt: &[u32], generation: &Generation) -> Result<Vec<u32>> {
    model
        .decoder(&device(Backend::Cpu), Numerics::default())?
        .generate(prompt, generation)?
        .collect()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32], what: &str) {
    assert_eq!(got.len(), wanted.len(), "{what}");
    for (at, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        assert!((got - wanted).abs() <= 1e-4, "{what}: element {at} is {got}, not {wanted}");
    }
}
