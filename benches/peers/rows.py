"""The rows of `gradloom bench`, as a PyTorch user writes them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Workload = tuple[Callable[..., object], list[Tensor]]
Shape = tuple[int, ...]


class Function(nn.Module):  # type: ignore[misc, unused-ignore]
    """A function as a module, for exporters. They find its weights in `used`."""

    def __init__(self, function: Callable[..., object], *used: nn.Module) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(used)

    def forward(self, *inputs: Tensor) -> object:
        return self.function(*inputs)


def on(function: Callable[..., object], *shapes: Shape, dtype: torch.dtype = torch.float32) -> Callable[[], Workload]:
    """A function on normal inputs, which are made when the row runs."""
    return lambda: (function, [torch.randn(shape, dtype=dtype) for shape in shapes])


def gemm(rows: int, columns: int, depth: int, dtype: torch.dtype = torch.float32) -> Callable[[], Workload]:
    return on(torch.matmul, (rows, depth), (depth, columns), dtype=dtype)


def chain(rows: int, columns: int) -> Callable[[], Workload]:
    return on(lambda x, w, c: functional.gelu(x * w + c) * x.sigmoid() + x, (rows, columns), (columns,), (columns,))


def softmax(*shape: int) -> Callable[[], Workload]:
    return on(lambda x: x.softmax(-1), shape)


def layer_norm(rows: int, columns: int) -> Callable[[], Workload]:
    return on(lambda x, w, b: functional.layer_norm(x, w.shape, w, b), (rows, columns), (columns,), (columns,))


def depthwise(*shape: int) -> Callable[[], Workload]:
    return on(partial(functional.conv2d, padding=1, groups=shape[1]), shape, (shape[1], 1, 3, 3))


def depthwise_gradients(*shape: int) -> Callable[[], Workload]:
    """Both gradients of 7x7 filters, by the one call that autograd makes, without the convolution itself."""
    channels = shape[1]

    def gradients(x: Tensor, filters: Tensor, cotangent: Tensor) -> object:
        placement = {"stride": [1, 1], "padding": [3, 3], "dilation": [1, 1], "output_padding": [0, 0]}
        wanted = [True, True, False]
        return torch.ops.aten.convolution_backward(
            cotangent, x, filters, None, **placement, transposed=False, groups=channels, output_mask=wanted
        )[:2]

    return on(gradients, shape, (channels, 1, 7, 7), shape)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def attention(*shape: int, dtype: torch.dtype = torch.float32) -> Callable[[], Workload]:
    return on(attend, shape, shape, shape, dtype=dtype)


def attention_gradients(*shape: int) -> Callable[[], Workload]:
    return on(lambda q, k, v, cotangent: torch.func.vjp(attend, q, k, v)[1](cotangent)[0], shape, shape, shape, shape)


def minilm(batch: int, length: int) -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_attention_heads=12, intermediate_size=1536, num_hidden_layers=6)
    model: nn.Module = BertModel(config, add_pooling_layer=False).eval()
    encode = Function(lambda ids: model(ids).last_hidden_state, model).eval()
    return encode, [torch.randint(config.vocab_size, (batch, length))]


def deberta(length: int) -> Workload:
    from transformers import DebertaV2Config, DebertaV2Model

    config = DebertaV2Config(
        hidden_size=384,
        num_attention_heads=6,
        intermediate_size=1536,
        num_hidden_layers=12,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    model: nn.Module = DebertaV2Model(config).eval()
    encode = Function(lambda ids: model(ids).last_hidden_state, model).eval()
    return encode, [torch.randint(config.vocab_size, (1, length))]


def smollm2_decode() -> Workload:
    """One greedy step over a cache of fixed size, which a CUDA graph can capture. Positions go from 32 to 95."""
    width, inner, groups, head, capacity = 576, 1536, 3, 64, 128
    shapes: list[tuple[int, ...]] = [(width, width), (groups * head, width), (groups * head, width), (width, width)]
    shapes += [(inner, width), (inner, width), (width, inner), (2, width), (2, groups, capacity, head)]
    layers = [[torch.randn(shape) * 0.02 for shape in shapes] for _ in range(30)]
    words, last_norm = torch.randn(49152, width) * 0.02, torch.ones(width)
    frequencies, places = 1e4 ** -(torch.arange(0, head, 2) / head), torch.arange(capacity)

    def step(token: Tensor, position: Tensor) -> Tensor:
        angles, mask, x = (position * frequencies).repeat(2), (places <= position)[None], words[token]
        cos, sin = angles.cos(), angles.sin()

        def turned(y: Tensor) -> Tensor:
            return y * cos + torch.cat([-y[..., head // 2 :], y[..., : head // 2]], -1) * sin

        for *projections, mix, gate, widen, narrow, norms, cache in layers:
            normed = functional.rms_norm(x, (width,), norms[0], 1e-5)
            q, k, v = (functional.linear(normed, weight).view(1, -1, 1, head) for weight in projections)
            cache.index_copy_(2, position, torch.cat([turned(k), v]))
            attended = functional.scaled_dot_product_attention(turned(q), cache[:1], cache[1:], mask, enable_gqa=True)
            x = x + functional.linear(attended.reshape(1, width), mix)
            normed = functional.rms_norm(x, (width,), norms[1], 1e-5)
            gated = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, widen)
            x = x + functional.linear(gated, narrow)
        position.copy_((position - 31) % 64 + 32)
        return token.copy_(functional.linear(functional.rms_norm(x, (width,), last_norm, 1e-5), words).argmax(-1))

    return step, [torch.tensor([0]), torch.tensor([32])]


def resnet18(batch: int) -> Workload:
    from torchvision import models

    return models.resnet18().eval(), [torch.randn(batch, 3, 224, 224)]


class Training:
    """A step of an optimiser. `torch.compile` takes its `loss`, and derives the backward pass."""

    def __init__(self, loss: Callable[..., Tensor], optimiser: torch.optim.Optimizer) -> None:
        self.loss, self.optimiser = loss, optimiser

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        with torch.enable_grad():
            loss = self.loss(*inputs)
            torch.autograd.backward(loss)
        self.optimiser.step()
        return loss.detach()


def autocast(device: str, enabled: bool) -> torch.autocast:
    """Products in bf16, which is PyTorch's match for `relaxed`. A CUDA graph forbids the cache of cast weights."""
    return torch.autocast(device, torch.bfloat16, enabled, cache_enabled=False)


def gpt2_train(*shape: int, is_relaxed: bool = False) -> Workload:
    """A step of GPT-2 124M with no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)).train()

    def loss(ids: Tensor, labels: Tensor) -> Tensor:
        with autocast(ids.device.type, is_relaxed):
            return functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten())

    step = Training(loss, torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True))
    return step, [torch.randint(50257, shape), torch.randint(50257, shape)]


def scatter_add(count: int) -> Workload:
    inputs = [torch.randn(count), torch.randint(count, (count,)), torch.randn(count)]
    return lambda x, places, updates: x.scatter_add(0, places, updates), inputs


def cholesky(*size: int) -> Workload:
    """The form that leaves its verdict on the device, as Gradloom's does, and so can be part of a CUDA graph."""
    side = size[-1]
    noise = (2 * torch.rand(*size, side) - 1).tril(-1)
    return torch.linalg.cholesky_ex, [noise + noise.mT + side * torch.eye(side)]


def embedding_step(rows: int, columns: int, count: int) -> Workload:
    """SGD on the mean square of the rows that are read. The chance of an id falls as one over its rank."""
    table = nn.Embedding(rows, columns)
    step = Training(lambda ids: table(ids).square().mean(), torch.optim.SGD(table.parameters(), 0.1, fused=True))
    return step, [(rows ** torch.rand(count, dtype=torch.float64)).long() - 1]


ROWS: dict[str, Callable[[], Workload]] = {
    "copy": on(torch.clone, (32768, 4096)),
    "gemm_f32_4096": gemm(4096, 4096, 4096),
    "gemm_f32_1024": gemm(1024, 1024, 1024),
    "gemm_f32_4097x4095x4093": gemm(4097, 4095, 4093),
    "gemm_f32_16x8192x4096": gemm(16, 8192, 4096),
    "gemm_f32_batched_64x512": on(torch.matmul, (64, 512, 512), (64, 512, 512)),
    "gemm_f32_transposed_4096": on(lambda a, b: a.T @ b.T, (4096, 4096), (4096, 4096)),
    "gemm_f16_4096": gemm(4096, 4096, 4096, torch.float16),
    "gemm_f16_4097x4095x4093": gemm(4097, 4095, 4093, torch.float16),
    "chain_16384x4096": chain(16384, 4096),
    "chain_16383x4095": chain(16383, 4095),
    "transpose_8192x8192": on(lambda x: x.T.contiguous(), (8192, 8192)),
    "softmax_16384x4096": softmax(16384, 4096),
    "softmax_1048576x50": softmax(1048576, 50),
    "softmax_1024x50257": softmax(1024, 50257),
    "layernorm_16384x4096": layer_norm(16384, 4096),
    "layernorm_131072x384": layer_norm(131072, 384),
    "layernorm_65535x1001": layer_norm(65535, 1001),
    "sum_columns_16384x4096": on(lambda x: x.sum(0), (16384, 4096)),
    "depthwise_32x144x56x56": depthwise(32, 144, 56, 56),
    "depthwise_gradients_32x96x56x56": depthwise_gradients(32, 96, 56, 56),
    "attention_f32_8x12x1024x64": attention(8, 12, 1024, 64),
    "attention_f32_4x16x1001x80": attention(4, 16, 1001, 80),
    "attention_f16_8x12x1024x64": attention(8, 12, 1024, 64, dtype=torch.float16),
    "attention_gradients_8x12x1024x64": attention_gradients(8, 12, 1024, 64),
    "scatter_add_4m": partial(scatter_add, 4_000_000),
    "embedding_step_2mx32": partial(embedding_step, 2_000_000, 32, 500_000),
    "top_k_64x151936": on(lambda x: x.topk(50), (64, 151936)),
    "sort_16m": on(lambda x: x.sort(stable=True), (16_000_000,)),
    "cholesky_2048": partial(cholesky, 2048),
    "cholesky_4096x32": partial(cholesky, 4096, 32),
    "fft_1024x4096": on(torch.fft.rfft, (1024, 4096)),
    "minilm_1x128": partial(minilm, 1, 128),
    "minilm_64x128": partial(minilm, 64, 128),
    "deberta_v3_xsmall_40": partial(deberta, 40),
    "deberta_v3_xsmall_128": partial(deberta, 128),
    "deberta_v3_xsmall_256": partial(deberta, 256),
    "smollm2_decode": smollm2_decode,
    "resnet18_32": partial(resnet18, 32),
    "gpt2_train_8x512": partial(gpt2_train, 8, 512),
    "gpt2_train_8x512_relaxed": partial(gpt2_train, 8, 512, is_relaxed=True),
}
