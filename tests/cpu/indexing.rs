//! Scatters, running sums and sorts, at sizes that take several pieces, blocks and buffers.

use super::kernels::{assert_exact, function};
use gradloom::Combine::{Add, Max, Min, Multiply, Replace};
use gradloom::DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U32};
use gradloom::Value;

/// Indices within some `reach` of zero, of which a few lie further out.
fn indices(normal: Value<'_>, reach: usize) -> Value<'_> {
    (normal.cast(F32) * (reach as f64 / 2.0)).cast(I32)
}

#[test]
fn scatters_keep_the_order_of_their_updates() {
    for combine in [Replace, Add] {
        assert_exact(&function(F32, [&[70_001], &[40_003]], |[x, updates]| {
            x.put(0, indices(updates.flip(0), 70_001), updates, combine)
        }));
        assert_exact(&function(F32, [&[3, 700, 50], &[3, 999, 50], &[999]], |[x, updates, at]| {
            x.flip(2).put(1, indices(at, 700), updates, combine)
        }));
    }
    for (dtype, combine) in
        [(F16, Add), (F64, Add), (I8, Add), (BF16, Multiply), (U32, Min), (Bool, Max)]
    {
        // The indices vary along the first axis and the last, but not along the second.
        assert_exact(&function(
            dtype,
            [&[2, 3, 9, 5], &[2, 3, 40, 5], &[2, 1, 40, 5]],
            |[x, updates, at]| x.scatter(2, indices(at, 2), updates, combine),
        ));
    }
}

#[test]
fn running_sums_keep_the_order_through_three_levels_of_blocks() {
    assert_exact(&function(F32, [&[2, 70_001]], |[x]| x.cumsum(1)));
    for dtype in [F32, F16, I8] {
        assert_exact(&function(dtype, [&[2, 300, 515]], |[x]| (x * x).cumsum(1) + x));
    }
}

#[test]
fn sorts_and_selections_keep_equal_elements_in_order() {
    for dtype in [F32, F16, F64, I8, I64, U32] {
        assert_exact(&function(dtype, [&[1500, 13]], |[x]| x.sort(0).1));
        assert_exact(&function(dtype, [&[5, 9001]], |[x]| x.top_k(1, 70).1));
    }
    // Every element passes the threshold so far, and then all threads share one line.
    assert_exact(&function(F32, [&[5000]], |[x]| x.abs().cumsum(0).top_k(0, 3).1));
    assert_exact(&function(F32, [&[270_001]], |[x]| (x * 99.0).round().sort(0).1));
}
