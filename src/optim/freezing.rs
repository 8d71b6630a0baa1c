//! Stopping the steps that were traced before one of their parameters was frozen or unfrozen.
//!
//! A compiled step has its updates built in, and can outlive its optimiser. But a run fails if a
//! parameter that it reads has no value. So each step reads a parameter, the stride, which it adds to
//! the count of runs. Freezing or unfreezing puts an error in the place of the stride's value.

use crate::nn::{Watcher, Weights};
use crate::sync::lock;
use crate::{Error, Parameter, Tensor};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

/// The steps of one optimiser that may still run.
#[derive(Debug)]
pub(super) struct Traced(Mutex<Steps>);

#[derive(Debug)]
struct Steps {
    /// Holds one for as long as they are valid.
    stride: Parameter,
    /// The names of the parameters that any of them trains.
    trained: HashSet<Arc<str>>,
    /// Those that any of them leaves out for being frozen.
    frozen: HashSet<Arc<str>>,
}

impl Steps {
    fn none(stride: &str) -> Steps {
        let stride = Parameter::new(stride, Tensor::scalar(1u32));
        Steps { stride, trained: HashSet::new(), frozen: HashSet::new() }
    }

    /// Makes them all fail from now on, because of what `happened` to a parameter.
    fn stop(&mut self, parameter: &Parameter, happened: &str) {
        self.stride.lock().set(Err(Error::Input(format!(
            "{:?} was {happened} after this optimiser's steps were traced; trace the step again, or \
             make a new `Function`",
            parameter.name()
        ))));
        *self = Steps::none(self.stride.name());
    }
}

impl Traced {
    pub fn new(weights: &Weights) -> Traced {
        Traced(Mutex::new(Steps::none(&format!("optimiser/{}stride", weights.prefix()))))
    }

    /// What a step that is traced now adds to the count of runs.
    pub fn stride(&self) -> Parameter {
        lock(&self.0).stride.clone()
    }

    /// Notes that a step trains `parameter`.
    pub fn note(&self, parameter: &Parameter) {
        lock(&self.0).trained.insert(parameter.name.clone());
    }

    /// Notes that a step leaves out these frozen `parameters`.
    pub fn note_frozen(&self, parameters: &[Parameter]) {
        lock(&self.0).frozen.extend(parameters.iter().map(|one| one.name.clone()));
    }
}

impl Watcher for Traced {
    fn frozen(&self, parameters: &[Parameter]) {
        let mut steps = lock(&self.0);
        if let Some(trained) = parameters.iter().find(|one| steps.trained.contains(one.name())) {
            steps.stop(trained, "frozen");
        }
    }

    fn unfrozen(&self, parameters: &[Parameter]) {
        let mut steps = lock(&self.0);
        if let Some(left_out) = parameters.iter().find(|one| steps.frozen.contains(one.name())) {
            steps.stop(left_out, "unfrozen");
        }
    }
}
