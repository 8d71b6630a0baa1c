//! A bitonic sort of short lines, in workgroup memory.
//!
//! ```text
//! load the items, and pad each line to a power of two
//! for each run of 2, 4, 8, ... items:
//!     for each distance from half a run down to 1:
//!         order the pairs of items that far apart, every other run backwards; barrier
//! store the first positions of each line
//! ```
//!
//! A workgroup holds one line, or as many as give each thread a pair. The network is from Batcher,
//! "Sorting Networks and Their Applications" (1968).

use super::Item;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::shader::{Index, Memory, Place, U32, Val};
use crate::work::{Launch, THREADS, Work};

/// The most items in a line: four pairs a thread.
const LONGEST: usize = 2048;

/// The item at a place of a line.
pub type Source<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>, Index<'s>) -> Item<'s>;
/// Takes a line, a rank in it, and the position of the item with that rank.
pub type Sink<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>, Place<'s>, Val<'s>);

#[derive(Clone, Copy)]
pub struct Network {
    pub lines: usize,
    pub length: usize,
    /// How many ranks of each line go to the sink.
    pub wanted: usize,
    /// The words in an item.
    pub words: usize,
}

impl Network {
    /// The longest line of items with so many words that the device can sort.
    pub fn capacity(work: &Work<'_>, words: usize) -> usize {
        let fitting = work.job.target.workgroup_bytes / (words * size_of::<u32>());
        LONGEST.min(1 << fitting.ilog2())
    }

    pub fn sort(self, work: &Work<'_>, source: Source<'_>, sink: Sink<'_>) -> Result<(), Refusal> {
        let Network { lines, length, wanted, words } = self;
        let padded = length.next_power_of_two();
        let slots = padded.max(2 * THREADS);
        let group_lines = slots / padded;
        let launch = Launch {
            name: "sort",
            summary: format!("{lines} lines of {length} by a network, {group_lines} a workgroup"),
            groups: lines.div_ceil(group_lines),
            threads: THREADS,
        };
        work.kernel(launch, |values, group, thread| {
            let shader = values.shader;
            let items = Items((0..words).map(|_| shader.shared("words", U32, slots)).collect());

            shader.comment("Load the items, with padding after each line.");
            for turn in 0..slots / THREADS {
                let slot = thread + turn * THREADS;
                let line = (group * group_lines + slot / padded).clamped(lines);
                let place = (slot % padded).clamped(length);
                items.store(slot, &source(values, line.at, place.at).or_padding(place.inside));
            }
            shader.barrier();

            shader.comment("Merge runs of twice the length in each phase.");
            shader.repeat("phase", padded.ilog2() as usize, |phase| {
                shader.repeat_until("step", phase + 1, |step| {
                    let distance = (shader.word(1) << (phase.val() - step.val())).hint("distance");
                    // The last run is a whole line, and so never goes backwards.
                    let run = (shader.word(2) << phase.val()) & shader.word(padded as u32 - 1);
                    for turn in 0..slots / 2 / THREADS {
                        let pair = (thread + turn * THREADS).val();
                        let within = pair & (distance - shader.word(1));
                        let low = shader.define("low", pair + pair - within);
                        let high = shader.define("high", low + distance);
                        let is_forwards = (low & run.hint("run")).is(0);
                        items.order([low, high].map(|at| at.assume_below(slots)), is_forwards);
                    }
                    shader.barrier();
                });
            });

            shader.comment("Store the first positions of each line.");
            for turn in 0..(group_lines * wanted).div_ceil(THREADS) {
                let result = (thread + turn * THREADS).clamped(group_lines * wanted);
                let own_line = result.at / wanted;
                let line = (group * group_lines + own_line).clamped(lines);
                let rank = Place { at: result.at % wanted, inside: result.inside & line.inside };
                let position = items.0[words - 1].read("position", own_line * padded + rank.at);
                sink(values, line.at, rank, position);
            }
        })
    }
}

/// Items in workgroup memory, with an array for each of their words.
struct Items<'s>(Vec<Memory<'s>>);

impl<'s> Items<'s> {
    fn store(&self, slot: Index<'s>, item: &Item<'s>) {
        self.0.iter().zip(&item.0).for_each(|(memory, &word)| memory.store(slot, word));
    }

    /// Swaps two items, unless they are in order.
    fn order(&self, [low, high]: [Index<'s>; 2], is_forwards: Val<'s>) {
        let read = |stem, slot| Item(self.0.iter().map(|words| words.read(stem, slot)).collect());
        let first = read("first", low);
        let second = read("second", high);
        low.shader().when(second.precedes(&first).compare("==", is_forwards), || {
            self.store(low, &second);
            self.store(high, &first);
        });
    }
}
