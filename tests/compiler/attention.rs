//! Attention on matrix units: scales that change late, skipped blocks, and spelled-out gradients.

use super::kernels::{changed, check_every_layout, width_for_matrices};
use super::{assert_passes, gpu, named, normal};
use gradloom::DType::F32;
use gradloom::{
    Attention, Device, Graph, Keep, Limits, Numerics, Plan, Target, Tensor, Tracer, Value, grad,
    trace,
};

const HEADS: usize = 2;
const FUSED: &str = "attention_key_gradient+attention_value_gradient";

/// What a test makes of the queries, keys, values and one more input, which is as large as the scores.
type Attend = for<'t> fn([Value<'t>; 4]) -> Value<'t>;

/// Attention and its three gradients. The inputs are those of `attend`, and then the cotangent.
fn with_gradients([queries, keys, width]: [usize; 3], attend: Attend) -> Graph {
    let graph = trace(|t| {
        let input = |name, rows, columns| t.input(name, F32, [HEADS, rows, columns]);
        let operands =
            [input("q", queries, width), input("k", keys, width), input("v", keys, width)];
        let [q, k, v] = operands;
        let y = attend([q, k, v, input("extra", queries, keys)]);
        t.output("y", y);
        let gradients = grad((y * input("c", queries, width)).sum(..), operands);
        ["dq", "dk", "dv"].into_iter().zip(gradients).for_each(|(name, own)| t.output(name, own));
    });
    graph.unwrap()
}

/// `inputs`, with each element of one changed by its row and column in a head.
fn with(inputs: &[Tensor], which: usize, change: impl Fn(usize, usize, f32) -> f32) -> Vec<Tensor> {
    let &[_, rows, columns] = inputs[which].shape() else { unreachable!() };
    let mut inputs = inputs.to_vec();
    inputs[which] = changed(&inputs[which], |at, x| change(at / columns % rows, at % columns, x));
    inputs
}

fn has_kernel(plan: &Plan, name: &str) -> bool {
    plan.kernels().iter().any(|kernel| kernel.name().contains(name))
}

fn expects_matrix_units() -> bool {
    std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_some()
}

#[test]
fn attention_shares_a_kernel_with_its_statistics_and_the_keys_gradient_with_the_values() {
    let graph = with_gradients([512, 512, 64], |[q, k, v, _]| q.attention(k, v, Attention::new()));
    let plan = graph.plan(Target::Matrix16, Numerics::default()).unwrap();
    assert!(has_kernel(&plan, "attention+attention_statistics") && has_kernel(&plan, FUSED));
    assert_eq!(plan.to_wgsl().matches("// flash_split").count(), 3);
}

#[test]
fn matrix_units_have_a_tiling_for_attention_and_its_gradients_at_every_width() {
    for width in [16, 50, 96, 128] {
        let graph = with_gradients([300, 701, width], |[q, k, v, bias]| {
            q.attention(k, v, Attention::new().bias(bias).mask(bias.greater(0.0)))
        });
        for numerics in [Numerics::default(), Numerics::RELAXED] {
            let plan = graph.plan(Target::Matrix16, numerics).unwrap();
            let on_matrices =
                super::links(&plan).into_iter().filter(|own| own.ends_with("matrices"));
            assert_eq!(on_matrices.count(), 3, "{plan}");
        }
    }
}

#[test]
fn a_guard_against_nan_weights_is_an_epilogue_of_attention() {
    let graph = super::function([&[2, 64, 16]; 3], |[q, k, v]| {
        let weights = scores(q, k).softmax(-1);
        weights.is_nan().select(0.0, weights).matmul(v)
    });
    let plan = graph.plan(Target::Matrix16, Numerics::default()).unwrap();
    assert!(has_kernel(&plan, "attention+ne+select"), "{plan}");
}

#[test]
fn the_sum_of_two_biases_is_not_stored() {
    let graph = |width| {
        let x: &[usize] = &[6, 2, 17, width];
        super::function([x, x, &[2, 17, 17], &[3, 1, 17, 17]], |[q, k, by_head, by_window]| {
            let windows = (scores(q, k) * 0.3 + by_head).reshape([2, 3, 2, 17, 17]) + by_window;
            windows.reshape([6, 2, 17, 17]).softmax(-1).matmul(k)
        })
    };
    let plan = graph(16).plan(Target::Matrix16, Numerics::default()).unwrap();
    assert!(plan.kernels().len() == 1 && has_kernel(&plan, "attention"), "{plan}");
    let graph = graph(width_for_matrices());
    for device in super::gpus().into_iter().chain([super::cpu().open().unwrap()]) {
        let program = graph.compile(&device, Numerics::default()).unwrap();
        assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
    }
    assert_agrees("two biases", &graph, &[normal(&graph)]);
}

#[test]
fn every_layout_of_attention_s_gradients_keeps_its_bound() {
    let graph = with_gradients([70, 140, width_for_matrices()], |[q, k, v, bias]| {
        q.attention(k, v, Attention::new().causal().bias(bias))
    });
    assert!(check_every_layout(&graph, Limits::Adapter).len() >= 3);
}

#[test]
fn sums_in_fragments_follow_weights_that_grow_or_shrink_from_block_to_block() {
    let graph = with_gradients([75, 90, width_for_matrices()], |[q, k, v, bias]| {
        q.attention(k, v, Attention::new().bias(bias))
    });
    let inputs = normal(&graph);
    let cases = [
        with(&inputs, 3, |_, key, x| x + key as f32 * 0.7),
        with(&inputs, 3, |_, key, x| x - key as f32 * 0.7),
        with(&inputs, 3, |query, key, x| if key == 80 { x + query as f32 - 60.0 } else { x }),
        with(&inputs, 4, |query, _, x| x * 2f32.powi(query as i32 - 40)),
        with(&inputs, 2, |key, _, x| if key < 60 { 0.0 } else { x * 1e-20 }),
    ];
    for numerics in [Numerics::default(), Numerics::RELAXED] {
        let program = graph.compile(&gpu().open().unwrap(), numerics).unwrap();
        cases.iter().for_each(|case| assert_passes(program.check(named(&graph, case)).unwrap()));
    }
}

#[test]
fn blocks_that_a_bias_or_a_mask_hides_are_skipped_only_where_they_change_nothing() {
    let rows = if width_for_matrices() == 8 { 70 } else { 300 };
    let biased: Attend = |[q, k, v, bias]| q.attention(k, v, Attention::new().bias(bias));
    let masked: Attend = |[q, k, v, x]| q.attention(k, v, Attention::new().mask(x.greater(-9.0)));
    for attend in [biased, masked] {
        let graph = with_gradients([rows, rows, width_for_matrices()], attend);
        let program = graph.compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
        assert!(
            program.plan().to_wgsl().contains("// Count the blocks") || !expects_matrix_units()
        );
        let plain = normal(&graph);
        let hiding = |fill: f32, hides: fn(usize, usize) -> bool| {
            with(&plain, 3, |query, key, x| if hides(query, key) { fill } else { x })
        };
        let causal = hiding(f32::MIN, |query, key| key > query);
        let only = |inputs: &[Tensor], which, place: (usize, usize), special: f32| {
            with(inputs, which, |row, column, x| if (row, column) == place { special } else { x })
        };
        let last = rows - 1;
        for case in [
            hiding(f32::NEG_INFINITY, |_, key| key > 20),
            // A row that a finite bias wholly hides sees all keys alike.
            hiding(f32::MIN, |query, key| key > query || query == 3),
            hiding(f32::NEG_INFINITY, |query, key| key > query || query == 3),
            hiding(f32::MIN, |query, key| key > query || key + 9 < query),
            // A large product outweighs a mild bias.
            only(&hiding(-1e3, |query, key| key > query), 1, (last, 2), 1e4),
            only(&causal, 3, (2, last), 0.0),
            only(&causal, 3, (2, last), f32::NAN),
            only(&causal, 0, (1, 2), f32::NAN),
            only(&causal, 1, (last, 2), f32::NAN),
            only(&causal, 1, (last, 2), f32::INFINITY),
            only(&causal, 2, (last, 2), f32::INFINITY),
            only(&causal, 4, (1, 2), f32::NAN),
            causal,
        ] {
            assert_passes(program.check(named(&graph, &case)).unwrap());
        }
    }
}

fn scores<'t>(q: Value<'t>, k: Value<'t>) -> Value<'t> {
    q.matmul(k.transpose(-2, -1))
}

fn is_earlier<'t>(t: &'t Tracer, like: Value<'t>) -> Value<'t> {
    t.arange(like.dim(-1)).less_equal(t.arange(like.dim(-2)).unsqueeze(1))
}

/// The ways to spell attention out. Minus infinity in the fourth input hides a key.
const SPELLINGS: [(&str, Attend); 6] = [
    ("scaled scores", |[q, k, v, _]| (scores(q, k) / 3.0).softmax(-1).matmul(v)),
    ("scaled operands and a bias", |[q, k, v, bias]| {
        (bias + (q * 0.5).matmul(k.transpose(-2, -1) * 0.75)).softmax(-1).matmul(v)
    }),
    ("masked", |[q, k, v, x]| {
        x.less(-9.0).select(f32::NEG_INFINITY, scores(q, k) * 0.3).softmax(-1).matmul(v)
    }),
    ("causal", |[q, k, v, x]| {
        is_earlier(q.tracer(), x).select(scores(q, k), f32::NEG_INFINITY).softmax(-1).matmul(v)
    }),
    ("guarded", |[q, k, v, bias]| {
        let weights = (scores(q, k) * 0.3 + bias).softmax(-1);
        weights.is_nan().select(0.0, weights).matmul(v)
    }),
    ("guarded as the importer does", |[q, k, v, bias]| {
        let scores = scores(q, k) * 0.3 + bias;
        let guarded = scores.softmax(-1).is_nan().select(0.0, scores.softmax(-1)).stop_gradient();
        let weights = guarded.with_jvp([scores], |weights, _, [tangent]| {
            let weighted = weights * tangent;
            weighted - weights * weighted.sum(Keep(-1))
        });
        weights.matmul(v)
    }),
];

/// Holds a graph's results on the GPU to those of the interpreter, which rewrites nothing.
#[track_caller]
fn assert_agrees(name: &str, graph: &Graph, cases: &[Vec<Tensor>]) {
    let ours = graph.compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
    let exact = graph.compile(&Device::reference(), Numerics::Exact).unwrap();
    for (number, case) in cases.iter().enumerate() {
        let [got, expected] = [&ours, &exact].map(|own| own.run(named(graph, case)).unwrap());
        for (output, expected) in expected.iter() {
            let got: Vec<f32> = got.get(output).unwrap().to_vec().unwrap();
            for (got, expected) in got.into_iter().zip(expected.to_vec::<f32>().unwrap()) {
                let agrees = match expected.is_finite() {
                    true => (got - expected).abs() <= 1e-4 * (1.0 + expected.abs()),
                    false => !got.is_finite(),
                };
                assert!(agrees, "{name}, case {number}: {output} has {got} for {expected}");
            }
        }
    }
}

#[test]
fn spelled_out_attention_gets_fused_gradients_with_the_same_hidden_rows_and_nans() {
    for (name, attend) in SPELLINGS {
        let plan =
            |target, numerics| with_gradients([40, 50, 16], attend).plan(target, numerics).unwrap();
        let fused = plan(Target::Matrix16, Numerics::default());
        assert!(has_kernel(&fused, "attention_value_gradient"), "{name}\n{fused}");
        assert!(!has_kernel(&fused, "softmax"), "{name}\n{fused}");
        assert_eq!(fused.to_ir().contains("causal=0"), name == "causal");
        assert!(!plan(Target::Matrix16, Numerics::Exact).to_ir().contains("attention"));
        assert!(!plan(Target::Subgroups, Numerics::default()).to_ir().contains("_gradient"));

        let graph = with_gradients([19, 22, width_for_matrices()], attend);
        let some = with(&normal(&graph), 3, |_, _, x| if x < -1.0 { f32::NEG_INFINITY } else { x });
        let hidden = with(&some, 3, |query, _, x| if query == 4 { f32::NEG_INFINITY } else { x });
        let nan_in = |inputs: &[Tensor], which| {
            with(inputs, which, |row, column, x| if (row, column) == (4, 1) { f32::NAN } else { x })
        };
        let nans = [0, 1, 2, 4].into_iter().flat_map(|at| [nan_in(&some, at), nan_in(&hidden, at)]);
        assert_agrees(
            name,
            &graph,
            &Vec::from_iter([some.clone(), hidden.clone()].into_iter().chain(nans)),
        );
    }
}

#[test]
fn spelled_out_attention_is_fused_under_vmap_and_stays_where_its_weights_are_needed() {
    type Body = for<'t> fn([Value<'t>; 3]) -> Value<'t>;
    fn loss<'t>(q: Value<'t>, k: Value<'t>, bias: Value<'t>) -> Value<'t> {
        (scores(q, k) * 0.3 + bias).softmax(-1).matmul(k).sin().sum(..)
    }
    let cases: [(&str, bool, Body); 4] = [
        ("vmap", true, |[q, k, bias]| {
            q.tracer().vmap([q, k, bias], |[q, k, bias]| grad(loss(q, k, bias), k))
        }),
        ("a bias's gradient", false, |[q, k, bias]| grad(loss(q, k, bias), bias)),
        ("a second derivative", false, |[q, k, bias]| {
            grad(grad(loss(q, k, bias), q).sin().sum(..), k)
        }),
        ("weights with another reader", false, |[q, k, bias]| {
            grad(loss(q, k, bias), q) + (scores(q, k) * 0.3 + bias).softmax(-1).max(Keep(-1))
        }),
    ];
    for (name, is_fused, body) in cases {
        let graph = |width| super::function([&[2, 17, width], &[2, 18, width], &[2, 17, 18]], body);
        let plan = graph(16).plan(Target::Matrix16, Numerics::default()).unwrap();
        assert_eq!(plan.to_ir().contains("_gradient"), is_fused, "{name}\n{plan}");
        let graph = graph(width_for_matrices());
        assert_agrees(name, &graph, &[normal(&graph)]);
    }
}
