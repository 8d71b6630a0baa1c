//! The parts of attention that replace a spelled-out one, with its results on rows whose softmax is
//! NaN.

use super::products::Matrices;
use super::spelled::{HiddenRows, Spelled};
use crate::rewrite::rules::{nan_where_hidden, zeros_for_nan_weights};
use gradloom_ir::{
    Attention, AttentionPart, Binary, Compare, Composite, Expr, Id, Op, Reduction, Span, Unary,
    inverse,
};

/// The positions of the gradients among their node's results.
const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

/// The gradients of one attention's queries, keys and values in the new graph, once they are built.
///
/// They are built together, so that the work on each follows it directly and joins its kernel.
#[derive(Clone, Default)]
pub struct Parts(Option<[Id; 3]>);

impl Parts {
    /// What replaces one of the results, from the new `values` of the nodes before it.
    pub fn replacement<'b>(
        &mut self,
        spelled: &Spelled,
        id: Id,
        values: &[Expr<'b>],
    ) -> Option<Expr<'b>> {
        let result = spelled.results.iter().find(|result| result.id == id)?;
        let fused = Fused::new(spelled, values);
        let builder = fused.args[0].builder;
        let mut gradient = |which: usize| {
            let cotangent = transposed(&spelled.cotangent, values);
            let build = || fused.gradients(cotangent).map(|gradient| gradient.id);
            builder.expr(self.0.get_or_insert_with(build)[which])
        };
        let part = match result.part {
            AttentionPart::Output => fused.result(),
            AttentionPart::Query => gradient(QUERY),
            AttentionPart::Key => gradient(KEY),
            _ => gradient(VALUE),
        };
        Some(part.transpose(&inverse(&result.order)))
    }
}

struct Fused<'a, 'b> {
    attention: &'a Attention,
    hidden_rows: HiddenRows,
    /// The operands of attention itself.
    args: Vec<Expr<'b>>,
}

impl<'a, 'b> Fused<'a, 'b> {
    fn new(spelled: &'a Spelled, values: &[Expr<'b>]) -> Self {
        let Spelled { query, key, value, bias, mask, .. } = spelled;
        let shown = mask.map(|mask| {
            let condition = values[mask.condition.index()];
            if mask.shows { condition } else { negated(condition) }
        });
        let matrices = [query, key, value].map(|own| transposed(own, values));
        let args = matrices.into_iter().chain(bias.map(|id| values[id.index()])).chain(shown);
        Fused {
            attention: &spelled.attention,
            hidden_rows: spelled.hidden_rows,
            args: args.collect(),
        }
    }

    fn result(&self) -> Expr<'b> {
        let result = || self.attention.output(&self.args);
        match self.hidden_rows {
            HiddenRows::Guarded | HiddenRows::GuardedThroughout => {
                zeros_for_nan_weights(result, self.args[2])
            }
            HiddenRows::Masked if self.attention.mask => {
                nan_where_hidden(result, before_broadcast(self.args[self.args.len() - 1]))
            }
            _ => result(),
        }
    }

    /// The gradients of the queries, the keys and the values.
    fn gradients(&self, cotangent: Expr<'b>) -> [Expr<'b>; 3] {
        let last = cotangent.rank() - 1;
        // The statistics join the kernel of the result, which takes no epilogue after that.
        let result = self.result();
        let statistics = self.attention.statistics(&self.args);
        let overlap = (cotangent * result).sum(&[last]);
        let rest = [statistics, cotangent, overlap];
        let plain = gradient_node(self.attention, &self.args, &rest);
        // It is NaN in just the rows whose softmax is.
        let inverse_sums = statistics.slice(last, Span::new(1, 1));
        let is_nan = |x: Expr<'b>| x.compare(Compare::Ne, x);
        let in_any_row = |holds: Expr<'b>| holds.reduce(Reduction::Max, &[last - 1]);
        let nan_where = |holds: Expr<'b>, x: Expr<'b>| holds.select(x.like(f64::NAN), x);

        // The rows that a guard has zeroed, but whose scores' gradient is NaN all the same.
        let spoilt = match self.hidden_rows {
            HiddenRows::Unmasked => return [QUERY, KEY, VALUE].map(|index| plain.result(index)),
            // The composite takes hidden weights to be zero, where these are NaN.
            HiddenRows::Masked => {
                let by_value = nan_where(in_any_row(is_nan(inverse_sums)), plain.result(VALUE));
                return [plain.result(QUERY), plain.result(KEY), by_value];
            }
            HiddenRows::Guarded => is_nan(inverse_sums),
            // Zero times a value or a cotangent that is not finite.
            HiddenRows::GuardedThroughout => {
                is_nan(inverse_sums).binary(Binary::And, is_nan(overlap))
            }
        };
        // A mask leaves out the zeroed rows.
        let scores = cotangent.ty().with_length(last, self.args[1].shape()[last - 1]).shape;
        let is_number = inverse_sums.compare(Compare::Eq, inverse_sums);
        let args = [&self.args[..], &[is_number.broadcast(&scores)]].concat();
        let attention = Attention { mask: true, ..self.attention.clone() };
        let masked = gradient_node(&attention, &args, &rest);
        let spoils_keys = in_any_row(spoilt);
        [
            nan_where(spoilt, masked.result(QUERY)),
            nan_where(spoils_keys, masked.result(KEY)),
            masked.result(VALUE),
        ]
    }
}

fn gradient_node<'b>(attention: &Attention, own: &[Expr<'b>], rest: &[Expr<'b>]) -> Expr<'b> {
    let op = Op::Composite(Composite::AttentionGradients(attention.clone()));
    own[0].builder.add(op, &[own, rest].concat())
}

fn transposed<'b>(matrices: &Matrices, values: &[Expr<'b>]) -> Expr<'b> {
    values[matrices.id.index()].transpose(&matrices.order)
}

fn before_broadcast(x: Expr<'_>) -> Expr<'_> {
    if matches!(x.op(), Op::Broadcast(_)) { x.args()[0] } else { x }
}

/// The opposite of a mask. It is made before any broadcast, since it will be stored.
fn negated(mask: Expr<'_>) -> Expr<'_> {
    before_broadcast(mask).unary(Unary::Not).broadcast(&mask.shape())
}
