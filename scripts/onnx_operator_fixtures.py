#!/usr/bin/env python3
"""Writes what tests/language/onnx/runtime.rs compares with: small models, and ONNX Runtime's outputs for them.

Needs numpy, onnx, onnxruntime and safetensors.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

FILE = Path(__file__).parent.parent / "tests/language/onnx/runtime.safetensors"
RANDOM = np.random.default_rng(0)
# ONNX Runtime has no kernel for an operator that is newer than this, so ONNX's reference answers.
LAST_RUNTIME_OPSET = 23

Array = NDArray[Any]
stored: dict[str, Array] = {}


def f(*shape: int) -> Array:
    return np.asarray(RANDOM.normal(size=shape), np.float32)


def u8(*shape: int) -> Array:
    return np.asarray(RANDOM.integers(0, 256, shape), np.uint8)


def i8(*shape: int) -> Array:
    # On some CPUs ONNX Runtime saturates a pair of products, unless the weights keep to seven bits.
    return np.asarray(RANDOM.integers(-64, 64, shape), np.int8)


def floats(values: ArrayLike) -> Array:
    return np.array(values, np.float32)


def ints(values: ArrayLike) -> Array:
    return np.array(values, np.int32)


def longs(values: ArrayLike) -> Array:
    return np.array(values, np.int64)


def case(
    name: str, op: str, operands: list[Array | None], outputs: str = "y", version: int = 17, **options: object
) -> None:
    """One node. An `op` that starts with a dot is ONNX Runtime's own."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    inputs = {own: x for own, x in zip(names, operands, strict=True) if x is not None}
    domain = "com.microsoft" if op.startswith(".") else ""
    node = helper.make_node(op.lstrip("."), names, outputs.split(","), domain=domain, **options)
    store(name, [node], inputs, [own for own in node.output if own], version)


def store(
    name: str,
    nodes: list[onnx.NodeProto],
    inputs: dict[str, Array],
    outputs: list[str],
    opset: int,
    weights: tuple[onnx.TensorProto, ...] = (),
) -> None:
    declared = [
        helper.make_tensor_value_info(own, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for own, x in inputs.items()
    ]
    graph = helper.make_graph(nodes, name, declared, [onnx.ValueInfoProto(name=own) for own in outputs], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    contents = model.SerializeToString()
    is_new = opset > LAST_RUNTIME_OPSET
    peer = ReferenceEvaluator(model) if is_new else onnxruntime.InferenceSession(contents)
    stored[f"{name}/model"] = np.frombuffer(contents, np.uint8)
    stored.update({f"{name}/input/{own}": x.copy() for own, x in inputs.items()})
    results = zip(outputs, peer.run(None, inputs), strict=True)
    stored.update({f"{name}/output/{own}": np.array(y, order="C") for own, y in results})


def quantised() -> None:
    step, wide, zero = floats(0.05), floats(3.0), np.array(120, np.uint8)
    steps = np.abs(f(4)) / 20
    case("dynamic", "DynamicQuantizeLinear", [f(3, 7)], "y,scale,zero")
    case("dynamic_zeros", "DynamicQuantizeLinear", [f(3) * 0], "y,scale,zero")
    case("integer", "MatMulInteger", [u8(2, 3, 700), u8(700, 4), zero, u8(4)])
    case("integer_conv", "ConvInteger", [u8(1, 4, 5, 5), u8(4, 2, 3, 3), zero, zero], group=2, pads=[1, 0, 1, 2])
    case("linear", "QLinearMatMul", [u8(3, 9), step, zero, i8(9, 4), steps, i8(4) * 0, wide, zero])
    filters = [i8(4, 2, 3), steps, i8(4) * 0]
    case(
        "linear_conv",
        "QLinearConv",
        [u8(2, 2, 6), step, zero, *filters, wide, zero, ints([900, 0, -70, 5])],
        pads=[1, 1],
    )
    case("gemm", ".QGemm", [u8(3, 9), step, zero, i8(4, 9), steps, i8(4) * 0, ints([1, 2, 3, 4]), wide, zero], transB=1)
    case("to_float", ".MatMulIntegerToFloat", [u8(3, 9), i8(9, 4), step, steps, zero, i8(4), f(4)])
    case("dynamic_matmul", ".DynamicQuantizeMatMul", [f(3, 9), i8(9, 4), steps, None, f(4)])
    x, y = [u8(1, 3, 4, 4), step, zero], [floats(0.0731), zero]
    case("add", ".QLinearAdd", [*x, u8(4), step, zero, *y])
    case("mul", ".QLinearMul", [*x, u8(4), step, zero, *y])
    case("sigmoid", ".QLinearSigmoid", [*x, *y])
    case("leaky", ".QLinearLeakyRelu", [*x, *y], alpha=0.2)
    case("softmax", ".QLinearSoftmax", [*x, floats(1 / 256), np.array(0, np.uint8)], axis=-1, opset=13)
    case("pool", ".QLinearAveragePool", [*x, *y], kernel_shape=[2, 2])
    case("global_pool", ".QLinearGlobalAveragePool", [*x, *y], channels_last=1)
    case("concat", ".QLinearConcat", [*y, *x, *x], axis=1)
    for bits in (2, 4, 8):
        operands: list[Array | None] = [f(2, 3, 40), u8(5, 3, 2 * bits), f(5, 3) / 50, u8(5, (3 * bits + 7) // 8)]
        case(f"bits_{bits}", ".MatMulNBits", [*operands, None, f(5)], K=40, N=5, bits=bits, block_size=16)
    case("bits_float_zeros", ".MatMulNBits", [f(3, 32), u8(5, 2, 8), f(5, 2), f(5, 2)], K=32, N=5, block_size=16)
    for kind, low in (("INT4", -8), ("UINT4", 0)):
        code = getattr(onnx.TensorProto, kind)
        weights = [
            helper.make_tensor(own, code, shape, RANDOM.integers(low, low + 16, shape).flatten().tolist())
            for own, shape in (("w", (5, 3)), ("zero", (3, 3)))
        ]
        node = helper.make_node("DequantizeLinear", ["w", "scale", "zero"], ["y"], axis=0, block_size=2)
        store(kind.lower(), [node], {}, ["y"], 21, (*weights, numpy_helper.from_array(f(3, 3), "scale")))


def long_sums() -> None:
    """Sums far above 2^24, where f32 would round."""
    case("long_product", "MatMulInteger", [u8(2, 1500) | 0xE0, u8(1500, 3) | 0xE0])
    case("long_conv", "ConvInteger", [u8(1, 150, 3, 4) | 0xE0, u8(2, 150, 3, 3) | 0xE0])
    case("long_groups", "ConvInteger", [u8(1, 300, 3, 3) | 0xE0, u8(2, 150, 3, 3) | 0xE0], group=2)


def packed() -> None:
    """Weights in the file, which are repacked, and zero points of every kind."""
    for bits in (2, 4, 8):
        parts = {"w": u8(5, 3, 2 * bits), "scale": f(5, 3) / 50, "zero": u8(5, (3 * bits + 7) // 8), "bias": f(5)}
        names = ["x", "w", "scale", "" if bits == 2 else "zero", "", "bias"]
        sizes: dict[str, Any] = {"K": 43, "N": 5, "bits": bits, "block_size": 16}
        node = helper.make_node("MatMulNBits", names, ["y"], domain="com.microsoft", **sizes)
        weights = tuple(numpy_helper.from_array(x, own) for own, x in parts.items() if own in names)
        store(f"packed_{bits}", [node], {"x": f(2, 43)}, ["y"], 21, weights)
    layouts: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
        "blocks": ((4, 6), {"axis": 0, "block_size": 6}),
        "columns": ((6,), {}),
        "whole": ((), {}),
    }
    for name, (shape, options) in layouts.items():
        weights = tuple(
            helper.make_tensor(own, onnx.TensorProto.INT4, size, RANDOM.integers(-8, 8, size).flatten().tolist())
            for own, size in (("w", (21, 6)), ("zero", shape))
        )
        nodes = [
            helper.make_node("DequantizeLinear", ["w", "scale", "zero"], ["matrix"], **options),
            helper.make_node("MatMul", ["x", "matrix"], ["y"]),
        ]
        scale = numpy_helper.from_array(f(*shape), "scale")
        store(f"packed_{name}", nodes, {"x": f(3, 21)}, ["y", "matrix"], 21, (*weights, scale))
    zero = np.array(101, np.uint8)
    case("integer_vector", "MatMulInteger", [u8(40), u8(40, 6), zero, zero])
    case("integer_padded", "ConvInteger", [u8(2, 3, 5, 6), u8(6, 3, 3, 2), zero, zero], pads=[1, 0, 2, 1])
    case("integer_groups", "ConvInteger", [u8(1, 60, 4, 4), u8(4, 30, 3, 3), zero, zero], group=2, pads=[1] * 4)


def fused() -> None:
    x, gain = f(2, 3, 16), f(16)
    case("skip", ".SkipLayerNormalization", [x, f(3, 16), gain, f(16), f(16)], "y,,,sum", epsilon=1e-5)
    case("skip_rms", ".SkipSimplifiedLayerNormalization", [x, f(2, 3, 16), gain, f(16)], "y,,,sum", epsilon=1e-5)
    case("rms", "SimplifiedLayerNormalization", [x, gain], axis=-1, epsilon=1e-5, stash_type=1)
    mask = ints([[1, 1, 0], [1, 1, 1]])
    tables = [f(5, 16), f(4, 16), f(2, 16), gain, f(16)]
    case("embedding", ".EmbedLayerNormalization", [ints([[4, 0, 1], [2, 3, 3]]), mask, *tables, mask], "y,count,sum")
    for op, operands in (("Gelu", [x]), ("QuickGelu", [x]), ("FastGelu", [x, gain]), ("BiasGelu", [x, gain])):
        case(op, f".{op}", [*operands])
    case("product", ".FusedMatMul", [f(4, 2, 3), f(2, 5, 3)], alpha=0.5, transBatchA=1, transB=1)
    case("product_of_both", ".FusedMatMul", [f(4, 2, 3), f(4, 2, 5)], transBatchA=1, transBatchB=1, transA=1)


def attention() -> None:
    x, projection = f(2, 3, 16), [f(16, 48) / 4, f(48)]
    masks = {
        "ends": [2, 3],
        "spans": [3, 3, 1, 0],
        "keys": [[1, 1, 0], [0, 1, 1]],
        "whole": u8(2, 3, 3) % 2 | np.eye(3, dtype=int),
    }
    for name, mask in masks.items():
        case(f"attention_{name}", ".Attention", [x, *projection, ints(mask)], num_heads=2)
    case(
        "attention_past",
        ".Attention",
        [x, *projection, None, f(2, 2, 2, 4, 8)],
        "y,present",
        num_heads=2,
        unidirectional=1,
    )
    case(
        "attention_widths",
        ".Attention",
        [x, f(16, 20), f(20), None, None, f(1, 2, 3, 3)],
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 12],
    )
    case("cross", ".MultiHeadAttention", [x, f(2, 4, 16), f(2, 4, 8), f(40), ints([2, 4])], num_heads=2, scale=0.3)
    case("cached_cross", ".MultiHeadAttention", [x, f(2, 2, 4, 8), f(2, 2, 4, 8), f(48)], num_heads=2)
    past = [f(2, 2, 2, 8), f(2, 2, 2, 8)]
    case(
        "causal",
        ".MultiHeadAttention",
        [x, x, x, None, None, f(2, 1, 3, 5), *past],
        "y,k,v",
        num_heads=2,
        unidirectional=1,
    )
    case("rotary", ".RotaryEmbedding", [x, longs([2]), f(6, 4), f(6, 4)], interleaved=1)
    case(
        "rotary_part",
        ".RotaryEmbedding",
        [x, longs([[0, 5, 1], [2, 2, 3]]), f(6, 2), f(6, 2)],
        num_heads=2,
        rotary_embedding_dim=4,
    )

    def grouped(name: str, operands: list[Array | None], **options: object) -> None:
        case(name, ".GroupQueryAttention", operands, "y,k,v", 17, num_heads=4, kv_num_heads=2, **options)

    def new(batch: int, steps: int) -> list[Array | None]:
        return [f(batch, steps, 64), f(batch, steps, 32), f(batch, steps, 32)]

    angles = [f(9, 8), f(9, 8)]
    grouped("prompt", [*new(2, 4), f(2, 2, 0, 16), f(2, 2, 0, 16), ints([3, 3]), ints(4), *angles], do_rotary=1)
    grouped("chunk", [*new(1, 3), f(1, 2, 2, 16), f(1, 2, 2, 16), ints([4]), ints(5)], local_window_size=2, softcap=2.0)
    caches = [f(2, 2, 6, 16), f(2, 2, 6, 16)]
    for cache in caches:
        cache[0, :, 2:] = cache[1, :, 4:] = 0
    grouped(
        "token", [f(2, 1, 128), None, None, *caches, ints([2, 4]), ints(5), *angles], do_rotary=1, rotary_interleaved=1
    )


def images() -> None:
    x = f(2, 4, 6, 7)
    regions, owners = floats([[0.0, 0, 8, 10], [-3, 2.5, 5.2, 4], [9.0, 7, 19, 14]]), longs([1, 0, 1])
    bins: dict[str, Any] = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    case("align", "RoiAlign", [x, regions, owners], **bins)
    case("align_old", "RoiAlign", [x, regions, owners], version=10, **bins)
    case("align_max", "RoiAlign", [x, regions, owners], mode="max", sampling_ratio=2, **bins)
    case(
        "region_max",
        "MaxRoiPool",
        [x, np.column_stack([floats(owners), regions])],
        pooled_shape=[2, 2],
        spatial_scale=0.5,
    )
    case("cubic", "GridSample", [x, f(2, 3, 2, 2)], version=20, mode="cubic", padding_mode="reflection")
    case("affine", "AffineGrid", [f(2, 3, 4), longs([2, 1, 2, 3, 4])], version=20)
    deformed = [x, f(6, 2, 2, 3), f(2, 24, 3, 5), f(6), f(2, 12, 3, 5)]
    case(
        "deform",
        "DeformConv",
        [*deformed],
        version=19,
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 1, 0, 1],
    )
    case("columns", "Col2Im", [f(2, 8, 9), longs([5, 4]), longs([2, 2])], version=18, strides=[2, 1], pads=[1, 0, 0, 0])
    case("unpool", "MaxUnpool", [f(1, 2, 2), longs([[[1, 2], [4, 7]]])], kernel_shape=[2], strides=[2])
    case("lp", "LpPool", [x], p=3, kernel_shape=[2, 3], pads=[1, 1, 0, 1])
    case("global_lp", "GlobalLpPool", [x])
    case("response", "LRN", [x], size=3, alpha=0.5)
    case("standardise", "MeanVarianceNormalization", [x], axes=[2, 3])
    case("centre", "CenterCropPad", [x, longs([3, 10])], version=18, axes=[2, -1])


def signals() -> None:
    case("dft", "DFT", [f(2, 5, 3, 2), longs(7)])
    case("idft", "DFT", [f(2, 5, 3, 2), longs(2), longs(-2)], version=20, inverse=1)
    case("stft", "STFT", [f(2, 30, 1), longs(4), f(10)])
    case("stft_complex", "STFT", [f(1, 20, 2), longs(3), None, longs(8)], onesided=0)
    case("mel", "MelWeightMatrix", [longs(12), longs(64), longs(16000), floats(20), floats(7600)])
    for op in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        case(op, op, [longs(9)], periodic=0)


def others() -> None:
    x = f(1, 2, 5, 4)
    for mode in ("nearest", "linear"):
        case(f"upsample_{mode}", "Upsample", [x], version=7, mode=mode, scales=[1.0, 1.0, 1.5, 2.0])
        case(f"resize_{mode}", "Resize", [x, floats([1, 1, 0.6, 2.5])], version=10, mode=mode)
    case("top", "TopK", [x], "y,at", version=7, k=2)
    case("determinant", "Det", [floats([[[0, 2], [3, 1]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]])])
    case("reverse", "ReverseSequence", [f(4, 3, 2), longs([1, 4, 3])])
    case("bits", "BitCast", [floats([1.5, -0.0, 1e-42])], version=26, to=onnx.TensorProto.INT32)
    case("cache", "TensorScatter", [f(2, 2, 4, 3), f(2, 2, 2, 3), longs([3, 1])], version=24, mode="circular")
    case("causal_conv", "CausalConvWithState", [f(2, 3, 2), f(3, 1, 3), f(3), f(2, 3, 4)], "y,state", 29, dilation=2)
    for op in ("GeGLU", "SwiGLU"):
        case(op, op, [f(5), f(5)], version=29)
    case("log_sums", "LogCumSumExp", [x], version=29, axis=2)
    heads: dict[str, Any] = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
    operands: list[Array | None] = [f(2, 3, 6), f(2, 3, 6) / 2, f(2, 3, 8), f(2, 4, 3, 2), -np.abs(f(2, 3, 12))]
    case("gated", "LinearAttention", operands, "y,state", 29, update_rule="gated", **heads)
    case("gated_delta", "LinearAttention", [*operands, f(2, 3, 1)], "y,state,states", 29, **heads)


def quantised_extras() -> None:
    step, zero = floats(0.05), np.array(120, np.uint8)
    y = [floats(0.0731), zero]
    overhanging: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    case("overhanging_pool", ".QLinearAveragePool", [u8(1, 2, 6, 6), step, zero, *y], **overhanging)
    case("where", ".QLinearWhere", [f(3, 4) > 0, u8(3, 4), step, zero, u8(3, 4), step, zero, *y])
    operands: list[Array | None] = [u8(2, 3, 16), i8(16, 48), f(48), step, floats(0.002), ints([3, 2]), zero]
    case("byte_attention", ".QAttention", operands, num_heads=2)

    # Two nodes share their weights. In the second model, something else reads the scales too.
    sizes: dict[str, Any] = {"K": 32, "N": 5, "block_size": 16, "weight_prepacked": 0}
    products = [
        helper.make_node("MatMulNBits", [x, "w", "scale"], [x * 2], domain="com.microsoft", **sizes) for x in "ab"
    ]
    weights = (numpy_helper.from_array(u8(5, 2, 8), "w"), numpy_helper.from_array(f(5, 2) / 50, "scale"))
    inputs = {"a": f(2, 32), "b": f(3, 32)}
    store("packed_once", products, inputs, ["aa", "bb"], 21, weights)
    store("tied_scale", [*products, helper.make_node("Neg", ["scale"], ["y"])], inputs, ["aa", "bb", "y"], 21, weights)


if __name__ == "__main__":
    for kind in (quantised, fused, attention, images, signals, others, long_sums, packed, quantised_extras):
        kind()
    save_file(stored, FILE)
