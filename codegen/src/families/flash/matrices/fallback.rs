//! Results in plain f32, for those that an infinite operand has reached.
//!
//! An infinity's halves do not add up to it, so the matrix units may give NaN where f32 gives an
//! infinity or a number. If the workgroup met one, each thread recomputes its quads that are not
//! finite, alone and one streamed row at a time. That is slow, and rare.

use super::scales::is_finite;
use crate::evaluate::Evaluator;
use crate::families::flash::epilogue::{Epilogue, ResultQuad};
use crate::families::flash::operand::Element;
use crate::families::flash::problem::{Factors, Problem};
use crate::families::flash::scores::{RowPair, gradient_weight, score};
use crate::families::flash::softmax::OnlineSoftmax;
use crate::families::team::Team;
use crate::shader::{BOOL, Function, U32, VEC4, Val, quad_of, splat};

/// An [`Epilogue`] that first recomputes what an infinity has spoilt.
pub struct CheckedEpilogue<'s> {
    function: Function<'s>,
}

impl<'s> CheckedEpilogue<'s> {
    pub fn new(values: &Evaluator<'s>, problem: &Problem) -> CheckedEpilogue<'s> {
        let shader = values.shader;
        let epilogue = Epilogue::new(values, problem);
        let parameters =
            [("batch", U32), ("row", U32), ("quad", U32), ("sums", VEC4), ("met_infinity", BOOL)];
        let function = shader.function("check_and_finish", &parameters, |args| {
            let [batch, row, quad, sums, met_infinity] =
                [0, 1, 2, 3, 4].map(|position| args[position]);
            let checked = shader.var("checked", sums);
            let are_finite = [0, 1, 2, 3].map(|lane| is_finite(sums.lane(lane)));
            let all_finite = all(are_finite).hint("all_finite");
            shader.rarely(met_infinity & !all_finite, || {
                shader.comment("An infinity has reached this quad. Recompute it in plain f32.");
                let all_quads = problem.result_width().div_ceil(4);
                let at = ResultQuad {
                    row: row.any_position().clamped(problem.resident_rows()).at.hint("row"),
                    quad: quad.any_position().clamped(all_quads).at.hint("quad"),
                    batch: batch.assume_below(problem.batch.get()),
                };
                let plain = recompute(&values.fork(), problem, at).hint("recomputed");
                checked.set(quad_of(|lane| {
                    are_finite[lane].select(sums.lane(lane), plain.lane(lane))
                }));
            });
            epilogue.function.run(&[batch, row, quad, checked.get()]);
            None
        });
        CheckedEpilogue { function }
    }

    pub fn store(&self, at: ResultQuad<'s>, sums: Val<'s>, met_infinity: Val<'s>) {
        self.function.run(&[at.batch.val(), at.row.val(), at.quad.val(), sums, met_infinity]);
    }
}

/// One quad of the result, by one thread. Every lane of its softmax holds the same row.
fn recompute<'s>(values: &Evaluator<'s>, problem: &Problem, at: ResultQuad<'s>) -> Val<'s> {
    let shader = values.shader;
    let alone = Team::consecutive(shader.index(0), 1, None);
    let softmax = (!problem.is_gradient()).then(|| OnlineSoftmax::new(&alone, problem));
    let sums = shader.var("sums", shader.zero_quad());
    shader.repeat("streamed_row", problem.streamed_rows(), |streamed| {
        let pair = RowPair { batch: at.batch, resident: at.row, streamed };
        let product = dot(values, problem.scores, pair);
        let cotangent = problem.cotangents.map(|factors| dot(values, factors, pair));
        let weights = match &softmax {
            None => {
                splat(gradient_weight(values, problem, pair, product, cotangent).hint("weight"))
            }
            Some(softmax) => {
                let absorbed = softmax.absorb(&[[score(values, problem, pair, product); 4]]);
                sums.update(|sums| sums * absorbed.rescale);
                absorbed.weights[0]
            }
        };
        if let Some(summed) = problem.summed {
            let features = quad_of(|lane| {
                let column = at.quad * 4 + lane;
                summed.load_clamped(values, Element { batch: at.batch, row: streamed, column })
            });
            sums.update(|sums| weights.fma(features, sums));
            // No later row can change a NaN.
            let so_far = sums.get();
            let are_nan =
                [0, 1, 2, 3].map(|lane| shader.library("is_nan", BOOL, &[so_far.lane(lane)]));
            shader.leave_when(all(are_nan).hint("all_nan"));
        }
    });
    match softmax {
        None => sums.get(),
        Some(softmax) if problem.summed.is_some() => sums.get() * softmax.normalisers(),
        Some(softmax) => softmax.statistics()[0],
    }
}

/// The dot of a resident row and a streamed row.
fn dot<'s>(values: &Evaluator<'s>, factors: Factors, pair: RowPair<'s>) -> Val<'s> {
    let shader = values.shader;
    let RowPair { batch, resident, streamed } = pair;
    let sum = shader.var("product", shader.float(0.0));
    shader.repeat("k", factors.resident.width, |column| {
        let left = factors.resident.load_clamped(values, Element { batch, row: resident, column });
        let right = factors.streamed.load_clamped(values, Element { batch, row: streamed, column });
        sum.update(|sum| left.fma(right, sum));
    });
    sum.get()
}

fn all([first, second, third, fourth]: [Val<'_>; 4]) -> Val<'_> {
    first & second & third & fourth
}
