//! What the page's workers call. It is the code of `gradloom check`, `profile` and `bench`.
#![cfg(target_family = "wasm")]

mod blob;
#[path = "../../../tests/cpu/pinned.rs"]
mod pinned;

use blob::BlobReader;
use gradloom::files::stream_tensors;
use gradloom::models::{Checkpoint, Model};
use gradloom::suite::{ROWS, Trial};
use gradloom::{Backend, Device, Graph, Numerics, Tensor};
use serde_json::json;
use wasm_bindgen::prelude::*;

/// A label, the row of the suite, and a size in place of the row's own that even a software adapter
/// gets through.
const BENCHMARKS: &[(&str, &str, Option<&[usize]>)] = &[
    ("int4 matvec 1024 × 1024, plain", "int4_matvec_2048x2048_unsplit", Some(&[1024, 1024, 4])),
    ("int4 matvec 1024 × 1024, split-K", "int4_matvec_2048x2048_split", Some(&[1024, 1024, 4])),
    ("int4 matvec 2048 × 2048, plain", "int4_matvec_2048x2048_unsplit", None),
    ("int4 matvec 2048 × 2048, split-K", "int4_matvec_2048x2048_split", None),
    ("int4 matvec 6144 × 2048, plain", "int4_matvec_6144x2048_unsplit", None),
    ("int4 matvec 6144 × 2048, split-K", "int4_matvec_6144x2048_split", None),
    ("int4 matvec 8192 × 32768, plain", "int4_matvec_8192x32768_unsplit", None),
    ("int4 matvec 8192 × 32768, split-K", "int4_matvec_8192x32768_split", None),
    ("GEMM in f32, 256 a side", "gemm_f32_1024", Some(&[256, 256, 256])),
    ("GEMM in f32, 1024 a side", "gemm_f32_1024", None),
    ("GEMM in f32, 4096 a side", "gemm_f32_4096", None),
];

/// An open device. Each call gives JSON.
#[wasm_bindgen]
pub struct Session(Device);

fn failure(cause: impl std::fmt::Display) -> JsError {
    JsError::new(&cause.to_string())
}

/// Planning would refuse weights that a `usize` cannot count, but only once it is done.
fn require_countable_weights(graph: &Graph) -> Result<(), JsError> {
    let sizes = graph.parameters().map(|parameter| {
        let elements: usize = parameter.shape().iter().product();
        elements as u64 * parameter.dtype().size() as u64
    });
    match sizes.sum::<u64>() {
        bytes if usize::try_from(bytes).is_ok() => Ok(()),
        bytes => Err(failure(format!(
            "The weights take {:.1} GiB, and the limit in a browser is 4 GiB. \
             A quantised checkpoint may fit.",
            bytes as f64 / f64::from(1 << 30)
        ))),
    }
}

#[wasm_bindgen]
impl Session {
    /// The GPU for all work, however small, or the CPU.
    pub async fn open(is_on_gpu: bool) -> Result<Session, JsError> {
        console_error_panic_hook::set_once();
        Ok(Session(
            Device::builder()
                .backend(if is_on_gpu { Backend::Gpu } else { Backend::Cpu })
                .open_async()
                .await?,
        ))
    }

    /// The device, and what there is to run on it.
    pub fn describe(&self) -> Result<String, JsError> {
        let trials = Trial::all("", Numerics::default()).map_err(failure)?;
        let row = |&(label, name, size): &(&str, &str, Option<_>)| json!({"label": label, "is_small": size.is_some(), "is_split": name.ends_with("_split")});
        let description = json!({
            "device": self.0.to_string(),
            "has_gpu": self.0.has_gpu(),
            "trials": Vec::from_iter(trials.into_iter().map(Trial::name)),
            "digests": Vec::from_iter(pinned::PINS.iter().map(|pin| pin.name)),
            "rows": Vec::from_iter(BENCHMARKS.iter().map(row)),
        });
        Ok(description.to_string())
    }

    /// Holds a kernel family to its bounds.
    pub async fn trial(&self, number: usize) -> Result<String, JsError> {
        let trial = Trial::all("", Numerics::default()).map_err(failure)?[number];
        Ok(serde_json::to_string(&trial.run(&self.0, Numerics::default()).await.map_err(failure)?)?)
    }

    /// Computes one of Exact's pinned results, on this device and on the reference.
    pub async fn digest(&self, number: usize) -> Result<String, JsError> {
        let pin = &pinned::PINS[number];
        for device in [&self.0, &Device::reference()] {
            let digest = pin.compute(device).await?;
            if digest != pin.digest {
                return Err(failure(format!("{digest} on {device}, and {} natively", pin.digest)));
            }
        }
        Ok(json!({"digest": pin.digest}).to_string())
    }

    /// Profiles a checkpoint on seeded tokens. Its weights go from the files to the GPU a piece at
    /// a time.
    pub async fn profile(
        &self,
        title: &str,
        config: &str,
        shards: Vec<web_sys::File>,
        tokens: usize,
    ) -> Result<String, JsError> {
        let mut tensors = Vec::new();
        for shard in shards {
            tensors.extend(stream_tensors(&shard.name(), BlobReader::new(shard.into()))?);
        }
        let model = Model::load(&Checkpoint::new(config, tensors)?)?;
        let ids = Tensor::integers([1, tokens], 0..model.vocabulary_size().try_into()?, 0)?;
        let inputs = [("input_ids", &ids)];
        let graph = model.graph(inputs)?;
        require_countable_weights(&graph)?;
        let program = graph.compile_async(&self.0, Numerics::default()).await?;
        let profile = program.profile_async(inputs).await?;
        Ok(json!({"html": profile.to_html(title), "trace": profile.to_perfetto()}).to_string())
    }

    /// Checks and times a row of the benchmark suite.
    pub async fn bench(&self, number: usize) -> Result<String, JsError> {
        let (_, name, size) = BENCHMARKS[number];
        let row = ROWS
            .iter()
            .find(|row| row.name == name)
            .ok_or_else(|| failure(format!("there is no row {name}")))?;
        let small = size.and_then(|size| row.resized(size));
        Ok(serde_json::to_string(
            &small
                .as_ref()
                .unwrap_or(row)
                .time(&self.0, &self.0, Numerics::default(), false)
                .await
                .map_err(failure)?,
        )?)
    }
}
