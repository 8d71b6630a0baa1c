//! ONNX Runtime's own operators, in the domain `com.microsoft`, which its optimiser and quantisers
//! write.

mod attention;
mod grouped;
mod norms;
mod products;
mod quantised;

use super::norms::Norm;
use super::signatures::{ANY, Signature};
use super::table::{Results, operators, required};
use super::{Operator, axes_from, elementwise, reductions, scaled};
use crate::Keep;

pub use products::check_blocks;

pub const DOMAIN: &str = "com.microsoft";

operators! {
    n;
    Attention 1 (x, weights) => attention::projected(n, x, weights)?;
    BiasGelu 1 (x, bias) => (x + bias).gelu();
    DequantizeLinear 1 (x, scale) => super::quantised::dequantise(n, x, scale)?;
    DynamicQuantizeMatMul 1 (a, b) => quantised::dynamic_matmul(n, a, b)?;
    EmbedLayerNormalization 1 (ids) => norms::embedding(n, ids)?;
    FastGelu 1 (x) => n.optional(1).map_or(x, |bias| x + bias).gelu_tanh();
    FusedMatMul 1 (a, b) => products::fused(n, a, b)?;
    Gelu 1 (x) => x.gelu();
    GroupQueryAttention 1 (query) => grouped::attention(n, query)?;
    MatMulIntegerToFloat 1 (a, b) => quantised::scaled_matmul(n, a, b)?;
    MatMulNBits 1 (x, weights, scales) => products::blockwise(n, x, weights, scales)?;
    MultiHeadAttention 1 (query) => attention::multi_head(n, query)?;
    QAttention 1 (x, weights) => quantised::attention(n, x, weights)?;
    QGemm 1 () => quantised::gemm(n)?;
    QLinearAdd 1 () => quantised::binary(n, |a, b| a + b)?;
    QLinearAveragePool 1 () => quantised::pooled(n, |x| quantised::average_pool(n, x))?;
    QLinearConcat 1 () => quantised::concat(n)?;
    QLinearGlobalAveragePool 1 () => quantised::pooled(n, |x| Ok(x.mean(Keep(axes_from(x, 2)))))?;
    QLinearLeakyRelu 1 () =>
        quantised::unary(n, |x| Ok(elementwise::leaky_relu(x, n.or("alpha", 0.01)?)))?;
    QLinearMul 1 () => quantised::binary(n, |a, b| a * b)?;
    QLinearSigmoid 1 () => quantised::unary(n, |x| Ok(x.sigmoid()))?;
    QLinearSoftmax 1 () => quantised::unary(n, |x| {
        reductions::rows(x, n.axis(x, -1)?, n.required("opset")?, crate::Value::softmax)
    })?;
    QLinearWhere 1 (condition) => quantised::select(n, condition)?;
    QuantizeLinear 1 (x, scale) => super::quantised::quantise(n, x, scale)?;
    QuickGelu 1 (x) => x * scaled(x, n.or("alpha", 1.702)?).sigmoid();
    RotaryEmbedding 1 (x, ids, cos, sin) => attention::rotary(n, x, ids, [cos, sin])?;
    SkipLayerNormalization 1 (x, skip, scale) => norms::skip(n, Norm::Layer, x + skip, scale)?;
    SkipSimplifiedLayerNormalization 1 (x, skip, scale) =>
        norms::skip(n, Norm::Rms, x + skip, scale)?;
}

#[rustfmt::skip]
pub const SIGNATURES: &[Signature] = &[
    ("Attention", 6,
     "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes scale \
      unidirectional"),
    ("DequantizeLinear QuantizeLinear", 3, "axis"),
    ("DynamicQuantizeMatMul", 5, ""),
    ("EmbedLayerNormalization", 9, "epsilon mask_index_type"),
    ("FastGelu", 2, ""),
    ("FusedMatMul", 2, "alpha transA transB transBatchA transBatchB"),
    ("GroupQueryAttention", 11,
     "causal do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale \
      smooth_softmax softcap"),
    ("MatMulIntegerToFloat", 7, ""),
    ("MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked"),
    ("MultiHeadAttention", 8, "mask_filter_value num_heads scale unidirectional"),
    ("QAttention", 9, "mask_filter_value num_heads scale unidirectional"),
    ("QGemm", 9, "alpha transA transB"),
    ("QLinearAdd QLinearMul", 8, ""),
    ("QLinearAveragePool", 5,
     "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"),
    ("QLinearConcat", ANY, "axis"),
    ("QLinearGlobalAveragePool", 5, "channels_last"),
    ("QLinearLeakyRelu", 5, "alpha"),
    ("QLinearSigmoid", 5, ""),
    ("QLinearSoftmax", 5, "axis opset"),
    ("QLinearWhere", 9, ""),
    ("QuickGelu", 1, "alpha"),
    ("RotaryEmbedding", 4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
    ("SkipLayerNormalization", 5, "epsilon"),
    ("SkipSimplifiedLayerNormalization", 4, "epsilon"),
];
