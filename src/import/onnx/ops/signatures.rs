//! What each operator may be given, in any supported opset. Anything else could change its meaning,
//! and is refused.

use super::super::{proto, wiring};
use super::{Operator, Outcome};
use crate::trace::require;

const ANY: usize = usize::MAX;

/// Operators, the most inputs that they take, and their attributes. The others take their required
/// inputs alone.
#[rustfmt::skip]
const SIGNATURES: &[(&str, usize, &str)] = &[
    ("ArgMax ArgMin", 1, "axis keepdims select_last_index"),
    ("Attention", 7,
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
      right_window_size scale softcap softmax_precision"),
    ("AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"),
    ("BatchNormalization", 5, "epsilon momentum spatial training_mode"),
    ("BitShift", 2, "direction"),
    ("Cast", 1, "round_mode saturate to"),
    ("CastLike", 2, "round_mode saturate"),
    ("Celu Elu LeakyRelu Swish ThresholdedRelu", 1, "alpha"),
    ("Clip", 3, "max min"),
    ("Compress", 2, "axis"),
    ("Concat", ANY, "axis"),
    ("Constant", 0,
     "sparse_value value value_float value_floats value_int value_ints value_string value_strings"),
    ("ConstantOfShape", 1, "value"),
    ("Conv", 3, "auto_pad dilations group kernel_shape pads strides"),
    ("ConvTranspose", 3,
     "auto_pad dilations group kernel_shape output_padding output_shape pads strides"),
    ("CumSum", 2, "exclusive reverse"),
    ("DepthToSpace SpaceToDepth", 1, "blocksize mode"),
    ("DequantizeLinear", 3, "axis block_size output_dtype"),
    ("Dropout", 3, "ratio seed"),
    ("Einsum", ANY, "equation"),
    ("Expand Tile", 2, ""),
    ("EyeLike", 1, "dtype k"),
    ("Flatten Hardmax LogSoftmax Softmax", 1, "axis"),
    ("Gather GatherElements", 2, "axis"),
    ("GatherND", 2, "batch_dims"),
    ("Gelu", 1, "approximate"),
    ("Gemm", 3, "alpha beta transA transB"),
    ("GroupNormalization", 3, "epsilon num_groups stash_type"),
    ("GRU", 6,
     "activation_alpha activation_beta activations clip direction hidden_size layout \
      linear_before_reset"),
    ("HardSigmoid", 1, "alpha beta"),
    ("If", 1, "else_branch then_branch"),
    ("InstanceNormalization", 3, "epsilon"),
    ("IsInf", 1, "detect_negative detect_positive"),
    ("LayerNormalization", 3, "axis epsilon stash_type"),
    ("Loop", ANY, "body"),
    ("LpNormalization", 1, "axis p"),
    ("LSTM", 8,
     "activation_alpha activation_beta activations clip direction hidden_size input_forget layout"),
    ("Max Mean Min Sum", ANY, ""),
    ("MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"),
    ("Mod", 2, "fmod"),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 3, "ignore_index reduction"),
    ("NonMaxSuppression", 5, "center_point_box"),
    ("OneHot", 3, "axis"),
    ("Pad", 4, "mode pads value"),
    ("QuantizeLinear", 3, "axis block_size output_dtype precision saturate"),
    ("Range", 3, "stash_type"),
    ("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
      ReduceProd ReduceSum ReduceSumSquare", 2,
     "axes keepdims noop_with_empty_axes"),
    ("Reshape", 2, "allowzero shape"),
    ("Resize", 4,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
      extrapolation_value keep_aspect_ratio_policy mode nearest_mode"),
    ("RMSNormalization", 2, "axis epsilon stash_type"),
    ("RNN", 6, "activation_alpha activation_beta activations clip direction hidden_size layout"),
    ("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim"),
    ("Scan", ANY,
     "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
      scan_output_directions"),
    ("ScatterElements", 3, "axis reduction"),
    ("ScatterND", 3, "reduction"),
    ("Selu", 1, "alpha gamma"),
    ("Shape", 1, "end start"),
    ("Shrink", 1, "bias lambd"),
    ("Slice", 5, "axes ends starts"),
    ("Split", 2, "axis num_outputs split"),
    ("Squeeze Unsqueeze", 2, "axes"),
    ("TopK", 2, "axis largest sorted"),
    ("Transpose", 1, "perm"),
    ("Trilu", 2, "upper"),
    ("Unique", 1, "axis sorted"),
];

/// A hint on memory, which many operators had before opset 6.
const OBSOLETE: &str = "consumed_inputs";

pub fn check(operator: &Operator, node: &proto::Node) -> Outcome<()> {
    let lists = |list: &str, name: &str| list.split_whitespace().any(|word| word == name);
    let row = SIGNATURES.iter().find(|row| lists(row.0, operator.name));
    let (most, attributes) = row.map_or((operator.required, ""), |row| (row.1, row.2));
    let count = node.input.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    require!(count <= most, "it has {count} inputs, and takes {most} at most");
    let names = node.attribute.iter().map(|attribute| &attribute.name);
    match names.clone().find(|name| *name != OBSOLETE && !lists(attributes, name)) {
        Some(name) => Err(format!("the attribute {name:?} is unknown")),
        None => wiring::distinct("attribute", names).map(drop),
    }
}
