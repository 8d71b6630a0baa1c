//! Random tensors on the host, for weights and test data. A seed gives the same bits on every
//! machine.

use crate::{Element, Error, Result, Tensor};
use gradloom_ir::Unary;
use gradloom_ir::interpreter::Number;
use rayon::prelude::*;
use std::ops::Range;

impl Tensor {
    /// f32 values from a normal distribution with mean zero and this standard deviation.
    pub fn normal(shape: impl AsRef<[usize]>, deviation: f32, seed: u64) -> Result<Tensor> {
        if !(0.0..f32::INFINITY).contains(&deviation) {
            return Err(Error::Input(format!(
                "the deviation must be finite and not negative, unlike {deviation}"
            )));
        }
        // Box and Muller's transform.
        generate(shape.as_ref(), seed, |words| {
            let radius = deviation * (-2.0 * (1.0 - unit(words[0])).unary(Unary::Log)).sqrt();
            let angle = std::f32::consts::TAU * unit(words[1]);
            [radius * angle.unary(Unary::Cos), radius * angle.unary(Unary::Sin)]
        })
    }

    /// f32 values spread evenly over `range`.
    pub fn uniform(shape: impl AsRef<[usize]>, range: Range<f32>, seed: u64) -> Result<Tensor> {
        let width = range.end - range.start;
        if !(width > 0.0 && width.is_finite()) {
            return Err(Error::Input(format!("the range {range:?} is empty or not finite")));
        }
        generate(shape.as_ref(), seed, |words| {
            words.map(|word| (range.start + width * unit(word)).min(range.end.next_down()))
        })
    }

    /// i32 values spread evenly over `range`.
    pub fn integers(shape: impl AsRef<[usize]>, range: Range<i32>, seed: u64) -> Result<Tensor> {
        if range.is_empty() {
            return Err(Error::Input(format!("the range {range:?} is empty")));
        }
        let width = u64::from(range.end.abs_diff(range.start));
        let pick =
            |word: u32| range.start.wrapping_add_unsigned(((u64::from(word) * width) >> 32) as u32);
        generate(shape.as_ref(), seed, |words| words.map(pick))
    }
}

/// Each pair of elements depends on its position alone, so threads can fill them in any order.
fn generate<T>(
    shape: &[usize],
    seed: u64,
    pair: impl Fn([u32; 2]) -> [T; 2] + Sync,
) -> Result<Tensor>
where
    T: Element + bytemuck::Pod + Send,
{
    let stream = split_mix(0, seed);
    Tensor::written(T::DTYPE, shape, |bytes| {
        let elements: &mut [T] = bytemuck::cast_slice_mut(bytes);
        elements.par_chunks_mut(2).with_min_len(1 << 14).enumerate().for_each(
            |(position, slots)| {
                let bits = split_mix(stream, position as u64);
                slots
                    .iter_mut()
                    .zip(pair([bits as u32, (bits >> 32) as u32]))
                    .for_each(|(slot, value)| *slot = value);
            },
        );
    })
}

/// The output of SplitMix64 (Steele, Lea and Flood, 2014) at `position` from the state `start`.
pub(crate) fn split_mix(start: u64, position: u64) -> u64 {
    let state = start.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// A number in `0..1` from the high bits of `word`.
fn unit(word: u32) -> f32 {
    (word >> 8) as f32 / (1 << 24) as f32
}
