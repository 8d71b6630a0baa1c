//! An exponential moving average of the weights, as PyTorch's `AveragedModel` keeps it.

use super::Optimiser;
use crate::{Error, Parameter, Result, Tracer, Value};
use std::collections::HashMap;
use std::sync::Arc;

const NONE_KEPT: &str = "it keeps no average; build it with `average`";

impl Optimiser {
    /// Records `body` with the [average](super::OptimiserBuilder::average) of each of its
    /// parameters in that parameter's place. Before the first update, that is the parameter itself.
    #[track_caller]
    pub fn averaged<T>(&self, t: &Tracer, body: impl FnOnce() -> T) -> T {
        t.attempt("averaged", &[], || self.average_decay.ok_or(NONE_KEPT.into()));
        let by_name = |(own, average): (&Parameter, &Parameter)| {
            (own.name.clone(), [own.clone(), average.clone()])
        };
        let pairs: HashMap<Arc<str>, [Parameter; 2]> = self.averages().map(by_name).collect();
        let (runs, accumulation) = (self.runs.clone(), self.accumulation);
        t.substituting_with(
            move |t, parameter| {
                let [own, average] =
                    pairs.get(parameter.name()).filter(|[own, _]| own.is(parameter))?;
                Some(t.stored(&runs).less(accumulation).select(t.stored(own), t.stored(average)))
            },
            body,
        )
    }

    /// Each parameter that has an average, and that.
    pub(crate) fn averages(&self) -> impl Iterator<Item = (&Parameter, &Parameter)> {
        let pairs = self.parameters.iter().zip(&self.states);
        pairs.filter_map(|(own, state)| Some((own, state.average.as_ref()?)))
    }

    /// The parameters of its part of the model, and what stands for each in the averaged one.
    pub(crate) fn averaged_model(&self) -> Result<[Vec<Parameter>; 2]> {
        self.average_decay.ok_or_else(|| Error::Input(format!("optimiser: {NONE_KEPT}")))?;
        let has_updated = self.steps()? >= self.accumulation as usize;
        let averages: HashMap<&str, &Parameter> = self
            .averages()
            .filter(|_| has_updated)
            .map(|(own, average)| (own.name(), average))
            .collect();
        let all = self.weights.all();
        let sources = all
            .iter()
            .map(|own| averages.get(own.name()).copied().unwrap_or(own).clone())
            .collect();
        Ok([all, sources])
    }

    /// Moves the average of parameter number `at`, if there is one, towards its `new` value. The
    /// first of the `updates` copies it.
    pub(super) fn record_average<'t>(
        &self,
        at: usize,
        new: Value<'t>,
        updates: Value<'t>,
        is_due: Option<Value<'t>>,
    ) {
        let Some((average, decay)) = self.states[at].average.as_ref().zip(self.average_decay)
        else {
            return;
        };
        let old = new.tracer().parameter(average);
        let moved = updates.equal(0).select(new, old + (new - old) * (1.0 - decay));
        new.tracer().update(average, is_due.map_or(moved, |is_due| is_due.select(moved, old)));
    }
}
