//! One step of a scan's transpose.

use super::lineage::{Home, Lineage};
use super::residuals;
use super::steady::{Sparse, Step};
use crate::autodiff::cotangents::{Cotangent, Place};
use crate::autodiff::reverse::REVERSE;
use crate::autodiff::sweep::Sweep;
use crate::autodiff::{alias, placeholder};
use crate::control::{Scope, copy_with, marked};
use gradloom_ir::{Expr, Id, Op};
use std::collections::{BTreeMap, BTreeSet};

/// A part of the backward scan's state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Sum(Home),
    Stretch { state: usize, turn: usize, place: Place },
}

/// A row of the backward scan.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Row {
    /// The cotangent of a slice, by its sequence's position among the operands.
    Slice(usize),
    /// A stretch that must wait for the terms of an operand's earlier readers.
    Stretch { operand: Id, turn: usize, place: Place },
}

/// What all backward steps have in common.
pub(super) struct Transpose<'a, 'b> {
    /// The forward scan.
    pub y: Expr<'b>,
    pub lineage: &'a Lineage<'a>,
    /// Whether each input of the body has a derivative.
    pub is_active: Vec<bool>,
    /// Nodes of the body, each with a sequence of terms from the stacks, in their order of arrival.
    pub row_terms: Vec<(Id, Expr<'b>)>,
    /// For each state, whether a step ends with all its terms.
    pub is_complete: Vec<bool>,
    /// The operands that get nothing but stretches from here on, which so need not wait.
    pub only_sliced: BTreeSet<Id>,
}

/// A forward step, built again with one node for each home.
struct Forward<'b> {
    values: BTreeMap<Home, Expr<'b>>,
    slices: Vec<Expr<'b>>,
    /// Of each node of the body.
    copies: Vec<Expr<'b>>,
}

impl<'b> Transpose<'_, 'b> {
    /// The backward step from `state`, where the forward step's state has these `homes`.
    pub fn step(
        &self,
        scope: &Scope<'b>,
        state: &Sparse<'b, Part>,
        homes: &[Home],
    ) -> Step<'b, Part, Row> {
        let Lineage { scan, body, .. } = *self.lineage;
        let sequences = scan.carried..scan.carried + scan.scanned;
        let Forward { values: mut open, slices, copies } = self.forward(scope, homes);
        let next_value = |at: usize| copies[body.outputs[at].value.index()];
        let mut carried = gathered(state);
        open.retain(|home, _| match *home {
            Home::State(at) => self.is_active[at],
            operand => carried.contains_key(&operand),
        });

        // The terms that arrive before the step's own.
        let mut seeds = Vec::new();
        for (home, &value) in open.iter().filter(|(home, _)| matches!(home, Home::Operand(_))) {
            seeds.extend(carried.remove(home).map(|terms| (value, terms)));
        }
        for at in 0..scan.carried {
            seeds.extend(carried.remove(&Home::State(at)).map(|terms| (next_value(at), terms)));
        }
        let mut sliced = Vec::new();
        for &(node, sequence) in &self.row_terms {
            // An operand has got its terms from the stacks before any step.
            if self.lineage.operand(node, homes).is_none() {
                let term = scope.slices(&[sequence])[0];
                seeds.push((copies[node.index()], Cotangent::of(Some(term))));
                sliced.push((term, sequence));
            }
        }

        let open_values = Vec::from_iter(open.values().copied());
        let sources =
            [&open_values[..], &marked(&slices, &self.is_active[sequences.clone()])].concat();
        let results = Vec::from_iter(seeds.iter().map(|(result, _)| *result));
        let mut sweep = Sweep::new(self.y.builder, REVERSE, &sources, &results);
        seeds.into_iter().for_each(|(result, terms)| sweep.seed(result, terms));
        let totals = sweep.run(&open_values);

        let untouched =
            carried.iter().filter_map(|(&home, terms)| Some((Part::Sum(home), terms.sum?)));
        let mut next = Sparse::from_iter(untouched);
        let mut rows = Sparse::new();
        let mut open_sums = BTreeSet::new();
        for (&home, &value) in &open {
            let terms = sweep.take(value);
            open_sums.extend(terms.sum.map(|_| value.id));
            match home {
                Home::State(at) => self.put_state(&mut next, at, terms),
                Home::Operand(id) => self.put_operand(&mut next, &mut rows, id, terms),
            }
        }
        for (position, slice) in sequences.clone().zip(&slices) {
            rows.extend(totals.get(&slice.id).map(|&total| (Row::Slice(position), total)));
        }
        let has_sum = |&at: &usize| {
            let id = next_value(at).id;
            open_sums.contains(&id) || Cotangent::of(totals.get(&id).copied()).sum.is_some()
        };
        let fillable =
            (0..scan.carried).filter(has_sum).map(|at| Part::Sum(Home::State(at))).collect();

        let outputs = Vec::from_iter(next.values().chain(rows.values()).copied());
        sliced.extend(slices.into_iter().zip(self.y.args()[sequences].to_vec()));
        sliced.extend(self.residuals(scope, homes, &copies, &outputs));
        Step { slices: sliced, next, rows, fillable }
    }

    fn forward(&self, scope: &Scope<'b>, homes: &[Home]) -> Forward<'b> {
        let Lineage { scan, body, operands, .. } = *self.lineage;
        let (builder, args) = (self.y.builder, self.y.args());
        let by_id = BTreeMap::from_iter(operands.iter().zip(&args));
        let mut values = BTreeMap::new();
        let mut value = |home: Home| {
            *values.entry(home).or_insert_with(|| match home {
                Home::State(at) => placeholder(builder, args[at].ty()),
                Home::Operand(id) => alias(*by_id[&id]),
            })
        };
        let first_shared = scan.carried + scan.scanned;
        let slices = scope.slices(&args[scan.carried..first_shared]);
        let mut inputs = Vec::from_iter(homes.iter().copied().map(&mut value));
        inputs.extend(&slices);
        inputs.extend(operands[first_shared..].iter().map(|&id| value(Home::Operand(id))));
        let copies = copy_with(builder, body, &inputs, |_, node, args| match &node.op {
            Op::Assert(_) => Some(vec![args[0]]),
            Op::Control(inner) => Some(builder.control(inner.without_assertions(), args)),
            _ => None,
        });
        Forward { values, slices, copies }
    }

    /// Those `copies` of the forward step that `outputs` are to read from stacks, each with that.
    fn residuals(
        &self,
        scope: &Scope<'b>,
        homes: &[Home],
        copies: &[Expr<'b>],
        outputs: &[Expr<'b>],
    ) -> Vec<(Expr<'b>, Expr<'b>)> {
        let Lineage { scan, body, ref inputs, .. } = *self.lineage;
        let states = (0..scan.carried).filter(|&at| homes[at] == Home::State(at));
        let mut kept = Vec::from_iter(states.map(|at| inputs[at]));
        kept.extend(residuals::worth_keeping(scan, body));
        let copies_of = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| copies[id.index()]));
        let read = scope.needed(&copies_of(&kept), outputs);
        kept.retain(|id| read.contains(&copies[id.index()].id));
        copies_of(&kept).into_iter().zip(residuals::stacks(self.y, &kept)).collect()
    }

    /// Makes the terms of the state at a position parts of the backward state.
    pub fn put_state(&self, parts: &mut Sparse<'b, Part>, state: usize, mut terms: Cotangent<'b>) {
        if self.is_complete[state] || terms.stretches().is_none() {
            terms = Cotangent::of(terms.total());
        }
        parts.extend(terms.sum.map(|sum| (Part::Sum(Home::State(state)), sum)));
        for (turn, stretch) in terms.stretches().into_iter().flatten().enumerate() {
            parts.insert(Part::Stretch { state, turn, place: stretch.place }, stretch.content);
        }
    }

    /// Makes an operand's running sum a part of the backward state, and its stretches rows.
    fn put_operand(
        &self,
        parts: &mut Sparse<'b, Part>,
        rows: &mut Sparse<'b, Row>,
        operand: Id,
        terms: Cotangent<'b>,
    ) {
        // Those of an inner loop do not wait any longer, as they would take a stack of stacks.
        let waiting = terms.stretches().filter(|_| !self.only_sliced.contains(&operand));
        let sum = if waiting.is_some() { terms.sum } else { terms.total_in_order() };
        parts.extend(sum.map(|sum| (Part::Sum(Home::Operand(operand)), sum)));
        for (turn, stretch) in waiting.into_iter().flatten().enumerate() {
            rows.insert(Row::Stretch { operand, turn, place: stretch.place }, stretch.content);
        }
    }
}

/// The terms that are in the backward state.
pub(super) fn gathered<'b>(parts: &Sparse<'b, Part>) -> BTreeMap<Home, Cotangent<'b>> {
    let mut all: BTreeMap<Home, Cotangent<'b>> = BTreeMap::new();
    for (&part, &value) in parts {
        match part {
            Part::Sum(home) => all.entry(home).or_default().sum = Some(value),
            Part::Stretch { state, place, .. } => {
                all.entry(Home::State(state)).or_default().add_stretch(place, value);
            }
        }
    }
    all
}
