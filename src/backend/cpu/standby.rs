//! Keeping the pool's threads awake during a run.
//!
//! Rayon puts a thread to sleep after some tens of microseconds without work, and waking it takes
//! as long again. That is the time of a whole kernel of a small network. So for the length of a
//! run, the other threads poll for its stages.

use rayon::Yield;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use web_time::Instant;

/// How long a thread polls in vain before it is left to sleep. Beside such a wait, waking is cheap.
const PATIENCE: Duration = Duration::from_millis(1);
/// The polls between two offers of the core to other threads, which is a few microseconds' worth.
const POLLS: usize = 64;

thread_local! {
    /// Whether this thread is leading a run, or standing by for one.
    static IS_ENGAGED: Cell<bool> = const { Cell::new(false) };
}

/// Does `work`, on a thread of a rayon pool, while the pool's idle threads stand by.
pub fn with_threads_standing_by<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let others = rayon::current_num_threads() - 1;
    if others == 0 {
        return work();
    }
    let is_done = AtomicBool::new(false);
    let lead = || {
        let outcome = engaged(work);
        is_done.store(true, Ordering::Relaxed);
        outcome
    };
    rayon::join(lead, || stand_by(others, &is_done)).0
}

/// Whether this thread is running work for which the others stand by.
pub(super) fn is_leading() -> bool {
    IS_ENGAGED.get()
}

/// Has up to `threads` threads take the pool's jobs as they come.
fn stand_by(threads: usize, is_done: &AtomicBool) {
    // A thread that took this job while it waits for a part of its own work has to get back to it.
    if IS_ENGAGED.get() || is_done.load(Ordering::Relaxed) {
        return;
    }
    if threads > 1 {
        let half = threads / 2;
        rayon::join(|| stand_by(half, is_done), || stand_by(threads - half, is_done));
        return;
    }
    let is_done = || is_done.load(Ordering::Relaxed);
    let has_worked = || rayon::yield_now() == Some(Yield::Executed);
    engaged(|| while !is_done() && spin_until(|| is_done() || has_worked()) {});
}

fn engaged<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_ENGAGED.set(self.0);
        }
    }
    let _restore = Restore(IS_ENGAGED.replace(true));
    work()
}

/// Polls `holds` for a short while, and says whether it came true.
pub(super) fn spin_until(holds: impl Fn() -> bool) -> bool {
    let mut began = None;
    loop {
        for _ in 0..POLLS {
            if holds() {
                return true;
            }
            std::hint::spin_loop();
        }
        if began.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
        std::thread::yield_now();
    }
}
