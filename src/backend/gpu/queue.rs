//! Submitting work, and waiting for it. Nothing else in the runtime waits for the GPU.

use super::Gpu;
use super::encoder::Commands;
use crate::backend::waiting::{IS_BROWSER, block, may_block};
use crate::{Error, Result};
use futures_channel::oneshot::{self, Receiver};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use wgpu::{PollStatus, PollType};

/// Waking a sleeping thread takes as long as a large kernel, so a wait first polls for this long.
const SPIN: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(250);

#[derive(Clone)]
pub(super) struct Submission {
    /// A browser gives none.
    index: Option<wgpu::SubmissionIndex>,
    /// How many submits there have been, with this one.
    number: u64,
}

impl Gpu {
    /// Submits the commands that `encode` records in order to do `what`.
    pub(super) fn submit(
        &self,
        what: &str,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<Submission> {
        self.send(what, || self.record(|encoder| encoder.transfer(encode)))
    }

    /// The same for commands from [`Gpu::record`], which may have been recorded earlier.
    pub(super) fn send(
        &self,
        what: &str,
        commands: impl FnOnce() -> Commands,
    ) -> Result<Submission> {
        let index = self.attempt(|| what.into(), || self.enqueue(commands()))?;
        // Only a lost device refuses a submit without reporting an error.
        if index.is_none() && !IS_BROWSER {
            return Err(self.abandon("it takes no more work"));
        }
        if self.countdown.loses_device() {
            self.device.destroy();
        }
        let mut counters = self.counters();
        counters.submits += 1;
        Ok(Submission { index, number: counters.submits })
    }

    /// Waits until all submitted work is done.
    pub async fn wait(&self) -> Result<()> {
        match may_block() {
            true => self.poll_until(None, |status| status.wait_finished()),
            false => self.yield_until(None).await,
        }
    }

    /// The same, and it is an error if any of that work was killed.
    pub async fn confirm(&self) -> Result<()> {
        if !self.is_proven() {
            self.read_receipt().await?;
        }
        self.wait().await
    }

    /// Gives the device up once it is idle, which is also when wgpu tells its own reason.
    pub(super) fn abandon(&self, cause: &str) -> Error {
        drop(block(self.wait()));
        self.give_up(cause)
    }

    /// Whether a submission is known to be done.
    pub(super) fn has_waited_for(&self, submission: &Submission) -> bool {
        submission.number <= self.finished.load(Ordering::Relaxed)
    }

    /// Waits until a submission is done, which usually it is, without spinning.
    pub(super) async fn wait_for(&self, submission: Submission) -> Result<()> {
        match may_block() {
            _ if self.has_waited_for(&submission) => Ok(()),
            true => self.poll(sleeping(Some(&submission))).map(drop),
            false => self.yield_until(Some(&submission)).await,
        }
    }

    /// What a callback sends soon after `submission`, or else all work, is done. It is `None` if
    /// wgpu drops the callback.
    pub(super) async fn receive<T>(
        &self,
        submission: Option<&Submission>,
        mut sent: Receiver<T>,
    ) -> Result<Option<T>> {
        if !may_block() {
            self.yield_until(submission).await?;
            return Ok(sent.await.ok());
        }
        let mut received = Ok(None);
        self.poll_until(submission, |_| {
            received = sent.try_recv();
            !matches!(received, Ok(None))
        })?;
        Ok(received.ok().flatten())
    }

    /// Blocks until `is_done`, which must hold soon after `submission`, or else all work, is done.
    fn poll_until(
        &self,
        submission: Option<&Submission>,
        mut is_done: impl FnMut(PollStatus) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        let number = self.number(submission);
        let how = || match start.elapsed() < SPIN && !self.target.is_software {
            true => PollType::Poll,
            false => sleeping(submission),
        };
        while !is_done(self.poll(how())?) {}
        self.finished.fetch_max(number, Ordering::Relaxed);
        Ok(())
    }

    /// Leaves the thread to other work until `submission`, or else all work, is done.
    async fn yield_until(&self, submission: Option<&Submission>) -> Result<()> {
        self.health()?;
        let number = self.number(submission);
        let (sender, outcome) = oneshot::channel();
        if IS_BROWSER {
            self.queue.on_submitted_work_done(move || drop(sender.send(Ok(()))));
        } else {
            // A native device makes no progress with its callbacks unless some thread polls it.
            let device = self.device.clone();
            let how = sleeping(submission);
            let signal = (!self.may_stall).then(|| self.signal());
            let wait = move || {
                signal.map_or_else(|| poll(&device, how).map(drop), |signal| doze(&device, &signal))
            };
            let waiter = std::thread::Builder::new().spawn(move || drop(sender.send(wait())));
            waiter.map_err(|cause| {
                Error::Device(format!("cannot start a thread to wait for the GPU: {cause}"))
            })?;
        }
        let outcome = outcome.await.unwrap_or_else(|_| Err("it never answered".into()));
        outcome.map_err(|cause| self.give_up(&cause))?;
        self.finished.fetch_max(number, Ordering::Relaxed);
        self.settle().await
    }

    /// It is sent once all submitted work is done.
    fn signal(&self) -> mpsc::Receiver<()> {
        let (sender, signal) = mpsc::channel();
        self.queue.on_submitted_work_done(move || sender.send(()).unwrap_or(()));
        signal
    }

    fn number(&self, submission: Option<&Submission>) -> u64 {
        submission.map_or_else(|| self.counters().submits, |own| own.number)
    }

    fn poll(&self, how: PollType) -> Result<PollStatus> {
        self.health()?;
        let status = poll(&self.device, how).map_err(|cause| self.give_up(&cause))?;
        self.health().map(|()| status)
    }
}

/// Waits without sleeping inside wgpu, which would hold a lock that an application needs to present
/// a frame.
fn doze(device: &wgpu::Device, signal: &mpsc::Receiver<()>) -> Result<(), String> {
    while signal.recv_timeout(NAP) == Err(mpsc::RecvTimeoutError::Timeout) {
        poll(device, PollType::Poll)?;
    }
    Ok(())
}

fn sleeping(submission: Option<&Submission>) -> PollType {
    PollType::Wait { submission_index: submission.and_then(|own| own.index.clone()), timeout: None }
}

fn poll(device: &wgpu::Device, how: PollType) -> Result<PollStatus, String> {
    // wgpu panics if this is where it learns of the device's loss.
    let outcome =
        catch_unwind(AssertUnwindSafe(|| device.poll(how))).map_err(|_| "waiting for it failed")?;
    outcome.map_err(|error| error.to_string())
}

impl Drop for Gpu {
    /// A driver may crash if the process exits while it is at work.
    fn drop(&mut self) {
        if self.counters().submits > self.finished.load(Ordering::Relaxed) {
            drop(block(self.wait()));
        }
    }
}
