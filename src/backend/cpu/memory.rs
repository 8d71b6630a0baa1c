//! The buffers of a run, and reading and writing them through views.

use super::element::with_type;
use super::layout::Layout;
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{Array, DType, Type};
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::ops::Range;

/// The bytes in a cache line. Every part of the scratch memory starts on one.
pub const LINE: usize = 64;

/// Working memory, which routines take in turn. It grows to the largest need, and stays.
#[derive(Debug, Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub(super) fn bytes(&mut self, count: usize) -> &mut [u8] {
        if self.0.len() < count + LINE {
            self.0 = vec![0; count + LINE];
        }
        let skipped = self.0.as_ptr().addr().wrapping_neg() % LINE;
        &mut self.0[skipped..][..count]
    }
}

/// Cuts `scratch` into parts of these sizes, each on a cache line.
pub fn carve<const COUNT: usize>(mut scratch: &mut [u8], sizes: [usize; COUNT]) -> [&mut [u8]; COUNT] {
    sizes.map(|size| {
        &mut scratch.split_off_mut(..size.next_multiple_of(LINE)).expect("the scratch was measured")[..size]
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
    /// These bytes of the scratch memory, which carry a value from one stage to later ones.
    Temporary(Range<usize>),
}

/// A tensor in memory.
#[derive(Clone, Debug)]
pub struct View {
    pub buffer: Buffer,
    pub dtype: DType,
    pub layout: Layout,
}

impl View {
    pub fn dense(buffer: Buffer, ty: &Type) -> View {
        View { buffer, dtype: ty.dtype, layout: Layout::line(ty.elements(), 1) }
    }

    pub fn with_layout(&self, layout: Layout) -> View {
        View { layout, ..self.clone() }
    }

    /// The bytes of a dense view's `positions` in its buffer.
    fn bytes(&self, positions: Range<usize>) -> Range<usize> {
        let byte = |position: usize| (self.layout.start as usize + position) * self.dtype.size();
        byte(positions.start)..byte(positions.end)
    }
}

/// The buffers of one run.
///
/// Its threads write to the same buffers. That is sound because lowering never has a stage read a buffer that it
/// writes, or write through a view that repeats an element, and because tasks write to different positions.
pub struct Memory<'r> {
    inputs: &'r [&'r [u8]],
    outputs: SmallVec<[*mut [u8]; 32]>,
    temporaries: *mut [u8],
    exclusive: PhantomData<&'r mut [u8]>,
}

// SAFETY: the pointers come from exclusive borrows that outlive it, and writing through them is unsafe.
unsafe impl Sync for Memory<'_> {}

impl<'r> Memory<'r> {
    pub fn new(inputs: &'r [&'r [u8]], outputs: &'r mut [&mut [u8]], temporaries: &'r mut [u8]) -> Memory<'r> {
        let outputs = outputs.iter_mut().map(|output| &raw mut **output).collect();
        Memory { inputs, outputs, temporaries, exclusive: PhantomData }
    }

    /// Where `bytes` of a buffer that stages write to lie.
    fn locate(&self, buffer: &Buffer, bytes: Range<usize>) -> *mut [u8] {
        let (whole, own) = match buffer {
            &Buffer::Output(position) => (self.outputs[position], 0..self.outputs[position].len()),
            Buffer::Temporary(own) => (self.temporaries, own.clone()),
            Buffer::Input(_) | Buffer::Constant(_) => unreachable!("no stage writes to {buffer:?}"),
        };
        assert!(bytes.start <= bytes.end && bytes.end <= own.len() && own.end <= whole.len());
        std::ptr::slice_from_raw_parts_mut(whole.cast::<u8>().wrapping_add(own.start + bytes.start), bytes.len())
    }

    /// The whole of a buffer that the running stage reads.
    pub fn read<'m>(&'m self, buffer: &'m Buffer) -> &'m [u8] {
        let length = match buffer {
            &Buffer::Input(position) => return self.inputs[position],
            Buffer::Constant(array) => return array.view(),
            &Buffer::Output(position) => self.outputs[position].len(),
            Buffer::Temporary(own) => own.len(),
        };
        // SAFETY: the bytes are in bounds, and the stage that wrote them has ended.
        unsafe { &*self.locate(buffer, 0..length) }
    }

    /// The `positions` of a dense view.
    pub fn slice<'m>(&'m self, view: &'m View, positions: Range<usize>) -> &'m [u8] {
        &self.read(&view.buffer)[view.bytes(positions)]
    }

    /// The `positions` of a dense view, to be written.
    ///
    /// # Safety
    /// They belong to the calling task alone, which holds no other slice of them.
    #[allow(clippy::mut_from_ref, reason = "tasks share the buffers")]
    pub unsafe fn slice_mut(&self, view: &View, positions: Range<usize>) -> &mut [u8] {
        // SAFETY: the bytes are in bounds, and the caller's alone.
        unsafe { &mut *self.locate(&view.buffer, view.bytes(positions)) }
    }

    /// Copies the `positions` of any view.
    pub fn load(&self, view: &View, positions: Range<usize>, values: &mut [u8]) {
        with_type!(T = bits view.dtype, {
            let (source, values): (&[T], &mut [T]) = (cast_slice(self.read(&view.buffer)), cast_slice_mut(values));
            view.layout.runs(positions, |places, offset, stride| match (&mut values[places], stride) {
                (run, 0) => run.fill(source[offset as usize]),
                (run, 1) => run.copy_from_slice(&source[offset as usize..][..run.len()]),
                (run, _) => run.iter_mut().zip(0..).for_each(|(x, at)| *x = source[(offset + at * stride) as usize]),
            })
        })
    }

    /// Overwrites the `positions` of any view.
    ///
    /// # Safety
    /// They belong to the calling task alone.
    pub unsafe fn store(&self, view: &View, positions: Range<usize>, values: &[u8]) {
        let size = view.dtype.size();
        let write = |offset: isize, values: &[u8]| {
            let start = offset as usize * size;
            // SAFETY: the bytes are in bounds, and the caller's alone.
            unsafe { &mut *self.locate(&view.buffer, start..start + values.len()) }.copy_from_slice(values);
        };
        view.layout.runs(positions, |places, offset, stride| match &values[places.start * size..places.end * size] {
            run if stride == 1 => write(offset, run),
            run => run.chunks(size).zip(0..).for_each(|(value, at)| write(offset + at * stride, value)),
        });
    }
}
