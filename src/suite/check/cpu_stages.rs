//! Graphs that reach the CPU's kernels for windows and causality. Other devices take them too.

use super::families::{Family, families};
use crate::DType::F16;
use crate::{Attention, Conv, Pool, Value, grad};

pub const FAMILIES: &[Family] = families! { l;
    "windows: depthwise, in bands" => {
        l.convolve(l.f32([1, 2, 37, 45]), l.f32([2, 1, 3, 3]), Conv::new().padding([1]).groups(2))
    };
    "windows: depthwise, far apart" => {
        let options = Conv::new().stride([1, 2]).dilation([2, 17]).padding([3]).groups(3);
        l.convolve(l.f32([2, 3, 9, 50]), l.f32([6, 1, 2, 3]), options)
    };
    "windows: short rows" => [1, 2].map(|stride| {
        l.f32([1, 31, 7, 7]).conv(l.f32([13, 31, 3, 3]), Conv::new().stride([stride]).padding([1]))
    });
    "windows: mostly padding" => {
        let options = Conv::new().dilation([20]).padding([20]);
        l.convolve(l.f32([6, 6, 3, 4]), l.f32([5, 6, 3, 3]), options)
    };
    "windows: pools in slabs" => [Value::max_pool, Value::average_pool].map(|pooled| {
        pooled(l.f32([2, 48, 36, 37]), Pool::new([3, 3]).stride([4]).padding([1]))
    });
    "windows: folds of halves" => {
        let x = l.of(F16, [2, 3, 5, 9, 11]);
        let y = x.max_pool(Pool::new([2, 3, 3]).stride([1, 2, 1]).padding([1]));
        [grad((y * l.like(y)).sum(..), x)]
    };
    "windows: epilogue in registers" => {
        let y = l.f32([1, 9, 7, 9]).conv(l.f32([21, 9, 1, 1]), Conv::new()) + l.f32([21, 1, 1]);
        [y * (y / 6.0 + 0.5).maximum(0.0).minimum(1.0) - l.like(y)]
    };
    "gradients: causal blocks" => {
        let [query, key, value] = [(); 3].map(|()| l.f32([1, 135, 8]));
        let y = query.attention(key, value, Attention::new().causal());
        let [by_query, by_key, by_value] = grad((y * l.like(y)).sum(..), [query, key, value]);
        [y, by_query, by_key, by_value]
    };
};
