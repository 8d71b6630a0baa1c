//! Finding, as a kernel starts, the blocks at either end that a mask wholly hides.
//!
//! Padding and the unfilled part of a cache lie at the end, and what a sliding window has left
//! behind at the start. Each thread tests its own scores, a block at a time, until one of them
//! counts.

use super::causal::BlockRange;
use super::problem::Problem;
use crate::shader::{Index, Length, U32, Val};

/// With fewer streamed rows than this, a search costs more than it could save.
const FEWEST_ROWS: usize = 256;
/// The same on a software driver, whose tests are small.
const FEWEST_EMULATED_ROWS: usize = 32;
/// The workgroup memory of a search from each end: one word, padded to a quad.
pub const SEARCH_BYTES: usize = 2 * 16;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    First,
    Last,
}

/// Whether there are enough streamed rows to repay a search.
pub fn is_worth_a_search(problem: &Problem, is_software: bool) -> bool {
    let fewest = if is_software { FEWEST_EMULATED_ROWS } else { FEWEST_ROWS };
    // The size class that ends at the threshold is almost all below it.
    let rows = problem.streamed_rows();
    let length = if rows.varies() { rows.nominal() - 1 } else { rows.get() };
    length >= fewest
}

impl<'s> BlockRange<'s> {
    /// What is left for the whole workgroup without the blocks at one `end` in which no thread
    /// finds a score that `counts`. There are `all` blocks of streamed rows.
    pub fn trimmed(
        self,
        end: End,
        all: Length,
        counts: impl Fn(Index<'s>) -> Val<'s>,
    ) -> BlockRange<'s> {
        if self.count.constant().is_some_and(|count| count <= 1) {
            return self;
        }
        let shader = self.first.shader();
        shader.comment("Count the blocks that are left without those whose weights are all zero.");
        let most = shader.shared("needed", U32, 1);
        let only = shader.index(0);
        most.store_racing(only, shader.word(0));
        let left = shader.var("left", self.count.val());
        shader.repeat_until("tested", self.count, |tested| {
            let last = (left.get() - shader.word(1)).assume_below(all.bound());
            let block = self.first + if end == End::Last { last } else { tested };
            let block =
                if all.varies() { block.clamped(all).at } else { block.at_most(all.get() - 1) };
            shader.leave_when(counts(block));
            left.set(last.val());
        });
        shader.barrier();
        most.raise(only, left.get());
        let count = most.read_uniformly("needed", only).assume_below(all.bound() + 1);
        let first = match end {
            End::First => {
                ((self.first + self.count).val() - count.val()).assume_below(all.bound() + 1)
            }
            End::Last => self.first,
        };
        BlockRange { first, count }
    }

    /// The other blocks among `all`: those before these, and those after.
    pub fn others(self, all: Length) -> [BlockRange<'s>; 2] {
        let shader = self.first.shader();
        let end = (self.first + self.count).val().assume_below(all.bound() + 1);
        [
            BlockRange { first: shader.index(0), count: self.first },
            BlockRange { first: end, count: end.short_of(all) },
        ]
    }
}
