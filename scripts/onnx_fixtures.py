#!/usr/bin/env python3
"""Writes what tests/training/onnx.rs compares with: a model from each of PyTorch's exporters, and a step of SGD.

Needs onnx, onnxscript, safetensors and torch.
"""

from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

FOLDER = Path(__file__).parent.parent / "tests/training/fixtures"
TOKENS, WIDTH = 4, 8
RATE = 0.1


class Model(nn.Module):  # type: ignore[misc, unused-ignore]
    """Has parameters, buffers and constants that an export gives like shapes and like names."""

    def __init__(self, is_dynamo: bool) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.randn(1, TOKENS, WIDTH))
        self.gain = nn.Parameter(torch.randn(1))
        self.norm = nn.GroupNorm(2, TOKENS)
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("mask", torch.full((TOKENS, TOKENS), -torch.inf).triu(1))
        self.register_buffer("frequencies", torch.rand(WIDTH), persistent=False)
        # The other exporter's files show neither a learnt number nor a persistent buffer as such.
        self.temperature = nn.Parameter(torch.tensor(0.7)) if is_dynamo else 0.7
        self.register_buffer("mean", torch.randn(WIDTH), persistent=is_dynamo)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(torch.cat([self.token, x - self.mean], 1) + self.positions)
        angles = torch.arange(float(TOKENS))[:, None] * self.frequencies
        query = self.query(x) * angles.cos() + x * angles.sin()
        y = functional.scaled_dot_product_attention(query[None], self.key(x)[None], x[None], self.mask)
        return y[0] * self.gain * self.temperature


def new_norms(is_dynamo: bool) -> nn.Module:
    """Its scales and its variance are equal, and so are its biases and its mean, so an export merges them."""
    # The dynamo exporter's file is stored without its notes on nodes, which alone tell two parameters apart.
    second = nn.Tanh() if is_dynamo else nn.LayerNorm(TOKENS - 1)
    return nn.Sequential(nn.BatchNorm1d(TOKENS - 1), nn.Linear(WIDTH, TOKENS - 1), second)


class Equals(nn.Module):  # type: ignore[misc, unused-ignore]
    """Has equal parameters, buffers and constants, zero biases, a layer that is called twice, and a tied weight."""

    def __init__(self, _: bool) -> None:
        super().__init__()
        # Its layers are copies of one, and the biases of their attention are zero.
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.twice, self.tied, self.rms = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.tied.weight = self.twice.weight
        self.plain = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.groups = nn.Sequential(nn.GroupNorm(1, TOKENS - 1), nn.Tanh(), nn.GroupNorm(1, TOKENS - 1))
        self.batch, self.convolution = nn.BatchNorm1d(TOKENS - 1), nn.Conv1d(TOKENS - 1, TOKENS - 1, 1)
        nn.init.zeros_(self.convolution.bias)
        self.first, self.second = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("ones", torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = self.twice(self.tied(self.twice(self.encoder(x).sin()).sin()).sin() + self.ones)
        x = self.convolution(self.batch(self.groups(self.plain(self.rms(x.sin()).sin()))))
        return ((x * self.first).sin() * self.second).exp() * 0.5


class Doubtful(nn.Module):  # type: ignore[misc, unused-ignore]
    """Has parameters that its export has lost all trace of, and a tied one that it has copied."""

    def __init__(self, _: bool) -> None:
        super().__init__()
        self.left, self.right = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.first, self.second = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.head = nn.Linear(WIDTH, TOKENS - 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.left(x).sin() + self.right(x).cos()
        x = (x * self.first.sigmoid()).sin() * self.second.sigmoid()
        return self.head(x + self.head.weight)


def case(name: str, build: Callable[[bool], nn.Module], is_dynamo: bool, has_calls: bool = False) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model, x = build(is_dynamo).eval(), torch.randn(1, TOKENS - 1, WIDTH)
    path = FOLDER / f"{name}.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=is_dynamo, external_data=False)
    exported = onnx.load(path)
    # The other notes hold stack traces, with the paths of this machine.
    for node in exported.graph.node:
        calls = [note for note in node.metadata_props if has_calls and note.key == "pkg.torch.onnx.fx_node"]
        node.ClearField("metadata_props")
        node.metadata_props.extend(calls)
    onnx.save(exported, path)

    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    after = model.state_dict() if has_calls else {}
    return {f"{name}/{key}": value.detach().clone() for key, value in (after | {"x": x, "y": model(x)}).items()}


if __name__ == "__main__":
    results = case("dynamo", Model, True) | case("torchscript", Model, False)
    results |= case("dynamo_norms", new_norms, True) | case("torchscript_norms", new_norms, False)
    results |= case("dynamo_equals", Equals, True, has_calls=True) | case(
        "dynamo_doubtful", Doubtful, True, has_calls=True
    )
    save_file(results, FOLDER / "onnx.safetensors", {"torch": str(torch.__version__)})
