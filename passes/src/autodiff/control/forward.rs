//! Forward mode: a loop that carries the tangents beside the state.

use super::{Carried, aliases, or_filled, paired, presence, present};
use crate::autodiff::{DERIVATIVE, jvp};
use crate::control::{Dependence, like, marked, spread};
use gradloom_ir::{Control, Expr};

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
    let args = y.args();
    let [start, sequences, shared] = control.split(&args);
    let [d_start, d_sequences, d_shared] = control.split(tangents);
    let (carried, scanned) = (start.len(), sequences.len());

    let start = [start, &marked(&or_filled(d_start, start, 0.0), &moves)].concat();
    let sequences = [sequences, &present(d_sequences)].concat();
    let results = like(builder, (control, &args), &start, &sequences, |body, state, slices| {
        let inputs = [&state[..carried], &slices[..scanned], &aliases(shared)].concat();
        let d_state = spread(&state[carried..], &moves[..carried]);
        let d_slices = spread(&slices[scanned..], &presence(d_sequences));
        let seeds = paired(&inputs, &[&d_state, &d_slices, d_shared].concat());
        let outputs = builder.inline(body, &inputs);
        let moving = marked(&outputs, &moves);
        [&outputs[..carried], &or_filled(&jvp(&seeds, &moving), &moving, 0.0)].concat()
    });
    spread(&results[carried..], &moves)
}
