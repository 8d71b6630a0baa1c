//! Products with so few rows that reading the right operand is all the work. It is read once, where
//! it lies.

use super::{Part, Product};
use crate::backend::cpu::element::{Element, Wide};
use crate::backend::cpu::memory::{Memory, carve, carved};
use crate::backend::cpu::reduce::{merged_levels, stack_height, tree};
use crate::backend::cpu::simd::Job;
use crate::backend::cpu::stage::{Crew, Stage, TASK, piece, pieces};
use crate::backend::cpu::strided::transposed;
use crate::backend::cpu::tape::TILE;
use crate::backend::cpu::vector::{MOST_LANES, Vector, prefetch};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::Number;
use gradloom_ir::interpreter::order::BLOCK;

/// How many vectors are in flight together.
const STREAMS: usize = 4;
/// The bytes by which prefetches lead loads.
const LEAD: usize = 4096;
/// Up to this depth, adding up a dot's lanes on its own would be a large part of its time.
const LONGEST_SHORT_DOT: usize = 256;

pub struct Matvec(pub Product);

impl Matvec {
    /// With more rows than this, packing pays.
    pub const MOST_ROWS: usize = 2;

    /// Lanes that share a column's depth add it up in another order than the reference's.
    pub fn suits(product: &Product) -> bool {
        let Product { left, right, setting, .. } = product;
        let is_readable = right.lines.is_dense() && right.lines.elements() >= MOST_LANES;
        left.lines.elements() <= Matvec::MOST_ROWS
            && left.is_ready()
            && right.is_in_memory()
            && (is_readable || (right.depth.is_dense() && !setting.is_exact))
    }

    /// The bytes of the stack of sums, and of the epilogue.
    fn parts(&self) -> [usize; 2] {
        let [_, _, columns, depth] = self.0.sizes();
        let levels = stack_height(depth.div_ceil(BLOCK)) + 1;
        [levels * columns.min(TILE) * self.0.dtype().size(), self.0.epilogue.scratch_bytes()]
    }
}

impl Stage for Matvec {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let product = &self.0;
        let [batches, rows, columns, depth] = self.0.sizes();
        let is_along_depth = product.right.depth.is_dense() && !product.setting.is_exact;
        let parts = columns.div_ceil(TILE).next_multiple_of(crew.threads.div_ceil(batches));
        let width = if is_along_depth { 4 * TASK / depth } else { columns.div_ceil(parts) };
        let width = width.next_multiple_of(MOST_LANES).clamp(MOST_LANES, TILE);
        let across = columns.div_ceil(width);
        crew.share(batches * across, &|task, scratch| {
            let [sums, scratch] = carve(scratch, self.parts());
            for row in 0..rows {
                let part = Part {
                    batch: task / across,
                    rows: row..row + 1,
                    columns: piece(columns, width, task % across),
                };
                let job = Row { product, part: &part, memory, sums, is_along_depth };
                product.setting.simd.dispatch(product.right.dtype, job);
                // SAFETY: each task has columns of its own.
                unsafe { product.finish(&part, (sums, sums.len()), memory, scratch) };
            }
        });
    }
}

/// Leaves the sums of one row's `part` at the front of `sums`.
struct Row<'r> {
    product: &'r Product,
    part: &'r Part,
    memory: &'r Memory<'r>,
    sums: &'r mut [u8],
    is_along_depth: bool,
}

impl Job for Row<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) {
        let Product { left, right, .. } = self.product;
        let Part { batch, rows, columns } = self.part;
        let depth = left.depth.elements();
        let width = columns.len();
        let start = left.batch.offset(*batch) + left.lines.offset(rows.start) + left.depth.start;
        let factors: &[T::Wide] =
            &cast_slice(self.memory.read(&left.buffer))[start as usize..][..depth];
        let (matrix, start): (&[T], _) =
            (cast_slice(self.memory.read(&right.buffer)), right.batch.offset(*batch));
        let sums: &mut [T::Wide] = cast_slice_mut(self.sums);
        if self.is_along_depth {
            let start = start + right.depth.start;
            let terms = |column| &matrix[(start + right.lines.offset(column)) as usize..][..depth];
            let is_short = depth <= LONGEST_SHORT_DOT && depth.is_multiple_of(V::LANES);
            let grouped = if is_short { width / V::LANES * V::LANES } else { 0 };
            let groups = sums[..grouped].chunks_mut(V::LANES);
            for (sums, first) in groups.zip(columns.clone().step_by(V::LANES)) {
                // SAFETY: the caller vouches for the instructions, and the depth is whole vectors.
                unsafe { short_dots::<T, V>(sums, factors, |lane| terms(first + lane)) };
            }
            for (sum, column) in sums.iter_mut().zip(columns.clone()).skip(grouped) {
                let terms = terms(column);
                // Each lane's chain is as long as one of the reference's.
                let size = BLOCK * STREAMS * V::LANES;
                *sum = tree(
                    depth.div_ceil(size),
                    #[inline(always)]
                    // SAFETY: the caller vouches for the instructions.
                    |at| unsafe {
                        dot::<T, V>(
                            &factors[piece(depth, size, at)],
                            &terms[piece(depth, size, at)],
                        )
                    },
                    Wide::plus,
                );
            }
            return;
        }
        let start = start + right.lines.offset(columns.start);
        let mut table = [0; BLOCK];
        for (which, block) in pieces(0..depth, BLOCK).enumerate() {
            let levels = merged_levels(which, depth.div_ceil(BLOCK));
            let own = &mut sums[levels.end * width..][..width];
            own.fill(Default::default());
            let line = |offset: isize| &matrix[(start + offset) as usize..][..width];
            let (factors, last_factors) = factors[block.clone()].as_chunks::<STREAMS>();
            let (offsets, last_offsets) =
                right.depth.offsets(block, &mut table).as_chunks::<STREAMS>();
            for (&factors, offsets) in factors.iter().zip(offsets) {
                // SAFETY: the caller vouches for `V`'s instructions, and `line` gives `width`
                // elements, as many as `own` has.
                unsafe { add_lines::<T, V, STREAMS>(own, factors, offsets.map(line)) };
            }
            for (&factor, &offset) in last_factors.iter().zip(last_offsets) {
                // SAFETY: the caller vouches for `V`'s instructions, and `line` gives `width`
                // elements, as many as `own` has.
                unsafe { add_lines::<T, V, 1>(own, [factor], [line(offset)]) };
            }
            for level in levels.rev() {
                let (lower, upper) = sums[level * width..][..2 * width].split_at_mut(width);
                lower.iter_mut().zip(upper).for_each(|(lower, upper)| *lower = lower.plus(*upper));
            }
        }
    }
}

/// Continues each column's chain with a multiple of each line in turn.
///
/// # Safety
/// The processor has `V`'s instructions, and the lines are as long as `sums`.
#[inline(always)]
unsafe fn add_lines<T: Element, V: Vector<T::Wide>, const LINES: usize>(
    sums: &mut [T::Wide],
    factors: [T::Wide; LINES],
    lines: [&[T]; LINES],
) {
    let whole = sums.len() / V::LANES * V::LANES;
    // The next lines are likely to be as far on again.
    let ahead =
        lines[1 % LINES].as_ptr().addr().wrapping_sub(lines[0].as_ptr().addr()).wrapping_mul(LINES);
    for at in (0..whole).step_by(V::LANES) {
        // SAFETY: the caller vouches for `V`'s instructions. A whole vector lies at `at` in `sums`,
        // and so in each line, which is as long.
        unsafe {
            let mut sum = V::load(sums.as_ptr().add(at));
            for line in 0..LINES {
                prefetch(lines[line].as_ptr().add(at).wrapping_byte_add(ahead));
                sum = V::splat(factors[line]).fused(V::load(lines[line].as_ptr().add(at)), sum);
            }
            sum.store(sums.as_mut_ptr().add(at));
        }
    }
    for at in whole..sums.len() {
        for line in 0..LINES {
            sums[at] = factors[line].fused(lines[line][at].widen(), sums[at]);
        }
    }
}

/// Sets a vector of `sums` to the products of `factors` with as many lines of `terms`. One transpose
/// adds up the lanes of them all.
///
/// # Safety
/// The processor has `V`'s instructions, and `factors` is whole vectors.
#[inline(always)]
unsafe fn short_dots<'t, T: Element, V: Vector<T::Wide>>(
    sums: &mut [T::Wide],
    factors: &[T::Wide],
    terms: impl Fn(usize) -> &'t [T],
) {
    // SAFETY: the caller vouches for `V`'s instructions. A whole vector lies at `at` in `factors`,
    // and so in each line, which is cut to that length. `sums` is cut to one vector.
    unsafe {
        let mut square = [V::splat(Default::default()); MOST_LANES];
        for (lane, sum) in square[..V::LANES].iter_mut().enumerate() {
            let terms = &terms(lane)[..factors.len()];
            for at in (0..factors.len()).step_by(V::LANES) {
                *sum =
                    V::load(factors.as_ptr().add(at)).fused(V::load(terms.as_ptr().add(at)), *sum);
            }
        }
        let square = transposed(square);
        let mut total = square[0];
        for &lanes in &square[1..V::LANES] {
            total = total.add(lanes);
        }
        total.store(sums[..V::LANES].as_mut_ptr());
    }
}

/// The sum of the products of `factors` and `terms`.
///
/// # Safety
/// The processor has `V`'s instructions.
#[inline(always)]
unsafe fn dot<T: Element, V: Vector<T::Wide>>(factors: &[T::Wide], terms: &[T]) -> T::Wide {
    let terms = &terms[..factors.len()];
    let vectors = factors.len() / V::LANES;
    let mut lanes = [T::Wide::default(); MOST_LANES];
    // SAFETY: the caller vouches for `V`'s instructions, both slices hold so many `vectors`, and
    // `lanes` has room for the widest one.
    unsafe {
        let mut sums = [V::splat(Default::default()); STREAMS];
        let whole = vectors / STREAMS * STREAMS;
        for first in (0..whole).step_by(STREAMS) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                let at = (first + stream) * V::LANES;
                let terms = terms.as_ptr().add(at);
                prefetch(terms.wrapping_byte_add(LEAD));
                *sum = V::load(factors.as_ptr().add(at)).fused(V::load(terms), *sum);
            }
        }
        for at in (whole..vectors).map(|vector| vector * V::LANES) {
            let (factors, terms) = (factors.as_ptr().add(at), terms.as_ptr().add(at));
            sums[0] = V::load(factors).fused(V::load(terms), sums[0]);
        }
        sums[0].add(sums[1]).add(sums[2].add(sums[3])).store(lanes.as_mut_ptr());
    }
    // A tree, as a chain through the lanes would take longer than a short dot itself.
    for half in (0..V::LANES.ilog2()).rev().map(|level| 1 << level) {
        (0..half).for_each(|lane| lanes[lane] = lanes[lane].plus(lanes[lane + half]));
    }
    let rest = factors.iter().zip(terms).skip(vectors * V::LANES);
    rest.fold(lanes[0], |sum, (factor, term)| factor.fused(term.widen(), sum))
}
