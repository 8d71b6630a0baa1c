#!/usr/bin/env python3
"""Writes what tests/gguf compares with: tiny GGUF files, and transformers' logits for their weights in f32.

usage: scripts/gguf_fixtures.py LLAMA_DEBUG
Needs gguf, safetensors, torch, transformers 5, and llama.cpp's program `llama-debug`, which must agree on each file.

Quantised blocks are random bytes, so that every bit of a block matters. The `gguf` package decodes them.
"""

import math
import shutil
import string
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

Json = dict[str, Any]
# Each is a tensor's bytes or floats, and its type.
Tensors = dict[str, tuple[np.ndarray, Type]]

FOLDER = Path(__file__).parent.parent / "tests/gguf/fixtures"
TOKENS = ["<unk>", "<s>", "</s>", *string.ascii_letters[:37]]
PROMPT = "thequickBrownFoxjumps"
IDS = torch.tensor([[TOKENS.index(letter) for letter in PROMPT]])
TEMPLATE = "{% for message in messages %}A{{ message.content }}B{% endfor %}"
SIZES = {"vocab_size": len(TOKENS), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SMALL_BLOCKS = [Type.Q4_0, Type.Q8_0, Type.Q5_0, Type.Q4_1, Type.Q5_1]
# The offsets of the f16 fields in a block.
HALVES = {Type.Q4_0: [0], Type.Q5_0: [0], Type.Q8_0: [0], Type.Q6_K: [208]}
HALVES |= {kind: [0, 2] for kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)}
# How far llama.cpp's logits may be off, as a share of the largest. It rounds activations to the weights' precision.
TOLERANCES = {"decoded": 2e-3, "stored": 0.1}


@dataclass
class Case:
    name: str
    architecture: str
    config: transformers.PreTrainedConfig
    # The matrices take these in turn.
    types: list[Type]
    settings: Json = field(default_factory=dict)
    factors: dict[str, list[float]] = field(default_factory=dict)
    tensors_per_file: int = 0


def swapped(tensor: torch.Tensor, axis: int, sizes: list[int], start: int = 0) -> torch.Tensor:
    """From `start` on, `axis` is seen as four axes of these `sizes`, and the middle two change places."""
    kept, rest = tensor.movedim(axis, 0).tensor_split([start])
    return torch.cat([kept, rest.unflatten(0, sizes).transpose(1, 2).flatten(0, 3)]).movedim(0, axis)


def rearranged(case: Case, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The elements of one of transformers' tensors, where llama.cpp's converter puts them."""
    config = case.config
    if case.architecture == "llama" and ("q_proj" in name or "k_proj" in name):
        return swapped(tensor, 0, [-1, 2, config.head_dim // 2, 1])
    if case.architecture == "gpt2" and ".c_" in name and tensor.ndim == 2:
        return tensor.T
    if "linear_attn" in name and ".norm." not in name:
        keys = config.linear_num_key_heads
        heads = [1, keys, config.linear_num_value_heads // keys, -1]
        start = 2 * keys * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
        return swapped(tensor.squeeze(), int("out_proj" in name), heads, start)
    return tensor


def converted(case: Case, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The values that the converter writes."""
    if name.endswith("A_log"):
        return -tensor.exp()
    counts_from_one = case.architecture in ("gemma3", "qwen35") and "linear_attn" not in name
    return tensor + 1 if counts_from_one and name.endswith("norm.weight") else tensor


def random_blocks(kind: Type, shape: torch.Size) -> np.ndarray:
    """Their weights have a deviation of about one over the root of a row's length."""
    if kind not in HALVES:
        return np.asarray(gguf.quantize((torch.randn(shape) / math.sqrt(shape[-1])).numpy(), kind))
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (shape.numel() // length, size), dtype=torch.uint8)
    halves = torch.randn(len(blocks), len(HALVES[kind]))

    def with_halves(scale: float) -> np.ndarray:
        for at, own in zip(HALVES[kind], halves.T, strict=True):
            blocks[:, at : at + 2] = (own * scale).half()[:, None].view(torch.uint8)
        return np.asarray(blocks.reshape(*shape[:-1], -1))

    return with_halves(1 / (gguf.dequantize(with_halves(1.0), kind).std() * math.sqrt(shape[-1])))


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Views of its weights, under the names that the converter looks up."""
    weights = {}
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                weights[name.replace("gate_up", part) + ".weight"] = half
        else:
            name = name.replace("experts.down_proj", "experts.down_proj.weight")
            weights[name.replace("dt_bias", "dt_proj.bias")] = weight
    return weights


def randomise(case: Case, model: torch.nn.Module) -> Tensors:
    """Gives the model new weights, and returns them as the file has them."""
    architecture = next(own for own, name in gguf.MODEL_ARCH_NAMES.items() if name == case.architecture)
    names = gguf.get_tensor_name_map(architecture, case.config.num_hidden_layers)
    tensors: Tensors = {}
    types = cycle(case.types)
    for name, weight in named_weights(model).items():
        spelling = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert spelling, name
        if weight.ndim == 1 or any(own in spelling for own in ("conv1d", "gate_inp", "position_embd")):
            # Slow decay, so that a recurrent state is felt long after.
            weight.copy_(torch.randn_like(weight) - 3 if "A_log" in name else weight + torch.randn_like(weight) * 0.3)
            tensors[spelling] = converted(case, name, rearranged(case, name, weight)).contiguous().numpy(), Type.F32
            continue
        kind = next(types)
        places = rearranged(case, name, torch.arange(weight.numel()).view(weight.shape))
        blocks = random_blocks(kind, places.shape)
        values = torch.empty(weight.numel())
        values[places] = torch.tensor(gguf.dequantize(blocks, kind))
        weight.copy_(values.view(weight.shape))
        tensors[spelling] = blocks, kind
    return tensors | {f"{name}.weight": (np.array(own, np.float32), Type.F32) for name, own in case.factors.items()}


def settings(case: Case) -> Json:
    config = case.config
    own = {"block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings}
    own |= {"embedding_length": config.hidden_size, "attention.head_count": config.num_attention_heads}
    if case.architecture == "gpt2":
        return own | case.settings
    own |= {"feed_forward_length": config.intermediate_size, "attention.head_count_kv": config.num_key_value_heads}
    own |= {"attention.layer_norm_rms_epsilon": config.rms_norm_eps}
    if width := getattr(config, "head_dim", None):
        own |= {"attention.key_length": width, "attention.value_length": width}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    return own | {"rope.freq_base": rope["rope_theta"]} | case.settings


def write(path: Path, case: Case, tensors: Tensors) -> Path:
    """Returns the first file."""
    writer = gguf.GGUFWriter(path, case.architecture, split_max_tensors=case.tensors_per_file)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in settings(case).items():
        adders[type(value)](f"{case.architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if "<" in own else gguf.TokenType.NORMAL for own in TOKENS])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(TEMPLATE)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.format_shard_names(path)[0])


def llama_cpp_logits(path: Path, prompt: str) -> torch.Tensor:
    """Those after the last token."""
    with TemporaryDirectory() as folder:
        options = ["--save-logits", "--logits-output-dir", folder, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        subprocess.run([sys.argv[1], "-m", path, "-p", prompt, "-t", "1", *options], check=True, capture_output=True)
        (logits,) = (own for own in Path(folder).glob("*.bin") if "tokens" not in own.name)
        return torch.tensor(np.fromfile(logits, np.float32))


def make(case: Case) -> torch.Tensor:
    """Writes the file, and returns its logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(case.config).eval()
    tensors = randomise(case, model)
    logits: torch.Tensor = model(IDS).logits.contiguous()
    with TemporaryDirectory() as folder:
        decoded: Tensors = {name: (gguf.dequantize(*own), Type.F32) for name, own in tensors.items()}
        paths = {"decoded": write(Path(folder) / "decoded.gguf", case, decoded)}
        paths["stored"] = write(FOLDER / f"{case.name}.gguf", case, tensors)
        for form, path in paths.items():
            # llama.cpp ignores Phi-3's window, which only the last token outgrows.
            wanted = logits[0, -2]
            error = (llama_cpp_logits(path, PROMPT[:-1]) - wanted).abs().max() / wanted.abs().max()
            print(f"{case.name}, {form}: llama.cpp is off by {error:.1e}")
            assert error < TOLERANCES[form]
    return logits


def llama() -> Case:
    """With biases, a head of its own and Llama 3's scaling."""
    rope: Json = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True, rope_parameters=rope)
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    factors = 100.0 ** (-torch.arange(4) / 4) / scaled
    return Case("llama", "llama", config, SMALL_BLOCKS, factors={"rope_freqs": factors.tolist()})


def floats() -> Case:
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    return Case("floats", "llama", config, [Type.F16, Type.BF16, Type.F32, Type.F16])


def superblocks() -> Case:
    """Two in each row, of a tied table too. The layers that make the hidden state have rows too short for them."""
    sizes = SIZES | {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, head_dim=8, tie_word_embeddings=True)
    types = [Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_K, Type.Q4_0, Type.Q4_K, Type.Q6_K, Type.Q4_0]
    return Case("superblocks", "llama", config, types)


def qwen2() -> Case:
    """In three files, with YaRN."""
    rope = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
    own = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}
    config = transformers.Qwen2Config(**SIZES, rope_parameters=rope)
    return Case("qwen2", "qwen2", config, SMALL_BLOCKS[::-1], own, tensors_per_file=6)


def qwen3() -> Case:
    config = transformers.Qwen3Config(**SIZES, head_dim=16, tie_word_embeddings=True)
    return Case("qwen3", "qwen3", config, [Type.Q5_0, Type.Q4_0])


def qwen3moe() -> Case:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    own = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
    return Case("qwen3moe", "qwen3moe", transformers.Qwen3MoeConfig(**SIZES, **experts), SMALL_BLOCKS, own)


def qwen35() -> Case:
    """With three value heads for each key head."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 16, "num_hidden_layers": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    layers = ["linear_attention", "full_attention"]
    config = transformers.Qwen3_5TextConfig(**SIZES | heads, layer_types=layers, rope_parameters=rope)
    own: Json = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
    own |= {"ssm.inner_size": 96, "full_attention_interval": 2}
    own |= {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
    return Case("qwen35", "qwen35", config, [Type.Q4_0, Type.Q5_1], own)


def phi3() -> Case:
    """With LongRoPE over half of each head. The prompt is past its short context."""
    short, long = [1.0, 1.5], [2.0, 7.0]
    rope: Json = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "rope_theta": 50.0}
    rope |= {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 18}
    config = transformers.Phi3Config(
        **SIZES, rope_parameters=rope, original_max_position_embeddings=18, sliding_window=20, pad_token_id=0
    )
    own: Json = {"attention.sliding_window": 20, "rope.dimension_count": 4, "rope.scaling.original_context_length": 18}
    own |= {"rope.scaling.attn_factor": math.sqrt(1 + math.log(128 / 18) / math.log(18))}
    return Case("phi3", "phi3", config, SMALL_BLOCKS, own, {"rope_factors_short": short, "rope_factors_long": long})


def gemma3() -> Case:
    """The sixth layer is the first without a window, and the only one whose positions are scaled."""
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}}
    rope |= {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    sizes = SIZES | {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.Gemma3TextConfig(
        **sizes, query_pre_attn_scalar=16, sliding_window=8, rope_parameters=rope, final_logit_softcapping=2.0
    )
    own = {"attention.sliding_window": 8, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return Case("gemma3", "gemma3", config, [Type.Q4_0], own | {"final_logit_softcapping": 2.0})


def gpt2() -> Case:
    config = transformers.GPT2Config(vocab_size=len(TOKENS), n_positions=32, n_embd=32, n_layer=1, n_head=4, n_inner=64)
    own = {"feed_forward_length": 64, "attention.layer_norm_epsilon": 1e-5}
    return Case("gpt2", "gpt2", config, [Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.F16, Type.Q4_1], own)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    cases = [own() for own in (llama, floats, superblocks, qwen2, qwen3, qwen3moe, qwen35, phi3, gemma3, gpt2)]
    save_file({case.name: make(case) for case in cases} | {"input_ids": IDS}, FOLDER / "answers.safetensors")
