//! Loops and branches: what they mean, alone and under each transform. The table of ops also has
//! them, for finite differences and StableHLO.

use super::support::{
    DEVICES, assert_close, exactly, floats, gives, graph, numbers, run, tensor, vector,
};
use gradloom::DType::{F32, I32};
use gradloom::nn::Weights;
use gradloom::{Backend, Device, Graph, Numerics, Parameter, Steps, Tensor, Tracer, Value};
use gradloom::{grad, hvp, jvp, trace};

fn normal(shape: &[usize], seed: u64) -> Tensor {
    Tensor::normal(shape, 0.5, seed).unwrap()
}

fn scalar(value: f32) -> Tensor {
    tensor(&[value], &[])
}

/// The reference, the CPU and the GPU.
fn devices() -> [Device; 3] {
    let cpu = Device::builder().backend(Backend::Cpu).open().unwrap();
    [DEVICES[0].clone(), cpu, DEVICES[1].clone()]
}

fn mistake(body: impl for<'t> FnOnce(&'t Tracer, Value<'t>)) -> String {
    trace(|t| body(t, t.input("x", F32, [3]))).unwrap_err().to_string()
}

/// What a run says of its assertions.
fn failure(graph: &Graph, device: &Device, x: &Tensor) -> Option<String> {
    let program = graph.compile(device, Numerics::default()).unwrap();
    let outcome = program.run([("0", x)]).and_then(|outputs| outputs.download().map(drop));
    outcome.err().map(|error| error.to_string())
}

/// The loss of a recurrent layer with two states, and its gradients. With no `steps` it is a
/// `scan`, which is unrolled while it is short.
fn recurrent<'t>(steps: Option<Steps>, [start, xs, w, b]: [Value<'t>; 4]) -> [Value<'t>; 5] {
    let t = start.tracer();
    let step = |(h, c): (Value<'t>, Value<'t>), x: Value<'t>| {
        let c = c * (h.matmul(w) + x + b).sigmoid() + (x.matmul(w) * b).tanh();
        ((c.tanh(), c), c.sin())
    };
    let first = (start, start.cos());
    let ((h, _), all) = match steps {
        Some(steps) => t.for_loop(steps, first, xs, step),
        None => t.scan(first, xs, step),
    };
    let loss = (all * xs).sum(..) + (h * h).sum(..);
    let [a, b, c, d] = grad(loss, [start, xs, w, b]);
    [loss, a, b, c, d]
}

fn recurrent_inputs(length: usize, width: usize) -> [Tensor; 4] {
    [
        normal(&[2, width], 1),
        normal(&[length, 2, width], 2),
        normal(&[width, width], 3),
        normal(&[width], 4),
    ]
}

#[test]
fn a_loop_and_its_gradient_are_those_of_the_unrolled_form_on_every_backend() {
    // Rows of 24 bytes are copied on the GPU, those of 256 are bound, and those of 320 are padded.
    for (length, width) in [(7, 3), (3, 32), (4, 40), (1, 3), (0, 3)] {
        let inputs = recurrent_inputs(length, width);
        let expected = exactly(inputs.each_ref(), |_, x| recurrent(None, x));
        let looped = graph(inputs.each_ref(), |_, x| recurrent(Some(length.into()), x));
        for device in devices() {
            let results = run(&looped, &device, Numerics::default(), &inputs.each_ref());
            for (result, expected) in results.iter().zip(&expected) {
                let what = format!("{length} steps of {width} on {device}");
                assert_close(&numbers(result), &numbers(expected), 1e-4, &what);
            }
        }
    }
}

#[test]
fn under_exact_a_weight_gains_its_terms_in_the_order_of_the_unrolled_form() {
    let inputs = recurrent_inputs(9, 3);
    let [loss, _, _, w, b] = exactly(inputs.each_ref(), |_, x| recurrent(None, x));
    let looped = graph(inputs.each_ref(), |_, x| recurrent(Some(9.into()), x));
    for device in devices() {
        let results = run(&looped, &device, Numerics::Exact, &inputs.each_ref());
        for (position, expected) in [(0, &loss), (3, &w), (4, &b)] {
            assert_eq!(numbers(&results[position]), numbers(expected), "{position} on {device}");
        }
    }
}

#[test]
fn checkpoints_change_no_result_in_either_direction() {
    for steps in [Steps::new(11), Steps::new(11).reversed()] {
        let inputs = recurrent_inputs(11, 3);
        let expected = exactly(inputs.each_ref(), |_, x| recurrent(Some(steps), x));
        let blocks = graph(inputs.each_ref(), |_, x| recurrent(Some(steps.checkpointed()), x));
        for device in devices() {
            let results = run(&blocks, &device, Numerics::default(), &inputs.each_ref());
            for (result, expected) in results.iter().zip(&expected) {
                assert_close(&numbers(result), &numbers(expected), 1e-4, &device.to_string());
            }
        }
    }
}

#[test]
fn a_reversed_loop_puts_each_result_in_the_row_of_its_slice() {
    gives(
        [&vector(&[1, 2, 3]), &vector(&[true, false, true])],
        |t, [digits, keeps]| {
            let steps = Steps::new(3).reversed();
            let (last, (before, kept)) =
                t.for_loop(steps, t.full(I32, [], 0), (digits, keeps), |number, (digit, keeps)| {
                    (number * 10 + digit, (number, !keeps))
                });
            [last, before, kept]
        },
        [&tensor(&[321], &[]), &vector(&[32, 3, 0]), &vector(&[false, true, false])],
    );
}

#[test]
fn states_may_trade_places_and_stay_as_they_are() {
    gives(
        [&floats(&[1.0]), &floats(&[2.0]), &floats(&[5.0])],
        |t, [a, b, c]| t.for_loop(3, [a, b, c], (), |[a, b, c], ()| ([b, a + c, c], ())).0,
        [&floats(&[7.0]), &floats(&[11.0]), &floats(&[5.0])],
    );
}

/// The steps that `n` takes to reach one under Collatz's map.
fn collatz<'t>(bound: Option<usize>, n: Value<'t>) -> Value<'t> {
    let t = n.tracer();
    let next = |n: Value<'t>| t.cond((n % 2).equal(0), || n / 2, || n * 3 + 1);
    let start = (n, t.full(I32, [], 0));
    t.while_loop(bound, start, |(n, _)| n.greater(1), |(n, steps)| (next(n), steps + 1)).1
}

#[test]
fn a_while_loop_ends_at_its_condition_or_its_bound_for_each_example_alone() {
    gives(
        [&vector(&[6, 1, 7, 2])],
        |t, [all]| {
            let each = |bound| t.vmap(all, |n| collatz(bound, n));
            [
                collatz(None, all.at(0, 2)),
                collatz(Some(0), all.at(0, 2)),
                each(None),
                each(Some(10)),
            ]
        },
        [&tensor(&[16], &[]), &tensor(&[0], &[]), &vector(&[8, 0, 16, 1]), &vector(&[8, 0, 10, 1])],
    );
}

#[test]
fn a_branch_that_an_example_does_not_take_adds_no_nan_and_fails_no_assertion() {
    let x = floats(&[-1.0, 4.0, 0.0]);
    gives(
        [&x, &scalar(3.0)],
        |t, [x, scale]| {
            let y = t.vmap(x, |x| {
                let root = || {
                    t.assert(x.greater(0.0), x, "it has no root");
                    x.sqrt() * scale
                };
                t.cond(x.greater(0.0), root, || -x)
            });
            let [by_x, by_scale] = grad(y.sum(..), [x, scale]);
            [y, by_x, by_scale]
        },
        [&floats(&[1.0, 6.0, 0.0]), &floats(&[-1.0, 0.75, -1.0]), &scalar(2.0)],
    );
}

#[test]
fn forward_mode_needs_no_bound_and_second_order_passes_through_one() {
    let [slope, curvature] = exactly([&scalar(2.0)], |t, [a]| {
        let cube = |bound| {
            let start = (t.full(F32, [], 1.0), t.full(I32, [], 0));
            t.while_loop(bound, start, |(_, n)| n.less(3), |(x, n)| (x * a, n + 1)).0
        };
        let one = t.full(F32, [], 1.0);
        [jvp(cube(None), a, one), hvp(cube(Some(5)), a, one)]
    });
    assert_eq!([numbers(&slope), numbers(&curvature)], [[12.0], [12.0]]);
}

#[test]
fn a_fixed_point_has_the_derivatives_of_its_equation_whatever_its_start() {
    let a = floats(&[4.0, 0.25]);
    let roots = graph([&a, &a], |t, [a, start]| {
        // Half of Newton's step, so that the gradient's own iteration takes many steps too.
        let root = |a, start| t.fixed_point(100, 1e-7, start, |x| 0.75 * x + 0.25 * a / x);
        let y = root(a, start);
        let [slope, by_start] = grad(y.sum(..), [a, start]);
        [
            y,
            slope,
            by_start,
            grad(slope.sum(..), a),
            t.vmap([a, start], |[a, start]| root(a, start)),
        ]
    });
    let expected = [[2.0, 0.5], [0.25, 1.0], [0.0, 0.0], [-1.0 / 32.0, -2.0], [2.0, 0.5]];
    for device in &devices()[..2] {
        for (result, expected) in
            run(&roots, device, Numerics::default(), &[&a, &a]).iter().zip(expected)
        {
            assert_close(&numbers(result), &expected, 1e-5, "a root");
        }
    }
    let diverging = graph([&a], |t, [x]| [t.fixed_point(500, 1e-6, x, |x| x * 2.0)]);
    for device in devices() {
        let message = failure(&diverging, &device, &a).unwrap();
        assert!(message.starts_with("a fixed point still changes after 500 steps"), "{message}");
    }
}

#[test]
fn a_fixed_point_is_as_accurate_from_far_away_and_may_be_empty() {
    for (a, expected) in [(floats(&[4e12]), &[2e6][..]), (floats(&[]), &[])] {
        let root = graph([&a], |t, [a]| [t.fixed_point(100, 1e-6, a, |x| (x + a / x) * 0.5)]);
        for device in devices() {
            let results = run(&root, &device, Numerics::default(), &[&a]);
            assert_close(&numbers(&results[0]), expected, 1e-5, "a root");
        }
    }
}

#[test]
fn custom_rules_and_recomputation_work_in_a_loop_and_around_one() {
    let inputs = [&normal(&[3], 1), &normal(&[4, 3], 2)];
    let [unrolled, looped, recomputed] = exactly(inputs, |t, [w, xs]| {
        let layer = |is_unrolled: bool| {
            let step = |h, x| {
                let h = t.recompute(h, |h| (w * h + x).sin());
                (h.with_vjp([h], |_, _, c| [c.clamp(-0.3, 0.3)]), ())
            };
            if is_unrolled { t.scan(w, xs, step).0 } else { t.for_loop(4, w, xs, step).0 }
        };
        [layer(true), layer(false), t.recompute(xs, |_| layer(false))].map(|y| grad(y.sum(..), w))
    });
    assert_close(&numbers(&looped), &numbers(&unrolled), 1e-6, "in a loop");
    assert_close(&numbers(&recomputed), &numbers(&unrolled), 1e-6, "around one");
}

#[test]
fn the_first_assertion_to_fail_in_any_step_ends_the_run_and_changes_no_parameter() {
    let total = Parameter::new("total", scalar(0.0));
    let graph = graph([&floats(&[0.0; 4])], |t, [x]| {
        let (sum, ()) = t.for_loop(4, &total, x, |sum, x| {
            t.assert(x.greater_equal(0.0), x, "a term is negative");
            let checked = || {
                t.assert(x.less(9.0), x.cast(I32), "a term is large");
                x
            };
            (sum + t.cond(x.greater(5.0), checked, || x), ())
        });
        // It would never end on a negative sum.
        let doubled = t.while_loop(None, sum, |x| x.less(100.0), |x| x * 2.0);
        t.update(&total, sum);
        [doubled]
    });
    for device in devices() {
        total.set(scalar(0.0)).unwrap();
        let says = |x: &[f32]| failure(&graph, &device, &floats(x)).unwrap_or_default();
        assert!(says(&[1.0, -20.0, 12.0, -3.0]).starts_with("a term is negative: found -20"));
        assert!(says(&[1.0, 12.0, -20.0, 0.0]).starts_with("a term is large: found 12"));
        assert_eq!(numbers(&total.get().unwrap()), [0.0]);
        assert_eq!(says(&[1.0, 2.0, 6.0, 0.0]), "");
        assert_eq!(numbers(&total.get().unwrap()), [9.0]);
    }
}

#[test]
fn a_loop_stacks_what_its_steps_watch() {
    let x = floats(&[1.0, 2.0, 3.0]);
    let graph = graph([&x], |t, [x]| {
        [t.for_loop(3, t.full(F32, [], 0.0), x, |sum, x| ((sum + x).watch("sum"), ())).0]
    });
    let program = graph.compile(&Device::reference(), Numerics::Exact).unwrap();
    let outputs = program.run([("0", &x)]).unwrap();
    assert_eq!(numbers(&outputs.watched("sum").unwrap()[0]), [1.0, 3.0, 6.0]);
}

#[test]
fn each_step_and_each_run_has_its_own_random_key_which_the_gradient_sees_too() {
    let weights = Weights::seeded(0);
    let x = floats(&[1.0; 4]);
    let graph = graph([&x], |t, [x]| {
        t.training(&weights, || {
            let noise = || t.random_key().random_uniform([]);
            let ((), y) = t.for_loop(4, (), x, |(), x| ((), x * noise()));
            [y, grad(y.sum(..), x)]
        })
    });
    let draws = [(); 2].map(|()| {
        let results = run(&graph, &Device::reference(), Numerics::Exact, &[&x]);
        assert_eq!(numbers(&results[0]), numbers(&results[1]));
        numbers(&results[0])
    });
    let mut all = draws.concat();
    all.sort_by(f64::total_cmp);
    all.dedup();
    assert_eq!(all.len(), 8);
}

#[test]
fn a_posture_holds_within_a_body_and_its_gradient() {
    let inputs = recurrent_inputs(5, 3);
    let expected = exactly(inputs.each_ref(), |_, x| recurrent(Some(5.into()), x));
    let scoped = graph(inputs.each_ref(), |t, x| {
        t.with_numerics(Numerics::Exact, || recurrent(Some(5.into()), x))
    });
    let results = run(&scoped, &DEVICES[1], Numerics::RELAXED, &inputs.each_ref());
    for (result, expected) in results.iter().zip(&expected) {
        assert_eq!(numbers(result), numbers(expected));
    }
}

#[test]
fn mistakes_name_their_cause() {
    let expect = |cause: &str, body: &dyn for<'t> Fn(&'t Tracer, Value<'t>)| {
        let message = mistake(body);
        assert!(message.contains(cause) && message.contains("control.rs"), "{message}");
    };
    expect("a sequence needs a first axis of 4", &|t, x| {
        let _ = t.for_loop(4, (), x, |(), x| ((), x));
    });
    expect("the state changes from (f32[3]) to (f32[])", &|t, x| {
        let _ = t.for_loop(4, x, (), |x, ()| (x.sum(..), ()));
    });
    expect("more than the limit of 2147483647", &|t, x| {
        let _ = t.for_loop(1 << 31, x, (), |x, ()| (x, ()));
    });
    expect("the condition must be a single bool, not bool[3]", &|t, x| {
        let _ = t.while_loop(None, x, |x| x.less(1.0), |x| x);
    });
    expect("one branch gives (f32[3]) and the other (f32[])", &|t, x| {
        let _ = t.cond(x.sum(..).less(0.0), || x, || x.sum(..));
    });
    expect("give it a bound", &|t, x| {
        let _ = grad(t.while_loop(None, x, |x| x.sum(..).less(1.0), |x| x * 2.0).sum(..), x);
    });
    expect("has no fixed number of values", &|t, x| {
        let _ = t.cond(x.sum(..).less(0.0), || x.watch("x"), || x);
    });
    expect("a loop or a branch is used outside it", &|t, x| {
        t.cond(x.sum(..).less(0.0), || t.output("y", x * 2.0), || ());
    });
    expect("reaches the result through the with_vjp", &|t, x| {
        let step = |h, ()| ((x * h).with_jvp([h], |_, _, [dh]| dh), ());
        let _ = grad(t.for_loop(2, t.full(F32, [3], 1.0), (), step).0.sum(..), x);
    });
    expect("nest more than the limit of 32", &|_, x| {
        fn nested(x: Value<'_>, depth: usize) -> Value<'_> {
            let step = |x, ()| (if depth == 0 { Value::sin(x) } else { nested(x, depth - 1) }, ());
            x.tracer().for_loop(1, x, (), step).0
        }
        let _ = nested(x, 32);
    });
}
