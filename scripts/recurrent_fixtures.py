#!/usr/bin/env python3
"""Writes what tests/training/recurrent.rs compares with: PyTorch's LSTM and GRU, their results and their gradients.

Needs safetensors and torch.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

FOLDER = Path(__file__).parent.parent / "tests/training/fixtures"
INPUTS, HIDDEN, STEPS = 2, 3, 4
# Unsorted, and with both a whole sequence and a single step.
LENGTHS = torch.tensor([2, STEPS, 1])


def case(layer: nn.RNNBase, is_padded: bool) -> dict[str, Tensor]:
    """A padded case also starts from a given state. The gradients are those of the sum of the results' sines."""
    is_lstm = isinstance(layer, nn.LSTM)
    parts = ["hidden", "cell"] if is_lstm else ["hidden"]
    inputs = {"x": torch.randn(len(LENGTHS), STEPS, INPUTS, requires_grad=True)}
    if is_padded:
        shape = (layer.num_layers * (1 + layer.bidirectional), len(LENGTHS), HIDDEN)
        start = tuple(torch.randn(shape, requires_grad=True) for _ in parts)
        packed = pack_padded_sequence(inputs["x"], LENGTHS, batch_first=True, enforce_sorted=False)
        packed, last = layer(packed, start if is_lstm else start[0])
        outputs, _ = pad_packed_sequence(packed, batch_first=True)
        inputs |= {f"first_{part}": tensor for part, tensor in zip(parts, start, strict=True)}
    else:
        outputs, last = layer(inputs["x"])
    results = {"outputs": outputs} | dict(zip(parts, last if is_lstm else [last], strict=True))
    torch.cat([result.flatten() for result in results.values()]).sin().sum().backward()
    gradients = {f"gradient/{name}": one.grad for name, one in [*layer.named_parameters(), *inputs.items()]}
    return inputs | results | gradients | ({"lengths": LENGTHS.clone()} if is_padded else {})


def main() -> None:
    torch.manual_seed(0)
    layers = nn.ModuleDict()
    results: dict[str, Tensor] = {}
    for name, kind in [("lstm", nn.LSTM), ("gru", nn.GRU)]:
        layers[f"plain_{name}"] = kind(INPUTS, HIDDEN, batch_first=True, bias=False)
        layers[f"stacked_{name}"] = kind(INPUTS, HIDDEN, 2, batch_first=True, bidirectional=True)
    for name, layer in layers.items():
        tensors = case(layer, is_padded=layer.bidirectional)
        results |= {f"{name}/{part}": tensor.detach().contiguous() for part, tensor in tensors.items()}
    save_file(layers.state_dict(), FOLDER / "recurrent.safetensors")
    save_file(results, FOLDER / "recurrent_results.safetensors", {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
