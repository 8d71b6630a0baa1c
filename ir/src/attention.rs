//! Attention and its derivatives, none of which has an operand or a result as large as the scores.
//!
//! The decompositions fix Exact's bits, so they must never change.

use crate::infer::require;
use crate::{
    Binary, Compare, Composite, Contraction, DType, Expr, Node, Op, Reduction, Scalar, Span, Type,
    Unary,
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
}

/// A piece of attention's derivative. Its operands are those of attention, and then those listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AttentionPart {
    /// `(y, dquery, dkey, dvalue)`: the tangent of the result `y`. Its transpose is made of the
    /// other parts.
    Tangent,
    /// `()`: `[.., s, 2]` in the accumulator's dtype: each row's greatest score, and one over its
    /// sum of exponentials.
    Statistics,
    /// `(statistics, cotangent, overlap)`: the queries' cotangent. `overlap` is `[.., s, 1]` in the
    /// accumulator's dtype: each row's dot of the result and its cotangent.
    Query,
    /// The same: the keys' cotangent.
    Key,
    /// The same: the values' cotangent.
    Value,
}

impl AttentionPart {
    /// Every part.
    pub const ALL: [AttentionPart; 5] =
        [Self::Tangent, Self::Statistics, Self::Query, Self::Key, Self::Value];

    /// The name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            AttentionPart::Tangent => "attention_tangent",
            AttentionPart::Statistics => "attention_statistics",
            AttentionPart::Query => "attention_query_gradient",
            AttentionPart::Key => "attention_key_gradient",
            AttentionPart::Value => "attention_value_gradient",
        }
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

    /// Whether two nodes are parts of one attention that a single pass over the scores computes:
    /// the result and the statistics, or the gradients of the keys and of the values.
    pub fn shares_scores(first: &Node, second: &Node) -> bool {
        use AttentionPart::{Key, Statistics, Value};
        let part = |node: &Node| match &node.op {
            Op::Composite(Composite::Attention(attention)) => Some((attention.clone(), None)),
            Op::Composite(Composite::AttentionPart(attention, part)) => {
                Some((attention.clone(), Some(*part)))
            }
            _ => None,
        };
        let (Some((ours, our_part)), Some((theirs, their_part))) = (part(first), part(second))
        else {
            return false;
        };
        let parts = [our_part.min(their_part), our_part.max(their_part)];
        ours == theirs
            && first.args == second.args
            && matches!(parts, [None, Some(Statistics)] | [Some(Key), Some(Value)])
    }

    /// Attention, or a part of its derivative, in simpler ops.
    pub(crate) fn decompose<'b>(&self, part: Option<AttentionPart>, args: &[Expr<'b>]) -> Expr<'b> {
        let (own, rest) = args.split_at(self.arity());
        let last = args[0].rank() - 1;
        let scale = self.scale.to_f64();
        let query = own[0];
        let key = own[1];
        let value = own[2];
        let mut scores = product(query, key, true) * scale;
        if self.bias {
            scores = scores + wide(own[3]);
        }
        let visible = self.visible(own);
        let scores = visible
            .map_or(scores, |visible| visible.select(scores, scores.like(f64::NEG_INFINITY)));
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
            None => product(weights(), value, false),
            Some(AttentionPart::Tangent) => {
                let weights = weights();
                let changes = weights
                    * hide((product(rest[1], key, true) + product(query, rest[2], true)) * scale);
                product(changes, value, false) - changes.sum(&[last]) * wide(rest[0])
                    + product(weights, rest[3], false)
            }
            Some(AttentionPart::Statistics) => {
                let greatest = scores.reduce(Reduction::Max, &[last]).apply(Op::StopGradient);
                let share = 1.0 / (scores - greatest).unary(Unary::Exp).sum(&[last]);
                return scores.builder.add(Op::Concat(last), &[greatest, share]);
            }
            Some(AttentionPart::Query) => product(slopes(), key, false),
            Some(AttentionPart::Key) => product(flipped(slopes()), query, false),
            Some(AttentionPart::Value) => product(flipped(hide(recalled())), rest[1], false),
        };
        result.cast(query.dtype())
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

    pub(crate) fn infer(
        &self,
        part: Option<AttentionPart>,
        operands: &[&Type],
    ) -> Result<Type, String> {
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
            None => (vec![], &y),
            Some(AttentionPart::Tangent) => (vec![&y, query, key, value], &y),
            Some(AttentionPart::Statistics) => (vec![], &statistics),
            Some(AttentionPart::Query) => (vec![&statistics, &y, &overlap], query),
            Some(AttentionPart::Key) => (vec![&statistics, &y, &overlap], key),
            Some(AttentionPart::Value) => (vec![&statistics, &y, &overlap], value),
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
