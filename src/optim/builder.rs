//! An optimiser's options.

use super::{Optimiser, Rule, Schedule, Skips, State, Traced};
use crate::nn::Weights;
use crate::trace::require;
use crate::{Error, Parameter, Result, Tensor};
use std::fmt;
use std::sync::Arc;

/// The options of an [`Optimiser`]. The defaults are PyTorch's.
#[derive(Clone)]
#[must_use]
pub struct OptimiserBuilder {
    rule: Rule,
    schedule: Schedule,
    weight_decay: f64,
    decays: Arc<dyn Fn(&Parameter) -> bool + Send + Sync>,
    clip_norm: Option<f64>,
    average_decay: Option<f64>,
    accumulation: u32,
    /// An option that was set, and that the rule does not have.
    misplaced: Option<&'static str>,
}

impl Optimiser {
    /// Gradient descent, at a `rate` that is a number or a [`Schedule`].
    pub fn sgd(rate: impl Into<Schedule>) -> OptimiserBuilder {
        let rule = Rule::Sgd { momentum: 0.0, is_nesterov: false };
        let schedule = rate.into();
        let weight_decay = 0.0;
        let clip_norm = None;
        let accumulation = 1;
        OptimiserBuilder {
            rule,
            schedule,
            weight_decay,
            decays: Arc::new(|_| true),
            clip_norm,
            average_decay: None,
            accumulation,
            misplaced: None,
        }
    }

    /// Adam (Kingma and Ba, 2015).
    pub fn adam(rate: impl Into<Schedule>) -> OptimiserBuilder {
        OptimiserBuilder { rule: adam(false), ..Optimiser::sgd(rate) }
    }

    /// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), which is 0.01 unless it is
    /// set.
    pub fn adamw(rate: impl Into<Schedule>) -> OptimiserBuilder {
        OptimiserBuilder { rule: adam(true), weight_decay: 0.01, ..Optimiser::sgd(rate) }
    }
}

fn adam(is_decoupled: bool) -> Rule {
    Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8, is_decoupled }
}

impl OptimiserBuilder {
    /// The share of SGD's last step that carries on.
    pub fn momentum(mut self, share: f64) -> OptimiserBuilder {
        match &mut self.rule {
            Rule::Sgd { momentum, .. } => *momentum = share,
            Rule::Adam { .. } => self.misplaced = Some("momentum"),
        }
        self
    }

    /// Makes SGD's momentum Nesterov's.
    pub fn nesterov(mut self) -> OptimiserBuilder {
        match &mut self.rule {
            Rule::Sgd { is_nesterov, .. } => *is_nesterov = true,
            Rule::Adam { .. } => self.misplaced = Some("nesterov"),
        }
        self
    }

    /// The shares of Adam's two moments that carry on, in place of 0.9 and 0.999.
    pub fn betas(mut self, first: f64, second: f64) -> OptimiserBuilder {
        match &mut self.rule {
            Rule::Adam { betas, .. } => *betas = [first, second],
            Rule::Sgd { .. } => self.misplaced = Some("betas"),
        }
        self
    }

    /// What Adam adds to its divisor, in place of 1e-8.
    pub fn epsilon(mut self, number: f64) -> OptimiserBuilder {
        match &mut self.rule {
            Rule::Adam { epsilon, .. } => *epsilon = number,
            Rule::Sgd { .. } => self.misplaced = Some("epsilon"),
        }
        self
    }

    /// How strongly parameters are drawn to zero.
    pub fn weight_decay(self, weight_decay: f64) -> OptimiserBuilder {
        OptimiserBuilder { weight_decay, ..self }
    }

    /// Decays only the parameters that `decays` picks, such as
    /// `|parameter| parameter.shape().len() > 1`.
    pub fn decay_where(
        self,
        decays: impl Fn(&Parameter) -> bool + Send + Sync + 'static,
    ) -> OptimiserBuilder {
        OptimiserBuilder { decays: Arc::new(decays), ..self }
    }

    /// Scales the gradients down, where the 2-norm of all of them together is over `limit`.
    pub fn clip_norm(self, limit: f64) -> OptimiserBuilder {
        OptimiserBuilder { clip_norm: Some(limit), ..self }
    }

    /// Keeps a moving average of each parameter, of which this share, such as 0.999, carries on at each
    /// update. [`Optimiser::averaged`] and [`Optimiser::save_average`] use it.
    pub fn average(self, decay: f64) -> OptimiserBuilder {
        OptimiserBuilder { average_decay: Some(decay), ..self }
    }

    /// Updates only on every so many `runs`, against the mean of their gradients.
    pub fn accumulate(self, runs: u32) -> OptimiserBuilder {
        OptimiserBuilder { accumulation: runs, ..self }
    }

    /// The optimiser of all that is trainable in `weights` now. So make the whole model first.
    pub fn build(self, weights: &Weights) -> Result<Optimiser> {
        let parameters = weights.trainable();
        self.check(weights, &parameters)
            .map_err(|cause| Error::Input(format!("optimiser: {cause}")))?;
        let OptimiserBuilder {
            rule,
            schedule,
            weight_decay,
            decays,
            clip_norm,
            average_decay,
            accumulation,
            ..
        } = self;
        let state = |parameter: &Parameter| {
            let zeros = Tensor::full(parameter.dtype(), parameter.shape(), 0.0)?;
            let kept = |kind: &str| {
                Parameter::new(&format!("optimiser/{kind}/{}", parameter.name()), zeros.clone())
            };
            Ok(State {
                weight_decay: if decays(parameter) { weight_decay } else { 0.0 },
                moments: rule.moments().iter().map(|kind| kept(kind)).collect(),
                gathered: (accumulation > 1).then(|| kept("gradient_sum")),
                average: average_decay.map(|_| kept("average")),
            })
        };
        let states = parameters.iter().map(state).collect::<Result<_>>()?;
        let runs =
            Parameter::new(&format!("optimiser/{}step", weights.prefix()), Tensor::scalar(0u32));
        let skips = matches!(rule, Rule::Adam { .. })
            .then(|| Skips::new(weights, &parameters))
            .transpose()?;
        let traced = Arc::new(Traced::new(weights));
        weights.entrust(&parameters, traced.clone());
        let weights = weights.clone();
        let gathering = Default::default();
        Ok(Optimiser {
            weights,
            rule,
            schedule,
            clip_norm,
            average_decay,
            accumulation,
            runs,
            parameters,
            states,
            skips,
            gathering,
            traced,
        })
    }

    fn check(&self, weights: &Weights, parameters: &[Parameter]) -> Result<(), String> {
        let (name, shares, epsilon) = match self.rule {
            Rule::Sgd { momentum, .. } => ("SGD", [momentum; 2], 0.0),
            Rule::Adam { betas, epsilon, .. } => ("Adam", betas, epsilon),
        };
        if let Some(option) = self.misplaced {
            return Err(format!("{name} has no option `{option}`"));
        }
        if let Some(share) = shares.into_iter().find(|share| !(0.0..1.0).contains(share)) {
            return Err(format!("a momentum or a beta must be in 0..1, and {share} is not"));
        }
        require!(
            !matches!(self.rule, Rule::Sgd { momentum: 0.0, is_nesterov: true }),
            "nesterov needs a momentum"
        );
        let rates = self.schedule.numbers.iter().map(|&number| ("the rate", number));
        for (option, value) in
            rates.chain([("epsilon", epsilon), ("weight_decay", self.weight_decay)])
        {
            require!(
                (0.0..f64::INFINITY).contains(&value),
                "{option} must be finite and not negative, unlike {value}"
            );
        }
        require!(self.clip_norm.is_none_or(|limit| limit > 0.0), "clip_norm must be positive");
        require!(
            self.average_decay.is_none_or(|decay| (0.0..1.0).contains(&decay)),
            "an average's decay must be in 0..1"
        );
        require!(self.accumulation > 0, "it must accumulate at least one run");
        require!(!parameters.is_empty(), "{weights:?} has nothing to train; make the model first");
        if let Some(objection) = parameters.iter().find_map(|one| weights.objection(one)) {
            return Err(objection);
        }
        match parameters.iter().find(|parameter| parameter.dtype().size() < 4) {
            Some(half) => Err(format!(
                "{:?} is {}, which would lose most updates; `Checkpoint::widened` gives a model's \
                 weights in f32",
                half.name(),
                half.dtype()
            )),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for OptimiserBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OptimiserBuilder")
            .field("rule", &self.rule)
            .field("schedule", &self.schedule)
            .finish_non_exhaustive()
    }
}
