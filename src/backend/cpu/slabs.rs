//! The stage that runs a whole routine on each slab of a region: a few planes of its images.
//!
//! What passes between the routine's stages is then as small as a slab, and stays in one thread's
//! cache. `lower/slabs.rs` finds the regions that can be cut so.

use super::memory::{Memory, View};
use super::stage::{Crew, Stage, Stages};
use smallvec::SmallVec;

/// How many operands and results a slab has without allocating.
const INLINE_BUFFERS: usize = 32;

pub struct Slabs {
    /// What computes one slab from its parts of the operands.
    pub slab: Stages,
    pub count: usize,
    /// Where each slab's part of each operand begins.
    pub operands: Vec<View>,
    /// They are dense, and each slab has an equal part of each.
    pub results: Vec<View>,
}

impl Stage for Slabs {
    fn scratch_bytes(&self) -> usize {
        self.slab.scratch_bytes(1)
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        crew.share(self.count, &|slab, scratch| {
            let operands: SmallVec<[_; INLINE_BUFFERS]> =
                self.operands.iter().map(|starts| memory.tail(starts, slab)).collect();
            let own = |view: &View| {
                let length = view.layout.elements() / self.count;
                // SAFETY: each slab has positions of its own, and each result a buffer of its own.
                unsafe { memory.slice_mut(view, slab * length..(slab + 1) * length) }
            };
            let mut results: SmallVec<[_; INLINE_BUFFERS]> = self.results.iter().map(own).collect();
            self.slab.run(&operands, &mut results, scratch, 1);
        });
    }
}
