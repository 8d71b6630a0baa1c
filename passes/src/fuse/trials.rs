//! Finding what each kind of move gains.
//!
//! Only the partitioner knows which kernels a move leads to, so a trial partitions the whole graph.
//! Moves whose footprints lie apart are tried in one *batch*, and each is then priced by the
//! kernels that changed around it. A model's layers repeat, so one move stands for all of its kind,
//! and different kinds can be tried in different layers at once.

use super::forms::{Change, Forms};
use super::fusion::{Fusion, Prices};
use super::moves::Move;
use super::rules::Margin;
use gradloom_ir::total_bytes;
use indexmap::{IndexMap, IndexSet};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The most batches in a round, which keeps planning linear in the graph.
const BATCHES: usize = 8;
/// A clear saving is one part in so many of the kernels that a move changes. Less is within the cost
/// model's error.
const MARGIN: u64 = 25;
/// A kind is worth a trial if its moves together change one part in so many of a run.
const LEAST_STAKE: u64 = 1000;

/// What the cost model expects of a move. Times are those of the kernels that it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The rule that proposed it.
    pub rule: &'static str,
    /// The nanoseconds with the move.
    pub with: u64,
    /// The nanoseconds without it.
    pub without: u64,
    /// The bytes that it adds to what is prepared and kept.
    pub kept_bytes: usize,
    /// Whether it is part of the plan.
    pub is_made: bool,
    pub(super) margin: Margin,
}

impl Verdict {
    /// Whether it saves enough to be worth making.
    pub fn pays(&self) -> bool {
        let margin = match self.margin {
            Margin::Clear => self.without / MARGIN,
            Margin::Any => 0,
        };
        self.with < self.without - margin
    }
}

/// The verdict on each kind of move that has been tried.
#[derive(Default)]
pub(super) struct Trials {
    verdicts: FxHashMap<u64, Verdict>,
}

impl Trials {
    pub fn verdict(&self, proposal: &Move) -> Option<Verdict> {
        self.verdicts.get(&proposal.kind).copied()
    }

    /// Tries the kinds among `moves` that are new.
    pub fn run(&mut self, moves: &[Move], before: &Fusion, forms: &mut Forms, prices: &mut Prices) {
        let batches = self.batches(moves, before);
        let add =
            |batch: &Vec<&Move>| Vec::from_iter(batch.iter().map(|own| forms.add(own, before)));
        let changes = Vec::from_iter(batches.iter().map(add));
        let changed =
            |own: &Vec<Change>| Fusion::new(forms.extract(before, own), before.constraints);
        let mut results: Vec<Fusion> = changes.par_iter().map(changed).collect();
        prices.assign(&mut results);
        // Each thread frees the result that it has judged, which takes as long again.
        let judged =
            (&batches, &changes, results).into_par_iter().map(|(batch, changes, after)| {
                let verdict =
                    |(own, change): (&&Move, _)| (own.kind, judge(own, change, before, &after));
                Vec::from_iter(batch.iter().zip(changes).map(verdict))
            });
        self.verdicts.extend(judged.collect::<Vec<_>>().concat());
    }

    /// One move of each new kind, in the first batch that has room for it. The kinds with most at
    /// stake go first.
    fn batches<'m>(&self, moves: &'m [Move], fusion: &Fusion) -> Vec<Vec<&'m Move>> {
        let mut kinds: IndexMap<u64, (u64, Vec<&Move>)> = IndexMap::new();
        for own in moves.iter().filter(|own| self.verdict(own).is_none()) {
            let (stake, instances) = kinds.entry(own.kind).or_default();
            *stake += own.changed.iter().map(|&region| fusion.prices[region]).sum::<u64>();
            instances.push(own);
        }
        let least = fusion.nanoseconds() / LEAST_STAKE;
        kinds.retain(|_, (stake, _)| *stake >= least);
        kinds.sort_by_cached_key(|_, (stake, _)| Reverse(*stake));

        let mut batches = vec![Vec::new(); BATCHES];
        // For each region, a bit for each batch in which a move has it.
        let mut taken = vec![0u32; fusion.regions.len()];
        for (_, instances) in kinds.into_values() {
            let first_free = |own: &'m Move| {
                let busy = own.footprint.iter().fold(0, |busy, &region| busy | taken[region]);
                (busy.trailing_ones() as usize, own)
            };
            let placed = instances.into_iter().map(first_free).min_by_key(|&(batch, _)| batch);
            if let Some((batch, own)) = placed.filter(|&(batch, _)| batch < BATCHES) {
                own.footprint.iter().for_each(|&region| taken[region] |= 1 << batch);
                batches[batch].push(own);
            }
        }
        batches.retain(|batch| !batch.is_empty());
        batches
    }
}

/// The verdict on a move that, among others, leads from `before` to `after`.
fn judge(proposal: &Move, change: &Change, before: &Fusion, after: &Fusion) -> Verdict {
    let (mut old, mut new) = same_work(proposal, change, before, after);
    let kept_before = total_bytes(old.iter().map(|&region| before.kept_by(region)));
    let kept_after = total_bytes(new.iter().map(|&region| after.kept_by(region)));
    old.retain(|&region| {
        let twin = new.iter().position(|&at| after.signatures[at] == before.signatures[region]);
        twin.map(|at| new.swap_remove_index(at)).is_none()
    });
    Verdict {
        rule: proposal.rule,
        with: new.iter().map(|&region| after.prices[region]).sum(),
        without: old.iter().map(|&region| before.prices[region]).sum(),
        kept_bytes: kept_after.saturating_sub(kept_before),
        is_made: false,
        margin: proposal.margin,
    }
}

/// The regions around a move, before and after it, that do the same work. Whatever a region of
/// either set computes is computed in the other set, if it is needed there at all.
fn same_work(
    proposal: &Move,
    change: &Change,
    before: &Fusion,
    after: &Fusion,
) -> (IndexSet<usize>, IndexSet<usize>) {
    let counterparts = |own: &Fusion, region: usize, other: &Fusion| {
        let work = own.work(region);
        Vec::from_iter(work.flat_map(|id| other.homes_of_class(own.class(id))).copied())
    };
    let mut old = IndexSet::<usize>::from_iter(proposal.footprint.iter().copied());
    let mut new = IndexSet::<usize>::from_iter(after.homes_of_change(change));
    let (mut old_seen, mut new_seen) = (0, 0);
    loop {
        if let Some(&region) = old.get_index(old_seen) {
            new.extend(counterparts(before, region, after));
            old_seen += 1;
        } else if let Some(&region) = new.get_index(new_seen) {
            old.extend(counterparts(after, region, before));
            new_seen += 1;
        } else {
            return (old, new);
        }
    }
}
