//! Products of a few rows with sliding windows: a depthwise convolution, and both of its gradients.
//!
//! Packing would copy each element once for every tap, to use it once. Here the taps load their
//! vectors straight from a padded copy of a few rows of the image, which stays in the L1 cache.
//!
//! ```text
//! for each task (a few channels, and a band of their results), in parallel:
//!     for each segment of the taps, and each channel:
//!         copy what they cover of the image to scratch memory, with its padding
//!         for each few vectors of results, which stay in registers:
//!             for each tap: sums += its weight * the image at the tap's offset
//!     gather the results from the vectors' lanes, and run the epilogue
//! ```
//!
//! A vector covers neighbours in the image, so with a stride some lanes are computed and dropped.
//! In the filter's gradient the cotangent gives the taps, and the results are the window's
//! positions. Each lane is one of the interpreter's chains, so the bits are the reference's.

use super::bands::Origin;
use super::{GROUP, Product};
use crate::backend::cpu::element::{Element, Wide};
use crate::backend::cpu::layout::{MemoryLayout, extremes};
use crate::backend::cpu::memory::{Buffer, LINE, Memory, carve, carved};
use crate::backend::cpu::reduce::{merged_levels, stack_height};
use crate::backend::cpu::simd::Job;
use crate::backend::cpu::stage::{Crew, Stage, piece, pieces};
use crate::backend::cpu::strided;
use crate::backend::cpu::tape::{TILE, Tile};
use crate::backend::cpu::vector::{MOST_LANES, Vector, prefetch};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::BLOCK;
use std::ops::Range;

/// The most elements of the image that a band's results cover, and that a segment's taps do.
/// Together they fit in the L1 cache.
const SPAN: usize = 4096;
/// About how many results a task has. Its channels share the tables of offsets.
const RESULTS: usize = 4 * TILE;
/// The fewest tasks for each thread, so that all finish at about the same time.
const TASKS_PER_THREAD: usize = 8;
/// The most vectors in registers: enough for two multiply-adds a cycle that take four cycles each.
const IN_FLIGHT: usize = 8;
/// The fewest lanes of any SIMD level.
const LEAST_LANES: usize = 4;

pub struct Correlation {
    product: Product,
    bands: Cut,
    segments: Cut,
    /// The most rows, over all batches, that a task takes.
    together: usize,
    /// The most lanes in the vectors of one row's band.
    lanes: usize,
}

/// A layout's positions in pieces that each lie close together in memory.
#[derive(Clone, Copy)]
struct Cut {
    /// No piece crosses a multiple of this.
    period: usize,
    size: usize,
    /// The greatest distance between two elements of a piece.
    span: usize,
}

impl Cut {
    /// Pieces of at most `most` positions: several whole lines, or else parts of one.
    fn new(layout: &MemoryLayout, most: usize) -> Cut {
        let [inner, middle] = [layout.innermost(), layout.middle()];
        let [step, pitch] = [inner, middle].map(|axis| axis.stride.unsigned_abs());
        let evened = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        let length = evened(inner.length, most.min(SPAN / step.max(1) + 1));
        let span = (length - 1) * step;
        if length < inner.length {
            return Cut { period: inner.length, size: length, span };
        }
        let lines = evened(middle.length, (most / length).min((SPAN - span) / pitch.max(1) + 1));
        Cut {
            period: middle.length * length,
            size: lines * length,
            span: span + (lines - 1) * pitch,
        }
    }

    /// How many pieces `0..positions` has.
    fn count(self, positions: usize) -> usize {
        positions / self.period * self.period.div_ceil(self.size)
    }

    fn piece(self, which: usize) -> Range<usize> {
        let in_period = self.period.div_ceil(self.size);
        let first = which / in_period * self.period;
        let within = piece(self.period, self.size, which % in_period);
        first + within.start..first + within.end
    }

    /// The end of the piece that has `position`.
    fn end(self, position: usize) -> usize {
        let within = position % self.period;
        position - within + (within + 1).next_multiple_of(self.size).min(self.period)
    }
}

impl Correlation {
    /// With more rows than this, packing pays.
    pub const MOST_ROWS: usize = 4;

    /// Whether windows with these columns suit it.
    pub fn suits(columns: &MemoryLayout) -> bool {
        columns.innermost().stride > 0
    }

    /// The right operand is a [`Buffer::Padded`], and the left one is wide and in memory.
    pub fn new(product: Product) -> Correlation {
        let [.., depth] = product.sizes();
        let columns = &product.right.lines;
        let bands = Cut::new(columns, TILE);
        let segments = Cut::new(&product.right.depth, depth);
        let inner = columns.innermost();
        let line = inner.length.min(bands.size);
        let spacing = (inner.stride as usize).min(MOST_LANES);
        let line_lanes = ((line - 1) * spacing + 1).next_multiple_of(MOST_LANES);
        let lanes = bands.size / line * line_lanes + IN_FLIGHT * MOST_LANES;
        // With many taps, one channel is enough work, and going through it in order suits the
        // processor's own prefetching.
        let together = if depth > BLOCK { 1 } else { (RESULTS / bands.size).min(GROUP) };
        Correlation { product, bands, segments, together, lanes }
    }

    /// The bytes of the image's copy, the vectors' offsets, the stack of their sums, the results
    /// and the epilogue.
    fn parts(&self) -> [usize; 5] {
        let product = &self.product;
        let size = product.dtype().size();
        let levels = stack_height(product.sizes()[3].div_ceil(BLOCK)) + 1;
        [
            (self.bands.span + self.segments.span + MOST_LANES) * size,
            self.lanes / LEAST_LANES * size_of::<usize>(),
            levels * self.together * self.lanes * size,
            self.together * self.bands.size * size,
            product.epilogue.scratch_bytes(),
        ]
    }

    /// Computes a band of some `lines`, which count the rows of all batches.
    ///
    /// # Safety
    /// That part of the result belongs to the calling task alone.
    unsafe fn compute(
        &self,
        lines: Range<usize>,
        columns: Range<usize>,
        memory: &Memory<'_>,
        scratch: &mut [u8],
    ) {
        let product = &self.product;
        let rows = product.left.lines.elements();
        let [image, offsets, stack, sums, scratch] = carve(scratch, self.parts());
        let mut starts = [0; GROUP];
        let mut operands = [[0; 2]; GROUP];
        for (at, line) in lines.clone().enumerate() {
            let (batch, row) = (line / rows, line % rows);
            let start = product.result[0].offset(batch) + product.result[1].offset(row);
            starts[at] = start as usize + columns.start;
            operands[at] = [
                product.left.batch.offset(batch) + product.left.lines.offset(row),
                product.right.batch.offset(batch),
            ];
        }
        let job = Band {
            stage: self,
            operands: &operands[..lines.len()],
            columns: columns.clone(),
            memory,
            image,
            offsets: cast_slice_mut(offsets),
            stack,
            sums,
        };
        product.setting.simd.dispatch(product.right.dtype, job);
        let length = columns.len();
        let seed = (&*sums, length * product.dtype().size());
        let tile = Tile { starts: &starts[..lines.len()], length, seed };
        let origin = Origin { line: lines.start, column: columns.start };
        // SAFETY: the caller has the tile to itself.
        unsafe { product.finish_tile(tile, origin, memory, scratch) };
    }
}

impl Stage for Correlation {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [batches, rows, columns, _] = self.product.sizes();
        let lines = batches * rows;
        let together = self.together.min(lines.div_ceil(TASKS_PER_THREAD * crew.threads));
        let groups = lines.div_ceil(together);
        let bands = self.bands.count(columns);
        crew.share(groups * bands, &|task, scratch| {
            let lines = piece(lines, together, task / bands);
            // SAFETY: each task has a band of its own in some lines.
            unsafe { self.compute(lines, self.bands.piece(task % bands), memory, scratch) };
        });
    }
}

/// Leaves a band of a few lines' results in `sums`, one line after another.
struct Band<'b> {
    stage: &'b Correlation,
    /// For each line, the offset of its weights and that of its image.
    operands: &'b [[isize; 2]],
    columns: Range<usize>,
    memory: &'b Memory<'b>,
    image: &'b mut [u8],
    offsets: &'b mut [isize],
    stack: &'b mut [u8],
    sums: &'b mut [u8],
}

impl Job for Band<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) {
        let Band { stage, operands, columns, memory, offsets, .. } = self;
        let Product { left, right, .. } = &stage.product;
        let Buffer::Padded(padded) = &right.buffer else { unreachable!("`new` asks for one") };
        let reader = padded.reader::<T>(memory);
        let weights: &[T::Wide] = cast_slice(memory.read(&left.buffer));
        let image: &mut [T] = cast_slice_mut(self.image);
        let stack: &mut [T::Wide] = cast_slice_mut(self.stack);

        // Results that are further apart than a vector is long get one each.
        let stride = right.lines.innermost().stride as usize;
        let spacing = stride.min(V::LANES);
        let vectors_of = |results: usize| (results - 1) * spacing / V::LANES + 1;
        let mut count = 0;
        right.lines.runs(columns.clone(), |places, offset, _| {
            for vector in 0..vectors_of(places.len()) {
                offsets[count] = offset + (vector * stride.max(V::LANES)) as isize;
                count += 1;
            }
        });
        let (first_vector, vector_span) = from_lowest(&mut offsets[..count]);
        offsets[count..][..IN_FLIGHT].fill(0);

        let depth = left.depth.elements();
        let level = operands.len() * stage.lanes;
        let mut taps = [0; BLOCK];
        let mut factors = [T::Wide::default(); BLOCK];
        for (which, block) in pieces(0..depth, BLOCK).enumerate() {
            let levels = merged_levels(which, depth.div_ceil(BLOCK));
            let mut start = block.start;
            while start < block.end {
                let segment = start..stage.segments.end(start).min(block.end);
                right.depth.offsets(segment.clone(), &mut taps);
                let taps = &mut taps[..segment.len()];
                let (first_tap, tap_span) = from_lowest(taps);
                let image = &mut image[..vector_span + tap_span + V::LANES];
                let own = stack[levels.end * level..].chunks_mut(stage.lanes);
                for (&[first_weight, first_pixel], sums) in operands.iter().zip(own) {
                    let rest =
                        reader.copy(image, (first_pixel + first_vector + first_tap) as usize);
                    left.depth.runs(
                        segment.clone(),
                        #[inline(always)]
                        |places, offset, stride| {
                            let offset = first_weight + offset;
                            strided::gather(&mut factors[places], weights, offset, stride)
                        },
                    );
                    let is_first = start == block.start;
                    let ahead = &rest[..rest.len().min(image.len())];
                    let chains = Chains { image, taps, factors: &factors, is_first, ahead };
                    // SAFETY: the caller vouches for the instructions. No offset is negative, and
                    // `image` has room for a vector at the sum of the greatest two.
                    unsafe { chains.run::<V>(offsets, count, sums) };
                }
                start = segment.end;
            }
            for lower in levels.rev() {
                let (lower, upper) = stack[lower * level..][..2 * level].split_at_mut(level);
                lower.iter_mut().zip(upper).for_each(|(lower, upper)| *lower = lower.plus(*upper));
            }
        }

        let line = right.lines.innermost().length.min(columns.len());
        let line_lanes = vectors_of(line) * V::LANES;
        let sums = cast_slice_mut::<_, T::Wide>(self.sums).chunks_mut(columns.len());
        for (sums, lanes) in sums.zip(stack[..level].chunks(stage.lanes)) {
            for (row, sums) in sums.chunks_mut(line).enumerate() {
                strided::gather(sums, lanes, (row * line_lanes) as isize, spacing as isize);
            }
        }
    }
}

/// Makes `offsets` relative to the lowest. It gives that, and the greatest that is left.
#[inline(always)]
fn from_lowest(offsets: &mut [isize]) -> (isize, usize) {
    let (lowest, highest) = extremes(offsets);
    offsets.iter_mut().for_each(|offset| *offset -= lowest);
    (lowest, (highest - lowest) as usize)
}

/// One segment of the taps on one channel.
struct Chains<'c, T: Element> {
    image: &'c [T],
    taps: &'c [isize],
    factors: &'c [T::Wide],
    /// Whether the chains begin here. Otherwise they go on from the sums so far.
    is_first: bool,
    /// What is likely to be copied next, which is prefetched meanwhile.
    ahead: &'c [T],
}

impl<T: Element> Chains<'_, T> {
    /// Adds the taps to the vectors at the first `count` of `offsets`, and to a few more if that
    /// fills the registers.
    ///
    /// # Safety
    /// The processor has `V`'s instructions, and the image has a vector at the sum of any offset
    /// and any tap.
    #[inline(always)]
    unsafe fn run<V: Vector<T::Wide>>(
        &self,
        offsets: &[isize],
        count: usize,
        sums: &mut [T::Wide],
    ) {
        let mut ahead = self.ahead.chunks(LINE / size_of::<T>());
        let lines_per_turn = ahead.len().div_ceil(count.div_ceil(IN_FLIGHT));
        let mut done = 0;
        while done < count {
            ahead.by_ref().take(lines_per_turn).for_each(|line| prefetch(line.as_ptr()));
            let offsets = &offsets[done..];
            let sums = &mut sums[done * V::LANES..];
            // SAFETY: the caller's promises are those that it needs.
            done += unsafe {
                match count - done {
                    ..=4 => self.few::<V, 4>(offsets, sums),
                    5 | 6 | 9..=12 => self.few::<V, 6>(offsets, sums),
                    _ => self.few::<V, IN_FLIGHT>(offsets, sums),
                }
            };
        }
    }

    /// The same for `VECTORS` vectors. It gives their number.
    ///
    /// # Safety
    /// As for [`Chains::run`].
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn few<V: Vector<T::Wide>, const VECTORS: usize>(
        &self,
        offsets: &[isize],
        sums: &mut [T::Wide],
    ) -> usize {
        let offsets = &offsets[..VECTORS];
        let slots = sums[..VECTORS * V::LANES].as_mut_ptr();
        // SAFETY: the caller vouches for the instructions and for the loads from the image, and
        // `slots` has room for the vectors.
        unsafe {
            let mut starts = [self.image.as_ptr(); VECTORS];
            let mut sums = [V::splat(Default::default()); VECTORS];
            for at in 0..VECTORS {
                starts[at] = starts[at].offset(offsets[at]);
                if !self.is_first {
                    sums[at] = V::load(slots.add(at * V::LANES));
                }
            }
            for (&tap, &factor) in self.taps.iter().zip(self.factors) {
                let factor = V::splat(factor);
                for at in 0..VECTORS {
                    sums[at] = factor.fused(V::load(starts[at].offset(tap)), sums[at]);
                }
            }
            for at in 0..VECTORS {
                sums[at].store(slots.add(at * V::LANES));
            }
        }
        VECTORS
    }
}
