//! Choosing a graph's kernels by cost: what is stored, in which order, and what shares a kernel.
//!
//! An e-graph holds the alternatives (`forms`). Each e-node is an op with a
//! [`Placement`](crate::partition::Placement), so one form for each class fixes both a graph and, through
//! [`partition`](crate::partition), its kernels (`fusion`).
//!
//! A kernel's time is no sum over its nodes, and a layout pays only if several values change
//! together. So neither egg's extractor nor an integer program can choose among the forms.
//! Extraction is a local search instead, which starts from the greedy partition:
//!
//! ```text
//! repeat a few times:
//!     the rules propose moves: other forms for a few classes          (`rules`, `moves`)
//!     try one move of each kind, and price the kernels that it changes (`trials`)
//!     make the moves that gain most and do not meet
//!     stop if there are none, or if the whole has hardly become cheaper
//! ```
//!
//! So the result is never worse than the greedy partition by the cost model. Limits count work, and
//! times are integers, so one cost model gives the same choices on every machine.

mod forms;
mod fusion;
mod moves;
mod recipe;
mod rules;
mod trials;

pub use recipe::Recipe;
pub use rules::{RULES, Rule};
pub use trials::Verdict;

use crate::partition::{Constraints, Region};
use crate::prepare;
use forms::{Change, Forms};
use fusion::{Fusion, Prices};
use gradloom_ir::Graph;
use indexmap::IndexMap;
use moves::Move;
use std::cmp::Reverse;
use trials::Trials;

/// The most rounds. A kernel takes part in one move a round, and few gain from more than four.
const ROUNDS: usize = 4;
/// A round that saves less than one part in so many of a run is the last, as later ones gain less.
const LEAST_GAIN: u64 = 400;

/// The nanoseconds that each of some regions adds to a run.
pub type CostModel<'m> = &'m dyn Fn(&[&Region]) -> Vec<u64>;

/// A move, with the verdict on its kind.
type Judged<'m> = (&'m Move, Verdict);

/// The result of [`fuse`].
#[derive(Clone, Debug)]
pub struct Fused {
    /// The new graph. It has every leaf of the old one, and its inputs in the same order.
    pub graph: Graph,
    /// Its regions, in an order in which they can run.
    pub regions: Vec<Region>,
    /// Each rule that shaped the graph, with the number of its moves.
    pub fired: Vec<(&'static str, usize)>,
}

/// The cheapest kernels for `graph` that the search finds with `rules`.
pub fn fuse(graph: &Graph, constraints: Constraints, rules: &[&Rule], model: CostModel) -> Fused {
    search(graph, constraints, rules, model).0
}

/// The same, with the moves that lead there.
pub fn search(
    graph: &Graph,
    constraints: Constraints,
    rules: &[&Rule],
    model: CostModel,
) -> (Fused, Recipe) {
    let mut recipe = Recipe::default();
    let mut forms = Forms::new(graph, constraints);
    let mut prices = Prices::new(model);
    let mut trials = Trials::default();
    let mut fusion = prices.of(forms.greedy(), constraints);
    let mut made: Vec<(Change, Verdict)> = Vec::new();
    // The moves that the last round has judged and not made, each by a class that it would switch.
    let mut lost: Vec<(egg::Id, Verdict)> = Vec::new();
    let mut fired: IndexMap<&'static str, usize> = IndexMap::new();

    for _ in 0..ROUNDS {
        let moves = rules::propose(rules, &fusion);
        trials.run(&moves, &fusion, &mut forms, &mut prices);
        let (winners, losers) = select(&moves, &trials, &fusion);
        let by_class = |&(own, verdict): &Judged<'_>| (fusion.class(own.switched[0]), verdict);
        lost = losers.iter().map(by_class).collect();
        if winners.is_empty() {
            break;
        }
        let changes = Vec::from_iter(winners.iter().map(|(own, _)| forms.add(own, &fusion)));
        let next = prices.of(forms.extract(&fusion, &changes), constraints);
        let gain = fusion.nanoseconds().saturating_sub(next.nanoseconds());
        if gain == 0 {
            lost.extend(winners.iter().map(by_class));
            break;
        }
        recipe.add_round(&moves, winners.iter().map(|&(own, _)| own));
        for (change, (_, verdict)) in changes.into_iter().zip(winners) {
            forms.choose(&change);
            made.push((change, verdict));
            *fired.entry(verdict.rule).or_default() += 1;
        }
        fusion = next;
        if gain < fusion.nanoseconds() / LEAST_GAIN {
            break;
        }
    }

    recipe.kept_bytes = fusion.kept_bytes();
    let verdicts = verdicts(&fusion, &made, &lost);
    let Fusion { graph, mut regions, .. } = fusion;
    regions.iter_mut().zip(verdicts).for_each(|(region, own)| region.verdicts = own);
    (Fused { graph, regions, fired: fired.into_iter().collect() }, recipe)
}

/// The moves to make, the best first, and the others that have been judged.
///
/// A move is made if it pays, changes no region that a better one does, and keeps what is prepared
/// within the budget.
fn select<'m>(
    moves: &'m [Move],
    trials: &Trials,
    fusion: &Fusion,
) -> (Vec<Judged<'m>>, Vec<Judged<'m>>) {
    let judged = moves.iter().filter_map(|own| Some((own, trials.verdict(own)?)));
    let (mut paying, mut losers): (Vec<_>, Vec<_>) =
        judged.partition(|(_, verdict)| verdict.pays());
    paying.sort_by_key(|(_, verdict)| Reverse(verdict.without - verdict.with));

    let mut winners = Vec::new();
    let mut is_changed = vec![false; fusion.regions.len()];
    let mut room = prepare::budget(&fusion.graph).saturating_sub(fusion.kept_bytes());
    for (own, verdict) in paying {
        if verdict.kept_bytes > room || own.changed.iter().any(|&region| is_changed[region]) {
            losers.push((own, verdict));
            continue;
        }
        room -= verdict.kept_bytes;
        own.changed.iter().for_each(|&region| is_changed[region] = true);
        winners.push((own, verdict));
    }
    (winners, losers)
}

/// [`Region::verdicts`] for each region.
fn verdicts(
    fusion: &Fusion,
    made: &[(Change, Verdict)],
    lost: &[(egg::Id, Verdict)],
) -> Vec<Vec<Verdict>> {
    let mut verdicts = vec![Vec::new(); fusion.regions.len()];
    let mut note = |region: usize, verdict: Verdict| {
        if !verdicts[region].contains(&verdict) {
            verdicts[region].push(verdict);
        }
    };
    for (change, verdict) in made {
        for region in fusion.homes_of_change(change) {
            note(region, Verdict { is_made: true, ..*verdict });
        }
    }
    // A move that changes no kernel is no alternative.
    for &(class, verdict) in lost.iter().filter(|(_, own)| own.with + own.without > 0) {
        fusion.homes_of_class(class).iter().for_each(|&region| note(region, verdict));
    }
    verdicts
}
