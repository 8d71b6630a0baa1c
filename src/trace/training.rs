//! The part of a trace in which layers behave as in training.

use crate::{DType, Parameter, Tracer, Value};
use gradloom_ir::{Id, Type};
use indexmap::IndexMap;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

/// The name of the parameter that holds the random state. Checkpoints store it under this name.
pub(crate) const RANDOM_STATE: &str = "training/key";

/// What a trace knows of training.
#[derive(Default)]
pub(super) struct Training {
    /// The random state, while a training scope is open.
    key: RefCell<Option<Parameter>>,
    pub draws: Cell<Draws>,
    has_drawn: Cell<bool>,
    /// The random state, from the first draw until the trace has given it its next value. That
    /// waits for the end of any loop or branch, from which no update can come.
    stale: RefCell<Option<Parameter>>,
    /// How many bodies of loops and branches are being traced.
    open_bodies: Cell<usize>,
    /// The latest value of each buffer that layers have revised.
    revisions: RefCell<IndexMap<Arc<str>, (Parameter, Id)>>,
}

/// The keys that have been drawn, which is also the number of the last. Number zero is the next
/// run's state. A counted loop's steps go on counting, so they get the keys of unrolled steps.
#[derive(Clone, Copy, Default)]
pub(super) struct Draws {
    /// Within a step, the u32 count of those before it.
    before: Option<Id>,
    /// The others.
    since: u32,
}

impl Training {
    /// Counts so many keys as drawn.
    pub fn skip_keys(&self, count: u64) -> Result<(), String> {
        let draws = self.draws.get();
        let since = u32::try_from(count.saturating_add(draws.since.into()))
            .map_err(|_| format!("a run draws more than the limit of {} random keys", u32::MAX))?;
        self.draws.set(Draws { since, ..draws });
        Ok(())
    }

    /// The latest value of each buffer, in the order of their first revisions.
    pub fn revised(&self) -> Vec<Id> {
        self.revisions.borrow().values().map(|&(_, latest)| latest).collect()
    }

    /// The buffer at a position in that order.
    pub fn buffer(&self, position: usize) -> Parameter {
        self.revisions.borrow()[position].0.clone()
    }

    pub fn set_revised(&self, position: usize, latest: Id) {
        self.revisions.borrow_mut()[position].1 = latest;
    }

    pub fn enter_body(&self) {
        self.open_bodies.set(self.open_bodies.get() + 1);
    }
}

impl Tracer {
    /// Records `body` as training, with `key` for the random state.
    pub(crate) fn training_with<T>(&self, key: &Parameter, body: impl FnOnce() -> T) -> T {
        let outer = self.training.key.replace(Some(key.clone()));
        let result = body();
        self.training.key.replace(outer);
        result
    }

    /// Whether this is inside [`Tracer::training`].
    pub fn is_training(&self) -> bool {
        self.training.key.borrow().is_some()
    }

    /// A random key that differs from call to call, from run to run, between the examples of a
    /// [`vmap`](Tracer::vmap), and between the steps of a loop. Outside training it is a mistake.
    #[track_caller]
    pub fn random_key(&self) -> Value<'_> {
        self.op("random_key", &[], || {
            let state =
                self.training.key.borrow().clone().ok_or("it is called outside `training`")?;
            let key = self.parameter(&state);
            self.training.skip_keys(1)?;
            let number = self.keys_drawn();
            if !self.training.has_drawn.replace(true) {
                self.training.stale.replace(Some(state));
                self.renew_random_state();
            }
            Ok(self.example_numbers().into_iter().fold(key.fold_in(number), Value::fold_in))
        })
    }

    /// See [`Draws`].
    pub(super) fn keys_drawn(&self) -> Value<'_> {
        let Draws { before, since } = self.training.draws.get();
        let since = self.builder.fill(since.into(), &Type::new(DType::U32, &[]));
        self.handle(before.map_or(since, |before| self.builder.expr(before) + since).id)
    }

    /// Traces a `step`, before which `before` keys are drawn. Also gives how many it draws, which
    /// the caller must skip.
    pub(super) fn counting_keys<T>(&self, before: Value<'_>, step: impl FnOnce() -> T) -> (T, u32) {
        let outer = self.training.draws.replace(Draws { before: Some(before.id), since: 0 });
        let result = step();
        (result, self.training.draws.replace(outer).since)
    }

    /// Ends what [`Training::enter_body`] began.
    pub(super) fn leave_body(&self) {
        self.training.open_bodies.set(self.training.open_bodies.get() - 1);
        self.renew_random_state();
    }

    fn renew_random_state(&self) {
        if self.training.open_bodies.get() == 0
            && let Some(state) = self.training.stale.take()
        {
            self.update(&state, self.parameter(&state).fold_in(0));
        }
    }

    /// Like [`Tracer::update`], for a layer that may be called again: each `change` starts from the
    /// last one's result.
    pub(crate) fn revise<'t>(
        &'t self,
        buffer: &Parameter,
        change: impl FnOnce(Value<'t>) -> Value<'t>,
    ) {
        let stored = self.parameter(buffer);
        let mut revisions = self.training.revisions.borrow_mut();
        let (_, latest) =
            revisions.entry(buffer.name.clone()).or_insert((buffer.clone(), stored.expr().id));
        *latest = change(self.value(self.builder.expr(*latest))).expr().id;
    }

    /// Call it at the end of the trace.
    pub(super) fn store_revisions(&self) {
        for (buffer, latest) in self.training.revisions.take().into_values() {
            self.update(&buffer, self.value(self.builder.expr(latest)));
        }
    }
}
