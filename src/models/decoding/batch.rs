//! Decoding many sequences at once, with continuous batching: a lane whose sequence ends takes the
//! next one that waits.
//!
//! Sequences share lanes if one program suits them. Others wait until the lanes are empty, and so
//! does one that outgrows its lane, which is then read again into a larger one.

use super::generation::Rule;
use super::lanes::{Lanes, Layout, Occupant};
use super::sequence::{Form, chosen};
use super::{Decoder, Generation};
use crate::backend::waiting::block;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::fmt;

/// So many sequences take little longer than one on a large GPU, and their caches fit beside a
/// model.
const USUAL_LANES: usize = 32;

/// The tokens that [`Decoder::generate_batch`] writes, each with the number of its sequence. An
/// error is the last item.
#[must_use = "no token is chosen until it is asked for"]
pub struct Continuations<'d> {
    decoder: &'d mut Decoder,
    requests: Vec<Request>,
    most_lanes: usize,
    /// The numbers of the sequences that have no lane yet.
    waiting: VecDeque<usize>,
    layout: Option<Layout>,
    /// The number of the sequence in each lane.
    occupants: Vec<Option<usize>>,
    /// The tokens that have been chosen and not yet given.
    ready: VecDeque<(usize, u32)>,
    has_failed: bool,
}

/// One sequence.
pub(super) struct Request {
    /// The prompt, and the tokens that have been chosen.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// The length at which they end.
    pub end: usize,
    pub generation: Generation,
    pub rule: Rule,
    pub has_stopped: bool,
}

impl<'d> Continuations<'d> {
    pub(super) fn new(decoder: &'d mut Decoder, requests: Vec<Request>) -> Continuations<'d> {
        let has_room = |&number: &usize| requests[number].tokens.len() < requests[number].end;
        Continuations {
            decoder,
            waiting: (0..requests.len()).filter(has_room).collect(),
            requests,
            most_lanes: USUAL_LANES,
            layout: None,
            occupants: Vec::new(),
            ready: VecDeque::new(),
            has_failed: false,
        }
    }

    /// Decodes at most `count` sequences at a time, in place of 32. Each has a cache of its own.
    /// With zero, the next item is an error.
    pub fn at_once(self, count: usize) -> Continuations<'d> {
        Continuations { most_lanes: count, ..self }
    }

    /// Whether a sequence has come to a stop token, as opposed to running out of room.
    pub fn has_stopped(&self, sequence: usize) -> bool {
        self.requests.get(sequence).is_some_and(|request| request.has_stopped)
    }

    /// Decodes to the end, and gives all the tokens that follow each prompt.
    pub fn finish(&mut self) -> Result<Vec<Vec<u32>>> {
        self.try_for_each(|token| token.map(drop))?;
        if self.has_failed {
            return Err(Error::Input("the batch has failed, so its replies are not whole".into()));
        }
        Ok(self.requests.iter().map(|own| own.tokens[own.prompt_length..].into()).collect())
    }

    /// Starts a sequence that waits, or else takes a step. It says whether there was anything to
    /// do.
    fn advance(&mut self) -> Result<bool> {
        if self.most_lanes == 0 && !self.has_failed {
            return Err(Error::Input("`at_once` needs at least one sequence".into()));
        }
        let is_idle = self.occupants.iter().all(Option::is_none);
        if is_idle && self.next_to_start().is_none() {
            let Some(&first) = self.waiting.front() else { return Ok(false) };
            self.lay_out(first);
        }
        match self.next_to_start() {
            Some((position, lane)) => self.start(position, lane)?,
            None => self.step()?,
        }
        Ok(true)
    }

    /// Whether a sequence may have a lane of this `capacity` in a step that chooses by this `rule`.
    fn suits(&self, number: usize, rule: Rule, capacity: usize) -> bool {
        let Request { tokens, end, rule: own, .. } = &self.requests[number];
        *own == rule
            && self.decoder.sequence.model.capacities(tokens.len(), *end).contains(&capacity)
    }

    /// Chooses the lanes for the sequence `first` and for as many others as can share them.
    fn lay_out(&mut self, first: usize) {
        let (rule, model) = (self.requests[first].rule, &self.decoder.sequence.model);
        let least = |&number: &usize| {
            *model.capacities(self.requests[number].tokens.len(), self.requests[number].end).start()
        };
        // Only those that start now count, so that a long one far behind makes no lane larger.
        let alike = self.waiting.iter().filter(|&&number| self.requests[number].rule == rule);
        let capacities = alike.take(self.most_lanes).map(least);
        let capacities = capacities.filter(|&capacity| self.suits(first, rule, capacity));
        let capacity = capacities.max().expect("the first suits its own");
        let count = self.waiting.iter().filter(|&&own| self.suits(own, rule, capacity)).count();
        // Similar counts share a program.
        let lanes = count.next_power_of_two().min(self.most_lanes);
        self.layout = Some(Layout { lanes, capacity, rule });
        self.occupants = vec![None; lanes];
    }

    /// The position of a sequence that waits, and a lane that is free for it.
    fn next_to_start(&self) -> Option<(usize, usize)> {
        let Layout { capacity, rule, .. } = self.layout?;
        let lane = self.occupants.iter().position(Option::is_none)?;
        Some((self.waiting.iter().position(|&number| self.suits(number, rule, capacity))?, lane))
    }

    fn start(&mut self, position: usize, lane: usize) -> Result<()> {
        let number = self.waiting.remove(position).expect("it waits");
        let layout = self.layout.expect("there are lanes");
        let Request { tokens, generation, .. } = &self.requests[number];
        let Decoder { sequence, lanes } = &mut *self.decoder;
        if sequence.cache.capacity != layout.capacity {
            sequence.replace_cache(layout.capacity);
        }
        lanes.take_if(|own| own.layout != layout || !own.serves(sequence));
        sequence.sampler.set(generation)?;
        let form = Form { piece: None, rule: layout.rule, keeps_logits: false };
        let (outputs, _) = block(sequence.read(form, tokens))?;
        let lanes = match lanes {
            Some(lanes) => lanes,
            None => lanes.insert(Lanes::new(sequence, layout)?),
        };
        lanes.adopt(lane)?;
        self.occupants[lane] = Some(number);
        self.append(lane, outputs.get("token")?.to_scalar()?)
    }

    fn step(&mut self) -> Result<()> {
        let occupant = |number: usize| {
            let Request { tokens, generation, .. } = &self.requests[number];
            Occupant { tokens, generation }
        };
        let occupants = Vec::from_iter(self.occupants.iter().map(|number| number.map(occupant)));
        let tokens =
            self.decoder.lanes.as_ref().expect("a sequence has started").step(&occupants)?;
        tokens.into_iter().enumerate().try_for_each(|(lane, token)| self.append(lane, token))
    }

    /// Gives `token` to the sequence in a lane, if there is one, and frees the lane if that is done
    /// with it.
    fn append(&mut self, lane: usize, token: i32) -> Result<()> {
        let Some(number) = self.occupants[lane] else { return Ok(()) };
        let request = &mut self.requests[number];
        let token = chosen(token, request.tokens.len())?;
        request.has_stopped = request.generation.stop_tokens.contains(&token);
        if !request.has_stopped {
            request.tokens.push(token);
            self.ready.push_back((number, token));
        }
        let length = request.tokens.len();
        if request.has_stopped || length >= request.end {
            self.occupants[lane] = None;
        } else if self.layout.is_some_and(|layout| length > layout.capacity) {
            self.occupants[lane] = None;
            self.waiting.push_back(number);
        }
        Ok(())
    }
}

impl Iterator for Continuations<'_> {
    type Item = Result<(usize, u32)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            match self.advance() {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => {
                    self.has_failed = true;
                    self.waiting.clear();
                    self.occupants.clear();
                    self.ready.clear();
                    self.decoder.forget();
                    return Some(Err(error));
                }
            }
        }
        self.ready.pop_front().map(Ok)
    }
}

impl fmt::Debug for Continuations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Continuations")
            .field("sequences", &self.requests.len())
            .finish_non_exhaustive()
    }
}
