//! Training that goes on elsewhere: after its process is killed, or on another processor.

use super::{Run, bits};
use gradloom::{Backend, DType, Tensor};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

const TEST: &str = "training::resuming::a_run_that_is_killed_and_resumed_ends_with_the_same_bits";
/// Makes the test the process that is killed, and names its checkpoint.
const VICTIM: &str = "GRADLOOM_TEST_VICTIM";
/// It is odd, so that half of the checkpoints hold gathered gradients.
const STEPS_PER_CHECKPOINT: usize = 3;

/// A run whose saves take long enough to be caught.
fn heavy_run() -> Run {
    let run = Run::new(7);
    run.weights.buffer("ballast", Tensor::full(DType::F32, [1 << 18], 1.0).unwrap()).unwrap();
    run
}

fn resumed(checkpoint: &Path) -> Run {
    let run = heavy_run();
    run.optimiser.load_checkpoint(checkpoint).unwrap();
    run
}

fn train_until_killed(checkpoint: &Path) {
    let run = resumed(checkpoint);
    // The bound ends a victim whose killer has failed.
    for _ in 0..2000 {
        run.until(run.steps() + STEPS_PER_CHECKPOINT);
        run.optimiser.save_checkpoint(checkpoint).unwrap();
        // Leaves time for a kill between saves.
        thread::sleep(Duration::from_millis(5));
    }
}

fn unfinished_saves(checkpoint: &Path) -> Vec<PathBuf> {
    let files =
        fs::read_dir(checkpoint.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file != checkpoint).collect()
}

fn wait_until(victim: &mut Child, mut condition: impl FnMut() -> bool) {
    while !condition() {
        assert_eq!(victim.try_wait().unwrap(), None, "it ended by itself");
        thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_with_the_same_bits() {
    if let Some(checkpoint) = env::var_os(VICTIM) {
        return train_until_killed(checkpoint.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, watcher) = (folder.path().join("checkpoint"), heavy_run());
    watcher.optimiser.save_checkpoint(&checkpoint).unwrap();
    let saved_steps =
        || watcher.optimiser.load_checkpoint(&checkpoint).map(|()| watcher.steps()).unwrap();

    // A kill can miss its moment. What it leaves behind says where it fell.
    let (mut within_saves, mut between_saves) = (0, 0);
    while within_saves < 2 || between_saves < 2 {
        assert!(
            within_saves + between_saves < 200,
            "{within_saves} kills fell within a save, {between_saves} between"
        );
        let (before, aims_at_a_save) = (saved_steps(), within_saves < 2);
        let mut command = Command::new(env::current_exe().unwrap());
        let mut victim = command
            .args(["--exact", TEST])
            .env(VICTIM, &checkpoint)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        wait_until(&mut victim, || saved_steps() > before);
        wait_until(&mut victim, || unfinished_saves(&checkpoint).is_empty() != aims_at_a_save);
        victim.kill().unwrap();
        assert!(!victim.wait().unwrap().success());
        let remains = unfinished_saves(&checkpoint);
        *(if remains.is_empty() { &mut between_saves } else { &mut within_saves }) += 1;
        remains.iter().for_each(|file| fs::remove_file(file).unwrap());
    }

    let (survivor, undisturbed) = (resumed(&checkpoint), heavy_run());
    let (done, end) = (survivor.steps(), survivor.steps() + 5);
    assert_eq!(survivor.until(end), undisturbed.until(end)[done..]);
    assert!(bits(&survivor.weights) == bits(&undisturbed.weights));
}

#[test]
fn a_run_that_starts_on_the_gpu_and_resumes_on_the_cpu_ends_with_the_bits_of_one_that_never_moved()
{
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("checkpoint");
    let on_gpu = Run::on(Backend::Gpu, 7);
    let mut losses = on_gpu.until(21);
    on_gpu.optimiser.save_checkpoint(&checkpoint).unwrap();

    let on_cpu = Run::new(7);
    on_cpu.optimiser.load_checkpoint(&checkpoint).unwrap();
    losses.extend(on_cpu.until(40));

    let undisturbed = Run::new(7);
    assert_eq!(losses, undisturbed.until(40));
    assert!(bits(&on_cpu.weights) == bits(&undisturbed.weights));
}
