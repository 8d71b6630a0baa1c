//! Loops and branches, as `stablehlo.while` and `stablehlo.if`. A region reads shared operands from
//! around it.

use super::function::{Function, Value};
use super::print;
use super::syntax::list;
use gradloom_ir::{Control, DType, Error, Graph, Scalar, Scan, Type};

/// The results of `control`, which has at least one.
pub fn lower<'f>(
    function: &'f Function,
    control: &Control,
    args: &[Value<'f>],
) -> Result<Vec<Value<'f>>, Error> {
    match control {
        Control::Scan(scan, body) => scanned(function, control, (*scan, body), args),
        Control::While(None, body) => {
            let [start, _, shared] = control.split(args);
            repeat(
                function,
                start,
                |state| state[0],
                |state| call(function, body, &[state, shared].concat()),
            )
        }
        Control::While(Some(_), _) => {
            Err(Error::new("a while loop's bound has no form in StableHLO"))
        }
        Control::Cond([if_true, if_false]) => {
            let if_true = function.block(&[], |_| call(function, if_true, args))?;
            let if_false = function.block(&[], |_| call(function, if_false, args))?;
            let text = format!("\"stablehlo.if\"({}) ({if_true}, {if_false})", args[0]);
            Ok(function.variadic_op(&text, &args[..1], &control.results()))
        }
    }
}

/// A while loop that carries the number of steps so far, the state, and the stacks.
fn scanned<'f>(
    function: &'f Function,
    control: &Control,
    (scan, body): (Scan, &Graph),
    args: &[Value<'f>],
) -> Result<Vec<Value<'f>>, Error> {
    let [start, sequences, shared] = control.split(args);
    let stacks =
        Vec::from_iter(control.results()[scan.carried..].iter().map(|ty| function.zeros(ty)));
    // A slice of an empty sequence would be invalid, even in a body that never runs.
    if scan.length == 0 {
        return Ok([start, &stacks].concat());
    }
    let number = |value: usize| function.fill(Scalar::integer(DType::I32, value as i64), &[]);
    let goes_on = |carried: &[Value<'f>]| carried[0].compare("LT", number(scan.length));
    let step = |carried: &[Value<'f>]| {
        let taken = carried[0];
        let (state, stacks) = carried[1..].split_at(scan.carried);
        let position = match scan.is_reversed {
            true => number(scan.length - 1).apply("subtract", &[taken]),
            false => taken,
        };
        let slices = Vec::from_iter(sequences.iter().map(|&sequence| slice(sequence, position)));
        let mut next = call(function, body, &[state, &slices, shared].concat())?;
        for (row, &stack) in next[scan.carried..].iter_mut().zip(stacks) {
            *row = with_row(stack, position, *row);
        }
        next.insert(0, taken + number(1));
        Ok(next)
    };
    Ok(repeat(function, &[&[number(0)], start, &stacks].concat(), goes_on, step)?.split_off(1))
}

fn repeat<'f>(
    function: &'f Function,
    start: &[Value<'f>],
    goes_on: impl FnOnce(&[Value<'f>]) -> Value<'f>,
    step: impl FnOnce(&[Value<'f>]) -> Result<Vec<Value<'f>>, Error>,
) -> Result<Vec<Value<'f>>, Error> {
    let types = Vec::from_iter(start.iter().map(|value| value.ty()));
    let condition = function.block::<Error>(&types, |state| Ok(vec![goes_on(state)]))?;
    let body = function.block(&types, step)?;
    let text = format!("\"stablehlo.while\"({}) ({condition}, {body})", list(start));
    Ok(function.variadic_op(&text, start, &types))
}

fn call<'f>(
    function: &'f Function,
    body: &Graph,
    inputs: &[Value<'f>],
) -> Result<Vec<Value<'f>>, Error> {
    let body = body.decomposed(super::has_op)?;
    let mut values = vec![None; body.nodes.len()];
    for ((id, ..), &input) in body.inputs().zip(inputs) {
        values[id.index()] = Some(input);
    }
    print(function, &body, values)
}

/// Where the row at `position` starts along each axis of `stack`.
fn corner<'f>(stack: Value<'f>, position: Value<'f>) -> Vec<Value<'f>> {
    let mut corner = vec![position.like(0); stack.ty().rank()];
    corner[0] = position;
    corner
}

fn slice<'f>(sequence: Value<'f>, position: Value<'f>) -> Value<'f> {
    let function = sequence.function;
    let row = sequence.ty().row();
    if row.elements() == 0 {
        return function.zeros(&row);
    }
    let ty: Type = row.stacked(1);
    let operands = [vec![sequence], corner(sequence, position)].concat();
    let text =
        format!("stablehlo.dynamic_slice {}, sizes = [{}]", list(&operands), list(&ty.shape));
    function.typed_op(&text, &operands, [ty])[0].reshape(&row.shape)
}

fn with_row<'f>(stack: Value<'f>, position: Value<'f>, row: Value<'f>) -> Value<'f> {
    if row.ty().elements() == 0 {
        return stack;
    }
    let row = row.reshape(&row.ty().stacked(1).shape);
    let operands = [vec![stack, row], corner(stack, position)].concat();
    let text = format!("stablehlo.dynamic_update_slice {}", list(&operands));
    stack.function.typed_op(&text, &operands, [stack.ty()])[0]
}
