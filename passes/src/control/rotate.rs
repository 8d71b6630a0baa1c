//! Loop rotation: moving a product from the end of one step to the start of the next. Bits do not
//! change.
//!
//! A recurrent layer's backward step ends with a product, and the next begins with elementwise work
//! on it. That work can be the product's epilogue only if both are in one step. So the loop carries
//! the product's operand in place of its result, which saves a dispatch in each step:
//!
//! ```text
//! state' = dot(f(state), w)    becomes    operand' = f(first step ? start : dot(operand, w))
//! ```

use super::hoist::{Level, inputs_outside, levels};
use super::{GROWTH, copy_with, like};
use crate::sweep::use_counts;
use gradloom_ir::{Builder, Compare, Control, Expr, Graph, Id, Numerics, Op, Scan, Span};

/// A loop with a smaller state runs on the host, where there is no dispatch to save.
const LEAST_BYTES: usize = 4096;
/// The bools in each row of the sequence that marks the first step. A GPU binds a row of so many
/// bytes where it lies, and would have to copy a shorter one.
const MARKS_IN_A_ROW: usize = 256;

pub(super) fn rotated<'b>(
    builder: &'b Builder,
    control: &Control,
    args: &[Expr<'b>],
    _: Numerics,
) -> Option<Vec<Expr<'b>>> {
    let Control::Scan(scan, body) = control else { return None };
    let (position, operand) = final_product(*scan, body).filter(|_| scan.length > 0)?;
    let [start, sequences, shared] = control.split(args);
    let product = |value: Expr<'b>| {
        let inputs = inputs_outside(builder, *scan, body, shared);
        let copies =
            copy_with(builder, body, &inputs, |id, _, _| (id == operand).then(|| vec![value]));
        copies[body.outputs[position].value.index()]
    };

    let rows = builder.iota(&[scan.length, MARKS_IN_A_ROW], 0);
    let first = scan.position(0);
    let sequences = [sequences, &[rows.compare(Compare::Eq, rows.like(first as f64))]].concat();
    let mut carried = start.to_vec();
    carried[position] = builder.fill(0.0, &body[operand].ty);
    let mut results =
        like(builder, (control, args), &carried, &sequences, |body, state, slices| {
            let (slices, marks) = slices.split_at(scan.scanned);
            let is_first = marks[0].slice(0, Span::new(0, 1)).reshape(&[]);
            let mut state = state.to_vec();
            let later = product(state[position]);
            state[position] =
                builder.within(later.node().context(), || is_first.select(start[position], later));
            let copies =
                copy_with(builder, body, &[&state, slices, shared].concat(), |_, _, _| None);
            let mut outputs =
                Vec::from_iter(body.outputs.iter().map(|output| copies[output.value.index()]));
            outputs[position] = copies[operand.index()];
            outputs
        });
    results[position] = product(results[position]);
    Some(results)
}

/// The position of a state that is a product with a shared value and that only elementwise ops
/// read, and the value behind the product's other operand.
fn final_product(scan: Scan, body: &Graph) -> Option<(usize, Id)> {
    let levels = levels(scan, body);
    let uses = use_counts(body);
    body.inputs().take(scan.carried).enumerate().find_map(|(position, (input, _, ty))| {
        let next = body.outputs[position].value;
        let (Op::Dot(_), &[lhs, rhs]) = (&body[next].op, &body[next].args[..]) else { return None };
        let varying = match [lhs, rhs].map(|operand| levels[operand.index()]) {
            [Level::State, Level::Shared] => lhs,
            [Level::Shared, Level::State] => rhs,
            _ => return None,
        };
        let operand = body.behind_views(varying);
        let mut readers = body.nodes.iter().filter(|node| node.args.contains(&input));
        let pays = uses[next.index()] == 1
            && readers.all(|reader| matches!(reader.op, Op::Map(_)))
            && matches!(body[operand].op, Op::Map(_) | Op::Concat(_))
            && ty.bytes() >= LEAST_BYTES
            && body[operand].ty.bytes() <= ty.bytes().saturating_mul(GROWTH);
        pays.then_some((position, operand))
    })
}
