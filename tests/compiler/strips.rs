//! Loops whose steps need no exchange between threads, and so run many to a kernel.

use super::exact::assert_exact_on_gpu;
use super::{assert_passes, auto, cpu, function, gpu, gpus, links, named, normal};
use gradloom::DType::{F16, F32, I32, U8};
use gradloom::{Device, DeviceBuilder, Graph, Numerics, Plan, Steps, Tensor, Value, grad, trace};

/// A step of a state and a slice. It may read a shared table of 11 and the step's number.
type Step = for<'t> fn([Value<'t>; 4]) -> Value<'t>;

/// Each step, the shape of its state, and whether it keeps to its lanes.
const STEPS: &[(Step, &[usize], bool)] = &[
    (|[state, x, _, number]| state * 3 + x * number, &[5, 67], true),
    (|[state, x, ..]| state * 3 + x, &[], true),
    (|[state, x, ..]| state * 3 + x.flip(0), &[300], true),
    (|[state, x, table, _]| table.take(0, (state + x).abs() % 11) + table.sum(..), &[40], true),
    (|[state, x, ..]| state.flip(1) * 3 + x, &[37, 3], true),
    (|[state, x, ..]| state * state.at(0, 1) + x, &[2, 37], true),
    (|[state, x, ..]| state + state.slice(1, 1..).pad(1, 0, 1, 7) * x, &[6, 4, 3], true),
    (|[state, x, ..]| (state + x).cast(U8).cast(I32) * 3, &[21], true),
    (|[state, x, ..]| state.flip(0) * 3 + x, &[37, 3], false),
    (|[state, x, ..]| state + state.at(0, 0) * x, &[37], false),
    (|[state, x, ..]| state + state.take(0, x.abs() % 20), &[20], false),
    (|[state, x, ..]| state.sum(..) + x, &[37], false),
];

/// Integers wrap around, so every device must give the same bits.
fn recurrence(step: Step, shape: &[usize], steps: Steps, length: usize) -> Graph {
    let graph = trace(|t| {
        let (start, table) = (t.input("start", I32, shape), t.input("table", I32, [11]));
        let xs = t.input("xs", I32, [&[length], shape].concat());
        let ((last, _), (path, is_odd)) =
            t.for_loop(steps, (start, t.full(I32, [], 0)), xs, |(state, number), x| {
                let next = step([state, x, table, number]);
                ((next, number + 1), (state, (next % 2).equal(1)))
            });
        t.output("last", last);
        t.output("path", path);
        t.output("is_odd", is_odd.cast(I32));
    });
    graph.unwrap()
}

fn strips(plan: &Plan) -> usize {
    plan.kernels().iter().filter(|kernel| kernel.name().starts_with("scan")).count()
}

#[test]
fn a_step_that_keeps_to_its_lanes_runs_in_strips_and_any_step_is_right() {
    let paged = gpu().binding_limit(128 << 10).open().unwrap();
    // Work this small stays on the host under `auto`, in strips as well.
    let devices = [gpu().open().unwrap(), paged, auto().open().unwrap()];
    for (number, &(step, shape, keeps_to_lanes)) in STEPS.iter().enumerate() {
        let length = [9, 64, 65, 150, 128][number % 5];
        for steps in [Steps::new(length), Steps::new(length).reversed()] {
            let graph = recurrence(step, shape, steps, length);
            let inputs = graph.inputs().zip(0..);
            let inputs = Vec::from_iter(
                inputs.map(|((.., shape), seed)| Tensor::integers(shape, -9..45, seed).unwrap()),
            );
            let run = |device: &Device| {
                let program = graph.compile(device, Numerics::default()).unwrap();
                let outputs = program.run(named(&graph, &inputs)).unwrap();
                let values = outputs.iter().map(|(_, y)| y.to_vec::<i32>().unwrap());
                (Vec::from_iter(values), strips(&program.plan()))
            };
            let expected = (run(&Device::reference()).0, usize::from(keeps_to_lanes));
            for device in &devices {
                assert!(run(device) == expected, "step {number}, {steps:?}, on {device}");
            }
        }
    }
}

#[test]
fn strips_of_floats_keep_their_bounds_forward_and_backward() {
    for (device, dtype) in gpus().into_iter().zip([F32, F16]) {
        let graph = function([&[70, 3, 20], &[20]], |[xs, logit]| {
            let xs = xs.cast(dtype);
            let step = |state, x| (Value::tanh(state * logit.sigmoid().cast(dtype) + x), state);
            let (last, path) = xs.tracer().for_loop(70, xs.at(0, 0), xs, step);
            grad((path * last).cast(F32).sum(..), logit)
        });
        let program = graph.compile(&device, Numerics::default()).unwrap();
        assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
        assert!(strips(&program.plan()) > 0, "{}", program.plan());
    }
}

#[test]
fn a_thousand_elementwise_steps_take_a_few_dispatches() {
    let device = gpu().open().unwrap();
    let graph = function([&[4]], |[x]| x.tracer().for_loop(1000, x, (), |x, ()| (x.cos(), ())).0);
    let program = graph.compile(&device, Numerics::default()).unwrap();
    let y = program.run(named(&graph, &normal(&graph))).unwrap().get("y").unwrap().to_vec::<f32>();
    assert!(y.unwrap().iter().all(|y| (y - 0.739_085).abs() < 1e-5));
    assert!(device.counters().dispatches < 20);
}

#[test]
fn a_loop_is_cut_into_strips_just_when_their_link_is_available_and_admitted() {
    let graph = function([&[4]], |[x]| x.tracer().for_loop(100, x, (), |x, ()| (x.cos(), ())).0);
    let count = |builder: DeviceBuilder, numerics| {
        strips(&builder.open().unwrap().plan(&graph, numerics).unwrap())
    };
    assert_eq!(count(gpu(), Numerics::Envelope(5e-6)), 1);
    assert_eq!(count(gpu().chain(["gpu strip", "gpu exact map"]), Numerics::Envelope(4e-6)), 0);
    assert_eq!(count(gpu().chain(["gpu map"]), Numerics::default()), 0);
    assert_eq!(count(cpu(), Numerics::default()), 0);

    let device = auto().threshold("gpu strip", 1e9).open().unwrap();
    let program = graph.compile(&device, Numerics::default()).unwrap();
    assert!(program.plan().to_string().contains("under its threshold of 1000000000"));
    assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
}

#[test]
fn strips_keep_the_bits_of_exact() {
    let graph = function([&[100, 12], &[12]], |[xs, rate]| {
        xs.tracer().for_loop(100, rate, xs, |state, x| (state * rate * 0.1 + x * 1e-39, ())).0
    });
    let plan = assert_exact_on_gpu(&graph, &gpu().open().unwrap(), &[normal(&graph)]);
    assert!(links(&plan).contains(&"gpu exact strip"), "{plan}");
}
