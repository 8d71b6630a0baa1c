//! StableHLO export, with JAX as the judge. The table of ops and the random graphs also go through
//! [`through_jax`].

mod control;
mod edges;
mod training;

use gradloom::files::{read_tensors, write_tensors};
use gradloom::{Graph, Tensor};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Once;

/// A command that runs one of the repository's Python scripts on the CPU, with the pinned packages.
fn python(script: &str) -> Command {
    static INSTALL: Once = Once::new();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = || Command::new(root.join("scripts/python"));
    INSTALL.call_once(|| drop(printed(python().arg("--version").output().unwrap())));
    let mut command = python();
    command
        .arg(root.join(script))
        .env("JAX_PLATFORMS", "cpu")
        .env("PYTHONPATH", root.join("examples/data_parallel"));
    command
}

/// What a command printed, once it has succeeded.
#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The outputs that JAX gives for each exported graph and its inputs. One process takes all, as it
/// is slow to start.
pub fn through_jax(jobs: &[(Graph, Vec<Tensor>)]) -> Vec<Vec<Tensor>> {
    let folder = tempfile::tempdir().unwrap();
    let file = |job: usize, extension: &str| folder.path().join(format!("{job}.{extension}"));
    for (job, (graph, inputs)) in jobs.iter().enumerate() {
        std::fs::write(file(job, "mlir"), graph.to_stablehlo().unwrap()).unwrap();
        let names = Vec::from_iter(graph.inputs().map(|(name, ..)| format!("input/{name}")));
        write_tensors(file(job, "arguments"), names.iter().map(String::as_str).zip(inputs))
            .unwrap();
    }
    printed(python("tests/stablehlo/run.py").arg(folder.path()).output().unwrap());
    let outputs = |(job, (graph, _)): (usize, &(Graph, _))| {
        let results = read_tensors(file(job, "results")).unwrap();
        let output = |(name, dtype, shape): (&str, _, &[usize])| {
            let result = &results[&format!("output/{name}")];
            assert_eq!((result.dtype(), result.shape()), (dtype, shape), "{name}");
            result.clone()
        };
        graph.outputs().map(output).collect()
    };
    jobs.iter().enumerate().map(outputs).collect()
}
