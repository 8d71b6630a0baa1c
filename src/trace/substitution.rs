//! Other values in the place of parameters, within a scope.

use super::{Tracer, Value};
use crate::Parameter;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// Gives the value that stands for a parameter, or `None` to leave it as it is.
pub(super) type Substitute =
    dyn for<'t> Fn(&'t Tracer, &Parameter) -> Option<Value<'t>> + Send + Sync;

impl Tracer {
    /// Records `body` with each value in the place of its parameter, whose dtype and shape it must
    /// have. Gradients flow to what the value is computed from.
    ///
    /// It holds for all that reads the parameter: layers, models and [called](Tracer::call) graphs.
    /// The innermost scope wins. An [`update`](Tracer::update) still goes to the parameter, and an
    /// optimiser must take its step outside.
    ///
    /// ```
    /// use gradloom::nn::{Linear, Weights};
    /// use gradloom::{DType::F32, grad, trace};
    ///
    /// let layer = Linear::new(&Weights::seeded(0), 4, 2)?;
    /// trace(|t| {
    ///     let (x, mask) = (t.input("x", F32, [8, 4]), t.input("mask", F32, [2, 4]));
    ///     let y = t.substituting([(layer.weight(), mask * layer.weight())], || layer.forward(x));
    ///     t.output("saliency", grad(y.sum(..), mask));
    /// })?;
    /// # Ok::<(), gradloom::Error>(())
    /// ```
    #[track_caller]
    pub fn substituting<'t, 'p, T>(
        &'t self,
        substitutes: impl IntoIterator<Item = (&'p Parameter, Value<'t>)>,
        body: impl FnOnce() -> T,
    ) -> T {
        let substitutes = Vec::from_iter(substitutes);
        let mut seen = HashSet::new();
        for &(parameter, value) in &substitutes {
            // The trace then refuses another parameter of this name, which would keep its value.
            let stored = self.stored(parameter);
            self.attempt("substituting", &[value], || {
                let name = parameter.name();
                require!(value.ty() == stored.ty(), "parameter {name:?} is {}", stored.ty());
                require!(seen.insert(name), "parameter {name:?} is given twice");
                Ok(())
            });
        }
        // A value of another trace means nothing in this one.
        self.substituting_unchecked(if self.has_failed() { &[] } else { &substitutes }, body)
    }

    /// The same for values of this trace, which may be f32 where their parameters are half.
    pub(crate) fn substituting_unchecked<T>(
        &self,
        substitutes: &[(&Parameter, Value<'_>)],
        body: impl FnOnce() -> T,
    ) -> T {
        // Each entry holds its parameter, so that no other can get its address.
        let entry = |&(parameter, value): &(&Parameter, Value<'_>)| {
            (parameter.address(), (parameter.clone(), value.id, value.epoch))
        };
        let values = HashMap::<_, _>::from_iter(substitutes.iter().map(entry));
        self.substituting_with(
            move |tracer, parameter| {
                let &(_, id, epoch) = values.get(&parameter.address())?;
                Some(Value { tracer, id, epoch })
            },
            body,
        )
    }

    /// The same with values that are computed each time that a parameter is read.
    pub(crate) fn substituting_with<T, S>(&self, substitute: S, body: impl FnOnce() -> T) -> T
    where
        S: for<'t> Fn(&'t Tracer, &Parameter) -> Option<Value<'t>> + Send + Sync + 'static,
    {
        self.substitutes.borrow_mut().push(Arc::new(substitute));
        let result = body();
        self.substitutes.borrow_mut().pop();
        result
    }

    /// What stands for `parameter` here, if anything does.
    pub(super) fn substitute(&self, parameter: &Parameter) -> Option<Value<'_>> {
        let substitutes = self.substitutes.borrow().clone();
        substitutes.iter().rev().find_map(|substitute| substitute(self, parameter))
    }

    /// Whether anything may stand for a parameter here.
    pub(crate) fn is_substituting(&self) -> bool {
        !self.substitutes.borrow().is_empty()
    }
}
