//! `scan`: when it is a loop, and that its closure means the same either way.

use super::support::{exactly, floats, graph, numbers, run};
use crate::rewriting::{array, parse};
use gradloom::DType::F32;
use gradloom::nn::{BatchNorm, Weights};
use gradloom::{Device, Graph, Numerics, Target, Tensor, Tracer, Value, grad, hvp, jvp, trace};
use gradloom_ir::interpreter;

/// Enough steps for a loop.
const LENGTH: usize = 36;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Unrolled,
    Scan,
}

impl Form {
    fn run<'t>(
        self,
        start: Value<'t>,
        xs: Value<'t>,
        mut step: impl FnMut(Value<'t>, Value<'t>) -> (Value<'t>, Value<'t>),
    ) -> (Value<'t>, Value<'t>) {
        if self == Form::Scan {
            return xs.tracer().scan(start, xs, step);
        }
        let (mut state, mut rows) = (start, Vec::new());
        for number in 0..xs.dim(0) {
            let (next, row) = step(state, xs.at(0, number as isize));
            state = next;
            rows.push(row);
        }
        (state, xs.tracer().stack(&rows, 0))
    }
}

fn normal(shape: &[usize], seed: u64) -> Tensor {
    Tensor::normal(shape, 0.5, seed).unwrap()
}

fn bits(tensors: &[Tensor]) -> Vec<Vec<u8>> {
    tensors.iter().map(|tensor| tensor.to_bytes().unwrap()).collect()
}

fn has_loop(graph: &Graph) -> bool {
    graph.to_string().contains("scan")
}

/// Asserts that `body`, given a vector and a sequence of those, has the same bits in both forms.
/// Says whether `scan` has made a loop.
#[track_caller]
fn is_loop_with_the_unrolled_bits<const M: usize>(
    body: impl for<'t> Fn(Form, Value<'t>, Value<'t>) -> [Value<'t>; M],
) -> bool {
    let inputs = [&normal(&[3], 1), &normal(&[LENGTH, 3], 2)];
    let graphs =
        [Form::Scan, Form::Unrolled].map(|form| graph(inputs, |_, [w, xs]| body(form, w, xs)));
    // To plan so many unrolled steps would take longer than all else.
    let [got, expected] = graphs
        .each_ref()
        .map(|graph| interpreter::run(&parse(&graph.to_string()), &inputs.map(array)).unwrap());
    assert_eq!(got, expected);
    has_loop(&graphs[0])
}

fn cell<'t>(w: Value<'t>, h: Value<'t>, x: Value<'t>) -> (Value<'t>, Value<'t>) {
    let next = (h * w + x).tanh() + h * 0.5;
    (next, next)
}

/// A loss of both results, and its gradients.
fn with_gradients<'t>((last, all): (Value<'t>, Value<'t>), wrt: [Value<'t>; 2]) -> [Value<'t>; 3] {
    let loss = (last * last).sum(..) + all.sin().sum(..);
    let [a, b] = grad(loss, wrt);
    [loss, a, b]
}

fn sensitivity(
    length: usize,
    step: impl for<'t> Fn(&'t Tracer, usize, Value<'t>) -> Value<'t>,
) -> gradloom::Result<Graph> {
    trace(|t| {
        let (start, xs) = (t.input("start", F32, [8]), t.input("xs", F32, [length, 8]));
        let mut numbers = 0..;
        let (last, ()) =
            t.scan(start, xs, |h, x| (step(t, numbers.next().unwrap(), h * start + x), ()));
        t.output("y", grad(last.sum(..), start));
    })
}

/// A step of so many nodes that a few thousand pass the limit.
fn long_step<'t>(_: &'t Tracer, _: usize, x: Value<'t>) -> Value<'t> {
    let t = x.tracer();
    for _ in 0..500 {
        let _ = t.arange(1);
    }
    x.sin()
}

#[test]
fn a_scan_and_its_gradient_have_one_plan_even_past_the_limit_on_nodes() {
    let [short, long] = [100, 2200].map(|length| sensitivity(length, long_step).unwrap());
    assert_eq!(short.to_string().lines().count(), long.to_string().lines().count());
    let kernels =
        |graph: &Graph| graph.plan(Target::WebGpu, Numerics::default()).unwrap().kernels().len();
    assert_eq!(kernels(&short), kernels(&long));

    let once = trace(|t| {
        let (start, xs) = (t.input("start", F32, [8]), t.input("xs", F32, [2200, 8]));
        let (last, ()) = t.for_loop(2200, start, xs, |h, x| ((h * start + x).sin(), ()));
        t.output("y", grad(last.sum(..), start));
    });
    let inputs = [&normal(&[8], 1), &normal(&[2200, 8], 2)];
    let [got, expected] = [long, once.unwrap()]
        .map(|graph| run(&graph, &Device::reference(), Numerics::Exact, &inputs));
    assert_eq!(bits(&got), bits(&expected));
}

#[test]
fn steps_that_cannot_be_unrolled_may_neither_differ_nor_be_kept() {
    let last_differs = sensitivity(2200, |t, number, x| match number {
        2199 => x.cos(),
        _ => long_step(t, number, x),
    });
    let message = last_differs.unwrap_err().to_string();
    assert!(message.contains("step 2199 differs from those before"), "{message}");

    let keeps_the_last = trace(|t| {
        let xs = t.input("xs", F32, [2200]);
        let mut kept = xs;
        let _ = t.scan((), xs, |(), x| {
            kept = long_step(t, 0, x);
            ((), kept)
        });
        t.output("y", kept + 1.0);
    });
    let message = keeps_the_last.unwrap_err().to_string();
    assert!(message.contains("a value from inside a scan is used outside"), "{message}");
}

#[test]
fn steps_that_differ_stay_unrolled_and_those_after_them_become_a_loop() {
    for (differing, is_loop) in [(0, true), (3, true), (20, false), (LENGTH, false)] {
        let outcome = is_loop_with_the_unrolled_bits(|form, w, xs| {
            let mut number = 0;
            let results = form.run(w.cos(), xs, |h, x| {
                number += 1;
                cell(w, h, x * number.min(differing + 1) as f32)
            });
            with_gradients(results, [w, xs])
        });
        assert_eq!(outcome, is_loop, "{differing} steps differ");
    }
}

#[test]
fn a_closure_may_keep_values_for_later_steps_or_for_after_the_scan() {
    assert!(!is_loop_with_the_unrolled_bits(|form, w, xs| {
        let mut total = w;
        let results = form.run(w, xs, |h, x| {
            total += h;
            cell(w, total.sin(), x)
        });
        with_gradients(results, [w, xs])
    }));
    assert!(!is_loop_with_the_unrolled_bits(|form, w, xs| {
        let mut states = Vec::new();
        let (last, all) = form.run(w, xs, |h, x| {
            states.push(h);
            cell(w, h, x)
        });
        let early = last * all.sum(0);
        with_gradients((early + states[7] * last, all), [w, states[LENGTH - 5]])
    }));
    // To keep values costs nothing until one is used.
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let mut states = Vec::new();
        let results = form.run(w, xs, |h, x| {
            states.push(h);
            cell(w, h, x)
        });
        assert_eq!(states[7].shape(), [3]);
        with_gradients(results, [w, xs])
    }));
}

#[test]
fn a_kept_value_has_a_gradient_after_another_was_taken_but_no_second_one() {
    let derive = |form: Form, is_second_order: bool| {
        trace(|t| {
            let (w, xs) = (t.input("w", F32, [3]), t.input("xs", F32, [LENGTH, 3]));
            let mut states = Vec::new();
            let (last, _) = form.run(w, xs, |h, x| {
                states.push(h);
                cell(w, h, x)
            });
            let y = if is_second_order { grad(last.sum(..), w) } else { last };
            t.output("first", grad(last.sum(..), w));
            t.output("y", grad(y.sum(..), states[LENGTH - 5]));
        })
    };
    let inputs = [&normal(&[3], 1), &normal(&[LENGTH, 3], 2)];
    let [got, expected] = [Form::Scan, Form::Unrolled].map(|form| {
        run(&derive(form, false).unwrap(), &Device::reference(), Numerics::Exact, &inputs)
    });
    assert_eq!(bits(&got), bits(&expected));
    let message = derive(Form::Scan, true).unwrap_err().to_string();
    assert!(message.contains("first used after a derivative was taken"), "{message}");
}

#[test]
fn hvp_unrolls_the_scans_that_its_loss_needs_and_so_has_their_bits() {
    fn curvature<'t>(form: Form, w: Value<'t>, xs: Value<'t>) -> Value<'t> {
        let (last, all) = form.run(w.cos(), xs, |h, x| cell(w, h, x));
        hvp((last * last).sum(..) + all.sin().sum(..), w, w.sin())
    }
    assert!(!is_loop_with_the_unrolled_bits(|form, w, xs| [curvature(form, w, xs)]));
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let (other, _) = form.run(w, xs, |h, x| cell(w, h, x));
        [other, curvature(form, w, xs)]
    }));
}

#[test]
fn scans_nest_and_keep_their_bits_with_other_transforms() {
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let ys = xs.sin();
        let results = form.run(w.cos(), xs, |h, x| {
            let (last, all) = form.run(h, ys, |h, y| cell(w, h, x * y));
            (last, all.sum(0))
        });
        with_gradients(results, [w, xs])
    }));
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let t = w.tracer();
        let results = form.run(w, xs, |h, x| t.recompute(h, |h| cell(w, h, x)));
        with_gradients(results, [w, xs])
    }));
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let results = w.tracer().recompute(xs, |xs| form.run(w.cos(), xs, |h, x| cell(w, h, x)));
        with_gradients(results, [w, xs])
    }));
    assert!(is_loop_with_the_unrolled_bits(|form, w, xs| {
        let t = w.tracer();
        let batch = t.stack(&[xs, xs.sin(), xs * xs], 0);
        let results = t.vmap(batch, |xs| form.run(w.cos(), xs, |h, x| cell(w, h, x)));
        with_gradients(results, [w, xs])
    }));
}

#[test]
fn a_loop_has_the_random_keys_and_the_statistics_of_unrolled_steps() {
    let xs = normal(&[LENGTH, 4, 3], 1);
    let outcome = |form: Form| {
        let weights = Weights::seeded(0);
        let norm = BatchNorm::new(&weights, 3).unwrap();
        let graph = graph([&xs], |t, [xs]| {
            t.training(&weights, || {
                let noise = || t.random_key().random_uniform([4, 3]);
                let (last, all) = form.run(noise(), xs, |h, x| {
                    let (inner, _) = form.run(h, xs.slice(0, ..2), |h, _| (h * 0.5 + noise(), h));
                    (norm.forward(inner + x) * noise(), t.vmap(x, |_| noise()))
                });
                [last, all, norm.forward(last + noise())]
            })
        });
        assert_eq!(has_loop(&graph), form == Form::Scan);
        let mut tensors = run(&graph, &Device::reference(), Numerics::Exact, &[&xs]);
        let mut parameters = Vec::from_iter(graph.parameters());
        parameters.sort_by_key(|parameter| parameter.name());
        tensors.extend(parameters.iter().map(|parameter| parameter.get().unwrap()));
        bits(&tensors)
    };
    assert_eq!(outcome(Form::Scan), outcome(Form::Unrolled));
}

#[test]
fn a_scan_of_no_steps_changes_no_statistics() {
    let weights = Weights::seeded(0);
    let norm = BatchNorm::new(&weights, 3).unwrap();
    let inputs = [&normal(&[4, 3], 1), &normal(&[0, 4, 3], 2)];
    let graph = graph(inputs, |t, [start, xs]| {
        t.training(&weights, || [t.scan(start, xs, |h, x| (norm.forward(h + x), ())).0])
    });
    let stored = || bits(&Vec::from_iter(graph.parameters().map(|own| own.get().unwrap())));
    let before = stored();
    run(&graph, &Device::reference(), Numerics::Exact, &inputs);
    assert!(!before.is_empty() && stored() == before);
}

#[test]
fn nested_scans_and_for_loop_draw_the_same_keys() {
    let [nested, flat] = [true, false].map(|is_nested| {
        let weights = Weights::seeded(0);
        exactly([&normal(&[LENGTH], 1)], |t, [xs]| {
            t.training(&weights, || {
                let draw = || ((), t.random_key());
                let ((), keys) = match is_nested {
                    true => t.scan((), xs, |(), _| t.scan((), xs, |(), _| draw())),
                    false => t.for_loop(LENGTH * LENGTH, (), (), |(), ()| draw()),
                };
                [keys, t.random_key()]
            })
        })
    });
    assert_eq!(bits(&nested), bits(&flat));
}

#[test]
fn watches_assertions_and_outputs_count_in_every_step() {
    let xs = floats(&[1.0; LENGTH]);
    let sums = Vec::from_iter((1..=LENGTH).map(|sum| sum as f64));
    for has_outputs in [false, true] {
        let graph = graph([&xs], |t, [xs]| {
            let mut numbers = 0..;
            let (sum, ()) = t.scan(t.full(F32, [], 0.0), xs, |sum, x| {
                let number = numbers.next().unwrap();
                let sum = if number == 0 { x } else { sum + x }.watch("sum");
                t.assert(x.greater(0.0), sum, "a term is negative");
                if has_outputs {
                    t.output(&format!("step {number}"), sum);
                }
                (sum, ())
            });
            [sum]
        });
        assert_eq!(has_loop(&graph), !has_outputs);
        let program = graph.compile(&Device::reference(), Numerics::Exact).unwrap();
        let outputs = program.run([("0", &xs)]).unwrap();
        assert_eq!(numbers(&outputs.watched("sum").unwrap()[0]), sums);
        assert_eq!(outputs.iter().count(), if has_outputs { LENGTH + 1 } else { 1 });

        let mut terms = [1.0; LENGTH];
        (terms[30], terms[35]) = (-2.0, -1.0);
        let message = program.run([("0", &floats(&terms))]).unwrap_err().to_string();
        assert!(message.starts_with("a term is negative: found 28"), "{message}");
    }
}

#[test]
fn a_zero_derivative_meets_no_infinite_slope() {
    let [unused_state, constant_start, second_order] = exactly([&floats(&[1.0])], |t, [rate]| {
        // The last step takes the root of zero, and nothing uses it.
        let countdown =
            |[left, root]: [_; 2], ()| ([left - rate, Value::sqrt(left - rate) + root], root);
        let (_, roots) = t.for_loop(5, [rate * 5.0, rate], (), countdown);
        let (grown, ()) = t.for_loop(2, t.full(F32, [1], 0.0), (), |x, ()| (x.sqrt() + rate, ()));
        let one = t.full(F32, [1], 1.0);
        [grad(roots.sum(..), rate), jvp(grown, rate, one), hvp(grown.sum(..), rate, one)]
    });
    assert!(numbers(&unused_state)[0].is_finite());
    assert_eq!([numbers(&constant_start), numbers(&second_order)], [[1.5], [-0.25]]);
}

#[test]
fn the_derivatives_of_a_long_delta_rule_are_loops_with_the_bits_of_its_steps() {
    let shapes: [&[usize]; 4] = [&[2, LENGTH, 3], &[2, LENGTH, 4], &[2, LENGTH], &[2, 3, 4]];
    let inputs = shapes.map(|shape| normal(shape, shape.len() as u64));
    let derivatives = |is_spelled_out: bool, result: usize| {
        graph(inputs.each_ref(), |t, sources @ [key, value, gates, start]| {
            let [query, decay, strength] = [key.sin(), gates.sigmoid(), gates.cos()];
            let mut results = query.delta_rule(key, value, decay, strength, start);
            if is_spelled_out {
                let (mut state, mut outputs) = (start, Vec::new());
                let [decay, strength] = [decay, strength].map(|gate| gate.unsqueeze(-1));
                for step in 0..LENGTH {
                    let now = |x| Value::slice(x, 1, step..=step);
                    let upright = |x| now(x).reshape([2, 3, 1]);
                    let sum = |x| Value::sum(x, 1).unsqueeze(1);
                    let (key, faded) = (upright(key), state * now(decay));
                    state = faded + key * ((now(value) - sum(faded * key)) * now(strength));
                    outputs.push(sum(state * upright(query)));
                }
                results = (t.concat(&outputs, 1), state);
            }
            let loss = [results.0, results.1][result].sin().sum(..);
            let [a, b, c, d] = grad(loss, sources);
            [a, b, c, d, jvp(loss, value, value)]
        })
    };
    for result in [0, 1] {
        let graphs = [false, true].map(|is_spelled_out| derivatives(is_spelled_out, result));
        assert!(has_loop(&graphs[0]));
        let [got, expected] = graphs
            .map(|graph| run(&graph, &Device::reference(), Numerics::Exact, &inputs.each_ref()));
        assert_eq!(bits(&got), bits(&expected));
    }
}
