//! The options of generation, and the sampler that picks each token: greedy, or with temperature,
//! top-k and top-p.

use crate::DType::{F32, U32};
use crate::trace::require;
use crate::{Parameter, Result, Tensor, Value};

/// The options of [`Decoder::generate`](super::Decoder::generate). By default each token is the
/// likeliest.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generation {
    pub(super) max_tokens: usize,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) keeps_logits: bool,
    temperature: Option<f64>,
    top_k: Option<usize>,
    top_p: f64,
    seed: u64,
}

impl Generation {
    /// At most `max_tokens` new tokens. There are fewer if the model's context fills up first.
    pub fn new(max_tokens: usize) -> Generation {
        let stop_tokens = Vec::new();
        Generation {
            max_tokens,
            stop_tokens,
            keeps_logits: false,
            temperature: None,
            top_k: None,
            top_p: 1.0,
            seed: 0,
        }
    }

    /// Draws each token at random, from the logits divided by `temperature`. Zero takes the
    /// likeliest.
    pub fn temperature(self, temperature: f64) -> Generation {
        Generation { temperature: Some(temperature), ..self }
    }

    /// Draws only from the `count` likeliest tokens. It needs a temperature, as `top_p` does.
    pub fn top_k(self, count: usize) -> Generation {
        Generation { top_k: Some(count), ..self }
    }

    /// Draws only from the fewest likeliest tokens that have this `share` of the probability, after
    /// `top_k`.
    pub fn top_p(self, share: f64) -> Generation {
        Generation { top_p: share, ..self }
    }

    /// With another seed than zero. A draw depends on the seed and the token's position alone.
    pub fn seed(self, seed: u64) -> Generation {
        Generation { seed, ..self }
    }

    /// Ends at any of these tokens, which is left out.
    pub fn stop_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Generation {
        self.stop_tokens.extend(tokens);
        self
    }

    /// Keeps what each token was chosen from, for
    /// [`Continuation::logits`](super::Continuation::logits).
    pub fn keep_logits(self) -> Generation {
        Generation { keeps_logits: true, ..self }
    }

    /// The temperature, top-k and top-p.
    pub(super) fn numbers(&self) -> [f32; 3] {
        let Generation { temperature, top_k, top_p, .. } = *self;
        // Rounding may take a running sum past one, which must not cut the tail off.
        let top_p = if top_p < 1.0 { (top_p as f32).max(f32::MIN_POSITIVE) } else { f32::MAX };
        [temperature.unwrap_or(0.0) as f32, top_k.unwrap_or(usize::MAX) as f32, top_p]
    }

    /// The seed as a random key.
    pub(super) fn key(&self) -> [u32; 2] {
        [self.seed as u32, (self.seed >> 32) as u32]
    }

    pub(super) fn rule(&self) -> Result<Rule, String> {
        let Generation { temperature, top_k, top_p, .. } = *self;
        let is_truncated = top_k.is_some() || top_p != 1.0;
        require!(temperature.is_some() || !is_truncated, "top-k and top-p need a temperature");
        let temperature = temperature.unwrap_or(0.0);
        let is_sound = (0.0..f32::INFINITY).contains(&(temperature as f32));
        require!(is_sound, "the temperature must be finite and not negative, unlike {temperature}");
        require!(
            top_p > 0.0 && top_p <= 1.0,
            "top-p must be above 0 and at most 1, unlike {top_p}"
        );
        require!(top_k != Some(0), "top-k must be at least 1");
        Ok(match (temperature as f32).is_normal() {
            false => Rule::Greedy,
            true if is_truncated => Rule::Truncated { candidates: candidates(top_k) },
            true => Rule::Free,
        })
    }
}

/// The part of the choice that shapes a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rule {
    Greedy,
    Free,
    /// It orders so many of the likeliest tokens, or all if there are fewer.
    Truncated {
        candidates: usize,
    },
}

/// The tokens that must be put in order. Similar counts share a program.
fn candidates(top_k: Option<usize>) -> usize {
    /// It covers the usual counts, 20 to 50.
    const FEWEST: usize = 64;
    top_k.and_then(|count| count.max(FEWEST).checked_next_power_of_two()).unwrap_or(usize::MAX)
}

/// The rest of it, in parameters, so that other numbers need no other program.
#[derive(Debug)]
pub(super) struct Sampler {
    /// The temperature, top-k and top-p.
    numbers: Parameter,
    key: Parameter,
}

impl Sampler {
    pub fn new() -> Result<Sampler> {
        let numbers = Parameter::new("decoder/sampling", Tensor::new(&[0f32; 3], [3])?);
        Ok(Sampler { numbers, key: Parameter::new("decoder/key", Tensor::new(&[0u32; 2], [2])?) })
    }

    pub fn set(&self, generation: &Generation) -> Result<()> {
        self.numbers.set(Tensor::new(&generation.numbers(), [3])?)?;
        self.key.set(Tensor::new(&generation.key(), [2])?)
    }

    pub fn parameters(&self) -> [&Parameter; 2] {
        [&self.numbers, &self.key]
    }

    pub fn choose<'t>(&self, rule: Rule, logits: Value<'t>, position: Value<'t>) -> Value<'t> {
        let t = logits.tracer();
        choose(rule, logits, position, t.parameter(&self.numbers), t.parameter(&self.key))
    }
}

/// The token for `position`, from a vector of logits, or -1 if they are not finite. It takes a
/// generation's [numbers](Generation::numbers) and [key](Generation::key).
pub(super) fn choose<'t>(
    rule: Rule,
    logits: Value<'t>,
    position: Value<'t>,
    numbers: Value<'t>,
    key: Value<'t>,
) -> Value<'t> {
    let t = logits.tracer();
    let count = logits.dim(0);
    let greatest = logits.max(0);
    let [temperature, top_k, top_p] = numbers.split(0);
    let scaled = (logits - greatest) / temperature;
    // The greatest of the logits plus Gumbel noise is a draw from their softmax. The winners'
    // noise comes from the small numbers here, so they get all 32 bits.
    let bits = key.fold_in(position.cast(U32)).random_bits([count]);
    let noisy = scaled - (-(-(bits.cast(F32) + 0.5) * 0.5f64.powi(32)).log1p()).log();
    let token = match rule {
        Rule::Greedy => logits.argmax(0),
        Rule::Free => noisy.argmax(0),
        Rule::Truncated { candidates } => {
            let count = count.min(candidates);
            let (sorted, order) = scaled.top_k(0, count);
            let is_near = t.arange(count).cast(F32).less(top_k);
            let shares = is_near.select(sorted, f64::NEG_INFINITY).softmax(0);
            let is_kept =
                is_near & ((shares.cumsum(0) - shares).less(top_p) | t.arange(count).equal(0));
            order.take(0, is_kept.select(noisy.take(0, order), f64::NEG_INFINITY).argmax(0))
        }
    };
    greatest.is_finite().select(token, -1)
}
