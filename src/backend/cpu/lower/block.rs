//! One block of attention in primitives, whole or without the scores that are hidden.

use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{Attention, AttentionPart, Binary, Compare, Expr, Graph, Span, Type};
use std::ops::Range;

/// What an axis of an operand counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Queries,
    Keys,
    Features,
}

/// A block. If the attention is causal, its last input is the mask that says so.
pub struct Definition<'d> {
    pub attention: &'d Attention,
    pub part: AttentionPart,
    pub types: &'d [Type],
    /// Those of each input's two axes.
    pub roles: &'d [[Role; 2]],
}

impl Definition<'_> {
    pub fn whole(&self) -> Graph {
        let graph = Graph::function(self.types, |_, args| vec![self.decomposed(args.to_vec())]);
        graph.expect("a block has valid operands")
    }

    /// The block from only those of its `count` keys or queries that are `seen`.
    pub fn shortcut(&self, seen: Range<usize>, count: usize) -> Graph {
        let graph = Graph::function(self.types, |_, args| {
            let result = match self.part {
                AttentionPart::Key | AttentionPart::Value => {
                    self.over_queries(args, 0..count, seen.start)
                }
                // Leaving out the last terms of a sum does not regroup the others.
                _ => self.over(args, Role::Keys, seen.clone()),
            };
            vec![if self.part == AttentionPart::Statistics {
                result
            } else {
                result.cast(args[0].dtype())
            }]
        });
        graph.expect("a block has valid operands")
    }

    /// Whether the factor that the weights multiply is finite, if there is one and that is not
    /// known.
    pub fn check(&self) -> Option<Graph> {
        let factor = match self.part {
            AttentionPart::Output if !self.attention.finite => 2,
            AttentionPart::Query => 1,
            AttentionPart::Key => 0,
            AttentionPart::Value => self.attention.arity() + 1,
            _ => return None,
        };
        let graph = Graph::function(self.types, |_, args| {
            // A sum that overflows only costs the shortcut.
            let sums = args[factor].cast(args[factor].dtype().accumulator()).sum(&[0]);
            let sum = (sums * 0.0).sum(&[1]);
            vec![sum.compare(Compare::Eq, sum.like(0.0))]
        });
        Some(graph.expect("a block has valid operands"))
    }

    /// The sum over the queries from `first` on in one `subtree` of Exact's order. Leaving out the
    /// first terms of a sum would regroup the others, so the subtrees are spelt out.
    fn over_queries<'b>(&self, args: &[Expr<'b>], subtree: Range<usize>, first: usize) -> Expr<'b> {
        if first <= subtree.start || subtree.len() <= BLOCK {
            return self.over(args, Role::Queries, first.max(subtree.start)..subtree.end);
        }
        let middle = subtree.start + subtree.len().next_power_of_two() / 2;
        let right = self.over_queries(args, middle..subtree.end, first);
        match first < middle {
            true => self.over_queries(args, subtree.start..middle, first) + right,
            false => right,
        }
    }

    /// The block over some of the keys or of the queries, in the accumulator's dtype.
    fn over<'b>(&self, args: &[Expr<'b>], role: Role, range: Range<usize>) -> Expr<'b> {
        let part = |(&arg, roles): (&Expr<'b>, &[Role; 2])| {
            let axis = roles.iter().position(|&own| own == role);
            let part =
                axis.map_or(arg, |axis| arg.slice(axis, Span::new(range.start, range.len())));
            if part.dtype().is_float() { part.cast(part.dtype().accumulator()) } else { part }
        };
        self.decomposed(args.iter().zip(self.roles).map(part).collect())
    }

    fn decomposed<'b>(&self, mut args: Vec<Expr<'b>>) -> Expr<'b> {
        let attention = self.attention;
        let arity = attention.arity();
        match attention.causal.and_then(|_| args.pop()) {
            Some(causal) if attention.mask => {
                args[arity - 1] = args[arity - 1].binary(Binary::And, causal);
            }
            Some(causal) => args.insert(arity, causal),
            None => {}
        }
        let mask = attention.mask || attention.causal.is_some();
        Attention { causal: None, mask, ..attention.clone() }.decompose(self.part, &args)
    }
}
