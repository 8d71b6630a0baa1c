//! A cache for several sequences side by side, and the step that adds a token to each.
//!
//! A prompt is read by itself, and what that leaves is copied into a *lane* of this cache. So each
//! sequence has its own positions, and no prompt is padded to another's length.

use super::generation::{Generation, Rule, choose};
use super::sequence::Sequence;
use crate::DType::{F32, I32, U32};
use crate::models::cache::Cache;
use crate::models::pass::Pass;
use crate::{Program, Result, Tensor, trace};

/// What sets the programs of one batch apart from those of another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub lanes: usize,
    /// The most tokens in a lane.
    pub capacity: usize,
    pub rule: Rule,
}

pub(super) struct Lanes {
    pub layout: Layout,
    step: Program,
    adopt: Program,
    /// The cache that `adopt` copies from.
    source: Cache,
}

/// A sequence in a lane, as a step needs it.
pub(super) struct Occupant<'a> {
    /// All but the last are in the lane.
    pub tokens: &'a [u32],
    pub generation: &'a Generation,
}

impl Lanes {
    /// Lanes that adopt what `sequence` has read. Its cache has the layout's capacity, and is not
    /// empty.
    pub fn new(sequence: &Sequence, layout: Layout) -> Result<Lanes> {
        let Sequence { model, device, numerics, cache: source, .. } = sequence;
        let Layout { lanes, capacity, rule } = layout;
        let cache = Cache::new("lanes", capacity, *numerics);
        let step = trace(|t| {
            let ids = t.input("ids", I32, [lanes, 1]);
            let starts = t.input("starts", I32, [lanes]);
            let numbers = t.input("numbers", F32, [lanes, 3]);
            let keys = t.input("keys", U32, [lanes, 2]);
            let hidden = model.network.hidden(&Pass::after(&cache, ids, starts, None));
            let logits = model.network.logits(hidden).squeeze(1);
            let tokens = t
                .vmap([logits, starts + 1, numbers, keys], |[logits, position, numbers, key]| {
                    choose(rule, logits, position, numbers, key)
                });
            t.output("tokens", tokens);
        })?;
        let adopt = trace(|t| cache.adopt(source, t.input("lane", I32, [1])))?;
        let (step, adopt) = (step.compile(device, *numerics)?, adopt.compile(device, *numerics)?);
        Ok(Lanes { layout, step, adopt, source: source.clone() })
    }

    /// Whether it can adopt what `sequence` reads.
    pub fn serves(&self, sequence: &Sequence) -> bool {
        self.source.is(&sequence.cache)
    }

    /// Copies the sequence that was read last into a lane.
    pub fn adopt(&self, lane: usize) -> Result<()> {
        self.adopt.run([("lane", &Tensor::new(&[lane as i32], [1])?)]).map(drop)
    }

    /// Each lane's next token, which is negative if its logits are not finite. An empty lane takes
    /// a first token, which costs least.
    pub fn step(&self, occupants: &[Option<Occupant<'_>>]) -> Result<Vec<i32>> {
        let idle = Occupant { tokens: &[0], generation: &Generation::new(0).temperature(1.0) };
        let all = || occupants.iter().map(|own| own.as_ref().unwrap_or(&idle));
        let lanes = self.layout.lanes;
        let starts = Vec::from_iter(all().map(|own| own.tokens.len() as i32 - 1));
        let ids = Vec::from_iter(all().map(|own| own.tokens[own.tokens.len() - 1] as i32));
        let numbers = Vec::from_iter(all().flat_map(|own| own.generation.numbers()));
        let keys = Vec::from_iter(all().flat_map(|own| own.generation.key()));
        let outputs = self.step.run([
            ("ids", &Tensor::new(&ids, [lanes, 1])?),
            ("starts", &Tensor::new(&starts, [lanes])?),
            ("numbers", &Tensor::new(&numbers, [lanes, 3])?),
            ("keys", &Tensor::new(&keys, [lanes, 2])?),
        ])?;
        outputs.get("tokens")?.to_vec()
    }
}
