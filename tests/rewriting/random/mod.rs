//! Properties of seeded random graphs. `GRADLOOM_SEEDS=1000..5000` tries those seeds instead.

mod cpu;
mod devices;
pub(super) mod dice;
mod export;
mod fusion;
mod generator;
mod gradients;
mod loops;
mod networks;
mod scans;
mod shapes;
mod steps;

use super::{parse, run};
use dice::Dice;
use generator::Kind;
use gradloom::{DType, Numerics};
use gradloom_ir::{Array, Binary, Compare, Graph, Unary, envelope};
use gradloom_passes::rewrite::{Fidelity, RULES, rewrite};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The number of graphs in the tests that need no device.
const GRAPHS: u64 = 3000;

/// What `property` gives for each seed. It goes on after a failure, to name every seed that fails.
fn each_seed<T>(count: u64, property: impl Fn(&Dice) -> T) -> Vec<T> {
    let seeds = std::env::var("GRADLOOM_SEEDS").map_or(0..count, |range| {
        let (start, end) = range.split_once("..").expect("GRADLOOM_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let mut failed = Vec::new();
    let attempt = |seed| {
        let result = catch_unwind(AssertUnwindSafe(|| property(&Dice::new(seed))));
        result.map_err(|_| failed.push(seed)).ok()
    };
    let results = seeds.filter_map(attempt).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    results
}

/// A graph of any ops, and its inputs. Those of every other graph hold zeros, infinities and NaNs.
fn sample(dice: &Dice) -> (Graph, Vec<Array>) {
    let (graph, is_hard) = (generator::graph(dice, Kind::Any), dice.one_in(2));
    let leaves = graph
        .inputs()
        .map(|(_, _, ty)| if is_hard { dice.hard_array(ty) } else { dice.array(ty) })
        .collect();
    (graph, leaves)
}

/// Asserts that `got` lies where the graph's outputs may if each of its ops has this `error`.
fn assert_within(graph: &Graph, leaves: &[Array], got: &[Array], error: f64) {
    for (deviation, output) in
        envelope::compare(graph, leaves, got, error).unwrap().iter().zip(&graph.outputs)
    {
        assert!(deviation.share_of_bound <= 1.0, "{}: {deviation:?} in\n{graph:#}", output.port);
    }
}

/// Asserts that these graphs have every dtype, and every op that a user's graph can hold.
fn assert_complete(graphs: &[Graph]) {
    let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
    assert_eq!(
        BTreeSet::from_iter(nodes().map(|node| node.ty.dtype)),
        DType::ALL.iter().copied().collect()
    );
    let others = "input constant fill iota select cast threefry reshape transpose broadcast slice \
                  reverse pad unfold fold concat reduce_sum reduce_product reduce_max reduce_min \
                  cumsum dot gather scatter argsort softmax log_softmax layer_norm rms_norm gelu \
                  gelu_tanh cross_entropy dense attention linear_quantised delta_rule result \
                  stop_gradient barrier custom";
    let ops = (Unary::ALL.iter().map(|op| op.name()))
        .chain(Binary::ALL.iter().map(|op| op.name()))
        .chain(Compare::ALL.iter().map(|op| op.name()))
        .chain(others.split_whitespace());
    assert_eq!(BTreeSet::from_iter(nodes().map(|node| node.op.name())), ops.collect());
}

#[test]
fn exact_rewrites_keep_every_bit() {
    let (graphs, fired): (Vec<Graph>, Vec<_>) = each_seed(GRAPHS, |dice| {
        let (graph, leaves) = sample(dice);
        let rewritten = rewrite(&graph, Numerics::Exact);
        assert!(
            run(&rewritten.graph, &leaves) == run(&graph, &leaves),
            "{graph:#}\nbecame\n{:#}",
            rewritten.graph
        );
        (graph, rewritten.fired)
    })
    .into_iter()
    .unzip();
    assert_complete(&graphs);
    let fired = BTreeSet::from_iter(fired.iter().flatten().map(|&(name, _)| name));
    for rule in RULES {
        assert_eq!(fired.contains(rule.name), rule.fidelity == Fidelity::BitExact, "{}", rule.name);
    }
}

#[test]
fn envelope_rewrites_stay_within_the_tolerance() {
    each_seed(GRAPHS, |dice| {
        let (graph, leaves) = sample(dice);
        assert_within(
            &graph,
            &leaves,
            &run(&rewrite(&graph, Numerics::default()).graph, &leaves),
            1e-5,
        );
    });
}

#[test]
fn the_text_form_reads_back_as_the_same_graph() {
    each_seed(GRAPHS, |dice| {
        let graph = generator::graph(dice, Kind::Any);
        let parts = |graph: &Graph| {
            Vec::from_iter(graph.nodes.iter().map(|node| (node.op.clone(), node.args.clone())))
        };
        assert_eq!(parts(&parse(&graph.to_string())), parts(&graph));
    });
}
