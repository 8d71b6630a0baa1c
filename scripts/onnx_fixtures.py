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
    # Nothing in the dynamo exporter's file tells two merged parameters apart.
    second = nn.Tanh() if is_dynamo else nn.LayerNorm(TOKENS - 1)
    return nn.Sequential(nn.BatchNorm1d(TOKENS - 1), nn.Linear(WIDTH, TOKENS - 1), second)


def case(name: str, build: Callable[[bool], nn.Module], is_dynamo: bool) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model, x = build(is_dynamo).eval(), torch.randn(1, TOKENS - 1, WIDTH)
    path = FOLDER / f"{name}.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=is_dynamo, external_data=False)
    exported = onnx.load(path)
    # These hold stack traces, with the paths of this machine.
    for node in exported.graph.node:
        node.ClearField("metadata_props")
    onnx.save(exported, path)

    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    return {f"{name}/x": x, f"{name}/y": model(x).detach()}


if __name__ == "__main__":
    results = case("dynamo", Model, True) | case("torchscript", Model, False)
    results |= case("dynamo_norms", new_norms, True) | case("torchscript_norms", new_norms, False)
    save_file(results, FOLDER / "onnx.safetensors", {"torch": str(torch.__version__)})
