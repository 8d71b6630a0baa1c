//! What the cost model chooses for a described GPU. `random/fusion.rs` checks the results of choices.

use super::{Leaves, graph, leaves, run};
use gradloom::DType::{F32, I32};
use gradloom::optim::Optimiser;
use gradloom::{Attention, Conv, Graph, Keep, Numerics, Plan, Target, Value, grad, nn, trace};
use gradloom_ir::{Array, Scalar, envelope};
use gradloom_passes::fuse::{RULES, fuse};
use gradloom_passes::partition::{Constraints, Region};
use serde_json::Value as Json;
use std::cell::Cell;

const MIB: usize = 1 << 20;

fn traced(output: impl for<'t> FnOnce(&Leaves<'t>) -> Value<'t>) -> Graph {
    trace(|t| t.output("y", output(&Leaves { t, count: Cell::new(0) }))).unwrap()
}

fn plan(numerics: Numerics, output: impl for<'t> FnOnce(&Leaves<'t>) -> Value<'t>) -> Plan {
    traced(output).plan(Target::Matrix16, numerics).unwrap()
}

fn json(plan: &Plan) -> Json {
    serde_json::from_str(&plan.to_json()).unwrap()
}

/// How many moves of `rule` were made.
fn moves(plan: &Plan, rule: &str) -> u64 {
    let rules = json(plan)["rules"].as_array().unwrap().clone();
    rules.iter().find(|own| own["rule"] == rule).map_or(0, |own| own["count"].as_u64().unwrap())
}

fn products(plan: &Plan) -> usize {
    plan.kernels().iter().filter(|kernel| kernel.link().ends_with("matrices")).count()
}

#[test]
fn pairwise_differences_are_computed_by_both_reductions() {
    let plan = plan(Numerics::default(), |l| {
        let points = l.x([8192, 3]);
        let differences = points.reshape([8192, 1, 3]) - points.reshape([1, 8192, 3]);
        let squares = (differences * differences).sum(Keep(2)) + 0.01;
        (differences / (squares * squares.sqrt())).sum(1)
    });
    assert!(plan.peak_bytes() < 300 * MIB, "{plan}");
}

#[test]
fn two_steps_of_a_stencil_share_a_kernel() {
    let plan = plan(Numerics::default(), |l| {
        (0..8).fold(l.x([512, 512]), |u, _| {
            let padded = u.pad(0, 1, 1, 0);
            u + (padded.slice(0, 0..512) + padded.slice(0, 2..514)) * 0.1
        })
    });
    assert!(plan.kernels().len() <= 4, "{plan}");
}

#[test]
fn an_activations_gradient_starts_from_one_stored_value() {
    let plan = plan(Numerics::default(), |l| {
        let weights = l.x([256, 64]);
        let h = l.x([65536, 64]).linear(weights);
        let y = (h * (h * 0.2 + 0.5).maximum(0.0).minimum(1.0)).linear(l.x([64, 256]));
        grad((y * y).sum(..), weights)
    });
    // Each step of the activation has 64 MiB.
    assert!(plan.peak_bytes() < 3 * 64 * MIB, "{plan}");
}

#[test]
fn a_value_is_stored_if_it_is_compared_with_its_own_maximum() {
    let pick = |compares: bool| {
        plan(Numerics::default(), |l| {
            let x = l.x([4096, 1]) * 3.0 + l.x([1, 4096]);
            match compares {
                true => x.equal(x.max(Keep(0))).cast(F32).sum(1),
                false => (x * x.sum(Keep(0))).sum(1),
            }
        })
    };
    assert!(pick(true).peak_bytes() > 64 * MIB, "{}", pick(true));
    assert!(pick(false).peak_bytes() < 16 * MIB, "{}", pick(false));
}

#[test]
fn a_deep_convolution_reads_its_channels_last_unless_exact() {
    let [envelope, exact] = [Numerics::default(), Numerics::Exact].map(|numerics| {
        plan(numerics, |l| {
            let convolve =
                |x| Value::conv(x, l.parameter([256, 256, 3, 3]), Conv::new().padding([1]));
            convolve(convolve(l.x([16, 256, 32, 32])).relu())
        })
    });
    // The first kernel stores the second's image in that order, and the filters are prepared.
    assert!(envelope.kernels()[0].name().ends_with("[16, 32, 32, 256]"), "{envelope}");
    assert_eq!(envelope.prepared_kernels().len() as u64, moves(&envelope, "channels-last"));
    assert_eq!(moves(&exact, "channels-last"), 0, "{exact}");
}

fn attention<'t>(l: &Leaves<'t>, rows: usize, width: usize) -> Value<'t> {
    let x = l.x([rows, width]);
    let project = |has_bias: bool| {
        let y = x.linear(l.parameter([width, width]));
        let y = if has_bias { y + l.parameter([width]) } else { y };
        y.reshape([rows, width / 64, 64]).transpose(0, 1)
    };
    project(true).attention(project(false), project(true), Default::default())
}

#[test]
fn small_projections_are_joined_once() {
    let plan = plan(Numerics::default(), |l| attention(l, 128, 384));
    assert_eq!(moves(&plan, "sibling-dots"), 1, "{plan}");
    assert_eq!(plan.kernels().len(), 2, "{plan}");
}

#[test]
fn the_projections_of_many_layers_are_not_all_held_at_once() {
    let plan = plan(Numerics::default(), |l| {
        let shared = l.x([1024, 32]);
        (0..32).fold(l.x([1024, 256]), |x, _| {
            x.attention(shared.linear(l.parameter([256, 32])), x, Default::default())
        })
    });
    // Each projection has 1 MiB.
    assert!(plan.peak_bytes() < 24 * MIB, "{plan}");
}

#[test]
fn joined_weights_stay_within_the_budget_for_preparation() {
    let plan = plan(Numerics::default(), |l| {
        (0..40).map(|_| attention(l, 128, 1024)).reduce(|sum, y| sum + y).unwrap()
    });
    // The budget is 256 MiB, and each layer has 12.
    assert_eq!(moves(&plan, "sibling-dots"), 21, "{plan}");
}

#[test]
fn a_norms_gradients_share_their_passes_over_memory() {
    let plan = plan(Numerics::default(), |l| {
        let [x, scale, bias] = [l.x([16384, 768]), l.x([768]), l.x([768])];
        let weights = l.x([768, 768]);
        let y = (x.linear(weights).layer_norm(1e-5) * scale + bias).linear(weights);
        let [weights, scale, bias] = grad((y * l.x(y.shape())).sum(..), [weights, scale, bias]);
        weights * scale + bias
    });
    assert_eq!(moves(&plan, "ride-along"), 2, "{plan}");
    let named = |part: &str| plan.kernels().iter().filter(|own| own.name().contains(part)).count();
    // The forward kernel makes the statistics.
    assert_eq!(named("layer_norm"), 1, "{plan}");
    assert_eq!(plan.kernels().iter().filter(|own| own.link() == "gpu reduce").count(), 1, "{plan}");
}

#[test]
fn the_gradient_of_a_loss_over_a_vocabulary_is_elementwise() {
    let graph = trace(|t| {
        let logits = t.input("logits", F32, [4096, 50257]);
        let loss = logits.cross_entropy(t.input("labels", I32, [4096])).mean(..);
        // This gradient needs the whole loss, so it cannot join the loss's kernel.
        t.output("gradient", grad(loss.exp(), logits));
    });
    let plan = graph.unwrap().plan(Target::Matrix16, Numerics::default()).unwrap();
    let gradient = plan.kernels().iter().find(|own| own.name().ends_with("[4096, 50257]"));
    assert_eq!(gradient.unwrap().link(), "gpu map", "{plan}");
}

#[test]
fn a_padding_mask_is_not_stored_for_each_query() {
    let plan = plan(Numerics::default(), |l| {
        let [query, key, value] = [(); 3].map(|()| l.x([8, 12, 512, 64]));
        let is_real = l.x([8, 1, 1, 512]).broadcast([8, 1, 512, 512]).greater(0.0);
        query.attention(key, value, Attention::new().bias(is_real.select(0.0, -1e9)))
    });
    assert!(plan.kernels()[0].name().ends_with("[8, 1, 1, 512]"), "{plan}");
}

#[test]
fn the_form_of_a_strided_convolutions_gradient_depends_on_its_shapes() {
    let is_convolution = |[channels, side, size]: [usize; 3]| {
        let plan = plan(Numerics::default(), |l| {
            let x = l.x([32, channels, side, side]);
            let options = Conv::new().stride([2]).padding([size / 2]).groups(channels);
            let y = x.conv(l.x([channels, 1, size, size]), options);
            grad((y * l.x(y.shape())).sum(..), x)
        });
        moves(&plan, "transposed-convolution") == 1
    };
    assert!(!is_convolution([4, 8, 3]));
    assert!(is_convolution([64, 112, 8]));
}

#[test]
fn only_a_relaxed_posture_stores_factors_in_halves() {
    let [relaxed, envelope] = [Numerics::RELAXED, Numerics::default()].map(|numerics| {
        plan(numerics, |l| {
            let x = l.x([4096, 768]);
            (x - x.mean(Keep(1))).linear(l.parameter([3072, 768]))
        })
    });
    assert_eq!(moves(&relaxed, "round-factors"), 1, "{relaxed}");
    let dispatches = Vec::from_iter(relaxed.kernels().iter().map(|kernel| kernel.dispatches()));
    assert_eq!(dispatches, [1, 1], "{relaxed}");
    assert_eq!(moves(&envelope, "round-factors"), 0, "{envelope}");
}

#[test]
fn factors_in_halves_keep_any_range_and_what_is_not_finite() {
    let graph = graph(|l| l.x([8, 32]).linear(l.x([8, 32])));
    let rule = Vec::from_iter(RULES.iter().filter(|rule| rule.name == "round-factors"));
    let is_plain = |region: &&Region| region.graph.nodes.len() == 3;
    let prices =
        |regions: &[&Region]| regions.iter().map(|own| 1 + 99 * u64::from(is_plain(own))).collect();
    let constraints = Constraints { numerics: Numerics::RELAXED, buffers: 8, may_prepare: true };
    let fused = fuse(&graph, constraints, &rule, &prices);
    assert_eq!(fused.fired, [("round-factors", 1)]);

    let scales = [1.0, 0.0, 1e-30, 1e30, 1e-7, 1e7, 1.0, 1.0];
    let scaled = |leaf: &Array| {
        let element = |(at, value): (usize, Scalar)| match at {
            200 => f64::INFINITY,
            230 => f64::NAN,
            // These meet the other factor's infinity.
            8 => 1e-20,
            201 => 1e-3,
            _ => value.to_f64() * scales[at / 32],
        };
        let elements = leaf.scalars().enumerate().map(element);
        Array::from_scalars(leaf.ty().clone(), elements.map(|value| Scalar::float(F32, value)))
    };
    let inputs = Vec::from_iter(leaves(&graph).iter().map(scaled));
    let got = run(&fused.graph, &inputs);
    let deviation = &envelope::compare(&graph, &inputs, &got, 1.1e-3).unwrap()[0];
    assert!(deviation.share_of_bound <= 1.0, "{deviation:?}");
}

fn training_step(layers: usize) -> Graph {
    let weights = nn::Weights::seeded(0);
    let layer =
        |number: usize| nn::Linear::new(&weights.at(number.to_string()), 1024, 1024).unwrap();
    let layers = Vec::from_iter((0..layers).map(layer));
    let optimiser = Optimiser::adamw(1e-3).build(&weights).unwrap();
    let step = trace(|t| {
        let x = t.input("x", F32, [4096, 1024]);
        let y = layers.iter().fold(x, |x, layer| layer.forward(x).gelu());
        optimiser.minimise((y * y).mean(..));
    });
    step.unwrap()
}

#[test]
fn a_report_has_the_alternatives_that_lost_with_their_costs() {
    let plan = training_step(2).plan(Target::Matrix16, Numerics::default()).unwrap();
    let json = json(&plan);
    let kernels = json["kernels"].as_array().unwrap();
    let mut alternatives = kernels.iter().flat_map(|own| own["alternatives"].as_array().unwrap());
    let lost =
        alternatives.find(|own| own["rule"] == "separate-epilogue" && own["chosen"] == false);
    let [with, without] =
        ["nanoseconds_with", "nanoseconds_without"].map(|key| lost.unwrap()[key].as_u64().unwrap());
    assert!(without > 0 && with > without * 9 / 10, "{with} against {without}");
    assert!(plan.to_html("").contains("<b>separate-epilogue</b> lost: "));
}

#[test]
fn the_plan_is_the_same_on_any_number_of_threads() {
    let step = training_step(3);
    let [one, many] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let plan = pool.install(|| step.plan(Target::Matrix16, Numerics::RELAXED).unwrap());
        assert!(products(&plan) >= 8, "{plan}");
        plan.to_json() + &plan.to_ir()
    });
    assert_eq!(one, many);
}
