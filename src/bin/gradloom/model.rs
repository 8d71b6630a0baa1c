//! What MODEL can be.

use crate::arguments::{Options, Sample};
use crate::inputs::{self, Inputs, Lengths, named};
use crate::sparing::{is_companion, real_path};
use crate::tensors::{Given, Source, extension};
use crate::{Outcome, note};
use gradloom::models::{self, Checkpoint, Tokenizer};
use gradloom::nn::Weights;
use gradloom::optim::Optimiser;
use gradloom::{DType, Graph, Tensor, trace};
use std::path::{Path, PathBuf};

pub enum Model {
    Checkpoint(models::Model, Checkpoint),
    #[cfg(feature = "onnx")]
    Onnx(Box<gradloom::import::Onnx>),
    Saved(Graph),
}

impl Model {
    /// The model and its files. A path that exists wins over a hub id of the same spelling.
    pub fn open(path: &Path) -> Outcome<(Model, Vec<PathBuf>)> {
        let checkpoint = match &*extension(path) {
            _ if path.is_dir() => Checkpoint::open(path)?,
            _ if Checkpoint::is_gguf(path) => open_gguf(path)?,
            #[cfg(feature = "onnx")]
            "onnx" => {
                let onnx = open_onnx(path)?;
                let files = onnx.files().to_vec();
                return Ok((Model::Onnx(onnx.into()), files));
            }
            #[cfg(not(feature = "onnx"))]
            "onnx" => {
                return Err(
                    format!("{}: this build lacks the `onnx` feature", path.display()).into()
                );
            }
            "safetensors" | "json" | "bin" if path.exists() => {
                return Err(format!(
                    "{}: this is one part of a model; name its folder or its graph",
                    path.display()
                )
                .into());
            }
            kind @ ("pt" | "pth" | "ckpt" | "h5" | "tflite" | "ort" | "npy" | "npz")
                if path.exists() =>
            {
                return Err(format!(
                    "{}: a .{kind} file cannot be MODEL, which is a checkpoint's folder, an ONNX \
                     or GGUF file, or a saved graph",
                    path.display()
                )
                .into());
            }
            _ if path.exists() => {
                return Ok((Model::Saved(Graph::load(path)?), Graph::files(path).into()));
            }
            _ => from_hub(path)?,
        };
        let files = checkpoint.files();
        let model = models::Model::load(&checkpoint)?;
        let inventory = model.inventory();
        tracing::debug!("loaded from the checkpoint: {:?}", inventory.loaded());
        tracing::debug!("left unused in the checkpoint: {:?}", inventory.unused());
        Ok((Model::Checkpoint(model, checkpoint), files))
    }

    /// The model, unless writing `output` would replace a part of it or one of `inputs`.
    pub fn open_sparing(path: &Path, inputs: &[Source], output: Option<&Path>) -> Outcome<Model> {
        let (model, files) = Model::open(path)?;
        let Some((output, real)) = output.and_then(|output| Some((output, real_path(output)?)))
        else {
            return Ok(model);
        };
        let is_replaced = |file: &Path| real_path(file).as_ref() == Some(&real);
        if inputs.iter().any(|input| is_replaced(&input.file)) {
            return Err(
                format!("{}: this is the input; choose another file", output.display()).into()
            );
        }
        let folder = match &model {
            Model::Checkpoint(_, checkpoint) => checkpoint.folder(),
            _ => None,
        };
        if files.iter().any(|file| is_replaced(file)) || is_companion(output, folder) {
            return Err(format!(
                "{}: this is one of the model's own files; choose another",
                output.display()
            )
            .into());
        }
        Ok(model)
    }

    /// Makes these weights parameters, even those that the model would take for constants. A
    /// checkpoint's all become f32.
    #[cfg_attr(not(feature = "onnx"), allow(unused))]
    pub fn make_trainable(&mut self, names: &[String]) -> Outcome {
        match self {
            Model::Checkpoint(model, checkpoint) => {
                *model = models::Model::load(&checkpoint.widened())?
            }
            #[cfg(feature = "onnx")]
            Model::Onnx(onnx) => {
                let weights = Vec::from_iter(
                    names.iter().filter(|&name| onnx.inputs().all(|input| input.0 != name)),
                );
                onnx.make_trainable(weights.into_iter().map(String::as_str))?
            }
            Model::Saved(_) => {}
        }
        Ok(())
    }

    /// The model's graph for all tensors shaped like these, or how its shapes depend on their
    /// values.
    pub fn graph(&self, inputs: &Inputs) -> Outcome<Result<Graph, String>> {
        Ok(match self {
            Model::Checkpoint(model, _) => Ok(model.graph(named(inputs))?),
            #[cfg(feature = "onnx")]
            Model::Onnx(onnx) => onnx.graph_for_any_values(named(inputs))?,
            Model::Saved(graph) => Ok(graph.clone()),
        })
    }

    /// A graph that is right for just these tensors. The model runs to find its shapes.
    #[cfg_attr(not(feature = "onnx"), allow(unused))]
    pub fn graph_of_one_run(&self, inputs: &Inputs, options: &Options) -> Outcome<Graph> {
        #[cfg(feature = "onnx")]
        if let Model::Onnx(onnx) = self {
            let function = onnx.function(&options.device()?, options.numerics);
            return Ok(function.graph_of_one_run(named(inputs))?);
        }
        Ok(self.graph(inputs)??)
    }

    /// The graph of a model that is written out as code. No device is opened.
    pub fn exported(&self, sample: &Sample) -> Outcome<Graph> {
        let (graph, inputs) = self.sample_graph(sample)?;
        match (graph, self) {
            (Err(cause), _) if sample.input.is_empty() => Err(needs_input(&cause).into()),
            #[cfg(feature = "onnx")]
            (Err(cause), Model::Onnx(onnx)) => {
                let graph = onnx.graph(named(&inputs))?;
                note(format!("{cause}, so the graph holds them as constants"));
                Ok(graph)
            }
            (graph, _) => Ok(graph?),
        }
    }

    /// The graph of a model that is only inspected, and inputs for it.
    pub fn sampled(&self, sample: &Sample, options: &Options) -> Outcome<(Graph, Inputs)> {
        let (graph, inputs) = self.sample_graph(sample)?;
        let graph = match graph {
            Ok(graph) => graph,
            Err(cause) if sample.input.is_empty() => return Err(needs_input(&cause).into()),
            Err(cause) => {
                note(format!(
                    "{cause}, so this is one graph for these inputs alone, which leaves out a \
                     run's waits and its searches on the host"
                ));
                self.graph_of_one_run(&inputs, options)?
            }
        };
        Ok((graph, inputs))
    }

    /// [`Model::sampled`], or if it `trains`, a step of SGD on those inputs.
    pub fn pass_or_step(
        &mut self,
        sample: &Sample,
        trains: bool,
        options: &Options,
    ) -> Outcome<(Graph, Inputs)> {
        if !trains {
            return self.sampled(sample, options);
        }
        self.make_trainable(&[])?;
        let (pass, inputs) = self.sampled(sample, options)?;
        let step = training_step(&pass, &self.weights()?)
            .map_err(|cause| format!("--train cannot make a step of this model: {cause}"))?;
        Ok((step, inputs))
    }

    /// The inputs that it cannot do without. A checkpoint takes ids of several dtypes.
    pub fn required_inputs(&self) -> Vec<(&str, Option<DType>)> {
        match self {
            Model::Checkpoint(..) => vec![("input_ids", None)],
            #[cfg(feature = "onnx")]
            Model::Onnx(onnx) => {
                onnx.inputs().map(|(name, dtype, _)| (name, Some(dtype))).collect()
            }
            Model::Saved(graph) => {
                graph.inputs().map(|(name, dtype, _)| (name, Some(dtype))).collect()
            }
        }
    }

    /// [`Model::graph`] for the sample's inputs, and those.
    fn sample_graph(&self, sample: &Sample) -> Outcome<(Result<Graph, String>, Inputs)> {
        let mut lengths = Lengths::new(&sample.dims);
        let inputs = match &sample.input[..] {
            [] => self.seeded_inputs(&mut lengths)?,
            sources => Given::read(sources)?.fitted(&self.required_inputs())?,
        };
        let assumed = lengths.finish()?;
        let graph = self.graph(&inputs).map_err(|error| match &assumed[..] {
            [] => error,
            names => {
                let flags = String::from_iter(names.iter().map(|name| format!(" --dim {name}=N")));
                format!("{error}; if an assumed length is the cause, give{flags}").into()
            }
        });
        Ok((graph?, inputs))
    }

    fn weights(&self) -> Outcome<Weights> {
        Ok(match self {
            Model::Checkpoint(model, _) => model.weights().clone(),
            #[cfg(feature = "onnx")]
            Model::Onnx(onnx) => onnx.weights().clone(),
            Model::Saved(graph) => {
                let weights = Weights::seeded(0);
                weights.adopt(graph.parameters())?;
                weights
            }
        })
    }

    fn seeded_inputs(&self, lengths: &mut Lengths<'_>) -> Outcome<Inputs> {
        match self {
            Model::Checkpoint(model, _) => {
                let shape = [
                    lengths.of("batch_size", 1),
                    lengths.of("sequence_length", model.max_length().min(128)),
                ];
                let ids = Tensor::integers(shape, 0..model.vocabulary_size().try_into()?, 0)?;
                Ok([("input_ids".into(), ids)].into())
            }
            #[cfg(feature = "onnx")]
            Model::Onnx(onnx) => {
                use gradloom::import::Dim;
                let mut types = Vec::new();
                for (name, dtype, dims) in onnx.inputs() {
                    let dims = dims.ok_or_else(|| {
                        format!("input {name:?} declares no shape, so --input is needed")
                    })?;
                    let length = |(axis, dim): (usize, &Dim)| match dim {
                        Dim::Fixed(length) => *length,
                        Dim::Named(name) => lengths.of(name, 1),
                        _ => lengths.of(&format!("{name}.{axis}"), 1),
                    };
                    types.push((name, dtype, Vec::from_iter(dims.iter().enumerate().map(length))));
                }
                inputs::seeded(types.into_iter())
            }
            Model::Saved(graph) => inputs::seeded(graph.inputs()),
        }
    }
}

/// A file goes to the hub only as `owner/name/FILE`, and only if its first part is no folder here.
#[cfg(feature = "hub")]
pub fn hub_file(path: &Path) -> Option<&str> {
    let is_local = path.iter().next().is_some_and(|first| Path::new(first).exists());
    path.to_str().filter(|own| models::Repository::split(own).is_some() && !is_local)
}

/// `path`, if there is such a thing.
pub fn existing(path: &Path) -> Outcome<&Path> {
    match path.exists() {
        true => Ok(path),
        false => Err(format!("{}: there is no such file or folder", path.display()).into()),
    }
}

#[cfg(feature = "onnx")]
fn open_onnx(path: &Path) -> Outcome<gradloom::import::Onnx> {
    #[cfg(feature = "hub")]
    if let Some(address) = hub_file(path) {
        return gradloom::import::Onnx::from_hub(address).map_err(with_local_cause);
    }
    Ok(gradloom::import::Onnx::open(existing(path)?)?)
}

fn open_gguf(path: &Path) -> Outcome<Checkpoint> {
    #[cfg(feature = "hub")]
    if let Some(address) = hub_file(path) {
        return Checkpoint::from_hub(address).map_err(with_local_cause);
    }
    Ok(Checkpoint::open(existing(path)?)?)
}

#[cfg(feature = "hub")]
fn with_local_cause(error: gradloom::Error) -> Box<dyn std::error::Error + Send + Sync> {
    match error {
        gradloom::Error::Hub(_) => format!("{error} (and there is no such file or folder)").into(),
        error => error.into(),
    }
}

/// Seeded inputs would give shapes that mean nothing.
fn needs_input(cause: &str) -> String {
    format!("{cause}, so --input is needed")
}

/// A step of SGD on the mean square of the first float output of `pass`, which it gives as `loss`.
fn training_step(pass: &Graph, weights: &Weights) -> Outcome<Graph> {
    /// So small that the weights stay sound over any number of timed steps.
    const RATE: f64 = 1e-6;
    let mut floats = pass.outputs().filter(|(_, dtype, _)| dtype.is_float());
    let (output, dtype, _) = floats.next().ok_or("it has no float output")?;
    if pass.parameters().next().is_none() {
        return Err("it has no weights to train".into());
    }
    let optimiser = Optimiser::sgd(RATE).build(weights)?;
    Ok(trace(|t| {
        let inputs = pass.inputs().map(|(name, dtype, shape)| (name, t.input(name, dtype, shape)));
        let y = t.call(pass, inputs).get(output);
        // The square of a half overflows from 256 on.
        let y = if matches!(dtype, DType::F16 | DType::BF16) { y.cast(DType::F32) } else { y };
        let loss = (y * y).mean(..);
        optimiser.minimise(loss);
        t.output("loss", loss);
    })?)
}

/// The graph of the model at `path`, which is only inspected, and inputs for it.
pub fn sampled(path: &Path, sample: &Sample, options: &Options) -> Outcome<(Graph, Inputs)> {
    Model::open(path)?.0.sampled(sample, options)
}

/// The checkpoint at `path`, and its tokenizer.
pub fn language_model(path: &Path) -> Outcome<(models::Model, Tokenizer)> {
    let model = match Model::open(path)?.0 {
        Model::Checkpoint(model, _) if model.is_language_model() => model,
        _ => {
            return Err(format!(
                "{}: this is not the checkpoint of a language model",
                path.display()
            )
            .into());
        }
    };
    #[cfg(feature = "hub")]
    if let Some(id) = path.to_str().filter(|_| !path.exists()) {
        return Ok((model, Tokenizer::from_hub(id)?));
    }
    Ok((model, Tokenizer::open(path)?))
}

/// Only `owner/name` goes to the hub, and only if it cannot be a mistyped path.
#[cfg(feature = "hub")]
fn from_hub(path: &Path) -> Outcome<Checkpoint> {
    let is_file_name =
        path.extension().is_some_and(|extension| extension == "onnx" || extension == "gradloom");
    match path.to_str().filter(|id| gradloom::models::Repository::is_id(id) && !is_file_name) {
        Some(id) => Checkpoint::from_hub(id).map_err(with_local_cause),
        None => Err(format!(
            "{}: there is no such file or folder, and a hub id is owner/name",
            path.display()
        )
        .into()),
    }
}

#[cfg(not(feature = "hub"))]
fn from_hub(path: &Path) -> Outcome<Checkpoint> {
    Err(format!(
        "{}: there is no such file or folder, and this build lacks the `hub` feature",
        path.display()
    )
    .into())
}
