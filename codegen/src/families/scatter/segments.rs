//! A scatter of many updates that combine, as a sort and a segmented reduction.
//!
//! ```text
//! sort the entries by destination, stably
//! for each chunk of 32 sorted rows:
//!     combine each run of rows with one destination
//!     apply the runs to the result, but for the first and the last, which may go on next door
//!     pass those two on
//! do the same with the rows that were passed on, until they are one chunk, which applies all
//! ```
//!
//! A thread has four columns of one chunk, so it has the same work however skewed the indices are.
//! Each destination is written once, by one thread. A long sum is a tree with a fixed shape. The
//! levels are those of Bell and Garland's product with a matrix in coordinate format, in
//! "Implementing Sparse Matrix-Vector Multiplication on Throughput-Oriented Processors" (2009).

use super::Scatter;
use super::rows::{Rows, Share};
use crate::evaluate::{Evaluator, binary, register_dtype};
use crate::families::accumulator::identity;
use crate::families::sort::{Pairs, Radix, Unsorted};
use crate::shader::{Index, Kind, Length, Place, Val};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::{DType, Reduction};

/// The rows of a thread. Each level then has a sixteenth of the rows of the one below.
const CHUNK: usize = 32;
/// The rows that a thread loads at once, so that it waits for memory once.
const BATCH: usize = 8;

pub fn lower(work: &Work<'_>, scatter: Scatter<'_>, reduction: Reduction) -> Result<(), Refusal> {
    let rows = &Rows::of(scatter);
    let dtype = register_dtype(scatter.ty.dtype);
    let row_size = rows.planes * rows.columns;
    let sorts_updates = row_size == 1 && dtype != DType::I64;
    let entries = work.outer_length("entries", scatter.indices_ty.shape.iter().copied());
    let sorted = Radix::new(work, 1, entries)?.sort(Unsorted {
        bits: rows.key_bits(),
        key: &|values, _, entry| rows.key(values, entry),
        payload: &|values, _, entry| {
            if !sorts_updates {
                return entry.val();
            }
            let (_, share) = rows.share(1, values.shader.index(0));
            rows.updates(values, entry, &share)[0].bitcast(Kind::U32)
        },
    })?;

    let mut levels = vec![Level { length: entries, partials: None }];
    let mut length = entries;
    while length.nominal() > CHUNK {
        length = length.div_ceil(CHUNK).times(2);
        levels
            .push(Level { length, partials: Some(work.scratch(dtype, length.get() * row_size)?) });
    }
    let segments = Segments { rows, reduction, dtype, sorted, sorts_updates, levels };
    (0..segments.levels.len()).try_for_each(|level| segments.combine(work, level))
}

struct Segments<'a> {
    rows: &'a Rows<'a>,
    reduction: Reduction,
    /// The accumulator's dtype.
    dtype: DType,
    /// The keys are destinations. An update that is dropped has the one after the last.
    sorted: Pairs,
    /// Whether a row is one word, and is itself the payload. If not, its entry's number is.
    sorts_updates: bool,
    levels: Vec<Level>,
}

/// Rows in the order of their destinations.
struct Level {
    length: Length,
    /// The first and the last run of each chunk of the level below. The lowest has the updates.
    partials: Option<Slot>,
}

/// What a thread has loaded for one row.
struct Row<'s> {
    key: Val<'s>,
    destination: Place<'s>,
    terms: Vec<Val<'s>>,
    /// What the destination holds.
    old_values: Vec<Val<'s>>,
}

impl Segments<'_> {
    /// Adds the kernel of one level.
    fn combine(&self, work: &Work<'_>, level: usize) -> Result<(), Refusal> {
        let length = self.levels[level].length;
        let above = self.levels.get(level + 1);
        let chunks = length.div_ceil(CHUNK);
        let batches = length.nominal().min(CHUNK).div_ceil(BATCH);
        let summary = format!("{} sorted rows, a thread for each chunk of {CHUNK}", length.get());
        work.kernel_for_each(
            "segments",
            summary,
            self.rows.threads(chunks.get()),
            |values, thread| {
                let shader = values.shader;
                let (chunk, share) = self.rows.share(chunks, thread);
                let op = |a, b| binary(self.reduction.binary(), self.dtype, a, b).hint("combined");
                let identity =
                    identity(shader, self.reduction, self.dtype, length.get()).hint("identity");
                let identities = vec![identity; share.columns.len()];
                let run = shader.vars("run", &identities);
                let first_run = shader.vars("first_run", &identities);
                let first_key = shader.keep(self.key(values, level, chunk * CHUNK));

                shader.repeat("batch", batches, |batch| {
                    shader.comment("Load a batch of rows, and the key after them.");
                    let start = chunk * CHUNK + batch * BATCH;
                    let loaded = (0..BATCH).map(|row| self.row(values, level, start + row, &share));
                    let loaded = Vec::from_iter(loaded);
                    let mut key_after = self.key(values, level, start + BATCH);
                    if above.is_some() {
                        // The last run does not end here, so it is what is left after the loop.
                        let is_last_batch = batch.within(batches - 1, 1).inside;
                        key_after = is_last_batch.select(loaded[BATCH - 1].key, key_after);
                    }
                    let keys = Vec::from_iter(loaded.iter().map(|row| row.key).chain([key_after]));
                    let numbers =
                        loaded.iter().flat_map(|row| row.terms.iter().chain(&row.old_values));
                    shader.keep_loads(keys.iter().chain(numbers).copied());

                    shader.comment("Add each to its run, and apply the runs that end.");
                    for (row, &next_key) in loaded.iter().zip(&keys[1..]) {
                        run.update(|lane, sum| op(sum, row.terms[lane]));
                        shader.when(row.key.compare("!=", next_key), || {
                            let sums = run.get();
                            let is_passed_on =
                                shader.truth(above.is_some()) & row.key.compare("==", first_key);
                            shader.when(is_passed_on, || first_run.update(|lane, _| sums[lane]));
                            shader.when(!is_passed_on & row.destination.inside, || {
                                let results = row.old_values.iter().zip(&sums);
                                let results =
                                    Vec::from_iter(results.map(|(&old, &sum)| op(old, sum)));
                                self.rows.store(values, row.destination.at, &share, &results);
                            });
                            run.update(|_, _| identity);
                        });
                    }
                });

                if let Some(above @ &Level { partials: Some(slot), .. }) = above {
                    shader
                        .comment("Pass on the first and the last run. A lone run counts as last.");
                    for (end, sums) in [first_run, run].into_iter().enumerate() {
                        let positions = self.positions(above, chunk * 2 + end, &share);
                        let places = Vec::from_iter(positions.into_iter().map(Place::at));
                        values.store(slot, self.dtype, &places, &sums.get());
                    }
                }
            },
        )
    }

    /// The key of any row of a level. Those past the end are dropped.
    fn key<'s>(&self, values: &Evaluator<'s>, level: usize, row: Index<'s>) -> Val<'s> {
        let shader = values.shader;
        let Place { at, inside } = row.clamped(self.levels[level].length);
        let key = match level {
            0 => self.sorted.key(values, shader.index(0), at),
            _ => self.key(values, level - 1, at / 2 * CHUNK + at % 2 * (CHUNK - 1)),
        };
        inside.select(key, shader.index(self.rows.destinations).val()).hint("key")
    }

    fn row<'s>(
        &self,
        values: &Evaluator<'s>,
        level: usize,
        row: Index<'s>,
        share: &Share<'s>,
    ) -> Row<'s> {
        let key = self.key(values, level, row);
        let destination = key.any_position().clamped(self.rows.destinations);
        let level = &self.levels[level];
        let terms = self.terms(values, level, row.clamped(level.length).at, share);
        let old_values = self.rows.old_values(values, destination.at, share);
        Row { key, destination, terms, old_values }
    }

    fn terms<'s>(
        &self,
        values: &Evaluator<'s>,
        level: &Level,
        row: Index<'s>,
        share: &Share<'s>,
    ) -> Vec<Val<'s>> {
        let shader = values.shader;
        if let Some(slot) = level.partials {
            let positions = self.positions(level, row, share);
            return positions.into_iter().map(|at| values.load(slot, self.dtype, at)).collect();
        }
        let payload = self.sorted.payload(values, shader.index(0), row);
        if self.sorts_updates {
            let kind = identity(shader, self.reduction, self.dtype, level.length.get()).ty().kind();
            vec![payload.bitcast(kind)]
        } else {
            self.rows.updates(values, payload.assume_below(self.rows.entries), share)
        }
    }

    /// Where a thread's share of a row lies among a level's partials.
    fn positions<'s>(&self, level: &Level, row: Index<'s>, share: &Share<'s>) -> Vec<Index<'s>> {
        let start = (share.plane * level.length.get() + row) * self.rows.columns;
        share.columns.iter().map(|&column| start + column).collect()
    }
}
