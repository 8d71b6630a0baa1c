//! The transpose of a scan: one that runs the other way, with the bits of the unrolled steps.
//!
//! Those bits depend on the order in which each value's terms add up (`cotangents.rs`). So what the
//! backward steps carry is not a cotangent for each state, but its terms so far: the running sum,
//! and any stretches that still wait. An operand's running sum passes through all steps too.
//! `lineage.rs` says which values share one sum, and `steady.rs` peels the steps that differ.

use super::lineage::{Arrival, Home, Lineage};
use super::reverse_step::{Part, Row, Transpose, gathered};
use super::steady::{Sparse, Stacks, row_of, take_steps};
use crate::autodiff::cotangents::{Cotangent, NO_TERM, Place, Waiting, plus_each_step};
use crate::autodiff::sweep::Operands;
use crate::control::{Steps, marked};
use gradloom_ir::{Body, Edge, Expr, Id, Op, Scalar, Scan, Span};
use std::collections::{BTreeMap, BTreeSet};

/// Adds to the cotangents of the operands of the scan `y`. `moves` marks the results that have a
/// derivative.
pub(super) fn cotangents<'b>(
    y: Expr<'b>,
    (scan, body): (Scan, &Body),
    moves: &[bool],
    mut given: Vec<Cotangent<'b>>,
    operands: &mut Operands<'_, 'b>,
) {
    let ids = operands.ids.clone();
    let lineage = &Lineage::new(scan, body, &ids, moves);
    // Unrolled steps are stacked in order, so the last stack's terms arrive first.
    let stacks = given.split_off(scan.carried).into_iter().zip(&body.outputs[scan.carried..]).rev();
    let (rows, of_stacks): (Vec<Id>, Vec<Expr<'b>>) =
        stacks.filter_map(|(terms, row)| Some((row.value, terms.total()?))).unzip();
    let arrivals = Vec::from_iter(rows.iter().map(|&row| lineage.arrival(row, &rows)));
    let mut homes = lineage.homes(&entangled_starts(lineage, &rows, &arrivals, operands));
    homes.truncate(scan.length + 1);
    let homes_in = |step: usize| &homes[step.min(homes.len() - 1)];

    let wanted = BTreeSet::from_iter(marked(&ids, &operands.wanted));
    let mut of_last = vec![Cotangent::default(); scan.carried];
    for (&home, terms) in homes_in(scan.length).iter().zip(given) {
        match home {
            Home::State(at) => of_last[at].append(terms),
            Home::Operand(id) if wanted.contains(&id) => operands.cotangent(id).append(terms),
            Home::Operand(_) => {}
        }
    }
    let (mut row_terms, mut undelayed) = (Vec::new(), Vec::new());
    for ((&row, &stack), arrival) in rows.iter().zip(&of_stacks).zip(&arrivals) {
        for (span, homes) in alike_steps(scan, &homes) {
            if let Some(id) = lineage.operand(row, homes).filter(|id| wanted.contains(id)) {
                add_rows(operands.cotangent(id), stack.slice(0, span));
            }
        }
        let Arrival::Later(states) = arrival else {
            row_terms.push((row, stack));
            undelayed.push(row);
            continue;
        };
        // The last steps' rows are in the last state.
        for (step, &state) in (0..scan.length).rev().zip(states) {
            if let Home::State(at) = homes_in(scan.length)[state] {
                of_last[at].add(row_of(stack, scan.position(step)));
            }
        }
        let node = lineage.inputs[states[states.len() - 1]];
        row_terms.extend(delayed(scan, stack, states.len()).map(|sequence| (node, sequence)));
    }

    let shared = &ids[scan.carried + scan.scanned..];
    let is_only_sliced = |id: &Id| scan.length > 1 && operands.is_only_sliced(*id);
    let transpose = Transpose {
        y,
        lineage,
        is_active: [&moves[..scan.carried], &operands.wanted[scan.carried..]].concat(),
        row_terms,
        is_complete: (0..scan.carried).map(|at| lineage.is_complete(at, &undelayed)).collect(),
        only_sliced: shared.iter().copied().filter(is_only_sliced).collect(),
    };
    let is_home = |id: &Id| shared.contains(id) || homes[0].contains(&Home::Operand(*id));
    let summed = Vec::from_iter(wanted.into_iter().filter(is_home));
    transpose.run(&homes, of_last, &summed, operands);
}

/// Whether each start would get its terms in another order, if it got those of the steps as one sum.
fn entangled_starts(
    lineage: &Lineage<'_>,
    rows: &[Id],
    arrivals: &[Arrival],
    operands: &mut Operands<'_, '_>,
) -> Vec<bool> {
    let is_delayed = arrivals.iter().any(|arrival| matches!(arrival, Arrival::Later(_)));
    let has_slices = lineage.body.nested_nodes().iter().any(|node| matches!(node.op, Op::Slice(_)));
    let is_entangled = |state: usize| {
        let start = lineage.operands[state];
        if !operands.wanted[state] {
            return false;
        }
        let meets_other_terms = !operands.cotangent(start).is_empty()
            || (has_slices && operands.has_earlier_reader(start));
        is_delayed
            || lineage.is_invariant(state)
            || lineage.operands.iter().filter(|&&other| other == start).count() > 1
            || (meets_other_terms && lineage.has_several_terms(state, rows))
    };
    (0..lineage.scan.carried).map(is_entangled).collect()
}

/// The rows of the steps that have the same homes, with those. The last steps come first.
fn alike_steps(scan: Scan, homes: &[Vec<Home>]) -> impl Iterator<Item = (Span, &[Home])> {
    homes.iter().enumerate().rev().map(move |(first, own)| {
        let end = if first + 1 == homes.len() { scan.length } else { first + 1 };
        let start = if scan.is_reversed { scan.length - end } else { first };
        (Span::new(start, end - first), &own[..])
    })
}

/// Adds each row of `stack` as a term, from the last to the first.
fn add_rows<'b>(terms: &mut Cotangent<'b>, stack: Expr<'b>) {
    match stack.shape()[0] {
        0 => {}
        1 => terms.add(row_of(stack, 0)),
        length => {
            let steps = Steps { length, is_reversed: true, is_checkpointed: false };
            terms.sum = Some(plus_each_step(terms.sum, steps, &[stack], |_, row| row));
        }
    }
}

impl<'b> Transpose<'_, 'b> {
    /// Takes all steps, from the terms of the last state. The running sums of the `summed` operands
    /// pass through them.
    fn run(
        &self,
        homes: &[Vec<Home>],
        of_last: Vec<Cotangent<'b>>,
        summed: &[Id],
        operands: &mut Operands<'_, 'b>,
    ) {
        let (builder, scan) = (self.y.builder, self.lineage.scan);
        let mut state = Sparse::new();
        of_last
            .into_iter()
            .enumerate()
            .for_each(|(at, terms)| self.put_state(&mut state, at, terms));
        for &id in summed {
            let terms = operands.cotangent(id);
            let sum =
                if self.only_sliced.contains(&id) { terms.total_in_order() } else { terms.sum };
            let sum = sum.unwrap_or_else(|| builder.expr(id).like(NO_TERM));
            state.insert(Part::Sum(Home::Operand(id)), sum);
        }
        let before = state.clone();

        let mut taken = Vec::new();
        for (span, homes) in alike_steps(scan, homes) {
            let step = |scope: &_, state: &_| self.step(scope, state, homes);
            taken.extend(take_steps(builder, (span, !scan.is_reversed), &mut state, step));
        }
        if builder.error().is_some() {
            return;
        }

        for &id in summed {
            let key = Part::Sum(Home::Operand(id));
            if state[&key].id != before[&key].id {
                let terms = operands.cotangent(id);
                terms.sum = Some(state[&key]);
                if self.only_sliced.contains(&id) {
                    terms.waiting.clear();
                }
            }
        }
        taken.into_iter().for_each(|steps| self.add_stacks(steps, operands));
        for (home, terms) in gathered(&state) {
            if let Home::State(at) = home
                && operands.wanted[at]
            {
                operands.cotangent(self.lineage.operands[at]).append(terms);
            }
        }
    }

    /// Gives the operands the stretches that some steps have stacked.
    fn add_stacks(
        &self,
        Stacks { span, stacks }: Stacks<'b, Row>,
        operands: &mut Operands<'_, 'b>,
    ) {
        let scan = self.lineage.scan;
        let mut of_each_step: BTreeMap<Id, Vec<(Place, Expr<'b>)>> = BTreeMap::new();
        let mut of_sequences = Vec::new();
        for (row, stack) in stacks {
            match row {
                Row::Slice(position) => of_sequences.push((self.lineage.operands[position], stack)),
                Row::Stretch { operand, place, .. } if span.length == 1 => {
                    operands.cotangent(operand).add_stretch(place, row_of(stack, 0));
                }
                Row::Stretch { operand, place, .. } => {
                    of_each_step.entry(operand).or_default().push((place, stack));
                }
            }
        }
        let is_reversed = !scan.is_reversed;
        let steps = Steps { length: span.length, is_reversed, is_checkpointed: false };
        for (operand, stacks) in of_each_step {
            operands.cotangent(operand).waiting.push(Waiting::EachStep(steps, stacks));
        }
        let after = scan.length - span.end();
        let place = Place { axis: 0, before: span.start, after, is_several: span.length > 1 };
        for (sequence, stack) in of_sequences.into_iter().rev() {
            match scan.length {
                1 => operands.cotangent(sequence).add(stack),
                _ => operands.cotangent(sequence).add_stretch(place, stack),
            }
        }
    }
}

/// A sequence that gives each step the row of `stack` from `delay` steps before, if any has one.
fn delayed(scan: Scan, stack: Expr<'_>, delay: usize) -> Option<Expr<'_>> {
    let length = scan.length.checked_sub(delay).filter(|&length| length > 0)?;
    let (before, after) = if scan.is_reversed { (0, delay) } else { (delay, 0) };
    let edge = Edge { before, after, between: 0 };
    Some(stack.slice(0, Span::new(after, length)).pad(
        0,
        edge,
        Scalar::float(stack.dtype(), NO_TERM),
    ))
}
