//! The moves that one search has made, to be made again on a graph that differs only in its lengths.
//!
//! That spares the trials and the prices, which are most of the search. And both graphs then get the
//! same kernels, where the cost model might have wavered between two choices.

use super::forms::Forms;
use super::fusion::Fusion;
use super::moves::Move;
use super::{Fused, Rule, rules};
use crate::partition::Constraints;
use crate::prepare;
use gradloom_ir::{Graph, Id};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;

/// What a search has decided.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// The moves of each round, in order.
    rounds: Vec<Vec<Choice>>,
    /// What was prepared in the end. The search keeps that to the budget only by its estimates.
    pub(super) kept_bytes: usize,
}

/// A move, in terms that no length changes.
#[derive(Clone, Debug)]
struct Choice {
    rule: &'static str,
    switched: Vec<Id>,
    /// Its position among the proposals that agree in those.
    variant: usize,
}

/// The proposals by their rule and the nodes that they switch.
type Variants<'m> = FxHashMap<(&'static str, &'m [Id]), Vec<&'m Move>>;

fn variants(proposed: &[Move]) -> Variants<'_> {
    let mut variants = Variants::default();
    proposed
        .iter()
        .for_each(|own| variants.entry((own.rule, &own.switched)).or_default().push(own));
    variants
}

impl Recipe {
    /// Adds a round in which some of the `proposed` moves were `made`.
    pub(super) fn add_round<'m>(
        &mut self,
        proposed: &[Move],
        made: impl Iterator<Item = &'m Move>,
    ) {
        let variants = variants(proposed);
        let choice = |own: &Move| {
            let alike = &variants[&(own.rule, &own.switched[..])];
            let variant = alike.iter().take_while(|&&other| !std::ptr::eq(other, own)).count();
            Choice { rule: own.rule, switched: own.switched.clone(), variant }
        };
        self.rounds.push(made.map(choice).collect());
    }

    /// The kernels of `graph` after these moves, if a search could have made them all.
    ///
    /// Each is one that a rule proposes for `graph` itself, so the result is right for any graph.
    pub fn follow(
        &self,
        graph: &Graph,
        constraints: Constraints,
        rules: &[&Rule],
    ) -> Option<Fused> {
        let mut forms = Forms::new(graph, constraints);
        let mut fusion = Fusion::new(forms.greedy(), constraints);
        let mut fired: IndexMap<&'static str, usize> = IndexMap::new();
        for round in &self.rounds {
            let is_needed = |rule: &&Rule| round.iter().any(|choice| choice.rule == rule.name);
            let needed = Vec::from_iter(rules.iter().copied().filter(is_needed));
            let proposed = rules::propose(&needed, &fusion);
            let variants = variants(&proposed);

            let mut changes = Vec::new();
            let mut is_changed = vec![false; fusion.regions.len()];
            for Choice { rule, switched, variant } in round {
                let own = variants.get(&(*rule, &switched[..]))?.get(*variant)?;
                if own
                    .changed
                    .iter()
                    .any(|&region| std::mem::replace(&mut is_changed[region], true))
                {
                    return None;
                }
                changes.push(forms.add(own, &fusion));
                *fired.entry(rule).or_default() += 1;
            }
            fusion = Fusion::new(forms.extract(&fusion, &changes), constraints);
            changes.iter().for_each(|change| forms.choose(change));
        }
        let budget = prepare::budget(&fusion.graph).max(self.kept_bytes);
        let is_within_budget = fusion.kept_bytes() <= budget;
        let Fusion { graph, regions, .. } = fusion;
        is_within_budget.then(|| Fused { graph, regions, fired: fired.into_iter().collect() })
    }
}
