//! Every supported operator of the default domain.

use super::super::node::{Node, Outcome};
use super::norms::{self, Norm};
use super::recurrent::{self, Cell};
use super::{
    Operator, attention, creation, elementwise, indexing, losses, quantised, reductions, resize,
    shapes,
};
use super::{axes_from, real, selections, slicing, suppression, windows};
use super::{integer, random, regions, sampling, signal, stateful};
use crate::{Keep, Value};

/// One output or several.
pub trait Results<'t> {
    fn listed(self) -> Vec<Value<'t>>;
}

impl<'t> Results<'t> for Value<'t> {
    fn listed(self) -> Vec<Value<'t>> {
        vec![self]
    }
}

impl<'t> Results<'t> for Vec<Value<'t>> {
    fn listed(self) -> Vec<Value<'t>> {
        self
    }
}

/// Each row has a name, the first opset with this meaning, the required inputs, and the outputs.
macro_rules! operators {
    ($node:ident; $($name:ident $since:literal ($($input:ident),*) => $outputs:expr;)*) => {
        pub(super) const OPERATORS: &[Operator] = &[$(Operator {
            name: stringify!($name),
            since: $since,
            required: <[&str]>::len(&[$(stringify!($input)),*]),
            build: |$node| {
                let [$($input),*] = required($node)?;
                Ok($outputs.listed())
            },
        }),*];
    };
}

pub(super) use operators;

pub fn required<'t, const COUNT: usize>(node: &Node<'_, 't>) -> Outcome<[Value<'t>; COUNT]> {
    let inputs: Vec<Value<'t>> =
        (0..COUNT).map(|position| node.input(position)).collect::<Outcome<_>>()?;
    Ok(std::array::from_fn(|position| inputs[position]))
}

operators! {
    n;
    Abs 1 (x) => x.abs();
    Acos 7 (x) => x.acos();
    Acosh 9 (x) => x.acosh();
    Add 7 (a, b) => a + b;
    AffineGrid 20 (theta) => sampling::affine_grid(n, theta)?;
    And 7 (a, b) => a & b;
    ArgMax 1 (x) => reductions::position(n, x, Value::argmax)?;
    ArgMin 1 (x) => reductions::position(n, x, Value::argmin)?;
    Asin 7 (x) => x.asin();
    Asinh 9 (x) => x.asinh();
    Atan 7 (x) => x.atan();
    Atanh 9 (x) => x.atanh();
    Attention 23 (query, key, value) => attention::attention(n, query, key, value)?;
    AveragePool 1 (x) => x.average_pool(windows::pool(n, x)?);
    BatchNormalization 7 (x, scale, bias, mean, variance) =>
        norms::batch(n, x, [scale, bias, mean, variance])?;
    Bernoulli 15 (x) => random::bernoulli(n, x)?;
    BitCast 26 (x) => elementwise::bit_cast(n, x)?;
    BitShift 11 (a, b) => elementwise::shift(n, a, b)?;
    BitwiseAnd 18 (a, b) => a & b;
    BitwiseNot 18 (x) => !x;
    BitwiseOr 18 (a, b) => a | b;
    BitwiseXor 18 (a, b) => a ^ b;
    BlackmanWindow 17 () => signal::window(n, &[0.42, -0.5, 0.08])?;
    Cast 6 (x) => x.cast(n.dtype("to")?.ok_or("the attribute to is missing")?);
    CastLike 15 (x, like) => x.cast(like.dtype());
    CausalConvWithState 27 (x, filters) => stateful::causal_conv(n, x, filters)?;
    Ceil 1 (x) => x.ceil();
    Celu 12 (x) => elementwise::celu(x, n.or("alpha", 1.0)?);
    CenterCropPad 18 (x) => slicing::centre(n, x)?;
    Clip 1 (x) => elementwise::clip(n, x)?;
    Col2Im 18 (x) => windows::columns_to_image(n, x)?;
    Compress 9 (x, condition) => selections::compress(n, x, condition)?;
    Concat 4 () => n.t.concat(&n.all()?, n.required("axis")?);
    // `sequences` traces this, and every other operator on sequences and optionals.
    ConcatFromSequence 11 () => Vec::new();
    Constant 1 () => creation::constant(n)?;
    ConstantOfShape 9 () => creation::constant_of_shape(n)?;
    Conv 1 (x, filters) => windows::with_bias(n.optional(2), windows::conv(n, x, filters)?);
    ConvInteger 10 (x, filters) => integer::conv(n, [x, filters], [n.optional(2), n.optional(3)])?;
    ConvTranspose 1 (x, filters) => windows::conv_transpose(n, x, filters)?;
    Cos 7 (x) => x.cos();
    Cosh 9 (x) => x.cosh();
    CumProd 26 (x) => reductions::running(n, x, Value::cumprod, 1)?;
    CumSum 11 (x) => reductions::running(n, x, Value::cumsum, 0)?;
    DeformConv 19 (x, filters, offsets) => sampling::deform_conv(n, x, filters, offsets)?;
    DepthToSpace 1 (x) => shapes::depth_to_space(n, x)?;
    DequantizeLinear 10 (x, scale) => quantised::dequantise(n, x, scale)?;
    Det 11 (x) => x.determinant();
    DFT 17 (x) => signal::dft(n, x)?;
    Div 7 (a, b) => a / b;
    Dropout 7 (x) => elementwise::dropout(n, x)?;
    DynamicQuantizeLinear 11 (x) => quantised::quantise_dynamically(x)?;
    Einsum 12 () => n.t.einsum(n.required("equation")?, &n.all()?);
    Elu 1 (x) => elementwise::elu(x, n.or("alpha", 1.0)?);
    Equal 7 (a, b) => a.equal(b);
    Erf 9 (x) => x.erf();
    Exp 1 (x) => x.exp();
    Expand 8 (x) => shapes::expand(n, x)?;
    Expm1 29 (x) => x.expm1();
    EyeLike 9 (x) => creation::eye_like(n, x)?;
    Flatten 1 (x) => shapes::matrix(x, n.or("axis", 1)?)?;
    Floor 1 (x) => x.floor();
    Gather 1 (x, indices) => indexing::gather(n, x, indices)?;
    GatherElements 11 (x, indices) => indexing::gather_elements(n, x, indices)?;
    GatherND 11 (x, indices) => indexing::gather_nd(n, x, indices)?;
    GeGLU 29 (gate, x) => (elementwise::gelu(n, real(gate))? * real(x)).cast(x.dtype());
    Gelu 20 (x) => elementwise::gelu(n, x)?;
    Gemm 7 (a, b) => reductions::gemm(n, a, b)?;
    GlobalAveragePool 1 (x) => x.mean(Keep(axes_from(x, 2)));
    GlobalLpPool 2 (x) => windows::lp(n, x, |powers| Ok(powers.sum(Keep(axes_from(x, 2)))))?;
    GlobalMaxPool 1 (x) => x.max(Keep(axes_from(x, 2)));
    Greater 7 (a, b) => a.greater(b);
    GreaterOrEqual 12 (a, b) => a.greater_equal(b);
    GridSample 16 (x, places) => sampling::grid_sample(n, x, places)?;
    GroupNormalization 18 (x, scale, bias) =>
        norms::group(n, x, n.required("num_groups")?, scale, bias)?;
    GRU 7 (x, w, r) => recurrent::layer(n, Cell::Gru, x, w, r)?;
    HammingWindow 17 () => signal::hamming(n)?;
    HannWindow 17 () => signal::window(n, &[0.5, -0.5])?;
    Hardmax 1 (x) => reductions::rowwise(n, x, reductions::hardmax)?;
    HardSigmoid 1 (x) => elementwise::hard_sigmoid(x, n.or("alpha", 0.2)?, n.or("beta", 0.5)?);
    HardSwish 14 (x) => x * elementwise::hard_sigmoid(x, 1.0 / 6.0, 0.5);
    Identity 1 (x) => x;
    // Its branches are steps of their own, which give its outputs.
    If 1 (_condition) => Vec::new();
    InstanceNormalization 1 (x, scale, bias) => norms::group(n, x, x.dim(1), scale, bias)?;
    IsInf 10 (x) => elementwise::is_infinite(n, x)?;
    IsNaN 9 (x) => x.is_nan();
    LayerNormalization 1 (x, scale) => norms::trailing(n, Norm::Layer, x, scale)?;
    LeakyRelu 1 (x) => elementwise::leaky_relu(x, n.or("alpha", 0.01)?);
    Less 7 (a, b) => a.less(b);
    LessOrEqual 12 (a, b) => a.less_equal(b);
    LinearAttention 27 (query, key, value) => stateful::linear_attention(n, [query, key, value])?;
    Log 1 (x) => x.log();
    Log1p 29 (x) => x.log1p();
    LogCumSumExp 29 (x) => x.log_cumsum_exp(n.axis(x, 0)?);
    LogSoftmax 1 (x) => reductions::rowwise(n, x, Value::log_softmax)?;
    // Its body is steps of their own, which `control` traces. So is that of `Scan`.
    Loop 1 () => Vec::new();
    LpNormalization 1 (x) => norms::lp(n, x)?;
    LpPool 2 (x) => windows::lp(n, x, |powers| windows::sum_pool(n, powers))?;
    LRN 1 (x) => norms::local_response(n, x)?;
    LSTM 7 (x, w, r) => recurrent::layer(n, Cell::Lstm, x, w, r)?;
    MatMul 1 (a, b) => a.matmul(b);
    MatMulInteger 10 (a, b) => integer::matmul(n, [a, b], [n.optional(2), n.optional(3)])?;
    Max 1 (first) => elementwise::fold(n, first, Value::maximum)?;
    MaxPool 1 (x) => windows::max_pool(n, x)?;
    MaxRoiPool 1 (x, regions) => regions::max_pool(n, x, regions)?;
    MaxUnpool 9 (x, places) => windows::max_unpool(n, x, places)?;
    Mean 1 (first) => elementwise::fold(n, first, |a, b| a + b)? / n.inputs.len() as f64;
    MeanVarianceNormalization 9 (x) => norms::mean_variance(n, x)?;
    MelWeightMatrix 17 () => signal::mel_weights(n)?;
    Min 1 (first) => elementwise::fold(n, first, Value::minimum)?;
    Mish 18 (x) => x * x.softplus().tanh();
    Mod 10 (a, b) =>
        if n.or("fmod", false)? { a % b } else { elementwise::floored_remainder(a, b) };
    Mul 7 (a, b) => a * b;
    Multinomial 7 (logits) => random::multinomial(n, logits)?;
    Neg 1 (x) => -x;
    NegativeLogLikelihoodLoss 12 (x, labels) => losses::likelihood(n, x, labels)?;
    NonMaxSuppression 10 (boxes, scores) => suppression::suppress(n, boxes, scores)?;
    NonZero 9 (_x) => selections::non_zero(n)?;
    Not 1 (x) => !x;
    OneHot 9 (indices) => indexing::one_hot(n, indices)?;
    Optional 15 () => Vec::new();
    OptionalGetElement 15 () => Vec::new();
    OptionalHasElement 15 () => Vec::new();
    Or 7 (a, b) => a | b;
    Pad 2 (x) => slicing::pad(n, x)?;
    Pow 7 (a, b) => elementwise::power(a, b);
    PRelu 7 (x, slope) => elementwise::leaky_relu(x, slope);
    QLinearConv 10 () => integer::linear_conv(n)?;
    QLinearMatMul 10 () => integer::linear_matmul(n)?;
    QuantizeLinear 10 (x, scale) => quantised::quantise(n, x, scale)?;
    RandomNormal 1 () => random::normal(n)?;
    RandomNormalLike 1 (_like) => random::normal(n)?;
    RandomUniform 1 () => random::uniform(n)?;
    RandomUniformLike 1 (_like) => random::uniform(n)?;
    Range 11 () => creation::range(n)?;
    Reciprocal 1 (x) => 1.0 / x;
    ReduceL1 1 (x) => reductions::reduce(n, x, |axes| x.abs().sum(axes))?;
    ReduceL2 1 (x) =>
        reductions::reduce(n, x, |axes| norms::length((real(x) * real(x)).sum(axes)))?;
    ReduceLogSum 1 (x) => reductions::reduce(n, x, |axes| real(x).sum(axes).log())?;
    ReduceLogSumExp 1 (x) => reductions::reduce(n, x, |axes| real(x).log_sum_exp(axes))?;
    ReduceMax 1 (x) => reductions::reduce(n, x, |axes| x.max(axes))?;
    ReduceMean 1 (x) => reductions::reduce(n, x, |axes| real(x).mean(axes))?;
    ReduceMin 1 (x) => reductions::reduce(n, x, |axes| x.min(axes))?;
    ReduceProd 1 (x) => reductions::reduce(n, x, |axes| x.product(axes))?;
    ReduceSum 1 (x) => reductions::reduce(n, x, |axes| x.sum(axes))?;
    ReduceSumSquare 1 (x) => reductions::reduce(n, x, |axes| (x * x).sum(axes))?;
    Relu 1 (x) => x.relu();
    Reshape 1 (x) => shapes::reshape(n, x)?;
    Resize 10 (x) => if n.opset < 11 { resize::upsample(n, x)? } else { resize::resize(n, x)? };
    ReverseSequence 10 (x, lengths) => indexing::reverse_prefixes(n, x, lengths)?;
    RMSNormalization 23 (x, scale) => norms::trailing(n, Norm::Rms, x, scale)?;
    RNN 7 (x, w, r) => recurrent::layer(n, Cell::Plain, x, w, r)?;
    RoiAlign 10 (x, regions, images) => regions::align(n, x, regions, images)?;
    RotaryEmbedding 23 (x, cos, sin) => attention::rotary(n, x, cos, sin)?;
    Round 11 (x) => x.round();
    Scan 8 () => Vec::new();
    Scatter 9 (x, indices, updates) => indexing::scatter_elements(n, x, indices, updates)?;
    ScatterElements 11 (x, indices, updates) => indexing::scatter_elements(n, x, indices, updates)?;
    ScatterND 11 (x, indices, updates) => indexing::scatter_nd(n, x, indices, updates)?;
    Selu 6 (x) => elementwise::elu(x, n.or("alpha", 1.673_263_192_176_818_8)?)
        * n.or("gamma", 1.050_701_022_148_132_3)?;
    SequenceAt 11 () => Vec::new();
    SequenceConstruct 11 () => Vec::new();
    SequenceEmpty 11 () => Vec::new();
    SequenceErase 11 () => Vec::new();
    SequenceInsert 11 () => Vec::new();
    SequenceLength 11 () => Vec::new();
    SequenceMap 17 () => Vec::new();
    Shape 1 (x) => creation::shape(n, x)?;
    Shrink 9 (x) => elementwise::shrink(x, n.or("lambd", 0.5)?, n.or("bias", 0.0)?);
    Sigmoid 1 (x) => x.sigmoid();
    Sign 9 (x) => x.sign();
    // This one is ONNX Runtime's, which has it in the default domain.
    SimplifiedLayerNormalization 1 (x, scale) => norms::trailing(n, Norm::Rms, x, scale)?;
    Sin 7 (x) => x.sin();
    Sinh 9 (x) => x.sinh();
    Size 1 (x) => n.t.full(crate::DType::I64, [], x.ty().elements() as i64);
    Slice 1 (x) => slicing::slice(n, x)?;
    Softmax 1 (x) => reductions::rowwise(n, x, Value::softmax)?;
    SoftmaxCrossEntropyLoss 12 (x, labels) =>
        vec![losses::likelihood(n, x.log_softmax(1), labels)?, x.log_softmax(1)];
    Softplus 1 (x) => x.softplus();
    Softsign 1 (x) => elementwise::softsign(x);
    SpaceToDepth 1 (x) => shapes::space_to_depth(n, x)?;
    Split 2 (x) => slicing::split(n, x)?;
    SplitToSequence 11 () => Vec::new();
    Sqrt 1 (x) => x.sqrt();
    Squeeze 1 (x) => shapes::squeeze(n, x)?;
    STFT 17 (x) => signal::stft(n, x)?;
    Sub 7 (a, b) => a - b;
    Sum 1 (first) => elementwise::fold(n, first, |a, b| a + b)?;
    SwiGLU 28 (gate, x) => gate * super::scaled(gate, n.or("alpha", 1.0)?).sigmoid() * x;
    Swish 24 (x) => x * super::scaled(x, n.or("alpha", 1.0)?).sigmoid();
    Tan 7 (x) => x.tan();
    Tanh 1 (x) => x.tanh();
    TensorScatter 24 (cache, rows) => stateful::write_cache(n, cache, rows)?;
    ThresholdedRelu 10 (x) => x.greater(n.or("alpha", 1.0)?).select(x, 0.0);
    Tile 6 (x) => shapes::tile(n, x)?;
    TopK 1 (x) => reductions::top_k(n, x)?;
    Transpose 1 (x) => shapes::transpose(n, x)?;
    Trilu 14 (x) => indexing::triangle(n, x)?;
    Unique 11 (x) => selections::unique(n, x)?;
    Unsqueeze 1 (x) => shapes::unsqueeze(n, x)?;
    Upsample 7 (x) => resize::upsample(n, x)?;
    Where 9 (condition, a, b) => elementwise::select(n, condition, a, b);
    Xor 7 (a, b) => a ^ b;
}
