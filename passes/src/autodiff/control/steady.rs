//! A scan whose state changes its form in the first steps.
//!
//! A transform tracks facts that are no part of a type: that a derivative is zero, or that a value
//! is the same for all examples. They spread through a loop's state step by step. To give each step
//! the facts that it has in the unrolled loop, steps are peeled off until the state's form repeats,
//! and the others become a scan. So no zero is ever multiplied by a slope, which may be infinite.

use crate::autodiff::cotangents::NO_TERM;
use crate::control::{Scope, Steps, looped, scan};
use gradloom_ir::{Body, Builder, Expr, Op, Span, Type};
use std::collections::{BTreeMap, BTreeSet};

/// Values that may be absent. The keys of those that are there are their *form*.
pub type Sparse<'b, K> = BTreeMap<K, Expr<'b>>;

/// What a transform has built for one step, within a scope.
pub struct Step<'b, S, R> {
    /// Each node that stands for a slice, with its whole sequence.
    pub slices: Vec<(Expr<'b>, Expr<'b>)>,
    pub next: Sparse<'b, S>,
    pub rows: Sparse<'b, R>,
    /// Absent parts of the state that would only be added to another term. [`NO_TERM`] can stand
    /// for them, which saves peeling the step.
    pub fillable: BTreeSet<S>,
}

/// The rows of one peeled step, or of a scan.
pub struct Stacks<'b, R> {
    pub span: Span,
    pub stacks: Sparse<'b, R>,
}

/// A step as a function of the state's parts, the slices and the shared values.
struct Closed<'b, S, R> {
    body: Body,
    sequences: Vec<Expr<'b>>,
    shared: Vec<Expr<'b>>,
    takes: Vec<S>,
    gives: BTreeMap<S, Type>,
    rows: Vec<R>,
    fillable: BTreeSet<S>,
}

/// Takes the steps that read `span` of their sequences. It gives their rows in the order taken.
///
/// A part of `state` that no step changes keeps its node.
pub fn take_steps<'b, S: Copy + Ord, R: Copy + Ord>(
    builder: &'b Builder,
    (mut span, is_reversed): (Span, bool),
    state: &mut Sparse<'b, S>,
    step: impl Fn(&Scope<'b>, &Sparse<'b, S>) -> Step<'b, S, R>,
) -> Vec<Stacks<'b, R>> {
    let mut peeled_rows = Vec::new();
    let mut repeated = None;
    let mut peeled: Vec<Closed<'b, S, R>> = Vec::new();
    while span.length > 0 {
        let Some(mut next) = Closed::new(builder, state, &step) else { break };
        if let Some(fillers) = next.fillers().filter(|_| span.length > 1) {
            state.extend(fillers.into_iter().map(|(key, ty)| (key, builder.fill(NO_TERM, &ty))));
            let Some(filled) = Closed::new(builder, state, &step) else { break };
            next = filled;
            peeled.clear();
        }
        // States that trade places make the form repeat only after several steps.
        let cycle = match peeled.iter().rposition(|earlier| earlier.takes == next.takes) {
            _ if next.gives.keys().eq(&next.takes) => std::slice::from_ref(&next),
            Some(first) => &peeled[first..],
            None => &[],
        };
        if span.length > cycle.len() && span.length.is_multiple_of(cycle.len()) {
            repeated = Some(repeat(builder, cycle, (span, is_reversed), state));
            break;
        }
        let row = if is_reversed { span.end() - 1 } else { span.start };
        let slices = Vec::from_iter(next.sequences.iter().map(|&x| row_of(x, row)));
        peeled_rows.push((row, next.apply(builder, state, &slices)));
        span = Span::new(span.start + usize::from(!is_reversed), span.length - 1);
        peeled.push(next);
    }
    // As when unrolled, no row is read before the last step. That orders a gradient's terms.
    let stacked = |(row, rows): (usize, Sparse<'b, R>)| Stacks {
        span: Span::new(row, 1),
        stacks: rows.into_iter().map(|(key, row)| (key, as_stack(row))).collect(),
    };
    peeled_rows.into_iter().map(stacked).chain(repeated).collect()
}

/// One scan over `span`, each of whose steps is a whole `cycle`.
fn repeat<'b, S: Copy + Ord, R: Copy + Ord>(
    builder: &'b Builder,
    cycle: &[Closed<'b, S, R>],
    (span, is_reversed): (Span, bool),
    state: &mut Sparse<'b, S>,
) -> Stacks<'b, R> {
    let period = cycle.len();
    let length = span.length / period;
    let offset = |phase: usize| if is_reversed { period - 1 - phase } else { phase };
    let mut sequences = Vec::new();
    for (phase, step) in cycle.iter().enumerate() {
        let own = Span { start: span.start + offset(phase), length, step: period };
        sequences.extend(step.sequences.iter().map(|x| x.slice(0, own)));
    }

    let start = Vec::from_iter(state.values().copied());
    let mut changes = Vec::new();
    let mut row_types = BTreeMap::new();
    let body = looped(builder, &start, &sequences, |old, mut slices| {
        let mut new = state.keys().copied().zip(old.iter().copied()).collect();
        let mut rows = vec![Sparse::new(); period];
        for (phase, step) in cycle.iter().enumerate() {
            let own = slices.split_off(..step.sequences.len()).expect("each has its slices");
            rows[offset(phase)] = step.apply(builder, &mut new, own);
        }
        changes.extend(new.values().zip(old).map(|(new, old)| new.id != old.id));
        row_types.extend(rows.iter().flatten().map(|(&key, row)| (key, row.ty())));
        let block = |(key, ty): (&R, &Type)| match &rows[..] {
            [only] => only[key],
            all => {
                let row =
                    |own: &Sparse<'b, R>| own.get(key).copied().unwrap_or(builder.fill(0.0, ty));
                builder.add(Op::Concat(0), &Vec::from_iter(all.iter().map(row).map(as_stack)))
            }
        };
        new.values().copied().chain(row_types.iter().map(block)).collect()
    });
    let steps = Steps { length, is_reversed, is_checkpointed: false };
    let mut last = scan(steps, &start, &sequences, body);
    let stacks = row_types.into_iter().zip(last.split_off(start.len()));
    for ((part, last), changes) in state.values_mut().zip(last).zip(changes) {
        if changes {
            *part = last;
        }
    }
    let flat =
        |((key, ty), x): ((R, Type), Expr<'b>)| (key, x.reshape(&ty.stacked(span.length).shape));
    Stacks { span, stacks: stacks.map(flat).collect() }
}

impl<'b, S: Copy + Ord, R: Copy + Ord> Closed<'b, S, R> {
    /// The step for a state of this form, unless there has been a mistake.
    fn new(
        builder: &'b Builder,
        state: &Sparse<'b, S>,
        step: &impl Fn(&Scope<'b>, &Sparse<'b, S>) -> Step<'b, S, R>,
    ) -> Option<Self> {
        let scope = Scope::open(builder);
        let takes = Vec::from_iter(state.keys().copied());
        let parts = scope.like(&Vec::from_iter(state.values().copied()));
        let Step { slices, next, rows, fillable } =
            step(&scope, &takes.iter().copied().zip(parts.iter().copied()).collect());
        let (slices, sequences): (Vec<_>, Vec<_>) = slices.into_iter().unzip();
        let gives = next.iter().map(|(&key, part)| (key, part.ty())).collect();
        let outputs = Vec::from_iter(next.values().chain(rows.values()).copied());
        let recorded = scope.close(&[parts, slices].concat(), &outputs);
        let closed = builder.check_size().and_then(|()| recorded.into_function());
        let (body, shared) = closed.map_err(|cause| builder.fail(cause)).ok()?;
        let rows = rows.into_keys().collect();
        let closed = Closed { body, sequences, shared, takes, gives, rows, fillable };
        builder.error().is_none().then_some(closed)
    }

    /// The parts that the state gains, if to fill them in now would make its form steady.
    fn fillers(&self) -> Option<BTreeMap<S, Type>> {
        let mut gained = self.gives.clone();
        let loses_none = self.takes.iter().all(|key| gained.remove(key).is_some());
        let can_fill = gained.keys().all(|key| self.fillable.contains(key));
        (loses_none && can_fill && !gained.is_empty()).then_some(gained)
    }

    /// Takes the step, and gives its rows.
    fn apply(
        &self,
        builder: &'b Builder,
        state: &mut Sparse<'b, S>,
        slices: &[Expr<'b>],
    ) -> Sparse<'b, R> {
        let inputs = Vec::from_iter(state.values().chain(slices).chain(&self.shared).copied());
        let mut outputs = builder.inline(&self.body, &inputs).into_iter();
        *state = self.gives.keys().copied().zip(&mut outputs).collect();
        self.rows.iter().copied().zip(outputs).collect()
    }
}

/// All steps' rows under `key` as one stack, with zeros for those that lack one, unless all do.
pub fn joined<'b, R: Ord>(taken: &[Stacks<'b, R>], key: R) -> Option<Expr<'b>> {
    let any = taken.iter().find_map(|steps| steps.stacks.get(&key))?;
    let part = |Stacks { span, stacks }: &Stacks<'b, R>| {
        let zeros = || any.builder.fill(0.0, &any.ty().with_length(0, span.length));
        stacks.get(&key).copied().unwrap_or_else(zeros)
    };
    let mut in_order = Vec::from_iter(taken);
    in_order.sort_by_key(|steps| steps.span.start);
    Some(match &Vec::from_iter(in_order.into_iter().map(part))[..] {
        &[only] => only,
        parts => any.builder.add(Op::Concat(0), parts),
    })
}

pub fn row_of(stack: Expr<'_>, row: usize) -> Expr<'_> {
    stack.slice(0, Span::new(row, 1)).reshape(&stack.ty().row().shape)
}

fn as_stack(row: Expr<'_>) -> Expr<'_> {
    row.reshape(&row.ty().stacked(1).shape)
}
