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
    margin: Margin,
    propose: fn(&mut Proposals<'_>),
}

/// What the cost model must expect a move to save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Margin {
    /// More than its own error, as the move trades one cost for another.
    Clear,
    /// Anything, as the move leaves the same kernels with less to do.
    Any,
}

macro_rules! rules {
    ($($name:literal $group:literal $fidelity:ident $margin:ident $propose:path;)*) => {
        &[$(Rule {
            name: $name,
            group: $group,
            fidelity: $fidelity,
            margin: Margin::$margin,
            propose: $propose,
        }),*]
    };
}

/// All rules.
pub const RULES: &[Rule] = rules! {
    "recompute"         "fusion"    BitExact Clear placement::recompute;
    "separate-epilogue" "fusion"    BitExact Clear placement::separate_epilogue;
    "share-statistics"  "fusion"    BitExact Clear statistics::share_statistics;
    "before-broadcast"  "layout"    BitExact Any   narrowing::before_broadcast;
    "pack-operand"      "layout"    BitExact Clear packing::pack_operands;
    "store-transposed"  "layout"    BitExact Clear reorder::store_transposed;
    "channels-last"     "layout"    Envelope Clear channels::channels_last;
    "sibling-dots"      "siblings"  BitExact Clear siblings::join;
    "ride-along"        "siblings"  BitExact Clear riding::ride_along;
    "round-factors"     "precision" Rounded  Clear rounding::round_factors;
};

/// The moves of `rules` that the postures of the kernels that they change admit.
pub(super) fn propose(rules: &[&Rule], fusion: &Fusion) -> Vec<Move> {
    let of_rule = |rule: &&Rule| {
        let mut proposals =
            Proposals { fusion, rule: rule.name, margin: rule.margin, moves: Vec::new() };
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
