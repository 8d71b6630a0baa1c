//! Which of a function's programs keep their compiled shaders.
//!
//! A shape that comes back displaces the least recently used of those that recur, but only if it
//! has come back sooner than that one. So a cycle of too many shapes misses for the surplus alone,
//! where plain LRU would miss every time.

use super::Signature;
use crate::Program;
use std::collections::HashMap;
use std::sync::Arc;

/// How many programs keep their compiled shaders among those that have had one turn, and among
/// those that have had more. A shader takes over half a megabyte of the host's memory, so a shape
/// that passes by must cost little. But the few dozen lengths that batches are padded to must all
/// stay.
const MOST_PASSING: usize = 8;
const MOST_RECURRING: usize = 64;

#[derive(Default)]
pub(super) struct Turns {
    /// How often the shape has changed.
    count: u64,
    /// Each shape's last turn.
    last: HashMap<Signature, u64>,
    /// The programs that keep their shaders, the least recently used first.
    loaded: Vec<Loaded>,
}

struct Loaded {
    program: Arc<Program>,
    turn: u64,
    /// Whether its shape has come back after another, or it was compiled ahead.
    recurs: bool,
}

impl Turns {
    /// Makes `program` the most recently used, and unloads any that are then too many.
    pub fn take(&mut self, signature: Signature, program: &Arc<Program>, is_ahead: bool) {
        let is_same = |entry: &Loaded| Arc::ptr_eq(&entry.program, program);
        if !is_ahead && self.loaded.last().is_some_and(is_same) {
            return;
        }
        self.count += 1;
        let previous = self.last.insert(signature, self.count);
        self.loaded.retain(|entry| !is_same(entry));

        let mut recurring = self.loaded.iter().filter(|entry| entry.recurs);
        let displaced = recurring.nth_back(MOST_RECURRING - 1);
        let earns_a_place = |previous: u64| displaced.is_none_or(|entry| entry.turn < previous);
        let recurs = is_ahead || previous.is_some_and(earns_a_place);
        self.loaded.push(Loaded { program: program.clone(), turn: self.count, recurs });
        unload_oldest(&mut self.loaded, false, MOST_PASSING);
        unload_oldest(&mut self.loaded, true, MOST_RECURRING);
    }
}

/// Unloads all but the `most` recent of the programs that recur, or of those that do not.
fn unload_oldest(loaded: &mut Vec<Loaded>, recurs: bool, most: usize) {
    /// A program's slot and its entry hold it. Any other holder is a caller, who may be running it.
    const OWN_HOLDERS: usize = 2;
    let mut left = loaded.iter().filter(|entry| entry.recurs == recurs).count();
    let is_stale = |entry: &mut Loaded| {
        let is_old = entry.recurs == recurs && left > most;
        left -= usize::from(is_old);
        is_old && Arc::strong_count(&entry.program) == OWN_HOLDERS
    };
    loaded.extract_if(.., is_stale).for_each(|entry| entry.program.unload());
}
