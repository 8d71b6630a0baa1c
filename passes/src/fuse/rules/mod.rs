//! The rules that propose moves. Each looks at the kernels as they are, and need not know whether
//! its moves pay.

mod channels;
mod narrowing;
mod packing;
mod placement;
mod product;
mod reorder;
mod riding;
mod rounding;
mod siblings;
mod statistics;

use super::fusion::Fusion;
use super::moves::{Move, Proposals};
use crate::rewrite::Fidelity::{self, BitExact, Envelope, Rounded};
use rayon::prelude::*;

/// One way to change a graph's kernels.
#[derive(Debug)]
pub struct Rule {
    /// Its name in plans.
    pub name: &'static str,
    /// The group of choices that it belongs to.
    pub group: &'static str,
    /// How close its results stay.
    pub fidelity: Fidelity,
    propose: fn(&mut Proposals<'_>),
}

macro_rules! rules {
    ($($name:literal $group:literal $fidelity:ident $propose:path;)*) => {
        &[$(Rule { name: $name, group: $group, fidelity: $fidelity, propose: $propose }),*]
    };
}

/// All rules.
pub const RULES: &[Rule] = rules! {
    "recompute"         "fusion"   BitExact placement::recompute;
    "separate-epilogue" "fusion"   BitExact placement::separate_epilogue;
    "share-statistics"  "fusion"   BitExact statistics::share_statistics;
    "before-broadcast"  "layout"   BitExact narrowing::before_broadcast;
    "pack-operand"      "layout"   BitExact packing::pack_operands;
    "store-transposed"  "layout"   BitExact reorder::store_transposed;
    "channels-last"     "layout"   Envelope channels::channels_last;
    "sibling-dots"      "siblings" BitExact siblings::join;
    "ride-along"        "siblings" BitExact riding::ride_along;
    "round-factors"     "precision" Rounded rounding::round_factors;
};

/// The moves of `rules` that the postures of the kernels that they change admit.
pub(super) fn propose(rules: &[&Rule], fusion: &Fusion) -> Vec<Move> {
    let of_rule = |rule: &&Rule| {
        let mut proposals = Proposals { fusion, rule: rule.name, moves: Vec::new() };
        (rule.propose)(&mut proposals);
        proposals.moves.retain(|own| {
            own.switched.iter().map(|&id| &fusion.graph[id]).all(|node| {
                let posture = node.numerics.unwrap_or(fusion.constraints.numerics);
                posture.admits(rule.fidelity.error(node.ty.dtype.accumulator()))
            })
        });
        proposals.moves
    };
    rules.par_iter().flat_map_iter(of_rule).collect()
}
