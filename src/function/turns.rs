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
/// How many stay among those that have had more, if they have shaders or large tensors of their own.
/// A shader takes over half a megabyte of the host's memory.
const MOST_RECURRING: usize = 64;
/// How many if they are light, and hold little but a plan. It covers every length of a text
/// encoder's usual context, with as many to spare.
const MOST_RECURRING_LIGHT: usize = 1024;
/// The most bytes of a light program's own tensors, such as a few rows of positions.
const MOST_LIGHT_BYTES: usize = 64 << 10;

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
        is_light: bool,
    },
}

impl Standing {
    /// How many programs of this standing stay loaded.
    fn places(self) -> usize {
        match self {
            Standing::Passing => MOST_PASSING,
            Standing::Recurring { is_light: false } => MOST_RECURRING,
            Standing::Recurring { is_light: true } => MOST_RECURRING_LIGHT,
        }
    }
}

impl Turns {
    /// Makes the `program` in `slot` the most recently used, and unloads any that are then too many.
    /// Gives whether it has unloaded any.
    pub fn take(&mut self, slot: &Arc<Slot>, program: &Arc<Program>, is_ahead: bool) -> bool {
        let is_same = |entry: &Loaded| Arc::ptr_eq(&entry.program, program);
        if !is_ahead && self.loaded.last().is_some_and(is_same) {
            return false;
        }
        self.count += 1;
        let previous = slot.take_turn(self.count);
        self.loaded.retain(|entry| !Arc::ptr_eq(&entry.slot, slot));

        let is_light = program.own_bytes().is_some_and(|bytes| bytes <= MOST_LIGHT_BYTES);
        let recurring = Standing::Recurring { is_light };
        let mut rivals = self.loaded.iter().filter(|entry| entry.standing == recurring);
        let displaced = rivals.nth_back(recurring.places() - 1);
        let earns_a_place = |previous: u64| displaced.is_none_or(|entry| entry.turn < previous);
        let recurs = is_ahead || previous.is_some_and(earns_a_place);
        let standing = if recurs { recurring } else { Standing::Passing };
        let (slot, program) = (slot.clone(), program.clone());
        self.loaded.push(Loaded { slot, program, turn: self.count, standing });
        let count = self.loaded.len();
        self.unload_oldest(standing);
        self.loaded.len() < count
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
