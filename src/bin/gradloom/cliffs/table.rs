//! The ops and their shapes. Each shape of an entry makes two cases: the op, and its gradient.
//!
//! To add an op, write it on operands from the [`Probe`]. Wrap a product in `products`, and an op
//! that reads only some of an operand in `part`, so that its work is counted right.

use super::probe::{Body, Probe};
use gradloom::Combine::{self, Add, Max, Replace};
use gradloom::DType::{F16, F32, I32, U8};
use gradloom::Interpolation::{self, Cubic, Linear, Nearest};
use gradloom::nn::loss;
use gradloom::{Attention, Conv, DType, Keep, Pool, Value};

/// In a shape, an axis that grows from one size to the next.
pub const N: usize = usize::MAX;

type Shapes = &'static [&'static [usize]];

pub struct Entry {
    pub name: &'static str,
    pub shapes: Shapes,
    pub body: Body,
}

const fn op(name: &'static str, shapes: Shapes, body: Body) -> Entry {
    Entry { name, shapes, body }
}

const SQUARE: Shapes = &[&[N, N]];
/// A square, a few long rows, and many short ones.
const MATRICES: Shapes = &[&[N, N], &[3, N], &[N, 5]];
const SKINNY: Shapes = &[&[3, N], &[N, 5]];
/// The same three, and one long row.
const ROWS: Shapes = &[&[N, N], &[3, N], &[N, 5], &[1, N]];
const CUBES: Shapes = &[&[N, 33, 65], &[3, N, 5]];
/// Many small images, and one large one.
const IMAGES: Shapes = &[&[N, 32, 14, 14], &[1, 32, N, N]];
const BATCH: Shapes = &[&[N, 32, 28, 28]];
const SIGNALS: Shapes = &[&[2, 32, N]];
const VOLUMES: Shapes = &[&[1, 16, N, 16, 16]];
/// Batches, rows, terms and columns.
const PRODUCTS: Shapes = &[
    &[1, N, N, N],
    &[1, 1, N, N],
    &[1, N, N, 1],
    &[1, 16, N, N],
    &[1, 5, N, 7],
    &[1, 65, N, 63],
    &[1, N, 3, N],
    &[1, N, 17, 9],
    &[N, 3, 3, 3],
    &[N, 1, 64, 64],
    &[N, 33, 31, 35],
];
/// Batches, heads, queries, keys and width.
const HEADS: Shapes = &[
    &[1, 8, N, N, 64],
    &[1, 1, N, N, 256],
    &[1, 8, 1, N, 128],
    &[1, 8, N, 7, 40],
    &[N, 4, 9, 9, 16],
];
/// The rows of a table, their width, and the rows that are picked.
const LOOKUPS: Shapes = &[&[N, 64, N], &[N, 1, N], &[4, 32, N], &[N, 32, 16], &[64, N, 48]];

#[rustfmt::skip]
pub const TABLE: &[Entry] = &[
    op("add", SQUARE, |p| p.x() + p.x()),
    op("multiply_by_row", MATRICES, |p| p.x() * p.floats([p.shape[1]])),
    op("multiply_by_column", MATRICES, |p| p.x() * p.floats([p.shape[0], 1])),
    op("divide", SQUARE, |p| p.x() / (p.x() + 2.0)),
    op("remainder", SQUARE, |p| p.x() % 0.3),
    op("pow", SQUARE, |p| (p.x() + 2.0).pow(p.x())),
    op("exp_log_sqrt", SQUARE, |p| (p.x().exp().log1p().expm1().log() + 2.0).sqrt()),
    op("sin_cos_tan", SQUARE, |p| p.x().sin().cos().tan()),
    op("asin_acos_atan", SQUARE, |p| p.x().atan().asin().acos()),
    op("hyperbolic", SQUARE, |p| p.x().sinh().cosh().acosh().asinh().tanh().atanh()),
    op("activations", SQUARE, |p| p.x().gelu().gelu_tanh().silu().softplus().sigmoid().relu()),
    op("select_clamp_round", SQUARE, |p| p.x().less(0.0).select(p.x().clamp(0.0, 0.5), p.x().round())),
    op("cast_to_f16", SQUARE, |p| p.x().cast(F16)),
    op("cast_to_u8", SQUARE, |p| p.x().cast(U8)),
    op("integer_arithmetic", SQUARE, |p| (p.indices(&p.shape, 1000) << 3) / (p.indices(&p.shape, 9) | 1)),

    op("sum_all", SQUARE, |p| p.x().sum(..)),
    op("sum_last", MATRICES, |p| p.x().sum(-1)),
    op("sum_first", MATRICES, |p| p.x().sum(0)),
    op("sum_middle", CUBES, |p| p.x().sum(1)),
    op("sum_outer", CUBES, |p| p.x().sum([0, 2])),
    op("max_last", MATRICES, |p| p.x().max(-1)),
    op("min_first", SKINNY, |p| p.x().min(0)),
    op("product_last", MATRICES, |p| (p.x() * 1e-3 + 1.0).product(-1)),
    op("variance_last", MATRICES, |p| p.x().variance(-1)),
    op("log_sum_exp_last", MATRICES, |p| p.x().log_sum_exp(-1)),
    op("argmax_last", ROWS, |p| p.x().argmax(-1)),
    op("argmin_first", MATRICES, |p| p.x().argmin(0)),
    op("cumsum_last", ROWS, |p| p.x().cumsum(-1)),
    op("cumsum_first", MATRICES, |p| p.x().cumsum(0)),
    op("sort_last", ROWS, |p| p.ranked(p.x().sort(-1))),
    op("sort_first", MATRICES, |p| p.ranked(p.x().sort(0))),
    op("top_2", ROWS, |p| p.ranked(p.x().top_k(-1, 2))),
    op("top_eighth", &[&[N, N], &[3, N]], |p| p.ranked(p.x().top_k(-1, p.shape[1] / 8))),

    op("softmax_last", MATRICES, |p| p.x().softmax(-1)),
    op("softmax_first", MATRICES, |p| p.x().softmax(0)),
    op("log_softmax", SKINNY, |p| p.x().log_softmax(-1)),
    op("layer_norm", MATRICES, |p| p.x().layer_norm(1e-5) * p.floats([p.shape[1]])),
    op("rms_norm", MATRICES, |p| p.x().rms_norm(1e-5) * p.floats([p.shape[1]])),
    op("batch_norm", IMAGES, |p| standardised(p.x(), [0, 2, 3])),
    op("group_norm", IMAGES, |p| p.x().reshape([p.shape[0], 4, 8, p.shape[2], p.shape[3]]).flatten(2).layer_norm(1e-5)),
    op("cross_entropy", MATRICES, |p| loss::cross_entropy(p.x(), p.indices([p.shape[0]], p.shape[1]))),
    op("binary_cross_entropy", SQUARE, |p| loss::binary_cross_entropy_with_logits(p.x(), p.x().abs())),
    op("huber", SQUARE, |p| loss::huber(p.x(), p.x(), 0.5)),

    op("transpose", MATRICES, |p| p.x().transpose(0, 1)),
    op("transpose_last", &[&[N, 3, 3], &[N, 33, 65]], |p| p.x().transpose(1, 2)),
    op("transpose_first", CUBES, |p| p.x().transpose(0, 1)),
    op("channels_last", &[&[N, 32, 14, 14], &[1, 3, N, N]], |p| p.x().permute([0, 2, 3, 1])),
    op("slice", SKINNY, |p| p.part(p.x(), |x| x.slice(1, 1..))),
    op("step_by", SKINNY, |p| p.part(p.x(), |x| x.step_by(1, 2))),
    op("flip", SKINNY, |p| p.x().flip(1)),
    op("pad", SKINNY, |p| p.x().pad(0, 1, 1, 0.0).pad(1, 1, 2, 0.0)),
    op("tile", SKINNY, |p| p.x().tile(1, 3)),
    op("repeat", SKINNY, |p| p.x().repeat(1, 3)),
    op("concat_2", SKINNY, |p| p.t.concat(&[p.x(), p.x()], 1)),
    op("concat_50", SKINNY, |p| p.t.concat(&[(); 50].map(|()| p.x()), 1)),
    op("stack_last", SQUARE, |p| p.t.stack(&[p.x(), p.x(), p.x()], -1)),

    op("embedding", LOOKUPS, embedding),
    op("take_columns", MATRICES, |p| p.x().take(1, p.indices([p.shape[1]], p.shape[1]))),
    op("put_add", LOOKUPS, |p| put(p, Add)),
    op("put_replace", &[&[N, 64, N], &[N, 32, 16]], |p| put(p, Replace)),
    op("put_max", &[&[N, 64, N], &[4, 32, N]], |p| put(p, Max)),
    op("gather_last", MATRICES, |p| p.x().gather(1, p.indices(&p.shape, p.shape[1]))),
    op("gather_first", SKINNY, |p| p.x().gather(0, p.indices(&p.shape, p.shape[0]))),
    op("scatter_last", ROWS, |p| p.x().scatter(1, p.indices(&p.shape, p.shape[1]), p.x(), Add)),
    op("scatter_first", SKINNY, |p| p.x().scatter(0, p.indices(&p.shape, p.shape[0]), p.x(), Add)),
    op("one_hot", &[&[N, N], &[N, 5]], |p| p.indices([p.shape[0]], p.shape[1]).one_hot(p.shape[1])),

    op("matmul", PRODUCTS, |p| matmul(p, F32)),
    op("matmul_f16", &[&[1, N, N, N], &[1, 1, N, N]], |p| matmul(p, F16)),
    op("linear", &[&[N, N], &[N, 5]], |p| p.products(p.x().linear(p.floats([p.shape[1]; 2])), p.shape[1])),
    op("linear_int4", &[&[1, N], &[16, N], &[N, N]], linear_int4),
    op("einsum_inner_batch", &[&[N, N, 3]], |p| p.products(p.t.einsum("ikb,kjb->ijb", &[p.x(), p.x()]), p.shape[1])),
    op("experts", &[&[N, 8, 128], &[4, N, 128]], experts),
    op("attention", HEADS, |p| attention(p, 1, Attention::new())),
    op("attention_causal", &[&[1, 8, N, N, 64]], |p| attention(p, 1, Attention::new().causal())),
    op("attention_grouped", &[&[1, 8, N, N, 64], &[1, 8, 1, N, 128]], |p| attention(p, 4, Attention::new())),
    op("attention_bias", &[&[2, 4, N, N, 64]], |p| attention(p, 1, Attention::new().bias(p.floats(&p.shape[1..4])))),
    op("delta_rule", &[&[N, 2, 4, 32]], delta_rule),

    op("conv_1x1", IMAGES, |p| conv(p, 64, 1, 1, Conv::new())),
    op("conv_3x3", IMAGES, |p| conv(p, 64, 3, 1, Conv::new().padding([1]))),
    op("conv_3x3_wide", &[&[2, N, 7, 7]], |p| conv(p, p.shape[1], 3, 1, Conv::new().padding([1]))),
    op("conv_to_one_channel", BATCH, |p| conv(p, 1, 3, 1, Conv::new().padding([1]))),
    op("conv_stem", &[&[N, 3, 64, 64]], |p| conv(p, 64, 7, 1, Conv::new().stride([2]).padding([3]))),
    op("conv_patches", &[&[N, 3, 64, 64]], |p| conv(p, 96, 16, 1, Conv::new().stride([16]))),
    op("conv_strided", IMAGES, |p| conv(p, 64, 3, 1, Conv::new().stride([2]).padding([1]))),
    op("conv_dilated", BATCH, |p| conv(p, 32, 3, 1, Conv::new().dilation([2]).padding([2]))),
    op("conv_grouped", BATCH, |p| conv(p, 32, 3, 8, Conv::new().padding([1]))),
    op("conv_depthwise_3x3", IMAGES, |p| conv(p, 32, 3, 32, Conv::new().padding([1]))),
    op("conv_depthwise_7x7", IMAGES, |p| conv(p, 32, 7, 32, Conv::new().padding([3]))),
    op("conv_depthwise_strided", BATCH, |p| conv(p, 32, 5, 32, Conv::new().stride([2]).padding([2]))),
    op("conv_1d", SIGNALS, |p| conv(p, 32, 5, 1, Conv::new().padding([2]))),
    op("conv_1d_depthwise", SIGNALS, |p| conv(p, 32, 31, 32, Conv::new().padding([15]))),
    op("conv_1d_long_filter", &[&[1, 1, N]], |p| conv(p, 1, 255, 1, Conv::new().padding([127]))),
    op("conv_whole_image", &[&[N, 64, 7, 7]], |p| conv(p, 128, 7, 1, Conv::new())),
    op("conv_3d", VOLUMES, |p| conv(p, 16, 3, 1, Conv::new().padding([1]))),
    op("conv_transpose_2x2", BATCH, |p| conv_transpose(p, 2, Conv::new().stride([2]))),
    op("conv_transpose_4x4", IMAGES, |p| conv_transpose(p, 4, Conv::new().stride([2]).padding([1]))),
    op("conv_transpose_1d", SIGNALS, |p| conv_transpose(p, 16, Conv::new().stride([8]).padding([4]))),
    op("max_pool_2x2", IMAGES, |p| p.x().max_pool(Pool::new([2, 2]))),
    op("max_pool_3x3", IMAGES, |p| p.x().max_pool(Pool::new([3, 3]).stride([2]).padding([1]))),
    op("max_pool_9x9", BATCH, |p| p.x().max_pool(Pool::new([9, 9]).stride([1]).padding([4]))),
    op("max_pool_3d", VOLUMES, |p| p.x().max_pool(Pool::new([2, 2, 2]))),
    op("average_pool_3x3", IMAGES, |p| p.x().average_pool(Pool::new([3, 3]).stride([1]).padding([1]))),
    op("average_pool_whole", IMAGES, |p| p.x().average_pool(Pool::new(&p.shape[2..]))),
    op("resize_nearest", IMAGES, |p| resize(p, 2.0, Nearest)),
    op("resize_linear", IMAGES, |p| resize(p, 2.0, Linear)),
    op("resize_linear_down", BATCH, |p| resize(p, 0.7, Linear)),
    op("resize_cubic", IMAGES, |p| resize(p, 1.5, Cubic)),

    op("random_bits", SQUARE, |p| p.key().random_bits(&p.shape)),
    op("random_uniform", SQUARE, |p| p.key().random_uniform(&p.shape)),
    op("random_normal", SQUARE, |p| p.key().random_normal(&p.shape)),
    op("dropout", SQUARE, |p| p.x().dropout(p.key(), 0.1)),
];

fn standardised(x: Value<'_>, axes: [isize; 3]) -> Value<'_> {
    (x - x.mean(Keep(axes))) / (x.variance(Keep(axes)) + 1e-5).sqrt()
}

fn embedding<'t>(p: &Probe<'t>) -> Value<'t> {
    let [rows, width, picks] = p.dims();
    p.part(p.floats([rows, width]), |table| p.indices([picks], rows).embedding(table))
}

fn put<'t>(p: &Probe<'t>, combine: Combine) -> Value<'t> {
    let [rows, width, picks] = p.dims();
    p.floats([rows, width]).put(0, p.indices([picks], rows), p.floats([picks, width]), combine)
}

fn matmul<'t>(p: &Probe<'t>, dtype: DType) -> Value<'t> {
    let [batches, rows, terms, columns] = p.dims();
    let left = p.operand(dtype, [batches, rows, terms], 0);
    let right = p.operand(dtype, [batches, terms, columns], 0);
    p.products(left.matmul(right), terms)
}

/// The shape is the rows and the outputs.
fn linear_int4<'t>(p: &Probe<'t>) -> Value<'t> {
    const INPUTS: usize = 1024;
    const GROUP: usize = 32;
    let [rows, outputs] = p.dims();
    let words = p.operand(I32, [INPUTS / 8, outputs], i32::MAX as usize);
    let scales = p.t.full(F32, [INPUTS / GROUP, outputs], 0.01);
    let zeros = p.operand(U8, [INPUTS / GROUP, outputs], 16);
    p.products(p.floats([rows, INPUTS]).linear_int4(words, scales, zeros, GROUP), INPUTS)
}

/// Each token is multiplied by the matrix of its own expert.
fn experts<'t>(p: &Probe<'t>) -> Value<'t> {
    let [tokens, experts, width] = p.dims();
    let matrices = p.floats([experts, width, width]);
    let chosen = p.part(matrices, |all| all.take(0, p.indices([tokens], experts)));
    p.products(p.floats([tokens, 1, width]).matmul(chosen), width)
}

/// So many heads are `sharing` each group of keys. Hidden keys count as work.
fn attention<'t>(p: &Probe<'t>, sharing: usize, options: Attention<'t>) -> Value<'t> {
    let [batches, heads, queries, keys, width] = p.dims();
    let query = p.floats([batches, heads, queries, width]);
    let [key, value] = [(); 2].map(|()| p.floats([batches, heads / sharing, keys, width]));
    p.products(query.attention(key, value, options), 2 * keys)
}

fn delta_rule<'t>(p: &Probe<'t>) -> Value<'t> {
    let [batches, heads, steps, width] = p.dims();
    let [decay, strength] = [(); 2].map(|()| p.floats([batches, heads, steps]).abs());
    let state = p.floats([batches, heads, width, width]);
    // A step multiplies the state by the key, adds an outer product, and multiplies by the query.
    p.products(p.x().delta_rule(p.x(), p.x(), decay, strength, state).0, 3 * width)
}

/// The window has this `side` along every spatial axis.
fn conv<'t>(p: &Probe<'t>, outputs: usize, side: usize, groups: usize, options: Conv) -> Value<'t> {
    let mut filters = vec![outputs, p.shape[1] / groups];
    filters.resize(p.shape.len(), side);
    let terms = filters[1..].iter().product();
    p.products(p.x().conv(p.floats(filters), options.groups(groups)), terms)
}

/// It keeps the number of channels. Each element of the input meets one channel's filters.
fn conv_transpose<'t>(p: &Probe<'t>, side: usize, options: Conv) -> Value<'t> {
    let mut filters = vec![p.shape[1]; 2];
    filters.resize(p.shape.len(), side);
    let terms = filters[1..].iter().product();
    p.products(p.x(), terms).conv_transpose(p.floats(filters), options)
}

fn resize<'t>(p: &Probe<'t>, factor: f64, interpolation: Interpolation) -> Value<'t> {
    let size = p.shape[2..].iter().map(|&length| (length as f64 * factor) as usize);
    p.x().resize(Vec::from_iter(size), interpolation)
}
