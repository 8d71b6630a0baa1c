//! Fetching the next operands from memory while a product computes.
//!
//! The processor does not foresee the short, scattered rows of a block, and a burst of prefetches
//! stalls it as loads would. So a stage lists what it will need next, and its innermost loop asks
//! for a little of that now and then.

use super::memory::LINE;
use super::vector::prefetch;
use bytemuck::cast_slice_mut;

/// A tensor of fewer elements is likely to be in the L2 cache already, and is not prefetched.
pub const CACHED_ELEMENTS: usize = 1 << 16;
/// The cache lines that one entry stands for.
const LINES: usize = 4;
/// The most entries, which come to half of an L2 cache.
const ENTRIES: usize = 2048;

/// The addresses that will be needed soon.
pub struct Wishes<'w> {
    entries: &'w mut [usize],
    count: usize,
}

impl<'w> Wishes<'w> {
    /// The scratch memory that it needs.
    pub const BYTES: usize = ENTRIES * size_of::<usize>();

    pub fn new(scratch: &'w mut [u8]) -> Wishes<'w> {
        Wishes { entries: cast_slice_mut(scratch), count: 0 }
    }

    /// Lists `bytes` from `address`, as far as there is room.
    #[inline]
    pub fn add(&mut self, address: usize, bytes: usize) {
        let mut line = address / LINE * LINE;
        while line < address + bytes && self.count < self.entries.len() {
            self.entries[self.count] = line;
            self.count += 1;
            line += LINES * LINE;
        }
    }

    /// Empties the list into a stream that ends within so many `turns`.
    pub fn spread(&mut self, turns: usize) -> Stream<'_> {
        let count = std::mem::take(&mut self.count);
        Stream { entries: &self.entries[..count], rate: count.div_ceil(turns) }
    }
}

/// Addresses that are asked for a few at a time.
#[derive(Clone, Copy)]
pub struct Stream<'s> {
    entries: &'s [usize],
    rate: usize,
}

impl Stream<'_> {
    /// Asks for the next few.
    #[inline(always)]
    pub fn turn(&mut self) {
        let (now, later) = self.entries.split_at(self.rate.min(self.entries.len()));
        self.entries = later;
        for &address in now {
            for line in 0..LINES {
                prefetch(std::ptr::without_provenance::<u8>(address + line * LINE));
            }
        }
    }
}
