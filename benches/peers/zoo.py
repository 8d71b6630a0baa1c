"""Programs of many kinds, none of which Gradloom's own benchmarks contain, in PyTorch with seeded weights.

Each takes its inputs by position and gives one float tensor. `race.py` times them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional


class Program(NamedTuple):
    module: nn.Module
    inputs: tuple[Tensor, ...]


class HiddenStates(nn.Module):  # type: ignore[misc, unused-ignore]
    """The last hidden state of a transformers model, whose inputs have these names."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: Tensor) -> Tensor:
        states: Tensor = self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state
        return states


def double_convolution(channels: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (channels, outputs):
        layers += [nn.Conv2d(inputs, outputs, kernel_size=3, padding=1), nn.GroupNorm(32, outputs), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc, unused-ignore]
    """As in diffusion models: three resolutions with skips, group norms, and self-attention at the coarsest."""

    def __init__(self) -> None:
        super().__init__()
        self.encode_fine = double_convolution(4, 128)
        self.encode_medium = double_convolution(128, 256)
        self.encode_coarse = double_convolution(256, 512)
        self.attention = nn.MultiheadAttention(512, num_heads=8, batch_first=True)
        self.decode_medium = double_convolution(512 + 256, 256)
        self.decode_fine = double_convolution(256 + 128, 128)
        self.head = nn.Conv2d(128, 4, kernel_size=1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.encode_fine(image)
        medium = self.encode_medium(functional.avg_pool2d(fine, 2))
        coarse = self.encode_coarse(functional.avg_pool2d(medium, 2))

        pixels = coarse.flatten(2).mT
        attended, _ = self.attention(pixels, pixels, pixels, need_weights=False)
        coarse = coarse + attended.mT.reshape_as(coarse)

        enlarged = functional.interpolate(coarse, scale_factor=2.0, mode="nearest")
        medium = self.decode_medium(torch.cat([enlarged, medium], dim=1))
        enlarged = functional.interpolate(medium, scale_factor=2.0, mode="bilinear")
        result: Tensor = self.head(self.decode_fine(torch.cat([enlarged, fine], dim=1)))
        return result


class Recurrent(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, sequences: Tensor) -> Tensor:
        states: Tensor = self.layers(sequences)[0]
        return states


class MessagePassing(nn.Module):  # type: ignore[misc, unused-ignore]
    """In each of two rounds, a node sums the features that its edges bring, and applies a layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, features: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        for layer in self.rounds:
            messages = features[senders]
            sums = torch.zeros_like(features).scatter_add(0, receivers.unsqueeze(1).expand_as(messages), messages)
            features = functional.relu(layer(sums))
        return features


class Heat(nn.Module):  # type: ignore[misc, unused-ignore]
    """Explicit steps of the heat equation on a plate with cold edges, and a learnt diffusivity at each point."""

    def __init__(self, side: int, steps: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.randn(side, side))
        self.steps = steps

    def forward(self, plate: Tensor) -> Tensor:
        for _ in range(self.steps):
            framed = functional.pad(plate, [1, 1, 1, 1])
            neighbours = framed[:-2, 1:-1] + framed[2:, 1:-1] + framed[1:-1, :-2] + framed[1:-1, 2:]
            plate = plate + 0.2 * torch.sigmoid(self.logits) * (neighbours - 4 * plate)
        return plate


def classifier(architecture: str, images: int) -> Program:
    return Program(torchvision.models.get_model(architecture), (torch.randn(images, 3, 224, 224),))


def on_tokens(model: nn.Module, sequences: int, length: int) -> Program:
    ids = torch.randint(30_000, (sequences, length))
    return Program(HiddenStates(model, "input_ids", "attention_mask"), (ids, torch.ones_like(ids)))


def from_config(kind: str, **settings: int) -> nn.Module:
    model: nn.Module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    return model


def llama() -> Program:
    model = from_config(
        "llama",
        num_hidden_layers=4,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    return on_tokens(model, sequences=4, length=1024)


def whisper_encoder() -> Program:
    encoder = from_config("whisper").get_submodule("encoder")
    return Program(HiddenStates(encoder, "input_features"), (torch.randn(4, 80, 3000),))


def recurrent(kind: type[nn.LSTM | nn.GRU], width: int, is_bidirectional: bool) -> Program:
    layers = kind(input_size=256, hidden_size=width, num_layers=2, batch_first=True, bidirectional=is_bidirectional)
    return Program(Recurrent(layers), (torch.randn(32, 256, 256),))


def graph_network(nodes: int = 100_000, edges: int = 1_000_000, width: int = 64) -> Program:
    senders = torch.randint(nodes, (edges,))
    receivers = torch.randint(nodes, (edges,))
    return Program(MessagePassing(width), (torch.randn(nodes, width), senders, receivers))


ON_GPU: dict[str, Callable[[], Program]] = {
    "resnet50_1": lambda: classifier("resnet50", images=1),
    "mobilenet_v3_64": lambda: classifier("mobilenet_v3_large", images=64),
    "convnext_t_32": lambda: classifier("convnext_tiny", images=32),
    "swin_t_32": lambda: classifier("swin_t", images=32),
    "unet_8": lambda: Program(UNet(), (torch.randn(8, 4, 64, 64),)),
    "whisper_encoder_4": whisper_encoder,
    "bert_base_8x512": lambda: on_tokens(from_config("bert"), sequences=8, length=512),
    "llama_4x1024": llama,
    "lstm_32x256": lambda: recurrent(nn.LSTM, width=512, is_bidirectional=False),
    "graph_network": graph_network,
    "heat_100": lambda: Program(Heat(side=1024, steps=100), (torch.randn(1024, 1024),)),
}
ON_CPU: dict[str, Callable[[], Program]] = {
    "resnet50_1": ON_GPU["resnet50_1"],
    "mobilenet_v3_1": lambda: classifier("mobilenet_v3_large", images=1),
    "convnext_t_1": lambda: classifier("convnext_tiny", images=1),
}
# Raced only when named, so that they stay out of the means.
OTHERS: dict[str, Callable[[], Program]] = {
    "bidirectional_gru_32x256": lambda: recurrent(nn.GRU, width=256, is_bidirectional=True),
}
PROGRAMS = ON_GPU | ON_CPU | OTHERS

# A weight that starts at zero or one could be folded away, or hide a mistake, so each gets this much noise.
NOISE = 0.003


def build(name: str) -> Program:
    """The same weights and inputs on every call, with dropout off and batch norms at their running statistics."""
    torch.manual_seed(0)
    program = PROGRAMS[name]()
    with torch.no_grad():
        for weight in program.module.parameters():
            weight.add_(torch.randn_like(weight), alpha=NOISE)
    program.module.eval()
    return program
