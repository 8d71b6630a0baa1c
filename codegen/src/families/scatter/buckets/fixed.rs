//! Sums of f32s in workgroup memory, which do not depend on the order of their terms.
//!
//! ```text
//! for each term: greatest[sum] = max(that, the term's exponent)      (atomically); barrier
//! for each term: total[sum] += the term in fixed point, on that scale (atomically); barrier
//! round each total to an f32
//! ```
//!
//! Integers add up exactly, in any order. A term keeps 40 bits below the top of the greatest, so
//! the sum is more accurate than one in f32. This is the pre-rounding of Demmel and Nguyen, "Fast
//! Reproducible Floating-Point Summation" (2013).

use crate::shader::{F32, Index, Kind, LONG, Memory, Place, U32, Val};

/// The most terms of one sum. A total has 56 bits, with its sign.
pub const MOST_TERMS: usize = 1 << 15;

/// An f32's bits, and the sum that they belong to, if any.
#[derive(Clone, Copy)]
pub struct Term<'s> {
    pub sum: Place<'s>,
    pub bits: Val<'s>,
}

pub struct Total<'s> {
    pub sum: Val<'s>,
    /// Whether any term is more than zero or a subnormal, which counts as zero.
    pub has_terms: Val<'s>,
}

pub struct FixedSums<'s> {
    /// The low 32 bits of each total.
    lows: Memory<'s>,
    /// Its high 24 bits, above the 8 of the greatest exponent.
    highs: Memory<'s>,
}

impl<'s> FixedSums<'s> {
    /// `count` sums, a multiple of the threads. They are zero after the next barrier.
    pub fn new(thread: Index<'s>, count: usize) -> FixedSums<'s> {
        let shader = thread.shader();
        let [lows, highs] = ["lows", "highs"].map(|stem| shader.shared(stem, U32, count));
        shader.repeat("turn", count / thread.bound(), |turn| {
            for words in [lows, highs] {
                words.store(turn * thread.bound() + thread, shader.word(0));
            }
        });
        FixedSums { lows, highs }
    }

    /// Makes room for a term. A barrier must follow, before any term is added.
    pub fn measure(&self, Term { sum, bits }: Term<'s>) {
        let shader = bits.shader;
        let exponent = (bits >> shader.word(23)) & shader.word(0xff);
        shader.when(sum.inside, || self.highs.raise(sum.at, exponent));
    }

    pub fn add(&self, Term { sum, bits }: Term<'s>) {
        let shader = bits.shader;
        shader.when(sum.inside, || {
            let greatest = self.highs.read("high", sum.at) & shader.word(0xff);
            let term = shader.define("term", shader.library("to_fixed", LONG, &[bits, greatest]));
            let old = self.lows.fetch_and_increase("old", sum.at, term.lane(0));
            let carry = (old + term.lane(0)).compare("<", old).convert(Kind::U32);
            self.highs.increase(sum.at, (term.lane(1) + carry) << shader.word(8));
        });
    }

    pub fn total(&self, at: Index<'s>) -> Total<'s> {
        let shader = at.shader();
        let low = self.lows.read("low", at);
        let high = self.highs.read("high", at);
        let greatest = (high & shader.word(0xff)).hint("greatest");
        let high = (high.bitcast(Kind::I32) >> shader.word(8)).bitcast(Kind::U32);
        let total =
            shader.library("from_fixed", F32, &[shader.construct(LONG, &[low, high]), greatest]);
        Total { sum: total, has_terms: !greatest.is(0) }
    }
}
