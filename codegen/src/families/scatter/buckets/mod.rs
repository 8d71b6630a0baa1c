//! A scatter that adds many single f32s, in buckets of destinations that fit workgroup memory.
//!
//! ```text
//! bucket:    for each tile of updates: group them by bucket, which leaves a run for each
//! add:       for each bucket: add up the first part of its runs, and store the result
//! overflow:  for each further part of any bucket: add it up
//! merge:     add those sums to the result
//! ```
//!
//! A workgroup has one tile, or one part of a bucket. Parts share out a bucket that skewed indices
//! have filled, and otherwise the last two kernels end at once. The order within a run varies from
//! one time to the next. But a part has whole runs, and `fixed` adds in any order to the same bits.
//!
//! It moves each update twice, where a radix sort would move it six times. Grouping before adding
//! is the propagation blocking of Beamer, Asanović and Patterson, "Reducing PageRank Communication
//! via Propagation Blocking" (2017).

mod fixed;
mod runs;

use super::Scatter;
use super::rows::Rows;
use crate::evaluate::binary;
use crate::families::prefix::Prefix;
use crate::families::team::tree;
use crate::shader::{Index, Kind, Place, U32};
use crate::work::{Launch, THREADS, Work};
use crate::{Refusal, Slot};
use fixed::{MOST_TERMS, Total};
use gradloom_ir::{Binary, DType, Reduction};
use runs::Runs;

/// The most updates in a tile. A bucket has half as many destinations, as each takes two words.
const LARGEST_TILE: usize = 8192;
/// Workgroup memory is a tile's words, and this share of them for each of three tables.
const TABLE_SHARE: usize = 8;
/// A part has the runs that start within so many updates. With the last of them it is still few
/// enough for one sum.
const PART: usize = MOST_TERMS / 2;
/// The most destinations for each update. Every bucket costs time, however empty it is.
const SPARSEST: usize = 16;
/// Workgroup memory lets a core hold only two workgroups, so they must be large to hide its waits.
const MOST_THREADS: usize = 512;
/// The parts that a thread of the merge loads at once, and adds up before they join the rest.
const MERGED: usize = 16;

pub struct Buckets<'a> {
    scatter: Scatter<'a>,
    rows: Rows<'a>,
    threads: usize,
    tile_size: usize,
    tiles: usize,
    bucket_size: usize,
    buckets: usize,
    /// For each update, in the order of the runs: its place in its bucket, and its bits.
    places: Slot,
    updates: Slot,
    /// For each tile, where each bucket's run starts, and then where the last ends.
    starts: Slot,
    /// For each bucket, how many parts it has after the first.
    further_parts: Slot,
}

/// Where the words lie that say which part a workgroup of the overflow has: its bucket, its number
/// there, and how many further parts that has. All are zero if it has none.
const BUCKET_WORD: usize = 0;
const PART_WORD: usize = 1;
const COUNT_WORD: usize = 2;
const ASSIGNMENT_WORDS: usize = 3;

impl<'a> Buckets<'a> {
    /// The buckets of a scatter, if it suits them and their tables fit workgroup memory.
    pub fn of(work: &Work<'_>, scatter: Scatter<'a>) -> Result<Option<Buckets<'a>>, Refusal> {
        let rows = Rows::of(scatter);
        let target = work.job.target;
        let threads = MOST_THREADS.min(target.threads);
        let words = target.workgroup_bytes / size_of::<u32>() * TABLE_SHARE / (TABLE_SHARE + 3);
        let capacity = LARGEST_TILE.min(1 << words.ilog2());
        let tile_size = capacity.min(rows.entries.next_multiple_of(threads));
        let tiles = rows.entries.div_ceil(tile_size);
        let bucket_size = capacity / 2;
        let buckets = rows.destinations.div_ceil(bucket_size);

        let adds_f32s = scatter.reduction == Some(Reduction::Sum) && scatter.ty.dtype == DType::F32;
        let suits = adds_f32s
            && rows.planes * rows.columns == 1
            && rows.destinations / SPARSEST <= rows.entries
            && tiles.max(buckets) <= capacity / TABLE_SHARE;
        if !suits {
            return Ok(None);
        }
        let words = |count| work.scratch(DType::U32, count);
        Ok(Some(Buckets {
            scatter,
            rows,
            threads,
            tile_size,
            tiles,
            bucket_size,
            buckets,
            places: words(tiles * tile_size)?,
            updates: words(tiles * tile_size)?,
            starts: words(tiles * (buckets + 1))?,
            further_parts: words(buckets)?,
        }))
    }

    pub fn lower(&self, work: &Work<'_>) -> Result<(), Refusal> {
        self.bucket(work)?;
        self.add_first_parts(work)?;
        if self.most_further_parts() > 0 {
            let count = self.most_further_parts();
            let assignments = work.scratch(DType::U32, count * ASSIGNMENT_WORDS)?;
            let sums = work.scratch(DType::F32, count * self.bucket_size)?;
            self.add_further_parts(work, assignments, sums)?;
            self.merge(work, assignments, sums)?;
        }
        Ok(())
    }

    /// In all buckets together.
    fn most_further_parts(&self) -> usize {
        (self.rows.entries - 1) / PART
    }

    fn launch(&self, name: &'static str, groups: usize) -> Launch {
        let Buckets { tiles, tile_size, buckets, bucket_size, threads, .. } = *self;
        let summary =
            format!("{tiles} tiles of {tile_size} into {buckets} buckets of {bucket_size}");
        Launch { name, summary, groups, threads }
    }

    /// The places below `length` that a thread takes in turn, a workgroup apart.
    fn turns<'s>(
        &self,
        thread: Index<'s>,
        length: usize,
    ) -> impl Iterator<Item = Index<'s>> + use<'s> {
        (0..length).step_by(self.threads).map(move |first| thread + first)
    }

    /// The consecutive places of a table that a thread scans.
    fn scanned<'s>(&self, thread: Index<'s>, length: usize) -> Vec<Index<'s>> {
        let held = length.div_ceil(self.threads);
        (0..held).map(|turn| thread * held + turn).collect()
    }

    fn bucket(&self, work: &Work<'_>) -> Result<(), Refusal> {
        let Buckets { threads, tile_size, bucket_size, buckets, .. } = *self;
        let count = self.rows.entries;
        work.kernel(self.launch("bucket", self.tiles), |values, tile, thread| {
            let shader = values.shader;
            let own_buckets = self.scanned(thread, buckets);
            let counts = shader.shared("counts", U32, own_buckets.len() * threads);
            own_buckets.iter().for_each(|&bucket| counts.store(bucket, shader.word(0)));

            let entries = |thread| {
                let first = tile * tile_size;
                self.turns(thread, tile_size).map(move |slot| (first + slot).clamped(count))
            };
            let destinations = Vec::from_iter(entries(thread).map(|entry| {
                let Place { at, inside } = self.rows.destination(values, entry.at);
                Place { at, inside: inside & entry.inside }
            }));
            shader.keep_loads(destinations.iter().map(|destination| destination.inside));
            shader.barrier();

            shader.comment("Give each update a rank in its run. A dropped one takes up none.");
            let ranks = Vec::from_iter(destinations.iter().map(|&Place { at, inside }| {
                counts.fetch_and_increase("rank", at / bucket_size, inside.convert(Kind::U32))
            }));
            shader.barrier();

            shader.comment("Turn the counts into the starts of the runs.");
            let own_counts = Vec::from_iter(own_buckets.iter().map(|&at| counts.read("count", at)));
            let sums = Prefix::new(thread).sums_of_each(&own_counts);
            let first = tile * (buckets + 1);
            for (&bucket, sums) in own_buckets.iter().zip(&sums) {
                counts.store(bucket, sums.before);
                let bucket = bucket.clamped(buckets);
                let place = Place { at: first + bucket.at, ..bucket };
                values.store(self.starts, DType::U32, &[place], &[sums.before]);
            }
            let end = Place { at: first + buckets, inside: thread.is_zero() };
            values.store(self.starts, DType::U32, &[end], &[sums[0].total]);
            shader.barrier();

            shader.comment("Group the tile in workgroup memory, so that its stores coalesce.");
            let staged = shader.shared("staged", U32, tile_size);
            let slots = Vec::from_iter(destinations.iter().zip(ranks).map(|(to, rank)| {
                let slot = shader.define("slot", counts.read("start", to.at / bucket_size) + rank);
                let slot = Place { at: slot.assume_below(tile_size), ..*to };
                shader.when(slot.inside, || staged.store(slot.at, (to.at % bucket_size).val()));
                slot
            }));
            let unstage = |buffer| {
                shader.barrier();
                for slot in self.turns(thread, tile_size) {
                    let place = Place::at(tile * tile_size + slot);
                    values.store(buffer, DType::U32, &[place], &[staged.read("word", slot)]);
                }
            };
            // Loaded any earlier, the updates take so many registers that a core holds fewer tiles.
            let (_, share) = self.rows.share(1, shader.index(0));
            let updates =
                Vec::from_iter(entries(thread.afresh()).map(|entry| {
                    self.rows.updates(values, entry.at, &share)[0].bitcast(Kind::U32)
                }));
            shader.keep_loads(updates.iter().copied());
            unstage(self.places);
            shader.barrier();
            for (slot, update) in slots.into_iter().zip(updates) {
                shader.when(slot.inside, || staged.store(slot.at, update));
            }
            unstage(self.updates);
        })
    }

    fn add_first_parts(&self, work: &Work<'_>) -> Result<(), Refusal> {
        let Scatter { anchor, x, .. } = self.scatter;
        work.kernel(self.launch("add", self.buckets), |values, bucket, thread| {
            let shader = values.shader;
            let runs = Runs::new(self, values, &Prefix::new(thread), thread, bucket);
            let further_parts =
                (runs.total.max(shader.word(1)) - shader.word(1)).any_position() / PART;
            let place = Place { at: bucket, inside: thread.is_zero() };
            values.store(self.further_parts, DType::U32, &[place], &[further_parts.val()]);
            let sums = runs.add_up(None);

            shader.comment("Add the sums to the operand.");
            let first = bucket * self.bucket_size;
            let destination = |at| Index::clamped(first + at, self.rows.destinations);
            let own = || self.turns(thread, self.bucket_size);
            shader.keep_loads(own().map(|at| values.widened(x, destination(at).at)));
            for at in own() {
                let mut destination = destination(at);
                let old = values.widened(x, destination.at);
                let Total { sum, has_terms } = sums.total(at);
                if !work.job.in_place.is_empty() {
                    destination.inside = destination.inside & has_terms;
                }
                let new = has_terms.select(binary(Binary::Add, DType::F32, old, sum), old);
                values.finish(anchor, &[destination], &[new]);
            }
        })
    }

    fn add_further_parts(
        &self,
        work: &Work<'_>,
        assignments: Slot,
        sums: Slot,
    ) -> Result<(), Refusal> {
        work.kernel(self.launch("overflow", self.most_further_parts()), |values, group, thread| {
            let shader = values.shader;
            shader.comment("Number the further parts of all buckets, and find this workgroup's.");
            let assignment = shader.shared("assignment", U32, ASSIGNMENT_WORDS);
            let word = thread.clamped(ASSIGNMENT_WORDS);
            shader.when(word.inside, || assignment.store(word.at, shader.word(0)));
            let own_buckets = self.scanned(thread, self.buckets);
            let counts = Vec::from_iter(own_buckets.iter().map(|bucket| {
                let Place { at, inside } = bucket.clamped(self.buckets);
                inside.select(values.load(self.further_parts, DType::U32, at), shader.word(0))
            }));
            let prefix = Prefix::new(thread);
            let numbers = prefix.sums_of_each(&counts);
            for ((bucket, count), first) in own_buckets.into_iter().zip(counts).zip(numbers) {
                // A number before the first wraps around to a large one.
                let offset = group.val() - first.before;
                shader.when(offset.compare("<", count), || {
                    assignment.store(shader.index(BUCKET_WORD), bucket.val());
                    assignment.store(shader.index(PART_WORD), offset + shader.word(1));
                    assignment.store(shader.index(COUNT_WORD), count);
                });
            }
            let part = assignment.read_uniformly("part", shader.index(PART_WORD));
            let place = Place { at: group * ASSIGNMENT_WORDS + word.at, ..word };
            values.store(assignments, DType::U32, &[place], &[assignment.read("word", word.at)]);

            shader.when(!part.is(0), || {
                let bucket = assignment.read("bucket", shader.index(BUCKET_WORD));
                let runs =
                    Runs::new(self, values, &prefix, thread, bucket.assume_below(self.buckets));
                let own = runs.add_up(Some(part));
                for at in self.turns(thread, self.bucket_size) {
                    let place = Place::at(group * self.bucket_size + at);
                    values.store(sums, DType::F32, &[place], &[own.total(at).sum]);
                }
            });
        })
    }

    /// The workgroups of a bucket's further parts take turns at its destinations.
    fn merge(&self, work: &Work<'_>, assignments: Slot, sums: Slot) -> Result<(), Refusal> {
        let most = self.most_further_parts();
        let launch = Launch { threads: THREADS, ..self.launch("merge", most) };
        work.kernel(launch, |values, group, thread| {
            let shader = values.shader;
            let word = |at| values.load(assignments, DType::U32, group * ASSIGNMENT_WORDS + at);
            let bucket = word(BUCKET_WORD).hint("bucket").assume_below(self.buckets);
            let part = word(PART_WORD).hint("part");
            let count = word(COUNT_WORD).hint("parts").assume_below(most + 1);
            // With no part this wraps around, and leaves the workgroup no stretch.
            let own = (part - shader.word(1)).hint("own");
            let first = (group.val() - own).hint("first");
            let add = |a, b| binary(Binary::Add, DType::F32, a, b);
            let stretches = self.bucket_size.min(self.rows.destinations).div_ceil(THREADS);

            // The stretches from its own number on, as many apart as there are parts.
            let left = shader.word(stretches as u32)
                - own.builtin("min", &[shader.word(stretches as u32)]);
            let divisor = count.val().max(shader.word(1));
            let turns = (left + divisor - shader.word(1)).infix("/", divisor);
            shader.repeat_until(
                "turn",
                shader.define("turns", turns).assume_below(stretches + 1),
                |turn| {
                    let stretch = shader.define("stretch", own + turn.val() * count.val());
                    let at = stretch.assume_below(stretches) * THREADS + thread;
                    let total = shader.var("total", shader.float(0.0));
                    shader.repeat_until("batch", (count + (MERGED - 1)) / MERGED, |batch| {
                        let terms = (0..MERGED).map(|number| {
                            let number = (batch * MERGED + number).val();
                            let row = (first + number).any_position().clamped(most);
                            let sum = values.load(sums, DType::F32, row.at * self.bucket_size + at);
                            number.compare("<", count.val()).select(sum, shader.float(0.0))
                        });
                        let terms = Vec::from_iter(terms);
                        total.update(|total| add(total, tree(&terms, &add)));
                    });
                    let destination =
                        (bucket * self.bucket_size + at).clamped(self.rows.destinations);
                    shader.when(destination.inside, || {
                        let old = values.read(Slot::Output(0), DType::F32, destination.at);
                        let place = Place::at(destination.at);
                        values.store(
                            Slot::Output(0),
                            DType::F32,
                            &[place],
                            &[add(old, total.get())],
                        );
                    });
                },
            );
        })
    }
}
