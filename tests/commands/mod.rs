//! The command line, and the files that it reads and writes.

mod adapters;
mod answering;
#[cfg(all(target_os = "linux", feature = "onnx"))]
mod bad_files;
mod changing_files;
mod checkpoints;
#[cfg(feature = "onnx")]
mod computed_shapes;
mod devices;
mod generating;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod inspecting;
mod numpy;
mod running;
mod saved_graphs;
mod usage;

use gradloom::DType::F32;
use gradloom::files::{read_tensors, write_tensors};
use gradloom::{Graph, Parameter, Tensor, trace};
use std::path::PathBuf;
use std::process::{Command, Output};
use tempfile::TempDir;

/// A scratch folder in which commands run.
struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    /// With [`affine`] saved as `model`, and an input for it as `in`.
    fn with_model() -> Folder {
        let folder = Folder::new();
        affine().save(folder.path("model")).unwrap();
        folder.write("in", [("x", &Tensor::new(&[1f32, 2.0], [1, 2]).unwrap())]);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write<'a>(&self, name: &str, tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>) {
        write_tensors(self.path(name), tensors).unwrap();
    }

    fn read(&self, file: &str, tensor: &str) -> Vec<f32> {
        read_tensors(self.path(file)).unwrap()[tensor].to_vec().unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gradloom"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        command
    }

    /// What a command prints, once it has succeeded.
    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        String::from_utf8(exits_with(0, &mut self.command(line)).stdout).unwrap()
    }

    /// Asserts that a command exits with `code` and no result, and names `cause`.
    #[track_caller]
    fn fails(&self, line: &str, code: i32, cause: &str) {
        let Output { stdout, stderr, .. } = exits_with(code, &mut self.command(line));
        let message = String::from_utf8(stderr).unwrap();
        assert!(
            stdout.is_empty() && message.contains(cause),
            "`{line}` does not say {cause:?}, but:\n{message}"
        );
    }
}

#[track_caller]
fn exits_with(code: i32, command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{stdout}{stderr}");
    output
}

/// `y = relu(x . [[1, 2], [3, 4], [-5, -6]]' + [10, 20, 1])`.
fn affine() -> Graph {
    let weight =
        Parameter::new("weight", Tensor::new(&[1f32, 2.0, 3.0, 4.0, -5.0, -6.0], [3, 2]).unwrap());
    let bias = Tensor::new(&[10f32, 20.0, 1.0], [3]).unwrap();
    trace(|t| t.output("y", (t.input("x", F32, [1, 2]).linear(&weight) + &bias).relu())).unwrap()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32], tolerance: f32) {
    assert_eq!(got.len(), wanted.len());
    for (at, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        assert!((got - wanted).abs() <= tolerance, "element {at} is {got}, not {wanted}");
    }
}
