#!/usr/bin/env python3
"""Writes what tests/models/adapters.rs compares with: PEFT's adapters for tiny models, each with its answer in f32.

Run model_fixtures.py first. Needs peft, safetensors, torch and transformers 5.
"""

import json
import shutil
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

MODELS = Path(__file__).parent.parent / "tests/models/fixtures"
FOLDER = MODELS / "adapters"
IDS = torch.tensor([[5, 3, 7, 9, 4, 11]])


def adapted(name: str, base: PreTrainedModel, **settings: object) -> None:
    """The answer has the logits, and the gradients of the mean of their squares."""
    torch.manual_seed(0)
    base.name_or_path = base.config._name_or_path = ""
    model = get_peft_model(base, LoraConfig(**settings)).eval()
    trained = {path: weight for path, weight in model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(FOLDER / name)
    (FOLDER / name / "README.md").unlink()
    logits = model(input_ids=IDS).logits
    logits.square().mean().backward()
    answer = {"input_ids": IDS, "logits": logits.detach()}
    for path, weight in trained.items():
        answer[path.removeprefix("base_model.model.").replace(".default", "")] = weight.grad
    save_file({key: value.contiguous() for key, value in answer.items()}, FOLDER / name / "answer.safetensors")


def llama() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=torch.float32)


def gpt2() -> PreTrainedModel:
    """Saved as the first GPT-2 is, without the prefix that its names have in PEFT."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, architectures=["GPT2LMHeadModel"])
    model = transformers.GPT2LMHeadModel(config)
    config.save_pretrained(FOLDER / "gpt2_base")
    save_file(model.transformer.state_dict(), FOLDER / "gpt2_base/model.safetensors")
    return model


def classifier() -> PreTrainedModel:
    name = "BertForSequenceClassification"
    config = json.loads((MODELS / "heads/configs.json").read_text())[name]
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**config))
    prefix = f"{name}/weights/"
    tensors = load_file(MODELS / "heads/tensors.safetensors")
    model.load_state_dict({key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)})
    return model


def nibbles(words: torch.Tensor) -> torch.Tensor:
    """Eight rows from each."""
    return (words[:, None] >> 4 * torch.arange(8)[:, None]).flatten(0, 1) % 16


def dequantised() -> PreTrainedModel:
    """A model in GPTQ's first format, with activation order."""
    config = json.loads((MODELS / "qwen3_5_int4/config.json").read_text())
    del config["quantization_config"]
    tensors = load_file(MODELS / "qwen3_5_int4/model.safetensors")
    for path in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        words, zeros, scales, groups = (
            tensors.pop(f"{path}.{part}") for part in ["qweight", "qzeros", "scales", "g_idx"]
        )
        zeros = (nibbles(zeros.T).T[:, : scales.shape[1]] + 1) % 16
        tensors[f"{path}.weight"] = ((nibbles(words) - zeros[groups]) * scales[groups].float()).T
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**config))
    model.load_state_dict(tensors)
    return model


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    adapted(
        "patterns",
        llama(),
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=2,
        lora_alpha=3,
        lora_dropout=0.1,
        use_rslora=True,
        rank_pattern={"v_proj": 3, r"^model\.layers\.[1-9]\.mlp\..*": 1},
        alpha_pattern={"layers.0.self_attn.q_proj": 7},
    )
    adapted("table", llama(), r=2, lora_alpha=4, target_modules=["embed_tokens", "k_proj"])
    adapted("whole", llama(), r=2, lora_alpha=4, target_modules=["v_proj"], modules_to_save=["lm_head", "norm"])
    layers = ["c_attn", "c_proj", "wpe", "lm_head"]
    adapted("gpt2", gpt2(), task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules=layers, fan_in_fan_out=True)
    adapted("classifier", classifier(), task_type="SEQ_CLS", r=2)
    adapted(
        "int4", dequantised(), r=2, lora_alpha=2, target_modules=["in_proj_qkv", "in_proj_a", "q_proj", "down_proj"]
    )
