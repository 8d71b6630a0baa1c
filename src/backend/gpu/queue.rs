//! Submitting work, and waiting for it. Nothing else in the runtime blocks on the GPU.

use super::Gpu;
use super::connection::lost;
use crate::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use wgpu::{PollStatus, PollType};

/// Waking a sleeping thread takes as long as a large kernel, so a wait first polls for this long.
const SPIN: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) struct Submission {
    index: wgpu::SubmissionIndex,
    /// How many submits there have been, with this one.
    number: u64,
}

impl Gpu {
    /// Submits the commands that `encode` records in order to do `what`.
    pub(super) fn submit(&self, what: &str, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<Submission> {
        let submit = || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            self.queue.submit([encoder.finish()])
        };
        // Only a lost device refuses a submit without reporting an error.
        let index = self.attempt(|| what.into(), submit)?.ok_or_else(|| self.abandon("it takes no more work"))?;
        if self.countdown.loses_device() {
            self.device.destroy();
        }
        let mut counters = self.counters();
        counters.submits += 1;
        Ok(Submission { index, number: counters.submits })
    }

    /// Blocks until all submitted work is done.
    pub fn wait(&self) -> Result<()> {
        self.poll_until(None, |status| status.wait_finished())
    }

    /// Gives the device up once it is idle, which is also when wgpu tells its own reason.
    pub(super) fn abandon(&self, cause: &str) -> Error {
        self.wait().err().unwrap_or_else(|| self.give_up(cause))
    }

    /// Sleeps until a submission is done, which usually it is.
    pub(super) fn wait_for(&self, submission: Submission) -> Result<()> {
        if submission.number > self.finished.load(Ordering::Relaxed) {
            self.poll(PollType::Wait { submission_index: Some(submission.index), timeout: None })?;
        }
        Ok(())
    }

    /// Blocks until `is_done`, which must hold soon after `submission`, or else all work, is done.
    pub(super) fn poll_until(
        &self,
        submission: Option<&Submission>,
        mut is_done: impl FnMut(PollStatus) -> bool,
    ) -> Result<()> {
        let (start, number) = (Instant::now(), submission.map_or_else(|| self.counters().submits, |own| own.number));
        let how = || match start.elapsed() < SPIN && !self.target.is_software {
            true => PollType::Poll,
            false => PollType::Wait { submission_index: submission.map(|own| own.index.clone()), timeout: None },
        };
        while !is_done(self.poll(how())?) {}
        self.finished.fetch_max(number, Ordering::Relaxed);
        Ok(())
    }

    fn poll(&self, how: PollType) -> Result<PollStatus> {
        self.health()?;
        // wgpu panics if this is where it learns of the device's loss.
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(how))) {
            Ok(Ok(status)) => self.health().map(|()| status),
            Ok(Err(error)) => Err(self.give_up(&error.to_string())),
            Err(_) => Err(self.give_up("waiting for it failed")),
        }
    }

    /// Returns the first reason that there was to give the device up.
    fn give_up(&self, cause: &str) -> Error {
        Error::Device(self.failure.get_or_init(|| lost(cause)).clone())
    }
}

impl Drop for Gpu {
    /// A driver may crash if the process exits while it is at work.
    fn drop(&mut self) {
        if self.counters().submits > self.finished.load(Ordering::Relaxed) {
            drop(self.wait());
        }
    }
}
