//! The tensors that a model runs on.

use crate::{Outcome, note};
pub use gradloom::suite::{Inputs, named, seeded};
use indexmap::IndexMap;

/// The lengths that `--dim` gives to a model's open axes.
pub struct Lengths<'d> {
    given: &'d [(String, usize)],
    used: IndexMap<String, usize>,
}

impl Lengths<'_> {
    pub fn new(given: &[(String, usize)]) -> Lengths<'_> {
        Lengths { given, used: IndexMap::new() }
    }

    pub fn of(&mut self, name: &str, default: usize) -> usize {
        let given = self.given.iter().rfind(|(other, _)| other == name);
        *self.used.entry(name.into()).or_insert(given.map_or(default, |&(_, length)| length))
    }

    /// Refuses a name that no axis has, and tells the user which lengths were assumed. Gives
    /// their names.
    pub fn finish(mut self) -> Outcome<Vec<String>> {
        if let Some((name, _)) = self.given.iter().find(|(name, _)| !self.used.contains_key(name)) {
            let names = Vec::from_iter(self.used.keys());
            return Err(
                format!("--dim {name}: the model has no such open axis; it has {names:?}").into()
            );
        }
        self.used.retain(|name, _| self.given.iter().all(|(other, _)| other != name));
        self.used.iter().for_each(|(name, length)| note(format!("assuming --dim {name}={length}")));
        Ok(self.used.into_keys().collect())
    }
}
