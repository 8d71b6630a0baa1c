//! The buffers of a run, and reading and writing them through views.

use super::Simd;
use super::access::{Access, AccessLog};
use super::element::with_type;
use super::layout::MemoryLayout;
use super::padding::Padded;
use super::strided::{self, Transpose};
use super::vector::MOST_LANES;
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{Array, DType, Type};
use smallvec::SmallVec;
use std::collections::TryReserveError;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

/// The bytes in a cache line. Every part of the scratch memory starts on one.
pub const LINE: usize = 64;

/// Working memory, which routines take in turn. It grows to the largest need, and stays.
#[derive(Debug, Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// The memory that it holds once routines have asked for at most `count` bytes.
    pub fn held_bytes(count: usize) -> usize {
        if count == 0 { 0 } else { count.saturating_add(LINE) }
    }

    /// Grows to at least `count` bytes.
    pub(super) fn reserve(&mut self, count: usize) -> Result<(), TryReserveError> {
        let wanted = Scratch::held_bytes(count);
        if self.0.len() < wanted {
            // The old bytes are freed first, so that the two are never held together.
            self.0 = Vec::new();
            self.0.try_reserve_exact(wanted)?;
            self.0.resize(wanted, 0);
        }
        Ok(())
    }

    pub(super) fn bytes(&mut self, count: usize) -> &mut [u8] {
        let skipped = self.0.as_ptr().addr().wrapping_neg() % LINE;
        if count == 0 { aligned_nothing() } else { &mut self.0[skipped..][..count] }
    }
}

/// No bytes, aligned for any dtype.
fn aligned_nothing() -> &'static mut [u8] {
    cast_slice_mut::<u64, u8>(&mut [])
}

/// Cuts `scratch` into parts of these sizes, each on a cache line.
pub fn carve<const COUNT: usize>(
    mut scratch: &mut [u8],
    sizes: [usize; COUNT],
) -> [&mut [u8]; COUNT] {
    sizes.map(|size| {
        &mut scratch.split_off_mut(..size.next_multiple_of(LINE)).expect("the scratch was measured")
            [..size]
    })
}

/// The bytes that `carve` takes.
pub fn carved(sizes: &[usize]) -> usize {
    sizes.iter().map(|size| size.next_multiple_of(LINE)).sum()
}

#[derive(Clone, Debug)]
pub enum Buffer {
    Input(usize),
    Output(usize),
    Constant(Array),
    /// It is not in memory, so only [`Memory::load`] and its own reader can read it.
    Padded(Arc<Padded>),
    /// A part of the scratch memory, which carries a value from one stage to later ones.
    Temporary {
        /// Its position among the routine's temporaries.
        number: usize,
        /// Where it lies. No two temporaries overlap.
        bytes: Range<usize>,
    },
}

impl Buffer {
    #[inline]
    pub fn is_in_memory(&self) -> bool {
        !matches!(self, Buffer::Padded(_))
    }
}

/// A tensor in memory.
#[derive(Clone, Debug)]
pub struct View {
    pub buffer: Buffer,
    pub dtype: DType,
    pub layout: MemoryLayout,
}

impl View {
    pub fn dense(buffer: Buffer, ty: &Type) -> View {
        View { buffer, dtype: ty.dtype, layout: MemoryLayout::line(ty.elements(), 1) }
    }

    pub fn with_layout(&self, layout: MemoryLayout) -> View {
        View { layout, ..self.clone() }
    }

    /// For parts of a tensor that begin at this view's offsets and are laid out as `within`: where
    /// each part's [tail](Memory::tail) begins, and the part as input `position` of a routine.
    pub fn with_part(mut self, position: usize, mut within: MemoryLayout) -> (View, View) {
        // An input begins at its lowest element, which a backward axis puts before its first.
        let lowest = within.lowest();
        self.layout.start += lowest;
        within.start -= lowest;
        let part = View { buffer: Buffer::Input(position), dtype: self.dtype, layout: within };
        (self, part)
    }

    #[inline]
    pub fn is_in_memory(&self) -> bool {
        self.buffer.is_in_memory()
    }

    /// Its value, if it is one f32 everywhere that is known before the run.
    pub fn uniform_constant(&self) -> Option<f32> {
        match &self.buffer {
            Buffer::Constant(array)
                if self.dtype == DType::F32 && self.layout.stride() == Some(0) =>
            {
                Some(array.view()[self.layout.start as usize])
            }
            _ => None,
        }
    }

    /// The bytes of a dense view's `positions` in its buffer.
    pub fn bytes(&self, positions: Range<usize>) -> Range<usize> {
        let byte = |position: usize| (self.layout.start as usize + position) * self.dtype.size();
        byte(positions.start)..byte(positions.end)
    }
}

/// The buffers of one run, which its threads share.
///
/// [`Memory::read`] is safe, and lends out a whole buffer. That rests on one invariant, which
/// lowering keeps by giving each value a buffer of its own: **no stage both reads and writes the
/// same buffer**. Debug builds assert it on every access. A routine never updates in place, as its
/// inputs and its outputs are separate borrows.
///
/// Writing is unsafe, because the tasks of a stage write to one buffer at once. Each must keep to
/// positions of its own, in a view that repeats no element.
pub struct Memory<'r> {
    inputs: &'r [&'r [u8]],
    outputs: SmallVec<[*mut [u8]; 32]>,
    temporaries: *mut [u8],
    /// What the running stage has done with each output, and then with each temporary.
    accesses: AccessLog,
    exclusive: PhantomData<&'r mut [u8]>,
}

// SAFETY: only the raw pointers are not `Sync`. They come from exclusive borrows that outlive the
// `Memory`. Threads write through them only in unsafe methods, whose callers keep to disjoint
// positions, and never to a buffer that the same stage reads.
unsafe impl Sync for Memory<'_> {}

impl<'r> Memory<'r> {
    /// The buffers of a run whose `temporary_count` temporaries lie in `temporaries`.
    pub fn new(
        inputs: &'r [&'r [u8]],
        outputs: &'r mut [&mut [u8]],
        temporaries: &'r mut [u8],
        temporary_count: usize,
    ) -> Memory<'r> {
        let accesses = AccessLog::new(outputs.len() + temporary_count);
        let outputs = outputs.iter_mut().map(|output| &raw mut **output).collect();
        Memory { inputs, outputs, temporaries, accesses, exclusive: PhantomData }
    }

    /// Ends a stage, so that the next may read what it wrote. The exclusive borrow proves that none
    /// of its slices is left.
    pub fn end_stage(&mut self) {
        self.accesses.clear();
    }

    /// Where an output or a temporary lies, for an access by the running stage.
    #[inline(always)]
    fn locate(&self, buffer: &Buffer, access: Access) -> *mut [u8] {
        match buffer {
            &Buffer::Output(position) => {
                self.accesses.record(position, access, buffer);
                self.outputs[position]
            }
            Buffer::Temporary { number, bytes } => {
                self.accesses.record(self.outputs.len() + number, access, buffer);
                assert!(bytes.end <= self.temporaries.len());
                let start = self.temporaries.cast::<u8>().wrapping_add(bytes.start);
                std::ptr::slice_from_raw_parts_mut(start, bytes.len())
            }
            _ => unreachable!("{buffer:?} is neither an output nor a temporary"),
        }
    }

    /// The whole of a buffer that the running stage reads, and so does not write.
    #[inline]
    pub fn read<'m>(&'m self, buffer: &'m Buffer) -> &'m [u8] {
        match buffer {
            &Buffer::Input(position) => self.inputs[position],
            Buffer::Constant(array) => array.view(),
            // SAFETY: the pointer is to initialised bytes that are borrowed for `'r`. Nothing
            // writes them while the slice lives: the running stage does not, by the invariant, and
            // the next begins only after `end_stage` has borrowed `self` exclusively.
            _ => unsafe { &*self.locate(buffer, Access::Read) },
        }
    }

    /// The `positions` of a dense view.
    #[inline]
    pub fn slice<'m>(&'m self, view: &'m View, positions: Range<usize>) -> &'m [u8] {
        &self.read(&view.buffer)[view.bytes(positions)]
    }

    /// A buffer from the element at one of a view's positions on.
    #[inline]
    pub fn tail<'m>(&'m self, view: &'m View, position: usize) -> &'m [u8] {
        &self.read(&view.buffer)[view.layout.offset(position) as usize * view.dtype.size()..]
    }

    /// The `positions` of a dense view, to be written.
    ///
    /// # Safety
    /// They belong to the calling task alone, which holds no other slice of them.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "tasks share the buffers")]
    pub unsafe fn slice_mut(&self, view: &View, positions: Range<usize>) -> &mut [u8] {
        let bytes = view.bytes(positions);
        let buffer = self.locate(&view.buffer, Access::Write);
        // SAFETY: the buffer is live for `'r`, the caller has these bytes to itself, and the stage
        // does not read a buffer that it writes.
        unsafe { part(buffer, bytes.start, bytes.len()) }
    }

    /// Where a buffer begins, for a prefetch. It counts as no access.
    pub fn address(&self, buffer: &Buffer) -> Option<usize> {
        match buffer {
            &Buffer::Input(position) => Some(self.inputs[position].as_ptr().addr()),
            &Buffer::Output(position) => Some(self.outputs[position].addr()),
            Buffer::Constant(array) => Some(array.view::<u8>().as_ptr().addr()),
            Buffer::Temporary { bytes, .. } => Some(self.temporaries.addr() + bytes.start),
            Buffer::Padded(_) => None,
        }
    }

    /// Copies each of `runs` of any view's positions, one after another.
    pub fn load(
        &self,
        simd: Simd,
        view: &View,
        runs: impl Iterator<Item = Range<usize>> + Clone,
        values: &mut [u8],
    ) {
        if let Buffer::Padded(padded) = &view.buffer {
            return with_type!(T = bits view.dtype, {
                let reader = padded.reader::<T>(self);
                each_run(&view.layout, runs, cast_slice_mut(values), |run, offset, stride| {
                    reader.gather(run, offset, stride)
                })
            });
        }
        let source = self.read(&view.buffer);
        if view.dtype.size() == 4
            && let Some((offset, stride)) = transposed_square(&view.layout, runs.clone())
        {
            return simd.in_floats(Transpose { source, offset, stride, target: values });
        }
        with_type!(T = bits view.dtype, simd.run(
            #[inline(always)]
            || {
                let source: &[T] = cast_slice(source);
                each_run(
                    &view.layout,
                    runs,
                    cast_slice_mut(values),
                    #[inline(always)]
                    |run, offset, stride| strided::gather(run, source, offset, stride),
                )
            },
        ))
    }

    /// The reverse of `load`.
    ///
    /// # Safety
    /// The positions belong to the calling task alone.
    pub unsafe fn store(
        &self,
        view: &View,
        runs: impl Iterator<Item = Range<usize>>,
        values: &[u8],
    ) {
        let target = self.locate(&view.buffer, Access::Write);
        with_type!(T = bits view.dtype, {
            let (first, length) = (target.cast::<T>(), target.len() / size_of::<T>());
            let mut rest: &[T] = cast_slice(values);
            for positions in runs {
                let values =
                    rest.split_off(..positions.len()).expect("there are values for each run");
                view.layout.runs(positions, |places, offset, stride| {
                    let run = &values[places];
                    let last = offset + (run.len() as isize - 1) * stride;
                    assert!(
                        (offset as usize).max(last as usize) < length && first.is_aligned(),
                        "a stage writes within its buffer"
                    );
                    // SAFETY: the buffer is live for `'r`, and has both ends of the run. The caller
                    // has its positions to itself, and the stage does not read what it writes.
                    unsafe {
                        let start = first.offset(offset);
                        if stride == 1 {
                            return start.copy_from_nonoverlapping(run.as_ptr(), run.len());
                        }
                        for (at, &value) in run.iter().enumerate() {
                            start.offset(at as isize * stride).write(value);
                        }
                    }
                });
            }
        })
    }
}

/// Calls `visit` for each evenly spaced part of `runs`, with its part of `values`, its offset and
/// its stride.
#[inline(always)]
fn each_run<T>(
    layout: &MemoryLayout,
    runs: impl Iterator<Item = Range<usize>>,
    mut values: &mut [T],
    visit: impl Fn(&mut [T], isize, isize),
) {
    for positions in runs {
        let own = values.split_off_mut(..positions.len()).expect("there is room for each run");
        layout.runs(
            positions,
            #[inline(always)]
            |places, offset, stride| visit(&mut own[places], offset, stride),
        );
    }
}

/// The first offset and the stride of equally long `runs`, if they suit a [`Transpose`]: each
/// begins just after the one before.
fn transposed_square(
    layout: &MemoryLayout,
    runs: impl Iterator<Item = Range<usize>> + Clone,
) -> Option<(isize, isize)> {
    let inner = layout.innermost();
    if inner.stride.unsigned_abs() < MOST_LANES || runs.clone().count() != MOST_LANES {
        return None;
    }
    let first = layout.offset(runs.clone().next()?.start);
    let is_next = |(run, offset): (Range<usize>, isize)| {
        (MOST_LANES..=inner.length - run.start % inner.length).contains(&run.len())
            && layout.offset(run.start) == offset
    };
    runs.zip(first..).all(is_next).then_some((first, inner.stride))
}

/// `length` bytes of a live buffer, from `start`.
///
/// # Safety
/// Nothing else reads or writes them meanwhile.
#[inline(always)]
unsafe fn part<'m>(buffer: *mut [u8], start: usize, length: usize) -> &'m mut [u8] {
    assert!(
        start <= buffer.len() && length <= buffer.len() - start,
        "a stage writes within its buffer"
    );
    // SAFETY: the assertion keeps the bytes within the buffer, and the caller has them to itself.
    unsafe { std::slice::from_raw_parts_mut(buffer.cast::<u8>().add(start), length) }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    const OUTPUT: Buffer = Buffer::Output(0);
    const TEMPORARY: Buffer = Buffer::Temporary { number: 0, bytes: 0..4 };

    /// Runs `stages` on one output and one temporary, of four bytes each.
    fn run(stages: impl FnOnce(&mut Memory<'_>)) {
        let mut output = [0; 4];
        let mut outputs = [&mut output[..]];
        let mut temporaries = [0; 4];
        stages(&mut Memory::new(&[], &mut outputs, &mut temporaries, 1));
    }

    fn write(memory: &Memory<'_>, buffer: Buffer, bytes: &[u8]) {
        let view = View::dense(buffer, &Type::new(DType::I8, &[4]));
        // SAFETY: there is one thread, and it holds no other slice of this buffer.
        unsafe { memory.slice_mut(&view, 0..4) }.copy_from_slice(bytes);
    }

    #[test]
    fn a_stage_reads_what_an_earlier_one_wrote() {
        run(|memory| {
            write(memory, TEMPORARY, &[1, 2, 3, 4]);
            memory.end_stage();
            write(memory, OUTPUT, memory.read(&TEMPORARY));
            memory.end_stage();
            assert_eq!(memory.read(&OUTPUT), [1, 2, 3, 4]);
        });
    }

    #[test]
    #[should_panic(expected = "a stage both reads and writes Temporary")]
    fn a_stage_may_not_read_what_it_has_written() {
        run(|memory| {
            write(memory, TEMPORARY, &[1, 2, 3, 4]);
            memory.read(&TEMPORARY);
        });
    }

    #[test]
    #[should_panic(expected = "a stage both reads and writes Output(0)")]
    fn a_stage_may_not_write_what_it_has_read() {
        run(|memory| {
            memory.read(&OUTPUT);
            write(memory, OUTPUT, &[1, 2, 3, 4]);
        });
    }
}
