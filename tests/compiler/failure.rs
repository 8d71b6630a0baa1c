//! A GPU that fails, at every point at which it can.

use super::{eager, function, gpu, is_on_gpu, links, named, normal, product, reason, run, values};
use gradloom::DType::{F32, F64};
use gradloom::{Backend, Device, Error, Fault, Graph, Numerics, Parameter, Result, Tensor, trace};

const STEPS: usize = 3;

/// A step in three parts. The GPU overwrites one parameter, the host updates one from that, and the
/// GPU a third.
struct Training {
    counts: [Parameter; 3],
    graph: Graph,
}

impl Training {
    fn new() -> Training {
        let count = |(name, dtype)| Parameter::new(name, Tensor::full(dtype, [4], 0.0).unwrap());
        let counts = [("first", F32), ("second", F64), ("third", F32)].map(count);
        let graph = trace(|t| {
            let [first, second, third] = counts.each_ref().map(|count| t.parameter(count));
            let one = t.input("one", F32, [4]);
            let new_first = first + one;
            let new_second = second * 2.0 + 2.0 - new_first.cast(F64);
            let new_third = third * 2.0 + 2.0 - new_second.cast(F32);
            counts
                .iter()
                .zip([new_first, new_second, new_third])
                .for_each(|(count, new)| t.update(count, new));
            t.output("steps", new_third.max(0));
        });
        Training { graph: graph.unwrap(), counts }
    }

    /// Each count, which is the number of steps that have been applied to it.
    fn counts(&self) -> [Result<f32>; 3] {
        self.counts.each_ref().map(|count| Ok(count.get()?.cast(F32)?.to_vec::<f32>()?[3]))
    }

    /// Trains until a run fails, and holds the counts to the number of runs that did not.
    fn train(&self, device: &Device) -> Result<()> {
        let (program, one) =
            (self.graph.compile(device, Numerics::default())?, Tensor::full(F32, [4], 1.0)?);
        let (mut applied, mut kept) = (0.0, Vec::new());
        let outcome = (0..STEPS).try_for_each(|_| {
            let outputs = program.run([("one", &one)])?;
            applied += 1.0;
            // What is held makes the next run allocate, and copy the parameter before it overwrites
            // it.
            kept.push((outputs, self.counts[0].get()?));
            Ok(())
        });
        let results = kept
            .iter()
            .zip(1u8..)
            .map(|((outputs, _), step)| (outputs.scalar("steps"), f32::from(step)));
        let mut loss = Ok(());
        for (got, expected) in results.chain(self.counts().map(|count| (count, applied))) {
            match got {
                Ok(got) => assert_eq!(got, expected),
                Err(Error::Lost(cause)) if cause.contains("only copy") => {
                    loss = Err(Error::Lost(cause))
                }
                Err(other) => panic!("{other}"),
            }
        }
        outcome.and(loss)
    }
}

/// The outcome of training with a fault at each of its occasions.
fn at_every_point(
    fault: fn(u64) -> Fault,
    occasions: fn(gradloom::Counters) -> u64,
    backend: Backend,
) -> Vec<Result<()>> {
    let sound = eager().open().unwrap();
    Training::new().train(&sound).unwrap();
    let count = occasions(sound.counters());
    assert!(count >= 2);
    let train =
        |at| Training::new().train(&eager().backend(backend).fault(fault(at)).open().unwrap());
    (0..count).map(train).collect()
}

#[test]
fn training_goes_on_whichever_shader_fails_to_compile() {
    let outcomes =
        at_every_point(Fault::Compilation, |counters| counters.compilations, Backend::Auto);
    outcomes.into_iter().for_each(Result::unwrap);
}

#[test]
fn training_goes_on_wherever_memory_runs_out() {
    at_every_point(Fault::Memory, |counters| counters.allocations, Backend::Auto)
        .into_iter()
        .for_each(Result::unwrap);
}

#[test]
fn a_strict_device_reports_that_memory_ran_out_and_keeps_every_parameter() {
    for outcome in at_every_point(Fault::Memory, |counters| counters.allocations, Backend::Gpu) {
        assert!(
            matches!(&outcome, Err(Error::Device(cause)) if cause.contains("cannot allocate")),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_lost_device_gives_the_right_answer_or_says_what_is_gone() {
    let outcomes = at_every_point(Fault::Loss, |counters| counters.submits, Backend::Auto);
    // The first step starts from values that the host has too, so it can be taken again there.
    assert!(outcomes[0].is_ok(), "{outcomes:?}");
    let losses = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    assert!(
        losses
            .iter()
            .all(|error| matches!(error, Error::Lost(cause) if cause.contains("the GPU was lost"))),
        "{losses:?}"
    );
    for words in [
        "parameter \"first\": its only copy is gone, as a run failed while updating it",
        "only copy of a tensor",
    ] {
        assert!(
            losses.iter().any(|error| error.to_string().contains(words)),
            "{words} is not in {losses:?}"
        );
    }
}

#[test]
fn a_killed_step_is_taken_again_or_is_an_error() {
    // Beside its dispatches, a submit here has a few copies, and a mark or a receipt.
    let commands = |counters: gradloom::Counters| counters.dispatches + 3 * counters.submits;
    let outcomes = at_every_point(Fault::Kill, commands, Backend::Auto);
    // The host sees the first kill within the first step, whose old values it has.
    assert!(outcomes[0].is_ok() && outcomes[outcomes.len() - 1].is_ok(), "{outcomes:?}");
    let losses = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    let names_the_kill =
        |error: &Error| matches!(error, Error::Lost(cause) if cause.contains("killed a submit"));
    assert!(!losses.is_empty() && losses.iter().all(names_the_kill), "{losses:?}");
}

#[test]
fn a_parameter_that_was_lost_serves_again_once_it_is_set() {
    let count = Parameter::new("count", Tensor::full(F32, [4], 0.0).unwrap());
    let graph = trace(|t| t.update(&count, t.parameter(&count) + 1.0)).unwrap();
    let device = eager().fault(Fault::Loss(0)).open().unwrap();
    let program = graph.compile(&device, Numerics::default()).unwrap();
    program.run([]).unwrap();
    assert!(
        device.wait().unwrap_err().to_string().starts_with("the GPU was lost") && !device.has_gpu()
    );
    assert!(
        program.run([]).unwrap_err().to_string().starts_with("parameter \"count\": the only copy")
    );

    count.set(device.upload(&Tensor::full(F32, [4], 7.0).unwrap()).unwrap()).unwrap();
    program.run([]).and_then(|_| device.wait()).unwrap();
    assert_eq!(values(&count), [8.0; 4]);
    assert!(reason(&program.plan(), "gpu map").starts_with("the GPU was lost"));
}

#[test]
fn a_link_that_fails_is_marked_for_the_device_and_the_next_one_gets_its_work() {
    let builder = eager().chain(["gpu tiles", "gpu matvec"]).fault(Fault::Compilation(0));
    let (device, ones) = (builder.open().unwrap(), Tensor::full(F32, [32, 32], 1.0).unwrap());
    assert_eq!(run(&product(32), &device, &[ones.clone(), ones]), [32.0; 1024]);
    let later = device.plan(&product(64), Numerics::default()).unwrap();
    assert!(
        links(&later) == ["gpu matvec"] && reason(&later, "gpu tiles").contains("cannot compile"),
        "{later}"
    );

    let strict = gpu().fault(Fault::Compilation(0)).open().unwrap();
    assert!(
        product(32)
            .compile(&strict, Numerics::default())
            .unwrap_err()
            .to_string()
            .contains("cannot compile")
    );
}

#[test]
fn memory_that_runs_out_takes_only_that_program_off_the_gpu() {
    let (device, graph) =
        (eager().fault(Fault::Memory(0)).open().unwrap(), function([&[4]], |[x]| x + 1.0));
    let program = graph.compile(&device, Numerics::default()).unwrap();
    let x = device.upload(&Tensor::full(F32, [4], 1.0).unwrap()).unwrap();
    assert_eq!(
        program.run([("0", &x)]).unwrap().get("y").unwrap().to_vec::<f32>().unwrap(),
        [2.0; 4]
    );
    assert!(reason(&program.plan(), "gpu map").contains("cannot allocate"), "{}", program.plan());
    assert_eq!(is_on_gpu(&device.plan(&graph, Numerics::default()).unwrap()), [true]);
}

#[test]
fn a_strict_device_that_is_lost_runs_nothing_more() {
    let (device, graph) =
        (gpu().fault(Fault::Loss(0)).open().unwrap(), function([&[4]], |[x]| x + 1.0));
    let (program, x) = (
        graph.compile(&device, Numerics::default()).unwrap(),
        Tensor::full(F32, [4], 1.0).unwrap(),
    );
    assert!(matches!(program.run([("0", &x)]).unwrap().download(), Err(Error::Lost(_))));
    let compiled = graph.compile(&device, Numerics::default()).map(drop);
    for outcome in
        [program.run([("0", &x)]).map(drop), compiled, device.upload(&x).map(drop), device.wait()]
    {
        assert!(outcome.unwrap_err().to_string().starts_with("the GPU was lost"));
    }
}

#[test]
fn threads_that_share_a_program_outlive_its_gpu() {
    let (device, graph) =
        (eager().fault(Fault::Loss(40)).open().unwrap(), function([&[4]], |[x]| x + 1.0));
    let (program, x) = (
        graph.compile(&device, Numerics::default()).unwrap(),
        Tensor::full(F32, [4], 1.0).unwrap(),
    );
    let answer = || program.run([("0", &x)]).unwrap().get("y").unwrap().to_vec::<f32>();
    let keep_asking = || {
        // A result that was on its way is lost, and then no other.
        let answers = Vec::from_iter((0..30).filter_map(|_| answer().ok()));
        assert!(
            answers.len() >= 29 && answers.iter().all(|answer| answer == &[2.0; 4]),
            "{answers:?}"
        );
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(keep_asking))));
    assert!(!device.has_gpu());
}

#[test]
fn heavy_kernels_do_not_share_a_submit() {
    let device = gpu().chain(["gpu tiles"]).tuning(Default::default()).open().unwrap();
    let submits = |side: usize| {
        let graph = function([&[side, side]], |[x]| x.matmul(x).matmul(x).matmul(x));
        let x = [device.upload(&Tensor::full(F32, [side; 2], 0.0).unwrap()).unwrap()];
        let (program, before) =
            (graph.compile(&device, Numerics::default()).unwrap(), device.counters().submits);
        program.run(named(&graph, &x)).unwrap();
        device.counters().submits - before
    };
    // What is heavy depends on the adapter.
    let heavy = if device.to_string().contains("software") { 512 } else { 4096 };
    assert!(submits(16) == 1 && submits(heavy) >= 3);
}

#[test]
fn a_kernel_too_large_for_the_hosts_memory_is_an_error() {
    let graph = function([&[1 << 22]], |[x]| (x.unsqueeze(0) + x.unsqueeze(1)).exp().sum(..));
    let (program, x) =
        (graph.compile(&gradloom::Device::reference(), Numerics::Exact).unwrap(), normal(&graph));
    let error = program.run(named(&graph, &x)).unwrap_err().to_string();
    assert!(error.contains("the host cannot allocate"), "{error}");
}
