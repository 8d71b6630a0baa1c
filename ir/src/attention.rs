//! Attention and its derivatives, none of which has an operand or a result as large as the scores.
//!
//! The decompositions fix Exact's bits, so they must never change.

use crate::infer::require;
use crate::{
    Binary, Compare, Composite, Contraction, DType, Expr, Graph, Node, Op, Reduction, Scalar, Span,
    Type, Unary,
};

/// Attention of `[.., s, d]` queries over `[.., t, d]` keys and `[.., t, e]` values.
///
/// A bias and a mask have the scores' shape, `[.., s, t]`. A row that the mask and causality wholly
/// hide gives zeros.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attention {
    /// What multiplies the scores.
    pub scale: Scalar,
    /// With an offset, query `i` sees the keys up to `i + offset`.
    pub causal: Option<i32>,
    /// Whether an operand is added to the scaled scores.
    pub bias: bool,
    /// Whether a bool operand says which keys each query sees.
    pub mask: bool,
    /// A promise that the values are finite, as those of a KV cache are. A kernel then need not
    /// read the hidden ones to find out whether zero times one of them is NaN.
    pub finite: bool,
}

/// A result of attention or of one of its derivatives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AttentionPart {
    /// `[.., s, e]`: attention itself.
    Output,
    /// `[.., s, 2]` in the accumulator's dtype: each row's greatest score, and one over its sum of
    /// exponentials.
    Statistics,
    /// The output's tangent.
    Tangent,
    /// The queries' cotangent.
    Query,
    /// The keys' cotangent.
    Key,
    /// The values' cotangent.
    Value,
}

impl AttentionPart {
    /// The results of `op` in order, if they are parts of attention.
    pub(crate) fn of(op: &Composite) -> &'static [AttentionPart] {
        match op {
            Composite::Attention(_) => &[Self::Output, Self::Statistics],
            Composite::AttentionTangent(_) => &[Self::Tangent],
            Composite::AttentionGradients(_) => &[Self::Query, Self::Key, Self::Value],
            _ => &[],
        }
    }
}

impl Graph {
    /// The attention that `node` is a part of, and which part.
    pub fn as_attention<'g>(&'g self, node: &'g Node) -> Option<(&'g Attention, AttentionPart)> {
        let (op, index) = self.as_composite(node)?;
        Some((op.attention()?, AttentionPart::of(op)[index]))
    }
}

fn wide(x: Expr<'_>) -> Expr<'_> {
    x.cast(x.dtype().accumulator())
}

/// `a` times `b`, or times its transpose.
fn product<'b>(a: Expr<'b>, b: Expr<'b>, transposed: bool) -> Expr<'b> {
    wide(a).dot(Contraction::matmul(a.rank(), transposed), wide(b))
}

impl Attention {
    /// With at most this many queries, attention is a step of decoding: its time is that of reading
    /// the keys and values.
    pub const FEW_QUERIES: usize = 4;

    /// How many operands attention itself has.
    pub fn arity(&self) -> usize {
        3 + usize::from(self.bias) + usize::from(self.mask)
    }

    /// Appends attention of `args`, and gives its output.
    pub fn output<'b>(&self, args: &[Expr<'b>]) -> Expr<'b> {
        args[0].builder.composite(Composite::Attention(self.clone()), 0, args)
    }

    /// The same for its statistics. Simplifying merges the node with that of the output.
    pub fn statistics<'b>(&self, args: &[Expr<'b>]) -> Expr<'b> {
        args[0].builder.composite(Composite::Attention(self.clone()), 1, args)
    }

    /// The definition of a part, on the operands of the op that gives it.
    pub fn decompose<'b>(&self, part: AttentionPart, args: &[Expr<'b>]) -> Expr<'b> {
        let (own, rest) = args.split_at(self.arity());
        let last = args[0].rank() - 1;
        let scale = self.scale.to_f64();
        let query = own[0];
        let key = own[1];
        let value = own[2];
        let (scores, visible) = self.scores(own);
        let hide = |x: Expr<'b>| visible.map_or(x, |visible| x.only_where(visible));

        let weights = || hide(scores.composite(Composite::Softmax(last)));
        let recalled = || {
            let statistic = |which| rest[0].slice(last, Span::new(which, 1));
            (scores - statistic(0)).unary(Unary::Exp) * statistic(1)
        };
        let slopes = || hide(recalled() * (product(rest[1], value, true) - rest[2]) * scale);
        let flipped =
            |x: Expr<'b>| x.transpose(&Vec::from_iter((0..last - 1).chain([last, last - 1])));
        let result = match part {
            AttentionPart::Output => product(weights(), value, false),
            AttentionPart::Tangent => {
                let weights = weights();
                let changes = weights
                    * hide((product(rest[1], key, true) + product(query, rest[2], true)) * scale);
                product(changes, value, false) - changes.sum(&[last]) * wide(rest[0])
                    + product(weights, rest[3], false)
            }
            AttentionPart::Statistics => {
                let greatest = scores.reduce(Reduction::Max, &[last]).apply(Op::StopGradient);
                let share = 1.0 / (scores - greatest).unary(Unary::Exp).sum(&[last]);
                return scores.builder.add(Op::Concat(last), &[greatest, share]);
            }
            AttentionPart::Query => product(slopes(), key, false),
            AttentionPart::Key => product(flipped(slopes()), query, false),
            AttentionPart::Value => product(flipped(hide(recalled())), rest[1], false),
        };
        result.cast(query.dtype())
    }

    /// The weights that the output gives the values, in the accumulator's dtype.
    pub fn weights<'b>(&self, args: &[Expr<'b>]) -> Expr<'b> {
        let (scores, visible) = self.scores(args);
        let weights = scores.composite(Composite::Softmax(scores.rank() - 1));
        visible.map_or(weights, |visible| weights.only_where(visible))
    }

    /// The scores, which are `-inf` where they are hidden, and which are [visible](Self::visible).
    fn scores<'b>(&self, args: &[Expr<'b>]) -> (Expr<'b>, Option<Expr<'b>>) {
        let mut scores = product(args[0], args[1], true) * self.scale.to_f64();
        if self.bias {
            scores = scores + wide(args[3]);
        }
        let visible = self.visible(args);
        let hidden = |visible: Expr<'b>| visible.select(scores, scores.like(f64::NEG_INFINITY));
        (visible.map_or(scores, hidden), visible)
    }

    /// Whether some query may see no key.
    pub fn may_hide_a_row(&self) -> bool {
        self.mask || self.causal.is_some_and(|offset| offset < 0)
    }

    /// `[.., s, 1]` bools: whether each query sees any key. There are none if all are sure to.
    pub fn sees_a_key<'b>(&self, args: &[Expr<'b>]) -> Option<Expr<'b>> {
        let visible = self.may_hide_a_row().then(|| self.visible(&args[..self.arity()]))??;
        Some(visible.reduce(Reduction::Max, &[visible.rank() - 1]))
    }

    /// Which scores count, unless all do.
    fn visible<'b>(&self, args: &[Expr<'b>]) -> Option<Expr<'b>> {
        let query = args[0];
        let key = args[1];
        let last = query.rank() - 1;
        let shape = query.ty().with_length(last, key.shape()[last - 1]).shape;
        let causal = self.causal.map(|offset| {
            let distance = query.builder.iota(&shape, last) - query.builder.iota(&shape, last - 1);
            distance.compare(Compare::Le, distance.like(offset.into()))
        });
        let mask = args.last().copied().filter(|_| self.mask);
        causal.into_iter().chain(mask).reduce(|a, b| a.binary(Binary::And, b))
    }

    pub(crate) fn infer(&self, part: AttentionPart, operands: &[&Type]) -> Result<Type, String> {
        let Some((&[query, key, value, ref extras @ ..], rest)) =
            operands.split_at_checked(self.arity())
        else {
            return Err(format!("it needs at least {} operands", self.arity()));
        };
        require!(query.rank() >= 2, "queries need an axis of positions and one of features");
        let scores = Op::Dot(Contraction::matmul(query.rank(), true)).infer(&[query, key])?;
        let mask = scores.with_dtype(DType::Bool);
        let expected =
            [self.bias.then_some(&scores), self.mask.then_some(&mask)].into_iter().flatten();
        require!(extras.iter().copied().eq(expected), "a bias must be {scores}, and a mask {mask}");
        let y = Op::Dot(Contraction::matmul(query.rank(), false)).infer(&[&scores, value])?;

        let per_row =
            |length| y.with_dtype(y.dtype.accumulator()).with_length(y.rank() - 1, length);
        let statistics = per_row(2);
        let overlap = per_row(1);
        let (expected, result) = match part {
            AttentionPart::Output => (vec![], &y),
            AttentionPart::Tangent => (vec![&y, query, key, value], &y),
            AttentionPart::Statistics => (vec![], &statistics),
            AttentionPart::Query => (vec![&statistics, &y, &overlap], query),
            AttentionPart::Key => (vec![&statistics, &y, &overlap], key),
            AttentionPart::Value => (vec![&statistics, &y, &overlap], value),
        };
        let names: Vec<String> = expected.iter().map(ToString::to_string).collect();
        require!(
            rest == expected,
            "after its first {} operands it takes [{}]",
            self.arity(),
            names.join(", ")
        );
        Ok(result.clone())
    }
}
