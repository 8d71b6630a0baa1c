#!/usr/bin/env python3
"""Writes what tests/training compares with: PyTorch's state dicts, and the inputs and results of each case.

Needs safetensors, torch and transformers.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file, save_model
from torch import Tensor, nn, optim
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding, apply_rotary_pos_emb

Tensors = dict[str, Tensor]

FOLDER = Path(__file__).parent.parent / "tests/training/fixtures"
STEPS = 20
# Step n takes batch n % BATCHES.
BATCHES = 3


def stored(name: str, model: nn.Module) -> nn.Module:
    """The model, moved off its ones and zeros so that each tensor matters, and saved."""
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
    save_model(model, str(FOLDER / f"{name}.safetensors"))
    return model


def train(
    optimiser: optim.Optimizer,
    loss_of: Callable[[int], Tensor],
    clip: float = math.inf,
    accumulate: int = 1,
    schedule: Callable[[optim.Optimizer], optim.lr_scheduler.LRScheduler] | None = None,
) -> Tensor:
    scheduler, losses = schedule(optimiser) if schedule else None, []
    for step in range(STEPS):
        losses.append(loss_of(step % BATCHES))
        (losses[-1] / accumulate).backward()
        if (step + 1) % accumulate == 0:
            nn.utils.clip_grad_norm_([one for group in optimiser.param_groups for one in group["params"]], clip)
            optimiser.step()
            optimiser.zero_grad()
            if scheduler:
                scheduler.step()
    return torch.stack(losses)


def gpt2() -> Tensors:
    config = GPT2Config(vocab_size=32, n_positions=12, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    # Evaluation turns off dropout, whose random numbers are not Gradloom's.
    model = stored("gpt2", GPT2LMHeadModel(config).eval())
    tokens = torch.randint(32, (BATCHES, 4, 13))
    x, y = tokens[..., :-1], tokens[..., 1:]
    optimiser = optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    return {"x": x, "y": y, "losses": train(optimiser, lambda n: functional.cross_entropy(model(x[n]).logits.mT, y[n]))}


def cnn() -> Tensors:
    first = [nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2)]
    model = stored("cnn", nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, 5)))
    x, y = torch.randn(BATCHES, 6, 2, 8, 8), torch.randint(5, (BATCHES, 6))
    losses = train(optim.AdamW(model.parameters(), 1e-2), lambda n: functional.cross_entropy(model(x[n]), y[n]))
    return {"x": x, "y": y, "losses": losses, "inference": model.eval()(x[0])}


def optimisers() -> Tensors:
    model = stored("linear", nn.Linear(4, 3))
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    x, y, both, rates = (
        torch.randn(BATCHES, 5, 4),
        torch.randn(BATCHES, 5, 3),
        [*model.parameters()],
        optim.lr_scheduler,
    )

    def loss(n: int) -> Tensor:
        return functional.mse_loss(model(x[n]), y[n])

    def warm_cosine(optimiser: optim.Optimizer) -> optim.lr_scheduler.LRScheduler:
        parts = [rates.LinearLR(optimiser, 1 / 4, 1.0, 3), rates.CosineAnnealingLR(optimiser, STEPS - 4, 0.01)]
        return rates.SequentialLR(optimiser, parts, [4])

    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    cases: dict[str, Callable[[], Tensor]] = {
        "sgd": lambda: train(optim.SGD(both, 0.1), loss),
        "momentum": lambda: train(optim.SGD(both, 0.1, momentum=0.9, weight_decay=0.1), loss),
        "nesterov": lambda: train(optim.SGD(both, 0.1, momentum=0.8, nesterov=True), loss),
        "adam": lambda: train(optim.Adam(both, 0.05, betas=(0.8, 0.95), eps=1e-2, weight_decay=0.1), loss),
        "decay_where": lambda: train(optim.AdamW(groups, 0.05, weight_decay=0.5), loss),
        "clip": lambda: train(optim.SGD(both, 0.1), loss, clip=1.0),
        "linear": lambda: train(optim.SGD(both, 0.2), loss, schedule=lambda own: rates.LinearLR(own, 1.0, 0.1, 12)),
        "warm_cosine": lambda: train(optim.SGD(both, 0.2), loss, schedule=warm_cosine),
        "accumulate": lambda: train(optim.AdamW(both, 0.1), loss, 0.5, 2, lambda own: rates.StepLR(own, 3, 0.5)),
    }
    results = {"x": x, "y": y}
    for name, case in cases.items():
        model.load_state_dict(start)
        results[f"{name}/losses"] = case()
        results |= {f"{name}/{part}": tensor.clone() for part, tensor in model.state_dict().items()}
    return results


def turned(x: Tensor, width: int, first: int) -> Tensor:
    """[batch, heads, length, features], with `width` features turned as Llama turns them at positions from `first`."""
    config = LlamaConfig(head_dim=width, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    angles = LlamaRotaryEmbedding(config)(x, first + torch.arange(x.shape[2])[None])
    return torch.cat([apply_rotary_pos_emb(x[..., :width], x[..., :width], *angles)[0], x[..., width:]], -1)


def rotary_attention(layer: nn.MultiheadAttention, x: Tensor) -> Tensor:
    projected = functional.linear(x, layer.in_proj_weight, layer.in_proj_bias)
    query, key, value = projected.unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(turned(query, 4, 0), turned(key, 4, 0), value)
    return layer.out_proj(attended.transpose(1, 2).flatten(2))


def layers() -> Tensors:
    modules = {
        "linear": nn.Linear(8, 3),
        "embedding": nn.Embedding(8, 4),
        "convolution_1d": nn.Conv1d(5, 2, 3, dilation=2),
        "convolution_2d": nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2),
        "layer_norm": nn.LayerNorm(8, eps=0.1),
        "rms_norm": nn.RMSNorm(8, eps=1e-5),
        "group_norm": nn.GroupNorm(2, 4),
        "batch_norm": nn.BatchNorm1d(5, momentum=0.3),
        "attention": nn.MultiheadAttention(8, 2, batch_first=True),
        "block": nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True),
        "norms_last": nn.TransformerEncoderLayer(8, 2, 12, 0.0, "relu", batch_first=True),
    }
    model = stored("layers", nn.ModuleDict(modules))
    x, images = torch.randn(2, 5, 8, requires_grad=True), torch.randn(3, 4, 5, 5, requires_grad=True)
    memory, targets, ids = torch.randn(2, 3, 8), torch.rand(2, 5, 8), torch.randint(8, (2, 5))
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    results = {
        **{name: model[name](x) for name in ["linear", "convolution_1d", "layer_norm", "rms_norm", "norms_last"]},
        **{name: model[name](images) for name in ["convolution_2d", "group_norm"]},
        "embedding": model.embedding(ids),
        "batch_norm": model.batch_norm(x) + model.batch_norm(targets),
        "attention": model.attention(x, x, x, attn_mask=later)[0],
        "across": model.attention(x, memory, memory)[0],
        "rotary_attention": rotary_attention(model.attention, x),
        "rotary": turned(x[:, None], 6, 7)[:, 0],
        "block": model.block(x, later),
        "cross_entropy": functional.cross_entropy(x.mT, ids.where(ids > 2, -100)),
        "binary_cross_entropy": functional.binary_cross_entropy_with_logits(x, targets),
        "squared_error": functional.mse_loss(x, targets),
        "absolute_error": functional.l1_loss(x, targets),
        "huber": functional.huber_loss(x, targets, delta=0.7),
    }
    torch.cat([result.flatten() for result in results.values()]).sin().sum().backward()
    results |= {f"gradient/{name}": one.grad for name, one in [*model.named_parameters(), ("x", x), ("images", images)]}
    inputs = {"x": x, "images": images, "memory": memory, "targets": targets, "ids": ids}
    return inputs | results | dict(model.named_buffers())


def main() -> None:
    results: Tensors = {}
    for case in [gpt2, cnn, optimisers, layers]:
        torch.manual_seed(0)
        results |= {f"{case.__name__}/{name}": tensor.detach().contiguous() for name, tensor in case().items()}
    save_file(results, FOLDER / "results.safetensors", {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
