//! Attention in primitives, a slab of its scores at a time. Bits do not change.
//!
//! The decomposition stores the scores, which grow with the square of the sequence's length. But
//! each head is independent of the others. So are a head's queries, and in the gradients of its
//! keys and values, its keys. No sum is cut, and only one slab's scores are alive at once.

use crate::expand::concat;
use crate::rewrite::simplify;
use gradloom_ir::{Attention, AttentionPart, Expr, Graph, Numerics, Span};

/// The most scores in a slab. In f32 they fill one of WebGPU's default bindings, and are enough
/// work for a large GPU.
const MOST_SCORES: usize = 1 << 25;

/// The decomposition of each of `parts`, on the operands of the op that gives them.
pub(crate) fn in_slabs<'b>(
    attention: &Attention,
    parts: &[AttentionPart],
    args: &[Expr<'b>],
) -> Vec<Expr<'b>> {
    Slab { attention: attention.clone(), args: args.into() }.decomposed(parts, MOST_SCORES)
}

/// Attention on some of the heads, queries or keys.
struct Slab<'b> {
    attention: Attention,
    args: Vec<Expr<'b>>,
}

impl<'b> Slab<'b> {
    fn decomposed(&self, parts: &[AttentionPart], most_scores: usize) -> Vec<Expr<'b>> {
        let mut scores = self.args[0].shape();
        let queries = scores.len() - 2;
        let keys = queries + 1;
        scores[keys] = self.args[1].shape()[queries];
        let count: usize = scores.iter().product();
        let is_by_key =
            |part: &AttentionPart| matches!(part, AttentionPart::Key | AttentionPart::Value);
        let axis = match (0..queries).find(|&axis| scores[axis] > 1) {
            _ if count <= most_scores => return self.whole(parts),
            Some(heads) => heads,
            None if parts.iter().all(is_by_key) => keys,
            None if !parts.iter().any(is_by_key) => queries,
            None => {
                let (by_query, by_key) =
                    parts.split_at(parts.partition_point(|own| !is_by_key(own)));
                return [by_query, by_key].map(|own| self.decomposed(own, most_scores)).concat();
            }
        };
        let length = scores[axis];
        if length == 1 {
            return self.whole(parts);
        }
        let longest = (most_scores / (count / length)).max(1);
        let step = length.div_ceil(length.div_ceil(longest));
        let spans =
            (0..length).step_by(step).map(|start| Span::new(start, step.min(length - start)));
        let slabs =
            Vec::from_iter(spans.map(|span| self.slice(axis, span).decomposed(parts, most_scores)));
        let joined = |part: usize| {
            let pieces = Vec::from_iter(slabs.iter().map(|results| results[part]));
            concat(self.args[0].builder, axis.min(queries), &pieces)
        };
        (0..parts.len()).map(joined).collect()
    }

    /// The slab for a `span` along one axis of the scores.
    fn slice(&self, axis: usize, span: Span) -> Slab<'b> {
        let positions = self.args[0].rank() - 2;
        let (is_queries, is_keys) = (axis == positions, axis == positions + 1);
        let arity = self.attention.arity();
        // Only a tangent has four more operands, and its last two are those of the keys and values.
        let has_a_row_for_each_key = |operand: usize| {
            matches!(operand, 1 | 2) || (self.args.len() == arity + 4 && operand >= arity + 2)
        };
        let slice = |(operand, &arg): (usize, &Expr<'b>)| match has_a_row_for_each_key(operand) {
            _ if axis < positions || (3..arity).contains(&operand) => arg.slice(axis, span),
            true if is_keys => arg.slice(positions, span),
            false if is_queries => arg.slice(positions, span),
            _ => arg,
        };
        let shift = span.start as i32 * (i32::from(is_queries) - i32::from(is_keys));
        let causal = self.attention.causal.map(|offset| offset.saturating_add(shift));
        Slab {
            attention: Attention { causal, ..self.attention.clone() },
            args: self.args.iter().enumerate().map(slice).collect(),
        }
    }

    /// The parts side by side, so that what they have in common, such as the scores, is computed
    /// once.
    fn whole(&self, parts: &[AttentionPart]) -> Vec<Expr<'b>> {
        if let &[only] = parts {
            return vec![self.attention.decompose(only, &self.args)];
        }
        let builder = self.args[0].builder;
        let types = Vec::from_iter(self.args.iter().map(|arg| arg.ty()));
        let together = Graph::function(&types, |own, args| {
            let decompose = |&part| self.attention.decompose(part, args);
            own.within(builder.context(), || parts.iter().map(decompose).collect())
        });
        match together.and_then(|graph| graph.decomposed(|_| false)) {
            Ok(graph) => builder.inline(&simplify(&graph, Numerics::Exact), &self.args),
            Err(error) => vec![builder.fail(error.message); parts.len()],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use AttentionPart::{Key, Output, Query, Statistics, Tangent, Value};
    use gradloom_ir::{Array, DType, Op, Scalar, Type, interpreter};

    #[test]
    fn slabs_of_any_size_give_the_bits_of_the_whole() {
        let attention = Attention {
            scale: Scalar::real(0.4),
            causal: Some(1),
            bias: true,
            mask: true,
            finite: false,
        };
        let ty = |rows, columns| Type::new(DType::F32, &[2, 3, rows, columns]);
        let [query, key, value, y] = [ty(5, 4), ty(7, 4), ty(7, 6), ty(5, 6)];
        let own =
            [query.clone(), key.clone(), value.clone(), ty(5, 7), ty(5, 7).with_dtype(DType::Bool)];
        let ops: [(&[_], Vec<Type>); 3] = [
            (&[Output, Statistics], vec![]),
            (&[Tangent], vec![y.clone(), query, key, value]),
            (&[Query, Key, Value], vec![ty(5, 2), y, ty(5, 1)]),
        ];
        for (parts, rest) in ops {
            let types = [&own[..], &rest].concat();
            let array = |(number, ty): (usize, &Type)| {
                let value = |at: usize| ((at * 37 + number * 11) % 19) as f64 / 7.0 - 1.0;
                Array::from_scalars(ty.clone(), (0..).map(|at| Scalar::float(ty.dtype, value(at))))
            };
            let arrays = Vec::from_iter(types.iter().enumerate().map(array));
            let definition = Graph::function(&types, |_, args| {
                parts.iter().map(|&part| attention.decompose(part, args)).collect()
            });
            let expected = interpreter::run(&definition.unwrap(), &arrays).unwrap();
            let mut dots = Vec::new();
            for most_scores in [210, 105, 70, 20, 1] {
                let graph = Graph::function(&types, |_, args| {
                    Slab { attention: attention.clone(), args: args.into() }
                        .decomposed(parts, most_scores)
                });
                let graph = graph.unwrap();
                assert!(interpreter::run(&graph, &arrays).unwrap() == expected, "{graph}");
                dots.push(graph.nodes.iter().filter(|node| matches!(node.op, Op::Dot(_))).count());
            }
            assert!(dots.is_sorted_by(|fewer, more| fewer < more), "{dots:?}");
        }
    }
}
