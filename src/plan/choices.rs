//! Switches on the planner's choices, with which Gradloom's own tests and benchmarks measure them.

use crate::hash::fnv;
use crate::{Error, Result};
use gradloom_passes::fuse::{RULES, Rule};
use gradloom_passes::partition::Region;
use indexmap::IndexSet;

/// The groups of choices that no rule makes.
pub(super) const PREPARATION: &str = "preparation";
pub(super) const OVERLAP: &str = "overlap";

/// The name of each group.
pub fn choice_groups() -> Vec<&'static str> {
    let names = RULES.iter().map(|rule| rule.group).chain([PREPARATION, OVERLAP]);
    IndexSet::<&str>::from_iter(names).into_iter().collect()
}

/// By default every choice is made, by the cost model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    /// The groups that are switched off.
    pub without: Vec<String>,
    /// The seed of noise on each price. It leads to kernels that the cost model would never choose.
    pub noise: Option<u64>,
}

impl Choices {
    pub fn verify(&self) -> Result<()> {
        let groups = choice_groups();
        match self.without.iter().find(|group| !groups.contains(&group.as_str())) {
            Some(group) => {
                Err(Error::Input(format!("there is no group {group:?}, only {groups:?}")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn allows(&self, group: &str) -> bool {
        !self.without.iter().any(|own| own == group)
    }

    pub(super) fn rules(&self) -> Vec<&'static Rule> {
        RULES.iter().filter(|rule| self.allows(rule.group)).collect()
    }

    /// What a region's price is multiplied by: one, or with noise a power of two from 1/8 to 8.
    pub(super) fn distortion(&self, region: &Region) -> f64 {
        let noisy =
            |seed| f64::from(1 << (fnv(format!("{seed} {}", region.graph).bytes()) % 7)) / 8.0;
        self.noise.map_or(1.0, noisy)
    }
}
