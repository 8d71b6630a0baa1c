//! The sum of a strip of terms with one column of quantised weights.
//!
//! A strip is whole blocks, so the place of each code in its word is a constant. A group's scale
//! multiplies the sum of its terms, and not each weight.

use super::dot::Strip;
use crate::evaluate::Evaluator;
use crate::families::team::tree;
use crate::shader::{Index, Kind, Val};
use gradloom_ir::{Format, Id, Offset};

/// A matrix in a format with no superblocks.
pub struct Packed {
    pub format: Format,
    words: Id,
    scales: Id,
    /// The zeros or the minimums.
    offsets: Option<Id>,
    columns: usize,
}

impl Packed {
    pub fn new(format: Format, parts: &[Id], columns: usize) -> Packed {
        Packed {
            format,
            words: parts[0],
            scales: parts[1],
            offsets: parts.get(2).copied(),
            columns,
        }
    }

    pub fn sum<'s>(
        &self,
        values: &Evaluator<'s>,
        strip: &Strip<'_, 's>,
        column: Index<'s>,
    ) -> Val<'s> {
        let Format { group, offset, .. } = self.format;
        let shader = values.shader;
        // A strip is a power of two, so runs of this length each lie in one group.
        let run = strip.terms.len().min(1 << group.trailing_zeros());
        let sums = (0..strip.terms.len()).step_by(run).map(|first| {
            let some = first..first + run;
            let in_group = strip.terms[first].at / group * self.columns + column;
            let own = self.offsets.map(|offsets| values.widened(offsets, in_group));
            let (zero, minimum) = match own {
                Some(minimum) if offset == Offset::Minimum => (shader.word(0), Some(minimum)),
                Some(zero) => (zero, None),
                None => (shader.word(self.format.centre().into()), None),
            };
            let weight =
                |term| self.code_less_zero(values, strip, term, column, zero).hint("weight");
            let sum = strip.times(some.clone(), weight) * values.widened(self.scales, in_group);
            minimum
                .map_or(sum, |minimum| sum - minimum * tree(&strip.elements[some], &|a, b| a + b))
        });
        tree(&Vec::from_iter(sums), &|a, b| a + b)
    }

    /// The code of a strip's `term` less `zero`, exactly, and without the slow conversion of an
    /// integer to a float.
    ///
    /// Both go into the mantissas of floats, under an exponent at which the code's lowest bit is
    /// worth one. The difference of those floats is the difference of the integers. This is the f32
    /// form of the conversion in Kim et al., "Who Says Elephants Can't Run" (2022).
    fn code_less_zero<'s>(
        &self,
        values: &Evaluator<'s>,
        strip: &Strip<'_, 's>,
        term: usize,
        column: Index<'s>,
        zero: Val<'s>,
    ) -> Val<'s> {
        const MANTISSA_BITS: usize = 23;
        const EXPONENT_BIAS: usize = 127;
        /// A mantissa has room for the codes of half a word where they lie, and for their zero.
        const HALF_WORD: usize = 16;

        let shader = values.shader;
        let constant = |number: usize| shader.word(number as u32);
        let block = strip.terms[term].at / self.format.block();
        let number = term % self.format.block();
        let shift = self.format.planes().next().map_or(0, |low| low.locate(number).1 % HALF_WORD);
        let planes = self.format.planes().map(|plane| {
            let (row, from) = plane.locate(number);
            let at = (block * self.format.block_words() + row) * self.columns + column;
            let word = values.value(self.words, at).bitcast(Kind::U32).hint("word");
            let to = shift + plane.lowest;
            let moved = match from.checked_sub(to) {
                Some(down) => (word >> constant(down)).hint("half_word"),
                None => word << constant(to - from),
            };
            moved & shader.word(plane.mask() << to)
        });
        // From a register, the exponent goes into the instruction that masks the code.
        let exponent = constant((EXPONENT_BIAS + MANTISSA_BITS - shift) << MANTISSA_BITS);
        let exponent = exponent.opaque().hint("exponent");
        let code = planes.fold(exponent, |lower, bits| bits | lower);
        let zero = (zero << constant(shift)) | exponent;
        code.bitcast(Kind::F32) - zero.bitcast(Kind::F32).hint("zero")
    }
}
