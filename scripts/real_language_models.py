#!/usr/bin/env python3
"""Checks `gradloom generate` on real models: against transformers, and after quantising one with AutoRound.

usage: scripts/real_language_models.py GRADLOOM [OPTION...]
Needs auto-round, torch and transformers, and the Hugging Face hub. It keeps the quantised model under target/.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from auto_round import AutoRound
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTISED = Path(__file__).parent.parent / "target/smollm2_int4"
QUESTION = "Why is the sky blue?"
TOKENS = 32


def gradloom(*arguments: str | Path) -> str:
    return subprocess.run([sys.argv[1], *arguments, *sys.argv[2:]], check=True, stdout=subprocess.PIPE).stdout.decode()


def generate(model: str | Path, prompt: str, is_chat: bool) -> str:
    text = gradloom("generate", model, "--prompt", prompt, "--max-tokens", str(TOKENS), *["--chat"] * is_chat)
    return text.removesuffix("\n")


def agrees(model: str, prompt: str, is_chat: bool) -> bool:
    """Whether the greedy text is transformers'."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True) if is_chat else tokenizer(prompt)
    inputs = torch.tensor([ids["input_ids"]])
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = peer.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=TOKENS, do_sample=False)
    tokens = tokens[0, inputs.shape[1] :]
    wanted, got = tokenizer.decode(tokens, skip_special_tokens=True), generate(model, prompt, is_chat)
    print(f"{model}, {len(tokens)} tokens: {got!r}", "agrees" if got == wanted else f"is not {wanted!r}")
    return bool(got == wanted)


def perplexities(folder: Path, text: str) -> tuple[float, float]:
    """Gradloom's, and transformers'."""
    ids = AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt")["input_ids"]
    with TemporaryDirectory() as scratch:
        save_file({"input_ids": ids}, f"{scratch}/in")
        gradloom("run", folder, "--input", f"{scratch}/in", "--output", f"{scratch}/out")
        ours = torch.nn.functional.cross_entropy(load_file(f"{scratch}/out")["logits"][0, :-1], ids[0, 1:])
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
    return float(ours.exp()), float(theirs.exp())


def quantises() -> bool:
    """Whether the packed layers take under a fifth of their f32 memory, and the model predicts as in transformers."""
    if not QUANTISED.exists():
        # Plain rounding, which needs no calibration data.
        rounding = AutoRound(SMOL, scheme="W4A16", group_size=64, iters=0, disable_opt_rtn=True)
        rounding.quantize_and_save(str(QUANTISED), format="auto_round")
    folder = next(QUANTISED.rglob("config.json")).parent
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    wide = sum(tensor.numel() * 8 * 4 for name, tensor in tensors.items() if name.endswith(".qweight"))
    table = tensors["model.embed_tokens.weight"].nbytes
    packed = json.loads(gradloom("explain", folder, "--format", "json"))["memory"]["weight_bytes"] - table
    text = " ".join((Path(__file__).parent.parent / "LICENSE-MIT").read_text().split())
    ours, theirs = perplexities(folder, text)
    print(f"int4: {generate(folder, QUESTION, True)!r}")
    print(f"its layers take {packed / wide:.1%} of f32, and its perplexity is {ours:.2f} against {theirs:.2f}")
    # transformers computes this model in bf16.
    return bool(packed * 5 < wide and abs(ours / theirs - 1) < 0.02)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    gpt2 = agrees("openai-community/gpt2", "The quick brown fox", False)
    smol = [agrees(SMOL, QUESTION, True), agrees(SMOL, "Once upon a time", False)]
    sys.exit(not all([gpt2, *smol, quantises()]))
