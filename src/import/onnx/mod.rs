//! ONNX models.

mod constants;
mod control;
mod convert;
mod dynamo;
mod external;
mod function;
mod functions;
mod fx;
mod need;
mod network;
mod nibbles;
mod node;
mod ops;
mod packing;
mod proto;
mod provenance;
mod roles;
mod scope;
mod segment;
mod sequences;
mod statistics;
mod steps;
mod tensors;
mod untie;
mod wiring;

use crate::files::UnchangedFile;
use crate::files::kinds::explained;
use crate::nn::{Formerly, Weights};
use crate::trace::require;
use crate::{DType, Device, Error, Graph, Named, Numerics, Parameter, Result, Tensor};
use crate::{Tracer, Value};
use convert::Source;
use external::ExternalData;
use indexmap::{IndexMap, IndexSet};
use network::{Declaration, Network};
use node::Outcome;
use prost::Message;
use provenance::Provenance;
use rayon::prelude::*;
use roles::{settings, zero_points};
use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use untie::{Repairs, Untied, untied_steps};

pub use function::OnnxFunction;

/// Protobuf's own limit. A larger model keeps its weights in external data.
const LARGEST: u64 = 2 << 30;

/// An ONNX model, which gives a [`Graph`] for each shape of its inputs. All of them share its
/// weights. If its shapes depend on its data, it runs as a [function](Onnx::function).
///
/// ```no_run
/// use gradloom::{Device, Numerics, Tensor, import::Onnx};
///
/// let model = Onnx::open("resnet18.onnx")?;
/// let inputs = [("image", &Tensor::normal([1, 3, 224, 224], 1.0, 0)?)];
/// let outputs =
///     model.graph(inputs)?.compile(&Device::reference(), Numerics::default())?.run(inputs)?;
/// # Ok::<(), gradloom::Error>(())
/// ```
pub struct Onnx {
    network: Network,
    files: Vec<PathBuf>,
    /// The parameters that are untrained only because the file shows that they were not learnt.
    buffers: IndexSet<String>,
    weights: Weights,
}

/// The length that a model declares for one axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// This length only.
    Fixed(usize),
    /// Any length, under a name such as `batch_size`.
    Named(String),
    /// Any length.
    Any,
}

impl Onnx {
    /// Reads a model with its weights. External data must lie within the model's folder.
    ///
    /// If the model uses operators that are not supported, the error lists them all.
    pub fn open(path: impl AsRef<Path>) -> Result<Onnx> {
        Onnx::open_with(path.as_ref(), &|_| Ok(()))
    }

    /// The same for a file on the Hugging Face hub, such as
    /// `Xenova/all-MiniLM-L6-v2/onnx/model.onnx`. `owner/name@revision/..` names a branch, a tag or
    /// a commit.
    ///
    /// It and its external data are downloaded unless the cache has them.
    #[cfg(feature = "hub")]
    pub fn from_hub(address: &str) -> Result<Onnx> {
        let (id, name) = crate::models::Repository::split(address).ok_or_else(|| {
            Error::Input(format!("{address}: a file on the hub is owner/name/FILE"))
        })?;
        let repository = crate::models::Repository::open(id)?;
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        let fetch = |location: &str| repository.file(&format!("{folder}{location}")).map(drop);
        Onnx::open_with(&repository.file(name)?, &fetch)
    }

    /// `fetch` is given the location of each file of external data, before that is read.
    fn open_with(path: &Path, fetch: &dyn Fn(&str) -> Result<()>) -> Result<Onnx> {
        let mut file = UnchangedFile::open(path)?;
        let bytes = file.contents(LARGEST).map_err(|cause| Error::file(path, cause))?;
        let bytes = prost::bytes::Bytes::from(bytes);
        let model = proto::Model::decode(bytes)
            .map_err(|error| format!("it is not a whole ONNX model: {error}"));
        let onnx = model.and_then(|model| Onnx::new(model, path, fetch));
        // If the model has been written again meanwhile, the external data may be the new one's.
        file.check().map_err(|cause| Error::file(path, cause))?;
        onnx.map_err(|cause| explained(Error::file(path, cause), path, "an ONNX model"))
    }

    fn new(model: proto::Model, path: &Path, fetch: &dyn Fn(&str) -> Result<()>) -> Outcome<Onnx> {
        let mut graph = model.graph.ok_or("it is not a whole ONNX model: it has no graph")?;
        // The opsets of a model and of its functions must agree on each operator that they use.
        let of_functions = model.functions.iter().flat_map(|function| &function.opset_import);
        let mut opsets = model.opset_import.iter().chain(of_functions);
        let opset = opsets.find(|set| proto::is_standard(&set.domain)).map(|set| set.version);
        functions::inline(&mut graph, &model.functions)?;
        ops::check(&graph, opset)?;
        wiring::check(&graph)?;
        let (mut steps, repairs) = untied_steps(&mut graph, &model.producer_name)?;
        let Repairs { untied, zeros, mut doubts } = repairs;
        require!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported");
        let narrow = nibbles::names(&graph);
        nibbles::check_readers(&graph, &steps, &narrow)?;
        let attributes = steps
            .iter()
            .flat_map(|step| &step.node.attribute)
            .filter_map(|attribute| attribute.t.as_deref());
        let entries =
            graph.initializer.iter().chain(attributes).flat_map(|tensor| &tensor.external_data);
        let locations = entries.filter(|entry| entry.key == "location").map(|entry| &entry.value);
        let locations = IndexSet::<&String>::from_iter(locations);
        locations.iter().try_for_each(|own| fetch(own)).map_err(|error| error.to_string())?;
        let external = locations.into_iter().map(|own| path.with_file_name(own));
        let files: IndexSet<PathBuf> = external.chain([path.into()]).collect();
        let data = ExternalData::of(path);
        tensors::inline_attributes(&mut steps, &data)?;
        let initializer = |tensor: proto::Tensor| {
            let array = tensors::read_with(&tensor, &data)
                .map_err(|cause| format!("tensor {:?}: {cause}", tensor.name))?;
            Ok((tensor.name, array))
        };
        let input = |input: proto::ValueInfo| {
            let declaration = Declaration::new(input.ty)
                .map_err(|cause| format!("input {:?}: {cause}", input.name))?;
            Ok((input.name, declaration))
        };
        // Most of the time goes into touching new memory, which threads can share.
        let stored = std::mem::take(&mut graph.initializer);
        let initializers: Vec<_> = stored.into_par_iter().map(initializer).collect();
        let mut arrays: IndexMap<_, _> = initializers.into_iter().collect::<Outcome<_>>()?;
        let packed = packing::pack(&graph, &mut steps, &mut arrays, &narrow);
        let parameter =
            |(name, array): (String, _)| (name.clone(), Parameter::new(&name, Tensor::host(array)));
        let mut initializers = IndexMap::<_, _>::from_iter(arrays.into_iter().map(parameter));
        for (name, ty) in &zeros {
            let tensor =
                Tensor::full(ty.dtype, &ty.shape, 0.0).map_err(|error| error.to_string())?;
            initializers.insert(name.clone(), Parameter::new(name, tensor));
        }
        let provenance = Provenance::of(&graph, &steps);
        let are_learnt = Vec::from_iter(initializers.values().map(|one| provenance.is_learnt(one)));
        for name in initializers.keys() {
            let is_stored = |source: &&str| initializers.contains_key(*source);
            if let Some(source) = provenance.folded_parameters(name).find(is_stored) {
                let cause =
                    format!("is the exporter's copy of {source:?}, and no longer tied to it");
                doubts.insert(name.clone(), cause);
            }
        }
        let network = Network {
            path: path.into(),
            opset: opset.unwrap_or(0),
            inputs: graph.input.into_iter().map(input).collect::<Outcome<_>>()?,
            initializers,
            parameters: IndexSet::new(),
            steps,
            seed: Parameter::new("#seed", key_of(0)),
            outputs: graph.output.into_iter().map(|output| output.name).collect(),
        };
        let mut onnx = Onnx {
            network,
            files: files.into_iter().collect(),
            buffers: IndexSet::new(),
            weights: Weights::seeded(0),
        };
        onnx.choose_parameters(&are_learnt, &packed).map_err(|error| error.to_string())?;
        untied.iter().for_each(|own| onnx.note_untied(own));
        for (name, _) in &zeros {
            if let Ok(bias) = onnx.weights.get(name) {
                onnx.weights.note_formerly(&bias, Formerly::Absent);
            }
        }
        for (name, cause) in doubts {
            let advice = "Export the model with `optimize=False`, or freeze this weight, or name it \
                          in `Onnx::make_trainable` to train it as it is";
            onnx.weights.set_objection(&name, Some(format!("{name:?} {cause}. {advice}")));
        }
        Ok(onnx)
    }

    /// The files of earlier releases hold only the merged initializer, and may not have trained it.
    fn note_untied(&self, Untied { name, stored_as }: &Untied) {
        let Network { initializers, parameters, .. } = &self.network;
        let was_stored = self.weights.formerly(stored_as) != Some(Formerly::Absent);
        if parameters.contains(name) && parameters.contains(stored_as) && was_stored {
            let formerly = Formerly::PartOf(stored_as.clone());
            self.weights.note_formerly(&initializers[name], formerly);
            if self.weights.formerly(stored_as).is_none() {
                self.weights.note_formerly(&initializers[stored_as], Formerly::Untrained);
            }
        }
    }

    /// `are_learnt` has what the file shows of each initializer. The `packed` ones are weights.
    fn choose_parameters(
        &mut self,
        are_learnt: &[Option<bool>],
        packed: &HashSet<String>,
    ) -> Result<()> {
        let settings = settings(&self.network.steps);
        let zero_points = zero_points(&self.network.steps);
        for ((name, initializer), &is_learnt) in self.network.initializers.iter().zip(are_learnt) {
            let can_train = initializer.dtype().is_float() && !settings.contains(name);
            let is_learnt_number =
                can_train && is_learnt == Some(true) && initializer.shape().is_empty();
            let is_weight = is_weight(initializer) && !zero_points.contains(name);
            if !is_weight && !is_learnt_number && !packed.contains(name) {
                continue;
            }
            let is_buffer = can_train && is_learnt == Some(false);
            self.network.parameters.insert(name.clone());
            self.weights.insert(initializer.clone(), can_train && !is_buffer)?;
            if is_buffer {
                self.buffers.insert(name.clone());
                self.weights.note_formerly(initializer, Formerly::Trained);
            } else if is_learnt_number {
                self.weights.note_formerly(initializer, Formerly::Absent);
            }
        }
        Ok(())
    }

    /// The name, dtype and axes of each input that has no default. The axes are `None` if even
    /// their number is open.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, DType, Option<&[Dim]>)> {
        let required = self.network.required_inputs();
        required.map(|(name, input)| (name, input.dtype, input.dims.as_deref()))
    }

    /// For Gradloom's own commands: the model's file, and those of its external data.
    #[doc(hidden)]
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Makes these initializers parameters of later graphs, which later optimisers train.
    ///
    /// Weights with an axis are trained already, unless the file shows that they were buffers or
    /// constants. A single number is a constant, unless the file shows that it was learnt, since
    /// that lets rewriting recognise the formula that it is part of.
    ///
    /// An optimiser refuses a weight that the exporter may have made from several parameters, or
    /// from a tied one, unless it is named here.
    pub fn make_trainable<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let settings = settings(&self.network.steps);
        let missing = |name: &str| Error::Input(format!("the model has no weight called {name:?}"));
        let found = names
            .into_iter()
            .map(|name| self.network.initializers.get_key_value(name).ok_or_else(|| missing(name)));
        for (name, parameter) in found.collect::<Result<Vec<_>>>()? {
            self.weights.set_objection(name, None);
            if self.buffers.swap_remove(name) {
                self.weights.make_trainable(parameter);
            } else if self.network.parameters.insert(name.clone()) {
                self.weights.insert(
                    parameter.clone(),
                    parameter.dtype().is_float() && !settings.contains(name),
                )?;
            }
        }
        Ok(())
    }

    /// The graph for inputs shaped like these.
    ///
    /// An input whose elements determine a shape, such as the target of a `Reshape`, is static: the
    /// graph holds the value that is given here, and it is not among [`Graph::inputs`].
    ///
    /// It is an error if `If`, `NonZero`, `Compress`, `Unique` or `NonMaxSuppression` decides by
    /// the values of an input or a weight. [`Onnx::function`] runs such a model.
    pub fn graph<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Graph> {
        let inputs = self.network.checked(inputs).map_err(Error::Input)?;
        convert::graph(&self.network, &inputs, Source::InputsAndWeights)?.map_err(|why| why.error)
    }

    /// For Gradloom's own commands: the graph for all inputs shaped like these, whatever their
    /// values, or else why there is none.
    #[doc(hidden)]
    pub fn graph_for_any_values<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Result<Graph, String>> {
        let inputs = self.network.checked(inputs).map_err(Error::Input)?;
        Ok(convert::graph(&self.network, &inputs, Source::Weights)?.map_err(|why| why.cause))
    }

    /// The model on `device`, for inputs of any shapes and values. Its shapes and its branches may
    /// depend on computed data, and no input is static.
    ///
    /// ```no_run
    /// use gradloom::{Device, Numerics, Tensor, import::Onnx};
    ///
    /// let detect = Onnx::open("detector.onnx")?.function(&Device::auto()?, Numerics::default());
    /// let outputs = detect.run([("image", &Tensor::normal([1, 3, 640, 640], 1.0, 0)?)])?;
    /// println!("{} objects", outputs.get("boxes")?.shape()[0]);
    /// # Ok::<(), gradloom::Error>(())
    /// ```
    pub fn function(&self, device: &Device, numerics: Numerics) -> OnnxFunction {
        OnnxFunction::new(&self.network, device, numerics)
    }

    /// Copies the model into the trace of `inputs`, and gives its outputs. No input may determine a
    /// shape or a branch.
    #[track_caller]
    pub fn call<'t, 'n>(
        &self,
        t: &'t Tracer,
        inputs: impl IntoIterator<Item = (&'n str, Value<'t>)>,
    ) -> Named<'t> {
        let inputs = Vec::from_iter(inputs);
        let outputs = t.attempt(
            "the ONNX model",
            &Vec::from_iter(inputs.iter().map(|input| input.1)),
            || {
                let samples =
                    inputs.iter().map(|(_, value)| Tensor::full(value.dtype(), value.shape(), 0.0));
                let graph = (samples.collect::<Result<Vec<_>>>())
                    .and_then(|samples| {
                        self.graph(inputs.iter().map(|input| input.0).zip(&samples))
                    })
                    .map_err(|error| error.to_string())?;
                for (name, _) in &inputs {
                    require!(
                        graph.inputs().any(|(own, ..)| own == *name),
                        "the values of input {name:?} determine a shape"
                    );
                }
                Ok(t.call(&graph, inputs.iter().copied()))
            },
        );
        outputs.unwrap_or_else(|| Named::new(t, []))
    }

    /// Gives its random operators other numbers, in every graph and function that it has made or
    /// will make. Runs with the same seed draw the same numbers. The first seed is zero.
    pub fn set_seed(&self, seed: u64) -> Result<()> {
        self.network.seed.set(key_of(seed))
    }

    /// Its parameters, to train, freeze or save. A head's can be added to them.
    ///
    /// Integers, batch norms' statistics, and the scales of resizing and of quantising are not
    /// trainable. Nor is what the file shows to be a buffer or a folded constant.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }
}

fn key_of(seed: u64) -> Tensor {
    Tensor::new(&[seed as u32, (seed >> 32) as u32], [2]).expect("a key has two words")
}

/// Whether an initializer is a weight, and not the constant of a formula, a shape or a position.
fn is_weight(initializer: &Parameter) -> bool {
    let dtype = initializer.dtype();
    !initializer.shape().is_empty() && (dtype.is_float() || matches!(dtype, DType::I8 | DType::U8))
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dim::Fixed(length) => write!(f, "{length}"),
            Dim::Named(name) => f.write_str(name),
            Dim::Any => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Onnx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Onnx")
            .field("path", &self.network.path)
            .field("opset", &self.network.opset)
            .finish_non_exhaustive()
    }
}
