//! What each operator may be given, in any supported opset. Anything else could change its meaning,
//! and is refused.

use super::super::{proto, wiring};
use super::{Operator, Outcome};
use crate::trace::require;

pub const ANY: usize = usize::MAX;

/// Operators, the most inputs that they take, and their attributes. The others take their required
/// inputs alone.
pub type Signature = (&'static str, usize, &'static str);

#[rustfmt::skip]
pub const SIGNATURES: &[Signature] = &[
    ("AffineGrid", 2, "align_corners"),
    ("ArgMax ArgMin", 1, "axis keepdims select_last_index"),
    ("Attention", 7,
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
      right_window_size scale softcap softmax_precision"),
    ("AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"),
    ("BatchNormalization", 5, "epsilon momentum spatial training_mode"),
    ("Bernoulli", 1, "dtype seed"),
    ("BitCast", 1, "to"),
    ("BitShift", 2, "direction"),
    ("BlackmanWindow HannWindow", 1, "output_datatype periodic"),
    ("Cast", 1, "round_mode saturate to"),
    ("CastLike", 2, "round_mode saturate"),
    ("CausalConvWithState", 4, "activation dilation"),
    ("Celu Elu LeakyRelu Swish ThresholdedRelu", 1, "alpha"),
    ("CenterCropPad", 2, "axes"),
    ("Clip", 3, "max min"),
    ("Col2Im", 3, "dilations pads strides"),
    ("Compress", 2, "axis"),
    ("Concat", ANY, "axis"),
    ("ConcatFromSequence", 1, "axis new_axis"),
    ("Constant", 0,
     "sparse_value value value_float value_floats value_int value_ints value_string value_strings"),
    ("ConstantOfShape", 1, "value"),
    ("Conv", 3, "auto_pad dilations group kernel_shape pads strides"),
    ("ConvInteger", 4, "auto_pad dilations group kernel_shape pads strides"),
    ("ConvTranspose", 3,
     "auto_pad dilations group kernel_shape output_padding output_shape pads strides"),
    ("CumProd CumSum", 2, "exclusive reverse"),
    ("DeformConv", 5, "dilations group kernel_shape offset_group pads strides"),
    ("DepthToSpace SpaceToDepth", 1, "blocksize mode"),
    ("DequantizeLinear", 3, "axis block_size output_dtype"),
    ("DFT", 3, "axis inverse onesided"),
    ("Dropout", 3, "ratio seed"),
    ("Einsum", ANY, "equation"),
    ("Expand Tile", 2, ""),
    ("EyeLike", 1, "dtype k"),
    ("Flatten Hardmax LogCumSumExp LogSoftmax Softmax", 1, "axis"),
    ("Gather GatherElements", 2, "axis"),
    ("GatherND", 2, "batch_dims"),
    ("GeGLU", 2, "approximate"),
    ("Gelu", 1, "approximate"),
    ("Gemm", 3, "alpha beta transA transB"),
    ("GlobalLpPool", 1, "p"),
    ("GridSample", 2, "align_corners mode padding_mode"),
    ("GroupNormalization", 3, "epsilon num_groups stash_type"),
    ("GRU", 6,
     "activation_alpha activation_beta activations clip direction hidden_size layout \
      linear_before_reset"),
    ("HammingWindow", 1, "alpha beta output_datatype periodic"),
    ("HardSigmoid", 1, "alpha beta"),
    ("If", 1, "else_branch then_branch"),
    ("InstanceNormalization", 3, "epsilon"),
    ("IsInf", 1, "detect_negative detect_positive"),
    ("LayerNormalization", 3, "axis epsilon stash_type"),
    ("LinearAttention", 6, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"),
    ("Loop", ANY, "body"),
    ("LpNormalization", 1, "axis p"),
    ("LpPool", 1, "auto_pad ceil_mode dilations kernel_shape p pads strides"),
    ("LRN", 1, "alpha beta bias size"),
    ("LSTM", 8,
     "activation_alpha activation_beta activations clip direction hidden_size input_forget layout"),
    ("MatMulInteger", 4, ""),
    ("Max Mean Min Sum", ANY, ""),
    ("MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"),
    ("MaxRoiPool", 2, "pooled_shape spatial_scale"),
    ("MaxUnpool", 3, "kernel_shape pads strides"),
    ("MeanVarianceNormalization", 1, "axes epsilon"),
    ("MelWeightMatrix", 5, "output_datatype"),
    ("Mod", 2, "fmod"),
    ("Multinomial", 1, "dtype sample_size seed"),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 3, "ignore_index reduction"),
    ("NonMaxSuppression", 5, "center_point_box"),
    ("OneHot", 3, "axis"),
    ("Optional", 1, "type"),
    ("OptionalGetElement OptionalHasElement SequenceLength", 1, ""),
    ("Pad", 4, "mode pads value"),
    ("QLinearConv", 9, "auto_pad dilations group kernel_shape pads strides"),
    ("QLinearMatMul", 8, ""),
    ("QuantizeLinear", 3, "axis block_size output_dtype precision saturate"),
    ("RandomNormal", 0, "dtype mean scale seed shape"),
    ("RandomNormalLike", 1, "dtype mean scale seed"),
    ("RandomUniform", 0, "dtype high low seed shape"),
    ("RandomUniformLike", 1, "dtype high low seed"),
    ("Range", 3, "stash_type"),
    ("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
      ReduceProd ReduceSum ReduceSumSquare", 2,
     "axes keepdims noop_with_empty_axes"),
    ("Reshape", 2, "allowzero shape"),
    ("Resize", 4,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
      extrapolation_value keep_aspect_ratio_policy mode nearest_mode"),
    ("ReverseSequence", 2, "batch_axis time_axis"),
    ("RMSNormalization", 2, "axis epsilon stash_type"),
    ("RNN", 6, "activation_alpha activation_beta activations clip direction hidden_size layout"),
    ("RoiAlign", 3,
     "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"),
    ("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim"),
    ("Scan", ANY,
     "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
      scan_output_directions"),
    ("Scatter", 3, "axis"),
    ("ScatterElements", 3, "axis reduction"),
    ("ScatterND", 3, "reduction"),
    ("Selu", 1, "alpha gamma"),
    ("SequenceAt SequenceErase", 2, ""),
    ("SequenceConstruct", ANY, ""),
    ("SequenceEmpty", 0, "dtype"),
    ("SequenceInsert", 3, ""),
    ("SequenceMap", ANY, "body"),
    ("Shape", 1, "end start"),
    ("Shrink", 1, "bias lambd"),
    ("SimplifiedLayerNormalization", 2, "axis epsilon stash_type"),
    ("Slice", 5, "axes ends starts"),
    ("Split", 2, "axis num_outputs split"),
    ("SplitToSequence", 2, "axis keepdims"),
    ("Squeeze Unsqueeze", 2, "axes"),
    ("STFT", 4, "onesided"),
    ("SwiGLU", 2, "alpha"),
    ("TensorScatter", 3, "axis mode"),
    ("TopK", 2, "axis k largest sorted"),
    ("Transpose", 1, "perm"),
    ("Trilu", 2, "upper"),
    ("Unique", 1, "axis sorted"),
    ("Upsample", 2, "mode scales"),
];

/// A hint on memory, which many operators had before opset 6.
const OBSOLETE: &str = "consumed_inputs";

pub fn check(signatures: &[Signature], operator: &Operator, node: &proto::Node) -> Outcome<()> {
    // Every trace checks every node, and a search is far quicker than splitting each row.
    let lists = |list: &str, name: &str| {
        list.contains(name) && list.split_whitespace().any(|word| word == name)
    };
    let row = signatures.iter().find(|row| lists(row.0, operator.name));
    let (most, attributes) = row.map_or((operator.required, ""), |row| (row.1, row.2));
    let count = node.input.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    require!(count <= most, "it has {count} inputs, and takes {most} at most");
    let names = node.attribute.iter().map(|attribute| &attribute.name);
    match names.clone().find(|name| *name != OBSOLETE && !lists(attributes, name)) {
        Some(name) => Err(format!("the attribute {name:?} is unknown")),
        None => wiring::distinct("attribute", names).map(drop),
    }
}
