//! Adding up one part of a bucket.
//!
//! ```text
//! ends = the running sums of the lengths of the bucket's runs
//! for each of this thread's places in the part:
//!     find its run among the ends, by binary search, and load the update there
//! add the updates up
//! ```
//!
//! So threads have equal work, however long the runs are.

use super::fixed::{FixedSums, Term};
use super::{Buckets, PART};
use crate::evaluate::Evaluator;
use crate::families::prefix::Prefix;
use crate::shader::{Index, Memory, Place, U32, Val};
use gradloom_ir::DType;

/// The runs of one bucket, as one sequence of updates.
pub struct Runs<'a, 's> {
    buckets: &'a Buckets<'a>,
    values: &'a Evaluator<'s>,
    thread: Index<'s>,
    /// Where each tile's run ends in the sequence. It goes on to a power of two of tiles.
    ends: Memory<'s>,
    /// How much further on in the buffers than in the sequence each run lies.
    shifts: Memory<'s>,
    /// The length of the sequence.
    pub total: Val<'s>,
}

impl<'a, 's> Runs<'a, 's> {
    /// The tables are ready after the next barrier.
    pub fn new(
        buckets: &'a Buckets<'a>,
        values: &'a Evaluator<'s>,
        prefix: &Prefix<'s>,
        thread: Index<'s>,
        bucket: Index<'s>,
    ) -> Runs<'a, 's> {
        let shader = values.shader;
        shader.comment("Lay the bucket's runs end to end.");
        let own_tiles = buckets.scanned(thread, buckets.tiles.next_power_of_two());
        let size = own_tiles.len() * buckets.threads;
        let [ends, shifts] = ["ends", "shifts"].map(|stem| shader.shared(stem, U32, size));
        let start = |tile: Index<'s>, bucket: Index<'s>| {
            let at = tile.clamped(buckets.tiles).at * (buckets.buckets + 1) + bucket;
            values.load(buckets.starts, DType::U32, at).hint("start")
        };
        let lengths = Vec::from_iter(own_tiles.iter().map(|&tile| {
            let length = start(tile, bucket + 1) - start(tile, bucket);
            tile.clamped(buckets.tiles).inside.select(length, shader.word(0))
        }));
        let sums = prefix.sums_of_each(&lengths);
        for ((&tile, length), sums) in own_tiles.iter().zip(lengths).zip(&sums) {
            ends.store(tile, sums.before + length);
            shifts
                .store(tile, (tile * buckets.tile_size).val() + start(tile, bucket) - sums.before);
        }
        Runs { buckets, values, thread, ends, shifts, total: sums[0].total }
    }

    /// The sums of a further part, or else of the first.
    pub fn add_up(&self, part: Option<Val<'s>>) -> FixedSums<'s> {
        let shader = self.values.shader;
        let Buckets { threads, tile_size, bucket_size, .. } = *self.buckets;
        let sums = FixedSums::new(self.thread, bucket_size);
        shader.barrier();

        let end_of_run =
            |at: Val<'s>| self.ends.read("end", self.tiles_of(&[at - shader.word(1)])[0]);
        let part_size = shader.word(PART as u32);
        let (from, to) = match part {
            Some(part) => (end_of_run(part * part_size), end_of_run(part * part_size + part_size)),
            None => (shader.word(0), end_of_run(part_size)),
        };
        // One batch covers a bucket with an update for each destination, and some to spare.
        let held = bucket_size / threads + 1;
        let batch_size = held * threads;
        let length = shader.define("length", to - from).assume_below(PART + tile_size);
        let more_batches = (length.val().max(shader.word(1)) - shader.word(1))
            .assume_below(length.bound())
            / batch_size;
        let batch = |number: Index<'s>| {
            let own = (0..held).map(|turn| number * batch_size + self.thread + turn * threads);
            self.terms(&Vec::from_iter(own.map(|at| from + at.val())), to)
        };

        shader.comment("Measure the terms, and then add them. The first batch is loaded once.");
        let first_batch = batch(shader.index(0));
        for visit in [FixedSums::measure, FixedSums::add] {
            first_batch.iter().for_each(|&term| visit(&sums, term));
            shader.repeat_until("batch", more_batches, |number| {
                batch(number + 1).into_iter().for_each(|term| visit(&sums, term));
            });
            shader.barrier();
        }
        sums
    }

    /// The updates at some places of the sequence. Those from `end` on belong to no sum.
    fn terms(&self, places: &[Val<'s>], end: Val<'s>) -> Vec<Term<'s>> {
        let Buckets { tiles, tile_size, bucket_size, .. } = *self.buckets;
        let term = |(&place, tile): (&Val<'s>, Index<'s>)| {
            let at =
                (self.shifts.read("shift", tile) + place).any_position().clamped(tiles * tile_size);
            let load = |slot| self.values.load(slot, DType::U32, at.at);
            // What lies between the runs is undefined.
            let sum = load(self.buckets.places).any_position() % bucket_size;
            Term {
                sum: Place { at: sum, inside: place.compare("<", end) },
                bits: load(self.buckets.updates),
            }
        };
        let terms = Vec::from_iter(places.iter().zip(self.tiles_of(places)).map(term));
        self.values.shader.keep_loads(terms.iter().flat_map(|term| [term.sum.at.val(), term.bits]));
        terms
    }

    /// The tile whose run holds each of some places, or the last, by binary searches side by side.
    fn tiles_of(&self, places: &[Val<'s>]) -> Vec<Index<'s>> {
        let shader = self.values.shader;
        let padded = self.buckets.tiles.next_power_of_two();
        let tiles = Vec::from_iter(places.iter().map(|_| shader.var("tile", shader.word(0))));
        shader.repeat("halving", padded.ilog2() as usize, |halving| {
            let step = shader.define("step", shader.word(padded as u32 / 2) >> halving.val());
            for (tile, &place) in tiles.iter().zip(places) {
                let tried = shader.define("tried", tile.get() + step);
                let end = self.ends.read("end", (tried - shader.word(1)).assume_below(padded));
                tile.update(|tile| end.compare("<=", place).select(tried, tile));
            }
        });
        tiles.iter().map(|tile| tile.get().assume_below(padded)).collect()
    }
}
