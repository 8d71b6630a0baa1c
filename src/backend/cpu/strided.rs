//! Copying evenly spaced elements, and transposing squares of them.
//!
//! Runs are often a row of a small image, for which a call to `memcpy` or a loop with a scalar tail
//! would cost more than the copy. So a run goes in blocks of a fixed size, and its last block
//! overlaps the one before. All of this inlines into its caller, at the caller's SIMD level.

use super::element::Wide;
use super::simd::FloatJob;
use super::vector::{MOST_LANES, Vector};
use bytemuck::{cast_slice, cast_slice_mut};

/// Sets `to[i]` to `from[offset + i * stride]`.
#[inline(always)]
pub fn gather<T: Copy>(to: &mut [T], from: &[T], offset: isize, stride: isize) {
    match stride {
        0 => fill(to, from[offset as usize]),
        1 => copy(to, &from[offset as usize..]),
        2 => spaced::<T, 2>(to, &from[offset as usize..]),
        _ => {
            for (at, slot) in to.iter_mut().enumerate() {
                *slot = from[(offset + at as isize * stride) as usize];
            }
        }
    }
}

/// Copies the front of `from` to all of `to`.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut [T], from: &[T]) {
    spaced::<T, 1>(to, from);
}

/// Sets all of `to` to one value.
#[inline(always)]
pub fn fill<T: Copy>(to: &mut [T], value: T) {
    spaced::<T, 0>(to, &[value]);
}

#[inline(always)]
fn spaced<T: Copy, const STRIDE: usize>(to: &mut [T], from: &[T]) {
    match to.len() {
        64.. if size_of::<T>() == 1 => in_blocks::<T, STRIDE, 64>(to, from),
        16.. => in_blocks::<T, STRIDE, 16>(to, from),
        8.. => in_blocks::<T, STRIDE, 8>(to, from),
        4.. => in_blocks::<T, STRIDE, 4>(to, from),
        _ => to.iter_mut().enumerate().for_each(|(at, slot)| *slot = from[at * STRIDE]),
    }
}

/// `to` has at least `BLOCK` elements.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loop unrolls into a vector")]
fn in_blocks<T: Copy, const STRIDE: usize, const BLOCK: usize>(to: &mut [T], from: &[T]) {
    let from = &from[..(to.len() - 1) * STRIDE + 1];
    let first = from[0];
    each_block::<BLOCK>(
        to.len(),
        #[inline(always)]
        // SAFETY: the block lies within `to`, and its elements within `from`, which was cut to the
        // length that all of `to` needs.
        |start| unsafe {
            let mut block = [first; BLOCK];
            for at in 0..if STRIDE == 0 { 0 } else { BLOCK } {
                block[at] = *from.as_ptr().add((start + at) * STRIDE);
            }
            to.as_mut_ptr().add(start).cast::<[T; BLOCK]>().write(block);
        },
    );
}

/// Sets `to[i]` to `function(x[i], other[i * STRIDE])`, for a stride of zero or one.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loop unrolls into a vector")]
pub fn combine<const STRIDE: usize>(
    to: &mut [f32],
    x: &[f32],
    other: &[f32],
    function: impl Fn(f32, f32) -> f32,
) {
    let x = &x[..to.len()];
    let other = &other[..(to.len() - 1) * STRIDE + 1];
    if to.len() < MOST_LANES {
        return (0..to.len()).for_each(|at| to[at] = function(x[at], other[at * STRIDE]));
    }
    let first = other[0];
    each_block::<MOST_LANES>(
        to.len(),
        #[inline(always)]
        // SAFETY: the block lies within `to`, and so within `x` and `other`, which were cut to the
        // lengths that all of `to` needs.
        |start| unsafe {
            let mut block = x.as_ptr().add(start).cast::<[f32; MOST_LANES]>().read();
            for at in 0..MOST_LANES {
                let other = if STRIDE == 0 { first } else { *other.as_ptr().add(start + at) };
                block[at] = function(block[at], other);
            }
            to.as_mut_ptr().add(start).cast::<[f32; MOST_LANES]>().write(block);
        },
    );
}

/// Calls `visit` with the start of each of some blocks that lie within `0..count`, and cover it.
#[inline(always)]
fn each_block<const BLOCK: usize>(count: usize, mut visit: impl FnMut(usize)) {
    let last = count.checked_sub(BLOCK).expect("there is a whole block");
    let mut start = 0;
    while start < last {
        visit(start);
        start += BLOCK;
        // Otherwise the compiler vectorises across blocks, or calls `memcpy`.
        std::hint::black_box(());
    }
    visit(last);
}

/// Sets row `i` and column `j` of the dense `target` to `source[offset + i + j * stride]`. It has
/// [`MOST_LANES`] rows, and at least as many columns. Any elements of four bytes may go as f32.
pub struct Transpose<'t> {
    pub source: &'t [u8],
    pub offset: isize,
    pub stride: isize,
    pub target: &'t mut [u8],
}

impl FloatJob for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector<f32>>(self) {
        let source: &[f32] = cast_slice(self.source);
        let target: &mut [f32] = cast_slice_mut(self.target);
        let columns = target.len() / MOST_LANES;
        for column in (0..columns).step_by(V::LANES) {
            let column = column.min(columns - V::LANES);
            for row in (0..MOST_LANES).step_by(V::LANES) {
                // SAFETY: the caller vouches for the instructions, and each slice is one vector
                // long.
                unsafe {
                    let mut square = [V::splat(Default::default()); MOST_LANES];
                    for (lane, line) in square[..V::LANES].iter_mut().enumerate() {
                        let start = self.offset + (column + lane) as isize * self.stride;
                        *line = V::load(source[start as usize + row..][..V::LANES].as_ptr());
                    }
                    for (lane, line) in transposed(square)[..V::LANES].iter().enumerate() {
                        let start = (row + lane) * columns + column;
                        line.store(target[start..][..V::LANES].as_mut_ptr());
                    }
                }
            }
        }
    }
}

/// Each round is a perfect shuffle, which moves one bit of an element's position from its row to
/// its lane.
///
/// # Safety
/// The processor has `V`'s instructions.
#[inline(always)]
pub unsafe fn transposed<N: Wide, V: Vector<N>>(mut square: [V; MOST_LANES]) -> [V; MOST_LANES] {
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for row in 0..V::LANES / 2 {
            // SAFETY: the caller vouches for `V`'s instructions.
            [square[2 * row], square[2 * row + 1]] =
                unsafe { before[row].interleave(before[row + V::LANES / 2]) };
        }
    }
    square
}
