//! What only a new process shows of the probe: its cache, and other sizes of subgroups.

use super::{Folder, exits_with};
use gradloom::DType::F32;
use gradloom::{Attention, trace};

fn output(command: &mut std::process::Command) -> String {
    String::from_utf8(exits_with(0, command).stdout).unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn the_probe_runs_once_and_a_damaged_or_unwritable_cache_only_costs_another() {
    use std::fs;
    let folder = Folder::new();
    // A software adapter has a cache only if it is to be tuned.
    let devices = |cache: &str, options: &str| {
        let mut command = folder.command(&format!("devices --tune 1 --limits webgpu {options}"));
        let all = output(command.env("XDG_CACHE_HOME", folder.path(cache)));
        // A real GPU's speeds differ from one measurement to the next, and without a cache it is not measured.
        let is_speed = |line: &str| line.contains("profile:") || line.contains("calibration:");
        Vec::from_iter(all.lines().filter(|line| !is_speed(line))).join("\n")
    };
    // If it compiles a shader, that fails.
    let compiles = || devices("cache", "--fault probe:0").contains("did not run");
    assert!(compiles());
    let findings = devices("cache", "");
    assert!(findings.contains("holds  the guards against folding hold"), "{findings}");
    assert!(!compiles());

    let entries = fs::read_dir(folder.path("cache/gradloom/probes")).unwrap();
    let files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    let mut damaged = Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
    damaged[0][12] ^= 1;
    damaged[1..].iter_mut().for_each(|bytes| bytes.truncate(bytes.len() - 1));
    files.iter().zip(&damaged).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
    assert_eq!(devices("cache", ""), findings);
    assert!(files.iter().zip(&damaged).all(|(file, bytes)| fs::read(file).unwrap() != *bytes));
    assert!(!compiles());

    fs::write(folder.path("file"), "").unwrap();
    assert_eq!(devices("file", ""), findings);
}

#[test]
fn kernels_are_right_with_each_size_of_subgroups_that_lavapipe_can_have() {
    if !gradloom::Device::adapters()[0].contains("llvmpipe") {
        return;
    }
    let folder = Folder::new();
    let graph = trace(|t| {
        let x = t.input("x", F32, [24, 64]);
        t.output("rows", x.softmax(-1));
        t.output("columns", t.input("tall", F32, [300, 4]).sum(0));
        t.output("vector", t.input("vector", F32, [64]).linear(x));
        t.output("decoded", t.input("query", F32, [1, 64]).attention(x, x, Attention::new()));
        let narrow = t.input("narrow", F32, [24, 8]);
        t.output("attended", narrow.attention(narrow, narrow, Attention::new()));
    });
    graph.unwrap().save(folder.path("model")).unwrap();
    for size in [4, 8, 16] {
        let run = |line: &str| {
            output(folder.command(line).env("LP_NATIVE_VECTOR_WIDTH", (32 * size).to_string()))
        };
        let findings = run("devices");
        assert!(findings.contains(&format!("holds  subgroups have the expected size ({size})")));
        run("check model --backend gpu");
        run("check model --backend gpu --fault subgroup-range");
    }
}
