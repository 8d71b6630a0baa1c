#!/usr/bin/env python3
"""Checks that PEFT and Gradloom read each other's adapters for SmolLM2, and agree on the logits.

usage: scripts/real_adapters.py GRADLOOM ADAPTER [OPTION...]
ADAPTER is the folder that examples/lora.rs wrote. Needs peft, torch and transformers, and the Hugging Face hub.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of Italy is"
# Logits reach about 30, and have been through 30 layers in f32.
TOLERANCE = 1e-3


def base() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def agrees(author: str, adapter: Path, scratch: Path) -> bool:
    """The adapter must also matter far more than the two differ."""
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    save_file({"input_ids": ids}, scratch / "in.safetensors")
    files = ["--input", str(scratch / "in.safetensors"), "--output", str(scratch / "out.safetensors")]
    subprocess.run([sys.argv[1], "run", MODEL, "--lora", str(adapter), *files, *sys.argv[3:]], check=True)
    peer = PeftModel.from_pretrained(base(), adapter)
    wanted = peer(input_ids=ids).logits
    with peer.disable_adapter():
        effect = float((peer(input_ids=ids).logits - wanted).abs().max())
    distance = float((load_file(scratch / "out.safetensors")["logits"] - wanted).abs().max())
    print(f"{author}'s adapter moves a logit by {effect:.2e}, and the two differ by at most {distance:.2e}")
    return distance < TOLERANCE and effect > 100 * distance


def random_adapter(folder: Path) -> Path:
    torch.manual_seed(0)
    model = get_peft_model(base(), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02)
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    with TemporaryDirectory() as name, torch.no_grad():
        scratch = Path(name)
        adapters = {"Gradloom": Path(sys.argv[2]), "PEFT": random_adapter(scratch / "adapter")}
        verdicts = [agrees(author, adapter, scratch) for author, adapter in adapters.items()]
    sys.exit(not all(verdicts))
