//! Loops and branches, one step at a time.

use super::run;
use crate::{Array, Body, Control, Error, Scan};

/// The results of `control`, given valid operands.
pub(super) fn results(control: &Control, operands: &[Array]) -> Result<Vec<Array>, Error> {
    let holds = |condition: &Array| condition.get(0).to_i64() != 0;
    match control {
        Control::Scan(scan, body) => scanned(control, *scan, body, operands),
        Control::While(bound, body) => {
            let [start, _, shared] = control.split(operands);
            let mut state = start.to_vec();
            let mut steps = 0;
            while holds(&state[0]) && bound.is_none_or(|bound| steps < bound) {
                state = run(body, &[&state, shared].concat())?;
                steps += 1;
            }
            Ok(state)
        }
        Control::Cond([if_true, if_false]) => {
            run(if holds(&operands[0]) { if_true } else { if_false }, operands)
        }
    }
}

fn scanned(
    control: &Control,
    scan: Scan,
    body: &Body,
    operands: &[Array],
) -> Result<Vec<Array>, Error> {
    let [start, sequences, shared] = control.split(operands);
    let mut stacks = Vec::new();
    for ty in control.results().split_off(scan.carried) {
        let refusal = Error::new(format!("the host cannot allocate a loop's result of {ty}"));
        stacks.push(Array::try_zeros(ty).ok_or(refusal)?);
    }
    let mut state = start.to_vec();
    for step in 0..scan.length {
        let position = scan.position(step);
        let slices = Vec::from_iter(sequences.iter().map(|sequence| slice(sequence, position)));
        state = run(body, &[&state, &slices, shared].concat())?;
        for (stack, row) in stacks.iter_mut().zip(state.split_off(scan.carried)) {
            let row = row.view::<u8>();
            let bytes = stack.bytes_mut().expect("nothing else has the stack yet");
            bytes[position * row.len()..][..row.len()].copy_from_slice(row);
        }
    }
    state.extend(stacks);
    Ok(state)
}

fn slice(sequence: &Array, position: usize) -> Array {
    Array::build(sequence.ty().row(), |row: &mut [u8]| {
        row.copy_from_slice(&sequence.view()[position * row.len()..][..row.len()])
    })
}
