//! The suite. `benches/peers` has the same rows in PyTorch.

use super::{encoders, generation, indexing, int4, loops, resnet, scientific, training};
use crate::DType::{self, F16, F32};
use crate::suite::Outcome;
use crate::suite::inputs::{self, Inputs};
use crate::{Attention, Conv, Graph, Tracer, Value, grad, trace};

/// A benchmark, with the size at which it is timed.
pub struct Row {
    pub name: &'static str,
    pub(super) timed: &'static [usize],
    pub(super) method: Method,
}

impl Row {
    /// The link that is kept from a row whose name asks for the other way to multiply a vector.
    pub(super) fn rival(&self) -> Option<&'static str> {
        match self.name.rsplit('_').next() {
            Some("unsplit") => Some("gpu split vector"),
            Some("split") => Some("gpu vector"),
            _ => None,
        }
    }
}

pub type Build = fn(&[usize]) -> Outcome<Workload>;

/// How a row is built, checked and timed, with the size at which it is checked.
#[derive(Clone, Copy)]
pub enum Method {
    /// Checks the timed program's own output, along fewer of the axes whose positions do not depend
    /// on each other.
    Sample(Build, &'static [usize]),
    /// Checks each kernel of a smaller program, where even one position would take the interpreter
    /// too long.
    Smaller(Build, &'static [usize]),
    /// The same, and also times the upload and the readback.
    Staged(Build, &'static [usize]),
    /// Times a language model until its first token.
    Prefill(generation::Config, &'static [usize]),
    /// Times each token after that.
    Decode(generation::Config, &'static [usize]),
}

pub struct Workload {
    pub graph: Graph,
    pub inputs: Inputs,
    pub work: Work,
}

/// What one run achieves.
pub enum Work {
    /// Not a `usize`, which has 32 bits in a browser.
    Flops(f64),
    /// The least that must be read and written.
    Bytes(usize),
    /// So many things, and the name of their rate.
    Items(usize, &'static str),
}

macro_rules! rows {
    ($($name:literal $timed:tt $kind:ident $checked:tt $build:expr;)*) => {
        &[$(Row { name: $name, timed: &$timed, method: Method::$kind($build, &$checked) }),*]
    };
}

pub const ROWS: &[Row] = rows! {
    "copy"                       [32768, 4096]       Sample[13, 4096]
        |size| streaming(size, |x| x);
    "gemm_f32_4096"              [4096, 4096, 4096]  Sample[37, 41, 4096]   |size| gemm(F32, size);
    "gemm_f32_1024"              [1024, 1024, 1024]  Sample[37, 41, 1024]   |size| gemm(F32, size);
    "gemm_f32_4097x4095x4093"    [4097, 4095, 4093]  Sample[37, 41, 4093]   |size| gemm(F32, size);
    "gemm_f32_16x8192x4096"      [16, 8192, 4096]    Sample[16, 41, 4096]   |size| gemm(F32, size);
    "gemm_f32_batched_64x512"    [64, 512, 512, 512] Sample[3, 37, 41, 512] |size| gemm(F32, size);
    "gemm_f32_transposed_4096"   [4096, 4096, 4096]  Sample[37, 41, 4096]   transposed_gemm;
    "gemm_f16_4096"              [4096, 4096, 4096]  Sample[37, 41, 4096]   |size| gemm(F16, size);
    "gemm_f16_4097x4095x4093"    [4097, 4095, 4093]  Sample[37, 41, 4093]   |size| gemm(F16, size);
    "chain_16384x4096"           [16384, 4096]       Sample[13, 4096]
        |size| streaming(size, chain);
    "chain_16383x4095"           [16383, 4095]       Sample[13, 4095]
        |size| streaming(size, chain);
    "transpose_8192x8192"        [8192, 8192]        Sample[13, 8192]
        |size| streaming(size, |x| x.transpose(0, 1));
    "softmax_16384x4096"         [16384, 4096]       Sample[13, 4096]
        |size| streaming(size, |x| x.softmax(-1));
    "softmax_1048576x50"         [1048576, 50]       Sample[999, 50]
        |size| streaming(size, |x| x.softmax(-1));
    "softmax_1024x50257"         [1024, 50257]       Sample[3, 50257]
        |size| streaming(size, |x| x.softmax(-1));
    "layernorm_16384x4096"       [16384, 4096]       Sample[13, 4096]
        |size| streaming(size, layer_norm);
    "layernorm_131072x384"       [131072, 384]       Sample[131, 384]
        |size| streaming(size, layer_norm);
    "layernorm_65535x1001"       [65535, 1001]       Sample[67, 1001]
        |size| streaming(size, layer_norm);
    "sum_columns_16384x4096"     [16384, 4096]       Sample[16384, 13]
        |size| streaming(size, |x| x.sum(0));
    "depthwise_32x144x56x56"     [32, 144, 56, 56]   Sample[1, 144, 56, 56]
        |size| streaming(size, depthwise);
    "depthwise_gradients_32x96x56x56" [32, 96, 56, 56] Smaller[2, 6, 56, 56] depthwise_gradients;
    "attention_f32_8x12x1024x64" [8, 12, 1024, 64]   Sample[1, 1, 1024, 64]
        |size| attention(F32, size);
    "attention_f32_4x16x1001x80" [4, 16, 1001, 80]   Sample[1, 1, 1001, 80]
        |size| attention(F32, size);
    "attention_f16_8x12x1024x64" [8, 12, 1024, 64]   Smaller[1, 2, 256, 64]
        |size| attention(F16, size);
    "attention_gradients_8x12x1024x64" [8, 12, 1024, 64] Smaller[1, 2, 256, 64] attention_gradients;
    "int4_matvec_8192x32768"     [8192, 32768, 1]    Sample[8192, 41, 1]    int4::workload;
    "int4_matvec_8192x32768_unsplit"   [8192, 32768, 4]  Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_8192x32768_split"     [8192, 32768, 4]  Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_2048x2048_unsplit"    [2048, 2048, 128] Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_2048x2048_split"      [2048, 2048, 128] Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_2048x6144_unsplit"    [2048, 6144, 48]  Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_2048x6144_split"      [2048, 6144, 48]  Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_6144x2048_unsplit"    [6144, 2048, 48]  Smaller[1024, 512, 2] int4::workload;
    "int4_matvec_6144x2048_split"      [6144, 2048, 48]  Smaller[1024, 512, 2] int4::workload;
    "scatter_add_4m"             [4_000_000]         Smaller[200_000]       indexing::scatter_add;
    "embedding_step_2mx32"       [2_000_000, 32, 500_000] Smaller[20_000, 32, 5000]
        indexing::embedding_step;
    "top_k_64x151936"            [64, 151936, 50]    Sample[3, 151936, 50]  indexing::top_k;
    "sort_16m"                   [16_000_000]        Smaller[200_000]       indexing::sort;
    "cholesky_2048"              [2048]              Smaller[200]           scientific::cholesky;
    "cholesky_4096x32"           [4096, 32]          Smaller[9, 32]         scientific::cholesky;
    "fft_1024x4096"              [1024, 4096]        Sample[5, 4096]        scientific::real_fft;
    "lstm_gradient_1000x1x32"    [1000, 1, 32]       Smaller[9, 1, 32]      loops::lstm_gradient;
    "lstm_gradient_1000x16x128"  [1000, 16, 128]     Smaller[9, 4, 32]      loops::lstm_gradient;
    "heat_gradient_5000x64x64"   [5000, 64]          Smaller[9, 16]         loops::heat_gradient;
    "pendulums_gradient_10000x4096" [10000, 4096]    Smaller[70, 16]
        loops::pendulums_gradient;
    "minilm_1x128"               [1, 128, 6, 30522]  Smaller[1, 32, 1, 512] encoders::minilm;
    "minilm_64x128"              [64, 128, 6, 30522] Smaller[2, 32, 1, 512] encoders::minilm;
    "deberta_v3_xsmall_40"       [40, 12, 128100]    Staged[40, 1, 512]     encoders::deberta;
    "deberta_v3_xsmall_128"      [128, 12, 128100]   Staged[40, 1, 512]     encoders::deberta;
    "deberta_v3_xsmall_256"      [256, 12, 128100]   Staged[40, 1, 512]     encoders::deberta;
    "smollm2_decode"             [32, 64, 30, 49152] Decode[16, 2, 1, 512]  generation::smollm2;
    "qwen3_5_int4_prefill_512"   [512, 0, 24, 248320, 8] Prefill[16, 0, 4, 512, 1]
        generation::qwen3_5;
    "qwen3_5_int4_decode"        [32, 64, 24, 248320, 8] Decode[16, 2, 4, 512, 1]
        generation::qwen3_5;
    "resnet18_32"                [32, 224, 64]       Smaller[2, 32, 8]      resnet::workload;
    "gpt2_train_8x512"           [8, 512, 12, 12, 50257] Smaller[2, 64, 1, 2, 999]
        training::workload;
    "gpt2_train_8x512_relaxed"   [8, 512, 12, 12, 50257] Smaller[2, 64, 1, 2, 999]
        training::workload;
};

/// One output, on seeded inputs.
pub fn workload(
    work: impl FnOnce(&Graph) -> Work,
    output: impl FnOnce(&Tracer) -> Value<'_>,
) -> Outcome<Workload> {
    let graph = trace(|t| t.output("y", output(t)))?;
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work: work(&graph), graph })
}

/// A function whose speed is that of memory.
fn streaming(shape: &[usize], function: fn(Value<'_>) -> Value<'_>) -> Outcome<Workload> {
    let bytes =
        |(_, dtype, shape): (&str, DType, &[usize])| dtype.size() * shape.iter().product::<usize>();
    let traffic =
        |graph: &Graph| Work::Bytes(graph.inputs().chain(graph.outputs()).map(bytes).sum());
    workload(traffic, |t| function(t.input("x", F32, shape)))
}

fn volume(lengths: &[usize]) -> f64 {
    lengths.iter().map(|&length| length as f64).product()
}

fn row<'t>(name: &str, x: Value<'t>) -> Value<'t> {
    x.tracer().input(name, F32, [x.dim(-1)])
}

fn chain(x: Value<'_>) -> Value<'_> {
    (x * row("w", x) + row("c", x)).gelu() * x.sigmoid() + x
}

fn layer_norm(x: Value<'_>) -> Value<'_> {
    x.layer_norm(1e-5) * row("weight", x) + row("bias", x)
}

fn depthwise(x: Value<'_>) -> Value<'_> {
    x.conv(
        x.tracer().input("filters", F32, [x.dim(1), 1, 3, 3]),
        Conv::new().padding([1]).groups(x.dim(1)),
    )
}

/// Both gradients of ConvNeXt's 7x7 filters, without the convolution itself.
fn depthwise_gradients(shape: &[usize]) -> Outcome<Workload> {
    const SIDE: usize = 7;
    let channels = shape[1];
    let graph = trace(|t| {
        let x = t.input("x", F32, shape);
        let filters = t.input("filters", F32, [channels, 1, SIDE, SIDE]);
        let y = x.conv(filters, Conv::new().padding([SIDE / 2]).groups(channels));
        let loss = (y * t.input("cotangent", F32, shape)).sum(..);
        let [by_image, by_filters] = grad(loss, [x, filters]);
        t.output("x_gradient", by_image);
        t.output("filters_gradient", by_filters);
    })?;
    let work = Work::Flops(4.0 * volume(shape) * volume(&[SIDE, SIDE]));
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work, graph })
}

/// The size is any batch axes, then rows, columns and depth.
fn gemm(dtype: DType, size: &[usize]) -> Outcome<Workload> {
    let (batch, &[rows, columns, depth]) =
        size.split_last_chunk().ok_or("a product has three lengths")?;
    workload(
        |_| Work::Flops(2.0 * volume(size)),
        |t| {
            t.input("a", dtype, [batch, &[rows, depth]].concat()).matmul(t.input(
                "b",
                dtype,
                [batch, &[depth, columns]].concat(),
            ))
        },
    )
}

fn transposed_gemm(size: &[usize]) -> Outcome<Workload> {
    let [rows, columns, depth] = size.try_into()?;
    workload(
        |_| Work::Flops(2.0 * volume(size)),
        |t| {
            t.input("a", F32, [depth, rows])
                .transpose(0, 1)
                .matmul(t.input("b", F32, [columns, depth]).transpose(0, 1))
        },
    )
}

/// Causality halves the flops of the two products.
fn attention(dtype: DType, shape: &[usize]) -> Outcome<Workload> {
    workload(
        |_| Work::Flops(2.0 * volume(shape) * shape[2] as f64),
        |t| {
            let [query, key, value] =
                ["query", "key", "value"].map(|name| t.input(name, dtype, shape));
            query.attention(key, value, Attention::new().causal())
        },
    )
}

/// Forward and backward, which need seven products between them.
fn attention_gradients(shape: &[usize]) -> Outcome<Workload> {
    let graph = trace(|t| {
        let names = ["query", "key", "value"];
        let operands @ [query, key, value] = names.map(|name| t.input(name, F32, shape));
        let attended = query.attention(key, value, Attention::new().causal());
        let gradients = grad((attended * t.input("cotangent", F32, shape)).sum(..), operands);
        names
            .into_iter()
            .zip(gradients)
            .for_each(|(name, gradient)| t.output(&format!("{name}_gradient"), gradient));
    })?;
    let work = Work::Flops(7.0 * volume(shape) * shape[2] as f64);
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work, graph })
}
