//! Assertions in loops and branches, which carry the status as more state or give it as results.

use super::status::Status;
use crate::control::{inline_with, like};
use gradloom_ir::{Binary, Builder, Control, DType, Expr, Graph, Op};
use indexmap::IndexSet;

/// The results of `control`, with its assertions folded into `status`.
///
/// A while loop takes no step after a failure, since an assertion may be all that makes it end.
pub(super) fn lower<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    status: &mut Status<'b>,
) -> Vec<Expr<'b>> {
    let [start, sequences, shared] = control.split(args);
    let carried = start.len();
    let stop_at_failure = |state: &mut [Expr<'b>], status: &Status<'b>| {
        if let (Control::While(..), Some(is_clear)) = (control, status.is_clear()) {
            state[0] = state[0].binary(Binary::And, is_clear.reshape(&[]));
        }
    };
    let mut start = start.to_vec();
    stop_at_failure(&mut start, status);
    if !control.has_effect() {
        return like(builder, (control, args), &start, sequences, |body, state, slices| {
            inline_lowered(builder, body, &[state, slices, shared].concat(), status)
        });
    }

    let dtypes = asserted_dtypes(control);
    let before = status.values(builder, &dtypes);
    let is_loop = !matches!(control, Control::Cond(_));
    if is_loop {
        start.extend(&before);
    }
    let mut results = like(builder, (control, args), &start, sequences, |body, state, slices| {
        status.resume(&dtypes, if is_loop { &state[carried..] } else { &before });
        let inputs = [&state[..carried], slices, shared].concat();
        let mut outputs = inline_lowered(builder, body, &inputs, status);
        stop_at_failure(&mut outputs, status);
        outputs.splice(carried..carried, status.values(builder, &dtypes));
        outputs
    });
    let after = Vec::from_iter(results.drain(carried..carried + before.len()));
    status.resume(&dtypes, &after);
    results
}

fn inline_lowered<'b>(
    builder: &'b Builder,
    body: &Graph,
    inputs: &[Expr<'b>],
    status: &mut Status<'b>,
) -> Vec<Expr<'b>> {
    inline_with(builder, body, inputs, |_, node, args| match &node.op {
        Op::Assert(message) => {
            status.add(message, args[0], args[1]);
            Some(vec![args[0]])
        }
        Op::Control(control) => Some(lower(builder, control, args, status)),
        _ => None,
    })
}

/// The dtypes of the values that the assertions within `control` show.
fn asserted_dtypes(control: &Control) -> Vec<DType> {
    let nodes = control.bodies().iter().flat_map(|body| body.nested_nodes());
    let assertions = nodes.filter(|node| matches!(node.op, Op::Assert(_)));
    assertions.map(|node| node.ty.dtype).collect::<IndexSet<_>>().into_iter().collect()
}
