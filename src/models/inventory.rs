//! Which tensors of a checkpoint a model has read, and which it has not.

use super::{Checkpoint, Model};
use crate::nn::Stored;
use crate::sync::lock;
use crate::{Parameter, Result, Tensor};
use gradloom_ir::Type;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

/// Where a model's parameters came from, and what is left of its checkpoint. Each list is sorted.
#[derive(Clone, Debug)]
pub struct Inventory {
    loaded: Vec<String>,
    seeded: Vec<String>,
    unused: Vec<String>,
}

impl Inventory {
    /// The checkpoint's tensors that were read.
    pub fn loaded(&self) -> &[String] {
        &self.loaded
    }

    /// The parameters that did not start from the checkpoint, such as those of a new head.
    pub fn seeded(&self) -> &[String] {
        &self.seeded
    }

    /// The checkpoint's tensors that nothing has read. [`Model::save`] keeps them.
    pub fn unused(&self) -> &[String] {
        &self.unused
    }
}

impl Model {
    /// What was loaded, seeded and left unused, counting the layers added to its weights so far.
    pub fn inventory(&self) -> Inventory {
        let ledger = &self.ledger;
        let parameters = self.weights.all();
        let own = if ledger.is_seeded { &parameters[..] } else { &parameters[self.built..] };
        let read = lock(&ledger.read);
        let is_seeded = |name: &&str| !read.contains(&ledger.checkpoint.stored_name(name));
        let mut seeded =
            Vec::from_iter(own.iter().map(Parameter::name).filter(is_seeded).map(String::from));
        seeded.sort();
        let (loaded, unused) =
            ledger.checkpoint.names().map(String::from).partition(|name| read.contains(name));
        Inventory { loaded, seeded, unused }
    }
}

/// A checkpoint, and what one model has taken from it.
pub(super) struct Ledger {
    pub checkpoint: Checkpoint,
    /// Whether only its config is used.
    pub is_seeded: bool,
    /// The prefix of the network's names, without a last dot.
    base: String,
    read: Mutex<BTreeSet<String>>,
    /// Those of them that are a fine-tuned head's, which users may ask for again.
    of_head: Mutex<BTreeSet<String>>,
    /// For each parameter that was joined from several tensors, their names in order.
    parts: Mutex<BTreeMap<String, Vec<String>>>,
}

impl Ledger {
    pub fn new(checkpoint: Checkpoint, is_seeded: bool, base: String) -> Ledger {
        Ledger {
            checkpoint,
            is_seeded,
            base,
            read: Mutex::default(),
            of_head: Mutex::default(),
            parts: Mutex::default(),
        }
    }

    /// Notes that the parameter called `name` was read.
    pub fn note(&self, name: &str) {
        lock(&self.read).insert(self.checkpoint.stored_name(name));
    }

    pub fn note_head(&self, name: &str) {
        lock(&self.of_head).insert(name.into());
    }

    pub fn note_parts(&self, name: String, parts: Vec<String>) {
        lock(&self.parts).insert(name, parts);
    }

    /// The tensors that the parameter called `name` was joined from, if it was.
    pub fn parts(&self, name: &str) -> Option<Vec<String>> {
        lock(&self.parts).get(name).cloned()
    }

    pub fn has_read(&self, name: &str) -> bool {
        lock(&self.read).contains(name)
    }

    /// An unused tensor or a head's, of `shape`, that only a prefix sets apart from `name`.
    fn near_miss(&self, name: &str, shape: &[usize]) -> Option<&str> {
        let is_free = |stored: &str| !self.has_read(stored) || lock(&self.of_head).contains(stored);
        let is_near = |stored: &str| {
            let within_base = stored.strip_prefix(&format!("{}.", self.base)).unwrap_or(stored);
            ends_in(stored, name) || ends_in(name, within_base)
        };
        let has_shape =
            |stored: &str| self.checkpoint.tensor(stored).is_ok_and(|own| own.shape() == shape);
        self.checkpoint
            .names()
            .find(|stored| is_free(stored) && is_near(stored) && has_shape(stored))
    }
}

impl Stored for Ledger {
    fn value(&self, name: &str, ty: &Type) -> Result<Option<Tensor>> {
        let checkpoint = &self.checkpoint;
        if checkpoint.contains(&checkpoint.stored_name(name)) {
            let tensor = checkpoint
                .fitting(name, ty.dtype, &ty.shape)
                .map_err(|cause| checkpoint.fault(cause))?;
            self.note(name);
            return tensor.cast(ty.dtype).map(Some);
        }
        match self.near_miss(name, &ty.shape) {
            None => Ok(None),
            Some(stored) => Err(checkpoint.fault(format!(
                "it has no tensor {name:?}, but it has {stored:?}; use that name to load it, or \
                 one unlike it for a new layer"
            ))),
        }
    }
}

/// Whether the dotted name `whole` ends in the parts `tail`. What every layer has does not count.
fn ends_in(whole: &str, tail: &str) -> bool {
    let is_suffix =
        whole.strip_suffix(tail).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    is_suffix && !matches!(tail, "weight" | "bias")
}
