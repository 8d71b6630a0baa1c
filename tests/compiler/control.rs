//! Plans and runs of loops and branches.

use super::{
    assert_passes, auto, cpu, eager, function, gpu, is_on_gpu, named, normal, run, values,
};
use crate::language::support::assert_close;
use gradloom::DType::{F32, F64, I32};
use gradloom::nn::{Gru, Lstm, Recurrence, Weights};
use gradloom::{
    Device, Error, Graph, Numerics, Parameter, Plan, Steps, Target, Tensor, Value, grad, trace,
};

fn plan(graph: &Graph) -> Plan {
    graph.plan(Target::WebGpu, Numerics::default()).unwrap()
}

/// The names of the kernels that are in a loop or a branch.
fn kernels_in_blocks(plan: &Plan) -> Vec<String> {
    let json: serde_json::Value = serde_json::from_str(&plan.to_json()).unwrap();
    let inner = json["kernels"].as_array().unwrap().iter().filter(|own| own["within"].is_array());
    inner.map(|own| own["kernel"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn assert_same(results: &[f32], expected: &[f32]) {
    let wide = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
    assert_close(&wide(results), &wide(expected), 1e-4, "y");
}

/// The gradient of a pendulum's last angle by its length.
fn pendulum(steps: impl Into<Steps>, width: usize) -> Graph {
    function([&[width], &[width]], |[angle, length]| {
        let t = angle.tracer();
        let swing = |[angle, speed]: [_; 2], ()| {
            let speed = speed - Value::sin(angle) * length * 0.01;
            ([angle + speed * 0.01, speed], ())
        };
        grad(t.for_loop(steps, [angle, angle * 0.0], (), swing).0[0].sum(..), length)
    })
}

/// The gradient of a recurrent layer by both its weights.
fn layer(steps: usize, width: usize) -> Graph {
    function(
        [&[steps, 4, width], &[4, width], &[width, width], &[width, width]],
        |[xs, start, w, u]| {
            let step = |h, x| (Value::tanh((Value::matmul(h, w) + Value::matmul(x, u)) * 0.1), h);
            let (last, all) = xs.tracer().for_loop(steps, start, xs, step);
            let [by_w, by_u] = grad(last.sum(..) + (all * all).sum(..), [w, u]);
            by_w + by_u
        },
    )
}

#[test]
fn a_loop_and_its_gradient_have_the_same_kernels_and_shaders_at_any_length() {
    let [short, long] = [100, 1_000_000].map(|steps| plan(&pendulum(steps, 8)));
    assert_eq!(short.to_wgsl(), long.to_wgsl());
    assert_eq!(format!("{:?}", short.kernels()), format!("{:?}", long.kernels()));
    assert!(long.to_string().contains("for 1000000 steps, backwards"), "{long}");

    // With more bindings, the backward loop is in strips too.
    let [short, long] = [100, 1_000_000]
        .map(|steps| pendulum(steps, 8).plan(Target::Subgroups, Numerics::default()).unwrap());
    assert_eq!(short.to_wgsl(), long.to_wgsl());
    assert!(long.to_string().contains("for 15625 x 64 steps, backwards"), "{long}");
}

#[test]
fn a_scan_is_planned_as_that_loop() {
    let planned = |steps: usize, is_scan: bool| {
        plan(&function([&[8], &[steps, 8]], |[w, xs]| {
            let (t, step) = (w.tracer(), |h, x| (Value::sin(h * w + x), ()));
            let (last, ()) = if is_scan {
                t.scan(w.cos(), xs, step)
            } else {
                t.for_loop(steps, w.cos(), xs, step)
            };
            grad(last.sum(..), w)
        }))
    };
    for steps in [100, 2000] {
        assert_eq!(planned(steps, true).to_wgsl(), planned(steps, false).to_wgsl());
    }
}

#[test]
fn checkpoints_make_memory_grow_as_the_root_of_the_length() {
    let bytes = |steps: Steps| plan(&pendulum(steps, 64)).peak_bytes();
    let row = 64 * 4;
    assert!(bytes(Steps::new(10_000)) > 10_000 * row);
    assert!(bytes(Steps::new(10_000).checkpointed()) < 500 * row);
    assert!(bytes(Steps::new(1_000_000).checkpointed()) < 5_000 * row);
}

#[test]
fn only_the_products_that_need_the_state_stay_in_a_loop() {
    let products = |numerics| {
        let plan = layer(20, 64).plan(Target::WebGpu, numerics).unwrap();
        let names = kernels_in_blocks(&plan);
        names.iter().filter(|name| name.contains("dot") || name.contains("dense")).count()
    };
    // One forward and one backward. Exact also adds each step's term to both weights' gradients.
    assert_eq!([Numerics::default(), Numerics::Exact].map(products), [2, 4]);

    let invariant = function([&[8], &[8]], |[x, w]| {
        x.tracer().for_loop(5, x, (), |x, ()| (x.sin() * w.softmax(0), ())).0
    });
    assert_eq!(kernels_in_blocks(&plan(&invariant)), ["sin+mul f32[8]"]);
}

#[test]
fn a_counted_loop_never_waits_and_a_while_loop_seldom() {
    let device = gpu().open().unwrap();
    let waits = |graph: &Graph| {
        let before = device.counters().downloads;
        let y = run(graph, &device, &[Tensor::full(F32, [4], 0.0).unwrap()]);
        assert_eq!(y, [1000.0; 4]);
        // The result itself is one.
        device.counters().downloads - before - 1
    };
    let counted = function([&[4]], |[x]| x.tracer().for_loop(1000, x, (), |x, ()| (x + 1.0, ())).0);
    assert_eq!(waits(&counted), 0);
    let open = function([&[4]], |[x]| {
        x.tracer().while_loop(None, x, |x| x.max(..).less(1000.0), |x| x + 1.0)
    });
    assert!(waits(&open) < 32);

    // Steps of 3 and of 1 take turns, and the branches differ in their numbers of kernels.
    fn uneven(x: Value<'_>) -> Value<'_> {
        let is_even = (x.max(..) % 2.0).equal(0.0);
        x.tracer().cond(is_even, || x + 3.0, || x.cumsum(0).min(..) + (x - x.mean(..)) + 1.0)
    }
    let counted =
        function([&[4]], |[x]| x.tracer().for_loop(500, x, (), |x, ()| (uneven(x), ())).0);
    assert_eq!(waits(&counted), 0);
    let open =
        function([&[4]], |[x]| x.tracer().while_loop(None, x, |x| x.max(..).less(1000.0), uneven));
    assert!(waits(&open) < 32);

    let gradient = function([&[4]], |[x]| {
        let goes_on = |sum| Value::max(sum, ..).less(1000.0);
        let sum = x.tracer().while_loop(Some(1200), x * 0.0, goes_on, |sum| sum + x + 1.0);
        grad(sum.sum(..), x)
    });
    assert!(waits(&gradient) < 32);
}

#[test]
fn a_branch_that_is_not_taken_dispatches_nothing() {
    let device = gpu().open().unwrap();
    let graph = function([&[8, 8]], |[x]| {
        let costly = || (0..4).fold(x, |y, _| y.matmul(x).tanh());
        x.tracer().cond(x.sum(..).greater(0.0), costly, || x + 1.0)
    });
    let [taken, skipped] = [1.0, -1.0].map(|value| {
        let before = device.counters().dispatches;
        run(&graph, &device, &[Tensor::full(F32, [8, 8], value).unwrap()]);
        device.counters().dispatches - before
    });
    assert_eq!(taken - skipped, 3);
}

#[test]
fn a_loop_runs_wholly_on_one_side_and_its_values_cross_around_it() {
    let graph = function([&[6, 16], &[16, 16]], |[xs, w]| {
        let step = |h, x| (Value::sin(h + x).cast(F64).exp().cast(F32), h);
        let (last, all) = xs.tracer().for_loop(6, w.sum(0), xs.matmul(w), step);
        (all + last).matmul(w)
    });
    let inputs = normal(&graph);
    let device = eager().open().unwrap();
    let plan = device.plan(&graph, Numerics::default()).unwrap();
    let sides = is_on_gpu(&plan);
    assert!(sides[0] && sides[sides.len() - 1] && sides.contains(&false), "{plan}");
    assert!(plan.to_string().contains("another kernel of its loop"), "{plan}");
    assert_same(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));

    // A small step costs a GPU a dispatch each time.
    let small = auto().open().unwrap().plan(&layer(1000, 4), Numerics::default()).unwrap();
    assert!(!is_on_gpu(&small).contains(&true), "{small}");
}

#[test]
fn sequences_and_states_may_be_larger_than_a_binding() {
    let device = gpu().binding_limit(4096).open().unwrap();
    let graphs = [layer(9, 32), pendulum(3, 1500)];
    for graph in graphs {
        let inputs = normal(&graph);
        assert_same(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));
    }
}

#[test]
fn a_loop_reads_parameters_as_they_were_when_each_run_began() {
    for device in [cpu(), gpu()].map(|builder| builder.open().unwrap()) {
        let [rows, scale] = [("rows", &[1.0f32, 2.0][..]), ("scale", &[1.0])]
            .map(|(name, start)| Parameter::new(name, Tensor::new(start, [start.len()]).unwrap()));
        let graph = trace(|t| {
            t.update(&rows, t.parameter(&rows) + 1.0);
            t.update(&scale, t.parameter(&scale) * 2.0);
            let start = t.input("x", F32, [1]);
            let (sum, ()) = t.for_loop(2, start, &rows, |sum, row| (sum + row * &scale, ()));
            t.output("y", sum + t.parameter(&scale) * &scale);
        });
        let program = graph.unwrap().compile(&device, Numerics::default()).unwrap();
        let zero = Tensor::full(F32, [1], 0.0).unwrap();
        let sums =
            [(); 3].map(|()| program.run([("x", &zero)]).unwrap().scalar::<f32>("y").unwrap());
        assert_eq!(sums, [3.0 + 1.0, 10.0 + 4.0, 28.0 + 16.0]);
        assert_eq!(values(&rows), [4.0, 5.0]);
    }
}

#[test]
fn reports_follow_loops_and_branches() {
    let graph = function([&[10, 64], &[64, 64]], |[xs, w]| {
        let t = xs.tracer();
        let (last, ()) = t.for_loop(10, w.sum(0), xs, |h, x| ((h.matmul(w) * 0.1 + x).tanh(), ()));
        let start = (last, t.full(I32, [], 0));
        let (y, _) = t.while_loop(None, start, |(_, n)| n.less(3), |(y, n)| (y.sin(), n + 1));
        t.cond(y.sum(..).less(100.0), || y.exp(), || y.log())
    });
    let inputs = normal(&graph);
    for device in [cpu(), gpu()].map(|builder| builder.open().unwrap()) {
        let program = graph.compile(&device, Numerics::default()).unwrap();
        let check = program.check(named(&graph, &inputs)).unwrap();
        assert!(check.first_nan().is_none(), "{check}");
        assert_passes(check);
        let plan = program.plan();
        let text = plan.to_string();
        for head in ["for 10 steps, from", "while, from", "if, from", "else, from"] {
            assert!(text.contains(head), "{text}");
        }
        assert!(plan.to_html("loops").contains("for 10 steps") && plan.to_dot().contains("while"));
    }

    let program = graph.compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
    let profile = program.profile(named(&graph, &inputs)).unwrap();
    let untaken = profile.kernels().filter(|(_, time)| time.is_zero());
    assert_eq!(Vec::from_iter(untaken.map(|(kernel, _)| kernel.name())), ["log f32[64]"]);
    let text = profile.to_string();
    let product = text.lines().find(|line| line.contains("tanh")).unwrap();
    assert_eq!(product.split_whitespace().nth(2), Some("10"), "{text}");
}

#[test]
fn a_product_that_ends_a_step_shares_a_kernel_with_the_start_of_the_next() {
    for steps in [Steps::new(3), Steps::new(3).reversed()] {
        let graph = function([&[3, 32, 32], &[32, 32], &[32, 32]], |[xs, start, w]| {
            let step = |h, x| {
                let active = Value::tanh(h + x);
                (active.matmul(w * 0.1), active)
            };
            let (last, all) = xs.tracer().for_loop(steps, start, xs, step);
            all + last
        });
        assert_eq!(kernels_in_blocks(&plan(&graph)).len(), 1, "{}", plan(&graph));
        let inputs = normal(&graph);
        let device = gpu().open().unwrap();
        assert_same(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));
    }
}

#[test]
fn a_step_of_an_lstm_is_two_kernels_forward_and_two_backward() {
    let weights = Weights::seeded(0);
    let lstm = Lstm::new(&weights, 256, 256, Recurrence::new()).unwrap();
    let graph = trace(|t| {
        let y = lstm.forward(t.input("x", F32, [32, 100, 256]), None).0;
        let parameters = weights.trainable();
        for (parameter, slope) in parameters.iter().zip(grad((y * y).mean(..), &parameters)) {
            t.update(parameter, parameter - 0.1 * slope);
        }
    });
    let plan = graph.unwrap().plan(Target::Matrix16, Numerics::default()).unwrap();
    assert_eq!(kernels_in_blocks(&plan).len(), 4, "{plan}");
}

#[test]
fn both_directions_of_a_layer_take_their_steps_together() {
    let weights = Weights::seeded(0);
    let gru = Gru::new(&weights, 8, 16, Recurrence::new().layers(2).bidirectional()).unwrap();
    let graph = function([&[3, 9, 8]], |[x]| {
        let lengths = x.tracer().arange(3) * 4;
        let (y, last) = gru.forward(x, Some(lengths));
        let parameters = weights.trainable();
        let slopes = grad((y * y).sum(..) + last.sum(..), &parameters);
        x.tracer().concat(&Vec::from_iter(slopes.iter().map(|slope| slope.flatten(0))), 0)
    });
    // A forward and a backward loop for each layer.
    let plan = plan(&graph).to_string();
    assert_eq!(plan.matches("for 9 steps").count(), 4, "{plan}");
    let (inputs, device) = (normal(&graph), gpu().open().unwrap());
    assert_same(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));
}

#[test]
fn a_stack_beyond_all_memory_is_refused_at_once() {
    // A system that grants the stack would go on to take all its steps.
    let mut stack = Vec::<f32>::new();
    if stack.try_reserve_exact(200_000_000 * 256).is_ok() {
        return drop(std::hint::black_box(stack));
    }
    let graph = function([&[256]], |[x]| {
        let last = x.tracer().while_loop(Some(200_000_000), x, |x| x.max(..).less(9.0), |x| x * x);
        grad(last.sum(..), x)
    });
    for device in [cpu(), gpu()].map(|builder| builder.open().unwrap()) {
        let program = graph.compile(&device, Numerics::default());
        let outcome = program.and_then(|program| program.run(named(&graph, &normal(&graph))));
        assert!(matches!(outcome, Err(Error::Memory(_))), "{outcome:?}");
    }
}

#[test]
fn the_gradient_of_a_coefficient_that_all_cells_share_stacks_no_terms() {
    let decay = |steps: usize| {
        function([&[256], &[]], |[start, rate]| {
            let step = |x, ()| (x - rate * x * 0.01, ());
            grad(start.tracer().for_loop(steps, start, (), step).0.sum(..), rate)
        })
    };
    // The states are kept, and nothing else of their size.
    let stack = 1024 * 256 * 4;
    assert!((stack..stack * 3 / 2).contains(&plan(&decay(1024)).peak_bytes()));
    let (graph, device) = (decay(20), gpu().open().unwrap());
    let inputs = normal(&graph);
    assert_same(&run(&graph, &device, &inputs), &run(&graph, &Device::reference(), &inputs));
}
