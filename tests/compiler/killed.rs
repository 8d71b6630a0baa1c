//! Submits that the system kills without a word, as on Metal.

use super::{function, gpu, values};
use gradloom::DType::F32;
use gradloom::{Device, Error, Fault, Numerics, Parameter, Result, Tensor, trace};

/// Has `work`, which checks its own results, meet a kill at each of its commands in turn. Each must
/// end in an error that says so. It gives the number of commands.
fn kill_each_command(work: impl Fn(&Device) -> Result<()>) -> u64 {
    let outcome = |at| work(&gpu().fault(Fault::Kill(at)).open().unwrap());
    let commands = (0..).find(|&at| match outcome(at) {
        Ok(()) => true,
        Err(Error::Device(cause) | Error::Lost(cause)) if cause.contains("killed a submit") => {
            false
        }
        Err(other) => panic!("command {at}: {other}"),
    });
    commands.unwrap()
}

fn full(value: f64) -> Tensor {
    Tensor::full(F32, [4], value).unwrap()
}

#[test]
fn no_result_is_read_from_a_killed_submit() {
    let graph = function([&[4]], |[x]| x.cumsum(0).cumsum(0));
    let commands = kill_each_command(|device| {
        let program = graph.compile(device, Numerics::default())?;
        let y = program.run([("0", &full(1.0))])?.get("y")?.to_vec::<f32>()?;
        assert_eq!(y, [1.0, 3.0, 6.0, 10.0]);
        Ok(())
    });
    // Two dispatches and their mark, and a copy and its receipt.
    assert_eq!(commands, 5);
}

#[test]
fn a_killed_download_does_not_give_the_last_one_again() {
    let graph =
        trace(|t| (1..4).for_each(|at| t.output(&at.to_string(), t.arange(4) * at))).unwrap();
    let commands = kill_each_command(|device| {
        let outputs = graph.compile(device, Numerics::default())?.run([])?;
        for at in 1..4 {
            assert_eq!(outputs.get(&at.to_string())?.to_vec::<i32>()?, [0, at, 2 * at, 3 * at]);
        }
        Ok(())
    });
    assert!(commands >= 2 + 3 * 2, "{commands}");
}

#[test]
fn a_killed_upload_is_an_error_of_what_reads_it() {
    // Two chunks.
    const LENGTH: usize = 600_000;
    let graph = function([&[LENGTH]], |[x]| x.min(..));
    let ones = Tensor::full(F32, [LENGTH], 1.0).unwrap();
    let commands = kill_each_command(|device| {
        let program = graph.compile(device, Numerics::default())?;
        assert_eq!(program.run([("0", &ones)])?.scalar::<f32>("y")?, 1.0);
        Ok(())
    });
    assert!(commands >= 2 * 2 + 4, "{commands}");
}

#[test]
fn waiting_reports_a_killed_step_that_nothing_reads() {
    let step = |device: &Device| {
        let count = Parameter::new("count", full(0.0));
        let graph = trace(|t| t.update(&count, t.parameter(&count) + 1.0))?;
        graph.compile(device, Numerics::default())?.run([]).map(|_| count)
    };
    let commands = kill_each_command(|device| step(device).and_then(|_| device.wait()));
    // A dispatch, its mark and a receipt.
    assert_eq!(commands, 3);

    let device = gpu().fault(Fault::Kill(0)).open().unwrap();
    let count = step(&device).unwrap();
    assert!(matches!(count.get().and_then(|own| own.to_vec::<f32>()), Err(Error::Lost(_))));
    assert!(!device.has_gpu());
    assert_eq!(values(&step(&gpu().open().unwrap()).unwrap()), [1.0; 4]);
}

#[test]
fn a_killed_run_does_not_pass_its_assertions() {
    let graph = trace(|t| {
        let least = t.input("x", F32, [4]).min(..);
        t.assert(least.greater(0.0), least, "it is not positive");
        t.output("y", least);
    });
    let graph = graph.unwrap();
    let commands = kill_each_command(|device| {
        graph.compile(device, Numerics::default())?.run([("x", &full(-1.0))])?;
        match device.wait() {
            Err(Error::EarlierRun(cause)) if cause.contains("not positive") => Ok(()),
            outcome => Err(outcome.unwrap_err()),
        }
    });
    assert!(commands >= 4, "{commands}");
}
