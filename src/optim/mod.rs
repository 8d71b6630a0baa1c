//! Optimisers. Their arithmetic is PyTorch's, and is traced into the same program as the loss.
//!
//! ```
//! use gradloom::nn::{Linear, Weights, loss};
//! use gradloom::optim::{Optimiser, Schedule};
//! use gradloom::{Device, Function, Numerics, Tensor};
//!
//! let weights = Weights::seeded(0);
//! let model = Linear::new(&weights, 3, 1)?;
//! let optimiser = Optimiser::adamw(Schedule::cosine(0.1, 0.0, 100).warm_up(5))
//!     .clip_norm(1.0)
//!     .build(&weights)?;
//! let step = Function::new(&Device::reference(), Numerics::default(), |t, inputs| {
//!     let loss = loss::squared_error(model.forward(inputs.get("x")), inputs.get("y"));
//!     optimiser.minimise(loss);
//!     t.output("loss", loss);
//! });
//! let (x, y) = (Tensor::normal([8, 3], 1.0, 0)?, Tensor::new(&[1.0f32; 8], [8, 1])?);
//! for _ in 0..100 {
//!     step.run([("x", &x), ("y", &y)])?;
//! }
//! assert_eq!(optimiser.steps()?, 100);
//! # Ok::<(), gradloom::Error>(())
//! ```

mod average;
mod builder;
mod clip;
mod freezing;
mod rule;
mod schedule;
mod skips;

pub use crate::files::checkpoints::{load_checkpoint, save_checkpoint};
pub use builder::OptimiserBuilder;
pub use schedule::Schedule;

use crate::nn::Weights;
use crate::trace::{reached, require};
use crate::{DType, Parameter, Result, Tracer, Value};
use freezing::Traced;
use gradloom_ir::Op;
use rule::{Rule, Step};
use skips::Skips;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

/// Updates the parameters that were trainable when it was built, and have not been frozen since.
///
/// Clones, and all programs that use it, share its state.
#[derive(Clone, Debug)]
pub struct Optimiser {
    pub(crate) weights: Weights,
    rule: Rule,
    schedule: Schedule,
    clip_norm: Option<f64>,
    /// The share of the weights' average that carries on at each update, if it keeps one.
    average_decay: Option<f64>,
    /// The runs whose gradients make one update.
    pub(crate) accumulation: u32,
    /// Counts runs, and not updates.
    runs: Parameter,
    parameters: Vec<Parameter>,
    states: Vec<State>,
    /// None unless the rule counts a parameter's updates.
    skips: Option<Skips>,
    /// Under accumulation, which parameters got a gradient in the first trace.
    gathering: Arc<OnceLock<Vec<bool>>>,
    traced: Arc<Traced>,
}

/// What an optimiser keeps for one parameter.
#[derive(Clone, Debug)]
struct State {
    weight_decay: f64,
    moments: Vec<Parameter>,
    /// The sum of the gradients since the last update.
    gathered: Option<Parameter>,
    average: Option<Parameter>,
}

impl Optimiser {
    /// Records a step against the gradient of `loss`. A parameter that it does not depend on stays
    /// as it is.
    #[track_caller]
    pub fn minimise(&self, loss: Value<'_>) {
        let _unused = self.minimise_with_norm(loss);
    }

    /// The same, and gives the 2-norm of all the gradients together, before any clipping, as an
    /// f32.
    ///
    /// Under accumulation it is that of the update's gradients so far.
    #[track_caller]
    pub fn minimise_with_norm<'t>(&self, loss: Value<'t>) -> Value<'t> {
        let t = loss.tracer();
        self.record(t, || {
            let late = self.weights.without_optimiser();
            let all =
                Vec::from_iter(self.parameters.iter().chain(&late).map(|one| t.parameter(one)));
            let mut gradients = reached(loss, &all)?;
            let of_late = gradients.split_off(self.parameters.len());
            if let Some(at) = of_late.iter().position(Option::is_some) {
                return Err(added_late(&late[at]));
            }
            require!(
                gradients.iter().any(Option::is_some),
                "the loss depends on none of its parameters"
            );
            Ok(gradients.into_iter().map(|gradient| Some(t.value(gradient?))).collect())
        })
    }

    /// The learning rate of the update that this run makes, or gathers for, as an f32.
    #[track_caller]
    pub fn rate<'t>(&self, t: &'t Tracer) -> Value<'t> {
        t.op("rate", &[], || Ok(self.rate_after(t.parameter(&self.runs) / self.accumulation)))
    }

    /// Records a step against `gradients`, one for each of [`Optimiser::parameters`].
    #[track_caller]
    pub fn update<'t>(&self, t: &'t Tracer, gradients: &[Value<'t>]) {
        let _unused = self.record(t, || {
            let given = gradients.len();
            let count = self.parameters.len();
            require!(given == count, "it has {count} parameters, and was given {given} gradients");
            for (parameter, gradient) in self.parameters.iter().zip(gradients) {
                require!(
                    gradient.ty() == parameter.ty,
                    "the gradient of {:?} is {}",
                    parameter.name(),
                    gradient.ty()
                );
            }
            let late = self.weights.without_optimiser();
            if let Some(parameter) = first_read(t, &late) {
                return Err(added_late(parameter));
            }
            Ok(gradients.iter().copied().map(Some).collect())
        });
    }

    /// Gives the gradients' norm.
    #[track_caller]
    fn record<'t>(
        &self,
        t: &'t Tracer,
        gradients: impl FnOnce() -> Result<Vec<Option<Value<'t>>>, String>,
    ) -> Value<'t> {
        t.op("optimiser", &[], || {
            require!(
                !t.is_substituting(),
                "it cannot take a step inside `averaged`, `substituting` or an adapter's `apply`"
            );
            require!(
                !t.updates(&self.runs),
                "it takes one step in a trace, and already has; add the losses up"
            );
            // What all updates share comes first, so that each can join the kernel that makes its
            // gradient.
            let runs = t.parameter(&self.runs);
            let is_due = (self.accumulation > 1).then(|| ((runs + 1) % self.accumulation).equal(0));
            let updates = runs / self.accumulation;
            let steps = self.steps_after(updates);
            t.update(&self.runs, runs + t.parameter(&self.traced.stride()));

            let gradients = gradients()?;
            self.check_gathering(&gradients)?;
            let gradients = self.without_frozen(gradients)?;
            self.traced.note_frozen(&self.weights.frozen());
            if let Some(skips) = &self.skips {
                skips.record(t, &gradients, is_due).map_err(|error| error.to_string())?;
            }
            let gather = |(at, gradient): (usize, Option<Value<'t>>)| {
                Some((at, self.gather(gradient?, &self.states[at], is_due)))
            };
            let (trained, gradients): (Vec<_>, Vec<_>) =
                gradients.into_iter().enumerate().filter_map(gather).unzip();
            let norm = clip::norm(&gradients);
            for (&at, gradient) in
                trained.iter().zip(clip::to_limit(gradients, norm, self.clip_norm))
            {
                let parameter = &self.parameters[at];
                let state = &self.states[at];
                let step = &steps[at];
                self.traced.note(parameter);
                let stored = || [parameter].into_iter().chain(&state.moments);
                let old: Vec<Value<'t>> = stored().map(|stored| t.parameter(stored)).collect();
                let new = step.take(&old, gradient, state.weight_decay);
                for ((stored, &new), &old) in stored().zip(&new).zip(&old) {
                    t.update(stored, is_due.map_or(new, |is_due| is_due.select(new, old)));
                }
                self.record_average(at, new[0], updates, is_due);
            }
            for at in (0..self.parameters.len()).filter(|at| trained.binary_search(at).is_err()) {
                self.record_average(at, t.parameter(&self.parameters[at]), updates, is_due);
            }
            Ok(norm)
        })
    }

    fn rate_after<'t>(&self, updates: Value<'t>) -> Value<'t> {
        self.schedule.rate(updates.cast(DType::F32))
    }

    /// The rule for each parameter, once the optimiser has made this many `updates`.
    fn steps_after<'t>(&self, updates: Value<'t>) -> Vec<Step<'t>> {
        let rate = self.rate_after(updates);
        let done = self.skips.as_ref().map_or(updates, |skips| updates - &skips.counts);
        let factors = self.rule.factors(done.cast(DType::F32), rate);
        let step = |at| {
            let factors = self.skips.as_ref().map_or(factors, |skips| skips.row(factors, at));
            Step { rule: self.rule, factors }
        };
        (0..self.parameters.len()).map(step).collect()
    }

    /// The parameters that were trainable when it was built.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// How many steps have run, with those before a checkpoint that was loaded. It waits for the
    /// device.
    ///
    /// Under accumulation each run counts, so that it says which batch is next.
    pub fn steps(&self) -> Result<usize> {
        Ok(self.runs.get()?.to_scalar::<u32>()? as usize)
    }

    /// All that it changes, but for the model's own parameters.
    pub(crate) fn state(&self) -> impl Iterator<Item = &Parameter> {
        self.states
            .iter()
            .flat_map(|state| state.moments.iter().chain(&state.gathered).chain(&state.average))
            .chain([&self.runs])
            .chain(self.skipped())
    }

    /// Under Adam, how many updates have left out each parameter.
    pub(crate) fn skipped(&self) -> Option<&Parameter> {
        self.skips.as_ref().map(|skips| &skips.counts)
    }

    /// Drops the gradients of the parameters that were frozen after it was built.
    fn without_frozen<'t>(
        &self,
        mut gradients: Vec<Option<Value<'t>>>,
    ) -> Result<Vec<Option<Value<'t>>>, String> {
        for (parameter, gradient) in self.parameters.iter().zip(&mut gradients) {
            gradient.take_if(|_| !self.weights.is_trainable(parameter));
        }
        require!(
            gradients.iter().any(Option::is_some),
            "all that it would train was frozen after it was built"
        );
        Ok(gradients)
    }

    /// A run that left out a parameter would neither apply nor clear the sum that other runs
    /// gathered for it.
    fn check_gathering(&self, gradients: &[Option<Value<'_>>]) -> Result<(), String> {
        if self.accumulation == 1 {
            return Ok(());
        }
        let first = self.gathering.get_or_init(|| gradients.iter().map(Option::is_some).collect());
        let differs = |at: &usize| first[*at] != gradients[*at].is_some();
        match (0..first.len())
            .filter(differs)
            .find(|&at| self.weights.is_trainable(&self.parameters[at]))
        {
            Some(at) => Err(format!(
                "it accumulates, so all its losses must use the same parameters, and only some \
                 use {:?}; `update` with `grad` gives zeros to the rest",
                self.parameters[at].name()
            )),
            None => Ok(()),
        }
    }

    /// The mean gradient of an update's runs, if this is the last of them.
    fn gather<'t>(
        &self,
        gradient: Value<'t>,
        state: &State,
        is_due: Option<Value<'t>>,
    ) -> Value<'t> {
        let Some((gathered, is_due)) = state.gathered.as_ref().zip(is_due) else { return gradient };
        let sum = gradient + gathered;
        gradient.tracer().update(gathered, is_due.select(0.0, sum));
        sum * (1.0 / f64::from(self.accumulation))
    }
}

/// The first of `parameters` that the trace has read.
fn first_read<'p>(t: &Tracer, parameters: &'p [Parameter]) -> Option<&'p Parameter> {
    let graph = t.builder.graph();
    let mut read = HashSet::new();
    for node in &graph.nodes {
        if let Op::Parameter(name, _) = &node.op {
            read.insert(&**name);
        }
    }
    parameters.iter().find(|parameter| read.contains(parameter.name()))
}

fn added_late(parameter: &Parameter) -> String {
    format!(
        "{:?} was added to its weights after it was built, or was frozen then, so nothing would train it; \
         build the optimiser after the last layer and before any freezing that is to end, or freeze that one",
        parameter.name()
    )
}
