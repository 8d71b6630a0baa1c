//! Small graphs that between them reach every kernel family. Most lengths fit no tile, vector or
//! workgroup.

use crate::DType::{self, BF16, Bool, F16, F32, I8, I32, I64, U8, U32};
use crate::{Attention, Conv, Graph, Keep, Pool, Tracer, Value, grad, trace};
use gradloom_ir::{Format, Offset};
use std::cell::Cell;

/// Between them they have every other size of code, and every other way to decode one.
const FORMATS: [Format; 4] = [
    Format::new(2, 16, Offset::Minimum),
    Format { superblock: Some(64), ..Format::new(5, 32, Offset::Minimum) },
    Format { superblock: Some(64), ..Format::new(6, 16, Offset::Centre) },
    Format::new(8, 32, Offset::Centre),
];

pub struct Family {
    pub name: &'static str,
    pub(super) outputs: for<'t> fn(&Leaves<'t>) -> Vec<Value<'t>>,
}

impl Family {
    pub fn graph(&self) -> crate::Result<Graph> {
        trace(|t| {
            for (number, output) in
                (self.outputs)(&Leaves { t, count: Cell::new(0) }).into_iter().enumerate()
            {
                t.output(&format!("y{number}"), output);
            }
        })
    }
}

/// Declares inputs without naming them.
pub(super) struct Leaves<'t> {
    pub t: &'t Tracer,
    count: Cell<usize>,
}

impl<'t> Leaves<'t> {
    pub fn of(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.t.input(&format!("x{}", self.count.replace(self.count.get() + 1)), dtype, shape)
    }

    pub fn f32<const RANK: usize>(&self, shape: [usize; RANK]) -> Value<'t> {
        self.of(F32, shape)
    }

    pub fn like(&self, x: Value<'t>) -> Value<'t> {
        self.of(x.dtype(), x.shape())
    }

    /// Each function, on an input of its own.
    fn each(&self, functions: &[fn(Value<'t>) -> Value<'t>]) -> Vec<Value<'t>> {
        functions.iter().map(|function| function(self.f32([13, 79]))).collect()
    }

    /// Integers with bits of every kind, which small seeded ones lack.
    fn scrambled(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Value<'t> {
        let words = self.of(I32, shape) * 0x3779_b97f;
        if dtype == I32 { words } else { (words >> 11).cast(dtype) }
    }

    /// The parts of a matrix in `format`, whose scales stay finite.
    fn packed(&self, [depth, columns]: [usize; 2], format: Format) -> Vec<Value<'t>> {
        let floats = |rows_each: usize| {
            (self.of(I32, [depth.div_ceil(rows_each), columns]).cast(F32) * 0.01).cast(F16)
        };
        let groups = [depth.div_ceil(format.group), columns];
        let scales =
            || format.superblock.map_or_else(|| floats(format.group), |_| self.of(I8, groups));
        let mut parts = vec![self.scrambled(I32, [depth * format.bits / 32, columns]), scales()];
        match format.offset {
            Offset::Centre => {}
            Offset::Zero => parts.push(self.of(U8, groups)),
            Offset::Minimum => {
                parts.push(scales());
                parts.extend(format.superblock.map(floats));
            }
        }
        parts.extend(format.superblock.map(floats));
        parts
    }

    fn quantised(&self, rows: usize, [depth, columns]: [usize; 2], format: Format) -> Value<'t> {
        let parts = self.packed([depth, columns], format);
        self.f32([rows, depth]).linear_quantised(format, &parts)
    }

    fn int4(&self, rows: usize, [depth, columns, group]: [usize; 3]) -> Value<'t> {
        self.quantised(rows, [depth, columns], Format::new(4, group, Offset::Zero))
    }

    /// Bytes of any value, in i32.
    fn bytes(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.scrambled(dtype, shape).cast(I32)
    }

    /// A convolution with both its gradients.
    pub fn convolve(&self, x: Value<'t>, filters: Value<'t>, options: Conv) -> [Value<'t>; 3] {
        let y = x.conv(filters, options);
        let [by_image, by_filters] = grad((y * self.like(y)).sum(..), [x, filters]);
        [y, by_image, by_filters]
    }

    fn attend(
        &self,
        [heads, groups, queries, keys, width]: [usize; 5],
        options: Attention<'t>,
    ) -> Value<'t> {
        let shared = || self.f32([2, groups, keys, width]);
        self.f32([2, heads, queries, width]).attention(shared(), shared(), options)
    }
}

macro_rules! families {
    ($l:ident; $($name:literal => $outputs:expr;)*) => {
        &[$(Family { name: $name, outputs: |$l| $outputs.into() }),*]
    };
}
pub(super) use families;

pub const FAMILIES: &[Family] = families! { l;
    "map: arithmetic" => [(l.f32([67, 129]) * l.f32([129]) + l.f32([67, 1])) / l.f32([67, 129])];
    "map: whole vectors" => [(l.f32([64, 256]) * l.f32([256])).gelu() * l.f32([64, 256]).sigmoid()];
    "map: exponentials" => l.each(&[
        Value::exp, Value::expm1, Value::log, Value::log1p, Value::sigmoid, Value::sqrt,
    ]);
    "map: trigonometry" => l.each(&[
        Value::sin, Value::cos, Value::tan, Value::asin, Value::acos, Value::atan,
    ]);
    "map: hyperbolic" => l.each(&[
        Value::sinh, Value::cosh, Value::tanh, Value::asinh, Value::acosh, Value::atanh,
    ]);
    "map: activations" => l.each(&[
        Value::erf, Value::gelu, Value::gelu_tanh, Value::relu, Value::softplus,
    ]);
    "map: rounding" => l.each(&[Value::floor, Value::ceil, Value::round, Value::sign, Value::abs]);
    "map: powers" => [
        l.f32([999]).pow(l.f32([999])),
        l.f32([999]).pow(3.0),
        l.f32([999]) % l.f32([999]),
    ];
    "map: comparisons" => {
        let a = l.f32([1001]);
        let b = l.f32([1001]);
        [a.less(b).select(a, b), a.maximum(b), a.is_nan(), a.less_equal(b) | a.equal(b)]
    };
    "map: integers" => [I32, I64, U32, I8, U8].map(|dtype| {
        let a = l.of(dtype, [203]);
        let b = l.of(dtype, [203]);
        (a * a * b / (b + 1) % 17 - a) ^ (a << b) ^ (a >> b)
    });
    "map: casts" => [F16, BF16, I32, I64, U32, I8, U8, Bool].map(|dtype| l.f32([203]).cast(dtype));
    "map: half types" => [F16, BF16]
        .map(|dtype| (l.of(dtype, [37, 51]) * l.of(dtype, [51])).tanh());
    "map: views" => {
        let x = l.f32([5, 33, 67]);
        [x.permute([2, 0, 1]), x.slice(1, 3..30).step_by(2, 3).flip(0).pad(1, 2, 1, 0.5) * 2.0]
    };
    "map: transposes" => [
        l.f32([2, 68, 132]).transpose(1, 2),
        l.f32([35, 3, 71]).permute([2, 1, 0]).exp(),
    ];
    "map: concat" => [l.t.concat(&[l.f32([9, 5]), l.f32([9, 31]), l.f32([9, 1])], 1)];
    "map: slices at offsets" => {
        let x = l.f32([9, 5, 64]);
        [x.at(0, 7).exp(), x.transpose(0, 1).at(0, 3) * 2.0, l.f32([300]).slice(0, 131..250).exp()]
    };
    "gather" => [
        l.f32([40, 52]).take(0, l.of(I64, [3, 19])),
        l.f32([23, 40]).gather(1, l.of(I32, [23, 7])),
    ];

    "rows: sums and extremes" => [
        l.f32([67, 333]).sum(-1),
        l.f32([67, 333]).max(-1),
        l.f32([301, 5]).product(-1),
    ];
    "rows: argmax" => [l.f32([67, 333]).argmax(-1)];
    "rows: softmax" => [[301, 7], [37, 1000], [9, 4096], [3, 15_001]]
        .map(|shape| l.f32(shape).softmax(-1));
    "rows: log-softmax and loss" => {
        [
            l.f32([37, 513]).log_softmax(-1),
            l.f32([67, 41]).cross_entropy(l.of(I32, [67]).minimum(40)),
        ]
    };
    "rows: layer norm" => [384, 1001, 4096].map(|width| {
        let sum = l.f32([19, width]) + l.f32([19, width]);
        sum.layer_norm(1e-12) * l.f32([width]) + l.f32([width])
    });
    "rows: layer norm, large mean" => [(l.f32([19, 768]) + 1e4).layer_norm(1e-5)];
    "rows: RMS norm" => [l.f32([19, 577]).rms_norm(1e-6) * l.f32([577])];
    "rows: half types" => [F16, BF16].map(|dtype| l.of(dtype, [19, 333]).softmax(-1));
    "reduce: columns" => [
        l.f32([1031, 67]).sum(0),
        l.f32([7, 129, 11]).min(Keep([0, 2])),
        l.f32([67, 33]).softmax(0),
    ];
    "reduce: long" => [l.f32([300_007]).sum(..), l.of(I32, [70_001]).sum(..)];
    "cumsum" => [([5, 3001], 1), ([3, 5000], 1), ([67, 9], 0)]
        .map(|(shape, axis)| l.f32(shape).cumsum(axis));

    "matmul: whole tiles" => [l.f32([256, 128]).matmul(l.f32([128, 256]))];
    "matmul: ragged" => [l.f32([131, 77]).matmul(l.f32([77, 259]))];
    "matmul: many tiles" => [l.f32([1540, 40]).matmul(l.f32([40, 1412]))];
    "matmul: transposed" => [l.f32([99, 131]).transpose(0, 1).linear(l.f32([67, 99]))];
    "matmul: batched" => [l.f32([3, 2, 35, 41]).matmul(l.f32([2, 41, 29]))];
    "matmul: skinny" => [
        l.f32([1, 515]).linear(l.f32([259, 515])),
        l.f32([259, 515]).matmul(l.f32([515, 3])),
    ];
    "matmul: long" => [7, 17]
        .map(|columns| l.f32([9, 20_011]).matmul(l.f32([20_011, columns])));
    "matmul: long and uncut" => [256, 1024]
        .map(|depth| l.f32([104, 9, depth]).matmul(l.f32([104, depth, 17])));
    "matmul: few rows" => [
        l.f32([30, 520]).linear(l.f32([1500, 520])),
        l.f32([32, 1100]).matmul(l.f32([1100, 260])),
    ];
    "matmul: epilogue" => {
        [(l.f32([2, 67, 96]).linear(l.f32([132, 96])) + l.f32([132])).gelu() + l.f32([2, 67, 132])]
    };
    "matmul: half types" => [F16, BF16]
        .map(|dtype| l.of(dtype, [131, 96]).matmul(l.of(dtype, [96, 140])));
    "matmul: bytes" => [
        l.bytes(U8, [35, 41]).matmul(l.bytes(I8, [41, 29])),
        l.bytes(I8, [2, 67, 96]).linear(l.bytes(I8, [72, 96])).cast(F32) * l.f32([72]),
    ];
    "matmul: integers" => [l.of(I32, [35, 41]).matmul(l.of(I32, [41, 29]))];

    "vector: along the depth" => [[576, 192], [1030, 37]]
        .map(|[k, n]| l.f32([k]).linear(l.f32([n, k])) + l.f32([n]));
    "vector: across the columns" => [[96, 520], [333, 35]]
        .map(|[k, n]| l.f32([1, k]).matmul(l.f32([k, n])).gelu());
    "vector: long" => [
        l.f32([40_001]).matmul(l.f32([40_001, 6])),
        l.f32([5, 60_000]).matmul(l.f32([60_000])),
    ];
    "vector: half weights" => [F16, BF16]
        .map(|dtype| l.f32([264]).linear(l.of(dtype, [68, 264]).cast(F32)));
    "vector: a norm and its projections" => {
        let x = (l.f32([1, 136]) + l.f32([1, 136])).rms_norm(1e-6) * l.f32([136]);
        [
            x.linear(l.f32([44, 136])),
            x.linear(l.f32([9, 136])).silu() * x.matmul(l.f32([136, 9])),
            x,
        ]
    };
    "vector: int4" => [[256, 72, 128], [200, 35, 48], [64, 12, 20], [16_384, 8, 64]]
        .map(|sizes| l.int4(1, sizes));
    "vector: other formats" => FORMATS.map(|format| l.quantised(1, [192, 36], format));
    "vector: int4 after a norm" => {
        let format = Format::new(4, 32, Offset::Zero);
        let matrices = [12, 12].map(|columns| l.packed([1056, columns], format));
        let x = l.f32([1, 1056]).rms_norm(1e-6);
        let [gate, up] = matrices.map(|parts| x.linear_quantised(format, &parts));
        [gate.silu() * up]
    };
    "matmul: six bits" => [l.quantised(19, [96, 35], FORMATS[2])];
    "matmul: int4" => [l.int4(67, [256, 72, 128]), l.int4(3, [200, 35, 20])];

    "convolution" => [l.f32([2, 5, 19, 23]).conv(l.f32([37, 5, 3, 3]), Conv::new().padding([1]))];
    "convolution: whole tiles" => {
        [l.f32([2, 32, 16, 16]).conv(l.f32([64, 32, 3, 3]), Conv::new().padding([1]))]
    };
    "convolution: strided groups" => {
        [l.f32([2, 6, 41]).conv(l.f32([10, 3, 5]), Conv::new().stride([2]).dilation([2]).groups(2))]
    };
    "convolution: depthwise" => {
        [l.f32([2, 9, 13, 11]).conv(l.f32([9, 1, 3, 3]), Conv::new().padding([1]).groups(9))]
    };
    "convolution: transposed" => {
        [l.f32([2, 7, 9, 5]).conv_transpose(l.f32([7, 5, 3, 3]), Conv::new().stride([2]))]
    };
    "convolution: infinite taps" => {
        // Zero times infinity, in the padding that the kernel multiplies, must not show as NaN.
        let is_first = l.t.arange(5 * 6 * 3).reshape([5, 6, 3]).equal(0);
        let filters = is_first.select(f32::INFINITY, l.f32([5, 6, 3]));
        [l.f32([2, 5, 21]).conv_transpose(filters, Conv::new())]
    };
    "stencil: rows of quads" => {
        l.convolve(l.f32([2, 5, 12, 16]), l.f32([5, 1, 5, 5]), Conv::new().padding([2]).groups(5))
    };
    "stencil: ragged" => {
        let options = Conv::new().padding([1]).groups(13);
        l.convolve(l.f32([9, 13, 31, 29]), l.f32([13, 1, 3, 3]), options)
    };
    "stencil: channels last" => {
        let x = l.f32([2, 9, 7, 35]).permute([0, 3, 1, 2]);
        l.convolve(x, l.f32([35, 1, 3, 3]), Conv::new().padding([1]).groups(35))
    };
    "stencil: strided groups" => {
        let options = Conv::new().stride([2]).padding([2, 1]).groups(3);
        l.convolve(l.f32([2, 6, 13, 11]), l.f32([9, 2, 5, 3]), options)
    };
    "stencil: long filter" => {
        l.convolve(l.f32([2, 3, 411]), l.f32([3, 1, 157]), Conv::new().dilation([2]).groups(3))
    };
    "stencil: small matrices" => [[300, 5, 6, 7], [9, 16, 40, 13]]
        .map(|[batch, m, k, n]| l.f32([batch, m, k]).matmul(l.f32([batch, k, n])));
    "stencil: half types" => [F16, BF16].into_iter().flat_map(|dtype| {
        l.convolve(l.of(dtype, [2, 3, 37]), l.of(dtype, [3, 1, 4]), Conv::new().groups(3))
    }).collect::<Vec<_>>();
    "pooling" => {
        let pool = Pool::new([3, 3]).stride([2]).padding([1]);
        [l.f32([2, 5, 19, 23]).max_pool(pool.clone()), l.f32([2, 5, 19, 23]).average_pool(pool)]
    };

    "attention" => [l.attend([3, 3, 67, 131, 32], Attention::new())];
    "attention: causal" => [l.attend([2, 2, 130, 130, 64], Attention::new().causal())];
    "attention: grouped, one query" => [l.attend([4, 2, 1, 77, 24], Attention::new().causal())];
    "attention: decoding" => [[1, 128, 64], [3, 701, 10], [1, 1500, 256]].map(|sizes| {
        let [queries, keys, width] = sizes;
        l.attend([2, 1, queries, keys, width], Attention::new().mask(l.of(Bool, [queries, keys])))
    });
    "attention: a cache, partly filled" => {
        let [key, value] = [0; 2].map(|_| l.f32([2, 8, 2200, 16]));
        let value = value.is_finite().select(value, 1.0);
        let lengths = l.t.arange(2).reshape([2, 1, 1, 1]) * 1500 + l.of(I32, []).abs();
        let options = Attention::new().mask(l.t.arange(2200).less(lengths)).over_finite_values();
        [l.f32([2, 24, 1, 16]).attention(key, value, options)]
    };
    "attention: a window" => {
        let ages = l.t.arange(600).unsqueeze(1) - l.t.arange(600);
        [l.attend([1, 1, 600, 600, 8], Attention::new().causal().mask(ages.less(70)))]
    };
    "attention: mask and bias" => {
        let options = Attention::new().mask(l.of(Bool, [2, 1, 37, 41])).bias(l.f32([37, 41]));
        [l.attend([2, 2, 37, 41, 20], options)]
    };
    "attention: half types" => [F16, BF16].map(|dtype| {
        let [query, key, value] = [(); 3].map(|()| l.of(dtype, [3, 67, 32]));
        query.attention(key, value, Attention::new())
    });
    "attention: wide" => [80, 136]
        .map(|width| l.attend([1, 1, 45, 70, width], Attention::new().causal()));
    "attention: narrow" => [l.attend([2, 1, 45, 70, 8], Attention::new().causal())];
    "delta rule" => [[1, 128, 64], [7, 10, 13]].into_iter().flat_map(|[steps, width, features]| {
        let [query, key] = [(); 2].map(|()| l.f32([2, steps, width]));
        let [decay, strength] = [(); 2].map(|()| l.f32([2, steps]));
        let value = l.f32([2, steps, features]);
        let state = l.f32([2, width, features]);
        let key = key.rms_norm(1e-6) * 0.1;
        <[_; 2]>::from(query.delta_rule(key, value, decay.sigmoid(), strength.sigmoid(), state))
    }).collect::<Vec<_>>();

    "gradients: attention" => {
        let [query, key, value] = [(); 3].map(|()| l.f32([3, 67, 32]));
        let attended = query.attention(key, value, Attention::new().causal());
        grad((attended * l.f32([3, 67, 32])).sum(..), [query, key, value])
    };
    "gradients: attention with a bias" => [[130, 290, 64], [290, 70, 8]].into_iter().flat_map(|sizes| {
        let [queries, keys, width] = sizes;
        let query = l.f32([2, queries, width]);
        let [key, value] = [(); 2].map(|()| l.f32([2, keys, width]));
        // As models are exported: a bias hides each key that is later than the query.
        let is_earlier = l.t.arange(keys).less_equal(l.t.arange(queries).unsqueeze(1));
        let bias = is_earlier.select(l.f32([queries, keys]), f32::MIN);
        let y = query.attention(key, value, Attention::new().bias(bias));
        let [by_query, by_key, by_value] = grad((y * l.like(y)).sum(..), [query, key, value]);
        [y, by_query, by_key, by_value]
    }).collect::<Vec<_>>();
    "gradients: convolution" => {
        l.convolve(l.f32([2, 5, 13, 11]), l.f32([7, 5, 3, 3]), Conv::new().stride([2]).padding([1]))
    };
    "gradients: convolution by phases" => {
        l.convolve(l.f32([2, 6, 19, 17]), l.f32([9, 6, 5, 4]), Conv::new().stride([2]).padding([2]))
    };
    "gradients: convolution in 3-D" => {
        let options = Conv::new().dilation([1, 2, 1]).padding([1]);
        l.convolve(l.f32([1, 5, 5, 7, 6]), l.f32([6, 5, 2, 2, 3]), options)
    };
    "gradients: pooling" => {
        let pools = [Pool::new([3, 3]).stride([2]).padding([1]), Pool::new([7, 7]).stride([1])];
        let gradients = |pool: Pool| [Value::max_pool, Value::average_pool].map(|pooled| {
            let x = l.f32([2, 3, 20, 24]);
            let y = pooled(x, pool.clone());
            grad((y * l.like(y)).sum(..), x)
        });
        pools.map(gradients).concat()
    };
    "gradients: norm" => {
        let [x, scale, bias] = [l.f32([4100, 20]), l.f32([20]), l.f32([20])];
        let y = x.layer_norm(1e-5) * scale + bias;
        let [by_x, by_scale, by_bias] = grad((y * l.like(y)).sum(..), [x, scale, bias]);
        [y, by_x, by_scale, by_bias]
    };
    "gradients: layer" => {
        let x = l.f32([37, 48]);
        let weight = l.f32([41, 48]);
        let logits = x.layer_norm(1e-5).linear(weight).gelu();
        let labels = l.of(I32, [37]) % weight.dim(0) as i32;
        grad(logits.cross_entropy(labels).mean(..), [x, weight])
    };
};
