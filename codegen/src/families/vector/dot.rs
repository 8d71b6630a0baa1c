//! One vector times one matrix, as a thread sees it: the sum of a strip of terms, for a few
//! columns.

use super::packed::Packed;
use crate::evaluate::Evaluator;
use crate::shader::{Index, Place, Strided, Val, vectorised};
use crate::work::Work;
use gradloom_ir::{Composite, Format, Id, Op};
use std::ops::Range;

pub struct Dot {
    pub id: Id,
    vector: Id,
    /// Where each term lies in the vector.
    vector_terms: Strided,
    weights: Weights,
}

enum Weights {
    Floats(Operand),
    Packed(Packed),
}

/// An operand of a dot. An element lies at the sum of its column's and its term's offsets.
struct Operand {
    id: Id,
    columns: Strided,
    terms: Strided,
}

impl Dot {
    /// The node as a dot, if it is one.
    pub fn of(work: &Work<'_>, id: Id, depth: usize) -> Option<Dot> {
        let graph = &work.graph;
        let node = &graph[id];
        match (&node.op, &node.args[..]) {
            (Op::Composite(Composite::Quantised(op)), &[vector, ref parts @ ..]) => {
                let weights = Weights::Packed(Packed::new(op.format, parts, node.ty.elements()));
                Some(Dot { id, vector, vector_terms: Strided::new([(depth, 1)]), weights })
            }
            (Op::Dot(contraction), &[lhs, rhs]) => {
                let operand = |id: Id, labels: &[_]| {
                    let shape = &graph[id].ty.shape;
                    let axis = |label| labels.iter().position(|&own| own == label);
                    let kept = contraction.result().into_iter().filter_map(axis);
                    let summed = contraction.labels().summed.into_iter().filter_map(axis);
                    Operand {
                        id,
                        columns: Strided::of(shape, kept),
                        terms: Strided::of(shape, summed),
                    }
                };
                let mut operands = [operand(lhs, &contraction.lhs), operand(rhs, &contraction.rhs)];
                operands.sort_by_key(|operand| graph[operand.id].ty.elements());
                let [vector, matrix] = operands;
                let weights = Weights::Floats(matrix);
                Some(Dot { id, vector: vector.id, vector_terms: vector.terms, weights })
            }
            _ => None,
        }
    }

    /// Whether the matrix's memory runs along K, and not across the columns.
    pub fn is_k_major(&self, work: &Work<'_>) -> bool {
        let Weights::Floats(matrix) = &self.weights else { return false };
        work.runs_along(matrix.id, &matrix.terms, &matrix.columns)
    }

    /// How its weights are stored, if they are quantised.
    pub fn format(&self) -> Option<Format> {
        let Weights::Packed(packed) = &self.weights else { return None };
        Some(packed.format)
    }

    /// The bits of a weight in memory, before any cast.
    pub fn weight_bits(&self, work: &Work<'_>) -> usize {
        let matrix = match &self.weights {
            Weights::Floats(matrix) => matrix,
            Weights::Packed(packed) => return packed.format.bits,
        };
        let mut stored = matrix.id;
        while let Some(&operand) = work.graph[stored].args.first() {
            stored = operand;
        }
        (8 * work.graph[stored].ty.dtype.size()).clamp(16, 32)
    }

    /// Whether the vector is more than an input, or a view of one.
    pub fn has_computed_vector(&self, work: &Work<'_>) -> bool {
        !work.graph[work.graph.behind_views(self.vector)].op.is_stored()
    }

    pub fn has_vector_of(&self, other: &Dot) -> bool {
        (self.vector, &self.vector_terms) == (other.vector, &other.vector_terms)
    }

    /// One term of the vector.
    pub fn element<'s>(&self, values: &Evaluator<'s>, term: Index<'s>) -> Val<'s> {
        values.widened(self.vector, self.vector_terms.offset(term))
    }

    /// The vector's elements at `terms`, which are one strip.
    pub fn elements<'s>(&self, values: &Evaluator<'s>, terms: &[Place<'s>]) -> Vec<Val<'s>> {
        let elements = Vec::from_iter(terms.iter().map(|term| self.element(values, term.at)));
        elements.chunks(4).flat_map(vectorised).collect()
    }

    /// For each column, the sum of its products with a strip.
    pub fn sums<'s>(
        &self,
        values: &Evaluator<'s>,
        columns: &[Place<'s>],
        strip: &Strip<'_, 's>,
    ) -> Vec<Val<'s>> {
        let terms = strip.terms;
        let sum = |column: Index<'s>| match &self.weights {
            Weights::Floats(matrix) => strip.times(0..terms.len(), |term| {
                let at = matrix.columns.offset(column) + matrix.terms.offset(terms[term].at);
                values.widened(matrix.id, at)
            }),
            Weights::Packed(weights) => weights.sum(values, strip, column),
        };
        let is_inside = terms[0].inside;
        let masked =
            |column: &Place<'s>| is_inside.select(sum(column.at), values.shader.float(0.0));
        columns.iter().map(|column| masked(column).hint("strip_sum")).collect()
    }
}

/// Consecutive terms of the vector.
pub struct Strip<'a, 's> {
    pub terms: &'a [Place<'s>],
    pub elements: Vec<Val<'s>>,
}

impl<'s> Strip<'_, 's> {
    /// The sum of `some` elements, each times its `weight`. The caller discards it if the strip's
    /// first term is past the end, so only a term that can end sooner is masked here.
    pub fn times(&self, some: Range<usize>, weight: impl Fn(usize) -> Val<'s>) -> Val<'s> {
        let mut sum = weight(some.start) * self.elements[some.start];
        for number in some.skip(1) {
            let is_inside = self.terms[number].inside;
            let masked = |factor: Val<'s>| {
                if is_inside == self.terms[0].inside {
                    factor
                } else {
                    is_inside.select(factor, factor.shader.float(0.0))
                }
            };
            sum = masked(weight(number)).fma(masked(self.elements[number]), sum).hint("strip_sum");
        }
        sum
    }
}
