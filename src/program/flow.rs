//! Following a plan's loops and branches. See [`Schedule`](crate::plan::Schedule).

use super::stepper::{Stepper, running};
use crate::Result;
use crate::backend::places::Place;
use crate::plan::{Block, Passes, Window};

/// A while loop on the GPU that has taken so many steps takes one more than before until it next
/// reads its condition. So its waits grow as the logarithm of its steps, and at most a fifth of
/// those are idle.
const STEPS_FOR_ONE_MORE: usize = 4;

/// How far a block has come since it was last entered from outside.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    passes: usize,
    /// The passes before which a while loop does not read its condition again.
    next_test: usize,
}

impl Stepper<'_> {
    /// Whether entering a block must wait for the GPU to give its condition.
    pub(super) fn awaits_condition(&self, block: usize) -> bool {
        let Progress { passes, next_test } = self.progress[block];
        self.compiled.plan.memory.awaits_condition[block]
            && passes >= next_test
            && !self.is_gated(block)
    }

    /// Whether a block is the first of two branches that are both queued, behind a
    /// [gate](super::gates).
    fn is_gated(&self, block: usize) -> bool {
        self.may_idle && self.compiled.executable.as_ref().is_some_and(|own| own.has_gate(block))
    }

    /// Reads a block's condition from the GPU, for [`Stepper::enter`].
    pub(super) async fn fetch_condition(&mut self, block: usize) -> Result<()> {
        let plan = &*self.compiled.plan;
        let passes = plan.schedule.blocks[block].head.passes;
        let Some(id) = passes.condition() else { return Ok(()) };
        let buffer = plan.memory.gpu.values[&id];
        let condition = running(&mut self.gpu).array(buffer, &plan.graph[id].ty).await?;
        self.fetched = Some(condition.view::<u8>()[0] != 0);
        if matches!(passes, Passes::While { idles: true, .. }) && self.may_idle {
            let progress = &mut self.progress[block];
            progress.next_test = progress.passes + 1 + progress.passes / STEPS_FOR_ONE_MORE;
        }
        Ok(())
    }

    /// Begins a pass through a block, or goes on after it.
    pub(super) fn enter(&mut self, at: usize) {
        let plan = &*self.compiled.plan;
        let block = &plan.schedule.blocks[at];
        let runs = match block.head.passes {
            Passes::Counted { length, .. } => self.progress[at].passes < length,
            Passes::While { condition, .. } | Passes::Then { condition } => {
                match plan.memory.awaits_condition[at] {
                    true => self.fetched.take().unwrap_or(true),
                    false => self.host.bytes(condition)[0] != 0,
                }
            }
            // Only the end of its `Then` leads here. Gated branches hold no other block.
            Passes::Else => self.is_gated(at - 1),
        };
        if let Some(run) = &mut self.gpu {
            run.open_gate(at);
        }
        if !runs {
            self.progress[at] = Progress::default();
            let is_else_next = matches!(block.head.passes, Passes::Then { .. });
            self.next = block.instructions.end + usize::from(is_else_next);
            return;
        }
        let position = self.position(at);
        for window in &block.head.slices {
            if let Some([own, row]) = self.open(block, window, position) {
                running(&mut self.gpu).copy(row, own, window.stride);
            }
        }
        for window in &block.head.rows {
            self.open(block, window, position);
        }
    }

    /// Ends a pass through a block.
    pub(super) fn leave(&mut self, at: usize) {
        let plan = &*self.compiled.plan;
        let block = &plan.schedule.blocks[at];
        if !block.head.passes.is_loop() {
            return;
        }
        let position = self.position(at);
        for window in &block.head.rows {
            if let Some([own, row]) = self.open(block, window, position) {
                running(&mut self.gpu).copy(own, row, window.stride);
            }
        }
        for [old, new] in &block.head.carries {
            let (values, places) = self.side(block);
            places.swap(values[old], values[new]);
        }
        self.progress[at].passes += 1;
        self.next = block.instructions.start;
    }

    /// The row of its sequences that a block is at.
    fn position(&self, at: usize) -> usize {
        let passes = self.progress[at].passes;
        match self.compiled.plan.schedule.blocks[at].head.passes {
            Passes::Counted { length, is_reversed: true, .. } => length - 1 - passes,
            _ => passes,
        }
    }

    /// Moves a window to a row. If the GPU cannot bind that, it gives the window's own place and
    /// the row's instead, to copy between.
    fn open(&mut self, block: &Block, window: &Window, position: usize) -> Option<[Place; 2]> {
        let is_on_gpu = self.compiled.plan.kernels[block.steps.start].is_on_gpu();
        let (values, places) = self.side(block);
        let (page, offset) = window.locate(position);
        let (own, row) = (values[&window.value], places.of(values[&page]).after(offset));
        if is_on_gpu && !window.is_aligned() {
            return Some([Place::start_of(own), row]);
        }
        places.set(own, row);
        None
    }
}
