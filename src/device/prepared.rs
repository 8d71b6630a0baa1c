//! The prepared values that a device's programs share.
//!
//! Each lives in a slot, which goes by the *recipe* of the value: the kernels that make it, and the
//! parameters and constants that they start from. Equal recipes give equal bits, so it does not
//! matter which program fills a slot. The programs own the slots, and the device only finds them.

use crate::Tensor;
use crate::parameter::Version;
use crate::sync::lock;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Mutex, Weak};

#[derive(Default)]
pub(crate) struct PreparedValues {
    keys: [RandomState; 2],
    slots: Mutex<HashMap<Recipe, Weak<Slot>>>,
}

/// A hash of how a value is made. With 128 bits and random keys, unequal recipes never collide.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Recipe([u64; 2]);

/// A prepared value, with the latest version among the parameters that it was made from.
#[derive(Default)]
pub(crate) struct Slot(Mutex<Option<(Version, Tensor)>>);

impl PreparedValues {
    pub fn recipe(&self, ingredients: impl Hash) -> Recipe {
        Recipe(self.keys.each_ref().map(|key| key.hash_one(&ingredients)))
    }

    /// The slot of each recipe, which is new unless a program has it already.
    pub fn slots(&self, recipes: impl Iterator<Item = Recipe>) -> Vec<Arc<Slot>> {
        let slots = &mut *lock(&self.slots);
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = |recipe| {
            let known = slots.entry(recipe).or_default();
            let slot = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&slot);
            slot
        };
        recipes.map(slot).collect()
    }
}

impl Slot {
    /// Its value, if that is of this version.
    pub fn get(&self, version: Version) -> Option<Tensor> {
        lock(&self.0).as_ref().filter(|(own, _)| *own == version).map(|(_, value)| value.clone())
    }

    /// Empties it, so that the value's memory can be used again.
    pub fn take(&self) -> Option<(Version, Tensor)> {
        lock(&self.0).take()
    }

    /// Keeps `value`, unless another run has stored a later one meanwhile.
    pub fn put(&self, version: Version, value: Tensor) {
        let held = &mut *lock(&self.0);
        if held.as_ref().is_none_or(|(own, _)| *own <= version) {
            *held = Some((version, value));
        }
    }
}
