//! The tuner and its cache. Which layout wins is a matter of timing, so nothing here depends on it.

use super::{assert_passes, function, gpu, named, normal, run, values};
use gradloom::{Counters, DType, Device, Graph, Numerics, Parameter, Tensor, trace};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

fn rows() -> Graph {
    function([&[128, 1024]], |[x]| x.softmax(-1))
}

/// Compiles on a new device and checks the result. Gives how many shaders that took, and the chosen
/// one.
fn compile(cache: &Path, budget: Duration) -> (u64, String) {
    let (graph, device) = (rows(), gpu().tuning(budget).cache(cache).open().unwrap());
    let program = graph.compile(&device, Numerics::default()).unwrap();
    assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());
    (device.counters().compilations, program.plan().to_wgsl())
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    // One whose name starts with a dot is still being written.
    paths
        .filter(|path| {
            path.is_file() && !path.file_name().unwrap().to_str().unwrap().starts_with('.')
        })
        .collect()
}

const AMPLE: Duration = Duration::from_secs(600);

#[test]
fn a_choice_is_timed_once_and_a_damaged_cache_only_costs_time() {
    let cache = tempfile::tempdir().unwrap();
    let (tried, chosen) = compile(cache.path(), AMPLE);
    assert!(tried > 1);
    assert_eq!(compile(cache.path(), AMPLE), (1, chosen));
    let [file] = &files(cache.path())[..] else { panic!("one kernel has one entry") };
    for damage in [&b""[..], b"1 0000", b"99999 x", b"\xff\xfe"] {
        fs::write(file, damage).unwrap();
        assert_eq!(compile(cache.path(), AMPLE).0, tried);
    }
}

#[test]
fn tuners_can_share_a_cache() {
    let cache = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| compile(cache.path(), AMPLE))))
    });
    assert_eq!((files(cache.path()).len(), compile(cache.path(), AMPLE).0), (1, 1));
}

#[test]
fn a_cache_that_cannot_be_written_does_no_harm() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(compile(file.path(), AMPLE).0 > 1);
}

#[test]
fn without_a_budget_the_default_layout_runs() {
    let cache = tempfile::tempdir().unwrap();
    let default = gpu().open().unwrap().plan(&rows(), Numerics::default()).unwrap().to_wgsl();
    assert_eq!(compile(cache.path(), Duration::ZERO), (1, default));
    assert!(files(cache.path()).is_empty());
}

#[test]
fn what_a_budget_did_not_reach_waits_for_another_budget() {
    let cache = tempfile::tempdir().unwrap();
    assert_eq!(compile(cache.path(), Duration::from_nanos(1)).0, 1);
    assert_eq!(files(cache.path()).len(), 1);
    assert!(compile(cache.path(), AMPLE).0 > 1);
}

/// A device that is tuned in the background, after each `interval` of running.
fn tuned_late(cache: &Path, interval: Duration) -> Device {
    gpu().cache(cache).tuning_interval(interval).open().unwrap()
}

#[test]
fn by_default_a_first_result_waits_for_no_tuning_and_takes_the_cached_choices() {
    let cache = tempfile::tempdir().unwrap();
    let first_result = || {
        let (graph, device) = (rows(), gpu().cache(cache.path()).open().unwrap());
        let program = graph.compile(&device, Numerics::default()).unwrap();
        program.run(named(&graph, &normal(&graph))).unwrap().download().unwrap();
        (device.counters().compilations, program.plan().to_wgsl())
    };
    assert_eq!(first_result(), compile(cache.path(), Duration::ZERO));
    assert!(files(cache.path()).is_empty());
    let (_, chosen) = compile(cache.path(), AMPLE);
    assert_eq!(first_result(), (1, chosen));
}

#[test]
fn a_program_that_runs_on_is_tuned_for_the_next_compilation_and_does_not_change() {
    let cache = tempfile::tempdir().unwrap();
    let steps = Parameter::new("steps", Tensor::full(DType::F32, [4], 0.0).unwrap());
    let graph = trace(|t| {
        t.output("y", t.input("x", DType::F32, [128, 1024]).softmax(-1));
        t.update(&steps, t.parameter(&steps) + 1.0);
    })
    .unwrap();
    let device = tuned_late(cache.path(), Duration::from_millis(1));
    let program = graph.compile(&device, Numerics::default()).unwrap();
    let inputs = normal(&graph);
    let step =
        || program.run(named(&graph, &inputs)).unwrap().get("y").unwrap().to_bytes().unwrap();
    let (first, shaders) = (step(), program.plan().to_wgsl());
    let Counters { compilations, .. } = device.counters();

    let began = Instant::now();
    let mut count = 1.0;
    let mut is_tuned = false;
    while !is_tuned {
        assert!(began.elapsed() < AMPLE, "it was never tuned");
        is_tuned = !files(cache.path()).is_empty();
        assert!(step() == first);
        count += 1.0;
    }
    assert_eq!(values(&steps), [count; 4]);
    assert_eq!((program.plan().to_wgsl(), device.counters().compilations), (shaders, compilations));
    // No other layout is compiled, as the choice is known.
    assert_eq!(compile(cache.path(), AMPLE).0, 1);
}

#[test]
fn pipelines_are_kept_and_a_damaged_one_only_costs_time() {
    let cache = tempfile::tempdir().unwrap();
    let result = || run(&rows(), &tuned_late(cache.path(), Duration::MAX), &normal(&rows()));
    let first = result();
    if !tuned_late(cache.path(), Duration::MAX).to_string().contains("Vulkan") {
        return;
    }
    let [file] = &files(&cache.path().join("pipelines"))[..] else {
        panic!("one shader, one file")
    };
    let whole = fs::read(file).unwrap();
    for damage in [&whole[..], &whole[..whole.len() - 1], b"", &[0xff; 4096]] {
        fs::write(file, damage).unwrap();
        assert_eq!(result(), first);
        assert_eq!(fs::read(file).unwrap().len(), whole.len());
    }
}
