//! A stable radix sort of keys with a payload each.
//!
//! ```text
//! for each digit of the keys, from the least significant: sort the pairs stably by that digit
//! ```
//!
//! `pass` has the kernels. The passes go back and forth between two places in scratch memory.

use super::pass::{Pair, Pass, Sink, Source, Tiling};
use crate::evaluate::Evaluator;
use crate::shader::{Index, Length, Place, Val};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::DType;

/// Pairs to be sorted.
#[derive(Clone, Copy)]
pub struct Unsorted<'a> {
    /// How many low bits of a key can be set.
    pub bits: usize,
    pub key: Source<'a>,
    pub payload: Source<'a>,
}

/// Lines of pairs in scratch memory.
#[derive(Clone, Copy)]
pub struct Pairs {
    keys: Slot,
    payloads: Slot,
    length: usize,
}

impl Pairs {
    pub fn key<'s>(self, values: &Evaluator<'s>, line: Index<'s>, at: Index<'s>) -> Val<'s> {
        values.load(self.keys, DType::U32, line * self.length + at).hint("key")
    }

    pub fn payload<'s>(self, values: &Evaluator<'s>, line: Index<'s>, at: Index<'s>) -> Val<'s> {
        values.load(self.payloads, DType::U32, line * self.length + at).hint("payload")
    }

    fn store<'s>(self, values: &Evaluator<'s>, line: Index<'s>, rank: Place<'s>, pair: Pair<'s>) {
        let place = [Place::at(line * self.length + rank.at)];
        values.shader.when(rank.inside, || {
            values.store(self.keys, DType::U32, &place, &[pair.key]);
            values.store(self.payloads, DType::U32, &place, &[pair.payload]);
        });
    }
}

/// Sorts lines of one length, any number of times, in the same scratch memory.
pub struct Radix<'w> {
    work: &'w Work<'w>,
    tiling: Tiling,
    /// At most two, in the order in which they were last written.
    buffers: Vec<Pairs>,
}

impl<'w> Radix<'w> {
    pub fn new(work: &'w Work<'w>, lines: usize, length: Length) -> Result<Radix<'w>, Refusal> {
        Ok(Radix { work, tiling: Tiling::new(work, lines, length)?, buffers: Vec::new() })
    }

    /// Adds the kernels of a sort. The next sort may read the result, but overwrites it.
    pub fn sort(&mut self, unsorted: Unsorted<'_>) -> Result<Pairs, Refusal> {
        let mut sorted = self.store_pass(unsorted, 0, None)?;
        for number in 1..self.passes(unsorted) {
            sorted = self.store_pass(unsorted, number, Some(sorted))?;
        }
        Ok(sorted)
    }

    /// The same, with the result going to `sink`.
    pub fn sort_into(&mut self, unsorted: Unsorted<'_>, sink: Sink<'_>) -> Result<(), Refusal> {
        let last = self.passes(unsorted) - 1;
        let mut so_far = None;
        for number in 0..last {
            so_far = Some(self.store_pass(unsorted, number, so_far)?);
        }
        self.pass(unsorted, last, so_far, sink)
    }

    fn passes(&self, unsorted: Unsorted<'_>) -> usize {
        unsorted.bits.div_ceil(self.tiling.widest_digit)
    }

    /// Adds one pass, which reads what the others have made `so_far` unless it is the first.
    fn pass(
        &self,
        unsorted: Unsorted<'_>,
        number: usize,
        so_far: Option<Pairs>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        let bits = unsorted.bits.div_ceil(self.passes(unsorted));
        let pass = Pass { tiling: self.tiling, shift: number * bits, bits };
        match so_far {
            None => pass.lower(self.work, unsorted.key, unsorted.payload, sink),
            Some(pairs) => pass.lower(
                self.work,
                &|values, line, at| pairs.key(values, line, at),
                &|values, line, at| pairs.payload(values, line, at),
                sink,
            ),
        }
    }

    /// The same, into the buffers that the pass before did not write.
    fn store_pass(
        &mut self,
        unsorted: Unsorted<'_>,
        number: usize,
        so_far: Option<Pairs>,
    ) -> Result<Pairs, Refusal> {
        let (lines, length) = (self.tiling.lines, self.tiling.length.get());
        let to = if self.buffers.len() == 2 {
            self.buffers.remove(0)
        } else {
            let words = || self.work.scratch(DType::U32, lines * length);
            Pairs { keys: words()?, payloads: words()?, length }
        };
        self.buffers.push(to);
        self.pass(unsorted, number, so_far, &|values, line, rank, pair| {
            to.store(values, line, rank, pair)
        })?;
        Ok(to)
    }
}
