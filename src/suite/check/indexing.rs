//! Graphs that between them reach every method of scattering, sorting and selecting.

use super::families::{Family, Leaves, families};
use crate::Combine::{Add, Max, Min, Multiply, Replace};
use crate::DType::{BF16, Bool, F16, I8, I32, I64, U8, U32};
use crate::{Interpolation, Value, grad};

/// `count` indices that are spread over an axis of `length`, and a little past both its ends.
fn spread<'t>(l: &Leaves<'t>, count: usize, length: i32) -> Value<'t> {
    (l.of(I32, [count]) * 7919 + l.t.arange(count) * 613) % (length + 9)
}

pub const FAMILIES: &[Family] = families! { l;
    "scatter: few updates" => [Replace, Add, Max]
        .map(|combine| l.f32([40, 13]).put(0, l.of(I32, [100]), l.f32([100, 13]), combine));
    "scatter: the last of many" => [
        l.f32([40, 12]).put(0, l.of(I32, [3001]), l.f32([3001, 12]), Replace),
        l.of(F16, [3, 40, 5]).scatter(1, l.of(I64, [1, 301, 5]), l.of(F16, [3, 301, 5]), Replace),
    ];
    "scatter: sorted rows" => [
        l.f32([1000, 12]).put(0, spread(l, 5003, 1000), l.f32([5003, 12]), Add),
        l.f32([3, 40, 5]).put(1, l.of(I64, [301]), l.f32([3, 301, 5]), Max),
    ];
    "scatter: sorted elements" => [
        l.f32([70_001]).put(0, spread(l, 140_009, 70_001), l.f32([140_009]), Max),
        l.f32([9001]).put(0, l.of(I32, [501]), l.f32([501]), Add),
        l.f32([7, 40]).scatter(1, l.of(I32, [7, 200]), l.f32([7, 200]), Multiply),
    ];
    "scatter: buckets" => [
        l.f32([30_001]).put(0, spread(l, 70_001, 30_001), l.f32([70_001]), Add),
        l.f32([7, 40]).scatter(1, l.of(I64, [7, 200]), l.f32([7, 200]), Add),
    ];
    "scatter: overflowing buckets" => {
        [l.f32([9001]).put(0, l.of(I32, [150_001]), l.f32([150_001]), Add)]
    };
    "scatter: all to one place" => {
        [l.f32([3, 4]).put(0, l.of(I32, [20_011]).minimum(1).maximum(1), l.f32([20_011, 4]), Add)]
    };
    "scatter: other types" => [(F16, Add), (I64, Add), (U8, Min)].map(|(dtype, combine)| {
        l.of(dtype, [41]).put(0, l.of(I32, [333]), l.of(dtype, [333]), combine)
    });
    "scatter: gathered rows" => {
        let messages = l.f32([40, 8]).take(0, l.of(I64, [700])) * l.f32([700, 1]);
        [l.f32([40, 8]).put(0, l.of(I64, [700]), messages, Add)]
    };
    "scatter: known indices" => [(Interpolation::Linear, 23), (Interpolation::Nearest, 71)]
        .map(|(interpolation, size)| {
            let x = l.f32([3, 9, 11]);
            grad((x.resize([size, size], interpolation) * l.f32([3, size, size])).sum(..), [x])[0]
        });

    "sort: short" => [
        l.f32([7, 333]).sort(-1).1,
        l.f32([5, 301]).sort(0).1,
        l.of(I64, [3, 1000]).sort(-1).1,
    ];
    "sort: long" => [l.f32([3, 2500]).sort(-1).1, l.f32([140_009]).top_k(0, 100_000).1];
    "sort: other types" => [I64, I32, U32, I8, Bool, F16, BF16]
        .map(|dtype| l.of(dtype, [4500, 2]).sort(0).1);
    "sort: top-k" => [
        l.f32([3, 2500]).top_k(-1, 5).1,
        l.f32([2, 70_001]).top_k(-1, 50).1,
        l.of(I64, [9001, 3]).top_k(0, 300).1,
        l.f32([301, 8]).top_k(-1, 2).1,
    ];
};
