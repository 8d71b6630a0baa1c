//! Stable sorts of positions, whole or only as far as the first k.
//!
//! ```text
//! for each element of the line:
//!     item = its key's bits, and then its position
//!     keep the item if it comes before the threshold
//!     if the buffer is full: keep only its first k, and make the last of those the threshold
//! sort what is kept
//! ```
//!
//! No two items are equal, so an unstable sort of integers gives the stable order. The buffer holds
//! the whole line, or at least twice k, so a selection takes linear time whatever the values. A
//! thread has whole lines, but all threads share the sort of a long one.

use super::element::{Element, Wide, with_type};
use super::memory::{Memory, View};
use super::stage::{Crew, Stage, TASK, pieces};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::DType;
use half::{bf16, f16};
use rayon::slice::ParallelSliceMut;

/// The keys that are encoded at a time, and the least room in a buffer beyond k.
const BATCH: usize = 256;
/// The most items in a thread's own buffer. Sorting more is worth sharing out.
const LONGEST_OWN: usize = 1 << 18;

/// A sort along the middle axis of dense `[outer, length, inner]` keys.
pub struct Sort {
    pub keys: View,
    pub shape: [usize; 3],
    pub descending: bool,
    /// How many positions of each line the result has.
    pub wanted: usize,
    pub result: View,
    /// The one buffer of all threads, of [`Sort::shared_bytes`].
    pub shared: Option<View>,
}

/// A key's bits above a position's 32.
trait Item: Pod + Ord + Send {
    /// It comes after every real item, as no position has all bits set.
    const LAST: Self;
    fn new(key: u64, position: usize) -> Self;
    fn position(self) -> i32;
}

macro_rules! items {
    ($($item:ty),*) => {$(
        impl Item for $item {
            const LAST: Self = Self::MAX;

            #[inline(always)]
            fn new(key: u64, position: usize) -> Self {
                Self::from(key) << 32 | position as Self
            }

            fn position(self) -> i32 {
                self as i32
            }
        }
    )*};
}

items!(u64, u128);

/// Bits that order as the number does, with both zeros equal and NaN greatest. Only a number of
/// eight bytes has more than 32.
#[inline(always)]
fn ordered<T: Element>(number: T) -> u64 {
    let wide = number.widen();
    match T::DTYPE {
        DType::F32 | DType::F16 | DType::BF16 => {
            let float: f32 = wide.convert();
            ordered_float(float.is_nan(), float < 0.0, float.abs().to_bits().into(), 1 << 31)
        }
        DType::F64 => {
            let float: f64 = wide.convert();
            ordered_float(float.is_nan(), float < 0.0, float.abs().to_bits(), 1 << 63)
        }
        DType::I64 => wide.convert::<i64>().abs_diff(i64::MIN),
        DType::U32 => wide.convert::<u32>().into(),
        _ => wide.convert::<i32>().abs_diff(i32::MIN).into(),
    }
}

/// `zero` is the middle of the range of the result.
#[inline(always)]
fn ordered_float(is_nan: bool, is_negative: bool, magnitude: u64, zero: u64) -> u64 {
    match (is_nan, is_negative) {
        (true, _) => zero + (zero - 1),
        (_, true) => zero - magnitude,
        (_, false) => zero + magnitude,
    }
}

impl Sort {
    /// The items in a buffer.
    fn capacity(&self) -> usize {
        self.shape[1].min(2 * self.wanted + BATCH)
    }

    fn has_long_keys(&self) -> bool {
        self.keys.dtype.size() > size_of::<u32>()
    }

    fn buffer_bytes(&self) -> usize {
        self.capacity() * if self.has_long_keys() { size_of::<u128>() } else { size_of::<u64>() }
    }

    /// The size of the buffer that all threads share, if they do not each have one.
    pub fn shared_bytes(&self) -> Option<usize> {
        (self.capacity() > LONGEST_OWN).then(|| self.buffer_bytes())
    }

    /// Fills `keys` with those of a line from some position on, as bits in the order that is
    /// wanted.
    fn encode(&self, memory: &Memory<'_>, line: usize, first: usize, keys: &mut [u64]) {
        let [outer, length, inner] = self.shape;
        let start = (line / inner * length + first) * inner + line % inner;
        let bytes = memory.slice(&self.keys, start..outer * length * inner);
        let flip = if self.descending { u64::MAX } else { 0 };
        with_type!(T = element self.keys.dtype, {
            let numbers: &[T] = cast_slice(bytes);
            let encode = |(key, &number): (&mut u64, &T)| *key = ordered(number) ^ flip;
            match inner {
                1 => keys.iter_mut().zip(numbers).for_each(encode),
                _ => keys.iter_mut().zip(numbers.iter().step_by(inner)).for_each(encode),
            }
        });
    }

    /// Leaves a line's wanted items at the start of `buffer`, in any order.
    fn select<I: Item>(
        &self,
        memory: &Memory<'_>,
        line: usize,
        buffer: &mut [I],
        keys: &mut [u64],
    ) {
        let last_wanted = self.wanted - 1;
        let mut threshold = I::LAST;
        let mut kept = 0;
        for positions in pieces(0..self.shape[1], BATCH) {
            if kept + positions.len() > buffer.len() {
                threshold = *buffer[..kept].select_nth_unstable(last_wanted).1;
                kept = self.wanted;
            }
            let keys = &mut keys[..positions.len()];
            self.encode(memory, line, positions.start, keys);
            for (&key, position) in keys.iter().zip(positions) {
                let item = I::new(key, position);
                if item < threshold {
                    buffer[kept] = item;
                    kept += 1;
                }
            }
        }
        if kept > self.wanted {
            buffer[..kept].select_nth_unstable(last_wanted);
        }
    }

    /// # Safety
    /// The lines belong to the calling task alone.
    unsafe fn sort_lines<I: Item>(
        &self,
        memory: &Memory<'_>,
        lines: std::ops::Range<usize>,
        buffer: &mut [I],
        is_parallel: bool,
    ) {
        let inner = self.shape[2];
        let mut keys = [0; BATCH];
        for line in lines {
            self.select(memory, line, buffer, &mut keys);
            let items = &mut buffer[..self.wanted];
            if is_parallel {
                items.par_sort_unstable();
            } else {
                items.sort_unstable();
            }
            // Only the results of a line along the last axis are neighbours.
            let run = if inner == 1 { self.wanted } else { 1 };
            let first = line / inner * self.wanted * inner + line % inner;
            for (rank, items) in items.chunks(run).enumerate() {
                let start = first + rank * inner;
                // SAFETY: these positions are the line's own.
                let results = unsafe { memory.slice_mut(&self.result, start..start + run) };
                let results = cast_slice_mut::<u8, i32>(results).iter_mut();
                results.zip(items).for_each(|(result, item)| *result = item.position());
            }
        }
    }
}

impl Stage for Sort {
    fn scratch_bytes(&self) -> usize {
        if self.shared.is_some() { 0 } else { self.buffer_bytes() }
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [outer, length, inner] = self.shape;
        let all_lines = outer * inner;
        let is_parallel = self.shared.is_some() && crew.threads > 1;
        let task_lines = if self.shared.is_some() { all_lines } else { TASK.div_ceil(length) };
        crew.share_pieces(all_lines, task_lines, &|lines, scratch| {
            let buffer = match &self.shared {
                // SAFETY: with a shared buffer there is only this task.
                Some(shared) => unsafe { memory.slice_mut(shared, 0..self.buffer_bytes()) },
                None => &mut scratch[..self.buffer_bytes()],
            };
            with_type!(I = self.has_long_keys(), { true => u128, false => u64 }, {
                // SAFETY: each task has lines of its own.
                unsafe { self.sort_lines::<I>(memory, lines, cast_slice_mut(buffer), is_parallel) }
            });
        });
    }
}
