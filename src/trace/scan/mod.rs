//! `scan`: a closure that is called for each step, and a loop if the steps turn out alike.
//!
//! The closure may change from step to step, so only its nodes can show whether it does. Each step
//! is traced and compared with those before (`template.rs`). The last steps that are alike become
//! the loop that `for_loop` builds, which has their bits, and any before them stay unrolled.

mod rolled;
mod template;

pub(super) use rolled::Scans;

use super::control::same_types;
use super::derivatives::exprs;
use super::training::Draws;
use super::vmap::common_length;
use super::{Group, Tracer, Value};
use gradloom_ir::{Expr, Id, Op};
use gradloom_passes::control::{SHORTEST_LOOP, Steps};
use template::{Step, Template};

/// A scan that is being traced.
struct OpenScan<'t> {
    t: &'t Tracer,
    sequences: Vec<Value<'t>>,
    length: usize,
    /// The steps so far.
    count: usize,
    state: Vec<Value<'t>>,
    /// Those of each step, but for any that have been dropped.
    steps: Vec<Results<'t>>,
    /// The latest steps that are alike.
    run: Option<Run<'t>>,
}

/// The trace as it was when a step began.
struct Before<'t> {
    /// That of its slices.
    first_node: Id,
    /// The first node of its closure.
    start: Id,
    slices: Vec<Value<'t>>,
    draws: Draws,
    /// The same as a value.
    keys: Value<'t>,
    revised: Vec<Id>,
    ports: usize,
}

/// What a step gives besides its state.
struct Results<'t> {
    rows: Vec<Value<'t>>,
    watches: Vec<Expr<'t>>,
}

/// Steps in a row that are alike.
struct Run<'t> {
    template: Template,
    traits: Traits,
    /// The number of the first, and its first node.
    first: usize,
    start: Id,
    /// What the first starts from: the state, and then the buffers that it revises.
    state: Vec<Value<'t>>,
    draws: Draws,
}

/// What steps must agree in besides their nodes.
#[derive(PartialEq)]
struct Traits {
    /// The buffers that each revises, such as batch norm's statistics, by position.
    buffers: Vec<usize>,
    keys: u32,
    watches: Vec<Op>,
    /// The trace's leaves and ports after each.
    leaves_and_ports: (usize, usize),
}

impl Tracer {
    /// Carries a state along the first axis of `sequences`, and gives the last state and each
    /// step's results, stacked.
    ///
    /// `step(state, slices)` gives the next state and its results, or `()` for none. It is called
    /// for each step, so it may change between them. Many steps that are alike become one loop, the
    /// same as [`for_loop`](Tracer::for_loop) makes by one call.
    #[track_caller]
    pub fn scan<'t, S: Group<'t>, G: Group<'t>, R: Group<'t>>(
        &'t self,
        start: S,
        sequences: G,
        mut step: impl FnMut(S::Values, G::Values) -> (S::Values, R),
    ) -> (S::Values, R::Values) {
        let (state, given) = (self.members(&start), self.members(&sequences));
        let length = self.attempt("scan", &given, || common_length(&given)).unwrap_or(0);
        let mut scan = OpenScan {
            t: self,
            sequences: given.clone(),
            length,
            count: 0,
            state,
            steps: Vec::new(),
            run: None,
        };
        self.training.enter_body();
        let mut form = None;
        // An empty sequence takes one step on zeros, for the types of the results.
        while form.is_none() || (scan.count < length && !self.has_failed()) {
            scan.take_step(|state, slices| {
                let (next, results) = step(
                    self.shaped_like(&start, Some(state)),
                    self.shaped_like(&sequences, slices),
                );
                [self.members(&next), self.members(form.insert(results))]
            });
        }
        let (last, stacks) = self.attempt("scan", &given, || scan.finish()).unzip();
        self.leave_body();
        let form = form.expect("a step has been taken");
        (self.shaped_like(&start, last), self.shaped_like(&form, stacks))
    }
}

impl<'t> OpenScan<'t> {
    /// Traces `step`, which gets the state and the slices, and gives the next state and the rows.
    #[track_caller]
    fn take_step(
        &mut self,
        step: impl FnOnce(Vec<Value<'t>>, Option<Vec<Value<'t>>>) -> [Vec<Value<'t>>; 2],
    ) {
        let t = self.t;
        let first_node = t.builder.next_id();
        let slice = |x: &Value<'t>| match self.length {
            0 => x.pad(0, 0, 1, 0).at(0, 0),
            _ => x.at(0, self.count as isize),
        };
        let slices =
            t.attempt("scan", &[], || Ok(Vec::from_iter(self.sequences.iter().map(slice))));
        let before = Before {
            first_node,
            draws: t.training.draws.get(),
            keys: t.keys_drawn(),
            revised: t.training.revised(),
            ports: t.leaves_and_ports().1,
            slices: slices.clone().unwrap_or_default(),
            start: t.builder.next_id(),
        };
        let ([next, rows], keys) =
            t.counting_keys(before.keys, || step(self.state.clone(), slices));
        self.count += 1;

        t.attempt("scan", &[], || {
            t.check_state(&self.state, &next, &rows)?;
            require!(
                self.steps.first().is_none_or(|first| same_types(&first.rows, &rows)),
                "the results change type between steps"
            );
            t.training.skip_keys(keys.into())?;
            let effects = t.builder.effects_from(before.start).into_iter();
            let (watches, assertions): (Vec<_>, Vec<_>) =
                effects.partition(|effect| matches!(effect.op(), Op::Watch(_)));
            let results = Results { rows, watches };
            if self.length == 0 {
                assertions.iter().for_each(|assertion| t.builder.cancel_effect(assertion.id));
                for position in 0..t.training.revised().len() {
                    t.training.set_revised(position, before.buffer(t, position).expr().id);
                }
                self.steps.push(results);
                return Ok(());
            }

            self.extend_run(&before, &next, &results, keys)?;
            if self.run_length() > SHORTEST_LOOP {
                t.builder.allow_dead_nodes();
                // The steps can never be unrolled now. Each further one starts where this one did.
                if t.builder.is_full() {
                    t.scans.cut(&t.builder, first_node);
                    for (position, &latest) in before.revised.iter().enumerate() {
                        t.training.set_revised(position, latest);
                    }
                    return Ok(());
                }
            }
            self.state = next;
            self.steps.push(results);
            Ok(())
        });
    }

    /// Adds the step that has just ended to the run, or else begins a new one with it.
    fn extend_run(
        &mut self,
        before: &Before<'t>,
        next: &[Value<'t>],
        results: &Results<'t>,
        keys: u32,
    ) -> Result<(), String> {
        let t = self.t;
        let revised = t.training.revised();
        let is_revised = |&at: &usize| before.revised.get(at) != Some(&revised[at]);
        let buffers = Vec::from_iter((0..revised.len()).filter(is_revised));
        let old = |&at: &usize| before.buffer(t, at);
        let state = [self.state.clone(), buffers.iter().map(old).collect()].concat();
        let new = Vec::from_iter(buffers.iter().map(|&at| t.handle(revised[at])));
        let ids = |values: &[&[Value<'t>]]| values.concat().iter().map(|x| x.expr().id).collect();
        let step = Step {
            start: before.start,
            inputs: ids(&[&state, &before.slices, &[before.keys]]),
            outputs: ids(&[next, &new, &results.with_watched(t)]),
        };
        let watches = results.watches.iter().map(|watch| watch.op()).collect();
        let traits = Traits { buffers, keys, watches, leaves_and_ports: t.leaves_and_ports() };

        let graph = t.builder.graph();
        if let Some(run) = &mut self.run
            && run.traits == traits
            && run.template.admits(&graph, &step)
        {
            return Ok(());
        }
        let first = self.count - 1;
        require!(
            self.steps.len() == first,
            "step {first} differs from those before, and unrolled steps would pass the limit on nodes"
        );
        // No loop can make an output.
        self.run = (traits.leaves_and_ports.1 == before.ports).then(|| {
            let template = Template::of(&graph, &step);
            Run { template, traits, first, start: before.first_node, state, draws: before.draws }
        });
        Ok(())
    }

    fn run_length(&self) -> usize {
        self.run.as_ref().map_or(0, |run| self.count - run.first)
    }

    /// The last state and the stacks.
    fn finish(self) -> Result<(Vec<Value<'t>>, Vec<Value<'t>>), String> {
        let OpenScan { t, length, ref steps, .. } = self;
        let signature = |step: &Results<'t>| {
            Vec::from_iter(step.watches.iter().map(|watch| (watch.op(), watch.ty())))
        };
        let all_watch_alike = steps.iter().all(|step| signature(step) == signature(&steps[0]));
        let is_whole = steps.len() == self.count;
        require!(
            all_watch_alike || is_whole,
            "its steps watch different values, and unrolled steps would pass the limit on nodes"
        );
        if !all_watch_alike {
            let rows = Vec::from_iter(steps.iter().map(|step| step.rows.clone()));
            return Ok((self.state, stacked(t, &rows, length)));
        }

        let rows = Vec::from_iter(steps.iter().map(|step| step.with_watched(t)));
        let watches = Vec::from_iter(steps[0].watches.iter().map(|watch| watch.node()));
        let all_watches = steps.iter().flat_map(|step| &step.watches);
        all_watches.for_each(|watch| t.builder.cancel_effect(watch.id));
        let unrolled = is_whole.then(|| (self.state.clone(), stacked(t, &rows, length)));
        let (last, mut stacks) = match (&self.run, unrolled) {
            (Some(run), unrolled) if self.run_length() >= SHORTEST_LOOP => {
                self.roll(run, &rows[..run.first], unrolled)
            }
            (_, unrolled) => unrolled,
        }
        .ok_or("the loop cannot be built")?;
        for (watch, stack) in watches.iter().zip(stacks.split_off(stacks.len() - watches.len())) {
            t.builder.within(watch.context(), || stack.expr().apply(watch.op.clone()));
        }
        Ok((last, stacks))
    }

    /// Puts a loop in the place of `run`, and gives the last state and the stacks, which begin with
    /// `earlier_rows`.
    fn roll(
        &self,
        run: &Run<'t>,
        earlier_rows: &[Vec<Value<'t>>],
        unrolled: Option<(Vec<Value<'t>>, Vec<Value<'t>>)>,
    ) -> Option<(Vec<Value<'t>>, Vec<Value<'t>>)> {
        let t = self.t;
        let dead = run.start..t.builder.next_id();
        for assertion in t.builder.effects_from(run.start) {
            t.builder.cancel_effect(assertion.id);
        }
        t.training.draws.set(run.draws);
        let steps = Steps { length: self.run_length(), is_reversed: false, is_checkpointed: false };
        let sequences = Vec::from_iter(self.sequences.iter().map(|x| x.slice(0, run.first..)));
        let (mut last, mut stacks) =
            t.counted_loop("scan", steps, &run.state, &sequences, |state, slices, keys| {
                let outputs =
                    run.template.replay(&t.builder, &exprs(&[state, slices, &[keys]].concat()));
                t.training.skip_keys(run.traits.keys.into()).expect("a step has drawn as many");
                let mut next = Vec::from_iter(outputs.iter().map(|output| t.handle(output.id)));
                let rows = next.split_off(state.len());
                [next, rows]
            })?;
        if run.first > 0 {
            for (stack, earlier) in stacks.iter_mut().zip(stacked(t, earlier_rows, run.first)) {
                *stack = t.concat(&[earlier, *stack], 0);
            }
        }

        let revised = t.training.revised();
        let replacements = unrolled.map(|(state, unrolled_stacks)| {
            let buffers = run.traits.buffers.iter().map(|&at| t.handle(revised[at]));
            let unrolled = state.into_iter().chain(buffers).chain(unrolled_stacks);
            let pairs = last.iter().chain(&stacks).zip(unrolled);
            let pairs = pairs.map(|(own, unrolled)| (own.expr().id, unrolled.expr().id));
            pairs.filter(|&(own, _)| own >= dead.end).collect()
        });
        for (&at, latest) in run.traits.buffers.iter().zip(last.split_off(self.state.len())) {
            t.training.set_revised(at, latest.expr().id);
        }
        t.scans.add(&t.builder, dead, replacements);
        Some((last, stacks))
    }
}

impl<'t> Before<'t> {
    /// The value that the buffer at `position` had.
    fn buffer(&self, t: &'t Tracer, position: usize) -> Value<'t> {
        match self.revised.get(position) {
            Some(&id) => t.handle(id),
            None => t.parameter(&t.training.buffer(position)),
        }
    }
}

impl<'t> Results<'t> {
    /// The rows, and then the watched values.
    fn with_watched(&self, t: &'t Tracer) -> Vec<Value<'t>> {
        let watched = self.watches.iter().map(|watch| t.handle(watch.args()[0].id));
        self.rows.iter().copied().chain(watched).collect()
    }
}

/// A stack of the first `length` steps for each position among the steps' `rows`.
fn stacked<'t>(t: &'t Tracer, rows: &[Vec<Value<'t>>], length: usize) -> Vec<Value<'t>> {
    let column = |position: usize| Vec::from_iter(rows.iter().map(|row| row[position]));
    (0..rows[0].len()).map(|position| t.stack(&column(position), 0).slice(0, ..length)).collect()
}
