//! Reverse mode: a scan that runs the other way, and a branch that takes the same side.

use super::{Carried, aliases, or_filled, paired, presence, reverse_scan};
use crate::autodiff::cotangents::{Cotangent, NO_TERM};
use crate::autodiff::sweep::Operands;
use crate::autodiff::{DERIVATIVE, alias, vjp};
use crate::control::{Dependence, Steps, cond, looped, marked, scan, spread};
use gradloom_ir::{Control, Expr, Op};

/// Adds to the cotangents of the operands of `y`, whose op is `control`, given those of its
/// results.
pub(in crate::autodiff) fn cotangents<'b>(
    y: Expr<'b>,
    control: &Control,
    mut given: Vec<Cotangent<'b>>,
    operands: &mut Operands<'_, 'b>,
) {
    let dependence = Dependence::of(&control.without_assertions(), DERIVATIVE);
    let moves = dependence.reached_from(&operands.wanted);
    for (cotangent, _) in given.iter_mut().zip(&moves).filter(|(_, moves)| !**moves) {
        *cotangent = Cotangent::default();
    }
    if given.iter().all(Cotangent::is_empty) {
        return;
    }
    if let Control::Scan(scan, body) = control {
        return reverse_scan::cotangents(y, (*scan, body), &moves, given, operands);
    }

    let given = Vec::from_iter(given.iter().map(Cotangent::total));
    let needs = dependence.needed_by(&presence(&given));
    let both = |a: &[bool], b: &[bool]| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a & b));
    let terms = match control {
        Control::While(Some(bound), _) => {
            // Which step is the last is not known, so peeling could not keep a zero symbolic.
            let is_active = both(&moves, &needs.results);
            let given = marked(&or_filled(&given, &y.args(), NO_TERM), &is_active);
            of_while(y, control, *bound, &spread(&given, &is_active), &operands.wanted)
        }
        Control::While(None, _) => {
            let at = y.node().origin;
            y.builder.fail(format!(
                "vjp: reverse mode must keep each step of the while loop at {at}, so give it a \
                 bound"
            ));
            return;
        }
        _ => of_cond(y, control, &given, &both(&operands.wanted, &needs.operands)),
    };
    operands.add(terms);
}

/// The same where the results are linear in the wanted operands, which have no values.
///
/// A linear function has the same derivative everywhere, so this takes it at zero.
pub(in crate::autodiff) fn transposed<'b>(
    y: Expr<'b>,
    control: &Control,
    given: Vec<Cotangent<'b>>,
    operands: &mut Operands<'_, 'b>,
) {
    let at_zero =
        |(x, &is_linear): (Expr<'b>, &bool)| if is_linear { alias(x.like(0.0)) } else { x };
    let args = Vec::from_iter(y.args().into_iter().zip(&operands.wanted).map(at_zero));
    let control = control.without_assertions();
    let copy = y.builder.add(Op::Control(control.clone()), &args);
    if y.builder.error().is_none() {
        cotangents(copy, &control, given, operands);
    }
}

/// A bounded while loop is a scan of as many steps, each of which runs only if the condition holds.
fn of_while<'b>(
    y: Expr<'b>,
    control: &Control,
    bound: usize,
    given: Carried<'_, 'b>,
    wanted: &[bool],
) -> Vec<Option<Expr<'b>>> {
    let builder = y.builder;
    let control = control.without_assertions();
    let operands = aliases(&y.args());
    let [start, _, shared] = control.split(&operands);
    let step = looped(builder, start, &[], |state, _| {
        let inputs = [state, shared].concat();
        let taken = looped(builder, &[], &[], |_, _| builder.inline(&control.bodies()[0], &inputs));
        cond(state[0], [taken, looped(builder, &[], &[], |_, _| state.to_vec())])
    });
    let steps = Steps { length: bound, is_reversed: false, is_checkpointed: false };
    let last = scan(steps, start, &[], step);
    let cotangents = vjp(&paired(&last, given), &marked(&operands, wanted));
    spread(&cotangents, wanted).into_iter().map(Option::flatten).collect()
}

/// The branch that was taken runs again, so the other one keeps nothing and costs nothing.
fn of_cond<'b>(
    y: Expr<'b>,
    control: &Control,
    given: Carried<'_, 'b>,
    is_active: &[bool],
) -> Vec<Option<Expr<'b>>> {
    let builder = y.builder;
    let control = control.without_assertions();
    let args = y.args();
    let backward = |branch: usize| {
        looped(builder, &[], &[], |_, _| {
            let inputs = aliases(&args);
            let outputs = builder.inline(&control.bodies()[branch], &inputs);
            let sources = marked(&inputs, is_active);
            or_filled(&vjp(&paired(&outputs, given), &sources), &sources, 0.0)
        })
    };
    spread(&cond(args[0], [0, 1].map(backward)), is_active)
}
