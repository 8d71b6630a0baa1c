//! Autoregressive decoding: the prompt fills the KV cache in padded pieces (prefill), and each step
//! then adds one token.
//!
//! The last token and its position are parameters, like the cache, so a step takes no input and
//! compiles once.

mod continuation;
mod generation;

pub use continuation::Continuation;
pub use generation::Generation;

use super::Model;
use super::cache::{Cache, LONGEST_PIECE};
use super::pass::Pass;
use crate::DType::I32;
use crate::trace::require;
use crate::{Device, Error, Graph, Numerics, Outputs, Parameter, Program, Result, Tensor, trace};
use generation::{Rule, Sampler};
use std::collections::HashMap;
use std::fmt;

/// A cache holds a power of two of tokens from this, or else the model's whole context.
const LEAST_CAPACITY: usize = 128;
/// Attention reads the whole cache, so it starts with room for no more new tokens than this.
const MOST_RESERVED: usize = 1024;
/// A prompt goes in pieces, each padded to a power of two from this to [`LONGEST_PIECE`].
const SHORTEST_PIECE: usize = 16;

/// A language model on a device, with the cache for one sequence at a time. It keeps the programs
/// that it compiles.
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
    device: Device,
    numerics: Numerics,
    /// Those that use the present cache.
    programs: HashMap<Form, Program>,
}

/// What sets one program apart from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    /// The padded length of a piece of a prompt, or none for a step.
    piece: Option<usize>,
    rule: Rule,
    keeps_logits: bool,
}

/// All that lasts from run to run.
struct Sequence {
    model: Model,
    cache: Cache,
    sampler: Sampler,
    /// The token that was chosen last, which is not yet in the cache, and its position.
    token: Parameter,
    position: Parameter,
}

impl Model {
    /// A decoder for a language model. Nothing is compiled or allocated until it generates.
    pub fn decoder(&self, device: &Device, numerics: Numerics) -> Result<Decoder> {
        Ok(Decoder {
            sequence: Sequence::new(self, 0)?,
            device: device.clone(),
            numerics,
            programs: HashMap::new(),
        })
    }

    /// The memory that a decoder's cache takes for a sequence of this many tokens. An encoder has
    /// none.
    pub fn cache_bytes(&self, tokens: usize) -> Result<usize> {
        if !self.is_language_model() {
            return Ok(0);
        }
        let sequence = Sequence::new(self, self.capacity(tokens, tokens))?;
        sequence.graph(Form { piece: None, rule: Rule::Greedy, keeps_logits: false })?;
        Ok(sequence.cache.bytes())
    }

    /// That of a cache for a sequence of `length`, with room for `tokens` if it can be had.
    fn capacity(&self, length: usize, tokens: usize) -> usize {
        let rounded = tokens.max(LEAST_CAPACITY).checked_next_power_of_two().unwrap_or(tokens);
        rounded.min(self.largest_capacity(length))
    }

    /// A sequence that outgrows its short context must fill the cache, so that it is read again.
    fn largest_capacity(&self, length: usize) -> usize {
        let short = self.outline.short_context.filter(|&short| length <= short);
        short.unwrap_or(usize::MAX).min(self.max_length())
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

impl Sequence {
    fn new(model: &Model, capacity: usize) -> Result<Sequence> {
        if !model.is_language_model() {
            let kind = &model.config["model_type"];
            return Err(Error::Input(format!(
                "this {kind} model is an encoder or a classifier, and only a language model can \
                 generate"
            )));
        }
        let [token, position] = ["decoder/token", "decoder/position"]
            .map(|name| Parameter::new(name, Tensor::scalar(0)));
        Ok(Sequence {
            model: model.clone(),
            cache: Cache::new(capacity),
            sampler: Sampler::new()?,
            token,
            position,
        })
    }

    /// Takes in a piece of a prompt, or else the last token, and chooses the next.
    fn graph(&self, form: Form) -> Result<Graph> {
        trace(|t| {
            let (ids, start, count) = match form.piece {
                Some(length) => (
                    t.input("ids", I32, [1, length]),
                    t.input("start", I32, []),
                    Some(t.input("count", I32, [])),
                ),
                None => {
                    (t.parameter(&self.token).reshape([1, 1]), t.parameter(&self.position), None)
                }
            };
            let hidden = self.model.network.hidden(&Pass::after(&self.cache, ids, start, count));
            let last = count.map_or(hidden, |count| hidden.take(1, (count - 1).unsqueeze(0)));
            let logits = self.model.network.logits(last).flatten(0);
            let end = count.map_or_else(|| start + 1, |count| start + count);
            let token = self.sampler.choose(form.rule, logits, end);
            t.update(&self.token, token);
            t.update(&self.position, end);
            t.output("token", token);
            if form.keeps_logits {
                t.output("logits", logits);
            }
        })
    }
}

impl Decoder {
    /// Starts a new sequence with the tokens of `prompt`. The result gives each token that follows
    /// as it is chosen.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
    ) -> Result<Continuation<'_>> {
        let rule = self
            .sequence
            .model
            .check_prompt(prompt)
            .and(generation.rule())
            .map_err(Error::Input)?;
        let form = Form { piece: None, rule, keeps_logits: generation.keeps_logits };
        let end = prompt
            .len()
            .saturating_add(generation.max_tokens)
            .min(self.sequence.model.max_length());
        self.sequence.sampler.set(generation)?;
        Ok(Continuation::new(self, form, prompt, end, &generation.stop_tokens))
    }

    /// Makes sure of a cache for a sequence of `length` that is to grow until `end`.
    fn reserve(&mut self, length: usize, end: usize) {
        let Sequence { model, cache, .. } = &self.sequence;
        let capacity = model.capacity(length, end.min(length + MOST_RESERVED));
        if !(capacity..=model.largest_capacity(length)).contains(&cache.capacity) {
            self.replace_cache(capacity);
        }
    }

    fn replace_cache(&mut self, capacity: usize) {
        self.programs.clear();
        self.sequence.cache = Cache::new(capacity);
    }

    async fn program(&mut self, form: Form) -> Result<&Program> {
        if !self.programs.contains_key(&form) {
            let graph = self.sequence.graph(form)?;
            self.programs.insert(form, graph.compile_async(&self.device, self.numerics).await?);
        }
        Ok(&self.programs[&form])
    }

    /// Fills the cache with `tokens`, of which there is at least one, and chooses the next.
    async fn read(&mut self, form: Form, tokens: &[u32]) -> Result<Outputs> {
        let mut start = 0;
        loop {
            let count = LONGEST_PIECE.min(tokens.len() - start);
            let length = count.next_power_of_two().max(SHORTEST_PIECE);
            let mut ids =
                Vec::from_iter(tokens[start..start + count].iter().map(|&token| token as i32));
            ids.resize(length, 0);
            let ids = Tensor::new(&ids, [1, length])?;
            let numbers = [start, count].map(|own| Tensor::scalar(own as i32));
            let program = self.program(Form { piece: Some(length), ..form }).await?;
            let outputs = program
                .run_async([("ids", &ids), ("start", &numbers[0]), ("count", &numbers[1])])
                .await?;
            start += count;
            if start == tokens.len() {
                return Ok(outputs);
            }
        }
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("capacity", &self.sequence.cache.capacity)
            .finish_non_exhaustive()
    }
}
