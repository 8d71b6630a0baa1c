//! `run` and `grad`.

use super::{Folder, assert_close, exits_with};
use gradloom::Tensor;
use std::fs;

#[test]
fn run_writes_the_outputs_on_every_backend() {
    let folder = Folder::with_model();
    let backends = [
        "auto",
        "gpu",
        "gpu --limits webgpu",
        "cpu --threads 3",
        "reference",
        "gpu --numerics exact",
    ];
    for (number, backend) in backends.into_iter().enumerate() {
        assert_eq!(
            folder.succeeds(&format!(
                "run model --input in --output out{number} --backend {backend}"
            )),
            ""
        );
        assert_close(&folder.read(&format!("out{number}"), "y"), &[15.0, 31.0, 0.0], 1e-4);
    }
}

#[test]
fn grad_differentiates_by_inputs_and_weights() {
    let folder = Folder::with_model();
    folder.succeeds("grad model --input in --output out --wrt x,weight");
    assert_eq!(folder.read("out", "x"), [4.0, 6.0]);
    assert_eq!(folder.read("out", "weight"), [1.0, 2.0, 1.0, 2.0, 0.0, 0.0]);
    folder.fails(
        "grad model --input in --output out --wrt z",
        1,
        "no input or weight called \"z\"",
    );
}

#[test]
fn inputs_that_do_not_fit_are_named_and_leave_the_old_output() {
    let folder = Folder::with_model();
    fs::write(folder.path("out"), "old").unwrap();
    folder.write("none", []);
    folder.write("long", [("x", &Tensor::new(&[1f32; 3], [1, 3]).unwrap())]);
    folder.write("whole", [("x", &Tensor::new(&[i32::MAX; 2], [1, 2]).unwrap())]);
    let whole = fs::read(folder.path("in")).unwrap();
    fs::write(folder.path("cut"), &whole[..whole.len() - 1]).unwrap();
    let causes = [
        ("none", "\"x\""),
        ("long", "f32[1, 3]"),
        ("whole", "must be f32, and converting it from i32 would change"),
        ("cut", "cut: it is not a whole safetensors file"),
        ("absent", "absent: "),
    ];
    for (input, cause) in causes {
        folder.fails(&format!("run model --input {input} --output out"), 1, cause);
    }
    assert_eq!(fs::read(folder.path("out")).unwrap(), b"old");
    folder.fails("run model --input in --output nowhere/out", 1, "nowhere/out: cannot write it");
}

#[test]
fn the_output_may_not_replace_a_part_of_the_model() {
    let (saved, checkpoint) = (Folder::with_model(), super::checkpoints::checkpoint());
    let parts = [
        (&saved, "model", "model"),
        (&saved, "model", "./model.safetensors"),
        (&checkpoint, ".", "model.safetensors"),
        (&checkpoint, ".", "config.json"),
    ];
    for (folder, model, part) in parts {
        let before = fs::read(folder.path(part)).unwrap();
        folder.fails(
            &format!("run {model} --input in --output {part}"),
            1,
            "one of the model's own files",
        );
        assert_eq!(fs::read(folder.path(part)).unwrap(), before);
    }
    saved.fails("grad model --input in --output model --wrt x", 1, "one of the model's own files");
}

#[test]
fn a_gpu_that_fails_costs_auto_a_warning_and_fails_a_strict_run() {
    let folder = Folder::with_model();
    for (fault, cause) in [
        ("compilation:0", "cannot compile"),
        ("memory:1", "cannot allocate"),
        ("loss:0", "was lost"),
    ] {
        let line =
            format!("run model --input in --output {} --adapter 0 --fault {fault}", &fault[..4]);
        let eager = ["--chain", "gpu matvec", "--threshold", "gpu matvec=0"];
        let log =
            String::from_utf8(exits_with(0, folder.command(&line).args(eager)).stderr).unwrap();
        assert!(
            ["WARN", "goes down the chain", cause].iter().all(|words| log.contains(words)),
            "{log}"
        );
        assert_eq!(folder.read(&fault[..4], "y"), [15.0, 31.0, 0.0]);
        folder.fails(&format!("{line} --backend gpu"), 1, cause);
    }
}

#[test]
fn a_model_that_is_not_there_is_named() {
    let folder = Folder::with_model();
    for model in ["absent", "./folder/absent", "folder/absent.onnx"] {
        folder.fails(
            &format!("run {model} --input in --output out"),
            1,
            &format!("{model}: there is no such file"),
        );
    }
    folder.fails("run model.safetensors --input in --output out", 1, "one part of a model");
}

/// Only where Vulkan is the one way to a GPU does an empty list of its drivers leave none.
#[cfg(target_os = "linux")]
#[test]
fn without_an_adapter_auto_still_runs_and_gpu_refuses() {
    let folder = Folder::with_model();
    let run = |code, line| {
        exits_with(code, folder.command(line).env("VK_DRIVER_FILES", folder.path("no driver")))
    };
    run(0, "run model --input in --output out");
    assert_eq!(folder.read("out", "y"), [15.0, 31.0, 0.0]);
    assert!(run(0, "devices").stdout.starts_with(b"no GPU adapter"));
    assert!(
        String::from_utf8(run(1, "run model --input in --output out --backend gpu").stderr)
            .unwrap()
            .contains("adapter")
    );
    assert!(String::from_utf8(run(0, "emit model").stdout).unwrap().contains("@compute"));
}
