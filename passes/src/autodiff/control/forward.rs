//! Forward mode: a loop that carries the tangents beside the state.

use super::steady::{Sparse, Step, joined, take_steps};
use super::{Carried, aliases, or_filled, paired, presence, present};
use crate::autodiff::{DERIVATIVE, jvp};
use crate::control::{Dependence, like, marked, spread};
use gradloom_ir::{Body, Control, Expr, Scan, Span};

/// A part of the new scan's state, by the position of the old one's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Primal(usize),
    Tangent(usize),
}

/// The tangent of each result of `y`, whose op is `control`.
///
/// The new loop computes the state again, since the old one keeps none of its steps.
pub(in crate::autodiff) fn tangents<'b>(
    y: Expr<'b>,
    control: &Control,
    tangents: Carried<'_, 'b>,
) -> Vec<Option<Expr<'b>>> {
    let builder = y.builder;
    let control = &control.without_assertions();
    let moves = Dependence::of(control, DERIVATIVE).reached_from(&presence(tangents));
    if !moves.contains(&true) {
        return vec![None; moves.len()];
    }
    if let Control::Scan(scan, body) = control {
        return of_scan(y, (*scan, body), tangents);
    }
    let args = y.args();
    let [start, _, shared] = control.split(&args);
    let [d_start, _, d_shared] = control.split(tangents);
    let carried = start.len();

    let start = [start, &marked(&or_filled(d_start, start, 0.0), &moves)].concat();
    let results = like(builder, (control, &args), &start, &[], |body, state, _| {
        let inputs = [&state[..carried], &aliases(shared)].concat();
        let d_state = spread(&state[carried..], &moves[..carried]);
        let seeds = paired(&inputs, &[&d_state, d_shared].concat());
        let outputs = builder.inline(body, &inputs);
        let moving = marked(&outputs, &moves);
        [&outputs[..carried], &or_filled(&jvp(&seeds, &moving), &moving, 0.0)].concat()
    });
    spread(&results[carried..], &moves)
}

/// A scan's state has a tangent only from the step on in which one reaches it.
fn of_scan<'b>(
    y: Expr<'b>,
    (scan, body): (Scan, &Body),
    tangents: Carried<'_, 'b>,
) -> Vec<Option<Expr<'b>>> {
    let builder = y.builder;
    let control = Control::Scan(scan, body.clone());
    let args = y.args();
    let [start, sequences, shared] = control.split(&args);
    let [d_start, d_sequences, d_shared] = control.split(tangents);
    let parts = |primals: &[Expr<'b>], tangents: Carried<'_, 'b>| -> Sparse<'b, Part> {
        let primals = (0..scan.carried).map(|at| (Part::Primal(at), primals[at]));
        let tangents = (0..scan.carried).filter_map(|at| Some((Part::Tangent(at), tangents[at]?)));
        primals.chain(tangents).collect()
    };
    let tangents_in = |state: &Sparse<'b, Part>| {
        Vec::from_iter((0..scan.carried).map(|at| state.get(&Part::Tangent(at)).copied()))
    };

    let all_sequences = [sequences, &present(d_sequences)].concat();
    let mut state = parts(start, d_start);
    let steps = (Span::new(0, scan.length), scan.is_reversed);
    let taken = take_steps(builder, steps, &mut state, |scope, state| {
        let all_slices = scope.slices(&all_sequences);
        let (slices, d_slices) = all_slices.split_at(scan.scanned);
        let primals = Vec::from_iter((0..scan.carried).map(|at| state[&Part::Primal(at)]));
        let inputs = [&primals, slices, &aliases(shared)].concat();
        let d_slices = spread(d_slices, &presence(d_sequences));
        let seeds = paired(&inputs, &[&tangents_in(state), &d_slices, d_shared].concat());
        let outputs = builder.inline(body, &inputs);
        let d_outputs = jvp(&seeds, &outputs);
        Step {
            slices: all_slices.iter().copied().zip(all_sequences.iter().copied()).collect(),
            next: parts(&outputs, &d_outputs),
            rows: (scan.carried..outputs.len())
                .filter_map(|at| Some((at, d_outputs[at]?)))
                .collect(),
            fillable: Default::default(),
        }
    });
    let stacks = (scan.carried..body.outputs.len()).map(|at| joined(&taken, at));
    tangents_in(&state).into_iter().chain(stacks).collect()
}
