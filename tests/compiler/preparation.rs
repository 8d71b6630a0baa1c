//! Work that depends only on parameters: done once, shared, and never stale.

use super::{assert_passes, cpu, eager, gpu, is_on_gpu};
use gradloom::DType::{F32, F64};
use gradloom::{
    Conv, Counters, DType, Device, Error, Fault, Function, Graph, Numerics, Outputs, Parameter,
    Processor, Program, Target, Tensor, Value, nn, trace,
};

const SIDE: usize = 8;

fn full(value: f32) -> Tensor {
    Tensor::full(F32, [SIDE; 2], value.into()).unwrap()
}

fn ones(rows: usize) -> Tensor {
    Tensor::full(F32, [rows, SIDE], 1.0).unwrap()
}

/// Two prepared kernels, of which the first's result is not kept. They compute in `dtypes[0]`, and
/// their reader in `dtypes[1]`.
fn layer<'t>(x: Value<'t>, weight: &Parameter, dtypes: [DType; 2]) -> Value<'t> {
    let weight = x.tracer().parameter(weight).cast(dtypes[0]);
    let cube = weight.matmul(weight).matmul(weight).cast(F32);
    x.cast(dtypes[1]).matmul(cube.cast(dtypes[1])).cast(F32)
}

/// Each element of that layer's result for ones, if each weight is `value`.
fn expected(value: f32) -> f32 {
    (SIDE as f32 * value).powi(3)
}

fn graph(weight: &Parameter, rows: usize, dtypes: [DType; 2]) -> Graph {
    trace(|t| t.output("y", layer(t.input("x", F32, [rows, SIDE]), weight, dtypes))).unwrap()
}

fn compile(graph: &Graph, device: &Device) -> Program {
    let program = graph.compile(device, Numerics::default()).unwrap();
    assert!(!program.plan().prepared_kernels().is_empty(), "{}", program.plan());
    program
}

/// A program that adds one to each weight, in place on a GPU.
fn increment(weight: &Parameter, device: &Device) -> Program {
    let graph = trace(|t| t.update(weight, t.parameter(weight) + 1.0)).unwrap();
    graph.compile(device, Numerics::default()).unwrap()
}

fn first(outputs: gradloom::Result<Outputs>) -> f32 {
    outputs.unwrap().get("y").unwrap().to_vec().unwrap()[0]
}

/// The result of a run, and what it adds to one of the device's counters.
fn counting(
    device: &Device,
    counter: fn(Counters) -> u64,
    run: impl FnOnce() -> gradloom::Result<Outputs>,
) -> (f32, u64) {
    let before = counter(device.counters());
    (first(run()), counter(device.counters()) - before)
}

fn dispatches(counters: Counters) -> u64 {
    counters.dispatches
}

#[test]
fn every_way_to_change_a_parameter_shows_in_the_next_run() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("weights.safetensors");
    // f64 keeps the preparation, its reader, or both on the host.
    let sides = [[F32, F32], [F64, F32], [F32, F64], [F64, F64]];
    let devices = [gpu(), cpu()].map(|builder| builder.open().unwrap());
    for (device, dtypes) in devices.iter().flat_map(|device| sides.map(|side| (device, side))) {
        let weights = nn::Weights::seeded(0);
        let weight = weights.parameter("weight", [SIDE; 2], nn::Init::Constant(1.0)).unwrap();
        weights.save(&saved).unwrap();
        let program = compile(&graph(&weight, 2, dtypes), device);
        let x = ones(2);
        let holds = |value: f32| {
            assert_eq!(first(pollster::block_on(program.run_async([("x", &x)]))), expected(value));
            assert_eq!(first(program.run([("x", &x)])), expected(value));
        };
        holds(1.0);
        weight.set(full(2.0)).unwrap();
        holds(2.0);
        for updater in &devices {
            weight.set(full(2.0)).unwrap();
            let increment = increment(&weight, updater);
            for value in [3.0, 4.0, 5.0] {
                increment.run([]).unwrap();
                holds(value);
            }
        }
        weights.load(&saved).unwrap();
        holds(1.0);
    }
}

#[test]
fn programs_share_what_is_prepared_for_as_long_as_one_has_it() {
    let device = gpu().open().unwrap();
    let weight = Parameter::new("weight", full(1.0));
    let program = |rows| compile(&graph(&weight, rows, [F32; 2]), &device);
    let run = |program: &Program, rows| {
        counting(&device, dispatches, || program.run([("x", &ones(rows))]))
    };
    let [two, three] = [2, 3].map(program);
    assert_eq!([run(&two, 2), run(&two, 2), run(&three, 3)], [3, 1, 1].map(|n| (expected(1.0), n)));
    weight.set(full(2.0)).unwrap();
    assert_eq!([run(&three, 3), run(&two, 2)], [3, 1].map(|count| (expected(2.0), count)));

    // Another parameter of the same name has values of its own.
    let other = compile(&graph(&Parameter::new("weight", full(3.0)), 2, [F32; 2]), &device);
    assert_eq!([run(&other, 2), run(&two, 2)], [(expected(3.0), 3), (expected(2.0), 1)]);

    drop((two, three));
    assert_eq!(run(&program(2), 2), (expected(2.0), 3));
}

#[test]
fn the_shapes_of_a_function_prepare_once() {
    let device = gpu().open().unwrap();
    let weight = Parameter::new("weight", full(1.0));
    let function = Function::new(&device, Numerics::default(), |t, inputs| {
        t.output("y", layer(inputs.get("x"), &weight, [F32; 2]))
    });
    let run = |rows| counting(&device, dispatches, || function.run([("x", &ones(rows))]));
    assert_eq!([2, 3, 4, 2].map(run), [3, 1, 1, 1].map(|count| (expected(1.0), count)));
}

#[test]
fn a_run_after_every_update_allocates_nothing() {
    let device = gpu().open().unwrap();
    let weight = Parameter::new("weight", full(0.0));
    let program = compile(&graph(&weight, 2, [F32; 2]), &device);
    let (increment, x) = (increment(&weight, &device), device.upload(&ones(2)).unwrap());
    let run = |value: u8| {
        let allocations = |counters: Counters| counters.allocations;
        let (result, count) = counting(&device, allocations, || {
            increment.run([])?;
            program.run([("x", &x)])
        });
        assert_eq!(result, expected(value.into()));
        count
    };
    assert_eq!([1, 2, 3, 4, 5, 6].map(run)[3..], [0; 3]);
}

#[test]
fn a_run_never_mixes_old_weights_with_new_ones() {
    for device in [gpu(), cpu()].map(|builder| builder.open().unwrap()) {
        let weight = Parameter::new("weight", full(0.0));
        // The weight is read through its prepared cube, and as it is.
        let graph = trace(|t| {
            let x = t.input("x", F32, [2, SIDE]);
            let sum = x.matmul(&weight);
            t.output("y", layer(x, &weight, [F32; 2]) - sum * sum * sum);
        });
        let programs = [(); 2].map(|()| compile(graph.as_ref().unwrap(), &device));
        let increment = increment(&weight, &device);
        std::thread::scope(|scope| {
            for program in [&programs[0], &programs[0], &programs[1]] {
                scope.spawn(|| {
                    for _ in 0..15 {
                        assert_eq!(first(program.run([("x", &ones(2))])), 0.0);
                        increment.run([]).unwrap();
                        if weight.get().unwrap().to_vec::<f32>().unwrap()[0] > 8.0 {
                            weight.set(full(0.0)).unwrap();
                        }
                    }
                });
            }
        });
    }
}

#[test]
fn results_stay_right_wherever_the_gpu_fails() {
    let use_up = |device: &Device| {
        let weight = Parameter::new("weight", full(1.0));
        let program = compile(&graph(&weight, 2, [F32; 2]), device);
        for value in [1.0, 1.0, 2.0, 3.0] {
            if value > 1.0 {
                weight.set(full(value)).unwrap();
            }
            let read = || program.run([("x", &ones(2))])?.get("y")?.to_vec::<f32>();
            // A loss takes the outputs of the run that meets it.
            let result = match read() {
                Err(Error::Lost(_)) => read(),
                result => result,
            };
            assert_eq!(result.unwrap()[0], expected(value));
        }
    };
    let sound = eager().open().unwrap();
    use_up(&sound);
    let Counters { compilations, allocations, submits, .. } = sound.counters();
    let faults = (0..compilations).map(Fault::Compilation);
    let faults = faults.chain((0..allocations).map(Fault::Memory));
    for fault in faults.chain((0..submits).map(Fault::Loss)) {
        use_up(&eager().fault(fault).open().unwrap());
    }
}

#[test]
fn an_assertion_on_a_parameter_fails_every_run_until_that_is_mended() {
    for device in [gpu(), cpu()].map(|builder| builder.open().unwrap()) {
        let weight = Parameter::new("weight", full(-1.0));
        let graph = trace(|t| {
            let least = t.parameter(&weight).min(..);
            t.assert(least.greater(0.0), least, "a weight is not positive");
            t.output("y", t.input("x", F32, [2, SIDE]) * least);
        });
        let program = compile(&graph.unwrap(), &device);
        let run = || program.run([("x", &ones(2))])?.get("y")?.to_vec::<f32>();
        for _ in 0..2 {
            assert!(matches!(run(), Err(Error::Assertion(_))));
        }
        weight.set(full(2.0)).unwrap();
        assert_eq!(run().unwrap()[0], 2.0);
    }
}

#[test]
fn preparation_runs_where_its_results_are_read() {
    let weight = Parameter::new("weight", full(1.0));
    let device = Device::builder().allow_software().open().unwrap();
    for (rows, processor) in [(2, Processor::Cpu), (1 << 20, Processor::Gpu)] {
        let graph = trace(|t| {
            let x = t.input("x", F32, [1, SIDE]).broadcast([rows, SIDE]);
            t.output("y", layer(x.sin(), &weight, [F32; 2]).tanh().sum(..))
        });
        let plan = device.plan(&graph.unwrap(), Numerics::default()).unwrap();
        assert_eq!(is_on_gpu(&plan)[0], processor == Processor::Gpu, "{plan}");
        let prepared = plan.prepared_kernels().iter().map(|kernel| kernel.processor());
        assert_eq!(Vec::from_iter(prepared), [processor; 2], "{plan}");
    }
}

#[test]
fn reports_cover_what_is_prepared() {
    let weight = Parameter::new("weight", full(1.0));
    let program = compile(&graph(&weight, 2, [F32; 2]), &cpu().open().unwrap());
    let x = ones(2);
    let plan = program.plan().to_string();
    assert!(plan.contains("prepared once: 2 kernels, which keep 256 B"), "{plan}");
    let profile = program.profile([("x", &x)]).unwrap();
    assert_eq!(profile.kernels().count(), 1);
    assert!(profile.to_string().contains("prepared, and not in each run"), "{profile}");

    let check = program.check([("x", &x)]).unwrap();
    assert!(check.to_string().starts_with("all 3 kernels keep their bounds"), "{check}");
    assert_passes(check);
    weight.set(full(f32::NAN)).unwrap();
    let check = program.check([("x", &x)]).unwrap();
    let nan = check.first_nan().unwrap();
    assert_eq!((nan.step, &*nan.origin), (0, "parameter \"weight\""));
}

#[test]
fn a_batch_norm_is_the_epilogue_of_its_convolution_and_keeps_no_copy_of_the_filters() {
    let weights = nn::Weights::seeded(0);
    let options = Conv::new().padding([1]);
    let convolution =
        nn::Convolution::new(&weights.at("filters"), 32, 32, [3, 3], options).unwrap();
    let norm = nn::BatchNorm::new(&weights.at("norm"), 32).unwrap();
    let graph = trace(|t| {
        let x = t.input("x", F32, [2, 32, 8, 8]);
        t.output("y", (norm.forward(convolution.forward(x)) + x).relu());
    });
    let plan = graph.unwrap().plan(Target::Matrix16, Numerics::default()).unwrap();
    assert_eq!(plan.kernels().len(), 1, "{plan}");
    let [factor] = plan.prepared_kernels() else { panic!("{plan}") };
    assert!(factor.name().ends_with("f32[32]"), "{plan}");
}
