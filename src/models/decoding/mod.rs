//! Autoregressive decoding from a KV cache.
//!
//! | File | Holds |
//! |---|---|
//! | `generation` | The options, and the choice of a token |
//! | `sequence` | One sequence's cache, and its programs |
//! | `continuation` | The iterator over its tokens |
//! | `lanes` | The cache and the programs of several sequences |
//! | `batch` | The iterator over theirs, which shares the lanes out |

mod batch;
mod continuation;
mod generation;
mod lanes;
mod sequence;

pub use batch::Continuations;
pub use continuation::Continuation;
pub use generation::Generation;

use super::Model;
use crate::trace::require;
use crate::{Device, Error, Numerics, Result};
use batch::Request;
use generation::Rule;
use lanes::Lanes;
use sequence::{Form, Sequence};
use std::fmt;
use std::ops::RangeInclusive;

/// A cache holds a power of two of tokens from this, or else the model's whole context.
const LEAST_CAPACITY: usize = 128;
/// A cache starts with room for no more new tokens than this, as most replies stop well before
/// their limit.
const MOST_RESERVED: usize = 1024;

/// A language model on a device, with its cache. It keeps the programs that it compiles.
///
/// ```
/// use gradloom::models::{Generation, Model};
/// use gradloom::{Device, Numerics, Result};
///
/// let config = r#"{"model_type": "gpt2", "vocab_size": 50, "n_embd": 24, "n_layer": 1}"#;
/// let mut decoder = Model::seeded(config, 0)?.decoder(&Device::auto()?, Numerics::default())?;
/// let tokens: Vec<u32> = decoder
///     .generate(&[3, 1, 4], &Generation::new(8).temperature(0.7))?
///     .collect::<Result<_>>()?;
/// assert_eq!(tokens.len(), 8);
/// # Ok::<(), gradloom::Error>(())
/// ```
pub struct Decoder {
    sequence: Sequence,
    /// Those of the last batch, which the next may reuse. A lone sequence frees them.
    lanes: Option<Lanes>,
}

impl Model {
    /// A decoder for a language model. Nothing is compiled or allocated until it generates.
    ///
    /// Under [`Numerics::RELAXED`] its keys and values are f16.
    pub fn decoder(&self, device: &Device, numerics: Numerics) -> Result<Decoder> {
        Ok(Decoder { sequence: Sequence::new(self, device, numerics)?, lanes: None })
    }

    /// The memory that a decoder's cache takes in f32 for a sequence of this many tokens. An
    /// encoder has none.
    pub fn cache_bytes(&self, tokens: usize) -> Result<usize> {
        if !self.is_language_model() {
            return Ok(0);
        }
        let mut sequence = Sequence::new(self, &Device::reference(), Numerics::Exact)?;
        sequence.reserve(tokens, tokens);
        sequence.graph(Form { piece: None, rule: Rule::Greedy, keeps_logits: false })?;
        Ok(sequence.cache.bytes())
    }

    /// Those of the caches that suit a sequence of `length` that is to grow until `end`.
    fn capacities(&self, length: usize, end: usize) -> RangeInclusive<usize> {
        // A sequence that outgrows its short context must fill the cache, so that it is read again.
        let short = self.outline.short_context.filter(|&short| length <= short);
        let largest = short.unwrap_or(usize::MAX).min(self.max_length());
        let tokens = end.min(length.saturating_add(MOST_RESERVED)).max(LEAST_CAPACITY);
        tokens.checked_next_power_of_two().unwrap_or(tokens).min(largest)..=largest
    }

    fn request(&self, prompt: &[u32], generation: &Generation) -> Result<Request, String> {
        self.check_prompt(prompt)?;
        Ok(Request {
            tokens: prompt.into(),
            prompt_length: prompt.len(),
            end: prompt.len().saturating_add(generation.max_tokens).min(self.max_length()),
            generation: generation.clone(),
            rule: generation.rule()?,
            has_stopped: false,
        })
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<(), String> {
        let length = prompt.len();
        let context = self.max_length();
        let count = self.vocabulary_size();
        require!(length > 0, "the prompt has no tokens");
        require!(
            length < context,
            "the prompt has {length} tokens, which leaves no room in the model's context of \
             {context}"
        );
        let unknown = prompt.iter().find(|&&token| token as usize >= count);
        unknown.map_or(Ok(()), |token| {
            Err(format!("the prompt has token {token}, but the model has only {count}"))
        })
    }
}

impl Decoder {
    /// Starts a new sequence with the tokens of `prompt`. The result gives each token that follows
    /// as it is chosen.
    ///
    /// If the prompt goes on from the last sequence, as a conversation's next turn does, only the
    /// rest of it is read.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
    ) -> Result<Continuation<'_>> {
        let request = self.sequence.model.request(prompt, generation).map_err(Error::Input)?;
        self.sequence.sampler.set(generation)?;
        self.lanes = None;
        Ok(Continuation::new(self, request))
    }

    /// Continues many prompts at once, each with its own options. Under [`Numerics::Exact`], each
    /// gets the tokens that it gets alone.
    ///
    /// ```
    /// # use gradloom::models::{Generation, Model};
    /// # let config = r#"{"model_type": "gpt2", "vocab_size": 50, "n_embd": 24, "n_layer": 1}"#;
    /// # let mut decoder = Model::seeded(config, 0)?.decoder(&gradloom::Device::auto()?, Default::default())?;
    /// let (short, long) = (Generation::new(2), Generation::new(5).temperature(0.7));
    /// let replies = decoder.generate_batch([(vec![3, 1, 4], &short), (vec![15], &long)])?.finish()?;
    /// assert_eq!([replies[0].len(), replies[1].len()], [2, 5]);
    /// # Ok::<(), gradloom::Error>(())
    /// ```
    pub fn generate_batch<'g>(
        &mut self,
        prompts: impl IntoIterator<Item = (impl AsRef<[u32]>, &'g Generation)>,
    ) -> Result<Continuations<'_>> {
        let mut requests = Vec::new();
        for (number, (prompt, generation)) in prompts.into_iter().enumerate() {
            let request = match generation.keeps_logits {
                true => Err("a batch cannot keep logits".into()),
                false => self.sequence.model.request(prompt.as_ref(), generation),
            };
            requests.push(
                request.map_err(|cause| Error::Input(format!("sequence {number}: {cause}")))?,
            );
        }
        Ok(Continuations::new(self, requests))
    }

    /// Drops the caches after a failure. They may be lost, or hold values that are not finite.
    fn forget(&mut self) {
        self.lanes = None;
        self.sequence.replace_cache(0);
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("capacity", &self.sequence.cache.capacity)
            .finish_non_exhaustive()
    }
}
