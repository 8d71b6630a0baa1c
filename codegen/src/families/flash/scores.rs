//! The elementwise step between the two products: scale, bias and masks, and a gradient's weights.

use super::operand::{Element, Operand};
use super::problem::Problem;
use crate::evaluate::Evaluator;
use crate::shader::{Index, Kind, Val};

/// A resident row and a streamed row: the position of one score. Either may be out of range.
#[derive(Clone, Copy)]
pub struct RowPair<'s> {
    pub batch: Index<'s>,
    pub resident: Index<'s>,
    pub streamed: Index<'s>,
}

#[derive(Clone, Copy)]
pub struct Score<'s> {
    pub value: Val<'s>,
    /// False where the mask or causality hides the score, and past the last streamed row.
    pub is_visible: Val<'s>,
}

impl<'s> RowPair<'s> {
    /// The pair's element of a bias or a mask, whose rows are queries and whose columns are keys.
    fn query_and_key(self, problem: &Problem) -> Element<'s> {
        let RowPair { batch, resident, streamed } = self;
        match problem.queries_are_resident() {
            true => Element { batch, row: resident, column: streamed },
            false => Element { batch, row: streamed, column: resident },
        }
    }
}

/// The score `scale * product + bias`, where `product` is the dot of the pair's query and key.
pub fn score<'s>(
    values: &Evaluator<'s>,
    problem: &Problem,
    pair: RowPair<'s>,
    product: Val<'s>,
) -> Score<'s> {
    let Score { value: bias, is_visible } = bias_alone(values, problem, pair);
    // Always one fma, so that attention and its gradients round a score in the same way.
    Score { value: product.fma(scale(values, problem), bias).hint("score"), is_visible }
}

/// What a pair's score would be without its product.
pub fn bias_alone<'s>(values: &Evaluator<'s>, problem: &Problem, pair: RowPair<'s>) -> Score<'s> {
    let element = pair.query_and_key(problem);
    let mut is_visible = pair.streamed.clamped(problem.streamed_rows()).inside;
    if let Some(offset) = problem.attention.causal {
        let key = element.column.val().convert(Kind::I32).hint("key");
        let query = element.row.val().convert(Kind::I32).hint("query");
        let distance = (key - query).hint("distance");
        is_visible = is_visible & distance.compare("<=", distance.like(offset));
    }
    if let Some(mask) = problem.mask {
        is_visible = is_visible & mask.load_bool(values, element).hint("unmasked");
    }
    let no_bias = values.shader.float(0.0).opaque().hint("zero");
    let value = problem.bias.map_or(no_bias, |bias| bias.load_clamped(values, element));
    Score { value, is_visible: is_visible.hint("visible") }
}

/// What a gradient has saved of one query.
#[derive(Clone, Copy)]
pub struct Recalled<'s> {
    pub row_max: Val<'s>,
    pub inverse_sum: Val<'s>,
    pub overlap: Val<'s>,
}

impl<'s> Recalled<'s> {
    pub fn load(
        values: &Evaluator<'s>,
        problem: &Problem,
        batch: Index<'s>,
        query: Index<'s>,
    ) -> Recalled<'s> {
        let saved = problem.saved.expect("a gradient has saved statistics");
        let load = |operand: Operand, column: usize| {
            let column = values.shader.index(column);
            operand.load_clamped(values, Element { batch, row: query, column })
        };
        Recalled {
            row_max: load(saved.statistics, 0),
            inverse_sum: load(saved.statistics, 1),
            overlap: load(saved.overlap, 0),
        }
    }

    /// A gradient's weight for one of the query's scores: dS if it is given the score's `cotangent`
    /// dP, and otherwise P.
    pub fn weight(
        self,
        values: &Evaluator<'s>,
        problem: &Problem,
        score: Score<'s>,
        cotangent: Option<Val<'s>>,
    ) -> Val<'s> {
        let shifted = (score.value - self.row_max).hint("shifted");
        let probability = (shifted.builtin("exp", &[]) * self.inverse_sum).hint("probability");
        let weight = match cotangent {
            Some(cotangent) => {
                let unscaled = (probability * (cotangent - self.overlap)).hint("score_cotangent");
                (unscaled * scale(values, problem)).hint("score_cotangent")
            }
            None => probability,
        };
        score.is_visible.select(weight, values.shader.float(0.0))
    }
}

/// [`Recalled::weight`] for a pair, where `product` is the dot of its query and key.
pub fn gradient_weight<'s>(
    values: &Evaluator<'s>,
    problem: &Problem,
    pair: RowPair<'s>,
    product: Val<'s>,
    cotangent: Option<Val<'s>>,
) -> Val<'s> {
    let score = score(values, problem, pair, product);
    let query = pair.query_and_key(problem).row;
    Recalled::load(values, problem, pair.batch, query).weight(values, problem, score, cotangent)
}

fn scale<'s>(values: &Evaluator<'s>, problem: &Problem) -> Val<'s> {
    let scale = problem.attention.scale.to_f64();
    let literal = values.shader.float(scale as f32);
    // A driver would fold a product with zero, and so lose a NaN.
    if scale == 0.0 { literal.opaque() } else { literal }
}
