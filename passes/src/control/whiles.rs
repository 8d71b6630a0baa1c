//! The forms in which a while loop is run or exported.

use super::{looped, rebuilt, while_loop, with_controls_replaced};
use gradloom_ir::{Binary, Builder, Compare, Control, DType, Error, Expr, Graph, Numerics, Type};

/// The graph with each bound of a while loop as a part of its condition.
pub fn without_bounds(graph: &Graph) -> Result<Graph, Error> {
    with_controls_replaced(graph, Numerics::Exact, &counted)
}

fn counted<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    _: Numerics,
) -> Option<Vec<Expr<'b>>> {
    let Control::While(Some(bound), body) = control else { return None };
    let [start, _, shared] = control.split(args);
    // The old condition stays in the state, as it may still hold when the bound ends the loop.
    let counting = |state: &[Expr<'b>], steps: Expr<'b>| {
        let has_room = steps.compare(Compare::Lt, steps.like(*bound as f64));
        [&[state[0].binary(Binary::And, has_room), steps], state].concat()
    };
    let start = counting(start, builder.fill(0.0, &Type::new(DType::I32, &[])));
    let step = looped(builder, &start, &[], |state, _| {
        counting(&builder.inline(body, &[&state[2..], shared].concat()), state[1] + 1.0)
    });
    Some(while_loop(None, &start, step).split_off(2))
}

/// A while loop's body that leaves the state as it is once the condition has failed.
///
/// Steps past the end then do no harm, so a run need not read the condition before each.
pub fn idling(body: &Graph) -> Result<Graph, Error> {
    rebuilt(body, |builder| {
        let inputs =
            Vec::from_iter(body.inputs().map(|(id, ..)| builder.add(body[id].op.clone(), &[])));
        let next = builder.inline(body, &inputs).into_iter().zip(&inputs);
        let kept = next
            .map(|(new, &old)| builder.within(new.node().context(), || inputs[0].select(new, old)));
        kept.collect()
    })
}
