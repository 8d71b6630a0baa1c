//! Products with weights of four bits.
//!
//! The decomposition fixes Exact's bits, so it must never change.

use crate::infer::require;
use crate::{Binary, Contraction, DType, Expr, Span, Type};

/// A product with `[k, n]` weights, of which each is `(nibble - zero) * scale`.
///
/// The operands are `(x, words, scales, zeros)`. `words` is i32 `[k / 8, n]`, with the first row in
/// the lowest bits. `scales` is of any float, and `zeros` is u8. Both have a row for each group of
/// rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Int4 {
    /// The rows in a group. The last group may have fewer.
    pub group: usize,
    /// Whether it takes `[.., n]` to `[.., k]`, and not `[.., k]` to `[.., n]`.
    pub transposed: bool,
}

impl Int4 {
    /// The weights in a word.
    pub const PER_WORD: usize = 8;

    /// The dot of an `x` of this rank with the weights.
    pub fn contraction(self, rank: usize) -> Contraction {
        let rhs = if self.transposed { [rank - 1, rank] } else { [rank, rank - 1] };
        Contraction {
            lhs: (0..rank - 1).chain([rank]).collect(),
            rhs: rhs[..].into(),
            rank,
            bands: Vec::new(),
        }
    }

    pub(crate) fn decompose<'b>(self, args: &[Expr<'b>]) -> Expr<'b> {
        let x = args[0];
        let words = args[1];
        let wide = args[0].dtype().accumulator();
        let depth = words.shape()[0] * Self::PER_WORD;
        let columns = words.shape()[1];
        let repeated = |rows: Expr<'b>, times: usize| {
            let count = rows.shape()[0];
            rows.reshape(&[count, 1, columns]).broadcast(&[count, times, columns])
        };
        let words = repeated(words, Self::PER_WORD);
        let shifted = words.binary(Binary::Shr, x.builder.iota(&words.shape(), 1) * 4.0);
        let nibbles = shifted.binary(Binary::And, words.like(15.0)).reshape(&[depth, columns]);
        let [scales, zeros] = [args[2], args[3]].map(|rows| {
            let all = repeated(rows.cast(wide), self.group.min(depth));
            all.reshape(&[all.ty().extent(&[0, 1]), columns]).slice(0, Span::new(0, depth))
        });
        x.cast(wide).dot(self.contraction(x.rank()), (nibbles.cast(wide) - zeros) * scales)
    }

    pub(crate) fn infer(self, [x, words, scales, zeros]: [&Type; 4]) -> Result<Type, String> {
        require!(
            words.dtype == DType::I32 && words.rank() == 2,
            "the words must be i32 [inputs / 8, outputs]"
        );
        require!(self.group > 0, "a group needs a row");
        let depth = words.shape[0] * Self::PER_WORD;
        let columns = words.shape[1];
        // Whole groups can be nearly twice as deep as the weights.
        Type::new(x.dtype, &[2, depth, columns]).check()?;
        let groups = Type::new(DType::U8, &[depth.div_ceil(self.group), columns]);
        require!(*zeros == groups, "in groups of {}, the zeros must be {groups}", self.group);
        require!(
            scales.dtype.is_float() && scales.shape == groups.shape,
            "the scales must be floats shaped as the zeros"
        );
        let [from, to] = if self.transposed { [columns, depth] } else { [depth, columns] };
        require!(x.shape.last() == Some(&from), "the weights take a last axis of {from}");
        Ok(x.with_length(x.rank() - 1, to))
    }
}
