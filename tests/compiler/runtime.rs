//! Transfers, caches, and who may see a parameter change.

use super::{assert_passes, cpu, eager, function, gpu, named, normal, values};
use gradloom::DType::F32;
use gradloom::{Device, Graph, Numerics, Parameter, Tensor, trace};

/// Adds one to a parameter, and gives its last element from before.
fn counter(length: usize) -> (Parameter, Graph) {
    let count = Parameter::new("count", Tensor::full(F32, [length], 0.0).unwrap());
    let graph = trace(|t| {
        t.output("before", t.parameter(&count).at(0, -1));
        t.update(&count, t.parameter(&count) + 1.0);
    });
    (count, graph.unwrap())
}

#[test]
fn a_second_run_uploads_only_its_inputs_and_compiles_nothing() {
    let weight = Parameter::new("weight", Tensor::normal([24, 16], 1.0, 1).unwrap());
    let graph = function([&[8, 16]], |[x]| {
        let (t, shift) = (x.tracer(), Tensor::normal([24], 1.0, 2).unwrap());
        let loss = (x.linear(t.parameter(&weight)) + t.constant(&shift)).tanh().mean(..);
        t.update(&weight, t.parameter(&weight) - gradloom::grad(loss, t.parameter(&weight)) * 0.1);
        loss
    });
    let (device, inputs) = (gpu().open().unwrap(), normal(&graph));
    let program = graph.compile(&device, Numerics::default()).unwrap();
    let first: f32 = program.run(named(&graph, &inputs)).unwrap().scalar("y").unwrap();

    let before = device.counters();
    let outputs = program.run(named(&graph, &inputs)).unwrap();
    let after = device.counters();
    assert_eq!(
        (after.uploads - before.uploads, after.uploaded_bytes - before.uploaded_bytes),
        (1, 8 * 16 * 4)
    );
    assert_eq!((after.compilations, after.downloads), (before.compilations, before.downloads));
    let dispatches: usize = program.plan().kernels().iter().map(|kernel| kernel.dispatches()).sum();
    assert_eq!(after.dispatches - before.dispatches, dispatches as u64);
    assert!(outputs.scalar::<f32>("y").unwrap() < first);
    assert_eq!(device.counters().downloaded_bytes - after.downloaded_bytes, 4);

    graph.compile(&device, Numerics::default()).unwrap();
    let again = device.counters();
    assert_eq!((again.compilations, again.cache_hits), (after.compilations, after.compilations));
}

#[test]
fn a_device_keeps_the_shaders_of_its_programs_and_only_the_latest_of_dropped_ones() {
    let device = gpu().open().unwrap();
    let compile = |length: usize| {
        let before = device.counters().compilations;
        let graph = function([&[length]], |[x]| x + 1.0);
        let program = graph.compile(&device, Numerics::default()).unwrap();
        (program, device.counters().compilations - before)
    };
    let _kept = compile(1);
    for length in 2..300 {
        assert_eq!(compile(length).1, 1);
    }
    assert_eq!([1, 299, 2].map(|length| compile(length).1), [0, 0, 1]);
}

#[test]
fn outputs_stay_on_the_gpu_and_keep_their_values() {
    let (graph, device) = (function([&[5]], |[x]| x * 2.0), gpu().open().unwrap());
    let program = graph.compile(&device, Numerics::default()).unwrap();
    let mut powers = vec![Tensor::full(F32, [5], 1.0).unwrap()];
    for last in 0..5 {
        powers.push(program.run([("0", &powers[last])]).unwrap().get("y").unwrap().clone());
    }
    assert_eq!((device.counters().uploads, device.counters().downloads), (1, 0));
    assert_eq!(
        Vec::from_iter(powers.iter().map(|power| power.to_vec::<f32>().unwrap()[4])),
        [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]
    );

    let elsewhere = graph.compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
    assert_eq!(
        elsewhere.run([("0", &powers[5])]).unwrap().get("y").unwrap().to_vec::<f32>().unwrap(),
        [64.0; 5]
    );
}

#[test]
fn an_update_is_made_in_place_and_spares_values_that_were_taken() {
    for builder in [gpu(), gpu().binding_limit(1024)] {
        let (count, graph) = counter(1000);
        let program = graph.compile(&builder.open().unwrap(), Numerics::default()).unwrap();
        assert!(program.plan().peak_bytes() < 2 * 4000, "{}", program.plan());
        let taken: Vec<Tensor> =
            (0..3).map(|_| program.run([]).and_then(|_| count.get()).unwrap()).collect();
        assert_eq!(program.run([]).unwrap().scalar::<f32>("before").unwrap(), 3.0);
        assert_eq!(
            Vec::from_iter(taken.iter().map(|taken| taken.to_vec::<f32>().unwrap()[999])),
            [1.0, 2.0, 3.0]
        );
        assert_eq!(values(&count), [4.0; 1000]);
    }
}

#[test]
fn updates_read_the_values_from_before_the_run() {
    let a = Parameter::new("a", Tensor::new(&[1f32, 2.0, 3.0, 4.0], [2, 2]).unwrap());
    let b = Parameter::new("b", Tensor::new(&[5f32, 6.0, 7.0, 8.0], [2, 2]).unwrap());
    let graph = trace(|t| {
        t.update(&a, t.parameter(&b));
        t.update(&b, t.parameter(&a).transpose(0, 1));
    });
    let program = graph.unwrap().compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
    (0..3).for_each(|_| drop(program.run([]).unwrap()));
    assert_eq!((values(&a), values(&b)), (vec![5.0, 7.0, 6.0, 8.0], vec![1.0, 2.0, 3.0, 4.0]));
}

#[test]
fn programs_on_several_threads_and_devices_take_turns_at_a_parameter() {
    let (count, graph) = counter(64);
    let programs = [gpu().open().unwrap(), Device::reference()]
        .map(|device| graph.compile(&device, Numerics::default()).unwrap());
    std::thread::scope(|scope| {
        for program in programs.iter().chain(&programs) {
            scope.spawn(move || (0..25).for_each(|_| drop(program.run([]).unwrap())));
        }
    });
    assert_eq!(values(&count), [100.0; 64]);
}

#[test]
fn eight_threads_that_share_a_program_get_their_own_answers() {
    fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<(Device, Tensor, Parameter, Graph, gradloom::Program, gradloom::Outputs)>();

    // The f64 part runs on the host, between two that may run on the GPU.
    let graph = function([&[96, 96]], |[x]| {
        (x.matmul(x).cast(gradloom::DType::F64) + 1.0).cast(F32).sum(0)
    });
    for builder in [eager(), cpu().threads(3)] {
        let program = &graph.compile(&builder.open().unwrap(), Numerics::default()).unwrap();
        std::thread::scope(|scope| {
            for own in 1..=8 {
                let (x, expected) =
                    (Tensor::full(F32, [96, 96], own.into()).unwrap(), 96 * (96 * own * own + 1));
                let answer = move || {
                    program.run([("0", &x)]).unwrap().get("y").unwrap().to_vec::<f32>().unwrap()
                };
                scope.spawn(move || {
                    (0..20).for_each(|_| assert_eq!(answer(), [expected as f32; 96]))
                });
            }
        });
    }
}

#[test]
fn tasks_of_a_rayon_pool_take_turns_at_a_parameter() {
    use rayon::prelude::*;
    let (count, graph) = counter(1 << 19);
    let program = graph.compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
    (0..64).into_par_iter().with_max_len(1).for_each(|_| drop(program.run([]).unwrap()));
    assert!(values(&count).iter().all(|&count| count == 64.0));
}

#[test]
fn a_run_is_submitted_in_pieces_only_if_the_gpu_may_be_idle() {
    let device = gpu().open().unwrap();
    let state = Parameter::new("state", Tensor::full(F32, [8, 8], 0.125).unwrap());
    let graph = trace(|t| {
        let x = t.parameter(&state);
        t.update(&state, (0..20).fold(x, |y, _| y.matmul(x)));
    });
    let program = graph.unwrap().compile(&device, Numerics::default()).unwrap();
    let submits = || {
        let before = device.counters().submits;
        program.run([]).unwrap();
        device.counters().submits - before
    };
    submits();
    assert_eq!(submits(), 1);
    device.wait().unwrap();
    assert!(submits() > 1);
    assert_eq!(values(&state), [0.125; 64]);
}

#[test]
fn outputs_come_back_in_one_submit_and_large_ones_in_chunks() {
    let device = gpu().open().unwrap();
    let graph =
        trace(|t| (1..4).for_each(|length| t.output(&length.to_string(), t.arange(length) + 1)))
            .unwrap();
    let outputs = graph.compile(&device, Numerics::default()).unwrap().run([]).unwrap();
    let before = device.counters().submits;
    outputs.download().unwrap();
    let got = Vec::from_iter(outputs.iter().map(|(_, tensor)| tensor.to_vec::<i32>().unwrap()));
    assert_eq!(
        (got, device.counters().submits - before),
        (vec![vec![1], vec![1, 2], vec![1, 2, 3]], 1)
    );

    // More chunks than are ever in flight, and a ragged end.
    let numbers = Vec::from_iter(0..4_300_001);
    let graph =
        trace(|t| t.output("y", t.input("x", gradloom::DType::I32, [numbers.len()]))).unwrap();
    let (program, x) = (
        graph.compile(&device, Numerics::Exact).unwrap(),
        Tensor::new(&numbers, [numbers.len()]).unwrap(),
    );
    assert!(
        program.run([("x", &x)]).unwrap().get("y").unwrap().to_vec::<i32>().unwrap() == numbers
    );
}

#[test]
fn a_check_during_training_sees_one_step() {
    let counts = Vec::from_iter(
        (0..20).map(|at| Parameter::new(&format!("count{at}"), Tensor::scalar(0f32))),
    );
    let graph = trace(|t| {
        counts.iter().for_each(|count| t.update(count, t.parameter(count) + 1.0));
        t.output(
            "sum",
            counts.iter().map(|count| t.parameter(count)).reduce(|a, b| a + b).unwrap(),
        );
    });
    let program = graph.unwrap().compile(&cpu().open().unwrap(), Numerics::Exact).unwrap();
    std::thread::scope(|scope| {
        let training = scope.spawn(|| (0..3000).for_each(|_| drop(program.run([]).unwrap())));
        while !training.is_finished() {
            assert_eq!(program.check([]).unwrap().outputs()[0].absolute, 0.0);
        }
    });
}

#[test]
fn a_graph_that_is_saved_during_training_holds_one_step() {
    let counts = Vec::from_iter(
        (0..20).map(|at| Parameter::new(&format!("count{at}"), Tensor::scalar(0f32))),
    );
    let graph =
        trace(|t| counts.iter().for_each(|count| t.update(count, t.parameter(count) + 1.0)))
            .unwrap();
    let (program, folder) = (
        graph.compile(&Device::reference(), Numerics::Exact).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| (0..3000).for_each(|_| drop(program.run([]).unwrap())));
        for _ in 0..20 {
            graph.save(folder.path().join("step")).unwrap();
            let saved = Vec::from_iter(
                Graph::load(folder.path().join("step")).unwrap().parameters().map(values),
            );
            assert!(saved.iter().all(|count| *count == saved[0]), "{saved:?}");
        }
    });
}

#[test]
fn checking_and_profiling_change_no_parameter() {
    let (count, graph) = counter(64);
    let program = graph.compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
    assert_passes(program.check([]).unwrap());
    let profile = program.profile([]).unwrap();
    assert_eq!(profile.kernels().count(), program.plan().kernels().len());
    assert!(profile.to_string().contains("GB/s in a copy"), "{profile}");
    assert_eq!(values(&count), [0.0; 64]);
}

#[test]
fn wrong_inputs_are_named() {
    let program = function([&[2], &[2]], |[a, b]| a + b)
        .compile(&Device::reference(), Numerics::Exact)
        .unwrap();
    let (right, wrong) = (Tensor::full(F32, [2], 0.0).unwrap(), Tensor::scalar(1));
    let message =
        |inputs: &[(&str, &Tensor)]| program.run(inputs.iter().copied()).unwrap_err().to_string();
    assert_eq!(message(&[("0", &right)]), r#"input "1" (f32[2]) is missing"#);
    assert_eq!(message(&[("0", &wrong)]), r#"input "0" must be f32[2], not i32[]"#);
    assert_eq!(message(&[("0", &right), ("0", &right)]), r#"input "0" is given twice"#);
    assert_eq!(message(&[("x", &right)]), r#"there is no input "x", only ["0", "1"]"#);
}

#[test]
fn shaders_that_differ_only_in_their_headers_compile_once() {
    let device = gpu().open().unwrap();
    let graphs = [[64, 32], [32, 64]].map(|shape| function([&shape], |[x]| x.exp()));
    let programs = graphs.map(|graph| graph.compile(&device, Numerics::default()).unwrap());
    assert_ne!(programs[0].plan().to_wgsl(), programs[1].plan().to_wgsl());
    assert_eq!(device.counters().compilations, 1);
}
