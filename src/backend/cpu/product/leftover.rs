//! A product's last one or two columns, where they would take a vector to themselves.
//!
//! A 7x7 image has 49 columns, so that vector would be a quarter of the work. Here the lanes run
//! along the depth instead. That is not the interpreter's order, so Exact does without it.

use super::tile::Multiply;
use crate::backend::cpu::simd::FloatJob;
use crate::backend::cpu::strided::transposed;
use crate::backend::cpu::vector::{MOST_LANES, Vector};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::BLOCK;

/// With more columns than this, their vector is cheaper.
pub const MOST_COLUMNS: usize = 2;
/// With less depth it is too, since each sum here ends by adding up its lanes.
pub const LEAST_DEPTH: usize = 128;

/// One column of a block, after those that its tiles take.
pub struct Leftover<'l, 'm> {
    pub block: &'l mut Multiply<'m>,
    pub column: usize,
}

impl FloatJob for Leftover<'_, '_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector<f32>>(self) {
        let Leftover { block, column } = self;
        let Multiply { starts, depth, pitch, .. } = *block;
        let levels = &block.levels;
        let left: &[f32] = cast_slice(block.left);
        let stack: &mut [f32] = cast_slice_mut(block.sums);
        let panel = V::ACROSS * V::LANES;
        let packed = &cast_slice(block.right)[column / panel * panel * depth + column % panel..];
        let mut terms = [0.0; BLOCK];
        let terms = &mut terms[..depth];
        terms.iter_mut().zip(packed.iter().step_by(panel)).for_each(|(slot, &term)| *slot = term);
        let whole = depth / V::LANES * V::LANES;

        for (few, own) in starts.chunks(V::LANES).enumerate() {
            let factors = |at: usize| &left[own[at] as usize..][..depth];
            let mut totals = [0.0; MOST_LANES];
            // SAFETY: the caller vouches for the instructions, each chunk is one vector long, and
            // `totals` holds the widest.
            unsafe {
                let mut sums = [V::splat(0.0); MOST_LANES];
                for (at, sum) in sums[..own.len()].iter_mut().enumerate() {
                    let pairs =
                        factors(at).chunks_exact(V::LANES).zip(terms.chunks_exact(V::LANES));
                    for (factors, terms) in pairs {
                        *sum = V::load(factors.as_ptr()).fused(V::load(terms.as_ptr()), *sum);
                    }
                }
                let mut total = V::splat(0.0);
                for &lanes in &transposed(sums)[..V::LANES] {
                    total = total.add(lanes);
                }
                total.store(totals.as_mut_ptr());
            }
            for (at, mut total) in totals.into_iter().enumerate().take(own.len()) {
                for (factor, &term) in factors(at)[whole..].iter().zip(&terms[whole..]) {
                    total = factor.mul_add(term, total);
                }
                let place =
                    |level: usize| (level * starts.len() + few * V::LANES + at) * pitch + column;
                for level in levels.clone().rev() {
                    total += stack[place(level)];
                }
                stack[place(levels.start)] = total;
            }
        }
    }
}
