//! Products with quantised weights, which stay packed.
//!
//! The decomposition fixes Exact's bits, so it must never change.

use crate::infer::require;
use crate::{Composite, Contraction, Expr, Format, Op, Type};

/// A product with `[k, n]` weights. The operands are `x`, and then the parts of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantised {
    /// How the weights are stored.
    pub format: Format,
    /// Whether it takes `[.., n]` to `[.., k]`, and not `[.., k]` to `[.., n]`.
    pub transposed: bool,
}

impl Quantised {
    /// The op that takes `[.., k]` to `[.., n]`.
    pub fn op(format: Format) -> Op {
        Op::Composite(Composite::Quantised(Quantised { format, transposed: false }))
    }

    /// Whether kernels take it as it is. A format with superblocks decomposes into such a product,
    /// whose coefficients the kernel then computes as it does any operand.
    pub fn is_plain(self) -> bool {
        !self.transposed && self.format.superblock.is_none()
    }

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
        let (x, parts) = (args[0], &args[1..]);
        let wide = x.dtype().accumulator();
        if self.format.superblock.is_none() {
            return x.cast(wide).dot(self.contraction(x.rank()), self.format.decode(parts, wide));
        }
        let (format, parts) = self.format.without_superblocks(parts, wide);
        let op = Op::Composite(Composite::Quantised(Quantised { format, ..self }));
        x.builder.add(op, &[&[x], &parts[..]].concat())
    }

    pub(crate) fn infer(self, x: &Type, parts: &[&Type]) -> Result<Type, String> {
        let [depth, columns] = self.format.check(parts)?;
        let [from, to] = if self.transposed { [columns, depth] } else { [depth, columns] };
        require!(x.shape.last() == Some(&from), "the weights take a last axis of {from}");
        Ok(x.with_length(x.rank() - 1, to))
    }
}
