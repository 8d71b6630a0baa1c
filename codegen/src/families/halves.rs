//! f32 products on tensor cores, which multiply only f16s.
//!
//! An f32 that is scaled into f16's range is split into a high half and the low half that is left.
//! Three products then give nearly f32's precision, since the fourth is below its rounding:
//!
//! ```text
//! a * b = low(a) * high(b) + high(a) * low(b) + high(a) * high(b)
//! ```
//!
//! The split is from Markidis et al., "NVIDIA Tensor Core Programmability, Performance & Precision"
//! (2018). Leaving out the fourth product is from Ootomo and Yokota, "Recovering single precision
//! accuracy from Tensor Cores while surpassing the FP32 theoretical peak performance" (2022).

use crate::shader::{Index, Kind, Val};

/// The bytes of four f16s.
pub const F16_QUAD_BYTES: usize = 8;
/// The products of fragments that stand for one product of split operands.
pub const SPLIT_PRODUCTS: usize = 3;
/// The most multiply-adds that go into one accumulator fragment in a row, if operands are split.
/// Matrix units round toward zero, so with terms of one sign each loses 1e-7 of the sum.
pub const LONGEST_CHAIN: usize = 48;
/// The most terms that go into one if they are rounded, which is far coarser than that drift.
pub const DEEPEST_ROUNDED_SUM: usize = 1 << 14;

const HIGH: usize = 0;
const LOW: usize = 1;
/// The quads of padding after a row. These 16 bytes keep rows aligned, and spread a fragment's rows
/// over the banks.
const ROW_PADDING: usize = 2;
/// So many threads store a quad of f16s at once: together, one word in each of the 32 banks.
const STORING_AT_ONCE: usize = 16;
/// After so many rows of workgroup memory, their padding has gone through all the banks.
const BANK_PERIOD: usize = 8;

/// The `count` halves of values that are scaled into f16's range, the high one first.
pub fn split(scaled: Val<'_>, count: usize) -> Vec<Val<'_>> {
    let high = scaled.hint("scaled").library("high_half", &[]).hint("high");
    let halves = if count == 2 { vec![high, scaled - high] } else { vec![scaled] };
    halves.into_iter().map(|half| half.convert(Kind::F16)).collect()
}

/// The pairs of two fragments' halves whose products matter, the smallest product first.
pub fn pairs<'s>(a: &[Val<'s>], b: &[Val<'s>]) -> Vec<[Val<'s>; 2]> {
    let products: [[usize; 2]; SPLIT_PRODUCTS] = [[LOW, HIGH], [HIGH, LOW], [HIGH, HIGH]];
    products.into_iter().filter_map(|[i, j]| Some([*a.get(i)?, *b.get(j)?])).collect()
}

/// `a * b + sum` on fragments: CUDA's `mma_sync`.
pub fn multiply_add<'s>(sum: Val<'s>, [a, b]: [Val<'s>; 2]) -> Val<'s> {
    sum.shader.intrinsic("coopMultiplyAdd", sum.ty(), &[a, b, sum])
}

/// The quads from one row of workgroup memory to the next, if each has `count` halves of `width`
/// quads side by side.
pub fn row_stride(width: usize, count: usize) -> usize {
    width * count + ROW_PADDING
}

/// The row of workgroup memory for the team `number`, where teams of `size` threads each store one.
///
/// Where the threads that store at once cover several rows, those rows are taken from across a
/// period, so that they miss each other's banks. For two at once, the order is
/// 0, 4, 1, 5, 2, 6, 3, 7.
pub fn spread_over_banks(number: Index<'_>, size: usize) -> Index<'_> {
    let together = (STORING_AT_ONCE / size).clamp(1, BANK_PERIOD);
    number / BANK_PERIOD * BANK_PERIOD
        + number % together * (BANK_PERIOD / together)
        + number % BANK_PERIOD / together
}
