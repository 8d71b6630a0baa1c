//! GGUF files as models. `scripts/gguf_fixtures.py` writes the fixtures.

mod answers;
mod refusals;

use crate::training::device;
use gradloom::files::read_tensors;
use gradloom::models::{Checkpoint, Model};
use gradloom::{Backend, Numerics, Result, Tensor};
use std::path::{Path, PathBuf};

const VOCABULARY: usize = 40;
/// The files of `qwen2`.
pub const SPLITS: [&str; 3] =
    ["qwen2-00001-of-00003.gguf", "qwen2-00002-of-00003.gguf", "qwen2-00003-of-00003.gguf"];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gguf/fixtures").join(name)
}

/// The first file of the model called `name`.
fn file(name: &str) -> PathBuf {
    fixture(&if name == "qwen2" { SPLITS[0].into() } else { format!("{name}.gguf") })
}

fn load(path: impl AsRef<Path>) -> Result<Model> {
    Model::load(&Checkpoint::open(path)?)
}

/// transformers' logits for the model called `name`, or the `input_ids` that they are for.
fn answer(name: &str) -> Tensor {
    read_tensors(fixture("answers.safetensors")).unwrap().remove(name).unwrap()
}

fn logits(model: &Model, backend: Backend) -> Result<Vec<f32>> {
    logits_of(model, &answer("input_ids"), backend)
}

fn logits_of(model: &Model, ids: &Tensor, backend: Backend) -> Result<Vec<f32>> {
    let inputs = [("input_ids", ids)];
    let program = model.graph(inputs)?.compile(&device(backend), Numerics::default())?;
    program.run(inputs)?.iter().next().unwrap().1.to_vec()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32], what: &str) {
    assert_eq!(got.len(), wanted.len(), "{what}");
    for (at, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        assert!((got - wanted).abs() <= 1e-4, "{what}: element {at} is {got}, not {wanted}");
    }
}
