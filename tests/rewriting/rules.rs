//! Each rule against the interpreter, and the look-alikes that it must leave alone.

use super::{Leaves, graph, leaves, run, work};
use gradloom::DType::{Bool, F16};
use gradloom::{Keep, Numerics, Value};
use gradloom_ir::{Graph, envelope};
use gradloom_passes::rewrite::{Fidelity, RULES, Rewritten, rewrite};
use std::collections::BTreeSet;
use std::f64::consts::{FRAC_2_PI, SQRT_2};

type Example = (&'static str, for<'t> fn(&Leaves<'t>) -> Value<'t>);

macro_rules! examples {
    ($l:ident; $($rule:literal => $output:expr;)*) => { &[$(($rule, |$l| $output)),*] };
}

const HIDDEN: f64 = f64::NEG_INFINITY;

/// For each rule, graphs that it must shape.
const MATCHES: &[Example] = examples! { l;
    "transposed-lhs" => l.x([300, 4]).transpose(0, 1).matmul(l.x([300, 3]));
    "transposed-rhs" => l.x([2, 4, 5]).matmul(l.x([3, 2, 5]).permute([1, 2, 0]));
    "transposed-result" => l.x([2, 4, 5]).matmul(l.x([5, 3])).permute([2, 0, 1]);
    "broadcast-lhs" => l.x([1, 4, 5]).broadcast([2, 4, 5]).matmul(l.x([2, 5, 3]));
    "broadcast-rhs" => l.x([2, 4, 5]).matmul(l.x([1, 5, 3]).broadcast([2, 5, 3]));
    "scaled-lhs" => (l.x([4, 5]) * 0.3).matmul(l.x([5, 3]));
    "scaled-rhs" => l.x([4, 5]).matmul(l.x([5, 3]) / 7.0);
    "scaled-twice" => (l.x([4, 5]) * 0.3).matmul(l.x([5, 3]) * 0.3);
    "bias" => l.x([3]) + l.x([4, 5]).matmul(l.x([5, 3]));
    "activation" => (l.x([4, 5]).linear(l.x([3, 5])) + l.x([3])).gelu();
    "activation" => (l.of(F16, [4, 5]).linear(l.of(F16, [3, 5])) + l.of(F16, [3])).tanh();

    "fold-factor" => layer(l) * l.constant([3]);
    "fold-factor" => l.constant([3, 5]).matmul(l.x([5, 4])) * l.constant([3, 1]);
    "fold-divisor" => layer(l) / l.constant([3]);
    "fold-addend" => layer(l) + l.constant([3]);
    "fold-subtrahend" => layer(l) - l.constant([3]);

    "square" => l.x([9]).pow(2.0);
    "gelu" => with(l.x([9]), |x| x * ((x / SQRT_2).erf() + 1.0) * 0.5);
    "gelu-tanh" => with(l.x([9]), |x| {
        0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.pow(3.0))).tanh())
    });
    "softmax" => softmax(l.x([4, 5]), 1, 1);
    "softmax" => softmax(l.x([4, 5]), 0, 0);
    "log-softmax" => with(l.x([4, 5]), |x| {
        with(x - x.max(Keep(1)), |x| x - x.exp().sum(Keep(1)).log())
    });
    "flattened-softmax" => l.x([2, 4, 5]).reshape([8, 5]).softmax(1).reshape([2, 4, 5]);
    "rms-norm" => normalise(l.x([4, 5]), 1);
    "rms-norm" => with(l.x([4, 5]), |x| x * (x.pow(2.0).mean(Keep(1)) + 1e-6).pow(-0.5));
    "layer-norm" => with(l.x([4, 5]), |x| normalise(x - x.mean(Keep(1)), 1));

    "attention" => mix(l, scores(l).softmax(-1));
    "attention" => mix(l, softmax(scores(l) + l.x([6]), 2, 2));
    "attention" => mix(l, (scores(l) + l.x([4, 6]) + l.x([6])).softmax(-1));
    "attention" => with(scores(l) + l.x([4, 6]), |biased| {
        let masked = biased.reshape([2, 2, 2, 6]) + l.x([2, 1, 6]);
        mix(l, masked.reshape(biased.shape()).softmax(-1))
    });
    "masked-attention" => mix(l, l.of(Bool, [4, 6]).select(scores(l), HIDDEN).softmax(-1));
    "masked-attention" => mix(l, future(l).select(HIDDEN, scores(l)).softmax(-1));
    "zeroed-attention" => with(l.of(Bool, [4, 6]), |m| {
        mix(l, m.select(m.select(scores(l), HIDDEN).softmax(-1), 0.0))
    });
    "guarded-attention" => {
        let weights = (scores(l) + l.of(Bool, [4, 6]).select(0.0, HIDDEN)).softmax(-1);
        mix(l, weights.is_nan().select(0.0, weights))
    };
};

/// Graphs that resemble a rule's pattern, but for which it would be wrong.
const LOOK_ALIKES: &[Example] = examples! { l;
    "broadcast-lhs" => l.x([4, 1]).broadcast([4, 5]).matmul(l.x([5, 3]));
    "scaled-lhs" => (l.x([4, 5]) * 1e-20).matmul(l.x([5, 3]));
    "fold-factor" => layer(l) * l.constant([4, 1]);
    "fold-factor" => layer(l) * l.x([3]);
    "fold-divisor" => layer(l) / l.constant([3]).floor().pad(0, 1, 0, 0.0).slice(0, ..3);
    "square" => l.x([9]).pow(3.0);
    "gelu" => with(l.x([9]), |x| x * ((x / 1.41).erf() + 1.0) * 0.5);
    "gelu" => l.x([9]) * ((l.x([9]) / SQRT_2).erf() + 1.0) * 0.5;
    "softmax" => softmax(l.x([5, 5]), 0, 1);
    "softmax" => with(l.x([4, 5]).exp(), |weights| weights / weights.sum(Keep(1)));
    "flattened-softmax" => l.x([2, 4, 5]).reshape([2, 20]).softmax(1).reshape([2, 4, 5]);
    "rms-norm" => normalise(l.x([5, 5]), 0);
    "rms-norm" => with(l.x([4, 5]), |x| x / ((x * x).sum(Keep(1)) / 4.0 + 1e-5).sqrt());
    "layer-norm" => with(l.x([5, 5]), |x| normalise(x - x.mean(Keep(0)), 1));
    "attention" => mix(l, scores(l).softmax(-2));
    "masked-attention" => mix(l, l.of(Bool, [4, 6]).select(scores(l), -1e9).softmax(-1));
    "zeroed-attention" => {
        let other_mask = l.of(Bool, [4, 6]);
        let weights = l.of(Bool, [4, 6]).select(scores(l), HIDDEN).softmax(-1);
        mix(l, other_mask.select(weights, 0.0))
    };
};

fn with<'t>(x: Value<'t>, function: impl FnOnce(Value<'t>) -> Value<'t>) -> Value<'t> {
    function(x)
}

fn layer<'t>(l: &Leaves<'t>) -> Value<'t> {
    l.x([4, 5]).linear(l.constant([3, 5])) + l.constant([3])
}

fn softmax(x: Value<'_>, max_axis: isize, sum_axis: isize) -> Value<'_> {
    let weights = (x - x.max(Keep(max_axis))).exp();
    weights / weights.sum(Keep(sum_axis))
}

fn normalise(x: Value<'_>, axis: isize) -> Value<'_> {
    x / (x.pow(2.0).mean(Keep(axis)) + 1e-5).sqrt()
}

fn scores<'t>(l: &Leaves<'t>) -> Value<'t> {
    l.x([2, 4, 8]).matmul(l.x([2, 6, 8]).transpose(1, 2)) / 8f64.sqrt()
}

fn mix<'t>(l: &Leaves<'t>, weights: Value<'t>) -> Value<'t> {
    weights.matmul(l.x([2, 6, 3]))
}

/// Where a key comes after its query.
fn future<'t>(l: &Leaves<'t>) -> Value<'t> {
    l.t.arange(6).greater(l.t.arange(4).unsqueeze(1) + 2)
}

fn has_fired(rewritten: &Rewritten, rule: &str) -> bool {
    rewritten.fired.iter().any(|&(name, _)| name == rule)
}

/// The rewritten graph, once its values are found to agree with the graph's.
fn faithfully(graph: &Graph, numerics: Numerics) -> Rewritten {
    let (rewritten, leaves) = (rewrite(graph, numerics), leaves(graph));
    let error = if numerics == Numerics::Exact {
        0.0
    } else {
        Fidelity::Envelope.error(gradloom::DType::F32)
    };
    let deviation =
        envelope::compare(graph, &leaves, &run(&rewritten.graph, &leaves), error).unwrap()[0];
    assert!(deviation.share_of_bound <= 1.0, "{deviation:?}\n{graph}\nbecame\n{}", rewritten.graph);
    assert_eq!(deviation.unbounded, 0, "nothing is compared in\n{graph}");
    rewritten
}

#[test]
fn every_rule_has_an_example() {
    let covered: BTreeSet<&str> = MATCHES.iter().map(|&(rule, _)| rule).collect();
    assert_eq!(covered, RULES.iter().map(|rule| rule.name).collect());
}

#[test]
fn each_rule_fires_and_keeps_the_values() {
    for &(rule, output) in MATCHES {
        let rewritten = faithfully(&graph(output), Numerics::default());
        assert!(
            has_fired(&rewritten, rule),
            "{rule} is not among {:?}\n{}",
            rewritten.fired,
            rewritten.graph
        );
    }
}

#[test]
fn under_exact_only_bit_exact_rules_fire_and_every_bit_stays() {
    for &(name, output) in MATCHES {
        let is_bit_exact =
            RULES.iter().any(|rule| rule.name == name && rule.fidelity == Fidelity::BitExact);
        assert_eq!(
            has_fired(&faithfully(&graph(output), Numerics::Exact), name),
            is_bit_exact,
            "{name}"
        );
    }
}

#[test]
fn look_alikes_are_left_alone() {
    for &(rule, output) in LOOK_ALIKES {
        let rewritten = rewrite(&graph(output), Numerics::default());
        assert!(!has_fired(&rewritten, rule), "{rule} fired\n{}", rewritten.graph);
    }
}

#[test]
fn a_batch_norm_folds_into_the_layer_before_it() {
    let normed = graph(|l| {
        ((layer(l) - l.constant([3])) / l.constant([3]) * l.constant([3]) + l.constant([3])).relu()
    });
    assert_eq!(work(&faithfully(&normed, Numerics::default()).graph), ["broadcast", "dense"]);
}

#[test]
fn a_constant_triangular_mask_becomes_causality() {
    let masked = graph(|l| mix(l, future(l).select(HIDDEN, scores(l)).softmax(-1)));
    let rewritten = faithfully(&masked, Numerics::default()).graph;
    assert_eq!(work(&rewritten), ["attention"]);
    assert!(rewritten.to_string().contains("mask=false causal=2"), "{rewritten}");
}

#[test]
fn a_dot_that_two_biases_share_is_computed_once() {
    let shared =
        graph(|l| with(l.x([64, 64]).matmul(l.x([64, 64])), |y| (y + l.x([64])) * (y + l.x([64]))));
    let ops = work(&faithfully(&shared, Numerics::default()).graph);
    assert_eq!(ops.iter().filter(|op| ["dot", "dense"].contains(op)).count(), 1, "{ops:?}");
}

#[test]
fn an_exact_scope_keeps_its_form_inside_an_envelope() {
    let mixed = graph(|l| {
        l.t.with_numerics(Numerics::Exact, || softmax(l.x([4, 5]), 1, 1))
            + softmax(l.x([4, 5]), 1, 1)
    });
    let ops = work(&faithfully(&mixed, Numerics::default()).graph);
    assert_eq!(
        ops,
        [
            "reduce_max",
            "broadcast",
            "sub",
            "exp",
            "reduce_sum",
            "broadcast",
            "div",
            "softmax",
            "add"
        ]
    );
}

#[test]
fn half_types_are_recognised_only_where_the_tolerance_covers_their_rounding() {
    let halves = graph(|l| softmax(l.of(F16, [4, 5]), 1, 1));
    assert!(!has_fired(&rewrite(&halves, Numerics::default()), "softmax"));
    assert!(has_fired(&faithfully(&halves, Numerics::RELAXED), "softmax"));
}
