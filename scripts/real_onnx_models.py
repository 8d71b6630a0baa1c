#!/usr/bin/env python3
"""Compares gradloom with its peers on real ONNX models from the Hugging Face hub.

usage: real_onnx_models.py BINARY [GRADLOOM FLAGS...]
Needs onnxruntime, onnxscript, safetensors, timm and torch.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

Tensors = dict[str, np.ndarray]
# A name, the command's arguments, its inputs, the peer's outputs, and the tolerance.
Comparison = tuple[str, list[str], Tensors, Tensors, float]

# As a share of the largest expected element.
TOLERANCE = 1e-4


def minilm() -> Iterator[Comparison]:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 48))
    mask = (np.arange(48) < np.array([[48], [29]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (hidden,) = onnxruntime.InferenceSession(model).run(["last_hidden_state"], inputs)
    yield "all-MiniLM-L6-v2 against ONNX Runtime", ["run", model], inputs, {"last_hidden_state": hidden}, TOLERANCE


def quantised_minilm() -> Iterator[Comparison]:
    repository, file = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    model = hf_hub_download(repository, file)
    (hidden,) = onnxruntime.InferenceSession(model).run(None, inputs)
    # One rounding can move an activation by a whole step, so the peer differs from itself without its optimiser.
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    spread = np.abs(onnxruntime.InferenceSession(model, plain).run(None, inputs)[0] - hidden).max()
    name = f"the same in int8, where the peer's own spread is {spread:.1e}"
    yield (
        name,
        ["run", f"{repository}/{file}"],
        inputs,
        {"last_hidden_state": hidden},
        2 * spread / np.abs(hidden).max(),
    )


def piper() -> Iterator[Comparison]:
    repository, file = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hello = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    without_noise = np.array([0, 1, 0], np.float32)
    inputs = {"input": hello, "input_lengths": np.array([hello.size]), "scales": without_noise}
    (sound,) = onnxruntime.InferenceSession(hf_hub_download(repository, file)).run(None, inputs)
    yield "a Piper voice against ONNX Runtime", ["run", f"{repository}/{file}"], inputs, {"output": sound}, TOLERANCE


def kokoro(folder: Path) -> Iterator[Comparison]:
    """The phase of its source wraps at pi, so any rounding changes the waveform. Both sides get the peer's source."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    nodes = list(model.graph.node)
    spectrum = next(at for at, node in enumerate(nodes) if node.op_type == "STFT")
    joining = next(node for node in nodes[spectrum:] if node.op_type == "Concat")
    source, pitch = joining.output[0], "/encoder/F0_proj/Conv_output_0"
    inputs = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    for name in (pitch, source):
        model.graph.output.add().name = name
    names = [output.name for output in model.graph.output]
    expected = dict(zip(names, onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs), strict=True))
    inputs[source] = expected.pop(source)
    joining.output[0] = "unused"
    del model.graph.output[-1]
    model.graph.input.append(onnx.helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, inputs[source].shape))
    path = str(folder / "kokoro.onnx")
    onnx.save(model, path)
    yield "Kokoro against ONNX Runtime", ["run", path], inputs, expected, TOLERANCE


def resnet(folder: Path) -> Iterator[Comparison]:
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    model = str(folder / "resnet18.onnx")
    torch.onnx.export(network, (image,), model, input_names=["image"], output_names=["logits"], verbose=False)
    inputs = {"image": image.numpy()}
    yield "resnet18 against PyTorch", ["run", model], inputs, {"logits": network(image).detach().numpy()}, TOLERANCE


def main() -> int:
    binary, *flags = sys.argv[1:]
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        given, written = Path(scratch, "input.safetensors"), Path(scratch, "output.safetensors")
        for name, arguments, inputs, expected, tolerance in [
            *minilm(),
            *quantised_minilm(),
            *piper(),
            *kokoro(Path(scratch)),
            *resnet(Path(scratch)),
        ]:
            save_file(inputs, given)
            subprocess.run([binary, *arguments, "--input", given, "--output", written, *flags], check=True)
            for output, wanted in expected.items():
                difference, largest = np.abs(load_file(written)[output] - wanted).max(), np.abs(wanted).max()
                print(f"{name}: {output} differs by at most {difference:.1e}, with elements up to {largest:.1f}")
                worst = np.maximum(worst, difference / largest / tolerance)
    return 0 if worst <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
