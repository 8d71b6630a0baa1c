//! A run's status: a few bytes that say whether its assertions held, and come back with no wait of
//! their own.
//!
//! The run's last submit copies them into a small buffer and asks for that to be mapped. wgpu calls
//! back during some later wait or submit, and the callback decodes them. Each output of the run
//! holds its [`Status`], and waits for it when it is read. The GPU holds it too, so that a failure
//! is not lost with outputs that nobody reads.

use super::completion::RECEIPT_BYTES;
use super::encoder::Encoder;
use super::queue::Submission;
use super::{Buffer, Gpu};
use crate::sync::lock;
use crate::{Error, Result};
use futures_channel::oneshot;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use wgpu::BufferUsages;

/// The bytes that are read from each buffer of a status: the least that a buffer has, and room for
/// any one number.
pub(crate) const STATUS_FIELD_BYTES: usize = 16;
/// A status has a failure code, and at most one value of each of the ten dtypes.
const STATUS_BYTES: usize = 11 * STATUS_FIELD_BYTES;

/// Says from a status's bytes whether the run passed.
pub(crate) type Decode = Box<dyn FnOnce(&[u8]) -> Result<()> + Send>;

/// What a GPU keeps of statuses.
#[derive(Default)]
pub(super) struct Statuses {
    /// Those that are not known to have passed and whose error nobody has had, the oldest first.
    open: Mutex<Vec<Arc<Record>>>,
    /// Mappable buffers that no status is using.
    spare: Arc<Mutex<Vec<wgpu::Buffer>>>,
}

/// A handle to the status of a run that has been submitted.
#[derive(Clone)]
pub(crate) struct Status {
    gpu: Arc<Gpu>,
    record: Arc<Record>,
}

struct Record {
    submission: Submission,
    arrival: Arc<Arrival>,
    is_reported: AtomicBool,
}

/// The part that the callback fills in.
#[derive(Default)]
pub(super) struct Arrival {
    outcome: OnceLock<Result<()>>,
    waiters: Mutex<Vec<oneshot::Sender<()>>>,
}

/// A status that is yet to be submitted.
pub(super) struct Request {
    fields: Vec<Buffer>,
    staging: wgpu::Buffer,
    decode: Decode,
    pub arrival: Arc<Arrival>,
}

/// Whose failures a call reports, beside those of the tensors that it is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runs {
    All,
    /// Those whose outputs have all been dropped. Whoever holds an output has the error when they
    /// read it.
    Abandoned,
}

impl Gpu {
    /// Prepares to read the start of each of `fields`.
    pub(super) fn request_status(&self, fields: Vec<Buffer>, decode: Decode) -> Result<Request> {
        let spare = lock(&self.statuses.spare).pop();
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staging = spare.map_or_else(|| self.buffer(RECEIPT_BYTES + STATUS_BYTES, usage), Ok)?;
        Ok(Request { fields, staging, decode, arrival: Arc::default() })
    }

    /// Adds the copies and the mapping to a run's last commands.
    pub(super) fn encode_status(&self, request: Request, encoder: &mut Encoder<'_>) {
        let Request { fields, staging, decode, arrival } = request;
        for (number, field) in fields.iter().enumerate() {
            let offset = (RECEIPT_BYTES + number * STATUS_FIELD_BYTES) as u64;
            let length = STATUS_FIELD_BYTES as u64;
            encoder.transfer(|raw| raw.copy_buffer_to_buffer(field, 0, &staging, offset, length));
        }
        let receipt = self.receipt();
        encoder.end_with_receipt(&receipt, &staging);
        let spare = Arc::downgrade(&self.statuses.spare);
        let mapped = staging.clone();
        encoder.map_on_submit(&staging, move |result| {
            let view = result.ok().and_then(|()| mapped.get_mapped_range(..).ok());
            let outcome = view.map(|bytes| decode(receipt.check(&bytes).map_err(lost)?));
            if let Some(spare) = spare.upgrade().filter(|_| outcome.is_some()) {
                mapped.unmap();
                lock(&spare).push(mapped);
            }
            arrival.announce(outcome.unwrap_or_else(|| Err(lost("its memory cannot be mapped"))));
        });
    }

    /// One error for all of `runs` that are known to have failed, and whose error nobody has had
    /// yet. It does not wait.
    pub fn report_failure(&self, runs: Runs) -> Result<()> {
        let mut open = lock(&self.statuses.open);
        open.retain(|record| record.is_open());
        let mut causes = Vec::new();
        for record in open.iter() {
            let is_chosen = runs == Runs::All || Arc::strong_count(record) == 1;
            if let Some(cause) = record.failure().filter(|_| is_chosen) {
                record.is_reported.store(true, Ordering::Relaxed);
                causes.push(cause);
            }
        }
        Err(Error::EarlierRun(match causes[..] {
            [] => return Ok(()),
            [only] => format!("an earlier run failed: {only}"),
            [first, ..] => format!("{} earlier runs failed, the first thus: {first}", causes.len()),
        }))
    }

    /// Finishes `wait`, which outlasts all runs so far, and then reports a failure among `runs` of
    /// those.
    pub async fn reporting_failure<T>(
        &self,
        runs: Runs,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let of_record = |record: &Arc<Record>| (record.submission.clone(), record.arrival.clone());
        let earlier = Vec::from_iter(lock(&self.statuses.open).iter().map(of_record));
        let value = wait.await?;
        // Their callbacks are due, but another thread may still be on its way through them.
        for (submission, arrival) in earlier {
            arrival.wait(self, &submission).await?;
        }
        self.report_failure(runs).map(|()| value)
    }
}

impl Status {
    pub(super) fn new(gpu: &Arc<Gpu>, submission: Submission, arrival: Arc<Arrival>) -> Status {
        let record = Record { submission, arrival, is_reported: AtomicBool::new(false) };
        Status { gpu: gpu.clone(), record: Arc::new(record) }
    }

    /// Has the GPU report a failure if no output does. A run that was only a rehearsal is not
    /// registered.
    pub fn register(&self) {
        lock(&self.gpu.statuses.open).push(self.record.clone());
    }

    /// Whether every assertion is known to have held.
    pub fn has_passed(&self) -> bool {
        matches!(self.record.arrival.outcome.get(), Some(Ok(())))
    }

    /// Whether both are handles to one status.
    pub fn is(&self, other: &Status) -> bool {
        Arc::ptr_eq(&self.record, &other.record)
    }

    /// Waits for the run, and gives its failure if it had one.
    pub async fn outcome(&self) -> Result<()> {
        let Record { submission, arrival, is_reported } = &*self.record;
        arrival.wait(&self.gpu, submission).await.map_err(lost)?;
        is_reported.store(true, Ordering::Relaxed);
        arrival.outcome.get().cloned().unwrap_or_else(|| Err(lost("it never answered")))
    }
}

impl Record {
    fn failure(&self) -> Option<&str> {
        if let Some(Err(Error::Assertion(cause))) = self.arrival.outcome.get() {
            Some(cause)
        } else {
            None
        }
    }

    fn is_open(&self) -> bool {
        let is_pending = self.arrival.outcome.get().is_none();
        is_pending || (self.failure().is_some() && !self.is_reported.load(Ordering::Relaxed))
    }
}

impl Arrival {
    fn announce(&self, outcome: Result<()>) {
        self.outcome.get_or_init(|| outcome);
        for waiter in lock(&self.waiters).drain(..) {
            // A waiter may have been dropped with its future.
            waiter.send(()).unwrap_or(());
        }
    }

    async fn wait(&self, gpu: &Gpu, submission: &Submission) -> Result<()> {
        let (sender, announced) = oneshot::channel();
        {
            // Under the lock, an outcome that comes meanwhile is either seen here or sent to the
            // channel.
            let mut waiters = lock(&self.waiters);
            if self.outcome.get().is_some() {
                return Ok(());
            }
            waiters.push(sender);
        }
        gpu.receive(Some(submission), announced).await.map(drop)
    }
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::Lost(format!("the GPU cannot say whether a run's assertions held: {cause}"))
}
