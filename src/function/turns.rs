//! Which of a function's programs stay loaded.
//!
//! A shape that comes back displaces the least recently used of those that recur, but only if it
//! has come back sooner than that one. So a cycle of too many shapes misses for the surplus alone,
//! where plain LRU would miss every time.

use super::slot::Slot;
use crate::Program;
use std::sync::Arc;

/// How many programs stay among those that have had one turn. A shape that passes by must cost
/// little.
const MOST_PASSING: usize = 8;
/// How many stay among those that have had more, if they have shaders of their own. A shader takes
/// over half a megabyte of the host's memory.
const MOST_RECURRING: usize = 64;
/// How many if they share shaders, and so hold only a plan. It covers every length of a text
/// encoder's usual context, with as many to spare.
const MOST_RECURRING_SHARED: usize = 1024;

#[derive(Default)]
pub(super) struct Turns {
    /// How often the shape has changed.
    count: u64,
    /// The programs that are loaded, the least recently used first.
    loaded: Vec<Loaded>,
}

struct Loaded {
    slot: Arc<Slot>,
    program: Arc<Program>,
    turn: u64,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Passing,
    /// Its shape has come back after another, or it was compiled ahead.
    Recurring {
        shares_shaders: bool,
    },
}

impl Standing {
    /// How many programs of this standing stay loaded.
    fn places(self) -> usize {
        match self {
            Standing::Passing => MOST_PASSING,
            Standing::Recurring { shares_shaders: false } => MOST_RECURRING,
            Standing::Recurring { shares_shaders: true } => MOST_RECURRING_SHARED,
        }
    }
}

impl Turns {
    /// Makes the `program` in `slot` the most recently used, and unloads any that are then too many.
    pub fn take(&mut self, slot: &Arc<Slot>, program: &Arc<Program>, is_ahead: bool) {
        let is_same = |entry: &Loaded| Arc::ptr_eq(&entry.program, program);
        if !is_ahead && self.loaded.last().is_some_and(is_same) {
            return;
        }
        self.count += 1;
        let previous = slot.take_turn(self.count);
        self.loaded.retain(|entry| !Arc::ptr_eq(&entry.slot, slot));

        let recurring = Standing::Recurring { shares_shaders: program.shares_shaders() };
        let mut rivals = self.loaded.iter().filter(|entry| entry.standing == recurring);
        let displaced = rivals.nth_back(recurring.places() - 1);
        let earns_a_place = |previous: u64| displaced.is_none_or(|entry| entry.turn < previous);
        let recurs = is_ahead || previous.is_some_and(earns_a_place);
        let standing = if recurs { recurring } else { Standing::Passing };
        let (slot, program) = (slot.clone(), program.clone());
        self.loaded.push(Loaded { slot, program, turn: self.count, standing });
        self.unload_oldest(standing);
    }

    /// Unloads the programs of a standing that have lost their places.
    fn unload_oldest(&mut self, standing: Standing) {
        /// A program's slot and its entry hold it. Any other holder is a caller, who may be running
        /// it.
        const OWN_HOLDERS: usize = 2;
        let mut left = self.loaded.iter().filter(|entry| entry.standing == standing).count();
        let is_stale = |entry: &mut Loaded| {
            let is_old = entry.standing == standing && left > standing.places();
            left -= usize::from(is_old);
            is_old && Arc::strong_count(&entry.program) <= OWN_HOLDERS
        };
        self.loaded.extract_if(.., is_stale).for_each(|entry| entry.slot.unload());
    }
}
