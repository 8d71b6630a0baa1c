//! Prefix sums of one word from each thread of a workgroup (an exclusive scan).
//!
//! ```text
//! every thread stores its word; barrier
//! it adds up the earlier words of its row of 16, and the row's last stores their total; barrier
//! it adds the totals of the earlier rows
//! ```
//!
//! It needs no subgroups.

use crate::shader::{Index, Memory, U32, Val};
use crate::work::THREADS;

/// The threads in a row, and the rows in a workgroup.
const SIDE: usize = THREADS.isqrt();

/// The workgroup memory for any number of scans, by a workgroup of [`THREADS`].
pub struct Prefix<'s> {
    thread: Index<'s>,
    words: Memory<'s>,
    row_totals: Memory<'s>,
}

pub struct Sums<'s> {
    /// Of the words of the threads before this one.
    pub before: Val<'s>,
    /// Of all words.
    pub total: Val<'s>,
}

impl<'s> Prefix<'s> {
    pub fn new(thread: Index<'s>) -> Prefix<'s> {
        let shader = thread.shader();
        let words = shader.shared("words", U32, THREADS);
        Prefix { thread, words, row_totals: shader.shared("row_totals", U32, SIDE) }
    }

    /// The whole workgroup must take part.
    pub fn sums(&self, own: Val<'s>) -> Sums<'s> {
        let shader = own.shader;
        let row = self.thread / SIDE;
        let column = self.thread % SIDE;
        let own = shader.define("own", own);
        self.words.store(self.thread, own);
        shader.barrier();
        let in_row = add_up(self.words, row * SIDE, column);
        let is_last = column.within(SIDE - 1, 1).inside;
        shader.when(is_last, || self.row_totals.store(row, in_row.total));
        shader.barrier();
        let rows = add_up(self.row_totals, shader.index(0), row);
        Sums { before: rows.before + in_row.before, total: rows.total }
    }
}

/// The sums of [`SIDE`] words from `start`, as the thread with the word at `own` sees them.
fn add_up<'s>(memory: Memory<'s>, start: Index<'s>, own: Index<'s>) -> Sums<'s> {
    Sums::of(SIDE, own, |at| memory.read("word", start + at))
}

impl<'s> Sums<'s> {
    /// The sums of a few words that one thread reads by itself, of which the one at `own` is its.
    pub fn of(count: usize, own: Index<'s>, word: impl FnOnce(Index<'s>) -> Val<'s>) -> Sums<'s> {
        let shader = own.shader();
        let before = shader.var("before", shader.word(0));
        let total = shader.var("total", shader.word(0));
        shader.repeat("other", count, |other| {
            let word = word(other);
            before.update(|sum| other.val().compare("<", own.val()).select(sum + word, sum));
            total.update(|sum| sum + word);
        });
        Sums { before: before.get(), total: total.get() }
    }
}
