//! Reverse mode: a scan that runs the other way, and a branch that takes the same side.
//!
//! The forward scan stacks the *residuals* that the backward one reads: its state, and the results
//! of its products, their activations and its reductions. Other elementwise work is done again from
//! those, which costs less than storing it. Inner loops and branches run again too, so that no
//! stack holds stacks.
//!
//! The order of sums is part of Exact's bits. A shared operand's cotangent is one running sum,
//! which the terms of the last step join first, in the order of `cotangents`.

use super::{Carried, aliases, or_filled, paired, presence, present};
use crate::autodiff::{DERIVATIVE, alias, vjp};
use crate::control::{Dependence, Scope, Steps, cond, copy_with, looped, marked, scan, spread};
use gradloom_ir::{Body, Control, Elementwise, Expr, Formula, Graph, Id, Op, Scan, Unary};

/// Adding it changes nothing, where adding +0 would turn -0 into +0.
const NO_TERM: f64 = -0.0;

/// The cotangents of the `wanted` operands of `y`, whose op is `control`, given those of its
/// results.
pub(in crate::autodiff) fn cotangents<'b>(
    y: Expr<'b>,
    control: &Control,
    given: Carried<'_, 'b>,
    wanted: &[bool],
) -> Vec<Option<Expr<'b>>> {
    let dependence = Dependence::of(&control.without_assertions(), DERIVATIVE);
    let moves = dependence.reached_from(wanted);
    let given = Vec::from_iter(given.iter().zip(&moves).map(|(c, &moves)| c.filter(|_| moves)));
    if given.iter().all(Option::is_none) {
        return Vec::new();
    }
    let needs = dependence.needed_by(&presence(&given));
    let both = |a: &[bool], b: &[bool]| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a & b));
    // A state has a cotangent in each step even if nobody wants that of its start.
    let mut is_active = both(wanted, &needs.operands);
    let carried = control.carried();
    is_active[..carried].copy_from_slice(&both(&moves, &needs.results)[..carried]);

    match control {
        Control::Scan(scan, body) => of_scan(y, (*scan, body), &given, &is_active),
        Control::While(Some(bound), _) => of_while(y, control, *bound, &given, wanted),
        Control::While(None, _) => {
            let at = y.node().origin;
            y.builder.fail(format!(
                "vjp: reverse mode must keep each step of the while loop at {at}, so give it a \
                 bound"
            ));
            Vec::new()
        }
        Control::Cond(_) => of_cond(y, control, &given, &is_active),
    }
}

/// The same where the results are linear in the operands that are marked so, which have no values.
///
/// A linear function has the same derivative everywhere, so this takes it at zero.
pub(in crate::autodiff) fn transposed<'b>(
    y: Expr<'b>,
    control: &Control,
    given: Carried<'_, 'b>,
    is_linear: &[bool],
) -> Vec<Option<Expr<'b>>> {
    let at_zero =
        |(x, &is_linear): (Expr<'b>, &bool)| if is_linear { alias(x.like(0.0)) } else { x };
    let operands = Vec::from_iter(y.args().into_iter().zip(is_linear).map(at_zero));
    let control = control.without_assertions();
    let copy = y.builder.add(Op::Control(control.clone()), &operands);
    if y.builder.error().is_some() {
        return Vec::new();
    }
    cotangents(copy, &control, given, is_linear)
}

fn of_scan<'b>(
    y: Expr<'b>,
    (forward, body): (Scan, &Body),
    given: Carried<'_, 'b>,
    is_active: &[bool],
) -> Vec<Option<Expr<'b>>> {
    let builder = y.builder;
    let control = Control::Scan(forward, body.clone());
    let args = y.args();
    let [start, sequences, shared] = control.split(&args);
    let [in_state, in_sequences, in_shared] = control.split(is_active);
    let (of_last, of_stacks) = given.split_at(forward.carried);
    let sums_start = marked(shared, in_shared).into_iter().map(|x| x.like(NO_TERM)).collect();
    let backward_start =
        [marked(&or_filled(of_last, start, NO_TERM), in_state), sums_start].concat();

    let scope = Scope::open(builder);
    let [state, slices, shared] = [scope.like(start), scope.slices(sequences), aliases(shared)];
    let inputs = [&state[..], &slices, &shared].concat();
    let copies = copy_with(builder, body, &inputs, |_, node, args| match &node.op {
        Op::Assert(_) => Some(vec![args[0]]),
        Op::Control(inner) => Some(builder.control(inner.without_assertions(), args)),
        _ => None,
    });
    let outputs = Vec::from_iter(body.outputs.iter().map(|output| copies[output.value.index()]));
    let (next, rows) = outputs.split_at(forward.carried);

    let backward_state = scope.like(&backward_start);
    let (of_next, sums) = backward_state.split_at(marked(start, in_state).len());
    let of_rows = scope.slices(&present(of_stacks));
    let seeds = [
        paired(&shared, &spread(sums, in_shared)),
        paired(rows, &spread(&of_rows, &presence(of_stacks))),
        paired(next, &spread(of_next, in_state)),
    ];
    let sources =
        [marked(&state, in_state), marked(&shared, in_shared), marked(&slices, in_sequences)]
            .concat();
    let results = or_filled(&vjp(&seeds.concat(), &sources), &sources, 0.0);

    let copies_of = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| copies[id.index()]));
    let mut residuals = worth_keeping(forward, body);
    let read = scope.needed(&copies_of(&residuals), &results);
    residuals.retain(|id| read.contains(&copies[id.index()].id));
    let inputs = [&backward_state[..], &of_rows, &slices, &copies_of(&residuals)].concat();
    let step = scope.close(&inputs, &results);

    let sequences =
        [&present(of_stacks), sequences, &stacks(y, forward, body, &residuals)].concat();
    let steps = Steps { is_reversed: !forward.is_reversed, ..forward.into() };
    let results = scan(steps, &backward_start, &sequences, step);
    let (last, of_sequences) = results.split_at(backward_start.len());
    let (of_start, of_shared) = last.split_at(of_next.len());
    [spread(of_start, in_state), spread(of_sequences, in_sequences), spread(of_shared, in_shared)]
        .concat()
}

/// The nodes of a body that are residuals if the backward pass reads them.
fn worth_keeping(scan: Scan, body: &Graph) -> Vec<Id> {
    let mut varies = vec![false; body.nodes.len()];
    body.inputs().take(scan.carried + scan.scanned).for_each(|(id, ..)| varies[id.index()] = true);
    let mut follows_product = vec![false; body.nodes.len()];
    let mut kept = Vec::from_iter(body.inputs().take(scan.carried).map(|(id, ..)| id));
    for (id, node) in body.iter().filter(|(_, node)| !node.args.is_empty()) {
        let any = |marks: &[bool]| node.args.iter().any(|arg| marks[arg.index()]);
        let formula = Formula::of(body, node);
        varies[id.index()] = any(&varies);
        follows_product[id.index()] = formula.is_product() || any(&follows_product);
        let is_kept = match node.op {
            // Behind it may lie a block whose values are not to be kept.
            Op::Custom(..) => true,
            // Its derivative reads only its result, so it usually takes the product's place.
            Op::Map(Elementwise::Unary(Unary::Sigmoid | Unary::Tanh | Unary::Relu)) => {
                follows_product[id.index()]
            }
            _ => formula != Formula::Map,
        };
        if varies[id.index()] && is_kept {
            kept.push(id);
        }
    }
    kept
}

/// Every step's value of some nodes of the body of `y`.
///
/// `y` itself gains the results that it lacks, so that the forward steps are taken only once.
fn stacks<'b>(y: Expr<'b>, scan: Scan, body: &Body, values: &[Id]) -> Vec<Expr<'b>> {
    let position = |body: &Body, id: Id| {
        (scan.carried..body.outputs.len()).find(|&row| body.outputs[row].value == id)
    };
    let lacking = Vec::from_iter(values.iter().copied().filter(|&id| position(body, id).is_none()));
    let body = body.with_outputs(&lacking);
    y.builder.overwrite(y.id, Op::Control(Control::Scan(scan, body.clone())), &y.node().args);
    let stack = |&id: &Id| {
        let index = position(&body, id).expect("the body now gives it");
        y.apply(Op::Result(index, body[id].ty.stacked(scan.length)))
    };
    values.iter().map(stack).collect()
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
