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

/// The threads in a row. The usual workgroup has as many rows.
const ROW: usize = 16;

/// The workgroup memory for any number of scans.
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
        let words = shader.shared("words", U32, thread.bound());
        let row_totals = shader.shared("row_totals", U32, thread.bound() / ROW);
        Prefix { thread, words, row_totals }
    }

    /// The whole workgroup must take part.
    pub fn sums(&self, own: Val<'s>) -> Sums<'s> {
        let shader = own.shader;
        let row = self.thread / ROW;
        let column = self.thread % ROW;
        self.words.store(self.thread, own);
        shader.barrier();
        let in_row = Sums::of(ROW, column, |other| self.words.read("word", row * ROW + other));
        let is_last = column.within(ROW - 1, 1).inside;
        shader.when(is_last, || self.row_totals.store(row, in_row.total));
        shader.barrier();
        let rows = Sums::of(row.bound(), row, |other| self.row_totals.read("word", other));
        Sums { before: rows.before + in_row.before, total: rows.total }
    }

    /// The same for several consecutive words from each thread.
    pub fn sums_of_each(&self, own: &[Val<'s>]) -> Vec<Sums<'s>> {
        let shader = self.thread.shader();
        let Sums { mut before, total } =
            self.sums(own[1..].iter().fold(own[0], |sum, &word| sum + word));
        let next = |&word: &Val<'s>| {
            let sums = Sums { before: shader.define("before", before), total };
            before = sums.before + word;
            sums
        };
        own.iter().map(next).collect()
    }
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
