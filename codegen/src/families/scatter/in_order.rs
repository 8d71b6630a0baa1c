//! A scatter of floats in Exact's order: each destination takes its updates in turn.
//!
//! ```text
//! sort the entries by destination, stably                         (unless they are few)
//! for each destination:
//!     total = what it holds
//!     for each of its entries, in order: total = total + the entry's update
//!     store the total
//! ```
//!
//! A thread has four columns of one destination, and finds its entries by binary search. A sum is kept
//! in f64, which is two words here, and rounds once. The order leaves nothing to share out, so the time
//! grows with the most updates that one destination has.

use super::Scatter;
use super::rows::Rows;
use crate::Refusal;
use crate::evaluate::{Evaluator, binary, join, split};
use crate::families::sort::{Pairs, Radix, Unsorted};
use crate::shader::{Index, LONG, Length, Place, U32, Val};
use crate::work::Work;
use gradloom_ir::{DType, Reduction};

/// With up to so many updates along the axis, reading every index is quicker than a sort's dispatches.
const FEW_UPDATES: usize = 32;
/// The updates that a thread loads at once, so that it waits for memory once.
const BATCH: usize = 4;

pub fn lower(work: &Work<'_>, scatter: Scatter<'_>, reduction: Reduction) -> Result<(), Refusal> {
    let rows = &Rows::of(scatter);
    let updates = work.inner_length("updates", [scatter.updates_ty.shape[scatter.axis]]);
    let entries = work.outer_length("entries", scatter.indices_ty.shape.iter().copied());
    let unsorted = Unsorted {
        bits: rows.key_bits(),
        key: &|values, _, entry| rows.key(values, entry),
        payload: &|_, _, entry| entry.val(),
    };
    let sort = || Radix::new(work, 1, entries)?.sort(unsorted);
    let sorted = (updates.nominal() > FEW_UPDATES).then(sort).transpose()?;

    let Rows { destinations, .. } = *rows;
    let summary = format!("{} rows, in turn for each of {destinations} destinations", rows.entries);
    let accumulator = Accumulator { reduction, dtype: scatter.ty.dtype };
    let kernel = InOrder { scatter, rows, updates, entries, sorted, accumulator };
    work.kernel_for_each("exact_scatter", summary, rows.threads(destinations), |values, thread| {
        kernel.generate(values, thread);
    })
}

struct InOrder<'a> {
    scatter: Scatter<'a>,
    rows: &'a Rows<'a>,
    /// How many there are along the axis.
    updates: Length,
    entries: Length,
    /// The entries by their destinations, unless they are few.
    sorted: Option<Pairs>,
    accumulator: Accumulator,
}

impl InOrder<'_> {
    fn generate<'s>(&self, values: &Evaluator<'s>, thread: Index<'s>) {
        let InOrder { rows, accumulator, .. } = *self;
        let shader = values.shader;
        let (destination, share) = rows.share(rows.destinations, thread);
        let old_values = rows.old_values(values, destination, &share);
        let starts = Vec::from_iter(old_values.into_iter().map(|old| accumulator.start(old)));
        let totals = shader.vars("total", &starts);
        let apply = |entries: &[Place<'s>]| {
            let loaded = entries.iter().map(|entry| rows.updates(values, entry.at, &share));
            let loaded = Vec::from_iter(loaded);
            shader.keep_loads(loaded.iter().flatten().copied());
            for (entry, updates) in entries.iter().zip(loaded) {
                shader.when(entry.inside, || {
                    totals.update(|lane, total| accumulator.add(total, updates[lane]));
                });
            }
        };
        shader.comment("Apply this destination's updates in order.");
        match self.sorted {
            Some(sorted) => each_sorted(values, sorted, self.entries, destination, apply),
            None => self.each_of_few(values, destination, apply),
        }
        let results = totals.get().into_iter().map(|total| accumulator.finish(total));
        rows.store(values, destination, &share, &Vec::from_iter(results));
    }

    /// Visits the entries of one destination in order, by reading all of those on its line.
    fn each_of_few<'s>(
        &self,
        values: &Evaluator<'s>,
        destination: Index<'s>,
        visit: impl Fn(&[Place<'s>]),
    ) {
        let Scatter { axis, ty, indices_ty, .. } = self.scatter;
        let destinations = indices_ty.with_length(axis, ty.shape[axis]);
        let [outer, _, inner] = split(destination, &destinations, axis);
        values.shader.repeat("update", self.updates, |update| {
            let entry = join([outer, update, inner], indices_ty, axis);
            let lands_here = self.rows.key(values, entry).compare("==", destination.val());
            values.shader.when(lands_here, || visit(&[Place::at(entry)]));
        });
    }
}

/// Visits the entries of one destination in order, a batch at a time.
fn each_sorted<'s>(
    values: &Evaluator<'s>,
    sorted: Pairs,
    entries: Length,
    destination: Index<'s>,
    visit: impl Fn(&[Place<'s>]),
) {
    let shader = values.shader;
    let line = shader.index(0);
    // How many keys are less than `key`, found a bit at a time from the highest.
    let rank = |key: Val<'s>| {
        let bits = entries.nominal().ilog2() as usize + 1;
        let below = shader.var("below", shader.word(0));
        shader.repeat("bit", bits, |bit| {
            let more = below.get() | (shader.word(1 << (bits - 1)) >> bit.val());
            let last = (more - shader.word(1)).any_position().clamped(entries);
            let is_less = last.inside & sorted.key(values, line, last.at).compare("<", key);
            below.set(is_less.select(more, below.get()));
        });
        shader.define("rank", below.get())
    };
    let first = rank(destination.val());
    let end = rank((destination + 1).val());
    let count = shader.define("count", end - first).assume_below(entries.get() + 1);
    shader.repeat_until("batch", (count + (BATCH - 1)) / BATCH, |batch| {
        let entry = |number: usize| {
            let position = first + (batch * BATCH + number).val();
            let entry = sorted.payload(values, line, position.any_position().clamped(entries).at);
            Place { at: entry.assume_below(entries.get()), inside: position.compare("<", end) }
        };
        visit(&Vec::from_iter((0..BATCH).map(entry)));
    });
}

/// The running total of one element of a `dtype`.
#[derive(Clone, Copy)]
struct Accumulator {
    reduction: Reduction,
    dtype: DType,
}

impl Accumulator {
    fn start(self, old: Val<'_>) -> Val<'_> {
        match self.reduction {
            Reduction::Sum => old.shader.library("double_from_single", LONG, &[old]),
            _ => old.library("exact_canonical", &[]),
        }
    }

    fn add<'s>(self, total: Val<'s>, update: Val<'s>) -> Val<'s> {
        match self.reduction {
            Reduction::Sum => total.library("double_add", &[self.start(update)]),
            other => binary(other.binary(), DType::F32, total, update),
        }
    }

    /// The total as an f32. For a half it is rounded to odd, which keeps the next rounding right.
    fn finish(self, total: Val<'_>) -> Val<'_> {
        match (self.reduction, self.dtype) {
            (Reduction::Sum, DType::F32) => total.shader.library("double_to_single", U32, &[total]),
            (Reduction::Sum, _) => total.shader.library("double_to_odd_single", U32, &[total]),
            _ => total,
        }
    }
}
