//! Stages, and sharing their tasks among threads.
//!
//! A *stage* is one parallel loop nest, and a routine's stages run one after another. A stage
//! divides its result into *tasks*. Each thread has scratch memory of its own.
//!
//! A thread starts on its own share of consecutive tasks, and then helps with the others'. So it
//! mostly reads what it wrote in the stage before, which is still in its cache.

use super::memory::{Buffer, LINE, Memory};
use super::standby::spin_until;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

/// About how many elements of simple work repay waking a thread.
pub const TASK: usize = 1 << 14;

/// The most shares of a stage's tasks. With more threads, several start on each.
const SHARES: usize = 32;

/// One loop nest.
pub trait Stage: Send + Sync {
    /// The scratch memory that each thread needs.
    fn scratch_bytes(&self) -> usize;
    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>);
}

/// Stages that run one after another.
#[derive(Default)]
pub struct Stages {
    stages: Vec<Box<dyn Stage>>,
    temporary_count: usize,
    temporary_bytes: usize,
    thread_bytes: usize,
}

impl Stages {
    pub fn push(&mut self, stage: impl Stage + 'static) {
        self.thread_bytes = self.thread_bytes.max(stage.scratch_bytes().next_multiple_of(LINE));
        self.stages.push(Box::new(stage));
    }

    /// Sets scratch memory aside for a value that passes between stages.
    pub fn reserve(&mut self, bytes: usize) -> Buffer {
        let number = self.temporary_count;
        let start = self.temporary_bytes;
        self.temporary_count += 1;
        self.temporary_bytes += bytes.next_multiple_of(LINE);
        Buffer::Temporary { number, bytes: start..start + bytes }
    }

    pub fn temporary_bytes(&self) -> usize {
        self.temporary_bytes
    }

    pub fn scratch_bytes(&self, threads: usize) -> usize {
        self.temporary_bytes + threads * self.thread_bytes
    }

    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        scratch: &mut [u8],
        threads: usize,
    ) {
        let (temporaries, scratch) =
            scratch[..self.scratch_bytes(threads)].split_at_mut(self.temporary_bytes);
        let mut memory = Memory::new(inputs, outputs, temporaries, self.temporary_count);
        for stage in &self.stages {
            stage.run(&memory, Crew { threads, scratch });
            memory.end_stage();
        }
    }
}

/// The threads of a stage, with an equal part of `scratch` for each.
pub struct Crew<'s> {
    pub threads: usize,
    scratch: &'s mut [u8],
}

impl Crew<'_> {
    /// Calls `work` once for each task, with the scratch memory of the thread that takes it.
    pub fn share(self, tasks: usize, work: &(dyn Fn(usize, &mut [u8]) + Sync)) {
        let threads = self.threads.min(tasks);
        let scratch = &mut self.scratch[..];
        let thread_bytes = scratch.len() / self.threads;
        if threads <= 1 {
            return (0..tasks).for_each(|task| work(task, &mut scratch[..thread_bytes]));
        }
        let shares = threads.min(SHARES);
        let taken = [const { Counter(AtomicUsize::new(0)) }; SHARES];
        let busy = Counter(AtomicUsize::new(0));
        fork(0..threads, &mut scratch[..threads * thread_bytes], &|thread, scratch| {
            busy.0.fetch_add(1, Ordering::Relaxed);
            for share in (0..shares).map(|step| (thread + step) % shares) {
                let start =
                    |share: usize| (tasks as u64 * share as u64).div_ceil(shares as u64) as usize;
                let next = || start(share) + taken[share].0.fetch_add(1, Ordering::Relaxed);
                let own = std::iter::repeat_with(next).take_while(|&task| task < start(share + 1));
                own.for_each(|task| work(task, scratch));
            }
            busy.0.fetch_sub(1, Ordering::Relaxed);
            // Rayon would soon put the calling thread to sleep, and the next stage needs it at
            // once.
            if thread == 0 {
                spin_until(|| busy.0.load(Ordering::Relaxed) == 0);
            }
        });
    }

    /// The same for the `pieces` of `0..count`.
    pub fn share_pieces(
        self,
        count: usize,
        size: usize,
        work: &(dyn Fn(Range<usize>, &mut [u8]) + Sync),
    ) {
        self.share(count.div_ceil(size), &|task, scratch| work(piece(count, size, task), scratch));
    }
}

/// A number on cache lines of its own. Some processors fetch lines in pairs.
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Unlike a parallel iterator's splits, these are as many as the threads, and so can own their
/// scratch.
fn fork(threads: Range<usize>, scratch: &mut [u8], work: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    if threads.len() == 1 {
        return work(threads.start, scratch);
    }
    let half = threads.len() / 2;
    let (left, right) = scratch.split_at_mut(scratch.len() / threads.len() * half);
    let middle = threads.start + half;
    rayon::join(
        || fork(threads.start..middle, left, work),
        || fork(middle..threads.end, right, work),
    );
}

/// `range` in pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// One of the `pieces` of `0..count`.
#[inline(always)]
pub fn piece(count: usize, size: usize, which: usize) -> Range<usize> {
    which * size..count.min((which + 1) * size)
}
