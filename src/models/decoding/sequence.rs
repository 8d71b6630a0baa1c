//! One sequence in a cache: the programs that read a prompt into it in padded pieces (prefill), and
//! the one that takes a step.
//!
//! The last token and its position are parameters, like the cache, so a step takes no input and
//! compiles once.

use super::generation::{Rule, Sampler};
use crate::DType::I32;
use crate::models::Model;
use crate::models::cache::{Cache, LONGEST_PIECE};
use crate::models::pass::Pass;
use crate::parameter::Version;
use crate::{Device, Error, Graph, Numerics, Outputs, Parameter, Program, Result, Tensor, trace};
use std::collections::HashMap;

/// A prompt goes in pieces, each padded to a power of two from this to [`LONGEST_PIECE`].
const SHORTEST_PIECE: usize = 16;

/// What sets one program apart from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    /// The padded length of a piece of a prompt, or none for a step.
    pub piece: Option<usize>,
    pub rule: Rule,
    pub keeps_logits: bool,
}

/// All that lasts from run to run.
pub(super) struct Sequence {
    pub model: Model,
    pub device: Device,
    pub numerics: Numerics,
    pub cache: Cache,
    pub sampler: Sampler,
    pub history: History,
    /// The token that was chosen last, which is not yet in the cache, and its position.
    token: Parameter,
    position: Parameter,
    /// Those that use the present cache.
    programs: HashMap<Form, Program>,
}

/// What a cache was filled from, so that a later prompt can go on from there.
#[derive(Default)]
pub(super) struct History {
    /// The first tokens in the cache.
    pub tokens: Vec<u32>,
    /// Whether it is known to have no others.
    pub is_whole: bool,
    /// The model's parameters, and the latest of their versions at that time.
    weights: Vec<Parameter>,
    version: Version,
}

impl History {
    fn latest_version(&self) -> Version {
        self.weights.iter().map(|weight| weight.lock().version()).max().unwrap_or_default()
    }

    /// How many of the first tokens of `prompt` need not be read into `cache` again.
    ///
    /// A prompt that adds nothing is read anew, so that repeating a first prompt repeats its bits.
    fn reusable(&self, prompt: &[u32], cache: &Cache) -> usize {
        let common = self.tokens.iter().zip(prompt).take_while(|(old, new)| old == new).count();
        let goes_on = self.is_whole && common == self.tokens.len();
        let is_sound = (goes_on || cache.can_rewind()) && self.latest_version() == self.version;
        if is_sound && common < prompt.len() { common } else { 0 }
    }
}

impl Sequence {
    pub fn new(model: &Model, device: &Device, numerics: Numerics) -> Result<Sequence> {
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
            device: device.clone(),
            numerics,
            cache: Cache::new("cache", 0, numerics),
            sampler: Sampler::new()?,
            history: History::default(),
            token,
            position,
            programs: HashMap::new(),
        })
    }

    /// Makes sure of a cache for a sequence of `length` that is to grow until `end`.
    pub fn reserve(&mut self, length: usize, end: usize) {
        let capacities = self.model.capacities(length, end);
        if !capacities.contains(&self.cache.capacity) {
            self.replace_cache(*capacities.start());
        }
    }

    pub fn replace_cache(&mut self, capacity: usize) {
        self.programs.clear();
        self.history = History::default();
        self.cache = Cache::new("cache", capacity, self.numerics);
    }

    /// Takes in a piece of a prompt, or else the last token, and chooses the next.
    pub fn graph(&self, form: Form) -> Result<Graph> {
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

    pub async fn program(&mut self, form: Form) -> Result<&Program> {
        if !self.programs.contains_key(&form) {
            let graph = self.graph(form)?;
            if self.programs.is_empty() {
                self.history.weights =
                    graph.parameters().filter(|own| self.is_weight(own)).cloned().collect();
            }
            self.programs.insert(form, graph.compile_async(&self.device, self.numerics).await?);
        }
        Ok(&self.programs[&form])
    }

    fn is_weight(&self, parameter: &Parameter) -> bool {
        let mut own = self.sampler.parameters().into_iter().chain([&self.token, &self.position]);
        !own.any(|own| own.is(parameter)) && !self.cache.holds(parameter)
    }

    /// Brings the cache up to `tokens`, of which there is at least one, and chooses the next. It
    /// also gives how many of them were there already.
    pub async fn read(&mut self, form: Form, tokens: &[u32]) -> Result<(Outputs, usize)> {
        let reused = self.history.reusable(tokens, &self.cache);
        self.history.tokens.truncate(reused);
        self.history.is_whole = false;
        let mut last = None;
        for start in (reused..tokens.len()).step_by(LONGEST_PIECE) {
            let count = LONGEST_PIECE.min(tokens.len() - start);
            let length = count.next_power_of_two().max(SHORTEST_PIECE);
            let mut ids =
                Vec::from_iter(tokens[start..start + count].iter().map(|&token| token as i32));
            ids.resize(length, 0);
            let ids = Tensor::new(&ids, [1, length])?;
            let numbers = [start, count].map(|own| Tensor::scalar(own as i32));
            let form = Form { piece: Some(length), ..form };
            self.program(form).await?;
            if start == 0 {
                self.history.version = self.history.latest_version();
            }
            let inputs = [("ids", &ids), ("start", &numbers[0]), ("count", &numbers[1])];
            last = Some(self.programs[&form].run_async(inputs).await?);
        }
        self.history.tokens = tokens.into();
        self.history.is_whole = true;
        Ok((last.expect("a prompt's last token is always read"), reused))
    }
}

/// The token that a run has chosen after `length` others.
pub(super) fn chosen(token: i32, length: usize) -> Result<u32> {
    u32::try_from(token).map_err(|_| {
        Error::Input(format!("the model's logits after {length} tokens are not finite"))
    })
}
