//! What a function keeps of one shape.

use crate::sync::lock;
use crate::{Graph, Program, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub(super) struct Slot {
    /// Locked while its program compiles, which then holds up no run of another shape.
    kept: Mutex<Kept>,
    /// The number of its last turn, or zero before its first.
    turn: AtomicU64,
}

#[derive(Default)]
enum Kept {
    #[default]
    Nothing,
    Program(Arc<Program>),
    /// The graph of a program that has been dropped. The closure may not trace the same one again.
    Graph(Graph),
}

impl Slot {
    /// Its program. If it has none, `compile` makes one, and gets the graph of any earlier one.
    pub fn program(
        &self,
        compile: impl FnOnce(Option<&Graph>) -> Result<Program>,
    ) -> Result<Arc<Program>> {
        let kept = &mut *lock(&self.kept);
        let program = Arc::new(match kept {
            Kept::Program(program) => return Ok(program.clone()),
            Kept::Graph(graph) => compile(Some(graph))?,
            Kept::Nothing => compile(None)?,
        });
        *kept = Kept::Program(program.clone());
        Ok(program)
    }

    pub fn is_empty(&self) -> bool {
        matches!(*lock(&self.kept), Kept::Nothing)
    }

    /// Notes a turn, and gives the one before it.
    pub fn take_turn(&self, turn: u64) -> Option<u64> {
        Some(self.turn.swap(turn, Ordering::Relaxed)).filter(|&previous| previous > 0)
    }

    /// Frees what it can of its program, which a later run gets back with the same bits.
    ///
    /// One with shaders of its own frees those, and keeps its plan, which may be tuned. One that
    /// shares them has only its plan to free, and planning it again gives the same.
    pub fn unload(&self) {
        let kept = &mut *lock(&self.kept);
        match kept {
            Kept::Program(program) if program.shares_shaders() => {
                *kept = Kept::Graph(program.graph.clone());
            }
            Kept::Program(program) => program.unload(),
            Kept::Graph(_) | Kept::Nothing => {}
        }
    }
}
