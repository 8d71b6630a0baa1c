#!/usr/bin/env python3
"""Writes what tests/models compares with: tiny random checkpoints, each with transformers' answer in f32.

Needs safetensors, torch and transformers 5.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import PreTrainedModel

Tensors = dict[str, torch.Tensor]

FOLDER = Path(__file__).parent.parent / "tests/models/fixtures"
VOCABULARY = 40
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4}
DECODER = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048}
HYBRID = DECODER | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
NARROW = DECODER | {"hidden_size": 16, "intermediate_size": 12}
ENCODER = SIZES | {"num_hidden_layers": 2, "relative_attention": True}


def randomised(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Weights far larger than an untrained model's, so that every one matters, and exact in `dtype`."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # Slow decay, so that a state is felt long after.
            weight.copy_(torch.randn_like(weight) - 3)
        else:
            weight.add_(torch.randn_like(weight) * 0.2)
        weight.copy_(weight.to(dtype))
    return model.eval()


def answer(folder: Path, model: PreTrainedModel, has_types: bool = False) -> None:
    """The second sequence is padded."""
    ids = torch.randint(VOCABULARY, (2, 21))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(21) < torch.tensor([[21], [14]])).long()}
    if has_types:
        inputs["token_type_ids"] = torch.randint(2, ids.shape)
    save_file(inputs | {"expected": model(**inputs)[0].contiguous()}, folder / "answer.safetensors")


def fresh(name: str) -> Path:
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir()
    return FOLDER / name


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")


def saved(name: str, model: PreTrainedModel, dtype: torch.dtype, shard: str = "1GB", has_types: bool = False) -> Path:
    folder = fresh(name)
    answer(folder, randomised(model, dtype), has_types)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder


def packed(nibbles: torch.Tensor) -> torch.Tensor:
    """Eight rows to a word, the first in the lowest bits."""
    rows = torch.nn.functional.pad(nibbles, (0, 0, 0, -len(nibbles) % 8)).unflatten(0, (-1, 8))
    return (rows << 4 * torch.arange(8)[:, None]).sum(1).int()


def quantised(name: str, model: PreTrainedModel, settings: dict[str, Any], spared: str) -> None:
    """Every linear layer but the `spared` gets random nibbles, and the answer is for their values in f32."""
    folder, tensors = fresh(name), Tensors()
    randomised(model, torch.float16)
    for path, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear | transformers.Conv1D) or spared in path:
            continue
        weight = layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight
        inputs, outputs = weight.shape
        group = settings["group_size"] if settings["group_size"] > 0 else inputs
        groups = (torch.randperm(inputs) if settings["desc_act"] else torch.arange(inputs)) // group
        nibbles, zeros = torch.randint(16, (inputs, outputs)), torch.randint(16, (-(-inputs // group), outputs))
        scales = (torch.randn(zeros.shape) * 0.03).half()
        weight.copy_((nibbles - zeros[groups]) * scales[groups].float())
        stored = (zeros - 1) % 16 if settings["checkpoint_format"] == "gptq" else zeros
        parts = {"qweight": packed(nibbles), "qzeros": packed(stored.T).T, "scales": scales, "g_idx": groups.int()}
        tensors |= {f"{path}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    answer(folder, model)
    for path, weight in model.named_parameters():
        if path.replace(".weight", ".qweight") not in tensors:
            tensors[path] = weight.half()
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "sym": False} | settings
    write_json(folder / "config.json", model.config.to_diff_dict() | {"quantization_config": settings})


def llama() -> None:
    """Sharded, tied, with biases, and with the rotary settings as transformers 4 wrote them."""
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    old = {"rope_theta": 100.0, "rope_scaling": scaling | {"original_max_position_embeddings": 32}}
    settings = DECODER | old | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**json.loads(json.dumps(settings)))
    folder = saved("llama", transformers.LlamaForCausalLM(config), torch.bfloat16, shard="20KB")
    write_json(folder / "config.json", {"model_type": "llama", "torch_dtype": "bfloat16"} | settings)


def qwen() -> None:
    yarn = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 512}
    qwen2 = transformers.Qwen2Config(**DECODER, rope_parameters=yarn)
    saved("qwen2", transformers.Qwen2ForCausalLM(qwen2), torch.float16)

    linear = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}
    qwen3 = transformers.Qwen3Config(**DECODER, head_dim=12, rope_parameters=linear)
    saved("qwen3", transformers.Qwen3ForCausalLM(qwen3), torch.bfloat16)

    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"patch_size": 1, "num_position_embeddings": 4}
    whole = transformers.Qwen3_5Config(
        text_config=HYBRID | {"rope_parameters": rope}, vision_config=vision, tie_word_embeddings=True
    )
    saved("qwen3_5", transformers.Qwen3_5ForConditionalGeneration(whole), torch.bfloat16)

    text = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**HYBRID))
    quantised("qwen3_5_int4", text, {"checkpoint_format": "gptq", "group_size": 16, "desc_act": True}, "in_proj_a")


def windows() -> None:
    """Each window is far shorter than the answer's sequences, but reaches from the padding to a token."""
    mistral = transformers.MistralConfig(**NARROW, head_dim=6, sliding_window=8)
    saved("mistral", transformers.MistralForCausalLM(mistral), torch.bfloat16)

    qwen3 = transformers.Qwen3Config(
        **NARROW, head_dim=4, use_sliding_window=True, sliding_window=9, max_window_layers=1
    )
    folder = saved("qwen3_sliding", transformers.Qwen3ForCausalLM(qwen3), torch.bfloat16)
    write_json(folder / "config.json", qwen3.to_diff_dict() | {"layer_types": None})


def phi3() -> None:
    """With LongRoPE as the first configs name it, over half of each head. The answer is past its short context."""
    scaling = {"type": "su", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
    settings: dict[str, Any] = NARROW | {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 8,
        "pad_token_id": 0,
    }
    settings |= {"original_max_position_embeddings": 18, "partial_rotary_factor": 0.5, "rope_theta": 50.0}
    config = transformers.Phi3Config(**settings, rope_scaling=scaling | {"original_max_position_embeddings": 18})
    folder = saved("phi3", transformers.Phi3ForCausalLM(config), torch.bfloat16)
    write_json(folder / "config.json", {"model_type": "phi3", "rope_scaling": scaling} | settings)


def gemma3() -> None:
    """A text model, and an untied multimodal one with its settings as transformers 4 wrote them."""
    text: dict[str, Any] = NARROW | {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 3}
    config = transformers.Gemma3TextConfig(
        **text, layer_types=["full_attention", "sliding_attention"], final_logit_softcapping=2.0, attention_bias=True
    )
    saved("gemma3_text", transformers.Gemma3ForCausalLM(config), torch.bfloat16)

    text |= {"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 20.0}
    old = text | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0}
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}
    vision |= {"image_size": 2, "patch_size": 1, "vision_use_head": False}
    settings = {"text_config": old, "vision_config": vision, "mm_tokens_per_image": 1, "tie_word_embeddings": False}
    whole = transformers.Gemma3Config(**json.loads(json.dumps(settings)))
    folder = saved("gemma3", transformers.Gemma3ForConditionalGeneration(whole), torch.bfloat16)
    write_json(folder / "config.json", {"model_type": "gemma3"} | settings)


def experts() -> None:
    """Each expert has its own tensors, as in a saved model. Only the second of four layers has any."""
    settings = NARROW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    settings |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(**settings, use_sliding_window=True, sliding_window=8)
    saved("qwen3_moe", transformers.Qwen3MoeForCausalLM(config), torch.bfloat16)


def gpt2() -> None:
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=24, n_layer=2, n_head=3, n_positions=150)
    settings = {"checkpoint_format": "gptq_v2", "group_size": -1, "desc_act": False}
    quantised("gpt2_int4", transformers.GPT2LMHeadModel(config), settings, "lm_head")


def deberta() -> None:
    """One as the first DeBERTa-v2 configs have it, and one as GLiNER holds DeBERTa-v3."""
    config = transformers.DebertaV2Config(
        **ENCODER, max_position_embeddings=32, max_relative_positions=6, type_vocab_size=2, pos_att_type="c2p|p2c"
    )
    saved("deberta", transformers.DebertaV2Model(config), torch.float16, has_types=True)

    v3 = {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
    config = transformers.DebertaV2Config(**ENCODER, **v3, max_position_embeddings=16, pos_att_type=["p2c", "c2p"])
    folder, model = fresh("gliner"), randomised(transformers.DebertaV2Model(config), torch.float16)
    answer(folder, model)
    tensors = {f"encoder.{name}": weight.half() for name, weight in model.named_parameters()}
    save_file(tensors | {"classifier.0.weight": torch.zeros(1, 32)}, folder / "model.safetensors")
    write_json(folder / "config.json", {"model_type": "extractor"})
    write_json(folder / "encoder_config" / "config.json", config.to_diff_dict())


def heads() -> None:
    """Each family under each of its heads, in one file whose names begin with the class.

    The second sequence ends in padding, which the first has within it. Each family's first class
    also has its outputs for other positions. Experts are stacked, as transformers holds them.
    """
    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 8, "pad_token_id": 2}
    decoder = sizes | {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
    hybrid = decoder | {"layer_types": ["full_attention"]}
    vision = {"depth": 0, "hidden_size": 4, "num_heads": 1, "out_hidden_size": 8}
    vision |= {"patch_size": 1, "num_position_embeddings": 4}
    factors = {"short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0], "rope_theta": 10.0}
    phi = sizes | {"original_max_position_embeddings": 6, "rope_parameters": {"rope_type": "longrope"} | factors}
    sparse = decoder | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    every = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
    families: list[tuple[str, dict[str, Any], list[str]]] = [
        ("Bert", sizes, every),
        ("DebertaV2", sizes | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, every),
        ("GPT2", sizes, [*every, "Model"]),
        ("Llama", decoder, every),
        ("Qwen2", decoder | {"token_classification_bias": False}, every[1:2]),
        ("Qwen3", decoder, [every[0], "Model"]),
        ("Qwen3_5Text", hybrid, every[:1]),
        ("Qwen3_5", {"text_config": hybrid, "vision_config": vision}, every[:2]),
        ("Roberta", sizes, every),
        ("XLMRoberta", sizes, every[:1]),
        ("DistilBert", {key: size for key, size in sizes.items() if "inter" not in key} | {"hidden_dim": 8}, every),
        ("Mistral", decoder | {"sliding_window": 3}, every[2:]),
        ("Phi3", phi, every[:1]),
        ("Gemma3Text", decoder | {"sliding_window": 3}, every[:1]),
        ("Qwen3Moe", sparse, every[1:2]),
    ]
    positions = torch.tensor([[3, 4, 0, 1, 2], [7, 5, 6, 1, 1]])
    ids = torch.tensor([[5, 2, 7, 9, 4], [11, 3, 6, 2, 2]])
    inputs = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    folder, configs = fresh("heads"), {}
    tensors = {f"inputs/{name}": tensor for name, tensor in inputs.items()} | {"position_ids": positions}
    for stem, settings, endings in families:
        for ending in endings:
            name, labels = stem + ending, 2 if ending == "ForQuestionAnswering" else 3
            config = getattr(transformers, f"{stem}Config")(**settings, num_labels=labels, architectures=[name])
            model = randomised(getattr(transformers, name)(config), torch.float16)
            with torch.enable_grad():
                outputs = {key: value for key, value in model(**inputs).items() if isinstance(value, torch.Tensor)}
                table = model.get_input_embeddings().weight
                (gradient,) = torch.autograd.grad(next(iter(outputs.values())).sum(), table)
            tensors |= {f"{name}/weights/{key}": weight.half() for key, weight in model.named_parameters()}
            tensors |= {f"{name}/outputs/{key}": value.detach().contiguous() for key, value in outputs.items()}
            if ending == endings[0]:
                key, value = next(iter(model(**inputs, position_ids=positions).items()))
                tensors[f"{name}/placed/{key}"] = value.contiguous()
            path = next(key for key, weight in model.named_parameters() if weight is table)
            tensors[f"{name}/gradient/{path}"] = gradient
            configs[name] = config.to_diff_dict()
    save_file(tensors, folder / "tensors.safetensors")
    lines = [f"{json.dumps(name)}: {json.dumps(config)}" for name, config in configs.items()]
    (folder / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for make in (llama, qwen, windows, phi3, gemma3, experts, gpt2, deberta, heads):
        torch.manual_seed(0)
        make()
