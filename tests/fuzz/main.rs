//! Gives bytes to the parser that `FUZZ_TARGET` names. Only a panic, a hang or running out of
//! memory is a finding.
//!
//! `scripts/fuzz` builds it with libFuzzer. Without that, it tries the files that it is given.
#![cfg_attr(feature = "libfuzzer", no_main)]

use gradloom::import::{Dim, Onnx};
use gradloom::models::{Checkpoint, Model, Tokenizer};
use gradloom::{Graph, Numerics, Target, Tensor, files};
use std::io::Cursor;
use tempfile::NamedTempFile;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Larger graphs are valid too, but planning them would leave little time for anything else.
const MOST_LINES: usize = 200;

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(parse(bytes)));

#[cfg(not(feature = "libfuzzer"))]
fn main() -> Outcome {
    std::env::args().skip(1).try_for_each(|path| parse(&std::fs::read(path)?))
}

fn parse(bytes: &[u8]) -> Outcome {
    match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("graph") => plan(&Graph::load(file(bytes)?)?),
        Ok("onnx") => plan(&onnx(&Onnx::open(file(bytes)?)?)?),
        Ok("config") => {
            let (model, ids) =
                (Model::seeded(str::from_utf8(bytes)?, 0)?, Tensor::new(&[0, 1, 0], [1, 3])?);
            model.graph([("input_ids", &ids)])?;
            Ok(model.cache_bytes(3).map(drop)?)
        }
        Ok("gguf") => gguf(bytes),
        Ok("safetensors") => {
            let tensors = files::stream_tensors("bytes", Cursor::new(bytes.to_vec()))?;
            Ok(tensors.values().try_for_each(|tensor| tensor.to_bytes().map(drop))?)
        }
        _ => panic!("FUZZ_TARGET must be graph, onnx, config, gguf or safetensors"),
    }
}

fn file(bytes: &[u8]) -> Outcome<NamedTempFile> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    Ok(file)
}

/// Its tokenizer, its graph, and its weights both as they are stored and widened.
fn gguf(bytes: &[u8]) -> Outcome {
    let file = file(bytes)?;
    // A model needs no tokenizer, so it is tried either way.
    let _ = Tokenizer::open(&file).and_then(|own| own.decode(&own.encode("a bé\n")?));
    let checkpoint = Checkpoint::open(&file)?;
    for checkpoint in [checkpoint.widened(), checkpoint] {
        let model = Model::load(&checkpoint)?;
        let graph = model.graph([("input_ids", &Tensor::new(&[0, 1, 0], [1, 3])?)])?;
        graph.parameters().try_for_each(|weight| weight.get()?.to_bytes().map(drop))?;
    }
    Ok(())
}

/// The graph for inputs of ones.
fn onnx(model: &Onnx) -> Outcome<Graph> {
    let length = |dim: &Dim| if let Dim::Fixed(length) = dim { *length } else { 2 };
    let mut inputs = Vec::new();
    for (name, dtype, dims) in model.inputs() {
        let shape = Vec::from_iter(dims.unwrap_or_default().iter().map(length));
        let is_small =
            shape.iter().fold(1usize, |count, &length| count.saturating_mul(length)) <= 1 << 16;
        inputs.push((name, Tensor::full(dtype, shape, f64::from(is_small))?));
    }
    Ok(model.graph(inputs.iter().map(|(name, tensor)| (*name, tensor)))?)
}

fn plan(graph: &Graph) -> Outcome {
    if graph.to_string().lines().count() <= MOST_LINES {
        graph.plan(Target::Matrix16, Numerics::default())?;
    }
    Ok(())
}
