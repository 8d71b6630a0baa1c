//! A model's parameters, by name.

use super::Init;
use crate::hash::fnv;
use crate::sync::lock;
use crate::{DType, Error, Parameter, Result, Tensor};
use gradloom_ir::Type;
use indexmap::IndexMap;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, MutexGuard};

/// The parameters of a model, or of the part of it under one prefix. Clones share them.
///
/// Names are joined with dots, as PyTorch's are. To tie two layers, give both one [`Parameter`].
#[derive(Clone)]
pub struct Weights {
    store: Arc<Store>,
    /// Empty, or a path that ends in a dot.
    prefix: String,
    stored: Option<Arc<dyn Stored>>,
}

/// Where new parameters get their values, in place of the seed.
pub(crate) trait Stored: Send + Sync {
    /// The value for a parameter of this whole name and type, if there is one.
    fn value(&self, name: &str, ty: &Type) -> Result<Option<Tensor>>;
}

/// What has to hear of it when parameters are frozen or unfrozen.
pub(crate) trait Watcher: Send + Sync {
    fn frozen(&self, parameters: &[Parameter]);
    fn unfrozen(&self, parameters: &[Parameter]);
}

struct Store {
    seed: u64,
    key: Parameter,
    entries: Mutex<IndexMap<Arc<str>, Entry>>,
    watchers: Mutex<Vec<Arc<dyn Watcher>>>,
}

struct Entry {
    parameter: Parameter,
    is_trainable: bool,
    /// Whether it was trainable until it was frozen, unlike a buffer.
    is_frozen: bool,
    /// Whether any optimiser was built to train it.
    has_optimiser: bool,
    /// Whether one more layer may ask for it by name, and share it.
    is_offered: bool,
    formerly: Option<Formerly>,
    /// Why no optimiser is to train it, although it is trainable.
    objection: Option<String>,
}

/// How the files of earlier releases differ for a parameter.
#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(not(feature = "onnx"), expect(dead_code, reason = "only that importer notes any"))]
pub(crate) enum Formerly {
    /// They may lack it.
    Absent,
    /// They may hold an optimiser's state for it.
    Trained,
    /// They may lack an optimiser's state for it.
    Untrained,
    /// They may lack it and its state, as it was one with the parameter of this name.
    PartOf(String),
}

impl Weights {
    /// No parameters yet. Each new one is drawn from `seed` and its name, so the order of making
    /// them does not matter.
    pub fn seeded(seed: u64) -> Weights {
        let key =
            Tensor::new(&[seed as u32, (seed >> 32) as u32], [2]).expect("a key has two words");
        let store = Store {
            seed,
            key: Parameter::new(crate::trace::RANDOM_STATE, key),
            entries: Mutex::default(),
            watchers: Mutex::default(),
        };
        Weights { store: Arc::new(store), prefix: String::new(), stored: None }
    }

    /// The part under `name`, such as `"encoder"` or a layer's number.
    pub fn at(&self, name: impl Display) -> Weights {
        Weights { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// A new f32 parameter for an optimiser to train.
    pub fn parameter(
        &self,
        name: &str,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> Result<Parameter> {
        let shape = shape.as_ref();
        self.drawn(name, shape, |seed| init.tensor(shape, seed))
    }

    /// A new parameter that is saved with the others but never trained, such as a running mean.
    pub fn buffer(&self, name: &str, value: Tensor) -> Result<Parameter> {
        let name = format!("{}{name}", self.prefix);
        let value = self.stored_value(&name, value.ty())?.unwrap_or(value);
        self.insert(Parameter::new(&name, value), false)
    }

    /// Takes in parameters that exist already, such as those of a loaded [`Graph`](crate::Graph),
    /// under their own names.
    ///
    /// Each name must lie under this prefix. Floats are trainable, but for a batch norm's running
    /// statistics. The state of an earlier optimiser is left out.
    pub fn adopt<'p>(&self, parameters: impl IntoIterator<Item = &'p Parameter>) -> Result<()> {
        let parameters =
            Vec::from_iter(parameters.into_iter().filter(|one| !is_training_state(one.name())));
        if let Some(outside) = parameters.iter().find(|one| !one.name().starts_with(&self.prefix)) {
            return Err(Error::Input(format!(
                "{:?} keeps its name, which is not in {self:?}",
                outside.name()
            )));
        }
        parameters.into_iter().try_for_each(|one| {
            let is_statistic =
                matches!(one.name().rsplit('.').next(), Some("running_mean" | "running_var"));
            self.insert(one.clone(), one.dtype().is_float() && !is_statistic).map(drop)
        })
    }

    /// The parameter called `name` here.
    pub fn get(&self, name: &str) -> Result<Parameter> {
        let name = format!("{}{name}", self.prefix);
        let found = self.entries().get(&*name).map(|entry| entry.parameter.clone());
        found.ok_or_else(|| Error::Input(format!("there is no parameter {name:?}")))
    }

    /// Every parameter here, in the order in which they were made.
    pub fn all(&self) -> Vec<Parameter> {
        self.select(|_| true)
    }

    /// Those that are neither buffers nor frozen.
    pub fn trainable(&self) -> Vec<Parameter> {
        self.select(|entry| entry.is_trainable)
    }

    /// Keeps every optimiser from changing the parameters here. If there is none, that is an error.
    ///
    /// A step that was traced earlier and trains one of them fails from now on, so trace it again.
    pub fn freeze(&self) -> Result<()> {
        self.freeze_where(|_| true)
    }

    /// The same for those that `is_frozen` picks.
    pub fn freeze_where(&self, is_frozen: impl Fn(&Parameter) -> bool) -> Result<()> {
        let frozen = Vec::from_iter(self.all().into_iter().filter(is_frozen));
        for parameter in &frozen {
            let entry = &mut self.entries()[parameter.name()];
            entry.is_frozen |= std::mem::take(&mut entry.is_trainable);
        }
        for watcher in lock(&self.store.watchers).iter() {
            watcher.frozen(&frozen);
        }
        if frozen.is_empty() {
            Err(Error::Input(format!("{self:?} has nothing to freeze")))
        } else {
            Ok(())
        }
    }

    /// Lets optimisers change the frozen parameters here again. If there is none, that is an error.
    ///
    /// An optimiser takes up those that were not yet frozen when it was built. A step that was traced
    /// while one was frozen fails from now on, so trace it again.
    pub fn unfreeze(&self) -> Result<()> {
        let frozen = self.frozen();
        if frozen.is_empty() {
            return Err(Error::Input(format!("{self:?} has nothing that is frozen")));
        }
        for parameter in &frozen {
            let entry = &mut self.entries()[parameter.name()];
            (entry.is_trainable, entry.is_frozen) = (true, false);
        }
        lock(&self.store.watchers).iter().for_each(|watcher| watcher.unfrozen(&frozen));
        Ok(())
    }

    pub(crate) fn frozen(&self) -> Vec<Parameter> {
        self.select(|entry| entry.is_frozen && !entry.is_trainable)
    }

    /// [`Weights::parameter`], for one that `draw` makes from a seed.
    pub(crate) fn drawn(
        &self,
        name: &str,
        shape: &[usize],
        draw: impl FnOnce(u64) -> Result<Tensor>,
    ) -> Result<Parameter> {
        let name = format!("{}{name}", self.prefix);
        if let Some(shared) = self.claim(&name, shape)? {
            return Ok(shared);
        }
        let tensor = match self.stored_value(&name, &Type::new(DType::F32, shape))? {
            Some(stored) => stored,
            None => draw(self.seed_of(&name)).map_err(|error| match error {
                Error::Memory(cause) => Error::Memory(format!("parameter {name:?}: {cause}")),
                cause => Error::Input(format!("parameter {name:?}: {cause}")),
            })?,
        };
        self.insert(Parameter::new(&name, tensor), true)
    }

    /// The same place, whose new parameters are looked up first.
    pub(crate) fn reading(self, stored: Arc<dyn Stored>) -> Weights {
        Weights { stored: Some(stored), ..self }
    }

    /// Gives `parameter`, which is one of these, to the next layer that is made with its name.
    pub(crate) fn offer(&self, parameter: &Parameter) {
        self.entries()[parameter.name()].is_offered = true;
    }

    /// Whether the parameter of this whole name is still on [offer](Weights::offer).
    pub(crate) fn is_offered(&self, name: &str) -> bool {
        self.entries().get(name).is_some_and(|entry| entry.is_offered)
    }

    /// Has later optimisers train `parameter`, which is one of these.
    #[cfg(feature = "onnx")]
    pub(crate) fn make_trainable(&self, parameter: &Parameter) {
        self.entries()[parameter.name()].is_trainable = true;
    }

    /// Notes how earlier releases stored `parameter`, which is one of these.
    #[cfg(feature = "onnx")]
    pub(crate) fn note_formerly(&self, parameter: &Parameter, formerly: Formerly) {
        self.entries()[parameter.name()].formerly = Some(formerly);
    }

    /// Gives or withdraws a reason not to train the parameter of this whole name, if there is one.
    #[cfg(feature = "onnx")]
    pub(crate) fn set_objection(&self, name: &str, objection: Option<String>) {
        if let Some(entry) = self.entries().get_mut(name) {
            entry.objection = objection;
        }
    }

    /// Why `parameter`, which is one of these, is not to be trained.
    pub(crate) fn objection(&self, parameter: &Parameter) -> Option<String> {
        self.entries()[parameter.name()].objection.clone()
    }

    /// What was noted for the parameter of this whole name.
    pub(crate) fn formerly(&self, name: &str) -> Option<Formerly> {
        self.entries().get(name)?.formerly.clone()
    }

    /// Notes that an optimiser trains `parameters`, and has `watcher` told of any that are frozen.
    pub(crate) fn entrust(&self, parameters: &[Parameter], watcher: Arc<dyn Watcher>) {
        for parameter in parameters {
            self.entries()[parameter.name()].has_optimiser = true;
        }
        lock(&self.store.watchers).push(watcher);
    }

    /// Those that are trainable, but that no optimiser was built to train.
    pub(crate) fn without_optimiser(&self) -> Vec<Parameter> {
        self.select(|entry| entry.is_trainable && !entry.has_optimiser)
    }

    /// Whether `parameter`, which is one of these, is neither a buffer nor frozen.
    pub(crate) fn is_trainable(&self, parameter: &Parameter) -> bool {
        self.entries()[parameter.name()].is_trainable
    }

    /// The seed of the parameter with this whole name.
    pub(crate) fn seed_of(&self, name: &str) -> u64 {
        fnv(self.store.seed.to_le_bytes().into_iter().chain(name.bytes()))
    }

    /// The whole model that this is part of.
    pub(crate) fn root(&self) -> Weights {
        Weights { prefix: String::new(), ..self.clone() }
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The random state of training.
    pub(crate) fn key(&self) -> &Parameter {
        &self.store.key
    }

    pub(crate) fn insert(&self, parameter: Parameter, is_trainable: bool) -> Result<Parameter> {
        let mut entries = self.entries();
        if entries.contains_key(parameter.name()) {
            return Err(Error::Input(format!(
                "there is already a parameter called {:?}",
                parameter.name()
            )));
        }
        entries.insert(
            parameter.name.clone(),
            Entry {
                parameter: parameter.clone(),
                is_trainable,
                is_frozen: false,
                has_optimiser: false,
                is_offered: false,
                formerly: None,
                objection: None,
            },
        );
        Ok(parameter)
    }

    fn stored_value(&self, name: &str, ty: &Type) -> Result<Option<Tensor>> {
        self.stored.as_ref().map_or(Ok(None), |stored| stored.value(name, ty))
    }

    /// The parameter of this whole name, if it is on offer.
    fn claim(&self, name: &str, shape: &[usize]) -> Result<Option<Parameter>> {
        let mut entries = self.entries();
        let Some(entry) = entries.get_mut(name).filter(|entry| entry.is_offered) else {
            return Ok(None);
        };
        if entry.parameter.shape() != shape {
            return Err(Error::Input(format!(
                "the model's own {name:?} is {}, not {shape:?}; give a new layer another name",
                entry.parameter.ty
            )));
        }
        entry.is_offered = false;
        Ok(Some(entry.parameter.clone()))
    }

    fn select(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Parameter> {
        let is_here =
            |entry: &&Entry| entry.parameter.name().starts_with(&self.prefix) && is_wanted(entry);
        self.entries().values().filter(is_here).map(|entry| entry.parameter.clone()).collect()
    }

    fn entries(&self) -> MutexGuard<'_, IndexMap<Arc<str>, Entry>> {
        lock(&self.store.entries)
    }
}

/// Whether a parameter of this name is an optimiser's or the random state, and no part of a model.
pub(crate) fn is_training_state(name: &str) -> bool {
    name.starts_with("optimiser/") || name.starts_with("training/")
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Weights").field(&format!("{}*", self.prefix)).finish()
    }
}
