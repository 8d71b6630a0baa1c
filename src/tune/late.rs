//! Tuning beside a program that has run for long enough to repay it.
//!
//! Another layout may give other bits, so the program keeps its own. The choices go to the cache,
//! for the next compilation.
//!
//! A run only reads the clock, and now and then starts a thread that tunes one kernel. That thread
//! shares nothing with the program but the GPU's queue: it works on buffers of its own, and submits
//! a few milliseconds of work at a time.

use super::race::{Clock, fastest};
use super::{Entrant, recall};
use crate::backend::gpu::Gpu;
use crate::sync::lock;
use crate::{Error, Kernel, Plan, Result};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A program's memory is all in use by now, so a trial must add little to it.
const MOST_TRAFFIC: usize = 256 << 20;
/// The program's submits queue behind a trial's, so a kernel that may take longer is left alone.
const LONGEST_KERNEL: Duration = Duration::from_millis(100);
/// The longest that the timing of one kernel goes on starting rounds.
const LONGEST_RACE: Duration = Duration::from_millis(200);

/// Whether a thread of this process is tuning. Two would disturb each other's timing.
static IS_AT_WORK: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The open kernels of one plan, and how long that plan has run.
pub(crate) struct LateTuner {
    gpu: Arc<Gpu>,
    folder: PathBuf,
    /// How long the plan runs before each kernel is tuned.
    interval: Duration,
    /// A longer time between two runs was not spent on the first.
    longest_run: Duration,
    progress: Mutex<Progress>,
}

struct Progress {
    /// The heaviest last.
    open: Vec<Entrant>,
    last_run: Option<Instant>,
    /// The time in runs since the last kernel's turn.
    busy: Duration,
}

impl LateTuner {
    /// Gives each kernel its cached layout. There is a tuner if any is left that it can time.
    pub fn new(
        plan: &mut Plan,
        gpu: &Arc<Gpu>,
        interval: Duration,
        folder: &Path,
    ) -> Option<LateTuner> {
        let mut open = recall(plan, gpu, Some(folder));
        open.retain(|Entrant { kernel, .. }| {
            kernel.traffic() <= MOST_TRAFFIC && gpu.longest_time(kernel.weight()) <= LONGEST_KERNEL
        });
        open.reverse();
        (gpu.can_time_beside_runs() && !open.is_empty()).then(|| LateTuner {
            gpu: gpu.clone(),
            folder: folder.into(),
            interval,
            longest_run: gpu.longest_time(plan.kernels.iter().map(Kernel::weight).sum()),
            progress: Mutex::new(Progress { open, last_run: None, busy: Duration::ZERO }),
        })
    }

    /// Notes that a run begins, and starts to tune the next kernel if that is due. It never waits.
    pub fn note_run(&self) {
        let Progress { open, last_run, busy } = &mut *lock(&self.progress);
        let now = Instant::now();
        let Some(last) = last_run.replace(now) else { return };
        *busy += (now - last).min(self.longest_run);
        if *busy < self.interval || open.is_empty() {
            return;
        }
        let Some(turn) = Turn::take() else { return };
        *busy = Duration::ZERO;
        let entrant = open.pop().expect("one is open");
        let gpu = self.gpu.apart();
        let folder = self.folder.clone();
        let work = move || {
            if let Err(cause) = tune(&entrant, &gpu, &folder) {
                tracing::debug!("cannot tune {}: {cause}", entrant.kernel.name());
            }
            // Freeing its pipelines is work for the driver too.
            drop(gpu);
            drop(turn);
        };
        if let Err(cause) = std::thread::Builder::new().name("gradloom-tuner".into()).spawn(work) {
            tracing::debug!("cannot start a thread to tune: {cause}");
        }
    }
}

/// Times the layouts of one kernel, and caches the choice. They compile one after another, which
/// leaves the other cores to the program.
fn tune(entrant: &Entrant, gpu: &Gpu, folder: &Path) -> Result<()> {
    // Another program may have had the same kernel.
    if entrant.cached(gpu, folder).is_some() {
        return Ok(());
    }
    let mut layouts = Vec::new();
    for choice in 0..entrant.default().choices {
        layouts.extend(entrant.compiled(gpu, choice));
        if IS_EXITING.load(Ordering::Relaxed) {
            return Ok(());
        }
    }
    let period = Duration::ZERO..LONGEST_RACE;
    let (choice, best) = fastest(&entrant.kernel, layouts, gpu, Clock::Gpu, period)?;
    entrant.entry(gpu, folder).store(choice, &best).map_err(|cause| Error::file(folder, cause))
}

/// The right to tune, which one thread has at a time.
struct Turn;

impl Turn {
    fn take() -> Option<Turn> {
        #[cfg(unix)]
        wait_at_exit();
        let is_free =
            !IS_EXITING.load(Ordering::Relaxed) && !IS_AT_WORK.swap(true, Ordering::Acquire);
        if is_free { Some(Turn) } else { None }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        IS_AT_WORK.store(false, Ordering::Release);
    }
}

/// Has the process, when it exits, wait for the tuner's thread. A driver may crash if its own exit
/// handlers run while a thread is inside it. Windows ends all other threads first.
#[cfg(unix)]
fn wait_at_exit() {
    /// Longer than a shader takes to compile. A forked process has the flag, but not the thread.
    const PATIENCE: Duration = Duration::from_secs(5);
    static REGISTERED: std::sync::Once = std::sync::Once::new();

    // SAFETY: this is the C library's signature, and any function may be registered.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn wait() {
        IS_EXITING.store(true, Ordering::Relaxed);
        let began = Instant::now();
        while IS_AT_WORK.load(Ordering::Acquire) && began.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    // Handlers run in reverse order, so this one comes before those of the open driver.
    REGISTERED.call_once(|| _ = atexit(wait));
}
